//! The scale and zero point of a dynamic quantization (csrc/cuda/range.cuh), from a kernel of their own or from the
//! kernel that computes the tensor.

use std::marker::PhantomData;

use super::Template;
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::VECTOR_BYTES;
use crate::backend::cuda::program::{Address, Arguments, Deferred, Definitions, Program};
use crate::backend::cuda::source::Source;
use crate::backend::{Knob, Space};
use crate::codegen::Indexer;
use crate::error::Result;
use crate::op::Sequence;

const THREADS: usize = 512;

/// The shared memory that `report_block` takes for a block of this size.
fn reporting_bytes(threads: usize) -> usize {
    threads / 32 * 8
}

/// The size of a `RangeScratch`.
const SCRATCH_BYTES: usize = 12;

/// Appends the `RangeResults` of a range group, which keeps every result but its last.
fn append_results(arguments: &mut Arguments, sequence: &Sequence) {
    arguments.defer(Deferred::ZeroedWorkspace(SCRATCH_BYTES));
    for member in sequence.range_group().iter().flat_map(|group| group.results) {
        let stored =
            |member| if member < sequence.kept.len() { Address::Kept(member) } else { Address::Destination };
        arguments.pointer(member.map_or(Address::Nowhere, stored));
    }
}

pub(super) struct Range;

pub(super) struct Job<'a> {
    source: Source<'a>,
    sequence: &'a Sequence,
    multiprocessors: usize,
}

impl Template<1, Sequence> for Range {
    const NAME: &'static str = "range";
    type Job<'a> = Job<'a>;

    fn accept<'a>(sequence: &'a Sequence, target: &Target) -> Result<Option<Job<'a>>> {
        let group = sequence.range_group().filter(|group| group.producer.is_none());
        Ok(group.map(|group| {
            let source = Source { operand: group.src, indexer: Indexer::in_memory_order([&group.src.desc]) };
            Job { source, sequence, multiprocessors: target.multiprocessors }
        }))
    }

    fn space<'a>(_: &'a Job<'_>) -> Space<'a, 1> {
        Space::new(Self::NAME, [Knob::new("vectors", &[1, 2, 4])])
    }

    fn cost(_: &Job<'_>, [vectors]: [u32; 1]) -> f64 {
        -f64::from(vectors)
    }

    fn build(Job { source, sequence, multiprocessors }: &Job<'_>, [vectors]: [u32; 1]) -> Result<Program> {
        let (width, rows) = (VECTOR_BYTES / source.operand.dtype().size(), &source.indexer.rows);
        let count = source.indexer.row_count() * source.columns().div_ceil(width);
        let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
        definitions.int("THREADS", THREADS).int("WIDTH", width).int("VECTORS", vectors);
        definitions.int("AXES", rows.len()).flag("HAS_ROWS", source.indexer.row_count() != 1);
        source.emit("Source", &mut definitions, &mut arguments);
        append_results(arguments.extents(rows).value(source.columns() as u64).value(count as u64), sequence);
        Ok(Program {
            file: "range",
            implementation: format!("range:{vectors}x{width}"),
            definitions,
            arguments,
            // Every block ends with atomics on the same words, so there are only as many as fill the GPU.
            blocks: count.div_ceil(THREADS * vectors as usize).clamp(1, 2 * multiprocessors),
            threads: THREADS,
            shared_bytes: reporting_bytes(THREADS),
            prepass: None,
        })
    }
}

/// Runs a range group with the template of its producer, whose kernel must support `GATHERS_RANGE`.
pub(super) struct Ranged<T>(PhantomData<T>);

impl<const KNOBS: usize, T: Template<KNOBS>> Template<KNOBS, Sequence> for Ranged<T> {
    const NAME: &'static str = T::NAME;
    type Job<'a> = (T::Job<'a>, &'a Sequence);

    fn accept<'a>(sequence: &'a Sequence, target: &Target) -> Result<Option<Self::Job<'a>>> {
        let Some(producer) = sequence.range_group().and_then(|group| group.producer) else { return Ok(None) };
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
        let Program { implementation, definitions, arguments, threads, shared_bytes, prepass, .. } =
            &mut program;
        arguments.link(0, sequence, 0);
        prepass.iter_mut().for_each(|prepass| prepass.program.arguments.link(0, sequence, 0));
        append_results(arguments, sequence);
        definitions.line("#define GATHERS_RANGE");
        implementation.push_str("+range");
        *shared_bytes = reporting_bytes(*threads).max(*shared_bytes);
        Ok(program)
    }
}
