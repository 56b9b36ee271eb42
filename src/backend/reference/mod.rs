//! The reference back end, which defines the right answer and how far from it a device may be.
//!
//! It computes in interval arithmetic. The center of each interval is the reference device's own result, and other
//! devices are checked against the bounds.

mod accumulate;
mod cached_attention;
mod chain;
mod device;
mod evaluate;
mod index;
mod integer;
mod interval;
mod ops;
mod ordered;
mod product;
mod reader;
mod real;
mod repeated;
#[cfg(test)]
mod scripted;
#[cfg(test)]
mod sequences;
#[cfg(test)]
mod tests;

pub(crate) use cached_attention::appended;
pub(super) use device::Reference;
pub(crate) use evaluate::{evaluate, intervals};
pub(crate) use interval::IntervalTensor;
pub use interval::Mismatch;
pub(crate) use repeated::{evaluate_constant, repeated_sample};
#[cfg(test)]
pub(crate) use {
    scripted::{Behavior, Launch, Scripted},
    sequences::Joining,
};
