//! Chooses kernels, fusion and the device by measuring them. Plans and [`Device::prepare`] then use what it found.
//!
//! ```
//! use qfuse::plan::tune::{Subject, Tuner};
//! use qfuse::{Device, DeviceKind};
//!
//! # let folder = tempfile::tempdir().unwrap();
//! let device = Device::new(DeviceKind::Reference)?.with_tuning_folder(folder.path());
//! let problem = "linear 4x64:64x32 s8:s8 add+relu".parse()?;
//! let tuning = Tuner::default().tune(&[device], Subject::Problem(&problem))?;
//! let (winner, timing) = tuning.selected();
//! println!("{} samples a second on {}", tuning.samples_per_second(timing), winner.device.kind());
//! # Ok::<(), qfuse::Error>(())
//! ```

mod clock;
mod dump;
mod kernels;
mod plot;
mod report;
mod subject;
#[cfg(test)]
mod tests;
mod whole;

use std::collections::BTreeMap;
use std::time::Duration;

pub use self::dump::Replay;
pub use self::report::{Aim, Candidate, Tuning};
pub use self::subject::{Choice, Subject, Timing};
pub use crate::tune::Trial;

use self::clock::Deadline;
use self::subject::fusers;
use self::whole::Whole;
use super::{Options, Progress};
use crate::backend::Device;
use crate::error::{Error, Result, ensure};
use crate::fuse::Fuser;
use crate::tune::{Cache, Kind};

const PROBLEM_BUDGET: Duration = Duration::from_secs(10);
const GRAPH_BUDGET: Duration = Duration::from_secs(60);
/// Longer than any search, and short enough for a clock to add.
const LONGEST_BUDGET: Duration = Duration::from_secs(1_000_000);
/// The most that a search is expected to gain. What is further behind, untuned, is not searched.
const REACH: f64 = 1.5;
/// A device that is so many times slower than another, and takes longer than this, is not even timed unfused.
const FAR_BEHIND: f64 = 4.0;
const COSTLY_US: f64 = 10_000.0;

/// How to tune.
#[derive(Clone, Default)]
pub struct Tuner<'a> {
    /// The fuser, whose baseline is tried too, and the bounds. Progress is in seconds of the budget.
    pub options: Options<'a>,
    /// By default 10 s for a problem and 60 s for a graph. However short it is, each candidate is timed untuned and
    /// each kernel is checked. A longer one than last time goes on from there.
    pub budget: Option<Duration>,
    /// Measures afresh what the cache already holds.
    pub again: bool,
}

/// What a run gathers on its way.
struct Log<'a> {
    progress: Progress<'a>,
    budget: Duration,
    deadline: Deadline,
    measured: usize,
    unsaved: Option<Error>,
    /// Those of the candidate being searched.
    trials: BTreeMap<String, Vec<Trial>>,
}

impl Log<'_> {
    fn tick(&self) {
        (self.progress)(
            (self.budget - self.deadline.left()).as_secs() as usize,
            self.budget.as_secs() as usize,
        );
    }

    fn note_saving(&mut self, outcome: Result<()>) {
        self.unsaved = self.unsaved.take().or(outcome.err());
    }
}

/// A candidate in the making.
struct Entrant<'a> {
    candidate: Candidate,
    fuser: Fuser,
    cache: Cache,
    key: String,
    /// Once anything of it has been measured.
    whole: Option<Whole<'a>>,
}

