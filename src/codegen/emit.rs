//! A chain under construction. It folds constants into [`Affine`] forms, and emits instructions for those on demand.

use super::affine::Affine;
use super::chain::{Arithmetic, Chain, Dialect, Function, Instruction, Load, Memory, Value};
use crate::error::Result;
use crate::op::{Binary, Unary};
use crate::tensor::{Quant, TensorDesc};

/// The value that the kernel supplies.
pub(super) const FIRST: Value = Value::Computed(0);

const ADD: Function = Function::Binary(Binary::Add);
const MUL: Function = Function::Binary(Binary::Mul);

/// An offset from which on `f32` loses much of what is added to it.
const LARGE_OFFSET: f64 = 4096.0;

pub(super) struct Lowering {
    pub chain: Chain,
    pub dialect: Dialect,
    /// Whether the kernel can still be asked to scale and offset its value.
    pub can_scale_first: bool,
}

impl Lowering {
    pub fn new(dialect: Dialect, arithmetic: Arithmetic, dst: TensorDesc) -> Self {
        let chain = Chain {
            arithmetic,
            instructions: Vec::new(),
            loads: Vec::new(),
            scalars: Vec::new(),
            result: FIRST,
            never_nan: false,
            dst,
            dst_quant: Quant::IDENTITY,
            complemented: false,
            first_scale: 1.0,
            first_offset: 0.0,
        };
        Self { chain, dialect, can_scale_first: false }
    }

    pub fn is_scalar(&self) -> bool {
        self.dialect == Dialect::Scalar
    }

    pub fn linear(&mut self, x: Affine, alpha: f32, beta: f32) -> Affine {
        let scaled = self.scaled(x, alpha.into());
        self.rounded_sum(scaled, Affine::constant(beta.into()))
    }

    pub fn scaled(&mut self, x: Affine, factor: f64) -> Affine {
        let rounds = !self.is_scalar() && factor != 1.0 && x.must_round_before(factor);
        let x = if rounds { self.computed(x) } else { x };
        x.scaled(factor).unwrap_or_else(|| self.call(MUL, [x, Affine::constant(factor)]))
    }

    /// A sum that the model wrote, whose sides keep their own rounding wherever that can matter.
    pub fn rounded_sum(&mut self, a: Affine, b: Affine) -> Affine {
        let rounds = |x: &Affine, other: &Affine| {
            x.rounds_before_adding(other)
                || !self.is_scalar() && other.offset != 0.0 && x.must_round_before(1.0)
        };
        let (a_rounds, b_rounds) = (rounds(&a, &b), rounds(&b, &a));
        // What is left after a large offset cancels is exact, and folding a later constant into that offset would spoil it.
        let is_exact =
            a_rounds && a.offset.abs() >= LARGE_OFFSET || b_rounds && b.offset.abs() >= LARGE_OFFSET;
        let [a, b] =
            [(a, a_rounds), (b, b_rounds)].map(|(x, rounds)| if rounds { self.computed(x) } else { x });
        let sum = self.sum(a, b);
        if is_exact { self.computed(sum) } else { sum }
    }

    pub fn sum(&mut self, a: Affine, b: Affine) -> Affine {
        if let Some(sum) = a.plus(&b) {
            return sum;
        }
        let [a, b] = [a, b].map(|side| if side.is_clamped() { self.computed(side) } else { side });
        a.plus(&b).unwrap_or_else(|| self.call(ADD, [a, b]))
    }

    pub fn load(&mut self, desc: TensorDesc, memory: Memory, mut quant: Quant) -> Result<Affine> {
        // In registers the scale is free, since it folds into whatever reads the value.
        let folded_scale = if self.is_scalar() { std::mem::replace(&mut quant.scale, 1.0) } else { 1.0 };
        let never_nan = !desc.dtype().is_float() || self.is_scalar() && is_moderate_constant(&memory);
        self.chain.loads.push(Load { desc: desc.broadcast_to(self.chain.dst.dims())?, memory, quant });
        let value = Affine::of(Value::Load(self.chain.loads.len() - 1), never_nan);
        Ok(self.scaled(value, folded_scale.into()))
    }

