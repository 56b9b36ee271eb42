//! Machines that we do not have, played by the driver and the NVRTC of mock_cuda.c.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

use qfuse::plan::{Options, Plan, Runner};
use qfuse::{Device, DeviceKind, View, onnx};
use tempfile::TempDir;

use crate::driver::{driver, engine_stream};
use crate::support::{BLOCK, Memory, assert_refused, c_compiler, in_own_process, output, prepare};

/// A driver, a GPU and an empty cache. Versions are written as CUDA writes them: 12020 is 12.2.
struct Machine {
    folder: TempDir,
    driver: u32,
    architecture: u32,
}

impl Machine {
    fn new(driver: u32, architecture: u32) -> Self {
        let machine = Self { folder: TempDir::new().unwrap(), driver, architecture };
        build(&machine.folder.path().join("libcuda.so.1"), 0);
        machine
    }

    /// Installs a toolkit, and gives its root.
    fn toolkit(&self, version: u32) -> PathBuf {
        let root = self.folder.path().join(version.to_string());
        build(&root.join(format!("lib64/libnvrtc.so.{}", version / 1000)), version);
        root
    }

    fn nvrtc(&self, version: u32) -> PathBuf {
        self.toolkit(version).join(format!("lib64/libnvrtc.so.{}", version / 1000))
    }

    /// Makes a command run on this machine. It has no NVRTC until the caller gives it one.
    fn host<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let folder = self.folder.path();
        command
            .env("LD_LIBRARY_PATH", folder)
            .env("MOCK_DRIVER", self.driver.to_string())
            .env("MOCK_ARCHITECTURE", self.architecture.to_string())
            .env("MOCK_LOG", folder.join("log"))
            .env("QFUSE_CACHE_DIR", folder.join("cache"))
            .env("QFUSE_NVRTC", folder.join("absent"))
            .env_remove("QFUSE_CUDA_ARCH")
    }
}

fn build(library: &Path, nvrtc: u32) {
    fs::create_dir_all(library.parent().unwrap()).unwrap();
    let mut compile = c_compiler().flag("-Wno-unused-parameter").get_compiler().to_command();
    output(
        compile.args(["-shared", &format!("-DNVRTC={nvrtc}"), "tests/engine/mock_cuda.c", "-o"]).arg(library),
    );
}

/// The calls that the mock has recorded since its log was last taken. None of them may break a rule.
struct Calls(String);

impl Calls {
    fn take_from(log: &Path) -> Self {
        let calls = fs::read_to_string(log).unwrap_or_default();
        fs::write(log, "").unwrap();
        assert!(!calls.contains("violation"), "{calls}");
        Self(calls)
    }

    /// Those of this process.
    fn take() -> Self {
        Self::take_from(env::var("MOCK_LOG").unwrap().as_ref())
    }

    fn count(&self, start: &str) -> usize {
        self.0.lines().filter(|line| line.starts_with(start)).count()
    }
}

/// Runs `body` in a process of its own, with a mock H100.
fn on_hopper(driver: u32, body: impl FnOnce(Device)) {
    let mut machine = None;
    let set_up = |command: &mut Command| {
        let machine = machine.insert(Machine::new(driver, 90));
        machine.host(command).env("QFUSE_NVRTC", machine.nvrtc(12040));
    };
    in_own_process(set_up, || body(Device::cuda(0).unwrap()));
}

fn digits(batch: usize) -> qfuse::graph::Graph {
    let options = onnx::Options { dims: [("batch".into(), batch)].into(), ..Default::default() };
    onnx::load("assets/digits.onnx", &options).unwrap()
}

#[test]
fn memory_is_freed_only_after_the_queued_work() {
    on_hopper(13000, |device| {
        // The runs that are left in flight, and whether their stream is dropped before their memory.
        for (is_waited_for, drops_stream) in [(false, false), (false, true), (true, false), (true, true)] {
            Calls::take();
            let (prepared, stream) = (prepare(&device, BLOCK), device.stream().unwrap());
            let mut memory = Memory::new(&device, &prepared, 0);
            memory.run(&prepared, &stream);
            if is_waited_for {
                stream.wait().unwrap();
            }
            let stream = (!drops_stream).then_some(stream);
            drop((prepared, memory));
            let calls = Calls::take();
            assert_eq!(calls.count("free"), calls.count("allocate"));
            assert_eq!(calls.count("synchronize") == 0, is_waited_for);
            stream.inspect(|stream| stream.wait().unwrap());
        }
    });
}

