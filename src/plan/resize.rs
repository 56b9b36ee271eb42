//! A plan for the same model at another batch size or sequence length.

use std::collections::{HashMap, HashSet};

use rayon::prelude::*;

use super::Step;
use super::dynamic::{prepare_as_before, role};
use super::planner::{Options, Plan, fuse_for, schedule_joining};
use super::program::Program;
use crate::backend::{Bounds, Device, Specialization};
use crate::error::Result;
use crate::graph::Graph;

impl Plan {
    /// As [`new`](Self::new), and also compiles each kernel in a general form, which serves any batch size and sequence
    /// length. [`resized`](Self::resized) then has nothing to compile, except for a float product, a transposition that
    /// only larger shapes get, and a reduction or a softmax outside attention along the axis that changed.
    pub fn resizable(device: &Device, graph: &Graph, options: &Options<'_>) -> Result<Self> {
        let mut plan = Self::new(device, graph, options)?;
        if device.backend.compiles_kernels() {
            // A step that has no general form is compiled when a shape needs it.
            let general = |step: &Step| {
                step.task.prepare(device, &step.config().with_specialization(Specialization::General)).ok()
            };
            plan.general_kernels = plan.steps().par_iter().with_max_len(1).filter_map(general).collect();
        }
        Ok(plan)
    }

    /// Plans `graph` for the same device, in this plan's configurations and on its packed weights.
    ///
    /// It is meant for another import of one [`Model`](crate::onnx::Model), with other dimensions. A step whose code
    /// would differ for them runs in its general form, which is compiled once, unless the plan was made
    /// [`resizable`](Self::resizable). [`Plan::new`] gives faster kernels, the more so the further the shapes are apart.
    ///
    /// ```
    /// use qfuse::plan::{Options, Plan};
    /// use qfuse::{Device, DeviceKind, onnx};
    ///
    /// let model = onnx::Model::open("assets/digits.onnx")?;
    /// let at = |batch| model.import(&onnx::Options { dims: [("batch".into(), batch)].into(), ..Default::default() });
    /// let one = Plan::resizable(&Device::new(DeviceKind::Reference)?, &at(1)?.graph, &Options::default())?;
    /// let three = one.resized(&at(3)?.graph, &Options::default())?;
    /// assert_eq!(three.outputs()[0].desc.dims(), [3, 10]);
    /// # Ok::<(), qfuse::Error>(())
    /// ```
    pub fn resized(&self, graph: &Graph, options: &Options<'_>) -> Result<Self> {
        let (device, Options { fuser, bounds, .. }) = (self.device(), options);
        let earlier: HashMap<_, _> = self
            .steps()
            .iter()
            .map(|step| (role(&step.task), step.config().with_specialization(Specialization::Compiled)))
            .collect();
        let fused = fuse_for(device, graph, fuser)?;
        let known: HashSet<_> = self.fused.graph().nodes().map(|(_, node)| node.name()).collect();
        let schedule = schedule_joining(device, &fused, fuser, |task| {
            let (role, serves) = (role(task), |bounds: &Bounds| task.configurations(device, bounds).is_ok());
            match earlier.get(&role) {
                // A configuration that no longer fits may still have a general form.
                Some(config) => serves(&config.as_bounds()) || serves(bounds),
                // Steps that this plan keeps apart stay apart, on the kernels that it has for them.
                None => !role.0.as_deref().is_some_and(|node| known.contains(node)) && serves(bounds),
            }
        })?;
        let program = Program::prepare_by(device, &schedule, options.progress, |_, task| {
            prepare_as_before(device, task, &earlier, bounds, |bounds| task.configurations(device, bounds))
        })?;
        let general_kernels = self.general_kernels.clone();
        Ok(Self { fused, inputs: schedule.inputs, outputs: schedule.outputs, program, general_kernels })
    }
}
