//! Merges linear layers that read the same source, such as attention's Q, K and V projections, into one wider product.
//!
//! Each keeps its own roundings. They differ only in scales and offsets, which the wide product holds for each column.

use std::sync::Arc;

use super::folding::{can_fold_addends, can_fold_factor};
use super::inspect::real_values;
use crate::error::Result;
use crate::fuse::{Miss, Pattern, Rule};
use crate::graph::{Computation, Node, NodeRef, Patch, Provenance, Value, ViewOp};
use crate::op::{Binary, MatMul, Op, Operand, Param, PostOp, Quantization, Term, Unary};
use crate::tensor::{DType, Identity, Memo, Quant, Tensor, TensorDesc};

/// The `[factor, offset]` of `factor * x + offset`, for each column.
type Affine = Vec<[f64; 2]>;

/// An integer product with constant weights whose chain is only roundings, scales and offsets.
struct Projection<'g> {
    node: NodeRef<'g>,
    src: Operand,
    /// `[K, N]`.
    weights: Tensor,
    zero_point: i32,
    /// The first stage holds the weights' scales and the bias. Each later one follows a rounding to whole numbers.
    stages: Vec<Affine>,
    /// For each of those roundings, the type at whose range it saturates.
    roundings: Vec<DType>,
}

/// Matches the shared source, and merges one group of its readers at a time.
pub(in crate::fuse) fn merge_projections() -> Rule {
    let rule = Rule::new("merge-projections", [Pattern::new(|node| node.readers().len() > 1)], |[source]| {
        let mut candidates: Vec<_> =
            source.readers().filter_map(|node| Projection::of(node, source)).collect();
        while let Some(first) = candidates.first().map(Projection::key) {
            let group: Vec<_> = candidates.extract_if(.., |each| each.key() == first).collect();
            if group.len() > 1 {
                return Ok(merge(&group)?);
            }
        }
        Err(Miss::Unrelated)
    });
    rule.quiet()
}

