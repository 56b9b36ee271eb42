//! Verifies a plan, one step at a time and then as a whole.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::fmt;
use std::rc::Rc;

use super::poisoned;
use crate::backend::reference::{self, IntervalTensor, Mismatch};
use crate::backend::{Buffer, Stream};
use crate::error::Result;
use crate::graph::{Node, NodeKind, Value};
use crate::op::{Link, Member, Op, Problem};
use crate::plan::schedule::{Place, Purpose};
use crate::plan::{Plan, Progress, Runner, Step};
use crate::tensor::{DType, Tensor, TensorDesc};

/// Something that a plan computes wrongly.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// The position among [`Plan::steps`]. `None` for a view, a folded constant or an output of the whole run.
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
    /// Checks the plan on `inputs`, and returns every mismatch.
    ///
    /// Each step runs on the reference's values and is compared with the original nodes that it replaced. A wrong rule
    /// is therefore found just as a wrong kernel is, and rounding errors do not accumulate. Then a whole run, with its
    /// reused buffers and its replay, must equal the steps run one at a time.
    pub fn verify(&mut self, inputs: &[Tensor], progress: Progress<'_>) -> Result<Vec<Finding>> {
        let whole_run = self.run(inputs)?;
        let plan = self.plan();
        let graph = plan.fused().graph();
        let mut checker = Checker::new(plan)?;
        let given = inputs.iter().map(|input| Results::known(input.clone(), input.clone()));
        let mut done = 0..;
        let outputs = graph.evaluate_in_order(order(plan).into_iter(), given, |value, node, read| {
            progress(done.next().unwrap_or(0), graph.nodes().len());
            checker
                .node(value, node, read)
                .map_err(|error| error.context(format_args!("node {:?}", node.name())))
        })?;
        for ((port, results), result) in plan.outputs().iter().zip(outputs).zip(whole_run) {
            let place = format!("output {:?} of a whole run, beside the steps run one at a time", port.name);
            checker.report(None, place, IntervalTensor::exact(results.device()).check(&result));
        }
        Ok(checker.findings)
    }
}

/// The values in the order of their steps. One that has no step comes before the first step that reads it.
fn order(plan: &Plan) -> Vec<Value> {
    let graph = plan.fused().graph();
    let (mut order, mut is_placed) = (Vec::new(), vec![false; graph.nodes().len()]);
    let mut place = |values: &[Value]| {
        let mut is_new = |value: &Value| !std::mem::replace(&mut is_placed[value.index()], true);
        let new: Vec<_> = values.iter().copied().filter(&mut is_new).collect();
        let (mut unvisited, mut read) = (new.clone(), Vec::new());
        while let Some(value) = unvisited.pop() {
            let inputs: Vec<_> = graph[value].inputs().iter().copied().filter(&mut is_new).collect();
            unvisited.extend(&inputs);
            read.extend(inputs);
        }
        read.sort_unstable();
        order.extend(read.into_iter().chain(new));
    };
    plan.steps().iter().for_each(|step| place(step.task.values()));
    graph.nodes().for_each(|(value, _)| place(&[value]));
    order
}

/// A value of the fused graph, as the reference and as the device compute it. It is set when its step has run, and
/// never for an intermediate result that a sequence does not store.
#[derive(Clone, Default)]
struct Results(Rc<OnceCell<[Tensor; 2]>>);

impl Results {
    fn known(reference: Tensor, device: Tensor) -> Self {
        Self(Rc::new([reference, device].into()))
    }

    fn both(&self) -> &[Tensor; 2] {
        self.0.get().expect("a step reads only what earlier ones have stored")
    }

    /// As the reference computes the original nodes.
    fn reference(&self) -> &Tensor {
        &self.both()[0]
    }

    /// As the device computes it from its own earlier results.
    fn device(&self) -> &Tensor {
        &self.both()[1]
    }
}

