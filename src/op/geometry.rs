//! The sliding window of a convolution or a pooling.

use crate::error::{Result, ensure};

/// The limit on every size of a window or its image. It keeps coordinates within 32 bits on every device.
const MAX_EXTENT: usize = 1 << 24;

/// How a kernel slides over an image. Each field is `[height, width]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    /// The taps along each axis.
    pub kernel: [usize; 2],
    /// The pixels between neighbouring windows.
    pub stride: [usize; 2],
    /// The pixels between neighbouring taps; 1 is dense.
    pub dilation: [usize; 2],
    /// Padding at the top and the left.
    pub pad_before: [usize; 2],
    /// Padding at the bottom and the right.
    pub pad_after: [usize; 2],
}

impl Window {
    /// A dense window that moves one pixel at a time, without padding.
    pub const fn new(kernel: [usize; 2]) -> Self {
        Self { kernel, stride: [1; 2], dilation: [1; 2], pad_before: [0; 2], pad_after: [0; 2] }
    }

    /// The number of taps.
    pub(crate) fn taps(&self) -> usize {
        self.kernel[0] * self.kernel[1]
    }

    /// The dilated kernel size along `axis`: the pixels from the first tap to the last. It saturates, so the
    /// sizes need not have been checked.
    pub(crate) fn reach(&self, axis: usize) -> usize {
        self.kernel[axis].saturating_sub(1).saturating_mul(self.dilation[axis]).saturating_add(1)
    }

    pub(crate) fn is_padded(&self) -> bool {
        self.pad_before != [0; 2] || self.pad_after != [0; 2]
    }

    /// The output size without `ceil_mode`: the number of whole windows in the padded image, along each axis.
    pub fn output_size(&self, image: [usize; 2]) -> Result<[usize; 2]> {
        let Self { kernel, stride, dilation, pad_before, pad_after } = *self;
        for (name, sizes) in [("kernel", kernel), ("stride", stride), ("dilation", dilation)] {
            ensure!(!sizes.contains(&0), "the {name} is {sizes:?}; it must be at least 1");
        }
        let largest = [image, kernel, stride, dilation, pad_before, pad_after].concat().into_iter().max();
        ensure!(largest <= Some(MAX_EXTENT), "a size of the image or its window overflows the limit of 2^24");
        let padded = [0, 1].map(|axis| image[axis] + pad_before[axis] + pad_after[axis]);
        let reach = [0, 1].map(|axis| self.reach(axis));
        // A 1-D signal is held as an image of one row. The message leaves that row out.
        let first = usize::from(reach[0] == 1 && padded[0] == 1);
        ensure!(
            reach[0] <= padded[0] && reach[1] <= padded[1],
            "a window of {:?} does not fit in the padded image of {:?}",
            &reach[first..],
            &padded[first..]
        );
        Ok([0, 1].map(|axis| (padded[axis] - reach[axis]) / stride[axis] + 1))
    }
}
