//! Proves fusion from oneDNN's own log. Each test runs itself again as a child process under `ONEDNN_VERBOSE=1`.

use std::collections::BTreeMap;
use std::process::Command;
use std::{env, thread};

use qfuse::op::{Conv, MatMul, Op};
use qfuse::tune::Bench;
use qfuse::{Bounds, Device, DeviceKind, Prepared, Problem};

const IS_CHILD: &str = "QFUSE_TEST_IS_LOGGED_CHILD";
const BEGIN: &str = "run begins: ";
const END: &str = "run ends";

/// The operation and its shape, and what oneDNN calls the first.
const LAYERS: [(&str, &str); 3] = [
    ("conv mb1_ic3oc6_ih8oh6kh3", "convolution"),
    ("conv mb1_ic128oc128_ih6oh4kh3", "convolution"),
    ("linear 4x4:4x4", "matmul"),
];
const RESULTS: [&str; 3] = ["s8", "f32", "bf16"];
const CHAINS: [&str; 7] = ["add", "add+relu", "sum", "relu", "clip:0:6", "hardswish", "silu"];

#[derive(Clone, Copy, Debug)]
struct Case {
    layer: &'static str,
    primitive: &'static str,
    result: &'static str,
    chain: &'static str,
}

fn cases() -> Vec<Case> {
    let with_chains =
        |(layer, primitive), result| CHAINS.map(|chain| Case { layer, primitive, result, chain });
    LAYERS.into_iter().flat_map(|layer| RESULTS.map(|result| with_chains(layer, result))).flatten().collect()
}

impl Case {
    fn problem(&self) -> Problem {
        // Later versions of oneDNN take a bf16 addend only on processors that have the type.
        let addend = if self.result == "bf16" && self.chain.contains("add") { "arg0.type=f32" } else { "" };
        format!("{} s8:{} {} {addend}", self.layer, self.result, self.chain).trim().parse().unwrap()
    }

    /// The chain as oneDNN's post-ops.
    fn post_ops(&self) -> Vec<String> {
        let post_op = |name| match (name, self.result) {
            ("add", "s8") => "eltwise_linear+binary_add:s8+eltwise_linear".into(),
            ("add", _) => "binary_add:f32".into(),
            ("sum", _) => "sum".into(),
            ("clip:0:6", _) => "eltwise_clip".into(),
            ("silu", _) => "eltwise_swish".into(),
            (name, _) => format!("eltwise_{name}"),
        };
        let chain: Vec<String> = self.chain.split('+').map(post_op).collect();
        chain.join("+").split('+').map(Into::into).collect()
    }

    /// The one primitive that does all of it.
    fn whole(&self) -> Execution {
        let mut whole = Execution {
            primitive: self.primitive.into(),
            types: pairs(&[("src", "s8"), ("wei", "s8"), ("bia", "f32"), ("dst", self.result)]),
            scale_masks: pairs(&[("src", "0"), ("wei", if self.primitive == "matmul" { "2" } else { "1" })]),
            zero_point_masks: pairs(&[("src", "0")]),
            post_ops: self.post_ops(),
        };
        if self.result == "s8" {
            whole.scale_masks.insert("dst".into(), "0".into());
            whole.zero_point_masks.insert("dst".into(), "0".into());
        }
        whole
    }

    /// The primitive on AVX2. Its source is unsigned. A correction, which only a wide layer can have, comes before the scales.
    fn on_avx2(&self, is_corrected: bool) -> Execution {
        let mut execution = self.whole();
        execution.types.insert("src".into(), "u8".into());
        if is_corrected && self.layer.contains("ic128") {
            execution.types.remove("bia");
            execution.scale_masks.retain(|argument, _| argument == "dst");
            execution
                .post_ops
                .splice(..0, ["binary_add:s32", "binary_mul:f32", "binary_add:f32"].map(Into::into));
        }
        // A loop writes bf16, and runs any chain that reads it.
        if self.result == "bf16" {
            execution.types.insert("dst".into(), "f32".into());
            if self.chain == "sum" {
                execution.post_ops.clear();
            }
        }
        execution
    }
}

fn pairs(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
    pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect()
}

