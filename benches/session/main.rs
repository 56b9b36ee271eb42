//! How a session serves shapes that change, as one line of JSON for each part.
//!
//!     cargo bench --features capi --bench session -- minilm.onnx --device cuda
//!     cargo bench --features capi --bench session -- resnet50.onnx --device cuda --parts call
//!
//! scripts/peers/session.py sends the same requests to ONNX Runtime.

mod c;
#[path = "../../tests/engine/driver.rs"]
mod driver;
mod measure;
mod recurring;
mod requests;
mod stream;

use std::path::PathBuf;

use clap::{Parser, ValueEnum};
use qfuse::{Device, DeviceKind, Result, Session};
use serde::Serialize;
use serde_json::json;

#[derive(Clone, Copy, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
enum Part {
    /// Requests of changing shapes on host tensors, from a new session.
    Host,
    /// The same on device memory.
    Device,
    /// A few shapes that recur, each against a plan made for it.
    Recurring,
    /// Host and device memory over many distinct shapes.
    Memory,
    /// A call and a wait through the C interface, against a replay of the same work.
    Call,
}

#[derive(Parser)]
struct Arguments {
    /// The first axis of its inputs is the batch, and any other open axis is the length.
    model: Option<PathBuf>,
    #[arg(long, default_value = "cpu")]
    device: DeviceKind,
    #[arg(long, value_delimiter = ',', default_value = "host,device,recurring")]
    parts: Vec<Part>,
    /// The number of requests in the parts `host` and `device`.
    #[arg(long, default_value_t = 1000)]
    requests: usize,
    /// The number of shapes in the part `memory`.
    #[arg(long, default_value_t = 10_000)]
    shapes: usize,
    /// Cargo passes this to every benchmark.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let Some(model) = &arguments.model else {
        eprintln!("skipped the session's benchmark, which needs a model");
        return Ok(());
    };
    let device = Device::new(arguments.device)?;
    let open = || Session::builder().device(device.clone()).open(model);
    for &part in &arguments.parts {
        let results = match part {
            Part::Host => stream::on_host(open, arguments.requests)?,
            Part::Device => stream::on_device(open, arguments.requests)?,
            Part::Recurring => recurring::against_plans(&open()?, model)?,
            Part::Memory => stream::memory(&open()?, arguments.shapes)?,
            Part::Call => c::against_a_capture(&open()?, model)?,
        };
        println!("{}", json!({ "part": part, "device": device.description(), "results": results }));
    }
    Ok(())
}
