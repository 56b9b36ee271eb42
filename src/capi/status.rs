//! How failures and panics become a status and a message.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{self, AssertUnwindSafe};

use self::qfuse_status::*;
use crate::error::{ErrorKind, Result};

/// The outcome of a call. `qfuse_last_error` gives the cause of a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum qfuse_status {
    QFUSE_OK = 0,
    /// The arguments, the model or the file are wrong.
    QFUSE_INVALID = 1,
    /// The request is sound, but qfuse or this device has no way to run it.
    QFUSE_UNSUPPORTED = 2,
    /// A driver, a library or a device is missing.
    QFUSE_UNAVAILABLE = 3,
    /// Memory ran out. Smaller work still runs.
    QFUSE_OUT_OF_MEMORY = 4,
    /// A driver or a library failed.
    QFUSE_DEVICE_FAILED = 5,
    /// A fault in qfuse itself.
    QFUSE_INTERNAL = 6,
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// The message of this thread's last failure, or "". It is valid until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn qfuse_last_error() -> *const c_char {
    LAST_ERROR.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn qfuse_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Runs the body of a call, and lets no panic out.
pub(super) fn guard(body: impl FnOnce() -> Result<()>) -> qfuse_status {
    let (status, message) = match panic::catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return QFUSE_OK,
        Ok(Err(error)) => (status_of(error.kind()), error.to_string()),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
            (QFUSE_INTERNAL, format!("a fault in qfuse: {}", text.unwrap_or("no message")))
        }
    };
    // A thread that is ending has nowhere to keep it.
    LAST_ERROR.try_with(|last| last.replace(c_string(message))).ok();
    status
}

/// A NUL, which a name from a model may hold, is written as `\0`.
pub(super) fn c_string(text: impl AsRef<str>) -> CString {
    CString::new(text.as_ref().replace('\0', "\\0")).expect("no NUL is left")
}

fn status_of(kind: ErrorKind) -> qfuse_status {
    match kind {
        ErrorKind::Invalid => QFUSE_INVALID,
        ErrorKind::Unsupported => QFUSE_UNSUPPORTED,
        ErrorKind::Unavailable => QFUSE_UNAVAILABLE,
        ErrorKind::OutOfMemory => QFUSE_OUT_OF_MEMORY,
        ErrorKind::Device => QFUSE_DEVICE_FAILED,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status() {
        let message = || LAST_ERROR.with_borrow(CString::clone);
        assert_eq!(guard(|| panic!("plain")), QFUSE_INTERNAL);
        assert_eq!(&*message(), c"a fault in qfuse: plain");
        assert_eq!(guard(|| panic!("with {}", "a\0b".to_owned())), QFUSE_INTERNAL);
        assert_eq!(&*message(), c"a fault in qfuse: with a\\0b");
    }
}
