//! Each command on good input.

use serde_json::{Value, json};

use crate::support::Folder;

const LAYER: &str = "conv mb2ic16oc16ih8oh8kh3ph1 s8:s8 add+relu";

fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap_or_else(|| panic!("{list} is no list"))
}

fn is_positive(number: &Value) -> bool {
    number.as_f64().is_some_and(|number| number > 0.0)
}

/// The stored logits are ONNX Runtime's, with its optimisations off.
fn digits_run_and_verify(device: &str) {
    let folder = Folder::new();
    let (shape, expected) = folder.array::<f32>("held_out.npz", "logits");
    for mode in ["", "--no-fuse"] {
        folder.text(&format!(
            "run digits.onnx --inputs held_out.npz --outputs out.npz --device {device} {mode}"
        ));
        let (found_shape, found) = folder.array::<f32>("out.npz", "logits");
        let error: f32 = found.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
        let relative = (error / expected.iter().map(|b| b * b).sum::<f32>()).sqrt();
        assert_eq!(found_shape, shape);
        assert!(relative < 0.01, "{mode}: the logits are {relative} from ONNX Runtime's");
    }
    for mode in ["", "--no-fuse", "--float bf16", "--no-fuse --float f16"] {
        let report = folder.json(&format!("verify digits.onnx --dim batch=3 --device {device} {mode}"));
        assert_eq!((&report["ok"], &report["mismatches"]), (&json!(true), &json!([])));
        let plan = folder.json(&format!("explain digits.onnx --dim batch=3 --device {device} {mode}"));
        assert_eq!(report["checked"], plan["steps"].as_array().unwrap().len());
    }
}

