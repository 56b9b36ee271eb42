//! A plain call and wait through the C interface, against the same work replayed from a captured graph.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{null, null_mut};

use qfuse::{Buffer, DType, DeviceKind, MAX_RANK, Result, Session};
use serde_json::{Value, json};

use crate::driver::{capture, engine_stream};
use crate::measure::compare;
use crate::requests::{Request, allocate};

type Handle = *mut c_void;

#[repr(C)]
#[derive(Default)]
struct Tensor {
    data: usize,
    bytes: usize,
    dtype: c_int,
    layout: c_int,
    rank: usize,
    dims: [usize; MAX_RANK],
    strides: [usize; MAX_RANK],
    alignment: usize,
}

#[repr(C)]
struct DeviceOptions {
    struct_size: usize,
    kind: c_int,
    defaults: [usize; 2],
}

#[repr(C)]
struct Model {
    struct_size: usize,
    path: *const c_char,
    defaults: [usize; 5],
}

unsafe extern "C" {
    fn qfuse_last_error() -> *const c_char;
    fn qfuse_device_create(options: &DeviceOptions, device: &mut Handle) -> c_int;
    fn qfuse_stream_borrow_cuda(device: Handle, cuda_stream: Handle, stream: &mut Handle) -> c_int;
    fn qfuse_stream_create(device: Handle, stream: &mut Handle) -> c_int;
    fn qfuse_stream_wait(stream: Handle) -> c_int;
    fn qfuse_session_create(device: Handle, model: &Model, options: Handle, session: &mut Handle) -> c_int;
    fn qfuse_session_prepare(
        session: Handle,
        stream: Handle,
        names: *const c_void,
        inputs: *const Tensor,
        input_count: usize,
    ) -> c_int;
    fn qfuse_session_run_on(
        session: Handle,
        stream: Handle,
        names: *const c_void,
        inputs: *const Tensor,
        input_count: usize,
        outputs: *const Tensor,
        output_count: usize,
    ) -> c_int;
    fn qfuse_session_destroy(session: Handle);
}

#[track_caller]
fn ok(status: c_int) {
    // SAFETY: the message is a string that lasts until this thread's next failure.
    assert_eq!(status, 0, "{:?}", unsafe { CStr::from_ptr(qfuse_last_error()) });
}

/// The number that qfuse.h gives to `value`, where `listed` is in the header's order, from 1.
fn number<T: PartialEq>(value: T, listed: &[T]) -> c_int {
    1 + listed.iter().position(|each| *each == value).unwrap() as c_int
}

fn describe(buffer: &Buffer) -> Tensor {
    use DType::*;
    let desc = buffer.desc();
    Tensor {
        data: buffer.view().as_ptr().addr(),
        bytes: desc.span_bytes(),
        dtype: number(desc.dtype(), &[S8, U8, S32, S64, Bool, F16, BF16, F32]),
        rank: desc.rank(),
        dims: std::array::from_fn(|axis| desc.dims().get(axis).copied().unwrap_or(0)),
        ..Default::default()
    }
}

/// At a batch of 1. `layout` only tells the shapes and holds the buffers; the runs are another session's.
pub fn against_a_capture(layout: &Session, model: &Path) -> Result<Value> {
    use DeviceKind::*;
    let request = Request::new(layout, (1, 128))?;
    let descs = layout.output_descs(&request.descs())?;
    // The calls alternate between two sets of buffers, since a caller's addresses may change.
    let make_buffers = || Ok((request.upload(layout)?, allocate(layout, &descs)?));
    let buffers = [make_buffers(), make_buffers()].into_iter().collect::<Result<Vec<_>>>()?;
    let tensors = Vec::from_iter(buffers.iter().map(|(inputs, outputs)| {
        let inputs = Vec::from_iter(inputs.0.iter().map(|(_, buffer)| describe(buffer)));
        (inputs, Vec::from_iter(outputs.iter().map(describe)))
    }));

    let (kind, path) = (layout.device().kind(), CString::new(model.as_os_str().as_bytes()).unwrap());
    let (raw, kind) =
        ((kind == Cuda).then(engine_stream), number(kind, &[Cuda, Intel, Cpu, Reference, Vulkan]));
    let options = DeviceOptions { struct_size: size_of::<DeviceOptions>(), kind, defaults: [0; 2] };
    let model = Model { struct_size: size_of::<Model>(), path: path.as_ptr(), defaults: [0; 5] };
    let [mut device, mut stream, mut session] = [null_mut(); 3];
    // SAFETY: the declarations above match qfuse.h, and the buffers outlive the runs.
    unsafe {
        ok(qfuse_device_create(&options, &mut device));
        ok(match raw {
            Some(raw) => qfuse_stream_borrow_cuda(device, raw, &mut stream),
            None => qfuse_stream_create(device, &mut stream),
        });
        ok(qfuse_session_create(device, &model, null_mut(), &mut session));
        ok(qfuse_session_prepare(session, stream, null(), tensors[0].0.as_ptr(), tensors[0].0.len()));
        let mut turns = tensors.iter().cycle();
        let mut call = || {
            let (inputs, outputs) = turns.next().unwrap();
            let (input_count, output_count) = (inputs.len(), outputs.len());
            let (inputs, outputs) = (inputs.as_ptr(), outputs.as_ptr());
            ok(qfuse_session_run_on(session, stream, null(), inputs, input_count, outputs, output_count));
        };
        let replay = raw.map(|raw| capture(raw, &mut call));
        let then_wait = |work: &mut dyn FnMut()| {
            work();
            ok(qfuse_stream_wait(stream));
            Ok(())
        };
        let mut replay_if_any = || replay.iter().for_each(|replay| replay());
        let [plain, captured] =
            compare([&mut || then_wait(&mut call), &mut || then_wait(&mut replay_if_any)])?;
        qfuse_session_destroy(session);
        let captured = replay.is_some().then_some(captured);
        Ok(json!({ "call_us": plain, "captured_us": captured, "ratio": captured.map(|time| plain / time) }))
    }
}
