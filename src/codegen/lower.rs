//! Lowers a problem's post-ops and the quantization of its result to a [`Chain`].
//!
//! Scales, offsets and clamps are carried along as an [`Affine`] form, and become instructions only where a function
//! needs the number itself. A convolution's `add + relu` into u8 ends up as two FMAs.

use super::affine::Affine;
use super::chain::{Arithmetic, Chain, Dialect, Function, Load, Memory, Value};
use super::emit::{FIRST, Lowering};
use crate::error::Result;
use crate::op::{Binary, Operand, Param, PostOp, Problem, Term, Unary};
use crate::tensor::{DType, Quant};

/// The unit that [`Function::NearestByte`] counts in.
const BYTE_UNIT: f64 = 1.0 / (1 << 23) as f64;

impl Chain {
    /// The chain of a kernel that supplies the operation's result.
    pub fn after_op(problem: &Problem) -> Result<Self> {
        Lowering::of_problem(problem, false, |_| Ok(Affine::of(FIRST, false)))
    }

    /// As [`Self::after_op`], for a kernel whose values are never NaN.
    pub fn after_finite_op(problem: &Problem) -> Result<Self> {
        Lowering::of_problem(problem, false, |_| Ok(Affine::of(FIRST, true)))
    }

    /// As [`Self::after_op`], for a kernel that scales its value anyway, and so takes on the chain's first affine form.
    pub fn after_scaling(problem: &Problem, never_nan: bool) -> Result<Self> {
        Lowering::of_problem(problem, true, |_| Ok(Affine::of(FIRST, never_nan)))
    }

    /// The chain of a kernel that supplies nothing: it starts by loading `src`.
    pub fn from_source(problem: &Problem, src: &Operand) -> Result<Self> {
        Lowering::of_problem(problem, false, |lowering| lowering.read(src))
    }

    /// The chain of a product on tensor cores. Its kernel scales and offsets each accumulator anyway, so the chain's first
    /// affine form is left to it. The steps in `before` come ahead of the problem's own post-ops.
    pub fn after_accumulators(problem: &Problem, before: &[(Binary, Operand)]) -> Result<Self> {
        Lowering::of_problem(problem, true, |lowering| {
            before.iter().try_fold(
                Affine::of(FIRST, problem.op().is_integer_product()),
                |value, (function, operand)| {
                    let other = lowering.read(operand)?;
                    Ok(lowering.binary(*function, value, other))
                },
            )
        })
    }

    /// Any post-ops, in any dialect. They start by loading `src` if it is given, and else from the kernel's value.
    pub fn new(
        dialect: Dialect,
        arithmetic: Arithmetic,
        src: Option<&Operand>,
        post_ops: &[PostOp],
        dst: &Operand,
    ) -> Result<Self> {
        let mut lowering = Lowering::new(dialect, arithmetic, dst.desc);
        let first = src.map_or(Ok(Affine::of(FIRST, false)), |src| lowering.read(src))?;
        lowering.finish(first, post_ops, dst)
    }
}

impl Lowering {
    /// `start` gives the value that the post-ops begin with.
    fn of_problem(
        problem: &Problem,
        can_scale_first: bool,
        start: impl FnOnce(&mut Self) -> Result<Affine>,
    ) -> Result<Chain> {
        let in_integers = problem.computes_in_integers() || problem.yields_sums();
        let arithmetic = if in_integers { Arithmetic::Integer } else { Arithmetic::Real };
        let mut lowering =
            Self { can_scale_first, ..Self::new(Dialect::Scalar, arithmetic, problem.dst().desc) };
        let first = start(&mut lowering)?;
        lowering.finish(first, problem.post_ops(), problem.dst())
    }

