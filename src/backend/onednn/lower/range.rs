//! The scale and zero point of a dynamic quantization: one loop on `cpu`, and two reductions on `intel`.

use super::lowering::{Epilogue, Lowering};
use crate::backend::onednn::loops::Range;
use crate::backend::onednn::program::Buffer;
use crate::error::Result;
use crate::op::{
    Binary, Operand, Param, PostOp, QuantParameter, Quantization, Reduction, Sequence, Term, Ternary, Unary,
    step,
};

impl Lowering<'_> {
    /// The scale and the zero point of a [range group](Sequence::range_group). If the group lacks one, it is scratch.
    pub(super) fn range_results(&mut self, sequence: &Sequence) -> Result<[Operand; 2]> {
        let group = sequence.range_group().expect("the sequence is a range group");
        let mut result = |kind: QuantParameter, member: Option<usize>| {
            let (_, dst) = kind.of(group.src)?;
            let slot = match member {
                None => return Ok(self.scratch(dst.desc)),
                Some(position) if position < sequence.kept.len() => (Buffer::Kept(position), 0),
                Some(_) => (Buffer::Destination, 0),
            };
            Result::<_>::Ok(Operand { source: self.slot(slot), ..dst })
        };
        Ok([
            result(QuantParameter::Scale, group.results[0])?,
            result(QuantParameter::ZeroPoint, group.results[1])?,
        ])
    }

    /// Runs a range group that has no producer.
    pub(super) fn range(&mut self, src: &Operand, sequence: &Sequence) -> Result<()> {
        let [scale, zero_point] = self.range_results(sequence)?;
        if !self.engine.is_asynchronous {
            self.push_loop("range", Range::new(src, [scale, zero_point]));
            return Ok(());
        }
        let low = self.scratch(scale.desc);
        self.reduce(src, Reduction::Min, Epilogue::real(&[step(Binary::Min, 0.0)], &low))?;
        let unless_zero = PostOp::Ternary(Ternary::Where, [Term::Earlier(2), Term::Previous, 1.0.into()]);
        let chain =
            [step(Binary::Max, 0.0), step(Binary::Sub, low.clone()), step(Binary::Div, 255.0), unless_zero];
        self.reduce(src, Reduction::Max, Epilogue::real(&chain, &scale))?;
        let steps = zero_point.quantized(Quantization { scale: scale.into(), zero_point: Param::Fixed(0) });
        self.pointwise(&low, Epilogue::real(&[Unary::Neg.into()], &steps))
    }
}
