//! Quantized weights as the loops read them. Where a model's layout allows, they share its memory.

/// `[K, N]` weights whose columns are contiguous.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    pub bits: usize,
    pub depth: usize,
    /// The logarithm of the weights in a block, which may be far more than a column has.
    pub block_shift: u32,
    pub bytes: &'a [u8],
    /// The bytes from one column to the next.
    pub pitch: usize,
    /// The bits to flip in each 32, so that signed weights become unsigned.
    pub sign_bits: u32,
    /// The scales in a column.
    pub blocks: usize,
    /// `[N, blocks]`.
    pub scales: &'a [f32],
    pub zero_points: ZeroPoints<'a>,
}

/// The zero points of the unsigned weights.
#[derive(Clone, Copy)]
pub(super) enum ZeroPoints<'a> {
    Fixed(f32),
    /// `[N, blocks]`.
    PerBlock(&'a [f32]),
}

impl Matrix<'_> {
    /// The eight words of column `n` from this byte on, as unsigned weights. Those past the column's end may have any value.
    #[inline(always)]
    pub fn words(&self, n: usize, byte: usize) -> [u32; 8] {
        let bytes: [u8; 32] = padded(self.bytes.get(n * self.pitch + byte..).unwrap_or(&[]));
        bytemuck::cast::<_, [u32; 8]>(bytes).map(|word| u32::from_le(word) ^ self.sign_bits)
    }
}

/// The first `N` elements, with zeros in place of those that are missing.
#[inline(always)]
pub(super) fn padded<T: Copy + Default, const N: usize>(elements: &[T]) -> [T; N] {
    elements
        .first_chunk()
        .copied()
        .unwrap_or_else(|| std::array::from_fn(|at| elements.get(at).copied().unwrap_or_default()))
}
