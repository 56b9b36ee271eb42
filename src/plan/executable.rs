//! A plan's kernels for one set of shapes, without the graphs that explain them: what a session keeps for each shape.

use std::ops::Range;

use super::Port;
use super::program::{Program, Step};
use super::schedule::{Schedule, Storage};
use crate::backend::{Recording, Stream, View, ViewMut};
use crate::error::Result;

/// A recording of fewer steps saves nothing over launching them.
const MIN_RECORDED_STEPS: usize = 3;

pub(crate) struct Executable {
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub(super) program: Program,
}

/// Recordings (CUDA graphs) of the steps that touch nothing but one workspace, in order.
///
/// The steps between them read the caller's inputs or write its outputs. They are launched one by one, so the caller's
/// addresses may differ from run to run.
#[derive(Default)]
pub(crate) struct Replay(Vec<(Range<usize>, Box<dyn Recording>)>);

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

    /// Queues a run. The views match the ports, and `replay` is empty or was recorded with this very workspace.
    pub fn run(
        &self,
        stream: &Stream,
        replay: &Replay,
        inputs: &[View<'_>],
        outputs: &mut [ViewMut<'_>],
        mut workspace: ViewMut<'_>,
    ) -> Result<()> {
        let mut next = 0;
        for (steps, recording) in &replay.0 {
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
                replay.0.extend(stream.record(queue)?.map(|recording| (steps, recording)));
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
