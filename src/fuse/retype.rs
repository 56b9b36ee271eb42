//! Changes the type in which values are stored between kernels. These are passes and not rules, because a patch keeps
//! its target's type, and here a writer and all its readers must change at once.

use super::{Fused, precision};
use crate::error::Result;
use crate::graph::{Computation, Graph, Node, NodeKind, Value};
use crate::op::{Op, Operand, Param, Pooling, PostOp, Problem, Source, Unary};
use crate::tensor::{DType, Quant};

/// How a kernel reads a value.
#[derive(Clone, Copy)]
enum Read<'g> {
    ProductSource(&'g Operand),
    Weights,
    Other(&'g Operand),
    /// By one of an attention's chains. `F16` would make the lowest float infinite.
    Mask,
    /// As a bias, scales or zero points, or as an output of the graph. The type must not change.
    Pinned,
}

/// A value's new type, and the amount added to its stored integers and to its zero point.
#[derive(Clone, Copy)]
struct Change {
    dtype: DType,
    shift: i32,
}

/// Stores `F32` activations as `dtype`. Single numbers stay, since they cost nothing and are often scales.
pub(super) fn narrow_floats(fused: &mut Fused, dtype: DType) -> Result<()> {
    let (wide, biases) =
        (precision::non_activations(&fused.original), precision::score_biases(&fused.original));
    (fused.graph, _) = retype(&fused.graph, |value, dst, reads| {
        let is_mask = reads.iter().any(|read| matches!(read, Read::Mask));
        let mut origins = fused.parts(value).into_iter().map(|part| fused.origin(part).value);
        let is_activation =
            origins.all(|origin| !wide.contains(origin) && (!is_mask || biases.contains(origin)));
        let narrows = dst.dtype() == DType::F32 && dst.desc.len() > 1 && is_activation && is_free(reads);
        narrows.then_some(Change { dtype, shift: 0 })
    })?;
    fused.float = dtype;
    Ok(())
}

/// Stores a 16-bit model's squares and their sums as `F32`, since `F16` overflows at the square of 256.
/// A cast that the model spells out keeps its type.
pub(super) fn widen_squares(graph: &Graph) -> Result<Graph> {
    let is_half = |dtype| matches!(dtype, DType::F16 | DType::BF16);
    if !graph.nodes().any(|(_, node)| is_half(node.dtype())) {
        return Ok(graph.clone());
    }
    let squares = precision::summed_squares(graph);
    let (widened, _) = retype(graph, |value, dst, reads| {
        let is_square = squares.contains(value) && !precision::is_plain_cast(&graph[value]);
        (is_half(dst.dtype()) && is_square && is_free(reads))
            .then_some(Change { dtype: DType::F32, shift: 0 })
    })?;
    Ok(widened)
}

fn is_free(reads: &[Read<'_>]) -> bool {
    !reads.iter().any(|read| matches!(read, Read::Pinned))
}

/// Moves a value between `S8` and `U8` when all the products that take it as their source prefer that.
pub(super) fn shift_signs(fused: &mut Fused, prefer: &dyn Fn(DType, i32) -> DType) -> Result<()> {
    let zero_point = |operand: &Operand| operand.quantization.as_ref()?.zero_point.fixed();
    let (graph, changes) = retype(&fused.graph, |_, dst, reads| {
        zero_point(dst)?;
        let (dtype, shift) = if dst.dtype() == DType::S8 { (DType::U8, 128) } else { (DType::S8, -128) };
        let allows = |read: &Read<'_>| match read {
            Read::ProductSource(src) => {
                zero_point(src).is_some_and(|zero| prefer(src.dtype(), zero) == dtype)
            }
            Read::Other(operand) => zero_point(operand).is_some(),
            Read::Weights | Read::Mask | Read::Pinned => false,
        };
        let is_wanted = reads.iter().any(|read| matches!(read, Read::ProductSource(_)));
        (is_wanted && reads.iter().all(allows)).then_some(Change { dtype, shift })
    })?;
    for (origin, change) in fused.origins.iter_mut().zip(changes) {
        if let Some(Change { shift, .. }) = change {
            origin.quant.get_or_insert(Quant::IDENTITY).zero_point += shift;
        }
    }
    fused.graph = graph;
    Ok(())
}

/// Changes the type of each kernel's result as `choose` decides, given all the reads of it, including those through
/// views and max pools. Returns the new graph, and the change made to each value.
fn retype(
    graph: &Graph,
    choose: impl Fn(Value, &Operand, &[Read<'_>]) -> Option<Change>,
) -> Result<(Graph, Vec<Option<Change>>)> {
    let mut writers: Vec<Value> = Vec::new();
    for (value, node) in graph.nodes() {
        writers.push(if passes_through(node) { writers[node.inputs()[0].index()] } else { value });
    }
    let reads = reads_by_writer(graph, &writers);
    let chosen: Vec<_> = graph
        .nodes()
        .map(|(value, node)| choose(value, node.problem()?.dst(), &reads[value.index()]))
        .collect();
    let change = |value: Value| chosen[writers[value.index()].index()];

    let mut nodes: Vec<Node> = Vec::new();
    for (value, node) in graph.nodes() {
        nodes.push(match (node.kind(), node.computation()) {
            (NodeKind::View(view), _) => {
                let input = node.inputs()[0];
                Node::view(node.name(), view.clone(), input, nodes[input.index()].desc())?
            }
            (_, Some(computation)) => Node::compute(node.name(), retyped(computation, value, change))?,
            _ => node.clone(),
        });
    }
    Ok((graph.with_nodes(nodes)?, graph.nodes().map(|(value, _)| change(value)).collect()))
}

/// Whether the node only copies stored values and works the same in any type: a view, or a max pool of plain bytes.
fn passes_through(node: &Node) -> bool {
    let Some(problem) = node.problem() else { return node.as_view().is_some() };
    let Op::Pool { src, kind: Pooling::Max, .. } = problem.op() else { return false };
    let is_plain = |operand: &Operand| operand.is_plain_integer() && operand.dtype() == node.dtype();
    node.dtype().is_int8()
        && node.inputs().len() == 1
        && problem.post_ops().is_empty()
        && is_plain(src)
        && is_plain(problem.dst())
}

fn reads_by_writer<'g>(graph: &'g Graph, writers: &[Value]) -> Vec<Vec<Read<'g>>> {
    let mut reads: Vec<Vec<_>> = graph.nodes().map(|_| Vec::new()).collect();
    let mut note = |value: Value, read| reads[writers[value.index()].index()].push(read);
    graph.outputs().iter().for_each(|port| note(port.value, Read::Pinned));
    for (value, problem) in graph.problems().filter(|&(value, _)| !passes_through(&graph[value])) {
        let mut roles: Vec<_> = problem.inputs().iter().map(|_| Read::Pinned).collect();
        let mut assign = |operand: &'g Operand, role: fn(&'g Operand) -> Read<'g>| {
            if let Source::Input(position) = operand.source {
                roles[position] = role(operand);
            }
        };
        if let Some((src, weights, _)) = problem.op().product() {
            assign(src, Read::ProductSource);
            assign(weights, |_| Read::Weights);
        } else if let Op::Attention(_) = problem.op() {
            for (position, operand) in problem.op().operands().into_iter().enumerate() {
                assign(operand, if position < 3 { Read::Other } else { |_| Read::Mask });
            }
        } else {
            problem.op().operands().into_iter().for_each(|operand| assign(operand, Read::Other));
        }
        problem.chain_operands().for_each(|operand| assign(operand, Read::Other));
        graph[value].inputs().iter().zip(roles).for_each(|(&input, role)| note(input, role));
    }
    // The parts of a concat follow the products that read it, so that they keep its type and can be written in place.
    for (value, node) in graph.nodes().rev() {
        let Some(Op::Concat { sources, .. }) = node.problem().map(Problem::op) else { continue };
        let product =
            reads[value.index()].iter().copied().find(|read| matches!(read, Read::ProductSource(_)));
        let dst = node.problem().map(Problem::dst);
        for source in sources.iter().filter(|src| dst.is_some_and(|dst| dst.quantization == src.quantization))
        {
            if let Some(part) = node.input_of(source).filter(|_| source.dtype() == node.dtype()) {
                reads[writers[part.index()].index()].extend(product);
            }
        }
    }
    reads
}

fn retyped(
    mut computation: Computation,
    own: Value,
    change: impl Fn(Value) -> Option<Change>,
) -> Computation {
    let update = |operand: &mut Operand, value: Option<Value>| {
        let Some(Change { dtype, shift }) = value.and_then(&change) else { return };
        operand.desc = operand.desc.with_dtype(dtype);
        if let Some(Param::Fixed(zero)) = operand.quantization.as_mut().map(|each| &mut each.zero_point) {
            *zero += shift;
        }
    };
    // An attention with narrowed values rounds its probabilities to that type, as a softmax that stored them would.
    if let Op::Attention(attention) = &mut computation.op
        && let Some(Change { dtype: dtype @ (DType::F16 | DType::BF16), .. }) =
            Value::read_by(&attention.value).and_then(&change)
        && !matches!(attention.probabilities.last(), Some(PostOp::Unary(Unary::Requantize(..), _)))
    {
        attention.probabilities.push(Unary::Narrow(dtype).into());
    }
    computation.operands_mut().for_each(|operand| update(operand, Value::read_by(operand)));
    update(&mut computation.dst, Some(own));
    computation
}
