//! A chain of one function of floats, run as oneDNN's eltwise or binary primitive for that function.
//!
//! Division and `exp` are not used as the post-ops of a product, because their results cannot be bounded to rule out
//! NaN. oneDNN's `log` is never used, because it is too inaccurate near 1 and on subnormals. Nor is its `pow`, which
//! calls the C library for each element.

use super::links::Canvas;
use super::pointwise::Rows;
use super::values::{reshape, scalar, view};
use super::{Lowering, Tail, share_memory};
use crate::backend::onednn::api::{Link, Operation, Request, onednn_sys as sys};
use crate::backend::onednn::loops::Scan;
use crate::error::Result;
use crate::op::{Binary, Operand, PostOp, Term, Unary};
use crate::tensor::DType;

/// The largest magnitude that is passed to oneDNN's `exp`. That gives 0 from -86.99 down, where the true value is
/// still a normal number, and it gives infinity for NaN.
const EXP_LIMIT: f32 = 86.0;

/// oneDNN's algorithm, `alpha` and `beta` for an activation or a rounding. They may turn NaN into a number.
pub(super) fn eltwise_function(function: Unary) -> Option<(sys::dnnl_alg_kind_t, f32, f32)> {
    Some(match function {
        Unary::Relu => (sys::dnnl_eltwise_relu, 0.0, 0.0),
        Unary::LeakyRelu { slope } => (sys::dnnl_eltwise_relu, slope, 0.0),
        Unary::Clip { low, high } => (sys::dnnl_eltwise_clip, low, high),
        Unary::HardSigmoid { alpha, beta } => (sys::dnnl_eltwise_hardsigmoid, alpha, beta),
        Unary::HardSwish => (sys::dnnl_eltwise_hardswish, 1.0 / 6.0, 0.5),
        Unary::Sigmoid => (sys::dnnl_eltwise_logistic, 0.0, 0.0),
        Unary::Tanh => (sys::dnnl_eltwise_tanh, 0.0, 0.0),
        Unary::Silu => (sys::dnnl_eltwise_swish, 1.0, 0.0),
        Unary::Gelu => (sys::dnnl_eltwise_gelu_erf, 0.0, 0.0),
        Unary::GeluTanh => (sys::dnnl_eltwise_gelu_tanh, 0.0, 0.0),
        Unary::Round => (sys::dnnl_eltwise_round, 0.0, 0.0),
        Unary::Abs => (sys::dnnl_eltwise_abs, 0.0, 0.0),
        _ => return None,
    })
}

/// oneDNN's algorithm for a function that it gets right on every value, and the sources in the order that it takes.
pub(super) fn binary_primitive<T>(
    function: Binary,
    [a, b]: [T; 2],
) -> Option<(sys::dnnl_alg_kind_t, [T; 2])> {
    Some(match function {
        Binary::Add => (sys::dnnl_binary_add, [a, b]),
        Binary::Sub => (sys::dnnl_binary_sub, [a, b]),
        Binary::Mul => (sys::dnnl_binary_mul, [a, b]),
        Binary::Div => (sys::dnnl_binary_div, [a, b]),
        Binary::Eq => (sys::dnnl_binary_eq, [a, b]),
        Binary::Ne => (sys::dnnl_binary_ne, [a, b]),
        Binary::Lt => (sys::dnnl_binary_lt, [a, b]),
        Binary::Le => (sys::dnnl_binary_le, [a, b]),
        // oneDNN's own `gt` and `ge` give true when an operand is NaN.
        Binary::Gt => (sys::dnnl_binary_lt, [b, a]),
        Binary::Ge => (sys::dnnl_binary_le, [b, a]),
        _ => return None,
    })
}

