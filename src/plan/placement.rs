//! Which device a model should run on when the user has named none.

use super::{Options, Plan};
use crate::backend::{Device, Kernel, Prepared};
use crate::error::{Error, Result, error};
use crate::graph::Graph;
use crate::op::Problem;

/// Each return from a GPU to the host waits for the GPU and copies tensors. A model's inputs and outputs may need a few.
const MAX_RETURNS_TO_HOST: usize = 3;

impl Device {
    /// This device if it suits the graph, or else the next one in [`DeviceKind::ALL`](crate::DeviceKind::ALL) that does,
    /// with the reason for each device that was passed over. It is meant for the result of [`best`](Self::best).
    ///
    /// An NVIDIA GPU is passed over if a kernel is missing from the cache and there is no NVRTC to compile it. An Intel GPU
    /// is passed over if the plan would keep returning to the host. Only on those two is the graph planned as a trial.
    pub fn first_suited_to(&self, graph: &Graph, options: &Options<'_>) -> Result<(Self, Vec<Error>)> {
        self.first_passing(|device| {
            let plan = Plan::new(device, graph, options)?;
            check_stays_on_device(plan.steps().iter().map(|step| &*step.prepared))
        })
    }

    /// As [`first_suited_to`](Self::first_suited_to), for one problem.
    pub fn first_suited_to_problem(&self, problem: &Problem) -> Result<(Self, Vec<Error>)> {
        self.first_passing(|device| check_stays_on_device([&device.prepare(problem)?]))
    }
}

/// Refuses kernels that mostly run on the host, or that often return to it.
fn check_stays_on_device<'a>(kernels: impl IntoIterator<Item = &'a Prepared>) -> Result<()> {
    let on_host: Vec<bool> =
        kernels.into_iter().flat_map(Prepared::kernels).map(Kernel::falls_back_to_host).collect();
    let (host_steps, steps) = (on_host.iter().filter(|&&is_host| is_host).count(), on_host.len());
    let returns = on_host.windows(2).filter(|pair| pair == &[false, true]).count();
    if returns > MAX_RETURNS_TO_HOST || 2 * host_steps > steps {
        return Err(error!(Unavailable, "{host_steps} of the plan's {steps} steps would return to the host"));
    }
    Ok(())
}
