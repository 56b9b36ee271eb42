//! oneDNN's C interface: the generated function table, and handles that are safe to hold.

mod decompression;
mod decompression_sys;
mod engine;
mod handle;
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

pub(super) use decompression::Decompression;
pub(super) use engine::{Engine, Stream};
pub(super) use memory::{Layout, Mapping, Memory, POINTER_ALIGNMENT};
pub(super) use primitive::{Implementation, Primitive};
pub(super) use request::{DnnlPostOp, Operation, Request};
pub(super) use threads::Threads;
