//! A second opinion on the reference: each definition written straight down in `f64`, sharing no code with it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::f64::consts::{FRAC_2_PI, SQRT_2};

use approx::relative_eq;
use qfuse::op::{
    Attention, Binary, CachedAttention, Conv, Normalization, Op, Operand, Param, Pooling, PostOp,
    QuantParameter, Reduction, Source, Taps, Term, Ternary, Unary, Window,
};
use qfuse::{DType, Quant, Tensor, TensorDesc};

use crate::trial::{Outcome, Trial};

/// The naive result must be one that the reference allows, and nearly all of it must be the reference's own.
pub fn check(trial: &Trial, result: &Tensor) -> Outcome {
    let naive = evaluate(trial)?;
    trial.check(&naive)?;
    let tolerance = if result.dtype().is_float() { 1e-5 } else { 0.0 };
    let is_near = |a: f64, b: f64| {
        relative_eq!(a, b, epsilon = tolerance, max_relative = 1e-5) || a.is_nan() && b.is_nan()
    };
    // The others are roundings that fell the other way, which averages of a few integers often do.
    let differing = naive.values().zip(result.values()).filter(|&(a, b)| !is_near(a, b)).count();
    if differing > result.desc().len().div_ceil(10) {
        return Err(format!("{differing} elements differ: {result:?}, not {naive:?}").into());
    }
    Ok(())
}

/// Row-major values that broadcast.
struct Array<T = f64> {
    dims: Vec<usize>,
    values: Vec<T>,
}

impl<T: Copy> Array<T> {
    fn at(&self, index: &[usize]) -> T {
        let axes = self.dims.iter().zip(&index[index.len() - self.dims.len()..]);
        self.values[axes.fold(0, |flat, (&dim, &at)| flat * dim + if dim == 1 { 0 } else { at })]
    }
}

fn indices(dims: &[usize]) -> Vec<Vec<usize>> {
    dims.iter().fold(vec![vec![]], |starts, &dim| {
        starts.iter().flat_map(|start| (0..dim).map(move |at| [&start[..], &[at]].concat())).collect()
    })
}

fn with(index: &[usize], axis: usize, at: usize) -> Vec<usize> {
    [&index[..axis], &[at], &index[axis + 1..]].concat()
}

impl Trial {
    fn stored<'a>(&'a self, operand: &'a Operand) -> &'a Tensor {
        match &operand.source {
            Source::Constant(tensor) => tensor,
            Source::Input(position) => &self.inputs[*position],
        }
    }

    fn parameter<T: Copy + Into<f64>>(&self, param: &Param<T>) -> Array {
        match param {
            Param::Fixed(value) => Array { dims: vec![], values: vec![(*value).into()] },
            Param::Tensor(tensor) => {
                Array { dims: tensor.dims().into(), values: self.stored(tensor).values().collect() }
            }
        }
    }

    fn real(&self, operand: &Operand) -> Array {
        let (scale, zero) = (self.parameter(operand.scale()), self.parameter(operand.zero_point()));
        if let (bits @ 4, block) | (bits, block @ Some(_)) = operand.packing() {
            let bytes =
                Array { dims: operand.dims().into(), values: self.stored(operand).values().collect() };
            let dims = vec![self.problem.op().operands()[0].dims().last().copied().unwrap(), bytes.dims[1]];
            let weight = |at: Vec<usize>| {
                let (byte, group) =
                    (bytes.at(&[at[0] * bits / 8, at[1]]), [block.map_or(0, |block| at[0] / block), at[1]]);
                let lowest = if operand.dtype() == DType::S8 { -8.0 } else { 0.0 };
                let level = match (bits, at[0] % 2) {
                    (4, 0) => (byte - lowest).rem_euclid(16.0) + lowest,
                    (4, _) => (byte / 16.0).floor(),
                    _ => byte,
                };
                (level - zero.at(&group)) * scale.at(&group)
            };
            return Array { values: indices(&dims).into_iter().map(weight).collect(), dims };
        }
        let values = self.stored(operand).values().zip(indices(operand.dims()));
        Array {
            dims: operand.dims().into(),
            values: values.map(|(x, at)| (x - zero.at(&at)) * scale.at(&at)).collect(),
        }
    }

