//! Times one problem: fused, unfused, or in each of its configurations.

use std::time::Duration;

use rayon::prelude::*;

use super::rig::{Rig, cold_sets, copies};
use super::schedule::Schedule;
use super::unfuse::unfused;
use super::{Progress, Timer, choice, cost};
use crate::backend::{Bounds, Config, Device};
use crate::error::Result;
use crate::op::Problem;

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
    rig: Rig,
}

impl Bench {
    /// Fills the sets with full-range random values.
    pub fn new(device: &Device, problem: &Problem) -> Result<Self> {
        let (ports, sets) = (Schedule::with_ports_of(problem), cold_sets(device, cost::bytes(problem)));
        let rig = Rig::new(device, &ports, &problem.random_inputs(0)?, sets)?;
        Ok(Self { device: device.clone(), problem: problem.clone(), rig })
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
        let (schedule, sets) = (Schedule::of_problem(&self.problem), self.rig.set_count());
        let mut times = Vec::new();
        for batch in choice::batches(configs) {
            progress(times.len(), configs.len());
            let device = &self.device;
            let prepare = |config| copies(device, &schedule, std::slice::from_ref(config), sets);
            let prepared: Vec<_> = batch.par_iter().map(prepare).collect();
            times.extend(prepared.into_iter().map(|programs| self.rig.timer(programs?)?.median()));
        }
        times
    }

    fn chosen(&mut self, schedule: &Schedule, bounds: &Bounds) -> Result<Timer<'_>> {
        let configs = choice::configs(&self.device, schedule, bounds, None)?;
        self.rig.timer(copies(&self.device, schedule, &configs, self.rig.set_count())?)
    }
}