#[test]
fn freeing_does_not_break_the_capture_of_a_plan() {
    on_hopper(13000, |device| {
        let plan = std::sync::Arc::new(Plan::new(&device, &digits(1), &Options::default()).unwrap());
        thread::scope(|scope| {
            let captures =
                scope.spawn(|| Vec::from_iter((0..50).map(|_| Runner::new(plan.clone()).unwrap())));
            while !captures.is_finished() {
                drop(plan.workspace().unwrap());
            }
        });
        assert!(Calls::take().count("capture") >= 50);
    });
}

#[test]
fn unused_modules_are_unloaded_and_used_ones_stay() {
    on_hopper(13000, |device| {
        let (held, stream) = (prepare(&device, BLOCK), device.stream().unwrap());
        let resizable = Plan::resizable(&device, &digits(1), &Options::default()).unwrap();
        let mut memory = Memory::new(&device, &held, 0);
        memory.run(&held, &stream);
        let functions = ["exp", "tanh", "sigmoid", "sqrt", "log", "erf", "gelu", "silu"];
        let chain = |number: usize| [1, 8, 64].map(|place| functions[number / place % 8]).join("+");
        let other = |number| drop(prepare(&device, &format!("exp 4x64 f32 {}", chain(number))));
        Calls::take();
        (0..400).for_each(other);
        let calls = Calls::take();
        assert_eq!(calls.count("load"), 400);
        assert!(calls.count("load") - calls.count("unload") <= 257);

        (300..400).for_each(other);
        prepare(&device, BLOCK);
        resizable.resized(&digits(37), &Options::default()).unwrap();
        assert_eq!(Calls::take().count("load"), 0);
        // What was unloaded comes back from the disk.
        other(0);
        let calls = Calls::take();
        assert_eq!((calls.count("load"), calls.count("compile")), (1, 0));
    });
}

/// How a plan's kernels are captured, and how one is launched outside a capture.
fn check_launches(device: &Device, captured: &str) {
    let runner = Runner::new(Plan::new(device, &digits(1), &Options::default()).unwrap()).unwrap();
    let (prepared, stream) = (prepare(device, BLOCK), device.stream().unwrap());
    Memory::new(device, &prepared, 0).run(&prepared, &stream);
    let calls = Calls::take();
    assert_eq!((calls.count(captured), calls.count("launch dependent")), (runner.plan().steps().len(), 1));
}

#[test]
fn an_old_driver_captures_no_dependent_launch() {
    on_hopper(12020, |device| check_launches(&device, "capture plain"));
}

#[test]
fn a_newer_driver_captures_dependent_launches() {
    on_hopper(12030, |device| check_launches(&device, "capture dependent"));
}

#[test]
fn a_pointer_that_the_driver_does_not_know_serves_only_in_a_capture() {
    on_hopper(13000, |device| {
        let (relu, raw) = (prepare(&device, "relu 64 f32"), engine_stream());
        let mut memory = Memory::new(&device, &relu, 0);
        // SAFETY: the stream and the input outlive their uses. The mock's driver knows no pointer.
        let (stream, input) = unsafe {
            let own = memory.inputs[0].view();
            (
                device.borrow_cuda_stream(raw).unwrap(),
                View::from_raw(&device, own.as_ptr(), *own.desc()).unwrap(),
            )
        };
        let mut run = || relu.run(&stream, &[input], memory.result.view_mut(), memory.workspace.view_mut());
        assert_refused(run(), "input 0 is in host memory");
        // SAFETY: the signatures are those of cuda.h.
        unsafe {
            driver!(cuStreamBeginCapture_v2(raw, 0_u32));
            run().unwrap();
            driver!(cuStreamEndCapture(raw, &mut 0_usize));
        }
        let calls = Calls::take();
        assert_eq!((calls.count("launch"), calls.count("capture")), (0, 1));
    });
}

#[test]
fn the_best_device_is_not_one_that_can_run_nothing() {
    let mut machine = None;
    in_own_process(
        |command| _ = machine.insert(Machine::new(13000, 90)).host(command),
        || {
            let (device, passed_over) = Device::best().unwrap();
            assert_ne!(device.kind(), DeviceKind::Cuda);
            assert!(passed_over[0].to_string().starts_with("device cuda: no usable NVRTC"));
        },
    );
}

#[cfg(feature = "cli")]
mod command {
    use super::*;

    const RUN: &str = "run assets/digits.onnx --outputs";

    struct Outcome {
        succeeded: bool,
        /// Both of the command's outputs.
        text: String,
        calls: Calls,
    }

