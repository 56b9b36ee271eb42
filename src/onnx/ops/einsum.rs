//! `Einsum`, as transposes, sums and matrix products. Operands are contracted from left to right.

use std::collections::BTreeMap;

use super::arithmetic::combine;
use super::index::pick;
use super::reduce::over;
use super::shape::without_axes;
use crate::error::{Result, ensure, error, supported};
use crate::graph::Value;
use crate::onnx::node::Node;
use crate::onnx::proto::AttributeKind;
use crate::op::{Binary, Reduction};

/// What names an axis. The order is that of a result whose subscripts are implied.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    /// An axis of the ellipsis, counted as a negative index into it.
    Broadcast(isize),
    Letter(char),
}

/// A value with a label for each axis.
struct Factor {
    value: Value,
    labels: Vec<Label>,
}

pub(super) fn einsum(node: &mut Node) -> Result<Value> {
    let operands = node.all_operands()?;
    node.check_same_type(operands.iter().copied())?;
    let equation = node.attribute("equation", AttributeKind::String)?.map_or(&[][..], |each| &each.string);
    let equation = String::from_utf8_lossy(equation).replace(' ', "");
    let ranks: Vec<_> = operands.iter().map(|&operand| node.rank(operand)).collect();
    let (inputs, output) = parse(&equation, &ranks)
        .ok_or_else(|| error!(Invalid, "the equation {equation:?} does not fit its operands"))?;

    let (mut lengths, mut last_reader) = (BTreeMap::new(), BTreeMap::new());
    for (position, (labels, &operand)) in inputs.iter().zip(&operands).enumerate() {
        for (&label, own) in labels.iter().zip(node.dims(operand)) {
            let length = lengths.entry(label).or_insert(1);
            ensure!(
                own == *length || own == 1 || *length == 1,
                "one label has the lengths {length} and {own}"
            );
            *length = if own == 1 { *length } else { own };
            last_reader.insert(label, position);
        }
    }
    let mut product: Option<Factor> = None;
    for (position, (labels, value)) in inputs.into_iter().zip(operands).enumerate() {
        let is_needed = |label: &Label| output.contains(label) || last_reader[label] > position;
        let next = Factor { value, labels }.with_distinct_labels(node, &lengths)?;
        product = Some(match product {
            None => next.summed_except(node, is_needed)?,
            Some(left) => left.times(node, next, is_needed)?,
        });
    }
    product.expect("there is at least one operand").arranged(node, &output)
}

/// The labels of each operand and of the result.
fn parse(equation: &str, ranks: &[usize]) -> Option<(Vec<Vec<Label>>, Vec<Label>)> {
    let labels = |subscripts: &str, ellipsis_axes: usize| {
        let (before, after, axes) =
            subscripts.split_once("...").map_or((subscripts, "", 0), |(a, b)| (a, b, ellipsis_axes));
        let letters = |text: &str| Vec::from_iter(text.chars().map(Label::Letter));
        let ellipsis = (-(axes as isize)..0).map(Label::Broadcast).collect();
        let is_valid = before.chars().chain(after.chars()).all(|each| each.is_ascii_alphabetic());
        is_valid.then(|| [letters(before), ellipsis, letters(after)].concat())
    };
    let (left, right) =
        equation.split_once("->").map_or((equation, None), |(left, right)| (left, Some(right)));
    let operand = |(subscripts, &rank): (&str, &usize)| {
        labels(subscripts, (rank + "...".len()).saturating_sub(subscripts.len()))
            .filter(|labels| labels.len() == rank)
    };
    let inputs = left.split(',').zip(ranks).map(operand).collect::<Option<Vec<_>>>()?;
    let mut counts = BTreeMap::<Label, usize>::new();
    inputs.iter().flatten().for_each(|&label| *counts.entry(label).or_default() += 1);
    let is_broadcast = |label: &Label| matches!(label, Label::Broadcast(_));
    let output = match right {
        Some(subscripts) => labels(subscripts, counts.keys().filter(|label| is_broadcast(label)).count())?,
        None => counts.keys().copied().filter(|label| is_broadcast(label) || counts[label] == 1).collect(),
    };
    let is_valid =
        left.split(',').count() == ranks.len() && output.iter().all(|label| counts.remove(label).is_some());
    is_valid.then_some((inputs, output))
}

impl Factor {
    fn axis(&self, label: &Label) -> Option<usize> {
        self.labels.iter().position(|own| own == label)
    }

