//! The physical devices: which can run our shaders, what their limits are, and how one is opened.

use std::ffi::CStr;

use ash::{khr, vk};

use super::loader::{Loader, check};
use crate::backend::vulkan::target::Target;
use crate::error::{Result, error, supported};

/// A physical device that has everything that the shaders need.
pub(in crate::backend::vulkan) struct Adapter {
    pub description: String,
    pub target: Target,
    pub(super) limits: vk::PhysicalDeviceLimits,
    pub(super) memory: vk::PhysicalDeviceMemoryProperties,
    pub(super) max_allocation: u64,
    pub(super) queue_family: u32,
    pub(super) timestamp_bits: u32,
    handle: vk::PhysicalDevice,
    kind: vk::PhysicalDeviceType,
}

impl Adapter {
    /// The usable device at this position. Discrete GPUs come first, and software drivers last.
    pub(super) fn find(loader: &Loader, ordinal: usize) -> Result<Self> {
        // SAFETY: the instance is alive.
        let handles = unsafe { loader.instance.enumerate_physical_devices() }
            .map_err(|status| error!(Unavailable, "no Vulkan device: listing them gave {status:?}"))?;
        let (mut usable, mut reasons) = (Vec::new(), String::new());
        for handle in handles {
            // SAFETY: the handle is the instance's.
            match unsafe { Self::describe(loader, handle) } {
                Ok(adapter) => usable.push(adapter),
                Err(reason) => reasons += &format!("; {reason}"),
            }
        }
        usable
            .sort_by_key(|each| (each.target.is_software, each.kind != vk::PhysicalDeviceType::DISCRETE_GPU));
        let count = usable.len();
        let missing =
            || error!(Unavailable, "there is no Vulkan device {ordinal}: {count} can be used{reasons}");
        usable.into_iter().nth(ordinal).ok_or_else(missing)
    }

    /// # Safety
    /// `handle` is one of the loader's devices.
    unsafe fn describe(loader: &Loader, handle: vk::PhysicalDevice) -> Result<Self> {
        let instance = &loader.instance;
        // SAFETY: the caller vouches for the handle.
        let (basic, families, memory) = unsafe {
            (
                instance.get_physical_device_properties(handle),
                instance.get_physical_device_queue_family_properties(handle),
                instance.get_physical_device_memory_properties(handle),
            )
        };
        let (name, limits) = (text(basic.device_name_as_c_str().ok()), basic.limits);
        supported!(basic.api_version >= vk::API_VERSION_1_3, "{name} lacks Vulkan 1.3");
        let (mut v11, mut v12, mut v13): (
            vk::PhysicalDeviceVulkan11Properties,
            vk::PhysicalDeviceVulkan12Properties,
            vk::PhysicalDeviceVulkan13Properties,
        ) = Default::default();
        let mut properties = vk::PhysicalDeviceProperties2::default()
            .push_next(&mut v11)
            .push_next(&mut v12)
            .push_next(&mut v13);
        let (mut has11, mut has12): (vk::PhysicalDeviceVulkan11Features, vk::PhysicalDeviceVulkan12Features) =
            Default::default();
        let mut features = vk::PhysicalDeviceFeatures2::default().push_next(&mut has11).push_next(&mut has12);
        // SAFETY: a device of version 1.3 knows all these structures.
        unsafe {
            instance.get_physical_device_properties2(handle, &mut properties);
            instance.get_physical_device_features2(handle, &mut features);
        }
        // Version 1.3 itself brings buffer addresses, timeline semaphores, dot products and control of subgroup sizes.
        let has10 = features.features;
        let needs = [
            ("shaderInt64", has10.shader_int64),
            ("shaderInt16", has10.shader_int16),
            ("shaderInt8", has12.shader_int8),
            ("storageBuffer16BitAccess", has11.storage_buffer16_bit_access),
            ("storageBuffer8BitAccess", has12.storage_buffer8_bit_access),
            ("shaderSignedZeroInfNanPreserveFloat32", v12.shader_signed_zero_inf_nan_preserve_float32),
            ("shaderRoundingModeRTEFloat32", v12.shader_rounding_mode_rte_float32),
        ];
        for (feature, is_present) in needs {
            supported!(is_present == vk::TRUE, "{name} lacks {feature}");
        }
        let family = families.iter().position(|family| family.queue_flags.contains(vk::QueueFlags::COMPUTE));
        let family = family.ok_or_else(|| error!(Unsupported, "{name} has no compute queue"))?;

        let threads = limits.max_compute_work_group_invocations.min(limits.max_compute_work_group_size[0]);
        let fits_four_subgroups = v13.required_subgroup_size_stages.contains(vk::ShaderStageFlags::COMPUTE)
            && v13.max_compute_workgroup_subgroups >= 4
            && (4..=threads / 4).contains(&v11.subgroup_size);
        let target = Target {
            max_threads: 1 << threads.ilog2(),
            shared_bytes: limits.max_compute_shared_memory_size as usize,
            subgroup_size: v11.subgroup_size as usize,
            // SAFETY: the caller vouches for the handle.
            matrix_shape: unsafe { matrix_shape(loader, handle) }.filter(|_| fits_four_subgroups),
            accelerates_dot_product: v13.integer_dot_product4x8_bit_packed_signed_accelerated == vk::TRUE,
            is_software: basic.device_type == vk::PhysicalDeviceType::CPU,
            keeps_subnormals: v12.shader_denorm_preserve_float32 == vk::TRUE,
            busy_workgroups: match basic.device_type {
                vk::PhysicalDeviceType::DISCRETE_GPU => 128,
                _ => 16,
            },
        };
        let driver =
            [v12.driver_name_as_c_str(), v12.driver_info_as_c_str()].map(|each| text(each.ok())).join(" ");
        let shape = target.matrix_shape.map(|[m, n, k]| format!(" {m}x{n}x{k}")).unwrap_or_default();
        Ok(Self {
            description: format!("{name}, {driver}, tier {}{shape}", target.tiers()[0].name()),
            target,
            limits,
            memory,
            max_allocation: v11.max_memory_allocation_size.min(v13.max_buffer_size),
            queue_family: family as u32,
            timestamp_bits: families[family].timestamp_valid_bits,
            handle,
            kind: basic.device_type,
        })
    }

