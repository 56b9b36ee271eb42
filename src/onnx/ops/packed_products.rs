//! Products of floats and packed weights: `MatMulNBits`, and those that [`weight_only`] finds.

use super::product;
use super::shape::{with_axes, without_axes};
use crate::error::{Result, ensure, error, supported};
use crate::graph::Value;
use crate::onnx::node::Node;
use crate::onnx::{packing, tensors, weight_only};
use crate::op::{MatMul, Op, Operand, Packing, Param, Quantization};
use crate::tensor::{DType, Tensor, TensorDesc};

/// The positions of the node's inputs.
const WEIGHTS: usize = 1;
const SCALES: usize = 2;
const ZERO_POINTS: usize = 3;

/// `[K, N]` weights as a model stores them.
struct Weights {
    /// `[bytes, N]`.
    stored: Tensor,
    bits: usize,
    depth: usize,
    /// Any multiple of 16, or at least `depth`.
    block: usize,
    /// Floats that broadcast to `[blocks, N]`.
    scales: Tensor,
    /// Floats or bytes that broadcast to `[blocks, N]`.
    zero_points: Param<i32>,
}

impl Weights {
    /// A block that no kernel takes is split into several with the same scale.
    fn operand(self, node: &Node) -> Result<Operand> {
        let Self { stored, bits, depth, block, scales, zero_points } = self;
        let kept = (block < depth).then(|| (1 << block.trailing_zeros()).min(*Packing::BLOCKS.end()));
        let (blocks, repeats) = kept.map_or((1, 1), |kept| (depth.div_ceil(kept), block / kept));
        let convert = |position: usize, given: &Tensor| {
            let dtype = if given.dtype().is_float() { DType::F32 } else { given.dtype() };
            if dtype == given.dtype() && repeats == 1 {
                return Ok(given.clone());
            }
            let [rows, columns] = [given.dims()[0], given.dims()[1]];
            node.derived(position, format!("for {blocks} blocks of {repeats}"), given, || {
                let values = given.viewed_as(given.desc().permuted(&[1, 0])?)?.to_values();
                let repeated = values
                    .chunks(rows)
                    .flat_map(|column| (0..blocks).map(move |block| column[(block / repeats).min(rows - 1)]));
                let by_columns = TensorDesc::new(dtype, &[columns, blocks])?;
                Tensor::from_values(by_columns, repeated)?.viewed_as(by_columns.permuted(&[1, 0])?)
            })
        };
        let zero_point = match zero_points.tensor().and_then(Operand::as_constant) {
            Some(given) => convert(ZERO_POINTS, given)?.into(),
            None => zero_points,
        };
        let quantization = Quantization { scale: convert(SCALES, &scales)?.into(), zero_point };
        let is_float = quantization.zero_point.tensor().is_some_and(|tensor| tensor.dtype().is_float());
        // Only packed weights have float zero points, so 8-bit ones then keep a block, however long a column is.
        let block = kept.or((is_float && bits == 8).then_some(*Packing::BLOCKS.end()));
        Ok(Operand::constant(stored).packed(bits, block).quantized(quantization))
    }
}

/// The source may be a vector.
fn linear(node: &mut Node, x: Value, weights: &Operand, depth: usize, bias: Option<Value>) -> Result<Value> {
    let dims = node.dims(x);
    ensure!(dims.last() == Some(&depth), "the source is {dims:?}, but the weights take {depth} features");
    let rows = if dims.len() == 1 { with_axes(node, x, &[0])? } else { x };
    let bias = bias.map(|bias| node.graph.operand(bias)).transpose()?;
    let matmul = MatMul { src: node.graph.operand(rows)?, weights: weights.clone(), bias };
    let dst = TensorDesc::new(node.dtype(x), &matmul.result_dims()?)?;
    let product = node.graph.compute(Op::MatMul(matmul), Vec::new(), dst.into())?;
    without_axes(node, product, if dims.len() == 1 { &[0] } else { &[] })
}

fn length(node: &Node, name: &str) -> Result<usize> {
    Ok(tensors::lengths(&[node.required_int(name)?]).map_err(|error| error.context(name))?[0])
}

/// Views a tensor of `columns` rows, each `pitch` long, as the matrix `[rows, columns]` of their first elements.
fn by_columns(name: &str, given: &Tensor, [rows, columns]: [usize; 2], pitch: usize) -> Result<Tensor> {
    let fits = columns.checked_mul(pitch) == Some(given.desc().len());
    ensure!(fits, "the {name} are {}, not {columns} rows of {pitch}", given.desc());
    given.to_row_major()?.viewed_as(TensorDesc::strided(given.dtype(), &[rows, columns], &[1, pitch])?)
}

