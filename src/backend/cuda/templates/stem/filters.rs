//! The host's half of csrc/cuda/stem/filters.cuh: the order of the taps, and the weights in that order.

use super::{Job, MAX_CHANNELS, QUAD};
use crate::backend::cuda::program::{Address, Arguments};
use crate::backend::cuda::templates::sums::{column_table, corrections};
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
    /// Each takes four pairs.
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
}

/// Appends a `FilterBank` for warps of `warp_n` channels.
pub(super) fn append(job: &Job<'_>, taps: &Taps, warp_n: usize, arguments: &mut Arguments) -> Result<()> {
    let (weights, [height, width]) = (job.sums.centred_weights()?, job.conv.window.kernel);
    let (outputs, channels) = (weights.dims()[0], weights.dims()[2]);
    let padded_outputs = outputs.next_multiple_of(warp_n);
    // For each 16 channels: a step, a lane, and the four words of its fragment.
    let mut fragments = vec![[0; MAX_CHANNELS]; padded_outputs / 16 * taps.steps * 32 * 4];
    for (index, pixel) in weights.bytes().chunks(channels).enumerate() {
        let (output, y, slot) = (index / width / height, index / width % height, index % width + taps.lead);
        let (group, quad, in_run) = (output / warp_n, output % warp_n / (warp_n / 8), output % (warp_n / 8));
        let (mma, pair) = (group * (warp_n / 16) + in_run / 2, y * taps.pairs_in_row + slot / 2);
        let lane = (mma * taps.steps + pair / 4) * 32 + 4 * quad + pair % 4;
        fragments[4 * lane + slot % 2 * 2 + in_run % 2][..channels].copy_from_slice(pixel);
    }
    let first_sums: Vec<_> =
        corrections(&weights, job.zero_point).into_iter().flat_map(|sum| [sum; 2]).collect();
    arguments
        .pointer(Address::Constant(Tensor::new(&[fragments.len(), MAX_CHANNELS], fragments.as_flattened())?))
        .pointer(column_table(&job.sums.scales, padded_outputs)?)
        .pointer(column_table(&job.sums.offsets, padded_outputs)?)
        .pointer(column_table(&first_sums, 2 * padded_outputs)?);
    Ok(())
}
