//! Intervals, tensors of them, and the check of a device's result against such a tensor.

use std::fmt::Display;

use rayon::prelude::*;

use super::index::{Index, offset};
use crate::error::Result;
use crate::tensor::{DType, Tensor, TensorDesc};

/// The elements that one thread takes at a time.
const CHUNK: usize = 4096;

/// The reference's value for a number, and the bounds within which a device's value must lie.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Interval<T> {
    pub low: T,
    pub center: T,
    pub high: T,
}

impl<T: Copy> Interval<T> {
    pub fn exact(value: T) -> Self {
        Self { low: value, center: value, high: value }
    }

    pub fn map<U>(self, function: impl Fn(T) -> U) -> Interval<U> {
        Interval { low: function(self.low), center: function(self.center), high: function(self.high) }
    }
}

/// An [`Interval`] of stored values for each element of a tensor.
///
/// Bounds of NaN allow only NaN. Bounds of both infinities allow anything, NaN included.
#[derive(Clone, Debug)]
pub(crate) struct IntervalTensor {
    center: Tensor,
    /// The lower and upper bounds, laid out as `center`. `None` if every element must equal its center.
    bounds: Option<[Tensor; 2]>,
}

/// How a result differs from what the numerics allow.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Mismatch(String);

impl IntervalTensor {
    /// Allows only this tensor.
    pub(crate) fn exact(tensor: &Tensor) -> Self {
        Self { center: tensor.clone(), bounds: None }
    }

    /// Builds a row-major tensor in parallel, from each element's little-endian bytes. `Scratch` is per thread.
    pub(super) fn tabulate<Scratch: Default>(
        dtype: DType,
        dims: &[usize],
        element: impl Fn(&mut Scratch, &[usize]) -> Interval<[u8; 8]> + Sync,
    ) -> Result<Self> {
        let (desc, size) = (TensorDesc::new(dtype, dims)?, dtype.size());
        let mut tensors = [Tensor::zeros(desc)?, Tensor::zeros(desc)?, Tensor::zeros(desc)?];
        let chunks = tensors.each_mut().map(|tensor| tensor.bytes_mut().par_chunks_mut(CHUNK * size));
        <(_, _, _)>::from(chunks).into_par_iter().enumerate().for_each(|(chunk, (low, center, high))| {
            let (mut scratch, mut index) = (Scratch::default(), Index::nth(dims, chunk * CHUNK));
            for at in (0..center.len()).step_by(size) {
                let bytes = element(&mut scratch, &index);
                low[at..at + size].copy_from_slice(&bytes.low[..size]);
                center[at..at + size].copy_from_slice(&bytes.center[..size]);
                high[at..at + size].copy_from_slice(&bytes.high[..size]);
                index.advance(dims);
            }
        });
        let [low, center, high] = tensors;
        Ok(Self { center, bounds: (low != high).then_some([low, high]) })
    }

    /// The reference's own result.
    pub(crate) fn center(&self) -> &Tensor {
        &self.center
    }

    /// Applies `view` to the center and the bounds. It must only move elements, as a reshape or a slice does.
    pub(crate) fn rearranged(&self, view: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        let bounds = self.bounds.as_ref().map(|[low, high]| Result::<_>::Ok([view(low)?, view(high)?]));
        Ok(Self { center: view(&self.center)?, bounds: bounds.transpose()? })
    }

    /// Widens probabilities that were rounded to `half`, to allow for a kernel that rounds them before it normalizes.
    ///
    /// The two results are each one rounding from the exact value, and storing a bound may cost a third.
    pub(crate) fn rounded_unnormalized(&self, half: DType) -> Result<Self> {
        let (dtype, rounding) =
            (self.center.dtype(), if half == DType::F16 { 2_f64.powi(-11) } else { 2_f64.powi(-8) });
        let subnormal = if half == DType::F16 { 2_f64.powi(-24) } else { 0.0 };
        Self::tabulate(dtype, self.center.dims(), |(), index| {
            let Interval { low, center, high } = self.at(index, DType::load);
            let [low, high] = [(low, -1.0), (high, 1.0)]
                .map(|(end, sign)| end + sign * (3.0 * rounding * end.abs() + subnormal));
            Interval { low, center, high }.map(|value| {
                let mut bytes = [0; 8];
                dtype.store(value, &mut bytes);
                bytes
            })
        })
    }

