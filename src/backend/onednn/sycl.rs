//! Memory and queues of the `intel` device, whose SYCL streams return before their work is done.

use std::any::Any;
use std::ptr;
use std::sync::{Arc, Mutex, Weak};

use super::api::{Engine, Mapping, Memory, Stream};
use super::call::{Lease, lock};
use crate::backend::{Allocation, DevicePtr, Queue};
use crate::error::Result;

/// A queue waits when this many primitives are in flight, which bounds the memory objects that it keeps alive.
const MAX_IN_FLIGHT: usize = 4096;

/// A stream, and the objects that its queued work still reads.
struct InFlight {
    stream: Stream,
    leases: Vec<Lease>,
}

fn wait(in_flight: &Mutex<InFlight>) -> Result<()> {
    let mut locked = lock(in_flight);
    let (outcome, leases) = (locked.stream.wait(), std::mem::take(&mut locked.leases));
    // Dropping a lease may free a kernel's weights, which waits for every stream and so takes this lock again.
    drop(locked);
    drop(leases);
    outcome
}

/// Every stream in the process. Memory from one `intel` device can be used on the streams of any other, so freeing it
/// waits for them all.
static STREAMS: Mutex<Vec<Weak<Mutex<InFlight>>>> = Mutex::new(Vec::new());

/// Unified shared memory that oneDNN allocated.
pub(super) struct SyclMemory {
    _owner: Memory,
    address: usize,
}

impl SyclMemory {
    pub fn zeroed(engine: &Arc<Engine>, bytes: usize) -> Result<Self> {
        let (owner, address) = Memory::allocate(engine, bytes)?;
        // SAFETY: the memory is new, and this long.
        unsafe { with_mapped(engine, address, bytes, |host| host.write_bytes(0, bytes))? };
        Ok(Self { _owner: owner, address })
    }
}

impl Allocation for SyclMemory {
    fn start(&self) -> DevicePtr {
        DevicePtr::flat(self.address)
    }
}

impl Drop for SyclMemory {
    fn drop(&mut self) {
        let streams: Vec<_> = lock(&STREAMS).iter().filter_map(Weak::upgrade).collect();
        for stream in streams {
            // The memory can be freed after a fault too, because a failed stream runs nothing more.
            let _ = wait(&stream);
        }
    }
}

/// Calls `work` with a host pointer to the bytes at `address`.
///
/// # Safety
/// As for [`Mapping::new`].
unsafe fn with_mapped(
    engine: &Arc<Engine>,
    address: usize,
    bytes: usize,
    work: impl FnOnce(*mut u8),
) -> Result<()> {
    if bytes == 0 {
        return Ok(());
    }
    // SAFETY: the caller vouches for the memory.
    let mapping = unsafe { Mapping::new(engine, address, bytes)? };
    work(mapping.host_address as *mut u8);
    mapping.finish()
}

pub(super) struct SyclQueue {
    in_flight: Arc<Mutex<InFlight>>,
    engine: Arc<Engine>,
}

impl SyclQueue {
    pub fn new(engine: &Arc<Engine>) -> Result<Self> {
        let in_flight = Arc::new(Mutex::new(InFlight { stream: Stream::new(engine)?, leases: Vec::new() }));
        let mut streams = lock(&STREAMS);
        streams.retain(|stream| stream.strong_count() > 0);
        streams.push(Arc::downgrade(&in_flight));
        Ok(Self { in_flight, engine: Arc::clone(engine) })
    }
}

/// Executes a primitive on either kind of queue. A SYCL queue holds the lease until its next wait.
///
/// # Safety
/// `queue` belongs to the primitive's engine, and the memory that the lease points to outlives the work.
pub(super) unsafe fn submit(queue: &dyn Queue, mut lease: Lease) -> Result<()> {
    let sycl = (queue as &dyn Any).downcast_ref::<SyclQueue>();
    let mut locked = sycl.map(|sycl| lock(&sycl.in_flight));
    // SAFETY: the caller vouches for the memory, and a lease whose work is not done yet is kept below.
    let outcome = unsafe { lease.execute(locked.as_mut().map(|locked| &mut locked.stream)) };
    let is_full = locked.is_some_and(|mut locked| {
        locked.leases.push(lease);
        locked.leases.len() >= MAX_IN_FLIGHT
    });
    outcome.and_then(|()| if is_full { queue.wait() } else { Ok(()) })
}

impl Queue for SyclQueue {
    unsafe fn upload(&self, to: DevicePtr, from: &[u8]) -> Result<()> {
        self.wait()?;
        // SAFETY: the caller vouches for `to`, and the queue is idle.
        unsafe {
            with_mapped(&self.engine, to.address(), from.len(), |host| {
                ptr::copy(from.as_ptr(), host, from.len())
            })
        }
    }

    unsafe fn download(&self, to: &mut [u8], from: DevicePtr) -> Result<()> {
        self.wait()?;
        // SAFETY: the caller vouches for `from`, and the queue is idle.
        unsafe {
            with_mapped(&self.engine, from.address(), to.len(), |host| {
                ptr::copy(host, to.as_mut_ptr(), to.len())
            })
        }
    }

    fn wait(&self) -> Result<()> {
        wait(&self.in_flight)
    }
}

impl Drop for SyclQueue {
    fn drop(&mut self) {
        // Queued work must not outlive its memory objects. A fault cannot be reported from here.
        let _ = self.wait();
    }
}
