use std::fmt;

use super::DType;
use crate::error::{Result, ensure, error};

/// The most axes that a tensor can have.
pub const MAX_RANK: usize = 8;

/// The most bytes that a tensor may span. The limit keeps arithmetic on sizes from overflowing.
const MAX_BYTES: u64 = 1 << 46;

/// The alignment in bytes that allocators give, and that vector loads on a GPU need.
const DEFAULT_ALIGNMENT: usize = 16;

/// A tensor's type, shape and layout, without its data.
///
/// Axes are always in logical order: an image is `[N, C, H, W]` whether its strides put the channels first or last.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct TensorDesc {
    dtype: DType,
    rank: u8,
    alignment: u8,
    dims: [usize; MAX_RANK],
    strides: [usize; MAX_RANK],
}

impl TensorDesc {
    /// A dense tensor whose last axis is the fastest.
    pub fn new(dtype: DType, dims: &[usize]) -> Result<Self> {
        Self::dense(dtype, dims, 0..dims.len())
    }

    /// A dense tensor whose axis 1 is the fastest: NHWC memory for `[N, C, H, W]`.
    pub fn channels_last(dtype: DType, dims: &[usize]) -> Result<Self> {
        Self::dense(dtype, dims, channels_last_order(dims.len()))
    }

    /// A tensor with the given strides, in elements. A stride of 0 repeats an element.
    pub fn strided(dtype: DType, dims: &[usize], strides: &[usize]) -> Result<Self> {
        let rank = dims.len();
        ensure!(rank <= MAX_RANK, "the shape has {rank} axes; the limit is {MAX_RANK}");
        ensure!(strides.len() == rank, "the shape {dims:?} and the strides {strides:?} differ in length");
        let mut desc = Self {
            dtype,
            rank: rank as u8,
            alignment: DEFAULT_ALIGNMENT as u8,
            dims: [0; MAX_RANK],
            strides: [0; MAX_RANK],
        };
        let (mut count, mut span) = (1_u64, 1_u64);
        for (axis, (&dim, &stride)) in dims.iter().zip(strides).enumerate() {
            desc.dims[axis] = dim;
            // The stride of an axis of length 1 is meaningless. Storing 0 makes equal layouts compare equal.
            desc.strides[axis] = if dim > 1 { stride } else { 0 };
            count = count.saturating_mul(dim.max(1) as u64);
            span = span.saturating_add((dim.saturating_sub(1) as u64).saturating_mul(stride as u64));
        }
        ensure!(
            count.max(span) <= MAX_BYTES / dtype.size() as u64,
            "the size of {dtype}{dims:?} overflows the limit of 2^46 bytes"
        );
        Ok(desc)
    }

    /// A dense tensor whose axes lie in memory in `order`, the slowest first.
    pub(crate) fn dense(
        dtype: DType,
        dims: &[usize],
        order: impl DoubleEndedIterator<Item = usize>,
    ) -> Result<Self> {
        ensure!(dims.len() <= MAX_RANK, "the shape has {} axes; the limit is {MAX_RANK}", dims.len());
        let (mut strides, mut step) = ([0; MAX_RANK], 1_usize);
        for axis in order.rev() {
            strides[axis] = step;
            step = step.saturating_mul(dims[axis].max(1));
        }
        Self::strided(dtype, dims, &strides[..dims.len()])
    }

