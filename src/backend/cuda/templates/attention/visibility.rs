//! Which tiles of keys a constant mask, such as a causal one, hides from a whole tile of queries.

use crate::op::{Binary, Operand, PostOp, Problem, Term, Ternary, Unary};
use crate::tensor::Tensor;

/// Beside any visible score, one at or below this has an exponential of exactly 0.
pub(super) const HIDDEN: f64 = -1e30;

/// A constant mask, and the test for those of its elements that hide a key.
type Mask<'a> = (&'a Tensor, fn(f64) -> bool);

/// For each tile of queries, the first tile of keys and the end of those that some head's mask leaves visible. It is
/// `None` if no tile is hidden.
pub(super) fn visible_tiles(
    scores: &Problem,
    [tile_queries, tile_keys]: [usize; 2],
) -> Option<Vec<[u32; 2]>> {
    let (mask, hides) = constant_mask(scores)?;
    let &[.., queries, keys] = scores.dst().dims() else { return None };
    (mask.dims().ends_with(&[queries, keys]) && keys > tile_keys).then_some(())?;
    let (all, mut values) = ([0, keys.div_ceil(tile_keys) as u32], mask.values());
    let mut tiles = vec![[u32::MAX, 0]; queries.div_ceil(tile_queries)];
    for query in (0..queries).cycle().take(mask.desc().len() / keys) {
        let visible = values.by_ref().take(keys).enumerate().filter(|(_, value)| !hides(*value));
        let own =
            visible.map(|(key, _)| (key / tile_keys) as u32).fold(None, |range: Option<[u32; 2]>, tile| {
                Some([range.map_or(tile, |[first, _]| first), tile + 1])
            });
        // Where every key is hidden, none is negligible beside the others.
        let ([first, end], tile) = (own.unwrap_or(all), &mut tiles[query / tile_queries]);
        *tile = [tile[0].min(first), tile[1].max(end)];
    }
    tiles.iter().any(|tile| *tile != all).then_some(tiles)
}

/// The last step of a chain that reads one tensor, not counting roundings.
fn masking_step(scores: &Problem) -> Option<&PostOp> {
    let rounds = |post_op: &&PostOp| matches!(post_op, PostOp::Unary(Unary::Narrow(_), Term::Previous));
    scores
        .post_ops()
        .iter()
        .rfind(|post_op| !rounds(post_op))
        .filter(|_| scores.chain_operands().count() == 1)
}

/// The mask of a chain that reads no other tensor, and does nothing after adding it but round.
pub(super) fn additive_mask(scores: &Problem) -> Option<&Operand> {
    match masking_step(scores)? {
        PostOp::Binary(
            Binary::Add,
            [Term::Previous, Term::Tensor(mask)] | [Term::Tensor(mask), Term::Previous],
        ) => Some(mask),
        _ => None,
    }
}

fn constant_mask(scores: &Problem) -> Option<Mask<'_>> {
    fn constant(operand: &Operand) -> Option<&Tensor> {
        operand.as_constant().filter(|_| operand.quantization.is_none())
    }
    let is_hidden = |fill: &f32| f64::from(*fill) <= HIDDEN;
    match masking_step(scores)? {
        PostOp::Ternary(Ternary::Where, [Term::Tensor(mask), Term::Previous, Term::Scalar(fill)])
            if is_hidden(fill) =>
        {
            Some((constant(mask)?, |value| value == 0.0))
        }
        PostOp::Ternary(Ternary::Where, [Term::Tensor(mask), Term::Scalar(fill), Term::Previous])
            if is_hidden(fill) =>
        {
            Some((constant(mask)?, |value| value != 0.0))
        }
        _ => Some((constant(additive_mask(scores)?)?, |value| value <= HIDDEN)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::op::Op;
    use crate::tensor::{DType, TensorDesc};

    fn tiles(is_visible: fn(usize, usize) -> bool) -> Option<Vec<[u32; 2]>> {
        let mask = Vec::from_iter((0..36).map(|at| if is_visible(at / 6, at % 6) { 0.0 } else { f32::MIN }));
        let add = PostOp::Binary(Binary::Add, [Term::Previous, Tensor::new(&[6, 6], &mask).unwrap().into()]);
        let desc = TensorDesc::new(DType::F32, &[2, 6, 6]).unwrap();
        visible_tiles(
            &Problem::new(Op::Pointwise { src: desc.into() }, vec![add], desc.into()).unwrap(),
            [2, 2],
        )
    }

    #[test]
    fn hidden_tiles_are_skipped_unless_a_whole_row_is_hidden() {
        assert_eq!(tiles(|query, key| key <= query).unwrap(), [[0, 1], [0, 2], [0, 3]]);
        assert_eq!(tiles(|query, key| key <= query && query <= key + 1).unwrap(), [[0, 1], [0, 2], [1, 3]]);
        assert_eq!(tiles(|query, key| key < query).unwrap(), [[0, 3], [0, 2], [0, 3]]);
        assert_eq!(tiles(|_, key| key != 2), None);
    }
}
