//! Convolutions and matrix products: integer sums, scales and biases.

use super::chains::join;
use super::folding::{can_fold_addends, can_fold_factor};
use super::inspect::{computation, problem, real_values, source};
use crate::fuse::{Miss, Outcome, Pattern, Rule};
use crate::graph::{Computation, Node, NodeRef, Patch, Value};
use crate::op::{Binary, Op, Operand, Param, PostOp, Quantization, Term};
use crate::tensor::{DType, Tensor};

/// Turns a float product of two dequantized tensors into an integer product.
pub(super) fn integer_product() -> Rule {
    let float_product = Pattern::product().except(Pattern::problem(|each| each.op().is_integer_product()));
    Rule::new("integer-product", [float_product], |[node]| {
        let in_floats = |why: &str| Miss::Declined(format!("it multiplies floats, because {why}"));
        let mut computation = computation(node)?;
        let is_weight_only = computation.op.quantized_weights().is_some();
        Miss::unless(!computation.op.has_packed_weights())?;
        let (src, weights, bias) = parts(&mut computation.op)?;
        (*src, *weights) = match [&*src, &*weights].map(|operand| integers_behind(node, operand)) {
            [Some(src), Some(weights)] => (src, weights),
            [Some(_), _] => return Err(in_floats("only its input is quantized, and not its weights")),
            [_, Some(_)] if !is_weight_only => {
                return Err(in_floats("only its weights are quantized, and not its input"));
            }
            _ => return Err(Miss::Unrelated),
        };
        // An integer product would add a plain integer bias before it applies the scales, and not after.
        Miss::unless(!bias.as_ref().is_some_and(Operand::is_plain_integer))?;
        Patch::recompute(node, computation)
            .map_err(|error| in_floats(&format!("integer sums rule it out ({error})")))
    })
}

/// The 8-bit operand that `operand` is dequantized from.
fn integers_behind(node: NodeRef<'_>, operand: &Operand) -> Option<Operand> {
    if operand.dtype().is_int8() {
        return Some(operand.clone());
    }
    let producer = node.producer_of(operand).filter(|&each| Pattern::dequantize().matches(each))?;
    source(producer).ok()
}

/// Folds a constant factor for each output channel into the weights' scales: Gemm's alpha, a batch norm's scale, or the
/// multiply after a `ConvInteger`.
pub(super) fn fold_scale() -> Rule {
    fold_first_step("fold-scale", scaled)
}

/// Folds a constant added to each output channel into the bias.
pub(super) fn fold_bias() -> Rule {
    fold_first_step("fold-bias", biased)
}

fn fold_first_step(name: &str, fold: fn(Computation) -> Result<Computation, Miss>) -> Rule {
    let has_chain = Pattern::product().and(Pattern::problem(|problem| !problem.post_ops().is_empty()));
    Rule::new(name, [has_chain], move |[node]| Ok(Patch::recompute(node, fold(computation(node)?)?)?))
}

/// For the unfused baseline: absorbs a pointwise node only if all of it folds into the scales and the bias, so that the
/// product's operands are the same as when fused.
pub(super) fn scale_and_bias_alone() -> Rule {
    let rule = Rule::new("scale-and-bias", [Pattern::product(), Pattern::pointwise()], |[product, node]| {
        Miss::unless(node.dtype() == DType::F32)?;
        // Passing through a node normalizes the chain, so that each step reads `Previous`.
        let mut joined =
            Node::compute(product.name(), join(product, node)?)?.computation().ok_or(Miss::Unrelated)?;
        while !joined.post_ops.is_empty() {
            joined = scaled(joined.clone()).or_else(|_| biased(joined))?;
        }
        Ok(Patch::replace(node, Node::compute(product.name(), joined)?).absorbing(product))
    });
    rule.quiet()
}

/// Turns `S32` constants added to each channel of integer sums into the product's bias.
pub(super) fn integer_bias() -> Rule {
    let sums = Pattern::problem(|problem| problem.yields_sums());
    Rule::new("integer-bias", [sums, Pattern::pointwise()], add_to_sums).quiet()
}

