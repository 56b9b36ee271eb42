//! The source as TMA sees it.

use crate::backend::cuda::program::{Im2col, TensorMap};
use crate::backend::cuda::templates::factor::Factor;
use crate::error::{Result, error};
use crate::op::Window;

/// TMA's limits for im2col tensors of four axes.
const MAX_STRIDE: usize = 8;
const MAX_CORNER: usize = 127;
pub(super) const ALIGNMENT: usize = 16;

/// Images with the channels last. A matrix is a batch of one-pixel images.
pub(in crate::backend::cuda::templates) struct Source {
    pub batch: usize,
    pub image: [usize; 2],
    pub channels: usize,
    pub window: Window,
    pub result: [usize; 2],
    /// In bytes, between pixels, rows and images.
    strides: [usize; 3],
}

impl Source {
    pub fn of(factor: &Factor) -> Result<Self> {
        let src = &factor.desc;
        let (images, window) = match factor.window {
            Some(window) => (src.permuted(&[0, 2, 3, 1])?, window),
            None => (*src, Window::new([1, 1])),
        };
        let channels = images.dims()[images.rank() - 1];
        let is_pointwise = window.taps() == 1 && window.stride == [1, 1] && !window.is_padded();
        let matrix =
            images.reshaped(&[images.len() / channels.max(1), 1, 1, channels]).filter(|_| is_pointwise);
        let images = matrix.or(factor.window.map(|_| images));
        let images = images.ok_or_else(|| error!(Unsupported, "the source's rows are not evenly spaced"))?;

        // An axis of length 1 has no stride of its own, but TMA needs one.
        let (mut strides, mut span) = ([0; 3], channels);
        for (stride, (dim, own)) in strides.iter_mut().zip(images.axes().rev().skip(1)) {
            *stride = if dim > 1 { own } else { span.next_multiple_of(ALIGNMENT) };
            if *stride < span || *stride % ALIGNMENT != 0 || *stride >= 1 << 40 {
                span = 0;
                break;
            }
            span = *stride * dim;
        }
        if span == 0 || images.strides()[3] != 1 || src.alignment() < ALIGNMENT {
            return Err(error!(
                Unsupported,
                "the source is not made of rows of channels aligned to 16 bytes"
            ));
        }
        let sizes = [window.pad_before, window.pad_after, [0, 1].map(|axis| window.reach(axis) - 1)];
        if window.stride.iter().any(|&stride| stride > MAX_STRIDE)
            || sizes.concat().iter().any(|&n| n > MAX_CORNER)
        {
            return Err(error!(
                Unsupported,
                "the stride is over {MAX_STRIDE}, the padding over {MAX_CORNER}, or the window over 128"
            ));
        }
        let (batch, image) = (images.dims()[0], [images.dims()[1], images.dims()[2]]);
        Ok(Self { batch, image, channels, window, result: window.output_size(image)?, strides })
    }

    pub(super) fn is_matrix(&self) -> bool {
        self.image == [1, 1] && self.window.taps() == 1 && !self.window.is_padded()
    }

    /// Whether every tap can read one patch, at a fixed distance from the first tap.
    pub(super) fn allows_patches(&self) -> bool {
        self.window.stride == [1, 1] && self.window.taps() > 1
    }

    /// The grid of positions in an image. With patches, neighbouring rows and images share their padding.
    pub(super) fn pitch(&self, patch: bool) -> [usize; 2] {
        let Window { pad_before, pad_after, .. } = self.window;
        let padded =
            |axis: usize| self.result[axis].max(self.image[axis] + pad_before[axis].max(pad_after[axis]));
        if patch { [padded(0), padded(1)] } else { self.result }
    }

    pub(super) fn positions(&self, patch: bool) -> usize {
        self.batch * self.pitch(patch).iter().product::<usize>()
    }

    /// The positions that a patch has beyond its tile's.
    pub(super) fn halo(&self) -> usize {
        (self.window.reach(0) - 1) * self.pitch(true)[1] + self.window.reach(1) - 1
    }

    /// How many windows at the start, and how many more at the end of an axis, reach into the padding.
    pub(super) fn border_windows(&self, axis: usize) -> (usize, usize) {
        let (window, last) = (&self.window, self.result[axis] - 1);
        let head = window.pad_before[axis].div_ceil(window.stride[axis]).min(last);
        let end = last * window.stride[axis] + window.reach(axis);
        let overhang = end.saturating_sub(window.pad_before[axis] + self.image[axis]);
        (head, overhang.div_ceil(window.stride[axis]).min(last - head))
    }

    /// For each kind of border, in the order of `Pixel::border`, which taps meet a real pixel.
    pub(super) fn borders(&self) -> Vec<Vec<bool>> {
        let [rows, columns] = [0, 1].map(|axis| {
            let ((head, tail), window) = (self.border_windows(axis), &self.window);
            let real = window.pad_before[axis]..window.pad_before[axis] + self.image[axis];
            let taps = |at: usize| {
                let meets = |tap| real.contains(&(at * window.stride[axis] + tap * window.dilation[axis]));
                (0..window.kernel[axis]).map(meets).collect::<Vec<_>>()
            };
            (0..=head).chain(self.result[axis] - tail..self.result[axis]).map(taps).collect::<Vec<_>>()
        });
        let both = |row: &[bool], column: &[bool]| {
            row.iter().flat_map(|y| column.iter().map(move |x| y & x)).collect()
        };
        rows.iter().flat_map(|row| columns.iter().map(|column| both(row, column))).collect()
    }

    pub fn tensor_map(&self, tile_bytes: usize, tile_rows: usize, patch: bool) -> TensorMap {
        let (window, pitch) = (&self.window, self.pitch(patch));
        let last_origin =
            |axis: usize| ((pitch[axis] - 1) * window.stride[axis]) as i32 - window.pad_before[axis] as i32;
        let im2col = Im2col {
            lower_corner: [1, 0].map(|axis| -(window.pad_before[axis] as i32)),
            upper_corner: [1, 0].map(|axis| match patch {
                true => last_origin(axis) - (self.image[axis] as i32 - 1),
                false => window.pad_after[axis] as i32 - (window.reach(axis) as i32 - 1),
            }),
            stride: [1, 0].map(|axis| window.stride[axis] as u32),
        };
        let (dims, strides, im2col) = match self.is_matrix() {
            true => (vec![self.channels, self.batch], &self.strides[2..], None),
            false => (
                vec![self.channels, self.image[1], self.image[0], self.batch],
                &self.strides[..],
                Some(im2col),
            ),
        };
        let wide = |sizes: &[usize]| sizes.iter().map(|&size| size as u64).collect();
        TensorMap {
            dims: wide(&dims),
            strides: wide(strides),
            tile_bytes: tile_bytes as u32,
            tile_rows: tile_rows as u32,
            im2col,
        }
    }
}
