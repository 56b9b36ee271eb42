//! Opening and choosing devices, and allocating on them.

use std::ffi::c_void;
use std::fmt;
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Backend, Buffer, Location, Stream, Suitability};
use crate::error::{Error, ErrorKind, Result, error};
use crate::files::cache_dir;
use crate::tensor::{Tensor, TensorDesc};

/// A family of devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DeviceKind {
    /// An NVIDIA GPU, through qfuse's own kernels.
    Cuda,
    /// An Intel GPU, through oneDNN.
    Intel,
    /// The processor, through oneDNN.
    Cpu,
    /// Plain, slow loops that define the right answer.
    Reference,
    /// A GPU of any maker, through Vulkan.
    Vulkan,
}

impl DeviceKind {
    /// Every kind, the usually fastest first.
    pub const ALL: &[Self] = &[Self::Cuda, Self::Intel, Self::Vulkan, Self::Cpu, Self::Reference];

    /// The name that `--device` takes.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Cuda => "cuda",
            Self::Intel => "intel",
            Self::Cpu => "cpu",
            Self::Reference => "reference",
            Self::Vulkan => "vulkan",
        }
    }
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DeviceKind {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let kind = Self::ALL.iter().copied().find(|kind| kind.name() == name);
        kind.ok_or_else(|| {
            error!(Invalid, "unknown device {name:?}; there are cuda, intel, vulkan, cpu and reference")
        })
    }
}

/// Something that runs problems. Clones are handles to the same device.
#[derive(Clone)]
pub struct Device {
    kind: DeviceKind,
    pub(crate) backend: Arc<dyn Backend>,
    tuning_folder: Option<Arc<Path>>,
}

impl Device {
    /// Opens the first device of a kind, or says what is missing.
    pub fn new(kind: DeviceKind) -> Result<Self> {
        let backend: Result<Arc<dyn Backend>> = match kind {
            DeviceKind::Cuda => super::cuda::open(0),
            DeviceKind::Intel => super::onednn::open_intel(),
            DeviceKind::Vulkan => super::vulkan::open(0),
            DeviceKind::Cpu => super::onednn::open_cpu(None),
            DeviceKind::Reference => Ok(Arc::new(super::reference::Reference)),
        };
        Self::opened(kind, backend)
    }