    /// Promises only that the first element's address is a multiple of `bytes`.
    ///
    /// The default is 16, which the fastest GPU kernels need. Larger values change nothing.
    #[must_use]
    pub fn aligned_to(self, bytes: usize) -> Self {
        let power_of_two = 1 << (bytes | DEFAULT_ALIGNMENT).trailing_zeros();
        Self { alignment: self.dtype.size().max(power_of_two) as u8, ..self }
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each axis.
    pub fn dims(&self) -> &[usize] {
        &self.dims[..self.rank()]
    }

    /// The elements between neighbours along each axis; 0 for an axis of length 1.
    pub fn strides(&self) -> &[usize] {
        &self.strides[..self.rank()]
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.rank.into()
    }

    /// The alignment of the first element's address, in bytes.
    pub fn alignment(&self) -> usize {
        self.alignment.into()
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.dims().iter().product()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.dims().contains(&0)
    }

    /// Whether it is one matrix and not a batch of them: every axis before the last two has length 1.
    pub(crate) fn is_one_matrix(&self) -> bool {
        self.dims().iter().rev().skip(2).all(|&dim| dim == 1)
    }

    /// Whether it is broadcast along its first axis, as a constant that is expanded to a batch is.
    pub(crate) fn repeats_over_batch(&self) -> bool {
        !self.is_empty() && matches!(self.axes().next(), Some((2.., 0)))
    }

    /// The bytes from the first element to the end of the last.
    pub fn span_bytes(&self) -> usize {
        if self.is_empty() {
            return 0;
        }
        let last: usize = self.axes().map(|(dim, stride)| (dim - 1) * stride).sum();
        (last + 1) * self.dtype.size()
    }

    /// Each axis's length and stride.
    pub(crate) fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> + ExactSizeIterator {
        self.dims().iter().copied().zip(self.strides().iter().copied())
    }

    /// Whether a view described by `other` has the same elements at the same offsets.
    pub(crate) fn same_layout(&self, other: &Self) -> bool {
        Self { alignment: other.alignment, ..*self } == *other
    }

    /// The axes as they lie in memory, the slowest first. Axes without a stride come before the rest.
    pub(crate) fn memory_order(&self) -> Vec<usize> {
        let mut order: Vec<usize> = (0..self.rank()).collect();
        order.sort_by_key(|&axis| std::cmp::Reverse(self.strides[axis].wrapping_sub(1)));
        order
    }

    /// Whether no two elements share an address, as a destination needs.
    pub(crate) fn is_writable(&self) -> bool {
        let mut span = 1;
        self.is_empty()
            || self.memory_order().into_iter().rev().filter(|&axis| self.dims[axis] > 1).all(|axis| {
                let clears_faster_axes = self.strides[axis] >= span;
                span += (self.dims[axis] - 1) * self.strides[axis];
                clears_faster_axes
            })
    }

    /// Whether the elements fill their span, in any order of axes.
    pub(crate) fn is_dense(&self) -> bool {
        self.span_bytes() == self.len() * self.dtype.size() && self.is_writable()
    }

    /// Whether this is the layout of [`TensorDesc::new`].
    pub(crate) fn is_row_major(&self) -> bool {
        Self::new(self.dtype, self.dims()).is_ok_and(|dense| dense.same_layout(self))
    }

    /// Whether this is the layout of [`TensorDesc::channels_last`].
    pub(crate) fn is_channels_last(&self) -> bool {
        Self::channels_last(self.dtype, self.dims()).is_ok_and(|dense| dense.same_layout(self))
    }

    /// The same shape and strides with another element type.
    pub(crate) fn with_dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }.aligned_to(self.alignment())
    }

    /// The same memory, with axis `order[i]` as axis `i`.
    pub fn permuted(&self, order: &[usize]) -> Result<Self> {
        ensure!(
            order.len() == self.rank() && (0..self.rank()).all(|axis| order.contains(&axis)),
            "{order:?} is not an order of the axes of {self}"
        );
        let mut permuted = *self;
        for (to, &from) in order.iter().enumerate() {
            (permuted.dims[to], permuted.strides[to]) = (self.dims[from], self.strides[from]);
        }
        Ok(permuted)
    }

    /// The same memory, repeated to `dims` by NumPy's rule.
    pub(crate) fn broadcast_to(&self, dims: &[usize]) -> Result<Self> {
        let mut pairs = self.dims().iter().rev().zip(dims.iter().rev());
        ensure!(
            self.rank() <= dims.len() && pairs.all(|(own, dim)| own == dim || *own == 1),
            "the shape {:?} does not broadcast to {dims:?}",
            self.dims()
        );
        ensure!(dims.len() <= MAX_RANK, "the shape has {} axes; the limit is {MAX_RANK}", dims.len());
        let mut strides = [0; MAX_RANK];
        strides[dims.len() - self.rank()..dims.len()].copy_from_slice(self.strides());
        Ok(Self::strided(self.dtype, dims, &strides[..dims.len()])?.aligned_to(self.alignment()))
    }

    /// The same elements in the same logical order as `dims`, if strides can express that without a copy.
    pub(crate) fn reshaped(&self, dims: &[usize]) -> Option<Self> {
        let dense = Self::new(self.dtype, dims).ok().filter(|dense| dense.len() == self.len())?;
        if self.is_empty() {
            return Some(dense);
        }
        let mut old = self.axes().rev().filter(|&(dim, _)| dim > 1);
        let mut strides = vec![0; dims.len()];
        // New axes are split off a contiguous run of old axes. `left` is its remaining length, and `step` its stride.
        let (mut left, mut step) = (1, 0);
        for (axis, &dim) in dims.iter().enumerate().rev() {
            while left % dim != 0 {
                let (old_dim, old_stride) = old.next()?;
                if left == 1 {
                    step = old_stride;
                } else if old_stride != step * left {
                    return None;
                }
                left *= old_dim;
            }
            strides[axis] = step;
            (left, step) = (left / dim, step * dim);
        }
        Some(Self::strided(self.dtype, dims, &strides).ok()?.aligned_to(self.alignment()))
    }

    /// Each element's offset, in elements, with the last logical axis running fastest.
    pub(crate) fn offsets(&self) -> impl ExactSizeIterator<Item = usize> + use<> {
        let (desc, mut index, mut next) = (*self, [0; MAX_RANK], 0);
        (0..self.len()).map(move |_| {
            let offset = next;
            for axis in (0..desc.rank()).rev() {
                index[axis] += 1;
                next += desc.strides[axis];
                if index[axis] < desc.dims[axis] {
                    break;
                }
                next -= index[axis] * desc.strides[axis];
                index[axis] = 0;
            }
            offset
        })
    }
}

