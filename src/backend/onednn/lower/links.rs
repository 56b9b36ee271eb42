//! Prints a [`Chain`] as oneDNN's post-ops, and proves that they give its values.
//!
//! oneDNN's clamps, minima, maxima and roundings turn NaN into a number. So the magnitude of the value is bounded
//! along the chain, and while that bound is finite there is no NaN. Floats that come with each run are assumed to be
//! within [`MAX_MAGNITUDE`], which a scan checks before the primitive runs.

use super::function::{binary_primitive, eltwise_function};
use super::values::{dense_like, loaded, stored, view, without_repeats};
use super::{Lowering, Tail, Template, share_memory};
use crate::backend::onednn::api::{Link, onednn_sys as sys};
use crate::backend::onednn::loops::{MAX_MAGNITUDE, largest_magnitude};
use crate::codegen::{Chain, Dialect, Function, Instruction, Load, Memory, Value};
use crate::error::Result;
use crate::op::{Binary, Operand, PostOp, Term, Unary};
use crate::tensor::{DType, TensorDesc};

/// A bound that is far enough below the largest `f32` for the intermediate terms of an activation to stay finite.
const SAFE_MAGNITUDE: f64 = 1e36;

/// Converts a tensor from the problem's shape to the primitive's, if its strides allow.
pub(super) type Reshape<'a> = dyn Fn(&TensorDesc) -> Option<TensorDesc> + 'a;

/// The tensor that a primitive writes.
pub(super) struct Canvas<'a> {
    /// It has the problem's shape.
    pub written: &'a Operand,
    pub reshape: &'a Reshape<'a>,
    /// The axis of channels in the primitive's shape.
    pub channel_axis: usize,
    /// Whether an operand in another layout is worth a reorder, so that a post-op can read it.
    pub reorders: bool,
}

/// A bound on the magnitude of a primitive's value.
#[derive(Default)]
pub(super) struct Bound {
    /// Once it is NaN or exceeds [`SAFE_MAGNITUDE`] it stays so, because the value may have overflowed.
    magnitude: f64,
    /// The run-time floats whose magnitude it assumes.
    assumed: Vec<Operand>,
    /// Whether any step would lose a NaN.
    is_needed: bool,
}

impl Bound {
    /// Follows the value through a step that multiplies it by at most `factor`, and then adds at most `offset`.
    pub fn grow(&mut self, factor: f64, offset: f64) {
        if self.magnitude <= SAFE_MAGNITUDE {
            self.magnitude = self.magnitude * factor.abs() + offset.abs();
        }
    }

    /// Gives the post-op for a function of the value, if oneDNN has one.
    fn eltwise(&mut self, function: Unary) -> Option<Link> {
        if let Unary::Linear { alpha, beta } = function {
            self.grow(alpha.into(), beta.into());
            return Some(Link::Eltwise(sys::dnnl_eltwise_linear, alpha, beta));
        }
        let (algorithm, alpha, beta) = eltwise_function(function)?;
        match function {
            Unary::Clip { low, high } => self.grow(1.0, 0_f32.clamp(low, high).into()),
            _ => self.grow(1.0 + f64::from(alpha.abs()), 1.0 + f64::from(beta.abs())),
        }
        self.is_needed = true;
        Some(Link::Eltwise(algorithm, alpha, beta))
    }
}

