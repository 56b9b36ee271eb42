//! The scale and zero point of a dynamic quantization (csrc/cuda/range.cuh), from a kernel of their own or from the
//! kernel that computes the tensor.

use super::Template;
use super::extension::Extension;
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::{VECTOR_BYTES, type_name};
use crate::backend::cuda::program::{Address, Arguments, Definitions, Program};
use crate::backend::cuda::source::Source;
use crate::backend::{Knob, Space};
use crate::codegen::Indexer;
use crate::error::Result;
use crate::op::Sequence;

const THREADS: usize = 512;
const SCALE_THREADS: usize = 256;

/// The size of a `Range`.
const REPORT_BYTES: usize = 8;

/// The shared memory that `report_block` takes for a block of this size.
fn reporting_bytes(threads: usize) -> usize {
    threads / 32 * REPORT_BYTES
}

/// Completes a kernel that makes `reports` reports of a range in each block, and follows it by range_scale.cu.
fn with_scale(mut gathering: Program, reports: usize, sequence: &Sequence) -> Program {
    let (start, count) =
        (gathering.workspace_bytes().next_multiple_of(REPORT_BYTES), gathering.blocks * reports);
    let reports = Address::Workspace(start..start + count * REPORT_BYTES);
    gathering.arguments.pointer(reports.clone());
    gathering.shared_bytes = reporting_bytes(gathering.threads).max(gathering.shared_bytes);

    let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
    definitions.int("THREADS", SCALE_THREADS);
    arguments.pointer(reports);
    // A range group keeps every result but its last.
    let stored =
        |member| if member < sequence.kept.len() { Address::Kept(member) } else { Address::Destination };
    for member in sequence.range_group().iter().flat_map(|group| group.results) {
        arguments.pointer(member.map_or(Address::Nowhere, stored));
    }
    arguments.value(count as u32);
    Program {
        file: "range_scale",
        implementation: "range".into(),
        definitions,
        arguments,
        blocks: 1,
        threads: SCALE_THREADS,
        shared_bytes: reporting_bytes(SCALE_THREADS),
        prepass: Some(Box::new(gathering)),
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
        arguments.extents(rows).value(source.columns() as u64).value(count as u64);
        let gathering = Program {
            file: "range",
            implementation: format!("min_max:{vectors}x{width}"),
            definitions,
            arguments,
            blocks: count.div_ceil(THREADS * vectors as usize).clamp(1, 4 * multiprocessors),
            threads: THREADS,
            shared_bytes: 0,
            prepass: None,
        };
        Ok(with_scale(gathering, 1, sequence))
    }
}

/// Gathers the range in the kernel that computes the tensor, which must support `GATHERS_RANGE`.
pub(super) struct Gathering;

impl<const KNOBS: usize, Base: Template<KNOBS>> Extension<KNOBS, Base> for Gathering {
    fn accept<'a>(sequence: &'a Sequence, target: &Target) -> Result<Option<(Base::Job<'a>, Self)>> {
        let Some(producer) = sequence.range_group().and_then(|group| group.producer) else { return Ok(None) };
        Ok(Base::accept(producer, target)?.map(|job| (job, Self)))
    }

    fn extend(&self, mut program: Program, sequence: &Sequence, range_reports: usize) -> Program {
        let stored = type_name(sequence.members[0].problem.dst().dtype());
        program.definitions.line(format_args!("#define GATHERS_RANGE {stored}"));
        with_scale(program, range_reports, sequence)
    }
}
