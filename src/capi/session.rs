//! Sessions: a model that runs on named inputs of any shape.

use std::collections::HashMap;
use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;
use std::ptr;

use super::boundary::{
    Growable, create, destroy, host_bytes, list, lock, out, read, read_options, reference, text, write,
};
use super::device::{qfuse_device, qfuse_stream};
use super::graph::qfuse_model;
use super::program::fuser;
use super::status::{c_string, guard, qfuse_status};
use super::tensor::{QFUSE_MAX_RANK, qfuse_dtype, qfuse_tensor};
use crate::error::{Result, ensure};
use crate::onnx::{Dim, Input};
use crate::plan;
use crate::session::{self, Session, Shaped};
use crate::tensor::Tensor;

/// How a session is opened.
#[repr(C)]
pub struct qfuse_session_options {
    pub struct_size: usize,
    /// If not 0, each pointwise operation keeps a kernel of its own. This is the baseline.
    pub no_fuse: u32,
    /// The float type in which f32 values are stored between kernels.
    pub float_type: MaybeUninit<qfuse_dtype>,
    /// The number of shapes whose kernels and launch arguments are kept. 0 is 64.
    pub cached_shapes: usize,
    /// If not 0, the first run of each shape waits for its fastest kernels. This suits a program with one shape.
    pub plan_each_shape: usize,
}

/// An input as the model declares it. This struct never grows.
#[repr(C)]
pub struct qfuse_session_input {
    pub name: *const c_char,
    pub dtype: MaybeUninit<qfuse_dtype>,
    /// 0 if the model does not declare a shape, so that any is accepted.
    pub has_shape: u32,
    pub rank: usize,
    /// The length of each fixed axis, and 0 for each open one.
    pub dims: [usize; QFUSE_MAX_RANK],
    /// The name of each open axis, and null for each fixed one. Axes with the same name take the same length.
    pub dim_names: [*const c_char; QFUSE_MAX_RANK],
}

/// What `qfuse_session_describe` tells.
#[repr(C)]
pub struct qfuse_session_info {
    pub struct_size: usize,
    /// The session's device, on which the caller can make streams and buffers. It belongs to the session.
    pub device: *const qfuse_device,
    pub inputs: *const qfuse_session_input,
    pub input_count: usize,
    /// In the order in which runs write them.
    pub output_names: *const *const c_char,
    pub output_count: usize,
}

// SAFETY: it starts with its size, and holds numbers.
unsafe impl Growable for qfuse_session_options {}
// SAFETY: it starts with its size, and holds numbers and pointers.
unsafe impl Growable for qfuse_session_info {}

/// An ONNX model on a device, which runs on inputs of any shape.
///
/// Its calls take a tensor for each input. `names` says which is which; if it is null, they are in the model's order.
pub struct qfuse_session {
    pub(super) session: Session,
    device: qfuse_device,
    inputs: Vec<qfuse_session_input>,
    output_names: Vec<*const c_char>,
    /// The strings that `inputs` and `output_names` point to.
    _strings: Vec<CString>,
}

impl qfuse_session {
    fn new(session: Session) -> Self {
        let mut strings = Vec::new();
        let mut keep = |name: &str| {
            strings.push(c_string(name));
            strings[strings.len() - 1].as_ptr()
        };
        let inputs = session.inputs().iter().map(|input| declared(input, &mut keep)).collect();
        let output_names = session.outputs().iter().map(|name| keep(name)).collect();
        let device = qfuse_device::new(session.device().clone(), &[]);
        Self { session, device, inputs, output_names, _strings: strings }
    }

    /// Pairs each of the caller's inputs with its name, after `convert` has read it.
    pub(super) unsafe fn named<T>(
        &self,
        names: *const *const c_char,
        inputs: *const qfuse_tensor,
        count: usize,
        convert: impl Fn(&qfuse_tensor) -> Result<T>,
    ) -> Result<Vec<(&str, T)>> {
        let declared = self.session.inputs();
        let names: Vec<&str> = if names.is_null() {
            ensure!(count == declared.len(), "{count} inputs were given for {}", declared.len());
            declared.iter().map(|input| input.name.as_str()).collect()
        } else {
            let names = list("names", names, count)?.iter();
            names.map(|&name| text("an input's name", name)).collect::<Result<_>>()?
        };
        let pair = |(name, tensor)| {
            Ok((name, convert(tensor).map_err(|error| error.context(format_args!("input {name:?}")))?))
        };
        names.into_iter().zip(list("inputs", inputs, count)?).map(pair).collect()
    }

