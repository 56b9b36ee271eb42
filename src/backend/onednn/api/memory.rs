//! oneDNN's memory descriptors, and the memory objects that bind them to addresses.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Arc;

use super::decompression_sys::nibble_type;
use super::engine::Engine;
use super::handle::{Handle, call, create};
use super::library::Library;
use super::onednn_sys as sys;
use crate::error::{Result, ensure, error};
use crate::tensor::{DType, TensorDesc};

/// `DNNL_MEMORY_ALLOCATE`: the address that asks oneDNN for memory of its own.
const ALLOCATE: usize = usize::MAX;

/// oneDNN's GPU kernels use block loads and stores, and may give wrong results on a pointer with less alignment.
pub(in super::super) const POINTER_ALIGNMENT: usize = 64;

/// A memory descriptor: a type, a shape, and a layout that may be blocked.
pub(in super::super) struct Layout {
    pub(super) handle: Handle<sys::dnnl_memory_desc>,
    library: &'static Library,
    /// The bytes from the first element to the end of the last, if the layout was made from strides.
    span: Option<usize>,
}

pub(super) fn dims(values: &[usize]) -> sys::dnnl_dims_t {
    std::array::from_fn(|axis| values.get(axis).map_or(0, |&value| value as i64))
}

pub(super) fn data_type(dtype: DType) -> Result<sys::dnnl_data_type_t> {
    match dtype {
        DType::S8 => Ok(sys::dnnl_s8),
        DType::U8 => Ok(sys::dnnl_u8),
        DType::S32 => Ok(sys::dnnl_s32),
        DType::F16 => Ok(sys::dnnl_f16),
        DType::BF16 => Ok(sys::dnnl_bf16),
        DType::F32 => Ok(sys::dnnl_f32),
        DType::S64 | DType::Bool => Err(error!(Unsupported, "oneDNN has no {dtype}")),
    }
}

/// As [`create`], for a memory descriptor.
macro_rules! layout {
    ($library:expr, $function:ident $arguments:tt) => {
        create!($library, $function $arguments, dnnl_memory_desc_destroy)
            .map(|handle| Layout { handle, library: $library, span: None })
    };
}

impl Layout {
    /// The layout of `desc`. oneDNN picks kernels by every stride, so each axis of length 1 is given the stride that
    /// it would have in a row-major tensor, or in a `channels_last` one.
    pub fn strided(engine: &Engine, desc: &TensorDesc, channels_last: bool) -> Result<Self> {
        let mut fastest_first: Vec<usize> = (0..desc.rank()).rev().collect();
        if channels_last && desc.rank() == 4 {
            fastest_first = vec![1, 3, 2, 0];
        }
        let (mut strides, mut extent) = (desc.strides().to_vec(), 1);
        for axis in fastest_first {
            if desc.dims()[axis] == 1 {
                strides[axis] = extent;
            }
            extent = extent.max(strides[axis] * desc.dims()[axis]);
        }
        let (library, rank, dtype) = (engine.library, desc.rank() as c_int, data_type(desc.dtype())?);
        let (dims, strides) = (dims(desc.dims()), dims(&strides));
        // SAFETY: both arrays hold `rank` values.
        let layout = unsafe {
            layout!(
                library,
                dnnl_memory_desc_create_with_strides(rank, dims.as_ptr(), dtype, strides.as_ptr())
            )
        }?;
        Ok(Self { span: Some(desc.span_bytes()), ..layout })
    }

    /// The `[K, N]` matrix of 4-bit elements that `bytes` holds. That is `[K / 2, N]`, with contiguous columns.
    pub(super) fn of_nibbles(engine: &Engine, bytes: &TensorDesc) -> Result<Self> {
        let (depth, dtype) = (2 * bytes.dims()[0], nibble_type(bytes.dtype()));
        let (dims, strides) = (dims(&[depth, bytes.dims()[1]]), dims(&[1, depth]));
        // SAFETY: both arrays hold two values.
        unsafe {
            layout!(
                engine.library,
                dnnl_memory_desc_create_with_strides(2, dims.as_ptr(), dtype, strides.as_ptr())
            )
        }
    }

    /// A run of `length` bytes that starts `offset` bytes after the memory's address.
    pub fn bytes_at(engine: &Engine, offset: usize, length: usize) -> Result<Self> {
        let whole = Self::strided(engine, &TensorDesc::new(DType::U8, &[offset + length])?, false)?;
        let (parent, lengths, offsets) = (whole.handle.raw, dims(&[length]), dims(&[offset]));
        // SAFETY: the parent descriptor is alive, and both arrays hold a value for its one axis.
        unsafe {
            layout!(
                engine.library,
                dnnl_memory_desc_create_submemory(parent, lengths.as_ptr(), offsets.as_ptr())
            )
        }
    }

    /// The type and shape of `desc`, with the format tag `any`, which lets the primitive choose the layout.
    pub(super) fn any(engine: &Engine, desc: &TensorDesc) -> Result<Self> {
        let (library, rank, dtype) = (engine.library, desc.rank() as c_int, data_type(desc.dtype())?);
        let (dims, any) = (dims(desc.dims()), sys::dnnl_format_tag_any);
        // SAFETY: the array holds `rank` values.
        unsafe { layout!(library, dnnl_memory_desc_create_with_tag(rank, dims.as_ptr(), dtype, any)) }
    }

