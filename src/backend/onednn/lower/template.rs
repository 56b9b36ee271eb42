//! The templates that a configuration can name.

use crate::backend::onednn::api::Engine;
use crate::op::Problem;

#[derive(Clone, Copy, PartialEq)]
pub(in super::super) enum Template {
    /// The chain runs inside a primitive wherever that is exact and fast.
    Fused,
    /// The chain runs in a loop of ours, after any product.
    Staged,
    /// As `Fused`, but a processor without VNNI halves every weight, rather than correct the few that overflow.
    Split,
    /// As `Fused`, but a processor without VNNI corrects the weights that overflow, however many there are.
    Corrected,
    /// One product primitive on the problem's own types, even if only a reference implementation is exact.
    Single,
}

impl Template {
    /// The templates that can run a problem, the likely fastest first.
    pub fn suited_to(problem: &Problem, engine: &Engine) -> Vec<Self> {
        let (op, has_chain) = (problem.op(), !problem.post_ops().is_empty());
        let choices = [
            (Self::Fused, true),
            (Self::Staged, has_chain && !engine.is_asynchronous),
            (Self::Split, op.is_integer_product() && engine.isa.saturates()),
            (Self::Corrected, op.is_integer_product() && engine.isa.saturates()),
            (Self::Single, op.is_integer_product()),
        ];
        choices.into_iter().filter_map(|(template, suits)| suits.then_some(template)).collect()
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Fused => "fused",
            Self::Staged => "staged",
            Self::Split => "split",
            Self::Corrected => "corrected",
            Self::Single => "single",
        }
    }
}
