//! Streams of requests whose shapes change.

use std::collections::HashSet;

use qfuse::{Buffer, DeviceKind, Result, Session};
use serde_json::{Value, json};

use crate::measure::{gpu_mebibytes, host_mebibytes, processor_seconds, quantile, timed};
use crate::requests::{Request, Shape, allocate, shapes};

pub fn on_host(open: impl FnOnce() -> Result<Session>, count: usize) -> Result<Value> {
    serve(open, count, |session, shape| {
        let request = Request::new(session, shape)?;
        Ok(timed(|| session.run(&request.tensors()))?.1)
    })
}

/// A request's time covers asking for its outputs' shapes, the run and the wait, but not the caller's allocations.
pub fn on_device(open: impl FnOnce() -> Result<Session>, count: usize) -> Result<Value> {
    let mut own_stream = None;
    serve(open, count, |session, shape| {
        let stream =
            own_stream.get_or_insert_with(|| session.device().stream()).as_ref().map_err(Clone::clone)?;
        let request = Request::new(session, shape)?.upload(session)?;
        let (descs, asking) = timed(|| session.output_descs_on(stream, &request.views()))?;
        let mut outputs = allocate(session, &descs)?;
        let mut outputs = Vec::from_iter(outputs.iter_mut().map(Buffer::view_mut));
        let run = || session.run_on(stream, &request.views(), &mut outputs).and_then(|()| stream.wait());
        Ok(asking + timed(run)?.1)
    })
}

/// `answer` serves one request, and gives its microseconds. The total includes opening the model.
fn serve(
    open: impl FnOnce() -> Result<Session>,
    count: usize,
    mut answer: impl FnMut(&Session, Shape) -> Result<f64>,
) -> Result<Value> {
    let (start, (session, opening)) = (processor_seconds(), timed(open)?);
    let times = shapes().take(count).map(|shape| answer(&session, shape)).collect::<Result<Vec<_>>>()?;
    let mut seen = HashSet::new();
    let new = shapes().zip(&times).filter(|(shape, _)| seen.insert(*shape)).skip(1);
    let new = Vec::from_iter(new.map(|(_, time)| *time));
    Ok(json!({
        "requests": count,
        "tokens": shapes().take(count).map(|(batch, length)| batch * length).sum::<usize>(),
        "open_us": opening,
        "first_us": times.first(),
        "total_s": (opening + times.iter().sum::<f64>()) / 1e6,
        "processor_s": processor_seconds() - start,
        "later_new_shapes": {
            "count": new.len(),
            "median_us": quantile(&new, 0.5),
            "p99_us": quantile(&new, 0.99),
            "max_us": quantile(&new, 1.0),
        },
    }))
}

/// Memory at ten points in a shuffled series of distinct shapes, whose lengths are at most 256.
pub fn memory(session: &Session, count: usize) -> Result<Value> {
    let mut distinct = Vec::from_iter((0..count).map(|index| (1 + index / 252, 5 + index % 252)));
    fastrand::Rng::with_seed(0).shuffle(&mut distinct);
    let gpu = (session.device().kind() == DeviceKind::Cuda).then(gpu_mebibytes);
    let (mut on_host, mut on_gpu) = (Vec::new(), Vec::new());
    for tenth in distinct.chunks(count.div_ceil(10).max(1)) {
        for &shape in tenth {
            session.run(&Request::new(session, shape)?.tensors())?;
        }
        on_host.push(host_mebibytes());
        on_gpu.extend(gpu.as_ref().map(|gauge| gauge()));
    }
    Ok(json!({ "shapes": count, "host_mib": on_host, "gpu_mib": on_gpu }))
}
