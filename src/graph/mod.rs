//! Networks as graphs of problems.
//!
//! Shapes are static and every node gives one value, so a [`Value`] names both. A node is an input, a constant,
//! a [`Problem`](crate::Problem) or a view. A quantize is a pointwise problem with a quantized result and a float
//! convolution is a convolution problem, so a graph has the same form before and after fusion.

mod builder;
mod computation;
mod draft;
mod layers;
mod network;
mod node;
mod patch;
mod print;
mod symbolic;
mod view;
mod wide;

pub use builder::Builder;
pub use computation::Computation;
pub use draft::NodeRef;
pub(crate) use draft::{Draft, Provenance};
pub use network::{Graph, Port};
pub use node::{Node, NodeKind, Value};
pub use patch::Patch;
pub(crate) use symbolic::{Assignment, Known, Length, SymbolicGraph, Variables};
pub use view::ViewOp;
pub(crate) use wide::Int16;
