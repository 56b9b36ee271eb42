//! Times one problem: fused, unfused, or in each of its configurations.

use std::time::Duration;

use rayon::prelude::*;

use super::program::Program;
use super::runner::Ports;
use super::schedule::Schedule;
use super::unfuse::unfused;
use super::{Progress, Timer, choice, cost};
use crate::backend::{Bounds, Config, Device, DeviceKind, Stream};
use crate::error::Result;
use crate::op::Problem;

/// A little over twice the L2 of an H100: a launch finds nothing that its last turn left in the cache.
const ROTATION_BYTES: usize = 110_000_000;
const MOST_SETS: usize = 48;

/// Random operands for one problem, on the device, which any number of timings share.
///
/// On a GPU the launches rotate over several sets of operands and as many prepared copies of the weights, so that
/// each reads from memory as a layer in a network does. On the processor there is one set.
///
/// ```
/// use qfuse::{Bounds, Device, DeviceKind, plan::Bench};
///
/// let problem = "linear 4x64:64x32 s8:s8 add+relu".parse()?;
/// let mut bench = Bench::new(&Device::new(DeviceKind::Reference)?, &problem)?;
/// let fused = bench.fused(&Bounds::default())?.median()?;
/// let unfused = bench.unfused(&Bounds::default())?.median()?;
/// println!("{fused:?} beside {unfused:?}");
/// # Ok::<(), qfuse::Error>(())
/// ```
pub struct Bench {
    device: Device,
    problem: Problem,
    stream: Stream,
    sets: Vec<Ports>,
}

impl Bench {
    /// Fills the sets with full-range random values.
    pub fn new(device: &Device, problem: &Problem) -> Result<Self> {
        let count = match device.kind() {
            DeviceKind::Cpu | DeviceKind::Reference => 1,
            _ => (ROTATION_BYTES / cost::bytes(problem).max(1) + 1).clamp(2, MOST_SETS),
        };
        let inputs = problem.random_inputs(0)?;
        let set = |_| {
            let inputs = inputs.iter().map(|input| device.upload(input)).collect::<Result<_>>()?;
            Ok(Ports { inputs, outputs: vec![device.zeros(problem.dst().desc)?] })
        };
        let sets = (0..count).map(set).collect::<Result<_>>()?;
        Ok(Self { device: device.clone(), problem: problem.clone(), stream: device.stream()?, sets })
    }

    /// The problem as one kernel, in the configuration that a plan would choose.
    pub fn fused(&mut self, bounds: &Bounds) -> Result<Timer<'_>> {
        self.chosen(&Schedule::of_problem(&self.problem), bounds)
    }

    /// The same product writing `f32`, then one kernel for each post-op and one for the quantization.
    pub fn unfused(&mut self, bounds: &Bounds) -> Result<Timer<'_>> {
        self.chosen(&unfused(&self.problem)?, bounds)
    }

    /// The median time of each configuration, or why it failed. They are compiled in parallel, between timings.
    pub fn configurations(&mut self, configs: &[Config], progress: Progress<'_>) -> Vec<Result<Duration>> {
        let (schedule, sets) = (Schedule::of_problem(&self.problem), self.sets.len());
        let mut times = Vec::new();
        for batch in choice::batches(configs) {
            progress(times.len(), configs.len());
            let device = &self.device;
            let prepare = |config| copies(device, &schedule, std::slice::from_ref(config), sets);
            let prepared: Vec<_> = batch.par_iter().map(prepare).collect();
            times.extend(prepared.into_iter().map(|programs| self.timer(programs?)?.median()));
        }
        times
    }

    fn chosen(&mut self, schedule: &Schedule, bounds: &Bounds) -> Result<Timer<'_>> {
        let configs = choice::configs(&self.device, schedule, bounds)?;
        self.timer(copies(&self.device, schedule, &configs, self.sets.len())?)
    }

    fn timer(&mut self, programs: Vec<Program>) -> Result<Timer<'_>> {
        let Self { stream, sets, .. } = self;
        let (stream, count, mut workspace) = (&*stream, sets.len(), programs[0].workspace()?);
        Timer::new(stream, count, move |launch| {
            let program = &programs[launch % programs.len()];
            sets[launch % count].run(program, program.all_steps(), stream, &mut workspace)
        })
    }
}

/// One program for each set of operands, or a single one if it holds no weights.
fn copies(device: &Device, schedule: &Schedule, configs: &[Config], sets: usize) -> Result<Vec<Program>> {
    let copy = || Program::prepare(device, schedule, configs, &|_, _| {});
    // The first compiles the kernels, which the others then find in the cache.
    let first = copy()?;
    let count = if first.constant_bytes() == 0 { 1 } else { sets };
    let mut copies: Vec<_> = (1..count).into_par_iter().map(|_| copy()).collect::<Result<_>>()?;
    copies.push(first);
    Ok(copies)
}
