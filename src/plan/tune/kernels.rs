//! The searches for a schedule's distinct kernels. They advance together, so that each round keeps every thread
//! compiling, and nothing compiles while anything is timed.

use std::time::{Duration, Instant};

use rayon::prelude::*;

use super::clock::{Deadline, interleaved, screen};
use crate::backend::{Config, Device};
use crate::error::{Result, error};
use crate::plan::program::Program;
use crate::plan::rig::{Rig, cold_sets, copies};
use crate::plan::schedule::{Schedule, Task};
use crate::tune::{Findings, Judge, Kind, Search, Trial, Verdict};

/// Results up to this size are checked for every candidate.
const CHEAP_RESULT_BYTES: usize = 2 << 20;
/// So many of the fastest are timed again, if they are within [`CLOSE`] of the best.
const FINALISTS: usize = 5;
pub(super) const CLOSE: f64 = 1.15;

/// The search for one kernel, with what it runs on.
pub(super) struct Contest {
    device: Device,
    schedule: Schedule,
    /// How many steps it stands for.
    count: usize,
    rig: Rig,
    judge: Judge,
    search: Search,
    /// How many of its trials were made in this run.
    pub measured: usize,
}

impl Contest {
    pub(super) fn new(
        device: &Device,
        task: &Task,
        count: usize,
        kind: Kind,
        search: Search,
    ) -> Result<Self> {
        let (schedule, judge) =
            (Schedule::of_sequence(task.sequence.clone()), Judge::new(task.sequence.clone())?);
        let cold = cold_sets(device, crate::plan::cost::sequence_bytes(&task.sequence));
        let rig =
            Rig::new(device, &schedule, &judge.inputs, if kind == Kind::Step { cold.min(2) } else { cold })?;
        Ok(Self { device: device.clone(), schedule, count, rig, judge, search, measured: 0 })
    }

    fn best_time(&self) -> f64 {
        self.search.best().map_or(f64::INFINITY, Trial::time)
    }

    /// Candidates go to each kernel in proportion to its share of the time.
    fn claim(&self) -> f64 {
        self.count as f64 * self.search.best().map_or(1.0, Trial::time) / self.search.proposed() as f64
    }

    /// Times the candidates, then checks them from the fastest on, so that few large results need be.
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
                // The untuned choice spills only if a chain is too long for any, and something has to run.
                if trial.rank > 0 && copies[0].steps.iter().any(|step| step.prepared.spills()) {
                    return Err(error!(Unsupported, "it spills registers"));
                }
                let (program, mut timer) = (copies[0].clone(), self.rig.timer(copies)?);
                trial.us = Some(screen(|| timer.sample(), best)?);
                Ok(program)
            });
            let at = self.search.trials.len();
            self.search.trials.push(trial);
            self.measured += 1;
            timed.extend(self.unless_failed(at, outcome)?.map(|program| (at, program)));
        }
        let time = |&(at, _): &(usize, Program)| self.search.trials[at].time();
        timed.sort_by(|a, b| time(a).total_cmp(&time(b)));
        let is_cheap = self.judge.destination_before.bytes().len() <= CHEAP_RESULT_BYTES;
        for (at, program) in timed {
            if is_cheap || self.search.trials[at].time() < self.best_time() {
                self.check(at, &program)?;
            }
        }
        Ok(())
    }

    /// A failure is the trial's, unless it has left the device unusable, which would fail every later one too.
    fn unless_failed<T>(&mut self, at: usize, outcome: Result<T>) -> Result<Option<T>> {
        let trial = &mut self.search.trials[at];
        if let Err(error) = &outcome {
            self.rig.stream.wait().map_err(|fault| fault.context(&trial.config))?;
            trial.fail(error);
        }
        Ok(outcome.ok())
    }

    fn check(&mut self, at: usize, program: &Program) -> Result<()> {
        let results = self.rig.results(program, Some(&self.judge.destination_before));
        let Some(results) = self.unless_failed(at, results)? else { return Ok(()) };
        let trials = &mut self.search.trials;
        let wrong = |trial: &mut Trial, mismatch: &_| trial.fail(format_args!("wrong result: {mismatch}"));
        match self.judge.judge(results)? {
            Verdict::Right => trials[at].checked = true,
            Verdict::Wrong(mismatch) => wrong(&mut trials[at], &mismatch),
            Verdict::EarlierWrong(mismatch) => {
                trials.iter_mut().filter(|trial| trial.checked).for_each(|trial| wrong(trial, &mismatch));
                trials[at].checked = true;
            }
        }
        Ok(())
    }

    /// Times the close ones again, in turns and beside the untuned choice, and names the winner.
    pub(super) fn finish(&mut self, deadline: Deadline) -> Result<Findings> {
        let (standings, bar) = (self.search.standings(), CLOSE * self.best_time());
        let finalist = |&(place, at): &(usize, usize)| {
            let trial = &self.search.trials[at];
            (place < FINALISTS || trial.rank == 0) && trial.time() <= bar
        };
        let finalists: Vec<_> =
            standings.into_iter().enumerate().filter(finalist).map(|(_, at)| at).collect();
        let mut winner = None;
        if finalists.len() > 1 && !deadline.has_passed() {
            winner = self.run_final(&finalists)?;
        }
        let winner = winner.or_else(|| Some(self.search.best()?.config.clone()));
        let mut trials = self.search.trials.clone();
        trials.sort_by(|a, b| a.time().total_cmp(&b.time()));
        let reason = trials.iter().find_map(|trial| trial.error.clone()).unwrap_or_default();
        let winner = winner.ok_or_else(|| error!(Device, "no configuration works: {reason}"))?;
        Ok(Findings { winner, trials })
    }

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
            copies.into_iter().map(|each| self.rig.timer(each)).collect::<Result<_>>()?;
        for (&at, time) in right.iter().zip(interleaved(&mut timers)?) {
            self.search.trials[at].us = Some(time);
        }
        let right = right.iter().map(|&at| &self.search.trials[at]);
        Ok(right.min_by(|a, b| a.time().total_cmp(&b.time())).map(|trial| trial.config.clone()))
    }
}