pub(super) fn matmul_nbits(node: &mut Node) -> Result<Value> {
    // It is the least precision that the source may be rounded to. Leaving the source as it is meets every level.
    let level = node.int("accuracy_level")?.unwrap_or(0);
    ensure!((0..=4).contains(&level), "accuracy_level is {level}; it must be 0 to 4");
    supported!(!node.flag("weight_prepacked")?, "weights that are prepacked for CUDA are not supported");
    let (x, bits) = (node.floats(0)?, node.int("bits")?.unwrap_or(4));
    supported!(matches!(bits, 2 | 4 | 8), "weights of {bits} bits are not supported, only of 2, 4 or 8");
    let (bits, [depth, columns, block]) =
        (bits as usize, [length(node, "K")?, length(node, "N")?, length(node, "block_size")?]);
    ensure!(
        block.is_power_of_two() && block >= 16,
        "block_size is {block}; it must be a power of two from 16 on"
    );
    let (blocks, stored) = (depth.div_ceil(block), node.required_known(WEIGHTS)?);
    ensure!(stored.dtype() == DType::U8, "the weights are {}, not u8", stored.dtype());
    supported!(!stored.desc().is_empty(), "empty weights are not supported");
    if let Some(groups) = node.known(4)? {
        let groups = tensors::integers(&groups)?;
        let is_in_order =
            groups.iter().take(depth).enumerate().all(|(k, &group)| group == (k / block) as i64);
        supported!(is_in_order, "a g_idx that reorders the blocks is not supported");
    }

    let held = bits.max(4);
    let widen = |position: usize, given: Tensor, to: usize| match to == bits {
        true => Ok(given),
        false => node.derived(position, format!("from {bits} bits"), &given, || {
            packing::widened(&given.to_row_major()?, bits, to)
        }),
    };
    let bytes = Packing { bits: held, block: None }.bytes(depth);
    let stored = by_columns(
        "weights",
        &widen(WEIGHTS, stored, held)?,
        [bytes, columns],
        blocks.saturating_mul(block / 8 * held),
    )?;
    node.floats(SCALES)?;
    node.check_same_type([x].into_iter().chain(node.optional(5)))?;
    let scales = by_columns("scales", &node.required_known(SCALES)?, [blocks, columns], blocks)?;
    let zero_points = match node.known(ZERO_POINTS)? {
        None => Param::Fixed(1 << (bits - 1)),
        Some(given) if given.dtype().is_float() => {
            by_columns("zero points", &given, [blocks, columns], blocks)?.into()
        }
        Some(given) if given.dtype() == DType::U8 => {
            let pitch = blocks.next_multiple_of(8 / bits);
            by_columns("unpacked zero points", &widen(ZERO_POINTS, given, 8)?, [blocks, columns], pitch)?
                .into()
        }
        Some(given) => {
            return Err(error!(Invalid, "the zero points are {}, not u8 or floats", given.dtype()));
        }
    };
    let weights = Weights { stored, bits: held, depth, block, scales, zero_points }.operand(node)?;
    linear(node, x, &weights, depth, node.optional(5))
}

/// The weights of a node of [`weight_only::DOMAIN`], and their depth.
fn dequantized_weights(node: &Node) -> Result<(Operand, usize)> {
    node.ignore(&["transB"]);
    let [axis, depth, block, bits] =
        [weight_only::SUMMED_AXIS, weight_only::DEPTH, weight_only::BLOCK, weight_only::BITS]
            .map(|name| length(node, name));
    let (axis, depth, block) = (axis?.min(1), depth?, block?);
    let oriented = |given: Tensor| given.viewed_as(given.desc().permuted(&[axis, 1 - axis])?);
    let stored = oriented(node.required_known(WEIGHTS)?)?;
    let (columns, blocks) = (stored.dims()[1], if block == 0 { 1 } else { depth.div_ceil(block) });
    let parameters = |name: &str, given: Tensor| {
        let matrix = match *given.dims() {
            [_, _] if block > 0 => oriented(given.clone())?,
            [len] if block == 0 => {
                given.to_row_major()?.viewed_as(TensorDesc::new(given.dtype(), &[1, len])?)?
            }
            _ if given.desc().len() == 1 => given.viewed_as(TensorDesc::new(given.dtype(), &[1, 1])?)?,
            _ => given.clone(),
        };
        let fits = matrix.dims() == [blocks, columns] || matrix.dims() == [1, 1];
        ensure!(
            fits && !matrix.desc().is_empty(),
            "the {name} are {}, but the weights have {columns} channels of {blocks} block(s)",
            given.desc()
        );
        Ok(matrix)
    };
    node.floats(SCALES)?;
    node.check_same_type([node.operand(WEIGHTS)?].into_iter().chain(node.optional(ZERO_POINTS)))?;
    let scales = parameters("scales", node.required_known(SCALES)?)?;
    let zero_points = node.known(ZERO_POINTS)?.map(|given| parameters("zero points", given)).transpose()?;
    let (zero_points, block) =
        (zero_points.map_or(Param::Fixed(0), Param::from), if block == 0 { depth } else { block });
    Ok((Weights { stored, bits: bits?, depth, block, scales, zero_points }.operand(node)?, depth))
}

pub(super) fn matmul(node: &mut Node) -> Result<Value> {
    let (weights, depth) = dequantized_weights(node)?;
    linear(node, node.floats(0)?, &weights, depth, None)
}

pub(super) fn gemm(node: &mut Node) -> Result<Value> {
    let (weights, depth) = dequantized_weights(node)?;
    let (x, addend, factors) =
        (node.floats(0)?, node.optional(4), [node.float("alpha", 1.0)?, node.float("beta", 1.0)?]);
    node.check_same_type([x].into_iter().chain(addend))?;
    let x = product::oriented(node, x, "transA")?;
    let dims = [node.dims(x)[0], weights.dims()[1]];
    product::scaled_and_added(node, dims, addend, factors, |node, bias| {
        linear(node, x, &weights, depth, bias)
    })
}
