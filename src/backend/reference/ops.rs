//! Every operation but the products: pointwise sources, pools, reductions, normalizations and data movement.

use rayon::prelude::*;

use super::index::{Index, offset};
use super::interval::{IntervalTensor, load_integer};
use super::reader::{Arithmetic, Reader, Values};
use super::{cached_attention, ordered};
use crate::error::Result;
use crate::op::{
    Binary, Normalization, Op, Pooling, Problem, QuantParameter, Reduction, Taps, Ternary, Unary, Window,
    gather_position,
};
use crate::tensor::{DType, TensorDesc};

pub(super) fn values<'a, V: Arithmetic + 'a>(
    problem: &'a Problem,
    inputs: &[IntervalTensor],
) -> Result<Values<'a, V>> {
    let mut sources: Vec<_> = problem.op().operands().iter().map(|src| Reader::new(src, inputs)).collect();
    if let Op::Concat { axis, .. } = *problem.op() {
        return Ok(Box::new(move |index| concat(&sources, axis, index)));
    }
    let src = sources.remove(0);
    Ok(match problem.op() {
        Op::Pointwise { .. } => Box::new(move |index| V::read(&src, index)),
        Op::Pool { kind, window, .. } => Box::new(move |index| pool(&src, *kind, window, index)),
        Op::Reduce { kind, .. } => {
            let axes = src.dims().iter().zip(problem.dst().dims());
            let reduced: Vec<_> = axes.map(|(&dim, &kept)| if kept == 1 { dim } else { 1 }).collect();
            Box::new(move |index| reduce(&src, *kind, &reduced, index))
        }
        Op::DynamicQuant { kind, .. } => Box::new(move |index| dynamic_quant(&src, *kind, index)),
        Op::Softmax { axis, .. } => softmax(src, *axis)?,
        Op::Norm { kind, epsilon, .. } => norm(src, *kind, *epsilon)?,
        Op::Gather { axis, .. } => gather(src, &sources[0], *axis)?,
        &Op::Scatter { axis, combine, .. } => {
            ordered::scatter([&src, &sources[0], &sources[1]], axis, combine, problem.dst().dtype())?
        }
        Op::CachedAttention(attention) => cached_attention::values(attention, inputs)?,
        Op::CumSum { axis, .. } => ordered::cumsum(&src, *axis)?,
        &Op::TopK { axis, largest, .. } => ordered::top_k(&src, axis, largest, problem.dst().dims()[axis])?,
        Op::Resample { axes, fill, .. } => {
            Box::new(move |index| resample(&src, axes, V::number(*fill), Index::new(index)))
        }
        Op::Conv(_) | Op::MatMul(_) | Op::Attention(_) | Op::Concat { .. } => {
            unreachable!("it has several operands")
        }
        Op::Gate(_) => unreachable!("its halves are evaluated"),
    })
}

fn concat<V: Arithmetic>(sources: &[Reader], axis: usize, index: &[usize]) -> V {
    let (mut source, mut position) = (0, index[axis]);
    while position >= sources[source].dims()[axis] {
        position -= sources[source].dims()[axis];
        source += 1;
    }
    V::read(&sources[source], &Index::new(index).with(axis, position))
}

fn largest<V: Arithmetic>(values: impl Iterator<Item = V>) -> V {
    values.fold(V::number(f32::NEG_INFINITY), |a, b| V::binary(Binary::Max, a, b))
}

fn mean<V: Arithmetic>(values: impl Iterator<Item = V>, count: usize) -> V {
    V::binary(Binary::Div, V::sum(values), V::number(count as f32))
}

fn pool<V: Arithmetic>(src: &Reader, kind: Pooling, window: &Window, index: &[usize]) -> V {
    let image = &src.dims()[2..];
    // Positions in the padded image.
    let taps = |axis: usize| {
        (0..window.kernel[axis])
            .map(move |tap| index[2 + axis] * window.stride[axis] + tap * window.dilation[axis])
    };
    let inside = |axis: usize| {
        taps(axis)
            .filter_map(move |at| at.checked_sub(window.pad_before[axis]).filter(|&at| at < image[axis]))
    };
    let padded = |axis: usize| {
        taps(axis).filter(|&at| at < window.pad_before[axis] + image[axis] + window.pad_after[axis]).count()
    };
    let pixels = inside(0).flat_map(|y| inside(1).map(move |x| V::read(src, &[index[0], index[1], y, x])));
    match kind {
        Pooling::Max => largest(pixels),
        Pooling::Average => mean(pixels, inside(0).count() * inside(1).count()),
        Pooling::AverageWithPadding => mean(pixels, padded(0) * padded(1)),
    }
}

/// `reduced` is the shape of the block of elements that is reduced to one value.
fn reduce<V: Arithmetic>(src: &Reader, kind: Reduction, reduced: &[usize], index: &[usize]) -> V {
    let values = Index::all(reduced).map(|mut at| {
        at.iter_mut().zip(index).for_each(|(at, start)| *at += start);
        V::read(src, &at)
    });
    match kind {
        Reduction::Mean => mean(values, reduced.iter().product()),
        Reduction::Sum => V::sum(values),
        Reduction::Max => largest(values),
        Reduction::AbsMax => {
            values.fold(V::number(0.0), |a, b| V::binary(Binary::Max, a, V::unary(Unary::Abs, b)))
        }
        Reduction::Min => values.fold(V::number(f32::INFINITY), |a, b| V::binary(Binary::Min, a, b)),
    }
}

