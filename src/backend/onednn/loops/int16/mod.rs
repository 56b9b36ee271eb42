//! Convolutions and linear layers with constant 8-bit weights, multiplied in 16 bits with AVX2.
//!
//! Without VNNI, 8-bit multiplications saturate, and are only about a quarter faster than 16-bit ones. In 16 bits both zero points are
//! simply subtracted, and a 3x3 layer can use [Winograd's algorithm](winograd). The result is computed a block at a time,
//! and each block goes through the chain while it is in the cache.

mod blocking;
mod bytes;
mod convolution;
mod dequantizer;
mod gemm;
mod image;
mod weights;
mod winograd;

use std::ops::Range;
use std::slice;

use bytemuck::cast_slice;

pub(in super::super) use self::blocking::Blocking;
use self::blocking::{CACHE_LINE, Scratch};
use self::bytes::ByteStore;
pub(in super::super) use self::convolution::Convolution;
use self::dequantizer::Dequantizer;
use self::gemm::multiply;
use self::image::{Image, LANES, lines, positions};
pub(in super::super) use self::weights::Weights;
use self::winograd::POINTS;
pub(in super::super) use self::winograd::Winograd;
use super::code::{Code, Registers};
use super::frame::{Frame, Loop, blocks};
use crate::codegen::Chain;
use crate::op::{Operand, Source};

pub(in super::super) struct Int16Product {
    layer: Convolution,
    blocking: Blocking,
    code: Code,
    /// It replaces the code where it can.
    bytes: Option<ByteStore>,
    workspace: Source,
}

impl Int16Product {
    /// `chain` is of the vector dialect, and `order` nests its axes as pixels and then channels.
    ///
    /// # Panics
    /// If the processor lacks AVX2.
    pub fn new(
        layer: Convolution,
        (blocking, workspace): (Blocking, Source),
        chain: &Chain,
        dst: &Source,
        order: Vec<usize>,
    ) -> Self {
        assert!(is_x86_feature_detected!("avx2"));
        let bytes = ByteStore::new(chain, dst, &order, layer.dims[1]).filter(|_| layer.winograd.is_none());
        let mut code = Code::new(order);
        code.append(chain, dst);
        code.tensors.extend([&layer.image, &layer.zero_point].into_iter().chain(&layer.scaling).cloned());
        Self { layer, blocking, code, bytes, workspace }
    }

