//! csrc/cuda/normalize.cu: a norm, the quantization of each row with a scale of its own, or both.

use super::Template;
use super::reducer::{self, THREADS, ThreadGroup};
use super::strided_norm::line_axis;
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::{Epilogue, Varying, is_aligned_row_major};
use crate::backend::cuda::program::{Arguments, Definitions, Program};
use crate::backend::cuda::source::Source;
use crate::backend::{Knob, Space};
use crate::codegen::Chain;
use crate::error::Result;
use crate::op::{Link, Normalization, Op, Operand, Problem, Sequence};
use crate::tensor::{DType, TensorDesc};

/// The most elements of a row that one thread holds.
const HELD_VALUES: usize = 32;

/// The most shared memory for the rest of a block's rows. Every GPU has room for it.
const MAX_STAGED_BYTES: usize = 96 << 10;

/// A shorter row has too few vectors to repay the peeling of its ends.
const SHORTEST_PEELED_ROW: usize = 128;

pub(super) struct Norm;

pub(super) struct Job<'a> {
    source: Source<'a>,
    epilogue: Epilogue,
    /// The kind of norm and its epsilon. Rows that are only quantized have none.
    norm: Option<(Normalization, f32)>,
    sequence: Option<&'a Sequence>,
    /// The epilogue of the member that turns each row's largest magnitude into a scale.
    row_scale: Option<Epilogue>,
    /// The epilogue of the last member, which is a pointwise problem on the same rows.
    aux_output: Option<Epilogue>,
    multiprocessors: usize,
}

fn along_rows(problem: &Problem) -> Result<Epilogue> {
    Ok(Epilogue::along(Chain::after_op(problem)?, problem.dst().desc.rank() - 1))
}

/// What the template takes: a norm, perhaps with a pointwise problem that reads it, or a quantization of rows.
pub(super) trait Normed: super::Work {
    fn job(&self, target: &Target) -> Result<Option<Job<'_>>>;
}

impl Normed for Problem {
    fn job(&self, target: &Target) -> Result<Option<Job<'_>>> {
        let Op::Norm { ref src, kind, epsilon } = *self.op() else { return Ok(None) };
        let mut job = Job::new(src, along_rows(self)?, Some((kind, epsilon)), target);
        let columns = job.epilogue.columns();
        job.source.is_peeled = columns >= SHORTEST_PEELED_ROW
            && !columns.is_multiple_of(4)
            && src.params().next().is_none()
            && is_aligned_row_major(&src.desc)
            && job.epilogue.peel();
        Ok(Some(job))
    }
}

impl Normed for Sequence {
    fn job(&self, target: &Target) -> Result<Option<Job<'_>>> {
        let (first, quantizes_rows) = (&self.members[0].problem, self.quantizes_rows());
        let mut job = match first.op() {
            Op::Norm { src, kind, epsilon } if quantizes_rows || self.aux_output().is_some() => {
                Job::new(src, along_rows(first)?, Some((*kind, *epsilon)), target)
            }
            Op::Reduce { src, .. } if quantizes_rows => {
                let copy = Op::Pointwise { src: src.clone() };
                let copy = Problem::new(copy, Vec::new(), TensorDesc::new(DType::F32, src.dims())?.into())?;
                Job::new(src, along_rows(&copy)?, None, target)
            }
            _ => return Ok(None),
        };
        let mut aux_output = along_rows(self.last())?;
        if let (true, [.., scales, rounding]) = (quantizes_rows, &self.members[..]) {
            // Only the scale can pass in registers, so no chain may read another result.
            let results = |reads: &[Link]| {
                Vec::from_iter((1..reads.len()).filter(|&input| matches!(reads[input], Link::Result(_))))
            };
            match (&results(&scales.reads)[..], &results(&rounding.reads)[..]) {
                ([], &[input]) if aux_output.forward(input, false) => {}
                _ => return Ok(None),
            }
            job.row_scale = Some(along_rows(&scales.problem)?);
        }
        Ok(Some(Job { sequence: Some(self), aux_output: Some(aux_output), ..job }))
    }
}

impl<'a> Job<'a> {
    fn new(
        src: &'a Operand,
        epilogue: Epilogue,
        norm: Option<(Normalization, f32)>,
        target: &Target,
    ) -> Self {
        let (source, multiprocessors) = (Source::along(src, src.desc.rank() - 1), target.multiprocessors);
        Self { source, epilogue, norm, sequence: None, row_scale: None, aux_output: None, multiprocessors }
    }

    fn vectors(&self, width: u32) -> usize {
        self.epilogue.columns() / width as usize
    }

