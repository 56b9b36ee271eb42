//! One subject on one device, fused or unfused: its untuned time, its kernels' searches, and the trials of their
//! runners-up among their real neighbours.

use super::clock::{Deadline, beats, interleaved, screen};
use super::kernels::{self, CLOSE, Contest};
use super::subject::{Choice, Subject, Timing};
use super::{Log, Tuner};
use crate::backend::{Config, Device, Pins};
use crate::error::Result;
use crate::fuse::{Fused, Fuser};
use crate::plan::choice::{self, Group};
use crate::plan::program::Program;
use crate::plan::rig::{Rig, cold_sets, copies};
use crate::plan::schedule::Schedule;
use crate::plan::unfuse::unfused;
use crate::plan::{cost, fuse_for, random, schedule_of};
use crate::tensor::Tensor;
use crate::tune::{Cache, Findings, Kind, Search, Trial};

/// The most that are tried in the whole plan, for each kernel.
const RUNNERS_UP: usize = 3;

pub(super) struct Whole<'a> {
    tuner: &'a Tuner<'a>,
    device: Device,
    /// Absent for a problem.
    graph: Option<(Fused, Fuser)>,
    schedule: Schedule,
    inputs: Vec<Tensor>,
    sets: usize,
    kind: Kind,
}

impl<'a> Whole<'a> {
    pub(super) fn new(
        tuner: &'a Tuner<'a>,
        device: &Device,
        subject: Subject<'_>,
        fuser: &Fuser,
    ) -> Result<Self> {
        let (graph, schedule, inputs, sets) = match subject {
            Subject::Problem(problem) => {
                let schedule =
                    if fuser.fuses_chains() { Schedule::of_problem(problem) } else { unfused(problem)? };
                (None, schedule, problem.random_inputs(0)?, cold_sets(device, cost::bytes(problem)))
            }
            Subject::Graph(graph) => {
                let fused = fuse_for(device, graph, fuser)?;
                let schedule = schedule_of(device, &fused, fuser, &tuner.options.bounds, None)?;
                let inputs = random::inputs(graph, 0)?;
                (Some((fused, fuser.clone())), schedule, inputs, 1)
            }
        };
        Ok(Self { tuner, device: device.clone(), graph, schedule, inputs, sets, kind: subject.kernel_kind() })
    }

    /// With the device's own choices. If those do not run, the search may yet find some that do.
    pub(super) fn untuned(&self) -> Result<Timing> {
        let (rig, pins) = (self.rig()?, self.untuned_pins()?);
        let timer = self.programs(&self.schedule, &pins).and_then(|programs| rig.timer(programs));
        let untuned_us = timer.and_then(|mut timer| screen(|| timer.sample(), f64::INFINITY)).ok();
        let copy = || {
            let ports = &mut rig.sets.borrow_mut()[0];
            for (input, buffer) in self.inputs.iter().zip(&mut ports.inputs) {
                // A view with gaps is copied in one piece, which only a new buffer can take.
                match input.desc().is_dense() {
                    true => rig.stream.upload(input, buffer.view_mut())?,
                    false => *buffer = self.device.upload(input)?,
                }
            }
            ports.outputs.iter().try_for_each(|output| rig.stream.download(output.view()).map(drop))
        };
        let transfer_us = screen(|| rig.stream.time(copy), f64::INFINITY)?;
        let (us, steps) = (untuned_us.unwrap_or(f64::INFINITY), choices(&self.schedule, &pins));
        Ok(Timing { budget_s: None, untuned_us, us, transfer_us, steps })
    }

    /// Searches, and confirms the outcome against the untuned plan.
    pub(super) fn tune(&self, before: Timing, deadline: Deadline, log: &mut Log<'_>) -> Result<Timing> {
        let is_graph = self.graph.is_some();
        let mut found = self.search(deadline.share(if is_graph { 0.72 } else { 0.96 }), log)?;
        let winners =
            found.iter().map(|(group, findings)| (group.signature.clone(), findings.winner.clone()));
        let (mut pins, untuned) = (winners.collect::<Pins>(), self.untuned_pins()?);
        if deadline.has_passed() && before.untuned_us.is_some() && pins == super::subject::pins(&before.steps)
        {
            return Ok(before);
        }
        let (rig, mut schedule) = (self.rig()?, self.schedule.clone());
        let mut tuned = self.programs(&schedule, &pins)?;
        let baseline = self.programs(&schedule, &untuned);
        if is_graph {
            let share =
                |(group, found): &(Group, Findings)| group.steps.len() as f64 * found.trials[0].time();
            found.sort_by(|a, b| share(b).total_cmp(&share(a)));
            let deadline = deadline.share(0.9);
            self.try_runners_up(&rig, &found, &mut tuned[0], &mut pins, deadline.share(0.5), log)?;
            self.try_apart(&rig, &mut schedule, &mut tuned[0], &mut pins, deadline)?;
        }

        let mut timers = vec![rig.timer(tuned)?];
        timers.extend(baseline.and_then(|programs| rig.timer(programs)).ok());
        let times = interleaved(&mut timers)?;
        let (us, untuned_us) = (times[0], times.get(1).copied());
        let is_right = |trial: &Trial| trial.rank == 0 && trial.checked;
        let may_stay_untuned = is_graph && found.iter().all(|(_, found)| found.trials.iter().any(is_right));
        let (us, steps) = match untuned_us {
            Some(untuned_us) if may_stay_untuned && untuned_us < us => {
                (untuned_us, choices(&self.schedule, &untuned))
            }
            _ => (us, choices(&schedule, &pins)),
        };
        Ok(Timing { untuned_us, us, steps, ..before })
    }

