//! Compiles a model once, at its first request, and binds each new shape to the result.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use super::binding::Binding;
use super::request::Request;
use super::samples::{Lengths, TRACED};
use crate::backend::{Bounds, Device};
use crate::error::Result;
use crate::fuse::Fuser;
use crate::graph::Graph;
use crate::onnx::{Bound, Dim, Input, Model, Trace};
use crate::plan::{self, DynamicPlan, Plan};
use crate::tensor::{Tensor, TensorDesc};

#[derive(Clone)]
pub(super) struct Settings {
    pub fuser: Fuser,
    pub bounds: Bounds,
    pub progress: Arc<dyn Fn(usize, usize) + Send + Sync>,
    /// Whether each shape gets a plan of its own, and waits for it.
    pub plans_each_shape: bool,
}

impl Settings {
    pub fn options(&self) -> plan::Options<'_> {
        plan::Options { fuser: self.fuser.clone(), bounds: self.bounds.clone(), progress: &*self.progress }
    }
}

pub(super) struct Compiler {
    pub model: Model,
    pub device: Device,
    settings: Settings,
    compiled: OnceLock<Compiled>,
    /// Threads whose first requests come together wait here for one compilation.
    compiling: Mutex<()>,
}

struct Compiled {
    plan: DynamicPlan,
    /// The model with symbolic lengths, and the values of the steering inputs that it holds for.
    trace: Option<(Trace, Vec<Option<Tensor>>)>,
}

impl Compiler {
    pub fn new(model: Model, device: Device, mut settings: Settings) -> Self {
        let is_fixed = |input: &Input| {
            input.dims.as_ref().is_some_and(|dims| dims.iter().all(|dim| matches!(dim, Dim::Fixed(_))))
        };
        let has_one_shape = model.inputs().iter().all(is_fixed) && !model.steering_inputs().contains(&true);
        settings.plans_each_shape |= has_one_shape || settings.bounds.pins().is_some();
        Self { model, device, settings, compiled: OnceLock::new(), compiling: Mutex::new(()) }
    }

    /// A compiler with the same device and settings, which gives each shape of another model a plan of its own.
    pub fn planning_each_shape(&self, model: Model) -> Self {
        Self::new(model, self.device.clone(), Settings { plans_each_shape: true, ..self.settings.clone() })
    }

    pub fn bind(&self, request: &Request) -> Result<Binding> {
        if self.settings.plans_each_shape {
            let plan = Plan::new(&self.device, &self.import(request)?, &self.settings.options())?;
            return Ok(Binding::new(request, Vec::new(), plan.into_executable(), None));
        }
        self.model.check_shapes(&request.import_options(&self.model))?;
        let Compiled { plan, trace } = self.compiled(request)?;
        let trace = trace.as_ref().filter(|(_, values)| *values == request.values);
        let binding = |Bound { graph, derived }| {
            let executable = plan.bind(&graph)?;
            Ok(Binding::new(
                request,
                derived,
                executable,
                self.device.backend.compiles_kernels().then_some(graph),
            ))
        };
        let imported = || binding(Bound { graph: self.fuse(&self.import(request)?)?, derived: Vec::new() });
        trace.and_then(|(trace, _)| self.bind_traced(trace, request, binding)).unwrap_or_else(imported)
    }

    /// Compiles the fastest kernels for a binding's shapes, unless that has been done.
    pub fn specialize(&self, binding: &Binding, is_wanted: &(dyn Fn() -> bool + Sync)) -> Result<()> {
        let (Some(graph), Some(compiled), None) =
            (&binding.graph, self.compiled.get(), binding.specialized.get())
        else {
            return Ok(());
        };
        let tuned = plan::tuned_for(&self.device, &self.import(&binding.request)?, &self.settings.options());
        let executable = compiled.plan.specialize(graph, &binding.first, tuned.as_ref(), is_wanted)?;
        binding.specialized.get_or_init(|| Arc::new(executable));
        Ok(())
    }

    fn compiled(&self, first: &Request) -> Result<&Compiled> {
        let _turn = self
            .compiled
            .get()
            .is_none()
            .then(|| self.compiling.lock().unwrap_or_else(PoisonError::into_inner));
        match self.compiled.get() {
            Some(compiled) => Ok(compiled),
            None => self.compile(first).map(|compiled| self.compiled.get_or_init(|| compiled)),
        }
    }

    fn compile(&self, first: &Request) -> Result<Compiled> {
        // A request that the model refuses must not decide anything for later ones.
        let imported = self.import(first)?;
        let images_vary = self.model.inputs().iter().any(|input| {
            input
                .dims
                .as_ref()
                .is_none_or(|dims| dims.iter().skip(1).any(|dim| matches!(dim, Dim::Symbol(_))))
        });
        let plan_for = |samples: &[Graph]| {
            DynamicPlan::new(&self.device, samples, images_vary, &self.settings.options())
        };
        let traced = TRACED.iter().find_map(|pair| {
            let options =
                pair.map(|lengths| Some(lengths.apply(&self.model, first)?.import_options(&self.model)));
            let [Some(a), Some(b)] = options else { return None };
            let trace = self.model.trace(&[a, b], |graph| self.fuse(graph)).ok()??;
            let sample = |lengths: Lengths| {
                self.bind_traced(&trace, &lengths.apply(&self.model, first)?, |bound| bound.graph)
            };
            let corners = pair[0].corners().into_iter().filter(|_| self.device.backend.compiles_kernels());
            let samples = [sample(pair[0])?].into_iter().chain(corners.filter_map(sample));
            let plan = plan_for(&Vec::from_iter(samples)).ok()?;
            Some(Compiled { plan, trace: Some((trace, first.values.clone())) })
        });
        traced.map_or_else(|| Ok(Compiled { plan: plan_for(&[self.fuse(&imported)?])?, trace: None }), Ok)
    }

    fn bind_traced<T: Send>(
        &self,
        trace: &Trace,
        request: &Request,
        then: impl Fn(Bound) -> T + Sync,
    ) -> Option<T> {
        self.model.bind(trace, &Vec::<TensorDesc>::from_iter(request.data(&request.descs).copied()), then)
    }

    fn import(&self, request: &Request) -> Result<Graph> {
        Ok(self.model.import(&request.import_options(&self.model))?.graph)
    }

    fn fuse(&self, graph: &Graph) -> Result<Graph> {
        Ok(plan::fuse_for(&self.device, graph, &self.settings.fuser)?.graph().clone())
    }
}
