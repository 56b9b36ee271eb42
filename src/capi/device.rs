//! Devices, their streams and their memory.

use std::ffi::{CString, c_char, c_void};
use std::mem::MaybeUninit;
use std::sync::Mutex;

use self::qfuse_device_kind::*;
use super::boundary::{
    Growable, bytes_desc, create, destroy, host_bytes, lock, meaning, out, read_options, reference, write,
};
use super::status::{c_string, guard, qfuse_status};
use crate::backend::{Buffer, Device, DeviceKind, Stream, View, ViewMut};
use crate::error::{Error, Result, ensure};
use crate::op::MAX_OPERANDS;

/// Each operand, and the destination, may bring scales and zero points.
const MAX_INPUTS: usize = 3 * (MAX_OPERANDS + 1);

/// A family of devices.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum qfuse_device_kind {
    /// The first that is present of CUDA, Intel, a Vulkan GPU and the processor.
    QFUSE_AUTO = 0,
    /// An NVIDIA GPU, in its primary context.
    QFUSE_CUDA = 1,
    /// An Intel GPU, through oneDNN.
    QFUSE_INTEL = 2,
    /// The processor, through oneDNN.
    QFUSE_CPU = 3,
    /// Plain, slow loops that define the right answer.
    QFUSE_REFERENCE = 4,
    /// A GPU of any maker, through Vulkan.
    QFUSE_VULKAN = 5,
}

const KINDS: [(qfuse_device_kind, Option<DeviceKind>); 6] = [
    (QFUSE_AUTO, None),
    (QFUSE_CUDA, Some(DeviceKind::Cuda)),
    (QFUSE_INTEL, Some(DeviceKind::Intel)),
    (QFUSE_CPU, Some(DeviceKind::Cpu)),
    (QFUSE_REFERENCE, Some(DeviceKind::Reference)),
    (QFUSE_VULKAN, Some(DeviceKind::Vulkan)),
];

/// Which device to open.
#[repr(C)]
pub struct qfuse_device_options {
    pub struct_size: usize,
    pub kind: MaybeUninit<qfuse_device_kind>,
    /// For `QFUSE_CUDA`: the GPU, as CUDA numbers them. For `QFUSE_VULKAN`: as `qfuse devices` does.
    pub ordinal: usize,
    /// For `QFUSE_CPU`: the threads that a run uses. 0 is OpenMP's default number.
    pub threads: usize,
}

/// What `qfuse_device_describe` tells.
#[repr(C)]
pub struct qfuse_device_info {
    pub struct_size: usize,
    pub kind: MaybeUninit<qfuse_device_kind>,
    /// The hardware and the versions of the libraries that drive it.
    pub description: *const c_char,
    /// A line for each device that `QFUSE_AUTO` passed over, with the reason.
    pub passed_over: *const c_char,
}

// SAFETY: it starts with its size, and holds numbers.
unsafe impl Growable for qfuse_device_options {}
// SAFETY: it starts with its size, and holds numbers and pointers.
unsafe impl Growable for qfuse_device_info {}

/// Something that runs programs.
pub struct qfuse_device {
    pub(super) device: Device,
    description: CString,
    passed_over: CString,
}

impl qfuse_device {
    pub(super) fn new(device: Device, passed_over: &[Error]) -> Self {
        let passed_over =
            c_string(passed_over.iter().map(|reason| format!("{reason}\n")).collect::<String>());
        Self { description: c_string(device.description()), passed_over, device }
    }
}

/// A device's queue of work, which runs in order. Threads that share one take turns.
pub struct qfuse_stream {
    pub(super) device: Device,
    pub(super) state: Mutex<StreamState>,
}

/// What a call locks while it uses a stream.
pub(super) struct StreamState {
    pub stream: Stream,
    /// Room for an operator's inputs, so that a run allocates nothing.
    pub inputs: Vec<View<'static>>,
}

impl qfuse_stream {
    fn new(device: &Device, stream: Stream) -> Self {
        Self {
            device: device.clone(),
            state: Mutex::new(StreamState { stream, inputs: Vec::with_capacity(MAX_INPUTS) }),
        }
    }
}

/// Memory on a device, for a caller that has no allocator of its own there.
pub struct qfuse_buffer {
    _memory: Buffer,
}

/// Opens a device, or says what is missing. Null options open the best one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_device_create(
    options: *const qfuse_device_options,
    device: *mut *mut qfuse_device,
) -> qfuse_status {
    create("device", device, || {
        let qfuse_device_options { kind, ordinal, threads, .. } = read_options(options)?;
        let kind = meaning("kind", kind, &KINDS)?;
        let is_numbered = matches!(kind, Some(DeviceKind::Cuda | DeviceKind::Vulkan));
        ensure!(ordinal == 0 || is_numbered, "only QFUSE_CUDA and QFUSE_VULKAN take an ordinal");
        ensure!(threads == 0 || kind == Some(DeviceKind::Cpu), "only QFUSE_CPU takes a number of threads");
        let (device, passed_over) = match kind {
            None => Device::best()?,
            Some(DeviceKind::Cuda) => (Device::cuda(ordinal)?, Vec::new()),
            Some(DeviceKind::Vulkan) => (Device::vulkan(ordinal)?, Vec::new()),
            Some(_) if threads > 0 => (Device::cpu_with_threads(threads)?, Vec::new()),
            Some(kind) => (Device::new(kind)?, Vec::new()),
        };
        Ok(qfuse_device::new(device, &passed_over))
    })
}

