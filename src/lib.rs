//! Fused, exact int8 operators for CPUs and GPUs, and a graph rewriter that finds them.
#![deny(unsafe_code)]

mod backend;
#[cfg(feature = "capi")]
mod capi;
mod codegen;
mod error;
#[doc(hidden)]
pub mod files;
pub mod fuse;
pub mod graph;
pub mod onnx;
pub mod op;
pub mod plan;
mod session;
mod tensor;
mod tune;

pub use backend::{
    Bounds, Buffer, Config, Device, DeviceKind, DlTensor, Mismatch, Prepared, Stream, View, ViewMut,
};
pub use error::{Error, ErrorKind, Result};
pub use half::{bf16, f16};
pub use op::{Problem, elementwise, gelu_and_mul, gelu_tanh_and_mul, qconv2d, qlinear, silu_and_mul};
pub use session::{Session, SessionBuilder};
pub use tensor::{DType, Element, MAX_RANK, Quant, Tensor, TensorDesc};
