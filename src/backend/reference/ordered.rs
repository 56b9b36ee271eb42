//! The operations that take the elements along one axis in order: prefix sums, the top k, and scatters.

use rayon::prelude::*;

use super::index::{Index, offset};
use super::interval::load_integer;
use super::reader::{Arithmetic, Reader, Values};
use super::real::Real;
use crate::error::Result;
use crate::op::{Binary, Unary, gather_position, sort_order};
use crate::tensor::{DType, TensorDesc};

/// Computes each row of the result along `axis`, from the index at which it starts.
fn by_rows<'a, V: Arithmetic + 'a>(
    dims: &[usize],
    axis: usize,
    row: impl Fn(Index) -> Result<Vec<V>> + Sync,
) -> Result<Values<'a, V>> {
    let starts = TensorDesc::new(DType::U8, &Index::new(dims).with(axis, 1))?;
    let rows = (0..starts.len()).into_par_iter().map(|at| row(Index::nth(starts.dims(), at)));
    let rows = rows.collect::<Result<Vec<_>>>()?;
    Ok(Box::new(move |index| rows[offset(&starts, index)][index[axis]]))
}

/// The indices of a row of `tensor`.
fn along(tensor: &Reader, axis: usize, start: Index) -> impl Iterator<Item = Index> + use<> {
    (0..tensor.dims()[axis]).map(move |at| start.with(axis, at))
}

pub(super) fn cumsum<'a, V: Arithmetic + 'a>(src: &Reader, axis: usize) -> Result<Values<'a, V>> {
    by_rows(src.dims(), axis, |start| {
        Ok(V::prefix_sums(along(src, axis, start).map(|at| V::read(src, &at))).collect())
    })
}

/// An order has no tolerance, so it is that of the intervals' centers.
pub(super) fn top_k<'a, V: Arithmetic + 'a>(
    src: &Reader,
    axis: usize,
    largest: bool,
    count: usize,
) -> Result<Values<'a, V>> {
    fn sorted<T: Copy + PartialOrd>(row: impl Iterator<Item = T>, largest: bool) -> Vec<usize> {
        let mut row: Vec<_> = row.zip(0..).collect();
        row.sort_by(|&a, &b| sort_order(a, b, largest));
        row.into_iter().map(|(_, position)| position).collect()
    }
    by_rows(src.dims(), axis, |start| {
        let row = along(src, axis, start);
        let positions = match src.encoding.is_plain && !src.encoding.dtype.is_float() {
            true => sorted(row.map(|at| src.stored.at(&at, load_integer).center), largest),
            false => sorted(row.map(|at| Real::read(src, &at).center), largest),
        };
        Ok(positions.into_iter().take(count).map(V::position).collect())
    })
}

pub(super) fn scatter<'a, V: Arithmetic + 'a>(
    [src, indices, updates]: [&Reader; 3],
    axis: usize,
    combine: Option<Binary>,
    dst: DType,
) -> Result<Values<'a, V>> {
    let stored = |value| if dst.is_float() { V::unary(Unary::Narrow(dst), value) } else { value };
    by_rows(src.dims(), axis, |start| {
        let mut row: Vec<_> = along(src, axis, start).map(|at| stored(V::read(src, &at))).collect();
        for at in along(updates, axis, start) {
            let position = gather_position(indices.stored.at(&at, load_integer).center, row.len())?;
            let update = V::read(updates, &at);
            row[position] =
                stored(combine.map_or(update, |function| V::binary(function, row[position], update)));
        }
        Ok(row)
    })
}
