//! ONNX's element types and its encodings of a tensor.

use super::external::Folder;
use super::{packing, proto};
use crate::error::{Result, ensure, error};
use crate::tensor::{DType, Tensor, TensorDesc};

/// The type of a `TensorProto.DataType`.
pub(super) fn dtype(code: i64) -> Result<DType> {
    dtype_or_name(code).map_err(|name| error!(Unsupported, "the type {name} is not supported"))
}

/// The name of a `TensorProto.DataType`, unless it is supported.
pub(super) fn unsupported_name(code: i64) -> Option<String> {
    dtype_or_name(code).err()
}

fn dtype_or_name(code: i64) -> Result<DType, String> {
    let name = match code {
        1 => return Ok(DType::F32),
        2 => return Ok(DType::U8),
        3 => return Ok(DType::S8),
        6 => return Ok(DType::S32),
        7 => return Ok(DType::S64),
        9 => return Ok(DType::Bool),
        10 => return Ok(DType::F16),
        16 => return Ok(DType::BF16),
        4 => "uint16",
        5 => "int16",
        8 => "string",
        11 => "float64",
        12 => "uint32",
        13 => "uint64",
        14 | 15 => "complex",
        17..=20 | 24 => "float8",
        21 => "uint4",
        22 => "int4",
        23 => "float4",
        _ => return Err(format!("number {code}")),
    };
    Err(name.into())
}

/// Converts ONNX's signed sizes, and refuses negative ones.
pub(super) fn lengths(values: &[i64]) -> Result<Vec<usize>> {
    let length = |&value| usize::try_from(value).map_err(|_| error!(Invalid, "the size {value} is negative"));
    values.iter().map(length).collect()
}

/// Decodes a tensor. Nothing is allocated until the data is known to be as long as the shape says.
pub(super) fn decode(stored: &proto::Tensor, folder: &Folder) -> Result<Tensor> {
    decode_from(stored, |desc| match stored.is_external {
        true => folder.read(desc, &stored.external_data),
        false if stored.raw_data.is_empty() => from_typed_field(desc, stored),
        false => Tensor::from_bytes(desc, &stored.raw_data),
    })
}

/// The type and shape of a tensor's data in the file. 4-bit values are a vector of bytes.
pub(super) fn stored_desc(stored: &proto::Tensor) -> Result<TensorDesc> {
    let desc = TensorDesc::new(dtype(stored.data_type.into())?, &lengths(&stored.dims)?)?;
    if stored.has_4_bits { TensorDesc::new(desc.dtype(), &[desc.len().div_ceil(2)]) } else { Ok(desc) }
}

/// As [`decode`], where `read` gives the data for the [`stored_desc`].
pub(super) fn decode_from(
    stored: &proto::Tensor,
    read: impl FnOnce(TensorDesc) -> Result<Tensor>,
) -> Result<Tensor> {
    let desc = stored_desc(stored)?;
    let mut tensor = read(desc)?;
    if stored.has_4_bits || stored.packed_axis.is_some() {
        return packing::arrange(stored, &lengths(&stored.dims)?, &tensor);
    }
    if desc.dtype() == DType::Bool {
        tensor.bytes_mut().iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
    }
    Ok(tensor)
}

fn from_typed_field(desc: TensorDesc, stored: &proto::Tensor) -> Result<Tensor> {
    match desc.dtype() {
        DType::F32 => Tensor::new(desc.dims(), &stored.float_data),
        DType::S64 => Tensor::new(desc.dims(), &stored.int64_data),
        // Narrower types take one `int32` each; a 16-bit float is stored as its bit pattern.
        narrow => {
            let words = &stored.int32_data;
            ensure!(words.len() == desc.len(), "{desc} has {} elements, not {}", desc.len(), words.len());
            let mut tensor = Tensor::zeros(desc)?;
            for (element, word) in tensor.bytes_mut().chunks_exact_mut(narrow.size()).zip(words) {
                element.copy_from_slice(&word.to_le_bytes()[..narrow.size()]);
            }
            Ok(tensor)
        }
    }
}

/// The elements of an integer tensor, exactly.
pub(super) fn integers(tensor: &Tensor) -> Result<Vec<i64>> {
    match tensor.dtype() {
        DType::S64 => tensor.to_vec(),
        float if float.is_float() => Err(error!(Invalid, "it holds {float}, not integers")),
        _ => Ok(tensor.values().map(|value| value as i64).collect()),
    }
}
