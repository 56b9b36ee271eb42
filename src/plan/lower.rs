//! From a fused graph to a schedule: every value gets a layout and a place, and every problem becomes a task.

use std::collections::HashMap;

use super::Port;
use super::concats::{Assembly, Concats, assembled};
use super::schedule::{Place, Purpose, Schedule, Storage, Task};
use super::usage::{Usages, read_by_chain, read_in_vectors};
use crate::backend::LayoutPreference;
use crate::error::Result;
use crate::graph::{self, Computation, Graph, Node, NodeKind, Value, ViewOp};
use crate::op::{Op, Operand, Problem, Source};
use crate::tensor::TensorDesc;

pub(super) fn lower(graph: &Graph, preference: LayoutPreference) -> Result<Schedule> {
    let mut lowering = Lowering::new(graph, preference)?;
    for (value, node) in graph.nodes() {
        lowering.node(value, node).map_err(|error| error.context(format_args!("node {:?}", node.name())))?;
    }
    for (index, port) in graph.outputs().iter().enumerate() {
        // It was not computed in place if it is an input, a constant, a view with other strides, or also another output.
        if lowering.places[port.value.index()].storage != Storage::Output(index) {
            lowering.reorder(port.value, Place::whole(Storage::Output(index), *graph[port.value].desc()))?;
        }
    }
    // The buffers of concats were added before their first writers, so the lifetimes are computed again.
    let tasks = std::mem::take(&mut lowering.schedule.tasks);
    Ok(lowering.schedule.with_tasks(tasks))
}

struct Lowering<'a> {
    graph: &'a Graph,
    usages: Usages,
    concats: Concats,
    /// One for each node so far.
    places: Vec<Place>,
    /// The copies of values in the layouts that some of their readers need.
    transposed: HashMap<(Value, TensorDesc), Place>,
    schedule: Schedule,
}

impl<'a> Lowering<'a> {
    fn new(graph: &'a Graph, preference: LayoutPreference) -> Result<Self> {
        let port = |port: &graph::Port| Port { name: port.name.clone(), desc: *graph[port.value].desc() };
        let [inputs, outputs] =
            [graph.inputs(), graph.outputs()].map(|ports| ports.iter().map(port).collect());
        let mut schedule = Schedule { inputs, outputs, ..Schedule::default() };
        let usages = Usages::new(graph, preference);
        let concats = Concats::new(graph, &usages, &mut schedule)?;
        Ok(Self { graph, usages, concats, places: Vec::new(), transposed: HashMap::new(), schedule })
    }

    fn node(&mut self, value: Value, node: &Node) -> Result<()> {
        let place = self.place(value, node)?;
        self.places.push(place);
        // A part of a concat is copied to its slice if it turned out to be a view of other memory.
        self.concats
            .home(value)
            .filter(|home| *home != place)
            .map_or(Ok(()), |home| self.reorder(value, home))
    }

    fn place(&mut self, value: Value, node: &Node) -> Result<Place> {
        match node.kind() {
            NodeKind::Input => Ok(Place::whole(Storage::Input(self.usages[value].input), *node.desc())),
            NodeKind::Constant(tensor) => {
                self.schedule.constants.push(tensor.to_row_major()?);
                Ok(Place::whole(Storage::Constant(self.schedule.constants.len() - 1), *node.desc()))
            }
            NodeKind::View(view) => self.view(value, node, view),
            NodeKind::Compute(problem) => self.compute(value, node, problem),
        }
    }

    fn view(&mut self, value: Value, node: &Node, view: &ViewOp) -> Result<Place> {
        let source = node.inputs()[0];
        let from = self.places[source.index()].desc;
        if let Some(place) = self.places[source.index()].viewed(view) {
            return Ok(place);
        }
        // Strides cannot express this reshape, so it is a copy. That can always write row-major, and can write channels-last
        // where the reshape only merges axes, as a pixel shuffle or a channel shuffle does.
        let (row_major, image) = (*node.desc(), TensorDesc::channels_last(node.dtype(), node.dims())?);
        let keeps_fastest_axis = |to: TensorDesc| to.memory_order().last() == from.memory_order().last();
        let is_image = image.rank() == 4
            && image
                .reshaped(from.dims())
                .is_some_and(|to| self.usages[value].is_image || keeps_fastest_axis(to));
        let copy = self.destination(value, if is_image { image } else { row_major })?;
        let (copy, desc) = match copy.desc.reshaped(from.dims()) {
            Some(desc) => (copy, desc),
            None => (self.schedule.temporary(row_major), *self.graph[source].desc()),
        };
        self.reorder(source, Place { desc, ..copy })?;
        Ok(copy)
    }

