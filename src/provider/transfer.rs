//! Copies of the runtime's tensors to, from and within a CUDA device.

use std::ffi::c_void;
use std::ptr;

use super::api::{NVIDIA, guard, items, ort, release, tensor_bytes};
use super::onnxruntime_sys::*;
use crate::backend::{Device, Staging, Stream, View, ViewMut, gpu_count};
use crate::error::{Result, error};
use crate::pool::Pool;
use crate::tensor::{DType, TensorDesc};

#[repr(C)]
pub(super) struct Transfer {
    table: OrtDataTransferImpl,
    /// For each GPU.
    copiers: Vec<Pool<Copier>>,
}

struct Copier {
    device: Device,
    stream: Stream,
    staging: Staging,
}

#[derive(Clone, Copy)]
enum Direction {
    Upload,
    Download,
    Within,
}

impl Transfer {
    pub fn new() -> Self {
        let table = OrtDataTransferImpl {
            ort_version_supported: ORT_API_VERSION,
            Release: Some(release_transfer),
            CanCopy: Some(can_copy),
            CopyTensors: Some(copy_tensors),
        };
        Self { table, copiers: (0..gpu_count()).map(|_| Pool::new()).collect() }
    }

    /// The ordinal of the GPU and the direction, if this can make the copy.
    unsafe fn route(
        &self,
        from: *const OrtMemoryDevice,
        to: *const OrtMemoryDevice,
    ) -> Option<(usize, Direction)> {
        let is_host = |memory| ort!(ep.MemoryDevice_GetDeviceType(memory)) == OrtMemoryInfoDeviceType_CPU;
        let gpu = |memory| {
            let is_gpu = ort!(ep.MemoryDevice_GetDeviceType(memory)) == OrtMemoryInfoDeviceType_GPU;
            let ordinal = ort!(ep.MemoryDevice_GetDeviceId(memory)) as usize;
            (is_gpu && ort!(ep.MemoryDevice_GetVendorId(memory)) == NVIDIA && ordinal < self.copiers.len())
                .then_some(ordinal)
        };
        match (gpu(from), gpu(to)) {
            (None, Some(ordinal)) if is_host(from) => Some((ordinal, Direction::Upload)),
            (Some(ordinal), None) if is_host(to) => Some((ordinal, Direction::Download)),
            (Some(ordinal), Some(other)) if ordinal == other => Some((ordinal, Direction::Within)),
            _ => None,
        }
    }

    /// `after` is null, or another provider's CUDA stream, whose queued work the copy must follow.
    pub unsafe fn copy(&self, from: *const OrtValue, to: *mut OrtValue, after: *mut c_void) -> Result<()> {
        let route = self.route(ort!(ep.Value_GetMemoryDevice(from)), ort!(ep.Value_GetMemoryDevice(to)));
        let (ordinal, direction) = route.ok_or_else(|| error!(Invalid, "a copy needs one CUDA device"))?;
        let (from, to) = (tensor_bytes(from)?, tensor_bytes(to)?);
        if ptr::eq(from, to) || from.is_empty() {
            return Ok(());
        }
        let copy = |Copier { device, stream, staging }: &mut Copier| {
            if !after.is_null() {
                device.borrow_cuda_stream(after)?.wait()?;
            }
            let desc = |bytes: *mut [u8]| TensorDesc::new(DType::U8, &[bytes.len()]);
            let source = || View::from_raw(device, from.cast(), desc(from)?);
            let destination = || ViewMut::from_raw(device, to.cast(), desc(to)?);
            match direction {
                Direction::Upload => staging.write(stream, &*from, destination()?)?,
                Direction::Download => return staging.read(stream, source()?, &mut *to),
                Direction::Within => stream.copy(source()?, destination()?)?,
            }
            stream.wait()
        };
        self.copiers[ordinal].lend(|| Copier::new(ordinal), copy)
    }
}

impl Copier {
    fn new(ordinal: usize) -> Result<Self> {
        let device = Device::cuda(ordinal)?;
        let stream = device.stream()?;
        Ok(Self { staging: Staging::new(&stream)?, device, stream })
    }
}

unsafe extern "C" fn release_transfer(this: *mut OrtDataTransferImpl) {
    release::<Transfer, _>(this);
}

unsafe extern "C" fn can_copy(
    this: *const OrtDataTransferImpl,
    from: *const OrtMemoryDevice,
    to: *const OrtMemoryDevice,
) -> bool {
    (*this.cast::<Transfer>()).route(from, to).is_some()
}

unsafe extern "C" fn copy_tensors(
    this: *mut OrtDataTransferImpl,
    sources: *mut *const OrtValue,
    destinations: *mut *mut OrtValue,
    streams: *mut *mut OrtSyncStream,
    count: usize,
) -> OrtStatusPtr {
    guard(|| {
        for (at, (&from, &to)) in items(sources, count).iter().zip(items(destinations, count)).enumerate() {
            let stream = (!streams.is_null()).then(|| *streams.add(at)).filter(|stream| !stream.is_null());
            let after = stream.map_or(ptr::null_mut(), |stream| ort!(SyncStream_GetHandle(stream)));
            (*this.cast::<Transfer>()).copy(from, to, after)?;
        }
        Ok(())
    })
}
