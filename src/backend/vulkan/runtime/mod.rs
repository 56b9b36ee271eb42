//! The Vulkan API: finding a device, and its memory, pipelines and command buffers.

mod adapter;
mod block;
mod commands;
mod compiler;
mod encoder;
mod gpu;
mod hazards;
mod loader;
mod memory;
mod pipeline;
mod queue;

pub(super) use compiler::Compiler;
pub(super) use encoder::{Dispatch, PUSHED_POINTERS};
pub(super) use gpu::Gpu;
pub(super) use hazards::Access;
pub(super) use memory::DeviceMemory;
pub(super) use pipeline::Pipeline;
pub(super) use queue::VulkanQueue;
