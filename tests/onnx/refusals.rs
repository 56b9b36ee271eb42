//! Files that must be refused, and what the message says.

use qfuse::onnx::{self, Options};
use qfuse::{DType, ErrorKind};

use crate::wire::Field;
use crate::writer::{Model, Node, header, node};
use crate::{DIGITS, assert_refused, counting, list, scalar};

pub const LFS_POINTER: &[u8] = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 175678\n";

fn on_image(node: Node) -> Model {
    Model::new(19).feed("x", counting(&[1, 1, 2, 2])).node(node)
}

#[test]
fn a_file_cut_off_anywhere() {
    let ends = (0..40).chain((40..DIGITS.len()).step_by(4999)).chain(DIGITS.len() - 3..DIGITS.len());
    for end in ends {
        assert_refused(onnx::load_bytes(&DIGITS[..end], &Options::default()), "cut off");
    }
}

#[test]
fn files_that_are_not_models() {
    assert_refused(onnx::load_bytes(LFS_POINTER, &Options::default()), "git lfs pull");
    assert_refused(onnx::load_bytes("<!DOCTYPE html>", &Options::default()), "not an ONNX model");
    assert_refused(onnx::load("assets/absent.onnx", &Options::default()), "assets/absent.onnx: ");
}

#[test]
fn a_file_past_protobuf_s_limit() {
    let sparse = tempfile::NamedTempFile::new().unwrap();
    sparse.as_file().set_len(1 << 31).unwrap();
    assert_refused(onnx::load(sparse.path(), &Options::default()), "limit of 2 GiB");
}

#[test]
fn all_unsupported_operators_in_one_message() {
    let model = on_image(node("Det", "x", "a"))
        .node(node("Det", "a", "b"))
        .node(node("Relu", "b", "c"))
        .node(node("org.example.Relu", "c", "d"))
        .node(node("Line\nBreak", "d", "y"));
    let error = model.load().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert_eq!(
        error.to_string(),
        r"these operators are not supported: Det (2 nodes), Line\nBreak, org.example.Relu"
    );
}

#[test]
fn unsupported_types_are_in_the_same_message() {
    let model = on_image(node("Cast", "x", "a").int("to", 11))
        .initializer(header("wide", DType::F32, &[]).with(2, 11))
        .initializer(header("unread", DType::F32, &[]).with(2, 8))
        .node(node("Add", "a wide", "b"))
        .node(node("Det", "b", "c"))
        .node(node("Cast", "c", "y").int("to", 13));
    assert_eq!(
        model.load().unwrap_err().to_string(),
        "the operator Det is not supported; these types are not supported: float64 (2 tensors), uint64"
    );
}

#[test]
fn edges_that_make_no_graph() {
    let cycle = on_image(node("Add", "x b", "a")).node(node("Relu", "a", "b")).node(node("Relu", "b", "y"));
    assert_refused(cycle.load(), "a cycle through node \"a\" (Add)");
    assert_refused(on_image(node("Relu", "y", "y")).load(), "a cycle");
    assert_refused(on_image(node("Relu", "z", "y")).load(), "\"z\" is not an input");
    assert_refused(on_image(node("Relu", "x", "z")).load(), "output: \"y\" is not");
    assert_refused(on_image(node("Relu", "x", "y")).node(node("Neg", "x", "y")).load(), "written twice");
}

#[test]
fn huge_declared_shapes() {
    let input = Model::new(13).input("y", DType::F32, "4294967296 4294967296");
    assert_refused(input.load(), "input \"y\": the size of f32[4294967296, 4294967296] overflows");
    assert_refused(Model::new(13).input("y", DType::F32, "1 1 1 1 1 1 1 1 1").load(), "the limit is 8");

    let declared = header("y", DType::S8, &[1 << 40]);
    for stored in [declared.clone().with(9, Field::Bytes(vec![0; 4])), declared.with(5, 1)] {
        assert_refused(Model::new(13).initializer(stored).load(), "initializer \"y\": s8[1099511627776] has");
    }
}

#[test]
fn huge_constants_and_tables() {
    let huge = 1_i64 << 36;
    let cases = [
        (node("ConstantOfShape", "size", "y"), list(&[huge])),
        (node("Expand", "one size", "y"), list(&[huge])),
        (node("Range", "one size one", "y"), scalar(huge)),
        (node("Tile", "x size", "y"), list(&[1, 1, 1, huge])),
        (node("Pad", "x size", "y"), list(&[0, 0, 0, 0, 0, 0, 0, huge])),
        (node("Resize", "x _ _ size", "y"), list(&[1, 1, 1, huge])),
    ];
    for (node, size) in cases {
        assert_refused(on_image(node).constant("size", size).constant("one", scalar(1_i64)).load(), "limit");
    }
}

#[test]
fn small_constants_that_broadcast_to_a_huge_one() {
    let model =
        Model::new(13).constant("column", counting(&[1 << 15, 1])).constant("row", counting(&[1 << 15]));
    assert_refused(model.node(node("Add", "column row", "y")).load(), "1073741824 elements");
}

#[test]
fn nothing_in_a_node_is_passed_over() {
    let relu = || node("Relu", "x", "y");
    assert_refused(on_image(relu().int("leak", 1)).load(), "node \"y\" (Relu): the attribute \"leak\"");
    assert_refused(on_image(node("Relu", "x x", "y")).load(), "it has 2 inputs, but takes 1");
    assert_refused(on_image(node("Softmax", "x", "y").float("axis", 1.0)).load(), "\"axis\" is not Int");
    let indices = node("MaxPool", "x", "largest y").ints("kernel_shape", &[1, 1]);
    assert_refused(on_image(indices).load(), "its output 1 is not supported");
    let mixed = on_image(node("Add", "x one", "y")).constant("one", scalar(1_i32));
    assert_refused(mixed.load(), "are f32 and s32");
}

#[test]
fn a_fault_names_its_node_once() {
    let model = on_image(node("MatMul", "x w", "y")).constant("w", counting(&[3, 1]));
    let message = model.load().unwrap_err().to_string();
    assert!(message.starts_with("node \"y\" (MatMul): the source [1, 1, 2, 2] has 2 features"), "{message}");
}

#[test]
fn opsets_outside_the_range() {
    for opset in [6, 29] {
        assert_refused(Model::new(opset).input("y", DType::F32, "1").load(), "only 7 to 28");
    }
}