    pub(super) fn is_peeled(&self) -> bool {
        self.source.is_peeled
    }

    fn peels_at(&self, width: u32) -> bool {
        self.source.is_peeled && !self.epilogue.columns().is_multiple_of(width as usize)
    }

    /// The most vectors that a thread can hold.
    fn room(&self, width: u32) -> usize {
        (HELD_VALUES / self.source.fetched_words(width as usize).max(width as usize)).clamp(1, 8)
    }

    fn stores(&self, member: usize) -> bool {
        self.sequence.is_none_or(|sequence| sequence.kept.contains(&member))
    }

    /// Defines and appends what comes after the norm in `sequence`.
    fn emit_later_members(
        &self,
        sequence: &Sequence,
        definitions: &mut Definitions,
        arguments: &mut Arguments,
    ) {
        let last = sequence.members.len() - 1;
        for (member, name, epilogue) in
            [(last, "AuxOutput", &self.aux_output), (last - 1, "RowScale", &self.row_scale)]
        {
            let Some(epilogue) = epilogue else { continue };
            arguments.of_member(sequence, member, |arguments| {
                epilogue.emit_as(name, self.epilogue.is_huge(), definitions, arguments);
            });
        }
        definitions.line("#define HAS_AUX_OUTPUT");
        if let Some(load) = self.aux_output.as_ref().and_then(Epilogue::forwarded) {
            definitions
                .line(format_args!("#define SCALE_LOAD {load}"))
                .flag("STORES_SCALE", self.stores(last - 1));
        }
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
            .prefer("rows do not lie side by side in memory", |_| {
                line_axis(job.source.operand, job.source.indexer.columns.fastest).is_none()
            })
            .require("a row is whole vectors that are one load and fit in registers", |[width, _]| {
                let mut epilogues = job.aux_output.iter().chain([&job.epilogue]);
                job.source.is_peeled && width as usize <= job.source.vector()
                    || epilogues.all(|epilogue| reducer::fits(&job.source, epilogue, width as usize))
            })
            .require("each peeled element has a thread", |[width, group]| {
                !job.peels_at(width) || group >= 2 * (width - 1)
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
        let epilogues = job.aux_output.iter_mut().chain(&mut job.row_scale).chain([&mut job.epilogue]);
        epilogues.for_each(|epilogue| epilogue.generalize(Varying::Axes));
    }

    fn build(job: &Job<'_>, [width, size]: [u32; 2]) -> Result<Program> {
        let (Job { source, epilogue, .. }, group) = (job, ThreadGroup::new(size, None));
        let (kind, epsilon) = job.norm.unzip();
        let own_vectors = job.vectors(width).div_ceil(size as usize);
        let vector_bytes = width as usize * source.operand.dtype().size();
        let rest_bytes = own_vectors.saturating_sub(job.room(width)) * THREADS * vector_bytes;
        let stages_row = (1..=MAX_STAGED_BYTES).contains(&rest_bytes);
        let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
        definitions.int("THREADS", THREADS).int("WIDTH", width).int("AXES", source.indexer.rows.len());
        definitions
            .int("HELD", own_vectors.min(job.room(width)))
            .flag("HOLDS_ROW", own_vectors <= job.room(width))
            .flag("PEELS", job.peels_at(width))
            .flag("STAGES_ROW", stages_row)
            .flag("NORMALIZES", kind.is_some())
            .flag("SUBTRACTS_MEAN", kind == Some(Normalization::Layer))
            .flag("STORES_NORM", kind.is_some() && job.stores(0));
        let mut emit_norm = |arguments: &mut Arguments| {
            epilogue.emit(&mut definitions, arguments);
            source.emit("Source", &mut definitions, arguments);
        };
        if let Some(sequence) = job.sequence {
            arguments.of_member(sequence, 0, emit_norm);
            job.emit_later_members(sequence, &mut definitions, &mut arguments);
        } else {
            emit_norm(&mut arguments);
        }
        group.emit(&mut definitions);
        arguments
            .extents(&source.indexer.rows)
            .value([epsilon.unwrap_or(0.0), 1.0 / epilogue.columns() as f32]);
        Ok(Program {
            file: "normalize",
            implementation: format!("norm:{size}x{width}"),
            definitions,
            arguments,
            blocks: group.blocks(epilogue.rows()),
            threads: THREADS,
            shared_bytes: if stages_row {
                THREADS * size_of::<f32>() + rest_bytes
            } else {
                group.shared_bytes(size_of::<f32>())
            },
            prepass: None,
        })
    }
}
