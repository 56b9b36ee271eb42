//! Kernels for the `MemcpyFromHost` and `MemcpyToHost` nodes that the runtime puts around a partition on a GPU.
//!
//! The runtime has kernels of its own to fall back on, but it allocates their results on the host in either direction.

use std::ffi::{CStr, c_void};
use std::ptr;

use super::api::{PROVIDER_NAME, check, get, guard, hand_over, ort, release, type_and_shape};
use super::onnxruntime_sys::*;
use super::transfer::Transfer;
use crate::error::Result;

pub(super) struct Registry {
    handle: *mut OrtKernelRegistry,
    /// The kernels point to it. A session releases them before its providers.
    transfer: Box<Transfer>,
}

#[repr(C)]
struct Memcpy {
    table: OrtKernelImpl,
    transfer: *const Transfer,
}

impl Registry {
    pub unsafe fn new() -> Result<Self> {
        let registry = Self { handle: get!(ep.CreateKernelRegistry())?, transfer: Box::new(Transfer::new()) };
        registry.add(c"MemcpyFromHost", OrtMemTypeCPUInput, OrtMemTypeDefault)?;
        registry.add(c"MemcpyToHost", OrtMemTypeDefault, OrtMemTypeCPUOutput)?;
        Ok(registry)
    }

    pub fn handle(&self) -> *const OrtKernelRegistry {
        self.handle
    }

    unsafe fn add(&self, operator: &CStr, input: OrtMemType, output: OrtMemType) -> Result<()> {
        let builder = get!(ep.CreateKernelDefBuilder())?;
        let define = || {
            check(ort!(ep.KernelDefBuilder_SetOperatorType(builder, operator.as_ptr())))?;
            check(ort!(ep.KernelDefBuilder_SetDomain(builder, c"".as_ptr())))?;
            check(ort!(ep.KernelDefBuilder_SetSinceVersion(builder, 1, 1)))?;
            check(ort!(ep.KernelDefBuilder_SetExecutionProvider(builder, PROVIDER_NAME.as_ptr())))?;
            check(ort!(ep.KernelDefBuilder_SetInputMemType(builder, 0, input)))?;
            check(ort!(ep.KernelDefBuilder_SetOutputMemType(builder, 0, output)))?;
            get!(ep.KernelDefBuilder_Build(builder))
        };
        let definition = define();
        ort!(ep.ReleaseKernelDefBuilder(builder));
        let (definition, transfer) = (definition?, ptr::from_ref(&*self.transfer).cast_mut().cast());
        let added = check(ort!(ep.KernelRegistry_AddKernel(self.handle, definition, Some(create), transfer)));
        ort!(ep.ReleaseKernelDef(definition));
        added
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        // SAFETY: the handle is ours.
        unsafe { ort!(ep.ReleaseKernelRegistry(self.handle)) };
    }
}

unsafe extern "C" fn create(
    transfer: *mut c_void,
    _: *const OrtKernelInfo,
    kernel: *mut *mut OrtKernelImpl,
) -> OrtStatusPtr {
    let table = OrtKernelImpl {
        ort_version_supported: ORT_API_VERSION,
        Compute: Some(compute),
        Release: Some(release_kernel),
        ..Default::default()
    };
    *kernel = hand_over(Memcpy { table, transfer: transfer.cast() });
    ptr::null_mut()
}

unsafe extern "C" fn compute(this: *mut OrtKernelImpl, context: *mut OrtKernelContext) -> OrtStatusPtr {
    guard(|| {
        let from = get!(KernelContext_GetInput(context, 0))?;
        let (_, dims) = type_and_shape(from)?;
        let to = get!(KernelContext_GetOutput(context, 0, dims.as_ptr(), dims.len()))?;
        (*(*this.cast::<Memcpy>()).transfer).copy(from, to, get!(KernelContext_GetGPUComputeStream(context))?)
    })
}

unsafe extern "C" fn release_kernel(this: *mut OrtKernelImpl) {
    release::<Memcpy, _>(this);
}
