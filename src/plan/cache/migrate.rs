//! Keeps the schedules and tuning results of version 0.1.0 usable.
//!
//! That version had no [`Op::DynamicQuant`], and found a dynamic quantization with three problems: a reduction to the
//! minimum, a reduction to the scale, and a pointwise step to the zero point. Its signatures and cache keys name those.
//! It also gave every tensor dense memory of its own, and ran each concat as a kernel.

use crate::backend::{Config, Pins};
use crate::error::Result;
use crate::graph::{Builder, Graph, NodeKind};
use crate::op::{Binary, Op, Operand, Param, Problem, QuantParameter, Quantization, Reduction, Unary, step};

/// The configurations that an old schedule has for the same operations on the same shapes as `signature`, whatever their
/// layouts and chains were then.
pub(crate) fn pins_for<'a>(pins: &'a Pins, signature: &'a str) -> impl Iterator<Item = &'a Config> {
    let shapes = |signature: &'a str| signature.split(" > ").flat_map(|member| member.split(' ').take(2));
    pins.iter().filter(move |(old, _)| shapes(old).eq(shapes(signature))).map(|(_, config)| config)
}

/// Today's signature for the kernel of an old signature that ends in the three problems. Any other gives `None`.
pub(super) fn signature(old: &str) -> Option<String> {
    let members: Vec<_> = old.split(" > ").collect();
    let (producer, [low, _, _]) = members.split_last_chunk()?;
    let (low, read) = low.strip_suffix(')').filter(|low| low.starts_with("reduce "))?.rsplit_once(" (")?;
    let low: Problem = low.replace("min:_", "min:0").parse().ok()?;
    let member = |kind: QuantParameter, suffix| {
        let (op, dst) = kind.of(low.op().operands()[0]).ok()?;
        Some(format!("{} ({read}{suffix})", Problem::new(op, Vec::new(), dst).ok()?.signature()))
    };
    let (scale, zero_point) =
        (member(QuantParameter::Scale, ", kept")?, member(QuantParameter::ZeroPoint, "")?);
    Some([producer, &[&scale, &zero_point]].concat().join(" > "))
}

/// The graph with the three problems in place of each scale and its zero point. It is only hashed, to make a key.
pub(super) fn graph_for_key(graph: &Graph) -> Result<Graph> {
    let (mut builder, mut moved, mut low_and_scale) = (Builder::new(), Vec::new(), None);
    for (_, node) in graph.nodes() {
        let inputs: Vec<_> = node.inputs().iter().map(|input| moved[input.index()]).collect();
        let dst = Operand::new(*node.desc());
        moved.push(match (node.problem().map(Problem::op), low_and_scale.take()) {
            (Some(Op::DynamicQuant { src, kind: QuantParameter::Scale }), _) => {
                let src = inputs.first().map_or(Ok(src.clone()), |&input| builder.operand(input))?;
                let reduce = |kind| Op::Reduce { src: src.clone(), kind };
                let low =
                    builder.compute(reduce(Reduction::Min), vec![step(Binary::Min, 0.0)], dst.clone())?;
                let low = builder.operand(low)?;
                let chain =
                    vec![step(Binary::Max, 0.0), step(Binary::Sub, low.clone()), step(Binary::Div, 255.0)];
                low_and_scale.insert((low, builder.compute(reduce(Reduction::Max), chain, dst)?)).1
            }
            (Some(Op::DynamicQuant { .. }), Some((src, scale))) => {
                let steps =
                    Quantization { scale: builder.operand(scale)?.into(), zero_point: Param::Fixed(0) };
                builder.compute(Op::Pointwise { src }, vec![Unary::Neg.into()], dst.quantized(steps))?
            }
            _ if *node.kind() == NodeKind::Input => builder.input(node.name(), node.dtype(), node.dims())?,
            _ => builder.copy(node, inputs),
        });
    }
    builder.finish()
}
