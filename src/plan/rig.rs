//! Operands on a device, for any program of one schedule to be timed on.

use std::cell::RefCell;

use rayon::prelude::*;

use super::Timer;
use super::program::Program;
use super::runner::Ports;
use super::schedule::Schedule;
use super::verify::poisoned;
use crate::backend::{Buffer, Config, Device, DeviceKind, Stream};
use crate::error::Result;
use crate::tensor::{DType, Tensor, TensorDesc};

/// A little over twice the L2 of an H100: a launch finds nothing that its last turn left in the cache.
const ROTATION_BYTES: usize = 110_000_000;
const MOST_SETS: usize = 48;

/// Launches rotate over its sets of operands.
pub(super) struct Rig {
    pub stream: Stream,
    /// Several timers may exist at once, but one launches at a time.
    pub sets: RefCell<Vec<Ports>>,
}

impl Rig {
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

    /// What the last step keeps and then the outputs, after one run in memory that holds nothing of another's.
    ///
    /// The outputs start as `before`, if it is given. They get new memory, so no timer of the rig's may be left.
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

    /// Launches rotate over the [`copies`] too.
    pub(super) fn timer(&self, copies: Vec<Program>) -> Result<Timer<'_>> {
        let (stream, count, mut workspace) = (&self.stream, self.set_count(), copies[0].workspace()?);
        Timer::new(stream, count, move |launch| {
            let program = &copies[launch % copies.len()];
            self.sets.borrow_mut()[launch % count].run(program, program.all_steps(), stream, &mut workspace)
        })
    }
}

/// How many sets make work that moves this many bytes read from memory. The processor has one.
pub(super) fn cold_sets(device: &Device, bytes: usize) -> usize {
    match device.kind() {
        DeviceKind::Cpu | DeviceKind::Reference => 1,
        _ => (ROTATION_BYTES / bytes.max(1) + 1).clamp(2, MOST_SETS),
    }
}

/// One program for each set of operands, or a single one if it holds no weights.
pub(super) fn copies(
    device: &Device,
    schedule: &Schedule,
    configs: &[Config],
    sets: usize,
) -> Result<Vec<Program>> {
    let copy = || {
        // Weights that the copies shared would stay in the cache.
        let mut own = schedule.clone();
        let members = own.tasks.iter_mut().flat_map(|task| &mut task.sequence.members);
        members.for_each(|member| member.problem.unshare_constants());
        Program::prepare(device, &own, configs, &|_, _| {})
    };
    // The first compiles the kernels, which the others then find in the cache.
    let first = copy()?;
    let count = if first.constant_bytes() == 0 { 1 } else { sets };
    let mut copies: Vec<_> = (1..count).into_par_iter().map(|_| copy()).collect::<Result<_>>()?;
    copies.push(first);
    Ok(copies)
}