    fn whole(&self, operand: &Operand) -> Array<i64> {
        let tensor = self.stored(operand);
        let values = tensor.to_vec().unwrap_or_else(|_| tensor.values().map(|x| x as i64).collect());
        Array { dims: operand.dims().into(), values }
    }
}

fn evaluate(trial: &Trial) -> Outcome<Tensor> {
    let (op, dst) = (trial.problem.op(), trial.problem.dst());
    let (at, desc) = (indices(dst.dims()), TensorDesc::new(dst.dtype(), dst.dims())?);
    let is_whole = |operand: &Operand| !operand.dtype().is_float() && operand.quantization.is_none();
    let is_real = matches!(op, Op::Reduce { kind: Reduction::Mean | Reduction::AbsMax, .. });
    if is_whole(dst) && op.operands().into_iter().all(is_whole) && !is_real {
        let whole = |operand: &Operand| {
            let array = trial.whole(operand);
            at.iter().map(|at| array.at(at)).collect::<Vec<_>>()
        };
        let first = match op {
            Op::Pointwise { src } => whole(src),
            _ => first_values(trial, op, &at).into_iter().map(|x| x as i64).collect(),
        };
        let values = chain(trial, trial.problem.post_ops(), first, whole, |x| x as i64, on_integers);
        let values =
            values.into_iter().map(|x| if dst.dtype() == DType::Bool { i64::from(x != 0) } else { x });
        let bytes: Vec<u8> =
            values.flat_map(|x| x.to_le_bytes().into_iter().take(dst.dtype().size())).collect();
        return Ok(Tensor::from_bytes(desc, &bytes)?);
    }
    let values = real_chain(trial, trial.problem.post_ops(), first_values(trial, op, &at), &at);
    if dst.quantization.is_none() {
        return Ok(Tensor::from_values(desc, values)?);
    }
    let (scale, zero) = (trial.parameter(dst.scale()), trial.parameter(dst.zero_point()));
    Ok(Tensor::from_values(
        desc,
        values.iter().zip(&at).map(|(x, at)| steps(x / scale.at(at)) + zero.at(at)),
    )?)
}

fn real_chain(trial: &Trial, post_ops: &[PostOp], first: Vec<f64>, at: &[Vec<usize>]) -> Vec<f64> {
    let real = |operand: &Operand| {
        let array = trial.real(operand);
        at.iter().map(|at| array.at(at)).collect()
    };
    // Each step keeps to the range of `f32`.
    chain(trial, post_ops, first, real, f64::from, |step, x| (on_floats(step, x) as f32).into())
}

fn probabilities(trial: &Trial, attention: &Attention) -> Array {
    let (query, key) = (trial.real(&attention.query), trial.real(&attention.key));
    let (dst, keys) = (trial.problem.dst().dims(), key.dims[key.dims.len() - 1]);
    let dims = with(dst, dst.len() - 1, keys);
    let at = indices(&dims);
    let scores =
        real_chain(trial, &attention.scores, at.iter().map(|at| multiply(&query, &key, at)).collect(), &at);
    let shares = scores.chunks(keys.max(1)).flat_map(|row| {
        let peak = reduce(Reduction::Max, row);
        let total: f64 = row.iter().map(|score| (score - peak).exp()).sum();
        row.iter().map(move |score| (score - peak).exp() / total)
    });
    Array { values: real_chain(trial, &attention.probabilities, shares.collect(), &at), dims }
}

fn steps(x: f64) -> f64 {
    if x.is_nan() { 0.0 } else { x.round_ties_even() }
}

/// Applies each post-op to the whole tensor.
fn chain<T: Copy>(
    trial: &Trial,
    post_ops: &[PostOp],
    first: Vec<T>,
    read: impl Fn(&Operand) -> Vec<T>,
    number: fn(f32) -> T,
    apply: fn(&PostOp, &[T]) -> T,
) -> Vec<T> {
    let (len, mut history) = (first.len(), vec![first]);
    for step in post_ops {
        let terms = step.terms().iter().map(|term| match term {
            Term::Previous => history[history.len() - 1].clone(),
            Term::Earlier(steps) => history[*steps].clone(),
            Term::Scalar(value) => vec![number(*value); len],
            Term::Tensor(operand) => read(operand),
            Term::Destination(quant) => {
                read(&Operand::constant(trial.before.clone().unwrap()).quantized(*quant))
            }
            _ => unimplemented!("{term:?}"),
        });
        let terms: Vec<_> = terms.collect();
        history.push(
            (0..len).map(|at| apply(step, &terms.iter().map(|term| term[at]).collect::<Vec<_>>())).collect(),
        );
    }
    history.pop().unwrap()
}

