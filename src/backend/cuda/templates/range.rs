//! csrc/cuda/range.cuh, in a kernel of its own or in the one that produces the tensor.

use std::marker::PhantomData;

use super::Template;
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::VECTOR_BYTES;
use crate::backend::cuda::program::{Address, Arguments, Deferred, Definitions, Program};
use crate::backend::cuda::source::Source;
use crate::backend::{Knob, Space};
use crate::codegen::Axis;
use crate::error::{Result, error};
use crate::op::Sequence;

const THREADS: usize = 512;

/// The shared memory that `report_block` takes for a block of this size.
fn reporting_bytes(threads: usize) -> usize {
    threads / 32 * 8
}

/// Appends a `RangeResults`. `scale` is its position among the kept results.
fn append_results(arguments: &mut Arguments, scale: usize) {
    arguments.defer(Deferred::Tallies).pointer(Address::Kept(scale)).pointer(Address::Destination);
}

pub(super) struct Range;

pub(super) struct Job<'a> {
    source: Source<'a>,
    multiprocessors: usize,
}

impl Template<1, Sequence> for Range {
    const NAME: &'static str = "range";
    type Job<'a> = Job<'a>;

    fn accept<'a>(sequence: &'a Sequence, target: &Target) -> Result<Option<Job<'a>>> {
        let Some(operand) = sequence.dynamically_quantized() else { return Ok(None) };
        let [columns] = Axis::merged(operand.layouts(), operand.desc.memory_order())[..] else {
            return Err(error!(Unsupported, "the elements are not evenly spaced"));
        };
        let source = Source::new(operand, vec![Axis::NONE], columns);
        Ok(Some(Job { source, multiprocessors: target.multiprocessors }))
    }

    fn space<'a>(_: &'a Job<'_>) -> Space<'a, 1> {
        Space::new(Self::NAME, [Knob::new("vectors", &[1, 2, 4])])
    }

    fn cost(_: &Job<'_>, [vectors]: [u32; 1]) -> f64 {
        -f64::from(vectors)
    }

    fn build(Job { source, multiprocessors }: &Job<'_>, [vectors]: [u32; 1]) -> Result<Program> {
        let (width, columns) = (VECTOR_BYTES / source.operand.dtype().size(), source.operand.desc.len());
        let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
        definitions.int("THREADS", THREADS).int("WIDTH", width).int("VECTORS", vectors);
        source.emit("Source", &mut definitions, &mut arguments);
        append_results(arguments.value(columns as u64), 0);
        Ok(Program {
            file: "range",
            implementation: format!("range:{vectors}x{width}"),
            definitions,
            arguments,
            // Every block adds to the same tallies, so there are no more than fill the GPU.
            blocks: columns.div_ceil(THREADS * width * vectors as usize).clamp(1, 2 * multiprocessors),
            threads: THREADS,
            shared_bytes: reporting_bytes(THREADS),
        })
    }
}

/// A template whose kernel knows `GATHERS_RANGE`, run on a problem and on the range of its result.
pub(super) struct Ranged<T>(PhantomData<T>);

impl<const KNOBS: usize, T: Template<KNOBS>> Template<KNOBS, Sequence> for Ranged<T> {
    const NAME: &'static str = T::NAME;
    type Job<'a> = (T::Job<'a>, &'a Sequence);

    fn accept<'a>(sequence: &'a Sequence, target: &Target) -> Result<Option<Self::Job<'a>>> {
        let Some(producer) = sequence.dynamically_quantized_result() else { return Ok(None) };
        Ok(T::accept(producer, target)?.map(|job| (job, sequence)))
    }

    fn space<'a>((job, _): &'a Self::Job<'_>) -> Space<'a, KNOBS> {
        T::space(job)
    }

    fn cost((job, _): &Self::Job<'_>, setting: [u32; KNOBS]) -> f64 {
        T::cost(job, setting)
    }

    fn generalize((job, _): &mut Self::Job<'_>, setting: &mut [u32; KNOBS]) {
        T::generalize(job, setting);
    }

    fn build((job, sequence): &Self::Job<'_>, setting: [u32; KNOBS]) -> Result<Program> {
        let mut program = T::build(job, setting)?;
        let Program { implementation, definitions, arguments, threads, shared_bytes, .. } = &mut program;
        arguments.link(0, sequence, 0);
        append_results(arguments, 1);
        definitions.line("#define GATHERS_RANGE");
        implementation.push_str("+range");
        *shared_bytes = reporting_bytes(*threads).max(*shared_bytes);
        Ok(program)
    }
}
