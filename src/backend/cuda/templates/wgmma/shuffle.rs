//! A convolution that stores its result through a pixel shuffle, as a transposed convolution's phases need.

use super::Wgmma;
use super::job::Job;
use super::shape::{KNOBS, Setting};
use crate::backend::Space;
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::{Epilogue, VECTOR_BYTES, Varying};
use crate::backend::cuda::program::Program;
use crate::backend::cuda::templates::Template;
use crate::codegen::{Axis, Chain, Indexer};
use crate::error::Result;
use crate::op::{Problem, Sequence};
use crate::tensor::TensorDesc;

pub(in crate::backend::cuda::templates) struct WithShuffle;

/// Where the convolution's rows and columns go.
pub(in crate::backend::cuda::templates) struct Shuffle {
    /// Only its store is used. Its rows run over the pixels and then over the phases, and its columns are one phase's.
    copy: Epilogue,
    pixel_axes: usize,
}

impl Shuffle {
    /// `None` unless the copy's axes split the pixels and the channels of `result`, and each phase is whole vectors.
    fn of(copy: &Problem, result: &TensorDesc) -> Result<Option<Self>> {
        let (src, dst, channels) = (&copy.inputs()[0], &copy.dst().desc, result.dims()[1]);
        let (of_pixels, of_channels): (Vec<_>, Vec<_>) =
            src.memory_order().into_iter().partition(|&axis| src.strides()[axis] >= channels);
        let splits_channels = of_channels.iter().map(|&axis| src.dims()[axis]).product::<usize>() == channels;
        let [pixels, mut phases] = [of_pixels, of_channels].map(|axes| Axis::merged([src, dst], axes));
        let columns = phases.remove(phases.len() - 1);
        phases.resize(phases.len().max(1), Axis::NONE);
        let fits = result.is_channels_last()
            && splits_channels
            && columns.stride(dst) == 1
            && (columns.extent * dst.dtype().size()).is_multiple_of(VECTOR_BYTES);
        let (pixel_axes, indexer) = (pixels.len(), Indexer { rows: [pixels, phases].concat(), columns });
        let copy = Epilogue::new(Chain::after_op(copy)?, indexer);
        Ok(fits.then_some(Self { copy, pixel_axes }))
    }
}

impl Template<KNOBS, Sequence> for WithShuffle {
    const NAME: &'static str = <Wgmma as Template<KNOBS>>::NAME;
    type Job<'a> = (Job<'a>, Shuffle, &'a Sequence);

    fn accept<'a>(sequence: &'a Sequence, target: &Target) -> Result<Option<Self::Job<'a>>> {
        let (Some(copy), conv) = (sequence.shuffle(), &sequence.members[0].problem) else { return Ok(None) };
        let Some(shuffle) = Shuffle::of(copy, &conv.dst().desc)? else { return Ok(None) };
        // The kernel takes a pixel's number from its row's only coordinate.
        let job = Job::of_first(conv, target)?.filter(|job| job.main.product.epilogue.row_axes() == 1);
        Ok(job.map(|job| (job, shuffle, sequence)))
    }

    fn space<'a>((job, ..): &'a Self::Job<'_>) -> Space<'a, KNOBS> {
        <Wgmma as Template<KNOBS, Problem>>::space(job)
    }

    fn cost((job, ..): &Self::Job<'_>, setting: Setting) -> f64 {
        <Wgmma as Template<KNOBS, Problem>>::cost(job, setting)
    }

    fn generalize((job, shuffle, _): &mut Self::Job<'_>, _: &mut Setting) {
        job.generalize();
        shuffle.copy.generalize(Varying::RowAlignment);
    }

    fn build((job, shuffle, sequence): &Self::Job<'_>, setting: Setting) -> Result<Program> {
        let mut program = <Wgmma as Template<KNOBS, Problem>>::build(job, setting)?;
        program.link(sequence);
        let Program { definitions, arguments, .. } = &mut program;
        shuffle.copy.emit_as("Shuffle", false, definitions, arguments);
        definitions
            .int("PIXEL_AXES", shuffle.pixel_axes)
            .int("PHASE_AXES", shuffle.copy.row_axes() - shuffle.pixel_axes)
            .int("PHASE_COLUMNS", shuffle.copy.columns())
            .line("#define HAS_SHUFFLE");
        program.implementation += "+shuffle";
        Ok(program)
    }
}
