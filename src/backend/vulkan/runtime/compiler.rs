//! Compiles GLSL to SPIR-V with shaderc, which is opened at run time, and keeps the result in the kernel cache.

use std::ffi::{CStr, OsString, c_char, c_int, c_void};
use std::sync::OnceLock;
use std::{env, slice};

use ash::vk;

use super::loader::{open_library, unavailable};
use crate::backend::kernel_cache;
use crate::error::{Result, error};
use crate::files::cache_dir;

/// The names that distributions and the Vulkan SDK give the library.
const NAMES: &[&str] = if cfg!(windows) {
    &["shaderc_shared.dll"]
} else {
    &["libshaderc.so.1", "libshaderc_shared.so.1", "libshaderc_shared.so"]
};

const ADVICE: &str = "Install shaderc 2023.5 or later (the package libshaderc1, conda-forge's shaderc or the Vulkan \
                      SDK), or set QFUSE_SHADERC to its library";

// These are `shaderc_target_env_vulkan` and `shaderc_compute_shader`.
const VULKAN: c_int = 0;
const COMPUTE_SHADER: c_int = 2;

type Handle = *mut c_void;
type Text = *const c_char;

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// The functions of shaderc.h that are used. The library is never unloaded.
        pub(in crate::backend::vulkan) struct Compiler {
            $($name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            _library: libloading::Library,
        }

        impl Compiler {
            fn load(name: OsString) -> Result<Self> {
                let library = open_library(&name)?;
                // SAFETY: the signatures are those of shaderc.h.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(concat!("shaderc_", stringify!($name))).map_err(unavailable)?,)*
                        _library: library,
                    })
                }
            }
        }
    };
}

functions! {
    compiler_initialize() -> Handle;
    compiler_release(Handle);
    compile_options_initialize() -> Handle;
    compile_options_set_target_env(Handle, c_int, u32);
    compile_options_release(Handle);
    compile_into_spv(Handle, Text, usize, c_int, Text, Text, Handle) -> Handle;
    result_get_compilation_status(Handle) -> c_int;
    result_get_error_message(Handle) -> Text;
    result_get_bytes(Handle) -> *const u8;
    result_get_length(Handle) -> usize;
    result_release(Handle);
}

impl Compiler {
    pub fn get() -> Result<&'static Self> {
        static FOUND: OnceLock<Result<Compiler>> = OnceLock::new();
        FOUND.get_or_init(Self::find).as_ref().map_err(Clone::clone)
    }

    fn find() -> Result<Self> {
        let compiler = match env::var_os("QFUSE_SHADERC").filter(|path| !path.is_empty()) {
            // Falling back on another copy would hide the user's mistake.
            Some(path) => Self::load(path).map_err(|error| error.context("QFUSE_SHADERC"))?,
            None => NAMES[1..]
                .iter()
                .fold(Self::load(NAMES[0].into()), |found, name| {
                    found.or_else(|first| Self::load(name.into()).map_err(|_| first))
                })
                .map_err(|error| error!(Unavailable, "no GLSL compiler ({error}). {ADVICE}"))?,
        };
        // glslang keeps its built-in symbols, which are slow to build, only while some compiler is alive.
        // SAFETY: it takes no arguments.
        unsafe { (compiler.compiler_initialize)() };
        Ok(compiler)
    }

    fn compile(&self, source: &str) -> Result<Vec<u8>> {
        // SAFETY: each handle is checked before it is used, and released once. Releasing null does nothing.
        unsafe {
            let (compiler, options) = ((self.compiler_initialize)(), (self.compile_options_initialize)());
            let result = (!compiler.is_null() && !options.is_null()).then(|| {
                (self.compile_options_set_target_env)(options, VULKAN, vk::API_VERSION_1_3);
                let (text, file, entry) = (source.as_ptr().cast(), c"qfuse.comp".as_ptr(), c"main".as_ptr());
                (self.compile_into_spv)(compiler, text, source.len(), COMPUTE_SHADER, file, entry, options)
            });
            (self.compile_options_release)(options);
            (self.compiler_release)(compiler);
            let result = result.filter(|result| !result.is_null());
            let result = result.ok_or_else(|| error!(OutOfMemory, "shaderc ran out of memory"))?;
            let outcome = if (self.result_get_compilation_status)(result) == 0 {
                Ok(slice::from_raw_parts((self.result_get_bytes)(result), (self.result_get_length)(result))
                    .to_vec())
            } else {
                let log = CStr::from_ptr((self.result_get_error_message)(result)).to_string_lossy();
                Err(error!(Device, "{}\nshaderc refused a shader, and may be too old. {ADVICE}", log.trim()))
            };
            (self.result_release)(result);
            outcome
        }
    }
}

/// The SPIR-V of `source`, whose hash is `key`. One that is in the cache needs no compiler.
pub(super) fn spirv(key: &str, source: &str) -> Result<Vec<u32>> {
    let folder = cache_dir().map(|cache| cache.join("shaders"));
    let cached = folder.as_ref().and_then(|folder| kernel_cache::read(&folder.join(key)));
    let compile = || -> Result<_> {
        let code = Compiler::get()?.compile(source)?;
        // A cache that cannot be written costs time and nothing else.
        let _ = folder.map(|folder| kernel_cache::write(&folder, key, &code));
        Ok(code)
    };
    Ok(bytemuck::pod_collect_to_vec(&cached.map_or_else(compile, Ok)?))
}