    fn finish(mut self, first: Affine, post_ops: &[PostOp], dst: &Operand) -> Result<Chain> {
        let mut values = vec![first];
        for (step, post_op) in post_ops.iter().enumerate() {
            let readers = post_op.terms().iter().filter(|term| **term == Term::Previous).count()
                + post_ops
                    .iter()
                    .flat_map(PostOp::terms)
                    .filter(|term| **term == Term::Earlier(step))
                    .count();
            // An affine form that is read twice would be computed twice, so its instructions are emitted now.
            if readers > 1 {
                values[step] = self.computed(values[step].clone());
            }
            values.push(self.post_op(post_op, &values)?);
        }
        let never_nan = values[post_ops.len()].never_nan;
        let result = self.stored(values.swap_remove(post_ops.len()), dst)?;
        Ok(Chain { result, never_nan, ..self.chain })
    }

    fn in_integers(&self) -> bool {
        self.chain.arithmetic == Arithmetic::Integer
    }

    fn post_op(&mut self, post_op: &PostOp, values: &[Affine]) -> Result<Affine> {
        let mut term = |term: &Term| match term {
            Term::Previous => Ok(values[values.len() - 1].clone()),
            Term::Earlier(steps) => Ok(values[*steps].clone()),
            Term::Scalar(value) => Ok(Affine::constant((*value).into())),
            Term::Tensor(operand) => self.read(operand),
            Term::Destination(quant) => self.load(self.chain.dst, Memory::Destination, *quant),
        };
        Ok(match post_op {
            PostOp::Unary(function, x) => {
                let x = term(x)?;
                self.unary(*function, x)
            }
            PostOp::Binary(function, [a, b]) => {
                let (a, b) = (term(a)?, term(b)?);
                self.binary(*function, a, b)
            }
            PostOp::Ternary(function, [a, b, c]) => {
                let arguments = [term(a)?, term(b)?, term(c)?];
                self.call(Function::Ternary(*function), arguments)
            }
        })
    }

    fn unary(&mut self, function: Unary, x: Affine) -> Affine {
        match function {
            _ if self.in_integers() => self.call(Function::Unary(function), [x]),
            Unary::Relu => x.clamped(0.0, f64::INFINITY),
            Unary::Neg => self.scaled(x, -1.0),
            Unary::Clip { low, high } => x.clamped(low.into(), high.into()),
            Unary::Linear { alpha, beta } => self.linear(x, alpha, beta),
            Unary::HardSigmoid { alpha, beta } if self.is_scalar() => {
                self.linear(x, alpha, beta).clamped(0.0, 1.0)
            }
            Unary::LeakyRelu { slope } if self.is_scalar() => {
                self.call(Function::LeakyRelu, [x, Affine::constant(slope.into())])
            }
            Unary::Requantize(dtype, quant) if self.dialect != Dialect::Vector => {
                self.requantized(x, dtype, quant)
            }
            Unary::Narrow(dtype) if !matches!(dtype, DType::F16 | DType::BF16) => x,
            _ => {
                let stays_finite = !matches!(
                    function,
                    Unary::Exp | Unary::Log | Unary::Sqrt | Unary::Sin | Unary::Cos | Unary::Narrow(_)
                );
                Affine { never_nan: x.never_nan && stays_finite, ..self.call(Function::Unary(function), [x]) }
            }
        }
    }