    fn search(&self, deadline: Deadline, log: &mut Log<'_>) -> Result<Vec<(Group, Findings)>> {
        let (device, bounds) = (&self.device, &self.tuner.options.bounds);
        let (cache, kind) = (Cache::of(device, bounds), self.kind);
        let (groups, mut contests) = (choice::groups(&self.schedule), Vec::new());
        for (group, ranked) in groups.iter().zip(choice::rankings(device, &self.schedule, &groups, bounds)?) {
            let earlier = cache.trials(kind, &group.signature).filter(|_| !self.tuner.again);
            let ranked = choice::unspilled_first(device, group.task(&self.schedule), ranked);
            let search = Search::new(ranked, earlier.unwrap_or_default());
            contests.push(Contest::new(device, group.task(&self.schedule), group.steps.len(), kind, search)?);
        }
        kernels::search(&mut contests, deadline.share(0.9), &|| log.tick())?;
        let finish = |(group, mut contest): (Group, Contest)| {
            let findings =
                contest.finish(deadline).map_err(|error| group.task(&self.schedule).blame(error))?;
            log.note_saving(cache.store(kind, &group.signature, &findings));
            log.measured += contest.measured;
            log.trials.insert(group.signature.clone(), findings.trials.clone());
            Ok((group, findings))
        };
        groups.into_iter().zip(contests).map(finish).collect()
    }

    /// A step's speed depends on its neighbours: on how their launches overlap, and on what they leave in the cache.
    fn try_runners_up(
        &self,
        rig: &Rig,
        found: &[(Group, Findings)],
        program: &mut Program,
        pins: &mut Pins,
        deadline: Deadline,
        log: &mut Log<'_>,
    ) -> Result<()> {
        let mut holder = rig.timer(vec![program.clone()])?;
        for (place, (group, findings)) in
            (0..RUNNERS_UP).flat_map(|place| found.iter().map(move |f| (place, f)))
        {
            if deadline.has_passed() {
                break;
            }
            let bar = CLOSE * findings.trials[0].time();
            let close = findings.trials.iter().filter(|trial| trial.checked && trial.time() <= bar);
            let Some(trial) = close.filter(|trial| trial.config != findings.winner).nth(place) else {
                continue;
            };
            let changed = program.with_config(&group.steps, &trial.config)?;
            let mut challenger = rig.timer(vec![changed.clone()])?;
            if beats(&mut challenger, &mut holder, deadline)? {
                (*program, holder) = (changed, challenger);
                pins.insert(group.signature.clone(), trial.config.clone());
            }
            log.measured += 1;
            log.tick();
        }
        Ok(())
    }

    /// Tries each kernel that is fused across layers against its problems one by one.
    fn try_apart(
        &self,
        rig: &Rig,
        schedule: &mut Schedule,
        program: &mut Program,
        pins: &mut Pins,
        deadline: Deadline,
    ) -> Result<()> {
        let Some((fused, fuser)) = &self.graph else { return Ok(()) };
        let (device, bounds) = (&self.device, &self.tuner.options.bounds);
        let joining_only = |pins: &Pins| {
            let schedule = schedule_of(device, fused, fuser, bounds, Some(pins))?;
            let configs = choice::configs(device, &schedule, bounds, Some(pins))?;
            Program::prepare(device, &schedule, &configs, &|_, _| {})
                .map(|program| (schedule, configs, program))
        };
        let groups = choice::groups(&self.schedule).into_iter();
        let (sequences, lone): (Vec<_>, Vec<_>) =
            groups.partition(|group| group.task(&self.schedule).sequence.only().is_none());
        if !sequences.is_empty() && !deadline.has_passed() {
            // This compiles at once what the trials would compile one after another.
            let _ = joining_only(
                &lone
                    .into_iter()
                    .map(|group| (group.signature.clone(), pins[&group.signature].clone()))
                    .collect(),
            );
        }
        for group in sequences.iter().take_while(|_| !deadline.has_passed()) {
            let mut others = pins.clone();
            others.remove(&group.signature);
            let Ok((apart, configs, changed)) = joining_only(&others) else { continue };
            let timer = |program: &Program| rig.timer(vec![program.clone()]);
            // No search has checked the new kernels, so they must leave the outputs as they are.
            if beats(&mut timer(&changed)?, &mut timer(program)?, deadline)?
                && rig.results(&changed, None)? == rig.results(program, None)?
            {
                (*pins, *program) = (pinned(&apart, configs), changed);
                *schedule = apart;
            }
        }
        Ok(())
    }

    fn rig(&self) -> Result<Rig> {
        Rig::new(&self.device, &self.schedule, &self.inputs, self.sets)
    }

    fn untuned_pins(&self) -> Result<Pins> {
        let device = self.device.clone().untuned();
        Ok(pinned(
            &self.schedule,
            choice::configs(&device, &self.schedule, &self.tuner.options.bounds, None)?,
        ))
    }

    fn programs(&self, schedule: &Schedule, pins: &Pins) -> Result<Vec<Program>> {
        let configs: Vec<_> = schedule.tasks.iter().map(|task| pins[&task.signature()].clone()).collect();
        copies(&self.device, schedule, &configs, self.sets)
    }
}

fn pinned(schedule: &Schedule, configs: Vec<Config>) -> Pins {
    schedule.tasks.iter().map(|task| task.signature()).zip(configs).collect()
}

fn choices(schedule: &Schedule, pins: &Pins) -> Vec<Choice> {
    let choice = |Group { signature, .. }| Choice { config: pins[&signature].clone(), problem: signature };
    choice::groups(schedule).into_iter().map(choice).collect()
}
