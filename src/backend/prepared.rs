use std::fmt::{self, Display};
use std::time::Duration;

use super::memory::overlap;
use super::{
    Addresses, Buffer, Config, Device, Kernel, Location, Stream, View, ViewMut, WORKSPACE_ALIGNMENT, verbose,
};
use crate::error::{Result, ensure, error};
use crate::op::{MAX_OPERANDS, Problem, Sequence};
use crate::tensor::{DType, TensorDesc};

/// Each operand, and the destination, may bring scales and zero points. No sequence has more.
pub(crate) const MAX_INPUTS: usize = 3 * (MAX_OPERANDS + 1);

/// A problem compiled and packed for one device. It never changes, so threads can share it.
pub struct Prepared {
    problem: Problem,
    /// What the kernel runs, if the problem is only its last member.
    sequence: Option<Sequence>,
    config: Config,
    device: Device,
    /// A result without elements needs none.
    kernel: Option<Box<dyn Kernel>>,
}

impl Prepared {
    pub(super) fn new(
        problem: Problem,
        config: Config,
        device: Device,
        kernel: Option<Box<dyn Kernel>>,
    ) -> Self {
        Self { problem, sequence: None, config, device, kernel }
    }

    pub(super) fn ending(self, sequence: &Sequence) -> Self {
        Self { sequence: Some(sequence.clone()), ..self }
    }

    /// What it computes.
    pub fn problem(&self) -> &Problem {
        &self.problem
    }

    pub(super) fn sequence(&self) -> Option<&Sequence> {
        self.sequence.as_ref()
    }

    /// The configuration that it was built with.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The name of the code that runs.
    pub fn implementation(&self) -> String {
        self.kernel.as_ref().map_or_else(|| "none".into(), |kernel| kernel.implementation())
    }

    /// See [`Kernel::spills`].
    pub(crate) fn spills(&self) -> bool {
        self.kernel.as_ref().is_some_and(|kernel| kernel.spills())
    }

    /// See [`Kernel::falls_back_to_host`].
    pub(crate) fn falls_back_to_host(&self) -> bool {
        self.kernel.as_ref().is_some_and(|kernel| kernel.falls_back_to_host())
    }

    /// See [`Kernel::listing`].
    pub(crate) fn listing(&self, stem: &str) -> Result<Vec<(String, String)>> {
        self.kernel.as_ref().map_or(Ok(Vec::new()), |kernel| kernel.listing(stem))
    }

    /// The scratch memory that a run needs, at any alignment. Runs that may overlap need one each.
    pub fn workspace_bytes(&self) -> usize {
        match self.kernel.as_ref().map_or(0, |kernel| kernel.workspace_bytes()) {
            0 => 0,
            bytes => bytes + WORKSPACE_ALIGNMENT,
        }
    }

    /// Allocates a workspace of [`workspace_bytes`](Self::workspace_bytes).
    pub fn workspace(&self) -> Result<Buffer> {
        self.device.zeros(TensorDesc::new(DType::U8, &[self.workspace_bytes()])?)
    }

    /// Queues one run on `stream`. It does not compile, allocate or wait, except to log it under `QFUSE_VERBOSE=1`.
    ///
    /// `inputs` match [`Problem::inputs`], in type, shape and layout.
    pub fn run(
        &self,
        stream: &Stream,
        inputs: &[View<'_>],
        dst: ViewMut<'_>,
        workspace: ViewMut<'_>,
    ) -> Result<()> {
        self.run_keeping(stream, inputs, &mut [], dst, workspace)
    }

    /// As [`run`](Self::run). A sequence also writes the earlier results that it keeps.
    pub(crate) fn run_keeping(
        &self,
        stream: &Stream,
        inputs: &[View<'_>],
        kept: &mut [ViewMut<'_>],
        dst: ViewMut<'_>,
        workspace: ViewMut<'_>,
    ) -> Result<()> {
        let (dst, workspace) = (dst.0, workspace.0);
        let expected = self.sequence.as_ref().map_or(self.problem.inputs(), |sequence| &sequence.inputs);
        ensure!(stream.location == self.device.location(), "the stream belongs to another device");
        ensure!(inputs.len() == expected.len(), "{} inputs were given for {}", inputs.len(), expected.len());
        check_view(stream, "the destination", &dst, &self.problem.dst().desc)?;
        self.check_workspace(stream, &workspace, &dst)?;
        let mut addresses = [0; MAX_INPUTS];
        for (position, (input, desc)) in inputs.iter().zip(expected).enumerate() {
            check_view(stream, format_args!("input {position}"), input, desc)?;
            for (name, written) in [("destination", &dst), ("workspace", &workspace)] {
                ensure!(!overlap(&input.span(), &written.span()), "input {position} overlaps the {name}");
            }
            addresses[position] = input.address;
        }
        let kept = self.kept_addresses(stream, kept)?;
        let Some(kernel) = &self.kernel else { return Ok(()) };
        let addresses = Addresses {
            inputs: &addresses[..inputs.len()],
            dst: dst.address,
            kept: &kept,
            workspace: workspace.address.next_multiple_of(WORKSPACE_ALIGNMENT),
        };
        // SAFETY: the checks above are the kernel's conditions.
        let launch = || unsafe { kernel.launch(&*stream.queue, &addresses) };
        if !verbose::is_verbose() {
            return launch();
        }
        // A wait would break the caller's capture.
        let time = if stream.queue.is_recording()? {
            launch().map(|()| Duration::ZERO)
        } else {
            stream.time(launch)
        };
        verbose::log(self.device.kind(), self, time?);
        Ok(())
    }

    /// Only a plan has these views, and it borrows them apart from everything else.
    fn kept_addresses(&self, stream: &Stream, kept: &[ViewMut<'_>]) -> Result<Vec<usize>> {
        let Some(expected) = self.sequence.as_ref().map(Sequence::kept_results) else {
            return Ok(Vec::new());
        };
        ensure!(
            kept.len() == expected.len(),
            "{} kept results were given for {}",
            kept.len(),
            expected.len()
        );
        let address = |(view, desc): (&ViewMut<'_>, _)| {
            check_view(stream, "a kept result", &view.0, &desc).map(|()| view.0.address)
        };
        kept.iter().zip(expected).map(address).collect()
    }

    fn check_workspace(&self, stream: &Stream, workspace: &View<'_>, dst: &View<'_>) -> Result<()> {
        let (given, needed) = (workspace.desc.span_bytes(), self.workspace_bytes());
        if needed > 0 {
            stream.check_location("the workspace", workspace)?;
            ensure!(given >= needed, "the workspace has {given} bytes; it needs {needed}");
            ensure!(given == workspace.desc.len() * workspace.desc.dtype().size(), "the workspace has gaps");
            ensure!(!overlap(&workspace.span(), &dst.span()), "the workspace overlaps the destination");
        }
        Ok(())
    }
}

fn check_view(stream: &Stream, name: impl Display, view: &View<'_>, expected: &TensorDesc) -> Result<()> {
    stream.check_location(&name, view)?;
    ensure!(view.desc.same_layout(expected), "{name} is {}, but {expected} was described", view.desc);
    let alignment =
        if view.location == Location::Host { expected.dtype().size() } else { expected.alignment() };
    if expected.is_empty() || view.address.is_multiple_of(alignment) {
        return Ok(());
    }
    Err(error!(
        Invalid,
        "{name} is not aligned to {alignment} bytes; `aligned_to` describes a lower alignment"
    ))
}

impl fmt::Debug for Prepared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Prepared({} on {})", self.implementation(), self.device.kind())
    }
}
