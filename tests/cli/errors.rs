//! Bad input gives exit 2, and one message that names the cause.

use std::process::Stdio;

use crate::support::{DIGITS, FLOAT, Folder, assert_refusal, one_node_model};

#[test]
fn a_missing_driver_or_library() {
    let folder = Folder::new();
    let mut without_gpu = folder.command("explain digits.onnx --device cuda");
    assert_refusal(without_gpu.env("CUDA_VISIBLE_DEVICES", ""), &["device cuda"]);
    let mut without_onednn = folder.command("explain digits.onnx --device cpu");
    assert_refusal(
        without_onednn.env("QFUSE_ONEDNN", "absent/libdnnl.so.3"),
        &["device cpu", "absent/libdnnl.so.3"],
    );
}

#[test]
fn auto_says_why_it_passed_over_a_gpu() {
    let output =
        Folder::new().command("explain digits.onnx").env("CUDA_VISIBLE_DEVICES", "").output().unwrap();
    assert!(output.status.success());
    assert!(String::from_utf8(output.stderr).unwrap().contains("passed over device cuda: "));
}

#[test]
fn a_bad_problem_among_several_is_named() {
    let line = "verify --device reference 'relu 8 s8' 'relu 9 s8 dst.scale=0'";
    let output = Folder::new().command(line).output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8(output.stderr).unwrap().contains("relu 9 s8 dst.scale=0: "));
}

#[test]
fn files_that_are_no_usable_model() {
    let folder = Folder::new();
    folder.write("cut.onnx", &DIGITS[..DIGITS.len() / 2]);
    folder.write("odd.onnx", one_node_model("Frobnicate", "odd", FLOAT));
    folder.write("lfs.onnx", "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n");
    let causes = [("cut", "cut off"), ("odd", "Frobnicate"), ("lfs", "LFS"), ("absent", "No such file")];
    for (name, cause) in causes {
        for command in ["run --outputs out.npz", "explain", "verify", "bench"] {
            folder.refuses(&format!("{command} {name}.onnx"), &[&format!("{name}.onnx"), cause]);
        }
    }
    assert!(!folder.path("out.npz").exists());
}

#[test]
fn wrong_arguments() {
    let folder = Folder::new();
    let cases: [(&str, &[&str]); 13] = [
        ("explain digits.onnx --dim batch", &["--dim", "batch=8"]),
        ("explain digits.onnx --dim width=3", &["width", "f32[batch, 1, 8, 8]"]),
        ("explain digits.onnx --dim batch=99999999999999999", &["limit"]),
        ("explain digits.onnx --inputs held_out.npz --dim batch=2", &["batch"]),
        ("explain digits.onnx --float s8", &["--float", "bf16"]),
        ("explain digits.onnx --knob stages=4..2", &["--knob"]),
        ("explain digits.onnx --knob warp_speed=9", &["warp_speed"]),
        ("explain digits.onnx --template nonesuch", &["nonesuch"]),
        ("bench digits.onnx --all-configs", &["--all-configs", "problem"]),
        ("bench 'linear 2x3:3x4 s8' --dim batch=2", &["--dim", "model"]),
        ("bench 'linear 2x3:5x4 s8'", &["2x3:5x4"]),
        ("verify 'convolve mb1 s8'", &["convolve"]),
        ("verify @absent.txt", &["absent.txt"]),
    ];
    for (line, causes) in cases {
        folder.refuses(&format!("{line} --device reference"), causes);
    }
    folder.refuses("demo --device tpu", &["tpu", "cuda"]);
}

#[test]
fn a_closed_pipe_is_no_failure() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let folder = Folder::new();
    let mut command = folder.command("explain digits.onnx --device reference");
    let status = command.stdout(writer.try_clone().unwrap()).stderr(Stdio::from(writer)).status().unwrap();
    assert_eq!(status.code(), Some(0));
}

#[test]
fn names_from_a_model_stay_text() {
    let (folder, name) = (Folder::new(), "a\u{1b}[2J\nb\"\u{9b}");
    folder.write("model.onnx", one_node_model("Relu", name, FLOAT));
    for format in ["", "--dot", "--json"] {
        let text = folder.text(&format!("explain model.onnx --device reference {format}"));
        assert!(
            text.contains("[2J") && !text.contains(['\u{1b}', '\u{9b}']) && !text.contains("\nb"),
            "{text}"
        );
    }
    assert_eq!(folder.json("explain model.onnx --device reference")["steps"][0]["node"], name);
}
