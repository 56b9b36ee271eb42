#!/usr/bin/env bash
# Runs the Vulkan back end on lavapipe, and fails on any message from the validation layers.
# Its argument is a folder, into which micromamba installs the driver, the loader, the layers and shaderc.
set -euo pipefail
cd "$(dirname "$0")/.."

prefix=$1
[ -e "$prefix/lib/libvulkan_lvp.so" ] ||
    micromamba create --yes --quiet --override-channels --channel conda-forge --prefix "$prefix" \
        mesa-lavapipe libvulkan-loader vulkan-validation-layers shaderc
log=$(mktemp)
trap 'rm -f "$log"' EXIT

# The runner gives the libraries to the tests alone, and not to the compiler.
runner="target.'cfg(all())'.runner = ['env', 'LD_LIBRARY_PATH=$prefix/lib']"
export VK_DRIVER_FILES=$prefix/share/vulkan/icd.d/lvp_icd.$(uname -m).json
export VK_LAYER_PATH=$prefix/share/vulkan/explicit_layer.d VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation
export VK_KHRONOS_VALIDATION_VALIDATE_SYNC=true VK_LOADER_DEBUG=layer
export QFUSE_CONFORMANCE_SMALL=1 QFUSE_CONFORMANCE_CASES=${QFUSE_CONFORMANCE_CASES:-40}

validated() {
    local status=0
    cargo --config "$runner" "$@" >"$log" 2>&1 || status=$?
    grep -v '^\[Vulkan Loader\]' "$log" || true
    # The loader only warns if it cannot load a layer.
    grep -q 'Insert instance layer "VK_LAYER_KHRONOS_validation"' "$log" || { echo "nothing was validated"; return 1; }
    ! grep -q 'Validation \(Error\|Warning\)' "$log" && return $status
}

# Optimizing a shader takes lavapipe longer than running it on these small problems.
GALLIVM_PERF=nopt validated test --locked --test conformance -- --ignored \
    vulkan::generated vulkan::dot_tier vulkan::scalar_tier vulkan::large_tiles vulkan::special_paths \
    vulkan::weight_only cached_attention::vulkan
GALLIVM_PERF=nopt validated test --locked --test onnx -- --ignored vulkan_decodes
validated run --locked -- verify assets/digits.onnx --device vulkan
