//! A chain with no product before it. It runs as one reorder, eltwise or binary primitive, as a series of them, or as
//! a loop.

use super::lowering::{Epilogue, Lowering};
use super::post_ops::{Bound, Output, Reshape};
use super::template::Template;
use super::values::{exact_for, filled, linear, prefixed, share_memory, stored, view};
use crate::backend::onednn::api::{DnnlPostOp, Operation, Request, onednn_sys as sys};
use crate::backend::onednn::loops::ByteMap;
use crate::backend::onednn::program::is_optimized;
use crate::codegen::{Arithmetic, Axis};
use crate::error::Result;
use crate::op::{Binary, Operand, PostOp, Term, Ternary, Unary};
use crate::tensor::{DType, Quant, TensorDesc};

/// Several of oneDNN's memory-bound kernels count elements in 32 bits.
pub(super) const MAX_ELEMENTS: usize = i32::MAX as usize;

/// The most axes that oneDNN's kernels take on every engine.
pub(super) const MAX_AXES: usize = 5;

/// The function that gives a tensor the shape of `dst` as a primitive sees it: in memory order, with neighbouring axes
/// merged wherever all of `read` allow. There is none if that shape is too large for oneDNN.
pub(super) fn merge_axes<'a>(
    dst: TensorDesc,
    read: impl IntoIterator<Item = &'a Operand>,
) -> Option<Box<Reshape<'static>>> {
    let read: Vec<_> =
        read.into_iter().map(|each| each.desc.broadcast_to(dst.dims()).ok()).collect::<Option<_>>()?;
    let axes = Axis::merged([&dst].into_iter().chain(&read), dst.memory_order());
    // oneDNN's fast kernels need at least two axes.
    let dims = Vec::from_iter((axes.len()..2).map(|_| 1).chain(axes.iter().map(|axis| axis.extent)));
    let reshape = move |desc: &TensorDesc| desc.permuted(&dst.memory_order()).ok()?.reshaped(&dims);
    (axes.len() <= MAX_AXES && dst.len() <= MAX_ELEMENTS).then(|| Box::new(reshape) as _)
}

/// Whether a CPU primitive would flush a subnormal that must survive. AVX-512's conversion to `bf16` flushes them,
/// which is allowed only in a step that rounds, and not in one that merely selects a value or changes its sign.
fn would_flush(src: &Operand, epilogue: Epilogue<'_>) -> bool {
    let only_selects = |post_op: &PostOp| {
        matches!(
            post_op,
            PostOp::Unary(Unary::Neg | Unary::Abs | Unary::Relu | Unary::Clip { .. }, _)
                | PostOp::Binary(Binary::Min | Binary::Max, _)
                | PostOp::Ternary(Ternary::Where, _)
        )
    };
    let is_cast = epilogue.chain.is_empty() && src.dtype() != DType::BF16;
    epilogue.dst.dtype() == DType::BF16 && !is_cast && epilogue.chain.iter().all(only_selects)
}

/// The source and the destination of a chain as a primitive sees them: in memory order, with few axes.
pub(super) struct Rows {
    pub src: Operand,
    pub dst: Operand,
    reshape: Box<Reshape<'static>>,
}

impl Rows {
    fn new(src: &Operand, chain: &[PostOp], dst: &Operand) -> Option<Self> {
        let tensors = chain.iter().flat_map(PostOp::terms).filter_map(Term::tensor);
        let reshape =
            merge_axes(dst.desc, tensors.flat_map(|each| each.params().chain([each])).chain([src]))?;
        Some(Self { src: view(src, reshape(&src.desc)?), dst: view(dst, reshape(&dst.desc)?), reshape })
    }

    pub fn output<'a>(&'a self, written: &'a Operand) -> Output<'a> {
        Output { written, reshape: &self.reshape, channel_axis: self.dst.desc.rank() - 1, reorders: false }
    }
}

