#!/usr/bin/env bash
# Regenerates the C header, and fails if the checked-in one differs. With --update, replaces it.
# Needs `cargo install cbindgen@0.29.4`.
set -euo pipefail
cd "$(dirname "$0")/.."

header=csrc/include/qfuse.h
generated=$(cbindgen --quiet --config csrc/package/cbindgen.toml src/capi/mod.rs)

if [[ ${1:-} == --update ]]; then
    echo "$generated" >"$header"
else
    diff --unified "$header" - <<<"$generated"
fi
