#!/usr/bin/env bash
# Regenerates the oneDNN bindings, and fails if the checked-in module differs. With --update, replaces it.
# Needs libclang.
set -euo pipefail
cd "$(dirname "$0")/.."

module=src/backend/onednn/api/onednn_sys.rs
# The crate may not compile until the module is replaced. Only its build script has to run.
out_dir=$(
    (cargo check --profile lint --lib --features bindgen --message-format json-render-diagnostics || true) |
        grep '"reason":"build-script-executed".*[#/]qfuse[@#]' | sed 's/.*"out_dir":"\([^"]*\)".*/\1/'
)
generated=$(rustfmt --edition 2024 <"$out_dir/onednn_sys.rs")

if [[ ${1:-} == --update ]]; then
    echo "$generated" >"$module"
else
    diff --unified "$module" - <<<"$generated"
fi
