//! A linear layer of floats and quantized weights as one matmul primitive, which decompresses the weights as it goes.

use std::sync::Arc;

use super::lowering::Lowering;
use super::values::{reshape, scalar};
use crate::backend::onednn::api::{Decompression, Implementation, Operation, Request, onednn_sys as sys};
use crate::backend::onednn::call::{Argument, Binding};
use crate::backend::onednn::program::is_optimized;
use crate::error::Result;
use crate::op::{Operand, Packing, QuantizedWeights};
use crate::tensor::{DType, Tensor, TensorDesc};

/// With fewer rows, the processor's own loops are faster than oneDNN, by up to five times.
const FEWEST_ROWS: usize = 256;

/// oneDNN's kernels read whole vectors, so the weights must be a multiple of this many bytes.
const VECTOR_BYTES: usize = 64;

impl Lowering<'_> {
    /// Computes row-major `f32` tensors. It declines if oneDNN has no optimized kernel for these weights.
    pub(super) fn decompressing_matmul(
        &mut self,
        [src, bias, result]: [&Operand; 3],
        weights: &QuantizedWeights<'_>,
    ) -> Result<bool> {
        let &QuantizedWeights { bits, depth, columns, block, is_signed, .. } = weights;
        let (rows, blocks, column_bytes) = (src.desc.len() / depth, weights.blocks(), depth * bits / 8);
        let suits = (rows >= FEWEST_ROWS || self.engine.is_asynchronous)
            && depth.is_multiple_of(block.unwrap_or(2))
            && (column_bytes * columns).is_multiple_of(VECTOR_BYTES)
            && !weights.has_float_zero_points();
        if !suits {
            return Ok(false);
        }
        let byte = if is_signed { DType::S8 } else { DType::U8 };
        let by_columns = TensorDesc::dense(byte, &[column_bytes, columns], [1, 0].into_iter())?;
        let table = |dtype| TensorDesc::new(dtype, &[blocks, columns]);
        let zero_points = weights.fixed_zero_point().is_none().then_some(byte);

        let mut request =
            Request::new(Operation::MatMul, reshape(src, &[rows, depth]), reshape(result, &[rows, columns]));
        request.add(sys::DNNL_ARG_BIAS, reshape(bias, &[1, columns]));
        if let Some(zero_point) = weights.fixed_zero_point().filter(|&zero_point| zero_point != 0) {
            request.zero_point(sys::DNNL_ARG_WEIGHTS_0, scalar(zero_point));
        }
        // The arguments from here on are shared by all the programs that have these weights.
        let first_stored = request.arguments.len();
        request.add(
            sys::DNNL_ARG_WEIGHTS_0,
            Operand { packing: Some(Packing { bits, block }), ..by_columns.into() },
        );
        request.add(sys::DNNL_ARG_ATTR_SCALES | sys::DNNL_ARG_WEIGHTS_0, table(DType::F32)?.into());
        if zero_points.is_some() {
            request.add(sys::DNNL_ARG_ATTR_ZERO_POINTS | sys::DNNL_ARG_WEIGHTS_0, table(byte)?.into());
        }
        request.decompression = Some(Decompression { block: block.filter(|_| blocks > 1), zero_points });
        let Some(found) =
            Implementation::first(self.engine, self.program.threads, &request, None, &is_optimized)?
        else {
            return Ok(false);
        };

        let stored = self.backend.compressed_weights.get_or_make(weights.key(), || {
            let upload = |dtype, value: &dyn Fn(usize, usize) -> f32| {
                let values = (0..blocks * columns).map(|at| f64::from(value(at / columns, at % columns)));
                self.upload(&Tensor::from_values(table(dtype)?, values)?)
            };
            let (bytes, pitch) = weights.stored_columns()?;
            let bytes = if pitch == column_bytes { bytes } else { bytes.to_layout(by_columns)? };
            let bytes = if self.engine.is_asynchronous { self.upload(&bytes)? } else { Arc::new(bytes) };
            let mut stored = vec![bytes, upload(DType::F32, &|block, n| weights.scale(block, n))?];
            stored.extend(
                zero_points
                    .map(|dtype| upload(dtype, &|block, n| weights.zero_point(block, n)))
                    .transpose()?,
            );
            Ok(stored)
        })?;
        let (given, of_weights) = request.arguments.split_at(first_stored);
        let given = given.iter().map(|(number, operand)| self.argument(&request, *number, operand));
        let of_weights = of_weights.iter().zip(&*stored).map(|((number, operand), memory)| {
            let layout = request.layout(self.engine, operand)?;
            Ok(Argument { number: *number, layout, binding: Binding::Owned(Arc::clone(memory)) })
        });
        let arguments = given.chain(of_weights).collect::<Result<_>>()?;
        self.program.derived.push(Arc::new(Box::new(stored)));
        self.push_call(found.compile()?, arguments).map(|()| true)
    }
}
