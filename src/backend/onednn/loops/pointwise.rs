//! Any chain in one pass over memory.

use std::marker::PhantomData;

use super::code::{Code, Registers};
use super::lane::{Arithmetic, Lane};
use super::{Frame, GRAIN, Loop, blocks};
use crate::error::Result;
use crate::op::{Operand, PostOp};

/// The loop that stores `chain(src)` in `dst`. An `s32` operand must have no zero point.
pub(in super::super) fn pointwise(
    src: &Operand,
    chain: &[PostOp],
    dst: &Operand,
    arithmetic: Arithmetic,
) -> Result<Box<dyn Loop>> {
    let mut code = Code::new(dst.dims(), loop_order(src, dst));
    code.read(src)?;
    code.write(chain, dst, arithmetic)?;
    Ok(match arithmetic {
        Arithmetic::Real => Box::new(Pointwise::<f32>(code, PhantomData)),
        Arithmetic::Integer => Box::new(Pointwise::<i64>(code, PhantomData)),
    })
}

/// The destination's order, unless its rows are too short to be worth a vector and the source's are not.
fn loop_order(src: &Operand, dst: &Operand) -> Vec<usize> {
    let row = |order: &[usize]| order.last().map_or(1, |&axis| dst.dims()[axis]);
    let (read, written) = (src.desc.memory_order(), dst.desc.memory_order());
    if src.dims() == dst.dims() && row(&written) < 8 && row(&read) > row(&written) { read } else { written }
}

struct Pointwise<T>(Code, PhantomData<T>);

impl<T: Lane> Loop for Pointwise<T> {
    fn name(&self) -> &'static str {
        "pointwise"
    }

    fn tensors(&self) -> &[Operand] {
        &self.0.tensors
    }

    unsafe fn run(&self, frame: &Frame<'_>) {
        let (len, size) = (self.0.elements(), self.0.block_size());
        frame.threads.share(len.div_ceil(size), GRAIN / size, &|own| {
            let mut registers = Registers::<T>::new();
            for block in blocks(own.start * size..len.min(own.end * size), size) {
                // SAFETY: each block is one thread's, and the caller vouches for the rest.
                unsafe { registers.run(&self.0, frame, block) };
            }
        });
    }
}
