//! Reads an 8-bit image as 16-bit distances from its zero point, so that padding is 0.

use std::arch::x86_64::*;
use std::ops::Range;

use bytemuck::cast;

use crate::op::Window;
use crate::tensor::{DType, TensorDesc};

/// The 16-bit values in a vector.
pub(super) const LANES: usize = 16;

/// An index along the batch, the rows and the columns.
pub(super) type Position = [usize; 3];

/// The positions with these row-major numbers, in images of `height` by `width`.
pub(super) fn positions(
    numbers: Range<usize>,
    [height, width]: [usize; 2],
) -> impl Iterator<Item = Position> {
    let first = [numbers.start / width / height, numbers.start / width % height, numbers.start % width];
    let next = move |&[image, y, x]: &Position| match (y + 1 < height, x + 1 < width) {
        (_, true) => Some([image, y, x + 1]),
        (true, false) => Some([image, y + 1, 0]),
        (false, false) => Some([image + 1, 0, 0]),
    };
    std::iter::successors(Some(first), next).take(numbers.len())
}

/// The same positions, as the first one and the count of those in each row of an image.
pub(super) fn lines(
    numbers: Range<usize>,
    [height, width]: [usize; 2],
) -> impl Iterator<Item = (Position, usize)> {
    (numbers.start / width..numbers.end.div_ceil(width)).map(move |line| {
        let (start, end) = (numbers.start.max(line * width), numbers.end.min((line + 1) * width));
        ([line / height, line % height, start - line * width], end - start)
    })
}

#[derive(Clone, Copy)]
pub(super) struct Image<'a> {
    bytes: &'a [u8],
    size: [usize; 2],
    /// Between images, rows and columns. A pixel's channels are neighbours.
    strides: [usize; 3],
    /// An XOR with this makes a stored value a `u8`.
    flip: u8,
    /// The zero point of that `u8`.
    zero_point: i16,
}

impl<'a> Image<'a> {
    /// `zero_point` is the byte that stores it in the image's type.
    pub fn new(bytes: &'a [u8], desc: &TensorDesc, zero_point: u8) -> Self {
        let (dims, strides, flip) = (desc.dims(), desc.strides(), u8::from(desc.dtype() == DType::S8) << 7);
        let (size, strides) = ([dims[2], dims[3]], [strides[0], strides[2], strides[3]]);
        Self { bytes, size, strides, flip, zero_point: (zero_point ^ flip).into() }
    }

    /// The offset of a pixel, unless it is in the padding. A position before the image has wrapped around.
    #[inline]
    pub fn offset(&self, [image, y, x]: Position) -> Option<usize> {
        (y < self.size[0] && x < self.size[1])
            .then(|| image * self.strides[0] + y * self.strides[1] + x * self.strides[2])
    }

    /// The [`LANES`] values from an offset on. Those past the end of the image mean nothing.
    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn vector(&self, offset: usize) -> __m256i {
        let rest = &self.bytes[offset..];
        self.widen(rest.first_chunk().copied().unwrap_or_else(|| padded(rest)))
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn widen(&self, bytes: [u8; LANES]) -> __m256i {
        let unsigned = _mm_xor_si128(cast(bytes), _mm_set1_epi8(self.flip as i8));
        _mm256_sub_epi16(_mm256_cvtepu8_epi16(unsigned), _mm256_set1_epi16(self.zero_point))
    }

    /// Writes `count` values from an offset on, or zeros. It fills whole vectors, so `row` must have room to spare.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn copy(&self, offset: Option<usize>, count: usize, row: &mut [i16]) {
        let vectors = &mut row.as_chunks_mut::<LANES>().0[..count.div_ceil(LANES)];
        let Some(offset) = offset else { return vectors.fill([0; LANES]) };
        for (index, vector) in vectors.iter_mut().enumerate() {
            *vector = cast(self.vector(offset + index * LANES));
        }
    }

    /// im2col: gives each pixel of the result a row, with these channels under each tap of its window in turn.
    #[target_feature(enable = "avx2")]
    pub fn im2col(
        self,
        window: &Window,
        channels: Range<usize>,
        lines: impl Iterator<Item = (Position, usize)>,
        mut rows: &mut [i16],
        pitch: usize,
    ) {
        let (count, [height, width]) = (channels.len(), window.kernel);
        let [down, across] = [0, 1].map(|axis| window.dilation[axis] * self.strides[1 + axis]);
        // Inside the image, taps that are neighbours in memory are one run.
        let (runs, length) = if across == count { (1, width * count) } else { (width, count) };
        let span = (height - 1) * down + (runs - 1) * across + length.next_multiple_of(LANES);
        assert!(height * width * count + LANES <= pitch);
        let step = window.stride[1] * self.strides[2];
        let along = |axis: usize, at: usize, tap: usize| {
            (at * window.stride[axis] + tap * window.dilation[axis]).wrapping_sub(window.pad_before[axis])
        };
        for ([image, y, x], pixels) in lines {
            let line;
            (line, rows) = rows.split_at_mut(pixels * pitch);
            let offset = |pixel: usize, down, across| {
                Some(self.offset([image, along(0, y, down), along(1, x + pixel, across)])? + channels.start)
            };
            // The offset of a window that has no padding, and whose last vector ends inside the image.
            let inside = |pixel| {
                let first = offset(pixel, height - 1, width - 1).and(offset(pixel, 0, 0));
                first.filter(|first| first + span <= self.bytes.len())
            };
            // Such windows are consecutive.
            let (start, first) =
                (0..pixels).find_map(|pixel| Some((pixel, inside(pixel)?))).unwrap_or((pixels, 0));
            let end = (start..pixels).rfind(|&pixel| inside(pixel).is_some()).map_or(start, |last| last + 1);
            for pixel in (0..start).chain(end..pixels) {
                let row = &mut line[pixel * pitch..][..pitch];
                for tap in 0..height * width {
                    self.copy(offset(pixel, tap / width, tap % width), count, &mut row[tap * count..]);
                }
            }
            // A vector may reach into the next run, which is written after it.
            for y in 0..height {
                for x in 0..runs {
                    let (from, to) = (first + y * down + x * across, (y * runs + x) * length);
                    for at in (0..length.div_ceil(LANES)).map(|vector| vector * LANES) {
                        for pixel in start..end {
                            // SAFETY: `span` covers every vector that is read, and the assertion every one that is written.
                            unsafe {
                                let bytes = self.bytes.as_ptr().add(from + at + (pixel - start) * step);
                                let vector = self.widen(bytes.cast::<[u8; LANES]>().read());
                                _mm256_storeu_si256(
                                    line.as_mut_ptr().add(pixel * pitch + to + at).cast(),
                                    vector,
                                );
                            }
                        }
                    }
                }
            }
        }
    }
}

#[cold]
fn padded(bytes: &[u8]) -> [u8; LANES] {
    std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0))
}
