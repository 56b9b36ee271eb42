//! The source and the weights of a product, in the types and layouts that oneDNN multiplies exactly and fast.

use std::ffi::c_int;

use super::lowering::{Epilogue, Lowering};
use super::template::Template;
use super::values::{known_values, linear, param, reshape, scalar, stored, view, with};
use crate::backend::onednn::api::{Operation, Request, onednn_sys as sys};
use crate::backend::onednn::context::Recipe;
use crate::backend::onednn::loops::largest_magnitude;
use crate::backend::onednn::program::is_optimized;
use crate::codegen::Arithmetic;
use crate::error::Result;
use crate::op::{Binary, Conv, Op, Operand, Window};
use crate::tensor::{DType, Tensor, TensorDesc};

/// Two products of a `u8` and a weight of at most this size fit in 16 bits.
const SAFE_WEIGHT: f32 = 64.0;

/// Without VNNI, oneDNN's matmul packs its weights at each run. From this many on, a convolution is faster.
const WEIGHTS_WORTH_PACKING: usize = 4096;

#[derive(Clone, Copy)]
pub(super) enum ProductKind {
    Conv { window: Window, groups: usize },
    MatMul,
}

impl ProductKind {
    pub fn of(op: &Op) -> Self {
        match *op {
            Op::Conv(Conv { window, groups, .. }) => Self::Conv { window, groups },
            _ => Self::MatMul,
        }
    }
}

/// The stored 8-bit values of a source or of weights, and their zero points unless all of those are known to be 0.
#[derive(Clone)]
pub(super) struct Factor {
    pub values: Operand,
    pub zero_point: Option<Operand>,
}

impl Factor {
    pub fn of(operand: &Operand) -> Result<Self> {
        Self::new(stored(operand), param(operand.zero_point()))
    }

    fn new(values: Operand, zero_point: Operand) -> Result<Self> {
        let is_zero = known_values(&zero_point)?.is_some_and(|all| all.iter().all(|&each| each == 0.0));
        Ok(Self { values, zero_point: (!is_zero).then_some(zero_point) })
    }

    pub fn has_one_zero_point(&self) -> bool {
        self.zero_point.iter().all(|zero_point| zero_point.desc.len() == 1)
    }
}

/// A change to a convolution's weights before they are packed. For constants it is deferred, because another program
/// may have packed them already.
pub(super) enum Rewrite {
    RowMajor,
    /// Each weight as two halves, over doubled channels.
    Halves,
    /// Channels-last, and without the excess that a correction adds back. It holds the result if that is at hand.
    Trimmed(Option<Tensor>),
}

impl Rewrite {
    pub fn name(&self) -> &'static str {
        match self {
            Self::RowMajor => "row-major",
            Self::Halves => "halves",
            Self::Trimmed(_) => "trimmed",
        }
    }

    pub fn desc(&self, weights: &Operand) -> Result<TensorDesc> {
        let (dtype, dims) = (weights.dtype(), weights.dims());
        match self {
            Self::RowMajor => TensorDesc::new(dtype, dims),
            Self::Halves => TensorDesc::new(dtype, &[dims[0], 2 * dims[1], dims[2], dims[3]]),
            Self::Trimmed(_) => TensorDesc::channels_last(dtype, dims),
        }
    }
}

/// The arguments of a convolution or a matmul primitive, in its own shapes.
pub(super) struct Product {
    pub operation: Operation,
    pub src: Operand,
    pub weights: Operand,
    /// Constant weights with a deferred rewrite. `weights` then only describes the rewritten tensor.
    pub deferred: Option<(Operand, Rewrite)>,
    /// The source's zero point, as `s32[1]`.
    pub zero_point: Option<Operand>,
    /// The number of terms in each sum.
    pub depth: usize,
    /// The sums of each excess that was taken out of the weights, laid out as `result`.
    pub corrections: Vec<Operand>,
    /// The layout that the primitive writes, in the problem's shape.
    pub result: TensorDesc,
    pub result_is_image: bool,
    /// Whether two products could overflow 16 bits, so that a kernel which adds them there must be avoided.
    pub may_overflow: bool,
    pub allows_reference: bool,
}

