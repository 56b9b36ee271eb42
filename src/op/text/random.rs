//! Seeded random values for a problem's tensors, with magnitudes that suit each tensor's role.

use fastrand::Rng;
use rayon::prelude::*;

use super::defaults::{PLACEHOLDER, RESULT_SCALE, SOURCE_SCALE};
use super::parse::{Parsed, Table};
use crate::error::{Result, ensure};
use crate::op::{Op, Operand, PostOp, Problem, Source, Taps, Unary, tensors_mut};
use crate::tensor::{DType, Tensor, TensorDesc};

/// Limits on random data, since a short text can describe tensors of any size.
const MAX_CONSTANT_BYTES: u64 = 1 << 31;
const MAX_INPUT_BYTES: u64 = 1 << 35;

/// The standard deviation of a full-range 8-bit value.
const INT8_DEVIATION: f64 = 73.9;

/// The distribution of a tensor's values. 8-bit values always cover their whole range.
#[derive(Clone, Copy)]
enum Distribution {
    /// Uniform within this distance of 0, except that `s32` and `s64` values have a uniform bit length.
    Data(f64),
    /// Uniform within this distance of 0.
    Within(f64),
    /// Uniform between 0.75 and 1.25 times this.
    Near(f64),
    /// Uniform among the positions below this, except that the first value is the highest.
    Positions(usize),
    /// As `Near`, and exact in this float type, as the scales of a 16-bit model are.
    NearIn(f64, DType),
    /// Uniform over the range of packed weights, in 8-bit tensors too.
    Levels(i32, i32),
}

pub(super) fn constants(Parsed { mut op, mut post_ops, mut dst, tables }: Parsed) -> Result<Problem> {
    // A resampling cannot be checked without its tables, nor packed weights before they are constants.
    if tables.is_empty() && !op.has_packed_weights() {
        Problem::new(op.clone(), post_ops.clone(), dst.clone())?;
    }
    let mut descs = Vec::new();
    visit(&mut op, &mut post_ops, &mut dst, |operand, _| {
        descs.extend((operand.source == Source::Input(PLACEHOLDER)).then_some(operand.desc));
        Ok(())
    })?;
    for (table, &length) in tables.iter().zip(dst.dims()) {
        descs.extend(table.desc(length)?.iter().flat_map(|&desc| [desc; 2]));
    }
    check_size("constants", &descs, MAX_CONSTANT_BYTES)?;

    let mut rng = Rng::with_seed(0);
    if let Op::Resample { src, axes, .. } = &mut op {
        let sizes = tables.iter().zip(src.dims()).zip(dst.dims());
        *axes = sizes.map(|((table, &from), &to)| table.taps(from, to, &mut rng)).collect::<Result<_>>()?;
    }
    visit(&mut op, &mut post_ops, &mut dst, |operand, distribution| {
        if operand.source == Source::Input(PLACEHOLDER) {
            operand.source = Source::Constant(tensor(operand.desc, distribution, rng.u64(..))?);
        }
        Ok(())
    })?;
    Problem::new(op, post_ops, dst)
}

pub(super) fn inputs(problem: &Problem, seed: u64) -> Result<Vec<Tensor>> {
    check_size("inputs", problem.inputs(), MAX_INPUT_BYTES)?;
    // Not the seed itself, or the first input could repeat the first constant.
    let (mut rng, mut inputs) = (Rng::with_seed(!seed), Vec::new());
    let (mut op, mut post_ops, mut dst) =
        (problem.op().clone(), problem.post_ops().to_vec(), problem.dst().clone());
    visit(&mut op, &mut post_ops, &mut dst, |operand, distribution| {
        if operand.as_constant().is_none() {
            inputs.push(tensor(operand.desc, distribution, rng.u64(..))?);
        }
        Ok(())
    })?;
    Ok(inputs)
}

fn check_size(name: &str, descs: &[TensorDesc], limit: u64) -> Result<()> {
    let bytes: u64 =
        descs.iter().map(|desc| desc.span_bytes().max(desc.len() * desc.dtype().size()) as u64).sum();
    let gibibytes = limit >> 30;
    ensure!(bytes <= limit, "its {name} take {bytes} bytes; the limit for random data is {gibibytes} GiB");
    Ok(())
}

