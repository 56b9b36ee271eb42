//! The two operands of a product, which are called its factors, in the order that the tensor cores read them.

use crate::error::Result;
use crate::op::{Op, Problem, Window};
use crate::tensor::{Tensor, TensorDesc};

/// A product's source as bytes. The main loops move only bytes, and leave the type to the MMA instruction.
#[derive(Clone, Copy)]
pub(super) struct Factor {
    /// `[N, bytes, H, W]` for a convolution, and otherwise `[.., rows, bytes]`.
    pub desc: TensorDesc,
    /// `None` unless it is a convolution's.
    pub window: Option<Window>,
    pub groups: usize,
    /// How many times K runs over it: once for each term of float weights.
    pub repeats: usize,
}

impl Factor {
    pub(super) fn in_place(problem: &Problem, desc: TensorDesc) -> Self {
        match problem.op() {
            Op::Conv(conv) => Self { desc, window: Some(conv.window), groups: conv.groups, repeats: 1 },
            _ => Self { desc, window: None, groups: 1, repeats: 1 },
        }
    }

    pub(super) fn channel_axis(&self) -> usize {
        if self.window.is_some() { 1 } else { self.desc.rank() - 1 }
    }

    /// The input channels of one group, in bytes.
    pub(super) fn channels(&self) -> usize {
        self.desc.dims()[self.channel_axis()] / self.groups
    }

    pub(super) fn taps(&self) -> usize {
        self.window.map_or(1, |window| window.taps())
    }

    /// The GEMM's K.
    pub(super) fn depth(&self) -> usize {
        self.repeats * self.taps() * self.channels()
    }
}

/// The weights in K-major order: those of each output channel are contiguous.
pub(super) fn by_column(problem: &Problem, weights: &Tensor) -> Result<Tensor> {
    let batch = weights.desc().rank() - 2;
    let order = match problem.op() {
        Op::Conv(_) => vec![0, 2, 3, 1],
        _ => (0..batch).chain([batch + 1, batch]).collect(),
    };
    weights.viewed_as(weights.desc().permuted(&order)?)?.to_row_major()
}