/// What a line of the log says of an executed primitive. The maps are by argument.
#[derive(Debug, PartialEq)]
struct Execution {
    primitive: String,
    types: BTreeMap<String, String>,
    scale_masks: BTreeMap<String, String>,
    zero_point_masks: BTreeMap<String, String>,
    post_ops: Vec<String>,
}

impl Execution {
    /// Gives the implementation's name too. Later versions add fields at the start, and write `src:u8` for `src_u8`.
    fn parse(line: &str) -> Option<(Self, String)> {
        let fields: Vec<_> =
            line.strip_prefix("onednn_verbose,")?.split(',').skip_while(|&field| field != "exec").collect();
        let &[_, _, primitive, implementation, _, tensors, attributes, ..] = &fields[..] else { return None };
        let by_argument = |entry: &str| {
            let mut parts = entry.split([':', '_']);
            Some((parts.next()?.trim_end_matches('0').to_owned(), parts.next()?.to_owned()))
        };
        let entries = |name| {
            attributes
                .split(' ')
                .find_map(|each| each.strip_prefix(name))
                .into_iter()
                .flat_map(|list| list.split('+'))
        };
        let post_op = |entry: &str| {
            entry
                .split(':')
                .take(if entry.starts_with("binary") { 2 } else { 1 })
                .collect::<Vec<_>>()
                .join(":")
        };
        assert!(attributes.contains("attr-scratchpad:user"), "{line}");
        let execution = Self {
            primitive: primitive.into(),
            types: tensors.split(' ').filter_map(by_argument).filter(|(_, dtype)| dtype != "undef").collect(),
            scale_masks: entries("attr-scales:").filter_map(by_argument).collect(),
            zero_point_masks: entries("attr-zero-points:").filter_map(by_argument).collect(),
            post_ops: entries("attr-post-ops:").map(post_op).collect(),
        };
        Some((execution, implementation.into()))
    }
}

/// The log of one case's run, which leaves out its preparation.
struct Run {
    case: Case,
    /// What the child said of it.
    note: String,
    executions: Vec<(Execution, String)>,
}

impl Run {
    fn assert_is(&self, expected: &Execution) {
        let found: Vec<_> = self.executions.iter().map(|(execution, _)| execution).collect();
        assert_eq!(found, [expected], "{:?} as {}", self.case, self.note);
    }

    fn assert_is_tuned(&self, expected: &Execution) {
        self.assert_is(expected);
        assert!(!self.executions[0].1.contains("ref"), "{:?} as {}", self.case, self.note);
    }
}

/// Gives the output of `work`, from a child process that has `variables` set. In that child it gives none.
fn output_of(variables: &[(&str, &str)], work: impl FnOnce(&Device)) -> Option<String> {
    if env::var_os(IS_CHILD).is_some() {
        work(&Device::new(DeviceKind::Cpu).unwrap());
        return None;
    }
    let child = Command::new(env::current_exe().unwrap())
        .args([thread::current().name().unwrap(), "--exact", "--nocapture", "--quiet"])
        .envs([(IS_CHILD, "1"), ("ONEDNN_VERBOSE", "1")])
        // The tests run side by side, and spinning threads would starve each other.
        .env("OMP_WAIT_POLICY", "passive")
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    assert!(child.status.success(), "{}", String::from_utf8_lossy(&child.stderr));
    Some(String::from_utf8(child.stdout).unwrap())
}

/// The note and the executions of `run` on each problem, from [`output_of`].
fn log_of(
    problems: &[Problem],
    variables: &[(&str, &str)],
    run: impl Fn(&Device, &Problem),
) -> Vec<(String, Vec<(Execution, String)>)> {
    let work = |device: &Device| problems.iter().for_each(|problem| run(device, problem));
    let Some(log) = output_of(variables, work) else { return Vec::new() };
    let run = |text: &str| {
        let mut lines = text.lines().take_while(|&line| line != END);
        (lines.next().unwrap().into(), lines.filter_map(Execution::parse).collect())
    };
    let runs: Vec<_> = log.split(BEGIN).skip(1).map(run).collect();
    assert_eq!(runs.len(), problems.len(), "{log}");
    runs
}

