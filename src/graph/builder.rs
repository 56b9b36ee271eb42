//! The builder's core: names, inputs, constants, quantization, and nodes of any kind.

use super::{Computation, Graph, Node, NodeKind, Port, Value, ViewOp};
use crate::error::{Result, ensure, error};
use crate::op::{Op, Operand, Param, PostOp, QuantParameter, Quantization};
use crate::tensor::{DType, Tensor, TensorDesc};

/// Writes a [`Graph`] one operation at a time, as an exporter would: fusion comes later.
///
/// Each method infers its result's shape, or fails with the node's name and the cause.
///
/// ```
/// use qfuse::graph::Builder;
/// use qfuse::op::Unary;
/// use qfuse::{DType, Quant, Tensor};
///
/// let mut builder = Builder::new();
/// let x = builder.input("x", DType::S8, &[4, 2])?;
/// let x = builder.dequantize(x, Quant::new(0.1, 0))?;
/// let weights = builder.constant(Tensor::new(&[2, 3], &[1_i8, 2, 3, 4, 5, 6])?)?;
/// let weights = builder.dequantize(weights, Quant::new(0.5, 0))?;
/// let y = builder.name("dense").matmul(x, weights, None)?;
/// let y = builder.name("relu").unary(Unary::Relu, y)?;
/// builder.output("y", y)?;
/// let graph = builder.finish()?;
/// assert_eq!(graph[y].dims(), [4, 3]);
/// # Ok::<(), qfuse::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Builder {
    graph: Graph,
    name: String,
    /// For each node, whether it depends on an input.
    varies: Vec<bool>,
}

impl Builder {
    /// An empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// Names every node from here to the next call. While the name is empty, nodes get one like `conv_3`.
    pub fn name(&mut self, name: impl Into<String>) -> &mut Self {
        self.name = name.into();
        self
    }

    /// A tensor that each run is given.
    pub fn input(&mut self, name: impl Into<String>, dtype: DType, dims: &[usize]) -> Result<Value> {
        let name = name.into();
        let desc = TensorDesc::new(dtype, dims).map_err(|error| error.context(format!("input {name:?}")))?;
        let value = self.push(Node { name: name.clone(), kind: NodeKind::Input, inputs: Vec::new(), desc });
        self.graph.inputs.push(Port { name, value });
        Ok(value)
    }

    /// A tensor known in advance. A problem that reads it holds it directly, and a view of it is another constant.
    pub fn constant(&mut self, tensor: Tensor) -> Result<Value> {
        self.add("constant", |_, name| Node::constant(name, tensor))
    }

    /// Makes a value one of the graph's results.
    pub fn output(&mut self, name: impl Into<String>, value: Value) -> Result<()> {
        self.node(value)?;
        self.graph.outputs.push(Port { name: name.into(), value });
        Ok(())
    }

    /// The graph, verified. Its values are those that this builder gave out.
    pub fn finish(self) -> Result<Graph> {
        self.graph.verify()?;
        Ok(self.graph)
    }

    /// The node that produces a value, with its type, its shape, and its tensor if it is a constant.
    pub fn node(&self, value: Value) -> Result<&Node> {
        self.graph.nodes.get(value.0).ok_or_else(|| error!(Invalid, "{value} belongs to another graph"))
    }

    /// An unquantized operand that reads a value, for [`compute`](Self::compute).
    pub fn operand(&self, value: Value) -> Result<Operand> {
        Ok(self.node(value)?.operand(value))
    }

    /// The quantization of a tensor of `rank` axes, from values that are constants or come with each run.
    ///
    /// The scale and the zero point each hold one element, or lie along `axis`, or have that rank and broadcast.
    pub fn quantization(
        &mut self,
        rank: usize,
        axis: usize,
        scale: Value,
        zero_point: Option<Value>,
    ) -> Result<Quantization> {
        let scale = self.param(rank, axis, scale, |scale| scale as f32)?;
        let zero_point = zero_point.map(|value| self.param(rank, axis, value, |zero| zero as i32));
        Ok(Quantization { scale, zero_point: zero_point.transpose()?.unwrap_or(Param::Fixed(0)) })
    }

    fn param<T>(&mut self, rank: usize, axis: usize, value: Value, fix: fn(f64) -> T) -> Result<Param<T>> {
        let node = self.node(value)?;
        let mut dims = vec![1; rank];
        match *node.dims() {
            _ if node.desc.len() == 1 => {}
            [len] if axis < rank => dims[axis] = len,
            ref own if own.len() == rank && rank > 1 => dims = own.to_vec(),
            ref own => {
                let error =
                    error!(Invalid, "scales or zero points of {own:?} do not fit axis {axis} of {rank}");
                return Err(error.context(format!("node {:?}", self.next_name("quantization"))));
            }
        }
        match node.as_constant().filter(|tensor| tensor.desc().len() == 1).and_then(|one| one.values().next())
        {
            Some(only) => Ok(Param::Fixed(fix(only))),
            None => self.reshape(value, &dims).and_then(|value| self.operand(value)).map(Param::from),
        }
    }