fn dynamic_quant<V: Arithmetic>(src: &Reader, kind: QuantParameter, index: &[usize]) -> V {
    let extreme = |kind| reduce(src, kind, src.dims(), index);
    let low = V::binary(Binary::Min, extreme(Reduction::Min), V::number(0.0));
    let span = V::binary(Binary::Sub, V::binary(Binary::Max, extreme(Reduction::Max), V::number(0.0)), low);
    let step = V::binary(Binary::Div, span, V::number(255.0));
    let scale = V::ternary(Ternary::Where, span, step, V::number(1.0));
    match kind {
        QuantParameter::Scale => scale,
        QuantParameter::ZeroPoint => V::binary(Binary::Div, V::unary(Unary::Neg, low), scale),
    }
}

/// A normalization along `axis`. `summarize` reduces each row to its statistics, and `apply` maps each element.
fn normalize<'a, V: Arithmetic + 'a, S: Copy + Send + Sync + 'a>(
    src: Reader,
    axis: usize,
    summarize: impl Fn(&[V]) -> S + Sync,
    apply: impl Fn(V, S) -> V + Sync + 'a,
) -> Result<Values<'a, V>> {
    let rows = TensorDesc::new(DType::U8, &Index::new(src.dims()).with(axis, 1))?;
    let row =
        |start: Index| Vec::from_iter((0..src.dims()[axis]).map(|at| V::read(&src, &start.with(axis, at))));
    let statistics: Vec<_> =
        (0..rows.len()).into_par_iter().map(|at| summarize(&row(Index::nth(rows.dims(), at)))).collect();
    Ok(Box::new(move |index| apply(V::read(&src, index), statistics[offset(&rows, index)])))
}

fn softmax<'a, V: Arithmetic + 'a>(src: Reader, axis: usize) -> Result<Values<'a, V>> {
    let exp = |x: V, max: V| V::unary(Unary::Exp, V::binary(Binary::Sub, x, max));
    let summarize = |row: &[V]| {
        let max = largest(row.iter().copied());
        (max, V::sum(row.iter().map(|&x| exp(x, max))))
    };
    normalize(src, axis, summarize, move |x, (max, total)| V::binary(Binary::Div, exp(x, max), total))
}

fn norm<'a, V: Arithmetic + 'a>(src: Reader, kind: Normalization, epsilon: f32) -> Result<Values<'a, V>> {
    let centred = |x: V, mean: Option<V>| mean.map_or(x, |mean| V::binary(Binary::Sub, x, mean));
    let summarize = |row: &[V]| {
        let average = (kind == Normalization::Layer).then(|| mean(row.iter().copied(), row.len()));
        let squares = row.iter().map(|&x| centred(x, average)).map(|x| V::binary(Binary::Mul, x, x));
        let variance = mean(squares, row.len());
        (average, V::unary(Unary::Sqrt, V::binary(Binary::Add, variance, V::number(epsilon))))
    };
    let axis = src.dims().len() - 1;
    normalize(src, axis, summarize, move |x, (mean, deviation)| {
        V::binary(Binary::Div, centred(x, mean), deviation)
    })
}

fn gather<'a, V: Arithmetic + 'a>(src: Reader, indices: &Reader, axis: usize) -> Result<Values<'a, V>> {
    let desc = TensorDesc::new(DType::U8, indices.dims())?;
    let position = |at: Index| gather_position(indices.stored.at(&at, load_integer).center, src.dims()[axis]);
    let positions = Index::all(indices.dims()).map(position).collect::<Result<Vec<_>>>()?;
    Ok(Box::new(move |index| V::read(&src, &Index::new(index).with(axis, positions[offset(&desc, index)]))))
}

/// Resamples the last of `axes` and recurses on the others. Past `axes`, `index` is already a position in the source.
fn resample<V: Arithmetic>(src: &Reader, axes: &[Option<Taps>], fill: V, index: Index) -> V {
    let Some((last, earlier)) = axes.split_last() else {
        let is_inside = index.iter().zip(src.dims()).all(|(at, dim)| at < dim);
        return if is_inside { V::read(src, &index) } else { fill };
    };
    let Some(Taps { indices, weights }) = last else { return resample(src, earlier, fill, index) };
    let (axis, count) = (earlier.len(), indices.dims()[1]);
    let row = index[axis] * count..(index[axis] + 1) * count;
    let mut values = bytemuck::cast_slice::<_, i32>(indices.bytes())[row.clone()].iter().map(|&position| {
        resample(src, earlier, fill, index.with(axis, position.try_into().unwrap_or(usize::MAX)))
    });
    let Some(weights) = weights else { return values.next().expect("a table without weights has one tap") };
    let weights = &bytemuck::cast_slice::<_, f32>(weights.bytes())[row];
    V::sum(values.zip(weights).map(|(value, &weight)| V::binary(Binary::Mul, value, V::number(weight))))
}
