//! The shapes and limits of [`CachedAttention`].

use std::ops::Range;

use super::attention::MAX_HEAD_SIZE;
use super::{CachedAttention, Op, Operand, Problem, Rotary, Source};
use crate::error::{Result, ensure, error, supported};
use crate::tensor::DType;

impl CachedAttention {
    /// The batch size, the heads of keys, the rows that the cache has room for, and the features of a head.
    pub(crate) fn cache_dims(&self) -> [usize; 4] {
        std::array::from_fn(|axis| self.past_key.dims()[axis])
    }

    /// The heads of queries that share one of keys.
    pub(crate) fn group(&self) -> usize {
        self.query.dims()[1] / self.key.dims()[1]
    }

    /// The rows of the cache that a token sees besides itself, given its sequence's length. The end is its own row.
    pub(crate) fn past_rows(&self, length: i64) -> Result<Range<usize>> {
        let end = position_below(length, self.cache_dims()[2])?;
        Ok(self.window.map_or(0, |window| (end + 1).saturating_sub(window))..end)
    }

    /// The shape of the result, if the operands fit each other.
    pub(super) fn result_dims(&self) -> Result<Vec<usize>> {
        let (query, cache) = (self.query.dims(), self.past_key.dims());
        let (&[batch, heads, size], &[_, shared, capacity, _]) = (query, cache) else {
            return Err(error!(Invalid, "the query {query:?} must have 3 axes, and the cache {cache:?} 4"));
        };
        ensure!(
            shared > 0 && heads.is_multiple_of(shared),
            "{heads} heads of queries do not share {shared} heads of keys"
        );
        let expected = [
            ("key", &self.key, &[batch, shared, size][..]),
            ("value", &self.value, &[batch, shared, size]),
            ("past keys", &self.past_key, &[batch, shared, capacity, size]),
            ("past values", &self.past_value, &[batch, shared, capacity, size]),
            ("lengths", &self.lengths, &[batch]),
        ];
        for (name, operand, dims) in expected {
            ensure!(operand.dims() == dims, "the shape of the {name} is {:?}, not {dims:?}", operand.dims());
        }
        ensure!(capacity > 0, "the cache has no room");
        if let Some(Rotary { cos, sin, positions, .. }) = &self.rotary {
            ensure!(
                matches!(*cos.dims(), [rows, angles] if rows > 0 && angles > 0 && 2 * angles <= size)
                    && sin.dims() == cos.dims(),
                "the tables {:?} and {:?} cannot rotate heads of {size} features",
                cos.dims(),
                sin.dims()
            );
            ensure!(
                positions.dims() == [batch] || positions.dims() == [1],
                "there are {:?} positions for {batch} sequences",
                positions.dims()
            );
        }
        Ok(query.to_vec())
    }

    /// Checks the types and limits. The shapes must have been checked already.
    pub(super) fn check(&self, problem: &Problem) -> Result<()> {
        let (rotary, [_, _, capacity, size]) = (self.rotary.iter(), self.cache_dims());
        ensure!(problem.post_ops().is_empty(), "it takes no post-ops");
        for floats in [&self.query, &self.key, &self.value, problem.dst()] {
            ensure!(floats.dtype().is_float(), "{} is not a tensor of floats", floats.desc);
        }
        for [a, b] in rotary.clone().map(|it| [&it.cos, &it.sin]).chain([[&self.past_key, &self.past_value]])
        {
            ensure!(
                a.dtype().is_float() && a.desc.is_row_major() && a.desc.same_layout(&b.desc),
                "{} and {} must be row-major floats of one type",
                a.desc,
                b.desc
            );
        }
        for indices in rotary.map(|it| &it.positions).chain([&self.lengths]) {
            ensure!(
                indices.is_plain_integer() && matches!(indices.dtype(), DType::S32 | DType::S64),
                "the lengths and the positions must be plain s32 or s64, not {}",
                indices.dtype()
            );
        }
        let is_given = |cache: &Operand| cache.as_constant().is_none();
        ensure!(is_given(&self.past_key) && is_given(&self.past_value), "the cache cannot be a constant");
        ensure!(self.window != Some(0), "a window of 0 keys leaves nothing to see");
        ensure!(self.softcap.is_none_or(|cap| cap > 0.0), "the softcap must be positive");
        supported!(
            size.is_multiple_of(8) && size <= MAX_HEAD_SIZE,
            "a head has {size} features; it must have a multiple of 8, up to {MAX_HEAD_SIZE}"
        );
        supported!(capacity < 1 << 30, "the cache has {capacity} rows; the limit is 2^30");
        Ok(())
    }
}

impl Rotary {
    /// The row of the tables for a position.
    pub(crate) fn row(&self, position: i64) -> Result<usize> {
        position_below(position, self.cos.dims()[0])
    }

    /// For a feature that is rotated: its column of the tables, the other feature of its pair, and the sign of that
    /// feature's term.
    pub(crate) fn pairing(&self, feature: usize) -> Option<(usize, usize, f32)> {
        let angles = self.cos.dims()[1];
        (feature < 2 * angles).then(|| match self.interleaved {
            true => (feature / 2, feature ^ 1, if feature.is_multiple_of(2) { -1.0 } else { 1.0 }),
            false if feature < angles => (feature, feature + angles, -1.0),
            false => (feature - angles, feature - angles, 1.0),
        })
    }
}

fn position_below(index: i64, length: usize) -> Result<usize> {
    let position = usize::try_from(index).ok().filter(|&at| at < length);
    position.ok_or_else(|| error!(Invalid, "the index {index} is outside a length of {length}"))
}

impl Problem {
    /// The positions among its inputs of the keys and the values that a run appends to, if it does.
    pub(crate) fn appended_inputs(&self) -> Option<[usize; 2]> {
        let Op::CachedAttention(attention) = self.op() else { return None };
        match (&attention.past_key.source, &attention.past_value.source) {
            (&Source::Input(keys), &Source::Input(values)) if attention.appends => Some([keys, values]),
            _ => None,
        }
    }
}
