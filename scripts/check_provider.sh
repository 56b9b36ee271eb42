#!/usr/bin/env bash
# Tests the execution provider on the oldest supported ONNX Runtime, from Python, C++ and C, and runs ONNX's node tests
# on that release and on the environment's. scripts/check_python.sh must have installed qfuse into the environment $1.
# $ONNXRUNTIME_INCLUDE is the folder of the runtime's headers.
set -euo pipefail
cd "$(dirname "$0")/.."

environment=${1:?usage: scripts/check_provider.sh ENVIRONMENT}
version=$(sed -n 's/.*"onnxruntime>=\(.*\)".*/\1/p' pyproject.toml)
oldest=$environment/share/onnxruntime-$version
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

[ -d "$oldest" ] ||
    "$environment/bin/pip" install --quiet --disable-pip-version-check --no-deps --target "$oldest" "onnxruntime==$version"
PYTHONPATH=$oldest "$environment/bin/pytest" --quiet python/tests/test_provider.py
PYTHONPATH=$oldest "$environment/bin/python" scripts/provider_node_tests.py
"$environment/bin/python" scripts/provider_node_tests.py

scripts/install.sh "$work" --locked --profile dev
ln --symbolic "$oldest/onnxruntime/capi/libonnxruntime.so.$version" "$work/lib/libonnxruntime.so.1"
c++ -std=c++17 -isystem "$ONNXRUNTIME_INCLUDE" examples/onnxruntime.cpp -L "$work/lib" -Wl,-rpath,"$work/lib" \
    -l:libonnxruntime.so.1 -o "$work/client"
"$work/client" "$work/lib/libqfuse.so" cpu | grep 'the digit is 1'
cc -isystem "$ONNXRUNTIME_INCLUDE" tests/engine/provider_devices.c -L "$work/lib" -Wl,-rpath,"$work/lib" \
    -lqfuse -l:libonnxruntime.so.1 -o "$work/devices"
"$work/devices"
