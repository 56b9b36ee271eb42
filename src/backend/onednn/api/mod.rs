//! oneDNN's C interface: the generated function table, and handles that are safe to hold.

mod engine;
mod isa;
mod library;
mod memory;
#[allow(dead_code, nonstandard_style, clippy::all, clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
pub(super) mod onednn_sys;
mod primitive;
mod request;
mod tbb;
mod threads;

use std::ptr;

pub(super) use engine::{Engine, Stream};
pub(super) use memory::{Layout, Mapping, Memory, POINTER_ALIGNMENT};
pub(super) use primitive::{Implementation, Primitive};
pub(super) use request::{Link, Operation, Request};
pub(super) use threads::Threads;

use crate::error::Result;

/// Calls a function of the table, and turns its status into a result. The caller supplies `unsafe`.
macro_rules! call {
    ($library:expr, $function:ident($($argument:expr),*)) => {
        $library.check(stringify!($function), $library.functions.$function($($argument),*))
    };
}
use call;

/// A oneDNN object, destroyed when it is dropped.
struct Handle<T> {
    raw: *mut T,
    destroy: Destructor<T>,
}

type Destructor<T> = unsafe extern "C" fn(*mut T) -> onednn_sys::dnnl_status_t;

// SAFETY: oneDNN's objects belong to no thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: the wrappers take `&mut self` for every call that changes an object.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Owns the object that `create` makes.
    fn new(destroy: Destructor<T>, create: impl FnOnce(*mut *mut T) -> Result<()>) -> Result<Self> {
        let mut raw = ptr::null_mut();
        create(&raw mut raw)?;
        Ok(Self { raw, destroy })
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: the handle owns the object, and the library is never unloaded.
        unsafe { (self.destroy)(self.raw) };
    }
}
