//! What the commands write, and what they refuse to write over.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Stdio;

use crate::support::{DIGITS, FLOAT, Folder, field, model_of, npy, one_node_model, value_info};

const RUN: &str = "run digits.onnx --device reference --outputs";
const TUNE: &str = "tune 'relu 8 f32' --device reference --budget 0";

/// Each way to write a file, and the file that it writes.
fn writers() -> [(String, &'static str); 4] {
    [
        (format!("{RUN} out.npz"), "out.npz"),
        (format!("{TUNE} --plot plot.svg"), "plot.svg"),
        (format!("{TUNE} --dump ."), "schedule.json"),
        (format!("{TUNE} --dump ."), "problems.txt"),
    ]
}

/// A model that adds `x` to three floats from the file `weights.bin`.
fn with_external_data() -> Vec<u8> {
    let location = field(13, &[field(1, b"location"), field(2, b"weights.bin")].concat());
    let weights = [vec![1 << 3, 3, 2 << 3, FLOAT, 14 << 3, 1], field(8, b"w"), location].concat();
    let node = [field(1, b"x"), field(1, b"w"), field(2, b"y"), field(4, b"Add")].concat();
    model_of(&[
        field(1, &node),
        field(5, &weights),
        field(11, &value_info("x", FLOAT)),
        field(12, &value_info("y", FLOAT)),
    ])
}

fn with_output_name(name: &str) -> Vec<u8> {
    let node = [field(1, b"x"), field(2, name.as_bytes()), field(4, b"Relu")].concat();
    model_of(&[field(1, &node), field(11, &value_info("x", FLOAT)), field(12, &value_info(name, FLOAT))])
}

#[test]
fn nothing_that_a_command_reads_is_replaced() {
    let folder = Folder::new();
    folder.write("external.onnx", with_external_data());
    folder.write("weights.bin", [0; 12]);
    folder.text("tune external.onnx --device reference --budget 0 --dump .");
    folder.write("problems.txt", "relu 8 f32");
    symlink("digits.onnx", folder.path("soft.npz")).unwrap();
    fs::hard_link(folder.path("digits.onnx"), folder.path("hard.npz")).unwrap();
    for (line, read) in [
        ("run digits.onnx --outputs ./digits.onnx", "digits.onnx"),
        ("run digits.onnx --outputs soft.npz", "digits.onnx"),
        ("run digits.onnx --outputs hard.npz", "digits.onnx"),
        ("run digits.onnx --inputs held_out.npz --outputs held_out.npz", "held_out.npz"),
        ("run external.onnx --outputs weights.bin", "weights.bin"),
        ("run external.onnx --schedule schedule.json --outputs schedule.json", "schedule.json"),
        ("tune digits.onnx --plot digits.onnx", "digits.onnx"),
        ("tune external.onnx --plot weights.bin", "weights.bin"),
        ("tune @problems.txt --dump .", "problems.txt"),
    ] {
        let before = fs::read(folder.path(read)).unwrap();
        folder.refuses(&format!("{line} --device reference"), &[read, "which the command reads"]);
        assert_eq!(fs::read(folder.path(read)).unwrap(), before, "{line}");
    }
}

#[test]
fn a_read_only_file_is_not_replaced() {
    for (line, file) in writers() {
        let folder = Folder::new();
        folder.write(file, "precious");
        fs::set_permissions(folder.path(file), Permissions::from_mode(0o444)).unwrap();
        folder.refuses(&line, &[file, "read-only"]);
        assert_eq!(fs::read(folder.path(file)).unwrap(), b"precious");
    }
}

#[test]
fn a_link_is_written_through_even_if_its_target_is_new() {
    for (line, file) in writers() {
        let folder = Folder::new();
        fs::create_dir(folder.path("elsewhere")).unwrap();
        symlink("elsewhere/hop", folder.path(file)).unwrap();
        symlink("real", folder.path("elsewhere/hop")).unwrap();
        folder.text(&line);
        assert!(folder.path(file).is_symlink() && folder.path("elsewhere/real").is_file(), "{file}");
    }
    let folder = Folder::new();
    symlink("loop.npz", folder.path("loop.npz")).unwrap();
    folder.refuses(&format!("{RUN} loop.npz"), &["loop.npz", "symbolic links"]);
}

#[test]
fn standard_output_gets_the_file_alone() {
    let folder = Folder::new();
    folder.text(&format!("{RUN} plain.npz"));
    let expected = folder.array::<f32>("plain.npz", "logits");
    let is_archive_alone =
        |bytes: &[u8]| bytes.starts_with(b"PK") && bytes[bytes.len() - 22..].starts_with(b"PK\x05\x06");

    let piped = folder.command(&format!("{RUN} /dev/stdout --json")).output().unwrap();
    assert!(
        is_archive_alone(&piped.stdout) && String::from_utf8(piped.stderr).unwrap().contains("\"logits\"")
    );
    folder.write("piped.npz", piped.stdout);
    assert_eq!(folder.array::<f32>("piped.npz", "logits"), expected);

    // As `> both.npz 2>&1` does.
    let file = File::create(folder.path("both.npz")).unwrap();
    let mut command = folder.command(&format!("{RUN} /dev/stdout"));
    assert!(command.stdout(file.try_clone().unwrap()).stderr(file).status().unwrap().success());
    assert!(is_archive_alone(&fs::read(folder.path("both.npz")).unwrap()));

    let plot = folder.text(&format!("{TUNE} --plot /dev/stdout"));
    assert!(plot.starts_with("<svg") && plot.ends_with("</svg>\n"), "{plot}");
}

#[test]
fn a_full_disk_is_an_error() {
    Folder::new().refuses(&format!("{RUN} /dev/full"), &["/dev/full", "No space left"]);
}

#[test]
fn saving_needs_no_further_copy_of_a_result() {
    let folder = Folder::new();
    folder.write("model.onnx", one_node_model("Identity", "copy", FLOAT));
    // The command waits once the pipe is full, so this reads its memory in the middle of saving.
    let resident_bytes = |rows: usize| {
        let mut command =
            folder.command(&format!("run model.onnx --device cpu --dim rows={rows} --outputs /dev/stdout"));
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        std::io::Read::read_exact(child.stdout.as_mut().unwrap(), &mut [0; 1000]).unwrap();
        let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
        drop(child.stdout.take());
        assert!(child.wait().unwrap().success());
        let line = status.lines().find(|line| line.starts_with("RssAnon")).unwrap();
        1024 * line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap()
    };
    let rows = 3_000_000;
    let growth = resident_bytes(rows).saturating_sub(resident_bytes(100_000));
    assert!(growth < 12 * rows * 3 / 2, "{growth}");
}

#[test]
fn an_output_name_that_an_archive_cannot_hold_is_refused() {
    let (folder, line) = (Folder::new(), "run model.onnx --outputs out.npz --device reference");
    for (name, cause) in [("y".repeat(70_000), "70000 bytes"), ("a\0b".into(), "NUL")] {
        folder.write("model.onnx", with_output_name(&name));
        folder.refuses(line, &["model.onnx", cause]);
    }
    let longest = "y".repeat(65_531);
    folder.write("model.onnx", with_output_name(&longest));
    folder.text(line);
    assert_eq!(folder.array::<f32>("out.npz", &longest).0, [1, 3]);
}

#[test]
fn inputs_of_another_format_are_named() {
    let folder = Folder::new();
    folder.write("image.npy", npy("<f4", 'C', "(1, 1, 8, 8)", &[0; 256]));
    folder.refuses(&format!("{RUN} out.npz --inputs image.npy"), &["image.npy", "an .npy file", "np.savez"]);
    folder.write("model.npz", DIGITS);
    folder.refuses(&format!("{RUN} out.npz --inputs model.npz"), &["model.npz", "not an .npz file"]);
    folder.refuses(&format!("{RUN} out.npz --inputs /dev/zero"), &["/dev/zero", "not an .npz file"]);
}

#[test]
fn inputs_may_come_through_a_pipe() {
    let folder = Folder::new();
    let mut command = folder.command("explain digits.onnx --inputs /dev/stdin --device reference --json");
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(&fs::read(folder.path("held_out.npz")).unwrap()).unwrap();
    let piped: serde_json::Value = serde_json::from_slice(&child.wait_with_output().unwrap().stdout).unwrap();
    assert_eq!(piped, folder.json("explain digits.onnx --inputs held_out.npz --device reference"));
}

#[test]
fn text_files_as_editors_save_them() {
    let folder = Folder::new();
    folder.text(&format!("{TUNE} --dump ."));
    let schedule = fs::read_to_string(folder.path("schedule.json")).unwrap();
    let savers: [fn(&str) -> Vec<u8>; 4] = [
        |text| format!("\u{feff}{}", text.replace('\n', "\r\n")).into(),
        |text| text.replace('\n', "\r").into(),
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ];
    for save in savers {
        folder.write("saved.json", save(&schedule));
        folder.write("list.txt", save("# 1 µs\nrelu 8 f32\n"));
        assert_eq!(folder.json("verify @list.txt --schedule saved.json")["problem"], "relu 8 f32");
    }
}
