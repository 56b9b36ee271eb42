//! What the loop multiplies. A linear layer is a 1x1 convolution over one row of pixels.

use std::sync::Arc;

use super::weights::Weights;
use super::winograd::Winograd;
use crate::op::{Operand, Window};

/// A convolution before its chain: `sums * scales + bias`.
pub(in super::super::super) struct Convolution {
    /// Its channels are neighbours in memory.
    pub image: Operand,
    /// One value of the image's type, or an `s32`.
    pub zero_point: Operand,
    pub window: Window,
    pub weights: Arc<Weights>,
    pub winograd: Option<Arc<Winograd>>,
    /// The scales and the bias, as dense `f32` with a value for each output channel.
    pub scaling: [Operand; 2],
    /// The result's `[N, O, H, W]`.
    pub dims: [usize; 4],
}