/// As [`log_of`], on each case.
fn logged(variables: &[(&str, &str)], run: impl Fn(&Device, &Problem)) -> Vec<Run> {
    let log = log_of(&cases().iter().map(Case::problem).collect::<Vec<_>>(), variables, run);
    cases().into_iter().zip(log).map(|(case, (note, executions))| Run { case, note, executions }).collect()
}

fn prepare(device: &Device, problem: &Problem, template: &str) -> Prepared {
    let configs = device.configurations(problem, &Bounds::default().template(template)).unwrap();
    device.prepare_with(problem, &configs[0]).unwrap()
}

fn in_template(template: &str) -> impl Fn(&Device, &Problem) {
    move |device, problem| run_and_check(device, &prepare(device, problem, template))
}

fn run_and_check(device: &Device, prepared: &Prepared) {
    let problem = prepared.problem();
    let (stream, inputs) = (device.stream().unwrap(), problem.random_inputs(1).unwrap());
    let before =
        qfuse::Tensor::from_values(problem.dst().desc, (0..).map(|at| f64::from(at % 7 - 3))).unwrap();
    let (mut result, mut workspace) = (before.clone(), prepared.workspace().unwrap());
    let views: Vec<_> = inputs.iter().map(|input| input.view()).collect();
    println!("{BEGIN}{} on {}", prepared.implementation(), device.description());
    prepared.run(&stream, &views, result.view_mut(), workspace.view_mut()).unwrap();
    println!("{END}");
    assert_eq!(problem.check(&inputs, Some(&before), &result).unwrap(), Ok(()), "{problem}");
}

