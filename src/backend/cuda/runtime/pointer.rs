//! Asks the driver where a caller's memory is.

use super::driver::Driver;
use crate::backend::Location;

/// Where `address` is, if it is known not to be of use in `expected`. Nothing is known before a GPU has been
/// opened: this is no reason to start the driver.
pub(in crate::backend) fn found_elsewhere(address: usize, expected: Location) -> Option<Location> {
    const MEMORY_TYPE: u32 = 2;
    const IS_MANAGED: u32 = 8;
    const DEVICE_ORDINAL: u32 = 9;
    const NOT_THE_DRIVERS: u32 = 0;
    const DEVICE_MEMORY: u32 = 2;

    let driver = Driver::started().filter(|_| expected != Location::Intel)?;
    let (mut memory_type, mut is_managed, mut ordinal) = (0, 0, 0);
    let questions = [MEMORY_TYPE, IS_MANAGED, DEVICE_ORDINAL];
    let answers = [&raw mut memory_type, &raw mut is_managed, &raw mut ordinal];
    // SAFETY: each answer has at most four bytes.
    let status = unsafe { (driver.cuPointerGetAttributes)(3, questions.as_ptr(), answers.as_ptr(), address) };
    let actual = match memory_type {
        _ if status != 0 || is_managed != 0 => expected,
        DEVICE_MEMORY => Location::Cuda(ordinal as usize),
        // Nor does the driver own up to what a graph allocates while it is being captured.
        NOT_THE_DRIVERS if expected != Location::Host && !host_can_read(address) => expected,
        _ => Location::Host,
    };
    (actual != expected).then_some(actual)
}

/// The kernel answers a write from unreadable memory with an error, where a load would end the process.
#[cfg(unix)]
fn host_can_read(address: usize) -> bool {
    use std::ffi::c_int;
    use std::os::fd::AsRawFd;

    unsafe extern "C" {
        fn write(file: c_int, from: *const u8, bytes: usize) -> isize;
    }
    // SAFETY: the pipe is open at both ends, and has room.
    std::io::pipe()
        .is_ok_and(|(_reader, writer)| unsafe { write(writer.as_raw_fd(), address as *const u8, 1) } == 1)
}

#[cfg(not(unix))]
fn host_can_read(_address: usize) -> bool {
    false
}

#[cfg(all(test, unix))]
mod tests {
    #[test]
    fn only_mapped_memory_can_be_read() {
        let byte = 0_u8;
        assert!(super::host_can_read(&raw const byte as usize));
        assert!(!super::host_can_read(16));
    }
}
