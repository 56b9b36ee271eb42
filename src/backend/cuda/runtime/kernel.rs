//! A loaded program, and its launch.

use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;

use super::driver::{LaunchAttribute, LaunchConfig, call};
use super::modules::Module;
use super::nvrtc::Compiled;
use super::sources::SOURCES;
use super::{Constant, CudaQueue, Gpu, Version};
use crate::backend::cuda::program::{Address, Deferred, Program, TensorMap};
use crate::backend::{Bindings, Kernel, Queue};
use crate::error::{Result, error};

/// What every driver takes as a kernel's arguments.
const MAX_ARGUMENT_BYTES: usize = 4096;

pub(in crate::backend::cuda) struct CudaKernel {
    gpu: &'static Gpu,
    module: Arc<Module>,
    source: String,
    implementation: String,
    arguments: Vec<u8>,
    /// Each with its offset in `arguments`.
    patches: Vec<(usize, Patch)>,
    blocks: u32,
    threads: u32,
    shared_bytes: u32,
}

/// A [`Deferred`] whose constant, if it has one, is on the device.
enum Patch {
    Pointer(Memory),
    TensorMap(Memory, TensorMap),
    Direction,
    IndexFault,
    ZeroedWorkspace(usize),
}

enum Memory {
    Input(usize),
    Destination,
    Kept(usize),
    Nowhere,
    Constant { address: usize, _owner: Arc<dyn Send + Sync> },
}

impl Memory {
    fn new(gpu: &'static Gpu, address: Address) -> Result<Self> {
        Ok(match address {
            Address::Input(position) => Self::Input(position),
            Address::Destination => Self::Destination,
            Address::Kept(position) => Self::Kept(position),
            Address::Nowhere => Self::Nowhere,
            Address::Constant(tensor) => {
                let constant = Constant::shared(gpu, tensor)?;
                Self::Constant { address: constant.address(gpu)?, _owner: constant }
            }
            Address::Packed(packed) => {
                Self::Constant { address: packed.weights.address(gpu)?, _owner: packed }
            }
        })
    }

    fn address(&self, bindings: &Bindings<'_>) -> usize {
        match self {
            Self::Input(position) => bindings.input(*position).address(),
            Self::Destination => bindings.dst.address(),
            Self::Kept(position) => bindings.kept(*position).address(),
            Self::Nowhere => 0,
            Self::Constant { address, .. } => *address,
        }
    }
}

impl CudaKernel {
    pub(in crate::backend::cuda) fn load(gpu: &'static Gpu, program: Program) -> Result<Self> {
        let size = program.arguments.size();
        if size > MAX_ARGUMENT_BYTES {
            return Err(error!(Unsupported, "its tensors take {size} bytes to describe; the limit is 4096"));
        }
        let blocks = i32::try_from(program.blocks)
            .map_err(|_| error!(Unsupported, "it needs {} blocks; the limit is 2^31", program.blocks))?;
        let source = program.source();
        let module = gpu.module(&source, program.kernel_name())?;
        let patch = |value| match value {
            Deferred::Pointer(address) => Memory::new(gpu, address).map(Patch::Pointer),
            Deferred::TensorMap(address, map) => {
                Memory::new(gpu, address).map(|memory| Patch::TensorMap(memory, map))
            }
            Deferred::Direction => Ok(Patch::Direction),
            Deferred::IndexFault => Ok(Patch::IndexFault),
            Deferred::ZeroedWorkspace(bytes) => Ok(Patch::ZeroedWorkspace(bytes)),
        };
        let mut arguments = program.arguments.bytes;
        arguments.resize(size, 0);
        let deferred = program.arguments.deferred.into_iter();
        Ok(Self {
            gpu,
            module,
            source,
            implementation: program.implementation,
            arguments,
            patches: deferred.map(|(offset, value)| Ok((offset, patch(value)?))).collect::<Result<_>>()?,
            blocks: blocks as u32,
            threads: program.threads as u32,
            shared_bytes: program.shared_bytes as u32,
        })
    }
}

