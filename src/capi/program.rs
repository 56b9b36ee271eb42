//! Preparing and running: one handle for an operator and for a whole plan.

use std::ffi::{CString, c_char, c_void};
use std::mem::MaybeUninit;
use std::slice;
use std::time::Duration;

use super::boundary::{
    Growable, bytes_desc, create, destroy, list, lock, meaning, read_options, reference, write,
};
use super::device::{StreamState, qfuse_device, qfuse_stream};
use super::graph::qfuse_graph;
use super::operation::{qfuse_operand, qfuse_operation};
use super::reader::Reader;
use super::status::{c_string, guard, qfuse_status};
use super::tensor::{DTYPES, qfuse_dtype, qfuse_tensor};
use crate::backend::{Device, Prepared, ViewMut};
use crate::error::{Result, ensure, error};
use crate::fuse::Fuser;
use crate::graph::Computation;
use crate::op::{Operand, Problem};
use crate::plan::{self, Plan, Step};
use crate::tensor::{DType, TensorDesc};
use crate::tune::{Tuner, Workload};

/// How a program is prepared.
#[repr(C)]
pub struct qfuse_program_options {
    pub struct_size: usize,
    /// For a graph: if not 0, each pointwise operation keeps a kernel of its own. This is the baseline.
    pub no_fuse: u32,
    /// For a graph: the float type in which f32 values are stored between kernels.
    pub float_type: MaybeUninit<qfuse_dtype>,
    /// If not 0, kernels are first measured for about this long, unless the cache holds a search as long. What
    /// tuning has found is used either way.
    pub tune_seconds: f64,
}

impl qfuse_program_options {
    fn tune(&self, device: &Device, workload: Workload<'_>, options: &plan::Options<'_>) -> Result<()> {
        let seconds = self.tune_seconds;
        let budget = Duration::try_from_secs_f64(seconds)
            .map_err(|_| error!(Invalid, "tune_seconds cannot be {seconds}"))?;
        if seconds == 0.0 {
            return Ok(());
        }
        let tuner = Tuner { options: options.clone(), budget: Some(budget), again: false };
        // The program reads the results from the tuning cache, so they must have been saved.
        match tuner.tune(slice::from_ref(device), workload)?.unsaved() {
            Some(cause) => Err(cause.clone().context("the tuning results were not saved")),
            None => Ok(()),
        }
    }
}

/// The rules that the options `no_fuse` and `float_type` ask for.
pub(super) unsafe fn fuser(no_fuse: u32, float_type: MaybeUninit<qfuse_dtype>) -> Result<Fuser> {
    let fuser = if no_fuse == 0 { Fuser::new() } else { Fuser::unfused() };
    Ok(fuser.float(meaning("float_type", float_type, &DTYPES)?.unwrap_or(DType::F32)))
}

/// What `qfuse_program_describe` tells.
#[repr(C)]
pub struct qfuse_program_info {
    pub struct_size: usize,
    /// What each run is given. Each has the `bytes` that it needs: copy it, and set `data`.
    pub inputs: *const qfuse_tensor,
    pub input_names: *const *const c_char,
    pub input_count: usize,
    /// What each run writes.
    pub outputs: *const qfuse_tensor,
    pub output_names: *const *const c_char,
    pub output_count: usize,
    /// The scratch memory that a run needs on the device. It may be 0.
    pub workspace_bytes: usize,
    /// A line for each kernel: what it computes, and the code that runs.
    pub steps: *const c_char,
    pub step_count: usize,
}

// SAFETY: it starts with its size, and holds numbers.
unsafe impl Growable for qfuse_program_options {}
// SAFETY: it starts with its size, and holds numbers and pointers.
unsafe impl Growable for qfuse_program_info {}

/// An operation or a graph, compiled and packed for one device. It never changes.
pub struct qfuse_program {
    device: Device,
    work: Work,
    inputs: Ports,
    outputs: Ports,
    workspace_bytes: usize,
    steps: CString,
    step_count: usize,
}

enum Work {
    Operator(Box<Prepared>),
    Plan(Box<Plan>),
}

/// Inputs or outputs, as C reads them.
struct Ports {
    tensors: Vec<qfuse_tensor>,
    names: Vec<*const c_char>,
    _strings: Vec<CString>,
}

impl Ports {
    fn new<'a>(ports: impl Iterator<Item = (impl ToString, &'a TensorDesc)>) -> Self {
        let (strings, tensors): (Vec<_>, _) =
            ports.map(|(name, desc)| (c_string(name.to_string()), qfuse_tensor::describing(desc))).unzip();
        Self { tensors, names: strings.iter().map(|name| name.as_ptr()).collect(), _strings: strings }
    }

    /// The caller's tensors for these ports.
    unsafe fn given<'a>(
        &self,
        role: &str,
        start: *const qfuse_tensor,
        count: usize,
    ) -> Result<&'a [qfuse_tensor]> {
        ensure!(count == self.tensors.len(), "{count} {role} were given for {}", self.tensors.len());
        list(role, start, count)
    }
}

impl qfuse_program {
    fn of_operator(device: &Device, prepared: Prepared) -> Self {
        let problem = prepared.problem();
        Self {
            device: device.clone(),
            inputs: Ports::new(problem.inputs().iter().enumerate()),
            outputs: Ports::new([("result", &problem.dst().desc)].into_iter()),
            workspace_bytes: prepared.workspace_bytes(),
            steps: c_string(format!("{problem} as {}\n", prepared.implementation())),
            step_count: 1,
            work: Work::Operator(Box::new(prepared)),
        }
    }

