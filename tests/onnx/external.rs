//! Weights in a second file.

use std::fs;
use std::path::{Path, PathBuf};

use qfuse::graph::Graph;
use qfuse::onnx::{self, Options};
use qfuse::{DType, Result};
use tempfile::TempDir;

use crate::refusals::LFS_POINTER;
use crate::wire::Message;
use crate::writer::{Model, header, node};
use crate::{assert_refused, counting, list, run};

fn external(name: &str, length: usize, entries: &[(&str, &str)]) -> Message {
    let entries = entries.iter().map(|&(key, value)| Message::default().with(1, key).with(2, value));
    header(name, DType::F32, &[length]).with_each(13, entries).with(14, 1)
}

/// A model whose output is the second and third float of the file at `location`.
fn reading(location: &str) -> Model {
    Model::new(20).initializer(external("y", 2, &[("location", location), ("offset", "4"), ("length", "8")]))
}

/// A temporary folder with the same four floats in `outside.data` and in `model/inner/weights.data`.
struct Files(TempDir);

impl Files {
    fn new() -> Self {
        let files = Self(TempDir::new().unwrap());
        files.write("outside.data", counting(&[4]).bytes());
        files.write("model/inner/weights.data", counting(&[4]).bytes());
        files
    }

    fn path(&self, name: &str) -> PathBuf {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn write(&self, name: &str, bytes: &[u8]) {
        fs::write(self.path(name), bytes).unwrap();
    }

    fn load(&self, model: &Model) -> Result<Graph> {
        self.write("model/net.onnx", &model.encode());
        load(&self.path("model/net.onnx"))
    }
}

fn load(path: &Path) -> Result<Graph> {
    onnx::load(path, &Options::default())
}

#[test]
fn data_is_read_from_its_offset() {
    let graph = Files::new().load(&reading("./inner/weights.data")).unwrap();
    assert_eq!(run(&graph, &[]), list(&[2.0_f32, 3.0]));
}

#[test]
fn data_outside_the_folder_is_refused() {
    let files = Files::new();
    for location in
        ["../outside.data", "inner/../../outside.data", files.path("outside.data").to_str().unwrap()]
    {
        assert_refused(files.load(&reading(location)), "outside the model's folder");
    }
}

#[test]
fn data_that_is_missing_or_cut_off_is_refused() {
    let files = Files::new();
    files.write("model/short.data", &[0; 11]);
    files.write("model/pointer.data", LFS_POINTER);
    assert_refused(files.load(&reading("absent.data")), "initializer \"y\": external data \"absent.data\"");
    assert_refused(files.load(&reading("short.data")), "cut off");
    assert_refused(files.load(&reading("pointer.data")), "Git LFS pointer");
    assert_refused(files.load(&reading("inner")), "not a plain file");
    assert_refused(reading("short.data").load(), "a model given as bytes has no folder");
    let huge = Model::new(20).initializer(external("y", 1 << 40, &[("location", "short.data")]));
    assert_refused(files.load(&huge), "cut off");
}

#[test]
fn one_file_cannot_be_read_over_and_over() {
    let names = "a b c d e";
    let whole = |name| external(name, 4, &[("location", "inner/weights.data")]);
    let model = names.split(' ').map(whole).fold(Model::new(20), Model::initializer);
    assert_refused(Files::new().load(&model.node(node("Sum", names, "y"))), "4 times its size");
}

#[cfg(unix)]
mod links {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_hugging_face_cache_is_read() {
        let files = Files::new();
        files.write("blobs/1a", &reading("net.data").encode());
        files.write("blobs/2b", counting(&[4]).bytes());
        symlink("../../blobs/1a", files.path("snapshots/main/net.onnx")).unwrap();
        symlink("../../blobs/2b", files.path("snapshots/main/net.data")).unwrap();
        let graph = load(&files.path("snapshots/main/net.onnx")).unwrap();
        assert_eq!(run(&graph, &[]), list(&[2.0_f32, 3.0]));
    }

    #[test]
    fn a_link_out_of_the_folder_is_refused() {
        let files = Files::new();
        symlink("../outside.data", files.path("model/link.data")).unwrap();
        symlink("..", files.path("model/up")).unwrap();
        for location in ["link.data", "up/outside.data"] {
            assert_refused(files.load(&reading(location)), "a link that leads outside");
        }
    }
}