impl Kernel for CudaKernel {
    fn implementation(&self) -> String {
        self.implementation.clone() + if self.module.spills { "+spills" } else { "" }
    }

    fn spills(&self) -> bool {
        self.module.spills
    }

    fn workspace_bytes(&self) -> usize {
        let bytes =
            |(_, patch): &(_, Patch)| if let Patch::ZeroedWorkspace(bytes) = *patch { bytes } else { 0 };
        self.patches.iter().map(bytes).sum()
    }

    fn zeroed_bytes(&self) -> usize {
        self.workspace_bytes()
    }

    fn listing(&self, stem: &str) -> Result<Vec<(String, String)>> {
        let Compiled { ptx, log, .. } = self.gpu.compiler.compile(&self.source)?;
        let own = [("cu", self.source.clone()), ("ptx", ptx + "\n"), ("log", log + "\n")];
        let templates = SOURCES.iter().map(|&(name, text)| (format!("include/{name}"), text.into()));
        Ok(templates.chain(own.map(|(extension, text)| (format!("{stem}.{extension}"), text))).collect())
    }

    unsafe fn launch(&self, queue: &dyn Queue, bindings: &Bindings<'_>) -> Result<()> {
        const PROGRAMMATIC_STREAM_SERIALIZATION: LaunchAttribute =
            LaunchAttribute { id: 6, value: [1, 0, 0, 0, 0, 0, 0, 0] };
        let (queue, _context) = (CudaQueue::of(queue)?, self.gpu.enter()?);

        let mut arguments = [MaybeUninit::<u8>::uninit(); MAX_ARGUMENT_BYTES];
        let mut put = |offset: usize, bytes: &[u8]| {
            arguments[offset..]
                .iter_mut()
                .zip(bytes)
                .for_each(|(slot, &byte)| *slot = MaybeUninit::new(byte));
        };
        put(0, &self.arguments);
        let (backwards, workspace) = (queue.next_is_backwards(), bindings.workspace.address());
        for (offset, patch) in &self.patches {
            match patch {
                Patch::Pointer(memory) => put(*offset, &memory.address(bindings).to_le_bytes()),
                Patch::TensorMap(memory, map) => {
                    put(*offset, bytemuck::bytes_of(&map.encode(self.gpu, memory.address(bindings))?.0));
                }
                Patch::IndexFault => put(*offset, &queue.signals.index_fault.to_le_bytes()),
                Patch::ZeroedWorkspace(_) => put(*offset, &workspace.to_le_bytes()),
                Patch::Direction => put(*offset, &u32::from(backwards).to_le_bytes()),
            }
        }

        let clears = self.zeroed_bytes() > bindings.zeroed_bytes;
        if clears {
            // SAFETY: the caller vouches for a workspace of this size.
            unsafe {
                call!(self.gpu.driver, cuMemsetD8Async(workspace, 0, self.zeroed_bytes(), queue.submit()))?
            };
        }
        // Programmatic dependent launch must follow a kernel, and CUDA graphs have had its edges only since 12.3.
        let is_dependent_launch = self.gpu.target.architecture >= 90
            && !clears
            && (self.gpu.driver_version >= Version(12, 3) || !queue.is_recording()?);
        let config = LaunchConfig {
            grid: [self.blocks, 1, 1],
            block: [self.threads, 1, 1],
            shared_bytes: self.shared_bytes,
            stream: queue.submit(),
            attributes: &PROGRAMMATIC_STREAM_SERIALIZATION,
            attribute_count: u32::from(is_dependent_launch),
        };
        let parameters = [arguments.as_ptr().cast()];
        // SAFETY: the kernel takes one struct of these bytes, and the caller vouches for the addresses in it.
        unsafe {
            call!(
                self.gpu.driver,
                cuLaunchKernelEx(&config, self.module.function, parameters.as_ptr(), ptr::null())
            )
        }
    }
}
