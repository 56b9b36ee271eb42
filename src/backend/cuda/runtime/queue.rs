//! Streams, their timing, and CUDA graphs.

use std::any::Any;
use std::cell::Cell;
use std::mem::MaybeUninit;
use std::ptr;
use std::time::Duration;

use super::context::Busy;
use super::driver::{Handle, LaunchAttribute, LaunchConfig, RELAXED_CAPTURE, call};
use super::fault::FaultFlag;
use super::memory::PinnedMemory;
use super::modules::Module;
use super::{Gpu, Version};
use crate::backend::{Allocation, DevicePtr, Event, Queue, Recording};
use crate::error::{Result, ensure, error};

type Destructor = unsafe extern "C" fn(Handle) -> i32;

/// A stream, event or graph, which is destroyed when this is dropped.
struct Owned {
    gpu: &'static Gpu,
    handle: Handle,
    destroy: Destructor,
}

impl Owned {
    fn new(
        gpu: &'static Gpu,
        destroy: Destructor,
        create: impl FnOnce(&mut Handle) -> Result<()>,
    ) -> Result<Self> {
        let (_context, mut handle) = (gpu.enter()?, Handle::default());
        create(&mut handle)?;
        Ok(Self { gpu, handle, destroy })
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and the driver defers its end until queued work is done.
        self.gpu.context.release(|_| unsafe { (self.destroy)(self.handle) });
    }
}

pub(in crate::backend::cuda) struct CudaQueue {
    stream: Owned,
    backwards: Cell<bool>,
    busy: Cell<Option<Busy>>,
    pub index_fault: Cell<FaultFlag>,
}

impl CudaQueue {
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        const NON_BLOCKING: u32 = 1;
        // SAFETY: the pointer is to a local.
        let create = |stream: &mut Handle| unsafe { call!(gpu.driver, cuStreamCreate(stream, NON_BLOCKING)) };
        let queue = Self::on(Owned::new(gpu, gpu.driver.cuStreamDestroy_v2, create)?)?;
        // A destroyed stream may have had the same handle, and left its fault flag set.
        queue.index_fault.get().take();
        Ok(queue)
    }

    /// # Safety
    /// `stream` is a `CUstream` that outlives the queue.
    pub unsafe fn borrowed(gpu: &'static Gpu, stream: usize) -> Result<Self> {
        extern "C" fn leave_alone(_: Handle) -> i32 {
            0
        }
        let stream = Owned::new(gpu, leave_alone, |handle| {
            let mut context = Handle::default();
            *handle = Handle(stream);
            // SAFETY: the caller vouches for the stream. The default ones belong to the current context.
            unsafe { call!(gpu.driver, cuStreamGetCtx(*handle, &mut context))? };
            ensure!(
                context == gpu.context.handle,
                "the stream is not in the primary context of GPU {}",
                gpu.target.ordinal
            );
            Ok(())
        })?;
        Self::on(stream)
    }

    fn on(stream: Owned) -> Result<Self> {
        let index_fault = stream.gpu.fault_flags().of_stream(&stream.gpu.context, stream.handle)?;
        Ok(Self {
            stream,
            backwards: Cell::new(false),
            busy: Cell::new(None),
            index_fault: Cell::new(index_fault),
        })
    }

    pub fn of(queue: &dyn Queue) -> Result<&Self> {
        (queue as &dyn Any).downcast_ref().ok_or_else(|| error!(Invalid, "the stream is not a CUDA stream"))
    }

    /// The stream, for work that stays in flight until the next [`wait`](Queue::wait).
    fn submit(&self) -> Handle {
        self.busy.set(self.busy.take().or_else(|| Some(self.stream.gpu.context.busy())));
        self.handle()
    }

    fn handle(&self) -> Handle {
        self.stream.handle
    }

    /// Alternates the tile order between launches, so that a kernel starts on what the previous one left in L2.
    pub fn next_is_backwards(&self) -> bool {
        self.backwards.replace(!self.backwards.get())
    }

    /// # Safety
    /// The GPU's context is current, and `params` starts with a valid argument of the module's kernel.
    pub unsafe fn launch(
        &self,
        module: &Module,
        [blocks, threads, shared_bytes]: [usize; 3],
        params: &[MaybeUninit<u8>],
    ) -> Result<()> {
        const PROGRAMMATIC_STREAM_SERIALIZATION: LaunchAttribute =
            LaunchAttribute { id: 6, value: [1, 0, 0, 0, 0, 0, 0, 0] };
        let gpu = self.stream.gpu;
        // CUDA graphs have had edges for programmatic dependent launch only since 12.3.
        let overlaps = gpu.target.architecture >= 90
            && (gpu.driver_version >= Version(12, 3) || !self.is_recording()?);
        let config = LaunchConfig {
            grid: [blocks as u32, 1, 1],
            block: [threads as u32, 1, 1],
            shared_bytes: shared_bytes as u32,
            stream: self.submit(),
            attributes: &PROGRAMMATIC_STREAM_SERIALIZATION,
            attribute_count: u32::from(overlaps),
        };
        let parameters = [params.as_ptr().cast()];
        // SAFETY: the conditions are this function's own.
        unsafe {
            call!(gpu.driver, cuLaunchKernelEx(&config, module.function, parameters.as_ptr(), ptr::null()))
        }
    }

    fn new_event(&self, flags: u32) -> Result<Owned> {
        let gpu = self.stream.gpu;
        // SAFETY: the pointer is to a local.
        Owned::new(gpu, gpu.driver.cuEventDestroy_v2, |event| unsafe {
            call!(gpu.driver, cuEventCreate(event, flags))
        })
    }
}