/// Tries candidates until the deadline, and past it for any kernel that has none that works yet.
pub(super) fn search(contests: &mut [Contest], deadline: Deadline, tick: &dyn Fn()) -> Result<()> {
    let threads = rayon::current_num_threads();
    // A lone search learns more from many short rounds. Several fill longer ones, in which fewer threads end up idle.
    let most = threads * (1 + contests.len()).min(4);
    let (mut size, mut each) = (threads, Duration::ZERO);
    loop {
        let (start, mut round) = (Instant::now(), vec![Vec::new(); contests.len()]);
        for (contest, trials) in contests.iter_mut().zip(&mut round) {
            trials.extend(contest.search.best().is_none().then(|| contest.search.propose()).flatten());
        }
        // Even one candidate takes as long to compile as one for each thread.
        let affordable = deadline.left().div_duration_f64(each) as usize;
        let room = if affordable < threads.div_ceil(2) { 0 } else { size.min(affordable) };
        for _ in round.iter().map(Vec::len).sum()..room {
            let open =
                contests.iter_mut().zip(&mut round).filter(|(contest, _)| contest.search.remaining() > 0);
            let Some((contest, trials)) = open.max_by(|a, b| a.0.claim().total_cmp(&b.0.claim())) else {
                break;
            };
            trials.extend(contest.search.propose());
        }
        let count: usize = round.iter().map(Vec::len).sum();
        if count == 0 {
            return Ok(());
        }
        let pairs = contests.iter().zip(&round);
        let candidates =
            pairs.flat_map(|(contest, trials)| trials.iter().map(move |each| (contest, &each.config)));
        let mut prepared = prepare(candidates).into_iter();
        for (contest, trials) in contests.iter_mut().zip(round) {
            contest.run_round(trials.into_iter().zip(&mut prepared).collect(), deadline)?;
            tick();
        }
        // The first round also pays for the reference, so it overstates.
        (size, each) = (most, start.elapsed() / count.max(threads) as u32);
    }
}

fn prepare<'a>(candidates: impl Iterator<Item = (&'a Contest, &'a Config)>) -> Vec<Result<Vec<Program>>> {
    let jobs = candidates
        .map(|(contest, config)| (&contest.device, &contest.schedule, config, contest.rig.set_count()));
    let prepare =
        |(device, schedule, config, sets)| copies(device, schedule, std::slice::from_ref(config), sets);
    Vec::from_iter(jobs).into_par_iter().with_max_len(1).map(prepare).collect()
}
