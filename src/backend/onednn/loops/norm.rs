//! A norm of `f32` rows, its chain and the quantization of its result, in one pass over memory.

use std::ops::Range;
use std::slice;

use super::code::{Code, Registers};
use super::frame::{Frame, GRAIN, Loop, blocks};
use super::range::Extremes;
use super::simd::{sum, vectorised};
use crate::codegen::Chain;
use crate::op::{Normalization, Operand, Source};

pub(in super::super) struct Norm {
    kind: Normalization,
    epsilon: f32,
    src: Source,
    /// The elements of a row.
    length: usize,
    /// The chains, of which the first starts from the normalized value.
    code: Code,
    /// Where the dynamic scale and zero point of the code's last value go.
    range: Option<[Source; 2]>,
}

impl Norm {
    /// `src` is row-major `f32`. Nothing is stored until [`write`](Self::write) says where.
    pub fn new(src: &Operand, kind: Normalization, epsilon: f32) -> Self {
        let rank = src.desc.rank();
        let mut code = Code::new((0..rank).collect());
        code.tensors.push(src.clone());
        Self { kind, epsilon, src: src.source.clone(), length: src.dims()[rank - 1], code, range: None }
    }

    /// Appends a chain of the vector dialect, and its store. The first starts from the normalized value.
    pub fn write(&mut self, chain: &Chain, dst: &Operand) {
        self.code.append(chain, &dst.source);
    }

    /// Ends by storing the dynamic scale and zero point of `stored`, each block of which is read back from the cache.
    pub fn gather_range(&mut self, stored: &Operand, results: [Operand; 2]) {
        self.code.read(stored);
        self.range = Some(results.each_ref().map(|result| result.source.clone()));
        self.code.tensors.extend(results);
    }

    /// A row's mean, which is 0 for an RMS norm, and the reciprocal of its deviation.
    #[inline(always)]
    fn statistics(&self, row: &[f32]) -> (f32, f32) {
        let length = row.len() as f32;
        let mean = if self.kind == Normalization::Layer { sum(row, |x| x) / length } else { 0.0 };
        (mean, (sum(row, |x| (x - mean) * (x - mean)) / length + self.epsilon).sqrt().recip())
    }

    /// Normalizes the elements from `start` on. `statistics` are carried from one block of a row to the next.
    ///
    /// # Safety
    /// `src` has these elements' rows, and no other thread writes them.
    #[inline(always)]
    unsafe fn fill(
        &self,
        mut block: &mut [f32],
        src: *const f32,
        mut start: usize,
        statistics: &mut (f32, f32),
    ) {
        while !block.is_empty() {
            let column = start % self.length;
            // SAFETY: the conditions are this function's own.
            let rest = unsafe { slice::from_raw_parts(src.add(start), self.length - column) };
            if column == 0 {
                *statistics = self.statistics(rest);
            }
            let ((mean, factor), (run, later)) =
                (*statistics, block.split_at_mut(rest.len().min(block.len())));
            run.iter_mut().zip(rest).for_each(|(value, x)| *value = (x - mean) * factor);
            (block, start) = (later, start + run.len());
        }
    }

    /// Computes and stores some rows.
    ///
    /// # Safety
    /// As for [`Loop::run`], and no other thread works on these rows.
    pub(super) unsafe fn run_rows(
        &self,
        frame: &Frame<'_>,
        rows: Range<usize>,
        registers: &mut Registers<f32>,
        extremes: &Extremes,
    ) {
        let (src, mut statistics) = (frame.address(&self.src), (0.0, 0.0));
        for block in blocks(rows.start * self.length..rows.end * self.length, self.code.block_size()) {
            // SAFETY: the conditions are this function's own.
            unsafe {
                let values = registers.first(block.len());
                vectorised!(self.fill(values, src as *const f32, block.start, &mut statistics));
                registers.run(&self.code, frame, block.clone());
            }
            if self.range.is_some() {
                extremes.include(registers.first(block.len()));
            }
        }
    }
}

impl Loop for Norm {
    fn tensors(&self) -> &[Operand] {
        &self.code.tensors
    }

    unsafe fn run(&self, frame: &Frame<'_>) {
        let extremes = Extremes::default();
        frame.threads.share(self.code.tensors[0].desc.len() / self.length, GRAIN / self.length, &|rows| {
            // SAFETY: each row is one thread's, and the caller vouches for the rest.
            unsafe { self.run_rows(frame, rows, &mut Registers::new(), &extremes) };
        });
        if let Some(results) = &self.range {
            // SAFETY: the caller vouches for both.
            unsafe { extremes.store(results.each_ref().map(|result| frame.address(result))) };
        }
    }
}
