//! A chain as oneDNN's post-ops, and the proof that they give its values.
//!
//! oneDNN's clamps, extremes and roundings turn NaN into a number. So we bound the magnitude of each value along
//! the chain: while it is finite there is no NaN. Run-time floats are taken to be [`TAME`], and watched.

use super::function::eltwise_function;
use super::values::{dense_like, stored, view};
use super::{Lowering, Template, share_memory};
use crate::backend::onednn::api::{Link, onednn_sys as sys};
use crate::backend::onednn::loops::{TAME, largest_magnitude};
use crate::error::Result;
use crate::op::{Binary, Operand, PostOp, Term, Unary};
use crate::tensor::{DType, Quant, TensorDesc};

/// Far enough below the largest `f32` for the terms inside a function.
const SAFE_MAGNITUDE: f64 = 1e36;

/// Gives a tensor of the problem's shape the primitive's, if its strides allow.
pub(super) type Reshape<'a> = dyn Fn(&TensorDesc) -> Option<TensorDesc> + 'a;

/// The tensor that a primitive writes.
pub(super) struct Canvas<'a> {
    /// In the problem's shape.
    pub written: &'a Operand,
    pub reshape: &'a Reshape<'a>,
    /// Of the primitive's shape.
    pub channel_axis: usize,
}

#[derive(Clone, Default)]
pub(super) struct Links {
    pub links: Vec<Link>,
    /// No value so far is larger, unless this is NaN or beyond [`SAFE_MAGNITUDE`]; then it stays so.
    magnitude: f64,
    /// The run-time floats that the bound rests on.
    watched: Vec<Operand>,
    /// Whether any link needs the bound.
    needs_bound: bool,
    /// Whether a tensor in another layout than the result's is reordered, so that a post-op can read it.
    pub reorders: bool,
}

impl Links {
    /// The tensors that must be tame for the links to be right, or `None` if that would not be enough.
    pub fn conditions(&self) -> Option<Vec<Operand>> {
        match self.needs_bound {
            _ if self.links.len() > Link::MAX => None,
            true => (self.magnitude <= SAFE_MAGNITUDE).then(|| self.watched.clone()),
            false => Some(Vec::new()),
        }
    }

    /// The value becomes at most `factor * value + offset` in size.
    pub fn grow(&mut self, factor: f64, offset: f64) {
        if self.magnitude <= SAFE_MAGNITUDE {
            self.magnitude = self.magnitude * factor.abs() + offset.abs();
        }
    }

    /// Notes that the value is rounded to an integer type.
    pub fn require_bound(&mut self) {
        self.needs_bound = true;
    }

    /// Appends `alpha * x + beta`, and folds into it a scale that comes just before.
    ///
    /// An offset is never folded, since it may cancel the value's leading digits or round away its last ones, as in
    /// `(x + 12582912) - 12582912`. Nor is a scale whose own product could overflow or underflow.
    pub fn linear(&mut self, mut alpha: f32, beta: f32) {
        let is_bounded = self.magnitude <= SAFE_MAGNITUDE && self.watched.is_empty();
        self.grow(alpha.into(), beta.into());
        if let Some(&Link::Eltwise(sys::dnnl_eltwise_linear, scale, 0.0)) = self.links.last()
            && (scale.abs() <= 1.0 || is_bounded)
            && [scale, alpha * scale].iter().all(|factor| (1e-18..1e18).contains(&factor.abs()))
        {
            self.links.pop();
            alpha *= scale;
        }
        if (alpha, beta) != (1.0, 0.0) {
            self.links.push(Link::Eltwise(sys::dnnl_eltwise_linear, alpha, beta));
        }
    }

