//! Installs oneDNN for the CPU device, and regenerates the bindings on request. Features decide on both.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "install-onednn")]
    install::run();
    #[cfg(feature = "bindgen")]
    bindings::generate();
    #[cfg(feature = "bindgen")]
    onnxruntime::generate();
}

/// Has pip put one of Intel's oneDNN 3.2 wheels into the folder `prefix`, whole or not at all.
#[cfg(any(feature = "install-onednn", feature = "bindgen"))]
fn install_wheel(name: &str, sha256: &str, prefix: &std::path::Path) -> std::io::Result<()> {
    use std::{fs, io, process::Command};

    let parent = prefix.parent().expect("the prefix is inside a folder");
    fs::create_dir_all(parent)?;
    let staging = tempfile::tempdir_in(parent)?;
    let (requirements, staged) = (staging.path().join("requirements.txt"), staging.path().join("prefix"));
    fs::write(&requirements, format!("{name}==2023.2.0 --hash=sha256:{sha256}\n"))?;
    let pip = Command::new("python3")
        .args(["-m", "pip", "install", "--quiet", "--no-input", "--retries=1", "--no-deps"])
        .args(["--ignore-installed", "--only-binary=:all:", "--require-hashes", "--requirement"])
        .arg(&requirements)
        .arg("--prefix")
        .arg(&staged)
        // Debian's pip otherwise installs into `prefix/local`.
        .env("DEB_PYTHON_INSTALL_LAYOUT", "deb")
        .output()
        .map_err(|error| io::Error::other(format!("cannot run python3: {error}")))?;
    if !pip.status.success() {
        let complaint = String::from_utf8_lossy(&pip.stderr);
        return Err(io::Error::other(complaint.trim().lines().last().unwrap_or("pip failed")));
    }
    // Another build may have got there first.
    fs::rename(staged, prefix).or_else(|error| if prefix.is_dir() { Ok(()) } else { Err(error) })
}

#[cfg(feature = "install-onednn")]
mod install {
    use std::env;

    const WHEEL: &str = "onednn-cpu-gomp";
    const SHA256: &str = "2f22a54d6a890ed14bfa185d42a4be65d8b5b1df85dc1f0f3a9abe31620416fb";

    /// The copy lives in the user's cache folder, where the library looks for it at run time. There it also
    /// outlives the build folder of `cargo install`.
    pub fn run() {
        let is = |name: &str, value: &str| env::var(name).is_ok_and(|found| found == value);
        let wheel_fits = is("CARGO_CFG_TARGET_ARCH", "x86_64") && is("CARGO_CFG_TARGET_OS", "linux");
        let Some(cache) = dirs::cache_dir().filter(|_| wheel_fits && env::var_os("DOCS_RS").is_none()) else {
            return;
        };
        let prefix = cache.join("qfuse").join("onednn-2023.2.0");
        let library = prefix.join("lib").join("libdnnl.so.3");
        if library.exists() || is("CARGO_NET_OFFLINE", "true") {
            return;
        }
        if let Err(error) = super::install_wheel(WHEEL, SHA256, &prefix) {
            println!(
                "cargo::warning=oneDNN was not installed, so the cpu device needs another copy: {error}"
            );
        }
    }
}

#[cfg(feature = "bindgen")]
mod bindings {
    use std::env;
    use std::path::PathBuf;

    use bindgen::callbacks::{EnumVariantCustomBehavior, EnumVariantValue, ParseCallbacks};

    const WHEEL: &str = "onednn-devel-cpu-gomp";
    const SHA256: &str = "9763c69e8c907e119056bd52ad918ca84ac9ba939d130a99dfa95ccca3e5e284";

    /// Each is in oneDNN 3.0, so that any 3.x loads.
    const FUNCTIONS: &[&str] = &[
        "version|status2str|get_effective_cpu_isa",
        "engine_(create|destroy)",
        "stream_(create|wait|destroy)",
        "memory_desc_(create_with_strides|create_with_tag|create_submemory|clone|equal|get_size|destroy)",
        "memory_(create|get_data_handle|set_data_handle|map_data|unmap_data|destroy)",
        "post_ops_(create|append_(sum|eltwise|binary)|destroy)",
        "primitive_attr_(create|set_(scratchpad_mode|scales_mask|zero_points_mask|post_ops)|destroy)",
        "((convolution|pooling|eltwise|softmax)_forward|matmul|binary|reorder|reduction)_primitive_desc_create",
        "primitive_desc_(next_impl|query|query_md|destroy)",
        "primitive_(create|execute|destroy)",
    ];

