//! A model file and its inputs, as the options describe them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use qfuse::graph::Graph;
use qfuse::plan::{self, Plan};
use qfuse::tune::Workload;
use qfuse::{Device, Result, Session, Tensor, onnx};

use super::args::Setup;
use super::console::{invalid, note, progress};
use super::npz::Npz;

const PREPARING: &str = "preparing steps";

pub struct Model {
    name: String,
    source: onnx::Model,
    graph: Graph,
    /// The model, its external data, and the files that the options name.
    files: Vec<PathBuf>,
    /// The arrays of `--inputs` by name, or `None` for random inputs.
    given: Option<BTreeMap<String, Tensor>>,
}

impl Model {
    pub fn open(path: &Path, setup: &Setup) -> Result<Self> {
        Self::at_batch(path, setup, None)
    }

    /// The batch size is the length of the first input's first axis.
    pub fn at_batch(path: &Path, setup: &Setup, batch: Option<usize>) -> Result<Self> {
        let model = onnx::Model::open(path)?;
        let batch = batch.map(|size| batch_dim(model.inputs(), size)).transpose();
        let batch = batch.map_err(|error| error.context(path.display()))?.flatten();
        let read =
            |file: &Path| read_inputs(file, model.inputs()).map_err(|error| error.context(file.display()));
        let given = setup.inputs.as_deref().map(read).transpose()?;
        let mut options = onnx::Options {
            dims: setup.dims.iter().cloned().chain(batch).collect(),
            ..onnx::Options::default()
        };
        let step = setup.decode.map(|cached| model.decoding_step(cached, &options)).transpose();
        let step = step.map_err(|error| error.context(path.display()))?;
        let (model, given) = step.map_or((model, given), |(step, inputs)| (step, Some(inputs)));
        options.values = given.clone().unwrap_or_default();
        let imported = model.import(&options)?;
        for name in imported.defaulted_dims.iter().map(|name| name.escape_debug()) {
            note(format_args!("the dimension {name} is 1; --dim {name}=8 would set it"));
        }
        for name in &imported.baked_inputs {
            note(format_args!("the input {name:?} is needed at import, so its value is compiled in"));
        }
        let files = [vec![path.into()], model.external_files(), setup.files()].concat();
        Ok(Self { name: path.display().to_string(), source: model, graph: imported.graph, files, given })
    }

    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn workload(&self) -> Workload<'_> {
        Workload::Graph(&self.graph)
    }

    pub fn plan(&self, device: &Device, setup: &Setup, fuse: bool) -> Result<Plan> {
        plan(device, &self.graph, setup, fuse).map_err(|error| error.context(&self.name))
    }

    /// Runs it once in a session, and gives each output with its name.
    pub fn run(self, device: Device, setup: &Setup, fuse: bool) -> Result<Vec<(String, Tensor)>> {
        let names = self.graph.inputs().iter().map(|port| port.name.clone());
        let random = || Ok(names.zip(plan::random_inputs(&self.graph, 0)?).collect());
        let inputs: BTreeMap<_, _> = self.given.map_or_else(random, Result::Ok)?;
        let inputs = Vec::from_iter(inputs.iter().map(|(name, tensor)| (name.as_str(), tensor)));
        let builder = Session::builder().device(device).options(&setup.options(fuse)).plan_each_shape();
        let session = builder.progress(progress(PREPARING)).load(self.source)?;
        let outputs = session.run(&inputs).map_err(|error| error.context(&self.name))?;
        Ok(session.outputs().iter().cloned().zip(outputs).collect())
    }

    pub fn graph(&self) -> &Graph {
        &self.graph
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
    Plan::new(device, graph, &plan::Options { progress: &progress(PREPARING), ..setup.options(fuse) })
}

/// The symbolic dimension to bind, unless the model's batch size is fixed at this one.
fn batch_dim(inputs: &[onnx::Input], size: usize) -> Result<Option<(String, usize)>> {
    let input = inputs.first().ok_or_else(|| invalid("it has no input, so --batch has nothing to set"))?;
    match input.dims.iter().flatten().next() {
        Some(onnx::Dim::Symbol(name)) => Ok(Some((name.clone(), size))),
        Some(&onnx::Dim::Fixed(fixed)) if fixed == size => Ok(None),
        _ => Err(invalid(format_args!("--batch cannot set the first axis of the input {input}"))),
    }
}

/// Reads an array for each of the model's inputs. Other arrays, such as labels, are not read.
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
