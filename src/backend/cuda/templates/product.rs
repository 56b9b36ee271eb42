//! What the templates for products share: the factors as the tensor cores read them, and the scales and offsets of the accumulators.

use std::sync::Arc;

use super::factor::{Factor, by_column};
use super::split::Split;
use super::terms::Terms;
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::Epilogue;
use crate::backend::cuda::program::{Address, Program};
use crate::backend::cuda::runtime::Packed;
use crate::codegen::Chain;
use crate::error::{Result, error, supported};
use crate::op::{Binary, Op, Operand, Param, Problem};
use crate::tensor::{DType, Element, Identity, Memo, Tensor, TensorDesc};

/// With fewer columns in each group, as in a depthwise convolution, a float product wastes the tensor cores.
const FEWEST_FLOAT_COLUMNS: usize = 4;

/// Float weights that come with the run repay a launch that splits them only if each matrix has this many rows, terms and
/// columns.
const SMALLEST_RUN_TIME_PRODUCT: [usize; 3] = [16, 16, 8];

/// A convolution or a matrix product. Its kernel subtracts the zero points from each accumulator, and gives the epilogue
/// `f32(accumulator) * scales[column] + offsets[column]`. An epilogue in integers gets the accumulator itself.
pub(super) struct Product<'a> {
    pub problem: &'a Problem,
    pub src: &'a Operand,
    pub weights: &'a Operand,
    /// How float operands become sums of 16-bit terms. It is `None` for an integer product, and without tensor cores.
    pub split: Option<Split>,
    /// Its columns are the output channels.
    pub epilogue: Epilogue,
    pub scales: Vec<f32>,
    pub offsets: Vec<f32>,
}

/// The axis of a product's result that its output channels run along.
pub(super) fn column_axis(problem: &Problem) -> usize {
    if is_conv(problem) { 1 } else { problem.dst().desc.rank() - 1 }
}

impl<'a> Product<'a> {
    /// `None` unless the problem is an integer product.
    pub(super) fn of_integers(problem: &'a Problem) -> Result<Option<Self>> {
        if problem.op().is_integer_product() { Self::of(problem, false) } else { Ok(None) }
    }

    /// `None` unless the problem is a product. See [`Split::new`] for `can_repeat`.
    pub(super) fn of(problem: &'a Problem, can_repeat: bool) -> Result<Option<Self>> {
        let Some((src, weights, _)) = problem.op().product() else { return Ok(None) };
        let is_float = !problem.op().is_integer_product();
        Self::with_split(problem, is_float.then(|| split(problem, src, weights, can_repeat)).transpose()?)
    }

    /// Without a `split`, a float product is for a kernel that multiplies real values itself.
    pub(super) fn with_split(problem: &'a Problem, split: Option<Split>) -> Result<Option<Self>> {
        let Some((src, weights, bias)) = problem.op().product() else { return Ok(None) };
        let (column_axis, constants) = (column_axis(problem), ColumnConstants::of(problem));
        let (columns, is_float) = (constants.columns, !problem.op().is_integer_product());
        // A float product dequantizes its operands first, but for weights that are split in advance.
        let src_scale = if is_float { &Param::Fixed(1.0) } else { src.scale() };
        let dequantizes_weights = is_float && split.as_ref().is_none_or(|split| split.weights.is_some());
        let weights_scale = if dequantizes_weights { &Param::Fixed(1.0) } else { weights.scale() };
        let (before, (scales, offsets)) = match constants.fold([src_scale, weights_scale], bias) {
            Some(folded) => (Vec::new(), folded),
            None => {
                // The weights' scales still come first, unless an integer bias must.
                let first = constants.of_weights(weights_scale);
                let first = first.filter(|_| !bias.is_some_and(Operand::is_plain_integer));
                let scales = [src_scale, if first.is_some() { &Param::Fixed(1.0) } else { weights_scale }];
                (
                    unfolded(problem, scales, bias)?,
                    (first.unwrap_or_else(|| vec![1.0; columns]), vec![0.0; columns]),
                )
            }
        };

        let chain = Chain::after_accumulators(problem, &before)?;
        let scales = scales.iter().map(|scale| (scale * chain.first_scale) as f32).collect();
        let offsets =
            offsets.iter().map(|offset| (offset * chain.first_scale + chain.first_offset) as f32).collect();
        Ok(Some(Self {
            problem,
            src,
            weights,
            split,
            epilogue: Epilogue::along(chain, column_axis),
            scales,
            offsets,
        }))
    }