fn first_values(trial: &Trial, op: &Op, at: &[Vec<usize>]) -> Vec<f64> {
    let dst = trial.problem.dst().dims();
    if let Op::Gate(gate) = op {
        let last = dst.len() - 1;
        let further: Vec<_> = at.iter().map(|at| with(at, last, at[last] + dst[last])).collect();
        let halves =
            first_values(trial, &gate.op, at).into_iter().zip(first_values(trial, &gate.op, &further));
        let round = |x| gate.rounding.map_or(x, |rounding| on_floats(&rounding.into(), &[x]));
        return halves.map(|(a, b)| on_floats(&gate.activation.into(), &[round(a)]) * round(b)).collect();
    }
    if let Op::Attention(attention) = op {
        let (shares, values) = (probabilities(trial, attention), trial.real(&attention.value));
        return at.iter().map(|at| multiply(&shares, &values, at)).collect();
    }
    let arrays: Vec<_> = op.operands().into_iter().map(|operand| trial.real(operand)).collect();
    let src = &arrays[0];
    let bias = |at: &[usize], weights_at: &[usize], channel: usize| {
        let (Some(bias), [src, weights, operand]) = (arrays.get(2), &op.operands()[..]) else { return 0.0 };
        let value = bias.at(&[channel]);
        if operand.dtype() != DType::S32 || operand.quantization.is_some() {
            return value;
        }
        value * trial.parameter(src.scale()).at(at) * trial.parameter(weights.scale()).at(weights_at)
    };
    let moments = RefCell::new(HashMap::new());
    let value = |at: &Vec<usize>| match op {
        Op::Conv(conv) => convolve(conv, src, &arrays[1], at) + bias(at, &[at[1], 0, 0, 0], at[1]),
        Op::MatMul(_) => multiply(src, &arrays[1], at) + bias(at, at, at[at.len() - 1]),
        Op::Pointwise { .. } => src.at(at),
        Op::Pool { kind, window, .. } => pool(*kind, window, src, at),
        Op::Reduce { kind, .. } => {
            let is_mine =
                |other: &Vec<usize>| (0..at.len()).all(|axis| dst[axis] == 1 || other[axis] == at[axis]);
            let all = indices(&src.dims).into_iter().filter(is_mine).map(|other| src.at(&other));
            reduce(*kind, &all.collect::<Vec<_>>())
        }
        Op::DynamicQuant { kind, .. } => {
            let [low, high] = [f64::min, f64::max].map(|pick| src.values.iter().copied().fold(0.0, pick));
            let scale = if low == high { 1.0 } else { (high - low) / 255.0 };
            if *kind == QuantParameter::Scale { scale } else { -low / scale }
        }
        Op::Softmax { axis, .. } => {
            src.at(at).exp() / (0..dst[*axis]).map(|other| src.at(&with(at, *axis, other)).exp()).sum::<f64>()
        }
        Op::Norm { kind, epsilon, .. } => {
            let (last, length) = (at.len() - 1, dst[at.len() - 1]);
            let row =
                &src.values[at[..last].iter().zip(dst).fold(0, |flat, (at, dim)| flat * dim + at) * length..];
            let (mean, variance) = *moments.borrow_mut().entry(at[..last].to_vec()).or_insert_with(|| {
                let mean =
                    if *kind == Normalization::Rms { 0.0 } else { reduce(Reduction::Mean, &row[..length]) };
                (mean, row[..length].iter().map(|x| (x - mean).powi(2)).sum::<f64>() / length as f64)
            });
            (src.at(at) - mean) / (variance + f64::from(*epsilon)).sqrt()
        }
        Op::Gather { axis, .. } => {
            src.at(&with(at, *axis, arrays[1].at(at).rem_euclid(src.dims[*axis] as f64) as usize))
        }
        Op::Scatter { axis, combine, .. } => {
            let updates = (0..arrays[2].dims[*axis]).map(|update| with(at, *axis, update));
            let mine = updates
                .filter(|update| arrays[1].at(update).rem_euclid(dst[*axis] as f64) == at[*axis] as f64);
            mine.map(|update| arrays[2].at(&update))
                .fold(src.at(at), |old, new| combine.map_or(new, |function| binary(function, old, new)))
        }
        Op::CachedAttention(attention) => {
            cached_attention(attention, &|operand, index| arrays[operand].at(index), [at[0], at[1]])[at[2]]
        }
        Op::CumSum { axis, .. } => (0..=at[*axis]).map(|other| src.at(&with(at, *axis, other))).sum(),
        Op::TopK { axis, largest, .. } => {
            let key =
                |&position: &usize| src.at(&with(at, *axis, position)) * if *largest { -1.0 } else { 1.0 };
            let mut positions = Vec::from_iter(0..src.dims[*axis]);
            positions.sort_by(|a, b| key(a).partial_cmp(&key(b)).unwrap());
            positions[at[*axis]] as f64
        }
        Op::Concat { axis, .. } => {
            let mut slices =
                arrays.iter().flat_map(|part| (0..part.dims[*axis]).map(move |slice| (part, slice)));
            slices.nth(at[*axis]).map(|(part, slice)| part.at(&with(at, *axis, slice))).unwrap()
        }
        Op::Resample { axes, fill, .. } => resample(axes, (*fill).into(), src, at),
        _ => unimplemented!("{op:?}"),
    };
    at.iter().map(value).collect()
}

