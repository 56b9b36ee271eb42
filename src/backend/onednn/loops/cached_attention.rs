//! One token's attention over a cache. Threads divide the keys, and the heads of a group share each block of them.

use std::ops::Range;
use std::slice;
use std::sync::OnceLock;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::frame::{Frame, GRAIN, blocks};
use super::math::{exp, tanh};
use super::simd::{fold, sum, vectorised};
use crate::error::Result;
use crate::op::{self, Operand};
use crate::tensor::DType;

/// The keys of a block, which stays in the L1 cache while each head of the group reads it.
const KEYS: usize = 32;

pub(in super::super) struct CachedAttention {
    pub op: op::CachedAttention,
    /// The operands, and last the result.
    pub tensors: Vec<Operand>,
}

/// One head's softmax over some of the keys, before it is normalized.
struct Partial {
    peak: f32,
    total: f32,
    sums: Vec<f32>,
}

impl Partial {
    fn new(size: usize) -> Self {
        Self { peak: f32::MIN, total: 0.0, sums: vec![0.0; size] }
    }

    /// Rescales it for a peak of at least this.
    #[inline(always)]
    fn raise(&mut self, peak: f32) {
        if peak > self.peak {
            let factor = exp(self.peak - peak);
            self.sums.iter_mut().for_each(|sum| *sum *= factor);
            (self.peak, self.total) = (peak, self.total * factor);
        }
    }

    fn merge(&mut self, other: &Self) {
        self.raise(other.peak);
        let factor = exp(other.peak - self.peak);
        self.total += other.total * factor;
        self.sums.iter_mut().zip(&other.sums).for_each(|(sum, other)| *sum += other * factor);
    }

    /// Takes in at most [`KEYS`] rows of keys and values.
    #[inline(always)]
    fn attend(&mut self, op: &op::CachedAttention, query: &[f32], keys: &[f32], values: &[f32]) {
        let size = query.len();
        let mut products = [[0.0; 8]; KEYS];
        for (lanes, key) in products.iter_mut().zip(keys.chunks_exact(size)) {
            let pairs = query.as_chunks::<8>().0.iter().zip(key.as_chunks::<8>().0);
            *lanes = pairs.fold([0.0; 8], |sums, (q, k)| std::array::from_fn(|at| sums[at] + q[at] * k[at]));
        }
        // If the compiler could see how the lanes are added up, it would keep each in a scalar register.
        let mut scores = [0.0; KEYS];
        for (score, [a, b, c, d, e, f, g, h]) in scores.iter_mut().zip(std::hint::black_box(&products)) {
            *score = (((a + b) + (c + d)) + ((e + f) + (g + h))) * op.scale;
        }
        let weights = &mut scores[..keys.len() / size];
        if let Some(cap) = op.softcap {
            weights.iter_mut().for_each(|score| *score = tanh(*score / cap) * cap);
        }
        self.raise(fold(weights, f32::MIN, |x| x, |a, b| if b > a { b } else { a }));
        for weight in &mut *weights {
            *weight = exp(*weight - self.peak);
        }
        self.total += sum(weights, |x| x);
        let wide = size - size % 32;
        add_weighted::<32>(&mut self.sums, 0..wide, weights, values);
        add_weighted::<8>(&mut self.sums, wide..size, weights, values);
    }
}

/// Adds the weighted rows to some features of `sums`, of which `WIDTH` at a time stay in registers.
#[inline(always)]
fn add_weighted<const WIDTH: usize>(sums: &mut [f32], features: Range<usize>, weights: &[f32], rows: &[f32]) {
    let size = sums.len();
    for start in features.step_by(WIDTH) {
        let mut added = [0.0; WIDTH];
        for (weight, row) in weights.iter().zip(rows.chunks_exact(size)) {
            added.iter_mut().zip(&row[start..start + WIDTH]).for_each(|(sum, x)| *sum += weight * x);
        }
        sums[start..start + WIDTH].iter_mut().zip(added).for_each(|(sum, x)| *sum += x);
    }
}

