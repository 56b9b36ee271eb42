//! The allocator for the runtime's tensors on a CUDA device. It keeps what is freed, since `cuMemFree` waits for the GPU.

use std::collections::{BTreeMap, HashMap};
use std::ffi::c_void;
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::api::catching;
use super::onnxruntime_sys::*;
use crate::backend::{Buffer, Device};
use crate::error::Result;
use crate::tensor::{DType, TensorDesc};

const SMALLEST_BLOCK: usize = 512;

#[repr(C)]
pub(super) struct Allocator {
    table: OrtAllocator,
    ordinal: usize,
    memory: *const OrtMemoryInfo,
    blocks: Mutex<Blocks>,
}

#[derive(Default)]
struct Blocks {
    /// By address.
    used: HashMap<usize, Buffer>,
    /// By size and address. So a run gets the addresses that the last one had, and can replay its CUDA graph.
    free: BTreeMap<(usize, usize), Buffer>,
}

impl Allocator {
    /// The device is opened by the first allocation. `memory` outlives the allocator.
    pub fn new(ordinal: usize, memory: *const OrtMemoryInfo) -> Self {
        let table = OrtAllocator {
            version: ORT_API_VERSION,
            Alloc: Some(allocate),
            Free: Some(free),
            Info: Some(info),
            ..Default::default()
        };
        Self { table, ordinal, memory, blocks: Mutex::default() }
    }

    fn blocks(&self) -> MutexGuard<'_, Blocks> {
        self.blocks.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes the smallest free block that is at most twice as large as needed. New blocks come in four sizes for each
    /// power of two, so tensors that grow from run to run leave few behind.
    fn take(&self, bytes: usize) -> Result<usize> {
        let bytes = TensorDesc::new(DType::U8, &[bytes.max(SMALLEST_BLOCK)])?.len();
        let size = bytes.next_multiple_of(bytes.next_power_of_two() / 8);
        let mut blocks = self.blocks();
        let fitting = blocks.free.range((size, 0)..=(size.saturating_mul(2), usize::MAX)).next();
        let block = match fitting.map(|(&key, _)| key).and_then(|key| blocks.free.remove(&key)) {
            Some(block) => block,
            None => {
                let (device, desc) = (Device::cuda(self.ordinal)?, TensorDesc::new(DType::U8, &[size])?);
                device.zeros(desc).or_else(|_| {
                    blocks.free.clear();
                    device.zeros(desc)
                })?
            }
        };
        let address = block.view().as_ptr() as usize;
        blocks.used.insert(address, block);
        Ok(address)
    }
}

/// The runtime takes null for a failure.
unsafe extern "C" fn allocate(this: *mut OrtAllocator, bytes: usize) -> *mut c_void {
    let address = (bytes > 0).then(|| catching(|| (*this.cast::<Allocator>()).take(bytes)).ok());
    address.flatten().map_or(ptr::null_mut(), |address| address as *mut c_void)
}

unsafe extern "C" fn free(this: *mut OrtAllocator, address: *mut c_void) {
    let mut blocks = (*this.cast::<Allocator>()).blocks();
    if let Some(block) = blocks.used.remove(&(address as usize)) {
        blocks.free.insert((block.desc().len(), address as usize), block);
    }
}

unsafe extern "C" fn info(this: *const OrtAllocator) -> *const OrtMemoryInfo {
    (*this.cast::<Allocator>()).memory
}
