//! Plans a model once and then for other lengths of one dimension, and says how soon each is ready to run:
//! `cargo run --release --example resize -- model.onnx sequence_length 128 96 77`.

use std::time::Instant;

use qfuse::plan::{Options, Plan, Runner};
use qfuse::{Device, onnx};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [path, dimension, lengths @ ..] = &arguments[..] else {
        return Err("the arguments are a model, the name of a dimension, and its lengths".into());
    };
    let (model, (device, _), options) = (onnx::Model::open(path)?, Device::best()?, Options::default());
    let mut runners: Vec<Runner> = Vec::new();
    for length in lengths {
        let start = Instant::now();
        let dims = [(dimension.clone(), length.parse()?)].into();
        let graph = model.import(&onnx::Options { dims, ..onnx::Options::default() })?.graph;
        let mut runner = Runner::new(match runners.first() {
            None => Plan::new(&device, &graph, &options)?,
            Some(first) => first.plan().resized(&graph, &options)?,
        })?;
        println!("{dimension} {length} on {}: ready in {:.1?}", device.kind(), start.elapsed());
        runner.run(&runner.plan().random_inputs(0)?)?;
        runners.push(runner);
    }
    Ok(())
}
