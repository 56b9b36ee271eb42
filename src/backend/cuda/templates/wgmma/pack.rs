//! Weights and column constants, laid out exactly as they will lie in shared memory.

use rayon::prelude::*;

use super::job::Layer;
use crate::backend::cuda::Target;
use crate::backend::cuda::program::Address;
use crate::backend::cuda::runtime::Packed;
use crate::backend::cuda::templates::product::column_order;
use crate::error::Result;
use crate::tensor::{DType, Tensor, TensorDesc};

/// The bytes that the swizzle moves as one unit.
const PIECE: usize = 16;

/// The widest swizzle, which limits the length of a row in shared memory.
pub(super) const MAX_SWIZZLE_BYTES: usize = 128;

/// How a layer's weights are tiled and permuted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Packing {
    pub tile_n: usize,
    pub tile_k: usize,
    pub max_block: usize,
    /// Whether the source is another layer's result, whose channels come in the order of its accumulators.
    pub source_in_registers: bool,
}

impl Packing {
    /// The packed size of one tile of columns.
    pub(super) fn bytes(&self, layer: &Layer<'_>) -> usize {
        let steps = layer.steps(layer.span(self.tile_n), self.tile_k);
        steps * self.tile_n * self.tile_k + layer.constant_bytes(self.tile_n)
    }

    /// The layer's packed weights, which every shape of its source shares if it meets the same borders.
    pub(super) fn shared(&self, layer: &Layer<'_>, target: &Target) -> Result<Address> {
        let borders = if layer.borders() == 0 { Vec::new() } else { layer.source.borders() };
        let layout = format!(
            "{self:?} {:?} {borders:?}",
            [layer.source.channels, layer.depth(), layer.product.factor().groups]
        );
        let pack = || Ok(Packed::new(self.pack(layer, &borders)?, Vec::new(), Vec::new()));
        layer.product.packed(target, layer.product.constant_weights()?.0, layout, pack).map(Address::Packed)
    }

    /// For each tile of columns: the swizzled matrices of each step, then the constants.
    fn pack(&self, layer: &Layer<'_>, borders: &[Vec<bool>]) -> Result<Tensor> {
        let ((weights, scales), tile_bytes) = (layer.product.lines()?, self.bytes(layer));
        let chunks = layer.span(self.tile_n).div_ceil(self.tile_k);
        let tiles = layer.columns().div_ceil(self.tile_n);
        let mut packed = Tensor::zeros(TensorDesc::new(DType::U8, &[tiles, tile_bytes])?)?;
        let order = column_order(self.tile_n, self.max_block);

        packed.bytes_mut().par_chunks_mut(tile_bytes).enumerate().for_each(|(tile, bytes)| {
            let (steps, constants) = bytes.split_at_mut(tile_bytes - layer.constant_bytes(self.tile_n));
            for (row, column) in order.iter().map(|column| tile * self.tile_n + column).enumerate() {
                if let Some(own) = weights.bytes().chunks(layer.depth()).nth(column) {
                    self.place_weights(layer, [row, column], chunks, own, steps);
                    self.place_constants(
                        row,
                        column_constants(layer, column, scales[column], own, borders),
                        constants,
                    );
                }
            }
        });
        Ok(packed)
    }

    /// Places one column's weights in a row of each step's matrices. One pass over the channels takes `chunks` steps for each tap.
    fn place_weights(
        &self,
        layer: &Layer<'_>,
        [row, column]: [usize; 2],
        chunks: usize,
        weights: &[u8],
        steps: &mut [u8],
    ) {
        let (depth, taps) = (self.tile_k.min(MAX_SWIZZLE_BYTES), layer.source.window.taps());
        let reordered = self.source_in_registers.then(|| in_register_order(weights));
        // The weights of the other groups in the tile stay zero.
        let own = layer.channels_of(column, self.tile_n);
        let mut channels = vec![0; own.end];
        for (run, weights) in reordered.as_deref().unwrap_or(weights).chunks(own.len()).enumerate() {
            let (repeat, tap) = (run / taps, run % taps);
            channels[own.clone()].copy_from_slice(weights);
            for (index, piece) in channels.chunks(PIECE).enumerate() {
                let (chunk, k) = (repeat * chunks + index * PIECE / self.tile_k, index * PIECE % self.tile_k);
                let matrix = (chunk * taps + tap) * (self.tile_k / depth) + k / depth;
                let plain = (matrix * self.tile_n + row) * depth + k % depth;
                let swizzled = plain ^ (plain / MAX_SWIZZLE_BYTES % (depth / PIECE) * PIECE);
                steps[swizzled..][..piece.len()].copy_from_slice(piece);
            }
        }
    }

    /// Each 16 rows of weights give a thread 4 columns. Their constants lie together, so that one read gets them.
    fn place_constants(&self, row: usize, values: Vec<[u8; 4]>, constants: &mut [u8]) {
        let position = row / 16 * 16 + row % 8 / 2 * 4 + row % 16 / 8 * 2 + row % 2;
        for (array, value) in constants.chunks_mut(4 * self.tile_n).zip(values) {
            array[4 * position..][..4].copy_from_slice(&value);
        }
    }
}

/// Permutes K for a source in registers: of 64 channels a thread holds 16 neighbours, but the instruction expects 4 of
/// every 16.
fn in_register_order(channels: &[u8]) -> Vec<u8> {
    (0..channels.len()).map(|k| channels[k / 64 * 64 + k % 16 / 4 * 16 + k % 64 / 16 * 4 + k % 4]).collect()
}

fn column_constants(
    layer: &Layer<'_>,
    column: usize,
    scale: f32,
    weights: &[u8],
    borders: &[Vec<bool>],
) -> Vec<[u8; 4]> {
    let mut constants = Vec::from([scale, layer.product.offsets[column]].map(f32::to_le_bytes));
    if !borders.is_empty() {
        let sum = |tap: &[u8]| tap.iter().map(|&weight| i32::from(weight as i8)).sum::<i32>();
        let taps: Vec<i32> = weights.chunks(layer.product.factor().channels()).map(sum).collect();
        let met = |meets: &Vec<bool>| {
            taps.iter().zip(meets).map(|(sum, &meets)| sum * i32::from(meets)).sum::<i32>()
        };
        constants.extend(borders.iter().map(|meets| (-met(meets)).to_le_bytes()));
    }
    constants.extend(
        layer.product.epilogue.column_constants().iter().map(|(_, values)| values[column].to_le_bytes()),
    );
    constants
}
