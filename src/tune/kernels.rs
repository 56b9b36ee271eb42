//! Searches a schedule's distinct kernels, each timed alone. The searches advance together in rounds: a round compiles
//! on every thread, and is timed only once nothing is compiling.

use std::time::{Duration, Instant};

use rayon::prelude::*;

use super::budget::{Deadline, interleaved, quick_time};
use super::buffers::{BenchBuffers, cold_sets, copies};
use super::checker::{Checker, Verdict};
use super::search::Search;
use crate::backend::{Config, Device};
use crate::error::{Result, error};
use crate::plan::cache::Kind;
use crate::plan::cache::results::{KernelResult, Trial};
use crate::plan::program::Program;
use crate::plan::schedule::{Schedule, Task};
use crate::plan::{choice, cost};

/// Outputs up to this size are checked for every configuration, and larger ones only for those that might win.
const CHEAP_RESULT_BYTES: usize = 2 << 20;
/// How many of the fastest configurations are timed again, if they are within a factor of [`CLOSE`] of the best.
const FINALISTS: usize = 5;
pub(super) const CLOSE: f64 = 1.15;

/// The search for one kernel, with the buffers that it runs on.
pub(super) struct KernelTuner<'a> {
    device: &'a Device,
    schedule: Schedule,
    /// How many of the plan's steps use this kernel.
    uses: usize,
    buffers: BenchBuffers,
    checker: Checker,
    search: Search,
    /// How many of its trials were measured now, rather than read from the cache.
    pub measured: usize,
}

impl<'a> KernelTuner<'a> {
    pub(super) fn new(
        device: &'a Device,
        task: &Task,
        uses: usize,
        kind: Kind,
        ranked: Vec<Config>,
        earlier: Vec<Trial>,
    ) -> Result<Self> {
        let search = Search::new(choice::unspilled_first(device, task, ranked), earlier);
        let (schedule, checker) =
            (Schedule::of_sequence(task.sequence.clone()), Checker::new(task.sequence.clone())?);
        let cold = cold_sets(device, cost::sequence_bytes(&task.sequence));
        let sets = if kind == Kind::Step { cold.min(2) } else { cold };
        let buffers = BenchBuffers::new(device, &schedule, &checker.inputs, sets)?;
        Ok(Self { device, schedule, uses, buffers, checker, search, measured: 0 })
    }

    fn best_time(&self) -> f64 {
        self.search.best().map_or(f64::INFINITY, Trial::time)
    }

    /// The kernel with the highest priority gets the next trial, so trials are proportional to its share of the run time.
    fn priority(&self) -> f64 {
        self.uses as f64 * self.search.best().map_or(1.0, Trial::time) / self.search.proposed() as f64
    }

    /// Times the configurations, then checks them from the fastest on, so that few large outputs need checking.
    fn run_round(
        &mut self,
        candidates: Vec<(Trial, Result<Vec<Program>>)>,
        deadline: Deadline,
    ) -> Result<()> {
        let mut timed = Vec::new();
        for (mut trial, copies) in candidates {
            let best = self.best_time();
            if deadline.has_passed() && best.is_finite() {
                break;
            }
            let outcome = copies.and_then(|copies| {
                // The untuned choice may spill, since it does so only where the alternatives do too.
                if trial.rank > 0 && copies[0].steps.iter().any(|step| step.prepared.spills()) {
                    return Err(error!(Unsupported, "it spills registers"));
                }
                let (program, mut timer) = (copies[0].clone(), self.buffers.timer(copies)?);
                trial.us = Some(quick_time(|| timer.sample(), best)?);
                Ok(program)
            });
            let at = self.search.trials.len();
            self.search.trials.push(trial);
            self.measured += 1;
            timed.extend(self.unless_failed(at, outcome)?.map(|program| (at, program)));
        }
        let time = |&(at, _): &(usize, Program)| self.search.trials[at].time();
        timed.sort_by(|a, b| time(a).total_cmp(&time(b)));
        let is_cheap = self.checker.destination_before.bytes().len() <= CHEAP_RESULT_BYTES;
        for (at, program) in timed {
            if is_cheap || self.search.trials[at].time() < self.best_time() {
                self.check(at, &program)?;
            }
        }
        Ok(())
    }

    /// Records an error as the trial's failure. If it has left the device unusable, the whole search fails instead.
    fn unless_failed<T>(&mut self, at: usize, outcome: Result<T>) -> Result<Option<T>> {
        let trial = &mut self.search.trials[at];
        if let Err(error) = &outcome {
            self.buffers.stream.wait().map_err(|fault| fault.context(&trial.config))?;
            trial.fail(error);
        }
        Ok(outcome.ok())
    }

    fn check(&mut self, at: usize, program: &Program) -> Result<()> {
        let results = self.buffers.results(program, Some(&self.checker.destination_before));
        let Some(results) = self.unless_failed(at, results)? else { return Ok(()) };
        let trials = &mut self.search.trials;
        let wrong = |trial: &mut Trial, mismatch: &_| trial.fail(format_args!("wrong result: {mismatch}"));
        match self.checker.check(results)? {
            Verdict::Correct => trials[at].checked = true,
            Verdict::Wrong(mismatch) => wrong(&mut trials[at], &mismatch),
            Verdict::EarlierWrong(mismatch) => {
                trials.iter_mut().filter(|trial| trial.checked).for_each(|trial| wrong(trial, &mismatch));
                trials[at].checked = true;
            }
        }
        Ok(())
    }