    pub(super) fn factor(&self) -> Factor {
        self.split.as_ref().map_or(Factor::in_place(self.problem, self.src.desc), |split| split.source.factor)
    }

    pub(super) fn factor_address(&self) -> Address {
        self.split.as_ref().map_or_else(|| Address::of(self.src), |split| split.source.address(self.src))
    }

    pub(super) fn prepass(&self) -> Option<Box<Program>> {
        self.split.as_ref()?.prepass(self.problem)
    }

    /// The terms of float weights that come with the run.
    pub(super) fn weight_terms(&self) -> Option<&Terms> {
        self.split.as_ref()?.weights.as_ref()
    }

    /// The zero point of what the tensor cores read.
    pub(super) fn zero_point(&self) -> &'a Param<i32> {
        if self.split.is_some() { &Param::Fixed(0) } else { self.src.zero_point() }
    }

    /// The types in which the tensor cores read the source and the weights.
    pub(super) fn types(&self) -> [DType; 2] {
        self.split.as_ref().map_or([self.src.dtype(), DType::S8], |split| [split.half; 2])
    }

    /// Constant weights as the tensor cores read them, in row-major bytes `[columns, K]`, and each column's scale.
    pub(super) fn lines(&self) -> Result<(Tensor, Vec<f32>)> {
        let Some(split) = &self.split else { return Ok((self.centred_weights()?, self.scales.clone())) };
        let (weights, zero_points) = self.known_weights()?;
        let (terms, factors) = split.packed_weights(self.problem, weights, &zero_points)?;
        Ok((terms, self.scales.iter().zip(factors).map(|(scale, factor)| scale * factor).collect()))
    }

    /// The weights less their zero points, as row-major `s8[columns, taps, channels]`; a linear has one tap.
    ///
    /// They must be one constant matrix or filter bank, with differences that fit in s8.
    pub(super) fn centred_weights(&self) -> Result<Tensor> {
        let (weights, zero_points) = self.constant_weights()?;
        let factor = self.factor();
        let shape = [zero_points.len(), factor.taps(), factor.channels()];
        let mut centred = by_column(self.problem, weights)?.viewed_as(TensorDesc::new(DType::S8, &shape)?)?;
        if zero_points.iter().any(|&zero_point| zero_point != 0.0) && !centred.desc().is_empty() {
            for (row, &zero_point) in centred.bytes_mut().chunks_mut(shape[1] * shape[2]).zip(&zero_points) {
                row.iter_mut().for_each(|weight| *weight = weight.wrapping_sub(zero_point as i32 as u8));
            }
        }
        Ok(centred)
    }

    /// The weights that `pack` gives, or those that a live kernel on this GPU has for the same weights.
    ///
    /// `layout` must say all that they depend on, beside the weights and the columns' constants.
    pub(super) fn packed(
        &self,
        target: &Target,
        weights: &Tensor,
        layout: String,
        pack: impl FnOnce() -> Result<Packed>,
    ) -> Result<Arc<Packed>> {
        static PACKED: Memo<(Identity, String, Vec<u8>), Packed> = Memo::new();
        let constants = ColumnConstants::of(self.problem);
        let zero_points = constants.of_weights(self.weights.zero_point()).unwrap_or_default();
        let mut columns = vec![
            bytemuck::cast_slice(&self.scales),
            bytemuck::cast_slice(&self.offsets),
            bytemuck::cast_slice(&zero_points),
        ];
        let of_chain = self.epilogue.column_constants();
        columns.extend(of_chain.iter().map(|(_, values)| bytemuck::cast_slice::<_, u8>(values)));
        let layout = format!(
            "{} {} {:?} {layout}",
            target.ordinal,
            self.problem.op().name(),
            self.split.as_ref().map(Split::layout)
        );
        PACKED.get_or_make((weights.identity(), layout, columns.concat()), || {
            Ok(Packed { _centring: self.check_centring(weights, &zero_points).ok().flatten(), ..pack()? })
        })
    }

    /// Constant weights, and each column's zero point.
    fn known_weights(&self) -> Result<(&'a Tensor, Vec<f64>)> {
        let constants = ColumnConstants::of(self.problem);
        let known = self.weights.as_constant().zip(constants.of_weights(self.weights.zero_point()));
        known.ok_or_else(|| error!(Unsupported, "the weights or their zero points come with each run"))
    }

    /// The weights and each column's zero point, or the reason why [`Self::centred_weights`] would fail.
    pub(super) fn constant_weights(&self) -> Result<(&'a Tensor, Vec<f64>)> {
        let (weights, zero_points) = self.known_weights()?;
        if !is_conv(self.problem) && !weights.desc().is_one_matrix() {
            return Err(error!(Unsupported, "the weights are a batch of matrices"));
        }
        self.check_centring(weights, &zero_points)?;
        Ok((weights, zero_points))
    }

    /// Refuses weights that do not fit in s8 once their zero points are subtracted. While the token that it gives is
    /// alive, the same weights are not read again.
    fn check_centring(&self, weights: &Tensor, zero_points: &[f64]) -> Result<Option<Arc<()>>> {
        static CHECKED: Memo<(Identity, bool, Vec<u64>), ()> = Memo::new();
        let centre = if weights.dtype() == DType::U8 { 128.0 } else { 0.0 };
        if self.split.is_some()
            || zero_points.iter().fold(true, |all, &zero_point| all & (zero_point == centre))
        {
            return Ok(None);
        }
        let key = (weights.identity(), is_conv(self.problem), bytemuck::cast_slice(zero_points).to_vec());
        let check = || {
            let run = if is_conv(self.problem) { weights.desc().len() / zero_points.len() } else { 1 };
            let own = (0..weights.desc().len()).map(|index| zero_points[index / run % zero_points.len()]);
            let fits = |(weight, zero_point): (f64, f64)| (-128.0..=127.0).contains(&(weight - zero_point));
            supported!(
                weights.values().zip(own).all(fits),
                "the weights less their zero points do not fit in s8"
            );
            Ok(())
        };
        CHECKED.get_or_make(key, check).map(Some)
    }
}

