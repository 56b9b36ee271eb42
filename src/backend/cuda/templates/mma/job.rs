//! A product as mma.cu takes it, and who subtracts its zero points.

use super::operand::{self, MmaOperand, Shape};
use crate::backend::cuda::Target;
use crate::backend::cuda::program::Address;
use crate::backend::cuda::runtime::Packed;
use crate::backend::cuda::templates::factor::by_column;
use crate::backend::cuda::templates::product::{Product, corrections};
use crate::error::Result;
use crate::op::Op;

pub(in crate::backend::cuda::templates) struct Job<'a> {
    pub(super) product: Product<'a>,
    pub(super) target: Target,
    pub(super) shape: Shape,
    pub(super) source: MmaOperand,
    pub(super) weights: MmaOperand,
    /// Whether the weights' zero points are taken out in advance.
    pub(super) is_centred: bool,
}

impl Job<'_> {
    pub(super) fn splits_columns(&self) -> bool {
        self.shape.groups > 1 && matches!(self.product.problem.op(), Op::Conv(_))
    }

    /// The source's zero point, if it can be taken out in advance and is not 0.
    pub(super) fn corrected_zero_point(&self) -> Option<i32> {
        self.product.zero_point().fixed().filter(|&zero_point| self.is_centred && zero_point != 0)
    }

    /// Whether the kernel takes out the weights' zero points.
    pub(super) fn sums_rows(&self) -> bool {
        !self.is_centred && self.product.weights.zero_point().fixed() != Some(0)
    }

    /// Whether the kernel takes out the source's zero points.
    pub(super) fn sums_columns(&self) -> bool {
        self.corrected_zero_point().is_none() && self.product.zero_point().fixed() != Some(0)
    }

    /// The weights, and each column's initial accumulator and scale.
    pub(super) fn weights_and_columns(&self) -> Result<(Address, Vec<i32>, Vec<f32>)> {
        let (product, depth) = (&self.product, self.shape.depth);
        let Some(weights) = product.weights.as_constant() else {
            let address = product
                .weight_terms()
                .map_or_else(|| Address::of(product.weights), |terms| terms.address(product.weights));
            return Ok((address, Vec::new(), product.scales.clone()));
        };
        let zero_point = self.corrected_zero_point();
        let packed = product.packed(
            &self.target,
            weights,
            format!("mma {depth} {} {zero_point:?}", self.is_centred),
            || {
                let (lines, scales) = match self.is_centred {
                    true => product.lines()?,
                    false => (by_column(product.problem, weights)?, product.scales.clone()),
                };
                let corrections = zero_point.map_or(Vec::new(), |zero_point| corrections(&lines, zero_point));
                Ok(Packed::new(operand::pack(lines, depth)?, corrections, scales))
            },
        )?;
        Ok((Address::Packed(packed.clone()), packed.corrections.clone(), packed.scales.clone()))
    }
}
