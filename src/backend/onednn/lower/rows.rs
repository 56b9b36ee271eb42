//! Runs integer linear layers with any number of rows on kernels that were generated for only a few row counts.
//!
//! oneDNN generates code for each exact shape, which can take longer than the product. Here the rows are covered by two
//! chunks whose lengths come from a short list. The second ends at the last row, so it may repeat a few rows of the
//! first. A row's result depends on no other row, and integer sums are exact, so the results are those of one product.

use std::ops::Range;

use crate::op::{MatMul, Op, Operand, Problem, Source, tensors_mut};

/// Up to this many rows, reading the weights is most of the work, so they are read only once.
const MAX_UNCUT_ROWS: usize = 64;

/// The rows of an AMX tile. Chunks of a cut product have a multiple of this.
const TILE_ROWS: usize = 16;

/// One or two ranges that together cover the rows.
pub(super) fn cover(rows: usize) -> impl Iterator<Item = Range<usize>> {
    // There are four lengths from each power of two to the next.
    let step = |length: usize| (1 << length.ilog2() >> 2).max(TILE_ROWS);
    let head = if rows <= MAX_UNCUT_ROWS { rows } else { rows - rows % step(rows) };
    let tail = (head < rows).then(|| (rows - head).next_multiple_of(step(rows - head)));
    std::iter::once(0..head).chain(tail.map(|length| rows - length..rows))
}

/// The same problem with all of its rows along the result's last axis but one, if it is such a layer and
/// its strides allow that.
pub(super) fn with_one_row_axis(whole: &Problem) -> Option<Problem> {
    let Op::MatMul(MatMul { mut src, weights, bias }) = whole.op().clone() else { return None };
    let (mut chain, mut dst) = (whole.post_ops().to_vec(), whole.dst().clone());
    let (_, leading) = whole.dst().dims().split_last()?;
    // A repeated row would add what the destination held twice.
    if !whole.op().is_integer_product()
        || !weights.desc.is_one_matrix()
        || leading.is_empty()
        || whole.reads_destination()
    {
        return None;
    }
    for operand in tensors_mut(&mut chain).chain([&mut src, &mut dst]) {
        merge_rows(operand, leading)?;
        operand.params_mut().try_for_each(|param| merge_rows(param, leading))?;
    }
    Problem::new(Op::MatMul(MatMul { src, weights, bias }), chain, dst).ok()
}

/// Merges the `leading` axes of an operand that varies along all of them, and leaves one that varies along none.
fn merge_rows(operand: &mut Operand, leading: &[usize]) -> Option<()> {
    let (rank, rows) = (operand.desc.rank(), leading.iter().product::<usize>());
    match operand.dims().iter().rev().skip(1).product() {
        1 => {}
        own_rows if own_rows == rows => {
            let dims = [&vec![1; rank - 2][..], &[rows], &operand.dims()[rank - 1..]].concat();
            operand.desc = operand.desc.reshaped(&dims)?;
            if let Some(tensor) = operand.as_constant() {
                operand.source = Source::Constant(tensor.viewed_as(operand.desc).ok()?);
            }
        }
        _ => return None,
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_few_lengths_cover_any_rows_and_repeat_little() {
        let mut lengths = BTreeSet::new();
        for rows in 1..=4096 {
            let ranges = Vec::from_iter(cover(rows));
            let (head, tail) = (&ranges[0], &ranges[ranges.len() - 1]);
            assert!(head.start == 0 && tail.start <= head.end && tail.end == rows);
            let repeated = ranges.iter().map(Range::len).sum::<usize>() - rows;
            assert!(repeated < TILE_ROWS.max(rows / 16), "{repeated} of {rows}");
            lengths.extend(ranges.iter().map(Range::len).filter(|&length| length > MAX_UNCUT_ROWS));
        }
        assert_eq!(lengths.len(), 24);
    }
}
