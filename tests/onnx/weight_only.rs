//! Weights of 2, 4 and 8 bits with float activations. The expected values follow the operators' specifications, and are exact:
//! activations are small whole numbers, and scales are powers of two.

use qfuse::DeviceKind::{self, Cpu, Cuda, Reference};
use qfuse::fuse::Fuser;
use qfuse::plan::{self, Plan, Runner};
use qfuse::{DType, Device, Session, Tensor, TensorDesc, onnx};

use crate::edge_values::on_every_device;
use crate::wire::{Field, Message};
use crate::writer::{Model, Node, node};
use crate::{assert_refused, list, scalar, tensor};

const UINT4: i64 = 21;
const INT4: i64 = 22;

/// A matrix whose rows are quantized in blocks.
#[derive(Clone, Copy)]
struct Rows {
    count: usize,
    length: usize,
    block: usize,
    bits: usize,
    lowest: i32,
}

impl Rows {
    fn unsigned([count, length]: [usize; 2], block: usize, bits: usize) -> Self {
        Self { count, length, block, bits, lowest: 0 }
    }

    fn blocks(self) -> usize {
        self.length.div_ceil(self.block)
    }

    fn level(self, row: usize, at: usize) -> i32 {
        ((row * 37 + at * 11 + at * at / 7) % (1 << self.bits)) as i32 + self.lowest
    }

    fn zero_point(self, row: usize, block: usize) -> i32 {
        self.level(row + 5, 3 * block + 1)
    }

    fn scale(self, row: usize, block: usize) -> f64 {
        0.5_f64.powi(((row + 2 * block) % 3) as i32)
    }

    fn real(self, row: usize, at: usize, zero_point: impl Fn(usize, usize) -> f64) -> f64 {
        (f64::from(self.level(row, at)) - zero_point(row, at / self.block)) * self.scale(row, at / self.block)
    }

    /// Bytes of `count` rows, each padded to `length` values and then to a whole byte.
    fn bytes(self, length: usize, value: impl Fn(usize, usize) -> i32) -> Vec<u8> {
        (0..self.count).flat_map(|row| packed((0..length).map(|at| value(row, at)), self.bits)).collect()
    }

    /// The product of [`activations`] and the transposed matrix.
    fn product(self, rows: usize, zero_point: impl Fn(usize, usize) -> f64 + Copy) -> Tensor {
        let term = |m, n, k| activation(m, k) * self.real(n, k, zero_point);
        floats([rows, self.count], |m, n| (0..self.length).map(|k| term(m, n, k)).sum())
    }
}

fn packed(values: impl Iterator<Item = i32>, bits: usize) -> Vec<u8> {
    let byte = |values: &[i32]| {
        values.iter().rev().fold(0, |byte, value| byte << bits | value & ((1 << bits) - 1)) as u8
    };
    Vec::from_iter(values).chunks(8 / bits).map(byte).collect()
}

fn floats([rows, columns]: [usize; 2], value: impl Fn(usize, usize) -> f64) -> Tensor {
    let values = (0..rows * columns).map(|at| value(at / columns, at % columns));
    Tensor::from_values(TensorDesc::new(DType::F32, &[rows, columns]).unwrap(), values).unwrap()
}

fn activation(row: usize, at: usize) -> f64 {
    ((row * 3 + at * 5) % 7) as f64 - 3.0
}

fn activations(rows: usize, depth: usize) -> Tensor {
    floats([rows, depth], activation)
}

/// A matrix of 4-bit or 8-bit integers, as ONNX stores it.
fn integers(
    name: &str,
    code: i64,
    [rows, columns]: [usize; 2],
    value: impl Fn(usize, usize) -> i32,
) -> Message {
    let values = (0..rows * columns).map(|at| value(at / columns, at % columns));
    let bytes = Field::Bytes(packed(values, if code >= UINT4 { 4 } else { 8 }));
    Message::default().with_each(1, [rows as i64, columns as i64]).with(2, code).with(8, name).with(9, bytes)
}

fn nbits_node(weights: Rows, inputs: &str, output: &str) -> Node {
    let sizes =
        [("K", weights.length), ("N", weights.count), ("block_size", weights.block), ("bits", weights.bits)];
    sizes.into_iter().fold(node("com.microsoft.MatMulNBits", inputs, output), |node, (name, size)| {
        node.int(name, size as i64)
    })
}

