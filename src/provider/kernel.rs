//! Runs one partition, as a session, on the runtime's tensors.

use std::ffi::c_void;
use std::ptr;

use super::api::{get, guard, tensor_bytes, type_and_shape};
use super::onnxruntime_sys::*;
use super::options::Options;
use crate::backend::{Buffer, Stream, View, ViewMut};
use crate::error::{Result, ensure};
use crate::onnx::{Dim, Input, Model};
use crate::pool::Pool;
use crate::session::Session;
use crate::tensor::{Tensor, TensorDesc};

#[repr(C)]
pub(super) struct Kernel {
    table: OrtNodeComputeInfo,
    streams: Pool<Stream>,
    session: Session,
    /// For inputs that contradict the shapes which the runtime has inferred. It allows that, and a session does not.
    shapeless: Session,
    shares_memory: bool,
}

/// One of the runtime's tensors.
struct Argument {
    desc: TensorDesc,
    bytes: *mut [u8],
}

impl Kernel {
    pub fn new(model: Model, options: &Options) -> Result<Self> {
        let table = OrtNodeComputeInfo {
            ort_version_supported: ORT_API_VERSION,
            CreateState: Some(create_state),
            Compute: Some(compute),
            ReleaseState: Some(release_state),
        };
        let shapeless = options.session().load(model.without_input_shapes())?;
        let session = options.session().load(model)?;
        Ok(Self { table, streams: Pool::new(), session, shapeless, shares_memory: options.shares_memory })
    }

    unsafe fn run(&self, context: *mut OrtKernelContext) -> Result<()> {
        let input = |(at, declared): (usize, &Input)| {
            let value = get!(KernelContext_GetInput(context, at))?;
            let dims = Vec::from_iter(type_and_shape(value)?.1.iter().map(|&length| length as usize));
            Argument::new(value, TensorDesc::new(declared.dtype, &dims)?)
        };
        let inputs = self.session.inputs().iter().enumerate().map(input).collect::<Result<Vec<_>>>()?;
        let output = |at: usize, desc: TensorDesc| {
            let dims = Vec::from_iter(desc.dims().iter().map(|&length| length as i64));
            Argument::new(get!(KernelContext_GetOutput(context, at, dims.as_ptr(), dims.len()))?, desc)
        };
        let (session, device) = (self.session_for(&inputs), self.session.device());
        if !self.shares_memory {
            return run_on_copies(session, &inputs, output);
        }
        // Another provider on this GPU may still be writing the inputs.
        let other = get!(KernelContext_GetGPUComputeStream(context))?;
        if !other.is_null() && !device.is_host() {
            device.borrow_cuda_stream(other)?.wait()?;
        }
        self.streams.lend(|| device.stream(), |stream| run_in_place(session, stream, &inputs, output))
    }

    fn session_for<'a>(&'a self, inputs: &[Argument]) -> &'a Session {
        let mut symbols = Vec::new();
        let mut fits = |(dim, &length): (&'a Dim, &usize)| match dim {
            Dim::Fixed(fixed) => *fixed == length,
            Dim::Symbol(name) => {
                symbols.push((name, length));
                symbols.iter().all(|(other, bound)| *other != name || *bound == length)
            }
        };
        let are_as_declared =
            self.session.inputs().iter().zip(inputs).all(|(declared, Argument { desc, .. })| {
                let dims = declared.dims.as_ref();
                dims.is_none_or(|dims| {
                    dims.len() == desc.rank() && dims.iter().zip(desc.dims()).all(&mut fits)
                })
            });
        if are_as_declared { &self.session } else { &self.shapeless }
    }
}

impl Argument {
    unsafe fn new(value: *const OrtValue, desc: TensorDesc) -> Result<Self> {
        let bytes = tensor_bytes(value)?;
        ensure!(bytes.len() == desc.span_bytes(), "the runtime has {} bytes for {desc}", bytes.len());
        Ok(Self { desc, bytes })
    }

