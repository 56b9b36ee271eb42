//! A layer's constant weights, cut into panels.

use std::array;
use std::ops::Range;

use super::gemm::{COLUMNS, Panel};
use crate::tensor::{DType, Tensor};

/// Small groups are merged, with weights of 0 between them, so that they fill a panel.
pub(in super::super::super) struct Weights {
    /// The input channels of a merged group.
    pub(super) inputs: usize,
    /// The output channels of a merged group.
    outputs: usize,
    /// Those of each merged group in turn. Their terms are taps, and within a tap input channels.
    pub(super) panels: Vec<Panel>,
}

impl Weights {
    /// `filters` is `[O, C, KH, KW]` in any layout, and `zero_points` has one value, or one for each filter.
    pub fn new(filters: &Tensor, zero_points: &[f64], groups: usize) -> Self {
        let (dims, strides) = (filters.dims(), filters.desc().strides());
        let (own_outputs, own_inputs, taps) = (dims[0] / groups, dims[1], dims[2] * dims[3]);
        let merged = (1..groups)
            .find(|&count| groups.is_multiple_of(count) && count * own_outputs >= COLUMNS)
            .unwrap_or(groups);
        let mut weights =
            Self { inputs: merged * own_inputs, outputs: merged * own_outputs, panels: Vec::new() };

        // Flipping the top bit of a `u8` gives an `s8` that is less by 128.
        let (bytes, flip) = (filters.bytes(), if filters.dtype() == DType::U8 { 0x80 } else { 0 });
        let signed = |stored: u8| (stored ^ flip) as i8;
        for index in 0..groups / merged * weights.outputs.div_ceil(COLUMNS) {
            let columns = weights.columns(index);
            let zero_point =
                |column| signed(zero_points[(columns.start + column) % zero_points.len()] as i32 as u8);
            let mut panel = Panel::new(taps * weights.inputs, array::from_fn(zero_point));
            for (column, filter) in columns.clone().enumerate() {
                for tap in 0..taps {
                    let from = filter * strides[0] + tap / dims[3] * strides[2] + tap % dims[3] * strides[3];
                    let to = tap * weights.inputs + filter / own_outputs % merged * own_inputs;
                    for input in 0..own_inputs {
                        panel.set(to + input, column, signed(bytes[from + input * strides[1]]));
                    }
                }
            }
            weights.panels.push(panel);
        }
        weights
    }

    /// The input channels that a panel reads.
    pub(super) fn channels(&self, panel: usize) -> Range<usize> {
        let group = panel / self.outputs.div_ceil(COLUMNS);
        group * self.inputs..(group + 1) * self.inputs
    }

    /// The output channels that a panel computes.
    pub(super) fn columns(&self, panel: usize) -> Range<usize> {
        let per_group = self.outputs.div_ceil(COLUMNS);
        let (group, first) = (panel / per_group, panel % per_group * COLUMNS);
        group * self.outputs + first..group * self.outputs + self.outputs.min(first + COLUMNS)
    }
}
