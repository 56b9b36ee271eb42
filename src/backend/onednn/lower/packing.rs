//! Weights in the layout that a primitive chose. Constants are packed once, for every shape that can use them.

use std::sync::{Arc, Mutex, Weak};

use super::factors::Product;
use super::lowering::{Lowering, with_scratchpad};
use super::values::{scalar, view};
use crate::backend::onednn::api::{Implementation, Layout, Primitive, Request, Threads, onednn_sys as sys};
use crate::backend::onednn::call::{Argument, Binding, Call, lock};
use crate::backend::onednn::context::Recipe;
use crate::backend::onednn::sycl::submit;
use crate::backend::{Allocation, Backend};
use crate::error::Result;
use crate::op::Operand;
use crate::tensor::{DType, TensorDesc};

/// The layouts that some weights have been packed in. The calls that read a copy keep it alive.
type Copies = Mutex<Vec<(Layout, Weak<dyn Allocation>)>>;

/// Whether `[K, N]` weights look like a transposed table of words, which has far more rows than a layer has channels.
fn is_embedding_table(weights: &Operand) -> bool {
    const FEWEST_WORDS_PER_FEATURE: usize = 16;
    matches!((weights.dims(), weights.desc.strides()), (&[features, words], [1, _]) if words / FEWEST_WORDS_PER_FEATURE >= features)
}

