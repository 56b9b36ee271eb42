//! Sessions, which take any shape. Expected values come from a plan that was made for the one shape.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use qfuse::fuse::{Fuser, Miss, Pattern, Rule};
use qfuse::{DType, Device, DeviceKind, Session, Tensor, TensorDesc, onnx, plan};

use crate::writer::{Model, node};
use crate::{DIGITS, assert_refused, counting, list, run_on, scalar};

const MAX_LENGTH: usize = 200;

fn random(dtype: DType, dims: &[usize], seed: u64) -> Tensor {
    let mut rng = fastrand::Rng::with_seed(seed);
    let (count, desc) = (dims.iter().product(), TensorDesc::new(dtype, dims).unwrap());
    match dtype {
        DType::F32 => Tensor::new(dims, &Vec::from_iter((0..count).map(|_| 2.0 * rng.f32() - 1.0))).unwrap(),
        _ => Tensor::from_bytes(desc, &Vec::from_iter((0..desc.span_bytes()).map(|_| rng.u8(..)))).unwrap(),
    }
}

/// One attention layer as exporters write it, with shapes computed in the graph and positions sliced from a table.
fn encoder() -> Vec<u8> {
    let constants = [
        ("positions", random(DType::F32, &[1, MAX_LENGTH, 32], 1)),
        ("weights", random(DType::S8, &[32, 32], 2)),
        ("weight_scale", scalar(0.002_f32)),
        ("zero", list(&[0_i64])),
        ("one", list(&[1_i64])),
        ("two", list(&[2_i64])),
        ("last", scalar(-1_i64)),
        ("heads", list(&[2_i64, 16])),
        ("spread", list(&[1_i64, 2])),
    ];
    let nodes = [
        node("Shape", "x", "shape"),
        node("Slice", "shape one two", "length"),
        node("Slice", "shape zero two", "leading"),
        node("Slice", "positions zero length one", "own_positions"),
        node("Add", "x own_positions", "placed"),
        node("DynamicQuantizeLinear", "placed", "bytes scale zero_point"),
        node("MatMulInteger", "bytes weights zero_point", "sums"),
        node("Cast", "sums", "floats").int("to", 1),
        node("Mul", "scale weight_scale", "scales"),
        node("Mul", "floats scales", "projected"),
        node("Concat", "leading heads", "split").int("axis", 0),
        node("Reshape", "projected split", "by_head"),
        node("Transpose", "by_head", "query").ints("perm", &[0, 2, 1, 3]),
        node("Transpose", "by_head", "key").ints("perm", &[0, 2, 3, 1]),
        node("MatMul", "query key", "scores"),
        node("Unsqueeze", "mask spread", "spread_mask"),
        node("Add", "scores spread_mask", "masked"),
        node("Softmax", "masked", "probabilities"),
        node("MatMul", "probabilities query", "mixed"),
        node("Transpose", "mixed", "joined").ints("perm", &[0, 2, 1, 3]),
        node("Reshape", "joined shape", "y"),
        node("Gather", "y last", "pooled").int("axis", 1),
    ];
    let model =
        Model::new(17).input("x", DType::F32, "batch length 32").input("mask", DType::F32, "batch length");
    let model = constants
        .into_iter()
        .fold(model.output("pooled"), |model, (name, value)| model.constant(name, value));
    nodes.into_iter().fold(model, Model::node).encode()
}

