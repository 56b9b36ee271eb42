//! The tensors of a problem, and what their stored values mean.

use std::ops::RangeInclusive;

use crate::tensor::{DType, Quant, Tensor, TensorDesc};

/// A tensor that a problem reads or writes.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Operand {
    /// Type, shape and layout. A constant's is its tensor's.
    pub desc: TensorDesc,
    /// Where the elements come from. It means nothing for a destination.
    pub source: Source,
    /// How stored integers map to real values. Without it, they are the values.
    pub quantization: Option<Quantization>,
    /// Set by [`packed`](Self::packed). `desc` then describes the stored bytes.
    pub(crate) packing: Option<Packing>,
}

/// How the weights of a linear layer lie in their bytes, and which of them share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Packing {
    pub bits: usize,
    pub block: Option<usize>,
}

impl Packing {
    /// What any 8-bit operand has, so an [`Operand`] never holds it.
    pub(crate) const BYTES: Self = Self { bits: 8, block: None };

    /// The lengths that a block may have are the powers of two in this range.
    pub(crate) const BLOCKS: RangeInclusive<usize> = 16..=256;

    /// The bytes that hold a column of `depth` weights.
    pub(crate) fn bytes(self, depth: usize) -> usize {
        depth.saturating_mul(self.bits).div_ceil(8)
    }

    /// The integers that one weight can be, where `dtype` is that of the bytes.
    pub(crate) fn levels(self, dtype: DType) -> RangeInclusive<i32> {
        let lowest = if dtype == DType::S8 { -(1 << (self.bits - 1)) } else { 0 };
        lowest..=lowest + (1 << self.bits) - 1
    }
}

/// Where a tensor's elements come from.
#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// Known when the problem is prepared, so a back end can pack it.
    Constant(Tensor),
    /// Given at each run, at this position among the inputs. [`Problem::new`](super::Problem::new) assigns it.
    Input(usize),
}

/// `real = (stored - zero_point) * scale`.
#[derive(Clone, Debug, PartialEq)]
pub struct Quantization {
    /// One scale, or an `f32` tensor of them.
    pub scale: Param<f32>,
    /// One zero point, or a tensor of them in the operand's own type.
    pub zero_point: Param<i32>,
}

/// A scale or a zero point.
#[derive(Clone, Debug, PartialEq)]
pub enum Param<T> {
    /// One value, part of the problem.
    Fixed(T),
    /// An unquantized tensor of the operand's rank that broadcasts to it: `[O, 1, 1, 1]` for each output channel
    /// of a convolution's weights, `[M, 1]` for each row of a matrix, all ones for one value given at each run.
    Tensor(Box<Operand>),
}

impl Operand {
    /// A tensor given at each run, or a destination.
    pub fn new(desc: TensorDesc) -> Self {
        Self { desc, source: Source::Input(0), quantization: None, packing: None }
    }

    /// A tensor known in advance.
    pub fn constant(tensor: Tensor) -> Self {
        Self { desc: *tensor.desc(), source: Source::Constant(tensor), quantization: None, packing: None }
    }

    /// Sets the scale and the zero point.
    #[must_use]
    pub fn quantized(self, quantization: impl Into<Quantization>) -> Self {
        Self { quantization: Some(quantization.into()), ..self }
    }

    /// Marks constant `s8` or `u8` bytes as the `[K, N]` weights of a linear layer with float activations, of 4 or 8 `bits` each.
    ///
    /// The bytes are `[ceil(K * bits / 8), N]`. Each holds two consecutive 4-bit weights of a column, the earlier in its low
    /// half, and its type says whether they are signed. A `block` is a power of two from 16 to 256. That many weights along K
    /// share a scale and a zero point, so tensors of those broadcast to `[ceil(K / block), N]`, and without a block to `[1, N]`.
    /// They are constants too. Zero points have the type of the bytes, one in each, or are `f32`.
    ///
    /// ```
    /// use qfuse::op::Operand;
    /// use qfuse::{DType, Device, DeviceKind, Tensor, qlinear};
    ///
    /// // One column of 32 weights. Less the zero point, a block of 1 and 2 in turn is followed by a block of -1.
    /// let bytes = Tensor::new(&[16, 1], &[[0xa9_u8; 8], [0x77; 8]].concat())?;
    /// let row = Tensor::new(&[1, 32], &[1_f32; 32])?;
    /// let problem = qlinear(*row.desc(), Operand::constant(bytes).packed(4, Some(16)))
    ///     .weight_scale(Tensor::new(&[2, 1], &[0.5_f32, 0.25])?)
    ///     .weight_zero_point(8)
    ///     .output(DType::F32)?;
    ///
    /// let device = Device::new(DeviceKind::Reference)?;
    /// let (linear, mut result) = (device.prepare(&problem)?, Tensor::zeros(problem.dst().desc)?);
    /// linear.run(&device.stream()?, &[row.view()], result.view_mut(), linear.workspace()?.view_mut())?;
    /// assert_eq!(result.to_vec::<f32>()?, [24.0 * 0.5 - 16.0 * 0.25]);
    /// # Ok::<(), qfuse::Error>(())
    /// ```
    #[must_use]
    pub fn packed(self, bits: usize, block: Option<usize>) -> Self {
        Self { packing: Some(Packing { bits, block }).filter(|&packing| packing != Packing::BYTES), ..self }
    }