impl Queue for CudaQueue {
    unsafe fn upload(&self, to: DevicePtr, from: &[u8]) -> Result<()> {
        let (gpu, _context) = (self.stream.gpu, self.stream.gpu.enter()?);
        // SAFETY: the caller vouches for `to`, and `from` outlives the wait.
        unsafe {
            call!(gpu.driver, cuMemcpyHtoDAsync_v2(to.address(), from.as_ptr(), from.len(), self.handle()))?
        };
        self.wait()
    }

    unsafe fn download(&self, to: &mut [u8], from: DevicePtr) -> Result<()> {
        let (gpu, _context) = (self.stream.gpu, self.stream.gpu.enter()?);
        // SAFETY: the caller vouches for `from`, and `to` outlives the wait.
        unsafe {
            call!(gpu.driver, cuMemcpyDtoHAsync_v2(to.as_mut_ptr(), from.address(), to.len(), self.handle()))?
        };
        self.wait()
    }

    fn wait(&self) -> Result<()> {
        let (gpu, _context) = (self.stream.gpu, self.stream.gpu.enter()?);
        // SAFETY: the stream is alive.
        unsafe { call!(gpu.driver, cuStreamSynchronize(self.handle()))? };
        if let Some(busy) = self.busy.take() {
            busy.finish();
        }
        ensure!(
            !self.index_fault.get().take(),
            "gather or scatter: an index is outside the length of its axis"
        );
        Ok(())
    }

    fn time(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        let (gpu, _context) = (self.stream.gpu, self.stream.gpu.enter()?);
        let (start, end, mut milliseconds) = (self.new_event(0)?, self.new_event(0)?, 0.0);
        // SAFETY: the stream and the events are alive.
        let mark = |event: &Owned| unsafe { call!(gpu.driver, cuEventRecord(event.handle, self.handle())) };
        mark(&start)?;
        work()?;
        mark(&end)?;
        self.wait()?;
        // SAFETY: both events have happened.
        unsafe { call!(gpu.driver, cuEventElapsedTime(&mut milliseconds, start.handle, end.handle))? };
        Ok(Duration::from_secs_f32(milliseconds.max(0.0) / 1e3))
    }

    fn is_recording(&self) -> Result<bool> {
        let (gpu, _context, mut status) = (self.stream.gpu, self.stream.gpu.enter()?, 0);
        // SAFETY: the stream is alive.
        unsafe { call!(gpu.driver, cuStreamIsCapturing(self.handle(), &mut status))? };
        Ok(status != 0)
    }

