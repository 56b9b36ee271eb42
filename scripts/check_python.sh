#!/usr/bin/env bash
# Builds an unoptimized wheel, installs it into the virtual environment $1, and runs the Python tests on it.
set -euo pipefail
cd "$(dirname "$0")/.."

venv=${1:?usage: scripts/check_python.sh VENV}
wheels=$(mktemp -d)
trap 'rm -rf "$wheels"' EXIT
install() { "$venv/bin/pip" install --quiet --disable-pip-version-check --no-compile "$@"; }

[ -x "$venv/bin/pip" ] || python3 -m venv "$venv"
install -r python/tests/requirements.txt
"$venv/bin/maturin" build --locked --profile dev --compression-method stored --out "$wheels"
# The first call replaces an earlier build of the same version, and the second adds the dependencies.
install --force-reinstall --no-deps "$wheels"/qfuse-*.whl
install "$wheels"/qfuse-*.whl
"$venv/bin/qfuse" devices
"$venv/bin/pytest" --quiet