    fn binary(&mut self, function: Binary, a: Affine, b: Affine) -> Affine {
        match (function, a.as_constant(), b.as_constant()) {
            _ if self.in_integers() => self.call(Function::Binary(function), [a, b]),
            (_, None, None) if self.dialect == Dialect::PostOps => self.with_stored_operand(function, a, b),
            (_, None, None) if self.dialect == Dialect::Vector => {
                self.call(Function::Binary(function), [a, b])
            }
            (Binary::Sub, _, Some(offset)) if !self.is_scalar() => {
                self.binary(Binary::Add, a, Affine::constant(-offset))
            }
            // The affine form cannot say that adding 0 turns -0 into 0.
            (Binary::Add, None, Some(zero @ 0.0)) | (Binary::Add | Binary::Sub, Some(zero @ 0.0), None)
                if !self.is_scalar() =>
            {
                let alpha = if function == Binary::Sub { -1.0 } else { 1.0 };
                let x = if a.as_constant().is_some() { b } else { a };
                self.call(Function::Unary(Unary::Linear { alpha, beta: zero as f32 }), [x])
            }
            (Binary::Add, ..) => self.rounded_sum(a, b),
            (Binary::Sub, ..) => {
                let negated = self.scaled(b, -1.0);
                self.rounded_sum(a, negated)
            }
            (Binary::Mul, _, Some(factor)) => self.scaled(a, factor),
            (Binary::Mul, Some(factor), _) => self.scaled(b, factor),
            (Binary::Max, _, Some(low)) => a.clamped(low, f64::INFINITY),
            (Binary::Min, _, Some(high)) => a.clamped(f64::NEG_INFINITY, high),
            (Binary::Mul, ..) if self.is_scalar() => Affine {
                never_nan: a.never_nan && b.never_nan,
                ..self.call(Function::Binary(function), [a, b])
            },
            _ => self.call(Function::Binary(function), [a, b]),
        }
    }

    /// Puts a load second, and moves its scale and zero point onto the other side where the algebra allows:
    /// `x + scale * (stored - zero_point)` is `scale * ((x / scale - zero_point) + stored)`.
    fn with_stored_operand(&mut self, function: Binary, a: Affine, b: Affine) -> Affine {
        let (function, x, load) = match (function, a.as_load(), b.as_load()) {
            (_, _, Some(load)) => (function, a, load),
            (Binary::Add | Binary::Mul | Binary::Min | Binary::Max, Some(load), _) => (function, b, load),
            (Binary::Sub, Some(load), _) => (Binary::Add, self.scaled(b, -1.0), load),
            _ => return self.call(Function::Binary(function), [a, b]),
        };
        let Load { desc, ref memory, quant } = self.chain.loads[load];
        let (memory, scale) = (memory.clone(), f64::from(quant.scale));
        let x = match (function, &memory) {
            (Binary::Add | Binary::Sub, Memory::Operand(_))
                if desc.dtype().is_int8() && quant.scale.recip().is_normal() =>
            {
                let steps = self.scaled(x, 1.0 / scale);
                let shift = if function == Binary::Add { -quant.zero_point } else { quant.zero_point };
                self.rounded_sum(steps, Affine::constant(shift.into()))
            }
            (Binary::Mul, _) if quant.zero_point == 0 => x,
            _ => return self.call(Function::Binary(function), [x, Affine::of(Value::Load(load), false)]),
        };
        self.chain.loads.push(Load { desc, memory, quant: Quant::IDENTITY });
        let stored = Affine::of(Value::Load(self.chain.loads.len() - 1), false);
        let steps = self.call(Function::Binary(function), [x, stored]);
        self.scaled(steps, scale)
    }

    /// `x / scale`, which counts quantization steps, with NaN as 0.
    fn in_steps(&mut self, x: Affine, scale: f32) -> Affine {
        let steps = self.scaled(x, 1.0 / f64::from(scale));
        if steps.never_nan {
            steps
        } else {
            Affine { never_nan: true, ..self.call(Function::NanToZero, [steps]) }
        }
    }

    /// The real value that `x` has after a quantize and a dequantize.
    fn requantized(&mut self, x: Affine, dtype: DType, quant: Quant) -> Affine {
        let (low, high) = step_range(dtype, quant);
        if self.dialect == Dialect::PostOps {
            let steps = self.scaled(x, 1.0 / f64::from(quant.scale)).clamped(low, high);
            let rounded = self.call(Function::Unary(Unary::Round), [steps]);
            return self.scaled(rounded, quant.scale.into());
        }
        let steps = self.in_steps(x, quant.scale).saturating_at(low, high);
        // Shifting by an odd number would send ties to the odd side, so the byte counts from the even end of the range.
        let (sign, zero) = if low % 2.0 == 0.0 { (1.0, -low) } else { (-1.0, high) };
        let signed = self.scaled(steps, sign);
        let byte = self.sum(signed, Affine::constant(zero));
        let rounded = self.call(Function::NearestByte, [byte, Affine::constant(-zero * BYTE_UNIT)]);
        self.scaled(Affine { never_nan: true, ..rounded }, sign * f64::from(quant.scale) / BYTE_UNIT)
    }