    /// # Safety
    /// `original` is a live descriptor of this library.
    pub(super) unsafe fn copy_of(
        library: &'static Library,
        original: sys::const_dnnl_memory_desc_t,
    ) -> Result<Self> {
        // SAFETY: the caller vouches for `original`.
        unsafe { layout!(library, dnnl_memory_desc_clone(original)) }
    }

    pub fn duplicate(&self) -> Result<Self> {
        // SAFETY: the descriptor is alive.
        unsafe { Self::copy_of(self.library, self.handle.raw) }
    }

    /// The bytes that a primitive may touch. For packed weights that includes padding and compensation sums.
    pub fn bytes(&self) -> usize {
        // SAFETY: the descriptor is alive.
        self.span
            .unwrap_or_else(|| unsafe { self.library.functions.dnnl_memory_desc_get_size(self.handle.raw) })
    }
}

impl PartialEq for Layout {
    fn eq(&self, other: &Self) -> bool {
        // SAFETY: both descriptors are alive.
        unsafe { self.library.functions.dnnl_memory_desc_equal(self.handle.raw, other.handle.raw) != 0 }
    }
}

/// A layout at an address. On a SYCL engine the address is that of unified shared memory.
pub(in super::super) struct Memory {
    pub(super) handle: Handle<sys::dnnl_memory>,
    engine: Arc<Engine>,
}

/// Refuses a pointer that a GPU kernel could misread. The SYCL CPU engine is held to the same rule, so that it shows
/// such a fault without a GPU.
fn check_alignment(engine: &Engine, address: usize) -> Result<()> {
    ensure!(
        !engine.is_asynchronous || address.is_multiple_of(POINTER_ALIGNMENT),
        "oneDNN needs pointers that are aligned to {POINTER_ALIGNMENT} bytes on a GPU, and {address:#x} is not"
    );
    Ok(())
}

impl Memory {
    /// Borrows the memory at `address` as an argument of a primitive. Nothing is read until that executes.
    pub fn at(engine: &Arc<Engine>, layout: &Layout, address: usize) -> Result<Self> {
        check_alignment(engine, address)?;
        Self::new(engine, layout, address)
    }

    fn new(engine: &Arc<Engine>, layout: &Layout, address: usize) -> Result<Self> {
        let (library, layout, on, address) =
            (engine.library, layout.handle.raw, engine.handle.raw, address as _);
        // SAFETY: the object copies the layout, and keeps its engine alive.
        let handle =
            unsafe { create!(library, dnnl_memory_create(layout, on, address), dnnl_memory_destroy)? };
        Ok(Self { handle, engine: Arc::clone(engine) })
    }

    /// Memory to allocate or to map. No kernel reads it, so it may have any alignment.
    fn of_bytes(engine: &Arc<Engine>, address: usize, bytes: usize) -> Result<Self> {
        let layout = Layout::strided(engine, &TensorDesc::new(DType::U8, &[bytes.max(1)])?, false)?;
        Self::new(engine, &layout, address)
    }

    /// Allocates uninitialized memory, and gives the object that owns it and its address.
    pub fn allocate(engine: &Arc<Engine>, bytes: usize) -> Result<(Self, usize)> {
        let (memory, mut address) = (Self::of_bytes(engine, ALLOCATE, bytes)?, ptr::null_mut());
        // SAFETY: the object is alive.
        unsafe { call!(engine.library, dnnl_memory_get_data_handle(memory.handle.raw, &raw mut address))? };
        Ok((memory, address as usize))
    }

    /// Points the object at another address, for the next execution.
    pub fn move_to(&mut self, address: usize) -> Result<()> {
        check_alignment(&self.engine, address)?;
        // SAFETY: the object is alive, and no other thread uses it.
        unsafe {
            call!(self.engine.library, dnnl_memory_set_data_handle(self.handle.raw, address as *mut c_void))
        }
    }
}

/// Device memory that the host can read and write until [`Mapping::finish`].
pub(in super::super) struct Mapping {
    memory: Memory,
    pub host_address: usize,
}

impl Mapping {
    /// # Safety
    /// `address` is that of `bytes` bytes on the engine, which no queued work writes.
    pub unsafe fn new(engine: &Arc<Engine>, address: usize, bytes: usize) -> Result<Self> {
        let (memory, mut host) = (Memory::of_bytes(engine, address, bytes)?, ptr::null_mut());
        // SAFETY: the caller vouches for the memory.
        unsafe { call!(engine.library, dnnl_memory_map_data(memory.handle.raw, &raw mut host))? };
        Ok(Self { memory, host_address: host as usize })
    }

    /// Unmaps the memory, which makes the host's writes visible to the device.
    pub fn finish(self) -> Result<()> {
        let Memory { handle, engine } = &self.memory;
        // SAFETY: `new` mapped this object at this address.
        unsafe { call!(engine.library, dnnl_memory_unmap_data(handle.raw, self.host_address as *mut c_void)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs an Intel GPU, or oneDNN's SYCL build"]
    fn intel_refuses_a_misaligned_pointer() -> Result<()> {
        let engine = Engine::intel()?;
        let (layout, (_owner, address)) = (Layout::bytes_at(&engine, 0, 8)?, Memory::allocate(&engine, 128)?);
        let mut memory = Memory::at(&engine, &layout, address + 64)?;
        for refusal in [Memory::at(&engine, &layout, address + 16).err(), memory.move_to(address + 32).err()]
        {
            assert!(refusal.is_some_and(|error| error.to_string().contains("aligned to 64 bytes")));
        }
        Ok(())
    }
}