    fn record(
        &self,
        reporter: &dyn Queue,
        work: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Option<Box<dyn Recording>>> {
        let (gpu, _context) = (self.stream.gpu, self.stream.gpu.enter()?);
        let reported = Self::of(reporter)?.index_fault.get();
        let _no_release = gpu.context.lock_for_capture();
        // SAFETY: the stream is alive.
        unsafe { call!(gpu.driver, cuStreamBeginCapture_v2(self.handle(), RELAXED_CAPTURE))? };
        let own = self.index_fault.replace(reported);
        let queued = work();
        self.index_fault.set(own);
        // SAFETY: the stream is capturing. It must stop, even if `work` failed.
        let graph = Owned::new(gpu, gpu.driver.cuGraphDestroy, |graph| unsafe {
            call!(gpu.driver, cuStreamEndCapture(self.handle(), graph))
        });
        let graph = queued.and(graph)?;
        // SAFETY: the graph is alive, and the executable one does not need it afterwards.
        let executable = Owned::new(gpu, gpu.driver.cuGraphExecDestroy, |executable| unsafe {
            call!(gpu.driver, cuGraphInstantiateWithFlags(executable, graph.handle, 0))
        })?;
        Ok(Some(Box::new(CudaGraph(executable))))
    }

    /// The handle would not do, since every thread's own default stream has the same.
    fn id(&self) -> usize {
        self.index_fault.get().address()
    }

    fn event(&self) -> Result<Option<Box<dyn Event>>> {
        const WITHOUT_TIMING: u32 = 2;
        Ok(Some(Box::new(CudaEvent(self.new_event(WITHOUT_TIMING)?))))
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<Option<Box<dyn Allocation>>> {
        Ok(Some(Box::new(PinnedMemory::new(self.stream.gpu, bytes)?)))
    }

    unsafe fn copy(&self, to: DevicePtr, from: DevicePtr, bytes: usize) -> Result<()> {
        let (gpu, _context) = (self.stream.gpu, self.stream.gpu.enter()?);
        // SAFETY: the conditions are this function's own.
        unsafe { call!(gpu.driver, cuMemcpyAsync(to.address(), from.address(), bytes, self.submit())) }
    }
}

struct CudaEvent(Owned);

impl Event for CudaEvent {
    fn record(&self, queue: &dyn Queue) -> Result<()> {
        let (gpu, _context, stream) = (self.0.gpu, self.0.gpu.enter()?, CudaQueue::of(queue)?.handle());
        // SAFETY: the event and the stream are alive.
        unsafe { call!(gpu.driver, cuEventRecord(self.0.handle, stream)) }
    }

    fn has_happened(&self) -> bool {
        // SAFETY: the event is alive.
        self.0
            .gpu
            .enter()
            .is_ok_and(|_context| unsafe { (self.0.gpu.driver.cuEventQuery)(self.0.handle) } == 0)
    }

    fn hold(&self, queue: &dyn Queue) -> Result<()> {
        let (gpu, _context, stream) = (self.0.gpu, self.0.gpu.enter()?, CudaQueue::of(queue)?.handle());
        // SAFETY: the event and the stream are alive.
        unsafe { call!(gpu.driver, cuStreamWaitEvent(stream, self.0.handle, 0)) }
    }

    fn wait(&self) -> Result<()> {
        let (gpu, _context) = (self.0.gpu, self.0.gpu.enter()?);
        // SAFETY: the event is alive.
        unsafe { call!(gpu.driver, cuEventSynchronize(self.0.handle)) }
    }
}

struct CudaGraph(Owned);

impl Recording for CudaGraph {
    fn replay(&self, queue: &dyn Queue) -> Result<()> {
        let (gpu, _context, stream) = (self.0.gpu, self.0.gpu.enter()?, CudaQueue::of(queue)?.submit());
        // SAFETY: the recording's owner keeps its kernels and buffers alive.
        unsafe { call!(gpu.driver, cuGraphLaunch(self.0.handle, stream)) }
    }
}
