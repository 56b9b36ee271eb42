//! What every back end needs to generate code for a post-op chain, in a form that knows no device.
//!
//! A problem's post-ops and the quantization of its result are lowered once, to a [`Chain`] of instructions on
//! typed values. CUDA C++, oneDNN's post-ops and the processor's loops are printers of that form, each in the
//! [`Dialect`] that suits it. An [`Indexer`] says how a kernel addresses strided tensors.

mod affine;
mod chain;
mod emit;
mod indexer;
mod lower;

pub(crate) use chain::{Arithmetic, Chain, Dialect, Function, Instruction, Load, Memory, Value};
pub(crate) use indexer::{Axis, Indexer};