    /// Converts each of the caller's outputs, which `convert` gets with its position.
    unsafe fn outputs<T>(
        &self,
        outputs: *const qfuse_tensor,
        count: usize,
        convert: impl Fn(usize, &qfuse_tensor) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.check_output_count(count)?;
        let named = list("outputs", outputs, count)?.iter().zip(self.session.outputs());
        let converted = named.enumerate().map(|(at, (tensor, name))| {
            convert(at, tensor).map_err(|error| error.context(format_args!("output {name:?}")))
        });
        converted.collect()
    }

    fn check_output_count(&self, count: usize) -> Result<()> {
        let expected = self.output_names.len();
        ensure!(count == expected, "{count} outputs were given for {expected}");
        Ok(())
    }
}

/// `keep` gives a string that lives as long as the session.
fn declared(input: &Input, keep: &mut impl FnMut(&str) -> *const c_char) -> qfuse_session_input {
    let shape = input.dims.as_deref().unwrap_or_default();
    let (mut dims, mut dim_names) = ([0; QFUSE_MAX_RANK], [ptr::null(); QFUSE_MAX_RANK]);
    for (axis, dim) in shape.iter().enumerate() {
        match dim {
            Dim::Fixed(length) => dims[axis] = *length,
            Dim::Symbol(name) => dim_names[axis] = keep(name),
        }
    }
    qfuse_session_input {
        name: keep(&input.name),
        dtype: qfuse_dtype::of(input.dtype),
        has_shape: input.dims.is_some().into(),
        rank: shape.len(),
        dims,
        dim_names,
    }
}

/// Opens a model, which sets no dimensions. A null `device` is the best one for it, and `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_session_create(
    device: *const qfuse_device,
    model: *const qfuse_model,
    options: *const qfuse_session_options,
    session: *mut *mut qfuse_session,
) -> qfuse_status {
    create("session", session, || {
        let (model, options) = (read("model", model)?, read_options(options)?);
        ensure!(model.dim_count == 0, "a session takes its dimensions from each run, so dim_count must be 0");
        let fuser = fuser(options.no_fuse, options.float_type)?;
        let mut builder = Session::builder().options(&plan::Options { fuser, ..Default::default() });
        if !device.is_null() {
            builder = builder.device(reference("device", device)?.device.clone());
        }
        if options.cached_shapes != 0 {
            builder = builder.cached_shapes(options.cached_shapes);
        }
        if options.plan_each_shape != 0 {
            builder = builder.plan_each_shape();
        }
        builder.load(model.open()?).map(qfuse_session::new)
    })
}

/// Fills `info`, whose `struct_size` the caller has set. What it points to lives as long as the handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_session_describe(
    session: *const qfuse_session,
    info: *mut qfuse_session_info,
) -> qfuse_status {
    guard(|| {
        let qfuse_session { device, inputs, output_names, .. } = reference("session", session)?;
        let known = qfuse_session_info {
            struct_size: 0,
            device,
            inputs: inputs.as_ptr(),
            input_count: inputs.len(),
            output_names: output_names.as_ptr(),
            output_count: output_names.len(),
        };
        write("info", info, &known)
    })
}

/// Describes the outputs that these inputs give. Each has the `bytes` that it needs: set its `data`, and run.
///
/// An input's memory is read only if its value steers a shape, as that of a Reshape's target may. It is then on the
/// host if `stream` is null, and otherwise on the device, where the call waits for the stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_session_describe_outputs(
    session: *const qfuse_session,
    stream: *const qfuse_stream,
    names: *const *const c_char,
    inputs: *const qfuse_tensor,
    input_count: usize,
    outputs: *mut qfuse_tensor,
    output_count: usize,
) -> qfuse_status {
    guard(|| {
        let handle = reference("session", session)?;
        handle.check_output_count(output_count)?;
        let shaped = shaped(handle, stream, names, inputs, input_count)?;
        for (at, desc) in shaped.output_descs().iter().enumerate() {
            out("outputs", outputs.wrapping_add(at))?.write(qfuse_tensor::describing(desc));
        }
        Ok(())
    })
}

