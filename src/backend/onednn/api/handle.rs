//! Owning oneDNN's objects, and checking the status of its functions.

use std::ptr;

use super::onednn_sys;
use crate::error::Result;

/// Calls a function of the table, and turns its status into a result. The caller supplies `unsafe`.
macro_rules! call {
    ($library:expr, $function:ident($($argument:expr),*)) => {
        $library.check(stringify!($function), $library.functions.$function($($argument),*))
    };
}
pub(super) use call;

/// Calls a function that writes a new object to its first argument, and gives the [`Handle`] that will `destroy` it.
macro_rules! create {
    ($library:expr, $function:ident($($argument:expr),*), $destroy:ident) => {
        Handle::new($library.functions.$destroy, |raw| call!($library, $function(raw $(, $argument)*)))
    };
}
pub(super) use create;

/// A oneDNN object, destroyed when it is dropped.
pub(super) struct Handle<T> {
    pub raw: *mut T,
    destroy: Destructor<T>,
}

type Destructor<T> = unsafe extern "C" fn(*mut T) -> onednn_sys::dnnl_status_t;

// SAFETY: oneDNN's objects belong to no thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: the wrappers take `&mut self` for every call that changes an object.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Owns the object that `create` makes.
    pub fn new(destroy: Destructor<T>, create: impl FnOnce(*mut *mut T) -> Result<()>) -> Result<Self> {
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