impl Lowering<'_> {
    /// The largest magnitude among the stored values of `operand`. For run-time floats `bound` notes an assumption.
    pub(super) fn magnitude(&self, bound: &mut Bound, operand: &Operand) -> f64 {
        if let Some(range) = operand.dtype().range() {
            return (range.end() - range.start()) as f64;
        }
        f64::from(largest_magnitude(&self.frame(&|_| 0), operand).unwrap_or_else(|| {
            bound.assumed.push(stored(operand));
            MAX_MAGNITUDE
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

    /// The post-ops that apply `chain` to a value within `bound`, and the tensors to scan before they may run.
    /// Quantizing the result is left to the caller. It gives `None` if no post-ops are sure to be right.
    pub(super) fn post_ops(
        &mut self,
        mut bound: Bound,
        chain: &[PostOp],
        canvas: &Canvas<'_>,
    ) -> Result<Option<(Vec<Link>, Vec<Operand>)>> {
        let mut chain = chain.to_vec();
        for term in chain.iter_mut().flat_map(PostOp::terms_mut) {
            let Term::Tensor(operand) = term else { continue };
            match operand.fixed_quant() {
                Some(quant) if share_memory(operand, canvas.written) => *term = Term::Destination(quant),
                Some(_) => {}
                None => match self.dequantized(operand, canvas)? {
                    Some(real) => **operand = real,
                    None => return Ok(None),
                },
            }
        }
        let chain = self.lower_chain(Dialect::PostOps, None, Tail::real(&chain, canvas.written))?;
        let mut post_ops = Vec::new();
        for step in 0..chain.instructions.len() {
            let Some(post_op) = self.post_op(&mut bound, &chain, step, canvas)? else { return Ok(None) };
            post_ops.push(post_op);
        }
        let sums = post_ops.iter().filter(|post_op| matches!(post_op, Link::Sum(_))).count();
        let fits =
            chain.result == Value::Computed(post_ops.len()) && post_ops.len() <= Link::MAX && sums <= 1;
        Ok(match bound.is_needed || canvas.written.dtype().is_int8() {
            true => (fits && bound.magnitude <= SAFE_MAGNITUDE).then_some((post_ops, bound.assumed)),
            false => fits.then_some((post_ops, Vec::new())),
        })
    }

    /// Prints one instruction, which must read the value of the one before it.
    fn post_op(
        &mut self,
        bound: &mut Bound,
        chain: &Chain,
        step: usize,
        canvas: &Canvas<'_>,
    ) -> Result<Option<Link>> {
        let Instruction { function, arguments } = &chain.instructions[step];
        Ok(match (*function, &arguments[1..]) {
            _ if arguments[0] != Value::Computed(step) => None,
            (Function::Unary(function), _) => bound.eltwise(function),
            // The algebra of scales leaves out very large constants, such as a mask's.
            (Function::Binary(Binary::Add), &[Value::Scalar(index)]) => {
                bound.eltwise(Unary::Linear { alpha: 1.0, beta: chain.scalars[index] as f32 })
            }
            (Function::Binary(Binary::Mul), &[Value::Scalar(index)]) => {
                bound.eltwise(Unary::Linear { alpha: chain.scalars[index] as f32, beta: -0.0 })
            }
            (Function::Binary(function), &[Value::Load(index)]) => {
                self.binary_post_op(bound, function, &chain.loads[index], canvas)?
            }
            _ => None,
        })
    }

    fn binary_post_op(
        &mut self,
        bound: &mut Bound,
        function: Binary,
        load: &Load,
        canvas: &Canvas<'_>,
    ) -> Result<Option<Link>> {
        let algorithm = match (function, &load.memory) {
            (Binary::Add, Memory::Destination) => {
                let magnitude = self.magnitude(bound, canvas.written);
                bound.grow(1.0, magnitude * f64::from(load.quant.scale));
                return Ok(Some(Link::Sum(load.quant)));
            }
            (_, Memory::Destination) => None,
            (Binary::Min, _) => Some(sys::dnnl_binary_min),
            (Binary::Max, _) => Some(sys::dnnl_binary_max),
            (Binary::Add | Binary::Sub | Binary::Mul, _) => {
                binary_primitive(function, [(); 2]).map(|found| found.0)
            }
            _ => None,
        };
        let Some(algorithm) = algorithm else { return Ok(None) };
        let Some(operand) = self.readable(&loaded(load)?, canvas)? else { return Ok(None) };
        match (function, self.magnitude(bound, &operand)) {
            (Binary::Mul, magnitude) => bound.grow(magnitude, 0.0),
            (_, magnitude) => bound.grow(1.0, magnitude),
        }
        // The value was divided by the scale of an 8-bit addend, which could overflow where the sum itself does not.
        let is_rescaled = function != Binary::Mul && operand.dtype().is_int8();
        bound.is_needed |= is_rescaled || matches!(function, Binary::Min | Binary::Max);
        Ok(Some(Link::Binary(algorithm, Box::new(operand))))
    }

    /// The real values of `operand` where a binary post-op reads them fast: in place, reordered or dequantized.
    fn readable(&mut self, operand: &Operand, canvas: &Canvas<'_>) -> Result<Option<Operand>> {
        if operand.quantization.is_none() {
            if let Some(fitted) = self.fit(operand, canvas) {
                return Ok(Some(fitted));
            }
            if canvas.reorders && operand.dims() == canvas.written.dims() && self.is_native(operand.dtype()) {
                let reordered = self.convert(operand, canvas.written.desc.with_dtype(operand.dtype()))?;
                return Ok(self.fit(&reordered, canvas));
            }
        }
        Ok(self.dequantized(operand, canvas)?.and_then(|real| self.fit(&real, canvas)))
    }

    /// Converts `operand` to `f32` in the result's order of axes. On the processor only constants are converted,
    /// because a loop runs the whole chain in about the time that a conversion takes.
    fn dequantized(&mut self, operand: &Operand, canvas: &Canvas<'_>) -> Result<Option<Operand>> {
        let written = &canvas.written.desc;
        let dims = [&vec![1; written.rank() - operand.desc.rank()], operand.dims()].concat();
        let converts = operand.as_constant().is_some() || self.engine.is_asynchronous;
        converts.then(|| self.convert(operand, dense_like(written, DType::F32, &dims)?)).transpose()
    }

    /// The stored elements of `operand` in the primitive's shape, if a binary post-op reads them fast as they are.
    pub(super) fn fit(&self, operand: &Operand, canvas: &Canvas<'_>) -> Option<Operand> {
        let spread = (canvas.reshape)(&operand.desc.broadcast_to(canvas.written.dims()).ok()?)?;
        let compact = without_repeats(&spread).ok()?;
        let is_per_channel = [1, compact.dims()[canvas.channel_axis]].contains(&compact.len());
        let is_whole = spread.strides() == (canvas.reshape)(&canvas.written.desc)?.strides();
        let has_type = self.is_native(operand.dtype()) || operand.dtype() == DType::S32;
        let has_layout = compact.is_dense() && (is_per_channel || is_whole || self.engine.is_asynchronous);
        (has_type && has_layout).then(|| view(operand, compact))
    }
}
