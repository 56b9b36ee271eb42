//! Writes small ONNX models. The numbers are the tags of `onnx.proto`.

use qfuse::graph::Graph;
use qfuse::onnx::{self, Options};
use qfuse::{DType, DeviceKind, Result, Tensor};

use crate::wire::{Field, Message};

pub fn type_code(dtype: DType) -> i64 {
    match dtype {
        DType::F32 => 1,
        DType::U8 => 2,
        DType::S8 => 3,
        DType::S32 => 6,
        DType::S64 => 7,
        DType::Bool => 9,
        DType::F16 => 10,
        DType::BF16 => 16,
        other => panic!("ONNX has no {other}"),
    }
}

/// A `TensorProto` without its data.
pub fn header(name: &str, dtype: DType, dims: &[usize]) -> Message {
    Message::default()
        .with_each(1, dims.iter().map(|&dim| dim as i64))
        .with(2, type_code(dtype))
        .with(8, name)
}

fn raw(name: &str, tensor: &Tensor) -> Message {
    header(name, tensor.dtype(), tensor.dims()).with(9, Field::Bytes(tensor.bytes().to_vec()))
}

#[derive(Clone)]
pub struct Node(Message);

/// `node("Add", "a b", "sum")`. The operator may start with its domain, and `_` is a name that is left out.
pub fn node(operator: &str, inputs: &str, outputs: &str) -> Node {
    let (domain, op_type) = operator.rsplit_once('.').unwrap_or(("", operator));
    let [inputs, outputs] =
        [inputs, outputs].map(|list| list.split_whitespace().map(|name| if name == "_" { "" } else { name }));
    let edges = Message::default().with_each(1, inputs).with_each(2, outputs);
    Node(edges.with(4, op_type).with(7, domain))
}

impl Node {
    fn attribute(
        self,
        name: &str,
        kind: i64,
        tag: u64,
        values: impl IntoIterator<Item = impl Into<Field>>,
    ) -> Self {
        Self(self.0.with(5, Message::default().with(1, name).with(20, kind).with_each(tag, values)))
    }

    pub fn float(self, name: &str, value: f32) -> Self {
        self.attribute(name, 1, 2, [value])
    }

    pub fn int(self, name: &str, value: i64) -> Self {
        self.attribute(name, 2, 3, [value])
    }

    pub fn text(self, name: &str, value: &str) -> Self {
        self.attribute(name, 3, 4, [value])
    }

    pub fn tensor(self, name: &str, value: &Tensor) -> Self {
        self.attribute(name, 4, 5, [raw("", value)])
    }

    pub fn ints(self, name: &str, values: &[i64]) -> Self {
        self.attribute(name, 7, 8, values.iter().copied())
    }

    pub fn graph(self, name: &str, value: Message) -> Self {
        self.attribute(name, 5, 6, [value])
    }

    /// An attribute that takes its value from one of the enclosing function's.
    pub fn reference(self, name: &str, outer: &str) -> Self {
        self.attribute(name, 1, 21, [outer])
    }
}

/// A subgraph with one output.
pub fn branch(nodes: Vec<Node>, output: &str) -> Message {
    Message::default()
        .with_each(1, nodes.into_iter().map(|node| node.0))
        .with(12, Message::default().with(1, output))
}

pub struct Function(Message);

/// A function of the domain `local`.
pub fn function(name: &str, inputs: &str, outputs: &str, nodes: impl IntoIterator<Item = Node>) -> Function {
    let ports =
        Message::default().with_each(4, inputs.split_whitespace()).with_each(5, outputs.split_whitespace());
    Function(ports.with(1, name).with(10, "local").with_each(7, nodes.into_iter().map(|node| node.0)))
}

impl Function {
    pub fn default_float(self, name: &str, value: f32) -> Self {
        Self(self.0.with(11, Message::default().with(1, name).with(20, 1).with(2, value)))
    }
}

/// A model whose first output is `y`.
#[derive(Clone)]
pub struct Model {
    opset: i64,
    graph: Message,
    functions: Vec<Message>,
    /// The values that [`Model::run`] gives to the inputs.
    fed: Vec<Tensor>,
}

impl Model {
    pub fn new(opset: i64) -> Self {
        Self {
            opset,
            graph: Message::default().with(12, Message::default().with(1, "y")),
            functions: Vec::new(),
            fed: Vec::new(),
        }
    }

    /// Declares an input. A word of `dims` that is not a number is a symbol.
    pub fn input(self, name: &str, dtype: DType, dims: &str) -> Self {
        let dim = |word: &str| match word.parse::<i64>() {
            Ok(length) => Message::default().with(1, length),
            Err(_) => Message::default().with(2, word),
        };
        let shape = Message::default().with_each(1, dims.split_whitespace().map(dim));
        let tensor_type = Message::default().with(1, type_code(dtype)).with(2, shape);
        let info = Message::default().with(1, name).with(2, Message::default().with(1, tensor_type));
        Self { graph: self.graph.with(11, info), ..self }
    }

    /// Declares an input, and keeps its value for the run.
    pub fn feed(mut self, name: &str, value: Tensor) -> Self {
        let dims: Vec<_> = value.dims().iter().map(usize::to_string).collect();
        self = self.input(name, value.dtype(), &dims.join(" "));
        self.fed.push(value);
        self
    }

    /// Lists one more output.
    pub fn output(self, name: &str) -> Self {
        Self { graph: self.graph.with(12, Message::default().with(1, name)), ..self }
    }

    pub fn initializer(self, tensor: Message) -> Self {
        Self { graph: self.graph.with(5, tensor), ..self }
    }

    pub fn constant(self, name: &str, value: Tensor) -> Self {
        self.initializer(raw(name, &value))
    }

    pub fn node(self, node: Node) -> Self {
        Self { graph: self.graph.with(1, node.0), ..self }
    }

    pub fn function(mut self, function: Function) -> Self {
        self.functions.push(function.0);
        self
    }

    pub fn encode(&self) -> Vec<u8> {
        let opset = Message::default().with(2, self.opset);
        Message::default()
            .with(7, self.graph.clone())
            .with(8, opset)
            .with_each(25, self.functions.clone())
            .encode()
    }

    pub fn load(&self) -> Result<Graph> {
        onnx::load_bytes(self.encode(), &Options::default())
    }

    #[track_caller]
    pub fn run(&self) -> Tensor {
        crate::run(&self.load().unwrap(), &self.fed)
    }

    #[track_caller]
    pub fn run_on(&self, device: DeviceKind) -> Vec<Tensor> {
        crate::run_on(device, &self.load().unwrap(), &self.fed)
    }
}