/// How a float product runs on the tensor cores, or why it should not.
fn split(problem: &Problem, src: &Operand, weights: &Operand, can_repeat: bool) -> Result<Split> {
    let constants @ ColumnConstants { columns, .. } = ColumnConstants::of(problem);
    let groups = Factor::in_place(problem, src.desc).groups;
    supported!(
        !src.desc.is_empty()
            && !weights.desc.is_empty()
            && (groups == 1 || columns / groups >= FEWEST_FLOAT_COLUMNS),
        "a float product is empty, or has fewer than {FEWEST_FLOAT_COLUMNS} columns in each group"
    );
    if weights.as_constant().is_some() {
        let params = constants.of_weights(weights.scale()).and(constants.of_weights(weights.zero_point()));
        supported!(
            params.is_some(),
            "a float product's constant weights do not have one fixed scale for each column"
        );
        return Split::new(problem, src, weights, can_repeat);
    }
    let sides = src.dims()[src.desc.rank() - 2..].iter().chain([&columns]);
    supported!(
        !is_conv(problem) && sides.zip(&SMALLEST_RUN_TIME_PRODUCT).all(|(side, least)| side >= least),
        "a float product whose weights come with the run is a convolution, or its matrices are tiny"
    );
    Split::at_run_time(problem, src, weights)
}

/// The column of a tile that each row of its weights must hold, so that a thread's accumulators are neighbours.
///
/// A tensor-core instruction gives each of four threads two of every eight columns. In this order a thread has
/// 16 neighbours of every 64 columns, or 8 of 32, or 4 of 16, and stores them as one vector.
/// `max_block` is one of those widths; the tile's last blocks are narrower if they must be.
pub(super) fn column_order(tile_columns: usize, max_block: usize) -> Vec<usize> {
    let mut order = Vec::with_capacity(tile_columns);
    while order.len() < tile_columns {
        let first = order.len();
        let block = max_block.min(1 << (tile_columns - first).ilog2());
        order.extend((0..block).map(|row| first + row % 8 / 2 * (block / 4) + row / 8 * 2 + row % 2));
    }
    order
}

/// The term that subtracts a source's zero point from each column's accumulators, given the centred weights.
pub(super) fn corrections(centred_weights: &Tensor, zero_point: i32) -> Vec<i32> {
    let depth = centred_weights.dims()[1..].iter().product::<usize>().max(1);
    let total = |column: &[u8]| column.iter().map(|&weight| i32::from(weight as i8)).sum::<i32>();
    centred_weights.bytes().chunks(depth).map(|column| total(column).wrapping_mul(-zero_point)).collect()
}

/// A value for each column, and zeros up to `length` for a tile that overhangs.
pub(super) fn column_table<T: Element>(values: &[T], length: usize) -> Result<Address> {
    let mut padded = values.to_vec();
    padded.resize(length, T::zeroed());
    Ok(Address::Constant(Tensor::new(&[length], &padded)?))
}