/// Adds the constants `w{name}` and `s{name}` of a `MatMulNBits`.
fn with_nbits_weights(model: Model, weights: Rows, name: &str) -> Model {
    let (blocks, blob) = (weights.blocks(), weights.block * weights.bits / 8);
    let bytes = weights.bytes(blocks * weights.block, |row, at| weights.level(row, at));
    model.constant(&format!("w{name}"), tensor(&[weights.count, blocks, blob], &bytes)).constant(
        &format!("s{name}"),
        floats([weights.count, blocks], |row, block| weights.scale(row, block)),
    )
}

fn steps(model: &Model) -> Vec<String> {
    let fused = Fuser::new().fuse(&model.load().unwrap()).unwrap();
    fused.graph().problems().map(|(_, problem)| problem.to_string()).collect()
}

fn matmul_nbits_takes_every_kind_of_zero_point(device: DeviceKind) {
    for (depth, block, bits) in
        [(64, 32, 4), (41, 16, 4), (40, 16, 8), (70, 32, 2), (1040, 512, 4), (20, 128, 8)]
    {
        let weights = Rows::unsigned([5, depth], block, bits);
        let model = with_nbits_weights(Model::new(21).feed("x", activations(2, depth)), weights, "");
        let plain = model.clone().node(nbits_node(weights, "x w s", "y").int("accuracy_level", 4));
        assert_eq!(plain.run_on(device), [weights.product(2, |_, _| f64::from(1 << (bits - 1)))]);

        let with =
            |zero_points| model.clone().constant("z", zero_points).node(nbits_node(weights, "x w s z", "y"));
        let whole = list(&weights.bytes(weights.blocks(), |row, block| weights.zero_point(row, block)));
        assert_eq!(
            with(whole).run_on(device),
            [weights.product(2, |row, block| weights.zero_point(row, block).into())]
        );
        for fraction in [|row, block| (row + block) as f64 / 2.0 - 1.0, |_, _| 2.5] {
            let zero_points = floats([5, weights.blocks()], fraction);
            assert_eq!(with(zero_points).run_on(device), [weights.product(2, fraction)]);
        }
    }
}

fn matmul_nbits_takes_a_vector_and_a_bias(device: DeviceKind) {
    let weights = Rows::unsigned([2, 32], 16, 4);
    let model = Model::new(21).feed("x", list(&activations(1, 32).to_vec::<f32>().unwrap()));
    let model = with_nbits_weights(model, weights, "")
        .constant("groups", list(&Vec::from_iter((0..32).map(|k: i32| k / 16))))
        .constant("bias", list(&[100_f32, 200.0]))
        .node(nbits_node(weights, "x w s _ groups bias", "y"));
    let sums = weights.product(1, |_, _| 8.0).to_vec::<f32>().unwrap();
    assert_eq!(model.run_on(device), [list(&[sums[0] + 100.0, sums[1] + 200.0])]);
}

/// A block of 24 is one that no kernel takes, so its weights are dequantized when the model is compiled.
fn dequantized_weights_stay_packed(device: DeviceKind) {
    for (code, bits, lowest) in [(INT4, 4, -8), (UINT4, 4, 0), (3, 8, -128), (2, 8, 0)] {
        for (depth, block) in [(33, 16), (96, 48), (50, 24)] {
            let weights = Rows { lowest, ..Rows::unsigned([3, depth], block, bits) };
            let stored = |transposes: bool| {
                let order = |[a, b]: [usize; 2]| if transposes { [b, a] } else { [a, b] };
                let at = |value: fn(Rows, usize, usize) -> i32| {
                    move |a, b| value(weights, order([a, b])[0], order([a, b])[1])
                };
                let blocks = order([3, weights.blocks()]);
                Model::new(21)
                    .feed("x", activations(2, depth))
                    .initializer(integers("w", code, order([3, depth]), at(Rows::level)))
                    .initializer(integers("z", code, blocks, at(Rows::zero_point)))
                    .constant("s", floats(blocks, |a, b| weights.scale(order([a, b])[0], order([a, b])[1])))
                    .node(
                        node("DequantizeLinear", "w s z", "real")
                            .int("axis", (!transposes).into())
                            .int("block_size", block as i64),
                    )
            };
            for model in [
                stored(true).node(node("MatMul", "x real", "y")),
                stored(false).node(node("Gemm", "x real", "y").int("transB", 1)),
                stored(false).node(node("Transpose", "real", "t")).node(node("MatMul", "x t", "y")),
            ] {
                assert_eq!(
                    model.run_on(device),
                    [weights.product(2, |row, block| weights.zero_point(row, block).into())]
                );
                assert_eq!(steps(&model)[0].contains("wei.block=16"), block != 24, "{:?}", steps(&model));
            }
        }
    }
}

