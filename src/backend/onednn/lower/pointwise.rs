//! A chain with no product before it. It runs as one reorder, eltwise or binary primitive, as a series of them, or as
//! a loop.

use super::emit::is_tuned;
use super::links::{Bound, Canvas, Reshape};
use super::product::prefixed;
use super::values::{exact_for, linear, reshape, scalar, stored, view};
use super::{Lowering, Tail, Template, share_memory};
use crate::backend::onednn::api::{Link, Operation, Request, onednn_sys as sys};
use crate::backend::onednn::program::Step;
use crate::codegen::{Arithmetic, Axis};
use crate::error::Result;
use crate::op::{Binary, Operand, PostOp, Term, Ternary, Unary};
use crate::tensor::{DType, Quant, TensorDesc};

/// Several of oneDNN's memory-bound kernels count elements in 32 bits.
pub(super) const MAX_ELEMENTS: usize = i32::MAX as usize;

/// The most axes that oneDNN's kernels take on every engine.
pub(super) const MAX_AXES: usize = 5;

/// The shape of `dst` in its memory order, with neighbouring axes merged wherever all of `read` allow.
pub(super) fn merged_dims(dst: &TensorDesc, read: &[&Operand]) -> Result<Vec<usize>> {
    let read =
        read.iter().map(|operand| operand.desc.broadcast_to(dst.dims())).collect::<Result<Vec<_>>>()?;
    let axes = Axis::merged([dst].into_iter().chain(&read), dst.memory_order());
    let dims = Vec::from_iter(axes.iter().map(|axis| axis.extent));
    // oneDNN's fast kernels need at least two axes.
    Ok([vec![1; 2_usize.saturating_sub(dims.len())], dims].concat())
}

/// Whether a CPU primitive would flush a subnormal that must survive. AVX-512's conversion to `bf16` flushes them,
/// which is allowed only in a step that rounds, and not in one that merely selects a value or changes its sign.
fn would_flush(src: &Operand, tail: Tail<'_>) -> bool {
    let only_selects = |post_op: &PostOp| {
        matches!(
            post_op,
            PostOp::Unary(Unary::Neg | Unary::Abs | Unary::Relu | Unary::Clip { .. }, _)
                | PostOp::Binary(Binary::Min | Binary::Max, _)
                | PostOp::Ternary(Ternary::Where, _)
        )
    };
    let is_cast = tail.chain.is_empty() && src.dtype() != DType::BF16;
    tail.dst.dtype() == DType::BF16 && !is_cast && tail.chain.iter().all(only_selects)
}

/// The source and the destination of a chain as a primitive sees them: in memory order, with few axes.
pub(super) struct Rows {
    pub src: Operand,
    pub dst: Operand,
    reshape: Box<Reshape<'static>>,
}

impl Rows {
    pub fn canvas<'a>(&'a self, written: &'a Operand) -> Canvas<'a> {
        Canvas { written, reshape: &self.reshape, channel_axis: self.dst.desc.rank() - 1, reorders: false }
    }
}

