//! The command line's grammar.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand};
use qfuse::fuse::Fuser;
use qfuse::tune::{Aim, Replay, Workload};
use qfuse::{Bounds, DType, Device, DeviceKind, Result, plan};

use super::console::{invalid, note};

/// Fused, exact int8 inference on CPUs and GPUs.
#[derive(Parser)]
#[command(name = "qfuse", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Subcommand)]
pub enum Command {
    /// Fuse, check and time a small network that is built in
    Demo,
    /// List the devices, and say why any is missing
    Devices,
    /// Run a model, and save its outputs
    Run {
        #[arg(value_name = "MODEL.onnx")]
        model: PathBuf,
        /// Where to write the outputs; an existing file is replaced only by a whole new one
        #[arg(long, value_name = "OUT.npz")]
        outputs: PathBuf,
        #[command(flatten)]
        setup: Setup,
    },
    /// Show a model's steps, and each fusion that was declined with its reason
    Explain {
        #[arg(value_name = "MODEL.onnx")]
        model: PathBuf,
        /// Draw the graph before and after fusion, for Graphviz
        #[arg(long)]
        dot: bool,
        #[command(flatten)]
        setup: Setup,
    },
    /// Check each step against the reference; exit 1 on a mismatch
    Verify(Workloads),
    /// Time fused beside unfused
    Bench {
        #[command(flatten)]
        workloads: Workloads,
        /// Skip the unfused baseline
        #[arg(long, conflicts_with = "no_fuse")]
        no_unfused: bool,
    },
    /// Measure kernels, fusion and devices, and remember the fastest
    #[command(mut_arg("schedule", |schedule| schedule.hide(true)))]
    Tune {
        #[command(flatten)]
        workloads: Workloads,
        #[command(flatten)]
        options: TuneOptions,
    },
}

/// What every command takes.
#[derive(Args)]
pub struct Common {
    /// Where to run; auto is the best device present, and `qfuse devices` describes the others
    #[arg(long, global = true, value_parser = device(), default_value = "auto")]
    device: DeviceChoice,
    /// Print JSON, one object a line
    #[arg(long, global = true)]
    pub json: bool,
    /// Ignore what `tune` has found
    #[arg(long, global = true)]
    untuned: bool,
}

/// `None` stands for `auto`.
type DeviceChoice = Option<DeviceKind>;

#[derive(Args)]
pub struct TuneOptions {
    /// The time for each problem, or each batch size of a model [default: 10 for a problem, 60 for a model]
    #[arg(long, value_name = "SECONDS", value_parser = seconds, conflicts_with = "all_configs")]
    pub budget: Option<Duration>,
    /// The batch sizes to tune for
    #[arg(long = "batch", value_name = "1,8,...", value_delimiter = ',', conflicts_with = "inputs")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pub batches: Vec<u32>,
    /// Select the batch size with the shortest run, or with the most samples a second
    #[arg(long, value_name = "latency|throughput", value_parser = aim, default_value = "throughput")]
    pub aim: Aim,
    /// Measure afresh what the cache already holds
    #[arg(long)]
    pub again: bool,
    /// Write the problems, the schedule that was selected, and its kernels' source and PTX
    #[arg(long, value_name = "DIR")]
    pub dump: Option<PathBuf>,
    /// Plot time against configuration
    #[arg(long, value_name = "OUT.svg")]
    pub plot: Option<PathBuf>,
}

#[derive(Args)]
pub struct Workloads {
    /// Models, problems such as "linear 1024x4096:4096x10240 s8:bf16 gelu", or files with a problem on each line
    #[arg(required = true, value_name = "MODEL.onnx|PROBLEM|@FILE")]
    pub arguments: Vec<String>,
    /// Take a problem through every configuration that the device lists
    #[arg(long, conflicts_with = "no_fuse")]
    pub all_configs: bool,
    #[command(flatten)]
    pub setup: Setup,
}

/// How a model is fed and planned.
#[derive(Args, Default)]
pub struct Setup {
    /// The model's inputs, by name; without it they are random
    #[arg(long, value_name = "IN.npz")]
    pub inputs: Option<PathBuf>,
    /// The length of a symbolic dimension, such as batch=8
    #[arg(long = "dim", value_name = "NAME=LENGTH", value_parser = dim)]
    pub dims: Vec<(String, usize)>,
    /// Take one token of a decoder, with this many in its cache (bench, explain and verify)
    #[arg(long, value_name = "CACHED", conflicts_with = "inputs")]
    pub decode: Option<usize>,
    /// Integer products write f32, and each pointwise op is a kernel of its own
    #[arg(long)]
    pub no_fuse: bool,
    /// The type of a model's float activations [default: f32]
    #[arg(long, value_name = "f32|bf16|f16", value_parser = float)]
    pub float: Option<DType>,
    /// Narrow or widen a kernel's knob, such as tile_m=64..256 or stages=4
    #[arg(long = "knob", value_name = "NAME=LOW..HIGH", value_parser = knob)]
    knobs: Vec<(String, RangeInclusive<u32>)>,
    /// Use this kernel template wherever it serves
    #[arg(long, value_name = "NAME")]
    template: Option<String>,
    /// Run exactly the schedule.json that `tune --dump` wrote
    #[arg(long, value_name = "FILE", conflicts_with_all = ["knobs", "template", "no_fuse"])]
    schedule: Option<PathBuf>,
    #[arg(skip)]
    replay: Option<Replay>,
}