    /// Emits a function that has no affine form, after the instructions for its arguments.
    pub fn call<const COUNT: usize>(&mut self, function: Function, arguments: [Affine; COUNT]) -> Affine {
        let arguments = arguments.map(|argument| self.emit(argument));
        Affine::of(self.instruction(function, &arguments), false)
    }

    /// Emits the instructions for an affine form, and gives the plain form of their result.
    pub fn computed(&mut self, value: Affine) -> Affine {
        let never_nan = value.never_nan;
        Affine::of(self.emit(value), never_nan)
    }

    /// Emits the instructions that compute an affine form.
    pub fn emit(&mut self, value: Affine) -> Value {
        if let Some(constant) = value.as_any_constant() {
            return self.scalar(constant);
        }
        let Affine { mut terms, mut offset, low, high, .. } = value;
        if let Some(term) = terms.iter_mut().find(|(value, _)| *value == FIRST && self.can_scale_first) {
            self.can_scale_first = false;
            (self.chain.first_scale, self.chain.first_offset) = (term.1, offset);
            (term.1, offset) = (1.0, 0.0);
        }
        if !self.is_scalar() {
            let [term] = terms[..] else { unreachable!("only the scalar dialect folds a sum of two values") };
            return self.emit_functions(term, offset, [low, high]);
        }
        // A term that needs no multiplication starts the sum for free.
        terms.sort_by_key(|&(_, factor)| factor != 1.0);
        let mut total = (offset != 0.0).then(|| self.scalar(offset));
        for (value, factor) in terms {
            let factor = (factor != 1.0).then(|| self.scalar(factor));
            total = Some(match (factor, total) {
                (None, None) => value,
                (None, Some(total)) => self.instruction(ADD, &[value, total]),
                (Some(factor), None) => self.instruction(MUL, &[value, factor]),
                (Some(factor), Some(total)) => self.instruction(Function::Fma, &[value, factor, total]),
            });
        }
        let mut total = total.expect("a value that is not constant has a term");
        for (function, bound, unbounded) in
            [(Binary::Max, low, f64::NEG_INFINITY), (Binary::Min, high, f64::INFINITY)]
        {
            if bound != unbounded {
                let bound = self.scalar(bound);
                total = self.instruction(Function::Binary(function), &[total, bound]);
            }
        }
        total
    }

    /// Emits a form of one term as a linear function and then a relu or a clip, leaving out those that do nothing.
    fn emit_functions(&mut self, (mut x, factor): (Value, f64), offset: f64, bounds: [f64; 2]) -> Value {
        if (factor, offset) != (1.0, 0.0) {
            // Adding -0 keeps the sign of a zero.
            let beta = if offset == 0.0 { -0.0 } else { offset as f32 };
            x = self.instruction(Function::Unary(Unary::Linear { alpha: factor as f32, beta }), &[x]);
        }
        match bounds.map(|bound| bound as f32) {
            [f32::NEG_INFINITY, f32::INFINITY] => x,
            [0.0, f32::INFINITY] => self.instruction(Function::Unary(Unary::Relu), &[x]),
            [low, high] => self.instruction(Function::Unary(Unary::Clip { low, high }), &[x]),
        }
    }

    fn instruction(&mut self, function: Function, arguments: &[Value]) -> Value {
        self.chain.instructions.push(Instruction { function, arguments: arguments.to_vec() });
        Value::Computed(self.chain.instructions.len())
    }

    fn scalar(&mut self, value: f64) -> Value {
        self.chain.scalars.push(value);
        Value::Scalar(self.chain.scalars.len() - 1)
    }
}

/// Whether it is a constant, such as a bias, that is quick to scan and too small in value to overflow or to hide a rounding.
fn is_moderate_constant(memory: &Memory) -> bool {
    const MOST_ELEMENTS: usize = 1 << 20;
    const LARGEST: f64 = 4096.0;
    let Memory::Operand(crate::op::Source::Constant(tensor)) = memory else { return false };
    tensor.desc().len() <= MOST_ELEMENTS && tensor.values().all(|value| value.abs() < LARGEST)
}
