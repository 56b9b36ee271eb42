use std::fmt::Debug;
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

use qfuse::{Buffer, Device, Prepared, Problem, Result, Stream, Tensor};

/// A layer with a residual, small enough to run many times on the reference.
pub const SMALL: &str = "linear 2x16:16x4 u8:s8 add+relu";
/// One for a GPU's fastest kernels.
pub const BLOCK: &str = "conv mb2ic64oc64ih14oh14kh3ph1 u8:s8 add+relu";

/// A problem's inputs, result and workspace on a device.
pub struct Memory {
    pub on_host: Vec<Tensor>,
    pub inputs: Vec<Buffer>,
    pub result: Buffer,
    pub workspace: Buffer,
}

impl Memory {
    pub fn new(device: &Device, prepared: &Prepared, seed: u64) -> Self {
        let on_host = prepared.problem().random_inputs(seed).unwrap();
        Self {
            inputs: on_host.iter().map(|input| device.upload(input).unwrap()).collect(),
            on_host,
            result: device.zeros(prepared.problem().dst().desc).unwrap(),
            workspace: prepared.workspace().unwrap(),
        }
    }

    /// Queues a run of a problem with two inputs.
    pub fn run(&mut self, prepared: &Prepared, stream: &Stream) {
        let inputs = [self.inputs[0].view(), self.inputs[1].view()];
        prepared.run(stream, &inputs, self.result.view_mut(), self.workspace.view_mut()).unwrap();
    }

    /// The result, which must be the reference's.
    pub fn checked(&self, problem: &Problem, stream: &Stream) -> Tensor {
        let result = stream.download(self.result.view()).unwrap();
        problem.check(&self.on_host, None, &result).unwrap().unwrap();
        result
    }
}

pub fn prepare(device: &Device, text: &str) -> Prepared {
    device.prepare(&text.parse().unwrap()).unwrap()
}

/// Prepares a problem with two inputs, runs it and checks it.
pub fn run_once(device: &Device, text: &str) {
    let (prepared, stream) = (prepare(device, text), device.stream().unwrap());
    let mut memory = Memory::new(device, &prepared, 0);
    memory.run(&prepared, &stream);
    memory.checked(prepared.problem(), &stream);
}

#[track_caller]
pub fn assert_refused<T: Debug>(outcome: Result<T>, cause: &str) {
    let message = outcome.expect_err(cause).to_string();
    assert!(message.contains(cause), "{message:?} does not say {cause:?}");
}

/// Tests take turns on the GPU, since some measure or exhaust its memory and a capture restricts every thread.
pub fn gpu_turn() -> MutexGuard<'static, ()> {
    static GPU: Mutex<()> = Mutex::new(());
    GPU.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn c_compiler() -> cc::Build {
    let (mut build, target) = (cc::Build::new(), format!("{}-unknown-linux-gnu", std::env::consts::ARCH));
    build
        .target(&target)
        .host(&target)
        .opt_level(0)
        .debug(true)
        .cargo_metadata(false)
        .warnings_into_errors(true);
    build
}

/// What a command prints. It must succeed.
#[track_caller]
pub fn output(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [stdout, stderr] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(output.status.success(), "{command:?}: {}\n{stdout}\n{stderr}", output.status);
    stdout
}

/// Runs the current test again, alone in a process that `set_up` prepares, and there runs `body`.
pub fn in_own_process(set_up: impl FnOnce(&mut Command), body: impl FnOnce()) {
    const IS_ALONE: &str = "QFUSE_TEST_IS_ALONE";
    if std::env::var_os(IS_ALONE).is_some() {
        return body();
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([std::thread::current().name().unwrap(), "--exact", "--include-ignored", "--nocapture"]);
    set_up(command.env(IS_ALONE, "1"));
    let report = output(&mut command);
    assert!(report.contains("1 passed"), "{report}");
    print!("{report}");
}