/// The stored values of a concat's parts, as the buffer that they share holds them.
fn side_by_side(concat: &Problem, read: &[Results]) -> Result<Results> {
    let Op::Concat { ref sources, axis } = *concat.op() else { unreachable!("only a concat has parts") };
    let dst = concat.dst().desc.with_dtype(sources[0].dtype());
    let op = Op::Concat { sources: sources.iter().map(|source| source.desc.into()).collect(), axis };
    let copy = Problem::new(op, Vec::new(), dst.into())?;
    let [reference, device] = [Results::reference, Results::device].map(|side| {
        let parts = read[..sources.len()].iter().map(|part| side(part).to_row_major());
        reference::evaluate(&copy, &parts.collect::<Result<Vec<_>>>()?)
    });
    Ok(Results::known(reference?, device?))
}

/// A node whose step has yet to run.
struct Pending {
    value: Value,
    read: Vec<Results>,
    result: Results,
}

struct Checker<'a> {
    plan: &'a Plan,
    stream: Stream,
    /// For each value, the step that computes it, and the steps that reorder it.
    writers: Vec<Option<usize>>,
    reorders: Vec<Vec<usize>>,
    pending: Vec<Pending>,
    findings: Vec<Finding>,
}

impl<'a> Checker<'a> {
    fn new(plan: &'a Plan) -> Result<Self> {
        let values = plan.fused().graph().nodes().len();
        let (mut writers, mut reorders) = (vec![None; values], vec![Vec::new(); values]);
        for (index, step) in plan.steps().iter().enumerate() {
            step.task.values().iter().for_each(|value| writers[value.index()] = Some(index));
            if let Some((_, Purpose::Reorders(value))) = step.task.node {
                reorders[value.index()].push(index);
            }
        }
        Ok(Self {
            plan,
            stream: plan.device().stream()?,
            writers,
            reorders,
            pending: Vec::new(),
            findings: Vec::new(),
        })
    }

    fn node(&mut self, value: Value, node: &Node, read: Vec<Results>) -> Result<Results> {
        let result = Results::default();
        let (from_reference, device) = match (node.kind(), self.writers[value.index()]) {
            (NodeKind::View(view), _) => (view.apply(read[0].reference())?, view.apply(read[0].device())?),
            (NodeKind::Constant(tensor), _) => (tensor.clone(), tensor.clone()),
            (NodeKind::Input, _) => unreachable!("an input is given"),
            (NodeKind::Compute(concat), None) => side_by_side(concat, &read)?.both().clone().into(),
            (NodeKind::Compute(_), Some(step)) => {
                self.pending.push(Pending { value, read, result: result.clone() });
                if self.plan.steps()[step].task.values().last() == Some(&value) {
                    self.step(step)?;
                }
                return Ok(result);
            }
        };
        let references: Vec<_> =
            read.iter().map(|results| IntervalTensor::exact(results.reference())).collect();
        let expected = self.plan.fused().expected(value, references)?.allowed;
        self.check(None, value, &expected, &from_reference)?;
        Ok(Results::known(expected.center().clone(), device))
    }

