//! The part of a convolution's sums that would saturate on a processor without VNNI.
//!
//! Its kernels add the products of two neighbouring channels in 16 bits. With a `u8` source that is exact while the
//! two weights, if they share a sign, total at most 128 in size. Trained weights rarely break this: a few pairs
//! for each output channel. We take the excess out of those pairs, and this loop computes its sparse convolution.
//!
//! On any processor with AVX2, it does the same for the few weights that leave `s8` once their zero point is subtracted.

use std::ops::Range;
use std::sync::Arc;

use super::frame::{Frame, GRAIN, Loop, blocks};
use super::simd::has_avx2;
use crate::op::{Operand, Window};

/// The output channels of a term: one vector of `i32`.
const OUTPUTS: usize = 8;

/// The neighbouring input channels that a term picks from, which is the reach of one byte shuffle.
const INPUTS: usize = 16;

/// The pixels that are computed side by side, each in a register.
const PIXELS: usize = 8;

/// The taps whose addresses fit in a table on the stack.
const MAX_TAPS: usize = 64;

/// The largest sum of an excess. The primitive adds it to its own sum in `f32`. Up to this size it is exact there, and
/// too small to cancel a sum that `f32` has had to round.
const MAX_SUM: i32 = 1 << 23;

/// The amount by which two neighbouring weights total too much.
pub(in super::super) fn pair_excess(first: i16, second: i16) -> i16 {
    let total = first + second;
    total - total.clamp(-128, 128)
}

/// Up to two weights for each of [`OUTPUTS`] channels, on one tap and within [`INPUTS`] channels.
#[derive(Clone)]
#[repr(C, align(32))]
struct Term {
    /// For each weight a shuffle index: the low byte picks its input channel, and the high byte makes a zero.
    picks: [[u16; 2]; OUTPUTS],
    weights: [[i16; 2]; OUTPUTS],
    tap: usize,
    first_input: usize,
}

/// The excess of [`OUTPUTS`] output channels.
#[derive(Default)]
struct Block {
    terms: Vec<Term>,
    /// The sum of each channel's weights.
    totals: [i32; OUTPUTS],
}

impl Block {
    /// Puts a weight in the first term from `open` on that has room for it, or else in a new copy of `empty`.
    fn insert(&mut self, open: usize, empty: &Term, output: usize, input: usize, weight: i16) {
        let free = |term: &Term| term.weights[output].iter().position(|&weight| weight == 0);
        let found = (open..self.terms.len()).find_map(|index| Some((index, free(&self.terms[index])?)));
        let (index, half) = found.unwrap_or_else(|| {
            self.terms.push(empty.clone());
            (self.terms.len() - 1, 0)
        });
        self.terms[index].picks[output][half] |= (input - empty.first_input) as u16;
        self.terms[index].weights[output][half] = weight;
    }
}

/// The sparse weights that were subtracted from a layer's, so that a primitive multiplies the rest exactly.
pub(in super::super) struct Excess {
    blocks: Vec<Block>,
    /// The number of taps times the number of groups of [`INPUTS`] channels.
    places: usize,
}

impl Excess {
    /// Takes the excess out of channels-last `weights`. It gives up if the excess's sums could be too large.
    pub fn extract(weights: &mut [i8], taps: usize, inputs: usize) -> Option<Self> {
        Self::new([weights.len() / (taps * inputs), taps, inputs], MAX_SUM, |at| {
            if at % 2 == 1 {
                return 0;
            }
            let excess = pair_excess(weights[at].into(), weights[at + 1].into());
            weights[at] = (i16::from(weights[at]) - excess) as i8;
            excess
        })
    }