/// Where a tap of the window at `at` falls along an axis, with the image starting at 0.
fn tap_position(window: &Window, at: &[usize], axis: usize, tap: usize) -> isize {
    (at[2 + axis] * window.stride[axis] + tap * window.dilation[axis]) as isize
        - window.pad_before[axis] as isize
}

fn convolve(Conv { window, groups, .. }: &Conv, src: &Array, weights: &Array, at: &[usize]) -> f64 {
    let (&[_, channels, height, width], &[outputs, depth, rows, columns]) =
        (&src.dims[..], &weights.dims[..])
    else {
        unreachable!()
    };
    let (first_channel, mut sum) = (at[1] / (outputs / groups) * depth, 0.0);
    for tap in 0..rows * columns {
        let (y, x) = (tap_position(window, at, 0, tap / columns), tap_position(window, at, 1, tap % columns));
        if (0..height as isize).contains(&y) && (0..width as isize).contains(&x) {
            for channel in 0..depth {
                let pixel =
                    ((at[0] * channels + first_channel + channel) * height + y as usize) * width + x as usize;
                sum += src.values[pixel] * weights.values[(at[1] * depth + channel) * rows * columns + tap];
            }
        }
    }
    sum
}

fn multiply(src: &Array, weights: &Array, at: &[usize]) -> f64 {
    let (last, mut left, mut right, mut sum) = (at.len() - 1, at.to_vec(), at.to_vec(), 0.0);
    for k in 0..src.dims[src.dims.len() - 1] {
        (left[last], right[last - 1]) = (k, k);
        sum += src.at(&left) * weights.at(&right);
    }
    sum
}

fn pool(kind: Pooling, window: &Window, src: &Array, at: &[usize]) -> f64 {
    let mut values = Vec::new();
    for tap in indices(&window.kernel) {
        let pixel = [0, 1].map(|axis| tap_position(window, at, axis, tap[axis]));
        if (0..2).all(|axis| (0..src.dims[2 + axis] as isize).contains(&pixel[axis])) {
            values.push(src.at(&[at[0], at[1], pixel[0] as usize, pixel[1] as usize]));
        } else if kind == Pooling::AverageWithPadding
            && (0..2).all(|axis| pixel[axis] < (src.dims[2 + axis] + window.pad_after[axis]) as isize)
        {
            values.push(0.0);
        }
    }
    reduce(if kind == Pooling::Max { Reduction::Max } else { Reduction::Mean }, &values)
}

fn reduce(kind: Reduction, values: &[f64]) -> f64 {
    match kind {
        Reduction::Mean => values.iter().sum::<f64>() / values.len() as f64,
        Reduction::Sum => values.iter().sum(),
        Reduction::Max => values.iter().copied().fold(f64::NEG_INFINITY, f64::max),
        Reduction::Min => values.iter().copied().fold(f64::INFINITY, f64::min),
        Reduction::AbsMax => values.iter().fold(0.0, |largest, value| value.abs().max(largest)),
        _ => unimplemented!("{kind:?}"),
    }
}

