//! Graphs whose lengths are variables, so that another shape needs no new import and no new fusion.
//!
//! A symbolic graph is made from two *samples*: the same graph at two sets of input shapes. A length that is equal in
//! both is fixed. Any other is a variable, which its pair of sample values identifies.

use rayon::prelude::*;

use super::network::{Graph, Port};
use super::node::{Node, NodeKind, Value};
use super::view::ViewOp;
use crate::op::{Operand, Source};
use crate::tensor::{Tensor, TensorDesc};

/// Binding fewer nodes than this is not worth waking another thread.
const NODES_OF_A_THREAD: usize = 12;

/// The variables that a model's symbolic graphs share, each with its two sample values.
#[derive(Default)]
pub(crate) struct Variables {
    lengths: Vec<[usize; 2]>,
    tensors: Vec<[Tensor; 2]>,
}

/// The values of the variables for one set of input shapes, as far as they are known.
#[derive(Clone)]
pub(crate) struct Assignment {
    lengths: Vec<Option<usize>>,
    tensors: Vec<Option<Tensor>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Length {
    Fixed(usize),
    Variable(usize),
    /// A number times one or two variables. Fusion makes these when it merges axes.
    Product(usize, usize, Option<usize>),
}

/// A tensor that is known before a run, but whose elements may depend on the input shapes.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Known {
    Fixed(Tensor),
    Variable(usize),
}

impl Variables {
    /// The length that has these sample values. It is a new variable if no other has them.
    pub fn length(&mut self, samples: [usize; 2]) -> Length {
        if samples[0] == samples[1] {
            return Length::Fixed(samples[0]);
        }
        Length::Variable(position_or_push(&mut self.lengths, samples))
    }

    /// As [`length`](Self::length), for a tensor.
    pub fn tensor(&mut self, samples: [&Tensor; 2]) -> Known {
        if samples[0] == samples[1] {
            return Known::Fixed(samples[0].clone());
        }
        Known::Variable(position_or_push(&mut self.tensors, samples.map(Tensor::clone)))
    }

    /// The length that has these sample values, if the existing variables can express it.
    pub fn express(&self, samples: [usize; 2]) -> Option<Length> {
        if samples[0] == samples[1] {
            return Some(Length::Fixed(samples[0]));
        }
        if let Some(variable) = self.lengths.iter().position(|each| *each == samples) {
            return Some(Length::Variable(variable));
        }
        let all = 0..self.lengths.len();
        let pairs = all.clone().flat_map(|x| all.clone().map(move |y| (x, Some(y))));
        all.clone().map(|x| (x, None)).chain(pairs).find_map(|(x, y)| {
            let product = [0, 1].map(|at| self.lengths[x][at] * y.map_or(1, |y| self.lengths[y][at]));
            let factor = samples[0].checked_div(product[0])?;
            (product.map(|each| each * factor) == samples).then_some(Length::Product(factor, x, y))
        })
    }

    pub fn count(&self) -> usize {
        self.lengths.len() + self.tensors.len()
    }

    pub fn unassigned(&self) -> Assignment {
        Assignment { lengths: vec![None; self.lengths.len()], tensors: vec![None; self.tensors.len()] }
    }
}

fn position_or_push<T: PartialEq>(items: &mut Vec<T>, item: T) -> usize {
    items.iter().position(|each| *each == item).unwrap_or_else(|| {
        items.push(item);
        items.len() - 1
    })
}

impl Assignment {
    pub fn length(&self, length: Length) -> Option<usize> {
        match length {
            Length::Fixed(value) => Some(value),
            Length::Variable(x) => self.lengths[x],
            Length::Product(factor, x, y) => {
                factor.checked_mul(self.lengths[x]?)?.checked_mul(y.map_or(Some(1), |y| self.lengths[y])?)
            }
        }
    }

    pub fn tensor<'a>(&'a self, known: &'a Known) -> Option<&'a Tensor> {
        match known {
            Known::Fixed(tensor) => Some(tensor),
            Known::Variable(x) => self.tensors[*x].as_ref(),
        }
    }