/// Stored floats as `f32`. Those that need converting go through `buffer`.
fn widened<'a>(dtype: DType, stored: &'a [u8], buffer: &'a mut Vec<f32>) -> &'a [f32] {
    if dtype == DType::F32 {
        return bytemuck::cast_slice(stored);
    }
    buffer.resize(stored.len() / dtype.size(), 0.0);
    match dtype {
        DType::F16 => bytemuck::cast_slice::<_, f16>(stored).convert_to_f32_slice(buffer),
        _ => bytemuck::cast_slice::<_, bf16>(stored).convert_to_f32_slice(buffer),
    }
    buffer
}

/// A tensor at its address in one launch.
#[derive(Clone, Copy)]
struct Located<'a> {
    operand: &'a Operand,
    address: usize,
}

impl Located<'_> {
    /// The address of an element. An axis of length 1 is broadcast, and the axes after `index` are at 0.
    fn at(self, index: &[usize]) -> *mut u8 {
        let axes = index.iter().zip(self.operand.desc.axes());
        let offset: usize = axes.map(|(at, (dim, stride))| if dim == 1 { 0 } else { at * stride }).sum();
        (self.address + offset * self.operand.dtype().size()) as *mut u8
    }

    /// # Safety
    /// The tensor has `count` contiguous elements from `index` on, which nothing writes meanwhile.
    unsafe fn bytes<'b>(self, index: &[usize], count: usize) -> &'b [u8] {
        // SAFETY: the conditions are this function's own.
        unsafe { slice::from_raw_parts(self.at(index), count * self.operand.dtype().size()) }
    }

    /// # Safety
    /// The index is inside the tensor.
    unsafe fn load(self, index: &[usize]) -> f64 {
        // SAFETY: the conditions are this function's own.
        self.operand.dtype().load(unsafe { self.bytes(index, 1) })
    }

    /// # Safety
    /// The index is inside the tensor, which may be written.
    unsafe fn store(self, index: &[usize], value: f32) {
        let dtype = self.operand.dtype();
        // SAFETY: the conditions are this function's own.
        dtype.store(value.into(), unsafe { slice::from_raw_parts_mut(self.at(index), dtype.size()) });
    }
}

/// The new token's part of one head of keys, and the rows of the cache that it sees.
struct Group {
    /// Those of each head, one after the other.
    queries: Vec<f32>,
    key: Vec<f32>,
    value: Vec<f32>,
    past_rows: Range<usize>,
}

