//! Finding and calling NVRTC.

use std::env;
use std::ffi::{CString, c_char};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use libloading::Library;

use super::driver::Handle;
use super::sources::SOURCES;
use crate::backend::cuda::Target;
use crate::error::{Result, error};

const NAMES: [&str; 2] = ["libnvrtc.so.13", "libnvrtc.so.12"];

super::function_table!(Functions {
    nvrtcVersion(*mut i32, *mut i32);
    nvrtcCreateProgram(*mut Handle, *const c_char, *const c_char, i32, *const *const c_char, *const *const c_char);
    nvrtcCompileProgram(Handle, i32, *const *const c_char);
    nvrtcGetProgramLogSize(Handle, *mut usize);
    nvrtcGetProgramLog(Handle, *mut u8);
    nvrtcGetCUBINSize(Handle, *mut usize);
    nvrtcGetCUBIN(Handle, *mut u8);
    nvrtcGetPTXSize(Handle, *mut usize);
    nvrtcGetPTX(Handle, *mut u8);
    nvrtcDestroyProgram(*mut Handle);
});

pub(in crate::backend::cuda) struct Nvrtc {
    functions: Functions,
    pub version: String,
    has_cache: bool,
    _builtins: Option<Library>,
}

pub(in crate::backend::cuda) struct Compiled {
    pub cubin: Vec<u8>,
    pub ptx: String,
    /// Warnings, and the assembler's count of registers and spills.
    pub log: String,
}

impl Nvrtc {
    /// `QFUSE_NVRTC`, or else the toolkit's, or else the Python wheel's.
    pub(in crate::backend::cuda) fn get() -> Result<&'static Self> {
        static NVRTC: OnceLock<Result<Nvrtc>> = OnceLock::new();
        NVRTC.get_or_init(Self::find).as_ref().map_err(Clone::clone)
    }

    fn find() -> Result<Self> {
        if let Some(path) = env::var_os("QFUSE_NVRTC").map(PathBuf::from) {
            return Self::open(&path)
                .map_err(|why| error!(Unavailable, "QFUSE_NVRTC={}: {why}", path.display()));
        }
        let toolkits = [env::var_os("CUDA_HOME"), env::var_os("CUDA_PATH"), Some("/usr/local/cuda".into())];
        let toolkits = toolkits.into_iter().flatten().map(|root| Path::new(&root).join("lib64"));
        // The empty folder leaves the search to the dynamic loader. Python is asked only if the rest fails.
        let folders = toolkits.chain([PathBuf::new()]).chain(std::iter::once_with(wheel_folders).flatten());
        folders
            .flat_map(|folder| NAMES.map(|name| folder.join(name)))
            .find_map(|path| Self::open(&path).ok())
            .ok_or_else(|| {
                error!(
                    Unavailable,
                    "NVRTC, which compiles the CUDA kernels, was not found: install the CUDA toolkit, run \
                 `pip install nvidia-cuda-nvrtc`, or set QFUSE_NVRTC to the path of libnvrtc.so"
                )
            })
    }

    fn open(path: &Path) -> Result<Self, String> {
        // SAFETY: NVRTC has no initialiser with conditions.
        let functions =
            Functions::look_up(unsafe { Library::new(path) }.map_err(|_| "it cannot be loaded")?)?;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { (functions.nvrtcVersion)(&mut major, &mut minor) };
        let version = format!("{major}.{minor}");
        // NVRTC opens this by name, which finds a copy outside the loader's path only if it is already loaded.
        // SAFETY: it holds only data.
        let builtins =
            unsafe { Library::new(path.with_file_name(format!("libnvrtc-builtins.so.{version}"))) };
        Ok(Self { functions, version, has_cache: (major, minor) >= (12, 9), _builtins: builtins.ok() })
    }

    pub(super) fn options(target: &Target) -> [String; 4] {
        // wgmma belongs to Hopper alone, which the `a` says.
        let suffix = if target.is_hopper() { "a" } else { "" };
        let architecture = format!("--gpu-architecture=sm_{}{suffix}", target.architecture);
        [architecture, "--std=c++17".into(), "-default-device".into(), "--ptxas-options=--verbose".into()]
    }

    pub(in crate::backend::cuda) fn compile(&self, source: &str, target: &Target) -> Result<Compiled> {
        let nvrtc = &self.functions;
        let source = CStrings::new([source]);
        let names = CStrings::new(SOURCES.iter().map(|(name, _)| *name));
        let texts = CStrings::new(SOURCES.iter().map(|(_, text)| *text));
        // A hit in NVRTC's own cache comes with no log, and we keep the kernels ourselves.
        let uncached = self.has_cache.then(|| "--no-cache".into());
        let options = CStrings::new(Self::options(target).into_iter().chain(uncached));
        let mut program = Handle::default();
        // SAFETY: the strings outlive the program, and each buffer has the size that NVRTC asked for.
        let (status, log, ptx, cubin) = unsafe {
            let (main, name) = (source.pointers[0], c"qfuse.cu".as_ptr());
            let (texts, names, count) =
                (texts.pointers.as_ptr(), names.pointers.as_ptr(), SOURCES.len() as i32);
            (nvrtc.nvrtcCreateProgram)(&mut program, main, name, count, texts, names);
            let status = (nvrtc.nvrtcCompileProgram)(
                program,
                options.pointers.len() as i32,
                options.pointers.as_ptr(),
            );
            let [log, ptx, cubin] = [
                (nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog),
                (nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX),
                (nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN),
            ]
            .map(|(size_of, read)| {
                let mut size = 0;
                size_of(program, &mut size);
                let mut bytes = vec![0; size];
                if size > 0 {
                    read(program, bytes.as_mut_ptr());
                }
                bytes
            });
            (nvrtc.nvrtcDestroyProgram)(&mut program);
            (status, log, ptx, cubin)
        };
        let [log, ptx] =
            [log, ptx].map(|text| String::from_utf8_lossy(&text).trim_end_matches(['\0', '\n']).to_owned());
        if status != 0 {
            return Err(error!(Device, "NVRTC {} failed with status {status}:\n{log}", self.version));
        }
        Ok(Compiled { cubin, ptx, log })
    }
}

fn wheel_folders() -> Vec<PathBuf> {
    let script = "import nvidia; print(*nvidia.__path__, sep='\\n')";
    // `-E` and a neutral folder keep a `nvidia.py` beside the user's files from being run.
    let output = Command::new("python3").args(["-E", "-c", script]).current_dir("/").output();
    let roots = output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default();
    roots
        .lines()
        .flat_map(|root| ["cu13/lib", "cuda_nvrtc/lib"].map(|lib| Path::new(root).join(lib)))
        .collect()
}

struct CStrings {
    pointers: Vec<*const c_char>,
    _strings: Vec<CString>,
}

impl CStrings {
    fn new(texts: impl IntoIterator<Item = impl Into<Vec<u8>>>) -> Self {
        let strings: Vec<_> =
            texts.into_iter().map(|text| CString::new(text).expect("sources hold no NUL")).collect();
        Self { pointers: strings.iter().map(|string| string.as_ptr()).collect(), _strings: strings }
    }
}
