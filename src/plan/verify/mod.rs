//! Checks what a device computes against the reference.

mod model;
mod problem;

pub use model::Finding;
pub use problem::Verifier;

use crate::backend::{Buffer, Device};
use crate::error::Result;
use crate::tensor::{Tensor, TensorDesc};

/// Memory in which a kernel that reads before it writes, or fails to write, is found out: as floats it is all NaN.
pub(super) fn soiled(device: &Device, desc: TensorDesc) -> Result<Buffer> {
    let mut tensor = Tensor::zeros(desc)?;
    tensor.bytes_mut().fill(0xff);
    device.upload(&tensor)
}
