//! TMA tensor maps.

use super::driver::call;
use super::{Gpu, Version};
use crate::error::Result;

/// A TMA tensor map over a tensor of bytes. Axes are listed from the fastest.
#[derive(Clone, Debug)]
pub(in crate::backend::cuda) struct TensorMap {
    pub dims: Vec<u64>,
    /// In bytes, for each axis but the first.
    pub strides: Vec<u64>,
    /// The bytes in a row of a tile, which is also the width of its swizzle.
    pub tile_bytes: u32,
    pub tile_rows: u32,
    /// Makes a tile's rows the pixels that windows start at, rather than the rows of a matrix.
    pub im2col: Option<Im2col>,
}

/// The box that window origins move in, as `[x, y]` offsets from the image's first and last pixel.
#[derive(Clone, Copy, Debug)]
pub(in crate::backend::cuda) struct Im2col {
    pub lower_corner: [i32; 2],
    pub upper_corner: [i32; 2],
    pub stride: [u32; 2],
}

/// A `CUtensorMap`.
#[derive(Default)]
#[repr(C, align(128))]
pub(in crate::backend::cuda) struct Encoded(pub [u64; 16]);

impl TensorMap {
    pub fn encode(&self, gpu: &Gpu, address: usize) -> Result<Encoded> {
        const UINT8: u32 = 0;
        const NO_INTERLEAVE: u32 = 0;
        const PROMOTE_TO_128_BYTES: u32 = 2;
        const FILL_WITH_ZEROS: u32 = 0;

        let mut encoded = Encoded::default();
        let (map, rank) = (encoded.0.as_mut_ptr(), self.dims.len() as u32);
        let (dims, strides) = (self.dims.as_ptr(), self.strides.as_ptr());
        let tile = [self.tile_bytes, self.tile_rows, 1, 1, 1];
        // The swizzles of 32, 64 and 128 bytes are numbered 1, 2 and 3.
        let swizzle = (self.tile_bytes / 16).ilog2();
        // SAFETY: each array is as long as the rank asks, which is 4 for images and never more than 5.
        unsafe {
            match self.im2col {
                None => call!(
                    gpu.driver,
                    cuTensorMapEncodeTiled(
                        map,
                        UINT8,
                        rank,
                        address,
                        dims,
                        strides,
                        tile.as_ptr(),
                        [1; 5].as_ptr(),
                        NO_INTERLEAVE,
                        swizzle,
                        PROMOTE_TO_128_BYTES,
                        FILL_WITH_ZEROS,
                    )
                ),
                Some(Im2col { lower_corner, upper_corner, stride: [x, y] }) => call!(
                    gpu.driver,
                    cuTensorMapEncodeIm2col(
                        map,
                        UINT8,
                        rank,
                        address,
                        dims,
                        strides,
                        lower_corner.as_ptr(),
                        upper_corner.as_ptr(),
                        tile[0],
                        tile[1],
                        [1, x, y, 1].as_ptr(),
                        NO_INTERLEAVE,
                        swizzle,
                        PROMOTE_TO_128_BYTES,
                        FILL_WITH_ZEROS,
                    )
                ),
            }?;
        }
        // Drivers up to 13.1 set bit 85 for tensors under 128 KiB too, where it makes loads fault.
        if gpu.driver_version <= Version(13, 1) && self.span_bytes() < 128 << 10 {
            encoded.0[1] &= !(1 << 21);
        }
        Ok(encoded)
    }

    fn span_bytes(&self) -> u64 {
        self.dims[0]
            + self.dims[1..].iter().zip(&self.strides).map(|(dim, stride)| (dim - 1) * stride).sum::<u64>()
    }
}