    fn compute(&mut self, value: Value, node: &Node, problem: &Problem) -> Result<Place> {
        let mut reads: Vec<_> = node.inputs().iter().map(|input| self.places[input.index()]).collect();
        let mut replaced = None;
        if let (Op::Concat { sources, axis }, Some(Assembly { whole, copies })) =
            (problem.op(), self.concats.assemblies.remove(&value))
        {
            copies.into_iter().try_for_each(|(part, slice)| self.reorder(part, slice))?;
            if problem.only_copies() {
                return Ok(whole);
            }
            (replaced, reads[0]) =
                (Some(Op::Pointwise { src: assembled(sources, *axis, whole.desc)? }), whole);
        }
        self.transpose(node, read_in_vectors(node, problem.op()), &mut reads)?;
        let write = self.destination(value, self.layout(value, problem, &reads)?)?;
        self.transpose(node, read_by_chain(node, problem, &write.desc), &mut reads)?;
        let (problem, reads) = with_layouts(problem, replaced, reads, write.desc)?;
        let node = Some((node.name().into(), Purpose::Computes(vec![value])));
        self.schedule.push(Task::new(node, problem, reads, write));
        Ok(write)
    }

    /// Copies the values that would be read slowly along the given axes, and points all of the node's reads of them there.
    fn transpose(
        &mut self,
        node: &Node,
        wanted: impl Iterator<Item = (Value, usize)>,
        reads: &mut [Place],
    ) -> Result<()> {
        for (source, axis) in wanted {
            let Some(desc) = self.usages.transposed(&self.places[source.index()].desc, axis)? else {
                continue;
            };
            let copy = match self.transposed.get(&(source, desc)) {
                Some(&copy) => copy,
                None => {
                    let copy = self.schedule.temporary(desc);
                    self.reorder(source, copy)?;
                    self.transposed.insert((source, desc), copy);
                    copy
                }
            };
            let reads_of_source = reads.iter_mut().zip(node.inputs()).filter(|(_, input)| **input == source);
            reads_of_source.for_each(|(read, _)| *read = copy);
        }
        Ok(())
    }

    fn reorder(&mut self, value: Value, write: Place) -> Result<()> {
        let read = self.places[value.index()];
        let problem =
            Problem::new(Op::Pointwise { src: read.desc.into() }, Vec::new(), Operand::new(write.desc))?;
        let node = Some((self.graph[value].name().into(), Purpose::Reorders(value)));
        self.schedule.push(Task::new(node, problem, vec![read], write));
        Ok(())
    }

    /// An output is written straight into the caller's memory, and a part of a concat into its slice.
    fn destination(&mut self, value: Value, preferred: TensorDesc) -> Result<Place> {
        Ok(match (self.usages[value].output, self.concats.home(value)) {
            (Some(index), _) => Place::whole(Storage::Output(index), *self.graph[value].desc()),
            (_, Some(home)) => home,
            _ => {
                let desc = self.usages.padded_for_products(value, preferred)?;
                self.in_viewing_output(value, desc).unwrap_or_else(|| self.schedule.temporary(desc))
            }
        })
    }

    /// The memory of an output that is a view of `value`, if that view is row-major when `value` has this layout. An image
    /// that is transposed to channels-last is the usual case.
    fn in_viewing_output(&self, value: Value, desc: TensorDesc) -> Option<Place> {
        let index = self.usages[value].viewed_as_output?;
        let (output, place) = (self.graph.outputs()[index].value, Place::whole(Storage::Output(index), desc));
        let sources = std::iter::successors(Some(output), |&view| self.graph[view].inputs().first().copied());
        let views = Vec::from_iter(sources.take_while(|&view| view != value));
        let viewed =
            views.iter().try_rfold(place, |place, &view| place.viewed(self.graph[view].as_view()?))?;
        viewed.desc.same_layout(self.graph[output].desc()).then_some(place)
    }

