//! The driver and NVRTC, behind safe handles.

mod compiler;
mod constant;
mod context;
mod driver;
mod fault;
mod gpu;
mod memory;
mod modules;
mod nvrtc;
mod pointer;
mod queue;
mod sources;
mod tensor_map;

#[cfg(feature = "provider")]
pub(crate) use driver::gpu_count;
#[cfg(test)]
pub(super) use nvrtc::Nvrtc;
pub(in crate::backend) use pointer::locate;
pub(super) use tensor_map::{Im2col, TensorMap};
pub(super) use {constant::Constant, constant::Packed};
pub(super) use {gpu::Gpu, memory::DeviceMemory, modules::Module, queue::CudaQueue};

/// Declares a table of C functions that return a status, and the loader that looks them all up.
macro_rules! function_table {
    ($table:ident { $($name:ident($($argument:ty),*);)+ }) => {
        #[allow(non_snake_case, clippy::type_complexity)]
        pub(super) struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> i32,)+
            _library: libloading::Library,
        }

        impl $table {
            fn look_up(library: libloading::Library) -> Result<Self, String> {
                Ok(Self {
                    // SAFETY: each signature is the one in NVIDIA's header, and the table keeps the library.
                    $($name: *unsafe { library.get(stringify!($name)) }
                        .map_err(|_| concat!("it is too old to have ", stringify!($name)))?,)+
                    _library: library,
                })
            }
        }
    };
}

use function_table;

/// A CUDA release, as the driver and NVRTC report theirs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version(pub i32, pub i32);

impl std::fmt::Display for Version {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}