    /// Divides channels-last whole numbers into `s8` weights, which go to `rest`, and an excess. With `trims_pairs`, the
    /// rest has nothing left for [`extract`](Self::extract) to take.
    pub fn beyond_s8(
        weights: &[f32],
        rest: &mut [i8],
        [taps, inputs]: [usize; 2],
        trims_pairs: bool,
    ) -> Option<Self> {
        // Weights that are only clamped may have an excess to extract as well, so this one has a lower limit then.
        let max_sum = if trims_pairs { MAX_SUM } else { MAX_SUM / 8 };
        let clamped = |at: usize| weights[at].clamp(-128.0, 127.0) as i16;
        Self::new([weights.len() / (taps * inputs), taps, inputs], max_sum, |at| {
            let trimmed =
                if trims_pairs && at % 2 == 0 { pair_excess(clamped(at), clamped(at + 1)) } else { 0 };
            rest[at] = (clamped(at) - trimmed) as i8;
            weights[at] as i16 - i16::from(rest[at])
        })
    }

    /// `excess_at` is called once for each position in channels-last weights. No sum may be able to pass `max_sum`.
    fn new(
        [outputs, taps, inputs]: [usize; 3],
        max_sum: i32,
        mut excess_at: impl FnMut(usize) -> i16,
    ) -> Option<Self> {
        let blocks = blocks(0..outputs, OUTPUTS).map(|outputs| {
            let (mut block, mut reach) = (Block::default(), [[0; 2]; OUTPUTS]);
            for (tap, first) in
                (0..taps).flat_map(|tap| (0..inputs).step_by(INPUTS).map(move |first| (tap, first)))
            {
                let (picks, first_input) = ([[0x8000; 2]; OUTPUTS], first.min(inputs - INPUTS));
                let (open, empty) =
                    (block.terms.len(), Term { picks, weights: [[0; 2]; OUTPUTS], tap, first_input });
                for (output, filter) in outputs.clone().enumerate() {
                    for input in first..inputs.min(first + INPUTS) {
                        let excess = excess_at((filter * taps + tap) * inputs + input);
                        if excess != 0 {
                            block.insert(open, &empty, output, input, excess);
                            block.totals[output] += i32::from(excess);
                            reach[output][usize::from(excess > 0)] += 255 * i32::from(excess.abs());
                        }
                    }
                }
            }
            reach.as_flattened().iter().all(|&sum| sum <= max_sum).then_some(block)
        });
        Some(Self { blocks: blocks.collect::<Option<_>>()?, places: taps * inputs.div_ceil(INPUTS) })
    }

    /// Whether the weights had no excess.
    pub fn is_empty(&self) -> bool {
        self.blocks.iter().all(|block| block.terms.is_empty())
    }

    /// Whether correcting would take about as long as splitting every weight, as it does for random weights.
    pub fn is_dense(&self) -> bool {
        2 * self.blocks.iter().map(|block| block.terms.len()).sum::<usize>()
            > 3 * self.blocks.len() * self.places
    }
}

/// Writes the excess's sums as `s32`. They and the source are dense and channels-last, and the source is `u8`.
pub(in super::super) struct Correction {
    excess: Arc<Excess>,
    window: Window,
    /// One pixel whose channels are all the zero point, which taps outside the image read.
    padding: Vec<u8>,
    /// The source, the result, and the source's zero point as one `s32`.
    tensors: [Operand; 3],
}

impl Correction {
    pub const FEWEST_INPUTS: usize = INPUTS;

    /// Whether weights of the shape `[O, C, KH, KW]` can be corrected on this processor.
    pub fn applies_to(dims: &[usize]) -> bool {
        // With an odd count, some kernels pair the last channel of one tap with the first of the next.
        has_avx2() && dims[1] >= INPUTS && dims[1].is_multiple_of(2) && dims[2] * dims[3] <= MAX_TAPS
    }

    /// If the window is padded, the zero point is a constant.
    pub fn new(excess: Arc<Excess>, window: Window, tensors: [Operand; 3]) -> Self {
        let zero_point = tensors[2].as_constant().and_then(|known| known.values().next());
        Self { excess, window, padding: vec![zero_point.unwrap_or(0.0) as u8; tensors[0].dims()[1]], tensors }
    }

