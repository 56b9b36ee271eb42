//! A loaded program, and how each launch completes its argument.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::sync::Arc;

use super::program::{Address, Deferred, Program};
use super::runtime::{Constant, CudaQueue, Gpu, Module};
use crate::backend::{Bindings, Kernel, Queue};
use crate::error::{Result, error};

/// The most that every driver accepts as a kernel's arguments.
const MAX_ARGUMENT_BYTES: usize = 4096;

pub(super) struct CudaKernel {
    gpu: &'static Gpu,
    module: Arc<Module>,
    /// Its constants have been replaced by their addresses on the device.
    program: Program,
    _constants: Vec<Arc<dyn Send + Sync>>,
    workspace_bytes: usize,
    prepass: Option<Box<Self>>,
}

impl CudaKernel {
    pub(super) fn load(gpu: &'static Gpu, mut program: Program) -> Result<Self> {
        let size = program.arguments.size();
        if size > MAX_ARGUMENT_BYTES {
            return Err(error!(Unsupported, "its tensors take {size} bytes to describe; the limit is 4096"));
        }
        if i32::try_from(program.blocks).is_err() {
            return Err(error!(Unsupported, "it needs {} blocks; the limit is 2^31", program.blocks));
        }
        let module = gpu.module(&program.source(), program.kernel_name())?;
        program.arguments.bytes.resize(size, 0);
        let (mut constants, workspace_bytes) = (Vec::new(), program.workspace_bytes());
        for (_, value) in &mut program.arguments.deferred {
            if let Deferred::Pointer(address) | Deferred::TensorMap(address, _) = value {
                constants.extend(upload(gpu, address)?);
            }
        }
        let prepass =
            program.prepass.take().map(|first| Self::load(gpu, *first).map(Box::new)).transpose()?;
        Ok(Self { gpu, module, program, _constants: constants, workspace_bytes, prepass })
    }

    /// This launch, and then those that run before it.
    fn launches(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |kernel| kernel.prepass.as_deref())
    }

    /// # Safety
    /// The GPU's context is current, and the conditions of [`Kernel::launch`] hold.
    unsafe fn launch_in_order(
        &self,
        queue: &CudaQueue,
        bindings: &Bindings<'_>,
        backwards: bool,
    ) -> Result<()> {
        if let Some(prepass) = self.prepass.as_ref().filter(|prepass| prepass.program.blocks > 0) {
            // SAFETY: it has the same bindings.
            unsafe { prepass.launch_in_order(queue, bindings, backwards)? };
        }
        let Program { arguments, blocks, threads, shared_bytes, .. } = &self.program;
        let mut params = [MaybeUninit::<u8>::uninit(); MAX_ARGUMENT_BYTES];
        let mut put = |offset: usize, bytes: &[u8]| {
            params[offset..].iter_mut().zip(bytes).for_each(|(slot, &byte)| *slot = MaybeUninit::new(byte));
        };
        put(0, &arguments.bytes);
        for (offset, value) in &arguments.deferred {
            match value {
                Deferred::Pointer(address) => put(*offset, &resolve(address, bindings).to_le_bytes()),
                Deferred::TensorMap(address, map) => {
                    put(*offset, bytemuck::bytes_of(&map.encode(self.gpu, resolve(address, bindings))?.0));
                }
                Deferred::IndexFault => put(*offset, &queue.index_fault.get().address().to_le_bytes()),
                Deferred::Direction => put(*offset, &u32::from(backwards).to_le_bytes()),
            }
        }
        // SAFETY: the kernel takes one struct of these bytes, and the caller vouches for the memory in it.
        unsafe { queue.launch(&self.module, [*blocks, *threads, *shared_bytes], &params) }
    }
}

/// If `address` is a constant, replaces it by its address on the device, and gives what keeps it there.
fn upload(gpu: &'static Gpu, address: &mut Address) -> Result<Option<Arc<dyn Send + Sync>>> {
    let (uploaded, owner): (_, Arc<dyn Send + Sync>) = match address {
        Address::Constant(tensor) => {
            let constant = Constant::shared(gpu, tensor.clone())?;
            (constant.address(gpu)?, constant)
        }
        Address::Packed(packed) => (packed.weights.address(gpu)?, packed.clone()),
        _ => return Ok(None),
    };
    *address = Address::Uploaded(uploaded);
    Ok(Some(owner))
}

fn resolve(address: &Address, bindings: &Bindings<'_>) -> usize {
    match *address {
        Address::Input(position) => bindings.input(position).address(),
        Address::Destination => bindings.dst.address(),
        Address::Kept(position) => bindings.kept(position).address(),
        Address::Workspace(ref bytes) => bindings.workspace.address() + bytes.start,
        Address::Nowhere => 0,
        Address::Uploaded(address) => address,
        Address::Constant(_) | Address::Packed(_) => unreachable!("loading uploads every constant"),
    }
}

impl Kernel for CudaKernel {
    fn implementation(&self) -> String {
        let mut names = Vec::from_iter(self.spills().then_some("spills"));
        let programs = self.launches().map(|kernel| &kernel.program).filter(|program| program.blocks > 0);
        names.extend(programs.map(|program| program.implementation.as_str()));
        names.dedup();
        names.reverse();
        names.join("+")
    }

    fn spills(&self) -> bool {
        self.launches().any(|kernel| kernel.module.spills)
    }

    fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    fn listing(&self, stem: &str) -> Result<Vec<(String, String)>> {
        let mut files = BTreeMap::new();
        for Self { gpu, program, .. } in self.launches() {
            let stem =
                if self.prepass.is_some() { &format!("{stem}-{}", program.kernel_name()) } else { stem };
            files.extend(gpu.compiler.listing(program.source(), stem)?);
        }
        Ok(Vec::from_iter(files))
    }

    unsafe fn launch(&self, queue: &dyn Queue, bindings: &Bindings<'_>) -> Result<()> {
        let (queue, _current) = (CudaQueue::of(queue)?, self.gpu.enter()?);
        // SAFETY: the context is current, and the other conditions are this function's own.
        unsafe { self.launch_in_order(queue, bindings, queue.next_is_backwards()) }
    }
}