impl CachedAttention {
    /// # Safety
    /// As for [`Loop::run`](super::Loop::run).
    pub unsafe fn run(&self, frame: &Frame<'_>) -> Result<()> {
        let (op, [batch, shared, _, size]) = (&self.op, self.op.cache_dims());
        let [past_key, past_value, dst] =
            [&op.past_key, &op.past_value, &self.tensors[self.tensors.len() - 1]]
                .map(|operand| Located { operand, address: frame.address(&operand.source) });
        // SAFETY: the conditions are this function's own.
        let groups = (0..batch * shared).map(|at| unsafe { self.group(frame, at / shared, at % shared) });
        let groups = groups.collect::<Result<Vec<_>>>()?;

        // Each group's keys are cut into as many parts as make the whole a multiple of the threads.
        let threads = frame.threads.count();
        let parts =
            (1..threads).find(|parts| (parts * groups.len()).is_multiple_of(threads)).unwrap_or(threads);
        let longest = groups.iter().map(|group| group.past_rows.len()).max().unwrap_or(0);
        let parts = parts.min(longest.div_ceil(KEYS)).max(1);
        let partials = Vec::from_iter((0..groups.len() * parts).map(|_| OnceLock::new()));
        frame.threads.share(partials.len(), GRAIN / (longest * size / parts).max(1), &|items| {
            let (mut key_buffer, mut value_buffer) = (Vec::new(), Vec::new());
            for item in items {
                let (at, part) = (item / parts, item % parts);
                let Group { queries, past_rows, .. } = &groups[at];
                let bound = |part: usize| past_rows.start + past_rows.len() * part / parts;
                let mut heads = Vec::from_iter((0..op.group()).map(|_| Partial::new(size)));
                for rows in blocks(bound(part)..bound(part + 1), KEYS) {
                    // SAFETY: the rows are inside the row-major cache.
                    let [keys, values] = [past_key, past_value].map(|cache| unsafe {
                        cache.bytes(&[at / shared, at % shared, rows.start], rows.len() * size)
                    });
                    let keys = widened(op.past_key.dtype(), keys, &mut key_buffer);
                    let values = widened(op.past_key.dtype(), values, &mut value_buffer);
                    for (head, query) in heads.iter_mut().zip(queries.chunks(size)) {
                        vectorised!(head.attend(op, query, keys, values));
                    }
                }
                partials[item].get_or_init(|| heads);
            }
        });

        for (at, (group, partials)) in groups.iter().zip(partials.chunks(parts)).enumerate() {
            let (sequence, own_head) = (at / shared, at % shared);
            for (member, query) in group.queries.chunks(size).enumerate() {
                let mut whole = Partial::new(size);
                whole.attend(op, query, &group.key, &group.value);
                partials.iter().filter_map(OnceLock::get).for_each(|heads| whole.merge(&heads[member]));
                for (feature, sum) in whole.sums.iter().enumerate() {
                    // SAFETY: the result has the query's shape.
                    unsafe {
                        dst.store(&[sequence, own_head * op.group() + member, feature], sum / whole.total)
                    };
                }
            }
            for (cache, new) in [(past_key, &group.key), (past_value, &group.value)] {
                for (feature, &x) in new.iter().enumerate().filter(|_| op.appends) {
                    // SAFETY: the row was checked, and the cache of a problem that appends may be written.
                    unsafe { cache.store(&[sequence, own_head, group.past_rows.end, feature], x) };
                }
            }
        }
        Ok(())
    }

    /// Rotates a group's queries and key, and rounds its key and value as the cache stores them.
    ///
    /// # Safety
    /// As for [`run`](Self::run), and the sequence and the head of keys exist.
    unsafe fn group(&self, frame: &Frame<'_>, sequence: usize, head: usize) -> Result<Group> {
        let (op, size) = (&self.op, self.op.cache_dims()[3]);
        let row_of = |operand: &Operand, leading: &[usize], length: usize| {
            let tensor = Located { operand, address: frame.address(&operand.source) };
            let mut index = [leading, &[0]].concat();
            Vec::from_iter((0..length).map(|at| {
                index[leading.len()] = at;
                // SAFETY: each call below stays inside its tensor.
                unsafe { tensor.load(&index) as f32 }
            }))
        };
        let integer = |operand: &Operand| {
            // SAFETY: there is one for each sequence, or one for all.
            unsafe { Located { operand, address: frame.address(&operand.source) }.load(&[sequence]) as i64 }
        };
        let mut angles = None;
        if let Some(rotary) = &op.rotary {
            let row = rotary.row(integer(&rotary.positions))?;
            angles = Some((
                rotary,
                [&rotary.cos, &rotary.sin].map(|table| row_of(table, &[row], table.dims()[1])),
            ));
        }
        let rotated = |x: Vec<f32>| {
            let Some((rotary, [cos, sin])) = &angles else { return x };
            let turn = |at: usize| match rotary.pairing(at) {
                Some((angle, other, sign)) => x[at] * cos[angle] + sign * x[other] * sin[angle],
                None => x[at],
            };
            (0..size).map(turn).collect()
        };
        let rounded = |row: Vec<f32>| {
            let narrow = op::Unary::Narrow(op.past_key.dtype());
            row.into_iter().map(|x| narrow.apply(x)).collect()
        };
        let members = head * op.group()..(head + 1) * op.group();
        Ok(Group {
            queries: members
                .flat_map(|member| rotated(row_of(&op.query, &[sequence, member], size)))
                .collect(),
            key: rounded(rotated(row_of(&op.key, &[sequence, head], size))),
            value: rounded(row_of(&op.value, &[sequence, head], size)),
            past_rows: op.past_rows(integer(&op.lengths))?,
        })
    }
}