impl Product {
    pub fn new(operation: Operation, src: Operand, weights: Operand, result: TensorDesc) -> Self {
        let is_conv = matches!(operation, Operation::Convolution(_));
        let dims = weights.dims();
        let depth = if is_conv { dims[dims.len() - 3..].iter().product() } else { dims[dims.len() - 2] };
        Self {
            operation,
            src,
            weights,
            deferred: None,
            zero_point: None,
            depth,
            corrections: Vec::new(),
            result,
            result_is_image: is_conv,
            may_overflow: false,
            allows_reference: false,
        }
    }

    /// The weights before any deferred rewrite.
    pub fn given_weights(&self) -> &Operand {
        self.deferred.as_ref().map_or(&self.weights, |(given, _)| given)
    }

    fn is_conv(&self) -> bool {
        matches!(self.operation, Operation::Convolution(_))
    }

    /// Converts a tensor from the problem's shape to the primitive's, if its strides allow.
    pub fn reshape(&self, desc: &TensorDesc) -> Option<TensorDesc> {
        let (src, columns) = (self.src.dims(), desc.dims()[desc.rank() - 1]);
        match (self.is_conv(), self.result_is_image) {
            (true, true) => Some(*desc),
            (true, false) => desc.reshaped(&[1, 1, src[3], columns])?.permuted(&[0, 3, 1, 2]).ok(),
            (false, _) => desc.reshaped(&[&src[..src.len() - 1], &[columns]].concat()),
        }
    }

    /// In oneDNN 3.2, a depthwise kernel's binary post-ops misread the channels after the last whole vector.
    pub fn takes_binary_post_ops(&self) -> bool {
        !matches!(self.weights.dims(), [groups, 1, 1, _, _] if !groups.is_multiple_of(16))
    }

    /// Whether this is an `f32` convolution with several taps of many channels each. oneDNN's batch-reduce kernels sum
    /// one whole tap after another, so where taps cancel, as in an edge filter, their partial sums grow until rounding
    /// leaves the bounds. Its direct kernels take all taps of a few channels at a time.
    fn has_long_float_taps(&self) -> bool {
        const MAX_CHANNELS_IN_ONE_RUN: usize = 64;
        let Operation::Convolution(window) = self.operation else { return false };
        let channels = self.weights.dims()[self.weights.desc.rank() - 3];
        self.src.dtype() == DType::F32 && window.taps() > 1 && channels > MAX_CHANNELS_IN_ONE_RUN
    }

    /// Whether this is a convolution with a horizontal stride whose result has one column. In oneDNN 3.13.2, the
    /// `brg_conv` kernels may then read every row after the first from the wrong place.
    fn is_one_strided_column(&self) -> bool {
        matches!(self.operation, Operation::Convolution(window) if window.stride[1] > 1 && self.result.dims()[3] == 1)
    }

    pub fn channel_axis(&self) -> usize {
        if self.is_conv() { 1 } else { self.src.desc.rank() - 1 }
    }

    /// The axes of the weights that count output channels, as bits.
    pub fn weights_channel_mask(&self) -> c_int {
        match (self.is_conv(), self.weights.desc.rank()) {
            (true, 4) => 0b1,
            (true, _) => 0b11,
            (false, rank) => 1 << (rank - 1),
        }
    }

    pub fn bias_dims(&self, channels: usize) -> Vec<usize> {
        [vec![1; if self.is_conv() { 0 } else { self.channel_axis() }], vec![channels]].concat()
    }

    /// The primitive without scales or post-ops. `written` must be laid out as `result`.
    pub fn request(&self, written: &Operand) -> Request {
        let dst = view(written, self.reshape(&written.desc).expect("the result has the primitive's layout"));
        let mut request = Request::new(self.operation, self.src.clone(), dst);
        request.add(sys::DNNL_ARG_WEIGHTS_0, self.weights.clone());
        request.packs_weights = self.is_conv() || self.weights.as_constant().is_some();
        if let Some(zero_point) = &self.zero_point {
            request.zero_point(sys::DNNL_ARG_SRC_0, zero_point.clone());
        }
        request
    }
}

