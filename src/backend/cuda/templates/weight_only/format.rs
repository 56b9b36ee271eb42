//! The layout of packed weights that weight_tile.cuh reads. It depends on no knob, so every kernel shares one copy.

use std::sync::Arc;

use rayon::prelude::*;

use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::type_name;
use crate::backend::cuda::program::Definitions;
use crate::backend::cuda::runtime::Packed;
use crate::error::Result;
use crate::op::{QuantizedWeights, WeightsKey};
use crate::tensor::{DType, Memo, Tensor, TensorDesc};

/// The columns and the depth of one tile of weights.
pub(super) const WEIGHT_TILE_N: usize = 16;
pub(super) const STEP_K: usize = 128;

/// The widest tile of a block. That many columns of padding follow the last step.
pub(super) const MAX_TILE_N: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum ZeroPoints {
    /// One for all weights, which is a launch argument.
    Fixed,
    Bytes,
    /// Floats. The kernel subtracts the middle level, and adds the rest as an offset after scaling.
    Offsets,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Format {
    pub bits: usize,
    /// The weights of a step that share their scale and zero point. A longer block repeats them in each step.
    pub group: usize,
    /// Whether tiles hold the scales. If not, there is one for each column, which the chain applies.
    pub has_scales: bool,
    zero_points: ZeroPoints,
    /// The activations' type, which is also that of the scales in a tile.
    source: DType,
}

impl Format {
    pub(super) fn new(weights: &QuantizedWeights<'_>, source: DType) -> Self {
        let zero_points = match weights.fixed_zero_point() {
            Some(_) => ZeroPoints::Fixed,
            None if weights.has_float_zero_points() => ZeroPoints::Offsets,
            None => ZeroPoints::Bytes,
        };
        Self {
            bits: weights.bits,
            group: weights.block.map_or(STEP_K, |block| block.min(STEP_K)),
            has_scales: weights.block.is_some() || zero_points == ZeroPoints::Offsets,
            zero_points,
            source,
        }
    }

    /// The type that the tensor cores multiply.
    pub(super) fn half(self) -> DType {
        if self.source == DType::F16 { DType::F16 } else { DType::BF16 }
    }

    /// The 16-bit terms whose sum is one activation.
    pub(super) fn terms(self) -> usize {
        if self.source == DType::F32 { 3 } else { 1 }
    }

    pub(super) fn has_offsets(self) -> bool {
        self.zero_points == ZeroPoints::Offsets
    }

    /// The sizes of a tile's levels, of one scale and of one zero point.
    fn sizes(self) -> [usize; 3] {
        let zero_point = match self.zero_points {
            ZeroPoints::Fixed => 0,
            ZeroPoints::Bytes => 1,
            ZeroPoints::Offsets => 4,
        };
        [
            WEIGHT_TILE_N * STEP_K * self.bits / 8,
            usize::from(self.has_scales) * self.source.size(),
            zero_point,
        ]
    }

    fn group_entries(self) -> usize {
        WEIGHT_TILE_N * STEP_K / self.group
    }

    /// The bytes that hold one step of this many columns.
    pub(super) fn step_bytes(self, columns: usize) -> usize {
        let [levels, scale, zero_point] = self.sizes();
        columns.div_ceil(WEIGHT_TILE_N) * (levels + self.group_entries() * (scale + zero_point))
    }

    /// Roughly the instructions that a warp spends on widening one fragment.
    pub(super) fn widening_instructions(self) -> usize {
        match (self.half(), self.bits) {
            (DType::F16, _) => 9,
            (_, 4) => 11,
            _ => 18,
        }
    }

    pub(super) fn define(self, definitions: &mut Definitions) {
        definitions
            .int("BITS", self.bits)
            .int("TERMS", self.terms())
            .int("GROUP", self.group)
            .flag("HAS_SCALES", self.has_scales)
            .flag("HAS_ZERO_POINTS", self.zero_points == ZeroPoints::Bytes)
            .flag("HAS_OFFSETS", self.has_offsets())
            .alias("Half", type_name(self.half()))
            .alias("Scale", type_name(self.source));
    }

    /// What is added to signed weights and their zero points, to make them unsigned.
    fn shift(self, weights: &QuantizedWeights<'_>) -> i32 {
        i32::from(weights.is_signed) << (self.bits - 1)
    }

    /// The level that the kernel subtracts, unless the tiles hold one for each group.
    pub(super) fn fixed_zero_point(self, weights: &QuantizedWeights<'_>) -> u8 {
        weights.fixed_zero_point().map_or(1 << (self.bits - 1), |zero| zero + self.shift(weights)) as u8
    }

    /// The packed weights, or those that a live kernel on this GPU has.
    pub(super) fn shared(self, weights: &QuantizedWeights<'_>, target: &Target) -> Result<Arc<Packed>> {
        static PACKED: Memo<(usize, Format, WeightsKey), Packed> = Memo::new();
        let pack = || Ok(Packed::new(self.pack(weights)?, Vec::new(), Vec::new()));
        PACKED.get_or_make((target.ordinal, self, weights.key()), pack)
    }

    fn pack(self, weights: &QuantizedWeights<'_>) -> Result<Tensor> {
        let ((stored, stride), column_tiles) =
            (weights.stored_columns()?, weights.columns.div_ceil(WEIGHT_TILE_N));
        let bytes = steps(weights.depth) * self.step_bytes(weights.columns) + self.step_bytes(MAX_TILE_N);
        let mut packed = Tensor::zeros(TensorDesc::new(DType::U8, &[bytes])?)?;
        let tiles = packed.bytes_mut().par_chunks_mut(self.step_bytes(WEIGHT_TILE_N));
        tiles.take(steps(weights.depth) * column_tiles).enumerate().for_each(|(index, tile)| {
            let (first_k, first_n) = (index / column_tiles * STEP_K, index % column_tiles * WEIGHT_TILE_N);
            let (fragments, parameters) = tile.split_at_mut(self.sizes()[0]);
            let mut levels = [[0; STEP_K]; WEIGHT_TILE_N];
            for (n, column) in (first_n..weights.columns).zip(&mut levels) {
                let bytes = stored.bytes().get(n * stride + first_k * self.bits / 8..).unwrap_or_default();
                self.unpack(bytes, self.shift(weights) as u8, column);
                self.put_parameters(weights, [first_k, n], column, parameters);
            }
            self.put_fragments(&levels, fragments);
        });
        Ok(packed)
    }

    /// Reads a step of one column as unsigned levels.
    fn unpack(self, bytes: &[u8], shift: u8, levels: &mut [u8; STEP_K]) {
        if self.bits == 8 {
            levels.iter_mut().zip(bytes).for_each(|(level, byte)| *level = byte ^ shift);
        } else {
            for (pair, byte) in levels.as_chunks_mut().0.iter_mut().zip(bytes) {
                *pair = [(byte & 15) ^ shift, (byte >> 4) ^ shift];
            }
        }
    }

    /// Writes a column's scales and zero points for one step. Its `levels` past the end of K become their zero point,
    /// since the activations there need not be 0.
    fn put_parameters(
        self,
        weights: &QuantizedWeights<'_>,
        [first_k, n]: [usize; 2],
        levels: &mut [u8; STEP_K],
        parameters: &mut [u8],
    ) {
        let (scales, zero_points) = parameters.split_at_mut(self.group_entries() * self.sizes()[1]);
        for (group, levels) in levels.chunks_mut(self.group).enumerate() {
            let (k, entry) = (first_k + group * self.group, group * WEIGHT_TILE_N + n % WEIGHT_TILE_N);
            let (block, mut zero_level) = (weights.block_of(k), self.fixed_zero_point(weights));
            let zero_point = || f64::from(weights.zero_point(block, n)) + f64::from(self.shift(weights));
            if self.has_scales && k < weights.depth {
                let scale = &mut scales[entry * self.source.size()..][..self.source.size()];
                self.source.store(weights.scale(block, n).into(), scale);
                if self.has_offsets() {
                    let offset = (f64::from(zero_level) - zero_point()) * self.source.load(scale);
                    DType::F32.store(offset, &mut zero_points[entry * 4..][..4]);
                }
            }
            if self.zero_points == ZeroPoints::Bytes {
                zero_level = if k < weights.depth { zero_point() as u8 } else { 0 };
                zero_points[entry] = zero_level;
            }
            levels[weights.depth.saturating_sub(k).min(self.group)..].fill(zero_level);
        }
    }

    /// Lays a tile's levels out as 16-byte vectors, one for each lane in turn; see `WeightTile::widen_fragment`.
    fn put_fragments(self, levels: &[[u8; STEP_K]; WEIGHT_TILE_N], fragments: &mut [u8]) {
        let registers_in_word = if self.bits == 4 { 4 } else { 2 };
        for (index, bytes) in fragments.as_chunks_mut().0.iter_mut().enumerate() {
            let (lane, own_word) = (index / 4 % 32, index / 128 * 4 + index % 4);
            let pair = |within: usize| {
                let register = own_word * registers_in_word + within;
                let (column, k) = (&levels[lane / 4 * 2 + register % 2], register / 2 * 8 + lane % 4 * 2);
                (u32::from(column[k]) | u32::from(column[k + 1]) << 16) << (within * self.bits)
            };
            *bytes = (0..registers_in_word).map(pair).sum::<u32>().to_le_bytes();
        }
    }
}

/// The steps that cover K. An empty K has one, of zeros.
pub(super) fn steps(depth: usize) -> usize {
    depth.div_ceil(STEP_K).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::op::Problem;

    /// Finds each weight where PTX's A fragment of `mma.m16n8k16` has it, and dequantizes it as a kernel does.
    #[test]
    fn packed_tiles_hold_the_weights_and_zeros_past_k() -> Result<()> {
        for text in [
            "linear 1x301:301x21 f16:s4:f16 wei.block=32",
            "linear 1x300:300x21 f32:u4:f32 wei.block=256 wei.zp=per:0:1",
            "linear 1x150:150x33 bf16:s8:bf16 wei.block=16 wei.zp=per:0:1",
            "linear 1x150:150x33 f32:u8:f32 wei.zp=per:1",
        ] {
            let problem: Problem = text.parse()?;
            let weights = problem.op().quantized_weights().unwrap();
            let format = Format::new(&weights, problem.dst().dtype());
            let (packed, [level_bytes, scale_bytes, _]) = (format.pack(&weights)?, format.sizes());
            for (k, n) in
                (0..steps(weights.depth) * STEP_K).flat_map(|k| (0..weights.columns).map(move |n| (k, n)))
            {
                let tile = k / STEP_K * format.step_bytes(weights.columns) + format.step_bytes(n / 16 * 16);
                let tile = &packed.bytes()[tile..];
                let (lane, register) =
                    (n % 16 / 2 * 4 + k % 8 / 2, k % STEP_K / 16 * 4 + k % 16 / 8 * 2 + n % 2);
                let (word, shift) = (register * format.bits / 16, register * format.bits % 16);
                let byte = word / 4 * 512 + lane * 16 + word % 4 * 4 + k % 2 * 2 + shift / 8;
                let level = i32::from(tile[byte] >> (shift % 8)) % (1 << format.bits);
                let (entry, parameters) = (k % STEP_K / format.group * 16 + n % 16, &tile[level_bytes..]);
                let zero_point = match format.zero_points {
                    ZeroPoints::Bytes => parameters[format.group_entries() * scale_bytes + entry],
                    _ => format.fixed_zero_point(&weights),
                };
                let (centred, block) = ((level - i32::from(zero_point)) as f32, weights.block_of(k));
                if k >= weights.depth {
                    assert_eq!(centred, 0.0, "{text} at {k}, {n}");
                    continue;
                }
                assert_eq!(
                    centred,
                    weights.level(k, n) as f32 - weights.zero_point(block, n),
                    "{text} at {k}, {n}"
                );
                if format.has_scales {
                    let scale = format.source.load(&parameters[entry * scale_bytes..]);
                    assert_eq!(scale as f32, weights.scale(block, n), "{text} at {k}, {n}");
                }
            }
        }
        Ok(())
    }
}
