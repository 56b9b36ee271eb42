//! Chains as instructions on blocks of elements. Each block goes through all of them while it is in the cache.

use std::collections::BTreeMap;
use std::ops::Range;

use super::lane::{Arithmetic, Lane};
use super::walk::Walk;
use super::{BLOCK, Frame};
use crate::error::Result;
use crate::op::{Binary, Operand, Param, PostOp, Term, Ternary, Unary};
use crate::tensor::{DType, Quant};

/// The lanes that a thread keeps on its stack. A chain that needs more registers gets shorter blocks.
const LANES: usize = 6 * BLOCK;

/// A register holds one block. The first three hold a function's arguments, and the first also its value.
type Register = usize;
const VALUE: Register = 0;
/// Holds the scales or zero points that another register is being combined with.
const PARAMETER: Register = 3;
/// From here on they hold the values that later steps read.
const FIRST_SAVED: Register = 4;

/// The register of each value that is read after the next step, by the number of steps before it.
type Saved = BTreeMap<usize, Register>;

enum Instruction {
    Load(Register, Walk, Quant),
    Fill(Register, f32),
    Copy {
        to: Register,
        from: Register,
    },
    Unary(Unary, Register),
    /// The first register gets the result.
    Binary(Binary, Register, Register),
    Ternary(Ternary),
    Store(Walk, Quant),
    /// Stores 8 bits with one scale and one zero point, which are read from these.
    StoreWith {
        to: Walk,
        params: Box<[Walk; 2]>,
    },
}

pub(super) struct Code {
    instructions: Vec<Instruction>,
    /// Everything that it reads or writes.
    pub tensors: Vec<Operand>,
    dims: Vec<usize>,
    order: Vec<usize>,
    registers: usize,
}

/// A product or a sum with a number as a linear map, which needs no block filled with that number.
fn as_linear(post_op: &PostOp) -> Option<PostOp> {
    let (alpha, beta, term) = match post_op {
        PostOp::Binary(Binary::Mul, [term, Term::Scalar(x)] | [Term::Scalar(x), term]) => (*x, -0.0, term),
        PostOp::Binary(Binary::Add, [term, Term::Scalar(x)] | [Term::Scalar(x), term]) => (1.0, *x, term),
        _ => return None,
    };
    Some(PostOp::Unary(Unary::Linear { alpha, beta }, term.clone()))
}

impl Code {
    /// No instructions yet, for elements of the shape `dims` that are numbered in this `order` of axes.
    pub fn new(dims: &[usize], order: Vec<usize>) -> Self {
        Self {
            instructions: Vec::new(),
            tensors: Vec::new(),
            dims: dims.to_vec(),
            order,
            registers: FIRST_SAVED,
        }
    }

    pub fn elements(&self) -> usize {
        self.dims.iter().product()
    }

    /// The most elements in a block.
    pub fn block_size(&self) -> usize {
        BLOCK.min(1 << (LANES / self.registers).ilog2())
    }

    /// Makes `src` the value. An `s32` operand, here or in a chain, must have no zero point.
    pub fn read(&mut self, src: &Operand) -> Result<()> {
        self.load(VALUE, src)
    }

    /// Stores the chain of the value in `dst`.
    pub fn write(&mut self, chain: &[PostOp], dst: &Operand, arithmetic: Arithmetic) -> Result<()> {
        let mut saved = Saved::new();
        for term in chain.iter().flat_map(PostOp::terms) {
            if let Term::Earlier(steps) = term {
                let next = FIRST_SAVED + saved.len();
                saved.entry(*steps).or_insert(next);
            }
        }
        self.registers = self.registers.max(FIRST_SAVED + saved.len());
        for (step, post_op) in chain.iter().enumerate() {
            if let Some(&to) = saved.get(&step) {
                self.instructions.push(Instruction::Copy { to, from: VALUE });
            }
            let linear = as_linear(post_op).filter(|_| arithmetic == Arithmetic::Real);
            self.post_op(linear.as_ref().unwrap_or(post_op), &saved)?;
        }
        self.store(dst)
    }

    fn post_op(&mut self, post_op: &PostOp, saved: &Saved) -> Result<()> {
        // The first argument comes last, because it overwrites the value that the others may read.
        for (register, term) in post_op.terms().iter().enumerate().rev() {
            match term {
                Term::Previous if register == VALUE => {}
                Term::Previous => self.instructions.push(Instruction::Copy { to: register, from: VALUE }),
                Term::Earlier(steps) => {
                    self.instructions.push(Instruction::Copy { to: register, from: saved[steps] })
                }
                Term::Scalar(value) => self.instructions.push(Instruction::Fill(register, *value)),
                Term::Tensor(operand) => self.load(register, operand)?,
                Term::Destination(_) => {
                    unreachable!("lowering makes the destination a tensor like any other")
                }
            }
        }
        self.instructions.push(match *post_op {
            PostOp::Unary(function, _) => Instruction::Unary(function, VALUE),
            PostOp::Binary(function, _) => Instruction::Binary(function, VALUE, 1),
            PostOp::Ternary(function, _) => Instruction::Ternary(function),
        });
        Ok(())
    }

