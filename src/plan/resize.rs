//! A plan for the same model at another batch size or sequence length.

use std::collections::HashMap;

use super::program::Program;
use super::schedule::Task;
use super::{Options, Plan, fuse_for, schedule_of};
use crate::error::Result;
use crate::graph::Graph;

impl Plan {
    /// Plans `graph` for the same device, in this plan's configurations wherever they still serve.
    ///
    /// It is meant for another import of one [`Model`](crate::onnx::Model), with other dimensions. On CUDA the two
    /// plans then share their packed weights, and every kernel whose code is the same for both shapes. For a shape
    /// that is far from this plan's, [`Plan::new`] picks faster kernels.
    ///
    /// ```
    /// use qfuse::plan::{Options, Plan};
    /// use qfuse::{Device, DeviceKind, onnx};
    ///
    /// let model = onnx::Model::open("assets/digits.onnx")?;
    /// let at = |batch| model.import(&onnx::Options { dims: [("batch".into(), batch)].into(), ..Default::default() });
    /// let one = Plan::new(&Device::new(DeviceKind::Reference)?, &at(1)?.graph, &Options::default())?;
    /// let three = one.resized(&at(3)?.graph, &Options::default())?;
    /// assert_eq!(three.outputs()[0].desc.dims(), [3, 10]);
    /// # Ok::<(), qfuse::Error>(())
    /// ```
    pub fn resized(&self, graph: &Graph, options: &Options<'_>) -> Result<Self> {
        let (device, Options { fuser, bounds, .. }) = (self.device(), options);
        let fused = fuse_for(device, graph, fuser)?;
        let schedule = schedule_of(device, &fused, fuser, bounds, None)?;
        let earlier: HashMap<_, _> =
            self.steps().iter().map(|step| (role(&step.task), step.config())).collect();
        let program = Program::prepare_by(device, &schedule, options.progress, |_, task| {
            if let Some(prepared) =
                earlier.get(&role(task)).and_then(|config| task.prepare(device, config).ok())
            {
                return Ok(prepared);
            }
            let ranked = task.configurations(device, bounds);
            task.prepare(device, &ranked.or_else(|_| task.configurations(device, &bounds.any_template()))?[0])
        })?;
        Ok(Self { fused, inputs: schedule.inputs, outputs: schedule.outputs, program })
    }
}

/// What a task is in the model, whatever its shapes: its node, and the names of its operations.
fn role(task: &Task) -> (Option<String>, Vec<&'static str>) {
    let operations = task.problems().into_iter().map(|problem| problem.op().name());
    (task.node.as_ref().map(|(name, _)| name.clone()), operations.collect())
}
