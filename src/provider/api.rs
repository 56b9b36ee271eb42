//! Calls into ONNX Runtime, and the way back from a callback: statuses, panics and the log.

use std::ffi::{CStr, CString, c_char};
use std::panic::{self, AssertUnwindSafe};
use std::sync::OnceLock;
use std::{ptr, slice};

use super::onnxruntime_sys::*;
use crate::error::{Error, ErrorKind, Result, error};

pub(super) const PROVIDER_NAME: &CStr = c"QfuseExecutionProvider";

/// The PCI vendor that, with an ordinal, names a CUDA device's memory to the runtime.
pub(super) const NVIDIA: u32 = 0x10de;

/// Earlier releases of 1.24 give partitions in different subgraphs the same name, and then refuse the model.
const OLDEST: [u32; 3] = [1, ORT_API_VERSION, 4];

static TABLES: OnceLock<(&OrtApi, &OrtEpApi)> = OnceLock::new();

/// Takes the runtime's tables of functions. It gives a status if they cannot be used, and otherwise null.
pub(super) unsafe fn connect(base: &OrtApiBase) -> OrtStatusPtr {
    let (Some(table), Some(version)) = (base.GetApi, base.GetVersionString) else { return ptr::null_mut() };
    let version = text(version());
    let numbers = Vec::from_iter(version.split('.').map(|number| number.parse().unwrap_or(0)));
    let refusal = match (numbers[..] >= OLDEST[..]).then(|| table(ORT_API_VERSION).as_ref()).flatten() {
        None => format!(
            "qfuse needs ONNX Runtime {} or later, not {version}",
            OLDEST.map(|n| n.to_string()).join(".")
        ),
        Some(api) => {
            let provider_api = &*present(api.GetEpApi)();
            if ptr::eq(TABLES.get_or_init(|| (api, provider_api)).0, api) {
                return ptr::null_mut();
            }
            "qfuse is already registered with another copy of ONNX Runtime in this process".into()
        }
    };
    present((*table(1)).CreateStatus)(ORT_FAIL, c_string(refusal).as_ptr())
}

pub(super) fn tables() -> (&'static OrtApi, &'static OrtEpApi) {
    *TABLES.get().expect("every callback follows `connect`")
}

pub(super) fn present<F>(function: Option<F>) -> F {
    function.expect("the runtime fills its tables")
}

/// Calls a function of `OrtApi`, or with `ep.` before its name one of `OrtEpApi`.
macro_rules! ort {
    (ep.$function:ident($($argument:expr),*)) => {
        $crate::provider::api::present($crate::provider::api::tables().1.$function)($($argument),*)
    };
    ($function:ident($($argument:expr),*)) => {
        $crate::provider::api::present($crate::provider::api::tables().0.$function)($($argument),*)
    };
}

/// As [`ort`], for a function that returns a status, and its result through one more argument.
macro_rules! get {
    ($($function:ident).+($($argument:expr),*)) => {{
        let mut result = std::mem::zeroed();
        $crate::provider::api::check($crate::provider::api::ort!($($function).+($($argument,)* &mut result)))
            .map(|()| result)
    }};
}

/// The pointers that one function counts and another writes.
macro_rules! list {
    ($count:ident, $fill:ident, $owner:expr) => {
        $crate::provider::api::get!($count($owner)).and_then(|count| {
            let mut items = vec![std::ptr::null(); count];
            $crate::provider::api::check($crate::provider::api::ort!($fill(
                $owner,
                items.as_mut_ptr(),
                count
            )))
            .map(|()| items)
        })
    };
}

pub(super) use {get, list, ort};

/// Consumes a status that the runtime has returned.
pub(super) unsafe fn check(status: OrtStatusPtr) -> Result<()> {
    if status.is_null() {
        return Ok(());
    }
    let message = text(ort!(GetErrorMessage(status)));
    ort!(ReleaseStatus(status));
    Err(error!(Invalid, "{message}"))
}

/// Runs the body of a callback, and lets no panic out.
pub(super) fn guard(body: impl FnOnce() -> Result<()>) -> OrtStatusPtr {
    let Err(error) = catching(body) else { return ptr::null_mut() };
    let code = if error.kind() == ErrorKind::Invalid { ORT_INVALID_ARGUMENT } else { ORT_EP_FAIL };
    // SAFETY: the runtime copies the message.
    unsafe { ort!(CreateStatus(code, c_string(format!("qfuse: {error}")).as_ptr())) }
}

/// Turns a panic into an error.
pub(super) fn catching<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    panic::catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        Err(Error::new(ErrorKind::Device, format!("an internal fault: {}", text.unwrap_or("no message"))))
    })
}

/// Gives an object to the runtime, as a pointer to the table that it starts with.
pub(super) fn hand_over<T, Table>(object: T) -> *mut Table {
    Box::into_raw(Box::new(object)).cast()
}

/// Drops the `T` that [`hand_over`] gave away, unless the pointer is null.
pub(super) unsafe fn release<T, Table>(object: *mut Table) {
    // A callback that frees has no way to report a failure.
    let _ = catching(|| {
        drop((!object.is_null()).then(|| Box::from_raw(object.cast::<T>())));
        Ok(())
    });
}

pub(super) unsafe fn log(logger: *const OrtLogger, message: &str) -> Result<()> {
    let (message, place) = (c_string(message), PROVIDER_NAME.as_ptr());
    check(ort!(Logger_LogMessage(
        logger,
        ORT_LOGGING_LEVEL_INFO,
        message.as_ptr(),
        c"qfuse".as_ptr(),
        0,
        place
    )))
}

/// Null stands for the empty string.
pub(super) unsafe fn text(start: *const c_char) -> String {
    if start.is_null() { String::new() } else { CStr::from_ptr(start).to_string_lossy().into_owned() }
}

pub(super) fn c_string(text: impl AsRef<str>) -> CString {
    CString::new(text.as_ref().replace('\0', "\\0")).expect("no NUL is left")
}

/// An empty list may be null.
pub(super) unsafe fn items<'a, T>(start: *const T, count: usize) -> &'a [T] {
    if count == 0 { &[] } else { slice::from_raw_parts(start, count) }
}

/// The bytes of a tensor, in whatever memory they are.
pub(super) unsafe fn tensor_bytes(value: *const OrtValue) -> Result<*mut [u8]> {
    let (start, bytes) = (get!(GetTensorData(value))?, get!(GetTensorSizeInBytes(value))?);
    let start = if bytes == 0 { ptr::dangling_mut::<u128>().cast() } else { start.cast_mut().cast() };
    Ok(ptr::slice_from_raw_parts_mut(start, bytes))
}

/// ONNX's code for a tensor's element type, and its shape.
pub(super) unsafe fn type_and_shape<'a>(value: *const OrtValue) -> Result<(i32, &'a [i64])> {
    let (mut code, mut dims) = (0, ptr::null());
    let rank = get!(GetTensorElementTypeAndShapeDataReference(value, &mut code, &mut dims))?;
    Ok((code, items(dims, rank)))
}