    fn walk(&mut self, operand: &Operand) -> Result<Walk> {
        self.tensors.push(operand.clone());
        Ok(Walk::new(&operand.source, &operand.desc.broadcast_to(&self.dims)?, &self.order))
    }

    fn load(&mut self, register: Register, operand: &Operand) -> Result<()> {
        let (walk, fixed) = (self.walk(operand)?, operand.fixed_quant());
        let folded = fixed.filter(|&quant| operand.dtype().is_int8() || quant == Quant::IDENTITY);
        self.instructions.push(Instruction::Load(register, walk, folded.unwrap_or(Quant::IDENTITY)));
        if folded.is_none() {
            self.combine(Binary::Sub, register, operand.zero_point(), |zero_point| zero_point as f32)?;
            self.combine(Binary::Mul, register, operand.scale(), |scale| scale)?;
        }
        Ok(())
    }

    fn store(&mut self, dst: &Operand) -> Result<()> {
        if let (Param::Tensor(scale), Param::Tensor(zero_point)) = (dst.scale(), dst.zero_point())
            && dst.dtype().is_int8()
            && dst.params().all(|param| param.desc.len() == 1)
        {
            let (to, params) = (self.walk(dst)?, Box::new([self.walk(scale)?, self.walk(zero_point)?]));
            self.instructions.push(Instruction::StoreWith { to, params });
            return Ok(());
        }
        if dst.fixed_quant().is_none() {
            self.combine(Binary::Div, VALUE, dst.scale(), |scale| scale)?;
            // This rounds, and makes NaN zero steps from the zero point.
            self.instructions.push(Instruction::Unary(Unary::Requantize(DType::S32, Quant::IDENTITY), VALUE));
            self.combine(Binary::Add, VALUE, dst.zero_point(), |zero_point| zero_point as f32)?;
        }
        let walk = self.walk(dst)?;
        self.instructions.push(Instruction::Store(walk, dst.fixed_quant().unwrap_or(Quant::IDENTITY)));
        Ok(())
    }

    fn combine<T: Copy>(
        &mut self,
        function: Binary,
        register: Register,
        param: &Param<T>,
        real: fn(T) -> f32,
    ) -> Result<()> {
        match param {
            Param::Fixed(value) => self.instructions.push(Instruction::Fill(PARAMETER, real(*value))),
            Param::Tensor(tensor) => self.load(PARAMETER, tensor)?,
        }
        self.instructions.push(Instruction::Binary(function, register, PARAMETER));
        Ok(())
    }
}

/// A thread's registers, aligned so that no vector straddles two cache lines.
#[repr(align(64))]
pub(super) struct Registers<T>([T; LANES]);

impl<T: Lane> Registers<T> {
    pub fn new() -> Self {
        Self([T::default(); LANES])
    }

    /// The value of a block of `count` elements, which code starts from and ends with.
    pub fn value(&mut self, count: usize) -> &mut [T] {
        &mut self.0[..count]
    }

    /// Runs `code` on one block.
    ///
    /// # Safety
    /// As for [`Loop::run`](super::Loop::run), and no other thread works on these elements.
    pub unsafe fn run(&mut self, code: &Code, frame: &Frame<'_>, block: Range<usize>) {
        let (lanes, pitch, start) = (&mut self.0, code.block_size(), block.start);
        let range = |register: Register| register * pitch..register * pitch + block.len();
        for instruction in &code.instructions {
            match *instruction {
                // SAFETY: every walk has the destination's shape, and the caller vouches for the rest.
                Instruction::Load(to, ref from, quant) => unsafe {
                    T::load(from, quant, frame, start, &mut lanes[range(to)])
                },
                // SAFETY: as above.
                Instruction::Store(ref to, quant) => unsafe {
                    T::store(to, quant, frame, start, &lanes[range(VALUE)])
                },
                // SAFETY: as above.
                Instruction::StoreWith { ref to, ref params } => unsafe {
                    let [scale, zero_point] = params.each_ref().map(|param| {
                        let mut value = [0.0];
                        f32::load(param, Quant::IDENTITY, frame, 0, &mut value);
                        value[0]
                    });
                    // A dynamic scale comes from the data, which puts values on ties far more often than chance.
                    // Multiplying by its reciprocal would round those the other way.
                    let [x, divisors] =
                        lanes.get_disjoint_mut([VALUE, PARAMETER].map(range)).expect("registers are apart");
                    divisors.fill(T::number(scale));
                    T::binary(Binary::Div, x, divisors);
                    T::store(to, Quant::new(1.0, zero_point as i32), frame, start, x)
                },
                Instruction::Fill(to, value) => lanes[range(to)].fill(T::number(value)),
                Instruction::Copy { to, from } => lanes.copy_within(range(from), to * pitch),
                Instruction::Unary(function, x) => T::unary(function, &mut lanes[range(x)]),
                Instruction::Binary(function, a, b) => {
                    let [a, b] = lanes.get_disjoint_mut([a, b].map(range)).expect("registers are apart");
                    T::binary(function, a, b);
                }
                Instruction::Ternary(function) => {
                    let [a, b, c] =
                        lanes.get_disjoint_mut([0, 1, 2].map(range)).expect("registers are apart");
                    T::ternary(function, a, b, c);
                }
            }
        }
    }
}
