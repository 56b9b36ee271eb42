//! Owned device memory, and borrowed views of any memory.

use std::fmt;
use std::marker::PhantomData;

use super::{Allocation, DevicePtr, Location};
use crate::error::{Result, ensure};
use crate::tensor::{DType, Element, Tensor, TensorDesc};

/// A tensor in a device's memory. Dropping it waits for the work queued on it.
pub struct Buffer {
    desc: TensorDesc,
    location: Location,
    memory: Box<dyn Allocation>,
}

/// A tensor that a run reads.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    pub(super) desc: TensorDesc,
    pub(super) location: Location,
    pub(super) start: DevicePtr,
    /// Whether it was given as a GPU pointer that the CUDA driver does not know. Only a capture can use it.
    pub(super) is_unregistered: bool,
    /// Whether it is borrowed exclusively, so that a problem may append to it.
    pub(super) may_append: bool,
    borrow: PhantomData<&'a [u8]>,
}

/// A tensor that a run writes. It is exclusive, so safe code cannot make it overlap an input.
#[derive(Debug)]
pub struct ViewMut<'a>(pub(super) View<'a>);

/// The parts of a view that may still be read while other parts are borrowed for writing.
pub(crate) struct Remainder<'a> {
    whole: View<'a>,
    written: Vec<View<'a>>,
}

impl Buffer {
    pub(super) fn new(desc: TensorDesc, location: Location, memory: Box<dyn Allocation>) -> Self {
        Self { desc, location, memory }
    }

    /// The type, shape and layout.
    pub fn desc(&self) -> &TensorDesc {
        &self.desc
    }

    /// Borrows it for reading.
    pub fn view(&self) -> View<'_> {
        View::at(self.location, self.memory.start(), self.desc)
    }

    /// Borrows it for writing.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut(self.view())
    }

    /// Borrows it as an input that a run may also append to.
    pub(crate) fn view_to_append(&mut self) -> View<'_> {
        View { may_append: true, ..self.view() }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} in {} memory)", self.desc, self.location)
    }
}

impl Tensor {
    /// Borrows it for reading by the CPU or the reference device.
    pub fn view(&self) -> View<'_> {
        View::at(Location::Host, DevicePtr::flat(self.bytes().as_ptr() as usize), *self.desc())
    }

    /// Borrows it for writing by the CPU or the reference device.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut(View::at(
            Location::Host,
            DevicePtr::flat(self.bytes_mut().as_mut_ptr() as usize),
            *self.desc(),
        ))
    }
}

impl<'a> View<'a> {
    pub(super) fn at(location: Location, start: DevicePtr, desc: TensorDesc) -> Self {
        Self { desc, location, start, is_unregistered: false, may_append: false, borrow: PhantomData }
    }

    fn of_elements<T: Element>(start: *const T, len: usize, desc: TensorDesc) -> Result<Self> {
        let stored = if desc.dtype() == DType::Bool { DType::U8 } else { desc.dtype() };
        ensure!(stored == T::DTYPE, "the slice holds {}, not {}", T::DTYPE, desc.dtype());
        ensure!(desc.span_bytes() <= len * size_of::<T>(), "{desc} does not fit in {len} elements");
        Ok(Self::at(Location::Host, DevicePtr::flat(start as usize), desc))
    }

    /// Host memory, for the CPU or the reference device.
    pub fn from_slice<T: Element>(elements: &'a [T], desc: TensorDesc) -> Result<Self> {
        Self::of_elements(elements.as_ptr(), elements.len(), desc)
    }

    /// The address of the first element, on the view's device.
    pub fn as_ptr(&self) -> *const u8 {
        self.start.address() as *const u8
    }

    /// The type, shape and layout.
    pub fn desc(&self) -> &TensorDesc {
        &self.desc
    }

    /// The tensor that `desc` describes, `offset` bytes into this view's memory.
    pub fn part(self, offset: usize, desc: TensorDesc) -> Result<Self> {
        // The gaps of a strided view may belong to someone else.
        ensure!(self.desc.is_dense(), "{} has gaps, so it cannot be read as another tensor", self.desc);
        ensure!(
            offset.saturating_add(desc.span_bytes()) <= self.desc.span_bytes(),
            "{desc} at byte {offset} does not fit in {}",
            self.desc
        );
        Ok(Self { desc, start: self.start + offset, ..self })
    }

    /// Whether the two may share a byte. Slices that interleave, as the parts of a concat along the channels do, share none.
    pub(crate) fn overlaps(&self, other: &View<'_>) -> bool {
        let (own, theirs) = (self.span(), other.span());
        // Two tensors interleave if, modulo some stride, each stays within a range of bytes that the other is outside of.
        let interleave = |period: usize| {
            let distance = (theirs.start.offset % period + period - own.start.offset % period) % period;
            width_modulo(&self.desc, period) <= distance
                && distance + width_modulo(&other.desc, period) <= period
        };
        let mut periods =
            byte_strides(&self.desc).chain(byte_strides(&other.desc)).filter(|&stride| stride > 0);
        own.overlaps(&theirs) && !periods.any(interleave)
    }

    pub(super) fn span(&self) -> Span {
        Span { start: self.start, end: self.start + self.desc.span_bytes() }
    }
}

fn byte_strides(desc: &TensorDesc) -> impl Iterator<Item = usize> {
    desc.strides().iter().map(|stride| stride * desc.dtype().size())
}

