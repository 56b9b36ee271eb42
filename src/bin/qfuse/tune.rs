//! `qfuse tune`.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use qfuse::tune::{Candidate, Timing, Trial, Tuner, Tuning};
use qfuse::{Result, plan};
use serde_json::{Value, json};

use super::args::{Common, TuneOptions, Workloads};
use super::console::{self, Status, count, invalid, note, print, progress, say, time};
use super::output::Output;
use super::plot;
use super::workload::{self, Workload};

/// How many of a lone kernel's fastest trials are printed.
const SHOWN_TRIALS: usize = 8;

pub fn tune(common: &Common, workloads: &Workloads, options: &TuneOptions) -> Result<Status> {
    let texts = workload::texts(workloads)?;
    if texts.len() > 1 && (options.dump.is_some() || options.plot.is_some()) {
        return Err(invalid("--dump and --plot take one model or problem"));
    }
    let plot = options.plot.as_deref().map(Output::new);
    let mut devices = Vec::new();
    workload::each(common, &texts, |text| {
        let (start, mut tuned) = (Instant::now(), Vec::new());
        let batches = options.batches.iter().map(|&batch| Some(batch as usize));
        for batch in batches.chain(options.batches.is_empty().then_some(None)) {
            let workload = workload::read(text, workloads, batch)?;
            // A refusal is most useful before the budget has been spent.
            let read = workload::files(workloads, &workload);
            plot.iter().try_for_each(|plot| plot.check(&read))?;
            for name in ["schedule.json", "problems.txt"] {
                options.dump.iter().try_for_each(|folder| Output::new(&folder.join(name)).check(&read))?;
            }
            if devices.is_empty() {
                devices = common.open_devices()?;
            }
            let (setup, progress) = (&workloads.setup, &progress("tuning, in seconds"));
            let tuner = Tuner {
                options: plan::Options { progress, ..setup.options(!setup.no_fuse) },
                budget: options.budget.or(workloads.all_configs.then_some(Duration::MAX)),
                again: options.again,
            };
            let tuning = tuner.tune(&devices, workload.to_tune()).map_err(|error| error.context(text))?;
            tuning.unsaved().inspect(|cause| note(format_args!("the results were not saved: {cause}")));
            tuned.push((workload, tuning));
        }
        let tunings: Vec<_> = tuned.iter().map(|(_, tuning)| tuning).collect();
        let (workload, best) =
            &tuned[options.aim.select(tunings.iter().copied()).expect("there is a batch size")];
        let report = Report { text, tunings, best, elapsed: start.elapsed() };
        if common.json { print(report.json(workload)) } else { report.print() }?;
        if let Some(folder) = &options.dump {
            let files = best.dump_files(workload.to_tune(), &workloads.setup.options(true).fuser)?;
            dump(folder, &files, &workload::files(workloads, workload))?;
        }
        if let Some(plot) = &plot {
            plot.write(|mut file, _| file.write_all(plot::svg(best).as_bytes()))?;
        }
        Ok(Status::Success)
    })
}

/// Writes the files into `folder`, or none of them if any is refused.
fn dump(folder: &Path, files: &BTreeMap<String, String>, read: &[PathBuf]) -> Result<()> {
    files.keys().try_for_each(|name| Output::new(&folder.join(name)).check(read))?;
    files.iter().try_for_each(|(name, text)| {
        let path = folder.join(name);
        let parent = path.parent().unwrap_or(folder);
        fs::create_dir_all(parent).map_err(|cause| invalid(cause).context(parent.display()))?;
        Output::new(&path).write(|mut file, _| file.write_all(text.as_bytes()))
    })
}

struct Report<'a> {
    text: &'a str,
    /// One for each batch size.
    tunings: Vec<&'a Tuning>,
    best: &'a Tuning,
    elapsed: Duration,
}

