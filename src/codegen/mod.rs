//! What every back end needs to generate code for a post-op chain, in a form that knows no device.
//!
//! A problem's post-ops and the quantization of its result are lowered once, to a [`Chain`] of instructions on
//! typed values. A *printer* translates that form, in the [`Dialect`] that suits it, for one target: to C++ types in
//! backend/cuda/chain.rs, to oneDNN's post-ops in backend/onednn/lower/post_ops.rs, and to the processor's loops in
//! backend/onednn/loops/code.rs. An [`Indexer`] says how a kernel addresses strided tensors.

mod affine;
mod chain;
mod emit;
mod indexer;
mod lower;

pub(crate) use chain::{Arithmetic, Chain, Dialect, Function, Instruction, Load, Memory, Value};
pub(crate) use indexer::{Axis, Indexer};
