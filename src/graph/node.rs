use std::fmt;

use super::{Computation, ViewOp};
use crate::error::{Result, ensure};
use crate::op::{Operand, Problem, Source};
use crate::tensor::{DType, Tensor, TensorDesc};

/// Identifies a node of one graph, and so the tensor that it gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(pub(super) usize);

impl Value {
    /// The node's position in [`Graph::nodes`](super::Graph::nodes).
    pub fn index(self) -> usize {
        self.0
    }

    /// The value that an operand of a [`Computation`] reads, unless it is a constant.
    pub fn read_by(operand: &Operand) -> Option<Self> {
        match operand.source {
            Source::Input(index) => Some(Self(index)),
            Source::Constant(_) => None,
        }
    }

    /// An operand of a [`Computation`] that reads this value, which is a `desc`.
    pub(crate) fn operand(self, desc: TensorDesc) -> Operand {
        Operand { source: Source::Input(self.0), ..Operand::new(desc) }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "%{}", self.0)
    }
}

/// How a node gets its value.
#[derive(Clone, Debug, PartialEq)]
pub enum NodeKind {
    /// The caller supplies it at each run.
    Input,
    /// It is known in advance, in any layout. Problems hold their own constants, so after fusion only an output is one.
    Constant(Tensor),
    /// A kernel computes it. The problem's inputs are the node's, in order; they and its result are row-major.
    Compute(Problem),
    /// It is the node's one input, indexed another way.
    View(ViewOp),
}

/// One operation of a graph.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub(super) name: String,
    pub(super) kind: NodeKind,
    pub(super) inputs: Vec<Value>,
    pub(super) desc: TensorDesc,
}

impl Node {
    /// A node that computes, if the parts fit each other.
    pub fn compute(name: impl Into<String>, computation: Computation) -> Result<Self> {
        let Computation { op, post_ops, dst } = computation;
        let desc = dst.desc;
        let (problem, labels) = Problem::with_labels(op, post_ops, dst)?;
        let inputs = labels.into_iter().map(Value).collect();
        Ok(Self { name: name.into(), kind: NodeKind::Compute(problem), inputs, desc })
    }

    /// A node that holds a tensor.
    pub fn constant(name: impl Into<String>, tensor: Tensor) -> Result<Self> {
        let desc = TensorDesc::new(tensor.dtype(), tensor.dims())?;
        Ok(Self { name: name.into(), kind: NodeKind::Constant(tensor), inputs: Vec::new(), desc })
    }

    /// A view of `input`, which is a `desc`.
    pub fn view(name: impl Into<String>, view: ViewOp, input: Value, desc: &TensorDesc) -> Result<Self> {
        let desc = TensorDesc::new(desc.dtype(), &view.result_dims(desc)?)?;
        Ok(Self { name: name.into(), kind: NodeKind::View(view), inputs: vec![input], desc })
    }

    /// The model's name for it, which other nodes may share. A fused node has the name of its main operation.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// How it gets its value.
    pub fn kind(&self) -> &NodeKind {
        &self.kind
    }

    /// The values that it reads. One may appear more than once.
    pub fn inputs(&self) -> &[Value] {
        &self.inputs
    }

    /// The value that an operand of its own problem reads, unless that is a constant.
    pub(crate) fn input_of(&self, operand: &Operand) -> Option<Value> {
        Value::read_by(operand).map(|position| self.inputs[position.0])
    }

    /// The type and shape of its value, as a row-major tensor.
    pub fn desc(&self) -> &TensorDesc {
        &self.desc
    }

    /// The type of its value.
    pub fn dtype(&self) -> DType {
        self.desc.dtype()
    }

    /// The shape of its value.
    pub fn dims(&self) -> &[usize] {
        self.desc.dims()
    }

    /// What its kernel computes, if it has one.
    pub fn problem(&self) -> Option<&Problem> {
        match &self.kind {
            NodeKind::Compute(problem) => Some(problem),
            _ => None,
        }
    }

    /// Its tensor, if it is a constant.
    pub fn as_constant(&self) -> Option<&Tensor> {
        match &self.kind {
            NodeKind::Constant(tensor) => Some(tensor),
            _ => None,
        }
    }

    /// Its indexing, if it is a view.
    pub fn as_view(&self) -> Option<&ViewOp> {
        match &self.kind {
            NodeKind::View(view) => Some(view),
            _ => None,
        }
    }

    /// Its problem, taken apart for editing.
    pub fn computation(&self) -> Option<Computation> {
        let problem = self.problem()?;
        let mut computation =
            Computation::new(problem.op().clone(), problem.post_ops().to_vec(), problem.dst().clone());
        computation.for_each_read(|operand| {
            if let Source::Input(position) = &mut operand.source {
                *position = self.inputs[*position].0;
            }
        });
        Some(computation)
    }

    /// An operand that reads this node, whose value is `value`. For a constant, the operand holds the tensor itself.
    pub(super) fn operand(&self, value: Value) -> Operand {
        self.as_constant().map_or_else(|| value.operand(self.desc), |tensor| tensor.clone().into())
    }

    /// Checks that its operands have the types and shapes of the nodes that it reads.
    pub(super) fn verify<'g>(&self, node: impl Fn(Value) -> &'g Self) -> Result<()> {
        match &self.kind {
            NodeKind::Input | NodeKind::Constant(_) => {}
            NodeKind::Compute(problem) => {
                ensure!(self.desc.is_row_major(), "its result, {}, is not row-major", self.desc);
                ensure!(!problem.reads_destination(), "a node has no destination to read before it runs");
                for (&input, read) in self.inputs.iter().zip(problem.inputs()) {
                    let Self { name, desc, .. } = node(input);
                    ensure!(desc.same_layout(read), "it reads {name:?} as {read}, but that is {desc}");
                }
            }
            NodeKind::View(view) => {
                let src = &node(self.inputs[0]).desc;
                let fits = src.dtype() == self.dtype() && view.result_dims(src)? == self.dims();
                ensure!(fits, "a {} of {src} does not give {}", view.name(), self.desc);
            }
        }
        Ok(())
    }
}
