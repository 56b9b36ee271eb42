//! Describing a primitive to oneDNN.

use std::ffi::c_int;
use std::ptr;

use super::decompression::Decompression;
use super::engine::Engine;
use super::handle::{Handle, call, create};
use super::memory::{Layout, dims};
use super::onednn_sys as sys;
use crate::error::Result;
use crate::op::{Operand, Window};
use crate::tensor::Quant;

type Algorithm = sys::dnnl_alg_kind_t;

#[derive(Clone, Copy)]
pub(in super::super) enum Operation {
    Convolution(Window),
    MatMul,
    Pooling(Algorithm, Window),
    Reduction(Algorithm),
    Softmax(usize),
    Eltwise(Algorithm, f32, f32),
    Binary(Algorithm),
    Reorder,
}

impl Operation {
    /// The name in oneDNN's log.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Convolution(_) => "convolution",
            Self::MatMul => "matmul",
            Self::Pooling(..) => "pooling",
            Self::Reduction(_) => "reduction",
            Self::Softmax(_) => "softmax",
            Self::Eltwise(..) => "eltwise",
            Self::Binary(_) => "binary",
            Self::Reorder => "reorder",
        }
    }
}

/// One of oneDNN's post-ops.
#[derive(Clone)]
pub(in super::super) enum DnnlPostOp {
    /// A function with its `alpha` and `beta`.
    Eltwise(Algorithm, f32, f32),
    /// A function of the value and of a tensor's stored elements.
    Binary(Algorithm, Box<Operand>),
    /// Adds what the destination held.
    Sum(Quant),
}

impl DnnlPostOp {
    /// The most post-ops that a primitive takes.
    pub const MAX: usize = 32;
}

/// Everything that defines a primitive. oneDNN is told only the types and layouts of its operands.
pub(in super::super) struct Request {
    pub(super) operation: Operation,
    /// Each operand, with its `DNNL_ARG_` number.
    pub arguments: Vec<(c_int, Operand)>,
    scale_masks: Vec<(c_int, c_int)>,
    post_ops: Vec<DnnlPostOp>,
    /// Whether oneDNN chooses the layout of the weights.
    pub packs_weights: bool,
    pub decompression: Option<Decompression>,
}

impl Request {
    pub fn new(operation: Operation, src: Operand, dst: Operand) -> Self {
        let arguments = vec![(sys::DNNL_ARG_SRC_0, src), (sys::DNNL_ARG_DST_0, dst)];
        Self {
            operation,
            arguments,
            scale_masks: Vec::new(),
            post_ops: Vec::new(),
            packs_weights: false,
            decompression: None,
        }
    }

    pub fn binary(algorithm: Algorithm, [first, second]: [Operand; 2], dst: Operand) -> Self {
        let mut request = Self::new(Operation::Binary(algorithm), first, dst);
        request.add(sys::DNNL_ARG_SRC_1, second);
        request
    }

    pub fn add(&mut self, argument: c_int, operand: Operand) {
        self.arguments.push((argument, operand));
    }

    /// `mask` has a bit for each axis of the argument along which the `f32` scales vary.
    pub fn scale(&mut self, argument: c_int, mask: c_int, scales: Operand) {
        self.scale_masks.push((argument, mask));
        self.add(sys::DNNL_ARG_ATTR_SCALES | argument, scales);
    }

    /// `zero_point` is one `s32`, which applies to the whole argument.
    pub fn zero_point(&mut self, argument: c_int, zero_point: Operand) {
        self.add(sys::DNNL_ARG_ATTR_ZERO_POINTS | argument, zero_point);
    }

    pub fn append(&mut self, post_op: DnnlPostOp) {
        if let DnnlPostOp::Binary(_, operand) = &post_op {
            let position = sys::DNNL_ARG_ATTR_MULTIPLE_POST_OP_BASE * (self.post_ops.len() as c_int + 1);
            self.add(position | sys::DNNL_ARG_SRC_1, (**operand).clone());
        }
        self.post_ops.push(post_op);
    }

    /// The layout of one of its operands.
    pub fn layout(&self, engine: &Engine, operand: &Operand) -> Result<Layout> {
        if operand.packing.is_some_and(|packing| packing.bits == 4) {
            return Layout::of_nibbles(engine, &operand.desc);
        }
        let on_images = matches!(self.operation, Operation::Convolution(_) | Operation::Pooling(..));
        Layout::strided(engine, &operand.desc, on_images)
    }

    /// The layout that oneDNN is told of for an argument, if the request has it.
    fn declared(&self, engine: &Engine, wanted: c_int) -> Result<Option<Layout>> {
        let found = self.arguments.iter().find(|(argument, _)| *argument == wanted);
        let layout = found.map(|(_, operand)| match wanted {
            sys::DNNL_ARG_WEIGHTS_0 if self.packs_weights => Layout::any(engine, &operand.desc),
            _ => self.layout(engine, operand),
        });
        layout.transpose()
    }

