//! A decoded model file.

use std::collections::{BTreeSet, HashSet};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use prost::Message;
use prost::bytes::Bytes;

use super::external::{self, Folder};
use super::fold::Budget;
use super::inputs::{self, Input, Options};
use super::node::{Context, Initializers};
use super::trace::{Bound, Trace};
use super::{
    concat_cache, flatten, import, inline_data, int4, int16, ops, order, proto, support, weight_only,
};
use crate::error::{Error, Result, ensure, error, supported};
use crate::graph::Graph;
use crate::tensor::TensorDesc;

/// Protobuf's own limit. Larger models keep their weights in external data.
const MAX_FILE_BYTES: u64 = 1 << 31;

/// A model that has been read and checked, but whose dynamic shapes are not yet bound. It can be imported many times.
///
/// Opening one reads no external data. It holds each weight once, and its imports share them.
pub struct Model {
    path: Option<PathBuf>,
    /// Only the nodes that the outputs need, each after those that it reads.
    graph: proto::Graph,
    opset: i64,
    inputs: Vec<Input>,
    initializers: Arc<Initializers>,
    /// The past inputs that the graph concatenates, and that an import appends to instead.
    pub(super) appended: Vec<String>,
}

/// An imported graph, and the assumptions that the import made.
#[non_exhaustive]
pub struct Imported {
    /// The model as it is written, with static shapes.
    pub graph: Graph,
    /// The symbolic dimensions that nothing bound, which became 1.
    pub defaulted_dims: Vec<String>,
    /// The inputs that became constants, from [`Options::values`]. The graph does not take them.
    pub baked_inputs: Vec<String>,
}

