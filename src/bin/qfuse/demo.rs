//! `qfuse demo`: a small residual network that reads handwritten digits, from its graph to its speed.

use std::io::Cursor;

use qfuse::graph::Graph;
use qfuse::plan::{Plan, Runner};
use qfuse::tune::{Bench, Workload};
use qfuse::{Bounds, DType, Device, Result, Tensor, onnx};
use serde_json::json;

use super::args::{Common, Setup};
use super::bench::Times;
use super::console::{self, duration, print, progress, say};
use super::npz::Npz;
use super::{explain, model};

const MODEL: &[u8] = include_bytes!("../../../assets/digits.onnx");
const HELD_OUT: &[u8] = include_bytes!("../../../assets/digits_held_out.npz");
const SIDE: usize = 8;
const CLASSES: usize = 10;

pub fn demo(common: &Common) -> Result<()> {
    let mut held_out = Npz::new(Cursor::new(HELD_OUT))?;
    let images = [held_out.tensor("image", DType::F32)?];
    let labels: Vec<_> = held_out.tensor("label", DType::S64)?.values().map(|label| label as usize).collect();
    let shapes = [("image".into(), images[0].dims().to_vec())].into();
    let graph = onnx::load_bytes(MODEL, &onnx::Options { shapes, ..onnx::Options::default() })?;
    let device = common.suited(&common.open_device()?, Workload::Graph(&graph), &Setup::default())?;
    let runner = |fuse| Runner::new(model::plan(&device, &graph, &Setup::default(), fuse)?);
    let is_text = !common.json;

    let mut fused = runner(true)?;
    if is_text {
        say!("qfuse on {}: {}", device.kind(), device.description())?;
        show_fusion(fused.plan())?;
    }

    let read = digits(&fused.run(&images)?[0]);
    let right = agreements(&read, &labels);
    let as_onnx_runtime = agreements(&read, &digits(&held_out.tensor("logits", DType::F32)?));
    if is_text {
        say!("\nIt reads digits that it was not trained on:\n")?;
        show_digits(&images[0], &read)?;
        let (all, percent) = (labels.len(), 100.0 * right as f64 / labels.len() as f64);
        say!(
            "\n  {right} of {all} are right ({percent:.1}%), and {as_onnx_runtime} are read as ONNX Runtime reads them."
        )?;
    }

    let bar = progress("timing");
    bar(0, 2);
    let mut unfused = runner(false)?;
    let [fused_time, unfused_time] = [&mut fused, &mut unfused].map(|runner| runner.timer(&images)?.median());
    let network = Times { fused: Some(fused_time?), unfused: Some(unfused_time?) };
    bar(1, 2);
    let (layer_text, layer) = time_layer(&device)?;
    drop(bar);
    if is_text {
        say!("\nFused, the values between operations never go to memory:\n")?;
        let network_text = format!("this network, on all {} images", labels.len());
        show_times([(network_text, network), (format!("a ResNet-50 layer: {layer_text}"), layer)])?;
        return say!("\nNext: qfuse explain MODEL.onnx, and qfuse run, verify or bench.");
    }
    print(json!({
        "device": device.kind().name(),
        "operations": graph.problems().count(),
        "steps": fused.plan().steps().len(),
        "images": labels.len(),
        "right": right,
        "same_as_onnx_runtime": as_onnx_runtime,
        "network": network.json(),
        "layer": layer.json(),
    }))
}

/// Each kernel beside the operations that it replaced.
fn show_fusion(plan: &Plan) -> Result<()> {
    let (fused, original) = (plan.fused(), plan.fused().original());
    let (before, after) = (original.problems().count(), plan.steps().len());
    say!(
        "\nA small residual network in int8 has {before} operations as it was exported. They fuse into {after} kernels:\n"
    )?;
    let row = |(value, _)| {
        let replaced = fused.replaced(value).into_iter().filter(|&node| original[node].problem().is_some());
        let words: Vec<_> = replaced.map(|node| short_name(original, node)).collect();
        let node = &fused.graph()[value];
        [words.join(" "), "->".into(), node.summary(), node.desc().to_string()]
    };
    console::table(
        ["before (Q quantizes, DQ dequantizes)", "", "after", "result"],
        fused.graph().problems().map(row),
    )?;
    say!("\n  {}", explain::memory(plan))
}

fn short_name(graph: &Graph, node: qfuse::graph::Value) -> String {
    match graph[node].summary().as_str() {
        "quantize" => "Q".into(),
        "dequantize" => "DQ".into(),
        summary => summary.into(),
    }
}

/// The class with the largest logit, for each image.
fn digits(logits: &Tensor) -> Vec<usize> {
    let largest =
        |row: &[f64]| (0..CLASSES).fold(0, |best, class| if row[class] > row[best] { class } else { best });
    logits.values().collect::<Vec<_>>().chunks(CLASSES).map(largest).collect()
}

fn agreements(some: &[usize], others: &[usize]) -> usize {
    some.iter().zip(others).filter(|(one, other)| one == other).count()
}

/// The first few images, each above what it was read as.
fn show_digits(images: &Tensor, read: &[usize]) -> Result<()> {
    const SHOWN: usize = 8;
    let pixels: Vec<_> = images.values().take(SHOWN * SIDE * SIDE).collect();
    let middle = (pixels.iter().copied().fold(f64::MAX, f64::min)
        + pixels.iter().copied().fold(f64::MIN, f64::max))
        / 2.0;
    let is_ink = |image: &[f64], row: usize, column: usize| usize::from(image[row * SIDE + column] > middle);
    // A character is about twice as high as it is wide, so it holds two rows.
    for row in (0..SIDE).step_by(2) {
        let strip = |image: &[f64]| -> String {
            let pair = |column| {
                [' ', '▀', '▄', '█'][is_ink(image, row, column) + 2 * is_ink(image, row + 1, column)]
            };
            "  ".chars().chain((0..SIDE).map(pair)).collect()
        };
        say!("{}", pixels.chunks(SIDE * SIDE).map(strip).collect::<String>().trim_end())?;
    }
    say!("{}", read[..SHOWN].iter().map(|digit| format!("  {digit:^SIDE$}")).collect::<String>().trim_end())
}

/// The last convolution of a block in ResNet-50's first stage, with as many images as keep the device busy.
fn time_layer(device: &Device) -> Result<(String, Times)> {
    let batch = if device.is_gpu() { 64 } else { 1 };
    let text = format!("conv mb{batch}ic64oc256ih56oh56kh1 s8:s8 add+relu");
    let (mut bench, bounds) = (Bench::new(device, &text.parse()?)?, Bounds::default());
    let fused = Some(bench.fused(&bounds)?.median()?);
    Ok((text, Times { fused, unfused: Some(bench.unfused(&bounds)?.median()?) }))
}

fn show_times(rows: [(String, Times); 2]) -> Result<()> {
    let row = |(what, times): (String, Times)| {
        let [fused, unfused] =
            [times.fused, times.unfused].map(|time| time.map(duration).unwrap_or_default());
        [what, fused, unfused, times.speedup().map(|ratio| format!("{ratio:.1}x")).unwrap_or_default()]
    };
    console::table(["", ">fused", ">unfused", ">speedup"], rows.map(row))
}