fn add_to_sums([product, add]: [NodeRef<'_>; 2]) -> Outcome {
    let (mut sums, chain) = (computation(product)?, computation(add)?.post_ops);
    let [step] = chain.as_slice() else { return Err(Miss::Unrelated) };
    let Some((Binary::Add, Term::Tensor(addend))) = step.applied_to_previous() else {
        return Err(Miss::Unrelated);
    };
    let is_exact = problem(add)?.computes_in_integers() && addend.dtype() == DType::S32;
    let reads_sums = Value::read_by(&source(add)?) == Some(product.value()) && add.desc() == product.desc();
    let channels = Channels::of(&sums);
    Miss::unless(is_exact && reads_sums && channels.is_only_axis(addend.dims(), channels.axis_from_end))?;
    let values = addend.as_constant().ok_or(Miss::Unrelated)?.to_vec::<i32>()?;
    let (_, _, bias @ None) = parts(&mut sums.op)? else { return Err(Miss::Unrelated) };
    *bias = Some(Tensor::new(&[channels.count], &channels.broadcast(&values))?.into());
    Ok(Patch::replace(add, Node::compute(product.name(), sums)?).absorbing(product))
}

fn scaled(mut computation: Computation) -> Result<Computation, Miss> {
    Miss::unless(computation.op.is_integer_product())?;
    let channels = Channels::of(&computation);
    let factors = match take_first_step(&mut computation, channels)? {
        (Binary::Mul, factors) => factors,
        (Binary::Div, divisors) => divisors.iter().map(|divisor| divisor.recip()).collect(),
        _ => return Err(Miss::Unrelated),
    };
    let axis_from_end = if matches!(computation.op, Op::Conv(_)) { 4 } else { 1 };
    let (src, weights, bias) = parts(&mut computation.op)?;
    let scales = match weights.scale() {
        Param::Fixed(scale) => channels.broadcast(&[*scale]),
        Param::Tensor(scales) => channels.values(scales, axis_from_end)?,
    };
    // A plain integer bias is scaled with the sums.
    let bias = bias.as_mut().filter(|bias| !bias.is_plain_integer());
    let addends = channels.bias(bias.as_deref())?;
    // A kernel multiplies by the source's scale too, so both the weights' scale and that product must be safe.
    for src_scale in [1.0, src.scale().fixed().map_or(1.0, f64::from)] {
        let affine = |at: usize| [src_scale * f64::from(scales[at]), addends[at].into()];
        Miss::unless((0..channels.count).all(|at| can_fold_factor(affine(at), factors[at].into())))?;
    }
    let times_factors = |values: &[f32]| values.iter().zip(&factors).map(|(a, b)| a * b).collect::<Vec<_>>();
    if let Some(bias) = bias {
        *bias = Tensor::new(&[channels.count], &times_factors(&addends))?.into();
    }
    let scales = times_factors(&scales);
    let mut dims = vec![1; weights.desc.rank()];
    dims[weights.desc.rank() - axis_from_end] = channels.count;
    let scale = Operand::constant(Tensor::new(&dims, &scales)?).into();
    weights.quantization = Some(Quantization { scale, zero_point: weights.zero_point().clone() });
    computation.fix_uniform_params();
    Ok(computation)
}

fn biased(mut computation: Computation) -> Result<Computation, Miss> {
    let channels = Channels::of(&computation);
    let addends = match take_first_step(&mut computation, channels)? {
        (Binary::Add, addends) => addends,
        (Binary::Sub, subtrahends) => subtrahends.iter().map(|value| -value).collect(),
        _ => return Err(Miss::Unrelated),
    };
    let (_, _, bias) = parts(&mut computation.op)?;
    Miss::unless(!bias.as_ref().is_some_and(Operand::is_plain_integer))?;
    let old = channels.bias(bias.as_ref())?;
    Miss::unless(can_fold_addends(old.iter().zip(&addends).map(|(&a, &b)| [a.into(), b.into()])))?;
    let sums: Vec<_> = old.iter().zip(addends).map(|(old, addend)| old + addend).collect();
    *bias = Some(Tensor::new(&[channels.count], &sums)?.into());
    Ok(computation)
}

/// Removes a first step of the form `product (function) constant`, and gives the constant for each channel.
fn take_first_step(computation: &mut Computation, channels: Channels) -> Result<(Binary, Vec<f32>), Miss> {
    let (function, constant) =
        computation.post_ops.first().and_then(PostOp::applied_to_previous).ok_or(Miss::Unrelated)?;
    let values = match constant {
        Term::Scalar(value) => channels.broadcast(&[*value]),
        Term::Tensor(operand) => channels.values(operand, channels.axis_from_end)?,
        _ => return Err(Miss::Unrelated),
    };
    computation.post_ops.remove(0);
    for term in computation.post_ops.iter_mut().flat_map(PostOp::terms_mut) {
        if let Term::Earlier(steps) = term {
            // The fold is impossible if a later step reads the product's value from before this step.
            *steps = steps.checked_sub(1).ok_or(Miss::Unrelated)?;
        }
    }
    Ok((function, values))
}

/// The output channels of a product.
#[derive(Clone, Copy)]
struct Channels {
    count: usize,
    /// Their axis in the result, where the last is 1.
    axis_from_end: usize,
}

impl Channels {
    fn of(product: &Computation) -> Self {
        let (dims, axis_from_end) =
            (product.dst.dims(), if matches!(product.op, Op::Conv(_)) { 3 } else { 1 });
        Self { count: dims[dims.len() - axis_from_end], axis_from_end }
    }

    /// Whether `dims` has length 1 along every axis but the given one.
    fn is_only_axis(self, dims: &[usize], axis_from_end: usize) -> bool {
        self.count > 0 && dims.iter().rev().zip(1..).all(|(&dim, back)| dim == 1 || back == axis_from_end)
    }

    /// A constant's value for each channel, if it varies only along their axis.
    fn values(self, operand: &Operand, axis_from_end: usize) -> Result<Vec<f32>, Miss> {
        Miss::unless(self.is_only_axis(operand.dims(), axis_from_end))?;
        Ok(self.broadcast(&real_values(operand).ok_or(Miss::Unrelated)?))
    }

    /// The real bias of each channel, which is 0 if there is none.
    fn bias(self, bias: Option<&Operand>) -> Result<Vec<f32>, Miss> {
        bias.map_or_else(|| Ok(vec![0.0; self.count]), |bias| self.values(bias, 1))
    }

    /// Repeats a single value for every channel. A value for each channel is kept as it is.
    fn broadcast<T: Copy>(self, values: &[T]) -> Vec<T> {
        values.iter().copied().cycle().take(self.count).collect()
    }
}

pub(super) fn parts(op: &mut Op) -> Result<(&mut Operand, &mut Operand, &mut Option<Operand>), Miss> {
    op.product_mut().ok_or(Miss::Unrelated)
}
