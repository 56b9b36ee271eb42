//! A chain with no product before it. It runs as one reorder, eltwise or binary primitive, as a series of them, or as
//! a loop.

use super::emit::is_tuned;
use super::links::{Canvas, Links, Reshape, binary_algorithm};
use super::values::{exact_for, reshape, scalar, stored, view};
use super::{Lowering, Tail, Template, share_memory};
use crate::backend::onednn::api::{Link, Operation, Request, onednn_sys as sys};
use crate::backend::onednn::loops::{self, Arithmetic};
use crate::backend::onednn::program::Step;
use crate::error::Result;
use crate::op::{Binary, Operand, PostOp, Term, Ternary, Unary, tensors_mut};
use crate::tensor::{DType, Quant, TensorDesc};

/// Several of oneDNN's memory-bound kernels count elements in 32 bits.
pub(super) const MAX_ELEMENTS: usize = i32::MAX as usize;

/// The most axes that oneDNN's kernels take on every engine.
pub(super) const MAX_AXES: usize = 5;

/// The shape of `dst` in its memory order, with neighbouring axes merged wherever all of `read` allow.
pub(super) fn merged_dims(dst: &TensorDesc, read: &[&Operand]) -> Result<Vec<usize>> {
    let mut descs =
        read.iter().map(|operand| operand.desc.broadcast_to(dst.dims())).collect::<Result<Vec<_>>>()?;
    descs.push(*dst);
    let (mut dims, mut slower) = (Vec::new(), None);
    for axis in dst.memory_order().into_iter().filter(|&axis| dst.dims()[axis] > 1) {
        let length = dst.dims()[axis];
        let continues =
            |slower: usize| descs.iter().all(|desc| desc.strides()[slower] == desc.strides()[axis] * length);
        match dims.last_mut() {
            Some(last) if slower.is_some_and(continues) => *last *= length,
            _ => dims.push(length),
        }
        slower = Some(axis);
    }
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
        Canvas { written, reshape: &self.reshape, channel_axis: self.dst.desc.rank() - 1 }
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
        let (src, chain) = (self.without_wide_zero_point(src)?, self.for_loop(tail.chain)?);
        self.program.steps.push(Step::Loop(loops::pointwise(&src, &chain, tail.dst, tail.arithmetic)?));
        Ok(())
    }

    /// The same chain, with the zero point already subtracted from each `s32` tensor, as loops require.
    pub(super) fn for_loop(&mut self, chain: &[PostOp]) -> Result<Vec<PostOp>> {
        let mut chain = chain.to_vec();
        for operand in tensors_mut(&mut chain) {
            *operand = self.without_wide_zero_point(operand)?;
        }
        Ok(chain)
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
        let Tail { mut chain, dst, .. } = tail;
        let (Some(read_as), Some(written_as), Some(rows)) =
            (src.fixed_quant(), dst.fixed_quant(), self.rows(src, chain, dst)?)
        else {
            return Ok(false);
        };
        let canvas = rows.canvas(dst);

        let mut links = Links::default();
        let magnitude = self.magnitude(&mut links, src);
        links.grow(0.0, magnitude);
        links.linear(read_as.scale, -read_as.zero_point as f32 * read_as.scale);
        let mut scaled_head = None;
        if links.links.is_empty()
            && let Some((function, operand, quant)) = self.quantized_addend(chain, &canvas)
        {
            let offset = quant.zero_point as f32 * quant.scale;
            links.grow(1.0, 255.0 * f64::from(quant.scale));
            links.linear(1.0, if function == Binary::Add { -offset } else { offset });
            (scaled_head, chain) =
                (binary_algorithm(function).map(|algorithm| (algorithm, operand, quant.scale)), &chain[1..]);
        }
        if !self.link(&mut links, chain, &canvas)? {
            return Ok(false);
        }
        if dst.dtype().is_int8() {
            links.linear(1.0 / written_as.scale, written_as.zero_point as f32);
            links.require_bound();
        }
        let Some(watched) = links.conditions() else { return Ok(false) };
        let Some(request) = self.head(rows.src, rows.dst, scaled_head, &links.links)? else {
            return Ok(false);
        };
        let suits = self.suits_memory_bound();
        self.guarded(
            watched,
            |this| this.primitive(&request, &suits),
            |this| this.host_loop(src, tail).map(|()| true),
        )
    }

    /// The first step, if it adds or subtracts a quantized tensor. A binary primitive can scale that itself.
    fn quantized_addend(&self, chain: &[PostOp], canvas: &Canvas<'_>) -> Option<(Binary, Operand, Quant)> {
        match chain.first()? {
            PostOp::Binary(
                function @ (Binary::Add | Binary::Sub),
                [Term::Previous, Term::Tensor(operand)],
            ) if operand.dtype().is_int8() && !share_memory(operand, canvas.written) => {
                Some((*function, self.fit(operand, canvas)?, operand.fixed_quant()?))
            }
            _ => None,
        }
    }

    /// The primitive that computes `scaled_head`, or else the first post-op, and takes the remaining ones as its own.
    pub(super) fn head(
        &self,
        mut src: Operand,
        dst: Operand,
        scaled_head: Option<(sys::dnnl_alg_kind_t, Operand, f32)>,
        links: &[Link],
    ) -> Result<Option<Request>> {
        let (algorithm, other, scale, rest) = match (scaled_head, links) {
            (Some((algorithm, other, scale)), _) => (algorithm, other, Some(scale), links),
            (None, &[Link::Eltwise(algorithm, alpha, beta)])
                if src.dtype().is_float() && src.desc.same_layout(&dst.desc) =>
            {
                return Ok(Some(Request::new(Operation::Eltwise(algorithm, alpha, beta), src, dst)));
            }
            (None, [Link::Binary(algorithm, other), rest @ ..]) => {
                (*algorithm, (**other).clone(), None, rest)
            }
            (None, [Link::Sum(Quant::IDENTITY)]) if src.desc.same_layout(&dst.desc) => {
                // A binary primitive works in place on its first source.
                (sys::dnnl_binary_add, std::mem::replace(&mut src, dst.clone()), None, &[][..])
            }
            // An eltwise primitive cannot change the type or take eltwise post-ops, so a multiplication by 1 carries them.
            _ if self.engine.is_asynchronous => {
                (sys::dnnl_binary_mul, reshape(&scalar(1_f32)?, &vec![1; dst.desc.rank()]), None, links)
            }
            _ => return Ok(None),
        };
        let mut request = Request::new(Operation::Binary(algorithm), src, dst);
        request.add(sys::DNNL_ARG_SRC_1, other);
        if let Some(scale) = scale {
            request.scale(sys::DNNL_ARG_SRC_1, 0, scalar(scale)?);
        }
        rest.iter().for_each(|link| request.append(link.clone()));
        Ok(Some(request))
    }
}
