//! Asks the driver where a caller's memory is.

use super::driver::Driver;
use crate::backend::Location;

/// Where `address` is, or `expected` if it is managed memory or if no GPU has been opened.
///
/// `None` means that the driver does not know it. That is so of pageable host memory, and also of what a CUDA graph
/// allocates while it is being captured.
pub(in crate::backend) fn locate(address: usize, expected: Location) -> Option<Location> {
    const MEMORY_TYPE: u32 = 2;
    const IS_MANAGED: u32 = 8;
    const DEVICE_ORDINAL: u32 = 9;
    const UNREGISTERED: u32 = 0;
    const DEVICE_MEMORY: u32 = 2;

    let Some(driver) = Driver::started().filter(|_| matches!(expected, Location::Host | Location::Cuda(_)))
    else {
        return Some(expected);
    };
    let (mut memory_type, mut is_managed, mut ordinal) = (0, 0, 0);
    let attributes = [MEMORY_TYPE, IS_MANAGED, DEVICE_ORDINAL];
    let values = [&raw mut memory_type, &raw mut is_managed, &raw mut ordinal];
    // SAFETY: each value has at most four bytes.
    let status = unsafe { (driver.cuPointerGetAttributes)(3, attributes.as_ptr(), values.as_ptr(), address) };
    match memory_type {
        _ if status != 0 || is_managed != 0 => Some(expected),
        UNREGISTERED => None,
        DEVICE_MEMORY => Some(Location::Cuda(ordinal as usize)),
        _ => Some(Location::Host),
    }
}
