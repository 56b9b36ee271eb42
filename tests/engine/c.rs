//! C programs, built against an installation and run.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use qfuse::DeviceKind;
use tempfile::TempDir;

use crate::support::{c_compiler, output};

const CLIENT: (&str, &str) = ("examples/c/client.c", "0 of 2048 values differ");
const CONTRACT: (&str, &str) = ("tests/engine/contract.c", "the contract holds");
const OPERATORS: (&str, &str) = ("tests/engine/operators.c", "each op computes what it names");
const SESSION: (&str, &str) = ("tests/engine/session.c", "the session takes any shape");

/// Where qfuse is installed. `QFUSE_PREFIX` names an installation, for a machine without Rust.
static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| {
    env::var_os("QFUSE_PREFIX").map(PathBuf::from).unwrap_or_else(|| {
        let prefix = Path::new(env!("CARGO_TARGET_TMPDIR")).join("prefix");
        let profile = if cfg!(debug_assertions) { "dev" } else { "release" };
        output(Command::new("scripts/install.sh").arg(&prefix).args(["--profile", profile]));
        prefix
    })
});

fn compiler() -> cc::Build {
    let mut build = c_compiler();
    build.flag("-pedantic").include(PREFIX.join("include"));
    build
}

/// Builds a program, runs it under `wrapper`, and expects its verdict.
fn build_and_run((source, verdict): (&str, &str), wrapper: &[&str], kind: DeviceKind) {
    let (folder, libraries) = (TempDir::new().unwrap(), PREFIX.join("lib"));
    let (program, mut compile) =
        (folder.path().join("program"), compiler().std("c11").get_compiler().to_command());
    output(
        compile
            .arg(source)
            .arg("-L")
            .arg(&libraries)
            .args(["-lqfuse", "-lm", "-pthread", "-o"])
            .arg(&program),
    );
    let search = [libraries].into_iter().chain(env::var_os("LD_LIBRARY_PATH").map(PathBuf::from));
    let search = search.map(|path| path.display().to_string()).collect::<Vec<_>>().join(":");
    let printed = output(
        Command::new("env")
            .args(wrapper)
            .arg(program)
            .arg(kind.name())
            .env("LD_LIBRARY_PATH", search)
            .env("QFUSE_CACHE_DIR", folder.path()),
    );
    assert!(printed.contains(verdict), "{printed}");
}

on_devices!(the_client_agrees_with_plain_loops: reference, cpu, cuda, intel);
fn the_client_agrees_with_plain_loops(kind: DeviceKind) {
    build_and_run(CLIENT, &[], kind);
}

on_devices!(the_contract_holds: reference, cpu, cuda, intel);
fn the_contract_holds(kind: DeviceKind) {
    build_and_run(CONTRACT, &[], kind);
}

on_devices!(each_op_computes_what_it_names: reference, cpu, cuda, intel);
fn each_op_computes_what_it_names(kind: DeviceKind) {
    build_and_run(OPERATORS, &[], kind);
}

on_devices!(a_session_takes_any_shape: reference, cpu, cuda, intel);
fn a_session_takes_any_shape(kind: DeviceKind) {
    build_and_run(SESSION, &[], kind);
}

#[test]
fn the_header_is_also_cpp() {
    let mut compile = compiler().cpp(true).get_compiler().to_command();
    output(compile.args(["-fsyntax-only", "-xc++"]).arg(PREFIX.join("include/qfuse.h")));
}

#[test]
#[ignore = "needs valgrind"]
fn valgrind_finds_nothing() {
    // Thread pools last as long as the process, and their memory counts as possibly lost.
    let valgrind =
        ["valgrind", "--error-exitcode=1", "--leak-check=full", "--errors-for-leak-kinds=definite,indirect"];
    for (program, kind) in [
        (CLIENT, DeviceKind::Reference),
        (CLIENT, DeviceKind::Cpu),
        (CONTRACT, DeviceKind::Reference),
        (OPERATORS, DeviceKind::Reference),
    ] {
        build_and_run(program, &valgrind, kind);
    }
    // valgrind follows the unused bytes of oneDNN's own post-op entries into its generated matmul, and so takes the scores
    // for undefined. They are the same whatever the heap holds, which the second run checks.
    build_and_run(SESSION, &[&valgrind[..], &["--undef-value-errors=no"]].concat(), DeviceKind::Cpu);
    build_and_run(SESSION, &["env", "MALLOC_PERTURB_=85"], DeviceKind::Cpu);
}

#[test]
#[ignore = "needs cmake and pkg-config"]
fn cmake_and_pkg_config_find_the_installation() {
    let folder = TempDir::new().unwrap();
    let search = format!("-DCMAKE_PREFIX_PATH={}", PREFIX.display());
    output(Command::new("cmake").args(["-S", "examples/c", &search, "-B"]).arg(folder.path()));
    output(Command::new("cmake").arg("--build").arg(folder.path()));

    let mut pkg_config = Command::new("pkg-config");
    let flags = output(
        pkg_config.args(["--cflags", "--libs", "qfuse"]).env("PKG_CONFIG_PATH", PREFIX.join("lib/pkgconfig")),
    );
    let mut compile = Command::new("cc");
    output(
        compile
            .arg(CLIENT.0)
            .args(flags.split_whitespace())
            .args(["-lm", "-o"])
            .arg(folder.path().join("found")),
    );

    for program in ["client", "static_client", "found"] {
        let mut run = Command::new(folder.path().join(program));
        assert!(output(run.arg("reference").env("LD_LIBRARY_PATH", PREFIX.join("lib"))).contains(CLIENT.1));
    }
}
