//! A problem's post-ops and final rounding, lowered to the few steps that a kernel runs for each value.
//!
//! Scales, offsets and clamps compose, so they are carried along as a [`Pending`] value and cost instructions
//! only where something needs the number itself. A conv's `add + relu` into u8 ends up as two FMAs.

use super::pending::Pending;
use crate::backend::cuda::program::Address;
use crate::error::Result;
use crate::op::{Binary, Operand, Param, PostOp, Problem, Term, Ternary, Unary};
use crate::tensor::{DType, Quant, TensorDesc};

/// Something that a step reads; see epilogue.cuh.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Register {
    Value(usize),
    Load(usize),
    Scalar(usize),
}

/// The value that the kernel hands to the chain.
const FIRST: Register = Register::Value(0);

/// What `nearest_byte` counts in.
const BYTE_UNIT: f64 = 1.0 / (1 << 23) as f64;

/// A tensor that the chain reads, broadcast to the result.
pub(in crate::backend::cuda) struct Load {
    pub desc: TensorDesc,
    pub address: Address,
    pub zero_point: i32,
}

pub(in crate::backend::cuda) struct Chain<'a> {
    pub(super) problem: &'a Problem,
    pub(super) in_integers: bool,
    /// Each is a function of functions.cuh and its arguments.
    pub(super) steps: Vec<(&'static str, Vec<Register>)>,
    pub(super) loads: Vec<Load>,
    pub(super) scalars: Vec<f64>,
    pub(super) result: Register,
    /// Whether the store inverts the bits of the rounded result.
    pub(super) complemented: bool,
    /// Whether the result goes to memory, so that its layout matters.
    pub(super) is_stored: bool,
    /// Whether the kernel can still be asked to scale and offset its value.
    first_is_open: bool,
    /// The kernel must hand over `scale * value + offset`.
    pub first_scale: f64,
    pub first_offset: f64,
}

impl<'a> Chain<'a> {
    /// The chain of a kernel that computes real values, or 64-bit integers if the problem is in integers.
    pub(in crate::backend::cuda) fn after_op(problem: &'a Problem) -> Result<Self> {
        Self::new(problem, false, |_| Ok(Pending::of(FIRST, false)))
    }

    /// As [`Self::after_op`], for a kernel whose values are never NaN.
    pub(in crate::backend::cuda) fn after_numbers(problem: &'a Problem) -> Result<Self> {
        Self::new(problem, false, |_| Ok(Pending::of(FIRST, true)))
    }

    /// The chain of a kernel that computes nothing: it starts by loading `src`.
    pub(in crate::backend::cuda) fn from_source(problem: &'a Problem, src: &Operand) -> Result<Self> {
        Self::new(problem, false, |chain| chain.read(src))
    }

    /// The chain of a kernel whose values are finite, and which applies `first_scale` and `first_offset` for free.
    /// Each of `before` is applied first, with a tensor that broadcasts to the result.
    pub(in crate::backend::cuda) fn after_sums(
        problem: &'a Problem,
        before: &[(Binary, Operand)],
    ) -> Result<Self> {
        Self::new(problem, true, |chain| {
            before.iter().try_fold(Pending::of(FIRST, true), |value, (function, operand)| {
                let other = chain.read(operand)?;
                Ok(chain.binary(*function, value, other))
            })
        })
    }

    /// The same chain for a kernel that keeps the result to itself, so that only the loads decide how rows merge.
    pub(in crate::backend::cuda) fn never_stored(self) -> Self {
        Self { is_stored: false, ..self }
    }

