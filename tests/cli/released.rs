//! Schedules and tuning results that version 0.1.0 wrote still apply. CUDA's are tested beside its back end.
#![cfg(target_arch = "x86_64")]

use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::support::Folder;

/// Runs a command as on the machine that wrote the files: one thread, AVX2, and oneDNN 3.2.0 as `./libdnnl.so.3`.
fn as_released(line: &str) -> Value {
    let (folder, released) = (Folder::new(), Path::new("tests/released"));
    fs::create_dir_all(folder.path("cache/tuning")).unwrap();
    for entry in fs::read_dir(released.join("cpu/tuning")).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), folder.path("cache/tuning").join(entry.file_name())).unwrap();
    }
    for file in ["dynamic.onnx", "cpu/digits.json", "cpu/dynamic.json"].map(|name| released.join(name)) {
        fs::copy(&file, folder.path("").join(file.file_name().unwrap())).unwrap();
    }
    let devices = folder.text("devices");
    let (_, library) =
        devices.lines().find(|line| line.starts_with("cpu")).unwrap().split_once("oneDNN 3.2.0 (").unwrap();
    std::os::unix::fs::symlink(library.trim_end_matches(')'), folder.path("libdnnl.so.3")).unwrap();

    let mut command = folder.command(&format!("{line} --device cpu --json"));
    command.envs([
        ("QFUSE_ONEDNN", "./libdnnl.so.3"),
        ("OMP_NUM_THREADS", "1"),
        ("ONEDNN_MAX_CPU_ISA", "AVX2"),
    ]);
    let output = command.output().unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn still_applies(model: &str) {
    assert_eq!(
        as_released(&format!("verify {model}.onnx --dim batch=2 --schedule {model}.json"))["ok"],
        true
    );
    let report = as_released(&format!("tune {model}.onnx --batch 2 --budget 0"));
    assert_eq!(report["measured"], 0);
    for step in report["candidates"][0]["steps"].as_array().unwrap() {
        assert_ne!(step["trials"], serde_json::json!([]), "{step}");
    }
}

#[test]
fn a_statically_quantized_model() {
    still_applies("digits");
}

#[test]
fn a_dynamically_quantized_model() {
    still_applies("dynamic");
}

#[test]
fn a_problem() {
    let config =
        |more| as_released(&format!("bench 'linear 4x32:32x8 s8:s8 add+relu' {more}"))["config"].clone();
    assert_eq!(config("")["template"], "split");
    assert_ne!(config("--untuned")["template"], "split");
}
