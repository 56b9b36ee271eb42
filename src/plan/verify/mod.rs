//! Checks what a device computes against the reference.

mod model;
mod problem;

pub use model::Finding;
pub use problem::Verifier;
pub(crate) use problem::poisoned;
