//! A plan together with the memory that it runs in.

use std::ops::Range;
use std::sync::Arc;

use super::program::Program;
use super::{Plan, Port};
use crate::backend::{Buffer, Recording, Stream};
use crate::error::Result;
use crate::tensor::Tensor;

/// Runs a plan on host tensors. It owns a stream and the buffers, and replays the steps as one recording (a CUDA
/// graph) where the device can. Threads share the plan and have a runner each.
pub struct Runner {
    // It holds the addresses of everything below, so it is dropped first.
    recording: Option<Box<dyn Recording>>,
    ports: Ports,
    workspace: Buffer,
    stream: Stream,
    plan: Arc<Plan>,
}

impl Runner {
    /// Allocates the inputs, the outputs and the workspace.
    pub fn new(plan: impl Into<Arc<Plan>>) -> Result<Self> {
        let plan: Arc<Plan> = plan.into();
        let allocate =
            |ports: &[Port]| ports.iter().map(|port| plan.device().zeros(port.desc)).collect::<Result<_>>();
        let mut ports = Ports { inputs: allocate(plan.inputs())?, outputs: allocate(plan.outputs())? };
        let (stream, mut workspace) = (plan.device().stream()?, plan.workspace()?);
        let program = &plan.program;
        let recording = stream.record(|| ports.run(program, program.all_steps(), &stream, &mut workspace))?;
        Ok(Self { recording, ports, workspace, stream, plan })
    }

    /// The plan that it runs.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Gives one tensor for each of the plan's outputs. `inputs` are in the plan's order, in any layout.
    pub fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.upload(inputs)?;
        let Self { recording, ports, workspace, stream, plan } = self;
        match recording {
            Some(recording) => stream.replay(&**recording)?,
            None => ports.run(&plan.program, plan.program.all_steps(), stream, workspace)?,
        }
        ports.outputs.iter().map(|output| stream.download(output.view())).collect()
    }

    /// Returns the stream, and a function that queues `steps` on it.
    pub(crate) fn launcher(&mut self, steps: Range<usize>) -> (&Stream, impl FnMut() -> Result<()>) {
        let Self { ports, workspace, stream, plan, .. } = self;
        let stream = &*stream;
        (stream, move || ports.run(&plan.program, steps.clone(), stream, workspace))
    }

    pub(crate) fn upload(&mut self, inputs: &[Tensor]) -> Result<()> {
        self.plan.check_inputs(inputs)?;
        let mut pairs = inputs.iter().zip(&mut self.ports.inputs);
        pairs.try_for_each(|(input, buffer)| self.stream.upload(input, buffer.view_mut()))
    }
}

/// A buffer for each of a plan's inputs and outputs.
pub(crate) struct Ports {
    pub inputs: Vec<Buffer>,
    pub outputs: Vec<Buffer>,
}

impl Ports {
    pub(crate) fn run(
        &mut self,
        program: &Program,
        steps: Range<usize>,
        stream: &Stream,
        workspace: &mut Buffer,
    ) -> Result<()> {
        let inputs: Vec<_> = self.inputs.iter_mut().map(Buffer::view_to_append).collect();
        let mut outputs: Vec<_> = self.outputs.iter_mut().map(Buffer::view_mut).collect();
        program.run(steps, stream, &inputs, &mut outputs, workspace.view_mut())
    }
}
