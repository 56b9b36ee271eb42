//! Finds the float values that are not activations, and so need the range and the precision of `f32`.
//!
//! The analysis reads the graph as written, so its answer does not depend on which nodes are fused.

use super::pattern::selects;
use crate::graph::{Graph, Int16, Node, Value};
use crate::op::{Binary, Op, Operand, Pooling, PostOp, Problem, Reduction, Source, Term, Unary};
use crate::tensor::DType;

/// The largest finite `f16`.
const F16_MAX: f64 = 65504.0;

/// A set of a graph's values.
pub(super) struct Values(Vec<bool>);

impl Values {
    pub fn contains(&self, value: Value) -> bool {
        self.0[value.index()]
    }

    fn holds_input_of(&self, node: &Node) -> bool {
        node.inputs().iter().any(|&input| self.contains(input))
    }

    /// The values that pass `test`. It is called in the graph's order, with the members found so far.
    fn select(graph: &Graph, test: impl Fn(&Self, Value, &Node) -> bool) -> Self {
        let mut found = Self(Vec::new());
        for (value, node) in graph.nodes() {
            found.0.push(test(&found, value, node));
        }
        found
    }

    /// The inputs of the nodes that pass `is_reader`, and the floats that those are computed from element by element.
    fn upstream_of(graph: &Graph, is_reader: impl Fn(Value, &Node) -> bool) -> Self {
        let mut found = Self(vec![false; graph.nodes().len()]);
        for (value, node) in graph.nodes().rev() {
            // A dynamic scale is the maximum of an activation, and that activation is not part of the scale.
            let reduces = matches!(node.problem().map(Problem::op), Some(Op::Reduce { .. }));
            if is_reader(value, node) || (found.contains(value) && is_elementwise(node) && !reduces) {
                node.inputs()
                    .iter()
                    .for_each(|&input| found.0[input.index()] = graph[input].dtype().is_float());
            }
        }
        found
    }
}

/// The values that [`Fuser::float`](super::Fuser::float) must leave in `f32`.
pub(super) fn non_activations(graph: &Graph) -> Values {
    let wide_integers = Values::select(graph, |integers, value, node| {
        let moves = node.as_view().is_some() || node.problem().is_some_and(selects);
        if moves { integers.holds_input_of(node) } else { Int16::held_by(graph, value).is_some() }
    });
    let squares = summed_squares(graph);
    let sets = [unscaled_sums(graph, &squares), masks(graph), squares, wide_integers];
    Values::select(graph, |_, value, node| {
        let reads_wide_integers = |input: &Value| matches!(graph[*input].dtype(), DType::S32 | DType::S64);
        let is_cast_integer = is_plain_cast(node) && node.inputs().iter().any(reads_wide_integers);
        let is_sum = matches!(
            node.problem().map(Problem::op),
            Some(
                Op::Reduce { kind: Reduction::Sum, .. }
                    | Op::CumSum { .. }
                    | Op::Scatter { combine: Some(Binary::Add), .. }
            )
        );
        is_cast_integer || is_sum || sets.iter().any(|set| set.contains(value))
    })
}

/// Squares on their way into a sum or a mean, that statistic, and what is computed from it until it is broadcast.
pub(super) fn summed_squares(graph: &Graph) -> Values {
    let is_linear = |step: &PostOp| match step {
        PostOp::Unary(function, _) => matches!(function, Unary::Linear { .. } | Unary::Neg),
        PostOp::Binary(function, _) => {
            matches!(function, Binary::Add | Binary::Sub | Binary::Mul | Binary::Div)
        }
        PostOp::Ternary(..) => true,
    };
    let squares = Values::select(graph, |squares, _, node| {
        let keeps_squares = is_elementwise(node) && steps(node).iter().all(is_linear);
        is_power(node) || (keeps_squares && squares.holds_input_of(node))
    });
    let statistics = Values::select(graph, |statistics, _, node| {
        let follows =
            |&input: &Value| statistics.contains(input) && graph[input].desc().len() >= node.desc().len();
        (adds_up(node) && squares.holds_input_of(node))
            || (is_elementwise(node) && node.inputs().iter().any(follows))
    });
    let terms = Values::upstream_of(graph, |value, _| statistics.contains(value));
    Values::select(graph, |_, value, _| {
        statistics.contains(value) || (squares.contains(value) && terms.contains(value))
    })
}

