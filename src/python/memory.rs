//! The memory that crosses to and from Python: buffers on the host, and DLPack tensors anywhere.

use std::ffi::c_int;
use std::slice;

use pyo3::buffer::PyUntypedBuffer;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use super::errors::guarded;
use crate::backend::DlTensor;
use crate::error::{Result, ensure};
use crate::tensor::{DType, Tensor, TensorDesc};

/// Copies a row-major buffer that holds a tensor of this type and shape.
pub(super) fn copy_buffer(buffer: &PyUntypedBuffer, dtype: DType, dims: &[usize]) -> Result<Tensor> {
    ensure!(buffer.is_c_contiguous(), "the array is not row-major");
    let bytes = match buffer.len_bytes() {
        0 => &[],
        // SAFETY: a contiguous buffer is this long, and its owner keeps it in place until it is released.
        length => unsafe { slice::from_raw_parts(buffer.buf_ptr().cast::<u8>(), length) },
    };
    Tensor::from_bytes(TensorDesc::new(dtype, dims)?, bytes)
}

/// A result's bytes, which a NumPy array wraps without a copy.
#[pyclass(frozen, module = "qfuse._native")]
pub(super) struct HostBuffer {
    /// Python writes through this address, so the tensor is never read again.
    address: usize,
    length: isize,
    _owner: Tensor,
}

impl From<Tensor> for HostBuffer {
    fn from(mut tensor: Tensor) -> Self {
        let bytes = tensor.bytes_mut();
        Self { address: bytes.as_mut_ptr() as usize, length: bytes.len() as isize, _owner: tensor }
    }
}

#[pymethods]
impl HostBuffer {
    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let &Self { address, length, .. } = this.get();
        // SAFETY: Python gives a view to fill, and the view holds a reference to the owner of the bytes.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), address as *mut _, length, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

/// The first element's address in a DLPack capsule, and whether the tensor is row-major.
///
/// The capsule is not consumed, so the memory stays valid for as long as the caller keeps it.
#[pyfunction]
pub(super) fn read_dlpack(capsule: &Bound<'_, PyCapsule>) -> PyResult<(usize, bool)> {
    // SAFETY: a capsule of this name holds a `DLManagedTensor`, which starts with a `DLTensor`.
    let tensor = unsafe { capsule.pointer_checked(Some(c"dltensor"))?.cast::<DlTensor>().read() };
    // SAFETY: the shape and the strides live as long as the capsule. Negative strides give an error.
    let desc = unsafe { tensor.desc() };
    guarded(|| {
        let is_row_major = match desc {
            Ok(desc) => desc.same_layout(&TensorDesc::new(desc.dtype(), desc.dims())?),
            Err(_) => false,
        };
        Ok(((tensor.data as usize).wrapping_add(tensor.byte_offset as usize), is_row_major))
    })
}
