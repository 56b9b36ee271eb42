//! Keeps values in 8 bits while they are only moved or chosen from: through views, max pools, concats and pads.

use std::slice;

use super::attention::softmax;
use super::chains::not_fused;
use super::conversions::round_trip_quant;
use super::inspect::{computation, problem, real_values, source};
use super::paths::{downstream, is_private, upstream};
use super::reindex::{reindexed, view_of_broadcast};
use crate::backend::reference;
use crate::error::Result;
use crate::fuse::pattern::{compares, selects};
use crate::fuse::{Miss, Pattern, Rule};
use crate::graph::{Computation, Node, NodeKind, NodeRef, Patch, Provenance, Value, ViewOp};
use crate::op::{Binary, Op, Operand, Param, PostOp, Problem, Quantization, Term, Unary};
use crate::tensor::{DType, Quant, TensorDesc};

/// Rewrites `quantize(view(x))` as `view(quantize(x))`, so that the quantize can fuse into the producer of `x`.
pub(super) fn quantize_above_view() -> Rule {
    let pattern = [Pattern::any(), Pattern::view(), Pattern::quantize()];
    let rule = Rule::new("quantize-above-view", pattern, |[x, view, quantize]| {
        let quant = round_trip_quant(problem(quantize)?.dst()).ok_or(Miss::Unrelated)?;
        // Above a slice there are more elements to quantize, which is free only if the quantize then fuses.
        let is_only_use = x.readers().len() == 1 && !x.is_output() && *x.kind() != NodeKind::Input;
        Miss::unless(view.desc().len() >= x.desc().len() || is_only_use)?;
        let dst = quantized(x.dims(), quantize.dtype(), quant)?;
        let raised = Node::compute(quantize.name(), Computation::conversion(x.operand(), dst))?;
        let indexing = view.as_view().ok_or(Miss::Unrelated)?.clone();
        let lowered = Node::view(view.name(), indexing, x.next_value(), raised.desc())?;
        Ok(Patch::replace(quantize, lowered)
            .adding(raised, Provenance::Quantized(x.value(), quant))
            .absorbing(view))
    });
    rule.quiet()
}

/// Rewrites `view(dequantize(x))` as `dequantize(view(x))`, so that the view's readers can read the integers.
pub(super) fn dequantize_below_view() -> Rule {
    Rule::new("dequantize-below-view", [Pattern::dequantize(), Pattern::view()], |[dequantize, view]| {
        let src = source(dequantize)?;
        let (x, quant) = dequantize.producer_of(&src).zip(round_trip_quant(&src)).ok_or(Miss::Unrelated)?;
        let indexing = view.as_view().ok_or(Miss::Unrelated)?.clone();
        let raised = Node::view(view.name(), indexing, x.value(), x.desc())?;
        let read = view.next_value().operand(*raised.desc()).quantized(quant);
        let lowered = Node::compute(dequantize.name(), Computation::conversion(read, (*view.desc()).into()))?;
        Ok(Patch::replace(view, lowered).adding(raised, Provenance::Quantized(view.value(), quant)))
    })
}

/// A view of dequantized constants is applied to the integers, and to their scales and zero points.
pub(super) fn view_of_weights() -> Rule {
    Rule::new("view-of-weights", [weights(), Pattern::view()], |[dequantize, node]| {
        let (mut src, view) = (source(dequantize)?, node.as_view().ok_or(Miss::Unrelated)?);
        for param in src.params_mut() {
            *param = view_of_broadcast(view, param.as_constant().ok_or(Miss::Unrelated)?, dequantize.dims())?
                .into();
        }
        let viewed = view.apply(src.as_constant().ok_or(Miss::Unrelated)?)?;
        let src = Operand { quantization: src.quantization, ..viewed.into() };
        let mut computation = Computation::conversion(src, (*node.desc()).into());
        computation.fix_uniform_params();
        Ok(Patch::recompute(node, computation)?)
    })
}