    fn new(
        problem: &'a Problem,
        first_is_open: bool,
        start: impl FnOnce(&mut Self) -> Result<Pending>,
    ) -> Result<Self> {
        let mut chain = Self {
            problem,
            in_integers: problem.computes_in_integers() || problem.yields_sums(),
            steps: Vec::new(),
            loads: Vec::new(),
            scalars: Vec::new(),
            result: FIRST,
            complemented: false,
            is_stored: true,
            first_is_open,
            first_scale: 1.0,
            first_offset: 0.0,
        };
        let mut values = vec![start(&mut chain)?];
        for (step, post_op) in problem.post_ops().iter().enumerate() {
            let readers = post_op.terms().iter().filter(|term| **term == Term::Previous).count()
                + problem.terms().filter(|term| **term == Term::Earlier(step)).count();
            if readers > 1 {
                values[step] = chain.settled(values[step].clone());
            }
            let next = chain.post_op(post_op, &values)?;
            values.push(next);
        }
        chain.result = chain.stored(values.swap_remove(problem.post_ops().len()))?;
        Ok(chain)
    }

    fn post_op(&mut self, post_op: &PostOp, values: &[Pending]) -> Result<Pending> {
        let mut term = |term: &Term| match term {
            Term::Previous => Ok(values[values.len() - 1].clone()),
            Term::Earlier(steps) => Ok(values[*steps].clone()),
            Term::Scalar(value) => Ok(Pending::constant((*value).into())),
            Term::Tensor(operand) => self.read(operand),
            Term::Destination(Quant { scale, zero_point }) => {
                let stored = self.load(self.problem.dst().desc, Address::Destination, *zero_point)?;
                Ok(self.scaled(stored, (*scale).into()))
            }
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
                self.call(if *function == Ternary::Where { "where" } else { "lerp" }, arguments)
            }
        })
    }

    fn unary(&mut self, function: Unary, x: Pending) -> Pending {
        let name = match function {
            Unary::Relu if self.in_integers => "relu",
            Unary::Neg if self.in_integers => "neg",
            Unary::Relu => return x.clamped(0.0, f64::INFINITY),
            Unary::Neg => return self.scaled(x, -1.0),
            Unary::Clip { low, high } => return x.clamped(low.into(), high.into()),
            Unary::Linear { alpha, beta } => return self.linear(x, alpha, beta),
            Unary::HardSigmoid { alpha, beta } => return self.linear(x, alpha, beta).clamped(0.0, 1.0),
            Unary::LeakyRelu { slope } => {
                return self.call("leaky_relu", [x, Pending::constant(slope.into())]);
            }
            Unary::Requantize(dtype, quant) => return self.requantized(x, dtype, quant),
            Unary::Narrow(DType::F16) => "nearest_f16",
            Unary::Narrow(DType::BF16) => "nearest_bf16",
            Unary::Narrow(_) => return x,
            Unary::HardSwish => "hardswish",
            Unary::Sigmoid => "sigmoid",
            Unary::Tanh => "tanh",
            Unary::Silu => "silu",
            Unary::Gelu => "gelu",
            Unary::GeluTanh => "gelu_tanh",
            Unary::Abs => "abs",
            Unary::Exp => "exp",
            Unary::Log => "log",
            Unary::Sqrt => "sqrt",
            Unary::Erf => "erf",
            Unary::Floor => "floor",
            Unary::Ceil => "ceil",
            Unary::Round => "round",
            Unary::Trunc => "trunc",
        };
        // The others make a finite number of a finite one, so the store need not look for NaN after them.
        let never_nan = x.never_nan && !["exp", "log", "sqrt", "nearest_f16", "nearest_bf16"].contains(&name);
        Pending { never_nan, ..self.call(name, [x]) }
    }

    fn binary(&mut self, function: Binary, a: Pending, b: Pending) -> Pending {
        let constants = if self.in_integers { (None, None) } else { (a.as_constant(), b.as_constant()) };
        let name = match (function, constants) {
            (Binary::Add, _) if !self.in_integers => return self.sum(a, b),
            (Binary::Sub, _) if !self.in_integers => {
                let negated = self.scaled(b, -1.0);
                return self.sum(a, negated);
            }
            (Binary::Mul, (_, Some(factor))) => return self.scaled(a, factor),
            (Binary::Mul, (Some(factor), _)) => return self.scaled(b, factor),
            (Binary::Max, (_, Some(low))) => return a.clamped(low, f64::INFINITY),
            (Binary::Min, (_, Some(high))) => return a.clamped(f64::NEG_INFINITY, high),
            (Binary::Add, _) => "add",
            (Binary::Sub, _) => "sub",
            (Binary::Mul, _) => "mul",
            (Binary::Div, _) => "div",
            (Binary::Min, _) => "min",
            (Binary::Max, _) => "max",
            (Binary::Pow, _) => "pow",
            (Binary::Remainder, _) => "remainder",
            (Binary::FloorDivide, _) => "floor_divide",
            (Binary::Fmod, _) => "fmod",
            (Binary::Eq, _) => "eq",
            (Binary::Ne, _) => "ne",
            (Binary::Gt, _) => "gt",
            (Binary::Lt, _) => "lt",
            (Binary::Ge, _) => "ge",
            (Binary::Le, _) => "le",
            (Binary::And, _) => "both",
            (Binary::Or, _) => "either",
            (Binary::BitAnd, _) => "bit_and",
            (Binary::BitOr, _) => "bit_or",
            (Binary::BitXor, _) => "bit_xor",
        };
        self.call(name, [a, b])
    }

    fn linear(&mut self, x: Pending, alpha: f32, beta: f32) -> Pending {
        let scaled = self.scaled(x, alpha.into());
        self.sum(scaled, Pending::constant(beta.into()))
    }

    fn scaled(&mut self, x: Pending, factor: f64) -> Pending {
        x.scaled(factor).unwrap_or_else(|| self.call("mul", [x, Pending::constant(factor)]))
    }

    fn sum(&mut self, a: Pending, b: Pending) -> Pending {
        if let Some(sum) = a.plus(&b) {
            return sum;
        }
        let [a, b] = [a, b].map(|side| if side.is_clamped() { self.settled(side) } else { side });
        a.plus(&b).unwrap_or_else(|| self.call("add", [a, b]))
    }

    /// The value in steps of `scale`, with NaN as 0.
    fn in_steps(&mut self, x: Pending, scale: f32) -> Pending {
        let steps = self.scaled(x, 1.0 / f64::from(scale));
        if steps.never_nan { steps } else { Pending { never_nan: true, ..self.call("nan_to_zero", [steps]) } }
    }

    fn requantized(&mut self, x: Pending, dtype: DType, quant: Quant) -> Pending {
        let (low, high) = step_range(dtype, quant);
        let steps = self.in_steps(x, quant.scale).saturating_at(low, high);
        // The byte counts from whichever end of the range is even, which keeps ties even.
        let (sign, zero) = if low % 2.0 == 0.0 { (1.0, -low) } else { (-1.0, high) };
        let signed = self.scaled(steps, sign);
        let byte = self.sum(signed, Pending::constant(zero));
        let rounded = self.call("nearest_byte", [byte, Pending::constant(-zero * BYTE_UNIT)]);
        self.scaled(Pending { never_nan: true, ..rounded }, sign * f64::from(quant.scale) / BYTE_UNIT)
    }

    /// The number that the store rounds and saturates.
    fn stored(&mut self, x: Pending) -> Result<Register> {
        let dst = self.problem.dst();
        let value = match dst.fixed_quant() {
            Some(_) if self.in_integers || !dst.dtype().is_int8() => x,
            Some(quant) => {
                let (low, high) = step_range(dst.dtype(), quant);
                // The store itself turns NaN into 0.
                let x = Pending { never_nan: x.never_nan || quant.zero_point == 0, ..x };
                let steps = self.in_steps(x, quant.scale).saturating_at(low, high);
                // Adding an odd zero point before rounding would send ties to the odd side. Inverting the bits
                // mirrors the type's range, and there the zero point is even.
                self.complemented = quant.zero_point % 2 != 0;
                let (sign, zero_point) = match (self.complemented, dst.dtype()) {
                    (false, _) => (1.0, quant.zero_point),
                    (true, DType::S8) => (-1.0, -1 - quant.zero_point),
                    (true, _) => (-1.0, 255 - quant.zero_point),
                };
                let steps = self.scaled(steps, sign);
                self.sum(steps, Pending::constant(zero_point.into()))
            }
            None => {
                let (scale, zero_point) = (self.param(dst.scale())?, self.param(dst.zero_point())?);
                let steps = self.call("div", [x, scale]);
                let steps = self.call("nan_to_zero", [steps]);
                self.call("round_and_add", [steps, zero_point])
            }
        };
        Ok(self.register(value))
    }

    /// An operand's real values.
    fn read(&mut self, operand: &Operand) -> Result<Pending> {
        let fixed_zero_point = operand.zero_point().fixed();
        let mut value = self.load(operand.desc, Address::of(operand), fixed_zero_point.unwrap_or(0))?;
        if operand.quantization.is_none() {
            return Ok(value);
        }
        if fixed_zero_point.is_none() {
            let zero_point = self.param(operand.zero_point())?;
            value = self.call("sub", [value, zero_point]);
        }
        let scale = self.param(operand.scale())?;
        Ok(self.binary(Binary::Mul, value, scale))
    }

    fn param<T: Copy + Into<f64>>(&mut self, param: &Param<T>) -> Result<Pending> {
        match param {
            Param::Fixed(value) => Ok(Pending::constant((*value).into())),
            Param::Tensor(operand) => self.read(operand),
        }
    }

    fn load(&mut self, desc: TensorDesc, address: Address, zero_point: i32) -> Result<Pending> {
        self.loads.push(Load { desc: desc.broadcast_to(self.problem.dst().dims())?, address, zero_point });
        Ok(Pending::of(Register::Load(self.loads.len() - 1), !desc.dtype().is_float()))
    }

    fn call<const COUNT: usize>(&mut self, function: &'static str, arguments: [Pending; COUNT]) -> Pending {
        let arguments = arguments.map(|argument| self.register(argument));
        Pending::of(self.step(function, &arguments), false)
    }

    /// The same value with nothing left pending.
    fn settled(&mut self, value: Pending) -> Pending {
        let never_nan = value.never_nan;
        Pending::of(self.register(value), never_nan)
    }

    /// Emits the steps that compute a pending value.
    fn register(&mut self, value: Pending) -> Register {
        if let Some(constant) = value.as_any_constant() {
            return self.scalar(constant);
        }
        let Pending { mut terms, mut offset, low, high, .. } = value;
        if let Some(term) = terms.iter_mut().find(|(register, _)| *register == FIRST && self.first_is_open) {
            self.first_is_open = false;
            (self.first_scale, self.first_offset) = (term.1, offset);
            (term.1, offset) = (1.0, 0.0);
        }
        // A term that needs no multiplication starts the sum for free.
        terms.sort_by_key(|&(_, factor)| factor != 1.0);
        let mut total = (offset != 0.0).then(|| self.scalar(offset));
        for (register, factor) in terms {
            let factor = (factor != 1.0).then(|| self.scalar(factor));
            total = Some(match (factor, total) {
                (None, None) => register,
                (None, Some(total)) => self.step("add", &[register, total]),
                (Some(factor), None) => self.step("mul", &[register, factor]),
                (Some(factor), Some(total)) => self.step("fma", &[register, factor, total]),
            });
        }
        let mut total = total.expect("a value that is not constant has a term");
        for (function, bound, idle) in [("max", low, f64::NEG_INFINITY), ("min", high, f64::INFINITY)] {
            if bound != idle {
                let bound = self.scalar(bound);
                total = self.step(function, &[total, bound]);
            }
        }
        total
    }

    fn step(&mut self, function: &'static str, arguments: &[Register]) -> Register {
        self.steps.push((function, arguments.to_vec()));
        Register::Value(self.steps.len())
    }

    fn scalar(&mut self, value: f64) -> Register {
        self.scalars.push(value);
        Register::Scalar(self.scalars.len() - 1)
    }
}

/// The lowest and highest number of steps from zero that an 8-bit type holds.
fn step_range(dtype: DType, quant: Quant) -> (f64, f64) {
    let lowest = if dtype == DType::S8 { -128 } else { 0 } - quant.zero_point;
    (lowest.into(), (lowest + 255).into())
}
