//! Each fused form beside its unfused sequence, on each device present. scripts/chart_fused.py draws the result.

use std::time::Duration;

use criterion::{BenchmarkId, Criterion, SamplingMode};
use qfuse::tune::{Bench, Timer};
use qfuse::{Bounds, Device, DeviceKind, Result};

/// Types and post-ops.
const FORMS: [&str; 9] = [
    "s8:s8 relu",
    "s8:s8 add",
    "s8:s8 add+relu",
    "s8:s8 sum",
    "s8:s8 relu6",
    "s8:s8 hardswish",
    "s8:s8 silu",
    "s8:f32 add+relu",
    "s8:bf16 gelu",
];

type Side = for<'a> fn(&'a mut Bench, &Bounds) -> Result<Timer<'a>>;

/// Two layers of ResNet-50 and one of BERT-base, at a batch that suits the device.
fn layers(kind: DeviceKind) -> [String; 3] {
    let batch = if kind == DeviceKind::Cpu { 1 } else { 64 };
    [
        format!("conv mb{batch}ic64oc256ih56oh56kh1"),
        format!("conv mb{batch}ic128oc128ih28oh28kh3ph1"),
        format!("linear {}x768:768x3072", 128 * batch),
    ]
}

fn on_device(criterion: &mut Criterion, device: &Device) -> Result<()> {
    let mut group = criterion.benchmark_group(device.kind().name());
    group.sampling_mode(SamplingMode::Flat).sample_size(10);
    for text in layers(device.kind()).iter().flat_map(|layer| FORMS.map(|form| format!("{layer} {form}"))) {
        let mut bench = Bench::new(device, &text.parse()?)?;
        for (name, side) in [("fused", Bench::fused as Side), ("unfused", Bench::unfused)] {
            // Kernels are compiled only if the benchmark is not filtered out.
            let (mut bench, mut timer) = (Some(&mut bench), None);
            group.bench_function(BenchmarkId::new(name, &text), |bencher| {
                let timer =
                    timer.get_or_insert_with(|| side(bench.take().unwrap(), &Bounds::default()).unwrap());
                bencher.iter_custom(|samples| (0..samples).map(|_| timer.sample().unwrap()).sum());
            });
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_secs(1))
        .configure_from_args();
    for &kind in DeviceKind::ALL.iter().filter(|&&kind| kind != DeviceKind::Reference) {
        match Device::new(kind) {
            Ok(device) => on_device(&mut criterion, &device)?,
            Err(reason) => eprintln!("skipped {reason}"),
        }
    }
    criterion.final_summary();
    Ok(())
}