    pub(super) fn is_exact(&self) -> bool {
        self.bounds.is_none()
    }

    /// The element at `index`, decoded by `load`. The tensor is broadcast to the index's shape.
    #[inline]
    pub(super) fn at<T: Copy>(&self, index: &[usize], load: impl Fn(DType, &[u8]) -> T) -> Interval<T> {
        let (dtype, start) = (self.center.dtype(), offset(self.center.desc(), index));
        let read = |tensor: &Tensor| load(dtype, &tensor.bytes()[start * dtype.size()..]);
        match &self.bounds {
            None => Interval::exact(read(&self.center)),
            Some([low, high]) => Interval { low: read(low), center: read(&self.center), high: read(high) },
        }
    }

    /// Whether every element of `result`, in any layout, is allowed.
    pub(crate) fn check(&self, result: &Tensor) -> Result<(), Mismatch> {
        let (dtype, dims) = (self.center.dtype(), self.center.dims());
        if result.dtype() != dtype || result.dims() != dims {
            return Err(Mismatch(format!("the result is {}, not {dtype}{dims:?}", result.desc())));
        }
        if !dtype.is_float() {
            return self.compare(result, load_integer, |low, found, high| low <= found && found <= high);
        }
        let load = |dtype: DType, bytes: &[u8]| dtype.load(bytes) as f32;
        self.compare(result, load, |low, found, high| match found.is_nan() {
            true => low.is_nan() || (low, high) == (f32::NEG_INFINITY, f32::INFINITY),
            false => low <= found && found <= high,
        })
    }

    /// Fails if `narrowed`, which is the reference's result in a 16-bit type, is infinite where that result is finite.
    pub(crate) fn check_narrowing(&self, narrowed: &Tensor) -> Result<(), Mismatch> {
        let pairs = self.center.values().zip(narrowed.values()).enumerate();
        let mut overflows = pairs.filter(|(_, (wide, narrow))| wide.is_finite() && narrow.is_infinite());
        let Some((first, (wide, narrow))) = overflows.next() else { return Ok(()) };
        Err(Mismatch(format!(
            "{} of {} elements overflow {}; the first, at {:?}, is {narrow}, not {:?}",
            1 + overflows.count(),
            narrowed.desc().len(),
            narrowed.dtype(),
            &*Index::nth(narrowed.dims(), first),
            wide as f32
        )))
    }

    fn compare<T: Copy + Display>(
        &self,
        result: &Tensor,
        load: impl Fn(DType, &[u8]) -> T + Sync,
        allows: impl Fn(T, T, T) -> bool + Sync,
    ) -> Result<(), Mismatch> {
        let (dims, len, result) = (self.center.dims(), self.center.desc().len(), Self::exact(result));
        let wrong = (0..len.div_ceil(CHUNK)).into_par_iter().flat_map_iter(|chunk| {
            let mut index = Index::nth(dims, chunk * CHUNK);
            let (result, load, allows) = (&result, &load, &allows);
            (chunk * CHUNK..len.min((chunk + 1) * CHUNK)).filter(move |_| {
                let (Interval { low, high, .. }, found) = (self.at(&index, load), result.at(&index, load));
                index.advance(dims);
                !allows(low, found.center, high)
            })
        });
        let summary = wrong.map(|position| (position, 1_usize)).reduce_with(|a, b| (a.0.min(b.0), a.1 + b.1));
        let Some((first, count)) = summary else { return Ok(()) };
        let index = Index::nth(dims, first);
        let (Interval { low, center, high }, found) =
            (self.at(&index, &load), result.at(&index, &load).center);
        Err(Mismatch(format!(
            "{count} of {len} elements are wrong; the first, at {:?}, is {found}, not {center} ({low} to {high})",
            &*index
        )))
    }
}

/// Loads an integer element exactly. Passing through `f64` would round a large `s64`.
#[inline]
pub(super) fn load_integer(dtype: DType, bytes: &[u8]) -> i64 {
    match dtype {
        DType::S64 => bytemuck::pod_read_unaligned(&bytes[..8]),
        _ => dtype.load(bytes) as i64,
    }
}
