//! Any chain in one pass over memory: each block of elements goes through all of it while it is in the cache.

use std::collections::BTreeMap;
use std::marker::PhantomData;

use super::lane::{Arithmetic, Lane};
use super::walk::Walk;
use super::{BLOCK, Frame, GRAIN, Loop};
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

/// The loop that stores `chain(src)` in `dst`. An `s32` operand must have no zero point.
pub(in super::super) fn pointwise(
    src: &Operand,
    chain: &[PostOp],
    dst: &Operand,
    arithmetic: Arithmetic,
) -> Result<Box<dyn Loop>> {
    let code = Code::compile(src, chain, dst, arithmetic)?;
    Ok(match arithmetic {
        Arithmetic::Real => Box::new(Pointwise::<f32>(code, PhantomData)),
        Arithmetic::Integer => Box::new(Pointwise::<i64>(code, PhantomData)),
    })
}

struct Code {
    instructions: Vec<Instruction>,
    tensors: Vec<Operand>,
    dims: Vec<usize>,
    order: Vec<usize>,
    /// The register of each value that is read after the next step, by the number of steps before it.
    saved: BTreeMap<usize, Register>,
}

/// The destination's order, unless its rows are too short to be worth a vector and the source's are not.
fn loop_order(src: &Operand, dst: &Operand) -> Vec<usize> {
    let row = |order: &[usize]| order.last().map_or(1, |&axis| dst.dims()[axis]);
    let (read, written) = (src.desc.memory_order(), dst.desc.memory_order());
    if src.dims() == dst.dims() && row(&written) < 8 && row(&read) > row(&written) { read } else { written }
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
    fn compile(src: &Operand, chain: &[PostOp], dst: &Operand, arithmetic: Arithmetic) -> Result<Self> {
        let mut saved = BTreeMap::new();
        for term in chain.iter().flat_map(PostOp::terms) {
            if let Term::Earlier(steps) = term {
                let next = FIRST_SAVED + saved.len();
                saved.entry(*steps).or_insert(next);
            }
        }
        let (dims, order) = (dst.dims().to_vec(), loop_order(src, dst));
        let mut code = Self { instructions: Vec::new(), tensors: Vec::new(), dims, order, saved };
        code.load(VALUE, src)?;
        for (step, post_op) in chain.iter().enumerate() {
            if let Some(&to) = code.saved.get(&step) {
                code.instructions.push(Instruction::Copy { to, from: VALUE });
            }
            let linear = as_linear(post_op).filter(|_| arithmetic == Arithmetic::Real);
            code.post_op(linear.as_ref().unwrap_or(post_op))?;
        }
        code.store(dst)?;
        Ok(code)
    }

    fn post_op(&mut self, post_op: &PostOp) -> Result<()> {
        // The first argument comes last, because it overwrites the value that the others may read.
        for (register, term) in post_op.terms().iter().enumerate().rev() {
            match term {
                Term::Previous if register == VALUE => {}
                Term::Previous => self.instructions.push(Instruction::Copy { to: register, from: VALUE }),
                Term::Earlier(steps) => {
                    self.instructions.push(Instruction::Copy { to: register, from: self.saved[steps] })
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
struct Registers<T>([T; LANES]);

struct Pointwise<T>(Code, PhantomData<T>);

impl<T: Lane> Pointwise<T> {
    /// Works on `count` elements from `start`, with registers `pitch` lanes apart.
    ///
    /// # Safety
    /// As for [`Loop::run`], and no other thread works on these elements.
    unsafe fn block(&self, frame: &Frame<'_>, lanes: &mut [T], pitch: usize, start: usize, count: usize) {
        let range = |register: Register| register * pitch..register * pitch + count;
        for instruction in &self.0.instructions {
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
                    let [mut scale, zero_point] = params.each_ref().map(|param| {
                        let mut value = [0.0];
                        f32::load(param, Quant::IDENTITY, frame, 0, &mut value);
                        value[0]
                    });
                    // Storing multiplies by the reciprocal, which must exist.
                    if !scale.recip().is_normal() {
                        let [x, divisors] = lanes
                            .get_disjoint_mut([VALUE, PARAMETER].map(range))
                            .expect("registers are apart");
                        divisors.fill(T::number(std::mem::replace(&mut scale, 1.0)));
                        T::binary(Binary::Div, x, divisors);
                    }
                    T::store(to, Quant::new(scale, zero_point as i32), frame, start, &lanes[range(VALUE)])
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

impl<T: Lane> Loop for Pointwise<T> {
    fn name(&self) -> &'static str {
        "pointwise"
    }

    fn tensors(&self) -> &[Operand] {
        &self.0.tensors
    }

    unsafe fn run(&self, frame: &Frame<'_>) {
        let len: usize = self.0.dims.iter().product();
        let pitch = BLOCK.min(1 << (LANES / (FIRST_SAVED + self.0.saved.len())).ilog2());
        frame.threads.share(len.div_ceil(pitch), GRAIN / pitch, &|blocks| {
            let mut registers = Registers([T::default(); LANES]);
            for start in blocks.map(|block| block * pitch) {
                // SAFETY: each block is one thread's, and the caller vouches for the rest.
                unsafe { self.block(frame, &mut registers.0, pitch, start, pitch.min(len - start)) };
            }
        });
    }
}
