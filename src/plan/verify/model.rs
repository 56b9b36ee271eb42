//! A plan, step by step.

use std::fmt;

use super::soiled;
use crate::backend::reference::{Envelope, Mismatch};
use crate::backend::{Buffer, Stream};
use crate::error::Result;
use crate::graph::{Node, NodeKind, Value};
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
        let outputs = graph.evaluate(given, |value, node, read| {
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
        let expected = self.plan.fused().allowed(value, &references)?;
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
