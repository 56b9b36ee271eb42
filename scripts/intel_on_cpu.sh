#!/usr/bin/env bash
# Runs a command with the intel device on the CPU engine of Intel's SYCL build of oneDNN, which has the same kind of
# memory and streams as its GPU engine. The first call has pip put that build, 2 GB, into FOLDER.
#
#     scripts/intel_on_cpu.sh FOLDER cargo test --test conformance intel -- --ignored
set -euo pipefail

folder=$(realpath -m "${1:?usage: $0 FOLDER COMMAND...}")
shift
if [[ ! -e $folder/lib/libdnnl.so.3 ]]; then
    DEB_PYTHON_INSTALL_LAYOUT=deb python3 -m pip install --quiet --ignore-installed --prefix "$folder" onednn==2026.1.0
fi

export QFUSE_ONEDNN=$folder/lib/libdnnl.so.3
export QFUSE_INTEL_ENGINE=cpu
export OCL_ICD_FILENAMES=$folder/lib/libintelocl.so
export LD_LIBRARY_PATH=$folder/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
exec "$@"