    fn attributes(&self, engine: &Engine) -> Result<Handle<sys::dnnl_primitive_attr>> {
        let (library, attributes) = (engine.library, plain_attributes(engine)?);
        // SAFETY: every object is alive, and oneDNN copies what it is given.
        unsafe {
            let post_ops = create!(library, dnnl_post_ops_create(), dnnl_post_ops_destroy)?;
            for post_op in &self.post_ops {
                match *post_op {
                    DnnlPostOp::Eltwise(algorithm, alpha, beta) => {
                        call!(library, dnnl_post_ops_append_eltwise(post_ops.raw, algorithm, alpha, beta))?;
                    }
                    DnnlPostOp::Binary(algorithm, ref operand) => {
                        let layout = self.layout(engine, operand)?;
                        call!(
                            library,
                            dnnl_post_ops_append_binary(post_ops.raw, algorithm, layout.handle.raw)
                        )?;
                    }
                    DnnlPostOp::Sum(Quant { scale, zero_point }) => {
                        let own_type = sys::dnnl_data_type_undef;
                        call!(library, dnnl_post_ops_append_sum(post_ops.raw, scale, zero_point, own_type))?;
                    }
                }
            }
            call!(library, dnnl_primitive_attr_set_post_ops(attributes.raw, post_ops.raw))?;
            for &(argument, mask) in &self.scale_masks {
                call!(library, dnnl_primitive_attr_set_scales_mask(attributes.raw, argument, mask))?;
            }
            for (argument, _) in &self.arguments {
                if argument & sys::DNNL_ARG_ATTR_ZERO_POINTS != 0 {
                    let argument = argument ^ sys::DNNL_ARG_ATTR_ZERO_POINTS;
                    call!(library, dnnl_primitive_attr_set_zero_points_mask(attributes.raw, argument, 0))?;
                }
            }
        }
        self.decompression.map_or(Ok(()), |decompression| decompression.apply(library, &attributes))?;
        Ok(attributes)
    }

    /// The primitive descriptor of oneDNN's first implementation. `packed` fixes the layout of the weights.
    pub(super) fn describe(
        &self,
        engine: &Engine,
        packed: Option<&Layout>,
    ) -> Result<Handle<sys::dnnl_primitive_desc>> {
        let (library, attributes) = (engine.library, self.attributes(engine)?);
        let layouts = [
            self.declared(engine, sys::DNNL_ARG_SRC_0)?,
            self.declared(engine, sys::DNNL_ARG_SRC_1)?,
            match packed {
                Some(layout) => Some(layout.duplicate()?),
                None => self.declared(engine, sys::DNNL_ARG_WEIGHTS_0)?,
            },
            self.declared(engine, sys::DNNL_ARG_BIAS)?,
            self.declared(engine, sys::DNNL_ARG_DST_0)?,
        ];
        let [src, other, weights, bias, dst] =
            layouts.each_ref().map(|layout| layout.as_ref().map_or(ptr::null(), |layout| layout.handle.raw));
        let window = match self.operation {
            Operation::Convolution(window) | Operation::Pooling(_, window) => window,
            _ => Window::new([1, 1]),
        };
        // oneDNN's dilation counts the gaps between taps, so a dense window has 0.
        let gaps = window.dilation.map(|dilation| dilation - 1);
        let sizes =
            [window.stride, window.kernel, gaps, window.pad_before, window.pad_after].map(|pair| dims(&pair));
        let [stride, kernel, gaps, before, after] = sizes.each_ref().map(|sizes| sizes.as_ptr());
        let (engine, attributes, forward) = (engine.handle.raw, attributes.raw, sys::dnnl_forward_inference);

        let functions = &library.functions;
        Handle::new(functions.dnnl_primitive_desc_destroy, |out| {
            // SAFETY: each pointer is to an object above, or null for an argument that the request lacks.
            let status = unsafe {
                match self.operation {
                    Operation::Convolution(_) => {
                        let direct = sys::dnnl_convolution_direct;
                        functions.dnnl_convolution_forward_primitive_desc_create(
                            out, engine, forward, direct, src, weights, bias, dst, stride, gaps, before,
                            after, attributes,
                        )
                    }
                    Operation::MatMul => functions
                        .dnnl_matmul_primitive_desc_create(out, engine, src, weights, bias, dst, attributes),
                    Operation::Pooling(kind, _) => functions.dnnl_pooling_forward_primitive_desc_create(
                        out, engine, forward, kind, src, dst, stride, kernel, gaps, before, after, attributes,
                    ),
                    Operation::Reduction(kind) => functions.dnnl_reduction_primitive_desc_create(
                        out, engine, kind, src, dst, 0.0, 0.0, attributes,
                    ),
                    Operation::Softmax(axis) => {
                        let (kind, axis) = (sys::dnnl_softmax_accurate, axis as c_int);
                        functions.dnnl_softmax_forward_primitive_desc_create(
                            out, engine, forward, kind, src, dst, axis, attributes,
                        )
                    }
                    Operation::Eltwise(kind, alpha, beta) => functions
                        .dnnl_eltwise_forward_primitive_desc_create(
                            out, engine, forward, kind, src, dst, alpha, beta, attributes,
                        ),
                    Operation::Binary(kind) => functions
                        .dnnl_binary_primitive_desc_create(out, engine, kind, src, other, dst, attributes),
                    Operation::Reorder => functions
                        .dnnl_reorder_primitive_desc_create(out, src, engine, dst, engine, attributes),
                }
            };
            library.check(self.operation.name(), status)
        })
    }
}

/// The attributes of every primitive. The caller supplies the scratchpad, so that threads can share the primitive,
/// and implementations whose results vary from run to run are ruled out.
pub(super) fn plain_attributes(engine: &Engine) -> Result<Handle<sys::dnnl_primitive_attr>> {
    let library = engine.library;
    // SAFETY: the object is alive once it is created.
    unsafe {
        let attributes = create!(library, dnnl_primitive_attr_create(), dnnl_primitive_attr_destroy)?;
        call!(
            library,
            dnnl_primitive_attr_set_scratchpad_mode(attributes.raw, sys::dnnl_scratchpad_mode_user)
        )?;
        if let Some(set_deterministic) = library.set_deterministic {
            library.check("dnnl_primitive_attr_set_deterministic", set_deterministic(attributes.raw, 1))?;
        }
        Ok(attributes)
    }
}