/// Padding or reordering dequantized constants is done on the integers, as for a transposed convolution's filters.
pub(super) fn resample_of_weights() -> Rule {
    let rule = Rule::new("resample-of-weights", [weights(), selection()], |[dequantize, node]| {
        let Op::Resample { axes, fill: 0.0, .. } = computation(node)?.op else { return Err(Miss::Unrelated) };
        let src = source(dequantize)?;
        let is_uniform =
            |axis: usize| axes[axis].is_none() || src.params().all(|each| each.dims()[axis] == 1);
        Miss::unless(node.dtype() == DType::F32 && (0..axes.len()).all(is_uniform))?;
        // With a scale of 1 the integers are copied exactly, and the fill becomes the zero point.
        let steps = Quantization { scale: Param::Fixed(1.0), zero_point: src.zero_point().clone() };
        let dst = Operand::new(node.desc().with_dtype(src.dtype())).quantized(steps.clone());
        let op = Op::Resample { src: src.clone().quantized(steps), axes, fill: 0.0 };
        let moved = reference::evaluate(&Problem::new(op, Vec::new(), dst)?, &[])?;
        let src = Operand { quantization: src.quantization, ..moved.into() };
        Ok(Patch::recompute(node, Computation::conversion(src, (*node.desc()).into()))?)
    });
    rule.quiet()
}

fn weights() -> Pattern {
    Pattern::dequantize().and(Pattern::new(|node| node.inputs().is_empty()))
}

/// Moves pointwise work above a reshape or a transpose, so that it can fuse into the kernel before the view. Its other
/// operands, such as a residual, are read through the inverse view.
pub(super) fn chain_above_view() -> Rule {
    Rule::new("chain-above-view", [Pattern::view(), Pattern::pointwise()], |[view, node]| {
        let kernel = kernel_behind(view).filter(|_| view.dims() == node.dims()).ok_or(Miss::Unrelated)?;
        let (x, indexing) = view.producers().next().zip(view.as_view()).ok_or(Miss::Unrelated)?;
        let inverse = indexing.inverse(x.dims()).ok_or(Miss::Unrelated)?;
        let (mut raised, mut patch, mut can_rise) = (computation(node)?, Patch::empty(), true);
        raised.for_each_read(|read| {
            let moved = match Value::read_by(read) {
                Some(value) if value == view.value() => {
                    Some(Operand { quantization: read.quantization.clone(), ..x.operand() })
                }
                Some(_) if read.desc.len() > 1 && !is_undone_by_strides(view) => None,
                _ => reindexed(&mut patch, node, read, view.dims(), &inverse),
            };
            match moved {
                Some(moved) => *read = moved,
                None => can_rise = false,
            }
        });
        if !can_rise {
            // A mask between two reshapes is left to `windowed-attention`.
            let is_mask = downstream(node).take(3).any(|node| softmax().matches(node));
            Miss::unless(Pattern::product().matches(kernel) && !is_mask)?;
            return Err(not_fused(
                kernel,
                format_args!("the {} {:?} lies between", indexing.name(), view.name()),
            ));
        }
        raised.dst.desc = TensorDesc::new(node.dtype(), x.dims())?;
        Ok(patch.replacing_by_views(node, Node::compute(node.name(), raised)?, slice::from_ref(indexing))?)
    })
}

