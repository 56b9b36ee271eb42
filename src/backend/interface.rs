//! What a back end implements: a device, its memory, its queues and its kernels.

use std::any::Any;
use std::fmt;
use std::time::Duration;

use super::config::{Bounds, Config};
use crate::error::{Error, Result, error};
use crate::op::Sequence;
use crate::tensor::DType;

/// Where an address is valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Location {
    /// Ordinary memory. Work on it is done when `run` returns.
    Host,
    /// The CUDA device with this ordinal.
    Cuda(usize),
    /// An asynchronous oneDNN engine.
    Intel,
    /// The Vulkan device with this ordinal.
    Vulkan(usize),
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("host"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
            Self::Intel => f.write_str("intel"),
            Self::Vulkan(ordinal) => write!(f, "vulkan:{ordinal}"),
        }
    }
}

/// A position in device memory. Positions are ordered by buffer first, so ranges in different buffers never intersect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct DevicePtr {
    /// The back end's name for a buffer, such as a `VkBuffer`. Buffers do not overlap, and their starts suit any
    /// alignment. Where memory is one flat address space, as on the host and in CUDA, that space is the buffer 0.
    pub buffer: u64,
    /// In bytes.
    pub offset: usize,
}

impl DevicePtr {
    pub(crate) fn flat(address: usize) -> Self {
        Self { buffer: 0, offset: address }
    }

    /// Meaningful only in a flat address space, or where a buffer is named by its address.
    pub(crate) fn address(self) -> usize {
        self.buffer as usize + self.offset
    }
}

impl std::ops::Add<usize> for DevicePtr {
    type Output = Self;

    fn add(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }
}

/// Whether a device should be chosen when the user has named none.
pub(crate) enum Suitability {
    Always,
    /// Only if a trial plan of the model succeeds, and stays on the device.
    DependsOnModel,
    Never(Error),
}

/// How a device's products and poolings like their sources laid out. A plan follows it for the tensors that it owns.
#[derive(Clone, Copy)]
pub(crate) struct LayoutPreference {
    /// The fastest products need each pixel's channels, or each row of a matrix, to start at a multiple of this many bytes.
    pub row_alignment: usize,
    /// Whether they read an image of three channels faster if each pixel has room for a fourth.
    pub pads_rgb: bool,
    /// Whether they read a slice of a larger tensor as fast as a dense one, rather than copy it first.
    pub reads_slices: bool,
    /// Whether a source that is not contiguous along its channels is better transposed first, by a step of its own.
    pub transposes_sources: bool,
}

/// One device, and the kernels that run on it.
pub(crate) trait Backend: Send + Sync {
    /// The hardware and the versions of the libraries that drive it, in one line.
    fn description(&self) -> String;

    /// Whether preparing a kernel compiles it from source.
    fn compiles_kernels(&self) -> bool {
        false
    }

    /// The revision of each template. Raising one makes that template's stored tuning results stale.
    fn revisions(&self) -> &'static [(&'static str, u32)] {
        &[]
    }

    /// The version of what compiles them, if that is present.
    fn compiler(&self) -> Option<String> {
        None
    }

    fn suitability(&self) -> Suitability {
        Suitability::Always
    }

    /// Whether a gather runs on the device itself, so that fusion may put one in the place of several copies.
    fn has_gather_kernel(&self) -> bool {
        true
    }

    /// Whether it is a GPU's driver that runs on the processor.
    fn is_emulated(&self) -> bool {
        false
    }

    fn location(&self) -> Location;

    /// Zeroed memory, aligned to at least 64 bytes.
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Allocation>>;

    fn queue(&self) -> Result<Box<dyn Queue>>;

    /// # Safety
    /// `stream` is a `CUstream` that outlives the queue.
    unsafe fn borrow_queue(&self, _stream: usize) -> Result<Box<dyn Queue>> {
        Err(error!(Invalid, "only a cuda device can borrow a CUDA stream"))
    }

    /// The ways to run a sequence as one kernel, the likely fastest first. The list is never empty: an `Unsupported` error
    /// says why there is none, and a longer sequence's problems then run one by one.
    fn configurations(&self, sequence: &Sequence, bounds: &Bounds) -> Result<Vec<Config>>;

    /// Compiles the kernel and packs the constants. `config` may come from a file, so it is checked.
    fn prepare(&self, sequence: &Sequence, config: &Config) -> Result<Box<dyn Kernel>>;

    /// No sequence with more problems than this is offered to it.
    fn longest_sequence(&self) -> usize {
        1
    }

    /// Whether the general form of a configuration's code serves images of any height and width.
    fn serves_any_image(&self, _sequence: &Sequence, _config: &Config) -> bool {
        true
    }

    /// What keeps a sequence from a faster template than the general one that `config` names.
    fn slow_path(&self, _sequence: &Sequence, _config: &Config) -> Option<String> {
        None
    }

    fn layout_preference(&self) -> LayoutPreference {
        LayoutPreference { row_alignment: 1, pads_rgb: false, reads_slices: true, transposes_sources: false }
    }

    /// The 8-bit type in which products read such an activation fastest. A plan that owns the tensor stores it
    /// so, with its zero point moved by 128.
    fn activation_type(&self, dtype: DType, _zero_point: i32) -> DType {
        dtype
    }
}

