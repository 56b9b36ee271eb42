//! Opens the Vulkan loader at run time, and turns its statuses into errors.

use std::ffi::OsStr;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use ash::prelude::VkResult;
use ash::vk;

use crate::error::{Error, Result, error};

const LOADER: &str = if cfg!(windows) { "vulkan-1.dll" } else { "libvulkan.so.1" };

/// The process's one instance. It is never destroyed.
pub(super) struct Loader {
    pub entry: ash::Entry,
    pub instance: ash::Instance,
    _library: libloading::Library,
}

impl Loader {
    pub fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Result<Loader>> = OnceLock::new();
        LOADED.get_or_init(Self::load).as_ref().map_err(Clone::clone)
    }

    fn load() -> Result<Self> {
        let library = open_library(LOADER.as_ref()).map_err(|error| error.context("no Vulkan loader"))?;
        // SAFETY: the signature is that of Vulkan's header, and the library stays loaded.
        let entry = unsafe {
            let get_instance_proc_addr = *library.get("vkGetInstanceProcAddr").map_err(unavailable)?;
            ash::Entry::from_static_fn(ash::StaticFn { get_instance_proc_addr })
        };
        let application =
            vk::ApplicationInfo::default().engine_name(c"qfuse").api_version(vk::API_VERSION_1_3);
        let info = vk::InstanceCreateInfo::default().application_info(&application);
        // SAFETY: the structure is complete.
        let instance = unsafe { entry.create_instance(&info, None) }
            .map_err(|status| error!(Unavailable, "no Vulkan driver: vkCreateInstance gave {status:?}"))?;
        Ok(Self { entry, instance, _library: library })
    }
}

pub(super) fn open_library(name: &OsStr) -> Result<libloading::Library> {
    // SAFETY: it is the Vulkan loader or shaderc, whose initialisers ask nothing of the process.
    unsafe { libloading::Library::new(name) }.map_err(unavailable)
}

pub(super) fn unavailable(error: libloading::Error) -> Error {
    let cause = std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string);
    error!(Unavailable, "{cause}")
}

/// Names the function that failed.
pub(super) fn check<T>(function: &str, result: VkResult<T>) -> Result<T> {
    result.map_err(|status| match status {
        vk::Result::ERROR_OUT_OF_DEVICE_MEMORY
        | vk::Result::ERROR_OUT_OF_HOST_MEMORY
        | vk::Result::ERROR_TOO_MANY_OBJECTS => {
            error!(OutOfMemory, "{function} ran out of memory: {status:?}")
        }
        vk::Result::ERROR_DEVICE_LOST => error!(Device, "the Vulkan device was lost, in {function}"),
        _ => error!(Device, "{function} failed: {status:?}"),
    })
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