/// The kernel that produces `view` through a few views, if nothing else reads any value on the way.
///
/// The views that this rule adds end the search. Otherwise a sum of two views could rise above each in turn for ever.
fn kernel_behind(view: NodeRef<'_>) -> Option<NodeRef<'_>> {
    let mut private = upstream(view).take_while(|&node| is_private(node) && !node.is_added_view());
    private.find(|node| node.as_view().is_none()).filter(|node| node.problem().is_some())
}

/// Whether a row-major tensor of the view's shape can take the shape of the kernel behind it without a copy.
fn is_undone_by_strides(view: NodeRef<'_>) -> bool {
    let mut steps = upstream(view).map_while(|node| node.node().as_view().zip(node.producers().next()));
    steps.try_fold(*view.desc(), |desc, (step, x)| Some(step.inverse(x.dims())?.layout(&desc)?.0)).is_some()
}

/// Moves a dynamic quantization's search for the range above a reshape or a transpose, next to the kernel that computes
/// the tensor. A device can then gather the range in that kernel.
pub(super) fn range_above_view() -> Rule {
    Rule::new("range-above-view", [Pattern::any(), Pattern::view(), Pattern::range()], |[x, view, node]| {
        let Op::DynamicQuant { src, kind } = problem(node)?.op() else { return Err(Miss::Unrelated) };
        let keeps_elements = view.as_view().is_some_and(|view| view.inverse(x.dims()).is_some());
        Miss::unless(keeps_elements && src.quantization.is_none())?;
        let (op, dst) = kind.of(&x.operand())?;
        let raised = Node::compute(node.name(), Computation::new(op, Vec::new(), dst))?;
        Ok(Patch::empty().replacing_by_views(node, raised, &[ViewOp::Reshape(node.dims().to_vec())])?)
    })
}

/// Moves a dynamic quantization's rounding above the views that [its range](range_above_view) has risen over, so that a
/// device can do both in one kernel. It stays where it also lays its result out for a product: before a convolution, or
/// if its rows must be padded to a multiple of `row_alignment`.
pub(in crate::fuse) fn rounding_above_view(row_alignment: usize) -> Rule {
    let rounding = Pattern::problem(|problem| problem.quantized_floats().is_some());
    Rule::new("rounding-above-view", [Pattern::view(), rounding], move |[view, node]| {
        let is_conv = |reader: NodeRef<'_>| reader.problem().is_some_and(|it| matches!(it.op(), Op::Conv(_)));
        let is_aligned = node.dims().last().is_some_and(|length| length.is_multiple_of(row_alignment));
        Miss::unless(is_aligned && !node.readers().any(is_conv))?;
        let mut raised = computation(node)?;
        let origin = |param| upstream(node.producer_of(param)?).find(|node| node.as_view().is_none());
        let Some(&[scale, zero_point]) =
            raised.dst.params().map(origin).collect::<Option<Vec<_>>>().as_deref()
        else {
            return Err(Miss::Unrelated);
        };
        let x = scale.producers().next().ok_or(Miss::Unrelated)?;
        let is_range_of_x = |node: NodeRef<'_>| {
            Pattern::range().matches(node) && node.producers().all(|source| source.value() == x.value())
        };
        Miss::unless(is_range_of_x(scale) && is_range_of_x(zero_point))?;
        Miss::unless(node.producers().next().is_some_and(|source| source.value() == view.value()))?;
        Miss::unless(upstream(view).any(|node| node.value() == x.value()))?;
        let between = upstream(view).take_while(|node| node.value() != x.value());
        let views = between.map(|node| node.as_view().cloned()).collect::<Option<Vec<_>>>();
        let mut views = views.filter(|_| view.desc().len() == x.desc().len()).ok_or(Miss::Unrelated)?;
        Miss::unless(!views.is_empty())?;
        views.reverse();
        raised.op = Op::Pointwise { src: x.operand() };
        raised.dst = Operand::new(TensorDesc::new(node.dtype(), x.dims())?).quantized(Quantization {
            scale: scale.operand().into(),
            zero_point: zero_point.operand().into(),
        });
        Ok(Patch::empty().replacing_by_views(node, Node::compute(node.name(), raised)?, &views)?)
    })
}

fn selection() -> Pattern {
    Pattern::problem(selects)
}

/// Moves a selection's quantize into the producer of its source, which then stores a quarter of the bytes.
pub(super) fn quantize_above_selection() -> Rule {
    let rule =
        Rule::new("quantize-above-selection", [Pattern::compute(), selection()], |[producer, node]| {
            let (mut raised, mut computation) = (computation(producer)?, computation(node)?);
            let quant = round_trip_quant(&computation.dst).ok_or(Miss::Unrelated)?;
            // NaN wins a max or a min, but once quantized it is the zero point, which may lose.
            Miss::unless(producer.dtype() == DType::F32)?;
            Miss::unless(!compares(&computation.op) || is_never_nan(problem(producer)?))?;
            raised.dst = quantized(producer.dims(), node.dtype(), quant)?;
            let integers = node.next_value().operand(raised.dst.desc).quantized(quant);
            let reads =
                computation.operands_mut().filter(|read| Value::read_by(read) == Some(producer.value()));
            Miss::unless(reads.map(|read| *read = integers.clone()).count() > 0)?;
            let provenance = Provenance::Quantized(producer.value(), quant);
            let patch = Patch::recompute(node, computation)?.absorbing(producer);
            Ok(patch.adding(Node::compute(producer.name(), raised)?, provenance))
        });
    rule.quiet()
}

