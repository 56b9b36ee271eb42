//! Element types, shapes and layouts, host tensors, and the one rounding rule.

mod desc;
mod dtype;
mod host;
mod memo;
mod quant;

pub use desc::{MAX_RANK, TensorDesc};
pub(crate) use desc::{broadcast_dims, channels_last_order};
pub use dtype::{DType, Element};
pub use host::Tensor;
pub(crate) use memo::{Identity, Memo};
pub use quant::Quant;