/// The axes of a channels-last tensor as they lie in memory, the slowest first.
pub(crate) fn channels_last_order(rank: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..rank).filter(|&axis| axis != 1).chain((rank > 1).then_some(1))
}

/// The shape that two shapes broadcast to, by NumPy's rule.
pub(crate) fn broadcast_dims(a: &[usize], b: &[usize]) -> Result<Vec<usize>> {
    let from_end = |dims: &[usize], back: usize| dims.len().checked_sub(back).map_or(1, |axis| dims[axis]);
    (1..=a.len().max(b.len()))
        .rev()
        .map(|back| match (from_end(a, back), from_end(b, back)) {
            (1, dim) | (dim, 1) => Ok(dim),
            (one, other) if one == other => Ok(one),
            _ => Err(error!(Invalid, "the shapes {a:?} and {b:?} do not broadcast")),
        })
        .collect()
}

impl fmt::Display for TensorDesc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.dims())?;
        if self.is_row_major() {
            Ok(())
        } else if self.is_channels_last() {
            f.write_str(" channels-last")
        } else {
            write!(f, " with strides {:?}", self.strides())
        }
    }
}

impl fmt::Debug for TensorDesc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn image() -> TensorDesc {
        TensorDesc::channels_last(DType::U8, &[2, 3, 4, 5]).unwrap()
    }

    #[test]
    fn channels_last_strides() {
        assert_eq!(image().strides(), [60, 1, 15, 3]);
        assert_eq!(image().memory_order(), [0, 2, 3, 1]);
        assert!(image().is_dense() && !image().is_row_major());
    }

    #[test]
    fn reshapes_are_views_only_where_strides_allow() {
        assert_eq!(image().reshaped(&[2, 3, 20]).unwrap().strides(), [60, 1, 3]);
        assert_eq!(image().reshaped(&[2, 3, 2, 10]).unwrap().strides(), [60, 1, 30, 3]);
        assert_eq!(image().reshaped(&[2, 60]), None);
    }

    #[test]
    fn overlapping_elements_are_not_writable() {
        for strides in [[1, 1], [0, 1], [2, 1]] {
            assert!(!TensorDesc::strided(DType::S8, &[2, 3], &strides).unwrap().is_writable());
        }
        assert!(TensorDesc::strided(DType::S8, &[2, 3], &[8, 2]).unwrap().is_writable());
    }

    #[test]
    fn huge_shapes_are_refused() {
        let error = TensorDesc::new(DType::F32, &[usize::MAX, 0, usize::MAX]).unwrap_err();
        assert!(error.to_string().contains("overflows"), "{error}");
    }
}
