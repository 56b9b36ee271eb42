//! The bounds are tight: faults of the size that real kernels have are caught.

use super::*;
use crate::op::{Conv, Op, Operand, PostOp, Problem, Unary};
use crate::tensor::{DType, Quant, Tensor, TensorDesc};

const CONV: &str = "conv mb1ic16oc8ih9oh9kh3ph1";

fn parse(text: &str) -> Problem {
    text.parse().unwrap()
}

fn exact(tensors: &[Tensor]) -> Vec<IntervalTensor> {
    tensors.iter().map(IntervalTensor::exact).collect()
}

/// How many elements could be one step higher or lower without being caught.
fn ambiguous(allowed: &IntervalTensor) -> usize {
    let elements = index::Index::all(allowed.center().dims()).map(|index| allowed.at(&index, DType::load));
    elements.filter(|element| element.low != element.high).count()
}

/// Checks the result of `wrong`, which takes the same inputs, against the bounds of `right`.
fn verdict(right: &Problem, wrong: &Problem) -> Result<(), Mismatch> {
    let inputs = right.random_inputs(1).unwrap();
    right.check(&inputs, None, &evaluate(wrong, &inputs).unwrap()).unwrap()
}

#[test]
fn hardly_any_element_has_two_answers() {
    for chain in ["add+relu", "requantize:s8:0.0293:11+add+relu", "gelu", "silu+mul", "hardswish"] {
        let problem = parse(&format!("{CONV} s8:s8 {chain}"));
        let allowed = intervals(&problem, &exact(&problem.random_inputs(1).unwrap()), None).unwrap();
        assert!(ambiguous(&allowed) <= 2, "{chain}: {} of 648", ambiguous(&allowed));
    }
}

#[test]
fn one_step_off_is_caught_unless_it_is_at_a_tie() {
    let quantize = parse("pointwise 3 f32:s8 dst.scale=0.1 dst.zp=0");
    let inputs = [Tensor::new(&[3], &[0.25_f32, 0.25001, 0.24999]).unwrap()];
    let passes = |result: [i8; 3]| {
        quantize.check(&inputs, None, &Tensor::new(&[3], &result).unwrap()).unwrap().is_ok()
    };
    assert_eq!(evaluate(&quantize, &inputs).unwrap().to_vec::<i8>().unwrap(), [2, 3, 2]);
    assert_eq!([[2, 3, 2], [3, 3, 2]].map(passes), [true; 2]);
    assert_eq!([[2, 2, 2], [2, 3, 3], [1, 3, 2], [4, 3, 2]].map(passes), [false; 4]);
}

#[test]
fn a_dropped_inner_rounding_is_caught() {
    let right = parse(&format!("{CONV} s8:s8 requantize:s8:0.0413:0+add+relu"));
    assert_eq!(verdict(&right, &right), Ok(()));
    assert!(verdict(&right, &parse(&format!("{CONV} s8:s8 clip:-5.2864:5.2451+add+relu"))).is_err());
}

#[test]
fn a_border_of_stored_zeros_is_caught() {
    // The zero point is the least that it can be without being 0.
    let right = parse(&format!("{CONV} s8:s8 src.zp=1"));
    let inputs = right.random_inputs(1).unwrap();
    let padded = TensorDesc::new(DType::S8, &[1, 16, 11, 11]).unwrap();
    let with_border = |border: f64| {
        let pixels = index::Index::all(padded.dims()).map(|index| match *index {
            [n, c, y @ 1..=9, x @ 1..=9] => {
                IntervalTensor::exact(&inputs[0]).at(&[n, c, y - 1, x - 1], DType::load).center
            }
            _ => border,
        });
        let image = Tensor::from_values(padded, pixels).unwrap();
        let result = evaluate(&parse("conv mb1ic16oc8ih11oh9kh3 s8:s8 src.zp=1"), &[image]).unwrap();
        right.check(&inputs, None, &result).unwrap()
    };
    assert_eq!(with_border(1.0), Ok(()));
    assert!(with_border(0.0).is_err());
}

#[test]
fn floats_get_a_few_units_in_the_last_place_and_copies_get_none() {
    for (text, allowed, caught) in [("mul:3 1 f32", 2, 8), ("tanh 1 f32", 4, 20), ("relu 1 f32", 0, 1)] {
        let (problem, inputs) = (parse(text), [Tensor::new(&[1], &[0.7_f32]).unwrap()]);
        let right = evaluate(&problem, &inputs).unwrap().to_vec::<f32>().unwrap()[0];
        let passes = |units: u32| {
            let result = Tensor::new(&[1], &[f32::from_bits(right.to_bits() + units)]).unwrap();
            problem.check(&inputs, None, &result).unwrap().is_ok()
        };
        assert!(passes(allowed) && !passes(caught), "{text}");
    }
}

