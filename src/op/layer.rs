//! [`Layer`], the builder of single problems, and the convolutions and linear layers that start one.

use std::marker::PhantomData;

use super::{
    Binary, Conv, Gate, MatMul, Op, Operand, Param, PostOp, Problem, Quantization, Term, Unary, Window, step,
    tensors,
};
use crate::error::{Error, Result};
use crate::tensor::{DType, Quant, TensorDesc, broadcast_dims};

/// Starts a convolution of `input`, `[N, C, H, W]`, with `weights`, `[O, C / groups, KH, KW]`.
///
/// Here and in every method of [`Layer`], a [`Tensor`](crate::Tensor) is a constant and a [`TensorDesc`] is given at each run.
///
/// ```
/// use qfuse::{DType, Device, DeviceKind, Tensor, TensorDesc, qconv2d};
///
/// // Describe.
/// let image = TensorDesc::channels_last(DType::U8, &[1, 1, 3, 3])?;
/// let problem = qconv2d(image, Tensor::new(&[1, 1, 3, 3], &[2_i8; 9])?)
///     .padding([1, 1])
///     .input_scale(0.5)
///     .input_zero_point(128)
///     .bias(Tensor::new(&[1], &[-5_f32])?)
///     .relu()
///     .output(DType::F32)?;
///
/// // Prepare once.
/// let device = Device::new(DeviceKind::Reference)?;
/// let (conv, stream) = (device.prepare(&problem)?, device.stream()?);
/// let (mut result, mut workspace) = (device.zeros(problem.dst().desc)?, conv.workspace()?);
///
/// // Run many times.
/// let input = device.upload(&Tensor::new(image.dims(), &[129_u8; 9])?)?;
/// conv.run(&stream, &[input.view()], result.view_mut(), workspace.view_mut())?;
/// assert_eq!(stream.download(result.view())?.to_vec::<f32>()?, [0., 1., 0., 1., 4., 1., 0., 1., 0.]);
/// # Ok::<(), qfuse::Error>(())
/// ```
pub fn qconv2d(input: impl Into<Operand>, weights: impl Into<Operand>) -> Layer<Conv> {
    let (src, weights) = (input.into(), weights.into());
    // Weights of another rank are refused with the rest of the description.
    let kernel = weights.dims().last_chunk().copied().unwrap_or([1; 2]);
    Layer::new(Op::Conv(Conv { src, weights, bias: None, window: Window::new(kernel), groups: 1 }))
}

/// Starts a product of `input`, `[.., M, K]`, and `weights`, `[K, N]` or `[.., K, N]`.
///
/// Weights that are stored as `[N, K]` need no copy: pass a [`permuted`](TensorDesc::permuted) view of them. With a float
/// input, they may have 4 bits, or a scale for each block along K: see [`Operand::packed`].
///
/// ```
/// use qfuse::op::Unary;
/// use qfuse::{DType, Device, DeviceKind, Tensor, TensorDesc, qlinear};
///
/// // Each row of the input comes with a scale of its own.
/// let (rows, row_scales) = (Tensor::new(&[2, 2], &[1_i8, 2, 3, 4])?, Tensor::new(&[2, 1], &[1_f32, 0.5])?);
/// let problem = qlinear(*rows.desc(), Tensor::new(&[2, 3], &[1_i8, 0, -1, 0, 1, -1])?)
///     .input_scale(*row_scales.desc())
///     .weight_scale(Tensor::new(&[3], &[1_f32, 10.0, 2.0])?)
///     .then(Unary::LeakyRelu { slope: 0.5 })
///     .output(DType::F32)?;
///
/// // The processor's devices work on host tensors and slices directly.
/// let device = Device::new(DeviceKind::Reference)?;
/// let (linear, mut result) = (device.prepare(&problem)?, Tensor::zeros(problem.dst().desc)?);
/// let inputs = [rows.view(), row_scales.view()];
/// linear.run(&device.stream()?, &inputs, result.view_mut(), linear.workspace()?.view_mut())?;
/// assert_eq!(result.to_vec::<f32>()?, [1.0, 20.0, -3.0, 1.5, 20.0, -3.5]);
/// # Ok::<(), qfuse::Error>(())
/// ```
pub fn qlinear(input: impl Into<Operand>, weights: impl Into<Operand>) -> Layer<MatMul> {
    Layer::new(Op::MatMul(MatMul { src: input.into(), weights: weights.into(), bias: None }))
}

