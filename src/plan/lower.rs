//! From a fused graph to a schedule: every value gets a layout and a place, and every problem becomes a task.

use super::Port;
use super::schedule::{Place, Purpose, Schedule, Storage, Task};
use crate::error::Result;
use crate::graph::{self, Computation, Graph, Node, NodeKind, Value, ViewOp};
use crate::op::{Op, Operand, Problem, Source};
use crate::tensor::TensorDesc;

pub(super) fn lower(graph: &Graph) -> Result<Schedule> {
    let mut lowering = Lowering::new(graph);
    for (value, node) in graph.nodes() {
        let place = lowering.place(value, node);
        lowering.places.push(place.map_err(|error| error.context(format_args!("node {:?}", node.name())))?);
    }
    for (index, port) in graph.outputs().iter().enumerate() {
        // It was not computed in place if it is an input, a constant, a view, or also another output.
        if lowering.places[port.value.index()].storage != Storage::Output(index) {
            lowering.reorder(port.value, Place::whole(Storage::Output(index), *graph[port.value].desc()))?;
        }
    }
    Ok(lowering.schedule)
}

/// How the caller and later nodes use a value, which decides its layout and its place.
#[derive(Clone, Copy, Default)]
struct Usage {
    /// Its position among the graph's inputs, if it is one.
    input: usize,
    output: Option<usize>,
    /// Whether a convolution or a pooling reads or writes it. A residual that one adds counts too.
    is_image: bool,
    /// A transpose that reads it.
    transposed_by: Option<Value>,
}

struct Lowering<'a> {
    graph: &'a Graph,
    usages: Vec<Usage>,
    /// One for each node so far.
    places: Vec<Place>,
    schedule: Schedule,
}

impl<'a> Lowering<'a> {
    fn new(graph: &'a Graph) -> Self {
        let mut usages = vec![Usage::default(); graph.nodes().len()];
        for (index, port) in graph.inputs().iter().enumerate() {
            usages[port.value.index()].input = index;
        }
        for (index, port) in graph.outputs().iter().enumerate() {
            usages[port.value.index()].output.get_or_insert(index);
        }
        for (value, problem) in graph.problems().filter(|(_, problem)| slides_a_window(problem)) {
            for &read in graph[value].inputs().iter().chain([&value]) {
                usages[read.index()].is_image |= graph[read].desc().rank() == problem.dst().desc.rank();
            }
        }
        for (value, node) in graph.nodes() {
            if let Some(ViewOp::Transpose(_)) = node.as_view() {
                usages[node.inputs()[0].index()].transposed_by = Some(value);
            }
        }
        let port = |port: &graph::Port| Port { name: port.name.clone(), desc: *graph[port.value].desc() };
        let [inputs, outputs] =
            [graph.inputs(), graph.outputs()].map(|ports| ports.iter().map(port).collect());
        Self {
            graph,
            usages,
            places: Vec::new(),
            schedule: Schedule { inputs, outputs, ..Schedule::default() },
        }
    }

    fn place(&mut self, value: Value, node: &Node) -> Result<Place> {
        match node.kind() {
            NodeKind::Input => {
                Ok(Place::whole(Storage::Input(self.usages[value.index()].input), *node.desc()))
            }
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
        let from = self.places[source.index()];
        if let Some((desc, offset)) = view.layout(&from.desc) {
            return Ok(Place { storage: from.storage, offset: from.offset + offset, desc });
        }
        // Strides cannot express this reshape, but they express any of a row-major copy.
        let row_major = *self.graph[source].desc();
        // An image, such as the result of a pixel shuffle, goes straight to the layout in which a convolution reads it.
        let Usage { is_image, output, .. } = self.usages[value.index()];
        if is_image && output.is_none() {
            let image = TensorDesc::channels_last(node.dtype(), node.dims())?;
            if let Some(desc) = image.reshaped(row_major.dims()) {
                let copy = self.schedule.temporary(image);
                self.reorder(source, Place { desc, ..copy })?;
                return Ok(copy);
            }
        }
        let copy = self.destination(value, row_major, row_major);
        self.reorder(source, copy)?;
        Ok(Place { desc: *node.desc(), ..copy })
    }

    fn compute(&mut self, value: Value, node: &Node, problem: &Problem) -> Result<Place> {
        let reads: Vec<_> = node.inputs().iter().map(|input| self.places[input.index()]).collect();
        let write = self.destination(value, *node.desc(), self.layout(value, problem, &reads)?);
        let mut parts =
            Computation::new(problem.op().clone(), problem.post_ops().to_vec(), problem.dst().clone());
        parts.for_each_read(|operand| {
            if let Source::Input(position) = operand.source {
                operand.desc = reads[position].desc;
            }
        });
        parts.dst.desc = write.desc;
        let problem = Problem::new(parts.op, parts.post_ops, parts.dst)?;
        let node = Some((node.name().into(), Purpose::Computes(vec![value])));
        self.schedule.push(Task::new(node, problem, reads, write));
        Ok(write)
    }

    fn reorder(&mut self, value: Value, write: Place) -> Result<()> {
        let read = self.places[value.index()];
        let problem =
            Problem::new(Op::Pointwise { src: read.desc.into() }, Vec::new(), Operand::new(write.desc))?;
        let node = Some((self.graph[value].name().into(), Purpose::Reorders(value)));
        self.schedule.push(Task::new(node, problem, vec![read], write));
        Ok(())
    }

    /// An output is written straight into the caller's memory.
    fn destination(&mut self, value: Value, row_major: TensorDesc, preferred: TensorDesc) -> Place {
        match self.usages[value.index()].output {
            Some(index) => Place::whole(Storage::Output(index), row_major),
            None => self.schedule.temporary(preferred),
        }
    }

    /// Images are channels-last and matrices row-major. Any other result follows the memory order of its first input
    /// that is not broadcast.
    fn layout(&self, value: Value, problem: &Problem, reads: &[Place]) -> Result<TensorDesc> {
        let (dtype, dims) = (problem.dst().dtype(), problem.dst().dims());
        let orders_every_axis = |desc: &&TensorDesc| {
            desc.rank() == dims.len()
                && dims.iter().zip(desc.strides()).all(|(&dim, &stride)| dim == 1 || stride > 0)
        };
        let main_input = reads.iter().map(|read| &read.desc).find(orders_every_axis);
        match (problem.op(), main_input) {
            _ if self.usages[value.index()].is_image => TensorDesc::channels_last(dtype, dims),
            (Op::Attention(_), _) => {
                match self.usages[value.index()].transposed_by.and_then(|by| self.graph[by].as_view()) {
                    // Writing in the order of the transpose that merges the heads makes that transpose a free view.
                    Some(ViewOp::Transpose(order)) => TensorDesc::dense(dtype, dims, order.iter().copied()),
                    _ => TensorDesc::new(dtype, dims),
                }
            }
            (Op::MatMul(_), _) | (_, None) => TensorDesc::new(dtype, dims),
            (_, Some(main)) => TensorDesc::dense(dtype, dims, main.memory_order().into_iter()),
        }
    }
}

fn slides_a_window(problem: &Problem) -> bool {
    matches!(problem.op(), Op::Conv(_) | Op::Pool { .. })
}
