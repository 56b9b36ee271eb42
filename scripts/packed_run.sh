#!/usr/bin/env bash
# scripts/pack.sh installs this as dist/run. It unpacks the archives beside it once, and starts what is in them.
set -euo pipefail
dist=$(cd "$(dirname "$0")" && pwd)

usage() {
    cat >&2 <<'TEXT'
usage: dist/run qfuse ARGUMENTS        the command
       dist/run tests [ARGUMENTS]      every test binary; `--ignored cuda` selects the GPU's tests
       dist/run test NAME [ARGUMENTS]  one of them, such as conformance or unit
       dist/run bench [ARGUMENTS]      the criterion benchmarks
QFUSE_WRAPPER goes before each program, as in QFUSE_WRAPPER='compute-sanitizer --error-exitcode 1'.
TEXT
    exit 2
}
[ $# -gt 0 ] || usage

home=${XDG_CACHE_HOME:-$HOME/.cache}/qfuse/unpacked-$(cat "$dist"/*.xz | cksum | tr ' ' -)
if [ ! -d "$home" ]; then
    mkdir -p "${home%/*}"
    partial=$(mktemp -d "$home.XXXXXX")
    tar -C "$partial" -xJf "$dist/programs.tar.xz"
    xz -dc "$dist/libdnnl.so.3.xz" >"$partial/lib/libdnnl.so.3"
    # Another run may have got there first.
    mv -T "$partial" "$home" 2>/dev/null || rm -rf "$partial"
fi
export QFUSE_ONEDNN=${QFUSE_ONEDNN:-$home/lib/libdnnl.so.3}
export CARGO_BIN_EXE_qfuse=$home/qfuse
if [[ $(ldd "$QFUSE_ONEDNN") == *'libgomp.so.1 => not found'* ]]; then
    export LD_LIBRARY_PATH=$home/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
fi
read -ra wrapper <<<"${QFUSE_WRAPPER:-}"

# Runs every program in a folder, and fails if any does.
each() {
    local folder=$1 status=0
    shift
    for program in $(find "$home/$folder" -type f -executable -printf '%f\n' | sort); do
        echo "== $program"
        "${wrapper[@]}" "$home/$folder/$program" "$@" || status=1
    done
    return $status
}

case $1 in
    qfuse) exec "${wrapper[@]}" "$home/qfuse" "${@:2}" ;;
    tests) cd "$home" && each test_binaries "${@:2}" ;;
    test) [ $# -gt 1 ] || usage; cd "$home" && exec "${wrapper[@]}" "test_binaries/$2" "${@:3}" ;;
    bench) each benches --bench "${@:2}" ;;
    *) usage ;;
esac
