//! The operations in which a group of threads works through a row: reductions, normalizations and ordered operations.

use super::candidate::{Candidate, distance};
use super::map::define_indices;
use crate::backend::vulkan::matrix::Split;
use crate::backend::vulkan::printer::{function_name, literal};
use crate::backend::vulkan::shader::{Shader, glsl};
use crate::backend::vulkan::target::Target;
use crate::backend::{Knob, Space};
use crate::codegen::{Arithmetic, Axis, Chain, Dialect, Function};
use crate::error::Result;
use crate::op::{Binary, Normalization, Op, PostOp, Problem, QuantParameter, Reduction, Term};
use crate::tensor::Quant;

const LEAST_THREADS: usize = 128;

/// The shared memory that a thread's partial results may take.
const PARTIAL_BYTES: usize = 16;

struct Rows<'a> {
    problem: &'a Problem,
    /// It serves the source and the result.
    split: Split,
    rows: usize,
    /// The source's.
    columns: usize,
    /// Whether the source's neighbours in memory belong to different rows.
    is_interleaved: bool,
}

pub(super) fn candidate<'a>(problem: &'a Problem, target: &'a Target) -> Candidate<'a> {
    let job = Rows::new(problem);
    let (columns, most) = (job.columns, target.max_threads.min(target.shared_bytes / PARTIAL_BYTES));
    let space = Space::new("rows", [Knob::new("group_size", &[1, 4, 16, 32, 128, 256, 1024])])
        .require("a group fits in a workgroup", move |[lanes]| lanes as usize <= most)
        .prefer("each thread has an element", move |[lanes]| lanes as usize <= columns.max(1));
    // A row gets the threads that make its loads coalesce, and more if there are too few rows to fill the device.
    let to_fill = target.busy_workgroups * 4 * LEAST_THREADS / job.rows;
    let best = to_fill.max(if job.is_interleaved { 1 } else { 32 }).min(columns / 4);
    Candidate::new(
        space,
        move |[lanes]| distance(lanes, best),
        move |[lanes]| job.build(target, lanes as usize),
    )
}

impl<'a> Rows<'a> {
    fn new(problem: &'a Problem) -> Self {
        let (src, dst) = (problem.op().operands()[0].desc, problem.dst().dims());
        let axes = match problem.op() {
            Op::Softmax { axis, .. }
            | Op::CumSum { axis, .. }
            | Op::TopK { axis, .. }
            | Op::Scatter { axis, .. } => {
                vec![*axis]
            }
            Op::Norm { .. } => vec![src.rank() - 1],
            _ => {
                let mut reduced =
                    Vec::from_iter((0..src.rank()).filter(|&axis| src.dims()[axis] != dst[axis]));
                reduced.sort_by_key(|&axis| std::cmp::Reverse(src.strides()[axis]));
                reduced
            }
        };
        let split = Split::along(src.rank(), axes);
        let count = |axes: &[usize]| axes.iter().map(|&axis| src.dims()[axis]).product();
        let is_interleaved = split.rows.contains(&Axis::innermost(&src).fastest);
        Self { problem, rows: count(&split.rows), columns: count(&split.columns), is_interleaved, split }
    }

    fn build(&self, target: &Target, lanes: usize) -> Result<Shader> {
        let Self { problem, split, .. } = self;
        let (op, src, chain) = (problem.op(), problem.op().operands()[0], Chain::after_op(problem)?);
        let (mut shader, arithmetic) =
            (Shader::new(op.name(), lanes.max(LEAST_THREADS), target), chain.arithmetic);
        shader.workgroups = self.rows.div_ceil(shader.threads / lanes);
        shader.define("ROWS", self.rows).define("COLUMNS", self.columns);
        shader.define("LANES", lanes).define("INTERLEAVED", self.is_interleaved);
        let read_as = match op {
            Op::TopK { .. } if src.is_plain_integer() => Arithmetic::Integer,
            Op::TopK { .. } => Arithmetic::Real,
            _ => arithmetic,
        };
        shader.reader("source", (src, src.dims()), split, read_as, 1)?;
        shader.epilogue(&chain, &split.matrix(chain.tensors()), 1)?;
        shader.append(glsl!("rows"));
        match op {
            Op::Reduce { kind, .. } => {
                let (combine, identity) = match kind {
                    Reduction::Mean | Reduction::Sum => (Binary::Add, 0.0),
                    Reduction::Max => (Binary::Max, f64::NEG_INFINITY),
                    Reduction::Min => (Binary::Min, f64::INFINITY),
                    Reduction::AbsMax => (Binary::Max, 0.0),
                };
                shader.define("COMBINE", function_name(Function::Binary(combine)));
                shader
                    .define("IDENTITY", literal(arithmetic, identity))
                    .define("IS_MEAN", *kind == Reduction::Mean);
                shader.define("OF_MAGNITUDES", *kind == Reduction::AbsMax).append(glsl!("reduce"))
            }
            Op::DynamicQuant { kind, .. } => {
                shader.define("IS_SCALE", *kind == QuantParameter::Scale).append(glsl!("range"))
            }
            Op::Norm { kind, epsilon, .. } => {
                shader.define("EPSILON", literal(arithmetic, (*epsilon).into()));
                shader.define("IS_CENTRED", *kind == Normalization::Layer).append(glsl!("norm"))
            }
            Op::TopK { axis, largest, .. } => {
                shader.define("COUNT", problem.dst().dims()[*axis]);
                shader.define("WANTS_LARGEST", largest).append(glsl!("topk"))
            }
            Op::Scatter { indices, updates, axis, combine, .. } => {
                define_indices(&mut shader, (indices, indices.dims()), split, self.columns)?;
                shader.reader("updates", (updates, updates.dims()), split, arithmetic, 1)?;
                if let Some(function) = combine {
                    self.define_destination(&mut shader, arithmetic)?;
                    shader.define("COMBINE", function_name(Function::Binary(*function)));
                }
                shader.define("UPDATES", updates.dims()[*axis]).append(glsl!("scatter"))
            }
            Op::CumSum { .. } => shader.append(glsl!("cumsum")),
            _ => shader.append(glsl!("softmax")),
        };
        Ok(shader)
    }

    /// Defines the reader `destination`, which gives what the result holds so far.
    fn define_destination(&self, shader: &mut Shader, arithmetic: Arithmetic) -> Result<()> {
        let held = PostOp::Binary(Binary::Add, [Term::Destination(Quant::IDENTITY), Term::Scalar(0.0)]);
        let chain = Chain::new(Dialect::Scalar, arithmetic, None, &[held], self.problem.dst())?;
        shader.chain_reader("destination", &chain, &self.split.matrix(chain.tensors()), 1)
    }
}