/// The builder of one [`Problem`]. [`output`](Self::output) checks it and returns the problem.
///
/// Post-ops apply in the order of the calls. Scales are 1 and zero points 0 until they are set. Each is a number, a
/// constant with one value for each channel or row, or a tensor as [`Param::Tensor`] describes. The tensors that are
/// not constants are given to each run in the order that [`Problem`] states.
#[derive(Clone, Debug)]
#[must_use]
pub struct Layer<Kind> {
    pub(super) op: Op,
    kind: PhantomData<Kind>,
    pub(super) post_ops: Vec<PostOp>,
    pub(super) output: Option<Quantization>,
    /// The error of a call that was out of order, which `output` returns.
    pub(super) deferred_error: Option<Error>,
}

/// The kind of a layer decides which methods it has.
pub(super) mod sealed {
    pub trait Start {}
    pub trait Gateable: Start {}
    pub trait Product: Start {}
}

impl sealed::Start for Conv {}
impl sealed::Start for MatMul {}
impl sealed::Start for Gate {}
impl sealed::Product for Conv {}
impl sealed::Product for MatMul {}
impl sealed::Gateable for MatMul {}

impl Layer<Conv> {
    fn with_conv(mut self, change: impl FnOnce(&mut Conv)) -> Self {
        if let Op::Conv(conv) = &mut self.op {
            change(conv);
        }
        self
    }

    /// The pixels between neighbouring windows, as `[down, across]`.
    pub fn stride(self, stride: [usize; 2]) -> Self {
        self.with_conv(|conv| conv.window.stride = stride)
    }

    /// The pixels between neighbouring taps; 1 is dense.
    pub fn dilation(self, dilation: [usize; 2]) -> Self {
        self.with_conv(|conv| conv.window.dilation = dilation)
    }

    /// Real zeros on both sides, as `[rows, columns]`.
    pub fn padding(self, padding: [usize; 2]) -> Self {
        self.uneven_padding(padding, padding)
    }

    /// Real zeros at the `[top, left]` and at the `[bottom, right]`.
    pub fn uneven_padding(self, before: [usize; 2], after: [usize; 2]) -> Self {
        self.with_conv(|conv| (conv.window.pad_before, conv.window.pad_after) = (before, after))
    }

    /// The number of channel groups; the number of input channels makes it depthwise.
    pub fn groups(self, groups: usize) -> Self {
        self.with_conv(|conv| conv.groups = groups)
    }
}

impl<Kind: sealed::Product> Layer<Kind> {
    /// The source, the weights and the bias.
    fn operands(&mut self) -> (&mut Operand, &mut Operand, &mut Option<Operand>) {
        self.op.product_mut().expect("the layer's kind is a product")
    }

    /// One scale, or for a linear layer one for each row.
    pub fn input_scale(mut self, scale: impl Into<Param<f32>>) -> Self {
        let (src, ..) = self.operands();
        quantization(&mut src.quantization).scale = along(scale.into(), &src.desc, ROWS_FROM_END);
        self
    }

    /// One zero point, or for a linear layer one for each row.
    pub fn input_zero_point(mut self, zero_point: impl Into<Param<i32>>) -> Self {
        let (src, ..) = self.operands();
        quantization(&mut src.quantization).zero_point = along(zero_point.into(), &src.desc, ROWS_FROM_END);
        self
    }

    /// One scale, or one for each output channel.
    pub fn weight_scale(mut self, scale: impl Into<Param<f32>>) -> Self {
        let (axis, (_, weights, _)) = (channels_from_end(&self.op), self.operands());
        quantization(&mut weights.quantization).scale = along(scale.into(), &weights.desc, axis);
        self
    }

    /// One zero point, or one for each output channel.
    pub fn weight_zero_point(mut self, zero_point: impl Into<Param<i32>>) -> Self {
        let (axis, (_, weights, _)) = (channels_from_end(&self.op), self.operands());
        quantization(&mut weights.quantization).zero_point = along(zero_point.into(), &weights.desc, axis);
        self
    }

    /// One value for each output channel: floats are added after the scales, and `s32` to the integer sums.
    pub fn bias(mut self, bias: impl Into<Operand>) -> Self {
        *self.operands().2 = Some(bias.into());
        self
    }
}

impl<Kind: sealed::Start> Layer<Kind> {
    pub(super) fn new(op: Op) -> Self {
        Self { op, kind: PhantomData, post_ops: Vec::new(), output: None, deferred_error: None }
    }

    /// Applies a [`Unary`] function, or any other [`PostOp`].
    pub fn then(mut self, post_op: impl Into<PostOp>) -> Self {
        self.post_ops.push(post_op.into());
        self
    }