    /// Opens it with one queue and the features that the shaders use.
    pub(super) fn open(&self, loader: &Loader) -> Result<ash::Device> {
        let queues = [vk::DeviceQueueCreateInfo::default()
            .queue_family_index(self.queue_family)
            .queue_priorities(&[1.0])];
        let v10 = vk::PhysicalDeviceFeatures::default().shader_int64(true).shader_int16(true);
        let mut v11 = vk::PhysicalDeviceVulkan11Features::default().storage_buffer16_bit_access(true);
        let mut v12 = vk::PhysicalDeviceVulkan12Features::default()
            .shader_int8(true)
            .storage_buffer8_bit_access(true)
            .buffer_device_address(true)
            .timeline_semaphore(true)
            .vulkan_memory_model(true)
            .vulkan_memory_model_device_scope(true);
        let mut v13 = vk::PhysicalDeviceVulkan13Features::default()
            .shader_integer_dot_product(true)
            .subgroup_size_control(true)
            .compute_full_subgroups(true)
            .maintenance4(true);
        let mut matrices = vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default().cooperative_matrix(true);
        let extensions = [khr::cooperative_matrix::NAME.as_ptr()];
        let mut info = vk::DeviceCreateInfo::default().queue_create_infos(&queues).enabled_features(&v10);
        info = info.push_next(&mut v11).push_next(&mut v12).push_next(&mut v13);
        if self.target.matrix_shape.is_some() {
            info = info.enabled_extension_names(&extensions).push_next(&mut matrices);
        }
        // SAFETY: `describe` found each of these features, or Vulkan 1.3 requires it.
        check("vkCreateDevice", unsafe { loader.instance.create_device(self.handle, &info, None) })
    }

    /// A grid with at least this many workgroups, within the device's limits.
    pub fn grid(&self, workgroups: usize) -> Result<[u32; 2]> {
        let [width, height, _] = self.limits.max_compute_work_group_count.map(|limit| limit as usize);
        let rows = workgroups.div_ceil(width).max(1);
        supported!(rows <= height, "it needs {workgroups} workgroups; the limit is {width} by {height}");
        Ok([workgroups.div_ceil(rows) as u32, rows as u32])
    }
}

fn text(text: Option<&CStr>) -> String {
    text.unwrap_or_default().to_string_lossy().into_owned()
}

/// The largest cooperative matrices that a subgroup multiplies as s8 by s8, into sums that wrap.
///
/// # Safety
/// `handle` is one of the loader's devices.
unsafe fn matrix_shape(loader: &Loader, handle: vk::PhysicalDevice) -> Option<[usize; 3]> {
    use vk::ComponentTypeKHR as Type;
    // SAFETY: the caller vouches for the handle, and the extension's calls are made only if it is present.
    let listed = unsafe {
        let extensions = loader.instance.enumerate_device_extension_properties(handle).ok()?;
        extensions.iter().find(|each| each.extension_name_as_c_str() == Ok(khr::cooperative_matrix::NAME))?;
        let mut feature = vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default();
        let mut features = vk::PhysicalDeviceFeatures2::default().push_next(&mut feature);
        loader.instance.get_physical_device_features2(handle, &mut features);
        if feature.cooperative_matrix != vk::TRUE {
            return None;
        }
        let extension = khr::cooperative_matrix::Instance::new(&loader.entry, &loader.instance);
        let listed = extension.get_physical_device_cooperative_matrix_properties(handle).ok()?;
        Vec::from_iter(listed.into_iter().map(|each| {
            let types = [each.a_type, each.b_type, each.c_type, each.result_type];
            let wraps = each.scope == vk::ScopeKHR::SUBGROUP && each.saturating_accumulation == vk::FALSE;
            let shape = [each.m_size, each.n_size, each.k_size].map(|size| size as usize);
            (wraps && types == [Type::SINT8, Type::SINT8, Type::SINT32, Type::SINT32]).then_some(shape)
        }))
    };
    let fits_a_tile = |shape: &[usize; 3]| shape.iter().all(|size| [8, 16, 32].contains(size));
    listed.into_iter().flatten().filter(fits_a_tile).max_by_key(|shape| shape.iter().product::<usize>())
}
