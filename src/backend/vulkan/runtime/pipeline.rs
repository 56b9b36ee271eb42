//! Compute pipelines, which the kernels with one source share.

use std::sync::Arc;

use ash::vk;
use sha2::{Digest, Sha256};

use super::compiler::spirv;
use super::gpu::Gpu;
use super::loader::check;
use crate::error::Result;
use crate::tensor::Memo;

pub(in crate::backend::vulkan) struct Pipeline {
    gpu: &'static Gpu,
    pub handle: vk::Pipeline,
}

impl Pipeline {
    /// With a `subgroup_size`, every subgroup has that size and is full.
    pub fn shared(gpu: &'static Gpu, source: &str, subgroup_size: Option<usize>) -> Result<Arc<Self>> {
        static SHARED: Memo<(usize, String), Pipeline> = Memo::new();
        let key = format!("{:x}", Sha256::digest(source));
        SHARED
            .get_or_make((gpu.ordinal, key.clone()), || Self::new(gpu, &spirv(&key, source)?, subgroup_size))
    }

    fn new(gpu: &'static Gpu, code: &[u32], subgroup_size: Option<usize>) -> Result<Self> {
        let (device, info) = (&gpu.device, vk::ShaderModuleCreateInfo::default().code(code));
        // SAFETY: the code is the compiler's, for features that the device was opened with.
        let module = check("vkCreateShaderModule", unsafe { device.create_shader_module(&info, None) })?;
        let mut size = vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default();
        let mut stage = vk::PipelineShaderStageCreateInfo::default()
            .stage(vk::ShaderStageFlags::COMPUTE)
            .module(module)
            .name(c"main");
        if let Some(subgroup_size) = subgroup_size {
            size.required_subgroup_size = subgroup_size as u32;
            stage =
                stage.flags(vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS).push_next(&mut size);
        }
        let info = vk::ComputePipelineCreateInfo::default().stage(stage).layout(gpu.layout);
        // SAFETY: the templates keep within the device's limits, and a pipeline does not need its module.
        let created = unsafe {
            let created = device.create_compute_pipelines(vk::PipelineCache::null(), &[info], None);
            device.destroy_shader_module(module, None);
            created
        };
        Ok(Self { gpu, handle: check("vkCreateComputePipelines", created.map_err(|(_, status)| status))?[0] })
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        // On a lost device nothing runs any more.
        let _ = self.gpu.wait();
        // SAFETY: the queued work is done.
        unsafe { self.gpu.device.destroy_pipeline(self.handle, None) }
    }
}
