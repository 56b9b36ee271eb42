//! The order in which a kernel's configurations are tried.
//!
//! The device's ranking is a fair guide to the region and a poor one to the winner. So proposals take turns: the next
//! in the ranking, and the nearest to those that have proved fast.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::backend::Config;

/// How many of the fastest have their neighbours tried.
const LEADERS: usize = 4;
/// To be presumed slower than the best by this share counts as one more knob away.
const SLOWDOWN_PER_KNOB: f64 = 0.05;
/// A template's turns in the ranking fall with this power of its best time.
const TEMPLATE_PENALTY: i32 = 8;

/// One configuration that was tried.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Trial {
    /// The configuration.
    pub config: Config,
    /// Its place in the device's ranking, where 0 is the untuned choice.
    pub rank: usize,
    /// The time of a launch in microseconds, unless it failed.
    pub us: Option<f64>,
    /// Whether its result was found right. Large results are checked only for those that might win.
    pub checked: bool,
    /// Why it can never be chosen: a wrong result, or a failure to compile or run.
    pub error: Option<String>,
}

impl Trial {
    /// Infinite for a failure.
    pub(crate) fn time(&self) -> f64 {
        self.us.unwrap_or(f64::INFINITY)
    }

    pub(crate) fn fail(&mut self, reason: impl ToString) {
        (self.us, self.checked, self.error) = (None, false, Some(reason.to_string()));
    }
}

pub(crate) struct Search {
    ranked: Vec<Config>,
    is_proposed: Vec<bool>,
    pub trials: Vec<Trial>,
}

impl Search {
    /// Goes on from `earlier` trials, of those that the device still lists.
    pub(crate) fn new(ranked: Vec<Config>, earlier: Vec<Trial>) -> Self {
        let mut search = Self { is_proposed: vec![false; ranked.len()], ranked, trials: Vec::new() };
        for trial in earlier {
            if let Some(rank) = search.ranked.iter().position(|config| *config == trial.config) {
                search.is_proposed[rank] = true;
                search.trials.push(Trial { rank, ..trial });
            }
        }
        search
    }

    pub(crate) fn proposed(&self) -> usize {
        self.is_proposed.iter().filter(|&&is_proposed| is_proposed).count()
    }

    pub(crate) fn remaining(&self) -> usize {
        self.ranked.len() - self.proposed()
    }

    /// The fastest whose result was found right.
    pub(crate) fn best(&self) -> Option<&Trial> {
        self.trials.iter().filter(|trial| trial.checked).min_by(|a, b| a.time().total_cmp(&b.time()))
    }

    /// The positions of the trials that have not failed, the fastest first.
    pub(crate) fn standings(&self) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.trials.len()).filter(|&at| self.trials[at].us.is_some()).collect();
        order.sort_by(|&a, &b| self.trials[a].time().total_cmp(&self.trials[b].time()));
        order
    }

    /// A trial that is yet to be made, and then pushed to `trials`. The first is of the untuned choice.
    pub(crate) fn propose(&mut self) -> Option<Trial> {
        let neighbour = (self.proposed() % 2 == 1).then(|| self.nearest_to_a_leader()).flatten();
        let rank = neighbour.or_else(|| self.next_in_ranking())?;
        self.is_proposed[rank] = true;
        Some(Trial { config: self.ranked[rank].clone(), rank, us: None, checked: false, error: None })
    }

    /// A neighbour is presumed no faster than its leader, nor than the best that has shared any one of its values.
    /// So values that are new come first, and those that have always lost come last.
    fn nearest_to_a_leader(&self) -> Option<usize> {
        let standings: Vec<_> = self.standings().into_iter().map(|at| &self.trials[at]).collect();
        let (best, mut fastest_with) = (standings.first()?.time(), HashMap::new());
        for trial in &standings {
            for knob in trial.config.values().enumerate() {
                fastest_with.entry((trial.config.template(), knob)).or_insert(trial.time());
            }
        }
        let remoteness = |(rank, config): (usize, &Config)| {
            let known =
                config.values().enumerate().filter_map(|knob| fastest_with.get(&(config.template(), knob)));
            let floor = known.copied().fold(best, f64::max);
            let from = |leader: &&Trial| {
                let knobs = leader.config.values().zip(config.values()).filter(|(a, b)| a != b).count();
                knobs as f64 + (leader.time().max(floor) / best - 1.0) / SLOWDOWN_PER_KNOB
            };
            let leaders =
                standings.iter().take(LEADERS).filter(|leader| leader.config.template() == config.template());
            Some((leaders.map(from).min_by(f64::total_cmp)?, rank))
        };
        least(
            self.ranked
                .iter()
                .enumerate()
                .filter(|&(rank, _)| !self.is_proposed[rank])
                .filter_map(remoteness),
        )
    }

    /// Ranks compare only within a template, so each has its first tried, and then turns that suit its times.
    fn next_in_ranking(&self) -> Option<usize> {
        let mut fastest = HashMap::new();
        for trial in self.standings().into_iter().map(|at| &self.trials[at]) {
            fastest.entry(trial.config.template()).or_insert(trial.time());
        }
        let best = fastest.values().copied().fold(f64::INFINITY, f64::min);
        let mut places = HashMap::new();
        let turns = self.ranked.iter().enumerate().map(|(rank, config)| {
            let place = places.entry(config.template()).and_modify(|place| *place += 1.0).or_insert(0.0);
            // Until it has a time, a template that the device ranks lower is taken to be a little slower.
            let untimed = if config.template() == self.ranked[0].template() { 1.0 } else { 1.3 };
            let slowdown = fastest.get(config.template()).map_or(untimed, |time| time / best);
            (*place * slowdown.powi(TEMPLATE_PENALTY), rank)
        });
        least(turns.filter(|&(_, rank)| !self.is_proposed[rank]))
    }
}

/// The rank with the least score, and of equals the first.
fn least(scored: impl Iterator<Item = (f64, usize)>) -> Option<usize> {
    scored.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, rank)| rank)
}