    fn unary(&mut self, function: Unary) -> bool {
        let eltwise = match function {
            Unary::Linear { alpha, beta } => {
                self.linear(alpha, beta);
                return true;
            }
            Unary::Neg => return self.unary(Unary::Linear { alpha: -1.0, beta: 0.0 }),
            Unary::Narrow(dtype) => return dtype == DType::F32,
            Unary::Requantize(dtype, Quant { scale, zero_point }) => {
                let low = (if dtype == DType::S8 { -128 } else { 0 } - zero_point) as f32;
                self.linear(1.0 / scale, 0.0);
                let steps = [
                    Unary::Clip { low, high: low + 255.0 },
                    Unary::Round,
                    Unary::Linear { alpha: scale, beta: 0.0 },
                ];
                return steps.into_iter().all(|step| self.unary(step));
            }
            _ => eltwise_function(function),
        };
        let Some((algorithm, alpha, beta)) = eltwise else { return false };
        match function {
            Unary::Clip { low, high } => self.grow(1.0, 0_f32.clamp(low, high).into()),
            _ => self.grow(1.0 + f64::from(alpha.abs()), 1.0 + f64::from(beta.abs())),
        }
        self.require_bound();
        self.links.push(Link::Eltwise(algorithm, alpha, beta));
        true
    }

    fn with_number(&mut self, function: Binary, number: f32) -> bool {
        !number.is_nan()
            && self.unary(match function {
                Binary::Add => Unary::Linear { alpha: 1.0, beta: number },
                Binary::Sub => Unary::Linear { alpha: 1.0, beta: -number },
                Binary::Mul => Unary::Linear { alpha: number, beta: 0.0 },
                Binary::Min => Unary::Clip { low: f32::NEG_INFINITY, high: number },
                Binary::Max => Unary::Clip { low: number, high: f32::INFINITY },
                _ => return false,
            })
    }
}

pub(super) fn binary_algorithm(function: Binary) -> Option<sys::dnnl_alg_kind_t> {
    match function {
        Binary::Add => Some(sys::dnnl_binary_add),
        Binary::Sub => Some(sys::dnnl_binary_sub),
        Binary::Mul => Some(sys::dnnl_binary_mul),
        Binary::Min => Some(sys::dnnl_binary_min),
        Binary::Max => Some(sys::dnnl_binary_max),
        _ => None,
    }
}

