//! The library's entry points, and the factory that lists the devices and makes a provider for each session.

use std::ffi::c_char;
use std::sync::{LazyLock, Mutex, PoisonError};
use std::{iter, ptr};

use super::allocator::Allocator;
use super::api::{self, NVIDIA, PROVIDER_NAME, check, get, guard, hand_over, items, ort, release};
use super::execution::Provider;
use super::onnxruntime_sys::*;
use super::options::Options;
use super::transfer::Transfer;
use crate::backend::gpu_count;
use crate::error::{Result, ensure};

/// It has no state, so it serves every registration, and a session that outlives its own can still be released.
static FACTORY: LazyLock<OrtEpFactory> = LazyLock::new(|| OrtEpFactory {
    ort_version_supported: ORT_API_VERSION,
    GetName: Some(name),
    GetVendor: Some(vendor),
    GetVendorId: Some(vendor_id),
    GetVersion: Some(version),
    GetSupportedDevices: Some(supported_devices),
    CreateEp: Some(create_provider),
    ReleaseEp: Some(release_provider),
    CreateAllocator: Some(create_allocator),
    ReleaseAllocator: Some(release_allocator),
    CreateDataTransfer: Some(create_transfer),
    IsStreamAware: Some(is_stream_aware),
    ..Default::default()
});

/// The runtime's descriptions of a CUDA device and of its memory. They are made once, and never released.
#[derive(Clone, Copy)]
struct Gpu {
    hardware: *const OrtHardwareDevice,
    memory: *const OrtMemoryInfo,
}

// SAFETY: neither description changes after it is made.
unsafe impl Send for Gpu {}