impl Model {
    /// Reads a file. Its external data, if it has any, must lie in the same folder or below.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let model = Self::from_file(path).map_err(|error| error.context(path.display()))?;
        Ok(Self { path: Some(path.to_owned()), ..model })
    }

    fn from_file(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(external::invalid)?;
        let contents = Bytes::from(read(&file)?);
        let mut model = Self::from_bytes(contents.clone())?;
        // A pipe cannot be read twice.
        if file.metadata().is_ok_and(|metadata| metadata.is_file()) {
            let mut initializers = Initializers::default();
            initializers.decoded = inline_data::detach(&mut model.graph, contents, &file)?.into();
            model.initializers = Arc::new(initializers);
        }
        Ok(model)
    }

    /// Decodes a model that is in memory, such as a `Vec<u8>` or the result of `include_bytes!`.
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + 'static) -> Result<Self> {
        let bytes = Bytes::from_owner(bytes);
        external::refuse_lfs_pointer(&bytes)?;
        Self::from_decoded(proto::Model::decode(bytes).map_err(damaged)?)
    }

    pub(crate) fn from_decoded(model: proto::Model) -> Result<Self> {
        let mut graph = model.graph.ok_or_else(|| damaged("it has no graph"))?;
        if model.opset_import.is_empty() {
            return Err(damaged("it names no opset"));
        }
        ensure!(!graph.output.is_empty(), "the model has no outputs");
        supported!(graph.sparse_initializer.is_empty(), "sparse initializers are not supported");

        flatten::flatten(&mut graph, &model.functions)?;
        order::sort(&mut graph)?;
        if rewrite(&mut graph) {
            order::sort(&mut graph)?;
        }
        support::refuse_unsupported(&graph)?;
        let opset = ops::opset(&model.opset_import, &model.functions, &graph.node)?;
        let (inputs, (initializers, appended)) = (declared_inputs(&graph)?, Default::default());
        Ok(Self { path: None, inputs, graph, opset, initializers, appended })
    }

    /// Ends the borrowing of initializers that were given to [`from_decoded`](Self::from_decoded), with one copy of each.
    #[cfg(feature = "provider")]
    pub(crate) fn detached(mut self) -> Result<Self> {
        let decoded = inline_data::detach_borrowed(&mut self.graph)?;
        self.initializers.decoded.lock().unwrap_or_else(std::sync::PoisonError::into_inner).extend(decoded);
        Ok(self)
    }

    /// A model with the same weights, whose inputs may have any rank and any lengths.
    #[cfg(feature = "provider")]
    pub(crate) fn without_input_shapes(&self) -> Self {
        let inputs = self.inputs.iter().map(|input| Input { dims: None, ..input.clone() });
        self.with_graph(self.graph.clone(), inputs.collect())
    }

    /// The inputs that the model declares. Initializers are constants, even where they are listed as inputs.
    pub fn inputs(&self) -> &[Input] {
        &self.inputs
    }

    /// The files that hold the model's external data.
    pub fn external_files(&self) -> Vec<PathBuf> {
        let attributes = self.graph.node.iter().flat_map(|node| &node.attribute);
        let tensors =
            self.graph.initializer.iter().chain(attributes.filter_map(|each| each.tensor.as_deref()));
        let entries =
            tensors.flat_map(|tensor| &tensor.external_data).filter(|entry| entry.key == "location");
        let files = entries.filter_map(|entry| Some(self.path.as_ref()?.with_file_name(&entry.value)));
        BTreeSet::from_iter(files).into_iter().collect()
    }

    /// Binds the dynamic shapes and builds the graph.
    pub fn import(&self, options: &Options) -> Result<Imported> {
        if !self.appended.is_empty() {
            return self.import_appending(options);
        }
        let (import::Outcome { graph, baked, .. }, defaulted_dims) =
            self.import_lifting(options, &Default::default())?;
        Ok(Imported { graph, defaulted_dims, baked_inputs: baked })
    }

    fn import_appending(&self, options: &Options) -> Result<Imported> {
        let as_written = |sample: &Options| Ok(self.import_lifting(sample, &Default::default())?.0.graph);
        let graph = concat_cache::import(&self.inputs, &self.appended, options, as_written)?;
        let baked = self.inputs.iter().zip(self.steering_inputs()).filter(|&(_, steers)| steers);
        let baked_inputs = baked.map(|(input, _)| input.name.clone()).collect();
        Ok(Imported { graph, defaulted_dims: inputs::bind(&self.inputs, options)?.1, baked_inputs })
    }

    /// Also gives the symbolic dimensions that nothing bound. An error names them, since they are its likely cause.
    fn import_lifting(
        &self,
        options: &Options,
        lifted: &import::Lifted<'_>,
    ) -> Result<(import::Outcome<'_>, Vec<String>)> {
        let imported = inputs::bind(&self.inputs, options).and_then(|(descs, defaulted)| {
            let inputs = self.inputs.iter().map(|input| input.name.as_str()).zip(descs);
            match import::graph(&self.graph, inputs, options, lifted, &self.context()) {
                Ok(outcome) => Ok((outcome, defaulted)),
                Err(error) => Err(inputs::blame_defaulted(error, &defaulted)),
            }
        });
        imported.map_err(|error: Error| match &self.path {
            Some(path) => error.context(path.display()),
            None => error,
        })
    }

    fn context(&self) -> Context<'_> {
        let folder = Folder::of(self.path.as_deref());
        Context {
            opset: self.opset,
            folder,
            budget: Budget::new(),
            initializers: &self.initializers,
            has_shape_constants: false.into(),
        }
    }

    pub(super) fn stored_graph(&self) -> &proto::Graph {
        &self.graph
    }

    /// A model that shares this one's weights. The graph must be sorted, and hold only supported operators.
    pub(super) fn with_graph(&self, graph: proto::Graph, inputs: Vec<Input>) -> Self {
        let (path, initializers) = (self.path.clone(), Arc::clone(&self.initializers));
        Self { path, graph, opset: self.opset, inputs, initializers, appended: Vec::new() }
    }

    /// The model that computes only these values, from the inputs that they need.
    pub(super) fn part(&self, values: &[String]) -> Result<Self> {
        let output = values.iter().map(|name| proto::ValueInfo { name: name.clone(), value_type: None });
        let mut graph = proto::Graph { output: output.collect(), ..self.graph.clone() };
        order::sort(&mut graph)?;
        let read: HashSet<_> = graph.node.iter().flat_map(|node| &node.input).chain(values).collect();
        graph.initializer.retain(|tensor| read.contains(&tensor.name));
        let inputs = self.inputs.iter().filter(|input| read.contains(&input.name)).cloned().collect();
        Ok(self.with_graph(graph, inputs))
    }

    /// The names of the outputs, in order.
    pub(crate) fn output_names(&self) -> impl Iterator<Item = &str> {
        self.graph.output.iter().map(|output| output.name.as_str())
    }

    /// Each output's declared type and shape, which a model may leave out.
    #[cfg(feature = "python")]
    pub(crate) fn declared_outputs(&self) -> Vec<Option<Input>> {
        self.graph.output.iter().map(|output| Input::declared(output).ok()).collect()
    }

    /// For each input, whether its value decides a shape or an attribute, so that an import needs it.
    pub(crate) fn steering_inputs(&self) -> Vec<bool> {
        let needed = import::needed_at_import(&self.graph.node);
        self.inputs.iter().map(|input| needed.contains_key(input.name.as_str())).collect()
    }

    /// Refuses shapes that contradict the declared ones or each other.
    pub(crate) fn check_shapes(&self, options: &Options) -> Result<()> {
        inputs::bind(&self.inputs, options).map(drop)
    }

    /// Imports and compiles the model at two sample shapes. See [`Trace`].
    pub(crate) fn trace(
        &self,
        samples: &[Options; 2],
        compile: impl Fn(&Graph) -> Result<Graph>,
    ) -> Result<Option<Trace>> {
        let import =
            |sample: usize, lifted: &import::Lifted<'_>| Ok(self.import_lifting(&samples[sample], lifted)?.0);
        Trace::new(&self.graph, &self.context(), import, compile)
    }

    /// What `then` makes of the compiled graph for these inputs, which leave out the steering ones, unless the trace
    /// does not hold for them.
    pub(crate) fn bind<T: Send>(
        &self,
        trace: &Trace,
        inputs: &[TensorDesc],
        then: impl Fn(Bound) -> T + Sync,
    ) -> Option<T> {
        trace.bind(&self.graph, || self.context(), inputs, then)
    }
}