    impl Machine {
        /// Runs the digits model with more `arguments`, in the environment that `set_up` makes.
        fn run(&self, arguments: &str, set_up: impl FnOnce(&mut Command) -> &mut Command) -> Outcome {
            let program = env::var_os("CARGO_BIN_EXE_qfuse").unwrap_or(env!("CARGO_BIN_EXE_qfuse").into());
            let mut command = Command::new(program);
            command
                .args(RUN.split(' '))
                .arg(self.folder.path().join("out.npz"))
                .args(arguments.split_whitespace());
            let output = set_up(self.host(&mut command)).output().unwrap();
            Outcome {
                succeeded: output.status.success(),
                text: String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
                calls: Calls::take_from(&self.folder.path().join("log")),
            }
        }

        fn run_with(&self, nvrtc: u32, arguments: &str) -> Outcome {
            self.run(arguments, |command| command.env("QFUSE_NVRTC", self.nvrtc(nvrtc)))
        }
    }

    impl Outcome {
        #[track_caller]
        fn expect(&self, succeeded: bool, phrases: &[&str]) {
            let says_all = phrases.iter().all(|phrase| self.text.contains(phrase));
            assert!(self.succeeded == succeeded && says_all, "{}", self.text);
        }

        fn uses_wgmma(&self) -> bool {
            self.calls.0.contains("wgmma")
        }
    }

    #[test]
    fn without_nvrtc_auto_takes_the_gpu_only_for_cached_kernels() {
        let (mut machine, passed_over) =
            (Machine::new(13000, 90), ["passed over device cuda", "no usable NVRTC"]);
        machine.run("", |command| command).expect(true, &passed_over);
        machine
            .run("--device cuda", |command| command)
            .expect(false, &["`pip install -U nvidia-cuda-nvrtc`"]);
        machine.run_with(13000, "").expect(true, &["ran on cuda"]);
        machine.run("", |command| command).expect(true, &["ran on cuda"]);
        machine.run("--no-fuse", |command| command).expect(true, &passed_over);
        // This driver could not load what is in the cache.
        machine.driver = 12080;
        machine.run("", |command| command).expect(true, &passed_over);
    }

    #[test]
    fn the_first_nvrtc_that_suits_the_driver_and_the_gpu_is_used() {
        for (driver, architecture, [first, second], chosen) in [
            (13000, 90, [12040, 13000], 12040),
            (12040, 90, [13000, 12090], 12090),
            (13000, 120, [12040, 12080], 12080),
            (13000, 90, [12010, 12040], 12040),
            (13000, 89, [12010, 12040], 12010),
            (13000, 89, [12000, 12010], 12010),
        ] {
            let machine = Machine::new(driver, architecture);
            let toolkits = [("CUDA_HOME", machine.toolkit(first)), ("CUDA_PATH", machine.toolkit(second))];
            let outcome = machine.run("", |command| command.env_remove("QFUSE_NVRTC").envs(toolkits));
            outcome.expect(true, &["ran on cuda"]);
            assert_eq!(outcome.calls.count(&format!("load {chosen}")), outcome.calls.count("load"));
        }
    }

    #[test]
    fn an_unsuitable_nvrtc_is_refused_with_the_reason_and_the_wheel() {
        let outcome = Machine::new(12040, 80).run_with(13000, "--device cuda");
        outcome.expect(false, &["NVRTC 13.0 is too new for a CUDA 12.4 driver", "nvidia-cuda-nvrtc-cu12`"]);
        let outcome = Machine::new(13000, 120).run_with(12040, "--device cuda");
        outcome.expect(false, &["NVRTC 12.4 does not know sm_120", "nvidia-cuda-nvrtc`"]);
    }

    #[test]
    fn hopper_falls_back_to_mma_with_an_old_nvrtc() {
        for (nvrtc, uses_wgmma) in [(12030, false), (12040, true)] {
            let outcome = Machine::new(13000, 90).run_with(nvrtc, "--device cuda");
            outcome.expect(true, &[]);
            assert_eq!(outcome.uses_wgmma(), uses_wgmma);
        }
    }

    #[test]
    fn hopper_takes_the_path_of_an_older_architecture_on_request() {
        let machine = Machine::new(13000, 90);
        let nvrtc = machine.nvrtc(13000);
        let run_as = |architecture| {
            machine.run("--device cuda", |command| {
                command.env("QFUSE_NVRTC", &nvrtc).env("QFUSE_CUDA_ARCH", architecture)
            })
        };
        for (architecture, shared) in [("80", "shared KiB 163"), ("sm_89", "shared KiB 99")] {
            let outcome @ Outcome { calls, .. } = &run_as(architecture);
            outcome.expect(true, &[]);
            assert!(!outcome.uses_wgmma() && !calls.0.contains("dependent"));
            assert_eq!(calls.count(shared), calls.count("load"));
        }
        run_as("75").expect(false, &["QFUSE_CUDA_ARCH", "80, 86 or 89"]);
    }
}
