//! A chain of one function of floats, run as oneDNN's eltwise or binary primitive for that function.
//!
//! Division and `exp` are not used as the post-ops of a product, because their results cannot be bounded to rule out
//! NaN. oneDNN's `log` is never used, because it is too inaccurate near 1 and on subnormals. Nor is its `pow`, which
//! calls the C library for each element.

use super::lowering::{Epilogue, Lowering};
use super::pointwise::Rows;
use super::post_ops::{Output, binary_primitive};
use super::values::{filled, scalar, share_memory, view};
use crate::backend::onednn::api::{DnnlPostOp, Operation, Request, onednn_sys as sys};
use crate::backend::onednn::loops::Scan;
use crate::error::Result;
use crate::op::{Binary, Operand, PostOp, Term, Unary};
use crate::tensor::DType;

/// The largest magnitude that is passed to oneDNN's `exp`. That gives 0 from -86.99 down, where the true value is
/// still a normal number, and it gives infinity for NaN.
const EXP_LIMIT: f32 = 86.0;

impl Lowering<'_> {
    /// Adds the primitive for a chain of one function, or declines if oneDNN has no exact one.
    pub(super) fn function_primitive(&mut self, src: &Operand, epilogue: Epilogue<'_>) -> Result<bool> {
        let ([post_op], dst) = (epilogue.chain, epilogue.dst) else { return Ok(false) };
        let written = match post_op {
            _ if dst.dtype().is_float() => dst.clone(),
            // oneDNN has no bool, but its comparisons write 1 or 0, which `u8` stores as a bool does.
            PostOp::Binary(function, _) if function.is_predicate() && dst.dtype() == DType::Bool => {
                view(dst, dst.desc.with_dtype(DType::U8))
            }
            _ => return Ok(false),
        };
        let Some(rows) = self.rows(src, epilogue.chain, &written) else { return Ok(false) };
        let output = rows.output(&written);
        let eltwise = |algorithm| {
            Some(Request::new(Operation::Eltwise(algorithm, 0.0, 0.0), rows.src.clone(), rows.dst.clone()))
        };
        let request = match post_op {
            PostOp::Unary(Unary::Exp, Term::Previous) => eltwise(sys::dnnl_eltwise_exp),
            PostOp::Unary(Unary::Sqrt, Term::Previous) => eltwise(sys::dnnl_eltwise_sqrt),
            PostOp::Binary(Binary::Pow, [Term::Previous, Term::Scalar(2.0)]) => {
                eltwise(sys::dnnl_eltwise_square)
            }
            PostOp::Binary(
                function @ (Binary::Add | Binary::Sub),
                [Term::Previous, Term::Tensor(addend)],
            ) if addend.dtype().is_int8() => self.with_quantized_addend(
                if *function == Binary::Add { 1.0 } else { -1.0 },
                addend,
                &rows,
                &output,
            ),
            PostOp::Binary(function, [a, b]) => self.binary(*function, [a, b], &rows, &output)?,
            _ => None,
        };
        let Some(request) = request else { return Ok(false) };
        let suits = self.suits_memory_bound();
        let primitive = |this: &mut Self| this.primitive(&request, &suits);
        if !matches!(post_op, PostOp::Unary(Unary::Exp, _)) {
            return primitive(self);
        }
        let scan = Scan::new(vec![src.clone()], EXP_LIMIT);
        self.guarded(scan, primitive, |this| this.host_loop(src, epilogue).map(|()| true))
    }

    /// A binary primitive can scale its second source. The zero point becomes an offset in a post-op.
    fn with_quantized_addend(
        &self,
        sign: f32,
        addend: &Operand,
        rows: &Rows,
        output: &Output<'_>,
    ) -> Option<Request> {
        let (sources, quant) =
            ([rows.src.clone(), self.as_second_source(addend, output)?], addend.fixed_quant()?);
        let mut request = Request::binary(sys::dnnl_binary_add, sources, rows.dst.clone());
        request.scale(sys::DNNL_ARG_SRC_1, 0, scalar(sign * quant.scale));
        let offset = -sign * quant.scale * quant.zero_point as f32;
        if offset != 0.0 {
            request.append(DnnlPostOp::Eltwise(sys::dnnl_eltwise_linear, 1.0, offset));
        }
        Some(request)
    }

    fn binary(
        &self,
        function: Binary,
        terms: [&Term; 2],
        rows: &Rows,
        output: &Output<'_>,
    ) -> Result<Option<Request>> {
        let source = |term: &Term| match term {
            Term::Previous => Ok(Some(rows.src.clone())),
            Term::Scalar(number) => filled(*number, &vec![1; rows.dst.desc.rank()]).map(Some),
            Term::Tensor(operand) if operand.dtype().is_float() && !share_memory(operand, output.written) => {
                Ok(self.as_second_source(operand, output))
            }
            _ => Ok(None),
        };
        let (Some(a), Some(b)) = (source(terms[0])?, source(terms[1])?) else { return Ok(None) };
        let Some((algorithm, mut sources)) = binary_primitive(function, [a, b]) else { return Ok(None) };
        // oneDNN's fast kernels broadcast only the second source, so a broadcast first source is swapped with it.
        // Where the order matters both are negated too: `a < b` is `-b < -a`, and `a - b` is `-b - -a`.
        let is_swapped = sources[0].dims() != rows.dst.dims();
        let is_negated = match function {
            Binary::Div if is_swapped => return Ok(None),
            Binary::Add | Binary::Mul | Binary::Eq | Binary::Ne => false,
            _ => is_swapped,
        };
        sources.rotate_left(is_swapped.into());
        let mut request = Request::binary(algorithm, sources, rows.dst.clone());
        if is_negated {
            request.scale(sys::DNNL_ARG_SRC_0, 0, scalar(-1_f32));
            request.scale(sys::DNNL_ARG_SRC_1, 0, scalar(-1_f32));
        }
        Ok(Some(request))
    }
}
