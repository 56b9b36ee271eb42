//! Seeded random quantized graphs, fused in every mode and checked against the original graph.
//!
//! `QFUSE_RANDOM_GRAPHS` sets how many.

use qfuse::DType::{BF16, F16, F32, S8, U8};
use qfuse::fuse::Fuser;
use qfuse::graph::Value;
use qfuse::op::{Binary, Pooling, Reduction, Ternary, Unary};
use qfuse::{Quant, Result};

use crate::movement::pad;
use crate::net::{Net, STEP, window};
use crate::options::without_zero_point;

const MAX_ELEMENTS: usize = 300;

/// Grows a graph of four-dimensional float values.
struct Generator {
    net: Net,
    values: Vec<Value>,
}

impl Generator {
    fn choose<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.net.rng.usize(..options.len())]
    }

    /// Usually the latest value, so that chains form, and otherwise any, so that they fork.
    fn pick(&mut self) -> Value {
        let oldest = if self.net.rng.u8(..4) == 0 { 0 } else { self.values.len() - 1 };
        self.values[self.net.rng.usize(oldest..self.values.len())]
    }

    /// An earlier value, an input or a constant that broadcasts to `x`.
    fn partner(&mut self, x: Value) -> Value {
        let dims = self.net.dims(x);
        let fits = |value: &Value| self.net.dims(*value).iter().zip(&dims).all(|(&a, &b)| a == b || a == 1);
        let earlier: Vec<_> = self.values.iter().copied().filter(fits).collect();
        let thinned: Vec<_> = dims.iter().map(|&dim| self.choose(&[1, dim])).collect();
        match self.net.rng.u8(..8) {
            0 => self.net.random(F32, &[], -2.0, 2.0),
            1 => self.net.random(F32, &[dims[1], 1, 1], -2.0, 2.0),
            2 => self.net.weights(&thinned, 1),
            3 => self.net.integer_input(&thinned),
            _ => self.choose(&earlier),
        }
    }

    fn rounding(&mut self, x: Value) -> Result<Value> {
        let (dtype, quant) = self.choose(&[
            (S8, STEP),
            (S8, STEP),
            (S8, Quant::new(0.021, -128)),
            (U8, Quant::new(0.043, 128)),
            (U8, Quant::new(0.0625, 0)),
            (S8, Quant::new(0.003, 0)),
            (S8, Quant::new(-0.05, 9)),
        ]);
        let stored = self.net.quantize(x, dtype, quant)?;
        let scale = self.choose(&[1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 0.7]) * quant.scale;
        self.net.dequantize(stored, Quant { scale, ..quant })
    }

    fn rounding_along_an_axis(&mut self, x: Value) -> Result<Value> {
        let axis = self.net.rng.usize(..4);
        let scales = self.net.uniform(F32, &[self.net.dims(x)[axis]], 0.02, 0.06);
        let scales = if self.net.rng.bool() { self.net.given(scales) } else { self.net.constant(scales)? };
        let quantization = self.net.quantization(4, axis, scales, None)?;
        let stored = self.net.quantize(x, S8, quantization.clone())?;
        self.net.dequantize(stored, quantization)
    }

    fn product(&mut self, x: Value) -> Result<Value> {
        let x = if self.net.rng.u8(..4) == 0 { x } else { self.rounding(x)? };
        let (dims, other) = (self.net.dims(x), self.net.rng.usize(1..5));
        match self.net.rng.u8(..6) {
            0 => {
                let axis = self.choose(&[0, 0, 1]);
                let weights = self.net.weights(&[other, dims[3]], axis);
                let weights = self.net.transpose(weights, &[1, 0])?;
                self.net.matmul(x, weights, None)
            }
            1 => {
                let transposed = self.net.transpose(x, &[0, 1, 3, 2])?;
                self.net.matmul(x, transposed, None)
            }
            2 => {
                let (stored, weights) =
                    (self.net.stored(x), self.net.random(S8, &[dims[1], 1, 3, 3], -128.0, 127.0));
                let sums = self.net.conv(stored, weights, None, window(3, 1), dims[1])?;
                let y = self.net.cast(sums, F32)?;
                Ok(self.net.with_number(Binary::Mul, y, 1e-4))
            }
            _ => {
                let (channels, kernel) = (self.choose(&[dims[1], other]), self.choose(&[1, 3]));
                let stride = self.choose(&[1, 1, 2]);
                Ok(self.net.layer(x, channels, kernel, stride))
            }
        }
    }

    fn pointwise(&mut self, x: Value) -> Result<Value> {
        let (clip, hard) =
            (Unary::Clip { low: 0.0, high: 6.0 }, Unary::HardSigmoid { alpha: 1.0 / 6.0, beta: 0.5 });
        match self.net.rng.u8(..10) {
            0..3 => {
                let function =
                    self.choose(&[Unary::Relu, clip, Unary::Tanh, Unary::Gelu, Unary::Neg, Unary::Sqrt]);
                self.net.unary(function, x)
            }
            3 => {
                let gate = self.choose(&[Unary::Sigmoid, hard]);
                let gate = self.net.unary(gate, x)?;
                let gate = if self.net.rng.bool() { self.rounding(gate)? } else { gate };
                self.net.binary(Binary::Mul, gate, x)
            }
            4 => {
                let channels = self.net.dims(x)[1];
                let statistics =
                    [-2.0, -2.0, -2.0, 0.5].map(|low| self.net.uniform(F32, &[channels], low, 2.0));
                self.net.batch_norm(x, statistics.each_ref(), 1e-5)
            }
            5 => {
                let (bound, other, narrow) = (self.partner(x), self.partner(x), self.choose(&[BF16, F16]));
                let (is_less, x) = (self.net.binary(Binary::Lt, x, bound)?, self.net.cast(x, narrow)?);
                let x = self.net.cast(x, F32)?;
                self.net.ternary(Ternary::Where, is_less, x, other)
            }
            _ => {
                let function =
                    self.choose(&[Binary::Add, Binary::Add, Binary::Sub, Binary::Mul, Binary::Max]);
                let mut operands = [x, self.partner(x)];
                self.net.rng.shuffle(&mut operands);
                self.net.binary(function, operands[0], operands[1])
            }
        }
    }

    fn movement(&mut self, x: Value) -> Result<Value> {
        let (mut dims, axis) = (self.net.dims(x), self.net.rng.usize(..4));
        match self.net.rng.u8(..9) {
            0 | 1 => {
                let (kind, stride) =
                    (self.choose(&[Pooling::Max, Pooling::Max, Pooling::Average]), self.choose(&[1, 2]));
                self.net.pool(kind, x, window(3, stride), false)
            }
            2 => {
                let kind = self.choose(&[Reduction::Mean, Reduction::Max, Reduction::Min]);
                self.net.reduce(kind, x, &[axis])
            }
            3 => {
                let other = self.partner(x);
                let other = self.net.expand(other, &dims)?;
                self.net.concat(&[x, other], axis)
            }
            4 => {
                let fill = self.choose(&[0.0, 0.0, 0.3, 100.0]);
                Ok(pad(&mut self.net, x, fill))
            }
            5 => self.net.softmax(x, axis),
            6 => self.net.slice(x, axis, dims[axis] / 2, dims[axis].div_ceil(4), 2),
            7 => self.net.transpose(x, &[0, 2, 3, 1]),
            _ => {
                self.net.rng.shuffle(&mut dims);
                self.net.reshape(x, &dims)
            }
        }
    }

    fn grow(&mut self) -> Result<()> {
        let x = self.pick();
        let y = match self.net.rng.u8(..16) {
            0..4 => self.rounding(x),
            4 => self.rounding_along_an_axis(x),
            5..8 => self.product(x),
            8..13 => self.pointwise(x),
            _ => self.movement(x),
        }?;
        if self.net.dims(y).iter().product::<usize>() <= MAX_ELEMENTS {
            self.values.push(y);
        }
        Ok(())
    }
}