/// Calls `each` with every tensor that is read, in the order of a problem's inputs.
fn visit(
    op: &mut Op,
    post_ops: &mut [PostOp],
    dst: &mut Operand,
    mut each: impl FnMut(&mut Operand, Distribution) -> Result<()>,
) -> Result<()> {
    let activation = (Distribution::Data(4.0), f64::from(SOURCE_SCALE));
    // The distribution of each operand's values, and its typical scale.
    let mut parts = Vec::new();
    if let Some((src, weights, bias)) = op.ungated().product() {
        let summed = match (&*op, weights.dims()) {
            (Op::Conv(_), [_, summed @ ..]) => summed,
            _ if op.has_packed_weights() => &src.dims()[src.desc.rank() - 1..],
            (_, dims) => &dims[dims.len() - 2..dims.len() - 1],
        };
        let growth = (summed.iter().product::<usize>().max(1) as f64).sqrt();
        let sum =
            if op.ungated().is_integer_product() { INT8_DEVIATION * INT8_DEVIATION * growth } else { 4.0 };
        let is_integer = bias.is_some_and(|bias| !bias.dtype().is_float());
        let bias = (Distribution::Within(if is_integer { sum } else { 1.0 }), 1.0 / sum);
        let deviation =
            INT8_DEVIATION / weights.packing.map_or(1.0, |packing| f64::from(256 >> packing.bits));
        parts = vec![activation, (Distribution::Within(1.0 / growth), 1.0 / (deviation * growth)), bias];
    }
    if let Some((_, length)) = op.indices() {
        // One less than the length, because rounding an index to an integer may reach the bound.
        parts = vec![activation, (Distribution::Within(length as f64 - 1.0), 1.0)];
    }
    let src_type = op.operands()[0].dtype();
    if let Op::CachedAttention(attention) = op {
        let (table, rows) =
            (Distribution::Within(1.0), attention.rotary.as_ref().map_or(1, |it| it.cos.dims()[0]));
        let [lengths, positions] = [attention.cache_dims()[2], rows].map(Distribution::Positions);
        parts =
            [[activation; 5].to_vec(), [lengths, table, table, positions].map(|each| (each, 1.0)).to_vec()]
                .concat();
    }
    let terms = tensors_mut(post_ops);
    let operands = op.operands_mut().into_iter().zip(parts.into_iter().chain(std::iter::repeat(activation)));
    let read = operands.chain(terms.map(|operand| (operand, activation)));
    let read = read.map(|(operand, (values, scale))| (operand, Some(values), scale));
    for (operand, values, scale) in read.chain([(dst, None, RESULT_SCALE.into())]) {
        values.map_or(Ok(()), |values| each(operand, values))?;
        let (scales, zero_points) = match operand.packing.map(|packing| packing.levels(operand.dtype())) {
            Some(levels) => {
                (Distribution::NearIn(scale, src_type), Distribution::Levels(*levels.start(), *levels.end()))
            }
            None => (Distribution::Near(scale), Distribution::Within(INT8_DEVIATION)),
        };
        let skipped = usize::from(operand.scale().tensor().is_none());
        for (param, distribution) in operand.params_mut().zip([scales, zero_points].into_iter().skip(skipped))
        {
            each(param, distribution)?;
        }
    }
    Ok(())
}

/// The gaps of a strided tensor get values too.
fn tensor(desc: TensorDesc, distribution: Distribution, seed: u64) -> Result<Tensor> {
    const CHUNK_BYTES: usize = 1 << 16;
    let (mut tensor, dtype) = (Tensor::zeros(desc)?, desc.dtype());
    tensor.bytes_mut().par_chunks_mut(CHUNK_BYTES).enumerate().for_each(|(chunk, bytes)| {
        let mut rng = Rng::with_seed(seed.wrapping_add(chunk as u64)).fork();
        if dtype.is_int8() && !matches!(distribution, Distribution::Levels(..)) {
            return rng.fill(bytes);
        }
        for element in bytes.chunks_mut(dtype.size()) {
            match (dtype, distribution) {
                (DType::Bool, _) => element[0] = rng.bool().into(),
                (DType::S32 | DType::S64, Distribution::Data(_)) => {
                    let value = rng.i64(..) >> (64 - rng.usize(1..=8 * dtype.size()));
                    element.copy_from_slice(&value.to_le_bytes()[..dtype.size()]);
                }
                (_, Distribution::Data(limit) | Distribution::Within(limit)) => {
                    dtype.store(limit * (2.0 * rng.f64() - 1.0), element);
                }
                (_, Distribution::Positions(count)) => dtype.store(rng.usize(..count) as f64, element),
                (_, Distribution::Near(typical)) => dtype.store(typical * (0.75 + rng.f64() / 2.0), element),
                (_, Distribution::NearIn(typical, float)) => {
                    dtype.store(
                        Unary::Narrow(float).apply((typical * (0.75 + rng.f64() / 2.0)) as f32).into(),
                        element,
                    );
                }
                (_, Distribution::Levels(low, high)) => {
                    dtype.store(f64::from(low) + f64::from(high - low) * rng.f64(), element);
                }
            }
        }
    });
    if let (Distribution::Positions(count), false) = (distribution, desc.is_empty()) {
        dtype.store((count - 1) as f64, tensor.bytes_mut());
    }
    Ok(tensor)
}

impl Tensor {
    /// Seeded values, like those of a problem's source.
    pub(crate) fn random(desc: TensorDesc, seed: u64) -> Result<Self> {
        check_size("inputs", &[desc], MAX_INPUT_BYTES)?;
        tensor(desc, Distribution::Data(4.0), seed)
    }
}

impl Table {
    /// The type and shape of the indices, for a result of this length.
    fn desc(self, length: usize) -> Result<Option<TensorDesc>> {
        let taps = match self {
            Self::None => return Ok(None),
            Self::Index => 1,
            Self::Weighted(taps) => taps,
        };
        TensorDesc::new(DType::S32, &[length, taps]).map(Some)
    }

    /// The taps of a resize, with random weights. Those at the ends may fall outside the source, to read `fill`.
    fn taps(self, from: usize, to: usize, rng: &mut Rng) -> Result<Option<Taps>> {
        let Some(desc) = self.desc(to)? else { return Ok(None) };
        let taps = desc.dims()[1];
        let weights =
            tensor(desc.with_dtype(DType::F32), Distribution::Near(1.0 / taps as f64), rng.u64(..))?;
        let centre = |at: usize| ((at / taps) as f64 + 0.5) * from as f64 / to as f64;
        let position = |at: usize| (centre(at) - (taps - 1) as f64 / 2.0).floor() + (at % taps) as f64;
        let indices = Tensor::from_values(desc, (0..desc.len()).map(position))?;
        Ok(Some(Taps { indices, weights: (self != Self::Index).then_some(weights) }))
    }
}
