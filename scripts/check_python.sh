#!/usr/bin/env bash
# Builds an unoptimized wheel, installs it into the Python environment $1, and runs the Python tests on it.
# The environment is made if it is missing. One that already has PyTorch saves gigabytes of downloads.
set -euo pipefail
cd "$(dirname "$0")/.."

environment=${1:?usage: scripts/check_python.sh ENVIRONMENT}
wheels=$(mktemp -d)
trap 'rm -rf "$wheels"' EXIT
install() { "$environment/bin/pip" install --quiet --disable-pip-version-check --no-compile "$@"; }

[ -x "$environment/bin/pip" ] || python3 -m venv "$environment"
install -r python/tests/requirements.txt
"$environment/bin/maturin" build --locked --profile dev --compression-method stored --out "$wheels"
# The first call replaces an earlier build of the same version, and the second adds the dependencies.
install --force-reinstall --no-deps "$wheels"/qfuse-*.whl
install "$wheels"/qfuse-*.whl
"$environment/bin/qfuse" devices
"$environment/bin/pytest" --quiet
