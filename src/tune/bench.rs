//! Times one problem: fused, unfused, or in each of its configurations.

use std::time::Duration;

use super::buffers::{BenchBuffers, cold_sets, copies};
use super::timer::Timer;
use crate::backend::{Bounds, Config, Device};
use crate::error::Result;
use crate::op::Problem;
use crate::plan::schedule::Schedule;
use crate::plan::unfuse::unfused;
use crate::plan::{Progress, choice, cost};

/// Random operands for one problem, on the device, which any number of timings share.
///
/// On a GPU the launches rotate over several sets of operands and as many prepared copies of the weights, so that
/// each reads from memory as a layer in a network does. On the processor there is one set.
///
/// ```
/// use qfuse::{Bounds, Device, DeviceKind, tune::Bench};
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
    buffers: BenchBuffers,
}

impl Bench {
    /// Allocates the operands, and fills them with full-range random values.
    pub fn new(device: &Device, problem: &Problem) -> Result<Self> {
        let (ports, sets) = (Schedule::with_ports_of(problem), cold_sets(device, cost::bytes(problem)));
        let buffers = BenchBuffers::new(device, &ports, &problem.random_inputs(0)?, sets)?;
        Ok(Self { device: device.clone(), problem: problem.clone(), buffers })
    }

    /// Times the problem as one kernel, in the configuration that a plan would choose.
    pub fn fused(&mut self, bounds: &Bounds) -> Result<Timer<'_>> {
        self.chosen(&Schedule::of_problem(&self.problem), bounds)
    }

    /// Times the unfused baseline: the operation writing `f32`, then one kernel for each post-op and one for the quantization.
    pub fn unfused(&mut self, bounds: &Bounds) -> Result<Timer<'_>> {
        self.chosen(&unfused(&self.problem)?, bounds)
    }

    /// The median time of each configuration, or why it failed. They are compiled in parallel, between timings.
    pub fn configurations(&mut self, configs: &[Config], progress: Progress<'_>) -> Vec<Result<Duration>> {
        let (schedule, sets) = (Schedule::of_problem(&self.problem), self.buffers.set_count());
        let device = &self.device;
        let prepare = |config: &_| copies(device, &schedule, std::slice::from_ref(config), sets);
        choice::run_each(configs, progress, prepare, |programs| self.buffers.timer(programs)?.median())
    }

    fn chosen(&mut self, schedule: &Schedule, bounds: &Bounds) -> Result<Timer<'_>> {
        let configs = choice::configs(&self.device, schedule, bounds, None)?;
        self.buffers.timer(copies(&self.device, schedule, &configs, self.buffers.set_count())?)
    }
}