/// Rewrites a sorted graph into the form that is imported, and returns whether some nodes may now be unused.
/// Every node keeps its position.
pub(super) fn rewrite(graph: &mut proto::Graph) -> bool {
    int16::hold_in_floats(graph);
    int4::hold_in_bytes(graph);
    weight_only::keep_packed(graph)
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    error!(Invalid, "this is not an ONNX model, or it is cut off or damaged ({cause})")
}

fn read(file: &File) -> Result<Vec<u8>> {
    let size = file.metadata().map_err(external::invalid)?.len();
    let mut bytes = Vec::new();
    if size < MAX_FILE_BYTES {
        bytes.reserve_exact(size as usize);
        // A pipe has no size to check beforehand.
        file.take(MAX_FILE_BYTES).read_to_end(&mut bytes).map_err(external::invalid)?;
    }
    ensure!(size.max(bytes.len() as u64) < MAX_FILE_BYTES, "the file is larger than ONNX's limit of 2 GiB");
    Ok(bytes)
}

fn declared_inputs(graph: &proto::Graph) -> Result<Vec<Input>> {
    let initializers: HashSet<&str> = graph.initializer.iter().map(|tensor| tensor.name.as_str()).collect();
    let declared = |info: &proto::ValueInfo| {
        Input::declared(info).map_err(|error| error.context(format_args!("input {:?}", info.name)))
    };
    graph.input.iter().filter(|info| !initializers.contains(info.name.as_str())).map(declared).collect()
}