fn weights_with_a_scale_for_each_channel_stay_quantized(device: DeviceKind) {
    for (code, bits, types) in [(INT4, 4, "f32:s4:f32"), (3, 8, "f32:s8:f32")] {
        let weights = Rows { lowest: -(1 << (bits - 1)), ..Rows::unsigned([4, 21], 21, bits) };
        let model = Model::new(21)
            .feed("x", activations(3, 21))
            .initializer(integers("w", code, [4, 21], |row, at| weights.level(row, at)))
            .constant("s", list(&[0, 1, 2, 3].map(|row| weights.scale(row, 0) as f32)))
            .node(node("DequantizeLinear", "w s", "real").int("axis", 0))
            .node(node("Gemm", "x real", "y").int("transB", 1));
        assert_eq!(model.run_on(device), [weights.product(3, |_, _| 0.0)]);
        assert!(matches!(&steps(&model)[..], [only] if only.contains(types)), "{:?}", steps(&model));
    }
}

fn rows_of_a_packed_table_are_looked_up(device: DeviceKind) {
    let (indices, rows) = (list(&[4_i64, 0, -2]), [4, 0, 3]);
    let kinds = [(INT4, 4, -8), (UINT4, 4, 0), (2, 4, 0), (2, 8, 0), (2, 2, 0)];
    for ((code, bits, lowest), length) in
        kinds.into_iter().flat_map(|kind| [48, 36].map(|length| (kind, length)))
    {
        let table = Rows { lowest, ..Rows::unsigned([5, length], 16, bits) };
        let stored =
            |name: &str, model: Model, length: usize, value: fn(Rows, usize, usize) -> i32| match code {
                2 => model.constant(
                    name,
                    tensor(
                        &[5, (length * bits).div_ceil(8)],
                        &table.bytes(length, |row, at| value(table, row, at)),
                    ),
                ),
                _ => model.initializer(integers(name, code, [5, length], |row, at| value(table, row, at))),
            };
        let model = stored("w", Model::new(21).feed("i", indices.clone()), length, Rows::level);
        let model = stored("z", model, 3, Rows::zero_point)
            .constant("s", floats([5, 3], |row, block| table.scale(row, block)));
        let run = |inputs| {
            let gather = node("com.microsoft.GatherBlockQuantized", inputs, "y");
            model.clone().node(gather.int("block_size", 16).int("bits", bits as i64)).run_on(device)
        };
        let default = if code == 2 { f64::from(1 << (bits - 1)) } else { 0.0 };
        assert_eq!(run("w i s"), [floats([3, length], |row, at| table.real(rows[row], at, |_, _| default))]);
        let given = |row, block| table.zero_point(row, block).into();
        assert_eq!(run("w i s z"), [floats([3, length], |row, at| table.real(rows[row], at, given))]);
    }
}

fn a_table_is_looked_up_along_its_blocks(device: DeviceKind) {
    let table = Rows { lowest: -8, ..Rows::unsigned([3, 35], 16, 4) };
    let model = Model::new(21)
        .feed("i", list(&[-1_i32, 16, 15]))
        .initializer(integers("w", INT4, [3, 35], |row, at| table.level(row, at)))
        .constant("s", floats([3, 3], |row, block| table.scale(row, block)))
        .node(
            node("com.microsoft.GatherBlockQuantized", "w i s", "y")
                .int("block_size", 16)
                .int("gather_axis", 1),
        );
    assert_eq!(
        model.run_on(device),
        [floats([3, 3], |row, at| table.real(row, [34, 16, 15][at], |_, _| 0.0))]
    );
}

fn quantizing_to_4_bits_saturates(device: DeviceKind) {
    let rounded = |code| {
        Model::new(21)
            .feed("x", list(&[-99_f32, -1.25, 0.75, 99.0]))
            .constant("half", scalar(0.5_f32))
            .node(node("QuantizeLinear", "x half", "q").int("output_dtype", code))
            .node(node("DequantizeLinear", "q half", "y"))
    };
    assert_eq!(rounded(INT4).run_on(device), [list(&[-4_f32, -1.0, 1.0, 3.5])]);
    assert_eq!(rounded(UINT4).run_on(device), [list(&[0_f32, 0.0, 1.0, 7.5])]);
    assert_refused(rounded(INT4).output("q").load(), "int4");
}

