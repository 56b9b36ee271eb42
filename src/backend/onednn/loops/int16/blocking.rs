//! Cuts a convolution into blocks that stay in the cache, and lays out a worker's memory for one.

use std::ops::Range;

use bytemuck::cast_slice_mut;

use super::convolution::Convolution;
use super::gemm::{Accumulators, COLUMNS, Pairs, ROWS};
use super::image::LANES;
use super::winograd::POINTS;

/// The most rows and panels in a block. Its source and its result then share the L2 cache.
const BLOCK_SIZE: [usize; 2] = [12 * ROWS, 32];

/// The same for Winograd's algorithm, where a row is a tile of four pixels.
const WINOGRAD_BLOCK_SIZE: [usize; 2] = [6 * ROWS, 16];

/// The fewest multiplications that are worth waking another thread for.
const MULTIPLICATIONS_PER_THREAD: usize = 1 << 18;

/// With this many blocks for each thread, it matters little if one thread gets a block more.
const BLOCKS_PER_THREAD: usize = 6;

pub(super) const CACHE_LINE: usize = 64;

/// How a layer's matrix product is cut into blocks. Its rows are pixels, or Winograd's tiles.
pub(in super::super::super) struct Blocking {
    /// The rows down and across one image.
    pub(super) grid: [usize; 2],
    pub(super) rows: usize,
    pub(super) block_rows: usize,
    pub(super) block_panels: usize,
    /// The terms of each sum.
    pub(super) depth: usize,
    /// The values from one row of the widened source to the next.
    pub(super) pitch: usize,
    pub(super) workers: usize,
    /// The bytes of each part of a [`Scratch`].
    pub(super) scratch: [usize; 4],
}

impl Blocking {
    pub fn new(layer: &Convolution, threads: usize) -> Self {
        let ([batch, outputs, height, width], weights) = (layer.dims, &layer.weights);
        let (side, points, depth, [most_rows, most_panels]) = match layer.winograd {
            Some(_) => (2, POINTS, weights.inputs, WINOGRAD_BLOCK_SIZE),
            None => (1, 1, layer.window.taps() * weights.inputs, BLOCK_SIZE),
        };
        let grid = [height.div_ceil(side), width.div_ceil(side)];
        let (rows, panels) = (batch * grid[0] * grid[1], weights.panels.len());
        let workers = (rows * points * depth * outputs / MULTIPLICATIONS_PER_THREAD).clamp(1, threads);
        let block_rows = rows.div_ceil(rows.div_ceil(most_rows)).next_multiple_of(ROWS);
        let wanted = if workers == 1 { 1 } else { BLOCKS_PER_THREAD * workers };
        let across = panels.div_ceil(most_panels).max(wanted.div_ceil(rows.div_ceil(block_rows)));
        let block_panels = panels.div_ceil(across);
        // A row has a vector to spare, and an odd number of cache lines so that rows fall in different sets of the cache.
        let line = CACHE_LINE / size_of::<i16>();
        let pitch = ((points * depth.next_multiple_of(LANES) + LANES).div_ceil(line) | 1) * line;
        let scratch = [
            block_rows * pitch * size_of::<i16>(),
            depth.div_ceil(2) * size_of::<Pairs>(),
            (block_rows + 1) * points * size_of::<Accumulators>(),
            block_rows * side * side * block_panels * COLUMNS * size_of::<f32>(),
        ];
        Self { grid, rows, block_rows, block_panels, depth, pitch, workers, scratch }
    }

    pub fn workspace_bytes(&self) -> usize {
        self.workers * self.scratch.iter().sum::<usize>() + CACHE_LINE
    }
}

/// One worker's memory.
pub(super) struct Scratch<'a> {
    /// The widened source of a block.
    pub(super) source: &'a mut [i16],
    /// The first row and the channels that `source` holds.
    pub(super) holds: Option<(usize, Range<usize>)>,
    pub(super) panel: &'a mut [Pairs],
    pub(super) products: &'a mut [Accumulators],
    /// The block's scaled sums, pixel by pixel. For Winograd's algorithm, the tiles' upper pixels come before the lower.
    pub(super) values: &'a mut [f32],
}

impl<'a> Scratch<'a> {
    pub fn new(memory: &'a mut [u8], [source, panel, products, _]: [usize; 4]) -> Self {
        let (source, rest) = memory.split_at_mut(source);
        let (panel, rest) = rest.split_at_mut(panel);
        let (products, values) = rest.split_at_mut(products);
        Self {
            source: cast_slice_mut(source),
            holds: None,
            panel: cast_slice_mut(panel),
            products: cast_slice_mut(products),
            values: cast_slice_mut(values),
        }
    }
}
