//! Finds the constants that are dequantized only to be multiplied or looked up, so that they can stay packed.
//!
//! A `MatMul` or a `Gemm` of 4-bit or blocked weights moves to [`DOMAIN`], and reads the dequantize's inputs itself.

use std::collections::HashMap;

use super::proto::{self, Attribute};
use crate::op::Packing;

/// The domain of the products that this pass writes. Their inputs are the source, the [packed](proto::Tensor::packed_axis)
/// weights, the scales, the zero points and the addend. They keep their attributes, and gain the four below.
pub(super) const DOMAIN: &str = "qfuse.weight_only";

/// The axis of the stored weights that is summed, and its length.
pub(super) const SUMMED_AXIS: &str = "__summed_axis";
pub(super) const DEPTH: &str = "__depth";
/// The dequantize's `block_size`.
pub(super) const BLOCK: &str = "__block";
/// The bits of a weight. A `GatherBlockQuantized` has it too, if this pass has packed its table.
pub(super) const BITS: &str = "__bits";

/// Rewrites a sorted graph, and returns whether any node has changed. Some may then be unused.
pub(super) fn keep_packed(graph: &mut proto::Graph) -> bool {
    let finder = Finder::new(graph);
    let changes = graph.node.iter().enumerate().filter_map(|(at, node)| Some((at, finder.change(node)?)));
    let (changes, mut packed) = (Vec::from_iter(changes), HashMap::new());
    let has_changes = !changes.is_empty();
    for (position, Change { mut node, input, initializer, axis }) in changes {
        let mut tensor =
            proto::Tensor { packed_axis: Some(axis as u32), ..graph.initializer[initializer].clone() };
        let Some(node) = node.as_mut() else {
            graph.initializer[initializer] = tensor;
            continue;
        };
        // Other nodes may still read the constant as it was.
        tensor.name = format!("{} (packed along axis {axis})", tensor.name);
        node.input[input].clone_from(&tensor.name);
        graph.node[position] = std::mem::take(node);
        packed.insert(tensor.name.clone(), tensor);
    }
    graph.initializer.extend(packed.into_values());
    has_changes
}

/// An initializer to pack along an axis, and the node that then reads it as this input. Without a node, it has 8 bits and only
/// its layout changes.
struct Change {
    node: Option<proto::Node>,
    input: usize,
    initializer: usize,
    axis: usize,
}

struct Finder<'a> {
    graph: &'a proto::Graph,
    initializers: HashMap<&'a str, usize>,
    writers: HashMap<&'a str, &'a proto::Node>,
}

impl<'a> Finder<'a> {
    fn new(graph: &'a proto::Graph) -> Self {
        let writers = graph.node.iter().filter_map(|node| Some((node.output.first()?.as_str(), node)));
        let initializers =
            graph.initializer.iter().enumerate().map(|(at, tensor)| (tensor.name.as_str(), at));
        Self { graph, initializers: initializers.collect(), writers: writers.collect() }
    }

    /// The initializer that a node reads as this input, and its position.
    fn constant(&self, node: &proto::Node, input: usize) -> Option<(usize, &'a proto::Tensor)> {
        let position = *self.initializers.get(node.input.get(input)?.as_str())?;
        Some((position, &self.graph.initializer[position]))
    }

    fn writer(&self, node: &proto::Node, input: usize, op_type: &str) -> Option<&'a proto::Node> {
        self.writers.get(node.input.get(input)?.as_str()).copied().filter(|writer| writer.op_type == op_type)
    }

    fn change(&self, node: &proto::Node) -> Option<Change> {
        match node.op_type.as_str() {
            "MatMul" | "Gemm" if node.is_standard() => self.product(node),
            "GatherBlockQuantized" => self.table(node),
            _ => None,
        }
    }

    /// Packs 4-bit rows, if they are whole bytes and are looked up whole.
    fn table(&self, node: &proto::Node) -> Option<Change> {
        let (initializer, table) = self.constant(node, 0)?;
        let (axis, picked) = (table.dims.len().checked_sub(1)?, node.int("gather_axis").unwrap_or(0));
        (table.has_4_bits && table.dims[axis] % 2 == 0 && ![-1, axis as i64].contains(&picked))
            .then_some(())?;
        let mut node = node.clone();
        node.attribute.push(Attribute::of_int(BITS, 4));
        Some(Change { node: Some(node), input: 0, initializer, axis })
    }

    fn product(&self, node: &proto::Node) -> Option<Change> {
        let transpose = self.writer(node, 1, "Transpose");
        let swaps = transpose.is_some_and(|each| each.attribute.iter().all(|order| order.ints == [1, 0]));
        let dequantize = match transpose {
            Some(transpose) => self.writer(transpose, 0, "DequantizeLinear").filter(|_| swaps)?,
            None => self.writer(node, 1, "DequantizeLinear")?,
        };
        let axis = usize::from(swaps != node.int("transB").is_some_and(|flag| flag != 0));
        let ((initializer, weights), (_, scales)) =
            (self.constant(dequantize, 0)?, self.constant(dequantize, 1)?);
        let zero_points = dequantize.input.get(2).cloned().unwrap_or_default();
        let is_known = zero_points.is_empty() || self.constant(dequantize, 2).is_some();
        let is_bytes = matches!(weights.data_type, 2 | 3);
        (weights.dims.len() == 2 && is_bytes && is_known && node.input.len() <= 3).then_some(())?;

        let is_per_tensor = scales.dims.iter().all(|&dim| dim == 1);
        let block = dequantize.int("block_size").filter(|_| !is_per_tensor).unwrap_or(0);
        let varies_along = dequantize.int("axis").unwrap_or(1);
        let varies_along = |axis: usize| [axis as i64, axis as i64 - 2].contains(&varies_along);
        let suits = match block {
            // With a quantized source, this is an integer product.
            0 if self.writer(node, 0, "DequantizeLinear").is_some() => false,
            0 => is_per_tensor || varies_along(1 - axis),
            ..0 => false,
            _ => {
                varies_along(axis)
                    && (block >= weights.dims[axis] || block % *Packing::BLOCKS.start() as i64 == 0)
            }
        };
        suits.then_some(())?;
        // Whether 8-bit weights without blocks meet integers or floats is for fusion to find.
        let node = (block > 0 || weights.has_4_bits).then(|| {
            let mut product = proto::Node { domain: DOMAIN.into(), ..node.clone() };
            product.input.splice(2..2, [dequantize.input[1].clone(), zero_points]);
            let bits = if weights.has_4_bits { 4 } else { 8 };
            let added =
                [(SUMMED_AXIS, axis as i64), (DEPTH, weights.dims[axis]), (BLOCK, block), (BITS, bits)];
            product.attribute.extend(added.map(|(name, value)| Attribute::of_int(name, value)));
            product
        });
        Some(Change { node, input: 1, initializer, axis })
    }
}