    /// Opens the NVIDIA GPU with this ordinal, in its primary context: the one that the CUDA runtime uses.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Self::opened(DeviceKind::Cuda, super::cuda::open(ordinal))
    }

    /// Opens the Vulkan device with this ordinal. Discrete GPUs come first, and software drivers last.
    pub fn vulkan(ordinal: usize) -> Result<Self> {
        Self::opened(DeviceKind::Vulkan, super::vulkan::open(ordinal))
    }

    /// Opens the processor with this many threads, rather than OpenMP's default number.
    pub fn cpu_with_threads(threads: usize) -> Result<Self> {
        Self::opened(DeviceKind::Cpu, super::onednn::open_cpu(Some(threads)))
    }

    #[cfg(test)]
    pub(crate) fn of_test(backend: impl Backend + 'static) -> Self {
        Self { kind: DeviceKind::Reference, backend: Arc::new(backend), tuning_folder: None }
    }

    #[cfg(test)]
    pub(crate) fn posing_as(self, kind: DeviceKind) -> Self {
        Self { kind, ..self }
    }

    fn opened(kind: DeviceKind, backend: Result<Arc<dyn Backend>>) -> Result<Self> {
        let backend = backend.map_err(|error| error.context(format!("device {kind}")))?;
        Ok(Self { kind, backend, tuning_folder: cache_dir().map(|cache| cache.join("tuning").into()) })
    }

    /// A handle that neither reads nor writes [tuning](crate::tune) results.
    #[must_use]
    pub fn untuned(self) -> Self {
        Self { tuning_folder: None, ..self }
    }

    /// A handle whose tuning results are in this folder, rather than in `tuning` under the cache folder.
    #[must_use]
    pub fn with_tuning_folder(self, folder: impl AsRef<Path>) -> Self {
        Self { tuning_folder: Some(folder.as_ref().into()), ..self }
    }

    /// Tries to open each kind of device that [`best`](Self::best) ranks below this one, with the same tuning folder.
    pub fn alternatives(&self) -> impl Iterator<Item = Result<Self>> {
        let later = DeviceKind::ALL.iter().skip_while(|&&kind| kind != self.kind).skip(1);
        let open = |&kind| Ok(Self { tuning_folder: self.tuning_folder.clone(), ..Self::new(kind)? });
        later.filter(|&&kind| kind != DeviceKind::Reference).map(open)
    }

    pub(crate) fn tuning_folder(&self) -> Option<&Path> {
        self.tuning_folder.as_deref()
    }

    /// Opens the best device present, and gives the reason for each better one that it passed over.
    ///
    /// It never settles for the reference. [`first_suited_to`](Self::first_suited_to) also takes the model into account.
    pub fn best() -> Result<(Self, Vec<Error>)> {
        let kinds = DeviceKind::ALL.iter().filter(|&&kind| kind != DeviceKind::Reference);
        Self::first_of(kinds.map(|&kind| Self::new(kind)), |_| Ok(()))
    }

    /// Offers this device, and then its alternatives, to [`first_of`](Self::first_of).
    pub(crate) fn first_passing(&self, trial: impl Fn(&Self) -> Result<()>) -> Result<(Self, Vec<Error>)> {
        Self::first_of([Ok(self.clone())].into_iter().chain(self.alternatives()), trial)
    }

    /// The first suitable candidate, and the reason against each one before it. Where that depends on the model, an
    /// `Unavailable` error from `trial` rules a device out. Other errors are left for the real plan to report.
    fn first_of(
        candidates: impl Iterator<Item = Result<Self>>,
        trial: impl Fn(&Self) -> Result<()>,
    ) -> Result<(Self, Vec<Error>)> {
        let vet = |device: Self| {
            let objection = match device.backend.suitability() {
                Suitability::Always => None,
                Suitability::DependsOnModel => {
                    trial(&device).err().filter(|why| why.kind() == ErrorKind::Unavailable)
                }
                Suitability::Never(why) => Some(why),
            };
            objection.map(|why| why.context(format!("device {}", device.kind))).map_or(Ok(device), Err)
        };
        let mut passed_over = Vec::new();
        for candidate in candidates {
            match candidate.and_then(vet) {
                Ok(device) => return Ok((device, passed_over)),
                Err(reason) => passed_over.push(reason),
            }
        }
        let reasons: Vec<_> = passed_over.iter().map(Error::to_string).collect();
        Err(error!(Unavailable, "no device is usable:\n  {}", reasons.join("\n  ")))
    }

    /// The family that it belongs to.
    pub fn kind(&self) -> DeviceKind {
        self.kind
    }

    /// Whether its work runs on a GPU. That of a software Vulkan driver does not.
    pub fn is_gpu(&self) -> bool {
        !self.is_host() && !self.backend.is_emulated()
    }

    /// The hardware and the versions of the libraries that drive it.
    pub fn description(&self) -> String {
        self.backend.description()
    }

    /// A new queue of work.
    pub fn stream(&self) -> Result<Stream> {
        Ok(Stream { queue: self.backend.queue()?, location: self.location() })
    }

    /// The caller's own `CUstream` or `cudaStream_t`, which is never destroyed here. Null is the legacy default
    /// stream. While the caller captures it, runs become nodes of the caller's graph.
    ///
    /// # Safety
    /// `stream` is a CUDA stream that stays alive while the result is used.
    pub unsafe fn borrow_cuda_stream(&self, stream: *mut c_void) -> Result<Stream> {
        // SAFETY: the conditions are this function's own.
        let queue = unsafe { self.backend.borrow_queue(stream as usize)? };
        Ok(Stream { queue, location: self.location() })
    }

    /// A tensor of zero bytes in the device's memory.
    pub fn zeros(&self, desc: TensorDesc) -> Result<Buffer> {
        Ok(Buffer::new(desc, self.location(), self.backend.allocate(desc.span_bytes())?))
    }

    /// A copy of a tensor in the device's memory, in the same layout.
    pub fn upload(&self, tensor: &Tensor) -> Result<Buffer> {
        let (buffer, queue) = (self.zeros(*tensor.desc())?, self.backend.queue()?);
        // SAFETY: the buffer is new, and as long as the tensor.
        unsafe { queue.upload(buffer.view().start, tensor.bytes())? };
        queue.wait()?;
        Ok(buffer)
    }

    /// Whether [`first_suited_to`](Self::first_suited_to) might pass over it.
    pub(crate) fn depends_on_model(&self) -> bool {
        !matches!(self.backend.suitability(), Suitability::Always)
    }

    /// Whether it works on the host's own memory.
    pub(crate) fn is_host(&self) -> bool {
        self.location() == Location::Host
    }

    pub(crate) fn location(&self) -> Location {
        self.backend.location()
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({}: {})", self.kind, self.description())
    }
}