    /// Rounds real values to `dtype`, which is `S8` or `U8`.
    pub fn quantize(
        &mut self,
        x: Value,
        dtype: DType,
        quantization: impl Into<Quantization>,
    ) -> Result<Value> {
        self.add_computation("quantize", |this| {
            let src = this.operand(x)?;
            let dst = Operand::new(TensorDesc::new(dtype, src.dims())?).quantized(quantization);
            Ok(Computation::conversion(src, dst))
        })
    }

    /// Spreads `U8` over the range of the elements and 0, as ONNX's `DynamicQuantizeLinear` does.
    ///
    /// Gives the elements, the scale and the zero point. The last two have the rank of `x`, and one element.
    pub fn quantize_dynamically(&mut self, x: Value) -> Result<[Value; 3]> {
        // The order of the elements does not matter, and next to their producer a device can join the two.
        let mut produced = x;
        while let Some(ViewOp::Reshape(_) | ViewOp::Transpose(_)) = self.node(produced)?.as_view() {
            produced = self.node(produced)?.inputs()[0];
        }
        if !self.node(produced)?.dtype().is_float() {
            produced = self.cast(produced, DType::F32)?;
        }
        let src = self.operand(produced)?;
        let [scale, zero_point] = [QuantParameter::Scale, QuantParameter::ZeroPoint].map(|kind| {
            let (op, dst) = kind.of(&src)?;
            self.compute(op, Vec::new(), dst)
        });
        let ones = ViewOp::Reshape(vec![1; self.node(x)?.desc.rank()]);
        let (scale, zero_point) = (self.view(scale?, ones.clone())?, self.view(zero_point?, ones)?);
        let quantization =
            Quantization { scale: self.operand(scale)?.into(), zero_point: self.operand(zero_point)?.into() };
        Ok([self.quantize(x, DType::U8, quantization)?, scale, zero_point])
    }

    /// The real values of quantized integers, as `F32`.
    pub fn dequantize(&mut self, x: Value, quantization: impl Into<Quantization>) -> Result<Value> {
        self.add_computation("dequantize", |this| {
            let src = this.operand(x)?.quantized(quantization);
            let dst = TensorDesc::new(DType::F32, src.dims())?;
            Ok(Computation::conversion(src, dst.into()))
        })
    }

    /// Any operation with any chain. The operands come from [`operand`](Self::operand), and `dst` is row-major.
    pub fn compute(&mut self, op: Op, post_ops: Vec<PostOp>, dst: Operand) -> Result<Value> {
        self.add_computation(op.name(), |_| Ok(Computation::new(op, post_ops, dst)))
    }

    /// Any view. One that changes nothing gives `x` itself.
    pub fn view(&mut self, x: Value, view: ViewOp) -> Result<Value> {
        let is_identity = match &view {
            ViewOp::Reshape(dims) | ViewOp::Expand(dims) => dims == self.node(x)?.dims(),
            ViewOp::Transpose(order) => order.iter().copied().eq(0..self.node(x)?.desc.rank()),
            ViewOp::Slice { .. } => false,
        };
        if is_identity {
            return Ok(x);
        }
        self.add(view.name(), |this, name| match this.node(x)?.as_constant() {
            Some(tensor) => Node::constant(name, view.apply(tensor)?),
            None => Node::view(name, view, x, &this.node(x)?.desc),
        })
    }

    /// Copies a node of another graph, which then reads `inputs` in place of its own.
    pub(crate) fn copy(&mut self, node: &Node, inputs: Vec<Value>) -> Value {
        self.push(Node { inputs, ..node.clone() })
    }

    pub(super) fn add_computation(
        &mut self,
        what: &str,
        make: impl FnOnce(&Self) -> Result<Computation>,
    ) -> Result<Value> {
        self.add(what, |this, name| {
            let mut computation = make(this)?;
            // Check first, so that misshapen scales and zero points are refused even if their values are all equal.
            let node = Node::compute(name, computation.clone())?;
            ensure!(node.inputs.iter().all(|&input| this.node(input).is_ok()), "it reads another graph");
            node.verify(|input| &this.graph[input])?;
            computation.fix_uniform_params();
            Node::compute(node.name, computation)
        })
    }

    fn add(&mut self, what: &str, make: impl FnOnce(&Self, String) -> Result<Node>) -> Result<Value> {
        let name = self.next_name(what);
        let node = make(self, name.clone()).map_err(|error| error.context(format!("node {name:?}")))?;
        Ok(self.push(node))
    }

    fn next_name(&self, what: &str) -> String {
        if self.name.is_empty() { format!("{what}_{}", self.graph.nodes.len()) } else { self.name.clone() }
    }

    /// Whether a value can differ from run to run.
    pub(crate) fn depends_on_input(&self, value: Value) -> bool {
        self.varies[value.0]
    }

    fn push(&mut self, node: Node) -> Value {
        self.varies.push(
            matches!(node.kind, NodeKind::Input) || node.inputs.iter().any(|&at| self.depends_on_input(at)),
        );
        self.graph.nodes.push(node);
        Value(self.graph.nodes.len() - 1)
    }
}
