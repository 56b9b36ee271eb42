//! How each value of a fused graph is used, and the layouts that follow from that.

use std::ops::Index;

use crate::backend::LayoutPreference;
use crate::error::Result;
use crate::graph::{Graph, Node, Value, ViewOp};
use crate::op::{Op, Problem};
use crate::tensor::TensorDesc;

/// Rows of up to this many channels are not padded. They would grow fourfold, and such convolutions have their own kernels.
const MAX_UNPADDED_CHANNELS: usize = 4;

/// Accesses of fewer bytes than this cost more than padding does.
const NARROWEST_ACCESS: usize = 8;

/// A source is not transposed for a shorter axis than this, since the kernels for such few channels take any layout.
const SHORTEST_TRANSPOSED: usize = 16;

/// For a source with fewer elements than this, the launch that transposes it costs more than strided loads do.
const FEWEST_TRANSPOSED: usize = 1 << 14;

/// The same for an operand of a chain. Its strided loads cost less, since many threads overlap them.
const FEWEST_TRANSPOSED_IN_CHAIN: usize = 1 << 20;

/// How the caller and later nodes use a value.
#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    /// Its position among the graph's inputs, if it is one.
    pub input: usize,
    pub output: Option<usize>,
    /// An output that transposes and reshapes make of it.
    pub viewed_as_output: Option<usize>,
    /// Whether a convolution or a pooling reads or writes it, or a slice of it. A residual that one adds counts too.
    pub is_image: bool,
    /// Whether it, or a slice of it, is the source of a product or a pooling.
    pub is_source: bool,
    /// The axis that a dense integer layer sums over, if one takes it or a slice of it as its source.
    pub summed_axis: Option<usize>,
    /// The axis along which a product, an attention or a pooling reads it in vectors, directly or through transposes.
    pub contiguous_axis: Option<usize>,
    /// A transpose that reads it, or else a reshape. Either may come after its dynamic quantization.
    pub viewed_by: Option<Value>,
}

pub(super) struct Usages {
    each: Vec<Usage>,
    pub preference: LayoutPreference,
}

impl Usages {
    pub fn new(graph: &Graph, preference: LayoutPreference) -> Self {
        let mut each = vec![Usage::default(); graph.nodes().len()];
        for (index, port) in graph.inputs().iter().enumerate() {
            each[port.value.index()].input = index;
        }
        for (index, port) in graph.outputs().iter().enumerate() {
            each[port.value.index()].output.get_or_insert(index);
        }
        for (value, problem) in graph.problems() {
            let (node, op, rank) = (&graph[value], problem.op(), problem.dst().desc.rank());
            let slides_a_window = matches!(op, Op::Conv(_) | Op::Pool { .. });
            for &read in node.inputs().iter().chain([&value]).filter(|_| slides_a_window) {
                each[read.index()].is_image |= graph[read].desc().rank() == rank;
            }
            let is_heavy = slides_a_window || op.product().is_some();
            if let Some(source) = is_heavy.then(|| node.input_of(op.operands()[0])).flatten() {
                let usage = &mut each[source.index()];
                (usage.is_source, usage.summed_axis) = (true, usage.summed_axis.or(summed_axis(op)));
            }
            for (source, axis) in read_in_vectors(node, op) {
                each[source.index()].contiguous_axis.get_or_insert(axis);
            }
        }
        for (value, node) in graph.nodes().rev() {
            let (Some(view), part) = (node.as_view(), each[value.index()]) else { continue };
            let whole = &mut each[node.inputs()[0].index()];
            if matches!(view, ViewOp::Transpose(_) | ViewOp::Reshape(_)) {
                whole.viewed_as_output = whole.viewed_as_output.or(part.output).or(part.viewed_as_output);
            }
            match view {
                ViewOp::Transpose(order) => {
                    whole.viewed_by = Some(value);
                    whole.contiguous_axis =
                        whole.contiguous_axis.or(part.contiguous_axis.map(|axis| order[axis]));
                }
                ViewOp::Reshape(_) => whole.viewed_by = whole.viewed_by.or(Some(value)),
                ViewOp::Slice { .. } => {
                    whole.is_image |= part.is_image;
                    whole.is_source |= part.is_source;
                    whole.summed_axis = whole.summed_axis.or(part.summed_axis);
                }
                _ => {}
            }
        }
        for (value, problem) in graph.problems() {
            if let Some(source) = problem.quantized_floats().and_then(|src| graph[value].input_of(src)) {
                each[source.index()].viewed_by =
                    each[source.index()].viewed_by.or(each[value.index()].viewed_by);
            }
        }
        Self { each, preference }
    }

    /// The layout for `value`: `dense`, or that with padded rows if a product would then read it faster, or if it is an
    /// image whose pixels could otherwise be read and written only a few bytes at a time.
    pub fn padded_for_products(&self, value: Value, dense: TensorDesc) -> Result<TensorDesc> {
        let Usage { summed_axis, is_image, viewed_by, .. } = self[value];
        let is_ragged = is_image
            && viewed_by.is_none()
            && !(dense.dims()[1] * dense.dtype().size()).is_multiple_of(NARROWEST_ACCESS);
        summed_axis.or(is_ragged.then_some(1)).map_or(Ok(dense), |axis| self.padded(dense, axis))
    }

