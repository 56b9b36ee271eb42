//! Asks the driver where a caller's memory is.

use super::gpu::STARTED_DRIVER;
use crate::backend::Location;

/// The only place where `address` is of use, if that is known. It is not for managed memory, which is of use
/// everywhere, nor before a GPU has been opened: this is no reason to start the driver.
pub(in crate::backend) fn location_of(address: usize) -> Option<Location> {
    const MEMORY_TYPE: u32 = 2;
    const IS_MANAGED: u32 = 8;
    const DEVICE_ORDINAL: u32 = 9;
    const DEVICE_MEMORY: u32 = 2;

    let driver = STARTED_DRIVER.get()?;
    let (mut memory_type, mut is_managed, mut ordinal) = (0, 0, 0);
    let questions = [MEMORY_TYPE, IS_MANAGED, DEVICE_ORDINAL];
    let answers = [&raw mut memory_type, &raw mut is_managed, &raw mut ordinal];
    // SAFETY: each answer has at most four bytes. An address that is not the driver's has the memory type 0.
    let status = unsafe { (driver.cuPointerGetAttributes)(3, questions.as_ptr(), answers.as_ptr(), address) };
    let location =
        if memory_type == DEVICE_MEMORY { Location::Cuda(ordinal as usize) } else { Location::Host };
    (status == 0 && is_managed == 0).then_some(location)
}
