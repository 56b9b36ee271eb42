//! The back ends, the trait that they implement, and the safe types through which users reach them.
#![allow(unsafe_code)]

mod borrow;
mod config;
mod cuda;
mod device;
mod host;
mod interface;
mod kernel_cache;
mod memory;
mod onednn;
mod prepared;
pub(crate) mod reference;
mod staging;
mod stream;
mod verbose;
mod vulkan;

pub use borrow::DlTensor;
pub use config::{Bounds, Config};
pub(crate) use config::{Knob, Pins, Space, Specialization};
#[cfg(feature = "provider")]
pub(crate) use cuda::gpu_count;
pub use device::{Device, DeviceKind};
pub(crate) use interface::{
    Allocation, Backend, Bindings, DevicePtr, Event, Kernel, LayoutPreference, Location, Queue, Recording,
    Suitability, WORKSPACE_ALIGNMENT,
};
pub(crate) use memory::check_apart;
pub use memory::{Buffer, View, ViewMut};
pub use prepared::Prepared;
pub use reference::Mismatch;
pub(crate) use staging::{Fence, Staging};
pub use stream::Stream;