impl Lowering<'_> {
    /// Lowers a pointwise problem. A single function of floats is a primitive even on the processor.
    pub(super) fn elementwise(&mut self, src: &Operand, tail: Tail<'_>) -> Result<()> {
        let is_plain = src.dtype().is_float() && src.desc.strides() == tail.dst.desc.strides();
        let is_primitive =
            is_plain && !would_flush(src, tail) && tail.chain.len() == 1 && self.template == Template::Fused;
        let as_primitive = |this: &mut Self| {
            Ok(this.function_primitive(src, tail)?
                || tail.dst.dtype().is_float() && this.pointwise_primitive(src, tail)?)
        };
        if is_primitive && !tail.dst.desc.is_empty() && self.attempt(as_primitive)? {
            return Ok(());
        }
        self.pointwise(src, tail)
    }

    /// Stores `chain(src)`. The processor does that in one loop, and an asynchronous engine with primitives if it can.
    pub(super) fn pointwise(&mut self, src: &Operand, tail: Tail<'_>) -> Result<()> {
        let dst = tail.dst;
        let keeps_values =
            tail.chain.is_empty() && src.dtype() == dst.dtype() && src.quantization == dst.quantization;
        if dst.desc.is_empty() || keeps_values && share_memory(src, dst) {
            return Ok(());
        }
        // Parameters that are tensors may differ along the axes that are being broadcast or gathered.
        if keeps_values && src.fixed_quant().is_some() {
            return self.copy(&stored(src), &stored(dst));
        }
        let prefers_primitive = self.avoids_loop(src, tail) && tail.arithmetic == Arithmetic::Real;
        if prefers_primitive && self.attempt(|this| this.pointwise_primitive(src, tail))? {
            return Ok(());
        }
        self.series_or_loop(src, tail)
    }

    /// Whether a loop is the last resort for this chain, because it would have to wait for the device.
    fn avoids_loop(&self, src: &Operand, tail: Tail<'_>) -> bool {
        self.engine.is_gpu() || self.engine.is_asynchronous && !would_flush(src, tail)
    }

    /// Runs a chain that no single primitive can.
    fn series_or_loop(&mut self, src: &Operand, tail: Tail<'_>) -> Result<()> {
        if self.avoids_loop(src, tail) && self.attempt(|this| this.series(src, tail))? {
            return Ok(());
        }
        self.host_loop(src, tail)
    }

    /// Copies stored elements to another layout, without changing their type or quantization.
    fn copy(&mut self, src: &Operand, dst: &Operand) -> Result<()> {
        let fastest = |operand: &Operand| operand.desc.memory_order().pop();
        let transposes = src.desc.is_dense() && dst.desc.is_dense() && fastest(src) != fastest(dst);
        let prefers_primitive = self.engine.is_asynchronous || transposes;
        if prefers_primitive && self.is_native(dst.dtype()) && self.reorder_primitive(src, dst)? {
            return Ok(());
        }
        self.series_or_loop(src, Tail { chain: &[], dst, arithmetic: exact_for(dst.dtype()) })
    }

    /// Copies the stored elements to another layout or type with one reorder, which cannot broadcast.
    pub(super) fn reorder_primitive(&mut self, src: &Operand, dst: &Operand) -> Result<bool> {
        if src.dims() != dst.dims() || !src.desc.is_writable() {
            return Ok(false);
        }
        let (order, dims) = (dst.desc.memory_order(), merged_dims(&dst.desc, &[src])?);
        let [from, to] = [src, dst].map(|each| Ok(reshape(&view(each, each.desc.permuted(&order)?), &dims)));
        let request = Request::new(Operation::Reorder, from?, to?);
        let fits = dims.len() <= MAX_AXES && dst.desc.span_bytes() <= MAX_ELEMENTS;
        // oneDNN offers only one implementation of a reorder, so any is accepted.
        Ok(fits && self.primitive(&request, &|_| true)?)
    }

    pub(super) fn host_loop(&mut self, src: &Operand, tail: Tail<'_>) -> Result<()> {
        let body = self.pointwise_loop(src, tail)?;
        self.program.steps.push(Step::Loop(Box::new(body)));
        Ok(())
    }

    /// Which implementations of a memory-bound primitive to accept. On `cpu` our loops beat oneDNN's reference
    /// implementations. On `intel` a loop would wait for the device, so any implementation is better.
    pub(super) fn suits_memory_bound(&self) -> fn(&str) -> bool {
        if self.engine.is_asynchronous { |_| true } else { is_tuned }
    }

    /// Merges the axes of a chain's tensors, or gives `None` if no primitive takes their types and layouts.
    pub(super) fn rows(&self, src: &Operand, chain: &[PostOp], dst: &Operand) -> Result<Option<Rows>> {
        let tensors = chain.iter().flat_map(PostOp::terms).filter_map(Term::tensor);
        let read: Vec<_> =
            tensors.flat_map(|operand| operand.params().chain([operand])).chain([src]).collect();
        let (order, dims) = (dst.desc.memory_order(), merged_dims(&dst.desc, &read)?);
        let suits = |each: &Operand| {
            self.is_native(each.dtype()) && each.desc.is_dense() && each.dims() == dst.dims()
        };
        if !suits(src) || !suits(dst) || dims.len() > MAX_AXES || dst.desc.len() > MAX_ELEMENTS {
            return Ok(None);
        }
        let reshape = Box::new(move |desc: &TensorDesc| desc.permuted(&order).ok()?.reshaped(&dims));
        let [src, dst] = [src, dst].map(|each| Some(view(each, reshape(&each.desc)?)));
        Ok(src.zip(dst).map(|(src, dst)| Rows { src, dst, reshape }))
    }

    fn pointwise_primitive(&mut self, src: &Operand, tail: Tail<'_>) -> Result<bool> {
        let (Some(read_as), Some(written_as), Some(rows)) =
            (src.fixed_quant(), tail.dst.fixed_quant(), self.rows(src, tail.chain, tail.dst)?)
        else {
            return Ok(false);
        };
        // The primitive has no scales of its own, so dequantizing and quantizing become post-ops too.
        let dequantize = vec![linear(1.0, -read_as.zero_point as f32), linear(read_as.scale, 0.0)];
        let mut chain = prefixed(dequantize, tail.chain);
        chain.push(linear(written_as.scale.recip(), written_as.zero_point as f32));
        let mut bound = Bound::default();
        let magnitude = self.magnitude(&mut bound, src);
        bound.grow(0.0, magnitude);
        let Some((post_ops, watched)) = self.post_ops(bound, &chain, &rows.canvas(tail.dst))? else {
            return Ok(false);
        };
        let Some(request) = self.head(rows.src, rows.dst, &post_ops)? else { return Ok(false) };
        let suits = self.suits_memory_bound();
        self.guarded(
            watched,
            |this| this.primitive(&request, &suits),
            |this| this.host_loop(src, tail).map(|()| true),
        )
    }

    /// The primitive that computes the first post-op, and takes the others as its own.
    pub(super) fn head(&self, mut src: Operand, dst: Operand, links: &[Link]) -> Result<Option<Request>> {
        let (algorithm, other, rest) = match links {
            &[Link::Eltwise(algorithm, alpha, beta)]
                if src.dtype().is_float() && src.desc.same_layout(&dst.desc) =>
            {
                return Ok(Some(Request::new(Operation::Eltwise(algorithm, alpha, beta), src, dst)));
            }
            [Link::Binary(algorithm, other), rest @ ..] => (*algorithm, (**other).clone(), rest),
            [Link::Sum(Quant::IDENTITY)] if src.desc.same_layout(&dst.desc) => {
                // A binary primitive works in place on its first source.
                (sys::dnnl_binary_add, std::mem::replace(&mut src, dst.clone()), &[][..])
            }
            // An eltwise primitive cannot change the type or take eltwise post-ops, so a multiplication by 1 carries them.
            _ if self.engine.is_asynchronous => {
                (sys::dnnl_binary_mul, reshape(&scalar(1_f32)?, &vec![1; dst.desc.rank()]), links)
            }
            _ => return Ok(None),
        };
        let mut request = Request::new(Operation::Binary(algorithm), src, dst);
        request.add(sys::DNNL_ARG_SRC_1, other);
        rest.iter().for_each(|link| request.append(link.clone()));
        Ok(Some(request))
    }
}