    /// Times the finalists again, interleaved with the untuned choice if that is close, and picks the winner.
    pub(super) fn finish(&mut self, deadline: Deadline) -> Result<KernelResult> {
        let (fastest_first, limit) = (self.search.fastest_first(), CLOSE * self.best_time());
        let finalist = |&(place, at): &(usize, usize)| {
            let trial = &self.search.trials[at];
            (place < FINALISTS || trial.rank == 0) && trial.time() <= limit
        };
        let finalists: Vec<_> =
            fastest_first.into_iter().enumerate().filter(finalist).map(|(_, at)| at).collect();
        let is_contested = finalists.len() > 1 && !deadline.has_passed();
        let winner = if is_contested { self.run_final(&finalists)? } else { None };
        let winner = winner.or_else(|| Some(self.search.best()?.config.clone()));
        let mut trials = self.search.trials.clone();
        trials.sort_by(|a, b| a.time().total_cmp(&b.time()));
        let reason = trials.iter().find_map(|trial| trial.error.clone()).unwrap_or_default();
        let winner = winner.ok_or_else(|| error!(Device, "no configuration works: {reason}"))?;
        Ok(KernelResult { winner, trials })
    }

    /// Returns the fastest of the trials at these positions whose output is correct.
    fn run_final(&mut self, finalists: &[usize]) -> Result<Option<Config>> {
        let prepared = prepare(finalists.iter().map(|&at| (&*self, &self.search.trials[at].config)));
        let mut ready = Vec::new();
        for (&at, copies) in finalists.iter().zip(prepared) {
            let Some(copies) = self.unless_failed(at, copies)? else { continue };
            if !self.search.trials[at].checked && self.search.trials[at].error.is_none() {
                self.check(at, &copies[0])?;
            }
            ready.push((at, copies));
        }
        let (right, copies): (Vec<_>, Vec<_>) =
            ready.into_iter().filter(|&(at, _)| self.search.trials[at].checked).unzip();
        let mut timers: Vec<_> =
            copies.into_iter().map(|each| self.buffers.timer(each)).collect::<Result<_>>()?;
        for (&at, time) in right.iter().zip(interleaved(&mut timers)?) {
            self.search.trials[at].us = Some(time);
        }
        let right = right.iter().map(|&at| &self.search.trials[at]);
        Ok(right.min_by(|a, b| a.time().total_cmp(&b.time())).map(|trial| trial.config.clone()))
    }
}

/// Tries configurations until the deadline, and beyond it for any kernel that has no working one yet.
pub(super) fn search(tuners: &mut [KernelTuner<'_>], deadline: Deadline, tick: &dyn Fn()) -> Result<()> {
    let threads = rayon::current_num_threads();
    // One search learns more from many short rounds. Several can fill longer rounds, which leave fewer threads idle.
    let max_size = threads * (1 + tuners.len()).min(4);
    let (mut size, mut time_per_trial) = (threads, Duration::ZERO);
    loop {
        let (start, mut round) = (Instant::now(), vec![Vec::new(); tuners.len()]);
        for (tuner, trials) in tuners.iter_mut().zip(&mut round) {
            trials.extend(tuner.search.best().is_none().then(|| tuner.search.propose()).flatten());
        }
        // A round takes at least one compilation, so a nearly empty one would overrun the deadline.
        let affordable = deadline.left().div_duration_f64(time_per_trial) as usize;
        let room = if affordable < threads.div_ceil(2) { 0 } else { size.min(affordable) };
        for _ in round.iter().map(Vec::len).sum()..room {
            let open = tuners.iter_mut().zip(&mut round).filter(|(tuner, _)| tuner.search.remaining() > 0);
            let Some((tuner, trials)) = open.max_by(|a, b| a.0.priority().total_cmp(&b.0.priority())) else {
                break;
            };
            trials.extend(tuner.search.propose());
        }
        let count: usize = round.iter().map(Vec::len).sum();
        if count == 0 {
            return Ok(());
        }
        let pairs = tuners.iter().zip(&round);
        let candidates =
            pairs.flat_map(|(tuner, trials)| trials.iter().map(move |each| (tuner, &each.config)));
        let mut prepared = prepare(candidates).into_iter();
        for (tuner, trials) in tuners.iter_mut().zip(round) {
            tuner.run_round(trials.into_iter().zip(&mut prepared).collect(), deadline)?;
            tick();
        }
        // The estimate is high after the first round, which also ran the reference.
        (size, time_per_trial) = (max_size, start.elapsed() / count.max(threads) as u32);
    }
}

fn prepare<'a>(
    candidates: impl Iterator<Item = (&'a KernelTuner<'a>, &'a Config)>,
) -> Vec<Result<Vec<Program>>> {
    let jobs =
        candidates.map(|(tuner, config)| (tuner.device, &tuner.schedule, config, tuner.buffers.set_count()));
    let prepare =
        |(device, schedule, config, sets)| copies(device, schedule, std::slice::from_ref(config), sets);
    Vec::from_iter(jobs).into_par_iter().with_max_len(1).map(prepare).collect()
}