/// Fills `info`, whose `struct_size` the caller has set. Its strings live as long as the handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_device_describe(
    device: *const qfuse_device,
    info: *mut qfuse_device_info,
) -> qfuse_status {
    guard(|| {
        let qfuse_device { device, description, passed_over } = reference("device", device)?;
        let kind = KINDS.iter().find(|(_, kind)| *kind == Some(device.kind()));
        let known = qfuse_device_info {
            struct_size: 0,
            kind: MaybeUninit::new(kind.expect("every kind has a name in C").0),
            description: description.as_ptr(),
            passed_over: passed_over.as_ptr(),
        };
        write("info", info, &known)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_device_destroy(device: *mut qfuse_device) {
    destroy(device);
}

/// Makes a new stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_stream_create(
    device: *const qfuse_device,
    stream: *mut *mut qfuse_stream,
) -> qfuse_status {
    create("stream", stream, || {
        let device = &reference("device", device)?.device;
        Ok(qfuse_stream::new(device, device.stream()?))
    })
}

/// Wraps the caller's `CUstream` or `cudaStream_t`, which must be in the device's primary context and stay alive
/// while the handle is used. Null is the legacy default stream. Destroying the handle leaves the stream alone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_stream_borrow_cuda(
    device: *const qfuse_device,
    cuda_stream: *mut c_void,
    stream: *mut *mut qfuse_stream,
) -> qfuse_status {
    create("stream", stream, || {
        let device = &reference("device", device)?.device;
        Ok(qfuse_stream::new(device, device.borrow_cuda_stream(cuda_stream)?))
    })
}

/// Waits for the queued work, and reports its faults.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_stream_wait(stream: *const qfuse_stream) -> qfuse_status {
    guard(|| lock(&reference("stream", stream)?.state).stream.wait())
}

/// Copies from the host to the device after the queued work, and returns when `from` has been read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_stream_upload(
    stream: *const qfuse_stream,
    to: *mut c_void,
    from: *const c_void,
    bytes: usize,
) -> qfuse_status {
    guard(|| {
        let stream = reference("stream", stream)?;
        let (on_device, on_host) = ends(&stream.device, ("to", to), ("from", from), bytes)?;
        lock(&stream.state).stream.write(&*on_host, on_device)
    })
}

/// Waits for the queued work, then copies from the device to the host.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_stream_download(
    stream: *const qfuse_stream,
    to: *mut c_void,
    from: *const c_void,
    bytes: usize,
) -> qfuse_status {
    guard(|| {
        let stream = reference("stream", stream)?;
        let (on_device, on_host) = ends(&stream.device, ("from", from), ("to", to), bytes)?;
        lock(&stream.state).stream.read(on_device.view(), &mut *on_host)
    })
}

/// The two ends of a copy, each given with its argument's name.
unsafe fn ends<'a>(
    device: &Device,
    (device_name, on_device): (&str, *const c_void),
    (host_name, on_host): (&str, *const c_void),
    bytes: usize,
) -> Result<(ViewMut<'a>, *mut [u8])> {
    let view = ViewMut::from_raw(device, on_device.cast_mut().cast(), bytes_desc(bytes)?);
    let view = view.map_err(|error| error.context(device_name))?;
    let range = host_bytes(on_host, bytes).map_err(|error| error.context(host_name))?;
    ensure!(on_device.addr().abs_diff(on_host.addr()) >= bytes, "from overlaps to");
    Ok((view, range))
}

/// Work that is already queued still runs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_stream_destroy(stream: *mut qfuse_stream) {
    destroy(stream);
}

/// Allocates zeroed memory that is aligned to 64 bytes, and gives its address on the device in `data`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_buffer_create(
    device: *const qfuse_device,
    bytes: usize,
    data: *mut *mut c_void,
    buffer: *mut *mut qfuse_buffer,
) -> qfuse_status {
    create("buffer", buffer, || {
        let data = out("data", data)?;
        let mut memory = reference("device", device)?.device.zeros(bytes_desc(bytes)?)?;
        data.write(memory.view_mut().as_mut_ptr().cast());
        Ok(qfuse_buffer { _memory: memory })
    })
}

/// Waits for the work queued on the memory, and frees it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_buffer_destroy(buffer: *mut qfuse_buffer) {
    destroy(buffer);
}