impl Lowering<'_> {
    /// A bound on the stored values of `operand`, which `links` then rest on.
    pub(super) fn magnitude(&self, links: &mut Links, operand: &Operand) -> f64 {
        if let Some(range) = operand.dtype().range() {
            return (range.end() - range.start()) as f64;
        }
        f64::from(largest_magnitude(&self.frame(&|_| 0), operand).unwrap_or_else(|| {
            links.watched.push(view(operand, operand.desc));
            TAME
        }))
    }

    /// Whether the primitives that we would use read and write this type.
    pub(super) fn is_native(&self, dtype: DType) -> bool {
        match dtype {
            DType::S8 | DType::U8 | DType::F32 => true,
            DType::BF16 => self.engine.isa.has_bf16() || self.template == Template::Single,
            DType::F16 => self.engine.is_gpu(),
            DType::S32 | DType::S64 | DType::Bool => false,
        }
    }

    /// Appends `chain` to `links`.
    pub(super) fn link(&mut self, links: &mut Links, chain: &[PostOp], canvas: &Canvas<'_>) -> Result<bool> {
        for post_op in chain {
            let (function, other) = match post_op {
                PostOp::Unary(function, Term::Previous) if links.unary(*function) => continue,
                PostOp::Binary(function, [Term::Previous, other]) => (*function, other),
                PostOp::Binary(Binary::Sub, [other, Term::Previous]) => {
                    links.linear(-1.0, 0.0);
                    (Binary::Add, other)
                }
                // The others that oneDNN has commute.
                PostOp::Binary(function, [other, Term::Previous]) => (*function, other),
                _ => return Ok(false),
            };
            let is_linked = match other {
                Term::Scalar(number) => links.with_number(function, *number),
                Term::Tensor(operand) if share_memory(operand, canvas.written) => {
                    self.link_sum(links, function, operand)
                }
                Term::Tensor(operand) => self.link_tensor(links, function, operand, canvas)?,
                _ => false,
            };
            if !is_linked {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn link_sum(&self, links: &mut Links, function: Binary, before: &Operand) -> bool {
        let is_first = !links.links.iter().any(|link| matches!(link, Link::Sum(_)));
        let Some(quant) = before.fixed_quant().filter(|_| function == Binary::Add && is_first) else {
            return false;
        };
        let magnitude = self.magnitude(links, before) * f64::from(quant.scale);
        links.grow(1.0, magnitude);
        links.links.push(Link::Sum(quant));
        true
    }

    fn link_tensor(
        &mut self,
        links: &mut Links,
        function: Binary,
        operand: &Operand,
        canvas: &Canvas<'_>,
    ) -> Result<bool> {
        let Some(algorithm) = binary_algorithm(function) else { return Ok(false) };
        let suits = |quant: &Quant| match function {
            _ if *quant == Quant::IDENTITY => true,
            Binary::Add | Binary::Sub => operand.dtype().is_int8() && (1.0 / quant.scale).is_normal(),
            _ => function == Binary::Mul && quant.zero_point == 0,
        };
        let (quant, mut fitted) = (operand.fixed_quant().filter(suits), self.fit(operand, canvas));
        let is_whole = operand.desc.len() == canvas.written.desc.len();
        if links.reorders
            && quant.is_some()
            && fitted.is_none()
            && is_whole
            && self.is_native(operand.dtype())
        {
            let reordered =
                self.convert(&stored(operand), canvas.written.desc.with_dtype(operand.dtype()))?;
            fitted = self.fit(&reordered, canvas);
        }
        let (Quant { scale, zero_point }, fitted) = match (quant, fitted) {
            (Some(quant), Some(fitted)) => (quant, fitted),
            // On the processor, a loop would read it in the time that converting it takes.
            _ if operand.as_constant().is_none() && !self.engine.is_asynchronous => return Ok(false),
            _ => {
                let dims =
                    [&vec![1; canvas.written.desc.rank() - operand.desc.rank()], operand.dims()].concat();
                let real = self.convert(operand, dense_like(&canvas.written.desc, DType::F32, &dims)?)?;
                let Some(fitted) = self.fit(&real, canvas) else { return Ok(false) };
                (Quant::IDENTITY, fitted)
            }
        };

        // A binary post-op has no scale or zero point, so the value takes on the operand's units for it.
        if function != Binary::Mul && Quant::new(scale, zero_point) != Quant::IDENTITY {
            links.linear(1.0 / scale, if function == Binary::Add { -zero_point } else { zero_point } as f32);
            links.require_bound();
        }
        match (function, self.magnitude(links, &fitted)) {
            (Binary::Mul, magnitude) => links.grow(magnitude, 0.0),
            (_, magnitude) => links.grow(1.0, magnitude),
        }
        links.needs_bound |= matches!(function, Binary::Min | Binary::Max);
        links.links.push(Link::Binary(algorithm, Box::new(fitted)));
        links.linear(scale, 0.0);
        Ok(true)
    }

    /// The stored elements of a binary post-op's operand in the primitive's rank, if it reads them fast as they are.
    pub(super) fn fit(&self, operand: &Operand, canvas: &Canvas<'_>) -> Option<Operand> {
        let spread = (canvas.reshape)(&operand.desc.broadcast_to(canvas.written.dims()).ok()?)?;
        let dims: Vec<_> = spread.axes().map(|(dim, stride)| if stride == 0 { 1 } else { dim }).collect();
        let compact = TensorDesc::strided(operand.dtype(), &dims, spread.strides()).ok()?;
        let is_per_channel = [1, dims[canvas.channel_axis]].contains(&compact.len());
        let is_whole = spread.strides() == (canvas.reshape)(&canvas.written.desc)?.strides();
        let has_type = self.is_native(operand.dtype()) || operand.dtype() == DType::S32;
        let has_layout = compact.is_dense() && (is_per_channel || is_whole || self.engine.is_asynchronous);
        (has_type && has_layout).then(|| view(operand, compact))
    }
}
