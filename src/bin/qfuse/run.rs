//! `qfuse run`.

use std::collections::BTreeMap;
use std::path::Path;

use qfuse::Result;
use serde_json::json;

use super::args::{Common, Setup};
use super::console::{self, note, print, say};
use super::model::Model;
use super::output::Output;
use super::{explain, npz};

pub fn run(common: &Common, path: &Path, destination: &Path, setup: &Setup) -> Result<()> {
    let output = Output::new(destination);
    let model = Model::open(path, setup)?;
    output.check(model.files())?;
    let (device, fuse) = common.place(&common.open_device()?, model.workload(), setup)?;
    let mut names = model.graph().outputs().iter().map(|port| &port.name);
    names.try_for_each(|name| npz::check_name(name)).map_err(|error| error.context(model.name()))?;
    let is_random = setup.inputs.is_none() && !model.graph().inputs().is_empty();
    let is_quantized = model.graph().is_quantized();
    let results = model.run(device.clone(), setup, fuse)?;
    let arrays: BTreeMap<_, _> =
        results.iter().map(|(name, tensor)| (name.as_str(), tensor.clone())).collect();
    output.write(|file, is_seekable| npz::save(file, is_seekable, &arrays))?;

    if is_random {
        note("the inputs were random; --inputs gives real ones");
    }
    if !is_quantized {
        note(
            "nothing in this model is quantized, so it ran in floats; docs/quantizing.md shows how to make it int8",
        );
    }
    if common.json {
        let outputs =
            Vec::from_iter(results.iter().map(|(name, tensor)| explain::port_json(name, tensor.desc())));
        return print(json!({"device": device.kind().name(), "outputs": outputs}));
    }
    say!("ran on {}, and wrote {}:", device.kind(), destination.display())?;
    console::table(["", ""], results.iter().map(|(name, tensor)| [name.clone(), tensor.desc().to_string()]))
}