fn check(seed: u64) -> Result<()> {
    let mut net = Net::new(seed);
    let dims = [1..3, 1..5, 1..5, 1..5].map(|range| net.rng.usize(range));
    let values = vec![if net.rng.bool() { net.integer_input(&dims) } else { net.float_input(&dims) }];
    let mut generator = Generator { net, values };
    for _ in 0..generator.net.rng.usize(2..20) {
        generator.grow()?;
    }
    let outputs = [generator.pick(), generator.values[generator.values.len() - 1]];
    let outputs =
        [outputs[0], if generator.net.rng.bool() { generator.net.stored(outputs[1]) } else { outputs[1] }];
    let fuser = generator.choose(&[Fuser::new, Fuser::new, Fuser::new, Fuser::unfused])();
    let fuser = fuser.activation_type(generator.choose(&[without_zero_point, |_, _| U8, |_, _| S8]));
    let fuser = fuser.float(generator.choose(&[F32, F32, F32, BF16])).verifying_each_rewrite();

    let fused = fuser.fuse(&generator.net.graph(&outputs))?;
    let checked = fused.check(&generator.net.inputs);
    checked.map(drop).map_err(|error| error.context(format!("\n{}\n{}", fused.original(), fused.graph())))
}

#[test]
fn fusion_keeps_the_meaning_of_random_graphs() {
    let count = std::env::var("QFUSE_RANDOM_GRAPHS").map_or(400, |count| count.parse().unwrap());
    for seed in 0..count {
        check(seed).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
    }
}
