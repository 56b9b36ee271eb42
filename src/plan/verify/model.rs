//! A plan, step by step.

use std::fmt;

use super::soiled;
use crate::backend::reference::{self, Envelope, Mismatch};
use crate::backend::{Buffer, Stream};
use crate::error::Result;
use crate::graph::{Graph, Node, NodeKind, Value};
use crate::plan::schedule::Purpose;
use crate::plan::{Plan, Progress, Runner, Step};
use crate::tensor::{DType, Tensor, TensorDesc};

/// Something that a plan computes wrongly.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// The position among [`Plan::steps`]. A view, a folded constant and an output of the whole run have none.
    pub step: Option<usize>,
    /// The node or the output, in words.
    pub place: String,
    /// What is wrong there.
    pub mismatch: Mismatch,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.step.iter().try_for_each(|step| write!(f, "step {step}, "))?;
        write!(f, "{}: {}", self.place, self.mismatch)
    }
}

impl Runner {
    /// Checks the plan on `inputs`, and gives all that is wrong.
    ///
    /// Each step is fed the reference's values, and compared with the nodes that it replaced, evaluated one by one
    /// as they were written: so a wrong rule is found as a wrong kernel is, and roundings do not pile up. Then a
    /// whole run, with its shared memory and its recording, must give exactly what the steps give one at a time.
    pub fn verify(&mut self, inputs: &[Tensor], progress: Progress<'_>) -> Result<Vec<Finding>> {
        let whole_run = self.run(inputs)?;
        let plan = self.plan();
        let graph = plan.fused().graph();
        let mut walk = Walk::new(plan)?;
        let given = inputs.iter().map(|input| Traces { reference: input.clone(), device: input.clone() });
        let outputs = evaluate(graph, given, |value, node, read| {
            progress(value.index(), graph.nodes().len());
            walk.node(value, node, &read)
                .map_err(|error| error.context(format_args!("node {:?}", node.name())))
        })?;
        for ((port, traces), result) in plan.outputs().iter().zip(outputs).zip(whole_run) {
            let place = format!("output {:?} of a whole run, beside the steps run one at a time", port.name);
            walk.report(None, place, Envelope::exact(&traces.device).check(&result));
        }
        Ok(walk.findings)
    }
}

/// A value of the fused graph, twice over.
#[derive(Clone)]
struct Traces {
    /// As the reference computes the original nodes.
    reference: Tensor,
    /// As the device computes it from its own earlier results.
    device: Tensor,
}

struct Walk<'a> {
    plan: &'a Plan,
    stream: Stream,
    /// For each value, the step that computes it, if there is one, and then those that reorder it.
    steps: Vec<Vec<usize>>,
    findings: Vec<Finding>,
}

impl<'a> Walk<'a> {
    fn new(plan: &'a Plan) -> Result<Self> {
        let mut steps = vec![Vec::new(); plan.fused().graph().nodes().len()];
        for (index, step) in plan.steps().iter().enumerate() {
            if let Some((_, Purpose::Computes(value) | Purpose::Reorders(value))) = step.task.node {
                steps[value.index()].push(index);
            }
        }
        Ok(Self { plan, stream: plan.device().stream()?, steps, findings: Vec::new() })
    }

    fn node(&mut self, value: Value, node: &Node, read: &[Traces]) -> Result<Traces> {
        let (references, chained): (Vec<_>, Vec<_>) =
            read.iter().map(|traces| (traces.reference.clone(), traces.device.clone())).unzip();
        let expected = envelope(&self.plan.fused().as_written(value)?, &references)?;
        let mut steps = std::mem::take(&mut self.steps[value.index()]).into_iter();
        let step = node.problem().and_then(|_| steps.next());
        let compute = |inputs: &[Tensor]| match (step, node.kind()) {
            (Some(step), _) => self.run(&self.plan.steps()[step], inputs),
            (None, NodeKind::View(view)) => view.apply(&inputs[0]),
            (None, NodeKind::Constant(tensor)) => Ok(tensor.clone()),
            (None, _) => unreachable!("an input is given, and a problem has a step"),
        };
        let (result, device) = (compute(&references)?, compute(&chained)?);
        let place = format!("node {:?}", node.name());
        self.report(step, place.clone(), expected.check(&result));

        let reference = expected.center().clone();
        for reorder in steps {
            let copy = self.run(&self.plan.steps()[reorder], std::slice::from_ref(&reference))?;
            self.report(Some(reorder), place.clone(), Envelope::exact(&reference).check(&copy));
        }
        Ok(Traces { reference, device })
    }

    /// Runs one step alone, in memory of its own.
    fn run(&self, Step { prepared, .. }: &Step, inputs: &[Tensor]) -> Result<Tensor> {
        let (device, problem) = (self.plan.device(), prepared.problem());
        let upload = |(input, &desc): (&Tensor, _)| device.upload(&input.to_layout(desc)?);
        let inputs: Vec<_> = inputs.iter().zip(problem.inputs()).map(upload).collect::<Result<_>>()?;
        let mut dst = soiled(device, problem.dst().desc)?;
        let mut workspace = soiled(device, TensorDesc::new(DType::U8, &[prepared.workspace_bytes()])?)?;
        let views: Vec<_> = inputs.iter().map(Buffer::view).collect();
        prepared.run(&self.stream, &views, dst.view_mut(), workspace.view_mut())?;
        self.stream.download(dst.view())
    }

    fn report(&mut self, step: Option<usize>, place: String, outcome: Result<(), Mismatch>) {
        self.findings.extend(outcome.err().map(|mismatch| Finding { step, place, mismatch }));
    }
}

/// All that the numerics allow for the one output of `graph`.
fn envelope(graph: &Graph, inputs: &[Tensor]) -> Result<Envelope> {
    let mut outputs =
        evaluate(graph, inputs.iter().map(Envelope::exact), |_, node, read| match node.kind() {
            NodeKind::Compute(problem) => reference::envelope(problem, &read, None),
            NodeKind::View(view) => read[0].rearranged(|tensor| view.apply(tensor)),
            NodeKind::Constant(tensor) => Ok(Envelope::exact(tensor)),
            NodeKind::Input => unreachable!("an input is given"),
        })?;
    Ok(outputs.swap_remove(0))
}

/// The outputs of `graph`, where `compute` gives each value from those that its node reads. A value is dropped
/// after its last reader.
fn evaluate<T: Clone>(
    graph: &Graph,
    inputs: impl Iterator<Item = T>,
    mut compute: impl FnMut(Value, &Node, Vec<T>) -> Result<T>,
) -> Result<Vec<T>> {
    let outputs = graph.outputs().iter().map(|port| port.value);
    let mut readers = vec![0_usize; graph.nodes().len()];
    for read in graph.nodes().flat_map(|(_, node)| node.inputs()).copied().chain(outputs.clone()) {
        readers[read.index()] += 1;
    }
    let mut values = vec![None; readers.len()];
    for (port, input) in graph.inputs().iter().zip(inputs) {
        values[port.value.index()] = Some(input);
    }
    let mut read = |values: &mut [Option<T>], value: Value| {
        readers[value.index()] -= 1;
        let slot = &mut values[value.index()];
        if readers[value.index()] == 0 { slot.take() } else { slot.clone() }.expect("nodes are in order")
    };
    for (value, node) in graph.nodes().filter(|(_, node)| !matches!(node.kind(), NodeKind::Input)) {
        let operands = node.inputs().iter().map(|&input| read(&mut values, input)).collect();
        values[value.index()] = Some(compute(value, node, operands)?);
    }
    Ok(outputs.map(|output| read(&mut values, output)).collect())
}
