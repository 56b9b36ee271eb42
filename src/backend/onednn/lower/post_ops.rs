//! Prints a [`Chain`] as oneDNN's post-ops, and proves that they give its values.
//!
//! oneDNN's clamps, minima, maxima and roundings turn NaN into a number. So the magnitude of the value is bounded
//! along the chain, and while that bound is finite there is no NaN. Floats that come with each run are assumed to be
//! within [`MAX_MAGNITUDE`], which a scan checks before the primitive runs.

use super::lowering::{Epilogue, Lowering};
use super::template::Template;
use super::values::{dense_like, loaded, share_memory, stored, view, without_repeats};
use crate::backend::onednn::api::{DnnlPostOp, onednn_sys as sys};
use crate::backend::onednn::context::Recipe;
use crate::backend::onednn::loops::{MAX_MAGNITUDE, Scan, largest_magnitude};
use crate::codegen::{Chain, Dialect, Function, Instruction, Load, Memory, Value};
use crate::error::Result;
use crate::op::{Binary, Operand, PostOp, Term, Unary};
use crate::tensor::{DType, TensorDesc};

/// A bound that is far enough below the largest `f32` for the intermediate terms of an activation to stay finite.
const SAFE_MAGNITUDE: f64 = 1e36;

/// Converts a tensor from the problem's shape to the primitive's, if its strides allow.
pub(super) type Reshape<'a> = dyn Fn(&TensorDesc) -> Option<TensorDesc> + 'a;

/// The tensor that a primitive writes.
pub(super) struct Output<'a> {
    /// It has the problem's shape.
    pub written: &'a Operand,
    pub reshape: &'a Reshape<'a>,
    /// The axis of channels in the primitive's shape.
    pub channel_axis: usize,
    /// Whether an operand in another layout is worth a reorder, so that a post-op can read it.
    pub reorders: bool,
}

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
    fn eltwise(&mut self, function: Unary) -> Option<DnnlPostOp> {
        if let Unary::Linear { alpha, beta } = function {
            self.grow(alpha.into(), beta.into());
            return Some(DnnlPostOp::Eltwise(sys::dnnl_eltwise_linear, alpha, beta));
        }
        let (algorithm, alpha, beta) = eltwise_function(function)?;
        match function {
            Unary::Clip { low, high } => self.grow(1.0, 0_f32.clamp(low, high).into()),
            _ => self.grow(1.0 + f64::from(alpha.abs()), 1.0 + f64::from(beta.abs())),
        }
        self.is_needed = true;
        Some(DnnlPostOp::Eltwise(algorithm, alpha, beta))
    }
}

