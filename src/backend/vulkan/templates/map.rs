//! The operations in which each thread computes a few elements alone: pointwise chains, pools and data movement.

use super::candidate::{Candidate, distance};
use crate::backend::vulkan::matrix::{Matrix, Split};
use crate::backend::vulkan::printer::literal;
use crate::backend::vulkan::shader::{Address, Shader, glsl};
use crate::backend::vulkan::target::Target;
use crate::backend::{Knob, Space};
use crate::codegen::{Arithmetic, Axis, Chain, Indexer};
use crate::error::Result;
use crate::op::{Op, Operand, Pooling, Problem, Taps};
use crate::tensor::{DType, Tensor, TensorDesc};

const THREADS: usize = 128;

struct Map<'a> {
    problem: &'a Problem,
    chain: Chain,
    matrix: Matrix,
    /// The axis that the columns run along, unless it is pointwise.
    axis: usize,
    /// The rows that lie between one column and the next in the result's memory.
    inner: usize,
}

pub(super) fn candidate<'a>(problem: &'a Problem, target: &'a Target) -> Result<Candidate<'a>> {
    let map = Map::new(problem)?;
    let (columns, inner) = (map.matrix.column_count(), map.inner);
    let fits = move |width: usize| match problem.op() {
        _ if width == 1 => true,
        Op::Concat { sources, axis } => {
            inner == 1 && sources.iter().all(|each| each.dims()[*axis] % width == 0)
        }
        Op::Pointwise { .. } | Op::Pool { .. } => inner == 1 && columns % width == 0,
        _ => false,
    };
    let space = Space::new("map", [Knob::new("width", &[1, 2, 4, 8, 16])])
        .require("a thread's columns are whole, neighbouring vectors", move |[width]| fits(width as usize));
    let sizes = map.chain.tensors().map(|desc| desc.dtype().size());
    let best = (16 / sizes.max().unwrap_or(1)).min(8);
    Ok(Candidate::new(
        space,
        move |[width]| distance(width, best),
        move |[width]| map.build(target, width as usize),
    ))
}

impl<'a> Map<'a> {
    fn new(problem: &'a Problem) -> Result<Self> {
        let dst = &problem.dst().desc;
        let axis = match problem.op() {
            Op::Pointwise { src } => {
                let chain = Chain::from_source(problem, src)?;
                let matrix = Indexer::in_memory_order(chain.tensors()).into();
                return Ok(Self { problem, chain, matrix, axis: 0, inner: 1 });
            }
            Op::Pool { .. } => 1,
            Op::Gather { axis, .. } | Op::Concat { axis, .. } => *axis,
            _ => Axis::innermost(dst).fastest,
        };
        let chain = Chain::after_op(problem)?;
        let matrix = Indexer::along(chain.tensors(), axis).into();
        let is_innermost = Axis::of(dst, axis).stride(dst) <= 1;
        let inner = if is_innermost { 1 } else { dst.dims()[axis + 1..].iter().product() };
        Ok(Self { problem, chain, matrix, axis, inner })
    }

