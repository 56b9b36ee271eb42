//! Exact `s32` sums, for what no single primitive gets right: weights with zero points, a zero point for each row,
//! and results that are the sums themselves.
//!
//! Most of oneDNN's kernels pass even an `s32` result through `f32`, so each primitive here sums only a few terms.

use super::factors::{Factor, Product, ProductKind};
use super::lowering::{Epilogue, Lowering};
use super::values::{filled, permute, reshape, scalar, view, with};
use crate::backend::onednn::context::Recipe;
use crate::codegen::Arithmetic;
use crate::error::{Result, error};
use crate::op::{Binary, Operand, Window};
use crate::tensor::{DType, Tensor, TensorDesc};

/// Sums of this many terms stay below 2^24, so `f32` holds them.
const SHORT_SUM: usize = 512;

/// `dims`, with length 1 along the axis that is `from_end` before the last.
fn collapsed(dims: &[usize], from_end: usize) -> Vec<usize> {
    let mut dims = dims.to_vec();
    let axis = dims.len() - 1 - from_end;
    dims[axis] = 1;
    dims
}

impl Lowering<'_> {
    /// The sums of `(src - its zero point) * (weights - theirs)`, of the shape `dims`. The weights are `s8`.
    pub(super) fn exact_sums(
        &mut self,
        kind: ProductKind,
        src: &Factor,
        weights: &Factor,
        dims: &[usize],
    ) -> Result<Operand> {
        let ProductKind::Conv { window, groups } = kind else { return self.matmul_sums(src, weights, dims) };
        let filters = weights.values.dims();
        let mut sums = None;
        if weights.values.desc.len() / filters[0] <= SHORT_SUM
            && (weights.zero_point.is_none() || groups == filters[0])
        {
            self.attempt(|this| {
                sums = this.short_convolution_sums(kind, src, weights, dims)?;
                Ok(sums.is_some())
            })?;
        }
        sums.map_or_else(|| self.unrolled_sums(window, groups, src, weights, dims), Ok)
    }

    /// Weights of 1. They are derived from `weights` only so that their packed copy is shared in the same way.
    fn ones_beside(&mut self, weights: &Operand, dims: &[usize]) -> Result<Operand> {
        self.derived(weights, Recipe::new(("ones", dims)), |_| filled(1_i8, dims))
    }

    fn bare_product(&mut self, product: &Product) -> Result<Option<Operand>> {
        let sums = self.scratch(product.result);
        Ok(self.multiply(product, &product.request(&sums))?.then_some(sums))
    }

    /// A convolution of at most [`SHORT_SUM`] terms. If the weights have zero points, each group has one filter, so a
    /// second convolution with ones gives the sum of each window in the result's shape.
    fn short_convolution_sums(
        &mut self,
        kind: ProductKind,
        src: &Factor,
        weights: &Factor,
        dims: &[usize],
    ) -> Result<Option<Operand>> {
        let convolve = |this: &mut Self, filters: &Operand| {
            let product = this.integer_factors(kind, src, filters, dims, false)?;
            this.bare_product(&product)
        };
        let Some(sums) = convolve(self, &weights.values)? else { return Ok(None) };
        let Some(zero_points) = &weights.zero_point else { return Ok(Some(sums)) };
        let all_ones = self.ones_beside(&weights.values, weights.values.dims())?;
        let Some(windows) = convolve(self, &all_ones)? else { return Ok(None) };
        let factors = self.combine(
            &reshape(zero_points, &[zero_points.desc.len(), 1, 1]),
            Binary::Mul,
            &scalar(-1),
            DType::S32,
        )?;
        self.compute(
            &windows,
            &[with(Binary::Mul, &factors), with(Binary::Add, &sums)],
            sums.desc,
            Arithmetic::Integer,
        )
        .map(Some)
    }

    /// A convolution as one matrix product for each group, whose rows are copies of the windows.
    fn unrolled_sums(
        &mut self,
        window: Window,
        groups: usize,
        src: &Factor,
        weights: &Factor,
        dims: &[usize],
    ) -> Result<Operand> {
        let (dtype, filters) = (src.values.dtype(), weights.values.dims());
        let (outputs, inputs, pixels) = (filters[0] / groups, filters[1], dims[0] * dims[2] * dims[3]);
        let zero_point = self.zero_point_as(src, dtype)?.map(|zero_point| reshape(&zero_point, &[1]));
        let image = self.image(&src.values, dtype, Some((&window, zero_point.as_ref())), [1, 1])?;

        let (strides, Window { kernel, stride, dilation, .. }) = (image.desc.strides(), window);
        let windows = TensorDesc::strided(
            dtype,
            &[groups, dims[0], dims[2], dims[3], kernel[0], kernel[1], inputs],
            &[
                inputs,
                strides[0],
                strides[2] * stride[0],
                strides[3] * stride[1],
                strides[2] * dilation[0],
                strides[3] * dilation[1],
                1,
            ],
        )?;
        let depth = window.taps() * inputs;
        let rows = reshape(&self.row_major(&view(&image, windows), dtype)?, &[groups, pixels, depth]);
        let columns = self.row_major(&permute(&weights.values, &[0, 2, 3, 1])?, DType::S8)?;
        let columns = permute(&reshape(&columns, &[groups, outputs, depth]), &[0, 2, 1])?;
        let per_column = |each: &Operand| {
            if each.desc.len() == 1 { reshape(each, &[1]) } else { reshape(each, &[groups, 1, outputs]) }
        };
        let weights = Factor { values: columns, zero_point: weights.zero_point.as_ref().map(per_column) };
        let sums =
            self.matmul_sums(&Factor { values: rows, zero_point }, &weights, &[groups, pixels, outputs])?;

        let by_pixel = self.row_major(&permute(&sums, &[1, 0, 2])?, DType::S32)?;
        Ok(view(&by_pixel, TensorDesc::channels_last(DType::S32, dims)?))
    }

    /// `sum((a - za) (w - zw)) = sum(a w) - za sum(w) - zw (sum(a) - depth za)`. A term may wrap, but the total fits.
    fn matmul_sums(&mut self, src: &Factor, weights: &Factor, dims: &[usize]) -> Result<Operand> {
        let (rows, columns) = (&src.values, &weights.values);
        let depth = rows.dims()[rows.desc.rank() - 1];
        let src_zero_point = self.zero_point_as(src, DType::U8)?;
        let sums = self.unsigned_matmul(rows, columns, dims)?;
        let mut chain = Vec::new();
        if let Some(zero_point) = &src_zero_point {
            let one_row = filled(1_u8, &[1, depth])?;
            let totals = match columns.as_constant() {
                Some(_) => {
                    self.derived(columns, Recipe::new("totals"), |this| this.column_totals(columns))?
                }
                None => self.unsigned_matmul(&one_row, columns, &collapsed(columns.dims(), 1))?,
            };
            chain.push(with(Binary::Sub, &self.combine(&totals, Binary::Mul, zero_point, DType::S32)?));
        }
        if let Some(weights_zero_point) = &weights.zero_point {
            let one_column = self.ones_beside(columns, &[depth, 1])?;
            let mut totals = self.unsigned_matmul(rows, &one_column, &collapsed(rows.dims(), 0))?;
            if let Some(zero_point) = &src_zero_point {
                let offsets = self.combine(zero_point, Binary::Mul, &scalar(depth as i64), DType::S32)?;
                totals = self.combine(&totals, Binary::Sub, &offsets, DType::S32)?;
            }
            chain.push(with(
                Binary::Sub,
                &self.combine(&totals, Binary::Mul, weights_zero_point, DType::S32)?,
            ));
        }
        if chain.is_empty() { Ok(sums) } else { self.compute(&sums, &chain, sums.desc, Arithmetic::Integer) }
    }

    /// The sums of stored values, once the source's are held as `u8`.
    fn unsigned_matmul(&mut self, src: &Operand, weights: &Operand, dims: &[usize]) -> Result<Operand> {
        let axes = [src.desc.rank() - 1, weights.desc.rank() - 2];
        let depth = src.dims()[axes[0]];
        if depth <= SHORT_SUM {
            return self.short_matmul(src, weights, dims);
        }
        let (weights, total) =
            (self.row_major(weights, DType::S8)?, self.scratch(TensorDesc::new(DType::S32, dims)?));
        let add_total = [with(Binary::Add, &total)];
        for first in (0..depth).step_by(SHORT_SUM) {
            self.scoped(|this| {
                let [rows, columns] = [(src, axes[0]), (&weights, axes[1])].map(|(factor, axis)| {
                    let (mut start, mut dims) = (vec![0; axis + 1], factor.dims().to_vec());
                    (start[axis], dims[axis]) = (first, SHORT_SUM.min(depth - first));
                    this.part(factor, &start, &dims)
                });
                let sums = this.short_matmul(&rows?, &columns?, dims)?;
                let chain = if first == 0 { &[][..] } else { &add_total };
                this.pointwise(&sums, Epilogue { chain, dst: &total, arithmetic: Arithmetic::Integer })
            })?;
        }
        Ok(total)
    }

    fn short_matmul(&mut self, src: &Operand, weights: &Operand, dims: &[usize]) -> Result<Operand> {
        let product = self.integer_matmul(src, DType::U8, weights, dims)?;
        let sums = match self.bare_product(&product)? {
            Some(sums) => Some(sums),
            None => self.bare_product(&Product { allows_reference: true, ..product })?,
        };
        sums.ok_or_else(|| error!(Unsupported, "oneDNN has no exact 8-bit matmul on this device"))
    }

    /// The sum of each column of constant matrices.
    fn column_totals(&mut self, weights: &Operand) -> Result<Operand> {
        let dims = weights.dims();
        let (depth, columns) = (dims[dims.len() - 2], dims[dims.len() - 1]);
        let ordered = self.row_major(weights, DType::S8)?;
        let values: &[i8] =
            bytemuck::cast_slice(ordered.as_constant().expect("the weights are constant").bytes());
        let mut totals = vec![0_i32; weights.desc.len() / depth];
        for (totals, matrix) in totals.chunks_mut(columns).zip(values.chunks(depth * columns)) {
            for row in matrix.chunks(columns) {
                totals
                    .iter_mut()
                    .zip(row)
                    .for_each(|(total, &weight)| *total = total.wrapping_add(weight.into()));
            }
        }
        Tensor::new(&collapsed(dims, 1), &totals).map(Operand::constant)
    }
}
