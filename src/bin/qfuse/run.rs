//! `qfuse run`.

use std::collections::BTreeMap;
use std::path::Path;

use qfuse::Result;
use qfuse::plan::Runner;
use serde_json::json;

use crate::args::{Common, Setup};
use crate::console::{self, note, print, say};
use crate::model::Model;
use crate::{explain, npz};

pub fn run(common: &Common, path: &Path, destination: &Path, setup: &Setup) -> Result<()> {
    let model = Model::open(path, setup)?;
    let (device, fuse) = common.place(&common.open_device()?, model.subject(), setup)?;
    let mut runner = Runner::new(model.plan(&device, setup, fuse)?)?;
    let results = runner.run(&model.inputs(runner.plan())?)?;
    let ports = runner.plan().outputs();
    let arrays: BTreeMap<_, _> = ports.iter().map(|port| port.name.as_str()).zip(results).collect();
    npz::save(destination, &arrays).map_err(|error| error.context(destination.display()))?;

    if setup.inputs.is_none() && !runner.plan().inputs().is_empty() {
        note("the inputs were random; --inputs gives real ones");
    }
    if common.json {
        return print(json!({"device": device.kind().name(), "outputs": explain::ports_json(ports)}));
    }
    say!("ran on {}, and wrote {}:", device.kind(), destination.display())?;
    console::table(["", ""], ports.iter().map(|port| [port.name.clone(), port.desc.to_string()]))
}
