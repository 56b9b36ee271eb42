//! Verifies one problem on random operands.

use crate::backend::reference::{self, IntervalTensor, Mismatch};
use crate::backend::{Bounds, Buffer, Config, Device, Stream};
use crate::error::Result;
use crate::op::Problem;
use crate::plan::program::Program;
use crate::plan::schedule::Schedule;
use crate::plan::unfuse::unfused;
use crate::plan::{Progress, choice};
use crate::tensor::{DType, Tensor, TensorDesc};

/// Random operands for one problem and the reference's answer, which any number of checks share.
///
/// Each check gives the mismatch, if there is one.
pub struct Verifier {
    device: Device,
    problem: Problem,
    stream: Stream,
    inputs: Vec<Tensor>,
    destination_before: Tensor,
    expected: IntervalTensor,
    /// What the inputs that the problem appends to may hold afterwards, with their positions.
    appended: Vec<(usize, IntervalTensor)>,
}

impl Verifier {
    /// Computes the reference's answer.
    pub fn new(device: &Device, problem: &Problem) -> Result<Self> {
        let inputs = problem.random_inputs(0)?;
        let destination_before = Tensor::random(problem.dst().desc, 1)?;
        let exact: Vec<_> = inputs.iter().map(IntervalTensor::exact).collect();
        Ok(Self {
            device: device.clone(),
            problem: problem.clone(),
            stream: device.stream()?,
            inputs,
            appended: reference::appended(problem, &exact)?,
            expected: reference::intervals(problem, &exact, Some(&destination_before))?,
            destination_before,
        })
    }

    /// Checks the problem as one kernel, in the configuration that a plan would choose.
    pub fn fused(&self, bounds: &Bounds) -> Result<Option<Mismatch>> {
        self.chosen(&Schedule::of_problem(&self.problem), bounds)
    }

    /// Checks the kernels of [`Bench::unfused`](crate::tune::Bench::unfused).
    pub fn unfused(&self, bounds: &Bounds) -> Result<Option<Mismatch>> {
        self.chosen(&unfused(&self.problem)?, bounds)
    }

    /// Checks each configuration. They are compiled in parallel and run one at a time.
    pub fn configurations(
        &self,
        configs: &[Config],
        progress: Progress<'_>,
    ) -> Vec<Result<Option<Mismatch>>> {
        let schedule = Schedule::of_problem(&self.problem);
        let device = &self.device;
        let prepare = |config: &_| Program::prepare(device, &schedule, std::slice::from_ref(config));
        choice::run_each(configs, progress, prepare, |program| self.check(&program))
    }

    fn chosen(&self, schedule: &Schedule, bounds: &Bounds) -> Result<Option<Mismatch>> {
        let configs = choice::configs(&self.device, schedule, bounds, None)?;
        self.check(&Program::prepare(&self.device, schedule, &configs)?)
    }

    fn check(&self, program: &Program) -> Result<Option<Mismatch>> {
        let mut buffers =
            self.inputs.iter().map(|input| self.device.upload(input)).collect::<Result<Vec<_>>>()?;
        let inputs: Vec<_> = buffers.iter_mut().map(Buffer::view_to_append).collect();
        let mut dst = self.device.upload(&self.destination_before)?;
        let mut workspace =
            poisoned(&self.device, TensorDesc::new(DType::U8, &[program.workspace_bytes()])?)?;
        program.run(
            program.all_steps(),
            &self.stream,
            &inputs,
            &mut [dst.view_mut()],
            workspace.view_mut(),
        )?;
        let caches = self.appended.iter().map(|(position, expected)| (inputs[*position], expected));
        let written = [(dst.view(), &self.expected)].into_iter().chain(caches);
        let checks = written.map(|(view, expected)| Ok(expected.check(&self.stream.download(view)?).err()));
        checks.filter_map(Result::transpose).next().transpose()
    }
}

/// A buffer of 0xff bytes, which are NaN as floats. It exposes a kernel that reads before it writes, or never writes.
pub(crate) fn poisoned(device: &Device, desc: TensorDesc) -> Result<Buffer> {
    let mut tensor = Tensor::zeros(desc)?;
    tensor.bytes_mut().fill(0xff);
    device.upload(&tensor)
}
