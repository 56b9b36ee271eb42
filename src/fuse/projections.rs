//! Linear layers that read the same source become one wider product, which their readers slice.
//!
//! Each keeps its own roundings. What differs between them is scales and offsets, and those can differ by column.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::Fused;
use super::rules::folding::{can_fold_addends, can_fold_factor};
use super::rules::real_values;
use crate::error::Result;
use crate::graph::{Builder, Computation, Node, NodeKind, Value};
use crate::op::{Binary, MatMul, Op, Operand, Param, PostOp, Quantization, Term, Unary};
use crate::tensor::{DType, Identity, Memo, Quant, Tensor, TensorDesc};

/// `factor * x + offset`, for each column.
type Affine = Vec<[f64; 2]>;

/// An integer product with constant weights whose chain is only roundings, scales and offsets.
struct Projection {
    value: Value,
    src: Operand,
    /// `[K, N]`.
    weights: Tensor,
    zero_point: i32,
    /// The first is the weights' scales and the bias. Each other follows a rounding to whole numbers.
    stages: Vec<Affine>,
    /// The types whose ranges those roundings saturate at.
    roundings: Vec<DType>,
    dtype: DType,
}

pub(super) fn merge(fused: &mut Fused) -> Result<()> {
    let graph = &fused.graph;
    let (mut builder, mut origins, mut moved) = (Builder::new(), Vec::new(), HashMap::new());
    let groups = groups(fused);
    if groups.is_empty() {
        return Ok(());
    }
    for (value, node) in graph.nodes() {
        if let Some(group) = groups.get(&value) {
            let weights = joined_weights(group)?;
            let mut computation = side_by_side(group, Tensor::clone(&weights))?;
            fused.joined_weights.push(weights);
            computation.for_each_read(|read| {
                if let Some(old) = Value::read_by(read) {
                    read.source = Value::operand(moved[&old], read.desc).source;
                }
            });
            let whole =
                builder.name(node.name()).compute(computation.op, computation.post_ops, computation.dst)?;
            origins.push(fused.origin(value).clone());
            let (axis, mut start) = (node.desc().rank() - 1, 0);
            for member in group.iter().map(|member| member.value) {
                let columns = graph[member].dims()[axis];
                let part = builder.name(graph[member].name()).slice(whole, axis, start, columns, 1)?;
                origins.push(fused.origins[member.index()].clone());
                fused.parts.entry(whole).or_default().push(part);
                moved.insert(member, part);
                start += columns;
            }
        } else if !moved.contains_key(&value) {
            let copy = match node.kind() {
                NodeKind::Input => builder.input(node.name(), node.dtype(), node.dims())?,
                _ => builder.copy(node, node.inputs().iter().map(|input| moved[input]).collect()),
            };
            origins.push(fused.origin(value).clone());
            moved.insert(value, copy);
        }
    }
    graph.outputs().iter().try_for_each(|port| builder.output(&port.name, moved[&port.value]))?;
    (fused.graph, fused.origins) = (builder.finish()?, origins);
    Ok(())
}

/// The projections that can be one, by the first of each group. An output is left to write its own memory.
fn groups(Fused { graph, .. }: &Fused) -> HashMap<Value, Vec<Projection>> {
    let mut by_inputs = BTreeMap::<_, Vec<_>>::new();
    let mut is_output = vec![false; graph.nodes().len()];
    graph.outputs().iter().for_each(|port| is_output[port.value.index()] = true);
    for (value, problem) in graph.problems() {
        if matches!(problem.op(), Op::MatMul(_)) && !is_output[value.index()] {
            by_inputs.entry(graph[value].inputs()).or_default().push(value);
        }
    }
    let mut alike = HashMap::<_, Vec<_>>::new();
    let sharing = by_inputs.into_values().filter(|values| values.len() > 1).flatten();
    for each in sharing.filter_map(|value| Projection::of(value, &graph[value])) {
        let types = [each.weights.dtype(), each.dtype];
        alike
            .entry((format!("{:?}", each.src), each.zero_point, types, each.roundings.clone()))
            .or_default()
            .push(each);
    }
    alike.into_values().filter(|group| group.len() > 1).map(|group| (group[0].value, group)).collect()
}

impl Projection {
    fn of(value: Value, node: &Node) -> Option<Self> {
        node.problem()
            .filter(|problem| problem.op().is_integer_product() && !problem.dst().desc.is_empty())?;
        let Computation { op: Op::MatMul(MatMul { src, weights, bias }), post_ops, dst } =
            node.computation()?
        else {
            return None;
        };
        let [(1..), columns] = *weights.dims() else { return None };
        let is_known = |operand: &Operand| operand.as_constant().is_some();
        if is_known(&src)
            || src.params().any(is_known)
            || bias.as_ref().is_some_and(Operand::is_plain_integer)
        {
            return None;
        }
        let scales = match weights.scale() {
            Param::Fixed(scale) => Term::Scalar(*scale),
            Param::Tensor(scales) => Term::Tensor(scales.clone()),
        };
        let mut projection = Self {
            value,
            src,
            weights: weights.as_constant()?.clone(),
            zero_point: weights.zero_point().fixed()?,
            stages: vec![vec![[1.0, 0.0]; columns]],
            roundings: Vec::new(),
            dtype: dst.dtype(),
        };
        projection.fold(Binary::Mul, &scales)?;
        projection.fold(Binary::Add, &bias.map_or(Term::Scalar(0.0), Term::from))?;
        for post_op in &post_ops {
            match post_op {
                PostOp::Unary(Unary::Requantize(dtype, quant), Term::Previous) => {
                    projection.round(*dtype, *quant)?
                }
                PostOp::Binary(function, [Term::Previous, constant])
                | PostOp::Binary(function @ (Binary::Add | Binary::Mul), [constant, Term::Previous]) => {
                    projection.fold(*function, constant)?;
                }
                _ => return None,
            }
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

    /// Adds a quantize and a dequantize.
    ///
    /// Adding an odd zero point before rounding would send ties to the odd side, so such columns are mirrored within
    /// the type's range, where the zero point is even.
    fn round(&mut self, dtype: DType, Quant { scale, zero_point }: Quant) -> Option<()> {
        let ends = if dtype == DType::S8 { -1 } else { 255 };
        let (scale, shift) =
            if zero_point % 2 == 0 { (scale, zero_point) } else { (-scale, ends - zero_point) };
        // A much larger shift would cost bits, and a scale that comes with the run may bring a NaN.
        if shift.abs() > 2 * zero_point.abs() || self.src.scale().fixed().is_none() {
            return None;
        }
        self.quantize(scale, shift)?;
        self.stages.push(vec![[scale.into(), -f64::from(shift) * f64::from(scale)]; self.weights.dims()[1]]);
        self.roundings.push(dtype);
        Some(())
    }
}

/// Graphs of one model get the same tensor, so that their plans can share what they pack.
fn joined_weights(group: &[Projection]) -> Result<Arc<Tensor>> {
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

fn side_by_side(group: &[Projection], weights: Tensor) -> Result<Computation> {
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
    let dst = Operand::new(TensorDesc::new(first.dtype, &matmul.result_dims()?)?);
    let dst = if first.dtype.is_float() { dst } else { dst.quantized(Quant::IDENTITY) };
    Ok(Computation::new(Op::MatMul(matmul), post_ops, dst))
}