    /// Checks the step that computes the pending nodes. Within a sequence, a member reads the earlier ones' intervals.
    fn step(&mut self, index: usize) -> Result<()> {
        let (step, members) = (&self.plan.steps()[index], std::mem::take(&mut self.pending));
        let sequence = &step.task.sequence;
        let (mut inputs, mut expected) = (BTreeMap::new(), Vec::<IntervalTensor>::new());
        for (member, Pending { value, read, .. }) in members.iter().enumerate() {
            let Member { problem, reads: links } = &sequence.members[member];
            let written = self.plan.fused().graph()[*value].problem().unwrap_or(problem);
            // A concat that runs as a pointwise step reads all its parts as one tensor.
            let merged = read.len() - links.len();
            let first = (merged > 0).then(|| side_by_side(written, read)).transpose()?;
            for (link, results) in links
                .iter()
                .zip(first.as_ref().or(read.first()).into_iter().chain(read.iter().skip(merged + 1)))
            {
                if let Link::Input(input) = *link {
                    inputs.insert(input, results.clone());
                }
            }
            let intervals = read.iter().enumerate().map(|(position, results)| {
                match links[position.saturating_sub(merged)] {
                    Link::Input(_) => IntervalTensor::exact(results.reference()),
                    Link::Result(earlier) => expected[earlier].clone(),
                }
            });
            let original = self.plan.fused().expected(*value, intervals.collect())?;
            self.report(Some(index), self.place(*value), original.overflow);
            expected.push(original.allowed);
        }
        let from_reference = self.run(step, inputs.values().map(|results| results.reference()))?;
        let from_device = self.run(step, inputs.values().map(|results| results.device()))?;
        let given = Vec::from_iter(inputs.values().map(|results| IntervalTensor::exact(results.reference())));
        let caches = &from_reference[sequence.kept.len() + 1..];
        for ((_, allowed), held) in reference::appended(sequence.last(), &given)?.iter().zip(caches) {
            self.report(
                Some(index),
                format!("the cache of {}", self.place(members[0].value)),
                allowed.check(held),
            );
        }
        let stored = sequence.kept.iter().copied().chain([members.len() - 1]);
        for (member, (result, device)) in stored.zip(from_reference.iter().zip(from_device)) {
            self.check(Some(index), members[member].value, &expected[member], result)?;
            members[member].result.0.get_or_init(|| [expected[member].center().clone(), device]);
        }
        Ok(())
    }

    /// Checks a value, and the steps that reorder it.
    fn check(
        &mut self,
        step: Option<usize>,
        value: Value,
        expected: &IntervalTensor,
        result: &Tensor,
    ) -> Result<()> {
        self.report(step, self.place(value), expected.check(result));
        for reorder in std::mem::take(&mut self.reorders[value.index()]) {
            let copies = self.run(&self.plan.steps()[reorder], [expected.center()].into_iter())?;
            self.report(
                Some(reorder),
                self.place(value),
                IntervalTensor::exact(expected.center()).check(&copies[0]),
            );
        }
        Ok(())
    }

    /// Runs one step alone in fresh buffers, and returns every result that it stores, and then any cache that it appends to.
    fn run<'t>(
        &self,
        Step { task, prepared }: &Step,
        inputs: impl Iterator<Item = &'t Tensor>,
    ) -> Result<Vec<Tensor>> {
        let device = self.plan.device();
        let upload = |(input, read): (&Tensor, &Place)| device.upload(&input.to_layout(read.desc)?);
        let mut inputs: Vec<_> = inputs.zip(&task.reads).map(upload).collect::<Result<_>>()?;
        let mut kept: Vec<_> =
            task.kept.iter().map(|place| poisoned(device, place.desc)).collect::<Result<_>>()?;
        let mut dst = poisoned(device, task.write.desc)?;
        let mut workspace = poisoned(device, TensorDesc::new(DType::U8, &[prepared.workspace_bytes()])?)?;
        let views: Vec<_> = inputs.iter_mut().map(Buffer::view_to_append).collect();
        let mut kept_views: Vec<_> = kept.iter_mut().map(Buffer::view_mut).collect();
        prepared.run_keeping(&self.stream, &views, &mut kept_views, dst.view_mut(), workspace.view_mut())?;
        let download = |buffer: &Buffer| task.sequence.unshuffled(self.stream.download(buffer.view())?);
        let caches =
            task.sequence.last().appended_inputs().into_iter().flatten().map(|position| &inputs[position]);
        kept.iter().chain([&dst]).chain(caches).map(download).collect()
    }

    fn place(&self, value: Value) -> String {
        format!("node {:?}", self.plan.fused().graph()[value].name())
    }

    fn report(&mut self, step: Option<usize>, place: String, outcome: Result<(), Mismatch>) {
        self.findings.extend(outcome.err().map(|mismatch| Finding { step, place, mismatch }));
    }
}