    /// For each tap, the address of the channels that it reads for each of some pixels of the result.
    fn locate(&self, src: usize, pixels: Range<usize>, rows: &mut [[usize; PIXELS]; MAX_TAPS]) {
        let ([read, written, _], window) = (self.tensors.each_ref().map(Operand::dims), &self.window);
        let (channels, height, width) = (read[1], read[2], read[3]);
        let [mut image, mut row, mut column] = [
            pixels.start / written[3] / written[2],
            pixels.start / written[3] % written[2],
            pixels.start % written[3],
        ];
        let position = |axis: usize, at: usize, tap: usize| {
            (at * window.stride[axis] + tap * window.dilation[axis]).wrapping_sub(window.pad_before[axis])
        };
        for lane in 0..PIXELS {
            let mut taps = rows.iter_mut();
            for y in (0..window.kernel[0]).map(|tap| position(0, row, tap)) {
                for (x, addresses) in (0..window.kernel[1]).map(|tap| position(1, column, tap)).zip(&mut taps)
                {
                    addresses[lane] = match lane < pixels.len() && y < height && x < width {
                        true => src + ((image * height + y) * width + x) * channels,
                        false => self.padding.as_ptr() as usize,
                    };
                }
            }
            column += 1;
            if column == written[3] {
                (column, row) = (0, row + 1);
            }
            if row == written[2] {
                (row, image) = (0, image + 1);
            }
        }
    }

    /// Writes the sums of up to [`PIXELS`] pixels.
    ///
    /// # Safety
    /// `rows` comes from [`locate`](Self::locate), and the processor has AVX2.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    unsafe fn sum(&self, rows: &[[usize; PIXELS]; MAX_TAPS], zero_point: i32, dst: &mut [i32]) {
        use std::arch::x86_64::*;

        let outputs = self.tensors[1].dims()[1];
        for (block, first) in self.excess.blocks.iter().zip((0..).step_by(OUTPUTS)) {
            let mut sums =
                [_mm256_mullo_epi32(bytemuck::cast(block.totals), _mm256_set1_epi32(-zero_point)); PIXELS];
            for term in &block.terms {
                let (picks, weights) = (bytemuck::cast(term.picks), bytemuck::cast(term.weights));
                for (sum, row) in sums.iter_mut().zip(&rows[term.tap]) {
                    // SAFETY: a row has every channel, and a term's inputs are among them.
                    let inputs = _mm256_broadcastsi128_si256(unsafe {
                        _mm_loadu_si128((row + term.first_input) as _)
                    });
                    *sum = _mm256_add_epi32(
                        *sum,
                        _mm256_madd_epi16(_mm256_shuffle_epi8(inputs, picks), weights),
                    );
                }
            }
            for (pixel, sum) in dst.chunks_exact_mut(outputs).zip(sums) {
                let sum: [i32; OUTPUTS] = bytemuck::cast(sum);
                match pixel[first..].first_chunk_mut() {
                    Some(whole) => *whole = sum,
                    None => pixel[first..].copy_from_slice(&sum[..outputs - first]),
                }
            }
        }
    }

    #[cfg(not(target_arch = "x86_64"))]
    unsafe fn sum(&self, _: &[[usize; PIXELS]; MAX_TAPS], _: i32, _: &mut [i32]) {
        unreachable!("corrections apply only where there is AVX2")
    }
}

impl Loop for Correction {
    fn tensors(&self) -> &[Operand] {
        &self.tensors
    }

    unsafe fn run(&self, frame: &Frame<'_>) {
        let [src, dst, zero_point] = self.tensors.each_ref().map(|tensor| frame.address(&tensor.source));
        // SAFETY: the caller vouches for its address.
        let zero_point = unsafe { *(zero_point as *const i32) };
        let outputs = self.tensors[1].dims()[1];
        frame.threads.share(self.tensors[1].desc.len() / outputs, GRAIN / outputs, &|pixels| {
            let mut rows = [[0; PIXELS]; MAX_TAPS];
            for first in pixels.clone().step_by(PIXELS) {
                let tile = first..pixels.end.min(first + PIXELS);
                self.locate(src, tile.clone(), &mut rows);
                // SAFETY: these pixels are one thread's, and `applies_to` found AVX2.
                unsafe {
                    let start = (dst as *mut i32).add(first * outputs);
                    self.sum(&rows, zero_point, std::slice::from_raw_parts_mut(start, tile.len() * outputs));
                }
            }
        });
    }
}
