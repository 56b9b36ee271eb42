//! The matrices of a matmul primitive.

use super::factors::{Factor, Product};
use super::lowering::Lowering;
use super::template::Template;
use super::values::{permute, reshape, view};
use crate::backend::onednn::api::Operation;
use crate::error::Result;
use crate::op::{Operand, Window};
use crate::tensor::{DType, TensorDesc};

impl Lowering<'_> {
    /// Whether a matmul reads these matrices fast where they are. On the processor, floats may have gaps between
    /// their rows, as the heads in a projection's result do.
    fn takes_rows(&self, desc: &TensorDesc) -> bool {
        let allows_gaps = desc.dtype() == DType::F32 && !self.engine.is_asynchronous;
        desc.is_row_major() || allows_gaps && desc.is_writable() && desc.strides().last() == Some(&1)
    }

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
        let (batch, matrix) = (&dims[..dims.len() - 2], [depth * copies, dims[dims.len() - 1]]);
        let is_shared = weights.desc.len() == matrix[0] * matrix[1];
        let (spread, batch) = match is_shared {
            true => (weights.dims().to_vec(), vec![]),
            false => ([batch, &matrix].concat(), vec![batch.iter().product()]),
        };
        let height = leading.iter().product::<usize>() / batch.iter().product::<usize>();
        let flat_rows = [&batch[..], &[height, matrix[0]]].concat();
        let as_given =
            src.desc.reshaped(&flat_rows).filter(|desc| desc.dtype() == dtype && self.takes_rows(desc));
        let rows = match as_given.filter(|_| copies == 1) {
            Some(desc) => view(src, desc),
            None => {
                let rows = self.scratch(TensorDesc::new(dtype, &[leading, &[depth * copies]].concat())?);
                for copy in 0..copies {
                    let start = [&vec![0; leading.len()][..], &[copy * depth]].concat();
                    let part = self.part(&rows, &start, &[leading, &[depth]].concat())?;
                    self.shift_into(src, &part)?;
                }
                reshape(&rows, &flat_rows)
            }
        };

        let flat = [&batch[..], &matrix].concat();
        let swapped: Vec<_> = (0..batch.len()).chain([batch.len() + 1, batch.len()]).collect();
        let is_plain = |desc: &TensorDesc| {
            self.takes_rows(desc) || desc.permuted(&swapped).is_ok_and(|desc| self.takes_rows(&desc))
        };
        let weights = match weights.desc.reshaped(&flat).filter(is_plain) {
            Some(desc) => view(weights, desc),
            None => {
                // The copy keeps the fastest axis of the weights, so that it moves whole vectors.
                let mut order: Vec<_> = (0..spread.len()).collect();
                if weights.desc.strides()[weights.desc.rank() - 2] == 1 {
                    order.swap(spread.len() - 2, spread.len() - 1);
                }
                let desc = TensorDesc::dense(weights.dtype(), &spread, order.into_iter())?;
                reshape(&self.convert(weights, desc)?, &flat)
            }
        };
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
        let may_overflow = !self.engine.isa.saturates() || self.template == Template::Single;
        Ok(Product { may_overflow, ..self.matmul(src, dtype, 1, weights, dims)? })
    }

    /// An image of one row, with a pixel for each row of the matrices.
    pub(super) fn as_pixels(&mut self, src: &Operand) -> Result<Operand> {
        let (matrix, depth) = (self.row_major(src, src.dtype())?, src.dims()[src.desc.rank() - 1]);
        permute(&reshape(&matrix, &[1, 1, src.desc.len() / depth, depth]), &[0, 3, 1, 2])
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
        let image = Factor { values: self.as_pixels(&src.values)?, ..src.clone() };
        let filters = permute(&reshape(weights, &[depth, columns, 1, 1]), &[1, 0, 2, 3])?;
        let product =
            self.integer_convolution(Window::new([1, 1]), 1, &image, &filters, &[1, columns, 1, rows], true)?;
        let corrections = product.corrections.iter().map(|sums| view(sums, result)).collect();
        Ok(Product { corrections, result, result_is_image: false, ..product })
    }
}
