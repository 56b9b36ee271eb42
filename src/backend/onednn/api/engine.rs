//! oneDNN's engines and streams.

use std::env;
use std::sync::{Arc, OnceLock};

use super::handle::{Handle, call, create};
use super::isa::Isa;
use super::library::Library;
use super::onednn_sys as sys;
use super::threads::Threads;
use crate::error::{Result, ensure, error};

/// The limit on a thread count. It exceeds the cores of any machine, and OpenMP can still start that many.
const MAX_THREADS: usize = 1024;

pub(in super::super) struct Engine {
    pub(super) library: &'static Library,
    pub(super) handle: Handle<sys::dnnl_engine>,
    pub isa: Isa,
    /// Whether it works on SYCL memory, and returns before its work is done.
    pub is_asynchronous: bool,
    pub threads: Threads,
}

impl Engine {
    /// The native CPU engine, which works on host memory and finishes each primitive before it returns.
    pub fn cpu(threads: Option<usize>) -> Result<Arc<Self>> {
        let count = threads.unwrap_or(1);
        ensure!(
            (1..=MAX_THREADS).contains(&count),
            "the thread count is {count}; it must be 1 to {MAX_THREADS}"
        );
        Self::new(Library::for_cpu()?, sys::dnnl_cpu, threads)
    }

    /// The first Intel GPU, or under `QFUSE_INTEL_ENGINE=cpu` the SYCL engine for the processor.
    ///
    /// The process has one such engine. Each engine has a SYCL context of its own, in which another's memory is invalid.
    pub fn intel() -> Result<Arc<Self>> {
        static SHARED: OnceLock<Arc<Engine>> = OnceLock::new();
        if let Some(engine) = SHARED.get() {
            return Ok(Arc::clone(engine));
        }
        let (kind, name) = match env::var("QFUSE_INTEL_ENGINE").as_deref() {
            Ok("cpu") => (sys::dnnl_cpu, "SYCL CPU device"),
            Ok("gpu" | "") | Err(_) => (sys::dnnl_gpu, "Intel GPU"),
            Ok(other) => {
                return Err(error!(Invalid, "QFUSE_INTEL_ENGINE is {other:?}; it must be cpu or gpu"));
            }
        };
        let library = Library::for_intel()?;
        // oneDNN's device count includes other vendors' GPUs, so only creating the engine shows that one is usable.
        let engine = Self::new(library, kind, None)
            .map_err(|error| error!(Unavailable, "{} finds no {name}: {error}", library.description))?;
        Ok(Arc::clone(SHARED.get_or_init(|| engine)))
    }

    fn new(
        library: &'static Library,
        kind: sys::dnnl_engine_kind_t,
        threads: Option<usize>,
    ) -> Result<Arc<Self>> {
        // SAFETY: it has no conditions.
        let handle = unsafe { create!(library, dnnl_engine_create(kind, 0), dnnl_engine_destroy)? };
        // SAFETY: it has no conditions.
        let cpu = Isa::of_cpu(env::consts::ARCH, unsafe { library.functions.dnnl_get_effective_cpu_isa() });
        let isa = if kind == sys::dnnl_cpu { cpu } else { Isa::Gpu };
        let is_asynchronous = isa == Isa::Gpu || library.has_sycl_cpu;
        let threads = Threads::new(library.runtime, threads);
        Ok(Arc::new(Self { library, handle, isa, is_asynchronous, threads }))
    }

    pub fn is_gpu(&self) -> bool {
        self.isa == Isa::Gpu
    }

    pub fn description(&self) -> String {
        let library = &self.library.description;
        let vnni = if self.isa.has_vnni() { "with" } else { "without" };
        match (self.is_gpu(), self.is_asynchronous) {
            (true, _) => format!("Intel GPU, {library}"),
            (false, true) => format!("the processor as a SYCL device, {vnni} VNNI, {library}"),
            (false, false) => {
                format!("{} {vnni} VNNI, {} thread(s), {library}", env::consts::ARCH, self.threads.count())
            }
        }
    }
}

/// An in-order stream.
pub(in super::super) struct Stream {
    pub(super) handle: Handle<sys::dnnl_stream>,
    engine: Arc<Engine>,
}

impl Stream {
    pub fn new(engine: &Arc<Engine>) -> Result<Self> {
        let (raw, in_order) = (engine.handle.raw, sys::dnnl_stream_in_order);
        // SAFETY: the stream keeps its engine alive.
        let handle =
            unsafe { create!(engine.library, dnnl_stream_create(raw, in_order), dnnl_stream_destroy)? };
        Ok(Self { handle, engine: Arc::clone(engine) })
    }

    pub fn wait(&mut self) -> Result<()> {
        // SAFETY: the stream is alive, and no other thread uses it.
        unsafe { call!(self.engine.library, dnnl_stream_wait(self.handle.raw)) }
    }
}
