//! The quarter turn of a rotary embedding, which exporters spell as slices, a negation and a concat.

use super::concats::concat;
use super::inspect::{argument, computation};
use super::paths::upstream;
use super::reindex::view_of;
use crate::fuse::{Miss, Pattern, Rule};
use crate::graph::{Computation, Node, NodeRef, Patch, ViewOp};
use crate::op::{Binary, Op, Operand, Taps, Unary, step};
use crate::tensor::{DType, Tensor, TensorDesc};

/// Rewrites `concat(-a, b)` along the last axis as `concat(a, b) * signs`, which saves the negation's pass over memory.
/// This is the form that turns a head's two halves.
pub(super) fn negation_below_concat() -> Rule {
    let rule =
        Rule::new("negation-below-concat", [Pattern::unary(Unary::Neg), concat()], |[negation, concat]| {
            let x = argument(negation, Unary::Neg)
                .filter(|x| x.desc() == negation.desc())
                .ok_or(Miss::Unrelated)?;
            let mut joined = computation(concat)?;
            let Op::Concat { sources, axis } = &mut joined.op else { return Err(Miss::Unrelated) };
            Miss::unless(*axis + 1 == x.dims().len() && joined.post_ops.is_empty())?;
            let mut signs = Vec::new();
            for source in sources {
                let is_negated = *source == negation.operand();
                signs.extend(std::iter::repeat_n(
                    if is_negated { -1.0_f32 } else { 1.0 },
                    source.dims()[*axis],
                ));
                if is_negated {
                    *source = x.operand();
                }
            }
            Miss::unless(signs.contains(&-1.0))?;
            joined.post_ops.push(step(Binary::Mul, Operand::from(Tensor::new(&[signs.len()], &signs)?)));
            Ok(Patch::recompute(concat, joined)?.absorbing(negation))
        });
    rule.quiet()
}

/// Rewrites `stack(-odd, even)` as a resampling of whole rows, times signs. This is the form that turns neighbouring
/// features. As a concat its rows would have two elements, too few for any vector.
pub(super) fn turn_pairs() -> Rule {
    let rule = Rule::new("turn-pairs", [concat()], |[concat]| {
        let (stack, [leading @ .., pairs, 2]) = (computation(concat)?, concat.dims()) else {
            return Err(Miss::Unrelated);
        };
        let Op::Concat { sources, .. } = &stack.op else { return Err(Miss::Unrelated) };
        let is_plain = sources.iter().chain([&stack.dst]).all(|each| each.quantization.is_none());
        Miss::unless(is_plain && stack.post_ops.is_empty() && !concat.desc().is_empty())?;
        let members = sources.iter().map(|source| PairMember::of(concat.producer_of(source)?, concat.desc()));
        let members = members.collect::<Option<Vec<_>>>();
        let Some([first, second]) = members.as_deref() else { return Err(Miss::Unrelated) };
        Miss::unless(first.whole.value() == second.whole.value() && first.sign != second.sign)?;

        let (dims, mut patch) = ([leading, &[2 * pairs]].concat(), Patch::empty());
        let src = view_of(&mut patch, first.whole, ViewOp::Reshape(dims.clone())).ok_or(Miss::Unrelated)?;
        let indices =
            (0..*pairs).flat_map(|pair| [first, second].map(|member| (2 * pair + member.position) as f64));
        let indices = Tensor::from_values(TensorDesc::new(DType::S32, &[2 * pairs, 1])?, indices)?;
        let mut axes = vec![None; leading.len()];
        axes.push(Some(Taps { indices, weights: None }));
        let signs = Tensor::new(&[2 * pairs], &[first.sign, second.sign].repeat(*pairs))?;
        let turned = Computation::new(
            Op::Resample { src, axes, fill: 0.0 },
            vec![step(Binary::Mul, Operand::from(signs))],
            TensorDesc::new(concat.dtype(), &dims)?.into(),
        );
        let split = ViewOp::Reshape(concat.dims().to_vec());
        Ok(patch.replacing_by_views(concat, Node::compute(concat.name(), turned)?, &[split])?)
    });
    rule.quiet()
}

/// The first or the second element of each pair of neighbours in a tensor, perhaps negated.
struct PairMember<'g> {
    whole: NodeRef<'g>,
    position: usize,
    sign: f32,
}

impl<'g> PairMember<'g> {
    /// Follows `part` up through views and negations, to a tensor that has as many elements as `pairs`.
    fn of(part: NodeRef<'g>, pairs: &TensorDesc) -> Option<Self> {
        let path = Vec::from_iter(upstream(part));
        let length = path.iter().position(|node| node.desc().len() == pairs.len())?;
        let (whole, mut offset, mut sign) = (path[length], 0, 1.0);
        let mut layout = *whole.desc();
        for &node in path[..length].iter().rev() {
            if argument(node, Unary::Neg).is_some_and(|x| x.desc() == node.desc()) {
                sign = -sign;
            } else {
                let (viewed, start) = node.as_view()?.layout(&layout)?;
                (layout, offset) = (viewed, offset + start);
            }
        }
        let (expected, _) =
            ViewOp::Slice { axis: pairs.rank() - 1, start: 0, len: 1, step: 1 }.layout(pairs)?;
        let position = offset / whole.dtype().size();
        (layout.same_layout(&expected) && position < 2).then_some(Self { whole, position, sign })
    }
}
