//! The one text form of a problem: `OP SHAPE TYPES [CHAIN] [ATTRIBUTE=VALUE ...]`.
//!
//! Operands have the [`defaults`] unless attributes override them. The text keeps everything but the data of
//! constants, which parsing fills with seeded random values. docs/problems.md is its manual.

mod attributes;
pub(super) mod chain;
mod defaults;
mod parse;
mod print;
mod random;
mod shape;
#[cfg(test)]
mod tests;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::str::FromStr;

use self::shape::Detail;
use super::{Op, Operand, PostOp, Problem};
use crate::error::{Error, Result};
use crate::tensor::Tensor;

impl Problem {
    /// The text without the values of fixed scales and scalars, and with each fixed zero point reduced to whether
    /// it is 0. Problems that differ only in those run alike, so caches key on it.
    ///
    /// ```
    /// let signature = |text: &str| text.parse().map(|problem: qfuse::Problem| problem.signature());
    /// assert_eq!(signature("linear 8x64:64x16 s8 mul:2 src.zp=9")?, "linear 8x64:64x16 s8:s8 mul:_");
    /// assert_eq!(signature("linear 8x64:64x16 s8 src.zp=0")?, "linear 8x64:64x16 s8:s8 src.zp=0");
    /// # Ok::<(), qfuse::Error>(())
    /// ```
    pub fn signature(&self) -> String {
        print::problem(self, Detail::Structure)
    }

    /// The [name](PostOp::name) of each post-op, in order.
    pub fn post_op_names(&self) -> Vec<&'static str> {
        self.post_ops().iter().map(PostOp::name).collect()
    }

    /// Seeded values for each of the [inputs](Self::inputs). 8-bit tensors cover their full range.
    pub fn random_inputs(&self, seed: u64) -> Result<Vec<Tensor>> {
        random::inputs(self, seed)
    }

    /// Every constant tensor that it holds.
    pub(crate) fn constants(&self) -> impl Iterator<Item = &Tensor> {
        let operands = self.op().operands().into_iter().chain(self.chain_operands()).chain([self.dst()]);
        let operands = operands.flat_map(|operand| operand.params().chain([operand]));
        let tables = match self.op() {
            Op::Resample { axes, .. } => &axes[..],
            _ => &[],
        };
        let tables = tables.iter().flatten().flat_map(|taps| taps.weights.iter().chain([&taps.indices]));
        operands.filter_map(Operand::as_constant).chain(tables)
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&print::problem(self, Detail::Values))
    }
}

/// Constants get seeded random values.
///
/// ```
/// let conv: qfuse::Problem = "conv mb1_ic3oc6_ih8oh6kh3 u8:f32 add+relu".parse()?;
/// assert_eq!(conv.dst().dims(), [1, 6, 6, 6]);
/// assert_eq!(conv.to_string(), "conv mb1ic3oc6ih8oh6kh3 u8:f32 add+relu");
/// # Ok::<(), qfuse::Error>(())
/// ```
impl FromStr for Problem {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        random::constants(parse::problem(text)?)
    }
}

/// Problems are equal when their texts and their constants are, so one that holds a NaN equals itself.
impl PartialEq for Problem {
    fn eq(&self, other: &Self) -> bool {
        let text = |problem| print::problem(problem, Detail::Values);
        self.inputs() == other.inputs() && text(self) == text(other) && self.constants().eq(other.constants())
    }
}

impl Eq for Problem {}

impl Hash for Problem {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.to_string().hash(state);
    }
}
