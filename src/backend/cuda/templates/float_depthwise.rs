//! csrc/cuda/float_depthwise.cu.

use super::Template;
use super::reducer;
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::Epilogue;
use crate::backend::cuda::program::{Arguments, Definitions, Program};
use crate::backend::cuda::source::Source;
use crate::backend::{Knob, Space};
use crate::codegen::{Axis, Chain};
use crate::error::{Result, supported};
use crate::op::{self, Conv, Op, Operand, Problem};
use crate::tensor::{DType, Tensor, TensorDesc};

const THREADS: usize = 128;

/// The values of the image that a thread can hold.
const MAX_HELD: usize = 96;

pub(super) struct FloatDepthwise;

pub(super) struct Job<'a> {
    conv: &'a Conv,
    source: Source<'a>,
    epilogue: Epilogue,
    result_size: [usize; 2],
    multiprocessors: usize,
}

impl Job<'_> {
    /// The pixels in a row of the image that a thread reads.
    fn span(&self, pixels: usize) -> usize {
        (pixels - 1) * self.conv.window.stride[1] + self.conv.window.reach(1)
    }

    fn threads(&self, width: usize, pixels: usize) -> usize {
        let rows = self.conv.src.dims()[0] * self.result_size[0];
        rows * self.result_size[1].div_ceil(pixels) * self.conv.groups / width
    }

    /// Constant weights are stored anew with the channels last, so that a thread's are one load.
    fn weights(&self) -> Result<Operand> {
        let mut weights = self.conv.weights.clone();
        if let Some(tensor) = self.conv.weights.as_constant() {
            weights.desc = TensorDesc::dense(tensor.dtype(), tensor.dims(), [1, 2, 3, 0].into_iter())?;
            weights.source = op::Source::Constant(tensor.to_layout(weights.desc)?);
        }
        Ok(weights)
    }
}

impl Template<2> for FloatDepthwise {
    const NAME: &'static str = "float_depthwise";
    type Job<'a> = Job<'a>;

    fn accept<'a>(problem: &'a Problem, target: &Target) -> Result<Option<Job<'a>>> {
        let (Op::Conv(conv), dims) = (problem.op(), problem.dst().dims()) else { return Ok(None) };
        if problem.op().is_integer_product()
            || conv.groups == 1
            || [conv.src.dims()[1], dims[1]] != [conv.groups; 2]
        {
            return Ok(None);
        }
        let (source, epilogue) = (Source::image(&conv.src), Epilogue::along(Chain::after_op(problem)?, 1));
        supported!(!source.is_huge() && !epilogue.is_huge(), "it needs 64-bit indices");
        Ok(Some(Job {
            conv,
            source,
            epilogue,
            result_size: [dims[2], dims[3]],
            multiprocessors: target.multiprocessors,
        }))
    }

    fn space<'a>(job: &'a Job<'_>) -> Space<'a, 2> {
        Space::new(Self::NAME, [Knob::new("width", &[1, 2, 4, 8]), Knob::new("pixels", &[1, 2, 4, 7, 8])])
            .require("the channels are whole vectors that are one load and fit in registers", |[width, _]| {
                reducer::fits(&job.source, &job.epilogue, width as usize)
            })
            .require("a thread's pixels and sums fit in its registers", |[width, pixels]| {
                width as usize * (job.span(pixels as usize) + pixels as usize) <= MAX_HELD
            })
    }

    /// The instructions of a thread for one row of the window, times the threads, of which the GPU runs many at once.
    fn cost(job: &Job<'_>, [width, pixels]: [u32; 2]) -> f64 {
        const LOAD_INSTRUCTIONS: usize = 8;
        let (width, pixels, taps) = (width as usize, pixels as usize, job.conv.window.kernel[1]);
        let instructions = (job.span(pixels) + taps) * (LOAD_INSTRUCTIONS + width) + pixels * taps * width;
        instructions as f64 * job.threads(width, pixels).max(512 * job.multiprocessors) as f64
    }

    fn build(job: &Job<'_>, [width, pixels]: [u32; 2]) -> Result<Program> {
        let (Job { conv, result_size: [rows, columns], .. }, width, pixels) =
            (job, width as usize, pixels as usize);
        let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
        definitions.int("THREADS", THREADS).int("WIDTH", width).int("PIXELS", pixels).window(&conv.window);
        job.epilogue.emit(&mut definitions, &mut arguments);
        job.source.emit("Source", &mut definitions, &mut arguments);
        let weights = job.weights()?;
        let [channels, y, x] = [0, 2, 3].map(|axis| Axis::of(&weights.desc, axis));
        Source::new(&weights, vec![y, x], channels).emit("Weights", &mut definitions, &mut arguments);
        let zeros = Tensor::zeros(TensorDesc::new(DType::F32, &[conv.groups])?)?.into();
        Source::along(conv.bias.as_ref().unwrap_or(&zeros), 0).emit("Bias", &mut definitions, &mut arguments);
        arguments.divisor(conv.groups / width).divisor(columns.div_ceil(pixels)).divisor(*rows);
        arguments.value([*columns, conv.src.dims()[2], conv.src.dims()[3]].map(|length| length as u32));
        Ok(Program {
            file: "float_depthwise",
            implementation: format!("float_depthwise:{pixels}x{width}"),
            definitions,
            arguments,
            blocks: job.threads(width, pixels).div_ceil(THREADS),
            threads: THREADS,
            shared_bytes: 0,
            prepass: None,
        })
    }
}
