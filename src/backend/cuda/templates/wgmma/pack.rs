//! Weights and column constants, laid out exactly as they will lie in shared memory.

use rayon::prelude::*;

use super::shape::Shape;
use crate::backend::cuda::templates::sums::column_order;
use crate::error::Result;
use crate::tensor::{DType, Tensor, TensorDesc};

/// What the swizzle moves as one.
const PIECE: usize = 16;

/// For each tile of columns: its constants, then a swizzled `[tile_n, tile_k]` matrix for each step.
pub(super) fn pack(shape: &Shape<'_>) -> Result<Tensor> {
    let weights = shape.job.sums.centred_weights()?;
    let tile_bytes = shape.constant_bytes() + shape.steps() * shape.weight_bytes();
    let mut packed = Tensor::zeros(TensorDesc::new(DType::U8, &[shape.across(), tile_bytes])?)?;
    let order = column_order(shape.tile_n, shape.job.widest_block());
    let borders = if shape.job.borders() == 0 { Vec::new() } else { shape.job.source.borders() };
    let column_bytes = shape.job.source.window.taps() * shape.job.source.channels;

    packed.bytes_mut().par_chunks_mut(tile_bytes).enumerate().for_each(|(tile, bytes)| {
        let (constants, steps) = bytes.split_at_mut(shape.constant_bytes());
        for (row, column) in order.iter().map(|column| tile * shape.tile_n + column).enumerate() {
            if let Some(own) = weights.bytes().chunks(column_bytes).nth(column) {
                place_weights(shape, row, own, steps);
                place_constants(shape, row, column_constants(shape, column, own, &borders), constants);
            }
        }
    });
    Ok(packed)
}

fn place_weights(shape: &Shape<'_>, row: usize, column: &[u8], steps: &mut [u8]) {
    let source = &shape.job.source;
    for (tap, channels) in column.chunks(source.channels).enumerate() {
        for (chunk, depth) in channels.chunks(shape.tile_k).enumerate() {
            let step = &mut steps[(chunk * source.window.taps() + tap) * shape.weight_bytes()..];
            for (index, piece) in depth.chunks(PIECE).enumerate() {
                let plain = row * shape.tile_k + index * PIECE;
                let swizzled = plain ^ (plain / 128 % (shape.tile_k / PIECE) * PIECE);
                step[swizzled..][..piece.len()].copy_from_slice(piece);
            }
        }
    }
}

fn column_constants(shape: &Shape<'_>, column: usize, weights: &[u8], borders: &[Vec<bool>]) -> Vec<[u8; 4]> {
    let sum = |tap: &[u8]| tap.iter().map(|&weight| i32::from(weight as i8)).sum::<i32>();
    let taps: Vec<i32> = if borders.is_empty() {
        Vec::new()
    } else {
        weights.chunks(shape.job.source.channels).map(sum).collect()
    };
    let met = borders
        .iter()
        .map(|meets| taps.iter().zip(meets).map(|(sum, &meets)| -sum * i32::from(meets)).sum::<i32>());
    let sums = &shape.job.sums;
    [sums.scales[column], sums.offsets[column]]
        .map(f32::to_le_bytes)
        .into_iter()
        .chain(met.map(i32::to_le_bytes))
        .collect()
}

/// Each 16 rows of weights give a thread 4 columns. Their constants lie together, so that one read gets them.
fn place_constants(shape: &Shape<'_>, row: usize, values: Vec<[u8; 4]>, constants: &mut [u8]) {
    let position = row / 16 * 16 + row % 8 / 2 * 4 + row % 16 / 8 * 2 + row % 2;
    for (array, value) in constants.chunks_mut(4 * shape.tile_n).zip(values) {
        array[4 * position..][..4].copy_from_slice(&value);
    }
}
