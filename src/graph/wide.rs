//! Quantization to 16 bits. No kernel has a 16-bit integer type, so the stored integers are whole numbers in `F32`,
//! which holds them exactly, and a quantize or a dequantize is a chain of arithmetic.

use super::{Builder, Graph, Node, Value};
use crate::error::Result;
use crate::op::Term::{Earlier, Previous, Scalar};
use crate::op::{Binary, Op, Operand, Param, PostOp, Quantization, Term, Ternary, Unary, step};
use crate::tensor::{DType, Quant, TensorDesc};

/// A 16-bit integer type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Int16 {
    Signed,
    Unsigned,
}

impl Int16 {
    fn lowest(self) -> i32 {
        if self == Self::Signed { i16::MIN.into() } else { 0 }
    }

    /// The chain that quantizes to this type. NaN becomes the zero point, as it does with 8 bits.
    fn rounding(self, scale: Term, zero_point: Term) -> Vec<PostOp> {
        let low = self.lowest() as f32;
        vec![
            step(Binary::Div, scale),
            step(Binary::Ne, Previous),
            PostOp::Ternary(Ternary::Where, [Previous, Scalar(0.0), Earlier(1)]),
            Unary::Round.into(),
            step(Binary::Add, zero_point),
            Unary::Clip { low, high: low + f32::from(u16::MAX) }.into(),
        ]
    }

    /// The type of the integers that a value holds, if it is a [`Builder::quantize_wide`] or a view of one.
    pub fn held_by(graph: &Graph, mut value: Value) -> Option<Self> {
        while graph[value].as_view().is_some() {
            value = graph[value].inputs()[0];
        }
        let chain = graph[value].problem().filter(|_| graph[value].dtype() == DType::F32)?.post_ops();
        let [PostOp::Binary(_, [_, scale]), .., PostOp::Binary(_, [_, zero_point]), _] = chain else {
            return None;
        };
        let is_whole = !matches!(zero_point, Scalar(zero) if zero.fract() != 0.0);
        let mut types = [Self::Signed, Self::Unsigned].into_iter();
        types.find(|each| is_whole && each.rounding(scale.clone(), zero_point.clone()) == chain)
    }

    /// The type, scale and zero point with which a [`Builder::dequantize_wide`] reads a quantize's result, if it has one
    /// scale and one zero point.
    pub fn dequantized_by(graph: &Graph, node: &Node) -> Option<(Self, Quant)> {
        let problem = node.problem().filter(|problem| matches!(problem.op(), Op::Pointwise { .. }))?;
        let &[
            PostOp::Binary(Binary::Sub, [Previous, Scalar(zero_point)]),
            PostOp::Binary(Binary::Mul, [Previous, Scalar(scale)]),
        ] = problem.post_ops()
        else {
            return None;
        };
        let stored = *node.inputs().first().filter(|&&stored| graph[stored].desc() == node.desc())?;
        let (dtype, quant) = (Self::held_by(graph, stored)?, Quant::new(scale, zero_point as i32));
        let is_in_range = u16::try_from(i64::from(quant.zero_point) - i64::from(dtype.lowest())).is_ok();
        (is_in_range && zero_point.fract() == 0.0 && (256.0 * scale).is_finite()).then_some((dtype, quant))
    }

    /// The quantizations with which the two [`Builder::split_bytes`] of a value add up to its real value. Each byte has
    /// that byte of the zero point, so a convolution's padding is a real 0 in both.
    pub fn quants_of_bytes(self, Quant { scale, zero_point }: Quant) -> [Quant; 2] {
        let unsigned = zero_point - self.lowest();
        [Quant::new(256.0 * scale, unsigned / 256), Quant::new(scale, unsigned % 256)]
    }
}

impl Builder {
    /// Rounds real values to 16-bit integers. Tensors of zero points are `F32` too.
    pub(crate) fn quantize_wide(&mut self, x: Value, dtype: Int16, by: Quantization) -> Result<Value> {
        by.scale.fixed().map_or(Ok(()), |scale| Quant::new(scale, 0).check_as_target(DType::U8))?;
        let [scale, zero_point] = terms(by);
        self.in_f32(x, dtype.rounding(scale, zero_point))
    }

    /// The real values of 16-bit integers.
    pub(crate) fn dequantize_wide(&mut self, stored: Value, by: Quantization) -> Result<Value> {
        let [scale, zero_point] = terms(by);
        self.in_f32(stored, vec![step(Binary::Sub, zero_point), step(Binary::Mul, scale)])
    }

    /// The high and the low byte of 16-bit integers, counted from the lowest value of their type, as `U8`.
    pub(crate) fn split_bytes(&mut self, stored: Value, dtype: Int16) -> Result<[Value; 2]> {
        let (src, lowest) = (self.operand(stored)?, dtype.lowest() as f32);
        let bytes = Operand::new(TensorDesc::new(DType::U8, src.dims())?);
        // Rounding from the middle of a run of 256 rounds down, and never meets a tie.
        let (centered, high) = (step(Binary::Sub, lowest + 127.5), Quant::new(256.0, 0));
        let remainder = vec![
            centered.clone(),
            Unary::Requantize(DType::U8, high).into(),
            PostOp::Binary(Binary::Sub, [Earlier(0), Previous]),
            step(Binary::Sub, lowest),
        ];
        Ok([
            self.compute(Op::Pointwise { src: src.clone() }, vec![centered], bytes.clone().quantized(high))?,
            self.compute(Op::Pointwise { src }, remainder, bytes.quantized(Quant::IDENTITY))?,
        ])
    }

    fn in_f32(&mut self, x: Value, chain: Vec<PostOp>) -> Result<Value> {
        let src = self.operand(x)?;
        let dst = TensorDesc::new(DType::F32, src.dims())?;
        self.compute(Op::Pointwise { src }, chain, dst.into())
    }
}

fn terms(Quantization { scale, zero_point }: Quantization) -> [Term; 2] {
    let scale = match scale {
        Param::Fixed(scale) => Scalar(scale),
        Param::Tensor(scales) => Term::Tensor(scales),
    };
    match zero_point {
        Param::Fixed(zero_point) => [scale, Scalar(zero_point as f32)],
        Param::Tensor(zero_points) => [scale, Term::Tensor(zero_points)],
    }
}
