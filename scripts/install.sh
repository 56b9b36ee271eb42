#!/usr/bin/env bash
# Builds the C libraries, and lays them out under PREFIX with the header, a pkg-config file and a CMake package.
# The shared one is also the execution provider for ONNX Runtime.
# The result can be moved. Other arguments go to cargo, in place of --release.
set -euo pipefail

if [[ $# -eq 0 || $1 == -* ]]; then
    echo "usage: $0 PREFIX [CARGO OPTIONS]" >&2
    exit 2
fi
prefix=$(realpath --canonicalize-missing "$1")
shift
[ $# -gt 0 ] || set -- --release
cd "$(dirname "$0")/.."

version=$(sed -n '0,/^version = /s/^version = "\(.*\)"/\1/p' Cargo.toml)
# The interface only grows, so one name serves every version.
soname=libqfuse.so.0
# The library's threads outlive its handles, so dlclose must leave it in place.
messages=$("${CARGO:-cargo}" rustc --lib --features capi,provider --crate-type cdylib,staticlib \
    --message-format json-render-diagnostics "$@" -- -C "link-arg=-Wl,-soname,$soname,-z,nodelete")
built=$(sed -n 's|.*"\([^"]*\)/libqfuse\.so".*|\1|p' <<<"$messages")

install -D --mode 644 csrc/include/qfuse.h "$prefix/include/qfuse.h"
install -D --mode 644 "$built/libqfuse.a" "$prefix/lib/libqfuse.a"
# An engine that links it statically may be a plugin of ONNX Runtime itself.
objcopy --weaken-symbol CreateEpFactories --weaken-symbol ReleaseEpFactory "$prefix/lib/libqfuse.a"
install "$built/libqfuse.so" "$prefix/lib/$soname"
ln --symbolic --force "$soname" "$prefix/lib/libqfuse.so"
for file in pkgconfig/qfuse.pc cmake/qfuse/qfuse-config{,-version}.cmake; do
    mkdir -p "$prefix/lib/${file%/*}"
    sed "s/@VERSION@/$version/; s/@SONAME@/$soname/" "csrc/package/${file##*/}.in" >"$prefix/lib/$file"
done
echo "installed qfuse $version in $prefix"
