#!/usr/bin/env bash
# Checks that programs written against the last release still work: its Rust API with cargo-semver-checks, and its C
# programs, built with its own header, on today's library. The release's sources come from git's history.
set -euo pipefail
cd "$(dirname "$0")/.."

release=8f87bc1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/release"
git archive "$release" | tar -x -C "$work/release"

scripts/install.sh "$work/prefix" --locked --profile dev
for source in examples/c/client.c tests/engine/contract.c tests/engine/operators.c; do
    cc -std=c11 -I "$work/release/csrc/include" "$work/release/$source" \
        -L "$work/prefix/lib" -Wl,-rpath,"$work/prefix/lib" -lqfuse -lm -pthread -o "$work/program"
    for device in reference cpu; do
        QFUSE_CACHE_DIR=$(mktemp -d -p "$work") "$work/program" $device
    done
done

# Before 1.0, cargo lets a new minor version break the API. `--release-type minor` allows additions only.
cargo semver-checks --baseline-root "$work/release" --release-type minor --only-explicit-features