impl Cli {
    /// Reads the schedule file, if there is one. It also decides the device, and whether to fuse.
    pub fn with_schedule(mut self) -> Result<Self> {
        if let Command::Run { setup, .. } | Command::Tune { workloads: Workloads { setup, .. }, .. } =
            &self.command
            && setup.decode.is_some()
        {
            return Err(invalid("--decode is for bench, explain and verify"));
        }
        let (setup, no_unfused) = match &mut self.command {
            Command::Demo | Command::Devices => return Ok(self),
            Command::Run { setup, .. } | Command::Explain { setup, .. } => (setup, None),
            Command::Verify(workloads) | Command::Tune { workloads, .. } => (&mut workloads.setup, None),
            Command::Bench { workloads, no_unfused } => (&mut workloads.setup, Some(no_unfused)),
        };
        let Some(path) = &setup.schedule else { return Ok(self) };
        let replay = Replay::open(path)?;
        if let Some(asked) = self.common.device.filter(|&asked| asked != replay.device()) {
            return Err(
                invalid(format_args!("it is for {}, not {asked}", replay.device())).context(path.display())
            );
        }
        self.common.device = Some(replay.device());
        setup.no_fuse = !replay.is_fused();
        no_unfused.into_iter().for_each(|no_unfused| *no_unfused = replay.is_fused());
        setup.replay = Some(replay);
        Ok(self)
    }
}

impl Common {
    /// The device that was asked for. `auto` says why it passed over each better one.
    pub fn open_device(&self) -> Result<Device> {
        let (device, passed_over) = match self.device {
            Some(kind) => (Device::new(kind)?, Vec::new()),
            None => Device::best()?,
        };
        passed_over.iter().for_each(|reason| note(format_args!("passed over {reason}")));
        Ok(if self.untuned { device.untuned() } else { device })
    }

    /// The device that was asked for, or under `auto` each one present but the reference, the best first.
    pub fn open_devices(&self) -> Result<Vec<Device>> {
        let first = self.open_device()?;
        let others = self.device.is_none().then(|| first.alternatives().flatten());
        Ok([first.clone()].into_iter().chain(others.into_iter().flatten()).collect())
    }

    /// Under `auto`, goes on from `opened` to the first device that suits the workload, and says why.
    pub fn suited(&self, opened: &Device, workload: Workload<'_>, setup: &Setup) -> Result<Device> {
        let (device, passed_over) = match workload {
            _ if self.device.is_some() => (opened.clone(), Vec::new()),
            Workload::Graph(graph) => opened.first_suited_to(graph, &setup.options(!setup.no_fuse))?,
            Workload::Problem(problem) => opened.first_suited_to_problem(problem)?,
        };
        passed_over.iter().for_each(|reason| note(format_args!("passed over {reason}")));
        Ok(device)
    }

    /// Where to run a workload, and whether fused. Under `auto` that is what tuning selected, if it was tuned.
    pub fn place(&self, opened: &Device, workload: Workload<'_>, setup: &Setup) -> Result<(Device, bool)> {
        let fuse = !setup.no_fuse;
        if self.device.is_some() {
            return Ok((opened.clone(), fuse));
        }
        let suited = self.suited(opened, workload, setup)?;
        let (device, fused) =
            workload.preferred(&suited, &setup.options(fuse)).unwrap_or((suited.clone(), fuse));
        if (device.kind(), fused) != (suited.kind(), fuse) {
            let (kind, fusion) = (device.kind(), if fused { "fused" } else { "unfused" });
            note(format_args!("tuning selected {kind}, {fusion}; --device or --untuned overrules it"));
        }
        Ok((device, fused))
    }
}

impl Setup {
    pub fn options(&self, fuse: bool) -> plan::Options<'static> {
        let fuser =
            if fuse { Fuser::new() } else { Fuser::unfused() }.float(self.float.unwrap_or(DType::F32));
        plan::Options { fuser, bounds: self.bounds(), ..plan::Options::default() }
    }

    /// The files that these options make a command read.
    pub fn files(&self) -> Vec<PathBuf> {
        self.inputs.iter().chain(&self.schedule).cloned().collect()
    }

    pub fn bounds(&self) -> Bounds {
        if let Some(replay) = &self.replay {
            return replay.bounds();
        }
        let bounds = self.template.iter().fold(Bounds::default(), |bounds, name| bounds.template(name));
        self.knobs.iter().fold(bounds, |bounds, (name, range)| bounds.knob(name, range.clone()))
    }
}

fn device() -> impl TypedValueParser<Value = DeviceChoice> {
    let names = ["auto"].into_iter().chain(DeviceKind::ALL.iter().map(|kind| kind.name()));
    PossibleValuesParser::new(names).map(|name| name.parse().ok())
}

fn dim(text: &str) -> Result<(String, usize), &'static str> {
    let parsed = text.rsplit_once('=').and_then(|(name, length)| Some((name.into(), length.parse().ok()?)));
    parsed.ok_or("expected a name and a whole number, such as batch=8")
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let parsed = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    parsed.ok_or("expected a number of seconds, such as 30")
}

fn aim(text: &str) -> Result<Aim, &'static str> {
    match text {
        "latency" => Ok(Aim::Latency),
        "throughput" => Ok(Aim::Throughput),
        _ => Err("expected latency or throughput"),
    }
}

fn float(text: &str) -> Result<DType, &'static str> {
    text.parse().ok().filter(|&dtype| DType::is_float(dtype)).ok_or("expected f32, bf16 or f16")
}

fn knob(text: &str) -> Result<(String, RangeInclusive<u32>), &'static str> {
    let parsed = text.split_once('=').and_then(|(name, range)| {
        let (low, high) = range.split_once("..").unwrap_or((range, range));
        Some((name.into(), low.parse().ok()?..=high.parse().ok()?))
    });
    let ordered = parsed.filter(|(_, range)| !range.is_empty());
    ordered.ok_or("expected a name and a value or a rising range, such as stages=4 or tile_m=64..256")
}
