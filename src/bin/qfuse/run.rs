//! `qfuse run`.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use qfuse::Result;
use qfuse::plan::Runner;
use serde_json::json;

use crate::args::{Common, Setup};
use crate::console::{self, note, print, say};
use crate::model::Model;
use crate::output::Output;
use crate::{explain, npz};

pub fn run(common: &Common, path: &Path, destination: &Path, setup: &Setup) -> Result<()> {
    let output = Output::new(destination);
    let model = Model::open(path, setup)?;
    output.check(model.files())?;
    let (device, fuse) = common.place(&common.open_device()?, model.workload(), setup)?;
    let plan = Arc::new(model.plan(&device, setup, fuse)?);
    let ports = plan.outputs();
    ports
        .iter()
        .try_for_each(|port| npz::check_name(&port.name))
        .map_err(|error| error.context(model.name()))?;
    let results = Runner::new(plan.clone())?.run(&model.inputs(&plan)?)?;
    let arrays: BTreeMap<_, _> = ports.iter().map(|port| port.name.as_str()).zip(results).collect();
    output.write(|file, is_seekable| npz::save(file, is_seekable, &arrays))?;

    if setup.inputs.is_none() && !plan.inputs().is_empty() {
        note("the inputs were random; --inputs gives real ones");
    }
    if !plan.fused().is_quantized() {
        note(
            "nothing in this model is quantized, so it ran in floats; docs/quantizing.md shows how to make it int8",
        );
    }
    if common.json {
        return print(json!({"device": device.kind().name(), "outputs": explain::ports_json(ports)}));
    }
    say!("ran on {}, and wrote {}:", device.kind(), destination.display())?;
    console::table(["", ""], ports.iter().map(|port| [port.name.clone(), port.desc.to_string()]))
}
