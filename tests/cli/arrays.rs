//! `.npz` files as people save them.

use std::fs;

use bytemuck::cast_slice;
use zip::CompressionMethod::{Deflated, Stored};

use crate::support::{FLOAT, Folder, INT8, INT64, npy, npz, one_node_model};

const RUN: &str = "run model.onnx --inputs in.npz --outputs out.npz --device reference";

/// A model that copies `x` to `y`, and its input.
fn copying(element_type: u8, x: Vec<u8>) -> Folder {
    let folder = Folder::new();
    folder.write("model.onnx", one_node_model("Identity", "copy", element_type));
    folder.write("in.npz", npz(Deflated, &[("x", x)]));
    folder
}

fn copied<T: npyz::Deserialize>(element_type: u8, x: Vec<u8>) -> (Vec<u64>, Vec<T>) {
    let folder = copying(element_type, x);
    folder.text(RUN);
    folder.array("out.npz", "y")
}

#[test]
fn floats_of_any_width_order_and_endianness() {
    let values = [1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.5];
    let spellings = [
        npy("<f4", 'C', "(2, 3)", cast_slice(&values)),
        npy("<f8", 'C', "(2, 3)", cast_slice(&values.map(f64::from))),
        npy("<f2", 'C', "(2, 3)", cast_slice(&values.map(qfuse::f16::from_f32))),
        npy(">f4", 'C', "(2, 3)", &values.map(f32::to_be_bytes).concat()),
        npy("<f8", 'F', "(2, 3)", cast_slice(&[1.0_f64, 4.0, 2.0, 5.0, 3.0, 6.5])),
    ];
    for x in spellings {
        assert_eq!(copied(FLOAT, x), (vec![2, 3], values.to_vec()));
    }
}

#[test]
fn integers_convert_exactly_or_not_at_all() {
    let narrow = npy("<i4", 'C', "(1, 3)", cast_slice(&[i32::MIN, 0, 7]));
    assert_eq!(copied::<i64>(INT64, narrow).1, [i32::MIN.into(), 0, 7]);
    let wide = [i64::MAX - 1, (1 << 53) + 1, -1];
    assert_eq!(copied::<i64>(INT64, npy("<i8", 'C', "(1, 3)", cast_slice(&wide))).1, wide);
    let too_large = npy("<i8", 'C', "(1, 3)", cast_slice(&[1_i64, 128, 3]));
    copying(INT8, too_large).refuses(RUN, &["in.npz", "\"x\"", "128 does not fit", "s8"]);
}

#[test]
fn an_output_that_is_listed_twice_is_one_array() {
    let folder = copying(FLOAT, npy("<f4", 'C', "(1, 3)", cast_slice(&[1.0_f32, 2.0, 3.0])));
    // Protobuf merges a repeated message, so this second graph only adds the output `y` again.
    let again = [7 << 3 | 2, 5, 12 << 3 | 2, 3, 1 << 3 | 2, 1, b'y'];
    folder.write("model.onnx", [&one_node_model("Neg", "negate", FLOAT)[..], &again].concat());
    assert_eq!(folder.text(RUN).matches("f32[1, 3]").count(), 2);
    assert_eq!(folder.array::<f32>("out.npz", "y"), (vec![1, 3], vec![-1.0, -2.0, -3.0]));
}

#[test]
fn an_empty_batch_runs() {
    assert_eq!(copied::<f32>(FLOAT, npy("<f4", 'C', "(0, 3)", &[])), (vec![0, 3], vec![]));
}

#[test]
fn other_arrays_may_hold_anything() {
    let folder = copying(FLOAT, Vec::new());
    let arrays = [("notes", npy("|O", 'C', "(1,)", b"a pickle")), ("x", npy("<f4", 'C', "(1, 3)", &[0; 12]))];
    folder.write("in.npz", npz(Stored, &arrays));
    assert_eq!(folder.json(RUN)["outputs"][0]["shape"], serde_json::json!([1, 3]));
}

#[test]
fn a_wrong_name_shape_or_type_names_what_the_model_expects() {
    let folder = copying(FLOAT, npy("<f4", 'C', "(3, 2)", &[0; 24]));
    folder.refuses(RUN, &["[3, 2]", "x f32[rows, 3]"]);
    folder.write("in.npz", npz(Stored, &[("arr_0", npy("<f4", 'C', "(2, 3)", &[0; 24]))]));
    folder.refuses(RUN, &["in.npz", "arr_0", "x f32[rows, 3]"]);
    folder.write("in.npz", npz(Stored, &[("x", npy("<c8", 'C', "(1, 3)", &[0; 24]))]));
    folder.refuses(RUN, &["in.npz", "<c8", "expects f32"]);
}

#[test]
fn damaged_files_are_refused() {
    let folder = copying(FLOAT, npy("<f4", 'C', "(1000000000000, 3)", &[0; 24]));
    folder.refuses(RUN, &["in.npz", "cut off"]);
    folder.write("in.npz", npz(Stored, &[("x", npy("<f4", 'C', "(1000000000000, 1000000000000)", &[]))]));
    folder.refuses(RUN, &["in.npz", "limit"]);
    let whole = npz(Stored, &[("x", npy("<f4", 'C', "(2, 3)", &[0x11; 24]))]);
    folder.write("in.npz", &whole[..whole.len() - 30]);
    folder.refuses(RUN, &["in.npz", "cut off"]);
    let mut flipped = whole.clone();
    flipped[whole.windows(24).position(|bytes| bytes == [0x11; 24]).unwrap()] = 0x12;
    folder.write("in.npz", flipped);
    folder.refuses(RUN, &["in.npz", "damaged"]);
}

#[test]
fn only_a_successful_run_replaces_the_output() {
    let folder = copying(FLOAT, npy("<f4", 'C', "(3,)", &[0; 12]));
    folder.write("out.npz", "yesterday's");
    folder.refuses(RUN, &["[3]"]);
    assert_eq!(fs::read(folder.path("out.npz")).unwrap(), b"yesterday's");

    let files = || fs::read_dir(folder.path("")).unwrap().count();
    let before = files();
    folder.text("run model.onnx --outputs out.npz --dim rows=5 --device reference");
    assert_eq!(folder.array::<f32>("out.npz", "y").0, [5, 3]);
    assert_eq!(files(), before);
    folder.refuses("run model.onnx --outputs absent/out.npz --device reference", &["absent/out.npz"]);
}

#[cfg(unix)]
#[test]
fn a_linked_output_is_written_through_and_keeps_its_permissions() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let folder = copying(FLOAT, npy("<f4", 'C', "(1, 3)", &[0; 12]));
    folder.write("real.npz", "");
    fs::set_permissions(folder.path("real.npz"), fs::Permissions::from_mode(0o640)).unwrap();
    symlink("real.npz", folder.path("out.npz")).unwrap();
    folder.text(RUN);
    assert_eq!(folder.array::<f32>("real.npz", "y").1, [0.0; 3]);
    assert_eq!(fs::metadata(folder.path("real.npz")).unwrap().permissions().mode() & 0o777, 0o640);
}
