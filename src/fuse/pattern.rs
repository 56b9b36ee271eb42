//! Predicates on one node. A rule's pattern is a list of them, matched along a path of the graph.

use std::sync::Arc;

use crate::graph::NodeRef;
use crate::op::{Op, Operand, Pooling, PostOp, Problem, Reduction, Unary};
use crate::tensor::DType;

/// A predicate on one node.
#[derive(Clone)]
pub struct Pattern(Arc<dyn Fn(NodeRef<'_>) -> bool + Send + Sync>);

impl Pattern {
    /// The nodes that pass `test`.
    pub fn new(test: impl Fn(NodeRef<'_>) -> bool + Send + Sync + 'static) -> Self {
        Self(Arc::new(test))
    }

    /// The nodes whose problem passes `test`.
    pub fn problem(test: impl Fn(&Problem) -> bool + Send + Sync + 'static) -> Self {
        Self::new(move |node| node.problem().is_some_and(&test))
    }

    /// Every node.
    pub fn any() -> Self {
        Self::new(|_| true)
    }

    /// A constant.
    pub fn constant() -> Self {
        Self::new(|node| node.as_constant().is_some())
    }

    /// A reshape, a transpose, a slice or an expand.
    pub fn view() -> Self {
        Self::new(|node| node.as_view().is_some())
    }

    /// Every node that has a kernel.
    pub fn compute() -> Self {
        Self::problem(|_| true)
    }

    /// A convolution or a matrix product, with any chain.
    pub fn product() -> Self {
        Self::problem(|problem| problem.op().product().is_some())
    }

    /// A matrix product, with any chain.
    pub(crate) fn matmul() -> Self {
        Self::problem(|problem| matches!(problem.op(), Op::MatMul(_)))
    }

    /// A pointwise node. Its chain may be empty.
    pub fn pointwise() -> Self {
        Self::problem(|problem| matches!(problem.op(), Op::Pointwise { .. }))
    }

    /// A pointwise node that applies only `function`.
    pub fn unary(function: Unary) -> Self {
        Self::pointwise().and(Self::problem(move |problem| problem.post_ops() == [PostOp::from(function)]))
    }

    /// A node that only rounds floats to quantized integers.
    pub fn quantize() -> Self {
        Self::problem(|problem| {
            converted(problem).is_some_and(|src| src.dtype().is_float())
                && problem.dst().quantization.is_some()
        })
    }

    /// The scale or the zero point of a dynamic quantization.
    pub(crate) fn range() -> Self {
        Self::problem(|problem| matches!(problem.op(), Op::DynamicQuant { .. }))
    }

    /// A node that only gives the real values of 8-bit integers, as `F32`.
    pub fn dequantize() -> Self {
        Self::problem(|problem| dequantized(problem).is_some())
    }

    /// The nodes that match both.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        Self::new(move |node| self.matches(node) && other.matches(node))
    }

    /// The nodes that match either.
    #[must_use]
    pub fn or(self, other: Self) -> Self {
        Self::new(move |node| self.matches(node) || other.matches(node))
    }

    /// The nodes that match this and not `other`.
    #[must_use]
    pub fn except(self, other: Self) -> Self {
        Self::new(move |node| self.matches(node) && !other.matches(node))
    }

    /// Whether `node` passes.
    pub fn matches(&self, node: NodeRef<'_>) -> bool {
        (self.0)(node)
    }
}

/// Every path that ends at `last` and passes `patterns`, upstream first.
///
/// Fusing a producer saves storing its value, so the producer with the widest type comes first, then the latest.
pub(super) fn paths<'g>(patterns: &[Pattern], last: NodeRef<'g>) -> Vec<Vec<NodeRef<'g>>> {
    let Some((_, upstream)) = patterns.split_last().filter(|(pattern, _)| pattern.matches(last)) else {
        return Vec::new();
    };
    if upstream.is_empty() {
        return vec![vec![last]];
    }
    let mut producers: Vec<_> = last.producers().collect();
    producers.sort_by_key(|producer| std::cmp::Reverse((producer.dtype().size(), producer.value())));
    producers.dedup_by_key(|producer| producer.value());
    let mut found: Vec<_> = producers.into_iter().flat_map(|producer| paths(upstream, producer)).collect();
    found.iter_mut().for_each(|path| path.push(last));
    found
}

/// The source of a problem that only converts: a quantize, a dequantize, a requantize or a cast.
pub(super) fn converted(problem: &Problem) -> Option<&Operand> {
    match problem.op() {
        Op::Pointwise { src } if problem.post_ops().is_empty() && src.dims() == problem.dst().dims() => {
            Some(src)
        }
        _ => None,
    }
}

/// The source of a [`Pattern::dequantize`].
pub(super) fn dequantized(problem: &Problem) -> Option<&Operand> {
    let src = converted(problem).filter(|_| problem.dst().dtype() == DType::F32)?;
    (src.dtype().is_int8() && src.quantization.is_some()).then_some(src)
}

/// Whether the problem only selects among its sources' elements and its fill, and so commutes with any rounding.
pub(super) fn selects(problem: &Problem) -> bool {
    let op_does = match problem.op() {
        Op::Resample { axes, .. } => axes.iter().flatten().all(|taps| taps.weights.is_none()),
        op => matches!(op, Op::Concat { .. }) || compares(op),
    };
    op_does && problem.post_ops().is_empty()
}

pub(super) fn compares(op: &Op) -> bool {
    matches!(
        op,
        Op::Pool { kind: Pooling::Max, .. } | Op::Reduce { kind: Reduction::Max | Reduction::Min, .. }
    )
}
