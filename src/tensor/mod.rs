//! Element types, shapes and layouts, host tensors, and the one rounding rule.

mod desc;
mod dtype;
mod host;
mod memo;
mod quant;

pub(crate) use desc::broadcast_dims;
pub use desc::{MAX_RANK, TensorDesc};
pub use dtype::{DType, Element};
pub use host::Tensor;
pub(crate) use memo::{Identity, Memo};
pub use quant::Quant;