fn merge(group: &[Projection<'_>]) -> Result<Patch> {
    let (nodes, weights) = (Vec::from_iter(group.iter().map(|each| each.node)), joined_weights(group)?);
    let wide = Node::compute(nodes[0].name(), wide_product(group, Tensor::clone(&weights))?)?;
    replace_by_slices(&nodes, wide, weights)
}

/// Adds the wide product, which has these `weights`, and replaces each projection by a slice of its columns.
pub(super) fn replace_by_slices(nodes: &[NodeRef<'_>], wide: Node, weights: Arc<Tensor>) -> Result<Patch> {
    let (mut patch, axis, mut start) = (Patch::empty(), wide.dims().len() - 1, 0);
    for &node in nodes {
        let slice = ViewOp::Slice { axis, start, len: node.dims()[axis], step: 1 };
        patch = patch.replacing(node, Node::view(node.name(), slice, nodes[0].next_value(), wide.desc())?);
        start += node.dims()[axis];
    }
    Ok(patch.adding(wide, Provenance::Concatenated(nodes.iter().map(|node| node.value()).collect(), weights)))
}

impl<'g> Projection<'g> {
    /// Projections can merge if their keys are equal.
    fn key(&self) -> (Operand, i32, [DType; 2], Vec<DType>) {
        (self.src.clone(), self.zero_point, [self.weights.dtype(), self.node.dtype()], self.roundings.clone())
    }

    /// The node as a projection of `source`. An output is left alone, since it writes straight to the caller's memory.
    fn of(node: NodeRef<'g>, source: NodeRef<'_>) -> Option<Self> {
        if !node.problem()?.op().is_integer_product()
            || node.desc().is_empty()
            || node.is_output()
            || node.is_concatenation()
        {
            return None;
        }
        let Computation { op: Op::MatMul(MatMul { src, weights, bias }), post_ops, dst } =
            node.computation()?
        else {
            return None;
        };
        let [(1..), columns] = *weights.dims() else { return None };
        let has_constant_params = src.params().any(|param| param.as_constant().is_some());
        let has_integer_bias = bias.as_ref().is_some_and(Operand::is_plain_integer);
        if Value::read_by(&src) != Some(source.value()) || has_constant_params || has_integer_bias {
            return None;
        }
        let scales = match weights.scale() {
            Param::Fixed(scale) => Term::Scalar(*scale),
            Param::Tensor(scales) => Term::Tensor(scales.clone()),
        };
        let mut projection = Self {
            node,
            src,
            weights: weights.as_constant()?.clone(),
            zero_point: weights.zero_point().fixed()?,
            stages: vec![vec![[1.0, 0.0]; columns]],
            roundings: Vec::new(),
        };
        projection.fold(Binary::Mul, &scales)?;
        projection.fold(Binary::Add, &bias.map_or(Term::Scalar(0.0), Term::from))?;
        for post_op in &post_ops {
            match (post_op, post_op.applied_to_previous()) {
                (PostOp::Unary(Unary::Requantize(dtype, quant), Term::Previous), _) => {
                    projection.round(*dtype, *quant)
                }
                (_, step) => step.and_then(|(function, constant)| projection.fold(function, constant)),
            }?;
        }
        if !dst.dtype().is_float() {
            let quant = dst.quantization.as_ref().and(dst.fixed_quant())?;
            projection.round(dst.dtype(), quant)?;
            projection.quantize(quant.scale, quant.zero_point)?;
        }
        Some(projection)
    }

    /// Folds in a step of the model whose right side is a constant for each column, if that is safe.
    fn fold(&mut self, function: Binary, right: &Term) -> Option<()> {
        let values = match right {
            Term::Scalar(value) => vec![*value],
            Term::Tensor(operand) if operand.dims().iter().rev().skip(1).all(|&dim| dim == 1) => {
                real_values(operand)?
            }
            _ => return None,
        };
        let steps = values.into_iter().map(f64::from).map(|value| match function {
            Binary::Add => Some([1.0, value]),
            Binary::Sub => Some([1.0, -value]),
            Binary::Mul => Some([value, 0.0]),
            Binary::Div => Some([value.recip(), 0.0]),
            _ => None,
        });
        self.compose(&steps.collect::<Option<Vec<_>>>()?)
    }

    /// Follows the last stage with `steps`: one for each column, or one for all.
    fn compose(&mut self, steps: &[[f64; 2]]) -> Option<()> {
        let stage = self.stages.last_mut()?;
        let columns = || stage.iter().zip(steps.iter().cycle());
        let is_safe = columns().all(|(&old, &[factor, _])| can_fold_factor(old, factor))
            && can_fold_addends(columns().map(|([_, old], [factor, offset])| [old * factor, *offset]));
        *stage = columns().map(|([a, b], [factor, offset])| [a * factor, b * factor + offset]).collect();
        is_safe.then_some(())
    }

    /// Follows the last stage with `x / scale + zero_point`. The zero point is exact, so it may cancel an offset.
    fn quantize(&mut self, scale: f32, zero_point: i32) -> Option<()> {
        self.fold(Binary::Div, &scale.into())?;
        self.stages.last_mut()?.iter_mut().for_each(|[_, offset]| *offset += f64::from(zero_point));
        Some(())
    }

    /// Adds a quantize and a dequantize, as a rounding between two stages.
    ///
    /// The zero point is added before the rounding, where an odd one would send ties to the odd side. Such columns are
    /// negated and shifted within the type's range, which makes the zero point even.
    fn round(&mut self, dtype: DType, Quant { scale, zero_point }: Quant) -> Option<()> {
        let ends = if dtype == DType::S8 { -1 } else { 255 };
        let (scale, shift) =
            if zero_point % 2 == 0 { (scale, zero_point) } else { (-scale, ends - zero_point) };
        // A shift far above the zero point would lose precision. A run-time scale may give NaN, which must become the
        // zero point.
        if shift.abs() > 2 * zero_point.abs() || self.src.scale().fixed().is_none() {
            return None;
        }
        self.quantize(scale, shift)?;
        self.stages.push(vec![[scale.into(), -f64::from(shift) * f64::from(scale)]; self.weights.dims()[1]]);
        self.roundings.push(dtype);
        Some(())
    }
}

/// Concatenates the weights' columns. The result is cached, so that plans of one model for several shapes get the same
/// tensor and share its packed form.
fn joined_weights(group: &[Projection<'_>]) -> Result<Arc<Tensor>> {
    static JOINED: Memo<Vec<Identity>, Tensor> = Memo::new();
    JOINED.get_or_make(group.iter().map(|each| each.weights.identity()).collect(), || {
        let parts = group.iter().map(|each| each.weights.to_row_major()).collect::<Result<Vec<_>>>()?;
        let (depth, columns) = (parts[0].dims()[0], parts.iter().map(|part| part.dims()[1]).sum());
        let mut weights = Tensor::zeros(TensorDesc::new(parts[0].dtype(), &[depth, columns])?)?;
        for (index, mut row) in weights.bytes_mut().chunks_mut(columns).enumerate() {
            for part in &parts {
                let (own, rest) = row.split_at_mut(part.dims()[1]);
                own.copy_from_slice(&part.bytes()[index * own.len()..][..own.len()]);
                row = rest;
            }
        }
        Ok(weights)
    })
}

/// One product that computes all of the group, with a table of factors and a table of offsets for each stage.
fn wide_product(group: &[Projection<'_>], weights: Tensor) -> Result<Computation> {
    let (first, columns) = (&group[0], weights.dims()[1]);
    let table = |stage: usize, which: usize, dims: &[usize]| {
        let values = group.iter().flat_map(|each| &each.stages[stage]).map(|column| column[which]);
        Tensor::from_values(TensorDesc::new(DType::F32, dims)?, values)
    };
    let mut post_ops = Vec::new();
    for (stage, &dtype) in (1..).zip(&first.roundings) {
        post_ops.push(Unary::Requantize(dtype, Quant::IDENTITY).into());
        for (which, function) in [Binary::Mul, Binary::Add].into_iter().enumerate() {
            post_ops
                .push(PostOp::Binary(function, [Term::Previous, table(stage, which, &[columns])?.into()]));
        }
    }
    let quantization =
        Quantization { scale: table(0, 0, &[1, columns])?.into(), zero_point: first.zero_point.into() };
    let weights = Operand::constant(weights).quantized(quantization);
    let matmul = MatMul { src: first.src.clone(), weights, bias: Some(table(0, 1, &[columns])?.into()) };
    let dst = Operand::new(TensorDesc::new(first.node.dtype(), &matmul.result_dims()?)?);
    let dst = if first.node.dtype().is_float() { dst } else { dst.quantized(Quant::IDENTITY) };
    Ok(Computation::new(Op::MatMul(matmul), post_ops, dst))
}
