//! The host side of csrc/cuda/stem/filters.cuh: the order of the taps, and the weights in that order.

use super::job::{Job, MAX_CHANNELS, QUAD};
use crate::backend::cuda::program::{Address, Arguments};
use crate::backend::cuda::templates::product::{column_table, corrections};
use crate::error::Result;
use crate::tensor::Tensor;

/// Each row of the window as pairs of neighbouring taps.
pub(super) struct Taps {
    /// The pixels by which a patch starts before its first window, to start at a whole quad.
    pub margin: usize,
    /// Whether a pair is one aligned load.
    pub are_aligned: bool,
    /// 1 if a tap of weight 0 comes before the first, to align the pairs.
    pub lead: usize,
    pub pairs_in_row: usize,
    /// The MMA instructions for a window, each of which takes four pairs.
    pub steps: usize,
}

impl Taps {
    pub(super) fn new(job: &Job<'_>) -> Self {
        let window = &job.conv.window;
        let padding = job.pool_window.pad_before[1] * window.stride[1] + window.pad_before[1];
        let (margin, [height, width]) = (padding.next_multiple_of(QUAD) - padding, window.kernel);
        let has_room_for_lead = margin % 2 <= width % 2;
        let are_aligned = window.stride[1].is_multiple_of(2) && window.dilation[1] == 1 && has_room_for_lead;
        let (lead, pairs_in_row) = (if are_aligned { margin % 2 } else { 0 }, width.div_ceil(2));
        Self { margin, are_aligned, lead, pairs_in_row, steps: (height * pairs_in_row).div_ceil(4) }
    }

    /// See [`Bank::slot`].
    pub(super) fn slot(&self, [y, x]: [usize; 2]) -> [usize; 3] {
        let pair = y * self.pairs_in_row + (x + self.lead) / 2;
        [pair / 4, pair % 4, (x + self.lead) % 2]
    }
}

/// How a kernel wants its weights.
#[derive(Clone, Copy)]
pub(super) struct Bank<'a> {
    pub warp_n: usize,
    /// The output channels, and zeros up to whole warps.
    pub outputs: usize,
    pub steps: usize,
    /// For the tap at `[y, x]`: its step, the lane of a quad, and which half of the step's depth.
    pub slot: &'a dyn Fn([usize; 2]) -> [usize; 3],
}

/// Appends a `FilterBank`.
pub(super) fn append(job: &Job<'_>, bank: &Bank<'_>, arguments: &mut Arguments) -> Result<()> {
    let (weights, [height, width]) = (job.product.centred_weights()?, job.conv.window.kernel);
    let (Bank { warp_n, outputs: padded_outputs, steps, slot }, channels) = (*bank, weights.dims()[2]);
    // For each 16 channels: a step, a lane, and the four words of its fragment.
    let mut fragments = vec![[0; MAX_CHANNELS]; padded_outputs / 16 * steps * 32 * 4];
    for (index, pixel) in weights.bytes().chunks(channels).enumerate() {
        let (output, [step, in_quad, half]) =
            (index / width / height, slot([index / width % height, index % width]));
        let (group, quad, in_run) = (output / warp_n, output % warp_n / (warp_n / 8), output % (warp_n / 8));
        let lane = ((group * (warp_n / 16) + in_run / 2) * steps + step) * 32 + 4 * quad + in_quad;
        fragments[4 * lane + 2 * half + in_run % 2][..channels].copy_from_slice(pixel);
    }
    let initial: Vec<_> =
        corrections(&weights, job.zero_point).into_iter().flat_map(|sum| [sum; 2]).collect();
    arguments
        .pointer(Address::Constant(Tensor::new(&[fragments.len(), MAX_CHANNELS], fragments.as_flattened())?))
        .pointer(column_table(&job.product.scales, padded_outputs)?)
        .pointer(column_table(&job.product.offsets, padded_outputs)?)
        .pointer(column_table(&initial, 2 * padded_outputs)?);
    Ok(())
}