fn encoder_inputs(batch: usize, length: usize) -> [(&'static str, Tensor); 2] {
    [("x", random(DType::F32, &[batch, length, 32], 3)), ("mask", random(DType::F32, &[batch, length], 4))]
}

fn open(bytes: &[u8], kind: DeviceKind, options: &plan::Options<'_>) -> Session {
    let builder = Session::builder().device(Device::new(kind).unwrap()).options(options);
    builder.cached_shapes(3).load(onnx::Model::from_bytes(bytes.to_vec()).unwrap()).unwrap()
}

fn run(session: &Session, inputs: &[(&str, Tensor)]) -> qfuse::Result<Vec<Tensor>> {
    session.run(&Vec::from_iter(inputs.iter().map(|(name, tensor)| (*name, tensor))))
}

fn planned(bytes: &[u8], kind: DeviceKind, inputs: &[(&str, Tensor)]) -> Vec<Tensor> {
    let values = inputs.iter().map(|(name, tensor)| (name.to_string(), tensor.clone())).collect();
    let graph = onnx::load_bytes(bytes.to_vec(), &onnx::Options { values, ..Default::default() }).unwrap();
    let taken = |name: &str| graph.inputs().iter().any(|port| port.name == name);
    run_on(
        kind,
        &graph,
        &Vec::from_iter(inputs.iter().filter(|each| taken(each.0)).map(|each| each.1.clone())),
    )
}

#[track_caller]
fn assert_close(found: &[Tensor], expected: &[Tensor]) {
    assert_eq!(found.len(), expected.len());
    for (found, expected) in found.iter().zip(expected) {
        assert_eq!(found.dims(), expected.dims());
        let largest = expected.values().fold(0.0, |most, value| value.abs().max(most));
        assert!(
            found.values().zip(expected.values()).all(|(a, b)| (a - b).abs() <= 1e-4 * largest),
            "{found:?}"
        );
    }
}

/// Options whose fuser counts the nodes that it looks at.
fn counting_fusions() -> (plan::Options<'static>, Arc<AtomicUsize>) {
    let count = Arc::new(AtomicUsize::new(0));
    let own = Arc::clone(&count);
    let rule = Rule::new("count", [Pattern::compute()], move |_| {
        own.fetch_add(1, Ordering::Relaxed);
        Err(Miss::Unrelated)
    });
    (plan::Options { fuser: Fuser::new().rule(rule), ..Default::default() }, count)
}

/// Among the shapes are those where a length is 1, or equals another by chance.
fn takes_any_shape_with_one_fusion(kind: DeviceKind) {
    let (bytes, (options, fusions)) = (encoder(), counting_fusions());
    let session = open(&bytes, kind, &options);
    run(&session, &encoder_inputs(1, 4)).unwrap();
    let after_first = fusions.load(Ordering::Relaxed);
    for (batch, length) in [(1, 4), (3, 9), (2, 2), (16, 16), (2, 32), (1, 1), (5, 1), (1, MAX_LENGTH)] {
        let inputs = encoder_inputs(batch, length);
        assert_close(&run(&session, &inputs).unwrap(), &planned(&bytes, kind, &inputs));
        assert_eq!(fusions.load(Ordering::Relaxed), after_first, "{batch} x {length} was fused again");
    }
}

#[test]
fn the_reference_takes_any_shape_with_one_fusion() {
    takes_any_shape_with_one_fusion(DeviceKind::Reference);
}

#[test]
fn cpu_takes_any_shape_with_one_fusion() {
    takes_any_shape_with_one_fusion(DeviceKind::Cpu);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_takes_any_shape_with_one_fusion() {
    takes_any_shape_with_one_fusion(DeviceKind::Cuda);
}

/// These operators need positions or lengths that the model does not compute itself.
#[test]
fn constants_that_follow_the_shape_need_no_new_fusion() {
    let model = Model::new(23)
        .input("x", DType::F32, "batch length 8")
        .node(
            node("Attention", "x x x", "mixed")
                .int("q_num_heads", 2)
                .int("kv_num_heads", 2)
                .int("is_causal", 1),
        )
        .node(node("Trilu", "mixed", "y"))
        .node(node("Hardmax", "x", "last").int("axis", 1))
        .input("at", DType::S64, "2 2")
        .node(node("GatherND", "x at", "corners"));
    let (bytes, (options, fusions)) = (model.output("last").output("corners").encode(), counting_fusions());
    let (session, mut counts) = (open(&bytes, DeviceKind::Cpu, &options), Vec::new());
    for (batch, length) in [(2, 4), (3, 9), (5, 2)] {
        let corners = crate::tensor(&[2, 2], &[0_i64, -1, -1, 0]);
        let inputs = [("x", random(DType::F32, &[batch, length, 8], 5)), ("at", corners)];
        assert_close(&run(&session, &inputs).unwrap(), &planned(&bytes, DeviceKind::Cpu, &inputs));
        counts.push(fusions.load(Ordering::Relaxed));
    }
    assert_eq!(counts, [counts[0]; 3]);
}

#[test]
fn an_optimized_layer_takes_any_shape_with_one_fusion() {
    let attention = node("com.microsoft.Attention", "x weights bias lengths", "mixed").int("num_heads", 2);
    let bytes = Model::new(17)
        .input("ids", DType::S32, "batch length")
        .input("mask", DType::S32, "batch length")
        .constant("table", random(DType::F32, &[MAX_LENGTH, 8], 4))
        .node(node(
            "com.microsoft.EmbedLayerNormalization",
            "ids _ table table _ gain gain mask",
            "x lengths",
        ))
        .constant("weights", random(DType::F32, &[8, 24], 1))
        .constant("bias", random(DType::F32, &[24], 2))
        .constant("gain", random(DType::F32, &[8], 3))
        .node(attention)
        .node(node("com.microsoft.SkipLayerNormalization", "mixed x gain", "y"))
        .encode();
    let (options, fusions) = counting_fusions();
    let (session, mut after_first) = (open(&bytes, DeviceKind::Cpu, &options), None);
    for (batch, length) in [(2, 5), (1, 4), (3, 9), (2, 2)] {
        let filled = |value: fn(i32) -> i32| {
            crate::tensor(&[batch, length], &Vec::from_iter((0..).map(value).take(batch * length)))
        };
        let inputs = [("ids", filled(|at| at)), ("mask", filled(|at| i32::from(at != 1)))];
        assert_close(&run(&session, &inputs).unwrap(), &planned(&bytes, DeviceKind::Cpu, &inputs));
        let count = fusions.load(Ordering::Relaxed);
        assert_eq!(*after_first.get_or_insert(count), count, "{batch} x {length} was fused again");
    }
}

/// The processor covers the rows with chunks of a few lengths, which may overlap. The addends vary by row, by position
/// alone, and by batch alone.
#[test]
fn a_linear_layer_gives_a_plans_bytes_for_any_number_of_rows() {
    for addend in ["batch length 24", "batch length 1", "length 24", "batch 1 24"] {
        let model = Model::new(17).input("x", DType::U8, "batch length 40").input("z", DType::F32, addend);
        let bytes = model
            .constant("weights", random(DType::S8, &[40, 24], 1))
            .constant("scales", random(DType::F32, &[24], 2))
            .constant("zero_point", scalar(3_u8))
            .node(node("MatMulInteger", "x weights zero_point", "sums"))
            .node(node("Cast", "sums", "floats").int("to", 1))
            .node(node("Mul", "floats scales", "scaled"))
            .node(node("Add", "scaled z", "y"))
            .encode();
        let session = open(&bytes, DeviceKind::Cpu, &Default::default());
        for (batch, length) in [(1, 1), (8, 8), (5, 13), (1, 200), (2, 96), (3, 111), (1, 1021)] {
            let dims = addend.replace("batch", &batch.to_string()).replace("length", &length.to_string());
            let dims = Vec::from_iter(dims.split(' ').map(|dim| dim.parse().unwrap()));
            let inputs =
                [("x", random(DType::U8, &[batch, length, 40], 3)), ("z", random(DType::F32, &dims, 4))];
            assert_eq!(
                run(&session, &inputs).unwrap(),
                planned(&bytes, DeviceKind::Cpu, &inputs),
                "{dims:?}"
            );
        }
    }
}

/// Each of these imports as other nodes for some sizes than for the traced ones.
fn takes_models_whose_nodes_depend_on_the_shape(kind: DeviceKind) {
    let image = || Model::new(17).input("x", DType::F32, "batch 2 height width");
    let models = [
        image()
            .constant("from", list(&[0_i64]))
            .constant("to", list(&[10_i64]))
            .constant("axis", list(&[3_i64]))
            .node(node("Slice", "x from to axis", "y")),
        image()
            .constant("w", counting(&[3, 2, 2, 2]))
            .node(node("Conv", "x w", "y").text("auto_pad", "SAME_UPPER").ints("strides", &[2, 2])),
        image().node(node("Squeeze", "x", "squeezed")).node(node("Relu", "squeezed", "y")),
        image().constant("pads", list(&[0_i64, 0, 1, 2, 0, 0, 2, 1])).node(node("Pad", "x pads", "y")),
        image()
            .node(node("Size", "x", "size"))
            .node(node("Cast", "size", "count").int("to", 1))
            .node(node("Div", "x count", "y")),
        image().node(node("Shape", "x", "y")),
        image()
            .constant("pads", list(&[0_i64, 0, 1, 2, 0, 0, 2, 1]))
            .constant("w", counting(&[3, 2, 2, 2]))
            .node(node("Pad", "x pads", "padded"))
            .node(node("Conv", "padded w", "y").ints("strides", &[2, 2])),
        image()
            .constant("w", counting(&[2, 3, 3, 4]))
            .node(node("ConvTranspose", "x w", "sums").ints("strides", &[2, 2]))
            .node(node("Relu", "sums", "y")),
    ];
    for bytes in models.map(|model| model.encode()) {
        let session = open(&bytes, kind, &Default::default());
        for dims in [[2, 2, 5, 12], [1, 2, 4, 4], [3, 2, 7, 10], [2, 2, 1, 11], [0, 2, 3, 3]] {
            let inputs = [("x", counting(&dims))];
            assert_close(&run(&session, &inputs).unwrap(), &planned(&bytes, kind, &inputs));
        }
    }
}

#[test]
fn cpu_takes_models_whose_nodes_depend_on_the_shape() {
    takes_models_whose_nodes_depend_on_the_shape(DeviceKind::Cpu);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_takes_models_whose_nodes_depend_on_the_shape() {
    takes_models_whose_nodes_depend_on_the_shape(DeviceKind::Cuda);
}

#[test]
fn an_input_that_steers_a_shape_stays_an_input() {
    let model = Model::new(17).input("x", DType::F32, "n").input("to", DType::S64, "2");
    let session =
        open(&model.node(node("Reshape", "x to", "y")).encode(), DeviceKind::Cpu, &Default::default());
    for (length, to, dims) in [(6, [2_i64, -1], [2, 3]), (6, [3, 2], [3, 2]), (8, [2, -1], [2, 4])] {
        let outputs = run(&session, &[("x", counting(&[length])), ("to", list(&to))]).unwrap();
        assert_eq!(outputs, [counting(&dims)]);
    }
    let descs = [("x", *counting(&[6]).desc()), ("to", *list(&[0_i64; 2]).desc())];
    assert_refused(session.output_descs(&descs), "the input \"to\" steers a shape");
}

#[test]
fn a_bad_request_is_explained_and_the_session_goes_on() {
    let session = open(&encoder(), DeviceKind::Cpu, &Default::default());
    let [x, mask] = encoder_inputs(2, 5);
    let with_mask = |mask: Tensor| vec![x.clone(), ("mask", mask)];
    for (inputs, cause) in [
        (encoder_inputs(1, MAX_LENGTH + 1).to_vec(), "node \"placed\" (Add)"),
        (
            vec![x.clone(), ("masks", mask.1.clone())],
            "no input \"masks\"; the model expects x f32[batch, length, 32], mask",
        ),
        (vec![x.clone()], "the input \"mask\" is missing"),
        (vec![x.clone(), x.clone()], "the input \"x\" is given twice"),
        (
            with_mask(random(DType::S64, &[2, 5], 0)),
            "\"mask\" has the type s64, but the model expects mask f32[batch, length]",
        ),
        (with_mask(counting(&[10])), "the shape [10], but the model expects mask f32[batch, length]"),
        (with_mask(counting(&[2, 6])), "mask f32[batch, length], and length is already 5"),
        (encoder_inputs(1, MAX_LENGTH + 1).to_vec(), "node \"placed\" (Add)"),
    ] {
        assert_refused(run(&session, &inputs), cause);
        assert_eq!(run(&session, &[mask.clone(), x.clone()]).unwrap()[1].dims(), [2, 32]);
    }
}

#[test]
fn an_error_names_the_dimensions_that_were_defaulted() {
    let model = Model::new(17).input("x", DType::F32, "tokens").constant("third", scalar(2_i64));
    assert_refused(
        model.node(node("Gather", "x third", "y")).load(),
        "no length was given for tokens, so 1 was assumed",
    );
}

/// The shapes recur often enough to get kernels of their own, and outnumber the cache.
fn threads_repeat_one_threads_results(kind: DeviceKind) {
    let digits = [1, 3, 40, 2].map(|batch| vec![("image", random(DType::F32, &[batch, 1, 8, 8], 0))]);
    let tokens =
        [(1, 7), (4, 150), (2, 33), (3, 64)].map(|(batch, length)| encoder_inputs(batch, length).to_vec());
    for (bytes, requests) in [(DIGITS.to_vec(), digits), (encoder(), tokens)] {
        let session = open(&bytes, kind, &Default::default());
        let expected = requests.each_ref().map(|inputs| run(&session, inputs).unwrap());
        for inputs in &requests[1..] {
            session
                .prepare(&Vec::from_iter(inputs.iter().map(|(name, tensor)| (*name, *tensor.desc()))))
                .unwrap();
        }
        std::thread::scope(|scope| {
            for thread in 0..8 {
                let (session, requests, expected) = (&session, &requests, &expected);
                scope.spawn(move || {
                    for at in (0..16).map(|turn| 3 - (turn / 4 + thread / 4) % 4) {
                        assert_eq!(run(session, &requests[at]).unwrap(), expected[at]);
                    }
                });
            }
        });
    }
}

#[test]
fn cpu_threads_repeat_one_threads_results() {
    threads_repeat_one_threads_results(DeviceKind::Cpu);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_threads_repeat_one_threads_results() {
    threads_repeat_one_threads_results(DeviceKind::Cuda);
}

/// Each run has other addresses and values, and the runs alternate between two streams without waiting.
fn runs_on_the_callers_memory(kind: DeviceKind) {
    let session = open(&encoder(), kind, &Default::default());
    let device = session.device();
    let streams = [device.stream().unwrap(), device.stream().unwrap()];
    let queue = |turn: usize| {
        let mut inputs = encoder_inputs(2, [9, 9, 9, 21][turn % 4]);
        inputs[0].1 = random(DType::F32, inputs[0].1.dims(), turn as u64);
        let buffers = inputs.each_ref().map(|(_, tensor)| device.upload(tensor).unwrap());
        let views = [("x", buffers[0].view()), ("mask", buffers[1].view())];
        let descs = session.output_descs(&views.map(|(name, view)| (name, *view.desc()))).unwrap();
        let mut outputs = Vec::from_iter(descs.into_iter().map(|desc| device.zeros(desc).unwrap()));
        session
            .run_on(
                &streams[turn % 2],
                &views,
                &mut Vec::from_iter(outputs.iter_mut().map(|each| each.view_mut())),
            )
            .unwrap();
        (inputs, buffers, outputs)
    };
    for (turn, (inputs, _, outputs)) in Vec::from_iter((0..16).map(queue)).iter().enumerate() {
        let found =
            Vec::from_iter(outputs.iter().map(|each| streams[turn % 2].download(each.view()).unwrap()));
        assert_eq!(found, run(&session, inputs).unwrap());
    }
}

/// A caller that keeps its buffers gets one CUDA graph for the whole run, which must still report a bad index to the
/// caller's stream, and must give way when an address changes.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_replays_a_whole_run_on_settled_addresses() {
    let table = Tensor::new(&[3], &[10_f32, 20.0, 30.0]).unwrap();
    let model = Model::new(17).input("ids", DType::S64, "length").constant("table", table);
    let session =
        open(&model.node(node("Gather", "table ids", "y")).encode(), DeviceKind::Cuda, &Default::default());
    let (device, first) = (session.device(), list(&[0_i64, 0]));
    session.prepare(&[("ids", *first.desc())]).unwrap();
    let (stream, mut ids) = (device.stream().unwrap(), device.upload(&first).unwrap());
    let mut outputs = [(); 2].map(|()| device.upload(&list(&[0_f32, 0.0])).unwrap());
    for turn in 0..20_i64 {
        let (index, output) =
            (if turn == 8 { 3 } else { turn % 3 }, &mut outputs[usize::from(turn == 10 || turn > 13)]);
        stream.upload(&list(&[index, 1]), ids.view_mut()).unwrap();
        session.run_on(&stream, &[("ids", ids.view())], &mut [output.view_mut()]).unwrap();
        match stream.download(output.view()) {
            Ok(found) => assert_eq!(found, list(&[10.0 * (1 + index) as f32, 20.0])),
            Err(error) => assert!(index == 3 && error.to_string().contains("index"), "{error}"),
        }
    }
}

#[test]
fn cpu_runs_on_the_callers_memory() {
    runs_on_the_callers_memory(DeviceKind::Cpu);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_runs_on_the_callers_memory() {
    runs_on_the_callers_memory(DeviceKind::Cuda);
}
