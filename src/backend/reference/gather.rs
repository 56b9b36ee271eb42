//! The operations that multiply no two tensors: each element gathers a few of the source's.

use rayon::prelude::*;

use super::reader::{Index, Reader, load_integer, offset};
use super::{Envelope, Value};
use crate::error::Result;
use crate::op::{
    Binary, Normalization, Op, Pooling, Problem, Reduction, Taps, Unary, Window, gather_position,
};
use crate::tensor::{DType, TensorDesc};

/// The operation's value at an index of the result.
type Values<'a, V> = Box<dyn Fn(&[usize]) -> V + Sync + 'a>;

pub(super) fn values<'a, V: Value + 'a>(problem: &'a Problem, inputs: &[Envelope]) -> Result<Values<'a, V>> {
    let mut sources: Vec<_> = problem.op().operands().iter().map(|src| Reader::new(src, inputs)).collect();
    if let Op::Concat { axis, .. } = *problem.op() {
        return Ok(Box::new(move |index| concat(&sources, axis, index)));
    }
    let src = sources.swap_remove(0);
    Ok(match problem.op() {
        Op::Pointwise { .. } => Box::new(move |index| V::read(&src, index)),
        Op::Pool { kind, window, .. } => Box::new(move |index| pool(&src, *kind, window, index)),
        Op::Reduce { kind, .. } => {
            let axes = src.dims().iter().zip(problem.dst().dims());
            let reduced: Vec<_> = axes.map(|(&dim, &kept)| if kept == 1 { dim } else { 1 }).collect();
            Box::new(move |index| reduce(&src, *kind, &reduced, index))
        }
        Op::Softmax { axis, .. } => softmax(src, *axis)?,
        Op::Norm { kind, epsilon, .. } => norm(src, *kind, *epsilon)?,
        Op::Gather { axis, .. } => lookup(src, &sources[0], *axis)?,
        Op::Resample { axes, fill, .. } => {
            Box::new(move |index| resample(&src, axes, V::number(*fill), Index::new(index)))
        }
        Op::Conv(_) | Op::MatMul(_) | Op::Attention(_) | Op::Concat { .. } => {
            unreachable!("it has several operands")
        }
        Op::Gate(_) => unreachable!("its halves are evaluated"),
    })
}

fn concat<V: Value>(sources: &[Reader], axis: usize, index: &[usize]) -> V {
    let (mut source, mut position) = (0, index[axis]);
    while position >= sources[source].dims()[axis] {
        position -= sources[source].dims()[axis];
        source += 1;
    }
    V::read(&sources[source], &Index::new(index).with(axis, position))
}

fn largest<V: Value>(values: impl Iterator<Item = V>) -> V {
    values.fold(V::number(f32::NEG_INFINITY), |a, b| V::binary(Binary::Max, a, b))
}

fn mean<V: Value>(values: impl Iterator<Item = V>, count: usize) -> V {
    V::binary(Binary::Div, V::sum(values), V::number(count as f32))
}

fn pool<V: Value>(src: &Reader, kind: Pooling, window: &Window, index: &[usize]) -> V {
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

/// `reduced` is the shape of the elements that make one value.
fn reduce<V: Value>(src: &Reader, kind: Reduction, reduced: &[usize], index: &[usize]) -> V {
    let values = Index::all(reduced).map(|mut at| {
        at.iter_mut().zip(index).for_each(|(at, start)| *at += start);
        V::read(src, &at)
    });
    match kind {
        Reduction::Mean => mean(values, reduced.iter().product()),
        Reduction::Sum => V::sum(values),
        Reduction::Max => largest(values),
        Reduction::Min => values.fold(V::number(f32::INFINITY), |a, b| V::binary(Binary::Min, a, b)),
    }
}

fn softmax<'a, V: Value + 'a>(src: Reader, axis: usize) -> Result<Values<'a, V>> {
    let exponential = |x: V, peak: V| V::unary(Unary::Exp, V::binary(Binary::Sub, x, peak));
    let lanes = TensorDesc::new(DType::U8, &Index::new(src.dims()).with(axis, 1))?;
    let peaks_and_totals: Vec<(V, V)> = (0..lanes.len())
        .into_par_iter()
        .map(|lane| {
            let start = Index::nth(lanes.dims(), lane);
            let values = (0..src.dims()[axis]).map(|at| V::read(&src, &start.with(axis, at)));
            let peak = largest(values.clone());
            (peak, V::sum(values.map(|x| exponential(x, peak))))
        })
        .collect();
    Ok(Box::new(move |index| {
        let (peak, total) = peaks_and_totals[offset(&lanes, index)];
        V::binary(Binary::Div, exponential(V::read(&src, index), peak), total)
    }))
}

fn norm<'a, V: Value + 'a>(src: Reader, kind: Normalization, epsilon: f32) -> Result<Values<'a, V>> {
    let centred = |x: V, mean: Option<V>| mean.map_or(x, |mean| V::binary(Binary::Sub, x, mean));
    let axis = src.dims().len() - 1;
    let (length, rows) =
        (src.dims()[axis], TensorDesc::new(DType::U8, &Index::new(src.dims()).with(axis, 1))?);
    let means_and_deviations: Vec<(Option<V>, V)> = (0..rows.len())
        .into_par_iter()
        .map(|row| {
            let start = Index::nth(rows.dims(), row);
            let values = (0..length).map(|at| V::read(&src, &start.with(axis, at)));
            let middle = (kind == Normalization::Layer).then(|| mean(values.clone(), length));
            let squares = values.map(|x| centred(x, middle)).map(|x| V::binary(Binary::Mul, x, x));
            (middle, V::unary(Unary::Sqrt, V::binary(Binary::Add, mean(squares, length), V::number(epsilon))))
        })
        .collect();
    Ok(Box::new(move |index| {
        let (mean, deviation) = means_and_deviations[offset(&rows, index)];
        V::binary(Binary::Div, centred(V::read(&src, index), mean), deviation)
    }))
}

fn lookup<'a, V: Value + 'a>(src: Reader, indices: &Reader, axis: usize) -> Result<Values<'a, V>> {
    let desc = TensorDesc::new(DType::U8, indices.dims())?;
    let position = |at: Index| gather_position(indices.stored.at(&at, load_integer).center, src.dims()[axis]);
    let positions = Index::all(indices.dims()).map(position).collect::<Result<Vec<_>>>()?;
    Ok(Box::new(move |index| V::read(&src, &Index::new(index).with(axis, positions[offset(&desc, index)]))))
}

/// Along the axes before `axes`' end, `index` is the result's. Along the rest it is already the source's.
fn resample<V: Value>(src: &Reader, axes: &[Option<Taps>], fill: V, index: Index) -> V {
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
