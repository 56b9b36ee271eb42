//! The command line's grammar.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};
use qfuse::{Bounds, DType, Device, DeviceKind, Result};

use crate::console::note;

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
    Verify(Subjects),
    /// Time fused beside unfused
    Bench {
        #[command(flatten)]
        subjects: Subjects,
        /// Skip the unfused baseline
        #[arg(long, conflicts_with = "no_fuse")]
        no_unfused: bool,
    },
}

/// What every command takes.
#[derive(Args)]
pub struct Common {
    /// Where to run
    #[arg(long, global = true, value_enum, default_value = "auto")]
    device: DeviceChoice,
    /// Print JSON, one object a line
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum DeviceChoice {
    /// The best device present
    Auto,
    /// The processor, through oneDNN
    Cpu,
    /// An NVIDIA GPU
    Cuda,
    /// An Intel GPU, through oneDNN
    Intel,
    /// Plain, slow loops that define the right answer
    Reference,
}

#[derive(Args)]
pub struct Subjects {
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
}

impl Common {
    /// The device that was asked for. `auto` says why it passed over each better one.
    pub fn open_device(&self) -> Result<Device> {
        Device::new(match self.device {
            DeviceChoice::Cpu => DeviceKind::Cpu,
            DeviceChoice::Cuda => DeviceKind::Cuda,
            DeviceChoice::Intel => DeviceKind::Intel,
            DeviceChoice::Reference => DeviceKind::Reference,
            DeviceChoice::Auto => {
                let (device, passed_over) = Device::best()?;
                passed_over.iter().for_each(|reason| note(format_args!("passed over {reason}")));
                return Ok(device);
            }
        })
    }
}

impl Setup {
    pub fn bounds(&self) -> Bounds {
        let bounds = self.template.iter().fold(Bounds::default(), |bounds, name| bounds.template(name));
        self.knobs.iter().fold(bounds, |bounds, (name, range)| bounds.knob(name, range.clone()))
    }
}

fn dim(text: &str) -> Result<(String, usize), &'static str> {
    let parsed = text.rsplit_once('=').and_then(|(name, length)| Some((name.into(), length.parse().ok()?)));
    parsed.ok_or("expected a name and a whole number, such as batch=8")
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