impl Lowering<'_> {
    /// The largest magnitude among a constant's stored values. It is found once, and not for each new shape.
    pub(super) fn largest(&mut self, operand: &Operand) -> Result<Option<f32>> {
        self.derived(operand, Recipe::new("largest"), |this| {
            Ok(largest_magnitude(&this.frame(&|_| 0), operand))
        })
    }

    /// A bound on the stored values of `operand`. For run-time floats `bound` notes an assumption.
    pub(super) fn magnitude(&mut self, bound: &mut Bound, operand: &Operand) -> Result<f64> {
        if let Some(range) = operand.dtype().range() {
            return Ok((range.end() - range.start()) as f64);
        }
        Ok(f64::from(self.largest(operand)?.unwrap_or_else(|| {
            bound.assumed.push(stored(operand));
            MAX_MAGNITUDE
        })))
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

    /// The post-ops that apply `chain` to a value within `bound`, and the scan that must pass before they may run.
    /// Quantizing the result is left to the caller. It gives `None` if no post-ops are sure to be right.
    pub(super) fn post_ops(
        &mut self,
        mut bound: Bound,
        chain: &[PostOp],
        output: &Output<'_>,
    ) -> Result<Option<(Vec<DnnlPostOp>, Scan)>> {
        let mut chain = chain.to_vec();
        for term in chain.iter_mut().flat_map(PostOp::terms_mut) {
            let Term::Tensor(operand) = term else { continue };
            match operand.fixed_quant() {
                Some(quant) if share_memory(operand, output.written) => *term = Term::Destination(quant),
                Some(_) => {}
                None => match self.dequantized(operand, output)? {
                    Some(real) => **operand = real,
                    None => return Ok(None),
                },
            }
        }
        let chain = self.lower_chain(Dialect::PostOps, None, Epilogue::real(&chain, output.written))?;
        let mut post_ops = Vec::new();
        for step in 0..chain.instructions.len() {
            let Some(post_op) = self.post_op(&mut bound, &chain, step, output)? else { return Ok(None) };
            post_ops.push(post_op);
        }
        let sums = post_ops.iter().filter(|post_op| matches!(post_op, DnnlPostOp::Sum(_))).count();
        let fits =
            chain.result == Value::Computed(post_ops.len()) && post_ops.len() <= DnnlPostOp::MAX && sums <= 1;
        let is_needed = bound.is_needed || output.written.dtype().is_int8();
        let scan = Scan::new(if is_needed { bound.assumed } else { Vec::new() }, MAX_MAGNITUDE);
        Ok((fits && (!is_needed || bound.magnitude <= SAFE_MAGNITUDE)).then_some((post_ops, scan)))
    }

    /// Prints one instruction, which must read the value of the one before it.
    fn post_op(
        &mut self,
        bound: &mut Bound,
        chain: &Chain,
        step: usize,
        output: &Output<'_>,
    ) -> Result<Option<DnnlPostOp>> {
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
                self.binary_post_op(bound, function, &chain.loads[index], output)?
            }
            _ => None,
        })
    }

    fn binary_post_op(
        &mut self,
        bound: &mut Bound,
        function: Binary,
        load: &Load,
        output: &Output<'_>,
    ) -> Result<Option<DnnlPostOp>> {
        let algorithm = match (function, &load.memory) {
            (Binary::Add, Memory::Destination) => {
                let magnitude = self.magnitude(bound, output.written)?;
                bound.grow(1.0, magnitude * f64::from(load.quant.scale));
                return Ok(Some(DnnlPostOp::Sum(load.quant)));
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
        let Some(operand) = self.readable(&loaded(load)?, output)? else { return Ok(None) };
        match (function, self.magnitude(bound, &operand)?) {
            (Binary::Mul, magnitude) => bound.grow(magnitude, 0.0),
            (_, magnitude) => bound.grow(1.0, magnitude),
        }
        // The value was divided by the scale of an 8-bit addend, which could overflow where the sum itself does not.
        let is_rescaled = function != Binary::Mul && operand.dtype().is_int8();
        bound.is_needed |= is_rescaled || matches!(function, Binary::Min | Binary::Max);
        Ok(Some(DnnlPostOp::Binary(algorithm, Box::new(operand))))
    }

    /// The real values of `operand` where a binary post-op reads them fast: in place, reordered or dequantized.
    fn readable(&mut self, operand: &Operand, output: &Output<'_>) -> Result<Option<Operand>> {
        if operand.quantization.is_none() {
            if let Some(source) = self.as_second_source(operand, output) {
                return Ok(Some(source));
            }
            if output.reorders && operand.dims() == output.written.dims() && self.is_native(operand.dtype()) {
                let reordered = self.convert(operand, output.written.desc.with_dtype(operand.dtype()))?;
                return Ok(self.as_second_source(&reordered, output));
            }
        }
        Ok(self.dequantized(operand, output)?.and_then(|real| self.as_second_source(&real, output)))
    }

    /// Converts `operand` to `f32` in the result's order of axes. On the processor only constants are converted,
    /// because a loop runs the whole chain in about the time that a conversion takes.
    fn dequantized(&mut self, operand: &Operand, output: &Output<'_>) -> Result<Option<Operand>> {
        let written = &output.written.desc;
        let dims = [&vec![1; written.rank() - operand.desc.rank()], operand.dims()].concat();
        let converts = operand.as_constant().is_some() || self.engine.is_asynchronous;
        converts.then(|| self.convert(operand, dense_like(written, DType::F32, &dims)?)).transpose()
    }

    /// The stored elements of `operand` in the primitive's shape, if a binary post-op reads them fast as they are.
    pub(super) fn as_second_source(&self, operand: &Operand, output: &Output<'_>) -> Option<Operand> {
        let spread = (output.reshape)(&operand.desc.broadcast_to(output.written.dims()).ok()?)?;
        let compact = without_repeats(&spread).ok()?;
        let is_per_channel = [1, compact.dims()[output.channel_axis]].contains(&compact.len());
        let is_whole = spread.strides() == (output.reshape)(&output.written.desc)?.strides();
        let has_type = self.is_native(operand.dtype()) || operand.dtype() == DType::S32;
        let has_layout = compact.is_dense() && (is_per_channel || is_whole || self.engine.is_asynchronous);
        (has_type && has_layout).then(|| view(operand, compact))
    }
}
