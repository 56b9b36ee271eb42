//! A plan, and the passes that make one: fuse, lower, join, choose configurations, prepare.

use std::fmt;
use std::sync::Arc;

use super::cache::{Cache, migrate};
use super::choice::first_unspilled;
use super::executable::Executable;
use super::program::{Program, Progress, Step};
use super::schedule::{Port, Schedule, Task};
use super::{choice, join, lower, random};
use crate::backend::{Bounds, Buffer, Device, Pins, Prepared, Stream, View, ViewMut, check_apart};
use crate::error::{Result, ensure};
use crate::fuse::{Fused, Fuser};
use crate::graph::Graph;
use crate::tensor::{Tensor, TensorDesc};

/// How a graph is planned.
#[derive(Clone)]
pub struct Options<'a> {
    /// The rules. [`Fuser::unfused`] gives the baseline.
    pub fuser: Fuser,
    /// Limits on each step's configuration. A template that they name is used by the steps that it serves.
    pub bounds: Bounds,
    /// Follows the preparation of the steps.
    pub progress: Progress<'a>,
}

impl Default for Options<'_> {
    fn default() -> Self {
        Self { fuser: Fuser::new(), bounds: Bounds::default(), progress: &|_, _| {} }
    }
}

/// A graph, fused and compiled for one device. It never changes, so threads can share it.
///
/// It runs on the caller's memory and stream. A [`Runner`](super::Runner) supplies those for tensors on the host.
pub struct Plan {
    pub(super) fused: Fused,
    pub(super) inputs: Vec<Port>,
    pub(super) outputs: Vec<Port>,
    pub(super) program: Program,
    /// Keeps the general forms of a [resizable](Self::resizable) plan's kernels loaded.
    pub(super) general_kernels: Arc<[Prepared]>,
}

impl Plan {
    /// Fuses the graph, picks layouts, prepares the steps in parallel, and places the values between them.
    ///
    /// It uses whatever [tuning](crate::tune) has found for this device.
    pub fn new(device: &Device, graph: &Graph, options: &Options<'_>) -> Result<Self> {
        let Options { fuser, bounds, .. } = options;
        let tuned = tuned_for(device, graph, options);
        let fused = fuse_for(device, graph, fuser)?;
        let mut schedule = schedule_of(device, &fused, fuser, bounds, tuned.as_ref())?;
        // An earlier release tuned other steps than these, so its result cannot say which of them to join.
        if tuned
            .as_ref()
            .is_some_and(|pins| schedule.tasks.iter().any(|task| !pins.contains_key(&task.signature())))
        {
            schedule = schedule_of(device, &fused, fuser, bounds, None)?;
        }
        let shortlists = choice::shortlists(device, &schedule, bounds, tuned.as_ref())?;
        let program = Program::prepare_by(device, &schedule, options.progress, |step, task| {
            first_unspilled(&shortlists[step], |config| task.prepare(device, config))
        })?;
        Ok(Self {
            fused,
            inputs: schedule.inputs,
            outputs: schedule.outputs,
            program,
            general_kernels: Arc::default(),
        })
    }

    pub(crate) fn into_executable(self) -> Executable {
        Executable { inputs: self.inputs, outputs: self.outputs, program: self.program }
    }

    /// Where it runs.
    pub fn device(&self) -> &Device {
        &self.program.device
    }

    /// The graph before and after fusion, and the fusions that were declined.
    pub fn fused(&self) -> &Fused {
        &self.fused
    }

    /// What each run is given.
    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    /// What each run writes.
    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    /// The kernels, in the order that they run in.
    pub fn steps(&self) -> &[Step] {
        &self.program.steps
    }

    /// The weights, biases, scales and other constants that the steps hold, before the device packs them.
    pub fn constant_bytes(&self) -> usize {
        self.program.constant_bytes()
    }

    /// The memory for the values between steps, and the steps' own scratch memory.
    pub fn workspace_bytes(&self) -> usize {
        self.program.workspace_bytes()
    }

    /// Allocates a workspace of [`workspace_bytes`](Self::workspace_bytes).
    pub fn workspace(&self) -> Result<Buffer> {
        self.program.workspace()
    }

