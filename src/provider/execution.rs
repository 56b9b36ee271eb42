//! The provider of one session, which claims partitions of its graphs and makes a kernel of each.

use std::ffi::c_char;
use std::ptr;

use super::api::{PROVIDER_NAME, check, guard, hand_over, items, list, log, ort, release};
use super::graph::{Graph, value_name};
use super::kernel::Kernel;
use super::memcpy::Registry;
use super::onnxruntime_sys::*;
use super::options::Options;
use super::partition::{Partitioning, partition};
use crate::error::Result;
use crate::onnx::label;

#[repr(C)]
pub(super) struct Provider {
    table: OrtEp,
    options: Options,
    logger: *const OrtLogger,
    memcpy: Option<Registry>,
}

impl Provider {
    /// `logger` is the session's.
    pub unsafe fn new(options: Options, logger: *const OrtLogger) -> Result<Self> {
        let table = OrtEp {
            ort_version_supported: ORT_API_VERSION,
            GetName: Some(name),
            GetCapability: Some(claim),
            Compile: Some(compile),
            ReleaseNodeComputeInfos: Some(release_kernels),
            GetKernelRegistry: Some(registry),
            ..Default::default()
        };
        let is_on_gpu = options.shares_memory && !options.device.is_host();
        let memcpy = is_on_gpu.then(|| Registry::new()).transpose()?;
        Ok(Self { table, options, logger, memcpy })
    }

    /// The kernel's inputs and outputs are in the order of the fused node's.
    unsafe fn kernel(&self, graph: *const OrtGraph, fused: *const OrtNode) -> Result<Kernel> {
        let (graph, _) = Graph::read(graph)?;
        let names =
            |values: Vec<_>| values.into_iter().map(|value| value_name(value)).collect::<Result<Vec<_>>>();
        let inputs = names(list!(Node_GetNumInputs, Node_GetInputs, fused)?)?;
        let outputs = names(list!(Node_GetNumOutputs, Node_GetOutputs, fused)?)?;
        let model = graph.model(&Vec::from_iter(0..graph.nodes.len()), &inputs, &outputs)?;
        Kernel::new(model.detached()?, &self.options)
    }
}

extern "C" fn name(_: *const OrtEp) -> *const c_char {
    PROVIDER_NAME.as_ptr()
}

unsafe extern "C" fn registry(this: *mut OrtEp, registry: *mut *const OrtKernelRegistry) -> OrtStatusPtr {
    *registry = (*this.cast::<Provider>()).memcpy.as_ref().map_or(ptr::null(), Registry::handle);
    ptr::null_mut()
}

unsafe extern "C" fn claim(
    this: *mut OrtEp,
    graph: *const OrtGraph,
    claims: *mut OrtEpGraphSupportInfo,
) -> OrtStatusPtr {
    guard(|| {
        let Provider { options, logger, .. } = &*this.cast();
        let (graph, handles) = Graph::read(graph)?;
        let Partitioning { partitions, declined } = partition(&graph);
        for (&node, reason) in &declined {
            log(*logger, &format!("qfuse declines {}: {reason}", label(&graph.nodes[node])))?;
        }
        let (offered, count, device) = (handles.len(), partitions.len(), options.device.kind());
        let claimed = offered - declined.len();
        log(
            *logger,
            &format!("qfuse claims {claimed} of {offered} nodes for {device}, in {count} partition(s)"),
        )?;

        let fusion =
            OrtNodeFusionOptions { ort_version_supported: ORT_API_VERSION, drop_constant_initializers: true };
        partitions.iter().try_for_each(|partition| {
            let nodes = Vec::from_iter(partition.iter().map(|&node| handles[node]));
            check(ort!(ep.EpGraphSupportInfo_AddNodesToFuse(claims, nodes.as_ptr(), nodes.len(), &fusion)))
        })
    })
}

unsafe extern "C" fn compile(
    this: *mut OrtEp,
    graphs: *mut *const OrtGraph,
    fused: *mut *const OrtNode,
    count: usize,
    kernels: *mut *mut OrtNodeComputeInfo,
    _context_nodes: *mut *mut OrtNode,
) -> OrtStatusPtr {
    guard(|| {
        let pairs = items(graphs, count).iter().zip(items(fused, count));
        let made = pairs.map(|(&graph, &fused)| (*this.cast::<Provider>()).kernel(graph, fused));
        for (at, kernel) in made.collect::<Result<Vec<_>>>()?.into_iter().enumerate() {
            *kernels.add(at) = hand_over(kernel);
        }
        Ok(())
    })
}

unsafe extern "C" fn release_kernels(_: *mut OrtEp, kernels: *mut *mut OrtNodeComputeInfo, count: usize) {
    items(kernels, count).iter().for_each(|&kernel| release::<Kernel, _>(kernel));
}