    /// Images are channels-last and matrices row-major. Any other result follows the memory order of its first input
    /// that is not broadcast, unless its reader would then need a transposed copy.
    fn layout(&self, value: Value, problem: &Problem, reads: &[Place]) -> Result<TensorDesc> {
        let (dtype, dims) = (problem.dst().dtype(), problem.dst().dims());
        let orders_every_axis = |desc: &&TensorDesc| {
            desc.rank() == dims.len()
                && dims.iter().zip(desc.strides()).all(|(&dim, &stride)| dim == 1 || stride > 0)
        };
        let main_input = reads.iter().map(|read| &read.desc).find(orders_every_axis);
        match (problem.op(), main_input) {
            _ if self.usages[value].is_image => TensorDesc::channels_last(dtype, dims),
            // Writing in the order of the transpose that merges the heads makes that merge a free view.
            (Op::Attention(_), _) => {
                self.row_major_once_transposed(value).map_or_else(|| TensorDesc::new(dtype, dims), Ok)
            }
            (Op::MatMul(matmul), _)
                if self.usages.preference.reads_slices && !matmul.weights.desc.is_one_matrix() =>
            {
                let merged =
                    self.row_major_once_transposed(value).filter(|desc| desc.strides().last() == Some(&1));
                merged.map_or_else(|| self.usages.padded_matrices(value, TensorDesc::new(dtype, dims)?), Ok)
            }
            (Op::MatMul(_) | Op::CachedAttention(_), _) | (_, None) => TensorDesc::new(dtype, dims),
            (op, Some(main)) => {
                let like_input = TensorDesc::dense(dtype, dims, main.memory_order().into_iter())?;
                let can_transpose = matches!(op, Op::Pointwise { .. })
                    && reads.iter().map(|read| &read.desc).filter(orders_every_axis).count() == 1;
                match self.usages[value].contiguous_axis.filter(|_| can_transpose) {
                    Some(axis) => Ok(self.usages.transposed(&like_input, axis)?.unwrap_or(like_input)),
                    None => Ok(like_input),
                }
            }
        }
    }

    /// The layout of `value` in which a transpose that reads it, directly or after one reshape, is row-major.
    fn row_major_once_transposed(&self, value: Value) -> Option<TensorDesc> {
        let reader = |value: Value| self.usages[value].viewed_by;
        let undo = |view: Value, desc: TensorDesc| {
            let (node, source) = (&self.graph[view], &self.graph[self.graph[view].inputs()[0]]);
            Some(node.as_view()?.inverse(source.dims())?.layout(&desc)?.0)
        };
        let first = reader(value)?;
        let viewed = match (self.graph[first].as_view(), reader(first)) {
            (Some(ViewOp::Reshape(_)), Some(second)) => undo(second, *self.graph[second].desc())?,
            _ => *self.graph[first].desc(),
        };
        Some(undo(first, viewed)?.with_dtype(self.graph[value].dtype()))
    }
}

/// The problem in the layouts of its places, with its op `replaced` if one is given, and the places that it then reads.
fn with_layouts(
    problem: &Problem,
    replaced: Option<Op>,
    reads: Vec<Place>,
    dst: TensorDesc,
) -> Result<(Problem, Vec<Place>)> {
    if replaced.is_none()
        && dst == problem.dst().desc
        && reads.iter().map(|read| &read.desc).eq(problem.inputs())
    {
        return Ok((problem.clone(), reads));
    }
    let op = replaced.unwrap_or_else(|| problem.op().clone());
    let mut parts = Computation::new(op, problem.post_ops().to_vec(), problem.dst().clone());
    parts.for_each_read(|operand| {
        if let Source::Input(position) = operand.source {
            operand.desc = reads[position].desc;
        }
    });
    parts.dst.desc = dst;
    let (problem, positions) = Problem::with_labels(parts.op, parts.post_ops, parts.dst)?;
    Ok((problem, positions.into_iter().map(|position| reads[position]).collect()))
}
