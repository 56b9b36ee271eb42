//! `GatherBlockQuantized`. The table stays packed: its bytes, scales and zero points are looked up, and one chain unpacks them.

use crate::error::{Result, ensure, supported};
use crate::graph::Value;
use crate::onnx::node::{self, Node};
use crate::onnx::{int4, packing, tensors, weight_only};
use crate::op::{Binary, Op, Operand, PostOp, Term, Unary, step};
use crate::tensor::{DType, Tensor, TensorDesc};

pub(super) fn gather_block_quantized(node: &mut Node) -> Result<Value> {
    let (table, indices, scales) = (node.operand(0)?, node.operand(1)?, node.floats(2)?);
    let (dtype, rank) = (node.dtype(table), node.rank(table));
    let picked = node::axis(node.int("gather_axis")?.unwrap_or(0), rank)?;
    let axis = node::axis(node.int("quantize_axis")?.unwrap_or(1), rank)?;
    let block = tensors::lengths(&[node.int("block_size")?.unwrap_or(128)])?[0];
    ensure!(
        block.is_power_of_two() && block >= 16,
        "block_size is {block}; it must be a power of two from 16 on"
    );
    let (declared, has_4_bit_type) = (node.int("bits")?.unwrap_or(4), int4::stored_type(node)?.is_some());
    ensure!(has_4_bit_type || dtype == DType::U8, "the table is {dtype}, not int4, uint4 or uint8");
    let bits = if has_4_bit_type { node.int(weight_only::BITS)?.unwrap_or(8) } else { declared };
    supported!(matches!(bits, 2 | 4 | 8), "a table of {bits} bits is not supported, only of 2, 4 or 8");
    let (bits, per_byte) = (bits as usize, 8 / bits as usize);
    ensure!(per_byte == 1 || picked + 1 < rank, "the packed axis cannot be looked up");

    let mut dims = node.dims(table);
    dims[rank - 1] *= per_byte;
    let mut blocks = dims.clone();
    blocks[axis] = dims[axis].div_ceil(block);
    node.check_same_type([table].into_iter().chain(node.optional(3)))?;
    let zero_points = match node.optional(3) {
        Some(_) if per_byte > 1 && !has_4_bit_type => Some(unpacked_zero_points(node, bits, &blocks)?),
        given => given,
    };
    let mut parameters = Vec::new();
    for value in [scales].into_iter().chain(zero_points) {
        ensure!(
            node.dims(value) == blocks,
            "scales or zero points of {:?} do not fit the blocks {blocks:?}",
            node.dims(value)
        );
        parameters.push(value);
    }

    // Parameters broadcast over whole blocks. Otherwise each element looks up its own.
    let broadcasts = picked != axis && dims[axis].is_multiple_of(block);
    let looked_up = if axis > picked { axis + node.rank(indices) - 1 } else { axis };
    for value in &mut parameters {
        let own = (!broadcasts).then(|| block_numbers(node, dims[axis], block)).transpose()?;
        let rows = match own {
            Some(own) if picked == axis => node.graph.gather(own, indices, 0)?,
            _ => indices,
        };
        *value = node.graph.gather(*value, rows, picked)?;
        if let Some(own) = own.filter(|_| picked != axis) {
            *value = node.graph.gather(*value, own, looked_up)?;
        }
    }
    let bytes = node.graph.gather(table, indices, picked)?;
    let result_dims = [&dims[..picked], &node.dims(indices), &dims[picked + 1..]].concat();

    // The elements of a block get an axis of their own, and then those of a byte.
    let (mut dims, mut parameter_dims) = (result_dims.clone(), node.dims(parameters[0]));
    if broadcasts {
        dims.splice(looked_up..=looked_up, [blocks[axis], block]);
        parameter_dims.insert(looked_up + 1, 1);
    }
    let (mut byte_dims, mut steps) = (dims.clone(), Vec::new());
    if per_byte > 1 {
        for (shape, last) in [(&mut dims, per_byte), (&mut parameter_dims, per_byte), (&mut byte_dims, 1)] {
            let length = shape.pop().unwrap_or(1);
            shape.extend(if length == 1 { [1, 1] } else { [length / per_byte, last] });
        }
        steps = unpacking(bits, dtype)?;
    }
    let mut operand = |value: Value, dims: &[usize]| {
        let reshaped = node.graph.reshape(value, dims)?;
        node.graph.operand(reshaped)
    };
    steps.push(match parameters.get(1) {
        Some(&zero_points) => step(Binary::Sub, operand(zero_points, &parameter_dims)?),
        None => step(Binary::Sub, if has_4_bit_type { 0.0 } else { (1 << (bits - 1)) as f32 }),
    });
    steps.push(step(Binary::Mul, operand(parameters[0], &parameter_dims)?));
    let (op, dst) =
        (Op::Pointwise { src: operand(bytes, &byte_dims)? }, TensorDesc::new(node.dtype(scales), &dims)?);
    let real = node.graph.compute(op, steps, dst.into())?;
    node.graph.reshape(real, &result_dims)
}

/// Zero points that are packed along their last axis, with the shape `dims`.
fn unpacked_zero_points(node: &mut Node, bits: usize, dims: &[usize]) -> Result<Value> {
    let (packed, last) = (node.required_known(3)?, dims.len() - 1);
    let padded =
        TensorDesc::new(DType::U8, &[&dims[..last], &[dims[last].next_multiple_of(8 / bits)]].concat())?;
    let fits = packed.desc().len() * (8 / bits) == padded.len();
    ensure!(fits, "the packed zero points {:?} do not fit the blocks {dims:?}", packed.dims());
    let wide = node.derived(3, format!("from {bits} bits"), &packed, || {
        packing::widened(&packed.to_row_major()?, bits, 8)
    })?;
    node.graph.constant(wide.viewed_as(TensorDesc::strided(DType::U8, dims, padded.strides())?)?)
}

/// The block of each position along an axis.
fn block_numbers(node: &mut Node, length: usize, block: usize) -> Result<Value> {
    node.context.budget.spend(length)?;
    let numbers = Vec::from_iter((0..length).map(|position| (position / block) as i64));
    node.graph.constant(Tensor::new(&[length], &numbers)?)
}

/// The steps from a byte to its values, which lie along the last axis.
fn unpacking(bits: usize, dtype: DType) -> Result<Vec<PostOp>> {
    let levels = (1 << bits) as f32;
    let shifts = Vec::from_iter((0..8 / bits).map(|part| levels.powi(-(part as i32))));
    let lowest = if dtype == DType::S8 { -levels / 2.0 } else { 0.0 };
    // The half keeps every quotient away from a whole number, where rounding errors could change the floor.
    let mut steps = vec![
        step(Binary::Add, 0.5),
        step(Binary::Mul, Operand::constant(Tensor::new(&[shifts.len()], &shifts)?)),
        Unary::Floor.into(),
    ];
    // Taking out whole multiples of `levels` leaves the low bits, with their sign.
    let shifted = Term::Earlier(steps.len());
    steps.extend([
        Unary::Linear { alpha: levels.recip(), beta: (0.5 - lowest) / levels }.into(),
        Unary::Floor.into(),
        step(Binary::Mul, -levels),
        step(Binary::Add, shifted),
    ]);
    Ok(steps)
}