/// Device memory. Dropping it waits for queued work that may use it.
pub(crate) trait Allocation: Send + Sync {
    fn start(&self) -> DevicePtr;
}

/// Work that runs in the order given.
pub(crate) trait Queue: Any + Send {
    /// Copies to the device after the queued work, and returns when `from` has been read.
    ///
    /// # Safety
    /// `to` is the start of `from.len()` writable bytes on this device.
    unsafe fn upload(&self, to: DevicePtr, from: &[u8]) -> Result<()>;

    /// Waits for the queued work, then copies from the device.
    ///
    /// # Safety
    /// `from` is the start of `to.len()` bytes on this device.
    unsafe fn download(&self, to: &mut [u8], from: DevicePtr) -> Result<()>;

    /// Waits for the queued work, and reports its faults.
    fn wait(&self) -> Result<()>;

    /// How long the device takes over what `work` queues.
    fn time(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        self.wait()?;
        let start = std::time::Instant::now();
        work()?;
        self.wait()?;
        Ok(start.elapsed())
    }

    /// Makes later work wait for all earlier work, on a device that overlaps launches which share no memory.
    fn barrier(&self) -> Result<()> {
        Ok(())
    }

    /// Whether work is being recorded rather than run, so that nothing may wait for it.
    fn is_recording(&self) -> Result<bool> {
        Ok(false)
    }

    /// Records what `work` queues without running it. A device that cannot record does not call `work`. Faults in
    /// a replay are reported by the next wait of `reporter`.
    fn record(
        &self,
        _reporter: &dyn Queue,
        _work: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Option<Box<dyn Recording>>> {
        Ok(None)
    }

    /// A number that tells this queue from the device's other live ones, where they can run at the same time.
    fn id(&self) -> usize {
        0
    }

    /// A new event, if the device has them. One that was never recorded counts as having happened.
    fn event(&self) -> Result<Option<Box<dyn Event>>> {
        Ok(None)
    }

    /// Page-locked host memory that [`copy`](Self::copy) takes, if the device has such a thing.
    fn allocate_pinned(&self, _bytes: usize) -> Result<Option<Box<dyn Allocation>>> {
        Ok(None)
    }

    /// Queues a copy within device memory, or between it and pinned memory.
    ///
    /// # Safety
    /// Both have that many bytes, and the host leaves them alone until the copy is done.
    unsafe fn copy(&self, _to: DevicePtr, _from: DevicePtr, _bytes: usize) -> Result<()> {
        Err(error!(Unsupported, "this device has no pinned memory"))
    }
}

/// A point in a queue's work.
pub(crate) trait Event: Send {
    /// Moves it to the end of the queued work.
    fn record(&self, queue: &dyn Queue) -> Result<()>;

    fn has_happened(&self) -> bool;

    /// Makes the queue's later work wait for it.
    fn hold(&self, queue: &dyn Queue) -> Result<()>;

    /// Blocks until it has happened.
    fn wait(&self) -> Result<()>;
}

/// Launches that replay as one. Its owner keeps their kernels and buffers alive.
pub(crate) trait Recording: Send {
    fn replay(&self, queue: &dyn Queue) -> Result<()>;
}

/// A problem, compiled and packed for one device.
pub(crate) trait Kernel: Send + Sync {
    /// What runs, as the log and `explain` name it.
    fn implementation(&self) -> String;

    /// The names and texts of the files that it was compiled from and to. Its own start with `stem`.
    fn listing(&self, _stem: &str) -> Result<Vec<(String, String)>> {
        Ok(Vec::new())
    }

    /// Whether the compiler ran out of registers, and keeps some variables in memory.
    fn spills(&self) -> bool {
        false
    }

    /// Whether a launch on a GPU brings its tensors to the host and computes there.
    fn falls_back_to_host(&self) -> bool {
        false
    }

    /// Why it takes a slow general path, where only preparing it could show that.
    fn slow_path(&self) -> Option<&'static str> {
        None
    }

    /// Scratch memory for one launch. It arrives with any contents.
    fn workspace_bytes(&self) -> usize {
        0
    }

    /// Queues the work. It does not compile, allocate or wait.
    ///
    /// # Safety
    /// `queue` is this device's. Each binding is a tensor laid out as the sequence says, and the
    /// destination and the workspace overlap nothing else. The inputs that a problem appends to may be written.
    unsafe fn launch(&self, queue: &dyn Queue, bindings: &Bindings<'_>) -> Result<()>;
}

/// The memory of one launch.
#[derive(Clone, Copy)]
pub(crate) struct Bindings<'a> {
    /// The sequence's input at a position.
    pub input: &'a (dyn Fn(usize) -> DevicePtr + Sync),
    /// The earlier result at a position in [`Sequence::kept`].
    pub kept: &'a (dyn Fn(usize) -> DevicePtr + Sync),
    pub dst: DevicePtr,
    /// Aligned to [`WORKSPACE_ALIGNMENT`].
    pub workspace: DevicePtr,
}

impl Bindings<'_> {
    pub(crate) fn input(&self, position: usize) -> DevicePtr {
        (self.input)(position)
    }

    pub(crate) fn kept(&self, position: usize) -> DevicePtr {
        (self.kept)(position)
    }
}

pub(crate) const WORKSPACE_ALIGNMENT: usize = 256;