    fn is_aligned(&self) -> bool {
        self.bytes.addr().is_multiple_of(self.desc.alignment())
    }
}

fn named<T>(session: &Session, inputs: impl IntoIterator<Item = T>) -> Vec<(&str, T)> {
    session.inputs().iter().map(|input| input.name.as_str()).zip(inputs).collect()
}

/// For tensors on the host, when the device has memory of its own.
unsafe fn run_on_copies(
    session: &Session,
    inputs: &[Argument],
    output: impl Fn(usize, TensorDesc) -> Result<Argument>,
) -> Result<()> {
    let copies = inputs
        .iter()
        .map(|input| Tensor::from_bytes(input.desc, &*input.bytes))
        .collect::<Result<Vec<_>>>()?;
    for (at, result) in session.run(&named(session, &copies))?.iter().enumerate() {
        (*output(at, *result.desc())?.bytes).copy_from_slice(result.bytes());
    }
    Ok(())
}

/// For tensors on the session's device. Only one that is misaligned, or an output that is bound to an input's memory, goes
/// through a copy.
unsafe fn run_in_place(
    session: &Session,
    stream: &Stream,
    inputs: &[Argument],
    output: impl Fn(usize, TensorDesc) -> Result<Argument>,
) -> Result<()> {
    let device = session.device();
    let view = |argument: &Argument| View::from_raw(device, argument.bytes.cast(), argument.desc);
    let view_mut = |argument: &Argument| ViewMut::from_raw(device, argument.bytes.cast(), argument.desc);
    let (mut input_copies, mut output_copies) = (Vec::<Option<Buffer>>::new(), Vec::<Option<Buffer>>::new());
    let mut queue = || {
        for input in inputs {
            let mut copy = (!input.is_aligned()).then(|| device.zeros(input.desc)).transpose()?;
            copy.iter_mut().try_for_each(|copy| stream.copy(view(input)?, copy.view_mut()))?;
            input_copies.push(copy);
        }
        let sources = inputs
            .iter()
            .zip(&input_copies)
            .map(|(input, copy)| copy.as_ref().map_or_else(|| view(input), |copy| Ok(copy.view())));
        let sources = named(session, sources.collect::<Result<Vec<_>>>()?);

        let descs = session.output_descs_on(stream, &sources)?.into_iter();
        let outputs = descs.enumerate().map(|(at, desc)| output(at, desc)).collect::<Result<Vec<_>>>()?;
        for output in &outputs {
            let own = view(output)?;
            let is_usable = output.is_aligned() && !sources.iter().any(|(_, source)| source.overlaps(&own));
            output_copies.push((!is_usable).then(|| device.zeros(output.desc)).transpose()?);
        }
        let targets = outputs
            .iter()
            .zip(&mut output_copies)
            .map(|(output, copy)| copy.as_mut().map_or_else(|| view_mut(output), |copy| Ok(copy.view_mut())));
        session.run_on(stream, &sources, &mut targets.collect::<Result<Vec<_>>>()?)?;
        let mut copied =
            outputs.iter().zip(&output_copies).filter_map(|(output, copy)| Some((output, copy.as_ref()?)));
        copied.try_for_each(|(output, copy)| stream.copy(copy.view(), view_mut(output)?))
    };
    // The runtime reuses the tensors on return, so even a run that has failed halfway is waited for.
    queue().and(stream.wait())
}

/// The kernel itself is all the state that there is.
unsafe extern "C" fn create_state(
    _: *mut OrtNodeComputeInfo,
    _: *mut OrtNodeComputeContext,
    state: *mut *mut c_void,
) -> OrtStatusPtr {
    *state = ptr::null_mut();
    ptr::null_mut()
}

extern "C" fn release_state(_: *mut OrtNodeComputeInfo, _: *mut c_void) {}

unsafe extern "C" fn compute(
    this: *mut OrtNodeComputeInfo,
    _: *mut c_void,
    context: *mut OrtKernelContext,
) -> OrtStatusPtr {
    guard(|| (*this.cast::<Kernel>()).run(context))
}
