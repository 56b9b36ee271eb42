#!/usr/bin/env bash
# Regenerates the bindings of oneDNN and ONNX Runtime, and fails if a checked-in module differs. With --update, replaces it.
# Needs libclang. ONNX Runtime's are left out unless $ONNXRUNTIME_INCLUDE is the folder of onnxruntime_c_api.h 1.24.
set -euo pipefail
cd "$(dirname "$0")/.."

modules=(src/backend/onednn/api/onednn_sys.rs ${ONNXRUNTIME_INCLUDE:+src/provider/onnxruntime_sys.rs})
# The crate may not compile until a module is replaced. Only its build script has to run.
out_dir=$(
    (cargo check --lib --features bindgen --message-format json-render-diagnostics || true) |
        grep '"reason":"build-script-executed".*[#/]qfuse[@#]' | sed 's/.*"out_dir":"\([^"]*\)".*/\1/'
)
for module in "${modules[@]}"; do
    generated=$(rustfmt --edition 2024 <"$out_dir/${module##*/}")
    if [[ ${1:-} == --update ]]; then
        echo "$generated" >"$module"
    else
        diff --unified "$module" - <<<"$generated"
    fi
done