#[test]
fn digits_on_cpu() {
    digits_run_and_verify("cpu");
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn digits_on_cuda() {
    digits_run_and_verify("cuda");
}

#[test]
fn devices_lists_every_kind() {
    let report = Folder::new().json("devices");
    let mut devices = items(&report["devices"]).to_vec();
    devices.retain(|device| !device["name"].to_string().contains("vulkan:"));
    let names: Vec<_> = devices.iter().map(|device| &device["name"]).collect();
    assert_eq!(names, ["cuda", "intel", "vulkan", "cpu", "reference"]);
    for device in &devices {
        assert!(device[if device["available"] == true { "description" } else { "reason" }].is_string());
    }
    assert_eq!(devices[4]["available"], true);
}

#[test]
fn explain_lists_the_kernels() {
    let folder = Folder::new();
    let report = folder.json("explain digits.onnx --dim batch=4 --device cpu");
    let steps = items(&report["steps"]);
    let has_add = |step: &&Value| items(&step["post_ops"]).contains(&json!("add"));
    // The model has a quantize, 8 convolutions with 3 residuals, 2 poolings and a linear layer.
    assert_eq!(steps.len(), 12);
    assert_eq!(steps.iter().filter(has_add).map(|step| &step["op"]).collect::<Vec<_>>(), ["conv"; 3]);
    assert!(steps.iter().all(|step| step["impl"].is_string() && step["op"] != "reorder"));
    assert!(
        items(&report["declined"]).iter().all(|each| each["node"].is_string() && each["reason"].is_string())
    );
    assert_eq!(report["memory"]["inputs_and_outputs"], 4 * (64 + 10) * 4);

    let unfused = folder.json("explain digits.onnx --no-fuse --device cpu");
    let products = items(&unfused["steps"]).iter().filter(|step| step["op"] == "conv");
    assert_eq!(
        products.map(|step| (&step["type"], &step["post_ops"])).collect::<Vec<_>>(),
        [(&json!("f32"), &json!([])); 8]
    );
    assert!(folder.text("explain digits.onnx --device cpu").contains("in 12 steps"));
    let dot = folder.text("explain digits.onnx --dot --device cpu");
    assert!(dot.starts_with("digraph") && dot.contains("before") && dot.contains("after"));
}

#[test]
fn bench_times_a_model_and_its_steps() {
    let report = Folder::new().json("bench digits.onnx --device cpu");
    assert!(is_positive(&report["fused_us"]) && is_positive(&report["unfused_us"]));
    let steps = items(&report["steps"]);
    assert!(steps.iter().all(|step| is_positive(&step["us"]) && step["config"]["template"].is_string()));
    approx::assert_relative_eq!(
        steps.iter().filter_map(|step| step["share"].as_f64()).sum::<f64>(),
        1.0,
        epsilon = 1e-9
    );
}

#[test]
fn bench_times_a_problem_and_its_configurations() {
    let folder = Folder::new();
    let report = folder.json(&format!("bench '{LAYER}' --all-configs --device cpu"));
    assert!(is_positive(&report["unfused_us"]) && is_positive(&report["configs"][0]["us"]));
    assert!(items(&report["configs"]).is_sorted_by_key(|config| config["us"].as_f64()));
    let nanoseconds = 1e3 * report["fused_us"].as_f64().unwrap();
    let total = |rate: &str| (report[rate].as_f64().unwrap() * nanoseconds).round() as usize;
    let (activation, weights) = (2 * 16 * 8 * 8, 16 * 16 * 3 * 3);
    assert_eq!(total("gflop_per_s"), 2 * activation * 16 * 3 * 3);
    assert_eq!(total("gb_per_s"), 3 * activation + weights + 2 * 16 * 4);
    assert_eq!(folder.json(&format!("bench '{LAYER}' --no-unfused --device cpu"))["unfused_us"], Value::Null);
}

#[test]
fn a_file_of_problems_gives_a_line_for_each_and_outlives_a_bad_one() {
    let folder = Folder::new();
    folder.write("layers.txt", format!("# Layers\r\n\r\nlinear 2x3:5x4 s8\r\n{LAYER}  # a residual\r\n"));
    let output =
        folder.command("bench @layers.txt 'silu_and_mul 4x64 bf16' --json --device cpu").output().unwrap();
    let lines: Vec<Value> =
        serde_json::Deserializer::from_slice(&output.stdout).into_iter().flatten().collect();
    assert_eq!((output.status.code(), lines.len()), (Some(2), 3));
    assert!(lines[0]["error"].is_string());
    assert_eq!(lines[1]["problem"], LAYER);
    assert!(is_positive(&lines[1]["fused_us"]) && is_positive(&lines[2]["unfused_us"]));
}

/// The baseline computes what the fused kernel does, whatever its chain reads.
fn problems_verify(device: &str) {
    let folder = Folder::new();
    let problems = [
        LAYER,
        "linear 5x40:40x24 u8:bf16 gelu",
        "linear 5x40:40x24 s8:f32 sum+relu",
        "silu_and_mul 4x64 bf16",
    ];
    // On a GPU a product has hundreds of configurations to compile, unless they are narrowed.
    let narrowed =
        if device == "cuda" { "--all-configs --knob stages=3 --knob tile_m=64" } else { "--all-configs" };
    let (products, gate) = problems.split_at(3);
    for (mode, problems) in
        [("", &problems[..]), ("--no-fuse", &problems), (narrowed, products), ("--all-configs", gate)]
    {
        folder.write("problems.txt", problems.join("\n"));
        let text = folder.text(&format!("verify @problems.txt --device {device} {mode}"));
        assert_eq!(text.matches(": ok (").count(), problems.len(), "{text}");
    }
}

#[test]
fn problems_on_reference_and_cpu() {
    problems_verify("reference");
    problems_verify("cpu");
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn problems_on_cuda() {
    problems_verify("cuda");
}

#[test]
fn demo_needs_no_file_and_no_gpu() {
    let report = Folder::new().json("demo --device cpu");
    let share = |name: &str| report[name].as_f64().unwrap() / report["images"].as_f64().unwrap();
    assert!(share("right") > 0.95 && share("same_as_onnx_runtime") > 0.99, "{report}");
    for timed in [&report["network"], &report["layer"]] {
        assert!(is_positive(&timed["fused_us"]) && is_positive(&timed["unfused_us"]));
    }
}

#[test]
fn the_commands_say_how_much_runs_in_integers() {
    let folder = Folder::new();
    assert!(folder.text("explain digits.onnx").starts_with("100% of the arithmetic runs in integers"));
    assert_eq!(folder.json("explain digits.onnx")["integer_share"], 1.0);
    folder.write("float.onnx", crate::support::one_node_model("Relu", "relu", crate::support::FLOAT));
    for (model, is_float) in [("digits.onnx", false), ("float.onnx", true)] {
        let notes = folder.command(&format!("run {model} --outputs out.npz")).output().unwrap().stderr;
        assert_eq!(
            String::from_utf8(notes).unwrap().contains("nothing in this model is quantized"),
            is_float
        );
    }
}
