//! Loaded shaders, and how each launch resolves their pointers.

use std::sync::Arc;

use super::runtime::{Access, DeviceMemory, Dispatch, Gpu, PUSHED_POINTERS, Pipeline, VulkanQueue};
use super::shader::{Address, Pointer, Shader};
use crate::backend::{Allocation, Bindings, DevicePtr, Kernel, Queue, WORKSPACE_ALIGNMENT};
use crate::error::Result;

pub(super) struct VulkanKernel {
    stages: Vec<Stage>,
    /// Where in the workspace a shader with too many pointers to push gets its table of them.
    table_offset: usize,
    table_bytes: usize,
}

struct Stage {
    shader: Shader,
    pipeline: Arc<Pipeline>,
    grid: [u32; 2],
    /// For each pointer, its memory if it is a constant.
    constants: Vec<Option<Arc<DeviceMemory>>>,
}

impl VulkanKernel {
    pub(super) fn load(gpu: &'static Gpu, shaders: Vec<Shader>) -> Result<Self> {
        let ends = shaders.iter().flat_map(|shader| &shader.pointers).map(|pointer| match pointer.address {
            Address::Workspace(offset) => offset + pointer.bytes,
            _ => 0,
        });
        let table_offset = ends.max().unwrap_or(0).next_multiple_of(WORKSPACE_ALIGNMENT);
        let counts = shaders.iter().map(|shader| shader.pointers.len());
        let table_bytes =
            counts.filter(|&count| count > PUSHED_POINTERS).max().unwrap_or(0) * size_of::<u64>();
        let stage = |shader: Shader| {
            let upload = |pointer: &Pointer| match &pointer.address {
                Address::Constant(tensor) => DeviceMemory::shared(gpu, tensor).map(Some),
                _ => Ok(None),
            };
            Ok(Stage {
                grid: gpu.adapter.grid(shader.workgroups)?,
                pipeline: Pipeline::shared(gpu, &shader.source(), shader.subgroup_size)?,
                constants: shader.pointers.iter().map(upload).collect::<Result<_>>()?,
                shader,
            })
        };
        Ok(Self { stages: shaders.into_iter().map(stage).collect::<Result<_>>()?, table_offset, table_bytes })
    }
}

impl Kernel for VulkanKernel {
    fn implementation(&self) -> String {
        Vec::from_iter(self.stages.iter().map(|stage| stage.shader.implementation.as_str())).join("+")
    }

    fn listing(&self, stem: &str) -> Result<Vec<(String, String)>> {
        let file = |(index, stage): (usize, &Stage)| (format!("{stem}-{index}.comp"), stage.shader.source());
        Ok(self.stages.iter().enumerate().map(file).collect())
    }

    fn workspace_bytes(&self) -> usize {
        self.table_offset + self.table_bytes
    }

    unsafe fn launch(&self, queue: &dyn Queue, bindings: &Bindings<'_>) -> Result<()> {
        let queue = VulkanQueue::of(queue)?;
        let fault_flag = queue.fault_flag();
        for Stage { shader, pipeline, grid, constants } in &self.stages {
            let access = |position: usize| {
                let Pointer { address, bytes, is_written } = &shader.pointers[position];
                let start = match (address, &constants[position]) {
                    (Address::Input(input), _) => bindings.input(*input),
                    (Address::Destination, _) => bindings.dst,
                    (Address::Workspace(offset), _) => bindings.workspace + *offset,
                    (Address::FaultFlag, _) => fault_flag,
                    (Address::Constant(_), memory) => {
                        memory.as_ref().map_or(DevicePtr::flat(0), |each| each.start())
                    }
                };
                Access { start, bytes: *bytes, is_written: *is_written }
            };
            let dispatch = Dispatch {
                pipeline: pipeline.handle,
                grid: *grid,
                accesses: &mut (0..shader.pointers.len()).map(access),
                table: bindings.workspace + self.table_offset,
            };
            // SAFETY: the caller vouches for the bindings, and the rest is ours.
            unsafe { queue.dispatch(dispatch)? };
        }
        Ok(())
    }
}