impl Report<'_> {
    fn candidates(&self) -> impl Iterator<Item = (&Tuning, &Candidate)> {
        self.tunings.iter().flat_map(|&tuning| tuning.candidates().iter().map(move |each| (tuning, each)))
    }

    fn measured(&self) -> usize {
        self.tunings.iter().map(|tuning| tuning.measured()).sum()
    }

    fn json(&self, workload: &Workload<'_>) -> Value {
        let candidates: Vec<_> =
            self.candidates().map(|(tuning, each)| candidate_json(tuning, each)).collect();
        let selected = self.candidates().position(|(_, each)| std::ptr::eq(each, self.best.selected().0));
        json!({
            if let Workload::Model(_) = workload { "model" } else { "problem" }: self.text,
            "candidates": candidates,
            "selected": selected,
            "measured": self.measured(),
            "seconds": self.elapsed.as_secs_f64(),
        })
    }

    fn print(&self) -> Result<()> {
        say!("{}", self.text)?;
        let headings = [">batch", "device", "fusion", ">untuned", ">tuned", ">transfers", ">samples/s", ""];
        console::table(headings, self.candidates().map(|(tuning, each)| candidate_row(tuning, each)))?;
        let (winner, timing) = self.best.selected();
        say!()?;
        print_kernels(winner, timing)?;
        for (problem, trials) in self.candidates().flat_map(|(_, candidate)| &candidate.trials) {
            for (config, error) in
                trials.iter().filter_map(|trial| Some((&trial.config, trial.error.as_ref()?)))
            {
                say!("  rejected {config} for {problem}: {error}")?;
            }
        }
        let effort = match self.measured() {
            0 => "from the cache".into(),
            measured => format!("{} in {}", count(measured, "timing"), console::duration(self.elapsed)),
        };
        let (batch, rate) = (self.best.samples(), self.best.samples_per_second(timing));
        say!(
            "\nselected {} {} at batch {batch}: {rate:.0} samples/s ({effort})",
            winner.device.kind(),
            fusion(winner)
        )
    }
}

fn candidate_row(tuning: &Tuning, candidate: &Candidate) -> [String; 8] {
    let [untuned, tuned, transfers, rate, remark] = match &candidate.timing {
        Ok(timing) => [
            timing.untuned_us.map_or("failed".into(), time),
            timing.budget_s.map_or("-".into(), |_| time(timing.us)),
            time(timing.transfer_us),
            format!("{:.0}", tuning.samples_per_second(timing)),
            if std::ptr::eq(candidate, tuning.selected().0) { "fastest" } else { "" }.into(),
        ],
        Err(error) => ["failed", "", "", "", &error.to_string()].map(Into::into),
    };
    let (batch, device) = (tuning.samples().to_string(), candidate.device.kind().to_string());
    [batch, device, fusion(candidate).into(), untuned, tuned, transfers, rate, remark]
}

/// The fastest trials of a lone kernel, or the choice for each of several.
fn print_kernels(candidate: &Candidate, timing: &Timing) -> Result<()> {
    let trials = |problem| candidate.trials.get(problem).map_or(&[][..], Vec::as_slice);
    let time_of = |trial: Option<&Trial>| trial.and_then(|trial| trial.us).map_or("-".into(), time);
    if let [step] = &timing.steps[..] {
        let rows =
            trials(&step.problem).iter().filter(|trial| trial.us.is_some()).take(SHOWN_TRIALS).map(|trial| {
                let remark = if trial.config == step.config { "chosen" } else { "" };
                [time_of(Some(trial)), trial.rank.to_string(), trial.config.to_string(), remark.into()]
            });
        return console::table([">time", ">rank", "configuration", ""], rows);
    }
    let rows = timing.steps.iter().map(|step| {
        let trials = trials(&step.problem);
        let untuned = time_of(trials.iter().find(|trial| trial.rank == 0));
        let tuned = time_of(trials.iter().find(|trial| trial.config == step.config));
        [untuned, tuned, trials.len().to_string(), step.problem.clone(), step.config.to_string()]
    });
    console::table([">untuned", ">tuned", ">tried", "kernel", "configuration"], rows)
}

fn candidate_json(tuning: &Tuning, candidate: &Candidate) -> Value {
    let mut object = match &candidate.timing {
        Ok(timing) => {
            let mut object = json!(timing);
            object["samples_per_s"] = tuning.samples_per_second(timing).into();
            for (index, step) in timing.steps.iter().enumerate() {
                object["steps"][index]["trials"] =
                    json!(candidate.trials.get(&step.problem).unwrap_or(&Vec::new()));
            }
            object
        }
        Err(error) => json!({"error": error.to_string()}),
    };
    object["batch"] = tuning.samples().into();
    object["device"] = candidate.device.kind().name().into();
    object["fused"] = candidate.fused.into();
    object
}

fn fusion(candidate: &Candidate) -> &'static str {
    if candidate.fused { "fused" } else { "unfused" }
}