/// Compiles the fastest kernels for inputs of these shapes now, rather than once they have recurred. It reads the
/// inputs as `qfuse_session_describe_outputs` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_session_prepare(
    session: *const qfuse_session,
    stream: *const qfuse_stream,
    names: *const *const c_char,
    inputs: *const qfuse_tensor,
    input_count: usize,
) -> qfuse_status {
    guard(|| shaped(reference("session", session)?, stream, names, inputs, input_count)?.prepare())
}

/// The session for the shapes of these inputs, of which only the steering ones need memory.
unsafe fn shaped(
    handle: &qfuse_session,
    stream: *const qfuse_stream,
    names: *const *const c_char,
    inputs: *const qfuse_tensor,
    count: usize,
) -> Result<Shaped<'_>> {
    let descs = handle.named(names, inputs, count, |tensor| tensor.desc())?;
    let tensors: HashMap<_, _> =
        descs.iter().map(|(name, _)| *name).zip(list("inputs", inputs, count)?).collect();
    let value = |name: &str| -> Result<Tensor> {
        if stream.is_null() {
            return tensors[name].to_constant();
        }
        let stream = &lock(&reference("stream", stream)?.state).stream;
        session::download_steering(stream, tensors[name].view(handle.session.device())?)
    };
    handle.session.shaped(&descs, value)
}

/// Runs on host memory, and returns when the outputs have been written there.
///
/// The inputs may have any layout. The outputs are as `qfuse_session_describe_outputs` gives them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_session_run(
    session: *const qfuse_session,
    names: *const *const c_char,
    inputs: *const qfuse_tensor,
    input_count: usize,
    outputs: *const qfuse_tensor,
    output_count: usize,
) -> qfuse_status {
    guard(|| {
        let handle = reference("session", session)?;
        handle.check_output_count(output_count)?;
        let inputs = handle.named(names, inputs, input_count, |tensor| tensor.to_constant())?;
        let results =
            handle.session.run(&Vec::from_iter(inputs.iter().map(|(name, input)| (*name, input))))?;
        let targets = handle.outputs(outputs, output_count, |at, output| {
            let (given, expected) = (output.fitting_desc()?, results[at].desc());
            ensure!(given.same_layout(expected), "it is {given}, but these inputs give {expected}");
            host_bytes(output.data, given.span_bytes())
        })?;
        targets
            .into_iter()
            .zip(&results)
            .for_each(|(target, result)| (*target).copy_from_slice(result.bytes()));
        Ok(())
    })
}

/// Queues a run on the caller's stream and device memory. On the processor it is done when the call returns.
///
/// The inputs are row-major, and the outputs are as `qfuse_session_describe_outputs` gives them. The addresses may
/// differ from run to run. The outputs overlap nothing else, and all of this memory stays valid until the run is done.
/// A run can be captured in a CUDA graph, unless an input's value steers a shape.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_session_run_on(
    session: *const qfuse_session,
    stream: *const qfuse_stream,
    names: *const *const c_char,
    inputs: *const qfuse_tensor,
    input_count: usize,
    outputs: *const qfuse_tensor,
    output_count: usize,
) -> qfuse_status {
    guard(|| {
        let handle = reference("session", session)?;
        let device = handle.session.device();
        let inputs = handle.named(names, inputs, input_count, |tensor| tensor.view(device))?;
        let mut outputs = handle.outputs(outputs, output_count, |_, tensor| tensor.view_mut(device))?;
        handle.session.run_on(&lock(&reference("stream", stream)?.state).stream, &inputs, &mut outputs)
    })
}

/// Runs that are already queued still finish. A CUDA graph that captured one must not be launched afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_session_destroy(session: *mut qfuse_session) {
    destroy(session);
}