    const MACROS: &str = "DNNL_(RUNTIME_SYCL|ARG_(SRC_[01]|DST_0|WEIGHTS_0|BIAS|SCRATCHPAD)\
        |ARG_ATTR_(SCALES|ZERO_POINTS|MULTIPLE_POST_OP_BASE))";

    /// The few that are used, of about a thousand.
    const VARIANTS: &str = "success out_of_memory invalid_arguments unimplemented cpu gpu stream_in_order \
        f16 bf16 f32 s32 s8 u8 data_type_undef format_tag_any forward_inference scratchpad_mode_user \
        query_impl_info_str query_exec_arg_md cpu_isa_avx2_vnni cpu_isa_avx512_core cpu_isa_avx512_core_vnni \
        convolution_direct pooling_max pooling_avg_include_padding pooling_avg_exclude_padding \
        reduction_sum reduction_mean reduction_max reduction_min softmax_accurate \
        binary_add binary_sub binary_mul binary_div binary_min binary_max \
        binary_eq binary_ne binary_lt binary_le \
        eltwise_relu eltwise_clip eltwise_hardsigmoid eltwise_hardswish eltwise_logistic eltwise_tanh \
        eltwise_swish eltwise_gelu_erf eltwise_gelu_tanh eltwise_linear eltwise_round eltwise_abs \
        eltwise_exp eltwise_sqrt eltwise_square";

    #[derive(Debug)]
    struct UsedVariants;

    impl ParseCallbacks for UsedVariants {
        fn enum_variant_behavior(
            &self,
            _enum: Option<&str>,
            variant: &str,
            _value: EnumVariantValue,
        ) -> Option<EnumVariantCustomBehavior> {
            let used = VARIANTS.split(' ').any(|name| variant.strip_prefix("dnnl_") == Some(name));
            (!used).then_some(EnumVariantCustomBehavior::Hide)
        }
    }

    /// Writes `$OUT_DIR/onednn_sys.rs`, which scripts/bindings.sh compares with the checked-in module.
    pub fn generate() {
        let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
        let include = out.join("onednn").join("include");
        if !include.exists() {
            super::install_wheel(WHEEL, SHA256, &out.join("onednn")).expect("oneDNN's headers install");
        }
        bindgen::builder()
            .header_contents("onednn.h", "#include <dnnl.h>\n#include <dnnl_debug.h>")
            .clang_arg(format!("-I{}", include.display()))
            .allowlist_function(format!("dnnl_({})", FUNCTIONS.join("|")))
            .allowlist_var(MACROS)
            .allowlist_type("dnnl_stream_flags_t")
            .parse_callbacks(Box::new(UsedVariants))
            .prepend_enum_name(false)
            .default_macro_constant_type(bindgen::MacroTypeVariation::Signed)
            .dynamic_library_name("Functions")
            .dynamic_link_require_all(true)
            .wrap_unsafe_ops(true)
            .generate_comments(false)
            .layout_tests(false)
            .use_core()
            .generate()
            .expect("oneDNN's headers parse")
            .write_to_file(out.join("onednn_sys.rs"))
            .expect("the build folder is writable");
    }
}

#[cfg(feature = "bindgen")]
mod onnxruntime {
    use std::path::PathBuf;
    use std::{env, fs};

    const TYPES: &str = "Ort(Api|ApiBase|EpApi|Ep|EpFactory|EpDevice|EpGraphSupportInfo|HardwareDevice|Allocator\
        |DataTransferImpl|NodeComputeInfo|NodeComputeContext|NodeFusionOptions|KernelContext|Graph|Node|OpAttr\
        |Value|ValueInfo|TypeInfo|TensorTypeAndShapeInfo|MemoryInfo|MemoryDevice|KeyValuePairs|Logger|Status\
        |StatusPtr|SessionOptions|SyncStream|ErrorCode|LoggingLevel|OpAttrType|AllocatorType\
        |HardwareDeviceType|MemoryInfoDeviceType|DeviceMemoryType|MemType|KernelRegistry|KernelDef\
        |KernelDefBuilder|KernelImpl|KernelInfo|KernelCreateFunc)";