impl Lowering<'_> {
    /// As [`primitive`](Self::primitive), for a product whose weights oneDNN lays out.
    pub(super) fn packing_primitive(
        &mut self,
        product: &Product,
        request: &Request,
        suits: &dyn Fn(&str) -> bool,
    ) -> Result<bool> {
        let Some(best) = Implementation::first(self.engine, self.program.threads, request, None, suits)?
        else {
            return Ok(false);
        };
        let (chosen, binding) = if product.given_weights().as_constant().is_some() {
            let (chosen, memory) = self.shared_copy(product, request, best)?;
            (chosen, Binding::Owned(memory))
        } else {
            let layout = best.layout(sys::DNNL_ARG_WEIGHTS_0)?;
            let packed = Binding::Slot(self.reserve(layout.bytes()));
            let (reorder, arguments) =
                self.reorder(request, &product.weights, layout, packed.clone(), self.program.threads)?;
            self.push_call(reorder, arguments)?;
            (best, packed)
        };
        let number = sys::DNNL_ARG_WEIGHTS_0;
        let weights = Argument { number, layout: chosen.layout(number)?, binding };
        self.push_request(chosen, request, Some(weights)).map(|()| true)
    }

    /// Finds or makes a packed copy of constant weights. The implementation that reads it is `best`, or the same kernel
    /// on the layout of a copy that another program already holds.
    fn shared_copy(
        &mut self,
        product: &Product,
        request: &Request,
        best: Implementation,
    ) -> Result<(Implementation, Arc<dyn Allocation>)> {
        // The source's type and zero point decide which compensation sums oneDNN appends to the packed weights.
        let source = (product.src.dtype(), product.zero_point.is_some());
        let rewrite = product.deferred.as_ref().map(|(_, rewrite)| rewrite.name());
        let recipe = Recipe::new(("packed", rewrite, product.weights.dims(), source));
        let copies: Arc<Copies> = self.derived(product.given_weights(), recipe, |_| Ok(Arc::default()))?;
        let (mut copies, wanted) = (lock(&copies), best.layout(sys::DNNL_ARG_WEIGHTS_0)?);
        copies.retain(|(_, memory)| memory.strong_count() > 0);
        let live = || copies.iter().filter_map(|(layout, memory)| Some((layout, memory.upgrade()?)));
        if let Some((_, memory)) = live().find(|(layout, _)| **layout == wanted) {
            return Ok((best, memory));
        }
        // A kernel that prefers a blocked layout may accept a plain one and repack it at each run, so those are skipped.
        let plain = self.plain_layouts(request, &product.weights)?;
        let is_same = |name: &str| name == best.name;
        // One that prefers a plain layout needs no copy of a large matrix. An embedding table that is also the last layer
        // must stay as it is anyway, so it goes to the GEMM, which is such a kernel.
        if let Some(tensor) = product.weights.as_constant().filter(|tensor| self.reads_in_place(tensor))
            && product.deferred.is_none()
            && tensor.dtype() == DType::F32
            && (plain.contains(&wanted) || is_embedding_table(&product.weights))
        {
            let reads_plain =
                |name: &str| if plain.contains(&wanted) { is_same(name) } else { name.starts_with("gemm:") };
            let own = request.layout(self.engine, &product.weights)?;
            if let Some(found) =
                Implementation::first(self.engine, self.program.threads, request, Some(&own), &reads_plain)?
            {
                return Ok((found, Arc::new(tensor.clone())));
            }
        }
        for (layout, memory) in live().filter(|(layout, _)| !plain.contains(layout)) {
            let found =
                Implementation::first(self.engine, self.program.threads, request, Some(layout), &is_same)?;
            if let Some(found) = found {
                return Ok((found, memory));
            }
        }
        let memory = self.without_retaining(|this| this.pack(product, request, wanted.duplicate()?))?;
        copies.push((wanted, Arc::downgrade(&memory)));
        Ok((best, memory))
    }

    /// The layouts of the weights that are not blocked: row-major, and with each matrix transposed.
    fn plain_layouts(&self, request: &Request, weights: &Operand) -> Result<Vec<Layout>> {
        let (dims, last) = (weights.dims(), weights.desc.rank() - 1);
        let layout = |matrix: [usize; 2]| {
            let desc = TensorDesc::dense(weights.dtype(), dims, (0..last - 1).chain(matrix))?;
            request.layout(self.engine, &desc.into())
        };
        [[last - 1, last], [last, last - 1]].into_iter().map(layout).collect()
    }

    fn pack(&mut self, product: &Product, request: &Request, layout: Layout) -> Result<Arc<dyn Allocation>> {
        let weights = match &product.deferred {
            Some((given, rewrite)) => view(&self.rewritten(given, rewrite)?, product.weights.desc),
            None => product.weights.clone(),
        };
        let (memory, queue) = (self.allocate(layout.bytes())?, self.backend.queue()?);
        let packed = Binding::Owned(Arc::clone(&memory));
        let (reorder, arguments) =
            self.reorder(request, &weights, layout, packed, self.engine.threads.alone())?;
        let arguments =
            with_scratchpad(&reorder, arguments, |bytes| self.allocate(bytes).map(Binding::Owned))?;
        let call = Call::new(reorder, arguments, 1)?;
        // SAFETY: the call owns all of its memory.
        unsafe { submit(&*queue, call.lease(&|_| 0)?)? };
        queue.wait().map(|()| memory)
    }

    /// The primitive that writes a request's `weights` to `packed` in `layout`, and its arguments.
    fn reorder(
        &self,
        request: &Request,
        weights: &Operand,
        layout: Layout,
        packed: Binding,
        threads: Threads,
    ) -> Result<(Primitive, Vec<Argument>)> {
        // The kernel that oneDNN 3.2 transposes 8 x 8 depthwise weights with omits the compensation that zero points
        // need. It takes no scale, so a scale of 1 rules it out.
        let is_scaled = weights.dtype() == DType::S8 && matches!(weights.dims(), [_, 1, 1, _, _]);
        let read = self.argument(request, sys::DNNL_ARG_SRC_0, weights)?;
        let reorder =
            Implementation::packing(self.engine, threads, &read.layout, &layout, is_scaled)?.compile()?;
        let mut arguments = vec![read, Argument { number: sys::DNNL_ARG_DST_0, layout, binding: packed }];
        if is_scaled {
            arguments.push(self.argument(
                request,
                sys::DNNL_ARG_ATTR_SCALES | sys::DNNL_ARG_SRC_0,
                &scalar(1_f32),
            )?);
        }
        Ok((reorder, arguments))
    }
}