    /// The number that the store rounds and saturates.
    fn stored(&mut self, x: Affine, dst: &Operand) -> Result<Value> {
        let value = match dst.fixed_quant() {
            Some(_) if self.in_integers() || !dst.dtype().is_int8() => x,
            Some(quant) if !self.is_scalar() => {
                self.chain.dst_quant = quant;
                x
            }
            Some(quant) => {
                let (low, high) = step_range(dst.dtype(), quant);
                // The store itself turns NaN into 0.
                let x = Affine { never_nan: x.never_nan || quant.zero_point == 0, ..x };
                let steps = self.in_steps(x, quant.scale).saturating_at(low, high);
                // Adding an odd zero point before rounding would send ties to the odd side. Inverting the bits
                // mirrors the type's range, and there the zero point is even.
                self.chain.complemented = quant.zero_point % 2 != 0;
                let (sign, zero_point) = match (self.chain.complemented, dst.dtype()) {
                    (false, _) => (1.0, quant.zero_point),
                    (true, DType::S8) => (-1.0, -1 - quant.zero_point),
                    (true, _) => (-1.0, 255 - quant.zero_point),
                };
                let steps = self.scaled(steps, sign);
                self.sum(steps, Affine::constant(zero_point.into()))
            }
            None => {
                let (scale, zero_point) = (self.param(dst.scale())?, self.param(dst.zero_point())?);
                if self.is_scalar() {
                    let steps = self.call(Function::Binary(Binary::Div), [x, scale]);
                    let steps = self.call(Function::NanToZero, [steps]);
                    self.call(Function::RoundAndAdd, [steps, zero_point])
                } else {
                    self.call(Function::Quantize, [x, scale, zero_point])
                }
            }
        };
        Ok(self.emit(value))
    }

    /// An operand's real values.
    fn read(&mut self, operand: &Operand) -> Result<Affine> {
        let memory = Memory::Operand(operand.source.clone());
        if let Some(quant) = operand.fixed_quant() {
            return self.load(operand.desc, memory, quant);
        }
        let fixed_zero_point = operand.zero_point().fixed();
        let mut value = self.load(operand.desc, memory, Quant::new(1.0, fixed_zero_point.unwrap_or(0)))?;
        if fixed_zero_point.is_none() {
            let zero_point = self.param(operand.zero_point())?;
            let never_nan = self.is_scalar() && value.never_nan && zero_point.never_nan;
            value = Affine { never_nan, ..self.call(Function::Binary(Binary::Sub), [value, zero_point]) };
        }
        let scale = self.param(operand.scale())?;
        Ok(self.binary(Binary::Mul, value, scale))
    }

    fn param<T: Copy + Into<f64>>(&mut self, param: &Param<T>) -> Result<Affine> {
        match param {
            Param::Fixed(value) => Ok(Affine::constant((*value).into())),
            Param::Tensor(operand) => self.read(operand),
        }
    }
}

/// The least and the greatest `stored - zero_point` of an 8-bit type.
fn step_range(dtype: DType, quant: Quant) -> (f64, f64) {
    let lowest = if dtype == DType::S8 { -128 } else { 0 } - quant.zero_point;
    (lowest.into(), (lowest + 255).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_folds_into_an_offset_that_cancels() {
        let problem: Problem = "softmax 4x4 f32 add:12582912+sub:12582912+mul:0.5+add:0.25".parse().unwrap();
        let mut scalars = Chain::after_op(&problem).unwrap().scalars;
        scalars.sort_by(f64::total_cmp);
        assert_eq!(scalars, [-12_582_912.0, 0.25, 0.5, 12_582_912.0]);
    }
}
