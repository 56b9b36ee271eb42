//! [`Session`] and its builder.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use super::binding::Binding;
use super::cache::Cache;
use super::compiler::{Compiler, Settings};
use super::decoder::Decoder;
use super::request::{self, Request};
use super::workspace::{self, Pool, Run};
use crate::backend::{Device, Stream, View, ViewMut};
use crate::error::{Error, Result, ensure, error};
use crate::onnx::{Input, Model};
use crate::plan::{self, Port};
use crate::tensor::{DType, Tensor, TensorDesc};

/// An ONNX model on a device, which runs on named inputs of any shape. Threads can share it.
///
/// The first run fuses the model, packs its weights and compiles general kernels. After that a new shape only needs its
/// sizes and launch arguments worked out. A shape that recurs gets faster kernels of its own in the background, which
/// give the same results bit for bit.
///
/// ```
/// let session = qfuse::Session::open("assets/digits.onnx")?;
/// let images = qfuse::Tensor::new(&[2, 1, 8, 8], &[0.5_f32; 128])?;
/// let outputs = session.run(&[("image", &images)])?;
/// assert_eq!(outputs[0].dims(), [2, 10]);
/// # Ok::<(), qfuse::Error>(())
/// ```
pub struct Session {
    /// Workspaces hold recordings of the cache's kernels, so they are dropped first.
    pool: Pool,
    cache: Cache,
    outputs: Vec<String>,
    /// For each input, whether its value steers a shape.
    steers: Vec<bool>,
    /// It is set by the first use of a cache of keys and values.
    decoder: OnceLock<Result<Arc<Decoder>>>,
}

/// The settings of a [`Session`].
#[derive(Clone)]
#[must_use]
pub struct SessionBuilder {
    device: Option<Device>,
    settings: Settings,
    cached_shapes: usize,
}

impl SessionBuilder {
    /// Runs on this device, rather than on the best one that can run the model.
    pub fn device(self, device: Device) -> Self {
        Self { device: Some(device), ..self }
    }

    /// Stores the unquantized activations between kernels in this type. See [`Fuser::float`](crate::fuse::Fuser::float).
    pub fn float(mut self, dtype: DType) -> Self {
        self.settings.fuser = self.settings.fuser.float(dtype);
        self
    }

    /// Takes the rules and the bounds of these options.
    pub fn options(mut self, options: &plan::Options<'_>) -> Self {
        (self.settings.fuser, self.settings.bounds) = (options.fuser.clone(), options.bounds.clone());
        self
    }

    /// Keeps the launch arguments, kernels and recordings of this many shapes, which is 64 by default. The least recently
    /// used shape is dropped first.
    pub fn cached_shapes(self, cached_shapes: usize) -> Self {
        Self { cached_shapes, ..self }
    }

    /// Gives each shape a [`Plan`](plan::Plan) of its own at its first run, which waits for it. That is best for a program
    /// that uses one shape, since no general kernels are compiled.
    pub fn plan_each_shape(mut self) -> Self {
        self.settings.plans_each_shape = true;
        self
    }

    /// Follows the steps that a request waits for, as [`Options::progress`](plan::Options::progress) does a plan's.
    pub fn progress(mut self, progress: impl Fn(usize, usize) + Send + Sync + 'static) -> Self {
        self.settings.progress = Arc::new(progress);
        self
    }

    /// Opens a model file.
    pub fn open(self, path: impl AsRef<Path>) -> Result<Session> {
        self.load(Model::open(path)?)
    }

    /// Takes a model that has been read, from a file or from memory.
    pub fn load(self, model: Model) -> Result<Session> {
        let model = model.with_head_sizes().unwrap_or(model);
        let device = self.device.map_or_else(|| best_device(&model, &self.settings.options()), Ok)?;
        let (outputs, steers) = (model.output_names().map(String::from).collect(), model.steering_inputs());
        let compiler = Compiler::new(model, device, self.settings);
        Ok(Session {
            pool: Pool::default(),
            cache: Cache::new(compiler, self.cached_shapes),
            outputs,
            steers,
            decoder: OnceLock::new(),
        })
    }
}