/// What to add to a stored value to hold it in another 8-bit type.
fn shift(from: DType, to: DType) -> i32 {
    128 * (i32::from(to == DType::U8) - i32::from(from == DType::U8))
}

impl Lowering<'_> {
    /// Adds a product's primitive, if one of its implementations is exact and fast enough.
    pub(super) fn multiply(&mut self, product: &Product, request: &Request) -> Result<bool> {
        let (engine, is_single) = (self.engine, self.template == Template::Single);
        let suits = |name: &str| {
            // Depthwise kernels widen to 32 bits first.
            let is_depthwise =
                engine.isa.saturates() && !is_single && product.is_conv() && !name.contains("gemm");
            let is_exact = !product.may_overflow || engine.isa.sums_exactly(name) || is_depthwise;
            let misreads = name.starts_with("brg_conv") && product.is_one_strided_column();
            is_exact && !misreads && (is_optimized(name) || product.allows_reference || is_single)
        };
        let mut add = |suits: &dyn Fn(&str) -> bool| match request.packs_weights {
            true => self.packing_primitive(product, request, suits),
            false => self.primitive(request, suits),
        };
        let is_direct = |name: &str| name.starts_with("jit:") && suits(name);
        Ok(product.has_long_float_taps() && add(&is_direct)? || add(&suits)?)
    }

    /// The weights as `s8`. Constants also lose their zero points, if they still fit then.
    pub(super) fn signed_weights(&mut self, weights: &Factor) -> Result<Factor> {
        let Factor { values, zero_point } = weights;
        let signed = TensorDesc::new(DType::S8, values.dims())?;
        if let Some(zero_point) =
            zero_point.as_ref().filter(|each| each.as_constant().and(values.as_constant()).is_some())
        {
            // Adding 0.5 makes the range of s8 symmetric, so that one magnitude tells whether the values fit.
            let centred = [with(Binary::Sub, zero_point), linear(1.0, 0.5)];
            let fits = |this: &mut Self| {
                let trial =
                    this.compute(values, &centred, signed.with_dtype(DType::F32), Arithmetic::Real)?;
                Ok(largest_magnitude(&this.frame(&|_| 0), &trial) < Some(128.0))
            };
            if self.derived(values, Recipe::new(("fits", zero_point.desc)).reading([zero_point]), fits)? {
                return Ok(Factor {
                    values: self.compute(values, &centred[..1], signed, Arithmetic::Real)?,
                    zero_point: None,
                });
            }
        }
        if values.dtype() == DType::S8 {
            return Ok(weights.clone());
        }
        let moved = self.compute(values, &[linear(1.0, -128.0)], signed, Arithmetic::Real)?;
        Ok(Factor { values: moved, zero_point: self.zero_point_as(weights, DType::S8)? })
    }

    /// The `s32` zero points that go with the values once they are stored as `dtype`.
    pub(super) fn zero_point_as(&mut self, factor: &Factor, dtype: DType) -> Result<Option<Operand>> {
        let shift = scalar(shift(factor.values.dtype(), dtype));
        let moved = match &factor.zero_point {
            Some(zero_point) => self.combine(zero_point, Binary::Add, &shift, DType::S32)?,
            None => shift,
        };
        Ok(Factor::new(factor.values.clone(), moved)?.zero_point)
    }

    /// The type to multiply a source in. Without VNNI it is `u8`, because for `s8` oneDNN halves the weights and loses a bit.
    pub(super) fn source_type(&self, src: &Factor) -> DType {
        if self.engine.isa.saturates() && self.template != Template::Single {
            DType::U8
        } else {
            src.values.dtype()
        }
    }

    /// Whether a kernel without VNNI could saturate on these weights.
    pub(super) fn could_saturate(&mut self, weights: &Operand) -> Result<bool> {
        if !self.engine.isa.saturates() || self.template == Template::Single {
            return Ok(false);
        }
        Ok(self.largest(weights)?.is_none_or(|largest| largest > SAFE_WEIGHT))
    }

    /// Each weight as two halves, side by side along `axis`, for a source that is repeated to match.
    pub(super) fn split_weights(&mut self, weights: &Operand, axis: usize) -> Result<Operand> {
        let (before, after) = weights.dims().split_at(axis);
        // Adding -0.25 and 0.25 rounds one half of an odd weight down and the other up.
        let nudges = Tensor::new(&[&[2], &vec![1; after.len()][..]].concat(), &[-0.25_f32, 0.25])?;
        let chain = [linear(0.5, 0.0), with(Binary::Add, &nudges.into())];
        let desc = TensorDesc::new(DType::S8, &[before, &[2], after].concat())?;
        let halves =
            self.compute(&reshape(weights, &[before, &[1], after].concat()), &chain, desc, Arithmetic::Real)?;
        Ok(reshape(&halves, &[before, &[2 * after[0]], &after[1..]].concat()))
    }

    /// Copies `src` to `dst`, shifting the values by 128 if one is `s8` and the other `u8`.
    pub(super) fn shift_into(&mut self, src: &Operand, dst: &Operand) -> Result<()> {
        let shift = if src.dtype().is_int8() { shift(src.dtype(), dst.dtype()) } else { 0 };
        let chain = [linear(1.0, shift as f32)];
        self.pointwise(src, Epilogue::real(if shift == 0 { &[] } else { &chain }, dst))
    }

    pub(super) fn float_factors(
        &mut self,
        kind: ProductKind,
        src: &Operand,
        weights: &Operand,
        dtype: DType,
        dims: &[usize],
    ) -> Result<Product> {
        let mut real = |operand: &Operand, desc: Result<TensorDesc>| match operand.dtype() == dtype {
            true => Ok(operand.clone()),
            false => self.convert(operand, desc?),
        };
        let weights = real(weights, TensorDesc::new(dtype, weights.dims()))?;
        let ProductKind::Conv { window, groups } = kind else {
            let src = real(src, TensorDesc::new(dtype, src.dims()))?;
            return self.matmul(&src, dtype, 1, &weights, dims);
        };
        let src = real(src, TensorDesc::channels_last(dtype, src.dims()))?;
        self.float_convolution(window, groups, &src, &weights, dims)
    }

    /// The exact product of a source with at most one zero point and `s8` weights with none. Its result has the
    /// shape `dims`. Unless `may_correct`, the primitive's sums need no correction.
    pub(super) fn integer_factors(
        &mut self,
        kind: ProductKind,
        src: &Factor,
        weights: &Operand,
        dims: &[usize],
        may_correct: bool,
    ) -> Result<Product> {
        let dtype = self.source_type(src);
        let zero_point = self.zero_point_as(src, dtype)?.map(|zero_point| reshape(&zero_point, &[1]));
        let src = Factor { values: src.values.clone(), zero_point };
        let (depth, columns) = (src.values.dims()[src.values.desc.rank() - 1], dims[dims.len() - 1]);
        let is_layer = weights.as_constant().is_some() && weights.desc.len() == depth * columns;
        let is_worth_packing =
            dtype == DType::U8 && self.engine.isa.saturates() && depth * columns >= WEIGHTS_WORTH_PACKING;
        let product = match kind {
            ProductKind::Conv { window, groups } => {
                self.integer_convolution(window, groups, &src, weights, dims, may_correct)?
            }
            ProductKind::MatMul
                if is_layer && is_worth_packing && may_correct && self.template != Template::Single =>
            {
                self.rows_as_pixels(&src, weights, dims)?
            }
            ProductKind::MatMul => self.integer_matmul(&src.values, dtype, weights, dims)?,
        };
        Ok(Product { zero_point: src.zero_point, ..product })
    }
}
