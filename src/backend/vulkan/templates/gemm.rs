//! The implicit GEMM of an integer product, in each of the three tiers.

use std::sync::Arc;

use super::candidate::Candidate;
use super::product::Product;
use crate::backend::vulkan::matrix::{Split, power_of_two_dividing};
use crate::backend::vulkan::shader::{Shader, glsl};
use crate::backend::vulkan::target::{Target, Tier};
use crate::backend::{Knob, Space};
use crate::codegen::Arithmetic;
use crate::error::Result;
use crate::op::{Operand, Param};
use crate::tensor::{DType, Identity, Memo, Tensor, TensorDesc};

/// The bytes in which tiles are loaded and padded.
const CHUNK: usize = 16;

#[derive(Clone, Copy)]
struct Tile {
    m: usize,
    n: usize,
    k: usize,
}

impl Tile {
    fn of(setting: [u32; 3]) -> Self {
        let [m, n, k] = setting.map(|value| value as usize);
        Self { m, n, k }
    }

    fn stage_bytes(self) -> usize {
        (self.m + self.n) * (self.k + CHUNK)
    }

    fn accumulator_bytes(self, rows: usize) -> usize {
        rows * (4 * self.n + CHUNK)
    }

    /// The rows of accumulators that are in shared memory at once: as many as fit in a stage, but no fewer than the
    /// tallest cooperative matrix has.
    fn pass_rows(self) -> usize {
        let fitting = (self.stage_bytes() / self.accumulator_bytes(1)).clamp(32, self.m);
        1 << fitting.ilog2()
    }

    fn shared_bytes(self) -> usize {
        self.stage_bytes().max(self.accumulator_bytes(self.pass_rows())) + 4 * (self.m + self.n)
    }
}

/// A stem's few channels are padded to a word with weights of zero, so that a tap is located once for all of them.
fn pads_channels(product: &Product<'_>) -> bool {
    let Some(conv) = product.conv else { return false };
    conv.groups == 1
        && conv.src.dims()[1] == 3
        && constant_weights(product).is_some()
        && is_centred(&product.weights)
}

/// Whether each pixel's channels lie in one aligned word, whose last byte is padding.
fn has_word_pixels(image: &TensorDesc) -> bool {
    let [images, channels, y, x] = [0, 1, 2, 3].map(|axis| image.strides()[axis]);
    channels == 1 && (image.alignment() | images | y | x).is_multiple_of(4)
}

pub(super) fn candidate<'a>(product: &Product<'a>, target: &'a Target, tier: Tier) -> Candidate<'a> {
    let mut product = product.clone();
    if pads_channels(&product) {
        (product.k, product.channels) = (product.k / 3 * 4, 4);
    }
    let shape = target.matrix_shape.filter(|_| tier == Tier::CooperativeMatrix);
    let threads = if shape.is_some() { 4 * target.subgroup_size } else { 128 };
    let knobs = [
        Knob::new("tile_m", &[32, 64, 128]),
        Knob::new("tile_n", &[32, 64, 128]),
        Knob::new("tile_k", &[32, 64, 128, 256]),
    ];
    let ([mma_m, mma_n, _], sizes) = (shape.unwrap_or([1; 3]), [product.m, product.n, product.k]);
    let (most_accumulators, width) = (if shape.is_some() { 128 } else { 64 }, epilogue_width(&product));
    let space = Space::new(tier.name(), knobs)
        .require("the tiles fit in shared memory", |setting| {
            Tile::of(setting).shared_bytes() <= target.shared_bytes
        })
        .require("a subgroup has whole matrices", move |[m, n, _]| {
            m as usize >= 2 * mma_m && n as usize >= 2 * mma_n
        })
        .require("each vector of a row has a thread", move |[_, n, _]| n as usize <= width * threads)
        .prefer("the accumulators fit in registers", move |[m, n, _]| {
            (m * n) as usize <= most_accumulators * threads
        })
        .prefer("no tile is twice as long as the product", move |setting| {
            setting.into_iter().zip(sizes).all(|(tile, size)| tile <= 64 || (tile as usize) < 2 * size)
        });
    let (ranked, built) = (product.clone(), product);
    Candidate::new(
        space,
        move |setting| cost(&ranked, target, Tile::of(setting)),
        move |setting| build(&built, target, tier, threads, Tile::of(setting)),
    )
}

