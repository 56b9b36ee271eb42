//! Finding and loading the shared library.

use std::env;
use std::ffi::{CStr, OsString, c_int};
use std::path::Path;
use std::sync::OnceLock;

use super::decompression_sys;
use super::onednn_sys::{self as sys, Functions};
use super::threads::Runtime;
use crate::error::{Error, ErrorKind, Result, error};

/// The loader resolves this name to the copy that the process already holds, if there is one.
const SYSTEM_NAME: &str = if cfg!(windows) {
    "dnnl.dll"
} else if cfg!(target_os = "macos") {
    "libdnnl.3.dylib"
} else {
    "libdnnl.so.3"
};

/// Where build.rs installs oneDNN, within the cache folder of the user who runs the program.
const INSTALLED_PATH: &str = "qfuse/onednn-2023.2.0/lib/libdnnl.so.3";

/// A loaded oneDNN 3.x. It is never unloaded, since its threads may outlive any handle.
pub(super) struct Library {
    pub functions: Functions,
    /// `dnnl_primitive_attr_set_deterministic`, which versions before 3.4 lack.
    pub set_deterministic:
        Option<unsafe extern "C" fn(sys::dnnl_primitive_attr_t, c_int) -> sys::dnnl_status_t>,
    pub decompression: Option<decompression_sys::Functions>,
    pub runtime: Runtime,
    /// The version, and the name that it was loaded by.
    pub description: String,
    /// Whether its CPU engine works on SYCL memory, rather than on ordinary pointers.
    pub has_sycl_cpu: bool,
    pub has_sycl_gpu: bool,
}

impl Library {
    /// The first library whose CPU engine works on ordinary memory.
    pub fn for_cpu() -> Result<&'static Self> {
        Self::find(
            |library| !library.has_sycl_cpu,
            "is a SYCL build",
            "Install it with `pip install --prefix DIR onednn-cpu-gomp==2023.2.0` or from conda-forge, and set \
             QFUSE_ONEDNN=DIR/lib/libdnnl.so.3",
        )
    }

    /// The first library built for SYCL.
    pub fn for_intel() -> Result<&'static Self> {
        Self::find(
            |library| library.has_sycl_gpu,
            "is not a SYCL build",
            "Intel GPUs need oneAPI or `pip install onednn`, with QFUSE_ONEDNN set to its libdnnl.so.3",
        )
    }

    fn find(serves: fn(&Self) -> bool, objection: &str, advice: &str) -> Result<&'static Self> {
        static CANDIDATES: OnceLock<Vec<Result<Library>>> = OnceLock::new();
        let mut reasons = Vec::new();
        for candidate in CANDIDATES.get_or_init(Self::load_candidates) {
            match candidate {
                Ok(library) if serves(library) => return Ok(library),
                Ok(library) => reasons.push(format!("{} {objection}", library.description)),
                Err(error) => reasons.push(error.to_string()),
            }
        }
        Err(error!(Unavailable, "no usable oneDNN 3.x ({}). {advice}", reasons.join("; ")))
    }

    /// Loads every candidate at once, because loading a copy changes what [`SYSTEM_NAME`] resolves to.
    fn load_candidates() -> Vec<Result<Self>> {
        let first = match env::var_os("QFUSE_ONEDNN").filter(|path| !path.is_empty()) {
            Some(path) => match Self::load(path) {
                // Falling back on another copy would hide the user's mistake.
                Err(error) => return vec![Err(error.context("QFUSE_ONEDNN"))],
                chosen => chosen,
            },
            None => Self::load(SYSTEM_NAME.into()),
        };
        let serves_cpu = first.as_ref().is_ok_and(|library| !library.has_sycl_cpu);
        let installed = dirs::cache_dir()
            .filter(|_| !serves_cpu)
            .map(|cache| Self::load(cache.join(INSTALLED_PATH).into()));
        [first].into_iter().chain(installed).collect()
    }

    fn load(path: OsString) -> Result<Self> {
        let name = Path::new(&path).display();
        let cause = |error: libloading::Error| {
            std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string)
        };
        // SAFETY: the user chose this library as oneDNN, whose initialisers ask nothing of the process.
        let library = unsafe { libloading::Library::new(&path) }
            .map_err(|error| error!(Unavailable, "{}", cause(error)))?;
        let runtime = Runtime::used_by(&library);
        // SAFETY: the signature is that of oneDNN's header, and the library is never unloaded.
        let set_deterministic =
            unsafe { library.get("dnnl_primitive_attr_set_deterministic") }.ok().map(|symbol| *symbol);
        // SAFETY: the functions are dropped below unless this is oneDNN 3.x, and the library is never unloaded.
        let decompression = unsafe { decompression_sys::Functions::of(&library) };
        // SAFETY: the signatures are those of oneDNN 3's headers. Other major versions lack some of the names.
        let functions = unsafe { Functions::from_library(library) }
            .map_err(|error| error!(Unavailable, "{name} is not oneDNN 3.x: {}", cause(error)))?;
        // SAFETY: it returns a pointer to a static.
        let version = unsafe { *functions.dnnl_version() };
        let description = format!("oneDNN {}.{}.{} ({name})", version.major, version.minor, version.patch);
        if version.major != 3 {
            return Err(error!(Unavailable, "{description} is not version 3"));
        }
        let is_sycl = |runtime| runtime == sys::DNNL_RUNTIME_SYCL as u32;
        let (has_sycl_cpu, has_sycl_gpu) = (is_sycl(version.cpu_runtime), is_sycl(version.gpu_runtime));
        // A SYCL engine executes on threads of its own, which a limit on the calling thread would not reach.
        let runtime = if has_sycl_cpu { Runtime::Other } else { runtime };
        let decompression =
            decompression.filter(|_| (version.major, version.minor) >= decompression_sys::FIRST_VERSION);
        Ok(Self {
            functions,
            set_deterministic,
            decompression,
            runtime,
            description,
            has_sycl_cpu,
            has_sycl_gpu,
        })
    }

    /// Turns a status into a result. A request that oneDNN has no implementation for gives `Unsupported`.
    pub fn check(&self, function: &str, status: sys::dnnl_status_t) -> Result<()> {
        let kind = match status {
            sys::dnnl_success => return Ok(()),
            sys::dnnl_out_of_memory => ErrorKind::OutOfMemory,
            sys::dnnl_unimplemented | sys::dnnl_invalid_arguments => ErrorKind::Unsupported,
            _ => ErrorKind::Device,
        };
        // SAFETY: it returns a static string for any status.
        let status = unsafe { CStr::from_ptr(self.functions.dnnl_status2str(status)) };
        Err(Error::new(kind, format_args!("oneDNN's {function} failed: {}", status.to_string_lossy())))
    }
}
