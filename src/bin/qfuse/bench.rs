//! `qfuse bench`.

use std::time::Duration;

use qfuse::plan::{Plan, Runner, Step, chosen_config, cost};
use qfuse::tune::Bench;
use qfuse::{Config, Device, Problem, Result};
use serde_json::{Value, json};

use super::args::{Common, Workloads};
use super::console::{self, Status, duration, microseconds, print, progress, say, scaled};
use super::explain;
use super::model::Model;
use super::workload::{self, Workload};

/// The fused and the unfused time. Either is `None` if it was not asked for.
#[derive(Clone, Copy)]
pub struct Times {
    pub fused: Option<Duration>,
    pub unfused: Option<Duration>,
}

struct Request<'a> {
    workloads: &'a Workloads,
    no_unfused: bool,
    json: bool,
}

pub fn bench(common: &Common, workloads: &Workloads, no_unfused: bool) -> Result<Status> {
    let request = Request { workloads, no_unfused, json: common.json };
    workload::for_each(common, workloads, |device, workload| {
        match workload {
            Workload::Model(model) => request.model(device, &model)?,
            Workload::Problem(text, problem) => {
                request.problem(device, text, &problem).map_err(|error| error.context(text))?;
            }
        }
        Ok(Status::Success)
    })
}

impl Request<'_> {
    fn model(&self, device: &Device, model: &Model) -> Result<()> {
        let (setup, fuse) = (&self.workloads.setup, !self.workloads.setup.no_fuse);
        let mut runner = Runner::new(model.plan(device, setup, fuse)?)?;
        let inputs = model.inputs(runner.plan())?;
        let whole = Some(runner.timer(&inputs)?.median()?);
        let step_times = runner.step_times(&inputs, &progress("timing steps"))?;
        let baseline = || Runner::new(model.plan(device, setup, false)?)?.timer(&inputs)?.median();
        let times = match fuse {
            true => Times { fused: whole, unfused: (!self.no_unfused).then(baseline).transpose()? },
            false => Times { fused: None, unfused: whole },
        };

        let plan = runner.plan();
        let decoding = setup.decode.zip(whole).map(|(cached, time)| Decoding::new(plan, cached, time));
        let total: Duration = step_times.iter().sum();
        let share = |time: Duration| time.div_duration_f64(total.max(Duration::from_nanos(1)));
        let steps = plan.steps().iter().zip(step_times);
        if self.json {
            let steps = steps.map(|(step, time)| {
                let timing = json!({"us": microseconds(time), "share": share(time)});
                merged([explain::step_json(step), timing, Rates::of_step(step, time).json()])
            });
            let mut details = json!({
                "model": model.name(),
                "inputs": explain::ports_json(plan.inputs()),
                "memory": explain::memory_json(plan),
                "steps": steps.collect::<Vec<_>>(),
            });
            if let Some(decoding) = &decoding {
                details["decode"] = decoding.json();
            }
            return print(merged([device_json(device), times.json(), details]));
        }
        explain::heading(model, plan)?;
        let rows = steps.enumerate().map(|(index, (step, time))| {
            let ([bytes, operations], share) = (Rates::of_step(step, time).text(), 100.0 * share(time));
            let (result, config) = (explain::result(step), step.config().to_string());
            let (index, chain) = (index.to_string(), explain::chain(step));
            [index, duration(time), format!("{share:.1}%"), bytes, operations, chain, result, config]
        });
        let headings =
            [">step", ">time", ">share", ">memory", ">compute", "kernel", "result", "configuration"];
        console::table(headings, rows)?;
        say!("\n{}\n{}", explain::memory(plan), times.text())?;
        decoding.map_or(Ok(()), |decoding| say!("{}", decoding.text()))
    }

    fn problem(&self, device: &Device, text: &str, problem: &Problem) -> Result<()> {
        let bounds = self.workloads.setup.bounds();
        let (config, configs) =
            (chosen_config(device, problem, &bounds)?, device.configurations(problem, &bounds)?);
        let mut bench = Bench::new(device, problem)?;
        let times = Times {
            fused: (!self.workloads.setup.no_fuse).then(|| bench.fused(&bounds)?.median()).transpose()?,
            unfused: (!self.no_unfused).then(|| bench.unfused(&bounds)?.median()).transpose()?,
        };
        let trials = self.workloads.all_configs.then(|| Trial::all(&mut bench, &configs));
        let rates = times.fused.map(|time| Rates::new(problem, time));

        if self.json {
            let mut report = merged([json!({"problem": text}), device_json(device), times.json()]);
            if let Some(rates) = rates {
                report = merged([report, rates.json(), json!({"config": config})]);
            }
            if let Some(trials) = trials {
                report["configs"] = trials.iter().map(Trial::json).collect();
            }
            return print(report);
        }
        say!("{text} on {}\n  {}", device.kind(), times.text())?;
        if let Some([bytes, operations]) = rates.map(|rates| rates.text()) {
            say!("  {bytes}, {operations} with {config}")?;
        }
        let Some(trials) = trials else { return Ok(()) };
        let rows = trials.iter().map(|trial| trial.row(problem));
        console::table([">time", ">memory", ">compute", ">rank", "configuration"], rows)
    }
}

