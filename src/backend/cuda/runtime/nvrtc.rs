//! Finding and calling NVRTC.

use std::env;
use std::ffi::{CString, c_char};
use std::path::{Path, PathBuf};
use std::process::Command;

use libloading::Library;

use super::Version;
use super::driver::Handle;
use super::sources::SOURCES;
use crate::error::{Result, error};

const NAMES: [&str; 2] = ["libnvrtc.so.13", "libnvrtc.so.12"];
const OLDEST: Version = Version(12, 1);
const OLDEST_FOR_WGMMA: Version = Version(12, 4);

super::function_table!(Functions {
    nvrtcVersion(*mut i32, *mut i32);
    nvrtcGetNumSupportedArchs(*mut i32);
    nvrtcGetSupportedArchs(*mut i32);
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
    pub version: Version,
    _builtins: Option<Library>,
}

pub(in crate::backend::cuda) struct Compiled {
    pub cubin: Vec<u8>,
    pub ptx: String,
    /// Warnings, and the assembler's count of registers and spills.
    pub log: String,
}

impl Nvrtc {
    /// The first NVRTC that can compile for this GPU and driver. On Hopper, one that builds wgmma is preferred.
    pub(in crate::backend::cuda) fn find(architecture: u32, driver: Version) -> Result<Self> {
        let named = env::var_os("QFUSE_NVRTC").map(PathBuf::from);
        let (mut fallback, mut rejections) = (None, String::new());
        for path in named.iter().cloned().chain(named.is_none().then(search_paths).into_iter().flatten()) {
            let rejection = match Self::open(&path) {
                Ok(nvrtc) => match nvrtc.check_serves(architecture, driver) {
                    Ok(()) if architecture != 90 || nvrtc.builds_wgmma() => return Ok(nvrtc),
                    Ok(()) => {
                        fallback.get_or_insert(nvrtc);
                        continue;
                    }
                    Err(why) => why,
                },
                Err(why) if named.is_some() => why,
                Err(_) => continue,
            };
            let variable = if named.is_some() { "QFUSE_NVRTC=" } else { "" };
            rejections += &format!(" ({variable}{}: {rejection})", path.display());
        }
        let wheel = if driver.0 == 12 { "nvidia-cuda-nvrtc-cu12" } else { "nvidia-cuda-nvrtc" };
        fallback.ok_or_else(|| {
            error!(
                Unavailable,
                "no usable NVRTC, which compiles the CUDA kernels, was found{rejections}: run `pip install -U {wheel}`, \
                 install the CUDA {driver} toolkit, or set QFUSE_NVRTC to the path of libnvrtc.so"
            )
        })
    }

    /// A driver loads the cubins of any NVRTC up to its own major version.
    fn check_serves(&self, architecture: u32, driver: Version) -> Result<(), String> {
        let (version, mut count) = (self.version, 0);
        // SAFETY: the list has the length that NVRTC asked for.
        let known = unsafe {
            (self.functions.nvrtcGetNumSupportedArchs)(&mut count);
            let mut known = vec![0; count as usize];
            (self.functions.nvrtcGetSupportedArchs)(known.as_mut_ptr());
            known
        };
        if version < OLDEST {
            Err(format!("NVRTC {version} is older than {OLDEST}"))
        } else if version.0 > driver.0 {
            Err(format!("NVRTC {version} is too new for a CUDA {driver} driver"))
        } else if !known.contains(&(architecture as i32)) {
            Err(format!("NVRTC {version} does not know sm_{architecture}"))
        } else {
            Ok(())
        }
    }

    pub(in crate::backend::cuda) fn builds_wgmma(&self) -> bool {
        self.version >= OLDEST_FOR_WGMMA
    }

    fn open(path: &Path) -> Result<Self, String> {
        // SAFETY: NVRTC has no initialiser with conditions.
        let functions =
            Functions::look_up(unsafe { Library::new(path) }.map_err(|_| "it cannot be loaded")?)?;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { (functions.nvrtcVersion)(&mut major, &mut minor) };
        let version = Version(major, minor);
        // NVRTC loads its builtins by name. Outside the loader's path, that works only if they are already loaded.
        // SAFETY: it holds only data.
        let builtins =
            unsafe { Library::new(path.with_file_name(format!("libnvrtc-builtins.so.{version}"))) };
        Ok(Self { functions, version, _builtins: builtins.ok() })
    }

    pub(super) fn options(architecture: u32) -> [String; 4] {
        // The suffix enables the instructions that only Hopper has, such as wgmma.
        let suffix = if architecture == 90 { "a" } else { "" };
        let architecture = format!("--gpu-architecture=sm_{architecture}{suffix}");
        [architecture, "--std=c++17".into(), "-default-device".into(), "--ptxas-options=--verbose".into()]
    }

    pub(in crate::backend::cuda) fn compile(&self, source: &str, architecture: u32) -> Result<Compiled> {
        let nvrtc = &self.functions;
        let source = CStrings::new([source]);
        let names = CStrings::new(SOURCES.iter().map(|(name, _)| *name));
        let texts = CStrings::new(SOURCES.iter().map(|(_, text)| *text));
        // A hit in NVRTC's own cache comes with no log, and we keep the kernels ourselves.
        let uncached = (self.version >= Version(12, 9)).then(|| "--no-cache".into());
        let options = CStrings::new(Self::options(architecture).into_iter().chain(uncached));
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

/// Where NVRTC may be: in a toolkit, on the loader's path, or in a Python wheel. Python is started only if it is reached.
fn search_paths() -> impl Iterator<Item = PathBuf> {
    let toolkits = [env::var_os("CUDA_HOME"), env::var_os("CUDA_PATH"), Some("/usr/local/cuda".into())];
    let toolkits = toolkits.into_iter().flatten().map(|root| Path::new(&root).join("lib64"));
    let folders = toolkits.chain([PathBuf::new()]).chain(std::iter::once_with(wheel_folders).flatten());
    folders.flat_map(|folder| NAMES.map(|name| folder.join(name)))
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