    fn build(&self, target: &Target, width: usize) -> Result<Shader> {
        let (op, dims, arithmetic) = (self.problem.op(), self.problem.dst().dims(), self.chain.arithmetic);
        let (rows, columns) = (self.matrix.row_count(), self.matrix.column_count());
        let (mut shader, split) =
            (Shader::new(op.name(), THREADS, target), Split::along(dims.len(), [self.axis]));
        shader.workgroups = (rows * columns / width).div_ceil(THREADS);
        shader.define("ROWS", rows).define("COLUMNS", columns).define("INNER", self.inner);
        shader.epilogue(&self.chain, &self.matrix, width)?;
        shader.append(glsl!("map"));
        match op {
            Op::Pool { src, kind, window } => {
                shader.reader("source", (src, src.dims()), &split, arithmetic, width)?;
                shader.define("IS_MAX", *kind == Pooling::Max);
                shader.define("COUNTS_PADDING", *kind == Pooling::AverageWithPadding);
                shader.define_pair("END", [0, 1].map(|axis| src.dims()[2 + axis] + window.pad_after[axis]));
                shader.window(window, src.dims(), dims).append(glsl!("pool"));
            }
            Op::Gather { src, indices, axis } => {
                let mut source_dims = dims.to_vec();
                source_dims[*axis] = src.dims()[*axis];
                shader.reader("source", (src, &source_dims), &split, arithmetic, 1)?;
                define_indices(&mut shader, (indices, dims), &split, src.dims()[*axis])?;
                shader.append(glsl!("gather"));
            }
            Op::Concat { sources, axis } => {
                let (mut list, mut start) = (String::new(), 0);
                for (index, source) in sources.iter().enumerate().filter(|(_, each)| !each.desc.is_empty()) {
                    let end = start + source.dims()[*axis];
                    shader.reader(
                        &format!("source{index}"),
                        (source, source.dims()),
                        &split,
                        arithmetic,
                        width,
                    )?;
                    list += &format!("SOURCE(source{index}, {start}u, {end}u) ");
                    start = end;
                }
                shader.define("SOURCES", list).append(glsl!("concat"));
            }
            Op::Resample { src, axes, fill } => {
                shader.reader("source", (src, src.dims()), &Split::along(dims.len(), []), arithmetic, 1)?;
                define_taps(&mut shader, axes)?;
                shader.define("RESULT_DIMS", array(dims, 1)).define("SOURCE_DIMS", array(src.dims(), 1));
                shader.define("COLUMN_AXIS", self.axis).define("FILL", literal(arithmetic, (*fill).into()));
                shader.append(glsl!("resample"));
            }
            _ => _ = shader.append(glsl!("pointwise")),
        }
        Ok(shader)
    }
}

/// Defines the reader `indices`, and appends index.glsl for an axis of this length.
pub(super) fn define_indices(
    shader: &mut Shader,
    indices: (&Operand, &[usize]),
    split: &Split,
    length: usize,
) -> Result<()> {
    shader.reader("indices", indices, split, Arithmetic::Integer, 1)?;
    let flag = shader.point_at(Address::FaultFlag, &TensorDesc::new(DType::S32, &[])?, true)?;
    shader.define("FAULT_FLAG", flag).define("LENGTH", length).append(glsl!("index"));
    Ok(())
}

/// Joins the tables of all axes into one of indices and one of weights.
fn define_taps(shader: &mut Shader, axes: &[Option<Taps>]) -> Result<()> {
    let (mut indices, mut weights, mut counts, mut starts) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for taps in axes {
        starts.push(indices.len());
        counts.push(taps.as_ref().map_or(0, |taps| taps.indices.dims()[1]));
        if let Some(taps) = taps {
            indices.extend(taps.indices.to_vec::<i32>()?);
            weights.extend(taps.weights.as_ref().map_or(Ok(Vec::new()), Tensor::to_vec::<f32>)?);
            weights.resize(indices.len(), 1.0);
        }
    }
    let (dims, split) = ([indices.len()], Split::along(1, [0]));
    let [indices, weights] =
        [Tensor::new(&dims, &indices)?, Tensor::new(&dims, &weights)?].map(Operand::constant);
    shader.reader("tap_indices", (&indices, &dims), &split, Arithmetic::Integer, 1)?;
    shader.reader("tap_weights", (&weights, &dims), &split, Arithmetic::Real, 1)?;
    let tables = || axes.iter().flatten();
    shader.define("COMBINATIONS", tables().map(|taps| taps.indices.dims()[1]).product::<usize>());
    shader.define("IS_WEIGHTED", u8::from(tables().any(|taps| taps.weights.is_some())));
    shader.define("TAP_COUNTS", array(&counts, 0)).define("TABLE_STARTS", array(&starts, 0));
    Ok(())
}

/// An array with an entry for each axis. GLSL has no empty arrays, so a scalar gets one axis with `otherwise`.
fn array(values: &[usize], otherwise: usize) -> String {
    let values = if values.is_empty() { &[otherwise] } else { values };
    format!("uint[]({})", Vec::from_iter(values.iter().map(|value| format!("{value}u"))).join(", "))
}
