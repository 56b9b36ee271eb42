//! Sums and extremes along one axis. Reductions, poolings and resamplings are a few of these in a row.

use std::ops::Range;
use std::slice;

use super::frame::{Frame, GRAIN, Loop};
use super::lane::Lane;
use super::simd::vectorised;
use crate::op::{Binary, Operand, Reduction};
use crate::tensor::DType;

/// The number of neighbouring results that are accumulated at a time.
const WIDTH: usize = 256;

/// Which positions of the source make up each position of the result.
pub(in super::super) enum Taps {
    /// The result has one position, which covers the whole axis.
    All,
    /// A list for each position.
    Listed(Vec<TapList>),
}

/// Positions of the source, each with its weight, and what their mean is divided by.
pub(in super::super) type TapList = (Vec<(usize, f32)>, usize);

/// Reduces the middle axis of `[outer, length, inner]`. Both tensors are row-major, and `f32` or `s64`.
pub(in super::super) struct Fold {
    pub kind: Reduction,
    pub taps: Taps,
    /// The source and the result.
    pub tensors: [Operand; 2],
}

/// An element type and its accumulator, which is wide enough for a long sum to lose no precision.
trait Total: Lane {
    type Wide: Copy;

    fn start(kind: Reduction) -> Self::Wide;
    fn weighted(self, weight: f32) -> Self::Wide;
    fn join(kind: Reduction, a: Self::Wide, b: Self::Wide) -> Self::Wide;
    fn divided(total: Self::Wide, count: usize) -> Self;
}

impl Total for f32 {
    type Wide = f64;

    fn start(kind: Reduction) -> f64 {
        match kind {
            Reduction::Sum | Reduction::Mean => 0.0,
            Reduction::Max => f64::NEG_INFINITY,
            Reduction::Min => f64::INFINITY,
            Reduction::AbsMax => unreachable!("it is lowered to a maximum"),
        }
    }

    #[inline(always)]
    fn weighted(self, weight: f32) -> f64 {
        (self * weight).into()
    }

    #[inline(always)]
    fn join(kind: Reduction, a: f64, b: f64) -> f64 {
        match kind {
            Reduction::Sum | Reduction::Mean => a + b,
            Reduction::Max if a > b || a.is_nan() => a,
            Reduction::Min if a < b || a.is_nan() => a,
            _ => b,
        }
    }

    #[inline(always)]
    fn divided(total: f64, count: usize) -> f32 {
        total as f32 / count as f32
    }
}

/// Integer problems have neither weights nor means.
impl Total for i64 {
    type Wide = i64;

    fn start(kind: Reduction) -> i64 {
        f32::start(kind) as i64
    }

    #[inline(always)]
    fn weighted(self, _: f32) -> i64 {
        self
    }

    #[inline(always)]
    fn join(kind: Reduction, a: i64, b: i64) -> i64 {
        match kind {
            Reduction::Sum | Reduction::Mean => Binary::Add.apply_integer(a, b),
            Reduction::Max => a.max(b),
            _ => a.min(b),
        }
    }

    #[inline(always)]
    fn divided(total: i64, _: usize) -> i64 {
        total
    }
}

/// Joins `values` into as many of `totals`.
#[inline(always)]
fn accumulate<T: Total>(kind: Reduction, totals: &mut [T::Wide], values: &[T], weight: f32) {
    let pairs = totals.iter_mut().zip(values);
    let join = |kind| {
        move |(total, value): (&mut T::Wide, &T)| *total = T::join(kind, *total, value.weighted(weight))
    };
    // The match is outside the loops so that they vectorise.
    match kind {
        Reduction::Sum | Reduction::Mean => pairs.for_each(join(Reduction::Sum)),
        Reduction::Max => pairs.for_each(join(Reduction::Max)),
        _ => pairs.for_each(join(Reduction::Min)),
    }
}

impl Fold {
    /// Computes a range of the result's elements.
    #[inline(always)]
    fn elements<T: Total>(&self, src: &[T], elements: Range<usize>, dst: &mut [T]) {
        let (kind, [read, written]) = (self.kind, self.tensors.each_ref().map(Operand::dims));
        let (length, positions, inner) = (read[1], written[1], read[2]);
        let mut buffer = [T::start(kind); WIDTH];
        let (mut outer, mut position) =
            (elements.start / inner / positions, elements.start / inner % positions);
        let (mut column, mut rest) = (elements.start % inner, dst);
        while !rest.is_empty() {
            let width = (inner - column).min(WIDTH).min(rest.len());
            let matrix = &src[outer * length * inner..][..length * inner];
            let row = |tap: usize| &matrix[tap * inner + column..][..width];
            buffer[..width].fill(T::start(kind));
            let count = match &self.taps {
                // The reduced axis is contiguous, so a vector holds several partial totals of one result.
                Taps::All if inner == 1 => {
                    let mut partial = [T::start(kind); 16];
                    matrix.chunks(partial.len()).for_each(
                        #[inline(always)]
                        |chunk| accumulate(kind, &mut partial, chunk, 1.0),
                    );
                    buffer[0] = partial.into_iter().fold(buffer[0], |a, b| T::join(kind, a, b));
                    length
                }
                Taps::All => {
                    for tap in 0..length {
                        accumulate(kind, &mut buffer, row(tap), 1.0);
                    }
                    length
                }
                Taps::Listed(lists) => {
                    let (taps, count) = &lists[position];
                    for &(tap, weight) in taps {
                        accumulate(kind, &mut buffer, row(tap), weight);
                    }
                    *count
                }
            };
            let (done, divisor) =
                (rest.split_off_mut(..width), if kind == Reduction::Mean { count } else { 1 });
            done.into_iter()
                .flatten()
                .zip(&buffer)
                .for_each(|(value, total)| *value = T::divided(*total, divisor));
            column += width;
            if column == inner {
                (column, position) = (0, position + 1);
            }
            if position == positions {
                (position, outer) = (0, outer + 1);
            }
        }
    }

    /// # Safety
    /// As for [`Loop::run`], and the elements are `T`s.
    unsafe fn run_on<T: Total>(&self, frame: &Frame<'_>) {
        let [(src, read), (dst, written)] =
            self.tensors.each_ref().map(|each| (frame.address(&each.source), each.desc.len()));
        // SAFETY: the caller vouches for the source. An empty one may have any address.
        let src = if read == 0 { &[] } else { unsafe { slice::from_raw_parts(src as *const T, read) } };
        frame.threads.share(written, GRAIN / read.div_ceil(written).max(1), &|elements| {
            // SAFETY: each range is one thread's.
            let dst =
                unsafe { slice::from_raw_parts_mut((dst as *mut T).add(elements.start), elements.len()) };
            vectorised!(self.elements(src, elements, dst));
        });
    }
}

impl Loop for Fold {
    fn tensors(&self) -> &[Operand] {
        &self.tensors
    }

    unsafe fn run(&self, frame: &Frame<'_>) {
        // SAFETY: the conditions are this function's own.
        unsafe {
            match self.tensors[0].dtype() {
                DType::F32 => self.run_on::<f32>(frame),
                _ => self.run_on::<i64>(frame),
            }
        }
    }
}