fn resample(axes: &[Option<Taps>], fill: f64, src: &Array, at: &[usize]) -> f64 {
    let counts: Vec<_> =
        axes.iter().map(|taps| taps.as_ref().map_or(1, |taps| taps.indices.dims()[1])).collect();
    let term = |taps: Vec<usize>| {
        let (mut from, mut weight) = (at.to_vec(), 1.0);
        for (axis, table) in axes.iter().enumerate() {
            let Some(table) = table else { continue };
            let entry = |tensor: &Tensor| tensor.values().nth(at[axis] * counts[axis] + taps[axis]).unwrap();
            from[axis] = entry(&table.indices) as isize as usize;
            weight *= table.weights.as_ref().map_or(1.0, entry);
        }
        weight * if from.iter().zip(&src.dims).all(|(at, dim)| at < dim) { src.at(&from) } else { fill }
    };
    indices(&counts).into_iter().map(term).sum()
}

fn on_floats(step: &PostOp, terms: &[f64]) -> f64 {
    match (step, terms) {
        (PostOp::Unary(function, _), &[x]) => unary(*function, x),
        (PostOp::Binary(function, _), &[a, b]) => binary(*function, a, b),
        (PostOp::Ternary(Ternary::Where, _), &[a, b, c]) => [b, c][usize::from(a == 0.0)],
        (PostOp::Ternary(Ternary::Lerp, _), &[a, b, c]) if c.abs() < 0.5 => a + c * (b - a),
        (PostOp::Ternary(Ternary::Lerp, _), &[a, b, c]) => b - (1.0 - c) * (b - a),
        _ => unimplemented!("{step:?}"),
    }
}

fn unary(function: Unary, x: f64) -> f64 {
    let nearest = |dtype, x| {
        Tensor::from_values(TensorDesc::new(dtype, &[]).unwrap(), [x]).unwrap().values().sum::<f64>()
    };
    match function {
        Unary::Relu => x.clamp(0.0, f64::INFINITY),
        Unary::Clip { low, high } => x.clamp(low.into(), high.into()),
        Unary::LeakyRelu { slope } => x * if x < 0.0 { slope.into() } else { 1.0 },
        Unary::HardSigmoid { alpha, beta } => (f64::from(alpha) * x + f64::from(beta)).clamp(0.0, 1.0),
        Unary::HardSwish => x * (x + 3.0).clamp(0.0, 6.0) / 6.0,
        Unary::Sigmoid => (1.0 + (-x).exp()).recip(),
        Unary::Tanh => x.tanh(),
        Unary::Silu => x * unary(Unary::Sigmoid, x),
        Unary::Gelu => x * libm::erfc(-x / SQRT_2) / 2.0,
        Unary::GeluTanh => x * unary(Unary::Sigmoid, 2.0 * FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))),
        Unary::Linear { alpha, beta } => f64::from(alpha) * x + f64::from(beta),
        Unary::Requantize(dtype, Quant { scale, zero_point }) => {
            let (scale, zero_point) = (f64::from(scale), f64::from(zero_point));
            (nearest(dtype, steps(x / scale) + zero_point) - zero_point) * scale
        }
        Unary::Narrow(dtype) => nearest(dtype, x),
        Unary::Neg => -x,
        Unary::Abs => x.abs(),
        Unary::Exp => x.exp(),
        Unary::Log => x.ln(),
        Unary::Sqrt => x.sqrt(),
        Unary::Erf => libm::erf(x),
        Unary::Floor => x.floor(),
        Unary::Ceil => x.ceil(),
        Unary::Round => x.round_ties_even(),
        Unary::Trunc => x.trunc(),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
        Unary::Atan => x.atan(),
        _ => unimplemented!("{function:?}"),
    }
}