    /// Applies `function(value, other)`. `other` is a number, or a tensor of any layout that broadcasts to the result.
    pub fn with(self, function: Binary, other: impl Into<Term>) -> Self {
        self.then(step(function, other))
    }

    /// Applies `max(value, 0)`.
    pub fn relu(self) -> Self {
        self.then(Unary::Relu)
    }

    /// Adds a tensor, which is given its own scale and zero point with [`Operand::quantized`].
    pub fn residual(self, residual: impl Into<Operand>) -> Self {
        self.with(Binary::Add, residual.into())
    }

    /// Adds what the destination holds, read with `quant`, so that the layer accumulates in place.
    ///
    /// This is the only way to read the destination. A run cannot be given one buffer twice:
    ///
    /// ```compile_fail,E0502
    /// # fn run(layer: qfuse::Prepared, stream: qfuse::Stream, input: qfuse::Buffer, mut residual: qfuse::Buffer) {
    /// let mut workspace = layer.workspace().unwrap();
    /// layer.run(&stream, &[input.view(), residual.view()], residual.view_mut(), workspace.view_mut());
    /// # }
    /// ```
    pub fn sum(self, quant: Quant) -> Self {
        self.with(Binary::Add, Term::Destination(quant))
    }

    /// The scale of an 8-bit result.
    pub fn output_scale(mut self, scale: impl Into<Param<f32>>) -> Self {
        quantization(&mut self.output).scale = scale.into();
        self
    }

    /// The zero point of an 8-bit result.
    pub fn output_zero_point(mut self, zero_point: impl Into<Param<i32>>) -> Self {
        quantization(&mut self.output).zero_point = zero_point.into();
        self
    }

    /// The problem with a dense result of this type; `S32` gives a product's exact sums. A convolution's result is
    /// channels-last, unless its input can only be read as NCHW. A pointwise result has the layout of the first
    /// tensor that has its shape.
    ///
    /// An invalid description fails here, with its cause.
    pub fn output(self, dtype: DType) -> Result<Problem> {
        let desc = self.default_result(dtype).map_err(|error| error.context(self.op.name()))?;
        self.output_as(desc)
    }

    fn default_result(&self, dtype: DType) -> Result<TensorDesc> {
        match &self.op {
            Op::Conv(conv) if conv.src.desc.is_row_major() && !conv.src.desc.is_channels_last() => {
                TensorDesc::new(dtype, &conv.result_dims()?)
            }
            Op::Conv(conv) => TensorDesc::channels_last(dtype, &conv.result_dims()?),
            Op::MatMul(matmul) => TensorDesc::new(dtype, &matmul.result_dims()?),
            Op::Gate(gate) => TensorDesc::new(dtype, &gate.result_dims()?),
            pointwise => {
                let operands = || pointwise.operands().into_iter().chain(tensors(&self.post_ops));
                let dims =
                    operands().try_fold(Vec::new(), |dims, each| broadcast_dims(&dims, each.dims()))?;
                match operands().find(|operand| operand.dims() == dims && operand.desc.is_writable()) {
                    Some(model) => TensorDesc::dense(dtype, &dims, model.desc.memory_order().into_iter()),
                    None => TensorDesc::new(dtype, &dims),
                }
            }
        }
    }

    /// As [`output`](Self::output), with a result of any layout and alignment.
    pub fn output_as(self, desc: TensorDesc) -> Result<Problem> {
        self.deferred_error.map_or(Ok(()), Err)?;
        let dst = Operand { quantization: self.output, ..Operand::new(desc) };
        Problem::new(self.op, self.post_ops, dst)
    }
}

const ROWS_FROM_END: usize = 1;

/// The axis of a product's weights that holds the output channels, counted from the last.
fn channels_from_end(op: &Op) -> usize {
    if matches!(op, Op::Conv(_)) { 3 } else { 0 }
}

fn quantization(slot: &mut Option<Quantization>) -> &mut Quantization {
    slot.get_or_insert_with(|| Quant::IDENTITY.into())
}

/// Reshapes a constant vector of scales or zero points so that it varies along one axis of `operand`, counted from
/// the last. Any other parameter is returned unchanged, for [`Problem::new`] to check.
fn along<T: Copy>(param: Param<T>, operand: &TensorDesc, from_end: usize) -> Param<T> {
    let list = param.tensor().and_then(Operand::as_constant).filter(|list| list.dims().len() == 1);
    let laid = list.and_then(|list| {
        let mut dims = vec![1; operand.rank()];
        dims[operand.rank().checked_sub(from_end + 1)?] = list.desc().len();
        list.viewed_as(list.desc().reshaped(&dims)?).ok()
    });
    laid.map_or(param, Param::from)
}
