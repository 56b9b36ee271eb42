//! csrc/cuda/normalize.cu: a norm alone, or with the quantization of its result beside it.

use super::Template;
use super::reducer::{self, THREADS, ThreadGroup};
use super::strided_norm::line_axis;
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::{Epilogue, Varying};
use crate::backend::cuda::program::{Arguments, Definitions, Program};
use crate::backend::cuda::source::Source;
use crate::backend::{Knob, Space};
use crate::codegen::Chain;
use crate::error::Result;
use crate::op::{Normalization, Op, Problem, Sequence};

/// The most elements of a row that one thread holds.
const HELD_VALUES: usize = 32;

pub(super) struct Norm;

pub(super) struct Job<'a> {
    source: Source<'a>,
    epilogue: Epilogue,
    kind: Normalization,
    epsilon: f32,
    /// The sequence, and the epilogue of its second member.
    second: Option<(&'a Sequence, Epilogue)>,
    multiprocessors: usize,
}

/// What the template takes: a norm, and perhaps a pointwise problem that reads it.
pub(super) trait Normed: super::Work {
    fn job(&self, target: &Target) -> Result<Option<Job<'_>>>;
}

impl Normed for Problem {
    fn job(&self, target: &Target) -> Result<Option<Job<'_>>> {
        let Op::Norm { ref src, kind, epsilon } = *self.op() else { return Ok(None) };
        let axis = src.desc.rank() - 1;
        Ok(Some(Job {
            source: Source::along(src, axis),
            epilogue: Epilogue::along(Chain::after_op(self)?, axis),
            kind,
            epsilon,
            second: None,
            multiprocessors: target.multiprocessors,
        }))
    }
}

impl Normed for Sequence {
    fn job(&self, target: &Target) -> Result<Option<Job<'_>>> {
        let Some(second) = self.follower() else { return Ok(None) };
        let Some(job) = self.members[0].problem.job(target)? else { return Ok(None) };
        let epilogue = Epilogue::along(Chain::after_op(second)?, second.dst().desc.rank() - 1);
        Ok(Some(Job { second: Some((self, epilogue)), ..job }))
    }
}

impl Job<'_> {
    fn vectors(&self, width: u32) -> usize {
        self.epilogue.columns() / width as usize
    }

    /// The most vectors that a thread can hold.
    fn room(&self, width: u32) -> usize {
        (HELD_VALUES / self.source.fetched_words(width as usize).max(width as usize)).clamp(1, 8)
    }
}

impl<W: Normed> Template<2, W> for Norm {
    const NAME: &'static str = "norm";
    type Job<'a> = Job<'a>;

    fn accept<'a>(work: &'a W, target: &Target) -> Result<Option<Job<'a>>> {
        work.job(target)
    }

    fn space<'a>(job: &'a Job<'_>) -> Space<'a, 2> {
        Space::new("norm", [Knob::new("width", &[1, 2, 4, 8]), Knob::new("group_size", ThreadGroup::SIZES)])
            .prefer("rows do not lie side by side in memory", |_| line_axis(job.source.operand).is_none())
            .require("a row is whole vectors that are one load and fit in registers", |[width, _]| {
                let mut epilogues = job.second.iter().map(|(_, epilogue)| epilogue).chain([&job.epilogue]);
                epilogues.all(|epilogue| reducer::fits(&job.source, epilogue, width as usize))
            })
            .require("a thread group is less than twice as wide as a row", |[width, group]| {
                (group as usize) < 2 * job.vectors(width)
            })
    }

    /// The best is the smallest thread group that holds a row, or a larger one while the GPU has threads to spare.
    fn cost(job: &Job<'_>, [width, group]: [u32; 2]) -> f64 {
        let holding = job.vectors(width).div_ceil(job.room(width)).next_power_of_two();
        let best = holding.max(512 * job.multiprocessors / job.epilogue.rows());
        f64::from(group.ilog2().abs_diff(best.ilog2())) - f64::from(16 * width)
    }

    fn generalize(job: &mut Job<'_>, _: &mut [u32; 2]) {
        let second = job.second.iter_mut().map(|(_, epilogue)| epilogue);
        second.chain([&mut job.epilogue]).for_each(|epilogue| epilogue.generalize(Varying::Axes));
    }

    fn build(job: &Job<'_>, [width, size]: [u32; 2]) -> Result<Program> {
        let (Job { source, epilogue, .. }, group) = (job, ThreadGroup::new(size, None));
        let own_vectors = job.vectors(width).div_ceil(size as usize);
        let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
        definitions.int("THREADS", THREADS).int("WIDTH", width).int("AXES", source.indexer.rows.len());
        definitions
            .int("HELD", own_vectors.min(job.room(width)))
            .flag("HOLDS_ROW", own_vectors <= job.room(width));
        definitions.flag("SUBTRACTS_MEAN", job.kind == Normalization::Layer);
        let mut emit_norm = |arguments: &mut Arguments| {
            epilogue.emit(&mut definitions, arguments);
            source.emit("Source", &mut definitions, arguments);
        };
        if let Some((sequence, second)) = &job.second {
            arguments.of_member(sequence, 0, emit_norm);
            arguments.of_member(sequence, 1, |arguments| {
                second.emit_as("SecondEpilogue", epilogue.is_huge(), &mut definitions, arguments);
            });
            definitions.line("#define SECOND_EPILOGUE SecondEpilogue");
        } else {
            emit_norm(&mut arguments);
        }
        group.emit(&mut definitions);
        arguments.extents(&source.indexer.rows).value(job.epsilon).value(1.0 / epilogue.columns() as f32);
        Ok(Program {
            file: "normalize",
            implementation: format!("norm:{size}x{width}"),
            definitions,
            arguments,
            blocks: group.blocks(epilogue.rows()),
            threads: THREADS,
            shared_bytes: group.shared_bytes(size_of::<f32>()),
            prepass: None,
        })
    }
}
