//! Quantization with a scale for each row, and the norm before it, a few rows at a time while they are in the cache.

use super::code::{Code, Registers};
use super::frame::{BLOCK, Frame, GRAIN, Loop, blocks};
use super::norm::Norm;
use super::range::Extremes;
use super::simd::vectorised;
use crate::codegen::Chain;
use crate::op::Operand;

/// The most rows that are worked on together.
const MAX_ROWS: usize = 8;

pub(in super::super) struct RowQuantization {
    norm: Option<Norm>,
    /// The number of rows, and the elements of each.
    shape: [usize; 2],
    /// Loads the floats.
    read: Code,
    /// Turns each row's largest magnitude into its scale, and stores that.
    scale: Code,
    round: Code,
    tensors: Vec<Operand>,
}

impl RowQuantization {
    /// `norm` writes `src`. Each chain is of the vector dialect, and comes with the tensor that it stores.
    pub fn new(norm: Option<Norm>, src: &Operand, chains: [(&Chain, &Operand); 2]) -> Self {
        let (rank, length) = (src.desc.rank(), src.dims()[src.desc.rank() - 1]);
        let mut read = Code::new((0..rank).collect());
        read.read(src);
        let [scale, round] = chains.map(|(chain, dst)| {
            let mut code = Code::new((0..rank).collect());
            code.append(chain, &dst.source);
            code
        });
        let tensors = [norm.as_ref().map_or(&[][..], Norm::tensors), &scale.tensors, &round.tensors].concat();
        Self { norm, shape: [src.desc.len() / length, length], read, scale, round, tensors }
    }
}

/// The bits of the largest magnitude. As integers they order every NaN above infinity, so a NaN wins.
#[inline(always)]
fn largest_magnitude_bits(values: &[f32]) -> u32 {
    values.iter().fold(0, |largest, value| largest.max(value.abs().to_bits()))
}

impl Loop for RowQuantization {
    fn tensors(&self) -> &[Operand] {
        &self.tensors
    }

    unsafe fn run(&self, frame: &Frame<'_>) {
        let [count, length] = self.shape;
        let together = (4 * BLOCK / length).clamp(1, MAX_ROWS.min(self.scale.block_size()));
        frame.threads.share(count, GRAIN / length, &|own| {
            let (mut registers, mut peaks) = (Registers::<f32>::new(), [0.0; MAX_ROWS]);
            for rows in blocks(own, together) {
                // SAFETY: each row is one thread's, and the caller vouches for the rest.
                unsafe {
                    if let Some(norm) = &self.norm {
                        norm.run_rows(frame, rows.clone(), &mut registers, &Extremes::default());
                    }
                    for (row, peak) in rows.clone().zip(&mut peaks) {
                        let mut bits = 0;
                        for block in blocks(row * length..(row + 1) * length, self.read.block_size()) {
                            registers.run(&self.read, frame, block.clone());
                            let values = registers.first(block.len());
                            bits = bits.max(vectorised!(largest_magnitude_bits(values)));
                        }
                        *peak = f32::from_bits(bits);
                    }
                    registers.first(rows.len()).copy_from_slice(&peaks[..rows.len()]);
                    registers.run(&self.scale, frame, rows.clone());
                    for block in blocks(rows.start * length..rows.end * length, self.round.block_size()) {
                        registers.run(&self.round, frame, block);
                    }
                }
            }
        });
    }
}