/// The integer sums of a product until all their scales are applied, and those scales. The factor of an RMS norm, which
/// is among the [`summed_squares`], is not such a scale.
fn unscaled_sums(graph: &Graph, squares: &Values) -> Values {
    let multiplies = |node: &Node| {
        steps(node).iter().any(|step| matches!(step, PostOp::Binary(Binary::Mul | Binary::Div, _)))
    };
    let has_scales =
        |problem: &Problem| problem.op().operands().iter().any(|each| each.scale().fixed() != Some(1.0));
    let sums = Values::select(graph, |sums, _, node| {
        let is_product = node.problem().is_some_and(|problem| problem.op().is_integer_product());
        let holds_sums = is_product || (is_elementwise(node) && sums.holds_input_of(node));
        holds_sums && !multiplies(node) && !node.problem().is_some_and(has_scales)
    });
    // The scales may be applied one at a time: the source's, and then the weights'.
    let scaled = Values::select(graph, |scaled, _, node| {
        let full_size_inputs =
            node.inputs().iter().filter(|&&input| graph[input].desc().len() == node.desc().len());
        let is_later_scale =
            scaled.holds_input_of(node) && full_size_inputs.count() == 1 && !squares.holds_input_of(node);
        multiplies(node) && (sums.holds_input_of(node) || is_later_scale)
    });
    let factors = Values::upstream_of(graph, |value, _| scaled.contains(value));
    Values::select(graph, |_, value, _| sums.contains(value) || factors.contains(value))
}

/// Masks and masked scores: what pointwise nodes compute on the way into a softmax, or from a constant that `f16`
/// cannot hold.
fn masks(graph: &Graph) -> Values {
    let (scores, huge, unmasked) = (scores(graph), huge(graph), scaled_down_products(graph, |_, _| true));
    Values::select(graph, |_, value, node| {
        let has_bias = node.problem().and_then(|problem| problem.op().product()?.2).is_some();
        let may_be_masked =
            !steps(node).is_empty() || has_bias || (is_elementwise(node) && node.as_view().is_none());
        huge.contains(value) || (scores.contains(value) && may_be_masked && !unmasked.contains(value))
    })
}

/// The addends of scores that are scores themselves, such as a query's products with relative positions. They are the only
/// tensors that an attention's chains may read narrowed. A product that no other one leads to may be building a mask.
pub(super) fn score_biases(graph: &Graph) -> Values {
    let (scores, huge) = (scores(graph), huge(graph));
    let projected = Values::select(graph, |projected, _, node| {
        projected.holds_input_of(node)
            || node.problem().is_some_and(|problem| problem.op().product().is_some())
    });
    scaled_down_products(graph, |value, node| {
        scores.contains(value)
            && projected.holds_input_of(node)
            && !huge.holds_input_of(node)
            && !node.problem().is_some_and(reads_huge_constant)
    })
}

/// The inputs of each softmax, and what those are computed from element by element.
fn scores(graph: &Graph) -> Values {
    let is_exp = |input: &Value| matches!(steps(&graph[*input]), [.., PostOp::Unary(Unary::Exp, _)]);
    Values::upstream_of(graph, |_, node| {
        let is_softmax = matches!(node.problem().map(Problem::op), Some(Op::Softmax { .. }));
        is_softmax || (adds_up(node) && node.inputs().iter().any(is_exp))
    })
}

/// What is computed element by element from a constant that `f16` cannot hold.
fn huge(graph: &Graph) -> Values {
    Values::select(graph, |huge, _, node| {
        is_elementwise(node) && (huge.holds_input_of(node) || node.problem().is_some_and(reads_huge_constant))
    })
}

/// The float products that pass `test`, and what needs no more range than they do: what is moved from them, scaled down,
/// or added up from parts that are scaled down enough.
fn scaled_down_products(graph: &Graph, test: impl Fn(Value, &Node) -> bool) -> Values {
    let mut bounds = Vec::new();
    for (value, node) in graph.nodes() {
        let bound = magnitude_bound(node, &bounds);
        bounds.push(bound.filter(|_| is_elementwise(node) || test(value, node)));
    }
    Values(bounds.iter().map(|bound| bound.is_some_and(|bound| bound <= 1.0)).collect())
}

