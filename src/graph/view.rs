use crate::error::{Result, ensure, error};
use crate::tensor::{Tensor, TensorDesc};

/// Another way to index a tensor. It computes nothing.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ViewOp {
    /// The same elements in the same logical order, with this shape.
    Reshape(Vec<usize>),
    /// Axis `i` of the result is axis `order[i]` of the source.
    Transpose(Vec<usize>),
    /// Evenly spaced positions along one axis.
    Slice {
        /// The axis that is cut.
        axis: usize,
        /// The first position.
        start: usize,
        /// The number of positions.
        len: usize,
        /// The distance between them, at least 1.
        step: usize,
    },
    /// The source, broadcast to this shape.
    Expand(Vec<usize>),
}

impl ViewOp {
    /// The name in dumps and pictures.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Reshape(_) => "reshape",
            Self::Transpose(_) => "transpose",
            Self::Slice { .. } => "slice",
            Self::Expand(_) => "expand",
        }
    }

    /// The shape of the view of `src`, or an error if the view does not apply to it.
    pub(crate) fn result_dims(&self, src: &TensorDesc) -> Result<Vec<usize>> {
        let dims = src.dims();
        match *self {
            Self::Reshape(ref to) => {
                let same_len = TensorDesc::new(src.dtype(), to)?.len() == src.len();
                ensure!(same_len, "the shape {dims:?} cannot be reshaped to {to:?}");
                Ok(to.clone())
            }
            Self::Transpose(ref order) => Ok(src.permuted(order)?.dims().to_vec()),
            Self::Expand(ref to) => Ok(src.broadcast_to(to)?.dims().to_vec()),
            Self::Slice { axis, start, len, step } => {
                ensure!(axis < dims.len(), "the shape {dims:?} has no axis {axis}");
                ensure!(step > 0, "the step of a slice must be at least 1");
                ensure!(
                    len == 0 || start.saturating_add((len - 1).saturating_mul(step)) < dims[axis],
                    "{len} positions from {start} in steps of {step} leave axis {axis} of {dims:?}"
                );
                Ok([&dims[..axis], &[len], &dims[axis + 1..]].concat())
            }
        }
    }

    /// The view that turns its result back into a source of `dims`, if it keeps each element once.
    pub(crate) fn inverse(&self, dims: &[usize]) -> Option<Self> {
        match self {
            Self::Reshape(_) => Some(Self::Reshape(dims.to_vec())),
            Self::Transpose(order) => {
                let position = |axis| order.iter().position(|&each| each == axis);
                (0..order.len()).map(position).collect::<Option<_>>().map(Self::Transpose)
            }
            Self::Slice { .. } | Self::Expand(_) => None,
        }
    }

    /// The view's layout over memory laid out as `src`, and the offset of its first element in bytes.
    ///
    /// `None` if the view does not apply to `src`, or is a reshape that the strides of `src` cannot express.
    pub fn layout(&self, src: &TensorDesc) -> Option<(TensorDesc, usize)> {
        let dims = self.result_dims(src).ok()?;
        match *self {
            Self::Reshape(_) => Some((src.reshaped(&dims)?, 0)),
            Self::Transpose(ref order) => Some((src.permuted(order).ok()?, 0)),
            Self::Expand(_) => Some((src.broadcast_to(&dims).ok()?, 0)),
            Self::Slice { axis, start, step, .. } => {
                let mut strides = src.strides().to_vec();
                let offset = if dims.contains(&0) { 0 } else { start * strides[axis] * src.dtype().size() };
                strides[axis] = strides[axis].saturating_mul(step);
                let desc = TensorDesc::strided(src.dtype(), &dims, &strides).ok()?;
                Some((desc.aligned_to(offset | src.alignment()), offset))
            }
        }
    }

    /// The view of a tensor. It shares the tensor's memory where strides allow, so it may have any layout.
    pub fn apply(&self, tensor: &Tensor) -> Result<Tensor> {
        let dims = self.result_dims(tensor.desc())?;
        match self.layout(tensor.desc()) {
            Some((desc, 0)) => tensor.viewed_as(desc),
            Some((desc, offset)) => {
                let bytes = tensor.bytes().get(offset..offset + desc.span_bytes());
                let bytes = bytes.ok_or_else(|| error!(Invalid, "{desc} leaves {}", tensor.desc()))?;
                Tensor::from_bytes(TensorDesc::strided(desc.dtype(), &dims, desc.strides())?, bytes)
            }
            None if tensor.desc().repeats_over_batch() && dims.first() == tensor.dims().first() => {
                let first = Self::Slice { axis: 0, start: 0, len: 1, step: 1 }.apply(tensor)?;
                Self::Expand(dims.clone()).apply(&Self::Reshape(dims[1..].to_vec()).apply(&first)?)
            }
            None => tensor.to_row_major()?.viewed_as(TensorDesc::new(tensor.dtype(), &dims)?),
        }
    }
}
