//! `qfuse verify`.

use qfuse::plan::{Finding, Runner, Verifier, chosen_config};
use qfuse::{Config, Device, Mismatch, Problem, Result};
use serde_json::json;

use super::args::{Common, Setup, Workloads};
use super::console::{self, Status, count, print, progress, say};
use super::model::Model;
use super::workload::{self, Workload};

pub fn verify(common: &Common, workloads: &Workloads) -> Result<Status> {
    workload::for_each(common, workloads, |device, workload| {
        let passed = match workload {
            Workload::Model(model) => verify_model(device, &model, &workloads.setup, common.json)?,
            Workload::Problem(text, problem) => {
                let checks =
                    check_problem(device, &problem, workloads).map_err(|error| error.context(text))?;
                report_problem(device, text, &checks, common.json)?
            }
        };
        Ok(if passed { Status::Success } else { Status::Mismatch })
    })
}

fn verify_model(device: &Device, model: &Model, setup: &Setup, json: bool) -> Result<bool> {
    let mut runner = Runner::new(model.plan(device, setup, !setup.no_fuse)?)?;
    let findings = runner.verify(&model.inputs(runner.plan())?, &progress("checking steps"));
    let findings = findings.map_err(|error| error.context(model.name()))?;
    let (name, device, steps) = (model.name(), device.kind().name(), runner.plan().steps().len());
    if json {
        let entry = |Finding { step, place, mismatch, .. }: &_| json!({"step": step, "place": place, "reason": mismatch.to_string()});
        let mismatches: Vec<_> = findings.iter().map(entry).collect();
        let ok = findings.is_empty();
        print(
            json!({"model": name, "device": device, "ok": ok, "checked": steps, "mismatches": mismatches}),
        )?;
    } else {
        say!("{name} on {device}: {}", verdict(findings.len(), &count(steps, "step")))?;
        findings.iter().try_for_each(|finding| say!("  {}", console::name(&finding.to_string())))?;
    }
    Ok(findings.is_empty())
}

/// A configuration (`None` for the unfused kernels), and its fault if it has one.
type Check = (Option<Config>, Option<String>);

fn check_problem(device: &Device, problem: &Problem, workloads: &Workloads) -> Result<Vec<Check>> {
    let bounds = workloads.setup.bounds();
    let text = |mismatch: Option<Mismatch>| mismatch.map(|mismatch| mismatch.to_string());
    if workloads.setup.no_fuse {
        return Ok(vec![(None, text(Verifier::new(device, problem)?.unfused(&bounds)?))]);
    }
    let chosen = chosen_config(device, problem, &bounds)?;
    let verifier = Verifier::new(device, problem)?;
    if !workloads.all_configs {
        return Ok(vec![(Some(chosen), text(verifier.fused(&bounds)?))]);
    }
    let configs = device.configurations(problem, &bounds)?;
    // The device listed each of them, so one that fails to run is as wrong as one that miscalculates.
    let outcomes = verifier.configurations(&configs, &progress("checking configurations")).into_iter();
    let faults = outcomes.map(|outcome| outcome.map_or_else(|error| Some(error.to_string()), text));
    Ok(configs.into_iter().map(Some).zip(faults).collect())
}

fn report_problem(device: &Device, text: &str, checks: &[Check], json: bool) -> Result<bool> {
    let wrong: Vec<_> = checks.iter().filter_map(|(config, fault)| Some((config, fault.as_ref()?))).collect();
    let (device, ok) = (device.kind().name(), wrong.is_empty());
    let name =
        |config: &Option<Config>| config.as_ref().map_or("the unfused kernels".into(), Config::to_string);
    if json {
        let mismatches: Vec<_> =
            wrong.iter().map(|(config, fault)| json!({"config": config, "reason": fault})).collect();
        print(
            json!({"problem": text, "device": device, "ok": ok, "checked": checks.len(), "mismatches": mismatches}),
        )?;
    } else {
        let checked =
            if let [(only, _)] = checks { name(only) } else { count(checks.len(), "configuration") };
        say!("{text} on {device}: {}", verdict(wrong.len(), &checked))?;
        wrong.iter().try_for_each(|(config, fault)| say!("  {}: {fault}", name(config)))?;
    }
    Ok(ok)
}

fn verdict(wrong: usize, checked: &str) -> String {
    if wrong == 0 { format!("ok ({checked})") } else { format!("{wrong} WRONG ({checked})") }
}
