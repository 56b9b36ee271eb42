//! The templates that a configuration can name.

use super::layer::Layer;
use crate::backend::onednn::context::OneDnn;
use crate::backend::onednn::loops::has_avx2;
use crate::error::Result;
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
    /// A loop of ours multiplies in 16 bits with AVX2, and runs the chain.
    Int16,
    /// One product primitive on the problem's own types, even if only a reference implementation is exact.
    Single,
}

impl Template {
    /// The templates that can run a problem, the likely fastest first.
    pub fn suited_to(problem: &Problem, backend: &OneDnn) -> Result<Vec<Self>> {
        let engine = &backend.engine;
        let (op, has_chain) = (problem.op(), !problem.post_ops().is_empty());
        let layer = Layer::of(problem).filter(|_| has_avx2() && !engine.is_asynchronous);
        let preference = layer.as_ref().map(|layer| layer.preference(backend)).transpose()?;
        let prefers_int16 = preference.is_some_and(|flag| flag.downcast_ref() == Some(&true));
        let choices = [
            (Self::Int16, prefers_int16),
            (Self::Fused, true),
            (Self::Staged, has_chain && !engine.is_asynchronous),
            (Self::Split, op.is_integer_product() && engine.isa.saturates()),
            (Self::Corrected, op.is_integer_product() && engine.isa.saturates()),
            (Self::Int16, layer.is_some() && !prefers_int16),
            (Self::Single, op.is_integer_product()),
        ];
        Ok(choices.into_iter().filter_map(|(template, suits)| suits.then_some(template)).collect())
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Fused => "fused",
            Self::Staged => "staged",
            Self::Split => "split",
            Self::Corrected => "corrected",
            Self::Int16 => "int16",
            Self::Single => "single",
        }
    }
}