    fn labels_where(&self, test: impl Fn(&Label) -> bool) -> Vec<Label> {
        self.labels.iter().copied().filter(test).collect()
    }

    /// The value with its axes in the order of `labels`, which lists each of its own.
    fn arranged(&self, node: &mut Node, labels: &[Label]) -> Result<Value> {
        node.graph.transpose(self.value, &Vec::from_iter(labels.iter().filter_map(|label| self.axis(label))))
    }

    fn without_axes(self, node: &mut Node, axes: &[usize]) -> Result<Self> {
        let kept = self.labels.into_iter().enumerate().filter(|(axis, _)| !axes.contains(axis));
        Ok(Self {
            value: without_axes(node, self.value, axes)?,
            labels: kept.map(|(_, label)| label).collect(),
        })
    }

    /// Drops the axes that are broadcast, and takes the diagonal of those that share a label.
    fn with_distinct_labels(self, node: &mut Node, lengths: &BTreeMap<Label, usize>) -> Result<Self> {
        let dims = node.dims(self.value);
        let broadcast =
            Vec::from_iter((0..dims.len()).filter(|&axis| dims[axis] != lengths[&self.labels[axis]]));
        let mut factor = self.without_axes(node, &broadcast)?;
        while let Some(second) =
            (0..factor.labels.len()).find(|&axis| factor.axis(&factor.labels[axis]) != Some(axis))
        {
            let label = factor.labels[second];
            let (first, length) = (factor.axis(&label).unwrap_or(second), lengths[&label]);
            let others =
                Vec::from_iter((0..factor.labels.len()).filter(|axis| ![first, second].contains(axis)));
            let labels = Vec::from_iter(others.iter().map(|&axis| factor.labels[axis]).chain([label]));
            let pair_last = node.graph.transpose(factor.value, &[&others[..], &[first, second]].concat())?;
            let dims = [&node.dims(pair_last)[..others.len()], &[length * length]].concat();
            let squares = node.graph.reshape(pair_last, &dims)?;
            let diagonal = Vec::from_iter((0..length).map(|at| (at * (length + 1)) as i64));
            factor = Self { value: pick(node, squares, others.len(), &diagonal)?, labels };
        }
        Ok(factor)
    }

    fn summed_except(self, node: &mut Node, is_kept: impl Fn(&Label) -> bool) -> Result<Self> {
        let axes = Vec::from_iter((0..self.labels.len()).filter(|&axis| !is_kept(&self.labels[axis])));
        Self { value: over(node, Reduction::Sum, self.value, &axes)?, ..self }.without_axes(node, &axes)
    }

    /// The product, summed over every label that is not needed later.
    fn times(self, node: &mut Node, right: Self, is_needed: impl Fn(&Label) -> bool) -> Result<Self> {
        let left = self.summed_except(node, |label| is_needed(label) || right.axis(label).is_some())?;
        let right = right.summed_except(node, |label| is_needed(label) || left.axis(label).is_some())?;
        let batch = left.labels_where(|label| is_needed(label) && right.axis(label).is_some());
        let depth = left.labels_where(|label| !is_needed(label));
        let rows = left.labels_where(|label| right.axis(label).is_none());
        let columns = right.labels_where(|label| left.axis(label).is_none());

        let dims = |factor: &Self, labels: &[Label]| {
            Vec::from_iter(
                labels.iter().filter_map(|label| Some(node.dims(factor.value)[factor.axis(label)?])),
            )
        };
        let (batch_dims, row_dims, column_dims) =
            (dims(&left, &batch), dims(&left, &rows), dims(&right, &columns));
        let [m, k, n] = [&row_dims, &dims(&left, &depth), &column_dims].map(|dims| dims.iter().product());
        let a = left.arranged(node, &[&batch[..], &rows, &depth].concat())?;
        let b = right.arranged(node, &[&batch[..], &depth, &columns].concat())?;
        let a = node.graph.reshape(a, &[&batch_dims[..], &[m, k]].concat())?;
        let b = node.graph.reshape(b, &[&batch_dims[..], &[k, n]].concat())?;
        let product = if depth.is_empty() {
            combine(node, Binary::Mul, a, b)?
        } else {
            supported!(node.dtype(a).is_float(), "contracting {} is not supported", node.dtype(a));
            node.graph.matmul(a, b, None)?
        };
        let value = node.graph.reshape(product, &[batch_dims, row_dims, column_dims].concat())?;
        Ok(Self { value, labels: [batch, rows, columns].concat() })
    }
}
