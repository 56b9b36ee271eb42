//! A plan's kernels for one set of shapes, without the graphs that explain them: what a session keeps for each shape.

use std::ops::Range;

use super::Port;
use super::program::{Program, Step};
use super::schedule::{Schedule, Storage};
use crate::backend::{DevicePtr, Recording, Stream, View, ViewMut};
use crate::error::Result;

/// A recording of fewer steps saves nothing over launching them.
const MIN_RECORDED_STEPS: usize = 3;

pub(crate) struct Executable {
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub(super) program: Program,
}

/// A whole run is recorded once this many in a row have had the same stream and addresses.
const SETTLED_RUNS: usize = 3;

/// An executable's recordings (CUDA graphs) for one workspace.
#[derive(Default)]
pub(crate) struct Replay {
    /// Those of the steps that touch nothing but the workspace, in order. The steps between them read the caller's inputs
    /// or write its outputs. They are launched one by one, so the caller's addresses may differ from run to run.
    parts: Vec<(Range<usize>, Box<dyn Recording>)>,
    /// That of all steps, for a caller that keeps to the same stream and addresses.
    whole: Option<(Caller, Box<dyn Recording>)>,
    /// The caller of the last run, and how many runs in a row it has made.
    latest: (Caller, usize),
}

/// A stream, and the addresses of the inputs and outputs.
type Caller = (usize, Vec<DevicePtr>);

impl Executable {
    pub(super) fn new(schedule: Schedule, program: Program) -> Self {
        Self { inputs: schedule.inputs, outputs: schedule.outputs, program }
    }

    pub(super) fn steps(&self) -> &[Step] {
        &self.program.steps
    }

    pub fn workspace_bytes(&self) -> usize {
        self.program.workspace_bytes()
    }

    /// Queues a run on `stream`. The views match the ports, and `replay` was recorded with this very workspace. If the
    /// caller keeps to its addresses, the whole run is recorded on `own`.
    pub fn replay(
        &self,
        [stream, own]: [&Stream; 2],
        replay: &mut Replay,
        inputs: &[View<'_>],
        outputs: &mut [ViewMut<'_>],
        mut workspace: ViewMut<'_>,
    ) -> Result<()> {
        let views = inputs.iter().copied().chain(outputs.iter().map(ViewMut::view));
        let Some(addresses) = views.map(|view| stream.address_of(view)).collect() else {
            return self.run(stream, replay, inputs, outputs, workspace);
        };
        let caller = (stream.id(), addresses);
        let runs = if replay.latest.0 == caller { replay.latest.1.saturating_add(1) } else { 1 };
        replay.latest = (caller, runs);
        let is_latest = |(caller, _): &&(Caller, _)| *caller == replay.latest.0;
        if runs == SETTLED_RUNS && replay.whole.as_ref().filter(is_latest).is_none() {
            let queue =
                || self.program.run(self.program.all_steps(), own, inputs, outputs, workspace.reborrow());
            replay.whole =
                own.record_for(stream, queue)?.map(|recording| (replay.latest.0.clone(), recording));
        }
        match replay.whole.as_ref().filter(is_latest) {
            Some((_, recording)) => stream.replay(&**recording),
            None => self.run(stream, replay, inputs, outputs, workspace),
        }
    }

    /// As [`replay`](Self::replay), without recording anything. `replay` may be empty.
    pub fn run(
        &self,
        stream: &Stream,
        replay: &Replay,
        inputs: &[View<'_>],
        outputs: &mut [ViewMut<'_>],
        mut workspace: ViewMut<'_>,
    ) -> Result<()> {
        let mut next = 0;
        for (steps, recording) in &replay.parts {
            self.program.run(next..steps.start, stream, inputs, outputs, workspace.reborrow())?;
            stream.replay(&**recording)?;
            next = steps.end;
        }
        self.program.run(next..self.steps().len(), stream, inputs, outputs, workspace)
    }

    /// Records on `stream` without running anything. The result can be replayed on any stream.
    pub fn record(&self, stream: &Stream, mut workspace: ViewMut<'_>) -> Result<Replay> {
        let (mut replay, mut start) = (Replay::default(), 0);
        for run in self.steps().chunk_by(|a, b| is_internal(a) == is_internal(b)) {
            let steps = start..start + run.len();
            start = steps.end;
            if is_internal(&run[0]) && run.len() >= MIN_RECORDED_STEPS {
                let queue = || self.program.run(steps.clone(), stream, &[], &mut [], workspace.reborrow());
                replay.parts.extend(stream.record(queue)?.map(|recording| (steps, recording)));
            }
        }
        Ok(replay)
    }
}

/// A gather or a scatter is never internal, because it reports a bad index to the stream that it is launched on.
fn is_internal(Step { task, .. }: &Step) -> bool {
    let mut places = task.reads.iter().chain([&task.write]);
    places.all(|place| matches!(place.storage, Storage::Temporary(_) | Storage::Constant(_)))
        && !task.sequence.problems().any(|problem| problem.op().indices().is_some())
}