/// The span of a tensor that is not empty, leaving out the axes whose strides are multiples of `period` bytes.
fn width_modulo(desc: &TensorDesc, period: usize) -> usize {
    let axes =
        desc.dims().iter().zip(byte_strides(desc)).filter(|(_, stride)| !stride.is_multiple_of(period));
    axes.map(|(dim, stride)| (dim - 1) * stride).sum::<usize>() + desc.dtype().size()
}

/// The bytes from a tensor's first element to the end of its last.
pub(super) struct Span {
    start: DevicePtr,
    end: DevicePtr,
}

impl Span {
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        self.start.max(other.start) < self.end.min(other.end)
    }
}

/// Refuses written views that overlap any other, as views of raw pointers can.
pub(crate) fn check_apart(
    inputs: &[View<'_>],
    outputs: &[ViewMut<'_>],
    workspace: &ViewMut<'_>,
) -> Result<()> {
    // Views are numbered in the order of the arguments.
    let name = |number: usize| match number.checked_sub(inputs.len()) {
        None => format!("input {number}"),
        Some(output) if output < outputs.len() => format!("output {output}"),
        Some(_) => "the workspace".into(),
    };
    let views = inputs.iter().chain(outputs.iter().chain([workspace]).map(|view| &view.0));
    let mut spans: Vec<_> =
        views.map(View::span).enumerate().filter(|(_, span)| span.start < span.end).collect();
    spans.sort_unstable_by_key(|(_, span)| span.start);
    // A sweep in order of address. We track the furthest end so far, with its view's number, once among all views and
    // once among the written ones.
    let (mut any, mut written) = ((DevicePtr::flat(0), 0), (DevicePtr::flat(0), 0));
    for (number, span) in spans {
        let is_written = number >= inputs.len();
        let (end, other) = if is_written { any } else { written };
        ensure!(end <= span.start, "{} overlaps {}", name(number.min(other)), name(number.max(other)));
        any = any.max((span.end, number));
        if is_written {
            written = (span.end, number);
        }
    }
    Ok(())
}

impl<'a> ViewMut<'a> {
    /// Host memory, for the CPU or the reference device.
    pub fn from_slice<T: Element>(elements: &'a mut [T], desc: TensorDesc) -> Result<Self> {
        View::of_elements(elements.as_mut_ptr(), elements.len(), desc).map(Self)
    }

    /// The address of the first element, on the view's device.
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.0.start.address() as *mut u8
    }

    /// The type, shape and layout.
    pub fn desc(&self) -> &TensorDesc {
        &self.0.desc
    }

    /// Lends the view to one call, and keeps it.
    pub fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut(self.0)
    }

    /// Lends the view for reading.
    pub fn view(&self) -> View<'_> {
        self.0
    }

    /// The tensor that `desc` describes, `offset` bytes into this view's memory.
    pub fn part(self, offset: usize, desc: TensorDesc) -> Result<Self> {
        self.0.part(offset, desc).map(Self)
    }

    /// Splits it into two views of bytes, at the offset `middle`.
    pub(crate) fn split_at(self, middle: usize) -> Result<(Self, Self)> {
        let bytes = |offset, len| self.0.part(offset, TensorDesc::new(DType::U8, &[len])?).map(Self);
        Ok((bytes(0, middle)?, bytes(middle, self.0.desc.span_bytes() - middle)?))
    }

    /// Starts to divide it among the tensors of one step. Nothing is borrowed for writing yet.
    pub(crate) fn divide(self) -> Remainder<'a> {
        Remainder { whole: self.0, written: Vec::new() }
    }
}

impl<'a> Remainder<'a> {
    /// Borrows a part for writing.
    pub(crate) fn take(&mut self, offset: usize, desc: TensorDesc) -> Result<ViewMut<'a>> {
        let part = View { start: self.part(offset, desc)?.start, desc, ..self.whole };
        self.written.push(part);
        Ok(ViewMut(part))
    }

    /// Borrows a part for reading.
    pub(crate) fn part(&self, offset: usize, desc: TensorDesc) -> Result<View<'_>> {
        let part = self.whole.part(offset, desc)?;
        ensure!(
            !self.written.iter().any(|written| part.overlaps(written)),
            "{desc} at byte {offset} overlaps the part being written"
        );
        Ok(part)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn view(start: usize, dims: &[usize], strides: &[usize]) -> View<'static> {
        View::at(
            Location::Host,
            DevicePtr::flat(start),
            TensorDesc::strided(DType::F16, dims, strides).unwrap(),
        )
    }

    #[test]
    fn neighbouring_slices_do_not_overlap() {
        let channels = |start: usize, len| view(2 * start, &[2, len, 5], &[60, 1, 12]);
        assert!(!channels(0, 4).overlaps(&channels(4, 8)) && !channels(9, 3).overlaps(&channels(0, 9)));
        assert!(channels(0, 5).overlaps(&channels(4, 8)));
    }

    #[test]
    fn views_that_share_a_byte_overlap() {
        let mut random = fastrand::Rng::with_seed(1);
        let bytes = |view: &View<'_>| {
            let starts = view.desc.offsets().map(|offset| view.start.offset + 2 * offset);
            starts.flat_map(|start| [start, start + 1]).collect::<HashSet<_>>()
        };
        for _ in 0..5000 {
            let [a, b] = [(); 2].map(|()| {
                let dims = [(); 2].map(|()| random.usize(1..4));
                view(random.usize(..12), &dims, &[3 * random.usize(..4), random.usize(..3)])
            });
            assert!(a.overlaps(&b) || bytes(&a).is_disjoint(&bytes(&b)), "{a:?} and {b:?}");
        }
    }
}