impl Lowering<'_> {
    /// Lowers a pointwise problem. A single function of floats is a primitive even on the processor.
    pub(super) fn elementwise(&mut self, src: &Operand, epilogue: Epilogue<'_>) -> Result<()> {
        let is_plain = src.dtype().is_float() && src.desc.strides() == epilogue.dst.desc.strides();
        let is_primitive = is_plain
            && !would_flush(src, epilogue)
            && epilogue.chain.len() == 1
            && self.template == Template::Fused;
        let as_primitive = |this: &mut Self| {
            Ok(this.function_primitive(src, epilogue)?
                || epilogue.dst.dtype().is_float() && this.pointwise_primitive(src, epilogue)?)
        };
        if is_primitive && !epilogue.dst.desc.is_empty() && self.attempt(as_primitive)? {
            return Ok(());
        }
        self.pointwise(src, epilogue)
    }

    /// Stores `chain(src)`. The processor does that in one loop, and an Intel GPU with primitives if it can.
    pub(super) fn pointwise(&mut self, src: &Operand, epilogue: Epilogue<'_>) -> Result<()> {
        let dst = epilogue.dst;
        let keeps_values =
            epilogue.chain.is_empty() && src.dtype() == dst.dtype() && src.quantization == dst.quantization;
        if dst.desc.is_empty() || keeps_values && share_memory(src, dst) {
            return Ok(());
        }
        // Parameters that are tensors may differ along the axes that are being broadcast or gathered.
        if keeps_values && src.fixed_quant().is_some() {
            return self.copy(&stored(src), &stored(dst));
        }
        if self.table(src, epilogue)? {
            return Ok(());
        }
        #[cfg(target_arch = "x86_64")]
        if self.quantize_in_one_pass(src, epilogue) {
            return Ok(());
        }
        let prefers_primitive = self.avoids_loop(src, epilogue) && epilogue.arithmetic == Arithmetic::Real;
        if prefers_primitive && self.attempt(|this| this.pointwise_primitive(src, epilogue))? {
            return Ok(());
        }
        self.series_or_loop(src, epilogue)
    }

    /// Whether a loop is the last resort for this chain, because it would have to wait for the device.
    fn avoids_loop(&self, src: &Operand, epilogue: Epilogue<'_>) -> bool {
        self.engine.is_gpu() || self.engine.is_asynchronous && !would_flush(src, epilogue)
    }

    /// Runs a chain that no single primitive can.
    fn series_or_loop(&mut self, src: &Operand, epilogue: Epilogue<'_>) -> Result<()> {
        if self.avoids_loop(src, epilogue) && self.attempt(|this| this.series(src, epilogue))? {
            return Ok(());
        }
        self.host_loop(src, epilogue)
    }

    /// Copies stored elements to another layout, without changing their type or quantization.
    fn copy(&mut self, src: &Operand, dst: &Operand) -> Result<()> {
        let fastest = |operand: &Operand| operand.desc.memory_order().pop();
        let transposes = src.desc.is_dense() && dst.desc.is_dense() && fastest(src) != fastest(dst);
        let prefers_primitive = self.engine.is_asynchronous || transposes;
        if prefers_primitive && self.is_native(dst.dtype()) && self.reorder_primitive(src, dst)? {
            return Ok(());
        }
        if dst.dtype().is_int8() && !self.engine.is_asynchronous {
            self.push_loop("copy", ByteMap::new(src, None, dst)?);
            return Ok(());
        }
        self.series_or_loop(src, Epilogue { chain: &[], dst, arithmetic: exact_for(dst.dtype()) })
    }

    /// Copies the stored elements to another layout or type with one reorder, which cannot broadcast.
    pub(super) fn reorder_primitive(&mut self, src: &Operand, dst: &Operand) -> Result<bool> {
        let fits =
            src.dims() == dst.dims() && src.desc.is_writable() && dst.desc.span_bytes() <= MAX_ELEMENTS;
        let Some(rows) = fits.then(|| Rows::new(src, &[], dst)).flatten() else { return Ok(false) };
        // oneDNN offers only one implementation of a reorder, so any is accepted.
        self.primitive(&Request::new(Operation::Reorder, rows.src, rows.dst), &|_| true)
    }

    pub(super) fn host_loop(&mut self, src: &Operand, epilogue: Epilogue<'_>) -> Result<()> {
        let body = self.pointwise_loop(src, epilogue)?;
        self.push_loop("pointwise", body);
        Ok(())
    }

    /// Which implementations of a memory-bound primitive to accept. On `cpu` our loops beat oneDNN's reference
    /// implementations. On `intel` a loop would wait for the device, so any implementation is better.
    pub(super) fn suits_memory_bound(&self) -> fn(&str) -> bool {
        if self.engine.is_asynchronous { |_| true } else { is_optimized }
    }

    /// Merges the axes of a chain's tensors, or gives `None` if no primitive takes their types and layouts.
    pub(super) fn rows(&self, src: &Operand, chain: &[PostOp], dst: &Operand) -> Option<Rows> {
        let suits = |each: &Operand| {
            self.is_native(each.dtype()) && each.desc.is_dense() && each.dims() == dst.dims()
        };
        (suits(src) && suits(dst)).then(|| Rows::new(src, chain, dst))?
    }

    fn pointwise_primitive(&mut self, src: &Operand, epilogue: Epilogue<'_>) -> Result<bool> {
        let (Some(read_as), Some(written_as), Some(rows)) =
            (src.fixed_quant(), epilogue.dst.fixed_quant(), self.rows(src, epilogue.chain, epilogue.dst))
        else {
            return Ok(false);
        };
        // The primitive has no scales of its own, so dequantizing and quantizing become post-ops too.
        let dequantize = vec![linear(1.0, -read_as.zero_point as f32), linear(read_as.scale, 0.0)];
        let mut chain = prefixed(dequantize, epilogue.chain);
        chain.push(linear(written_as.scale.recip(), written_as.zero_point as f32));
        let mut bound = Bound::default();
        let magnitude = self.magnitude(&mut bound, src)?;
        bound.grow(0.0, magnitude);
        let Some((post_ops, scan)) = self.post_ops(bound, &chain, &rows.output(epilogue.dst))? else {
            return Ok(false);
        };
        let Some(request) = self.primitive_for(rows.src, rows.dst, &post_ops)? else { return Ok(false) };
        let suits = self.suits_memory_bound();
        self.guarded(
            scan,
            |this| this.primitive(&request, &suits),
            |this| this.host_loop(src, epilogue).map(|()| true),
        )
    }

    /// The primitive that computes the first post-op, and takes the others as its own.
    pub(super) fn primitive_for(
        &self,
        mut src: Operand,
        dst: Operand,
        post_ops: &[DnnlPostOp],
    ) -> Result<Option<Request>> {
        let (algorithm, other, rest) = match post_ops {
            &[DnnlPostOp::Eltwise(algorithm, alpha, beta)]
                if src.dtype().is_float() && src.desc.same_layout(&dst.desc) =>
            {
                return Ok(Some(Request::new(Operation::Eltwise(algorithm, alpha, beta), src, dst)));
            }
            [DnnlPostOp::Binary(algorithm, other), rest @ ..] => (*algorithm, (**other).clone(), rest),
            [DnnlPostOp::Sum(Quant::IDENTITY)] if src.desc.same_layout(&dst.desc) => {
                // A binary primitive works in place on its first source.
                (sys::dnnl_binary_add, std::mem::replace(&mut src, dst.clone()), &[][..])
            }
            // An eltwise primitive cannot change the type or take eltwise post-ops, so a multiplication by 1 carries them.
            _ if self.engine.is_asynchronous => {
                (sys::dnnl_binary_mul, filled(1_f32, &vec![1; dst.desc.rank()])?, post_ops)
            }
            _ => return Ok(None),
        };
        let mut request = Request::binary(algorithm, [src, other], dst);
        rest.iter().for_each(|post_op| request.append(post_op.clone()));
        Ok(Some(request))
    }
}