impl Gpu {
    /// The runtime's own list of hardware has no CUDA ordinals, and lacks the GPUs of many containers.
    unsafe fn get(ordinal: usize) -> Result<Self> {
        const ALIGNMENT: usize = 0;
        static DESCRIBED: Mutex<Vec<Gpu>> = Mutex::new(Vec::new());
        let mut described = DESCRIBED.lock().unwrap_or_else(PoisonError::into_inner);
        for next in described.len()..=ordinal {
            let (kind, vendor) = (OrtHardwareDeviceType_GPU, c"NVIDIA".as_ptr());
            let hardware = get!(ep.CreateHardwareDevice(kind, NVIDIA, next as u32, vendor, ptr::null()))?;
            let memory = get!(CreateMemoryInfo_V2(
                c"Cuda".as_ptr(),
                OrtMemoryInfoDeviceType_GPU,
                NVIDIA,
                next as i32,
                OrtDeviceMemoryType_DEFAULT,
                ALIGNMENT,
                OrtDeviceAllocator
            ))?;
            described.push(Self { hardware, memory });
        }
        Ok(described[ordinal])
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn CreateEpFactories(
    _registered_name: *const c_char,
    base: *const OrtApiBase,
    _logger: *const OrtLogger,
    factories: *mut *const OrtEpFactory,
    capacity: usize,
    count: *mut usize,
) -> OrtStatusPtr {
    let refusal = api::connect(&*base);
    if !refusal.is_null() {
        return refusal;
    }
    guard(|| {
        ensure!(capacity > 0, "the runtime has left no room for a factory");
        (*factories, *count) = (&*FACTORY, 1);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ReleaseEpFactory(_factory: *mut OrtEpFactory) -> OrtStatusPtr {
    ptr::null_mut()
}

extern "C" fn name(_: *const OrtEpFactory) -> *const c_char {
    PROVIDER_NAME.as_ptr()
}

extern "C" fn vendor(_: *const OrtEpFactory) -> *const c_char {
    c"qfuse".as_ptr()
}

extern "C" fn vendor_id(_: *const OrtEpFactory) -> u32 {
    0
}

extern "C" fn version(_: *const OrtEpFactory) -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Each partition and each copy waits for its own work.
extern "C" fn is_stream_aware(_: *const OrtEpFactory) -> bool {
    false
}

/// Lists the CUDA devices and then the processor, which always has room. The metadata `device` has the name of each.
unsafe extern "C" fn supported_devices(
    factory: *mut OrtEpFactory,
    found: *const *const OrtHardwareDevice,
    found_count: usize,
    devices: *mut *mut OrtEpDevice,
    capacity: usize,
    count: *mut usize,
) -> OrtStatusPtr {
    let add = |hardware, name: &str| -> Result<*mut OrtEpDevice> {
        let mut metadata = ptr::null_mut();
        ort!(CreateKeyValuePairs(&mut metadata));
        ort!(AddKeyValuePair(metadata, c"device".as_ptr(), api::c_string(name).as_ptr()));
        let device = get!(ep.CreateEpDevice(factory, hardware, metadata, ptr::null()));
        ort!(ReleaseKeyValuePairs(metadata));
        *devices.add(*count) = device.clone()?;
        *count += 1;
        device
    };
    guard(|| {
        *count = 0;
        for ordinal in 0..gpu_count().min(capacity.saturating_sub(1)) {
            let Gpu { hardware, memory } = Gpu::get(ordinal)?;
            check(ort!(ep.EpDevice_AddAllocatorInfo(add(hardware, &format!("cuda:{ordinal}"))?, memory)))?;
        }
        let is_processor = |&hardware: &_| ort!(HardwareDevice_Type(hardware)) == OrtHardwareDeviceType_CPU;
        let processor = items(found, found_count).iter().copied().find(is_processor).filter(|_| capacity > 0);
        processor.map_or(Ok(()), |hardware| add(hardware, "cpu").map(drop))
    })
}

unsafe extern "C" fn create_provider(
    _: *mut OrtEpFactory,
    _hardware: *const *const OrtHardwareDevice,
    metadata: *const *const OrtKeyValuePairs,
    count: usize,
    session_options: *const OrtSessionOptions,
    logger: *const OrtLogger,
    provider: *mut *mut OrtEp,
) -> OrtStatusPtr {
    guard(|| {
        let name = |&metadata: &_| api::text(ort!(GetKeyValue(metadata, c"device".as_ptr())));
        let names = Vec::from_iter(items(metadata, count).iter().map(name));
        ensure!(
            names.len() == 1,
            "a session takes one of the provider's devices, not {}",
            names.join(" and ")
        );
        let options = Options::new(&names[0], config_entries(session_options)?)?;
        *provider = hand_over(Provider::new(options, logger)?);
        Ok(())
    })
}

unsafe fn config_entries(session_options: *const OrtSessionOptions) -> Result<Vec<(String, String)>> {
    let pairs = get!(GetSessionOptionsConfigEntries(session_options))?;
    let (mut keys, mut values, mut count) = (ptr::null(), ptr::null(), 0);
    ort!(GetKeyValuePairs(pairs, &mut keys, &mut values, &mut count));
    let texts = |start| items(start, count).iter().map(|&text| api::text(text));
    let entries = iter::zip(texts(keys), texts(values)).collect();
    ort!(ReleaseKeyValuePairs(pairs));
    Ok(entries)
}

unsafe extern "C" fn release_provider(_: *mut OrtEpFactory, provider: *mut OrtEp) {
    release::<Provider, _>(provider);
}

unsafe extern "C" fn create_allocator(
    _: *mut OrtEpFactory,
    memory: *const OrtMemoryInfo,
    _options: *const OrtKeyValuePairs,
    allocator: *mut *mut OrtAllocator,
) -> OrtStatusPtr {
    guard(|| {
        // Null leaves the host's memory to the runtime.
        *allocator = ptr::null_mut();
        if !memory.is_null() {
            let ordinal = get!(MemoryInfoGetId(memory))? as usize;
            *allocator = hand_over(Allocator::new(ordinal, Gpu::get(ordinal)?.memory));
        }
        Ok(())
    })
}

unsafe extern "C" fn release_allocator(_: *mut OrtEpFactory, allocator: *mut OrtAllocator) {
    release::<Allocator, _>(allocator);
}

unsafe extern "C" fn create_transfer(
    _: *mut OrtEpFactory,
    transfer: *mut *mut OrtDataTransferImpl,
) -> OrtStatusPtr {
    guard(|| {
        *transfer = if gpu_count() == 0 { ptr::null_mut() } else { hand_over(Transfer::new()) };
        Ok(())
    })
}
