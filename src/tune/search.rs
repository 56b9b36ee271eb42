//! The order in which a kernel's configurations are tried.
//!
//! The device's cost model finds a good region, but seldom the winner. So the search alternates between the next
//! configuration in the ranking and a local search, which takes the nearest neighbour of the fastest so far.

use std::collections::HashMap;

use crate::backend::Config;
use crate::plan::cache::results::Trial;

/// How many of the fastest have their neighbours tried.
const LEADERS: usize = 4;
/// In the local search, an expected slowdown of this fraction weighs as much as one differing knob.
const SLOWDOWN_PER_KNOB: f64 = 0.05;
/// A template's share of the trials falls with this power of its slowdown against the fastest template.
const TEMPLATE_PENALTY: i32 = 8;

/// Proposes the configurations of one kernel, and holds the trials that have been made.
pub(super) struct Search {
    ranked: Vec<Config>,
    is_proposed: Vec<bool>,
    pub trials: Vec<Trial>,
}

impl Search {
    /// Resumes from the `earlier` trials whose configurations the device still lists.
    pub(super) fn new(ranked: Vec<Config>, earlier: Vec<Trial>) -> Self {
        let mut search = Self { is_proposed: vec![false; ranked.len()], ranked, trials: Vec::new() };
        for trial in earlier {
            if let Some(rank) = search.ranked.iter().position(|config| *config == trial.config) {
                search.is_proposed[rank] = true;
                search.trials.push(Trial { rank, ..trial });
            }
        }
        search
    }

    pub(super) fn proposed(&self) -> usize {
        self.is_proposed.iter().filter(|&&is_proposed| is_proposed).count()
    }

    pub(super) fn remaining(&self) -> usize {
        self.ranked.len() - self.proposed()
    }

    /// The fastest trial whose output was checked and found correct.
    pub(super) fn best(&self) -> Option<&Trial> {
        self.trials.iter().filter(|trial| trial.checked).min_by(|a, b| a.time().total_cmp(&b.time()))
    }

    /// The positions of the trials that have not failed, the fastest first.
    pub(super) fn fastest_first(&self) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.trials.len()).filter(|&at| self.trials[at].us.is_some()).collect();
        order.sort_by(|&a, &b| self.trials[a].time().total_cmp(&self.trials[b].time()));
        order
    }

    /// The next trial, which the caller makes and pushes to `trials`. The first is the untuned choice.
    pub(super) fn propose(&mut self) -> Option<Trial> {
        let neighbour = (self.proposed() % 2 == 1).then(|| self.nearest_to_a_leader()).flatten();
        let rank = neighbour.or_else(|| self.next_in_ranking())?;
        self.is_proposed[rank] = true;
        Some(Trial { config: self.ranked[rank].clone(), rank, us: None, checked: false, error: None })
    }

    /// The rank of the untried configuration that is closest to one of the fastest. Its time is estimated as the worst
    /// of that leader's time and the best time seen with each of its knob values, which favours untried values.
    fn nearest_to_a_leader(&self) -> Option<usize> {
        let fastest_first: Vec<_> = self.fastest_first().into_iter().map(|at| &self.trials[at]).collect();
        let (best, mut fastest_with) = (fastest_first.first()?.time(), HashMap::new());
        for trial in &fastest_first {
            for knob in trial.config.values().enumerate() {
                fastest_with.entry((trial.config.template(), knob)).or_insert(trial.time());
            }
        }
        let distance = |(rank, config): (usize, &Config)| {
            let known =
                config.values().enumerate().filter_map(|knob| fastest_with.get(&(config.template(), knob)));
            let floor = known.copied().fold(best, f64::max);
            let from = |leader: &&Trial| {
                let knobs = leader.config.values().zip(config.values()).filter(|(a, b)| a != b).count();
                knobs as f64 + (leader.time().max(floor) / best - 1.0) / SLOWDOWN_PER_KNOB
            };
            let leaders = fastest_first
                .iter()
                .take(LEADERS)
                .filter(|leader| leader.config.template() == config.template());
            Some((leaders.map(from).min_by(f64::total_cmp)?, rank))
        };
        least(
            self.ranked.iter().enumerate().filter(|&(rank, _)| !self.is_proposed[rank]).filter_map(distance),
        )
    }

    /// The next untried rank. Costs are comparable only within a template, so each template's first configuration is
    /// tried, and after that the faster templates get more trials.
    fn next_in_ranking(&self) -> Option<usize> {
        let mut fastest = HashMap::new();
        for trial in self.fastest_first().into_iter().map(|at| &self.trials[at]) {
            fastest.entry(trial.config.template()).or_insert(trial.time());
        }
        let best = fastest.values().copied().fold(f64::INFINITY, f64::min);
        let mut places = HashMap::new();
        let scores = self.ranked.iter().enumerate().map(|(rank, config)| {
            let place = places.entry(config.template()).and_modify(|place| *place += 1.0).or_insert(0.0);
            // Until it has a time, a template that the device ranks lower is taken to be a little slower.
            let untimed = if config.template() == self.ranked[0].template() { 1.0 } else { 1.3 };
            let slowdown = fastest.get(config.template()).map_or(untimed, |time| time / best);
            (*place * slowdown.powi(TEMPLATE_PENALTY), rank)
        });
        least(scores.filter(|&(_, rank)| !self.is_proposed[rank]))
    }
}

/// The rank with the least score, and of equals the first.
fn least(scored: impl Iterator<Item = (f64, usize)>) -> Option<usize> {
    scored.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, rank)| rank)
}