#[test]
fn a_fused_layer_is_one_primitive() {
    for run in logged(&[], in_template("fused")) {
        let Run { case, note, .. } = &run;
        // The next test has the forms that are left to processors without VNNI, or without a kernel for bf16.
        if note.contains("without VNNI") || case.result == "bf16" && note.contains("+loop:pointwise") {
            let primitives: Vec<_> = run.executions.iter().map(|(each, _)| &each.primitive).collect();
            assert_eq!(primitives, [case.primitive], "{case:?} as {note}");
        } else {
            run.assert_is_tuned(&case.whole());
        }
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn on_avx2_it_is_one_primitive_in_an_exact_form() {
    for run in logged(&[("ONEDNN_MAX_CPU_ISA", "AVX2")], in_template("fused")) {
        run.assert_is_tuned(&run.case.on_avx2(false));
    }
}

/// Trained weights get this form by default. Random ones overflow too often for it to pay.
#[test]
#[cfg(target_arch = "x86_64")]
fn on_avx2_a_correction_joins_the_same_primitive() {
    for run in logged(&[("ONEDNN_MAX_CPU_ISA", "AVX2")], in_template("corrected")) {
        run.assert_is_tuned(&run.case.on_avx2(true));
    }
}

#[test]
fn a_residual_in_another_layout_is_reordered_and_added_in_the_primitive() {
    const LAYER: &str = "conv mb1ic3oc6ih8oh6kh3";
    let cases = [
        (format!("{LAYER} s8:s8 add+relu layout=nchw"), "binary_add:s8"),
        (format!("{LAYER} s8:f32 add+relu layout=nchw"), "binary_add:f32"),
        (format!("{LAYER} s8:s8 sum+relu layout=nchw"), "binary_add:s8"),
        (format!("{LAYER} s8:s8 add+relu arg0.layout=abcd"), "binary_add:s8"),
        (format!("{LAYER} s8:s8 add+relu layout=nchw arg0.data=const"), "binary_add:s8"),
        ("linear 5x8:8x7 s8:f32 mul+relu arg0.layout=ba".into(), "binary_mul:f32"),
    ];
    let problems: Vec<_> = cases.iter().map(|(text, _)| text.parse().unwrap()).collect();
    let by_default =
        |device: &Device, problem: &Problem| run_and_check(device, &device.prepare(problem).unwrap());
    for ((text, binary), (note, executions)) in cases.iter().zip(log_of(&problems, &[], by_default)) {
        let products: Vec<_> = executions.iter().filter(|(each, _)| each.primitive != "reorder").collect();
        let [(product, _)] = products[..] else { panic!("{text} as {note}: {executions:?}") };
        let has = |name: &str| product.post_ops.iter().any(|post_op| post_op == name);
        assert!(has(binary) && has("eltwise_relu"), "{text} as {note}: {product:?}");
    }
}

/// Runs a primitive that has nothing to pack, and then a convolution, each large enough for several threads.
fn run_layers(device: &Device) {
    for text in ["sqrt 300x300 f32", "conv mb2ic32oc32ih14kh3ph1 u8 relu"] {
        run_and_check(device, &device.prepare(&text.parse().unwrap()).unwrap());
    }
}

fn minor_version(log: &str) -> u32 {
    log.split("oneDNN v3.").nth(1).unwrap().split('.').next().unwrap().parse().unwrap()
}

#[test]
#[cfg(target_arch = "x86_64")]
fn many_rows_use_weight_decompression_where_onednn_has_it() {
    let work = |device: &Device| {
        run_layers(device);
        for rows in [64, 256] {
            let text = format!("linear {rows}x128:128x48 f32:u4:f32 wei.block=32 wei.zp=per:0:1");
            run_and_check(device, &device.prepare(&text.parse().unwrap()).unwrap());
        }
    };
    let Some(log) = output_of(&[], work) else { return };
    let shapes = log.lines().filter(|line| line.contains(",exec,") && line.contains("wei:u4"));
    let shapes = Vec::from_iter(shapes.filter_map(|line| line.rsplit(',').nth(1)));
    assert_eq!(shapes, if minor_version(&log) >= 11 { &["256x128:128x48"][..] } else { &[] }, "{log}");
}

#[test]
fn primitives_are_deterministic_where_onednn_has_the_attribute() {
    let Some(log) = output_of(&[], run_layers) else { return };
    let minor = minor_version(&log);
    let marked: Vec<_> = log
        .lines()
        .filter(|line| line.contains(",exec,"))
        .map(|line| line.contains("attr-deterministic"))
        .collect();
    assert!(!marked.is_empty() && marked.iter().all(|&is_marked| is_marked == (minor >= 4)), "{log}");
}

/// The log's header gives the count that oneDNN saw when it was first used.
#[test]
fn onednn_sees_the_devices_thread_count() {
    for count in ["1", "3"] {
        let work = |_: &Device| {
            run_layers(&Device::cpu_with_threads(env::var("THREADS").unwrap().parse().unwrap()).unwrap());
        };
        let Some(log) = output_of(&[("THREADS", count)], work) else { return };
        assert!(log.lines().any(|line| line.ends_with(&format!(",nthr:{count}"))), "{log}");
    }
}

#[test]
fn the_single_template_keeps_the_problems_own_types() {
    for run in logged(&[], in_template("single")) {
        run.assert_is(&run.case.whole());
    }
}

#[test]
fn an_unfused_layer_has_separate_primitives() {
    let unfused = |device: &Device, problem: &Problem| {
        let mut bench = Bench::new(device, problem).unwrap();
        let mut timer = bench.unfused(&Bounds::default().template("fused")).unwrap();
        println!("{BEGIN}unfused");
        timer.sample().unwrap();
        println!("{END}");
    };
    // oneDNN has no eltwise from f32 to bf16, so there the separate kernel is a loop, which it does not log.
    for Run { case, executions, .. } in
        logged(&[], unfused).into_iter().filter(|run| run.case.result != "bf16")
    {
        let separate = case
            .chain
            .split('+')
            .map(|name| if matches!(name, "add" | "sum") { "binary" } else { "eltwise" });
        let expected: Vec<_> = [case.primitive].into_iter().chain(separate).collect();
        let found: Vec<_> = executions.iter().map(|(execution, _)| &execution.primitive[..]).collect();
        assert!(
            !found.is_empty() && found.chunks(expected.len()).all(|launch| launch == expected),
            "{case:?}: {:?}",
            &found[..found.len().min(6)]
        );
        assert_eq!(executions[0].0.types["dst"], "f32", "{case:?}");
    }
}

#[test]
fn a_lone_function_is_one_primitive() {
    let mut expected =
        ["exp", "sqrt", "pow:2", "relu"].map(|chain| (format!("{chain} 9x37 f32"), "eltwise")).to_vec();
    for name in ["add", "sub", "mul", "div", "eq", "ne", "gt", "lt", "ge", "le"] {
        let mut forms = vec![" 9x37 f32", " 9x37 f32 arg0.shape=37", ":0.5 9x37 f32", ":arg:x 9x37 f32"];
        forms.extend((name != "div").then_some(":0.5:x 9x37 f32"));
        expected.extend(forms.into_iter().map(|form| (format!("{name}{form}"), "binary")));
    }
    let problems: Vec<_> = expected.iter().map(|(text, _)| text.parse().unwrap()).collect();
    for ((text, primitive), (note, executions)) in
        expected.iter().zip(log_of(&problems, &[], in_template("fused")))
    {
        let [(execution, implementation)] = &executions[..] else {
            panic!("{text} as {note}: {executions:?}")
        };
        assert_eq!(execution.primitive, *primitive, "{text}");
        assert!(implementation.contains("jit") && !note.contains("loop:pointwise"), "{text} as {note}");
    }
}

/// The problem of `text`, with the very weights of `model`.
fn on_weights_of(model: &Problem, text: &str) -> Problem {
    let problem: Problem = text.parse().unwrap();
    let op = match (problem.op().clone(), model.op()) {
        (Op::Conv(conv), Op::Conv(Conv { weights, .. })) => {
            Op::Conv(Conv { weights: weights.clone(), ..conv })
        }
        (Op::MatMul(linear), Op::MatMul(MatMul { weights, .. })) => {
            Op::MatMul(MatMul { weights: weights.clone(), ..linear })
        }
        _ => unreachable!("both are products of one kind"),
    };
    Problem::new(op, problem.post_ops().to_vec(), problem.dst().clone()).unwrap()
}

/// Prepares each layer for two sizes, and once more when nothing holds its packed weights any longer.
fn assert_packs_once(variables: &[(&str, &str)], template: &str) {
    const PREPARING: &str = "preparing: ";
    const LAYERS: [(&str, &str); 8] = [
        ("linear #x96:96x80 u8:f32 gelu wei.layout=ab", "33"),
        ("linear #x96:96x80 u8:f32 src.zp=per:tensor src.zp.data=input", "33"),
        ("linear #x96:96x80 u8:u8:f32", "33"),
        ("linear #x600:600x8 u8:u8:f32 wei.zp=9", "33"),
        ("linear #x16:16x8 s8 add", "33"),
        // Later versions of oneDNN would pick another layout for one row.
        ("linear #x96:96x80 f32", "1"),
        ("conv mb#ic32oc24ih5kh3ph1 u8 relu", "33"),
        ("conv mb#ic3oc8ih18kh3 u8:f32", "33"),
    ];
    let work = |device: &Device| {
        for (layer, size) in LAYERS {
            let [first, second] = ["40", size].map(|size| layer.replace('#', size));
            let first: Problem = first.parse().unwrap();
            let second = on_weights_of(&first, &second);
            let template = if layer.contains(" f32") { "fused" } else { template };
            let logged = |problem: &Problem| {
                println!("{PREPARING}{problem}");
                let prepared = prepare(device, problem, template);
                println!("{END}");
                prepared
            };
            let [original, resized] = [&first, &second].map(logged);
            drop(original);
            run_and_check(device, &resized);
            drop(resized);
            logged(&second);
        }
    };
    let Some(log) = output_of(variables, work) else { return };
    let reorders = |text: &str| text.split(END).next().unwrap().matches(",reorder,").count();
    let packs: Vec<_> = log.split(PREPARING).skip(1).map(|text| reorders(text) > 0).collect();
    assert_eq!(packs, [true, false, true].repeat(LAYERS.len()), "{log}");
}

#[test]
fn another_size_reuses_the_packed_weights() {
    assert_packs_once(&[], "fused");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn on_avx2_another_size_reuses_the_corrected_weights() {
    assert_packs_once(&[("ONEDNN_MAX_CPU_ISA", "AVX2")], "corrected");
}
