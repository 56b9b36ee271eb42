#!/usr/bin/env bash
# Packs the command, the tests and the benchmarks into dist/, for a machine without Rust. `dist/run` starts them.
#
# Arguments select cargo's targets: `scripts/pack.sh --bins` packs the command alone.
set -euo pipefail
cd "$(dirname "$0")/.."

[ $# -gt 0 ] || set -- --bins --tests --benches
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
mkdir -p dist "$stage"/{lib,test_binaries,benches}

messages=$(cargo build --release --locked --message-format json-render-diagnostics "$@")
while IFS=$'\t' read -r kind name path; do
    case $kind in
        bin) cp "$path" "$stage/$name" ;;
        lib) cp "$path" "$stage/test_binaries/unit" ;;
        test) cp "$path" "$stage/test_binaries/$name" ;;
        bench) cp "$path" "$stage/benches/$name" ;;
    esac
done < <(sed -n 's/.*"kind":\["\([a-z]*\)".*"name":"\([^"]*\)".*"executable":"\([^"]*\)".*/\1\t\2\t\3/p' <<<"$messages")
cp -r assets "$stage"
cp --parents --recursive tests/released src/backend/cuda/machine_code.txt examples/c/*.c tests/engine/*.[ch] "$stage"
cp benches/*.txt "$stage/benches"
cp "$(cc -print-file-name=libgomp.so.1)" "$stage/lib"
# The binaries share most of their bytes, which one archive with a large dictionary stores once.
tar -C "$stage" -c . | xz --lzma2=preset=1,dict=64MiB >dist/programs.tar.xz

# oneDNN is slow to compress and seldom changes.
onednn=${QFUSE_ONEDNN:-${XDG_CACHE_HOME:-$HOME/.cache}/qfuse/onednn-2023.2.0/lib/libdnnl.so.3}
[ -f "$onednn" ] || { echo "there is no oneDNN to pack; set QFUSE_ONEDNN to its libdnnl.so.3" >&2; exit 2; }
checksum=$(cksum <"$onednn")
if [ "$checksum" != "$(cat dist/libdnnl.cksum 2>/dev/null)" ] || [ ! -f dist/libdnnl.so.3.xz ]; then
    xz -3 --threads=0 <"$onednn" >dist/libdnnl.so.3.xz
    echo "$checksum" >dist/libdnnl.cksum
fi

install scripts/packed_run.sh dist/run
du -sh dist
