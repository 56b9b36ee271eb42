//! Each function of floats on its own, at every pair of edge values. That is where oneDNN's primitives go wrong, each
//! instruction set in its own way, and where vectorised loops part from the C library.

use qfuse::{Bounds, Device, DeviceKind, Problem, Tensor};

use crate::open;
use crate::trial::Trial;

/// Nothing here stops a scan from choosing the primitive. The count is odd, so that rows end inside a vector.
const ORDINARY: [f32; 17] =
    [0.0, -0.0, 1.0, -1.0, 1.000_1, 0.999, 0.1, 0.5, -0.5, 2.0, 3.0, -3.0, -7.0, 85.9, -85.9, 1e-39, -1e-39];

/// Each joins the ordinary values in turn, since one would hide the others from a scan.
const EXTREME: [f32; 7] = [-87.0, 88.5, 1e9, f32::MAX, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];

/// Their results are defined to the bit, with the sign of a zero.
const EXACT_BINARY: [&str; 13] =
    ["add", "sub", "mul", "div", "eq", "ne", "gt", "lt", "ge", "le", "remainder", "fmod", "floor_divide"];

/// The source varies down its columns, and an argument along its rows.
fn trial(problem: &Problem, values: &[f32]) -> Trial {
    let inputs = problem.inputs().iter().enumerate().map(|(input, &desc)| {
        let period = if input == 0 { values.len() } else { 1 };
        Tensor::from_values(desc, (0..).map(|at| values[at / period % values.len()].into())).unwrap()
    });
    Trial { problem: problem.clone(), inputs: inputs.collect(), before: None }
}

/// In `form`, `SIDE` stands for the number of values, and `SHAPE` for a square of that side.
fn first_fault(device: &Device, form: &str, value_sets: &[Vec<f32>]) -> Option<String> {
    let side = value_sets[0].len();
    let text = form.replace("SHAPE", "SIDExSIDE").replace("SIDE", &side.to_string());
    let (problem, reference): (Problem, _) = (text.parse().unwrap(), open(DeviceKind::Reference));
    let name = problem.post_ops()[0].name();
    let is_exact = (EXACT_BINARY.contains(&name) || matches!(name, "neg" | "sqrt")) && text.contains(" f32");
    let bits =
        |result: &Tensor| result.values().map(|x| (!x.is_nan()).then(|| x.to_bits())).collect::<Vec<_>>();
    for config in device.configurations(&problem, &Bounds::default()).unwrap() {
        let prepared = device.prepare_with(&problem, &config).unwrap();
        for values in value_sets {
            let (trial, context) =
                (trial(&problem, values), format!("{text} as {}", prepared.implementation()));
            let result = trial.run(device, &prepared).unwrap_or_else(|error| panic!("{context}: {error}"));
            if let Err(mismatch) = trial.check(&result) {
                return Some(format!("{context}: {mismatch}"));
            }
            if is_exact {
                let expected = trial.run(&reference, &reference.prepare(&problem).unwrap()).unwrap();
                let wrong = bits(&result).into_iter().zip(bits(&expected)).position(|(a, b)| a != b);
                if let Some(at) = wrong {
                    return Some(format!(
                        "{context}: other bits at {} and {}",
                        values[at / side],
                        values[at % side]
                    ));
                }
            }
        }
    }
    None
}

fn conforms(device: &Device) {
    let (ordinary, all) = ([ORDINARY.to_vec()], [[&ORDINARY[..], &EXTREME, &[1e-45]].concat()]);
    let one_extreme = EXTREME.map(|extreme| [&ORDINARY[..], &[extreme, 4.0]].concat());
    let mut faults = Vec::new();
    let mut check =
        |form: &str, value_sets: &[Vec<f32>]| faults.extend(first_fault(device, form, value_sets));
    for dtype in ["f32", "bf16"] {
        for name in "exp log sqrt erf neg pow:2 abs relu sigmoid tanh silu gelu gelu_tanh round sin cos atan"
            .split(' ')
        {
            let form = format!("{name} SHAPE {dtype}");
            check(&form, &ordinary);
            check(&form, &one_extreme);
        }
        for name in EXACT_BINARY.iter().chain(&["pow", "min", "max"]) {
            for terms in ["", ":arg:x"] {
                check(&format!("{name}{terms} SHAPE {dtype}"), &all);
                check(&format!("{name}{terms} SHAPE {dtype} arg0.shape=SIDE"), &all);
            }
            for terms in [":0", ":-0.5", ":3:x", ":inf", ":NaN"] {
                check(&format!("{name}{terms} SHAPE {dtype}"), &all);
            }
        }
        // One divisor of 0 or one huge quotient sends a whole block to the C library.
        for name in ["remainder", "fmod", "floor_divide"] {
            check(&format!("{name} SHAPE {dtype}"), &[ORDINARY[2..15].to_vec()]);
            check(&format!("{name}:-0.1 SHAPE {dtype}"), &ordinary);
        }
    }
    for form in
        ["gt SHAPE f32:f32", "ge SHAPE f32 arg0.type=bf16", "div SHAPE bf16 arg0.type=f32 arg0.shape=SIDE"]
    {
        check(form, &all);
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

/// The reference's bounds would let this be 0.
fn exp_reaches_the_least_normal_numbers(device: &Device) {
    let trial = trial(&"exp 1 f32".parse().unwrap(), &[-87.0]);
    let result = trial.run(device, &device.prepare(&trial.problem).unwrap()).unwrap();
    assert!((result.values().next().unwrap() / (-87_f64).exp() - 1.0).abs() < 1e-5);
}

#[test]
fn cpu() {
    let device = Device::cpu_with_threads(3).unwrap();
    conforms(&device);
    exp_reaches_the_least_normal_numbers(&device);
}

#[test]
#[ignore = "needs an Intel GPU, or oneDNN's SYCL build"]
fn intel() {
    conforms(&open(DeviceKind::Intel));
}
