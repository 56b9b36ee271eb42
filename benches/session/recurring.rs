//! Shapes that recur in a session, against a plan made for each.

use std::path::Path;

use qfuse::plan::{Plan, Runner};
use qfuse::{Buffer, DeviceKind, Result, Session, Tensor, onnx};
use serde_json::{Value, json};

use crate::driver::{capture, engine_stream};
use crate::measure::compare;
use crate::requests::{Request, Shape, allocate};

const SHAPES: [Shape; 4] = [(1, 16), (1, 128), (1, 300), (8, 128)];

pub fn against_plans(session: &Session, model: &Path) -> Result<Value> {
    // The session compiles at its first request, which must not be one of those that are compared.
    session.run(&Request::new(session, (2, 40))?.tensors())?;
    let compare_at = |shape| {
        let request = Request::new(session, shape)?;
        let shapes = request.0.iter().map(|(name, tensor)| (name.clone(), tensor.dims().to_vec())).collect();
        let graph = onnx::load(model, &onnx::Options { shapes, ..Default::default() })?;
        let mut runner = Runner::new(Plan::new(session.device(), &graph, &Default::default())?)?;
        // This gives at once the kernels that a recurring shape gets in the background.
        session.prepare(&request.descs())?;
        let report =
            |[ours, plan]: [f64; 2]| json!({ "session_us": ours, "plan_us": plan, "ratio": ours / plan });
        let tensors = Vec::from_iter(request.0.iter().map(|(_, tensor)| tensor.clone()));
        let on_host = compare([&mut || session.run(&request.tensors()).map(drop), &mut || {
            runner.run(&tensors).map(drop)
        }])?;
        let on_device = on_device(session, runner.plan(), &request)?;
        Ok(json!({ "shape": shape, "host": report(on_host), "device": report(on_device) }))
    };
    SHAPES.into_iter().map(compare_at).collect()
}

/// A run and a wait of the session, and of the plan. On CUDA the plan is replayed from a captured graph.
fn on_device(session: &Session, plan: &Plan, request: &Request<Tensor>) -> Result<[f64; 2]> {
    let device = session.device();
    let raw = (device.kind() == DeviceKind::Cuda).then(engine_stream);
    // SAFETY: the stream is never destroyed.
    let stream = raw.map_or_else(|| device.stream(), |raw| unsafe { device.borrow_cuda_stream(raw) })?;
    let (inputs, descs) = (request.upload(session)?, session.output_descs(&request.descs())?);
    let (mut ours, mut theirs) = (allocate(session, &descs)?, allocate(session, &descs)?);
    let mut ours = Vec::from_iter(ours.iter_mut().map(Buffer::view_mut));
    let mut theirs = Vec::from_iter(theirs.iter_mut().map(Buffer::view_mut));
    let (named, mut workspace) = (inputs.views(), plan.workspace()?);
    let views = Vec::from_iter(named.iter().map(|(_, view)| *view));
    let mut run_plan = || plan.run(&stream, &views, &mut theirs, workspace.view_mut()).unwrap();
    let replay = raw.map(|raw| capture(raw, &mut run_plan));
    compare([&mut || session.run_on(&stream, &named, &mut ours).and_then(|()| stream.wait()), &mut || {
        replay.as_ref().map_or_else(&mut run_plan, |replay| replay());
        stream.wait()
    }])
}
