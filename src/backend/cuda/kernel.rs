//! A loaded program, and how each launch completes its argument.

use std::mem::MaybeUninit;
use std::sync::Arc;

use super::program::{Address, Deferred, Program};
use super::runtime::{Constant, CudaQueue, Gpu, Module};
use crate::backend::{Bindings, Kernel, Queue};
use crate::error::{Result, error};

/// The most that every driver accepts as a kernel's arguments.
const MAX_ARGUMENT_BYTES: usize = 4096;

/// Where staged data starts in the workspace, after the few bytes that a kernel may need zeroed.
const STAGED_OFFSET: usize = 256;

pub(super) struct CudaKernel {
    gpu: &'static Gpu,
    module: Arc<Module>,
    /// Its constants have been replaced by their addresses on the device.
    program: Program,
    _constants: Vec<Arc<dyn Send + Sync>>,
    zeroed_bytes: usize,
    /// The kernel that runs first, and the bytes that it stages.
    prepass: Option<(Box<Self>, usize)>,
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
        let (mut constants, mut zeroed_bytes) = (Vec::new(), 0);
        for (_, value) in &mut program.arguments.deferred {
            match value {
                Deferred::Pointer(address) | Deferred::TensorMap(address, _) => {
                    constants.extend(upload(gpu, address)?)
                }
                Deferred::ZeroedWorkspace(bytes) => zeroed_bytes += *bytes,
                Deferred::Direction | Deferred::IndexFault => {}
            }
        }
        let prepass = match program.prepass.take() {
            Some(first) => Some((Box::new(Self::load(gpu, first.program)?), first.bytes)),
            None => None,
        };
        Ok(Self { gpu, module, program, _constants: constants, zeroed_bytes, prepass })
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
        Address::Staged => bindings.workspace.address() + STAGED_OFFSET,
        Address::Nowhere => 0,
        Address::Uploaded(address) => address,
        Address::Constant(_) | Address::Packed(_) => unreachable!("loading uploads every constant"),
    }
}

impl Kernel for CudaKernel {
    fn implementation(&self) -> String {
        let prepass = self.prepass.as_ref().map_or(String::new(), |(first, _)| first.implementation() + "+");
        prepass + &self.program.implementation + if self.module.spills { "+spills" } else { "" }
    }

    fn spills(&self) -> bool {
        self.module.spills
    }

    fn workspace_bytes(&self) -> usize {
        self.prepass.as_ref().map_or(self.zeroed_bytes, |(_, bytes)| STAGED_OFFSET + bytes)
    }

    fn zeroed_bytes(&self) -> usize {
        self.zeroed_bytes
    }

    fn listing(&self, stem: &str) -> Result<Vec<(String, String)>> {
        self.gpu.compiler.listing(self.program.source(), stem)
    }

    unsafe fn launch(&self, queue: &dyn Queue, bindings: &Bindings<'_>) -> Result<()> {
        if let Some((prepass, _)) = &self.prepass {
            // SAFETY: it reads the same inputs, and writes only the workspace.
            unsafe { prepass.launch(queue, bindings)? };
        }
        let (queue, _current) = (CudaQueue::of(queue)?, self.gpu.enter()?);
        let Program { arguments, blocks, threads, shared_bytes, .. } = &self.program;
        let mut params = [MaybeUninit::<u8>::uninit(); MAX_ARGUMENT_BYTES];
        let mut put = |offset: usize, bytes: &[u8]| {
            params[offset..].iter_mut().zip(bytes).for_each(|(slot, &byte)| *slot = MaybeUninit::new(byte));
        };
        put(0, &arguments.bytes);
        let (backwards, workspace) = (queue.next_is_backwards(), bindings.workspace.address());
        for (offset, value) in &arguments.deferred {
            match value {
                Deferred::Pointer(address) => put(*offset, &resolve(address, bindings).to_le_bytes()),
                Deferred::TensorMap(address, map) => {
                    put(*offset, bytemuck::bytes_of(&map.encode(self.gpu, resolve(address, bindings))?.0));
                }
                Deferred::IndexFault => put(*offset, &queue.index_fault.address().to_le_bytes()),
                Deferred::ZeroedWorkspace(_) => put(*offset, &workspace.to_le_bytes()),
                Deferred::Direction => put(*offset, &u32::from(backwards).to_le_bytes()),
            }
        }
        let clears = self.zeroed_bytes > bindings.zeroed_bytes;
        // SAFETY: the kernel takes one struct of these bytes. The caller vouches for the memory in it, and for a
        // workspace of this size.
        unsafe {
            if clears {
                queue.clear(workspace, self.zeroed_bytes)?;
            }
            queue.launch(&self.module, [*blocks, *threads, *shared_bytes], &params, !clears)
        }
    }
}