on_every_device!(
    matmul_nbits_takes_every_kind_of_zero_point,
    matmul_nbits_takes_a_vector_and_a_bias,
    dequantized_weights_stay_packed,
    weights_with_a_scale_for_each_channel_stay_quantized,
    rows_of_a_packed_table_are_looked_up,
    a_table_is_looked_up_along_its_blocks,
    quantizing_to_4_bits_saturates
);

#[test]
fn sibling_projections_merge_and_a_gate_splits() {
    let mut model = Model::new(21).feed("x", activations(2, 40));
    for (name, columns) in [("q", 6), ("k", 2), ("v", 2), ("both", 20)] {
        let (weights, source) =
            (Rows::unsigned([columns, 40], 16, 4), if name == "both" { "r" } else { "x" });
        model = with_nbits_weights(model, weights, name).node(nbits_node(
            weights,
            &format!("{source} w{name} s{name}"),
            name,
        ));
    }
    let model = model
        .node(node("Tanh", "x", "r"))
        .node(node("Concat", "k q v", "all").int("axis", 1))
        .node(node("Softmax", "all", "z"))
        .node(node("Split", "both", "gate up").int("axis", 1).int("num_outputs", 2))
        .node(node("Relu", "gate", "active"))
        .node(node("Mul", "active up", "y"))
        .output("z");
    let products = steps(&model).iter().filter(|step| step.starts_with("linear 2x40:40x10 f32:u4")).count();
    assert_eq!(products, 3, "{:?}", steps(&model));
    for float in [DType::F32, DType::F16] {
        let options = plan::Options { fuser: Fuser::new().float(float), ..plan::Options::default() };
        let plan = Plan::new(&Device::new(Cpu).unwrap(), &model.load().unwrap(), &options).unwrap();
        assert!(Runner::new(plan).unwrap().verify(&[activations(2, 40)], &|_, _| ()).unwrap().is_empty());
    }
}

/// The weights are large enough to be read from the file on their own.
#[test]
fn a_session_on_a_file_takes_any_number_of_rows() {
    let weights = Rows::unsigned([130, 64], 32, 4);
    let model = with_nbits_weights(Model::new(21).input("x", DType::F32, "rows 64"), weights, "");
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    std::fs::write(&path, model.node(nbits_node(weights, "x w s", "y")).encode()).unwrap();
    let model = onnx::Model::open(&path).unwrap();
    std::fs::remove_file(&path).unwrap();
    let session = Session::builder().device(Device::new(Cpu).unwrap()).load(model).unwrap();
    for rows in [1, 11, 3] {
        assert_eq!(
            session.run(&[("x", &activations(rows, 64))]).unwrap(),
            [weights.product(rows, |_, _| 8.0)]
        );
    }
}

#[test]
fn malformed_nodes_are_refused() {
    let weights = Rows::unsigned([2, 32], 16, 4);
    let model = with_nbits_weights(Model::new(21).feed("x", activations(1, 32)), weights, "")
        .constant("short", list(&[1_u8]))
        .constant("groups", list(&[1_i32; 32]));
    for (node, cause) in [
        (nbits_node(Rows { count: 3, ..weights }, "x w s", "y"), "not 3 rows of 16"),
        (nbits_node(Rows { length: 31, ..weights }, "x w s", "y"), "the weights take 31 features"),
        (nbits_node(Rows { block: 24, ..weights }, "x w s", "y"), "a power of two"),
        (nbits_node(Rows { bits: 3, ..weights }, "x w s", "y"), "weights of 3 bits are not supported"),
        (nbits_node(weights, "x w x", "y"), "at run time is not supported"),
        (nbits_node(weights, "x w s short", "y"), "zero points are"),
        (nbits_node(weights, "x w s _ groups", "y"), "g_idx"),
        (nbits_node(weights, "x w s", "y").int("weight_prepacked", 1), "prepacked"),
        (nbits_node(weights, "x w s", "y").int("accuracy_level", 5), "accuracy_level is 5"),
    ] {
        assert_refused(model.clone().node(node).load(), cause);
    }
}