/// The node's largest magnitude, as a multiple of the largest among the float products that it is computed from.
/// `earlier` holds the same for the nodes before it.
fn magnitude_bound(node: &Node, earlier: &[Option<f64>]) -> Option<f64> {
    let Some(problem) = node.problem() else { return earlier[node.inputs().first()?.index()] };
    let bound_of = |operand: &Operand| match operand.source {
        Source::Input(position) => earlier[node.inputs()[position].index()],
        Source::Constant(_) => None,
    };
    let first = match problem.op().product() {
        _ if !node.dtype().is_float() => None,
        Some((_, _, None)) => Some(1.0),
        _ if is_elementwise(node) => {
            let floats = problem.op().operands().into_iter().filter(|operand| operand.dtype().is_float());
            floats.map(bound_of).collect::<Option<Vec<_>>>()?.into_iter().reduce(f64::max)
        }
        _ => None,
    };
    problem.post_ops().iter().try_fold(first?, |bound, step| {
        let (function, term) = step.applied_to_previous()?;
        let largest = |magnitude: fn(f64) -> f64| match term {
            Term::Scalar(value) => Some(magnitude((*value).into())),
            _ => term.tensor()?.as_constant()?.values().map(magnitude).max_by(f64::total_cmp),
        };
        match function {
            _ if term.tensor().is_some_and(|operand| operand.quantization.is_some()) => None,
            Binary::Mul => Some(bound * largest(f64::abs)?),
            Binary::Div => Some(bound * largest(|divisor| divisor.recip().abs())?),
            Binary::Add if term.is_all(0.0) => Some(bound),
            Binary::Add => Some(bound + bound_of(term.tensor()?)?),
            _ => None,
        }
    })
}

fn reads_huge_constant(problem: &Problem) -> bool {
    let is_huge = |value: f64| value.is_finite() && value.abs() > F16_MAX;
    let operands = problem.op().operands().into_iter().chain(problem.chain_operands());
    let mut floats = operands.filter(|operand| operand.dtype().is_float()).filter_map(Operand::as_constant);
    matches!(*problem.op(), Op::Resample { fill, .. } if is_huge(fill.into()))
        || problem.terms().any(|term| matches!(*term, Term::Scalar(value) if is_huge(value.into())))
        || (!matches!(problem.op(), Op::Gather { .. }) && floats.any(|tensor| tensor.values().any(is_huge)))
}

/// Whether the node only converts unquantized values to another type.
pub(super) fn is_plain_cast(node: &Node) -> bool {
    let is_plain =
        |problem: &Problem| matches!(problem.op(), Op::Pointwise { src } if src.quantization.is_none());
    steps(node).is_empty() && node.problem().is_some_and(is_plain)
}

/// Whether the node moves, selects or maps single elements, so that a huge input can give a huge result.
fn is_elementwise(node: &Node) -> bool {
    let Some(problem) = node.problem() else { return node.as_view().is_some() };
    matches!(
        problem.op(),
        Op::Pointwise { .. }
            | Op::Concat { .. }
            | Op::Gather { .. }
            | Op::Scatter { .. }
            | Op::Resample { .. }
            | Op::Reduce { kind: Reduction::Max | Reduction::Min, .. }
    )
}

fn adds_up(node: &Node) -> bool {
    matches!(
        node.problem().map(Problem::op),
        Some(
            Op::Reduce { kind: Reduction::Sum | Reduction::Mean, .. }
                | Op::Pool { kind: Pooling::Average | Pooling::AverageWithPadding, .. }
        )
    )
}

/// Whether the node's last step is `x * x` or a power.
fn is_power(node: &Node) -> bool {
    match steps(node).last() {
        Some(PostOp::Binary(Binary::Mul, [a, b])) => a == b,
        step => matches!(step, Some(PostOp::Binary(Binary::Pow, _))),
    }
}

fn steps(node: &Node) -> &[PostOp] {
    node.problem().map_or(&[], Problem::post_ops)
}
