//! The device memory that a session's runs work in. Runs that may overlap have a workspace each.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::binding::Binding;
use crate::backend::{Buffer, Device, Fence, Staging, Stream, View, ViewMut, check_apart};
use crate::error::Result;
use crate::plan::{Executable, Port, Replay};
use crate::tensor::{DType, Tensor, TensorDesc};

const ALIGNMENT: usize = 256;

/// With this many workspaces still in use on other streams, a run waits its turn for one of them.
const MAX_IDLE_WORKSPACES: usize = 8;

/// The workspaces that no thread is queueing a run in. The device may still be running earlier ones there.
#[derive(Default)]
pub(super) struct Pool {
    idle: Mutex<Vec<Workspace>>,
    /// Those that callers' captured graphs use, with the kernels that the graphs launch.
    captured: Mutex<Vec<(Workspace, Arc<Executable>)>>,
}

pub(super) struct Workspace {
    /// Runs on host tensors are queued here, and recordings are made here.
    stream: Stream,
    arena: Arena,
}

/// The part of a workspace that a run changes.
struct Arena {
    /// Recordings hold addresses in `memory`, so they are dropped first.
    replays: Vec<(Weak<Executable>, Replay)>,
    /// An executable's own workspace, then the derived tensors, and then the copies of host tensors.
    memory: Buffer,
    /// The executable whose derived tensors are in the memory.
    holds: Weak<Executable>,
    staging: Staging,
    /// The end of the last run, and the stream that it was on.
    fence: Fence,
    last_stream: usize,
}

/// One run of a binding.
pub(super) struct Run<'a> {
    pub binding: &'a Binding,
    pub executable: &'a Arc<Executable>,
    /// Whether it is worth recording.
    pub recurs: bool,
    /// Gives the most memory that any shape in use needs.
    pub largest: &'a dyn Fn() -> usize,
}

/// The memory that a run takes, with room for copies of the inputs and outputs if they are on the host.
pub(super) fn bytes_for(executable: &Executable, derived: usize, copies_ports: bool) -> usize {
    let skipped = if copies_ports { 0 } else { executable.inputs.len() - derived };
    let outputs = if copies_ports { &executable.outputs[..] } else { &[] };
    let ports = executable.inputs[skipped..].iter().chain(outputs).map(|port| port.desc.span_bytes());
    ports
        .chain([executable.workspace_bytes()])
        .fold(0, |sum, bytes| sum.saturating_add(bytes.next_multiple_of(ALIGNMENT)))
}