/// Roughly the cycles that it takes, if each core runs as many workgroups at once as it has room for.
fn cost(product: &Product<'_>, target: &Target, tile: Tile) -> f64 {
    const LOAD_LATENCY: usize = 700;
    const REGISTERS: usize = 64 << 10;
    const SHARED_BYTES: usize = 64 << 10;
    let per_core = product.workgroups([tile.m, tile.n]).div_ceil(target.busy_workgroups);
    let (steps, area, loaded) = (product.k.div_ceil(tile.k), tile.m * tile.n, (tile.m + tile.n) * tile.k);
    // The accumulators and the prefetched chunks take most of the registers.
    let resident = (REGISTERS / (area + loaded / 4 + 8000)).min(SHARED_BYTES / (tile.shared_bytes() + 1024));
    let work = steps * (area * tile.k / 1500 + loaded / 38 + 20) + area / 4;
    per_core as f64 * work as f64 + per_core.div_ceil(resident.max(1)) as f64 * (steps * LOAD_LATENCY) as f64
}

fn build(product: &Product<'_>, target: &Target, tier: Tier, threads: usize, tile: Tile) -> Result<Shader> {
    let Product { src, weights, split, .. } = product;
    let mut shader =
        Shader::new(format_args!("{} {}x{}x{}", tier.name(), tile.m, tile.n, tile.k), threads, target);
    shader.define("TILE_K", tile.k).define("PASS_M", tile.pass_rows());
    shader.define("HAS_DOT_PRODUCT", u8::from(tier != Tier::Scalar));
    if pads_channels(product) {
        define_factor(&mut shader, "channel", src, split, 1)?;
        shader.define("SOURCE_PIECE", 4).define("SOURCE_FLIP", "CHANNEL_FLIP");
        if has_word_pixels(&src.desc) {
            shader.byte_reader("source_bytes", src, &split.matrix([&src.desc].into_iter()), 4)?;
        } else {
            shader.append(
                "uvec4 source_bytes(uint row, uint column) {\n  \
                 return channel_bytes(row, 0) | channel_bytes(row, 1) << 8 | channel_bytes(row, 2) << 16;\n}",
            );
        }
    } else {
        define_factor(&mut shader, "source", src, split, product.channels)?;
    }
    define_weights(&mut shader, product)?;

    let weights_zero_point = match weights.zero_point() {
        Param::Tensor(each) => product.by_channel(each)?.into(),
        fixed => fixed.clone(),
    };
    product.define_integers(&mut shader, "source_zero_point", src.zero_point())?;
    product.define_integers(&mut shader, "weights_zero_point", &weights_zero_point)?;
    shader.define("SOURCE_SHIFT", shift(src)).define("WEIGHTS_SHIFT", shift(weights));
    shader.define("SUMS_SOURCE", !is_centred(weights));

    product.define_epilogue(&mut shader, epilogue_width(product))?;
    product.define_tiles(&mut shader, [tile.m, tile.n]);
    shader.append(glsl!("gemm_tiles"));
    if let Some([m, n, k]) = target.matrix_shape.filter(|_| tier == Tier::CooperativeMatrix) {
        shader.subgroup_size = Some(target.subgroup_size);
        shader.define("MMA_M", m).define("MMA_N", n).define("MMA_K", k).append(glsl!("gemm_coopmat"));
    } else {
        shader.append(glsl!("gemm_threads"));
    }
    shader.append(glsl!("gemm"));
    Ok(shader)
}

/// The neighbouring columns that a thread finishes.
fn epilogue_width(product: &Product<'_>) -> usize {
    power_of_two_dividing(product.n, (CHUNK / product.problem.dst().dtype().size()).min(8))
}

/// What reading a factor as s8 adds to its values and to its zero point.
fn shift(factor: &Operand) -> i32 {
    if factor.dtype() == DType::U8 { -128 } else { 0 }
}

/// Whether all its zero points are known to be 0 once it is read as s8.
fn is_centred(factor: &Operand) -> bool {
    let centre = -shift(factor);
    match factor.zero_point() {
        Param::Fixed(zero_point) => *zero_point == centre,
        Param::Tensor(each) => {
            each.as_constant().is_some_and(|all| all.values().all(|one| one == f64::from(centre)))
        }
    }
}

