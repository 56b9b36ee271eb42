//! csrc/cuda/shuffle.cuh: a convolution that stores its result through a pixel shuffle, as the phases of a transposed
//! convolution need.

use super::Template;
use super::extension::Extension;
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::{Epilogue, VECTOR_BYTES, Varying};
use crate::backend::cuda::program::Program;
use crate::codegen::{Axis, Chain, Indexer};
use crate::error::Result;
use crate::op::{Problem, Sequence};
use crate::tensor::TensorDesc;

/// A template whose kernel supports `HAS_SHUFFLE`.
pub(super) trait Shuffles<const KNOBS: usize>: Template<KNOBS> {
    /// Whether it takes only phases that are whole vectors in the destination.
    const NEEDS_VECTORS: bool;

    fn epilogue<'a>(job: &'a Self::Job<'_>) -> &'a Epilogue;
}

/// Where the convolution's rows and columns go.
pub(super) struct Shuffle {
    /// Only its store is used. Its rows run over the pixels and then over the phases, and its columns are one phase's.
    copy: Epilogue,
    pixel_axes: usize,
}

impl Shuffle {
    /// `None` unless the copy's axes split the pixels and the channels of `result`.
    fn of(copy: &Problem, result: &TensorDesc, needs_vectors: bool) -> Result<Option<Self>> {
        let (src, dst, channels) = (&copy.inputs()[0], &copy.dst().desc, result.dims()[1]);
        let (of_pixels, of_channels): (Vec<_>, Vec<_>) =
            src.memory_order().into_iter().partition(|&axis| src.strides()[axis] >= channels);
        let splits_channels = of_channels.iter().map(|&axis| src.dims()[axis]).product::<usize>() == channels;
        let [pixels, mut phases] = [of_pixels, of_channels].map(|axes| Axis::merged([src, dst], axes));
        let columns = phases.remove(phases.len() - 1);
        phases.resize(phases.len().max(1), Axis::NONE);
        let has_vectors =
            columns.stride(dst) == 1 && (columns.extent * dst.dtype().size()).is_multiple_of(VECTOR_BYTES);
        let (pixel_axes, indexer) = (pixels.len(), Indexer { rows: [pixels, phases].concat(), columns });
        let copy = Epilogue::new(Chain::after_op(copy)?, indexer);
        let fits = result.is_channels_last()
            && splits_channels
            && !copy.is_huge()
            && (has_vectors || !needs_vectors);
        Ok(fits.then_some(Self { copy, pixel_axes }))
    }
}

impl<const KNOBS: usize, Base: Shuffles<KNOBS>> Extension<KNOBS, Base> for Shuffle {
    fn accept<'a>(sequence: &'a Sequence, target: &Target) -> Result<Option<(Base::Job<'a>, Self)>> {
        let (Some(copy), conv) = (sequence.shuffle(), &sequence.members[0].problem) else { return Ok(None) };
        let Some(shuffle) = Self::of(copy, &conv.dst().desc, Base::NEEDS_VECTORS)? else { return Ok(None) };
        // The kernel takes a pixel's number from its row's only coordinate.
        let job = Base::accept(conv, target)?.filter(|job| Base::epilogue(job).row_axes() == 1);
        Ok(job.map(|job| (job, shuffle)))
    }

    fn generalize(&mut self) {
        self.copy.generalize(Varying::RowAlignment);
    }

    fn extend(&self, mut program: Program, _: &Sequence, _: usize) -> Program {
        let Program { definitions, arguments, .. } = &mut program;
        self.copy.emit_as("Shuffle", false, definitions, arguments);
        definitions
            .int("PIXEL_AXES", self.pixel_axes)
            .int("PHASE_AXES", self.copy.row_axes() - self.pixel_axes)
            .int("PHASE_COLUMNS", self.copy.columns())
            .include("shuffle.cuh")
            .line("#define HAS_SHUFFLE");
        program.implementation += "+shuffle";
        program
    }
}