/// Whether a problem reads only finite values, and has no function that turns those into NaN or infinity.
fn is_never_nan(problem: &Problem) -> bool {
    let is_finite = |operand: &Operand| match operand.dtype().is_float() {
        true => real_values(operand).is_some_and(|values| values.iter().all(|value| value.is_finite())),
        false => operand.params().all(|param| param.as_constant().is_some()),
    };
    let is_total = |post_op: &PostOp| match post_op {
        PostOp::Unary(function, _) => {
            !matches!(function, Unary::Log | Unary::Sqrt | Unary::Exp | Unary::Narrow(_))
        }
        PostOp::Binary(function, _) => {
            matches!(function, Binary::Add | Binary::Sub | Binary::Mul | Binary::Min | Binary::Max)
        }
        PostOp::Ternary(..) => true,
    };
    problem.op().operands().into_iter().chain(problem.chain_operands()).all(is_finite)
        && problem.terms().all(|term| !matches!(term, Term::Scalar(value) if !value.is_finite()))
        && problem.post_ops().iter().all(is_total)
        && !matches!(problem.op(), Op::Resample { fill, .. } if !fill.is_finite())
}

/// Moves a dequantize below a selection whose sources share one quantization, if a reader can use the integers.
pub(super) fn dequantize_below_selection() -> Rule {
    let wants_integers = Pattern::product().or(Pattern::view()).or(selection());
    Rule::new("dequantize-below-selection", [selection()], move |[node]| {
        Miss::unless(
            node.dtype() == DType::F32 && node.readers().any(|reader| wants_integers.matches(reader)),
        )?;
        let mut raised = computation(node)?;
        let sources = raised.op.operands();
        let (dtype, quant) = (sources[0].dtype(), round_trip_quant(sources[0]).ok_or(Miss::Unrelated)?);
        Miss::unless(sources.iter().all(|src| src.dtype() == dtype && src.fixed_quant() == Some(quant)))?;
        if let Op::Resample { fill, .. } = raised.op {
            Miss::unless(quant.dequantize(quant.quantize(fill, dtype)) == fill)?;
        }
        // A dilated window may hold only padding. That gives minus infinity, which no integer stands for.
        Miss::unless(!matches!(&raised.op, Op::Pool { window, .. } if window.dilation != [1; 2]))?;
        Miss::unless(!compares(&raised.op) || !sources[0].desc.is_empty())?;
        raised.dst = quantized(node.dims(), dtype, quant)?;
        let read = node.next_value().operand(raised.dst.desc).quantized(quant);
        let patch = Patch::recompute(node, Computation::conversion(read, (*node.desc()).into()))?;
        Ok(patch.adding(Node::compute(node.name(), raised)?, Provenance::Quantized(node.value(), quant)))
    })
}

/// Drops the quantization from a max pool whose source and result share it, so that it compares stored integers.
pub(super) fn plain_max_pool() -> Rule {
    Rule::new("plain-max-pool", [selection()], |[node]| {
        let mut computation = computation(node)?;
        let Computation { op: Op::Pool { src, .. }, dst, .. } = &mut computation else {
            return Err(Miss::Unrelated);
        };
        let keeps_order = round_trip_quant(src).is_some_and(|quant| quant.scale > 0.0);
        Miss::unless(keeps_order && src.dtype() == dst.dtype() && src.quantization == dst.quantization)?;
        (src.quantization, dst.quantization) = (None, None);
        Ok(Patch::recompute(node, computation)?)
    })
}

pub(super) fn quantized(dims: &[usize], dtype: DType, quant: Quant) -> Result<Operand> {
    Ok(Operand::new(TensorDesc::new(dtype, dims)?).quantized(quant))
}