impl<'a> Tuner<'a> {
    /// Tries the subject on each device, fused and unfused, and keeps the results in each device's cache.
    ///
    /// The first device is always searched, and another if it comes near. It is an error only if nothing works.
    pub fn tune(&'a self, devices: &[Device], subject: Subject<'_>) -> Result<Tuning> {
        ensure!(!devices.is_empty(), "there is no device to tune on");
        ensure!(self.options.bounds.pins().is_none(), "a schedule leaves nothing to tune");
        let usual = if let Subject::Graph(_) = subject { GRAPH_BUDGET } else { PROBLEM_BUDGET };
        let budget = self.budget.unwrap_or(usual).min(LONGEST_BUDGET);
        let (progress, deadline) = (self.options.progress, Deadline::after(budget));
        let mut log = Log { progress, budget, deadline, measured: 0, unsaved: None, trials: BTreeMap::new() };

        let mut entrants: Vec<Entrant<'_>> = Vec::new();
        for device in devices {
            for (position, fuser) in fusers(&self.options.fuser).enumerate() {
                let fused = entrants.last().filter(|_| position > 0).and_then(Entrant::timing);
                let best = least_untuned(&entrants, |timing| timing.transfer_us);
                if fused.and_then(|fused| fused.untuned_us) > Some(COSTLY_US.max(FAR_BEHIND * best)) {
                    continue;
                }
                let transfer_us = fused.map(|timing| timing.transfer_us);
                entrants.push(self.enter(device, subject, fuser, transfer_us, &mut log));
            }
        }
        // The first goes last, and gets whatever time the others have not needed.
        while let waiting @ [.., next] = &self.worth_searching(&entrants, budget)[..] {
            let deadline = deadline.share(1.0 / (2 * waiting.len() - 1) as f64);
            self.search(&mut entrants[*next], subject, deadline, &mut log);
        }

        let mut candidates = Vec::new();
        for Entrant { mut candidate, cache, key, whole, .. } in entrants {
            match (&candidate.timing, whole) {
                (Ok(timing), Some(_)) => log.note_saving(cache.store(Kind::Plan, &key, timing)),
                (Ok(timing), None) => {
                    let trials = |Choice { problem, .. }: &Choice| {
                        Some((problem.clone(), cache.trials(subject.kernel_kind(), problem)?))
                    };
                    candidate.trials = timing.steps.iter().filter_map(trials).collect();
                }
                (Err(_), _) => {}
            }
            candidates.push(candidate);
        }
        Tuning::new(subject.samples(), candidates, log.measured, log.unsaved)
    }

    /// Fused and unfused have the same transfers, which are so counted alike.
    fn enter(
        &'a self,
        device: &Device,
        subject: Subject<'_>,
        fuser: Fuser,
        transfer_us: Option<f64>,
        log: &mut Log<'_>,
    ) -> Entrant<'a> {
        let (cache, key, mut whole) = (Cache::of(device, &self.options.bounds), subject.key(&fuser), None);
        let measure = || {
            let timing = whole.insert(Whole::new(self, device, subject, &fuser)?).untuned()?;
            log.measured += 1;
            log.tick();
            Ok(Timing { transfer_us: transfer_us.unwrap_or(timing.transfer_us), ..timing })
        };
        let timing = cache.timing(&key).filter(|_| !self.again).map_or_else(measure, Ok);
        let candidate = Candidate {
            device: device.clone(),
            fused: fuser.fuses_chains(),
            timing,
            trials: BTreeMap::new(),
        };
        Entrant { candidate, fuser, cache, key, whole }
    }

    fn worth_searching(&self, entrants: &[Entrant<'_>], budget: Duration) -> Vec<usize> {
        let best = least_untuned(entrants, |timing| timing.transfer_us);
        let first = entrants.iter().position(|entrant| entrant.timing().is_some());
        let is_worth = |&at: &usize| {
            let Some(timing) = entrants[at].timing() else { return false };
            let hardware = entrants[at].candidate.device.description();
            let best_here = least_untuned(
                entrants.iter().filter(|each| each.candidate.device.description() == hardware),
                |_| 0.0,
            );
            let hope = timing.untuned_us.map_or(0.0, |us| us / REACH);
            let is_near = hope <= best_here && hope + timing.transfer_us <= best;
            (is_near || Some(at) == first) && timing.budget_s.is_none_or(|given| given < budget.as_secs_f64())
        };
        (0..entrants.len()).filter(is_worth).collect()
    }

    fn search(
        &'a self,
        entrant: &mut Entrant<'a>,
        subject: Subject<'_>,
        deadline: Deadline,
        log: &mut Log<'_>,
    ) {
        let Entrant { candidate, fuser, whole, .. } = entrant;
        candidate.timing = candidate.timing.clone().and_then(|timing| {
            let made =
                whole.take().map_or_else(|| Whole::new(self, &candidate.device, subject, fuser), Ok)?;
            let tuned = whole.insert(made).tune(timing, deadline, log)?;
            log.measured += 1;
            Ok(Timing { budget_s: Some(log.budget.as_secs_f64()), ..tuned })
        });
        candidate.trials = std::mem::take(&mut log.trials);
    }
}

impl Entrant<'_> {
    fn timing(&self) -> Option<&Timing> {
        self.candidate.timing.as_ref().ok()
    }
}

fn least_untuned<'a>(entrants: impl IntoIterator<Item = &'a Entrant<'a>>, plus: fn(&Timing) -> f64) -> f64 {
    let timings = entrants.into_iter().filter_map(Entrant::timing);
    timings.filter_map(|timing| Some(timing.untuned_us? + plus(timing))).fold(f64::INFINITY, f64::min)
}