fn is_conv(problem: &Problem) -> bool {
    matches!(problem.op(), Op::Conv(_))
}

/// Reads parameters that are known in advance and differ at most from column to column.
struct ColumnConstants<'a> {
    problem: &'a Problem,
    columns: usize,
}

impl<'a> ColumnConstants<'a> {
    fn of(problem: &'a Problem) -> Self {
        Self { problem, columns: problem.dst().dims()[column_axis(problem)] }
    }

    /// Each column's scale and real bias.
    fn fold(
        &self,
        [src_scale, weights_scale]: [&Param<f32>; 2],
        bias: Option<&Operand>,
    ) -> Option<(Vec<f64>, Vec<f64>)> {
        let src_scale = self.read(src_scale, None)?[0];
        let scales: Vec<f64> =
            self.of_weights(weights_scale)?.iter().map(|scale| scale * src_scale).collect();
        let Some(bias) = bias else { return Some((scales, vec![0.0; self.columns])) };
        if self.problem.yields_sums() {
            return None;
        }
        let units = if bias.is_plain_integer() { scales.clone() } else { self.read(bias.scale(), Some(0))? };
        let stored = bias.as_constant()?.to_values().into_iter().zip(self.read(bias.zero_point(), Some(0))?);
        let offsets =
            stored.zip(units).map(|((stored, zero_point), unit)| (stored - zero_point) * unit).collect();
        Some((scales, offsets))
    }

    fn of_weights<T: Copy + Into<f64>>(&self, param: &Param<T>) -> Option<Vec<f64>> {
        let last = param.tensor().map_or(0, |tensor| tensor.desc.rank() - 1);
        self.read(param, Some(if is_conv(self.problem) { 0 } else { last }))
    }

    fn read<T: Copy + Into<f64>>(&self, param: &Param<T>, column_axis: Option<usize>) -> Option<Vec<f64>> {
        let tensor = match param {
            Param::Fixed(value) => return Some(vec![(*value).into(); self.columns]),
            Param::Tensor(operand) => operand.as_constant()?,
        };
        let varies_by_column_alone = tensor.desc().len() == column_axis.map_or(1, |axis| tensor.dims()[axis]);
        let values = varies_by_column_alone.then(|| tensor.to_values())?;
        Some(if let [value] = values[..] { vec![value; self.columns] } else { values })
    }
}

/// The scales and the bias as steps of the chain, for when they cannot be folded in advance.
fn unfolded(
    problem: &Problem,
    scales: [&Param<f32>; 2],
    bias: Option<&Operand>,
) -> Result<Vec<(Binary, Operand)>> {
    let by_column =
        |operand: &Operand| if is_conv(problem) { as_channels(operand) } else { Ok(operand.clone()) };
    let mut steps = Vec::new();
    if let Some(bias) = bias.filter(|bias| bias.is_plain_integer()) {
        steps.push((Binary::Add, by_column(bias)?));
    }
    for scale in scales {
        match scale {
            Param::Fixed(1.0) => {}
            Param::Fixed(scale) => steps.push((Binary::Mul, Tensor::new(&[], &[*scale])?.into())),
            Param::Tensor(scales) => steps.push((Binary::Mul, by_column(scales)?)),
        }
    }
    if let Some(bias) = bias.filter(|bias| !bias.is_plain_integer()) {
        steps.push((Binary::Add, by_column(bias)?));
    }
    Ok(steps)
}

/// An operand that varies along its first axis alone, as `[channels, 1, 1]`.
fn as_channels(operand: &Operand) -> Result<Operand> {
    let (desc, mut operand) = (operand.desc, operand.clone());
    operand.desc = TensorDesc::strided(desc.dtype(), &[desc.dims()[0], 1, 1], &[desc.strides()[0], 0, 0])?
        .aligned_to(desc.alignment());
    for param in operand.params_mut() {
        *param = as_channels(param)?;
    }
    Ok(operand)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_thread_holds_neighbouring_columns() {
        let order = super::column_order(112, 64);
        let held = |rows: std::ops::Range<usize>, thread| {
            rows.filter(|row| row % 8 / 2 == thread).map(|row| order[row]).collect::<Vec<_>>()
        };
        assert_eq!(held(0..64, 1), Vec::from_iter(16..32));
        assert_eq!(held(64..96, 3), Vec::from_iter(88..96));
        assert_eq!(held(96..112, 2), Vec::from_iter(104..108));
    }
}
