//! One token's attention over a cache, and what it appends to that cache.

use std::ops::Range;

use rayon::prelude::*;

use super::interval::{IntervalTensor, load_integer};
use super::reader::{Arithmetic, Encoding, Reader, Values};
use super::real::Real;
use crate::error::Result;
use crate::op::{Binary, CachedAttention, Op, Operand, Problem, Unary};

/// The operands, with each sequence's length and position resolved.
struct Token<'a> {
    op: &'a CachedAttention,
    query: Reader,
    /// The key and the value.
    new: [Reader; 2],
    /// The past keys and values.
    past: [Reader; 2],
    past_rows: Vec<Range<usize>>,
    /// The cosines and the sines, and each sequence's row in them.
    tables: Option<([Reader; 2], Vec<usize>)>,
}

const KEYS: usize = 0;
const VALUES: usize = 1;

impl<'a> Token<'a> {
    fn new(op: &'a CachedAttention, inputs: &[IntervalTensor]) -> Result<Self> {
        let read = |operand: &Operand| Reader::new(operand, inputs);
        let integers = |operand: &Operand| {
            let reader = read(operand);
            (0..op.cache_dims()[0]).map(move |sequence| reader.stored.at(&[sequence], load_integer).center)
        };
        let tables = op.rotary.as_ref().map(|rotary| {
            let rows = integers(&rotary.positions).map(|position| rotary.row(position));
            Result::<_>::Ok(([&rotary.cos, &rotary.sin].map(read), rows.collect::<Result<_>>()?))
        });
        Ok(Self {
            op,
            query: read(&op.query),
            new: [&op.key, &op.value].map(read),
            past: [&op.past_key, &op.past_value].map(read),
            past_rows: integers(&op.lengths).map(|length| op.past_rows(length)).collect::<Result<_>>()?,
            tables: tables.transpose()?,
        })
    }

    fn rotated<V: Arithmetic>(&self, heads: &Reader, [sequence, head, feature]: [usize; 3]) -> V {
        let own = V::read(heads, &[sequence, head, feature]);
        let pairing = self.op.rotary.as_ref().and_then(|rotary| rotary.pairing(feature));
        let Some(((angle, other, sign), (tables, rows))) = pairing.zip(self.tables.as_ref()) else {
            return own;
        };
        let [cos, sin] = tables.each_ref().map(|table| V::read(table, &[rows[sequence], angle]));
        let other = V::binary(Binary::Mul, V::read(heads, &[sequence, head, other]), sin);
        V::binary(if sign < 0.0 { Binary::Sub } else { Binary::Add }, V::binary(Binary::Mul, own, cos), other)
    }

    /// An element of the keys or of the values, once the token has been appended.
    fn present<V: Arithmetic>(&self, part: usize, index @ [sequence, head, row, feature]: [usize; 4]) -> V {
        if row != self.past_rows[sequence].end {
            return V::read(&self.past[part], &index);
        }
        let at = [sequence, head, feature];
        let new =
            if part == KEYS { self.rotated(&self.new[part], at) } else { V::read(&self.new[part], &at) };
        V::unary(Unary::Narrow(self.op.past_key.dtype()), new)
    }

    fn attend<V: Arithmetic>(&self, sequence: usize, head: usize) -> Vec<V> {
        let (op, mul) = (self.op, |a, b| V::binary(Binary::Mul, a, b));
        let (shared, features) = (head / op.group(), 0..op.cache_dims()[3]);
        let rows = self.past_rows[sequence].start..=self.past_rows[sequence].end;
        let query: Vec<V> =
            features.clone().map(|at| self.rotated(&self.query, [sequence, head, at])).collect();
        let score = |row| {
            let terms =
                features.clone().map(|at| mul(query[at], self.present(KEYS, [sequence, shared, row, at])));
            let scaled = mul(V::sum(terms), V::number(op.scale));
            let capped = |cap| mul(V::unary(Unary::Tanh, V::binary(Binary::Div, scaled, cap)), cap);
            op.softcap.map(V::number).map_or(scaled, capped)
        };
        let scores: Vec<V> = rows.clone().map(score).collect();
        let peak = scores.iter().fold(V::number(f32::NEG_INFINITY), |a, &b| V::binary(Binary::Max, a, b));
        let weights: Vec<V> =
            scores.iter().map(|&score| V::unary(Unary::Exp, V::binary(Binary::Sub, score, peak))).collect();
        let total = V::sum(weights.iter().copied());
        let mean = |at| {
            let values = rows.clone().map(|row| self.present(VALUES, [sequence, shared, row, at]));
            V::binary(
                Binary::Div,
                V::sum(values.zip(&weights).map(|(value, &weight)| mul(value, weight))),
                total,
            )
        };
        features.map(mean).collect()
    }
}

pub(super) fn values<'a, V: Arithmetic + 'a>(
    op: &CachedAttention,
    inputs: &[IntervalTensor],
) -> Result<Values<'a, V>> {
    let (token, [batch, heads]) = (Token::new(op, inputs)?, [0, 1].map(|axis| op.query.dims()[axis]));
    let results: Vec<Vec<V>> =
        (0..batch * heads).into_par_iter().map(|at| token.attend(at / heads, at % heads)).collect();
    Ok(Box::new(move |index| results[index[0] * heads + index[1]][index[2]]))
}

/// The position of each input that a problem appends to, with what that input may hold after a run.
pub(crate) fn appended(problem: &Problem, inputs: &[IntervalTensor]) -> Result<Vec<(usize, IntervalTensor)>> {
    let (Op::CachedAttention(op), Some(positions)) = (problem.op(), problem.appended_inputs()) else {
        return Ok(Vec::new());
    };
    let (token, cache) = (Token::new(op, inputs)?, Encoding::new(&op.past_key, inputs));
    let after = |(part, position)| {
        let held = IntervalTensor::tabulate(cache.dtype, op.past_key.dims(), |(), index| {
            token.present::<Real>(part, std::array::from_fn(|axis| index[axis])).stored(&cache, index)
        })?;
        Ok((position, held))
    };
    positions.into_iter().enumerate().map(after).collect()
}
