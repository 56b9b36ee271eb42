//! Any chain in one pass over memory.

use super::code::{Code, Registers};
use super::frame::{Frame, GRAIN, Loop, blocks};
use super::lane::Lane;
use crate::codegen::{Arithmetic, Chain};
use crate::op::{Operand, Source};

pub(in super::super) struct Pointwise {
    code: Code,
    elements: usize,
    arithmetic: Arithmetic,
}

impl Pointwise {
    /// `chain` is of the vector dialect, and starts by loading `src`.
    pub fn new(src: &Operand, chain: &Chain, dst: &Source) -> Self {
        // The loop follows the result through memory, unless its rows are shorter than a vector and the source's are not.
        let row = |order: &[usize]| order.last().map_or(1, |&axis| chain.dst.dims()[axis]);
        let (read, written) = (src.desc.memory_order(), chain.dst.memory_order());
        let follows_src = src.dims() == chain.dst.dims() && row(&written) < 8 && row(&read) > row(&written);
        let mut code = Code::new(if follows_src { read } else { written });
        code.append(chain, dst);
        Self { code, elements: chain.dst.len(), arithmetic: chain.arithmetic }
    }

    /// Appends another chain of the same shape and arithmetic, and its store. It may load what the earlier ones stored.
    pub fn write(&mut self, chain: &Chain, dst: &Operand) {
        self.code.append(chain, &dst.source);
    }

    /// # Safety
    /// As for [`Loop::run`].
    unsafe fn run_on<T: Lane>(&self, frame: &Frame<'_>) {
        let size = self.code.block_size();
        frame.threads.share(self.elements.div_ceil(size), GRAIN / size, &|own| {
            let mut registers = Registers::<T>::new();
            for block in blocks(own.start * size..self.elements.min(own.end * size), size) {
                // SAFETY: each block belongs to one thread, and the caller vouches for the rest.
                unsafe { registers.run(&self.code, frame, block) };
            }
        });
    }
}

impl Loop for Pointwise {
    fn tensors(&self) -> &[Operand] {
        &self.code.tensors
    }

    unsafe fn run(&self, frame: &Frame<'_>) {
        let run = if self.arithmetic == Arithmetic::Real { Self::run_on::<f32> } else { Self::run_on::<i64> };
        // SAFETY: the conditions are this function's own.
        unsafe { run(self, frame) }
    }
}
