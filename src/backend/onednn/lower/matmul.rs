//! The matrices of a matmul primitive.

use super::factors::{Factor, Product};
use super::values::{permute, reshape, view};
use super::{Lowering, Template};
use crate::backend::onednn::api::Operation;
use crate::error::Result;
use crate::op::{Operand, Window};
use crate::tensor::{DType, TensorDesc};

impl Lowering<'_> {
    /// A matmul of two or three axes. The source is stored as `dtype`, with each row repeated `copies` times.
    pub(super) fn matmul(
        &mut self,
        src: &Operand,
        dtype: DType,
        copies: usize,
        weights: &Operand,
        dims: &[usize],
    ) -> Result<Product> {
        let (depth, leading) = (src.dims()[src.desc.rank() - 1], &dims[..dims.len() - 1]);
        let mut rows = src.clone();
        if copies > 1
            || src.dtype() != dtype
            || !src.desc.is_row_major()
            || src.desc.len() != leading.iter().product::<usize>() * depth
        {
            rows = self.scratch(TensorDesc::new(dtype, &[leading, &[depth * copies]].concat())?);
            for copy in 0..copies {
                let start = [&vec![0; leading.len()][..], &[copy * depth]].concat();
                let part = self.part(&rows, &start, &[leading, &[depth]].concat())?;
                self.shift_into(src, &part)?;
            }
        }

        let (batch, matrix) = (&dims[..dims.len() - 2], [depth * copies, dims[dims.len() - 1]]);
        let is_shared = weights.desc.len() == matrix[0] * matrix[1];
        let (spread, batch) = match is_shared {
            true => (weights.dims().to_vec(), vec![]),
            false => ([batch, &matrix].concat(), vec![batch.iter().product()]),
        };
        let flat = [&batch[..], &matrix].concat();
        let swapped: Vec<_> = (0..batch.len()).chain([batch.len() + 1, batch.len()]).collect();
        let is_plain = |desc: &TensorDesc| {
            desc.is_row_major() || desc.permuted(&swapped).is_ok_and(|desc| desc.is_row_major())
        };
        let weights = match weights.desc.reshaped(&flat).filter(is_plain) {
            Some(desc) => view(weights, desc),
            None => {
                // The copy is as transposed as the weights are, so that it moves whole vectors.
                let mut order: Vec<_> = (0..spread.len()).collect();
                if weights.desc.strides()[weights.desc.rank() - 2] == 1 {
                    order.swap(spread.len() - 2, spread.len() - 1);
                }
                let desc = TensorDesc::dense(weights.dtype(), &spread, order.into_iter())?;
                reshape(&self.convert(weights, desc)?, &flat)
            }
        };
        let height = rows.desc.len() / matrix[0] / batch.iter().product::<usize>();
        let rows = reshape(&rows, &[&batch[..], &[height, matrix[0]]].concat());
        Ok(Product::new(Operation::MatMul, rows, weights, TensorDesc::new(DType::S32, dims)?))
    }

    /// The product of the stored values, once the source's are held in `dtype`.
    pub(super) fn integer_matmul(
        &mut self,
        src: &Operand,
        dtype: DType,
        weights: &Operand,
        dims: &[usize],
    ) -> Result<Product> {
        if self.could_saturate(weights)? {
            let halves = self.split_weights(weights, weights.desc.rank() - 2)?;
            return self.matmul(src, dtype, 2, &halves, dims);
        }
        let may_overflow = !self.engine.saturates() || self.template == Template::Single;
        Ok(Product { may_overflow, ..self.matmul(src, dtype, 1, weights, dims)? })
    }

    /// A linear layer as a 1x1 convolution over one row of pixels.
    pub(super) fn rows_as_pixels(
        &mut self,
        src: &Factor,
        weights: &Operand,
        dims: &[usize],
    ) -> Result<Product> {
        let (depth, columns) = (src.values.dims()[src.values.desc.rank() - 1], dims[dims.len() - 1]);
        let (rows, result) = (src.values.desc.len() / depth, TensorDesc::new(DType::S32, dims)?);
        let matrix = self.row_major(&src.values, src.values.dtype())?;
        let image = Factor {
            values: permute(&reshape(&matrix, &[1, 1, rows, depth]), &[0, 3, 1, 2])?,
            ..src.clone()
        };
        let filters = permute(&reshape(weights, &[depth, columns, 1, 1]), &[1, 0, 2, 3])?;
        let product =
            self.integer_convolution(Window::new([1, 1]), 1, &image, &filters, &[1, columns, 1, rows], true)?;
        let correction = product.correction.as_ref().map(|sums| view(sums, result));
        Ok(Product { correction, result, result_is_image: false, ..product })
    }
}
