#!/usr/bin/env bash
# Installs the command outside the checkout, from `cargo package`'s output and from a git URL, and runs each demo.
# The git URL gives the last commit.
set -euo pipefail
cd "$(dirname "$0")/.."

checkout=$PWD
elsewhere=$(mktemp -d)
trap 'rm -rf "$elsewhere"' EXIT
# Only the crate itself is compiled again.
CARGO_TARGET_DIR=$(realpath --canonicalize-missing "${CARGO_TARGET_DIR:-target}")
export CARGO_TARGET_DIR

library_dependencies=$(cargo tree --locked --no-default-features --edges normal --prefix none)
if grep -E '^(clap|indicatif|npyz|zip) ' <<<"$library_dependencies"; then
    echo "a library user gets the command line's dependencies" >&2
    exit 1
fi

rm -f "$CARGO_TARGET_DIR"/package/qfuse-*.crate
cargo package --locked --no-verify --allow-dirty
# A package's files are dated long ago, which would let cargo keep an earlier build.
tar --touch -C "$elsewhere" -xf "$CARGO_TARGET_DIR"/package/qfuse-*.crate

cd "$elsewhere"
install_and_run() {
    CARGO_INCREMENTAL=0 cargo install --locked --debug --force --root installed "$@"
    installed/bin/qfuse demo
}
install_and_run --path qfuse-*/
install_and_run --git "file://$checkout"
