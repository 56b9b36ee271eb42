//! csrc/cuda/range.cu.

use super::Template;
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::VECTOR_BYTES;
use crate::backend::cuda::program::{Address, Arguments, Definitions, Hole, Program};
use crate::backend::cuda::source::{Axis, Source};
use crate::backend::{Knob, Space};
use crate::error::{Result, error};
use crate::op::Sequence;

const THREADS: usize = 512;

/// `sizeof(Tallies)`.
const TALLIES_BYTES: usize = 12;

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
        let [columns] = Axis::merged(operand, operand.desc.memory_order())[..] else {
            return Err(error!(Unsupported, "the elements are not evenly spaced"));
        };
        let source = Source { operand, rows: vec![Axis::NONE], columns };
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
        arguments
            .value(columns as u64)
            .hole(Hole::Tallies)
            .pointer(Address::Kept(0))
            .pointer(Address::Destination);
        Ok(Program {
            file: "range",
            implementation: format!("range:{vectors}x{width}"),
            definitions,
            arguments,
            // Every block adds to the same tallies, so there are no more than fill the GPU.
            blocks: columns.div_ceil(THREADS * width * vectors as usize).clamp(1, 2 * multiprocessors),
            threads: THREADS,
            shared_bytes: THREADS / 32 * TALLIES_BYTES,
        })
    }
}
