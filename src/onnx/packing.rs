//! Moves values of 2, 4 and 8 bits between the ways that they lie in bytes.

use super::proto;
use crate::error::{Result, ensure};
use crate::tensor::{DType, Tensor, TensorDesc};

/// Lays out the `bytes` of a constant with the shape `dims`, which has 4 bits or a [packed axis](proto::Tensor::packed_axis).
pub(super) fn arrange(stored: &proto::Tensor, dims: &[usize], bytes: &Tensor) -> Result<Tensor> {
    let (dtype, bits) = (bytes.dtype(), if stored.has_4_bits { 4 } else { 8 });
    ensure!(dtype.is_int8(), "{dtype} cannot be packed");
    let Some(axis) = stored.packed_axis.map(|axis| axis as usize) else {
        return widened(bytes, bits, 8)?.viewed_as(TensorDesc::new(dtype, dims)?);
    };
    ensure!(axis < dims.len(), "the shape {dims:?} has no axis {axis}");
    let (length, inner) = (dims[axis], dims[axis + 1..].iter().product::<usize>());
    let (mut packed_dims, pitch) = (dims.to_vec(), (length * bits).div_ceil(8));
    packed_dims[axis] = pitch;
    let order = (0..dims.len()).filter(|&other| other != axis).chain([axis]);
    let desc = TensorDesc::dense(dtype, &packed_dims, order)?;
    if desc.is_empty() || inner == 1 && length * bits == pitch * 8 {
        return bytes.viewed_as(desc);
    }
    let (mut packed, from, mask) = (Tensor::zeros(desc)?, bytes.bytes(), u8::MAX >> (8 - bits));
    for (line, to) in packed.bytes_mut().chunks_mut(pitch).enumerate() {
        let first = line / inner * length * inner + line % inner;
        for position in 0..length {
            let (read, written) = ((first + position * inner) * bits, position * bits);
            to[written / 8] |= (from[read / 8] >> (read % 8) & mask) << (written % 8);
        }
    }
    Ok(packed)
}

/// Row-major bytes of `from` bits for each value, the earliest lowest, as a vector with `to` bits for each. Only whole bytes
/// get a sign extension.
pub(super) fn widened(bytes: &Tensor, from: usize, to: usize) -> Result<Tensor> {
    let mut wide = Tensor::zeros(TensorDesc::new(bytes.dtype(), &[bytes.bytes().len() * (to / from)])?)?;
    let (narrow, mask) = (bytes.bytes(), u8::MAX >> (8 - from));
    let sign = if bytes.dtype() == DType::S8 && to == 8 { 1 << (from - 1) } else { 0 };
    for (position, byte) in wide.bytes_mut().iter_mut().enumerate() {
        for part in 0..8 / to {
            let read = (position * (8 / to) + part) * from;
            let value = narrow[read / 8] >> (read % 8) & mask;
            *byte |= (value ^ sign).wrapping_sub(sign) << (part * to);
        }
    }
    Ok(wide)
}