/// Where the choice depends on the model, it is tried with each open dimension at 1.
fn best_device(model: &Model, options: &plan::Options<'_>) -> Result<Device> {
    let (best, _) = Device::best()?;
    let graph = best.depends_on_model().then(|| model.import(&Default::default()).ok()).flatten();
    graph.map_or(Ok(best.clone()), |imported| Ok(best.first_suited_to(&imported.graph, options)?.0))
}

impl Session {
    /// Opens a model file on the best device present.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::builder().open(path)
    }

    /// The default settings, to be changed before a model is opened.
    pub fn builder() -> SessionBuilder {
        let plan::Options { fuser, bounds, .. } = Default::default();
        let settings = Settings { fuser, bounds, progress: Arc::new(|_, _| {}), plans_each_shape: false };
        SessionBuilder { device: None, settings, cached_shapes: 64 }
    }

    /// Where it runs.
    pub fn device(&self) -> &Device {
        &self.cache.compiler.device
    }

    /// The inputs that the model declares. Each run must be given them all.
    pub fn inputs(&self) -> &[Input] {
        self.cache.compiler.model.inputs()
    }

    /// The names of the outputs, in the order in which runs give them.
    pub fn outputs(&self) -> &[String] {
        &self.outputs
    }

    /// Runs on host tensors of any layout, and waits for the outputs.
    pub fn run(&self, inputs: &[(&str, &Tensor)]) -> Result<Vec<Tensor>> {
        let inputs = request::in_order(self.inputs(), inputs)?;
        let request =
            self.request(inputs.iter().map(|input| input.desc()), |at| Ok(Tensor::clone(inputs[at])))?;
        let data = request.data(&inputs).map(|input| input.to_row_major()).collect::<Result<Vec<_>>>()?;
        let copies_ports = !self.device().is_host();
        self.with_run(&request, copies_ports, |run| self.pool.run(self.device(), run, &data))
    }

    /// Queues a run on the caller's stream and device memory, and returns without waiting for it.
    ///
    /// The views are row-major, and `outputs` are as [`output_descs`](Self::output_descs) gives them. The addresses may
    /// differ from run to run. While the caller captures the stream, the kernels become nodes of its CUDA graph, which
    /// stays valid as long as the session lives. Call [`prepare`](Self::prepare) first, to capture the fastest ones.
    ///
    /// An input whose value steers a shape, as a `Reshape`'s may, is downloaded first, which waits for the stream.
    pub fn run_on(
        &self,
        stream: &Stream,
        inputs: &[(&str, View<'_>)],
        outputs: &mut [ViewMut<'_>],
    ) -> Result<()> {
        let (request, inputs) = self.request_on(stream, inputs)?;
        self.with_run(&request, false, |run| {
            check_views("input", &run.executable.inputs[..inputs.len()], inputs.iter().map(View::desc))?;
            check_views("output", &run.executable.outputs, outputs.iter().map(ViewMut::desc))?;
            self.pool.run_on(self.device(), run, stream, &inputs, outputs)
        })
    }

    /// The type and shape of each output, for inputs of these types and shapes. The first call compiles the model.
    ///
    /// If an input's value steers a shape, use [`output_descs_on`](Self::output_descs_on).
    pub fn output_descs(&self, inputs: &[(&str, TensorDesc)]) -> Result<Vec<TensorDesc>> {
        Ok(self.shaped(inputs, no_value)?.output_descs())
    }

    /// As [`output_descs`](Self::output_descs), for the very inputs that [`run_on`](Self::run_on) will be given.
    pub fn output_descs_on(&self, stream: &Stream, inputs: &[(&str, View<'_>)]) -> Result<Vec<TensorDesc>> {
        Ok(self.shaped_as(&self.request_on(stream, inputs)?.0)?.output_descs())
    }

    /// Compiles the fastest kernels for inputs of these shapes now, rather than once they have recurred.
    pub fn prepare(&self, inputs: &[(&str, TensorDesc)]) -> Result<()> {
        self.shaped(inputs, no_value)?.prepare()
    }

    /// `value` gives the input of that name, and is asked only for those that steer shapes.
    pub(crate) fn shaped(
        &self,
        inputs: &[(&str, TensorDesc)],
        value: impl Fn(&str) -> Result<Tensor>,
    ) -> Result<Shaped<'_>> {
        let descs = request::in_order(self.inputs(), inputs)?.into_iter();
        self.shaped_as(&self.request(descs, |at| value(&self.inputs()[at].name))?)
    }

    pub(super) fn decoder(&self) -> Result<&Arc<Decoder>> {
        let found = self.decoder.get_or_init(|| Decoder::new(&self.cache.compiler).map(Arc::new));
        found.as_ref().map_err(Error::clone)
    }

    fn shaped_as(&self, request: &Request) -> Result<Shaped<'_>> {
        Ok(Shaped { compiler: &self.cache.compiler, binding: self.cache.get(request)? })
    }

    /// The request, and the views that the kernels read.
    fn request_on<'a>(
        &self,
        stream: &Stream,
        inputs: &[(&str, View<'a>)],
    ) -> Result<(Request, Vec<View<'a>>)> {
        let inputs = request::in_order(self.inputs(), inputs)?;
        let download = |at: usize| download_steering(stream, *inputs[at]);
        let request = self.request(inputs.iter().map(|view| view.desc()), download)?;
        let data = request.data(inputs.into_iter().copied()).collect();
        Ok((request, data))
    }

    /// `value` gives the input at a position, and is asked only for those that steer shapes.
    fn request<'a>(
        &self,
        descs: impl Iterator<Item = &'a TensorDesc>,
        value: impl Fn(usize) -> Result<Tensor>,
    ) -> Result<Request> {
        let descs = self.inputs().iter().zip(descs).map(|(input, desc)| request::checked(input, desc));
        let value = |at: usize| {
            let name = &self.inputs()[at].name;
            let context = |error: Error| error.context(format_args!("the input {name:?} steers a shape"));
            value(at).map_err(context)?.to_row_major()
        };
        let values = self.steers.iter().enumerate().map(|(at, steers)| steers.then(|| value(at)).transpose());
        Ok(Request { descs: descs.collect::<Result<_>>()?, values: values.collect::<Result<_>>()? })
    }

    fn with_run<T>(
        &self,
        request: &Request,
        copies_ports: bool,
        work: impl FnOnce(&Run<'_>) -> Result<T>,
    ) -> Result<T> {
        let binding = self.cache.get(request)?;
        let size = |each: &Binding| workspace::bytes_for(each.executable(), each.derived.len(), copies_ports);
        let (recurs, largest) = (self.cache.count_run(&binding), || self.cache.largest(size));
        work(&Run { binding: &binding, executable: binding.executable(), recurs, largest: &largest })
    }
}

/// A session that has been bound to one set of input shapes.
pub(crate) struct Shaped<'a> {
    compiler: &'a Compiler,
    binding: Arc<Binding>,
}

impl Shaped<'_> {
    pub fn output_descs(&self) -> Vec<TensorDesc> {
        self.binding.first.outputs.iter().map(|port| port.desc).collect()
    }

    pub fn prepare(&self) -> Result<()> {
        self.compiler.specialize(&self.binding, &|| true)
    }
}

fn no_value(_name: &str) -> Result<Tensor> {
    Err(error!(Invalid, "its value is needed, and was not given"))
}

/// Fetches an input whose value steers a shape, which waits for the stream.
pub(crate) fn download_steering(stream: &Stream, input: View<'_>) -> Result<Tensor> {
    ensure!(!stream.is_recording()?, "a run that must wait for its value cannot be captured");
    stream.download(input)
}

fn check_views<'a>(
    role: &str,
    ports: &[Port],
    given: impl ExactSizeIterator<Item = &'a TensorDesc>,
) -> Result<()> {
    plan::check_ports(role, ports, given, TensorDesc::same_layout)
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Session(on {})", self.device().kind())
    }
}
