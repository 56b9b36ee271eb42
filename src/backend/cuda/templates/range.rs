//! A dynamic quantization (csrc/cuda/range.cuh), in two launches. The first gathers the range, by itself or while it
//! computes the tensor. The second finds the scale and the zero point, and rounds the tensor.

use super::Template;
use super::extension::Extension;
use super::wgmma::{self, Wgmma};
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::{VECTOR_BYTES, type_name};
use crate::backend::cuda::program::{Address, Arguments, Deferred, Definitions, Program};
use crate::backend::cuda::source::Source;
use crate::backend::{Knob, Space};
use crate::error::Result;
use crate::op::{RangeGroup, Sequence};

const THREADS: usize = 512;

/// The block of range_scale.cu, how many of them share a multiprocessor, and each thread's loads in flight.
const SCALE_THREADS: usize = 256;
const SCALE_OCCUPANCY: usize = 4;
const SCALE_VECTORS: usize = 4;

/// The size of a `Range`.
const REPORT_BYTES: usize = 8;

/// The shared memory that `report_block` takes for a block of this size.
fn reporting_bytes(threads: usize) -> usize {
    threads / 32 * REPORT_BYTES
}

/// The sequence's range group, unless range_scale.cu cannot do its rounding.
fn group_of(sequence: &Sequence) -> Option<RangeGroup<'_>> {
    sequence.range_group().filter(|group| {
        let (src, dst) = (&group.src.desc, &sequence.last().dst().desc);
        let is_aligned = [src, dst].iter().all(|desc| desc.alignment() >= VECTOR_BYTES);
        !group.quantizes || src.is_dense() && src.strides() == dst.strides() && is_aligned
    })
}

/// What follows the kernel that gathers a range, which must support `GATHERS_RANGE` if it also computes the tensor.
pub(super) struct Gathering {
    multiprocessors: usize,
}

impl Gathering {
    /// Completes a kernel that makes `reports` reports of a range in each block, and follows it by range_scale.cu.
    fn with_scale(&self, mut gathering: Program, reports: usize, sequence: &Sequence) -> Program {
        let group = sequence.range_group().expect("the sequence has been accepted");
        let (start, count) =
            (gathering.workspace_bytes().next_multiple_of(REPORT_BYTES), gathering.blocks * reports);
        let reports = Address::Workspace(start..start + count * REPORT_BYTES);
        if !group.producers.is_empty() {
            gathering
                .definitions
                .line(format_args!("#define GATHERS_RANGE {}", type_name(group.src.dtype())));
        }
        gathering.arguments.pointer(reports.clone());
        gathering.shared_bytes = reporting_bytes(gathering.threads).max(gathering.shared_bytes);

        let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
        definitions.int("THREADS", SCALE_THREADS).int("OCCUPANCY", SCALE_OCCUPANCY);
        arguments.pointer(reports);
        let stored = |member| Address::Destination.in_sequence(sequence, member);
        for member in group.results {
            arguments.pointer(member.map_or(Address::Nowhere, stored));
        }
        arguments.value(count as u32);
        let mut blocks = 1;
        if group.quantizes {
            let desc = &group.src.desc;
            definitions.line(format_args!("#define QUANTIZES {}", type_name(desc.dtype())));
            definitions.int("VECTORS", SCALE_VECTORS);
            let source = Address::Input(0).in_sequence(sequence, sequence.members.len() - 1);
            arguments.defer(Deferred::Direction).pointer(source).pointer(Address::Destination);
            arguments.value(desc.len() as u64);
            blocks = desc.span_bytes().div_ceil(SCALE_THREADS * VECTOR_BYTES);
        }
        Program {
            file: "range_scale",
            implementation: if group.quantizes { "range+quantize" } else { "range" }.into(),
            definitions,
            arguments,
            blocks: blocks.min(SCALE_OCCUPANCY * self.multiprocessors),
            threads: SCALE_THREADS,
            shared_bytes: reporting_bytes(SCALE_THREADS),
            prepass: Some(Box::new(gathering)),
        }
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
        let group = group_of(sequence).filter(|group| group.producers.is_empty());
        Ok(group.map(|group| {
            let source = Source::in_memory_order(group.src);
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
        Ok(Gathering { multiprocessors: *multiprocessors }.with_scale(gathering, 1, sequence))
    }
}

impl<const KNOBS: usize, Base: Template<KNOBS>> Extension<KNOBS, Base> for Gathering {
    fn accept<'a>(sequence: &'a Sequence, target: &Target) -> Result<Option<(Base::Job<'a>, Self)>> {
        let Some([producer]) = group_of(sequence).map(|group| group.producers) else { return Ok(None) };
        let gathering = Self { multiprocessors: target.multiprocessors };
        Ok(Base::accept(&producer.problem, target)?.map(|job| (job, gathering)))
    }

    fn extend(&self, program: Program, sequence: &Sequence, range_reports: usize) -> Program {
        self.with_scale(program, range_reports, sequence)
    }
}

/// As [`Gathering`], after the two products of a dual GEMM, such as a gated linear layer.
pub(super) struct DualGathering(Gathering);

impl Extension<{ wgmma::KNOBS }, Wgmma> for DualGathering {
    const RUNS_FIRST_MEMBER: bool = false;

    fn accept<'a>(sequence: &'a Sequence, target: &Target) -> Result<Option<(wgmma::Job<'a>, Self)>> {
        let Some([_, _]) = group_of(sequence).map(|group| group.producers) else { return Ok(None) };
        let gathering = Self(Gathering { multiprocessors: target.multiprocessors });
        Ok(wgmma::Job::of_members(sequence, 2, target)?.map(|job| (job, gathering)))
    }

    fn extend(&self, program: Program, sequence: &Sequence, range_reports: usize) -> Program {
        self.0.with_scale(program, range_reports, sequence)
    }
}
