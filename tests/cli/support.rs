//! A scratch folder to run the command in, and the files to give it.

use std::fs::{self, File};
use std::io::{Cursor, Write};
use std::path::PathBuf;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

pub const DIGITS: &[u8] = include_bytes!("../../assets/digits.onnx");
const HELD_OUT: &[u8] = include_bytes!("../../assets/digits_held_out.npz");

/// ONNX's numbers for element types.
pub const FLOAT: u8 = 1;
pub const INT8: u8 = 3;
pub const INT64: u8 = 7;

/// It starts with `digits.onnx` and `held_out.npz`.
pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Self {
        let folder = Self(TempDir::new().unwrap());
        folder.write("digits.onnx", DIGITS);
        folder.write("held_out.npz", HELD_OUT);
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    /// The words of `line` are the arguments, but for a problem in single quotes, which is one.
    pub fn command(&self, line: &str) -> Command {
        // Packed tests find the command beside themselves.
        let program = std::env::var_os("CARGO_BIN_EXE_qfuse").unwrap_or(env!("CARGO_BIN_EXE_qfuse").into());
        let mut command = Command::new(program);
        for (index, part) in line.split('\'').enumerate() {
            if index % 2 == 1 {
                command.arg(part)
            } else {
                command.args(part.split_whitespace())
            };
        }
        // Tests run side by side, and oneDNN's idle threads would spin on each other's cores.
        command.current_dir(self.0.path()).env("OMP_WAIT_POLICY", "passive");
        command.env("QFUSE_CACHE_DIR", self.path("cache"));
        command
    }

    /// What a successful run prints.
    pub fn text(&self, line: &str) -> String {
        let Output { status, stdout, stderr } = self.command(line).output().unwrap();
        assert!(
            status.success(),
            "qfuse {line}: {status}\n{}",
            String::from_utf8_lossy(&[stdout, stderr].concat())
        );
        String::from_utf8(stdout).unwrap()
    }

    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.text(&format!("{line} --json"))).unwrap()
    }

    pub fn refuses(&self, line: &str, causes: &[&str]) {
        assert_refusal(&mut self.command(line), causes);
    }

    /// The shape and the elements of one array in an `.npz` file.
    pub fn array<T: npyz::Deserialize>(&self, file: &str, name: &str) -> (Vec<u64>, Vec<T>) {
        let mut archive = ZipArchive::new(File::open(self.path(file)).unwrap()).unwrap();
        let array = npyz::NpyFile::new(archive.by_name(&format!("{name}.npy")).unwrap()).unwrap();
        assert_eq!(array.order(), npyz::Order::C);
        (array.shape().to_vec(), array.into_vec().unwrap())
    }
}

/// Exit 2, no result, and one message that has each of `causes` in it.
pub fn assert_refusal(command: &mut Command, causes: &[&str]) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let message = String::from_utf8(stderr).unwrap();
    assert_eq!(status.code(), Some(2), "{command:?}: {message}");
    assert_eq!(String::from_utf8_lossy(&stdout), "", "{command:?}");
    assert_eq!(message.lines().filter(|line| line.starts_with("error: ")).count(), 1, "{message}");
    for cause in causes {
        assert!(message.contains(cause), "{command:?}: {cause:?} is not in: {message}");
    }
}

/// A `.npy` file, as NumPy's description of the format has it. `shape` is a Python tuple.
pub fn npy(descr: &str, order: char, shape: &str, data: &[u8]) -> Vec<u8> {
    let fortran = if order == 'F' { "True" } else { "False" };
    let header = format!("{{'descr': '{descr}', 'fortran_order': {fortran}, 'shape': {shape}, }}");
    [b"\x93NUMPY\x01\x00\x76\x00", format!("{header:117}\n").as_bytes(), data].concat()
}

pub fn npz(compression: CompressionMethod, arrays: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, npy) in arrays {
        let options = SimpleFileOptions::default().compression_method(compression);
        archive.start_file(format!("{name}.npy"), options).unwrap();
        archive.write_all(npy).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

/// A length-delimited protobuf field.
pub fn field(number: u8, bytes: &[u8]) -> Vec<u8> {
    let mut encoded = vec![number << 3 | 2];
    prost::encode_length_delimiter(bytes.len(), &mut encoded).unwrap();
    [&encoded, bytes].concat()
}

/// The declaration of a graph's input or output, of the shape `[rows, 3]`.
pub fn value_info(name: &str, element_type: u8) -> Vec<u8> {
    let shape = [field(1, &field(2, b"rows")), field(1, &[1 << 3, 3])].concat();
    let tensor = field(1, &[vec![1 << 3, element_type], field(2, &shape)].concat());
    [field(1, name.as_bytes()), field(2, &tensor)].concat()
}

/// An ONNX model whose graph has these fields.
pub fn model_of(graph: &[Vec<u8>]) -> Vec<u8> {
    [vec![1 << 3, 8], field(7, &graph.concat()), field(8, &[2 << 3, 17])].concat()
}

/// An ONNX model in which the node `name` applies `op` to `x`, of the shape `[rows, 3]`, and gives `y`.
pub fn one_node_model(op: &str, name: &str, element_type: u8) -> Vec<u8> {
    let node = [field(1, b"x"), field(2, b"y"), field(3, name.as_bytes()), field(4, op.as_bytes())].concat();
    model_of(&[
        field(1, &node),
        field(11, &value_info("x", element_type)),
        field(12, &value_info("y", element_type)),
    ])
}
