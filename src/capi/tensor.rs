//! Tensors: a description and a pointer.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;

use self::qfuse_dtype::*;
use self::qfuse_layout::*;
use super::boundary::{host_bytes, meaning, out, reference};
use super::device::qfuse_device;
use super::status::{guard, qfuse_status};
use crate::backend::{Device, DlTensor, Location, View, ViewMut};
use crate::error::{Result, ensure, error};
use crate::tensor::{DType, MAX_RANK, Tensor, TensorDesc};

/// The most axes that a tensor can have.
pub const QFUSE_MAX_RANK: usize = 8;
const _: () = assert!(QFUSE_MAX_RANK == MAX_RANK);

/// The type of a tensor's elements.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum qfuse_dtype {
    /// Not stated, which only an option may be.
    QFUSE_NO_DTYPE = 0,
    QFUSE_S8 = 1,
    QFUSE_U8 = 2,
    QFUSE_S32 = 3,
    QFUSE_S64 = 4,
    /// One byte that holds 0 or 1.
    QFUSE_BOOL = 5,
    QFUSE_F16 = 6,
    QFUSE_BF16 = 7,
    QFUSE_F32 = 8,
}

pub(super) const DTYPES: [(qfuse_dtype, Option<DType>); 9] = [
    (QFUSE_NO_DTYPE, None),
    (QFUSE_S8, Some(DType::S8)),
    (QFUSE_U8, Some(DType::U8)),
    (QFUSE_S32, Some(DType::S32)),
    (QFUSE_S64, Some(DType::S64)),
    (QFUSE_BOOL, Some(DType::Bool)),
    (QFUSE_F16, Some(DType::F16)),
    (QFUSE_BF16, Some(DType::BF16)),
    (QFUSE_F32, Some(DType::F32)),
];

impl qfuse_dtype {
    pub(super) fn of(dtype: DType) -> MaybeUninit<Self> {
        let entry = DTYPES.iter().find(|(_, listed)| *listed == Some(dtype));
        MaybeUninit::new(entry.expect("every type has a name in C").0)
    }
}

/// How a tensor lies in memory.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum qfuse_layout {
    /// Dense, with the last axis the fastest.
    QFUSE_ROW_MAJOR = 0,
    /// Dense, with axis 1 the fastest: NHWC memory for [N, C, H, W].
    QFUSE_CHANNELS_LAST = 1,
    /// As `strides` says.
    QFUSE_STRIDED = 2,
}

/// A description, and the memory that it describes where a call needs that. This struct never grows.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct qfuse_tensor {
    /// The first element. It may be null if there is none.
    pub data: *mut c_void,
    /// The bytes at `data`: at least those from the first element to the end of the last.
    pub bytes: usize,
    pub dtype: MaybeUninit<qfuse_dtype>,
    pub layout: MaybeUninit<qfuse_layout>,
    pub rank: usize,
    /// In logical order, whatever the layout: an image is [N, C, H, W].
    pub dims: [usize; QFUSE_MAX_RANK],
    /// In elements. Only `QFUSE_STRIDED` reads them.
    pub strides: [usize; QFUSE_MAX_RANK],
    /// What `data` will be a multiple of. 0 is 16, which the fastest GPU kernels need.
    pub alignment: usize,
}

impl qfuse_tensor {
    /// The description without memory, and the bytes that it needs.
    pub(super) fn describing(desc: &TensorDesc) -> Self {
        let padded = |sizes: &[usize]| std::array::from_fn(|axis| sizes.get(axis).copied().unwrap_or(0));
        Self {
            data: ptr::null_mut(),
            bytes: desc.span_bytes(),
            dtype: qfuse_dtype::of(desc.dtype()),
            layout: MaybeUninit::new(QFUSE_STRIDED),
            rank: desc.rank(),
            dims: padded(desc.dims()),
            strides: padded(desc.strides()),
            alignment: desc.alignment(),
        }
    }

    pub(super) unsafe fn desc(&self) -> Result<TensorDesc> {
        let dtype =
            meaning("dtype", self.dtype, &DTYPES)?.ok_or_else(|| error!(Invalid, "dtype is not set"))?;
        ensure!(self.rank <= MAX_RANK, "the shape has {} axes; the limit is {MAX_RANK}", self.rank);
        let (dims, strides) = (&self.dims[..self.rank], &self.strides[..self.rank]);
        let layouts = [QFUSE_ROW_MAJOR, QFUSE_CHANNELS_LAST, QFUSE_STRIDED].map(|layout| (layout, layout));
        let desc = match meaning("layout", self.layout, &layouts)? {
            QFUSE_ROW_MAJOR => TensorDesc::new(dtype, dims),
            QFUSE_CHANNELS_LAST => TensorDesc::channels_last(dtype, dims),
            QFUSE_STRIDED => TensorDesc::strided(dtype, dims, strides),
        };
        Ok(desc?.aligned_to(self.alignment))
    }

    /// The description, if the memory is long enough for it.
    pub(super) unsafe fn fitting_desc(&self) -> Result<TensorDesc> {
        let desc = self.desc()?;
        ensure!(
            self.bytes >= desc.span_bytes(),
            "it has {} bytes; {desc} needs {}",
            self.bytes,
            desc.span_bytes()
        );
        Ok(desc)
    }

    pub(super) unsafe fn view<'a>(&self, device: &Device) -> Result<View<'a>> {
        View::from_raw(device, self.data.cast(), self.fitting_desc()?)
    }

    pub(super) unsafe fn view_mut<'a>(&self, device: &Device) -> Result<ViewMut<'a>> {
        ViewMut::from_raw(device, self.data.cast(), self.fitting_desc()?)
    }

    /// A copy of host memory.
    pub(super) unsafe fn to_constant(self) -> Result<Tensor> {
        let desc = self.fitting_desc()?.aligned_to(0);
        Tensor::from_bytes(desc, &*host_bytes(self.data, desc.span_bytes())?)
    }
}

/// Describes the `DLTensor` that `dl_tensor` points to, and borrows its memory. It must be on `device`, or on the
/// host if `device` is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_tensor_from_dlpack(
    device: *const qfuse_device,
    dl_tensor: *const c_void,
    tensor: *mut qfuse_tensor,
) -> qfuse_status {
    guard(|| {
        let given = reference("dl_tensor", dl_tensor.cast::<DlTensor>())?;
        let location = device.as_ref().map_or(Location::Host, |handle| handle.device.location());
        let data = given.start_in(location)?.cast();
        out("tensor", tensor)?.write(qfuse_tensor { data, ..qfuse_tensor::describing(&given.desc()?) });
        Ok(())
    })
}