#[test]
fn nan_is_required_where_it_is_right_and_refused_elsewhere() {
    let (sqrt, inputs) = (parse("sqrt 2 f32"), [Tensor::new(&[2], &[-1_f32, 4.0]).unwrap()]);
    let passes =
        |result: [f32; 2]| sqrt.check(&inputs, None, &Tensor::new(&[2], &result).unwrap()).unwrap().is_ok();
    assert_eq!([[f32::NAN, 2.0], [0.0, 2.0], [f32::NAN; 2]].map(passes), [true, false, false]);
}

#[test]
fn large_integers_are_compared_exactly() {
    let (neg, inputs) = (parse("neg 1 s64"), [Tensor::new(&[1], &[i64::MAX]).unwrap()]);
    let verdict = neg.check(&inputs, None, &Tensor::new(&[1], &[i64::MIN]).unwrap()).unwrap();
    assert!(verdict.unwrap_err().to_string().contains("is -9223372036854775808, not -9223372036854775807"));
}

#[test]
fn intervals_chain_through_a_layer_as_it_is_written() {
    let fused = parse(&format!("{CONV} s8:s8 relu"));
    let (Op::Conv(conv), inputs) = (fused.op(), fused.random_inputs(1).unwrap()) else { unreachable!() };
    let float = |dims: &[usize]| Operand::new(TensorDesc::new(DType::F32, dims).unwrap());
    let run = |op, post_ops: Vec<PostOp>, dst, inputs: &[IntervalTensor]| {
        intervals(&Problem::new(op, post_ops, dst).unwrap(), inputs, None).unwrap()
    };
    let src = run(Op::Pointwise { src: conv.src.clone() }, vec![], float(conv.src.dims()), &exact(&inputs));
    let weights = run(Op::Pointwise { src: conv.weights.clone() }, vec![], float(conv.weights.dims()), &[]);
    let as_floats = Conv { src: float(conv.src.dims()), weights: float(conv.weights.dims()), ..conv.clone() };
    let sums = [run(Op::Conv(as_floats), vec![], float(fused.dst().dims()), &[src, weights])];
    let quantized =
        |dst| run(Op::Pointwise { src: float(fused.dst().dims()) }, vec![Unary::Relu.into()], dst, &sums);

    let result = evaluate(&fused, &inputs).unwrap();
    let as_written = quantized(fused.dst().clone());
    assert_eq!(as_written.check(&result), Ok(()));
    assert!(ambiguous(&as_written) <= 6, "{} of 648", ambiguous(&as_written));
    let Quant { scale, zero_point } = fused.dst().fixed_quant().unwrap();
    assert!(
        quantized(fused.dst().clone().quantized(Quant::new(scale * 1.002, zero_point)))
            .check(&result)
            .is_err()
    );
}

#[test]
fn a_tie_in_one_problem_widens_only_the_sums_that_read_it() {
    let real = Tensor::new(&[2, 2], &[0.25_f32, 0.1, 0.2, 0.1]).unwrap();
    let src =
        intervals(&parse("pointwise 2x2 f32:s8 dst.scale=0.1 dst.zp=0"), &exact(&[real]), None).unwrap();
    let weights = IntervalTensor::exact(&Tensor::new(&[2, 1], &[10_i8, 1]).unwrap());
    let product = parse("linear 2x2:2x1 s8:s32 src.zp=0 wei.data=input bias=none");
    let sums = intervals(&product, &[src, weights], None).unwrap();
    let passes = |result: [i32; 2]| sums.check(&Tensor::new(&[2, 1], &result).unwrap()).is_ok();
    assert_eq!([[21, 21], [31, 21], [32, 21], [21, 22]].map(passes), [true, true, false, false]);
}

#[test]
fn signed_nibbles_are_read_low_half_first_with_a_short_last_block() -> crate::Result<()> {
    // Each column has 17 weights: -8 and 7 in turn, and then -1. The last half byte is not a weight.
    let bytes = Tensor::new(&[9, 2], &[&[0x78_i8; 16][..], &[0x3f; 2]].concat())?;
    let row =
        Tensor::from_values(crate::TensorDesc::new(crate::DType::F32, &[1, 17])?, (1..=17).map(f64::from))?;
    let problem = crate::qlinear(*row.desc(), crate::op::Operand::constant(bytes).packed(4, Some(16)))
        .weight_scale(Tensor::new(&[2, 2], &[1_f32, 2.0, 10.0, 100.0])?)
        .weight_zero_point(Tensor::new(&[2, 2], &[0_f32, 0.5, 0.0, -3.0])?)
        .output(crate::DType::F32)?;
    // The odd numbers to 15 add up to 64, and the even ones to 16 to 72.
    let expected = [-8.0 * 64.0 + 7.0 * 72.0 - 170.0, 2.0 * (-8.5 * 64.0 + 6.5 * 72.0) + 3400.0];
    assert_eq!(super::evaluate(&problem, &[row])?.to_vec::<f32>()?, expected);
    Ok(())
}
