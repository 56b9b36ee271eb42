//! The tensors of a problem, and what their stored values mean.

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
        Self { desc, source: Source::Input(0), quantization: None }
    }

    /// A tensor known in advance.
    pub fn constant(tensor: Tensor) -> Self {
        Self { desc: *tensor.desc(), source: Source::Constant(tensor), quantization: None }
    }

    /// Sets the scale and the zero point.
    #[must_use]
    pub fn quantized(self, quantization: impl Into<Quantization>) -> Self {
        Self { quantization: Some(quantization.into()), ..self }
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.desc.dtype()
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
