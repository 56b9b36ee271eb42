//! Loops that take the elements along one axis in order: prefix sums, the top k, and scatters.
//!
//! Their values are row-major, and either `f32` or `s64`.

use std::cmp::Ordering;
use std::slice;

use super::frame::{Frame, GRAIN, Loop};
use crate::error::Result;
use crate::op::{Binary, Operand, Unary, gather_position, sort_order};
use crate::tensor::DType;

/// A row-major tensor as rows along one axis.
#[derive(Clone, Copy)]
struct Rows {
    count: usize,
    length: usize,
    /// The distance between neighbours in a row.
    stride: usize,
}

impl Rows {
    fn new(tensor: &Operand, axis: usize) -> Self {
        let (before, after) = (&tensor.dims()[..axis], &tensor.dims()[axis + 1..]);
        let stride = after.iter().product();
        Self { count: before.iter().product::<usize>() * stride, length: tensor.dims()[axis], stride }
    }

    fn offsets(self, row: usize) -> impl Iterator<Item = usize> {
        let start = row / self.stride * self.length * self.stride + row % self.stride;
        (0..self.length).map(move |at| start + at * self.stride)
    }
}

pub(in super::super) struct CumSum {
    /// The source and the result, of one type.
    pub tensors: [Operand; 2],
    pub axis: usize,
}

impl CumSum {
    /// `add` adds an element to a row's running sum, and gives that sum as an element.
    ///
    /// # Safety
    /// As for [`Loop::run`], and the elements are `T`s.
    unsafe fn scan<T: Copy, Sum: Default>(&self, frame: &Frame<'_>, add: impl Fn(&mut Sum, T) -> T + Sync) {
        let [src, dst] = self.tensors.each_ref().map(|each| frame.address(&each.source));
        let rows = Rows::new(&self.tensors[0], self.axis);
        frame.threads.share(rows.count, GRAIN / rows.length, &|share| {
            for row in share {
                let mut sum = Sum::default();
                for at in rows.offsets(row) {
                    // SAFETY: the caller vouches for both tensors, and each row is one thread's.
                    unsafe { *(dst as *mut T).add(at) = add(&mut sum, *(src as *const T).add(at)) };
                }
            }
        });
    }
}

impl Loop for CumSum {
    fn tensors(&self) -> &[Operand] {
        &self.tensors
    }

    unsafe fn run(&self, frame: &Frame<'_>) {
        // Floats are summed in double precision, so that a long row does not drift.
        let add_float = |sum: &mut f64, x: f32| {
            *sum += f64::from(x);
            *sum as f32
        };
        let add_integer = |sum: &mut i64, x: i64| {
            *sum = sum.wrapping_add(x);
            *sum
        };
        // SAFETY: each arm reads the tensors' own type.
        unsafe {
            match self.tensors[0].dtype() {
                DType::F32 => self.scan(frame, add_float),
                _ => self.scan(frame, add_integer),
            }
        }
    }
}

pub(in super::super) struct TopK {
    /// The source, and the `s64` positions.
    pub tensors: [Operand; 2],
    pub axis: usize,
    pub largest: bool,
}

impl TopK {
    /// Collects the elements that beat the k-th best so far, and drops the worse half whenever there are `2k` of them.
    /// That takes time linear in the row's length, and `k log k` for the last sort.
    ///
    /// # Safety
    /// As for [`Loop::run`], and the source's elements are `T`s.
    unsafe fn select<T: Copy + PartialOrd>(&self, frame: &Frame<'_>) {
        let [src, dst] = self.tensors.each_ref().map(|each| frame.address(&each.source));
        let [rows, results] = self.tensors.each_ref().map(|each| Rows::new(each, self.axis));
        let (order, k) = (|a: &(T, usize), b: &(T, usize)| sort_order(*a, *b, self.largest), results.length);
        frame.threads.share(rows.count, GRAIN / rows.length, &|share| {
            let mut best = Vec::with_capacity(rows.length.min(2 * k));
            for row in share {
                let mut threshold = None;
                for (position, at) in rows.offsets(row).enumerate() {
                    // SAFETY: the caller vouches for the source.
                    let candidate = (unsafe { *(src as *const T).add(at) }, position);
                    if threshold.is_none_or(|threshold| order(&candidate, &threshold) == Ordering::Less) {
                        best.push(candidate);
                        if best.len() == 2 * k {
                            threshold = Some(*best.select_nth_unstable_by(k - 1, order).1);
                            best.truncate(k);
                        }
                    }
                }
                best.sort_unstable_by(order);
                for (at, (_, position)) in results.offsets(row).zip(best.drain(..)) {
                    // SAFETY: the caller vouches for the result, and each row is one thread's.
                    unsafe { *(dst as *mut i64).add(at) = position as i64 };
                }
            }
        });
    }
}

impl Loop for TopK {
    fn tensors(&self) -> &[Operand] {
        &self.tensors
    }

    unsafe fn run(&self, frame: &Frame<'_>) {
        // SAFETY: each arm reads the source's own type.
        unsafe {
            match self.tensors[0].dtype() {
                DType::F32 => self.select::<f32>(frame),
                _ => self.select::<i64>(frame),
            }
        }
    }
}

/// Applies updates to a tensor in place. Unlike a [`Loop`], it can fail.
pub(in super::super) struct Scatter {
    /// The tensor, `s64` indices of any layout, and the updates.
    pub tensors: [Operand; 3],
    pub axis: usize,
    pub combine: Option<Binary>,
    /// The type that floats are rounded to after each update.
    pub rounded_to: DType,
}

impl Scatter {
    /// # Safety
    /// As for [`Loop::run`].
    pub unsafe fn run(&self, frame: &Frame<'_>) -> Result<()> {
        let round = Unary::Narrow(self.rounded_to);
        // SAFETY: each arm reads the tensors' own type.
        unsafe {
            match self.tensors[0].dtype() {
                DType::F32 => {
                    self.apply(frame, |old, new| round.apply(self.combine.map_or(new, |f| f.apply(old, new))))
                }
                _ => self.apply(frame, |old, new| self.combine.map_or(new, |f| f.apply_integer(old, new))),
            }
        }
    }

    /// # Safety
    /// As for [`Loop::run`], and the elements and the updates are `T`s.
    unsafe fn apply<T: Copy>(&self, frame: &Frame<'_>, combine: impl Fn(T, T) -> T) -> Result<()> {
        let [values, indices, updates] = self.tensors.each_ref().map(|each| frame.address(&each.source));
        let [rows, update_rows] = [0, 2].map(|each| Rows::new(&self.tensors[each], self.axis));
        // SAFETY: the caller vouches for the tensors.
        let (values, updates) = unsafe {
            let values = slice::from_raw_parts_mut(values as *mut T, rows.count * rows.length);
            (values, slice::from_raw_parts(updates as *const T, update_rows.count * update_rows.length))
        };
        let mut index_offsets = self.tensors[1].desc.offsets();
        let blocks = values.chunks_mut(rows.length * rows.stride);
        for (values, updates) in blocks.zip(updates.chunks(update_rows.length * rows.stride)) {
            for ((&update, column), offset) in
                updates.iter().zip((0..rows.stride).cycle()).zip(&mut index_offsets)
            {
                // SAFETY: it is the offset of an index.
                let position = gather_position(unsafe { *(indices as *const i64).add(offset) }, rows.length)?;
                let value = &mut values[position * rows.stride + column];
                *value = combine(*value, update);
            }
        }
        Ok(())
    }
}
