//! Reads and writes what C passes: pointers, strings, enums, structs that can grow, and handles.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::{self, MaybeUninit};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{ptr, slice};

use super::status::{guard, qfuse_status};
use crate::backend::{Location, View};
use crate::error::{Result, ensure, error};
use crate::tensor::{DType, TensorDesc};

/// A larger `struct_size` is taken to be uninitialised.
const MAX_STRUCT_BYTES: usize = 4096;

/// A larger count of elements is taken to be uninitialised.
const MAX_COUNT: usize = 1 << 20;

fn check_pointer<T>(name: &str, pointer: *const T) -> Result<()> {
    ensure!(!pointer.is_null(), "{name} is null");
    ensure!(pointer.is_aligned(), "{name} is misaligned");
    Ok(())
}

pub(super) unsafe fn reference<'a, T>(name: &str, pointer: *const T) -> Result<&'a T> {
    check_pointer(name, pointer).map(|()| &*pointer)
}

/// An out-parameter.
pub(super) unsafe fn out<'a, T>(name: &str, pointer: *mut T) -> Result<&'a mut MaybeUninit<T>> {
    check_pointer(name, pointer).map(|()| &mut *pointer.cast())
}

/// An empty list may be null.
pub(super) unsafe fn list<'a, T>(name: &str, start: *const T, count: usize) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    ensure!(count <= MAX_COUNT, "{name} has {count} elements; the limit is {MAX_COUNT}");
    check_pointer(name, start).map(|()| slice::from_raw_parts(start, count))
}

pub(super) unsafe fn text<'a>(name: &str, start: *const c_char) -> Result<&'a str> {
    check_pointer(name, start)?;
    CStr::from_ptr(start).to_str().map_err(|_| error!(Invalid, "{name} is not UTF-8"))
}

pub(super) fn bytes_desc(bytes: usize) -> Result<TensorDesc> {
    TensorDesc::new(DType::U8, &[bytes])
}

/// A range of the caller's host memory, which is neither null nor known to be on a GPU.
pub(super) unsafe fn host_bytes(start: *const c_void, bytes: usize) -> Result<*mut [u8]> {
    View::from_raw_in(Location::Host, start.cast(), bytes_desc(bytes)?)?;
    let start = if bytes == 0 { ptr::dangling_mut() } else { start.cast_mut().cast() };
    Ok(ptr::slice_from_raw_parts_mut(start, bytes))
}

/// What an enum's value means. C may have stored any number in it, which is why it arrives as `MaybeUninit`.
pub(super) unsafe fn meaning<C, T: Copy>(name: &str, given: MaybeUninit<C>, table: &[(C, T)]) -> Result<T> {
    const { assert!(size_of::<C>() == size_of::<c_int>()) };
    let number: c_int = mem::transmute_copy(&given);
    let entry = table.iter().find(|(listed, _)| mem::transmute_copy::<C, c_int>(listed) == number);
    entry.map(|entry| entry.1).ok_or_else(|| error!(Invalid, "{name} cannot be {number}"))
}

/// A struct that starts with its own size, so that later versions can add fields whose 0 changes nothing.
///
/// # Safety
/// Its first field is `struct_size: usize`, and any bytes are a valid value.
pub(super) unsafe trait Growable: Sized {
    /// The size that it was first released with. A struct that grows states this.
    const FIRST_SIZE: usize = size_of::<Self>();
}

unsafe fn struct_size<T: Growable>(name: &str, start: *const T) -> Result<usize> {
    check_pointer(name, start)?;
    let size = start.cast::<usize>().read();
    ensure!(
        (T::FIRST_SIZE..=MAX_STRUCT_BYTES).contains(&size),
        "{name} has the struct_size {size}; set it to the struct's size, {}",
        size_of::<T>()
    );
    Ok(size)
}

/// Copies the caller's struct. Fields that its version lacks become 0, and fields that our version lacks must be 0.
pub(super) unsafe fn read<T: Growable>(name: &str, start: *const T) -> Result<T> {
    let size = struct_size(name, start)?;
    let (known, mut value) = (size.min(size_of::<T>()), mem::zeroed::<T>());
    if slice::from_raw_parts(start.cast::<u8>().add(known), size - known).iter().any(|&byte| byte != 0) {
        return Err(error!(Unsupported, "{name} sets a field that needs a newer qfuse"));
    }
    ptr::copy_nonoverlapping(start.cast::<u8>(), (&raw mut value).cast(), known);
    Ok(value)
}

/// Null stands for a struct of zeros.
pub(super) unsafe fn read_options<T: Growable>(start: *const T) -> Result<T> {
    if start.is_null() { Ok(mem::zeroed()) } else { read("options", start) }
}

/// Copies an array, whose stride is the caller's `struct_size`.
pub(super) unsafe fn read_list<T: Growable>(name: &str, start: *const T, count: usize) -> Result<Vec<T>> {
    let element = |at: usize| {
        let (name, size) = (format!("{name}[{at}]"), struct_size(name, start)?);
        let element = start.wrapping_byte_add(at * size);
        ensure!(struct_size(&name, element)? == size, "{name} has another struct_size than the first");
        read(&name, element)
    };
    (0..count).map(element).collect()
}

/// Fills the fields that both versions have, and leaves `struct_size` as it is.
pub(super) unsafe fn write<T: Growable>(name: &str, start: *mut T, value: &T) -> Result<()> {
    let bytes = struct_size(name, start)?.min(size_of::<T>()) - size_of::<usize>();
    let fields = |start: *const T| start.cast::<usize>().add(1).cast::<u8>();
    ptr::copy_nonoverlapping(fields(value), fields(start).cast_mut(), bytes);
    Ok(())
}

/// The body of a call that makes a handle. A failure leaves null in its place.
pub(super) unsafe fn create<T>(
    name: &str,
    place: *mut *mut T,
    make: impl FnOnce() -> Result<T>,
) -> qfuse_status {
    guard(|| {
        let handle = out(name, place)?.write(ptr::null_mut());
        *handle = Box::into_raw(Box::new(make()?));
        Ok(())
    })
}

pub(super) unsafe fn destroy<T>(handle: *mut T) {
    guard(|| {
        drop((!handle.is_null()).then(|| Box::from_raw(handle)));
        Ok(())
    });
}

/// Ignores poisoning: the panic has been reported as a status, and these locks guard nothing that it could leave invalid.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
