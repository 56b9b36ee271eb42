//! Owned device memory, and borrowed views of any memory.

use std::fmt;
use std::marker::PhantomData;

use super::{Allocation, Device, DevicePtr, Location};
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
    borrow: PhantomData<&'a [u8]>,
}

/// A tensor that a run writes. It is exclusive, so safe code cannot make it overlap an input.
#[derive(Debug)]
pub struct ViewMut<'a>(pub(super) View<'a>);

/// What is left to read of a view while a part of it is written.
pub(crate) struct Remainder<'a> {
    whole: View<'a>,
    written: Vec<Span>,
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
    fn at(location: Location, start: DevicePtr, desc: TensorDesc) -> Self {
        Self { desc, location, start, borrow: PhantomData }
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

    /// Memory that the caller owns on `device`. A null pointer is refused, and once a CUDA device is open, so is
    /// one that the driver knows to be on another device.
    ///
    /// # Safety
    /// `start` points to `desc.span_bytes()` bytes that stay valid, and that nothing else writes, until the work
    /// queued on them is done.
    pub unsafe fn from_raw(device: &Device, start: *const u8, desc: TensorDesc) -> Result<Self> {
        device.location().check_address(start as usize, &desc)?;
        Ok(Self::at(device.location(), DevicePtr::flat(start as usize), desc))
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

    pub(super) fn span(&self) -> Span {
        Span { start: self.start, end: self.start + self.desc.span_bytes() }
    }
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
    // The furthest end so far and its view's number, among all views and among the written ones.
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

    /// Memory that the caller owns on `device`, checked as by [`View::from_raw`].
    ///
    /// # Safety
    /// `start` points to `desc.span_bytes()` bytes that stay valid, and that nothing else reads or writes, until
    /// the work queued on them is done.
    pub unsafe fn from_raw(device: &Device, start: *mut u8, desc: TensorDesc) -> Result<Self> {
        // SAFETY: this function's conditions are stronger.
        unsafe { View::from_raw(device, start, desc) }.map(Self)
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

    /// The bytes before `middle`, and those from there on.
    pub(crate) fn split_at(self, middle: usize) -> Result<(Self, Self)> {
        let bytes = |offset, len| self.0.part(offset, TensorDesc::new(DType::U8, &[len])?).map(Self);
        Ok((bytes(0, middle)?, bytes(middle, self.0.desc.span_bytes() - middle)?))
    }

    /// All of it to read, for a step that writes elsewhere.
    pub(crate) fn unwritten(self) -> Remainder<'a> {
        Remainder { whole: self.0, written: Vec::new() }
    }

    /// A part to write, and the rest to read: how one arena serves every tensor of a step.
    pub(crate) fn split(self, offset: usize, desc: TensorDesc) -> Result<(Self, Remainder<'a>)> {
        let mut rest = self.unwritten();
        Ok((rest.take(offset, desc)?, rest))
    }
}

impl<'a> Remainder<'a> {
    /// Another part to write.
    pub(crate) fn take(&mut self, offset: usize, desc: TensorDesc) -> Result<ViewMut<'a>> {
        let part = View { start: self.part(offset, desc)?.start, desc, ..self.whole };
        self.written.push(part.span());
        Ok(ViewMut(part))
    }

    pub(crate) fn part(&self, offset: usize, desc: TensorDesc) -> Result<View<'_>> {
        let part = self.whole.part(offset, desc)?;
        ensure!(
            !self.written.iter().any(|written| part.span().overlaps(written)),
            "{desc} at byte {offset} overlaps the part being written"
        );
        Ok(part)
    }
}
