//! The device buffers that programs are timed on.

use std::cell::RefCell;
use std::time::Duration;

use rayon::prelude::*;

use super::timer::Timer;
use crate::backend::{Buffer, Config, Device, DeviceKind, Stream};
use crate::error::Result;
use crate::plan::program::Program;
use crate::plan::runner::Ports;
use crate::plan::schedule::Schedule;
use crate::plan::verify::poisoned;
use crate::tensor::{DType, Tensor, TensorDesc};

/// The sets of buffers add up to twice the L2 of an H100, so that each is evicted before it is used again.
const ROTATION_BYTES: usize = 110_000_000;
const MAX_SETS: usize = 48;

/// Sets of buffers for a schedule's inputs and outputs. Successive launches use successive sets.
pub(super) struct BenchBuffers {
    pub stream: Stream,
    /// Several timers may exist at once, but one launches at a time.
    sets: RefCell<Vec<Ports>>,
}

impl BenchBuffers {
    pub(super) fn new(device: &Device, schedule: &Schedule, inputs: &[Tensor], sets: usize) -> Result<Self> {
        let set = |_| {
            let inputs = inputs.iter().map(|input| device.upload(input)).collect::<Result<_>>()?;
            let outputs =
                schedule.outputs.iter().map(|port| device.zeros(port.desc)).collect::<Result<_>>()?;
            Ok(Ports { inputs, outputs })
        };
        Ok(Self { stream: device.stream()?, sets: RefCell::new((0..sets).map(set).collect::<Result<_>>()?) })
    }

    pub(super) fn set_count(&self) -> usize {
        self.sets.borrow().len()
    }

    /// Runs the program once in fresh memory, and returns the last step's kept results followed by the outputs.
    ///
    /// The outputs start as `before`, if it is given. They are reallocated, so no earlier timer may be used afterwards.
    pub(super) fn results(&self, program: &Program, before: Option<&Tensor>) -> Result<Vec<Tensor>> {
        let (device, ports) = (&program.device, &mut self.sets.borrow_mut()[0]);
        for output in &mut ports.outputs {
            *output =
                before.map_or_else(|| poisoned(device, *output.desc()), |before| device.upload(before))?;
        }
        let mut workspace = poisoned(device, TensorDesc::new(DType::U8, &[program.workspace_bytes()])?)?;
        ports.run(program, program.all_steps(), &self.stream, &mut workspace)?;
        let stored = program.last_kept(&workspace)?.into_iter().chain(ports.outputs.iter().map(Buffer::view));
        stored.map(|view| self.stream.download(view)).collect()
    }

    /// Times one upload of the inputs and one download of the outputs.
    pub(super) fn time_transfers(&self, device: &Device, inputs: &[Tensor]) -> Result<Duration> {
        let ports = &mut self.sets.borrow_mut()[0];
        self.stream.time(|| {
            for (input, buffer) in inputs.iter().zip(&mut ports.inputs) {
                // A strided tensor is copied together with its gaps, which is only allowed into a new buffer.
                match input.desc().is_dense() {
                    true => self.stream.upload(input, buffer.view_mut())?,
                    false => *buffer = device.upload(input)?,
                }
            }
            ports.outputs.iter().try_for_each(|output| self.stream.download(output.view()).map(drop))
        })
    }

    /// A timer whose launches rotate over the sets of buffers and over the [`copies`] of a program.
    pub(super) fn timer(&self, copies: Vec<Program>) -> Result<Timer<'_>> {
        let (stream, count, mut workspace) = (&self.stream, self.set_count(), copies[0].workspace()?);
        Timer::new(stream, count, move |launch| {
            let program = &copies[launch % copies.len()];
            self.sets.borrow_mut()[launch % count].run(program, program.all_steps(), stream, &mut workspace)
        })
    }
}

/// How many sets of buffers keep L2 cold for work that moves this many bytes. The processor is timed with one.
pub(super) fn cold_sets(device: &Device, bytes: usize) -> usize {
    match device.kind() {
        DeviceKind::Cpu | DeviceKind::Reference => 1,
        _ => (ROTATION_BYTES / bytes.max(1) + 1).clamp(2, MAX_SETS),
    }
}

/// Prepares a program once for each set of buffers, or only once if it has no weights.
pub(super) fn copies(
    device: &Device,
    schedule: &Schedule,
    configs: &[Config],
    sets: usize,
) -> Result<Vec<Program>> {
    let copy = || {
        // Weights that the copies shared would stay in L2.
        let mut own = schedule.clone();
        let members = own.tasks.iter_mut().flat_map(|task| &mut task.sequence.members);
        members.for_each(|member| member.problem.unshare_constants());
        Program::prepare(device, &own, configs)
    };
    // The first copy compiles the kernels, and the others reuse them.
    let first = copy()?;
    let count = if first.constant_bytes() == 0 { 1 } else { sets };
    let mut copies: Vec<_> = (1..count).into_par_iter().map(|_| copy()).collect::<Result<_>>()?;
    copies.push(first);
    Ok(copies)
}
