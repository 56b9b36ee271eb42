//! `QfuseExecutionProvider`, a plugin for ONNX Runtime. docs/onnxruntime.md describes it.
//!
//! The runtime calls the functions here with the pointers that its headers describe, which stay valid during the call.
//! That is the safety condition of every `unsafe fn` in this module that states no other. Each object that is handed to
//! the runtime starts with its table of callbacks, so a pointer to the table is one to the object.
#![allow(unsafe_code, unsafe_op_in_unsafe_fn)]

mod allocator;
mod api;
mod execution;
mod factory;
mod graph;
mod kernel;
mod memcpy;
#[allow(dead_code, nonstandard_style, clippy::all, clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
mod onnxruntime_sys;
mod options;
mod partition;
mod transfer;
