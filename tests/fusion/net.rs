//! Helpers that build graphs with seeded contents, fuse them, and describe the result.

use std::ops::{Deref, DerefMut};

use qfuse::fuse::{Fused, Fuser};
use qfuse::graph::{Builder, Graph, Value};
use qfuse::op::{Binary, Quantization, Unary, Window};
use qfuse::{DType, Element, Problem, Quant, Tensor, TensorDesc};

/// A quantization that covers the results of `Net`'s layers. It is not a power of two, so the arithmetic rounds.
pub const STEP: Quant = Quant::new(0.037, 3);

pub struct Net {
    builder: Builder,
    pub rng: fastrand::Rng,
    pub inputs: Vec<Tensor>,
}

impl Deref for Net {
    type Target = Builder;

    fn deref(&self) -> &Builder {
        &self.builder
    }
}

impl DerefMut for Net {
    fn deref_mut(&mut self) -> &mut Builder {
        &mut self.builder
    }
}

impl Net {
    pub fn new(seed: u64) -> Self {
        Self { builder: Builder::new(), rng: fastrand::Rng::with_seed(seed), inputs: Vec::new() }
    }

    pub fn dims(&self, x: Value) -> Vec<usize> {
        self.node(x).unwrap().dims().to_vec()
    }

    pub fn uniform(&mut self, dtype: DType, dims: &[usize], low: f64, high: f64) -> Tensor {
        let values = std::iter::repeat_with(|| low + (high - low) * self.rng.f64());
        Tensor::from_values(TensorDesc::new(dtype, dims).unwrap(), values).unwrap()
    }

    /// An input that is given this tensor.
    pub fn given(&mut self, tensor: Tensor) -> Value {
        let name = format!("input{}", self.inputs.len());
        let value = self.input(name, tensor.dtype(), tensor.dims()).unwrap();
        self.inputs.push(tensor);
        value
    }

    pub fn float_input(&mut self, dims: &[usize]) -> Value {
        let tensor = self.uniform(DType::F32, dims, -3.0, 3.0);
        self.given(tensor)
    }

    /// An `S8` input, dequantized.
    pub fn integer_input(&mut self, dims: &[usize]) -> Value {
        let tensor = self.uniform(DType::S8, dims, -128.0, 127.0);
        let x = self.given(tensor);
        self.dequantize(x, STEP).unwrap()
    }

    pub fn known<T: Element>(&mut self, dims: &[usize], elements: &[T]) -> Value {
        self.constant(Tensor::new(dims, elements).unwrap()).unwrap()
    }

    pub fn random(&mut self, dtype: DType, dims: &[usize], low: f64, high: f64) -> Value {
        let tensor = self.uniform(dtype, dims, low, high);
        self.constant(tensor).unwrap()
    }

    /// A scale for each position along an axis of weights, small enough that products keep their input's size.
    pub fn scales(&mut self, dims: &[usize], axis: usize) -> Quantization {
        let depth = dims.iter().product::<usize>() / dims[axis];
        let scale = 0.01 / (depth as f64).sqrt();
        let scales = self.random(DType::F32, &[dims[axis]], 0.5 * scale, 1.5 * scale);
        self.quantization(dims.len(), axis, scales, None).unwrap()
    }

    /// `S8` constants, dequantized along an axis.
    pub fn weights(&mut self, dims: &[usize], axis: usize) -> Value {
        let (integers, scales) = (self.random(DType::S8, dims, -128.0, 127.0), self.scales(dims, axis));
        self.dequantize(integers, scales).unwrap()
    }

    /// A padded convolution with quantized weights and a float bias.
    pub fn layer(&mut self, x: Value, channels: usize, kernel: usize, stride: usize) -> Value {
        let weights = self.weights(&[channels, self.dims(x)[1], kernel, kernel], 0);
        let bias = self.random(DType::F32, &[channels], -0.5, 0.5);
        self.conv(x, weights, Some(bias), window(kernel, stride), 1).unwrap()
    }

    /// A matrix product with quantized weights.
    pub fn dense(&mut self, x: Value, features: usize) -> Value {
        let weights = self.weights(&[*self.dims(x).last().unwrap(), features], 1);
        self.matmul(x, weights, None).unwrap()
    }

    /// A quantize and a dequantize.
    pub fn rounded_to(&mut self, x: Value, dtype: DType, quant: Quant) -> Value {
        let integers = self.quantize(x, dtype, quant).unwrap();
        self.dequantize(integers, quant).unwrap()
    }

    pub fn rounded(&mut self, x: Value) -> Value {
        self.rounded_to(x, DType::S8, STEP)
    }

    pub fn stored(&mut self, x: Value) -> Value {
        self.quantize(x, DType::S8, STEP).unwrap()
    }

    pub fn apply(&mut self, function: Unary, x: Value) -> Value {
        self.unary(function, x).unwrap()
    }

    pub fn add(&mut self, a: Value, b: Value) -> Value {
        self.binary(Binary::Add, a, b).unwrap()
    }

    pub fn mul(&mut self, a: Value, b: Value) -> Value {
        self.binary(Binary::Mul, a, b).unwrap()
    }

    pub fn with_number(&mut self, function: Binary, x: Value, number: f32) -> Value {
        let number = self.known(&[], &[number]);
        self.binary(function, x, number).unwrap()
    }

    pub fn graph(&self, outputs: &[Value]) -> Graph {
        let mut builder = self.builder.clone();
        for (position, &value) in outputs.iter().enumerate() {
            builder.output(format!("output{position}"), value).unwrap();
        }
        builder.finish().unwrap()
    }

    pub fn fuse(&self, outputs: &[Value]) -> Checked {
        self.fuse_with(Fuser::new(), outputs)
    }

    /// Fuses, and checks every node and output against the original graph.
    pub fn fuse_with(&self, fuser: Fuser, outputs: &[Value]) -> Checked {
        let fused = fuser.verifying_each_rewrite().fuse(&self.graph(outputs)).unwrap();
        match fused.check(&self.inputs) {
            Ok(results) => Checked { fused, results },
            Err(error) => panic!("{error}\n{}\n{}", fused.original(), fused.graph()),
        }
    }
}

pub fn window(kernel: usize, stride: usize) -> Window {
    let padding = [kernel / 2; 2];
    Window { stride: [stride; 2], pad_before: padding, pad_after: padding, ..Window::new([kernel; 2]) }
}

pub struct Checked {
    pub fused: Fused,
    pub results: Vec<Tensor>,
}

impl Checked {
    /// Each kernel and the type that it writes: `conv + relu > s8`.
    pub fn steps(&self) -> Vec<String> {
        let graph = self.fused.graph();
        graph
            .problems()
            .map(|(value, _)| format!("{} > {}", graph[value].summary(), graph[value].dtype()))
            .collect()
    }

    pub fn problem(&self, step: usize) -> &Problem {
        self.fused.graph().problems().nth(step).unwrap().1
    }

    /// The types of the tensors that a step's operation reads.
    pub fn reads(&self, step: usize) -> Vec<DType> {
        self.problem(step).op().operands().iter().map(|operand| operand.dtype()).collect()
    }

    pub fn declined(&self) -> Vec<String> {
        self.fused.declined().iter().map(ToString::to_string).collect()
    }

    pub fn values(&self, output: usize) -> Vec<f64> {
        self.results[output].values().collect()
    }
}
