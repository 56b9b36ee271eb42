//! Runs many problems at once, and reports every failure at the end.

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use fastrand::Rng;
use qfuse::{Bounds, Config, Device, Tensor};
use rayon::prelude::*;

use crate::generate::{self, DEFAULT_COUNT, Scale};
use crate::trial::{Outcome, Trial};

/// The generated problems, as many as `QFUSE_CONFORMANCE_CASES` says.
pub fn problems(scale: Scale) -> Vec<String> {
    let count =
        std::env::var("QFUSE_CONFORMANCE_CASES").map(|count| count.parse().expect("a number of cases"));
    generate::problems(scale, count.unwrap_or(DEFAULT_COUNT))
}

pub struct Suite {
    pub device: Device,
    pub bounds: Bounds,
    /// Whether to run, beside the default configuration, one other of each template.
    pub explores: bool,
    pub check: fn(&Trial, &Tensor) -> Outcome,
}

impl Suite {
    /// Checks the default configuration of each problem against the reference.
    pub fn new(device: Device) -> Self {
        Self { device, bounds: Bounds::default(), explores: false, check: Trial::check }
    }

    pub fn run(&self, problems: &[String]) {
        let (failures, runs) = (Mutex::new(Vec::new()), AtomicUsize::new(0));
        let fail = |text: &str, config: &str, cause: String| {
            let cause: String =
                cause.lines().take(3).collect::<Vec<_>>().join(" | ").chars().take(300).collect();
            let (report, mut failures) =
                (format!("\"{text}\"\n    [{config}] {cause}"), failures.lock().unwrap());
            if failures.is_empty() {
                // Past the test's capture: a fault may take the process with it, or fail every later run.
                std::io::stderr().write_all(format!("first failure: {report}\n").as_bytes()).unwrap();
            }
            failures.push(report);
        };
        // A thread that waits for the reference's loops starts another problem meanwhile, on the same stack.
        let pool = rayon::ThreadPoolBuilder::new().stack_size(256 << 20).build().unwrap();
        pool.install(|| {
            problems.par_iter().enumerate().with_max_len(1).for_each(|(position, text)| {
                let trial = Trial::random(text).unwrap_or_else(|error| panic!("{text}: {error}"));
                let text = trial.problem.to_string();
                let configs = attempt(|| self.configurations(&trial, position));
                for config in
                    configs.map_err(|cause| fail(&text, "no configuration", cause)).unwrap_or_default()
                {
                    runs.fetch_add(1, Ordering::Relaxed);
                    attempt(|| self.run_one(&trial, &config))
                        .unwrap_or_else(|cause| fail(&text, &config.to_string(), cause));
                }
            });
        });
        let (failures, runs) = (failures.into_inner().unwrap(), runs.into_inner());
        let summary = format!("{} failures in {runs} runs of {} problems", failures.len(), problems.len());
        println!("{summary} on {:?}", self.device);
        assert!(failures.is_empty(), "\n{}\n{summary}", failures.join("\n"));
    }

    fn configurations(&self, trial: &Trial, seed: usize) -> Outcome<Vec<Config>> {
        let mut others = self.device.configurations(&trial.problem, &self.bounds)?;
        let mut chosen = vec![others.remove(0)];
        Rng::with_seed(seed as u64).shuffle(&mut others);
        for config in others.into_iter().filter(|_| self.explores) {
            if chosen[1..].iter().all(|earlier| earlier.template() != config.template()) {
                chosen.push(config);
            }
        }
        Ok(chosen)
    }

    fn run_one(&self, trial: &Trial, config: &Config) -> Outcome {
        let prepared = self.device.prepare_with(&trial.problem, config)?;
        (self.check)(trial, &trial.run(&self.device, &prepared)?)
    }
}

fn attempt<T>(work: impl FnOnce() -> Outcome<T>) -> Result<T, String> {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(outcome) => outcome.map_err(|error| error.to_string()),
        Err(panic) => {
            Err(format!("panic: {}", panic.downcast_ref::<String>().map_or("see above", String::as_str)))
        }
    }
}
