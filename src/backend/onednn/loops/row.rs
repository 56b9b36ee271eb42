//! Sums and other folds of neighbouring floats.

/// This many partial results fill several vectors, which then do not wait for each other.
const PARTIALS: usize = 32;

/// Joins `start` and a function of each element, in any order.
#[inline(always)]
pub(super) fn fold(
    row: &[f32],
    start: f32,
    term: impl Fn(f32) -> f32,
    join: impl Fn(f32, f32) -> f32,
) -> f32 {
    let (chunks, rest) = row.as_chunks::<PARTIALS>();
    let mut partials = [start; PARTIALS];
    for chunk in chunks {
        partials.iter_mut().zip(chunk).for_each(|(partial, &x)| *partial = join(*partial, term(x)));
    }
    // Seeing how they are joined, the compiler would keep each partial in a scalar register.
    let partials = std::hint::black_box(partials);
    let lanes: [f32; 8] = std::array::from_fn(|lane| {
        join(join(partials[lane], partials[lane + 8]), join(partials[lane + 16], partials[lane + 24]))
    });
    let [a, b, c, d]: [f32; 4] = std::array::from_fn(|lane| join(lanes[lane], lanes[lane + 4]));
    join(join(join(a, c), join(b, d)), rest.iter().fold(start, |joined, &x| join(joined, term(x))))
}

#[inline(always)]
pub(super) fn sum(row: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    fold(row, 0.0, term, |a, b| a + b)
}