    /// Whether each length has its value. A variable that has none yet is given it.
    pub fn unify(&mut self, lengths: &[Length], values: &[usize]) -> bool {
        let unify = |(&length, &value): (&Length, &usize)| match length {
            // Fusion assumes that a length which varies is not 0.
            Length::Variable(x) => value > 0 && *self.lengths[x].get_or_insert(value) == value,
            _ => self.length(length) == Some(value),
        };
        lengths.len() == values.len() && lengths.iter().zip(values).all(unify)
    }

    /// Takes the values that only `other` has, and says whether the two agree on the rest.
    pub fn merge(&mut self, other: Self) -> bool {
        fn merge<T: PartialEq>(own: &mut [Option<T>], other: Vec<Option<T>>) -> bool {
            own.iter_mut().zip(other).all(|pair| match pair {
                (Some(own), Some(other)) => *own == other,
                (own, other) => {
                    *own = own.take().or(other);
                    true
                }
            })
        }
        merge(&mut self.lengths, other.lengths) && merge(&mut self.tensors, other.tensors)
    }

    fn unify_tensor(&mut self, known: &Known, value: &Tensor) -> bool {
        match known {
            Known::Fixed(tensor) => tensor == value,
            Known::Variable(x) => self.tensors[*x].get_or_insert_with(|| value.clone()) == value,
        }
    }
}

/// What of one node may vary.
struct SymbolicNode {
    /// The shape of its value, and for a slice then its start.
    lengths: Vec<Length>,
    constant: Option<Known>,
}

pub(crate) struct SymbolicGraph {
    sample: Graph,
    nodes: Vec<SymbolicNode>,
}

impl SymbolicGraph {
    /// Gives `None` unless the samples differ only in their lengths and their constant nodes. `length` says what a
    /// pair of sample values stands for.
    pub fn new(
        [sample, other]: [Graph; 2],
        variables: &mut Variables,
        mut length: impl FnMut(&mut Variables, [usize; 2]) -> Option<Length>,
    ) -> Option<Self> {
        let symbolic = |(a, b): (&Node, &Node)| {
            let lengths = lengths_of(a).into_iter().zip(lengths_of(b));
            Some(SymbolicNode {
                lengths: lengths.map(|pair| length(variables, pair.into())).collect::<Option<_>>()?,
                constant: a.as_constant().zip(b.as_constant()).map(|pair| variables.tensor(pair.into())),
            })
        };
        let nodes = sample.nodes.iter().zip(&other.nodes).map(symbolic).collect::<Option<_>>()?;
        let graph = Self { sample, nodes };
        let mut second = Assignment {
            lengths: variables.lengths.iter().map(|samples| Some(samples[1])).collect(),
            tensors: variables.tensors.iter().map(|samples| Some(samples[1].clone())).collect(),
        };
        (graph.sample.nodes.len() == other.nodes.len() && graph.unify(&other, &mut second)).then_some(graph)
    }

    /// Whether `graph` is this one under the assignment, which it extends.
    pub fn unify(&self, graph: &Graph, assignment: &mut Assignment) -> bool {
        let mut unify = |own: &SymbolicNode, node: &Node, lengths: &[usize]| {
            let constants = own.constant.as_ref().zip(node.as_constant());
            assignment.unify(&own.lengths[..lengths.len().min(own.lengths.len())], lengths)
                && constants.is_none_or(|(known, tensor)| assignment.unify_tensor(known, tensor))
        };
        let has_lengths = if graph.nodes.len() == self.nodes.len() {
            self.nodes.iter().zip(&graph.nodes).all(|(own, node)| unify(own, node, &lengths_of(node)))
        } else {
            // A view that changes nothing has no node, so only the outputs are sure to correspond.
            let mut outputs = self.sample.outputs.iter().zip(&graph.outputs);
            outputs.all(|(own, port)| {
                unify(&self.nodes[own.value.0], &graph[port.value], graph[port.value].dims())
            })
        };
        has_lengths && self.bind(assignment).is_some_and(|bound| is_same(&bound, graph))
    }