    /// Queues every step on `stream`. It does not compile, allocate on the device or wait, so it can be captured.
    ///
    /// The views match [`inputs`](Self::inputs) and [`outputs`](Self::outputs). The workspace is dense and aligned to
    /// 16 bytes; runs that may overlap need one each.
    pub fn run(
        &self,
        stream: &Stream,
        inputs: &[View<'_>],
        outputs: &mut [ViewMut<'_>],
        workspace: ViewMut<'_>,
    ) -> Result<()> {
        check_ports("input", &self.inputs, inputs.iter().map(View::desc), TensorDesc::same_layout)?;
        check_ports("output", &self.outputs, outputs.iter().map(ViewMut::desc), TensorDesc::same_layout)?;
        let (given, needed) = (workspace.desc().span_bytes(), self.workspace_bytes());
        ensure!(given >= needed, "the workspace has {given} bytes; it needs {needed}");
        check_apart(inputs, outputs, &workspace)?;
        self.program.run(self.program.all_steps(), stream, inputs, outputs, workspace)
    }

    /// Seeded values for each input, as [`Problem::random_inputs`](crate::Problem::random_inputs) makes them.
    /// Indices lie inside their table, and masks are 0 or 1.
    pub fn random_inputs(&self, seed: u64) -> Result<Vec<Tensor>> {
        random::inputs(self.fused.original(), seed)
    }

    /// Host tensors may have any layout.
    pub(super) fn check_inputs(&self, inputs: &[Tensor]) -> Result<()> {
        let fits = |a: &TensorDesc, b: &TensorDesc| a.dtype() == b.dtype() && a.dims() == b.dims();
        check_ports("input", &self.inputs, inputs.iter().map(Tensor::desc), fits)
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Plan({} steps on {})", self.steps().len(), self.device().kind())
    }
}

/// What tuning has found for this very graph.
pub(crate) fn tuned_for(device: &Device, graph: &Graph, options: &Options<'_>) -> Option<Pins> {
    Cache { device, bounds: &options.bounds }.tuned(graph, &options.fuser)
}

pub(crate) fn fuse_for(device: &Device, graph: &Graph, fuser: &Fuser) -> Result<Fused> {
    let reader = device.clone();
    fuser
        .clone()
        .activation_type(move |dtype, zero_point| reader.backend.activation_type(dtype, zero_point))
        .gathering_rows(device.backend.has_gather_kernel())
        .aligning_rows(device.backend.layout_preference().row_alignment)
        .fuse(graph)
}

/// If the plan is pinned or `tuned`, steps are joined only into the sequences that have a configuration there.
pub(crate) fn schedule_of(
    device: &Device,
    fused: &Fused,
    fuser: &Fuser,
    bounds: &Bounds,
    tuned: Option<&Pins>,
) -> Result<Schedule> {
    schedule_joining(device, fused, fuser, |task| {
        let is_listed = match bounds.pins() {
            Some(pins) if bounds.pins_are_released() => {
                migrate::pins_for(pins, &task.signature()).next().is_some()
            }
            pins => pins.or(tuned).is_none_or(|pins| pins.contains_key(&task.signature())),
        };
        is_listed && task.configurations(device, bounds).is_ok()
    })
}

/// `takes` says whether the device should run a joined task.
pub(super) fn schedule_joining(
    device: &Device,
    fused: &Fused,
    fuser: &Fuser,
    takes: impl Fn(&Task) -> bool,
) -> Result<Schedule> {
    let schedule = lower::lower(fused.graph(), device.backend.layout_preference())?;
    if !fuser.fuses_chains() || device.backend.longest_sequence() == 1 {
        return Ok(schedule);
    }
    Ok(join::join(schedule, fused.graph(), |_| device.backend.longest_sequence(), takes))
}

pub(crate) fn check_ports<'a>(
    role: &str,
    ports: &[Port],
    given: impl ExactSizeIterator<Item = &'a TensorDesc>,
    fits: fn(&TensorDesc, &TensorDesc) -> bool,
) -> Result<()> {
    ensure!(given.len() == ports.len(), "{} {role}s were given for {}", given.len(), ports.len());
    for (Port { name, desc }, given) in ports.iter().zip(given) {
        ensure!(fits(given, desc), "{role} {name:?} is {given}, but the plan expects {desc}");
    }
    Ok(())
}
