//! A model file and its inputs, as the options describe them.

use std::collections::BTreeMap;
use std::path::Path;

use qfuse::fuse::Fuser;
use qfuse::graph::Graph;
use qfuse::plan::{self, Plan};
use qfuse::{DType, Device, Result, Tensor, onnx};

use crate::args::Setup;
use crate::console::{note, progress};
use crate::invalid;
use crate::npz::Npz;

pub struct Model {
    name: String,
    graph: Graph,
    /// By name, unless the inputs are to be random.
    given: Option<BTreeMap<String, Tensor>>,
}

impl Model {
    pub fn open(path: &Path, setup: &Setup) -> Result<Self> {
        let model = onnx::Model::open(path)?;
        let read =
            |file: &Path| read_inputs(file, model.inputs()).map_err(|error| error.context(file.display()));
        let given = setup.inputs.as_deref().map(read).transpose()?;
        let options = onnx::Options {
            dims: setup.dims.iter().cloned().collect(),
            values: given.clone().unwrap_or_default(),
            ..onnx::Options::default()
        };
        let imported = model.import(&options)?;
        for name in imported.defaulted_dims.iter().map(|name| name.escape_debug()) {
            note(format_args!("the dimension {name} is 1; --dim {name}=8 would set it"));
        }
        for name in &imported.baked_inputs {
            note(format_args!("the input {name:?} is needed at import, so its value is compiled in"));
        }
        Ok(Self { name: path.display().to_string(), graph: imported.graph, given })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn plan(&self, device: &Device, setup: &Setup, fuse: bool) -> Result<Plan> {
        plan(device, &self.graph, setup, fuse).map_err(|error| error.context(&self.name))
    }

    /// A tensor for each of the plan's inputs.
    pub fn inputs(&self, plan: &Plan) -> Result<Vec<Tensor>> {
        match &self.given {
            Some(given) => Ok(plan.inputs().iter().map(|port| given[&port.name].clone()).collect()),
            None => plan.random_inputs(0),
        }
    }
}

pub fn plan(device: &Device, graph: &Graph, setup: &Setup, fuse: bool) -> Result<Plan> {
    let fuser = if fuse { Fuser::new() } else { Fuser::unfused() }.float(setup.float.unwrap_or(DType::F32));
    Plan::new(
        device,
        graph,
        &plan::Options { fuser, bounds: setup.bounds(), progress: &progress("preparing steps") },
    )
}

/// Arrays that the model does not name, such as labels, are left alone.
fn read_inputs(path: &Path, inputs: &[onnx::Input]) -> Result<BTreeMap<String, Tensor>> {
    let mut npz = Npz::open(path)?;
    let names = npz.names();
    if let Some(missing) = inputs.iter().find(|input| !names.contains(&input.name)) {
        let expected: Vec<_> = inputs.iter().map(ToString::to_string).collect();
        let (name, expected) = (&missing.name, expected.join(", "));
        return Err(invalid(format_args!(
            "it has no array {name:?}, only {names:?}; the model expects {expected}"
        )));
    }
    inputs.iter().map(|input| Ok((input.name.clone(), npz.tensor(&input.name, input.dtype)?))).collect()
}