fn binary(function: Binary, a: f64, b: f64) -> f64 {
    // Of a finite number by an infinite one of the other sign, Python's quotient is -1.
    let quotient = if b.is_infinite() && a * b < 0.0 && a.is_finite() { -1.0 } else { (a / b).floor() };
    match function {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div => a / b,
        Binary::Min | Binary::Max if a.is_nan() || b.is_nan() => f64::NAN,
        Binary::Min => a.min(b),
        Binary::Max => a.max(b),
        Binary::Pow => a.powf(b),
        Binary::FloorDivide if a.is_infinite() && b != 0.0 => f64::NAN,
        Binary::FloorDivide => quotient,
        Binary::Remainder if quotient == 0.0 => a,
        Binary::Remainder => a - quotient * b,
        Binary::Fmod => a % b,
        Binary::Eq => (a == b).into(),
        Binary::Ne => (a != b).into(),
        Binary::Gt => (a > b).into(),
        Binary::Lt => (a < b).into(),
        Binary::Ge => (a >= b).into(),
        Binary::Le => (a <= b).into(),
        Binary::And => (a != 0.0 && b != 0.0).into(),
        Binary::Or => (a != 0.0 || b != 0.0).into(),
        _ => unimplemented!("{function:?}"),
    }
}

/// In 128 bits, where nothing overflows, and then cut to 64.
fn on_integers(step: &PostOp, terms: &[i64]) -> i64 {
    let terms: Vec<i128> = terms.iter().map(|&term| term.into()).collect();
    let floor = |a: i128, b: i128| (a * b.signum()).div_euclid(b.abs());
    (match (step.name(), &terms[..]) {
        ("relu", &[x]) => x.max(0),
        ("neg", &[x]) => -x,
        ("abs", &[x]) => x.abs(),
        ("add", &[a, b]) => a + b,
        ("sub", &[a, b]) => a - b,
        ("mul", &[a, b]) => a * b,
        ("min", &[a, b]) => a.min(b),
        ("max", &[a, b]) => a.max(b),
        ("div" | "fmod" | "floor_divide" | "remainder", &[_, 0]) => 0,
        ("div", &[a, b]) => a / b,
        ("fmod", &[a, b]) => a % b,
        ("floor_divide", &[a, b]) => floor(a, b),
        ("remainder", &[a, b]) => a - floor(a, b) * b,
        ("lt", &[a, b]) => (a < b).into(),
        ("eq", &[a, b]) => (a == b).into(),
        ("bitwise_and", &[a, b]) => a & b,
        ("bitwise_or", &[a, b]) => a | b,
        ("bitwise_xor", &[a, b]) => a ^ b,
        ("where", &[a, b, c]) => [b, c][usize::from(a == 0)],
        _ => unimplemented!("{step:?}"),
    }) as i64
}

/// One head of a token's attention over a cache. `read` gives an element of the operand at a position.
fn cached_attention(
    op: &CachedAttention,
    read: &dyn Fn(usize, &[usize]) -> f64,
    [sequence, head]: [usize; 2],
) -> Vec<f64> {
    let (size, last) = (op.query.dims()[2], read(5, &[sequence]) as usize);
    let shared = head * op.key.dims()[1] / op.query.dims()[1];
    let row = |operand, leading: &[usize]| {
        Vec::from_iter((0..size).map(|at| read(operand, &[leading, &[at]].concat())))
    };
    let rotated = |mut x: Vec<f64>| {
        let Some(rotary) = &op.rotary else { return x };
        let (pairs, position) = (rotary.cos.dims()[1], read(8, &[sequence]) as usize);
        for pair in 0..pairs {
            let (re, im) = if rotary.interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pairs + pair) };
            let (cos, sin) = (read(6, &[position, pair]), read(7, &[position, pair]));
            (x[re], x[im]) = (x[re] * cos - x[im] * sin, x[im] * cos + x[re] * sin);
        }
        x
    };
    let seen = (0..last).filter(|row| op.window.is_none_or(|window| last - row < window));
    let mut rows = Vec::from_iter(seen.map(|at| [3, 4].map(|past| row(past, &[sequence, shared, at]))));
    rows.push([rotated(row(1, &[sequence, shared])), row(2, &[sequence, shared])]);
    let query = rotated(row(0, &[sequence, head]));
    let weights = Vec::from_iter(rows.iter().map(|[key, _]| {
        let score = query.iter().zip(key).map(|(q, k)| q * k).sum::<f64>() * f64::from(op.scale);
        op.softcap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh()).exp()
    }));
    let mixed =
        |at: usize| rows.iter().zip(&weights).map(|([_, value], weight)| value[at] * weight).sum::<f64>();
    (0..size).map(|at| mixed(at) / weights.iter().sum::<f64>()).collect()
}
