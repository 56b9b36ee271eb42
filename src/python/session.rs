//! A session whose inputs are positional, and already have their declared types.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::buffer::PyUntypedBuffer;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use super::device::Device;
use super::errors::without_gil;
use super::memory::{HostBuffer, copy_buffer};
use crate::backend::{Stream, View, ViewMut};
use crate::error::{Result, ensure, error};
use crate::onnx::{Dim, Input, Model};
use crate::pool::Pool;
use crate::session;
use crate::tensor::{Tensor, TensorDesc};

#[derive(FromPyObject)]
enum Source {
    Bytes(PyBackedBytes),
    Path(PathBuf),
}

#[derive(Clone, IntoPyObject)]
enum Length {
    Fixed(usize),
    Symbol(String),
}

/// The name, type and shape of an input or an output, as far as the model declares them.
type Declaration = (String, Option<&'static str>, Option<Vec<Length>>);

/// The address and shape of a row-major tensor on the session's device.
type Borrowed = (usize, Vec<usize>);

/// The type and shape of a result.
type Description = (&'static str, Vec<usize>);

#[pyclass(frozen, module = "qfuse._native")]
pub(super) struct Session {
    /// For runs on borrowed memory that come with no stream.
    streams: Pool<Stream>,
    session: session::Session,
    #[pyo3(get)]
    inputs: Vec<Declaration>,
    #[pyo3(get)]
    outputs: Vec<Declaration>,
}

#[pyclass(frozen, module = "qfuse._native")]
pub(super) struct KvCache {
    cache: Mutex<session::KvCache>,
}

#[pymethods]
impl KvCache {
    fn length(&self, py: Python<'_>) -> PyResult<usize> {
        without_gil(py, || Ok(self.lock().len()))
    }

    fn clear(&self, py: Python<'_>) -> PyResult<()> {
        without_gil(py, || {
            self.lock().clear();
            Ok(())
        })
    }
}

impl KvCache {
    fn lock(&self) -> MutexGuard<'_, session::KvCache> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl Session {
    #[new]
    fn new(py: Python<'_>, source: Source, device: Option<&Device>, float: &str) -> PyResult<Self> {
        without_gil(py, || {
            let model = match source {
                Source::Bytes(bytes) => Model::from_bytes(bytes.to_vec())?,
                Source::Path(path) => Model::open(path)?,
            };
            let inputs = model.inputs().iter().map(declaration).collect();
            let outputs = model.output_names().zip(model.declared_outputs());
            let outputs = outputs
                .map(|(name, declared)| declared.as_ref().map_or((name.into(), None, None), declaration))
                .collect();
            let mut builder = session::Session::builder().float(float.parse()?);
            if let Some(Device(device)) = device {
                builder = builder.device(device.clone());
            }
            Ok(Self { streams: Pool::new(), session: builder.load(model)?, inputs, outputs })
        })
    }

    #[getter]
    fn device(&self) -> &'static str {
        self.session.device().kind().name()
    }

    /// Runs on host buffers, each given with its tensor's shape, and waits for the results.
    fn run(
        &self,
        py: Python<'_>,
        arrays: Vec<(Bound<'_, PyAny>, Vec<usize>)>,
    ) -> PyResult<Vec<(Description, HostBuffer)>> {
        let buffers = arrays.into_iter().map(|(array, dims)| Ok((PyUntypedBuffer::get(&array)?, dims)));
        let buffers = buffers.collect::<PyResult<Vec<_>>>()?;
        without_gil(py, || {
            let inputs =
                self.named(&buffers, |input, (buffer, dims)| copy_buffer(buffer, input.dtype, dims))?;
            let inputs = Vec::from_iter(inputs.iter().map(|(name, tensor)| (*name, tensor)));
            let described = |output: Tensor| (description(output.desc()), output.into());
            Ok(self.session.run(&inputs)?.into_iter().map(described).collect())
        })
    }

    fn kv_cache(&self, py: Python<'_>, batch: usize, capacity: usize) -> PyResult<KvCache> {
        without_gil(py, || Ok(KvCache { cache: self.session.kv_cache(batch, capacity)?.into() }))
    }

    /// As `run`, on the inputs that are not in the cache. Each comes with its name.
    fn run_cached(
        &self,
        py: Python<'_>,
        cache: &KvCache,
        arrays: HashMap<String, (Bound<'_, PyAny>, Vec<usize>)>,
    ) -> PyResult<Vec<(Description, HostBuffer)>> {
        let buffers =
            arrays.into_iter().map(|(name, (array, dims))| Ok((name, PyUntypedBuffer::get(&array)?, dims)));
        let buffers = buffers.collect::<PyResult<Vec<_>>>()?;
        without_gil(py, || {
            let copy = |(name, buffer, dims): &(String, PyUntypedBuffer, Vec<usize>)| {
                let declared = self.session.inputs().iter().find(|input| input.name == *name);
                let input = declared.ok_or_else(|| error!(Invalid, "there is no input {name:?}"))?;
                Ok((input.name.as_str(), copy_buffer(buffer, input.dtype, dims)?))
            };
            let inputs = buffers.iter().map(copy).collect::<Result<Vec<_>>>()?;
            let inputs = Vec::from_iter(inputs.iter().map(|(name, tensor)| (*name, tensor)));
            let outputs = self.session.run_cached(&mut cache.lock(), &inputs)?;
            Ok(outputs.into_iter().map(|output| (description(output.desc()), output.into())).collect())
        })
    }

    /// The outputs that `run_on` writes for these inputs.
    fn describe(
        &self,
        py: Python<'_>,
        stream: Option<usize>,
        inputs: Vec<Borrowed>,
    ) -> PyResult<Vec<Description>> {
        without_gil(py, || {
            let descs =
                self.on(stream, |stream| self.session.output_descs_on(stream, &self.views(&inputs)?))?;
            Ok(descs.iter().map(description).collect())
        })
    }

    /// Queues a run on a CUDA stream. It returns once the run is done if `wait` is set, or if there is no stream.
    ///
    /// The package passes only the addresses of live tensors, and allocates the outputs as `describe` tells it.
    fn run_on(
        &self,
        py: Python<'_>,
        stream: Option<usize>,
        inputs: Vec<Borrowed>,
        outputs: Vec<(usize, String, Vec<usize>)>,
        wait: bool,
    ) -> PyResult<()> {
        let waits = wait || stream.is_none();
        without_gil(py, || {
            let view = |(address, dtype, dims): &(usize, String, Vec<usize>)| {
                let desc = TensorDesc::new(dtype.parse()?, dims)?;
                // SAFETY: the package has just allocated this memory, and keeps it until the run is done.
                unsafe { ViewMut::from_raw(self.session.device(), *address as *mut u8, desc) }
            };
            let mut outputs = outputs.iter().map(view).collect::<Result<Vec<_>>>()?;
            self.on(stream, |stream| {
                self.session.run_on(stream, &self.views(&inputs)?, &mut outputs)?;
                if waits { stream.wait() } else { Ok(()) }
            })
        })
    }

    /// Compiles the fastest kernels for inputs of these shapes now.
    fn prepare(&self, py: Python<'_>, shapes: Vec<Vec<usize>>) -> PyResult<()> {
        let desc = |input: &Input, dims: &Vec<usize>| TensorDesc::new(input.dtype, dims);
        without_gil(py, || self.session.prepare(&self.named(&shapes, desc)?))
    }
}

impl Session {
    /// Converts a value for each input, and pairs it with that input's name.
    fn named<T, U>(&self, values: &[T], convert: impl Fn(&Input, &T) -> Result<U>) -> Result<Vec<(&str, U)>> {
        let declared = self.session.inputs();
        ensure!(values.len() == declared.len(), "{} inputs were given for {}", values.len(), declared.len());
        let pairs = declared.iter().zip(values).map(|(input, value)| {
            let name = input.name.as_str();
            Ok((name, convert(input, value).map_err(|error| error.context(format_args!("input {name:?}")))?))
        });
        pairs.collect()
    }

    fn views(&self, inputs: &[Borrowed]) -> Result<Vec<(&str, View<'_>)>> {
        self.named(inputs, |input, (address, dims)| {
            let desc = TensorDesc::new(input.dtype, dims)?;
            // SAFETY: the package keeps the tensor at this address until the run is done.
            unsafe { View::from_raw(self.session.device(), *address as *const u8, desc) }
        })
    }

    /// Lends `work` the caller's CUDA stream, or else one of the session's own.
    fn on<T>(&self, stream: Option<usize>, work: impl FnOnce(&Stream) -> Result<T>) -> Result<T> {
        let device = self.session.device();
        if let Some(handle) = stream {
            // SAFETY: the handle is the current stream of the caller's array library, which outlives this call.
            return work(&unsafe { device.borrow_cuda_stream(handle as *mut _) }?);
        }
        self.streams.lend(|| device.stream(), |stream| work(stream))
    }
}

fn declaration(port: &Input) -> Declaration {
    let length = |dim: &Dim| match dim {
        Dim::Fixed(length) => Length::Fixed(*length),
        Dim::Symbol(name) => Length::Symbol(name.clone()),
    };
    let shape = port.dims.as_ref().map(|dims| dims.iter().map(length).collect());
    (port.name.clone(), Some(port.dtype.name()), shape)
}

fn description(desc: &TensorDesc) -> Description {
    (desc.dtype().name(), desc.dims().to_vec())
}
