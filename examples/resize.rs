//! Plans a model for one shape and resizes it for others, and says how soon each is ready and how fast it runs:
//! `cargo run --release --example resize -- model.onnx batch=8,sequence=128 batch=8,sequence=77`.

use std::error::Error;
use std::time::Instant;

use qfuse::plan::{Options, Plan, Runner};
use qfuse::{Device, onnx};

fn parse(shape: &str) -> Result<onnx::Options, Box<dyn Error>> {
    let mut options = onnx::Options::default();
    for dimension in shape.split(',') {
        let (name, length) = dimension.split_once('=').ok_or("a shape is NAME=LENGTH,NAME=LENGTH")?;
        options.dims.insert(name.into(), length.parse()?);
    }
    Ok(options)
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let (path, shapes) = arguments.split_first().ok_or("the arguments are a model and its shapes")?;
    let (model, (device, _), options) = (onnx::Model::open(path)?, Device::best()?, Options::default());
    let mut runners: Vec<Runner> = Vec::new();
    for shape in shapes {
        let start = Instant::now();
        let graph = model.import(&parse(shape)?)?.graph;
        let mut runner = Runner::new(match runners.first() {
            None => Plan::resizable(&device, &graph, &options)?,
            Some(first) => first.plan().resized(&graph, &options)?,
        })?;
        let ready = start.elapsed();
        let (inputs, start) = (runner.plan().random_inputs(0)?, Instant::now());
        runner.run(&inputs)?;
        let (first, later) = (start.elapsed(), runner.timer(&inputs)?.median()?);
        println!(
            "{shape} on {}: ready in {ready:.1?}, runs in {first:.1?} and then {later:.1?}",
            device.kind()
        );
        runners.push(runner);
    }
    Ok(())
}