    /// The graph under an assignment, without the views that then change nothing. It is `None` if a variable has no
    /// value, or if a node is not valid with these lengths.
    pub fn bind(&self, assignment: &Assignment) -> Option<Graph> {
        let (mut descs, mut copies, mut kept) = (Vec::<TensorDesc>::new(), Vec::<Value>::new(), Vec::new());
        for (node, SymbolicNode { lengths, .. }) in self.sample.nodes.iter().zip(&self.nodes) {
            let dims = lengths[..node.desc.rank()].iter().map(|&length| assignment.length(length));
            let desc = TensorDesc::new(node.dtype(), &dims.collect::<Option<Vec<_>>>()?).ok()?;
            let changes_nothing = node.as_view().is_some_and(|view| {
                !matches!(view, ViewOp::Transpose(_)) && desc.dims() == descs[node.inputs[0].0].dims()
            });
            copies.push(if changes_nothing { copies[node.inputs[0].0] } else { Value(kept.len()) });
            kept.extend((!changes_nothing).then_some(descs.len()));
            descs.push(desc);
        }
        let bind = |position| self.bind_node(position, assignment, &descs, &copies);
        // A view that has no node must still be valid.
        (0..descs.len())
            .filter(|position| kept.binary_search(position).is_err())
            .try_for_each(|view| bind(view).map(drop))?;
        let nodes = kept
            .par_iter()
            .with_min_len(NODES_OF_A_THREAD)
            .map(|&position| bind(position))
            .collect::<Option<_>>()?;
        let ports = |ports: &[Port]| {
            ports.iter().map(|port| Port { name: port.name.clone(), value: copies[port.value.0] }).collect()
        };
        Some(Graph { nodes, inputs: ports(&self.sample.inputs), outputs: ports(&self.sample.outputs) })
    }

    /// `descs` and `copies` have the shape and the new value of each of the sample's nodes.
    fn bind_node(
        &self,
        position: usize,
        assignment: &Assignment,
        descs: &[TensorDesc],
        copies: &[Value],
    ) -> Option<Node> {
        let (node, desc) = (&self.sample.nodes[position], descs[position]);
        let (SymbolicNode { lengths, constant }, dims) = (&self.nodes[position], desc.dims());
        let bound = match &node.kind {
            NodeKind::Input => Ok(Node { desc, ..node.clone() }),
            NodeKind::Constant(_) => {
                Node::constant(&node.name, assignment.tensor(constant.as_ref()?)?.clone())
            }
            NodeKind::Compute(_) => {
                let mut computation = node.computation()?;
                computation.for_each_read(|operand: &mut Operand| {
                    if let Source::Input(index) = &mut operand.source {
                        (operand.desc, *index) = (descs[*index], copies[*index].0);
                    }
                });
                computation.dst.desc = desc;
                Node::compute(&node.name, computation)
            }
            NodeKind::View(view) => {
                let source = node.inputs[0].0;
                let view = match *view {
                    ViewOp::Transpose(_) => view.clone(),
                    ViewOp::Reshape(_) => ViewOp::Reshape(dims.to_vec()),
                    ViewOp::Expand(_) => ViewOp::Expand(dims.to_vec()),
                    ViewOp::Slice { axis, step, .. } => {
                        // A slice of the whole axis has no node in a guard, so nothing has assigned its start.
                        let is_whole = dims[axis] == descs[source].dims()[axis];
                        let start = assignment.length(lengths[dims.len()]).or(is_whole.then_some(0))?;
                        ViewOp::Slice { axis, start, len: dims[axis], step }
                    }
                };
                Node::view(&node.name, view, copies[source], &descs[source])
            }
        };
        bound.ok().filter(|bound| bound.dims() == dims)
    }
}

fn lengths_of(node: &Node) -> Vec<usize> {
    match node.kind {
        NodeKind::View(ViewOp::Slice { start, .. }) => [node.dims(), &[start]].concat(),
        _ => node.dims().to_vec(),
    }
}

/// Equality, but for the names of the nodes.
fn is_same(a: &Graph, b: &Graph) -> bool {
    let is_same_node = |(a, b): (&Node, &Node)| {
        (&a.inputs, a.desc) == (&b.inputs, b.desc)
            && match a.problem().zip(b.problem()) {
                Some((a, b)) => a.has_same_parts(b),
                None => a.kind == b.kind,
            }
    };
    a.nodes.len() == b.nodes.len() && a.outputs == b.outputs && a.nodes.iter().zip(&b.nodes).all(is_same_node)
}