impl Pool {
    /// Queues a run on the caller's stream and memory.
    pub fn run_on(
        &self,
        device: &Device,
        run: &Run<'_>,
        stream: &Stream,
        inputs: &[View<'_>],
        outputs: &mut [ViewMut<'_>],
    ) -> Result<()> {
        if stream.is_recording()? {
            // The caller may replay its graph at any time, so the graph gets a workspace for good.
            let mut workspace =
                Workspace::new(device, bytes_for(run.executable, run.binding.derived.len(), false))?;
            let Workspace { stream: own, arena } = &mut workspace;
            arena.load(device, &Run { largest: &|| 0, ..*run }, own, false)?;
            own.wait()?;
            let queued = arena.launch(&Run { recurs: false, ..*run }, stream, own, inputs, outputs);
            lock(&self.captured).push((workspace, Arc::clone(run.executable)));
            return queued;
        }
        self.with(device, stream.id(), |Workspace { stream: own, arena }| {
            arena.in_turn(stream, |arena| {
                arena.load(device, run, stream, false)?;
                arena.launch(run, stream, own, inputs, outputs)
            })
        })
    }

    /// Runs on host tensors, and waits for the results.
    pub fn run(&self, device: &Device, run: &Run<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let zeros = |port: &Port| Tensor::zeros(port.desc);
        let mut outputs = run.executable.outputs.iter().map(zeros).collect::<Result<Vec<_>>>()?;
        self.with(device, 0, |Workspace { stream, arena }| {
            arena.in_turn(stream, |arena| {
                arena.load(device, run, stream, !device.is_host())?;
                if !device.is_host() {
                    return arena.launch_on_copies(run, stream, inputs, &mut outputs);
                }
                let inputs = Vec::from_iter(inputs.iter().map(Tensor::view));
                arena.launch(
                    run,
                    stream,
                    stream,
                    &inputs,
                    &mut Vec::from_iter(outputs.iter_mut().map(Tensor::view_mut)),
                )
            })
        })?;
        Ok(outputs)
    }

    /// Lends out a workspace that `stream` need not wait for, if there is one or there may be one more.
    fn with(
        &self,
        device: &Device,
        stream: usize,
        work: impl FnOnce(&mut Workspace) -> Result<()>,
    ) -> Result<()> {
        let taken = {
            let mut idle = lock(&self.idle);
            let is_ready =
                |Workspace { arena, .. }: &Workspace| arena.last_stream == stream || arena.fence.has_passed();
            let position =
                idle.iter().rposition(is_ready).or((idle.len() >= MAX_IDLE_WORKSPACES).then_some(0));
            position.map(|position| idle.remove(position))
        };
        let mut workspace = taken.map_or_else(|| Workspace::new(device, 0), Ok)?;
        let outcome = work(&mut workspace);
        lock(&self.idle).push(workspace);
        outcome
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn bytes(len: usize) -> Result<TensorDesc> {
    TensorDesc::new(DType::U8, &[len])
}

impl Workspace {
    fn new(device: &Device, size: usize) -> Result<Self> {
        let stream = device.stream()?;
        let (memory, staging, fence) =
            (device.zeros(bytes(size)?)?, Staging::new(&stream)?, Fence::new(&stream)?);
        let arena = Arena { replays: Vec::new(), memory, holds: Weak::new(), staging, fence, last_stream: 0 };
        Ok(Self { stream, arena })
    }
}

/// An arena's memory, cut up for one run.
struct Parts<'a> {
    workspace: ViewMut<'a>,
    derived: Vec<ViewMut<'a>>,
    rest: ViewMut<'a>,
}

impl<'a> Parts<'a> {
    fn of(memory: &'a mut Buffer, run: &Run<'_>) -> Result<Self> {
        let (workspace, rest) =
            memory.view_mut().split_at(run.executable.workspace_bytes().next_multiple_of(ALIGNMENT))?;
        let (derived, rest) = cut(rest, run.binding.derived.iter().map(Tensor::desc))?;
        Ok(Self { workspace, derived, rest })
    }
}

/// A view for each description from the start of `memory`, and what is left.
fn cut<'a, 'b>(
    mut memory: ViewMut<'a>,
    descs: impl Iterator<Item = &'b TensorDesc>,
) -> Result<(Vec<ViewMut<'a>>, ViewMut<'a>)> {
    let mut views = Vec::new();
    for desc in descs {
        let (own, rest) = memory.split_at(desc.span_bytes().next_multiple_of(ALIGNMENT))?;
        views.push(own.part(0, *desc)?);
        memory = rest;
    }
    Ok((views, memory))
}

impl Arena {
    /// Orders what `work` queues on `stream` after the last run here, and before the next.
    fn in_turn(&mut self, stream: &Stream, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.fence.hold(stream)?;
        let outcome = work(self);
        self.last_stream = stream.id();
        outcome.and(self.fence.signal(stream))
    }

    /// Makes room for a run, and queues the upload of its derived tensors unless they are still there.
    fn load(&mut self, device: &Device, run: &Run<'_>, stream: &Stream, copies_ports: bool) -> Result<()> {
        let (needed, size) =
            (bytes_for(run.executable, run.binding.derived.len(), copies_ports), self.memory.desc().len());
        let is_new = !std::ptr::eq(self.holds.as_ptr(), Arc::as_ptr(run.executable));
        // Freeing waits for the whole GPU, so the memory grows by at least a quarter, and shrinks by at least a half.
        let wanted = match needed > size {
            true if size > 0 => needed + needed / 4,
            true => needed,
            false if is_new => {
                Some((run.largest)().max(needed)).filter(|largest| 2 * largest < size).unwrap_or(size)
            }
            false => size,
        };
        if wanted != size {
            (self.replays, self.holds) = Default::default();
            self.memory = device.zeros(bytes(0)?)?;
            self.memory = device.zeros(bytes(wanted)?).or_else(|_| device.zeros(bytes(needed)?))?;
        }
        if is_new || wanted != size {
            self.holds = Weak::new();
            for (tensor, view) in run.binding.derived.iter().zip(Parts::of(&mut self.memory, run)?.derived) {
                self.staging.write(stream, tensor.bytes(), view)?;
            }
            self.holds = Arc::downgrade(run.executable);
        }
        Ok(())
    }

    fn launch(
        &mut self,
        run: &Run<'_>,
        stream: &Stream,
        own: &Stream,
        inputs: &[View<'_>],
        outputs: &mut [ViewMut<'_>],
    ) -> Result<()> {
        let Parts { workspace, derived, .. } = Parts::of(&mut self.memory, run)?;
        let inputs = Vec::from_iter(inputs.iter().copied().chain(derived.iter().map(ViewMut::view)));
        check_apart(&inputs, outputs, &workspace)?;
        launch(&mut self.replays, run, [stream, own], &inputs, outputs, workspace)
    }

    /// Uploads the inputs, runs, and downloads the outputs.
    fn launch_on_copies(
        &mut self,
        run: &Run<'_>,
        stream: &Stream,
        inputs: &[Tensor],
        outputs: &mut [Tensor],
    ) -> Result<()> {
        let Parts { workspace, derived, rest } = Parts::of(&mut self.memory, run)?;
        let (mut copies, rest) = cut(rest, inputs.iter().map(Tensor::desc))?;
        let (mut results, _) = cut(rest, outputs.iter().map(Tensor::desc))?;
        for (input, copy) in inputs.iter().zip(&mut copies) {
            self.staging.write(stream, input.bytes(), copy.reborrow())?;
        }
        let inputs = Vec::from_iter(copies.iter().chain(&derived).map(ViewMut::view));
        launch(&mut self.replays, run, [stream; 2], &inputs, &mut results, workspace)?;
        for (output, result) in outputs.iter_mut().zip(&results) {
            self.staging.read(stream, result.view(), output.bytes_mut())?;
        }
        stream.wait()
    }
}

/// Queues a run on `stream`. A recurring one is recorded on `own` the first time, and replayed from then on.
fn launch(
    replays: &mut Vec<(Weak<Executable>, Replay)>,
    Run { executable, recurs, .. }: &Run<'_>,
    [stream, own]: [&Stream; 2],
    inputs: &[View<'_>],
    outputs: &mut [ViewMut<'_>],
    mut workspace: ViewMut<'_>,
) -> Result<()> {
    let is_its =
        |(recorded, _): &(Weak<Executable>, _)| std::ptr::eq(recorded.as_ptr(), Arc::as_ptr(executable));
    if *recurs && !replays.iter().any(is_its) {
        replays.retain(|(recorded, _)| recorded.strong_count() > 0);
        replays.push((Arc::downgrade(executable), executable.record(own, workspace.reborrow())?));
    }
    match replays.iter_mut().find(|each| is_its(each)) {
        Some((_, replay)) => executable.replay([stream, own], replay, inputs, outputs, workspace),
        None => executable.run(stream, &Replay::default(), inputs, outputs, workspace),
    }
}