/// Defines `NAME_bytes`, which loads `NAME_PIECE` bytes that lie within one run of `channels`, and `NAME_FLIP`.
fn define_factor(
    shader: &mut Shader,
    name: &str,
    factor: &Operand,
    split: &Split,
    channels: usize,
) -> Result<()> {
    let (matrix, prefix) = (split.matrix([&factor.desc].into_iter()), name.to_uppercase());
    let piece = power_of_two_dividing(channels, matrix.vector_length(&factor.desc));
    let flip = if factor.dtype() == DType::U8 { "0x80808080u" } else { "0u" };
    shader.define(&format!("{prefix}_PIECE"), piece).define(&format!("{prefix}_FLIP"), flip);
    shader.byte_reader(&format!("{name}_bytes"), factor, &matrix, piece)
}

/// The weights, if they are constant and do not repeat over a batch.
fn constant_weights<'a>(Product { weights, k, .. }: &'a Product<'_>) -> Option<&'a Tensor> {
    weights.as_constant().filter(|tensor| tensor.desc().len() == weights.desc.len() && *k > 0)
}

/// Constant weights are packed with their sums. Others are summed as they are loaded.
fn define_weights(shader: &mut Shader, product: &Product<'_>) -> Result<()> {
    let Product { weights, weights_split, .. } = product;
    let needs_sums = !is_centred(&product.src);
    let constant = constant_weights(product);
    let mut sum = "0";
    if let Some(tensor) = constant {
        let packed = Packed::shared(&tensor.viewed_as(weights.desc)?, weights_split, pads_channels(product))?;
        let (pitch, sums) = (packed.rows.dims()[1], Operand::constant(packed.sums.clone()));
        define_factor(shader, "weights", &packed.rows.clone().into(), &Split::along(2, [1]), pitch)?;
        if needs_sums {
            shader.reader("wide_sum", (&sums, sums.dims()), &Split::along(1, [0]), Arithmetic::Integer, 1)?;
            sum = "int(wide_sum(row, column))";
        }
        shader.define("WEIGHTS_K", pitch).derived = Some(packed);
    } else {
        define_factor(shader, "weights", weights, weights_split, product.channels)?;
        shader.define("WEIGHTS_K", product.k);
    }
    shader.define("SUMS_WEIGHTS", needs_sums && constant.is_none());
    shader.append(format_args!("int packed_sum(uint row, uint column) {{ return {sum}; }}"));
    Ok(())
}

/// Weights as s8, with K contiguous and padded with zeros to whole chunks.
struct Packed {
    rows: Tensor,
    /// The sum of each row.
    sums: Tensor,
}

impl Packed {
    fn shared(weights: &Tensor, split: &Split, pads_channels: bool) -> Result<Arc<Self>> {
        static SHARED: Memo<(Identity, Vec<usize>, bool), Packed> = Memo::new();
        SHARED.get_or_make((weights.identity(), split.columns.clone(), pads_channels), || {
            let ordered =
                weights.to_layout(TensorDesc::dense(weights.dtype(), weights.dims(), split.order())?)?;
            let depth: usize = split.columns.iter().map(|&axis| weights.dims()[axis]).product();
            let spread = |k: usize| if pads_channels { k + k / 3 } else { k };
            let (count, pitch) = (weights.desc().len() / depth, spread(depth).next_multiple_of(CHUNK));
            let (mut rows, mut sums) =
                (Tensor::zeros(TensorDesc::new(DType::S8, &[count, pitch])?)?, Vec::new());
            let flip = if weights.dtype() == DType::U8 { 0x80 } else { 0 };
            for (to, from) in rows.bytes_mut().chunks_mut(pitch).zip(ordered.bytes().chunks(depth)) {
                from.iter().enumerate().for_each(|(k, from)| to[spread(k)] = from ^ flip);
                sums.push(to.iter().fold(0_i32, |sum, &byte| sum.wrapping_add((byte as i8).into())));
            }
            Ok(Self { rows, sums: Tensor::new(&[count], &sums)? })
        })
    }
}
