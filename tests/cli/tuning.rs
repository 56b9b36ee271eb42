//! `qfuse tune`, for real on the processor.

use std::fs;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::support::Folder;

const LAYER: &str = "linear 4x32:32x8 s8:s8 add+relu";

fn read_json(path: &std::path::Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// Changes the cache's entries, since no test can know which of two real times is the less.
fn edit_cache(folder: &Folder, edit: impl Fn(&Value, &mut Value)) {
    for file in fs::read_dir(folder.path("cache/tuning")).unwrap().map(|file| file.unwrap().path()) {
        let mut entry = read_json(&file);
        edit(&entry["key"].clone(), &mut entry["result"]);
        fs::write(file, entry.to_string()).unwrap();
    }
}

#[test]
fn a_problem_is_tuned_once_and_bench_uses_the_winner() {
    let (folder, tune) = (Folder::new(), format!("tune '{LAYER}' --device cpu --budget 600"));
    let first = folder.json(&tune);
    let [fused, unfused] = [0, 1].map(|at| &first["candidates"][at]);
    assert_eq!(
        (&fused["fused"], &unfused["fused"], &fused["batch"]),
        (&json!(true), &json!(false), &json!(4))
    );
    let total_us = fused["us"].as_f64().unwrap() + fused["transfer_us"].as_f64().unwrap();
    approx::assert_relative_eq!(
        fused["samples_per_s"].as_f64().unwrap(),
        4e6 / total_us,
        max_relative = 1e-9
    );
    let trials = fused["steps"][0]["trials"].as_array().unwrap();
    assert!(trials.len() >= 2 && trials.iter().all(|trial| trial["checked"] == true), "{trials:?}");

    let second = folder.json(&tune);
    assert!(first["measured"] != 0 && second["measured"] == 0);
    assert_eq!(second["candidates"][0]["steps"][0]["config"], fused["steps"][0]["config"]);
    assert!(folder.text(&tune).contains("samples/s (from the cache)"));

    edit_cache(&folder, |key, result| {
        if key["kind"] == "problem" {
            result["winner"]["template"] = "staged".into();
        }
    });
    let template =
        |more| folder.json(&format!("bench '{LAYER}' --device cpu {more}"))["config"]["template"].clone();
    assert_eq!([template(""), template("--untuned")], ["staged", "fused"]);
}

#[test]
fn a_model_is_tuned_for_each_batch_size_and_its_schedule_replays() {
    let folder = Folder::new();
    let report =
        folder.json("tune digits.onnx --device cpu --batch 1,2 --budget 0 --dump dump --plot plot.svg");
    let candidates = report["candidates"].as_array().unwrap();
    assert_eq!(Vec::from_iter(candidates.iter().map(|each| &each["batch"])), [1, 1, 2, 2]);
    let selected = &candidates[report["selected"].as_u64().unwrap() as usize];
    assert!(fs::read_to_string(folder.path("plot.svg")).unwrap().contains("<circle"));
    folder.text("verify @dump/problems.txt --device cpu");

    let mut schedule = read_json(&folder.path("dump/schedule.json"));
    assert_eq!((&schedule["device"], &schedule["fused"]), (&json!("cpu"), &selected["fused"]));
    let steps = schedule["steps"].as_array_mut().unwrap();
    let conv = steps.iter_mut().find(|step| step["problem"].as_str().unwrap().starts_with("conv")).unwrap();
    conv["config"]["template"] = "single".into();
    folder.write("edited.json", schedule.to_string());
    let replayed =
        folder.json(&format!("explain digits.onnx --dim batch={} --schedule edited.json", selected["batch"]));
    let singles =
        replayed["steps"].as_array().unwrap().iter().filter(|step| step["config"]["template"] == "single");
    assert_eq!(singles.count(), 1);

    folder.refuses("explain digits.onnx --dim batch=3 --schedule edited.json", &["the schedule has no step"]);
    folder.refuses(
        "explain digits.onnx --device reference --schedule edited.json",
        &["edited.json", "for cpu"],
    );
}

#[test]
fn auto_follows_the_selection() {
    let folder = Folder::new();
    let steps = |more| folder.json(&format!("explain digits.onnx {more}"))["steps"].as_array().unwrap().len();
    let (fused, unfused) = (steps(""), steps("--no-fuse"));
    folder.text("tune digits.onnx --budget 0");
    edit_cache(&folder, |key, result| {
        if key["subject"].as_str().unwrap().contains("unfused") {
            (result["budget_s"], result["us"], result["transfer_us"]) = (json!(1), json!(0.001), json!(0));
        }
    });
    assert_eq!([steps(""), steps("--untuned"), steps("--device cpu")], [unfused, fused, fused]);
}

#[test]
fn processes_that_share_a_cache_lose_nothing() {
    let folder = Folder::new();
    // With a second candidate, the stored times could come from two processes, and together call for another search.
    let tune =
        |own: usize| format!("tune 'relu 8 f32' 'relu {own} f32' --device cpu --no-fuse --budget 0 --json");
    let start = |own| folder.command(&tune(own)).stdout(Stdio::null()).spawn().unwrap();
    for mut process in [1, 2, 3].map(start) {
        assert!(process.wait().unwrap().success());
    }
    for own in 1..=3 {
        assert_eq!(folder.text(&tune(own)).matches("\"measured\":0,").count(), 2);
    }
}

#[test]
fn batch_sizes_apply_to_problems() {
    let folder = Folder::new();
    for (problem, resized) in [
        ("linear 1x8:8x4 s8:f32", "linear 12x8:8x4"),
        ("conv g2mb1ic2oc2ih3kh1 s8:f32", "conv g2mb12ic2"),
        ("linear 3x4:4x6 s8 silu_and_mul", "linear 12x4:4x"),
        ("linear 2x3x4:2x4x5 s8", "linear 12x3x4:12x4x5"),
        ("reduce 3x4:3x1 f32", "reduce 12x4:12x1"),
    ] {
        let report = folder.json(&format!("tune '{problem}' --batch 12 --device reference"));
        let tuned = report["candidates"][0]["steps"][0]["problem"].as_str().unwrap();
        assert!(tuned.starts_with(resized), "{tuned}");
    }
}

#[test]
fn bad_requests_are_refused() {
    let folder = Folder::new();
    folder.write("future.json", r#"{"format": 7}"#);
    folder.write("cut.json", r#"{"format": 1, "device": "#);
    for (arguments, cause) in [
        ("tune 'relu 8 f32' --device cpu --knob tile_q=4", "tile_q"),
        ("tune digits.onnx --device cpu --knob tile_q=4", "tile_q"),
        ("tune 'relu 8 f32' --budget=-1", "seconds"),
        ("tune 'relu 8 f32' --batch 0", "--batch"),
        ("tune 'relu 8 f32' 'relu 9 f32' --dump dump", "one model or problem"),
        ("bench 'relu 8 f32' --schedule future.json", "format 7"),
        ("bench 'relu 8 f32' --schedule cut.json", "cut.json"),
        ("bench 'relu 8 f32' --schedule missing.json", "missing.json"),
    ] {
        folder.refuses(arguments, &[cause]);
    }
}