impl Lowering<'_> {
    /// Adds the primitive for a chain of one function, or declines if oneDNN has no exact one.
    pub(super) fn function_primitive(&mut self, src: &Operand, tail: Tail<'_>) -> Result<bool> {
        let ([post_op], dst) = (tail.chain, tail.dst) else { return Ok(false) };
        let written = match post_op {
            _ if dst.dtype().is_float() => dst.clone(),
            // oneDNN has no bool, but its comparisons write 1 or 0, which `u8` stores as a bool does.
            PostOp::Binary(function, _) if function.is_predicate() && dst.dtype() == DType::Bool => {
                view(dst, dst.desc.with_dtype(DType::U8))
            }
            _ => return Ok(false),
        };
        let Some(rows) = self.rows(src, tail.chain, &written)? else { return Ok(false) };
        let canvas = rows.canvas(&written);
        let eltwise = |algorithm| {
            Some(Request::new(Operation::Eltwise(algorithm, 0.0, 0.0), rows.src.clone(), rows.dst.clone()))
        };
        let request = match post_op {
            PostOp::Unary(Unary::Exp, Term::Previous) => eltwise(sys::dnnl_eltwise_exp),
            PostOp::Unary(Unary::Sqrt, Term::Previous) => eltwise(sys::dnnl_eltwise_sqrt),
            PostOp::Binary(Binary::Pow, [Term::Previous, Term::Scalar(2.0)]) => {
                eltwise(sys::dnnl_eltwise_square)
            }
            // A linear map would add 0, and so lose the sign of a zero.
            PostOp::Unary(Unary::Neg, term) => {
                self.binary(Binary::Mul, [term, &(-1.0).into()], &rows, &canvas)?
            }
            PostOp::Binary(
                function @ (Binary::Add | Binary::Sub),
                [Term::Previous, Term::Tensor(addend)],
            ) if addend.dtype().is_int8() => self.with_quantized_addend(*function, addend, &rows, &canvas)?,
            PostOp::Binary(function, [a, b]) => self.binary(*function, [a, b], &rows, &canvas)?,
            _ => None,
        };
        let Some(request) = request else { return Ok(false) };
        let suits = self.suits_memory_bound();
        let primitive = |this: &mut Self| this.primitive(&request, &suits);
        if !matches!(post_op, PostOp::Unary(Unary::Exp, _)) {
            return primitive(self);
        }
        let scan = Scan::new(vec![src.clone()]).up_to(EXP_LIMIT);
        self.guarded_by(scan, primitive, |this| this.host_loop(src, tail).map(|()| true))
    }

    /// A binary primitive can scale its second source. The zero point becomes an offset in a post-op.
    fn with_quantized_addend(
        &self,
        function: Binary,
        addend: &Operand,
        rows: &Rows,
        canvas: &Canvas<'_>,
    ) -> Result<Option<Request>> {
        let (Some(stored), Some(quant)) = (self.fit(addend, canvas), addend.fixed_quant()) else {
            return Ok(None);
        };
        let scale = if function == Binary::Add { quant.scale } else { -quant.scale };
        let mut request =
            Request::new(Operation::Binary(sys::dnnl_binary_add), rows.src.clone(), rows.dst.clone());
        request.add(sys::DNNL_ARG_SRC_1, stored);
        request.scale(sys::DNNL_ARG_SRC_1, 0, scalar(scale)?);
        if quant.zero_point != 0 {
            request.append(Link::Eltwise(sys::dnnl_eltwise_linear, 1.0, -quant.zero_point as f32 * scale));
        }
        Ok(Some(request))
    }

    fn binary(
        &self,
        function: Binary,
        terms: [&Term; 2],
        rows: &Rows,
        canvas: &Canvas<'_>,
    ) -> Result<Option<Request>> {
        let source = |term: &Term| match term {
            Term::Previous => Ok(Some(rows.src.clone())),
            Term::Scalar(number) => {
                scalar(*number).map(|one| Some(reshape(&one, &vec![1; rows.dst.desc.rank()])))
            }
            Term::Tensor(operand) if operand.dtype().is_float() && !share_memory(operand, canvas.written) => {
                Ok(self.fit(operand, canvas))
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
        let [first, second] = sources;
        let mut request = Request::new(Operation::Binary(algorithm), first, rows.dst.clone());
        request.add(sys::DNNL_ARG_SRC_1, second);
        if is_negated {
            request.scale(sys::DNNL_ARG_SRC_0, 0, scalar(-1_f32)?);
            request.scale(sys::DNNL_ARG_SRC_1, 0, scalar(-1_f32)?);
        }
        Ok(Some(request))
    }
}
