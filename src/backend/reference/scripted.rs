//! A mock device whose timings and faults follow a script, so that the tuner is tested without a GPU or a real clock.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::device::Reference;
use super::sequences::Joining;
use crate::backend::host::HostQueue;
use crate::backend::{
    Allocation, Backend, Bindings, Bounds, Config, DevicePtr, Kernel, Knob, Location, Queue, Space,
};
use crate::error::{Result, error};
use crate::op::{Problem, Sequence};

/// What a launch does.
pub(crate) enum Behavior {
    /// Computes the right result, and takes this many microseconds.
    Takes(u64),
    /// Computes a wrong result, and takes 1 microsecond.
    Miscalculates,
    /// Computes the right result in 1 microsecond, but reports that it spills registers.
    Spills,
    FailsToCompile,
    FailsToRun,
}

/// A launch, as the script sees it.
#[derive(Clone)]
pub(crate) struct Launch {
    /// The problems that the kernel computes.
    pub problems: Vec<Problem>,
    /// The knobs `x` and `y`. Configurations are ranked by `x`, and then by `y`.
    pub knobs: [u32; 2],
    /// Whether the launch before was of another kind of operation.
    pub follows_another: bool,
}

#[derive(Default)]
pub(crate) struct Clock {
    microseconds: u64,
    /// While it is set, launches skip their computation, since a timing never reads the results.
    is_timing: bool,
    last_op: Option<&'static str>,
    pub timings: usize,
}

#[derive(Clone)]
pub(crate) struct Scripted {
    pub script: fn(&Launch) -> Behavior,
    pub hardware: &'static str,
    pub revisions: &'static [(&'static str, u32)],
    pub compiler: Option<&'static str>,
    /// The values that each knob can take.
    pub values: &'static [u32],
    pub longest_sequence: usize,
    pub microseconds_a_copy: u64,
    /// How long `prepare` really sleeps. Every other time is simulated.
    pub compile_time: Duration,
    pub clock: Arc<Mutex<Clock>>,
}

impl Scripted {
    pub(crate) fn new(script: fn(&Launch) -> Behavior) -> Self {
        Self {
            script,
            hardware: "a mock device",
            revisions: &[],
            compiler: Some("1.0"),
            values: &[0, 1, 2],
            longest_sequence: 1,
            microseconds_a_copy: 0,
            compile_time: Duration::ZERO,
            clock: Arc::default(),
        }
    }

    fn space(&self) -> Space<'static, 2> {
        Space::new("scripted", [Knob::new("x", self.values), Knob::new("y", self.values)])
    }
}

impl Backend for Scripted {
    fn description(&self) -> String {
        self.hardware.into()
    }

    fn compiles_kernels(&self) -> bool {
        true
    }

    fn revisions(&self) -> &'static [(&'static str, u32)] {
        self.revisions
    }

    fn compiler(&self) -> Option<String> {
        self.compiler.map(Into::into)
    }

    fn location(&self) -> Location {
        Location::Host
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Allocation>> {
        Reference.allocate(bytes)
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(self.clone()))
    }

    fn configurations(&self, _: &Sequence, bounds: &Bounds) -> Result<Vec<Config>> {
        let space = self.space();
        Ok(space.enumerate(bounds)?.into_iter().map(|setting| space.config(setting)).collect())
    }

    fn prepare(&self, work: &Sequence, config: &Config) -> Result<Box<dyn Kernel>> {
        let knobs = self.space().named_setting(config)?;
        self.space().check(knobs)?;
        let launch = Launch { problems: work.problems().cloned().collect(), knobs, follows_another: false };
        std::thread::sleep(self.compile_time);
        if let Behavior::FailsToCompile = (self.script)(&launch) {
            return Err(error!(Device, "it does not compile"));
        }
        let reference = Joining { longest: work.members.len(), forgets_kept_results: false };
        Ok(Box::new(ScriptedKernel {
            device: self.clone(),
            launch,
            reference: reference.prepare(work, config)?,
        }))
    }

    fn longest_sequence(&self) -> usize {
        self.longest_sequence
    }
}

impl Queue for Scripted {
    unsafe fn upload(&self, to: DevicePtr, from: &[u8]) -> Result<()> {
        self.clock.lock().unwrap().microseconds += self.microseconds_a_copy;
        // SAFETY: the caller upholds the same contract.
        unsafe { HostQueue.upload(to, from) }
    }

    unsafe fn download(&self, to: &mut [u8], from: DevicePtr) -> Result<()> {
        self.clock.lock().unwrap().microseconds += self.microseconds_a_copy;
        // SAFETY: the caller upholds the same contract.
        unsafe { HostQueue.download(to, from) }
    }

    fn wait(&self) -> Result<()> {
        Ok(())
    }

    fn time(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        let switch = |is_timing| {
            let mut clock = self.clock.lock().unwrap();
            (clock.is_timing, clock.timings) = (is_timing, clock.timings + usize::from(is_timing));
            Duration::from_micros(clock.microseconds)
        };
        let (start, outcome, end) = (switch(true), work(), switch(false));
        outcome.map(|()| end - start)
    }
}

struct ScriptedKernel {
    device: Scripted,
    launch: Launch,
    reference: Box<dyn Kernel>,
}

impl Kernel for ScriptedKernel {
    fn implementation(&self) -> String {
        "scripted".into()
    }

    fn spills(&self) -> bool {
        matches!((self.device.script)(&self.launch), Behavior::Spills)
    }

    unsafe fn launch(&self, queue: &dyn Queue, bindings: &Bindings<'_>) -> Result<()> {
        let (mut clock, op) = (self.device.clock.lock().unwrap(), self.launch.problems[0].op().name());
        let follows_another = clock.last_op.replace(op).is_some_and(|last| last != op);
        let behavior = (self.device.script)(&Launch { follows_another, ..self.launch.clone() });
        clock.microseconds += match behavior {
            Behavior::Takes(microseconds) => microseconds,
            Behavior::Miscalculates | Behavior::Spills => 1,
            Behavior::FailsToCompile | Behavior::FailsToRun => {
                return Err(error!(Device, "it does not launch"));
            }
        };
        // A miscalculation leaves the destination as it was.
        if clock.is_timing || matches!(behavior, Behavior::Miscalculates) {
            return Ok(());
        }
        // SAFETY: the caller upholds the same contract.
        unsafe { self.reference.launch(queue, bindings) }
    }
}