    fn of_plan(plan: Plan) -> Self {
        let ports = |ports: &[plan::Port]| Ports::new(ports.iter().map(|port| (&port.name, &port.desc)));
        let line = |step: &Step| {
            let problems: Vec<_> = step.problems().into_iter().map(Problem::to_string).collect();
            format!("{}: {} as {}\n", step.node().escape_debug(), problems.join(" > "), step.implementation())
        };
        Self {
            device: plan.device().clone(),
            inputs: ports(plan.inputs()),
            outputs: ports(plan.outputs()),
            workspace_bytes: plan.workspace_bytes(),
            steps: c_string(plan.steps().iter().map(line).collect::<String>()),
            step_count: plan.steps().len(),
            work: Work::Plan(Box::new(plan)),
        }
    }
}

/// Prepares one fused operator. `options` may be null.
///
/// Its inputs are the operands that are not constants: the op's, then the chain's, each followed by its scales and
/// its zero points, and last the result's scales and zero points. Its one output is the result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_program_from_operation(
    device: *const qfuse_device,
    operation: *const qfuse_operation,
    options: *const qfuse_program_options,
    program: *mut *mut qfuse_program,
) -> qfuse_status {
    create("program", program, || {
        let (device, options) = (&reference("device", device)?.device, read_options(options)?);
        let float = meaning("float_type", options.float_type, &DTYPES)?;
        ensure!(options.no_fuse == 0 && float.is_none(), "no_fuse and float_type are for graphs");
        let variable = &|operand: &qfuse_operand| {
            ensure!(operand.value == 0, "only a graph has values");
            operand.tensor.desc().map(Operand::new)
        };
        let Computation { op, post_ops, dst } = Reader { variable }.operation(operation)?;
        let problem = Problem::new(op, post_ops, dst)?;
        options.tune(device, Workload::Problem(&problem), &plan::Options::default())?;
        Ok(qfuse_program::of_operator(device, device.prepare(&problem)?))
    })
}

/// Fuses a graph as it stands, picks its layouts and prepares its kernels. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_program_from_graph(
    device: *const qfuse_device,
    graph: *const qfuse_graph,
    options: *const qfuse_program_options,
    program: *mut *mut qfuse_program,
) -> qfuse_status {
    create("program", program, || {
        let (device, options) = (&reference("device", device)?.device, read_options(options)?);
        let fuser = fuser(options.no_fuse, options.float_type)?;
        let graph = reference("graph", graph)?.to_graph()?;
        let planning = plan::Options { fuser, ..Default::default() };
        options.tune(device, Workload::Graph(&graph), &planning)?;
        Plan::new(device, &graph, &planning).map(qfuse_program::of_plan)
    })
}

/// Fills `info`, whose `struct_size` the caller has set. What it points to lives as long as the handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_program_describe(
    program: *const qfuse_program,
    info: *mut qfuse_program_info,
) -> qfuse_status {
    guard(|| {
        let qfuse_program { inputs, outputs, workspace_bytes, steps, step_count, .. } =
            reference("program", program)?;
        let known = qfuse_program_info {
            struct_size: 0,
            inputs: inputs.tensors.as_ptr(),
            input_names: inputs.names.as_ptr(),
            input_count: inputs.tensors.len(),
            outputs: outputs.tensors.as_ptr(),
            output_names: outputs.names.as_ptr(),
            output_count: outputs.tensors.len(),
            workspace_bytes: *workspace_bytes,
            steps: steps.as_ptr(),
            step_count: *step_count,
        };
        write("info", info, &known)
    })
}

/// Queues one run on the caller's memory. It does not compile, allocate on the device or wait, so it can be captured
/// in a CUDA graph. On the processor it is done when the call returns.
///
/// The tensors have the types, shapes and layouts that the program describes. The workspace is aligned to 16 bytes
/// and may hold anything; runs that may overlap need one each. It and the outputs overlap nothing else. All of this
/// memory stays valid until the run is done.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_program_run(
    program: *const qfuse_program,
    stream: *const qfuse_stream,
    inputs: *const qfuse_tensor,
    input_count: usize,
    outputs: *const qfuse_tensor,
    output_count: usize,
    workspace: *mut c_void,
    workspace_bytes: usize,
) -> qfuse_status {
    guard(|| {
        let program = reference("program", program)?;
        let (device, needed) = (&program.device, program.workspace_bytes);
        let inputs = program.inputs.given("inputs", inputs, input_count)?;
        let outputs = program.outputs.given("outputs", outputs, output_count)?;
        ensure!(workspace_bytes >= needed, "the workspace has {workspace_bytes} bytes; it needs {needed}");
        let workspace = ViewMut::from_raw(device, workspace.cast(), bytes_desc(needed)?);
        let workspace = workspace.map_err(|error| error.context("the workspace"))?;

        let StreamState { stream, inputs: views } = &mut *lock(&reference("stream", stream)?.state);
        views.clear();
        for (at, input) in inputs.iter().enumerate() {
            views.push(input.view(device).map_err(|error| error.context(format!("input {at}")))?);
        }
        let output =
            |at: usize| outputs[at].view_mut(device).map_err(|error| error.context(format!("output {at}")));
        match &program.work {
            Work::Operator(prepared) => prepared.run(stream, views, output(0)?, workspace),
            Work::Plan(plan) => plan.run(
                stream,
                views,
                &mut (0..output_count).map(output).collect::<Result<Vec<_>>>()?,
                workspace,
            ),
        }
    })
}

/// Runs that are already queued still finish. A CUDA graph that captured one must not be launched afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_program_destroy(program: *mut qfuse_program) {
    destroy(program);
}
