//! What every back end needs to generate code for a post-op chain, in a form that knows no device.
//!
//! A problem's post-ops and the quantization of its result are lowered once, to a [`Chain`] of instructions on
//! typed values. Each back end only prints that form. An [`Indexer`] says how a kernel addresses strided tensors.

mod affine;
mod chain;
mod indexer;
mod lower;

pub(crate) use chain::{Arithmetic, Chain, Dialect, Function, Instruction, Load, Memory, Value};
pub(crate) use indexer::{Axis, Indexer};