    /// The layout for a batch of matrices: `dense`, or that with padded rows if they could otherwise be written only a few
    /// bytes at a time.
    pub fn padded_matrices(&self, value: Value, dense: TensorDesc) -> Result<TensorDesc> {
        let (last, usage) = (dense.rank() - 1, self[value]);
        let is_ragged = !(dense.dims()[last] * dense.dtype().size()).is_multiple_of(NARROWEST_ACCESS);
        if is_ragged && usage.viewed_by.is_none() { self.padded(dense, last) } else { Ok(dense) }
    }

    /// A dense layout with a gap after each row along `axis`, so that every row starts as the device prefers. It is
    /// unchanged unless that is the fastest axis.
    pub fn padded(&self, dense: TensorDesc, axis: usize) -> Result<TensorDesc> {
        let (dtype, mut dims) = (dense.dtype(), dense.dims().to_vec());
        dims[axis] = match dims[axis] {
            _ if dense.strides()[axis] != 1 || dense.is_empty() => return Ok(dense),
            3 if self.preference.pads_rgb && dtype.is_int8() => 4,
            ..=MAX_UNPADDED_CHANNELS => return Ok(dense),
            channels => channels.next_multiple_of(self.preference.row_alignment.div_ceil(dtype.size())),
        };
        let wide = TensorDesc::dense(dtype, &dims, dense.memory_order().into_iter())?;
        TensorDesc::strided(dtype, dense.dims(), wide.strides())
    }

    /// A layout in which `axis` is the fastest, if reading `desc` along that axis would cost more than transposing it.
    pub fn transposed(&self, desc: &TensorDesc, axis: usize) -> Result<Option<TensorDesc>> {
        let is_broadcast = desc.axes().any(|(dim, stride)| dim > 1 && stride == 0);
        if !self.preference.transposes_sources
            || desc.strides()[axis] == 1
            || desc.dims()[axis] < SHORTEST_TRANSPOSED
            || desc.len() < FEWEST_TRANSPOSED
            || is_broadcast
        {
            return Ok(None);
        }
        let order = (0..desc.rank()).filter(|&other| other != axis).chain([axis]);
        self.padded(TensorDesc::dense(desc.dtype(), desc.dims(), order)?, axis).map(Some)
    }

    /// Whether the readers of `value` lose nothing if it lies in a slice of a larger tensor.
    pub fn reads_well_from(&self, value: Value, slice: &TensorDesc) -> bool {
        let LayoutPreference { row_alignment, reads_slices, .. } = self.preference;
        let is_aligned = |axis: usize| {
            let strides = slice.strides().iter().enumerate().filter(|&(other, _)| other != axis);
            let mut bytes = strides.map(|(_, stride)| stride * slice.dtype().size());
            slice.alignment() >= row_alignment && bytes.all(|stride| stride.is_multiple_of(row_alignment))
        };
        !self[value].is_source || reads_slices && self[value].summed_axis.is_none_or(is_aligned)
    }
}

impl Index<Value> for Usages {
    type Output = Usage;

    fn index(&self, value: Value) -> &Usage {
        &self.each[value.index()]
    }
}

fn summed_axis(op: &Op) -> Option<usize> {
    let (src, weights, _) = op.product().filter(|_| op.is_integer_product())?;
    weights.as_constant()?;
    match op {
        Op::Conv(conv) => (conv.groups < src.dims()[1]).then_some(1),
        _ => Some(src.desc.rank() - 1),
    }
}

/// The values that a node reads in vectors, each with the axis of those. A float product has none, since it copies its
/// source anyway.
pub(super) fn read_in_vectors<'a>(node: &'a Node, op: &'a Op) -> impl Iterator<Item = (Value, usize)> + 'a {
    op.operands().into_iter().enumerate().filter_map(move |(position, operand)| {
        let axis = match (op, position) {
            (Op::Conv(_) | Op::MatMul(_), _) if !op.is_integer_product() => return None,
            (Op::Conv(_) | Op::Pool { .. }, 0) => 1,
            (Op::MatMul(_), 0) | (Op::Attention(_), 0 | 2) => operand.desc.rank() - 1,
            (Op::MatMul(_) | Op::Attention(_), 1) => operand.desc.rank() - 2,
            // Masks and biases are read along the keys.
            (Op::Attention(_), _) => operand.desc.rank().checked_sub(1)?,
            _ => return None,
        };
        Some((node.input_of(operand)?, axis))
    })
}

/// The large values that the chain of a pointwise step or a gather reads, each with the fastest axis of the result.
pub(super) fn read_by_chain<'a>(
    node: &'a Node,
    problem: &'a Problem,
    result: &'a TensorDesc,
) -> impl Iterator<Item = (Value, usize)> + 'a {
    let is_streamed = matches!(problem.op(), Op::Pointwise { .. } | Op::Gather { .. })
        && result.len() >= FEWEST_TRANSPOSED_IN_CHAIN;
    let whole =
        problem.chain_operands().filter(move |operand| is_streamed && operand.dims() == result.dims());
    whole.filter_map(|operand| Some((node.input_of(operand)?, *result.memory_order().last()?)))
}
