//! Copies bytes, and on the way may look each one up in a table of 256.

use super::frame::{BLOCK, Frame, GRAIN, Loop, blocks};
use super::strided::Strided;
use crate::error::Result;
use crate::op::Operand;

/// The bytes that are worked on at a time: as many as a block of floats has.
const BYTES: usize = 4 * BLOCK;

/// The result for each value of a byte, read as `u8`.
pub(in super::super) type Table = [u8; 256];

pub(in super::super) struct ByteMap {
    table: Option<Table>,
    /// The source and the result.
    tensors: [Operand; 2],
    layouts: [Strided; 2],
}

impl ByteMap {
    /// Both tensors have elements of one byte, and `src` broadcasts to `dst`. Without a table it only copies.
    pub fn new(src: &Operand, table: Option<Table>, dst: &Operand) -> Result<Self> {
        let (order, spread) = (dst.desc.memory_order(), src.desc.broadcast_to(dst.dims())?);
        let layouts = [Strided::new(&src.source, &spread, &order), Strided::in_memory_order(dst)];
        Ok(Self { table, tensors: [src.clone(), dst.clone()], layouts })
    }
}

impl Loop for ByteMap {
    fn tensors(&self) -> &[Operand] {
        &self.tensors
    }

    unsafe fn run(&self, frame: &Frame<'_>) {
        let ([src, dst], elements) = (&self.layouts, self.tensors[1].desc.len());
        frame.threads.share(elements.div_ceil(BYTES), 2 * GRAIN / BYTES, &|own| {
            let mut buffer = [0; BYTES];
            for block in blocks(own.start * BYTES..elements.min(own.end * BYTES), BYTES) {
                // SAFETY: each block belongs to one thread, and the caller vouches for the rest.
                unsafe { src.read(frame, block.start, &mut buffer[..block.len()], |byte: u8| byte) };
                if let Some(table) = &self.table {
                    look_up(table, &mut buffer.as_chunks_mut().0[..block.len().div_ceil(64)]);
                }
                // SAFETY: as above.
                unsafe { dst.write(frame, block.start, &buffer[..block.len()], |byte: u8| byte) };
            }
        });
    }
}

/// Replaces each byte with its entry in the table.
fn look_up(table: &Table, vectors: &mut [[u8; 64]]) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the processor has the features of the function that is called.
    unsafe {
        if is_x86_feature_detected!("avx512vbmi") {
            return x86::permute(table, vectors);
        } else if is_x86_feature_detected!("avx2") {
            return x86::shuffle(table, vectors);
        }
    }
    vectors.as_flattened_mut().iter_mut().for_each(|byte| *byte = table[usize::from(*byte)]);
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::Table;

    /// A permutation picks among 128 entries, so the top bit chooses between two of them.
    #[target_feature(enable = "avx512vbmi")]
    pub(super) fn permute(table: &Table, vectors: &mut [[u8; 64]]) {
        // SAFETY: any bytes are a valid vector, and any vector is valid bytes.
        unsafe {
            let [a, b, c, d] = transmute::<Table, [__m512i; 4]>(*table);
            for vector in vectors {
                let bytes = transmute::<[u8; 64], __m512i>(*vector);
                let (low, high) =
                    (_mm512_permutex2var_epi8(a, bytes, b), _mm512_permutex2var_epi8(c, bytes, d));
                *vector = transmute::<__m512i, [u8; 64]>(_mm512_mask_blend_epi8(
                    _mm512_movepi8_mask(bytes),
                    low,
                    high,
                ));
            }
        }
    }

    /// A shuffle picks among 16 entries, and gives 0 for a negative index. Subtracting 16 after each one makes a byte
    /// meet every row of its half of the table up to its own. Each row is stored as its XOR with the one before, so the
    /// XOR of those results is the entry.
    #[target_feature(enable = "avx2")]
    pub(super) fn shuffle(table: &Table, vectors: &mut [[u8; 64]]) {
        let difference = |at: usize| table[at] ^ if at % 128 < 16 { 0 } else { table[at - 16] };
        let rows: [[__m128i; 8]; 2] = bytemuck::cast::<Table, _>(std::array::from_fn(difference));
        for vector in vectors.as_flattened_mut().as_chunks_mut::<32>().0 {
            let bytes: __m256i = bytemuck::cast(*vector);
            let mut indices = _mm256_and_si256(bytes, _mm256_set1_epi8(0x7f));
            let mut halves = [_mm256_setzero_si256(); 2];
            for row in 0..8 {
                for (half, rows) in halves.iter_mut().zip(&rows) {
                    let entries = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(rows[row]), indices);
                    *half = _mm256_xor_si256(*half, entries);
                }
                indices = _mm256_sub_epi8(indices, _mm256_set1_epi8(16));
            }
            *vector = bytemuck::cast(_mm256_blendv_epi8(halves[0], halves[1], bytes));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_finds_its_entry() {
        let mut table: Table = std::array::from_fn(|at| at as u8);
        fastrand::Rng::with_seed(1).shuffle(&mut table);
        let check = |look_up: &dyn Fn(&Table, &mut [[u8; 64]])| {
            let mut bytes: Table = std::array::from_fn(|at| at as u8);
            look_up(&table, bytes.as_chunks_mut().0);
            assert_eq!(bytes, table);
        };
        check(&look_up);
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has AVX2.
            check(&|table, vectors| unsafe { x86::shuffle(table, vectors) });
        }
    }
}
