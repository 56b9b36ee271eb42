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
#[path = "plan/mod.rs"]
mod planning;
#[cfg(feature = "provider")]
mod pool;
#[cfg(feature = "provider")]
mod provider;
#[cfg(feature = "python")]
mod python;
mod session;
mod tensor;
pub mod tune;

/// Runs whole graphs: layouts, one arena of memory, a kernel for each step, and the means to check and time them.
///
/// ```
/// use qfuse::plan::{Options, Plan, Runner};
/// use qfuse::{Device, DeviceKind, Tensor, onnx};
///
/// let graph = onnx::load("assets/digits.onnx", &onnx::Options::default())?;
/// let plan = Plan::new(&Device::new(DeviceKind::Reference)?, &graph, &Options::default())?;
/// let image = Tensor::new(&[1, 1, 8, 8], &[0.5_f32; 64])?;
/// let outputs = Runner::new(plan)?.run(&[image])?;
/// assert_eq!(outputs[0].dims(), [1, 10]);
/// # Ok::<(), qfuse::Error>(())
/// ```
pub mod plan {
    pub use crate::planning::*;
    // Version 0.1.0 had the tuner here. These paths are added at the crate's root, so that the planner need not import it.
    pub use crate::tune::{Bench, Timer};

    /// The paths of version 0.1.0 for [`crate::tune`].
    pub mod tune {
        pub use crate::tune::{
            Aim, Candidate, Choice, Replay, Timing, Trial, Tuner, Tuning, Workload as Subject,
        };
    }
}

// Version 0.1.0 also offered the command's plot as a method. Its file names this crate as the command does.
extern crate self as qfuse;
#[path = "bin/qfuse/plot.rs"]
mod plot;

impl tune::Tuning {
    /// The SVG picture that `qfuse tune --plot` draws.
    #[deprecated(note = "use `qfuse tune --plot`, or draw the trials of `candidates()`")]
    pub fn plot(&self) -> String {
        plot::svg(self)
    }
}

pub use backend::{
    Bounds, Buffer, Config, Device, DeviceKind, DlTensor, Mismatch, Prepared, Stream, View, ViewMut,
};
pub use error::{Error, ErrorKind, Result};
pub use half::{bf16, f16};
pub use op::{Problem, elementwise, gelu_and_mul, gelu_tanh_and_mul, qconv2d, qlinear, silu_and_mul};
pub use session::{KvCache, Session, SessionBuilder};
pub use tensor::{DType, Element, MAX_RANK, Quant, Tensor, TensorDesc};
