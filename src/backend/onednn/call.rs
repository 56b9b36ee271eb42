//! A primitive with its arguments, which many threads can launch at once.

use std::ffi::c_int;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::api::{Layout, Memory, Primitive, Stream};
use crate::backend::Allocation;
use crate::error::Result;

/// Locks a mutex even if it is poisoned. No code in this back end can panic halfway through changing guarded data.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Where an argument's memory is.
#[derive(Clone)]
pub(super) enum Binding {
    /// One of the program's slots, whose address comes with each launch.
    Slot(usize),
    /// A constant on the device.
    Owned(Arc<dyn Allocation>),
}

pub(super) struct Argument {
    pub number: c_int,
    pub layout: Layout,
    pub binding: Binding,
}

pub(super) struct Call {
    /// oneDNN keeps addresses inside its memory objects, so each launch in progress needs a set of its own.
    /// Sets are reused: a launch makes one only when more run at once than ever before.
    idle: Mutex<Vec<Objects>>,
    primitive: Primitive,
    arguments: Vec<Argument>,
}

#[derive(Default)]
struct Objects {
    memories: Vec<(c_int, Memory)>,
    /// Only the synchronous engine has one here, because its host queues hold no oneDNN stream.
    stream: Option<Stream>,
}

/// The memory objects of one launch, which return to their call's pool when the lease is dropped.
pub(super) struct Lease {
    objects: Objects,
    call: Arc<Call>,
}

impl Call {
    /// Creates the memory objects for this many concurrent `launches` in advance.
    pub fn new(primitive: Primitive, arguments: Vec<Argument>, launches: usize) -> Result<Arc<Self>> {
        let call = Self { idle: Mutex::default(), primitive, arguments };
        *lock(&call.idle) = (0..launches).map(|_| call.objects()).collect::<Result<_>>()?;
        Ok(Arc::new(call))
    }

    pub fn name(&self) -> String {
        self.primitive.implementation.to_string()
    }

    fn objects(&self) -> Result<Objects> {
        let engine = &self.primitive.implementation.engine;
        let memory = |Argument { number, layout, binding }: &Argument| {
            let address = match binding {
                Binding::Slot(_) => 0,
                Binding::Owned(constant) => constant.start().address(),
            };
            Ok((*number, Memory::at(engine, layout, address)?))
        };
        let stream = (!engine.is_asynchronous).then(|| Stream::new(engine)).transpose()?;
        Ok(Objects { memories: self.arguments.iter().map(memory).collect::<Result<_>>()?, stream })
    }

    /// Takes a set of memory objects, and points them at the address of each slot.
    pub fn lease(self: &Arc<Self>, address_of: &dyn Fn(usize) -> usize) -> Result<Lease> {
        let idle = lock(&self.idle).pop();
        let mut lease = Lease { objects: idle.map_or_else(|| self.objects(), Ok)?, call: Arc::clone(self) };
        for (argument, (_, memory)) in self.arguments.iter().zip(&mut lease.objects.memories) {
            if let Binding::Slot(slot) = argument.binding {
                memory.move_to(address_of(slot))?;
            }
        }
        Ok(lease)
    }
}

impl Lease {
    /// Runs on an asynchronous engine's `stream`, or on the lease's own.
    ///
    /// # Safety
    /// The lease, and the memory that it points to, outlive the work.
    pub unsafe fn execute(&mut self, stream: Option<&mut Stream>) -> Result<()> {
        let stream =
            stream.or(self.objects.stream.as_mut()).expect("an asynchronous engine's queue has a stream");
        // SAFETY: the objects were made for this primitive, and the caller vouches for the rest.
        unsafe { self.call.primitive.execute(stream, &self.objects.memories) }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        lock(&self.call.idle).push(std::mem::take(&mut self.objects));
    }
}
