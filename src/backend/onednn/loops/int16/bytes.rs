//! Stores a layer's sums straight into an 8-bit result, when there is no chain between them.

use std::arch::x86_64::*;
use std::ptr;

use bytemuck::cast;

use super::super::quantize::Packer;
use super::dequantizer::Dequantizer;
use super::gemm::{Accumulators, COLUMNS};
use crate::codegen::{Chain, Value};
use crate::op::Source;

pub(super) struct ByteStore {
    pub dst: Source,
    /// The bytes from one pixel to the next.
    pub pitch: usize,
    inverse_scale: f32,
    packer: Packer,
}

impl ByteStore {
    /// There is one if the chain only quantizes, and `order` makes the result evenly spaced rows of `outputs` bytes.
    pub fn new(chain: &Chain, dst: &Source, order: &[usize], outputs: usize) -> Option<Self> {
        let (dtype, quant) = (chain.dst.dtype(), chain.dst_quant);
        let only_quantizes = chain.instructions.is_empty() && chain.result == Value::Computed(0);
        let rows = chain.dst.permuted(order).ok()?.reshaped(&[chain.dst.len() / outputs, outputs])?;
        (only_quantizes && dtype.is_int8() && rows.strides()[1] == 1).then(|| Self {
            dst: dst.clone(),
            pitch: rows.strides()[0],
            inverse_scale: 1.0 / quant.scale,
            packer: Packer::new(dtype, quant.zero_point as u8),
        })
    }

    /// Stores one panel's channels of some pixels.
    ///
    /// # Safety
    /// `first` is the address of the first of them in the result, and no other thread uses them.
    #[target_feature(enable = "avx2")]
    pub unsafe fn store(&self, dequantizer: &Dequantizer, rows: &[Accumulators], first: *mut u8) {
        let (&Self { pitch, packer, .. }, dequantizer) = (self, *dequantizer);
        let inverse = _mm256_set1_ps(self.inverse_scale);
        let steps = |sums: &Accumulators| {
            let [low, high] = dequantizer.real(sums);
            [_mm256_mul_ps(low, inverse), _mm256_mul_ps(high, inverse)]
        };
        // SAFETY: the conditions are this function's own.
        let write = |row: usize, bytes: [u8; COLUMNS]| unsafe {
            // A copy of a constant length is a plain store.
            match dequantizer.count {
                COLUMNS => first.add(row * pitch).cast::<[u8; COLUMNS]>().write(bytes),
                8 => first.add(row * pitch).cast::<[u8; 8]>().write(cast::<_, [[u8; 8]; 2]>(bytes)[0]),
                count => ptr::copy_nonoverlapping(bytes.as_ptr(), first.add(row * pitch), count),
            }
        };
        // Two pixels fill a vector. The last of an odd number is both of them.
        for upper in (0..rows.len()).step_by(2) {
            let lower = (upper + 1).min(rows.len() - 1);
            let bytes: [_; 2] = cast(packer.pack(cast([steps(&rows[upper]), steps(&rows[lower])])));
            write(upper, bytes[0]);
            write(lower, bytes[1]);
        }
    }
}