    /// The functions that the provider calls, of about five hundred.
    const CALLED: &str = "GetApi GetVersionString GetEpApi CreateStatus GetErrorMessage ReleaseStatus \
        Logger_LogMessage CreateKeyValuePairs AddKeyValuePair GetKeyValue GetKeyValuePairs ReleaseKeyValuePairs \
        GetSessionOptionsConfigEntries HardwareDevice_Type CreateHardwareDevice CreateEpDevice \
        EpDevice_AddAllocatorInfo CreateMemoryInfo_V2 MemoryInfoGetId Value_GetMemoryDevice \
        MemoryDevice_GetDeviceType MemoryDevice_GetVendorId MemoryDevice_GetDeviceId SyncStream_GetHandle \
        Graph_GetNumOperatorSets Graph_GetOperatorSets Graph_GetNumNodes Graph_GetNodes \
        Node_GetId Node_GetName Node_GetOperatorType Node_GetDomain Node_GetEpName Node_GetNumInputs Node_GetInputs \
        Node_GetNumOutputs Node_GetOutputs Node_GetNumImplicitInputs Node_GetImplicitInputs \
        Node_GetNumAttributes Node_GetAttributes OpAttr_GetName OpAttr_GetType ReadOpAttr \
        OpAttr_GetTensorAttributeAsOrtValue GetValueInfoName GetValueInfoTypeInfo ValueInfo_IsGraphOutput \
        ValueInfo_IsConstantInitializer ValueInfo_GetInitializerValue CastTypeInfoToTensorInfo \
        GetTensorElementType TensorTypeAndShape_HasShape GetDimensionsCount GetDimensions GetSymbolicDimensions \
        GetTensorElementTypeAndShapeDataReference GetTensorData GetTensorSizeInBytes ReleaseValue \
        EpGraphSupportInfo_AddNodesToFuse KernelContext_GetInput KernelContext_GetOutput \
        KernelContext_GetGPUComputeStream CreateKernelRegistry KernelRegistry_AddKernel ReleaseKernelRegistry \
        CreateKernelDefBuilder KernelDefBuilder_SetOperatorType KernelDefBuilder_SetDomain \
        KernelDefBuilder_SetSinceVersion KernelDefBuilder_SetExecutionProvider KernelDefBuilder_SetInputMemType \
        KernelDefBuilder_SetOutputMemType KernelDefBuilder_Build ReleaseKernelDefBuilder ReleaseKernelDef";

    /// The callbacks that it implements.
    const IMPLEMENTED: &str = "GetName GetVendor GetVendorId GetVersion GetSupportedDevices CreateEp ReleaseEp \
        CreateAllocator ReleaseAllocator CreateDataTransfer IsStreamAware GetCapability Compile GetKernelRegistry \
        ReleaseNodeComputeInfos CreateState Compute ReleaseState Alloc Free Info Release CanCopy CopyTensors";

    /// Writes `$OUT_DIR/onnxruntime_sys.rs`, if `ONNXRUNTIME_INCLUDE` names the folder of `onnxruntime_c_api.h`.
    pub fn generate() {
        println!("cargo::rerun-if-env-changed=ONNXRUNTIME_INCLUDE");
        let Ok(include) = env::var("ONNXRUNTIME_INCLUDE") else { return };
        let bindings = bindgen::builder()
            .header(format!("{include}/onnxruntime_c_api.h"))
            .allowlist_type(TYPES)
            .allowlist_var("ORT_API_VERSION")
            .allowlist_recursively(false)
            .prepend_enum_name(false)
            .derive_copy(false)
            .derive_debug(false)
            .derive_default(true)
            .no_default("Ort(Ep)?Api.*")
            .generate_comments(false)
            .layout_tests(false)
            .ctypes_prefix("ffi")
            .raw_line("use std::ffi;")
            .raw_line("pub type ONNXTensorElementDataType = ffi::c_int;")
            .generate()
            .expect("ONNX Runtime's headers parse");
        let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
        fs::write(out.join("onnxruntime_sys.rs"), without_unused_functions(&bindings.to_string()))
            .expect("the build folder is writable");
    }

    /// Replaces each run of unused function pointers in a struct by padding of the same size.
    fn without_unused_functions(code: &str) -> String {
        let (mut kept, mut lines, mut unused) = (String::new(), code.lines().peekable(), 0);
        let mut used = CALLED;
        while let Some(line) = lines.next() {
            if line.starts_with("pub struct") {
                used = if line.contains("Api") { CALLED } else { IMPLEMENTED };
            }
            let mut item = line.to_owned();
            let field = line.strip_prefix("    pub ").and_then(|rest| Some(rest.split_once(':')?.0));
            while field.is_some()
                && let Some(more) = lines.next_if(|next| *next != "}" && !next.starts_with("    pub "))
            {
                item += more;
            }
            let is_unused = |name| !used.split(' ').any(|each| each == name);
            if item.contains("extern") && field.is_some_and(is_unused) {
                unused += 1;
                continue;
            }
            if unused > 0 {
                let next = field.unwrap_or("end");
                kept += &format!("pub unused_before_{next}: [usize; {unused}],\n");
                unused = 0;
            }
            kept += &(item.replace("::std::option::", "") + "\n");
        }
        kept
    }
}
