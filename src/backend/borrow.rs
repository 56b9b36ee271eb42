//! Views of the caller's memory, from raw pointers and from DLPack tensors.

use std::ffi::c_void;
use std::slice;

use super::{Device, DevicePtr, Location, View, ViewMut, cuda};
use crate::error::{Result, ensure, error};
use crate::tensor::{DType, MAX_RANK, TensorDesc};

/// DLPack's `DLTensor`, field for field: a pointer to one can be cast to a pointer to this.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct DlTensor {
    /// The memory, before `byte_offset` is added.
    pub data: *mut c_void,
    /// 1 for the host and 2 for CUDA; 3 and 13 for CUDA's pinned and managed memory.
    pub device_type: i32,
    /// The GPU's ordinal.
    pub device_id: i32,
    /// The number of axes.
    pub ndim: i32,
    /// 0 for signed and 1 for unsigned integers, 2 for IEEE floats, 4 for bfloat, 6 for booleans.
    pub type_code: u8,
    /// The bits in an element.
    pub bits: u8,
    /// The values in an element: 1.
    pub lanes: u16,
    /// The length of each axis.
    pub shape: *const i64,
    /// In elements. Null is row-major.
    pub strides: *const i64,
    /// The bytes from `data` to the first element.
    pub byte_offset: u64,
}

impl DlTensor {
    /// The type, shape and layout, with the alignment that the first element has.
    ///
    /// # Safety
    /// `shape`, and `strides` unless it is null, point to `ndim` numbers.
    pub unsafe fn desc(&self) -> Result<TensorDesc> {
        let rank = self.ndim as usize;
        ensure!(rank <= MAX_RANK, "the shape has {} axes; the limit is {MAX_RANK}", self.ndim);
        let sizes = |name: &str, numbers: *const i64| {
            let mut sizes = [0; MAX_RANK];
            if rank > 0 {
                ensure!(!numbers.is_null(), "the {name} is null");
                // SAFETY: the caller vouches for the length.
                let numbers = unsafe { slice::from_raw_parts(numbers, rank) };
                for (size, &number) in sizes.iter_mut().zip(numbers) {
                    *size =
                        number.try_into().map_err(|_| error!(Invalid, "the {name} {number} is negative"))?;
                }
            }
            Ok(sizes)
        };
        let (dtype, dims) = (self.dtype()?, sizes("shape", self.shape)?);
        let desc = match self.strides.is_null() {
            true => TensorDesc::new(dtype, &dims[..rank]),
            false => TensorDesc::strided(dtype, &dims[..rank], &sizes("stride", self.strides)?[..rank]),
        };
        Ok(desc?.aligned_to((self.data as usize).wrapping_add(self.byte_offset as usize)))
    }

    fn dtype(&self) -> Result<DType> {
        Ok(match (self.type_code, self.bits, self.lanes) {
            (0, 8, 1) => DType::S8,
            (0, 32, 1) => DType::S32,
            (0, 64, 1) => DType::S64,
            (1, 8, 1) => DType::U8,
            (2, 16, 1) => DType::F16,
            (2, 32, 1) => DType::F32,
            (4, 16, 1) => DType::BF16,
            (6, 8, 1) => DType::Bool,
            (code, bits, lanes) => {
                return Err(error!(
                    Unsupported,
                    "DLPack's type {code} of {lanes} x {bits} bits is not supported"
                ));
            }
        })
    }

    /// The address of the first element. It is an error unless the tensor's device type makes it usable in `wanted`.
    pub(crate) fn start_in(&self, wanted: Location) -> Result<*mut u8> {
        let actual = match self.device_type {
            1 | 3 => Location::Host,
            2 => Location::Cuda(self.device_id as usize),
            13 if matches!(wanted, Location::Cuda(_)) => wanted,
            13 => Location::Host,
            other => return Err(error!(Unsupported, "DLPack's device type {other} is not supported")),
        };
        ensure!(actual == wanted, "it is in {actual} memory, not in {wanted} memory");
        let offset = if self.data.is_null() { 0 } else { self.byte_offset as usize };
        Ok(self.data.cast::<u8>().wrapping_add(offset))
    }
}

impl View<'_> {
    /// Memory that the caller owns on `device`. A null pointer is refused, and once a CUDA device is open, so is
    /// one that the driver knows to be on another device. Pageable host memory that is given for a GPU is refused when
    /// it is used, except in a capture, where it cannot be told from the graph's own allocations.
    ///
    /// # Safety
    /// `start` points to `desc.span_bytes()` bytes that stay valid, and that nothing else writes, until the work
    /// queued on them is done.
    pub unsafe fn from_raw(device: &Device, start: *const u8, desc: TensorDesc) -> Result<Self> {
        // SAFETY: the conditions are this function's own.
        unsafe { Self::from_raw_in(device.location(), start, desc) }
    }

    /// # Safety
    /// As for [`from_raw`](Self::from_raw).
    pub(crate) unsafe fn from_raw_in(location: Location, start: *const u8, desc: TensorDesc) -> Result<Self> {
        let (address, mut found) = (start as usize, Some(location));
        if !desc.is_empty() {
            ensure!(address != 0, "the pointer is null");
            ensure!(address.checked_add(desc.span_bytes()).is_some(), "{desc} passes the end of memory");
            found = cuda::locate(address, location);
        }
        let actual = found.unwrap_or(location);
        ensure!(actual == location, "it is in {actual} memory, not in {location} memory");
        let mut view = Self::at(location, DevicePtr::flat(address), desc);
        view.is_unregistered = found.is_none() && location != Location::Host;
        Ok(view)
    }

    /// Borrows a DLPack tensor, which must be on `device`.
    ///
    /// # Safety
    /// As for [`DlTensor::desc`] and [`View::from_raw`].
    pub unsafe fn from_dlpack(device: &Device, tensor: &DlTensor) -> Result<Self> {
        // SAFETY: the conditions are this function's own.
        unsafe { Self::from_raw(device, tensor.start_in(device.location())?, tensor.desc()?) }
    }
}

impl ViewMut<'_> {
    /// Memory that the caller owns on `device`, checked as by [`View::from_raw`].
    ///
    /// # Safety
    /// `start` points to `desc.span_bytes()` bytes that stay valid, and that nothing else reads or writes, until
    /// the work queued on them is done.
    pub unsafe fn from_raw(device: &Device, start: *mut u8, desc: TensorDesc) -> Result<Self> {
        // SAFETY: this function's conditions are stronger.
        unsafe { View::from_raw(device, start, desc) }.map(Self)
    }

    /// Borrows a DLPack tensor, which must be on `device`.
    ///
    /// # Safety
    /// As for [`DlTensor::desc`] and [`ViewMut::from_raw`].
    pub unsafe fn from_dlpack(device: &Device, tensor: &DlTensor) -> Result<Self> {
        // SAFETY: this function's conditions are stronger.
        unsafe { View::from_dlpack(device, tensor) }.map(Self)
    }
}