    /// Fills `scratch.values` with a block whose output channels are `columns`, or stores it if there is a [`ByteStore`].
    ///
    /// # Safety
    /// As for [`store`](Self::store).
    #[target_feature(enable = "avx2")]
    unsafe fn compute(
        &self,
        frame: &Frame<'_>,
        (image, scaling): (&Image<'_>, [&[f32]; 2]),
        [rows, panels, columns]: [&Range<usize>; 3],
        scratch: &mut Scratch<'_>,
    ) {
        let Convolution { window, weights, winograd, .. } = &self.layer;
        let (&Blocking { grid, depth, pitch, .. }, width) = (&self.blocking, columns.len());
        for panel in panels.clone() {
            let (channels, next) = (weights.channels(panel), (panel + 1) % weights.panels.len());
            let wanted = Some((rows.start, channels.clone()));
            if scratch.holds != wanted {
                match winograd {
                    Some(_) => {
                        let positions = positions(rows.clone(), grid);
                        winograd::transform_source(image, window, channels, positions, scratch.source, pitch)
                    }
                    None => image.im2col(window, channels, lines(rows.clone(), grid), scratch.source, pitch),
                }
                scratch.holds = wanted;
            }
            let own = weights.columns(panel);
            let values = &mut scratch.values[own.start - columns.start..];
            let dequantizer = Dequantizer::new(scaling, own.clone());

            let Some(Winograd(transformed)) = winograd.as_deref() else {
                let products = &mut scratch.products[..rows.len()];
                weights.panels[panel].widen(scratch.panel);
                multiply(scratch.source, pitch, scratch.panel, weights.panels[next].bytes(), products);
                match &self.bytes {
                    Some(bytes) => {
                        let first = frame.address(&bytes.dst) + rows.start * bytes.pitch + own.start;
                        // SAFETY: the conditions are this function's own.
                        unsafe { bytes.store(&dequantizer, products, first as *mut u8) };
                    }
                    None => dequantizer.store(products, values, width),
                }
                continue;
            };
            // The spare row puts the products of one tile in different sets of the cache.
            let (pairs, height) = (depth.div_ceil(2), rows.len() | 1);
            for (point, products) in scratch.products.chunks_mut(height).take(POINTS).enumerate() {
                let (own, later) = transformed[panel][point * pairs..].split_at(pairs);
                let next = cast_slice(&if later.is_empty() { &transformed[next] } else { later }[..pairs]);
                let source = &scratch.source[point * depth.next_multiple_of(LANES)..];
                multiply(source, pitch, own, next, &mut products[..rows.len()]);
            }
            for tile in 0..rows.len() {
                let pixels = winograd::transform_products(&scratch.products[tile..], height);
                for (down, sums) in pixels.iter().enumerate() {
                    dequantizer.store(sums, &mut values[2 * (down * rows.len() + tile) * width..], width);
                }
            }
        }
    }

    /// Calls `visit` for each run of neighbouring pixels in a block, with the position of its first among the block's
    /// values, and its pixels in the result.
    fn runs(&self, rows: &Range<usize>, mut visit: impl FnMut(usize, Range<usize>)) {
        if self.layer.winograd.is_none() {
            return visit(0, rows.clone());
        }
        let ([_, _, height, width], grid) = (self.layer.dims, self.blocking.grid);
        let tiles = positions(rows.clone(), grid).enumerate();
        for (tile, [image, y, x]) in tiles.filter(|&(tile, [_, _, x])| tile == 0 || x == 0) {
            let end = width.min(2 * (x + rows.len() - tile));
            for down in 0..2.min(height - 2 * y) {
                let line = (image * height + 2 * y + down) * width;
                visit(2 * (down * rows.len() + tile), line + 2 * x..line + end);
            }
        }
    }

    /// Runs the chain on a block's values, and stores them.
    ///
    /// # Safety
    /// As for [`Loop::run`], and no other thread works on this block.
    unsafe fn store(
        &self,
        frame: &Frame<'_>,
        [rows, columns]: [&Range<usize>; 2],
        values: &[f32],
        registers: &mut Registers<f32>,
    ) {
        let outputs = self.layer.dims[1];
        self.runs(rows, |first, pixels| {
            // Whole pixels are one range of the result's elements.
            let together = if columns.len() == outputs { pixels.len() } else { 1 };
            let mut values = &values[first * columns.len()..];
            for start in pixels.step_by(together).map(|pixel| pixel * outputs + columns.start) {
                for block in blocks(start..start + together * columns.len(), self.code.block_size()) {
                    let own;
                    (own, values) = values.split_at(block.len());
                    registers.first(block.len()).copy_from_slice(own);
                    // SAFETY: the conditions are this function's own.
                    unsafe { registers.run(&self.code, frame, block) };
                }
            }
        });
    }
}

impl Loop for Int16Product {
    fn tensors(&self) -> &[Operand] {
        &self.code.tensors
    }

    unsafe fn run(&self, frame: &Frame<'_>) {
        let (Convolution { image, zero_point, weights, scaling, .. }, blocking) =
            (&self.layer, &self.blocking);
        let bytes = |tensor: &Operand| {
            // SAFETY: the caller vouches for the tensor.
            unsafe {
                slice::from_raw_parts(frame.address(&tensor.source) as *const u8, tensor.desc.span_bytes())
            }
        };
        // x86 is little-endian, so the first byte of an `s32` zero point is its 8-bit form.
        let image = Image::new(bytes(image), &image.desc, bytes(zero_point)[0]);
        let scaling = scaling.each_ref().map(|tensor| cast_slice(bytes(tensor)));
        let (workspace, size) = (frame.address(&self.workspace), blocking.scratch.iter().sum::<usize>());
        let across = weights.panels.len().div_ceil(blocking.block_panels);
        let count = blocking.rows.div_ceil(blocking.block_rows) * across;
        let nth = |index: usize, size: usize, total: usize| index * size..total.min((index + 1) * size);

        frame.threads.share(blocking.workers, 1, &|workers| {
            let start = workspace.next_multiple_of(CACHE_LINE) + workers.start * size;
            // SAFETY: each worker has its own part of the workspace.
            let memory = unsafe { slice::from_raw_parts_mut(start as *mut u8, size) };
            let (mut scratch, mut registers) = (Scratch::new(memory, blocking.scratch), Registers::new());
            for block in count * workers.start / blocking.workers..count * workers.end / blocking.workers {
                let rows = nth(block / across, blocking.block_rows, blocking.rows);
                let panels = nth(block % across, blocking.block_panels, weights.panels.len());
                let columns = weights.columns(panels.start).start..weights.columns(panels.end - 1).end;
                // SAFETY: `new` found AVX2, each block is one worker's, and the caller vouches for the rest.
                unsafe {
                    self.compute(frame, (&image, scaling), [&rows, &panels, &columns], &mut scratch);
                    if self.bytes.is_none() {
                        self.store(frame, [&rows, &columns], scratch.values, &mut registers);
                    }
                }
            }
        });
    }
}