    /// The bits and the block that [`packed`](Self::packed) was given. Any other operand has its type's bits, and no block.
    pub fn packing(&self) -> (usize, Option<usize>) {
        self.packing.map_or((8 * self.dtype().size(), None), |Packing { bits, block }| (bits, block))
    }

    /// The shape that its tensors of scales and zero points broadcast to.
    pub(crate) fn param_dims(&self) -> Vec<usize> {
        let mut dims = self.dims().to_vec();
        if let (Some(packing), Some(rows)) = (self.packing, dims.first_mut()) {
            *rows = packing.block.map_or(1, |block| rows.div_ceil(packing.bytes(block).max(1)));
        }
        dims
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.desc.dtype()
    }

    /// The name of the element type, which for 4-bit weights is `s4` or `u4`.
    pub(crate) fn type_name(&self) -> &'static str {
        match (self.packing, self.dtype()) {
            (Some(Packing { bits: 4, .. }), DType::S8) => "s4",
            (Some(Packing { bits: 4, .. }), _) => "u4",
            (_, dtype) => dtype.name(),
        }
    }

    /// The length of each axis.
    pub fn dims(&self) -> &[usize] {
        self.desc.dims()
    }

    /// The elements, if they are known in advance.
    pub fn as_constant(&self) -> Option<&Tensor> {
        match &self.source {
            Source::Constant(tensor) => Some(tensor),
            Source::Input(_) => None,
        }
    }

    /// The scale; 1 without quantization.
    pub fn scale(&self) -> &Param<f32> {
        self.quantization.as_ref().map_or(&Param::Fixed(1.0), |quantization| &quantization.scale)
    }

    /// The zero point; 0 without quantization.
    pub fn zero_point(&self) -> &Param<i32> {
        self.quantization.as_ref().map_or(&Param::Fixed(0), |quantization| &quantization.zero_point)
    }

    /// The scale and zero point, if both are fixed.
    pub fn fixed_quant(&self) -> Option<Quant> {
        Some(Quant::new(self.scale().fixed()?, self.zero_point().fixed()?))
    }

    /// Whether the elements are integers or booleans without a quantization.
    pub(crate) fn is_plain_integer(&self) -> bool {
        !self.dtype().is_float() && self.quantization.is_none()
    }

    /// The tensors of scales and of zero points, in that order.
    pub(crate) fn params(&self) -> impl Iterator<Item = &Self> {
        [self.scale().tensor(), self.zero_point().tensor()].into_iter().flatten()
    }

    /// Its own layout, and those of its tensors of scales and zero points.
    pub(crate) fn layouts(&self) -> impl Iterator<Item = &TensorDesc> {
        [self].into_iter().chain(self.params()).map(|each| &each.desc)
    }

    pub(crate) fn params_mut(&mut self) -> impl Iterator<Item = &mut Self> {
        let both =
            self.quantization.iter_mut().flat_map(|q| [q.scale.tensor_mut(), q.zero_point.tensor_mut()]);
        both.flatten()
    }
}

impl From<TensorDesc> for Operand {
    fn from(desc: TensorDesc) -> Self {
        Self::new(desc)
    }
}

impl From<Tensor> for Operand {
    fn from(tensor: Tensor) -> Self {
        Self::constant(tensor)
    }
}

impl From<Quant> for Quantization {
    fn from(quant: Quant) -> Self {
        Self { scale: Param::Fixed(quant.scale), zero_point: Param::Fixed(quant.zero_point) }
    }
}

impl<T: Copy> Param<T> {
    /// The value, if it is fixed.
    pub fn fixed(&self) -> Option<T> {
        match self {
            Self::Fixed(value) => Some(*value),
            Self::Tensor(_) => None,
        }
    }

    /// The tensor, if it is one.
    pub fn tensor(&self) -> Option<&Operand> {
        match self {
            Self::Fixed(_) => None,
            Self::Tensor(operand) => Some(operand),
        }
    }

    fn tensor_mut(&mut self) -> Option<&mut Operand> {
        match self {
            Self::Fixed(_) => None,
            Self::Tensor(operand) => Some(operand),
        }
    }

    /// Whether the value is the same all along `axis` of its operand.
    pub(crate) fn is_uniform_along(&self, axis: usize) -> bool {
        self.tensor().is_none_or(|tensor| tensor.dims()[axis] == 1)
    }
}

impl<T> From<Operand> for Param<T> {
    fn from(operand: Operand) -> Self {
        Self::Tensor(Box::new(operand))
    }
}

impl From<f32> for Param<f32> {
    fn from(scale: f32) -> Self {
        Self::Fixed(scale)
    }
}

impl From<i32> for Param<i32> {
    fn from(zero_point: i32) -> Self {
        Self::Fixed(zero_point)
    }
}

impl<T> From<Tensor> for Param<T> {
    fn from(tensor: Tensor) -> Self {
        Operand::constant(tensor).into()
    }
}

impl<T> From<TensorDesc> for Param<T> {
    fn from(desc: TensorDesc) -> Self {
        Operand::new(desc).into()
    }
}
