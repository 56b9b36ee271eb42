//! `qfuse explain`, and the descriptions of a plan that other commands share.

use std::collections::BTreeMap;
use std::path::Path;

use qfuse::fuse::{Declined, MultiplyAdds};
use qfuse::plan::{Plan, Port, Step};
use qfuse::{Problem, Result, TensorDesc};
use serde_json::{Value, json};

use super::args::{Common, Setup};
use super::console::{self, bytes, count, invalid, print, say};
use super::model::Model;

pub fn explain(common: &Common, path: &Path, dot: bool, setup: &Setup) -> Result<()> {
    if dot && common.json {
        return Err(invalid("--dot and --json each print a whole document; choose one"));
    }
    let model = Model::open(path, setup)?;
    let (device, fuse) = common.place(&common.open_device()?, model.workload(), setup)?;
    let plan = model.plan(&device, setup, fuse)?;
    let (declined, multiply_adds) = (plan.fused().declined(), plan.fused().multiply_adds());
    if dot {
        return print(plan.fused().to_dot().trim_end());
    }
    if common.json {
        let entry =
            |Declined { node, rule, reason, .. }: &_| json!({"node": node, "rule": rule, "reason": reason});
        return print(json!({
            "model": model.name(),
            "device": plan.device().kind().name(),
            "integer_share": multiply_adds.integer_share(),
            "inputs": ports_json(plan.inputs()),
            "outputs": ports_json(plan.outputs()),
            "memory": memory_json(&plan),
            "steps": plan.steps().iter().map(step_json).collect::<Vec<_>>(),
            "declined": declined.iter().map(entry).collect::<Vec<_>>(),
        }));
    }
    say!("{}", integer_share(multiply_adds))?;
    heading(&model, &plan)?;
    let row = |(index, step): (usize, &Step)| {
        let mark = if step.slow_path().is_some() { " (slow)" } else { "" };
        [index.to_string(), chain(step), result(step), step.node().into(), step.implementation() + mark]
    };
    console::table(
        [">step", "kernel", "result", "node", "implementation"],
        plan.steps().iter().enumerate().map(row),
    )?;
    say!("\n{}", memory(&plan))?;
    slow_paths(&plan)?;
    if declined.is_empty() {
        return say!("no fusion was declined");
    }
    say!("{} declined:", count(declined.len(), "fusion"))?;
    declined.iter().try_for_each(|declined| say!("  {}", console::name(&declined.to_string())))
}

/// Prints each reason for a slow path once, with the steps that it applies to.
fn slow_paths(plan: &Plan) -> Result<()> {
    let mut steps_by_reason = BTreeMap::<_, Vec<_>>::new();
    for (index, reason) in
        plan.steps().iter().enumerate().filter_map(|(index, step)| Some((index, step.slow_path()?)))
    {
        steps_by_reason.entry(reason).or_default().push(index.to_string());
    }
    steps_by_reason.iter().try_for_each(|(reason, steps)| {
        say!("{} on a slow path ({}): {reason}", count(steps.len(), "step"), steps.join(", "))
    })
}

/// The percentage is rounded down, and shows as 0 or 100 only if it is exactly that.
fn integer_share(counts: MultiplyAdds) -> String {
    let Some(share) = counts.integer_share() else {
        return "0% of the arithmetic runs in integers: there is no convolution or matrix product".into();
    };
    let tenths = (1000.0 * share)
        .floor()
        .clamp((counts.integer > 0).into(), if counts.float > 0 { 999.0 } else { 1000.0 });
    let (integer, all) = (counts.integer, counts.integer + counts.float);
    format!("{}% of the arithmetic runs in integers: {integer} of {all} multiply-adds", tenths / 10.0)
}

pub fn heading(model: &Model, plan: &Plan) -> Result<()> {
    let (nodes, steps) = (count(plan.fused().original().problems().count(), "operation"), plan.steps().len());
    say!("{} on {}: {nodes} in {}", model.name(), plan.device().kind(), count(steps, "step"))?;
    let row = |role: &str, port: &Port| [role.into(), port.name.clone(), port.desc.to_string()];
    let inputs = plan.inputs().iter().map(|port| row("input", port));
    console::table(["", "", ""], inputs.chain(plan.outputs().iter().map(|port| row("output", port))))?;
    say!()
}

/// As in `conv + add + relu`, or `pointwise > conv + relu > pool` for a kernel that runs several problems.
pub fn chain(step: &Step) -> String {
    let chain = |op: &str, problem: &Problem| [vec![op], problem.post_op_names()].concat().join(" + ");
    match step.problems()[..] {
        [problem] => chain(step.op(), problem),
        ref problems => {
            problems.iter().map(|problem| chain(problem.op().name(), problem)).collect::<Vec<_>>().join(" > ")
        }
    }
}

pub fn result(step: &Step) -> String {
    let dst = step.destination();
    format!("{}{:?}", dst.dtype(), dst.dims())
}

pub fn step_json(step: &Step) -> Value {
    let problems = step.problems();
    json!({
        "op": step.op(),
        "post_ops": problems.iter().flat_map(|problem| problem.post_op_names()).collect::<Vec<_>>(),
        "impl": step.implementation(),
        "slow_path": step.slow_path(),
        "config": step.config(),
        "node": step.node(),
        "type": step.destination().dtype().name(),
        "shape": step.destination().dims(),
        "problem": step.problem().to_string(),
        "problems": problems.iter().map(ToString::to_string).collect::<Vec<_>>(),
    })
}

pub fn ports_json(ports: &[Port]) -> Value {
    ports.iter().map(|port| port_json(&port.name, &port.desc)).collect()
}

pub fn port_json(name: &str, desc: &TensorDesc) -> Value {
    json!({"name": name, "type": desc.dtype().name(), "shape": desc.dims()})
}

/// The bytes in all, in the workspace, in constants, and in inputs and outputs.
fn memory_parts(plan: &Plan) -> [usize; 4] {
    let ports: usize = plan.inputs().iter().chain(plan.outputs()).map(|port| port.desc.span_bytes()).sum();
    let (workspace, constants) = (plan.workspace_bytes(), plan.constant_bytes());
    [workspace.saturating_add(constants + ports), workspace, constants, ports]
}

pub fn memory(plan: &Plan) -> String {
    let [total, workspace, constants, ports] = memory_parts(plan).map(bytes);
    format!("memory {total}: workspace {workspace}, constants {constants}, inputs and outputs {ports}")
}

pub fn memory_json(plan: &Plan) -> Value {
    let [total, workspace, constants, ports] = memory_parts(plan);
    json!({"total": total, "workspace": workspace, "constants": constants, "inputs_and_outputs": ports})
}