impl Times {
    pub fn json(self) -> Value {
        json!({"fused_us": self.fused.map(microseconds), "unfused_us": self.unfused.map(microseconds)})
    }

    pub fn speedup(self) -> Option<f64> {
        Some(self.unfused?.div_duration_f64(self.fused?)).filter(|ratio| ratio.is_finite())
    }

    fn text(self) -> String {
        let side = |name, time: Option<Duration>| time.map(|time| format!("{name} {}", duration(time)));
        let speedup = self.speedup().map(|ratio| format!("speedup {ratio:.2}x"));
        let parts = [side("fused", self.fused), side("unfused", self.unfused), speedup];
        parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }
}

/// The rates of a decoder's step.
struct Decoding {
    cached: usize,
    steps_per_second: f64,
    weight_bytes: usize,
}

impl Decoding {
    fn new(plan: &Plan, cached: usize, time: Duration) -> Self {
        let problems = plan.steps().iter().flat_map(Step::problems);
        let weight_bytes = problems.map(cost::weight_bytes).sum();
        Self { cached, steps_per_second: time.as_secs_f64().max(1e-9).recip(), weight_bytes }
    }

    fn weight_rate(&self) -> f64 {
        self.weight_bytes as f64 * self.steps_per_second / 1e9
    }

    fn json(&self) -> Value {
        json!({
            "cached": self.cached,
            "tokens_per_s": self.steps_per_second,
            "weight_bytes": self.weight_bytes,
            "weight_gb_per_s": self.weight_rate(),
        })
    }

    fn text(&self) -> String {
        let (Self { cached, steps_per_second, .. }, rate) = (self, scaled(self.weight_rate(), &["GB/s"]));
        format!(
            "{steps_per_second:.1} tokens/s for each sequence with {cached} cached, reading {rate} of weights"
        )
    }
}

/// One configuration's time, and its place in the device's own ranking.
struct Trial<'a> {
    rank: usize,
    config: &'a Config,
    time: Result<Duration>,
}

impl<'a> Trial<'a> {
    /// The fastest first, and the failures last.
    fn all(bench: &mut Bench, configs: &'a [Config]) -> Vec<Self> {
        let times = bench.configurations(configs, &progress("timing configurations"));
        let trial = |(rank, (config, time))| Self { rank, config, time };
        let mut trials: Vec<_> = configs.iter().zip(times).enumerate().map(trial).collect();
        trials.sort_by_key(|trial| *trial.time.as_ref().unwrap_or(&Duration::MAX));
        trials
    }

    fn json(&self) -> Value {
        match &self.time {
            Ok(time) => json!({"config": self.config, "rank": self.rank, "us": microseconds(*time)}),
            Err(error) => json!({"config": self.config, "rank": self.rank, "error": error.to_string()}),
        }
    }

    fn row(&self, problem: &Problem) -> [String; 5] {
        let (rank, config) = (self.rank.to_string(), self.config);
        match &self.time {
            Ok(time) => {
                let [bytes, operations] = Rates::new(problem, *time).text();
                [duration(*time), bytes, operations, rank, config.to_string()]
            }
            Err(error) => ["failed".into(), String::new(), String::new(), rank, format!("{config}: {error}")],
        }
    }
}

/// Bytes and operations, in billions a second.
struct Rates {
    bytes: f64,
    operations: f64,
}

impl Rates {
    fn new(problem: &Problem, time: Duration) -> Self {
        Self::of_work(cost::bytes(problem), cost::operations(problem), time)
    }

    fn of_step(step: &Step, time: Duration) -> Self {
        Self::of_work(step.bytes(), step.problems().into_iter().map(cost::operations).sum(), time)
    }

    fn of_work(bytes: usize, operations: f64, time: Duration) -> Self {
        let nanoseconds = time.as_nanos().max(1) as f64;
        Self { bytes: bytes as f64 / nanoseconds, operations: operations / nanoseconds }
    }

    fn json(&self) -> Value {
        json!({"gb_per_s": self.bytes, "gflop_per_s": self.operations})
    }

    fn text(&self) -> [String; 2] {
        [scaled(self.bytes, &["GB/s"]), scaled(self.operations, &["GFLOP/s", "TFLOP/s"])]
    }
}

fn device_json(device: &Device) -> Value {
    json!({"device": device.kind().name(), "hardware": device.description()})
}

/// One object with the members of several.
fn merged<const COUNT: usize>(objects: [Value; COUNT]) -> Value {
    Value::Object(objects.iter().filter_map(Value::as_object).flat_map(Clone::clone).collect())
}
