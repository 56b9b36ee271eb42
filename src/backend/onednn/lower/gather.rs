//! Pooling, reduction, softmax, concatenation and resampling.

use super::lowering::{Epilogue, Lowering};
use super::pointwise::{MAX_AXES, MAX_ELEMENTS};
use super::values::{dense_like, linear, prefixed, reshape, scalar, stored, view, with};
use crate::backend::onednn::api::{Operation, Request, onednn_sys as sys};
use crate::backend::onednn::loops::{Fold, MAX_MAGNITUDE, Scan, Softmax, TapList, Taps, has_fma};
use crate::codegen::Arithmetic;
use crate::error::Result;
use crate::op::{self, Binary, Operand, Pooling, PostOp, Reduction, Term, Unary, Window};
use crate::tensor::{DType, TensorDesc};

/// Lists, for each of `positions` windows along `axis`, the pixels that it covers in an image of that `length`.
fn window_taps(window: &Window, kind: Pooling, axis: usize, length: usize, positions: usize) -> Taps {
    let (before, dilation) = (window.pad_before[axis], window.dilation[axis]);
    let list = |position: usize| {
        let start = position * window.stride[axis];
        let taps_before = |end: usize| end.saturating_sub(start).div_ceil(dilation).min(window.kernel[axis]);
        let inside = taps_before(before)..taps_before(before + length);
        let count = match kind {
            Pooling::AverageWithPadding => taps_before(before + length + window.pad_after[axis]),
            _ => inside.len(),
        };
        (inside.map(|tap| (start + tap * dilation - before, 1.0)).collect(), count)
    };
    Taps::Listed((0..positions).map(list).collect())
}

/// Converts a resampling's table for an axis of `length`. Every index outside the axis becomes `length`, which is
/// where the caller appends the fill value.
fn table_taps(table: &op::Taps, length: usize) -> Result<Vec<TapList>> {
    let (indices, &[positions, count]) = (table.indices.to_vec::<i32>()?, table.indices.dims()) else {
        unreachable!("a table has two axes")
    };
    let weights = table.weights.as_ref().map_or(Ok(vec![1.0; indices.len()]), |weights| weights.to_vec())?;
    let tap =
        |at: usize| (usize::try_from(indices[at]).map_or(length, |index| index.min(length)), weights[at]);
    Ok((0..positions)
        .map(|position| ((position * count..(position + 1) * count).map(tap).collect(), count))
        .collect())
}

/// The source and the result of a resampling that repeats each element a whole number of times, as a nearest upsampling
/// does. Each repeated axis is split in two, so that the source broadcasts to the result.
fn as_broadcast(src: &Operand, axes: &[Option<op::Taps>], epilogue: Epilogue<'_>) -> Option<[Operand; 2]> {
    let (dst, mut read, mut written) = (epilogue.dst, Vec::new(), Vec::new());
    let has_tensors = op::tensors(epilogue.chain).chain(src.params()).chain(dst.params()).next().is_some();
    (!has_tensors).then_some(())?;
    for (table, &length) in axes.iter().zip(src.dims()) {
        read.push(length);
        written.push(length);
        if let Some(table) = table {
            read.push(1);
            written.push(table.repeats(length)?);
        }
    }
    let split =
        |operand: &Operand, dims| Some(Operand { desc: operand.desc.reshaped(dims)?, ..operand.clone() });
    Some([split(src, &read)?, split(dst, &written)?])
}

impl Lowering<'_> {
    /// The values of `src` as a dense tensor in the type that `arithmetic` computes in, with the same order of axes.
    fn dense_values(&mut self, src: &Operand, arithmetic: Arithmetic) -> Result<Operand> {
        self.convert(src, dense_like(&src.desc, arithmetic.dtype(), src.dims())?)
    }

    /// Adds a loop that reduces or resamples one axis of a dense tensor. If `epilogue` is given and only stores the
    /// result, the loop writes straight to its destination.
    fn fold(
        &mut self,
        src: &Operand,
        axis: usize,
        kind: Reduction,
        taps: Taps,
        epilogue: Option<Epilogue<'_>>,
    ) -> Result<Operand> {
        let (order, mut dims) = (src.desc.memory_order(), src.dims().to_vec());
        dims[axis] = if let Taps::Listed(lists) = &taps { lists.len() } else { 1 };
        let desc = TensorDesc::dense(src.dtype(), &dims, order.iter().copied())?;
        let dst = match epilogue {
            Some(epilogue) => self.target(desc, None, epilogue),
            None => self.scratch(desc),
        };
        let size = |axes: &mut dyn Iterator<Item = &usize>| axes.map(|&axis| dims[axis]).product();
        let outer = size(&mut order.iter().take_while(|&&other| other != axis));
        let inner = size(&mut order.iter().rev().take_while(|&&other| other != axis));
        let [read, written] = [src, &dst]
            .map(|each| Ok(view(each, TensorDesc::new(each.dtype(), &[outer, each.dims()[axis], inner])?)));
        if !desc.is_empty() {
            self.push_loop("fold", Fold { kind, taps, tensors: [read?, written?] });
        }
        Ok(dst)
    }

    /// Applies folds one after another, and then the epilogue.
    fn folds(
        &mut self,
        src: &Operand,
        folds: Vec<(usize, Reduction, Taps)>,
        epilogue: Epilogue<'_>,
    ) -> Result<()> {
        let (mut value, count) = (self.dense_values(src, epilogue.arithmetic)?, folds.len());
        for (done, (axis, kind, taps)) in folds.into_iter().enumerate() {
            value = self.fold(&value, axis, kind, taps, (done + 1 == count).then_some(epilogue))?;
        }
        self.pointwise(&value, epilogue)
    }

    /// Runs one primitive, and then the epilogue. `src` gives its source and the layout of its result. `loops` run in
    /// its place if oneDNN has no implementation, or if it `loses_nan` and a scan finds a NaN in the source.
    fn primitive_or(
        &mut self,
        operation: Operation,
        src: impl FnOnce(&mut Self) -> Result<(Operand, TensorDesc)>,
        loses_nan: bool,
        epilogue: Epilogue<'_>,
        loops: impl Fn(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let succeeded = self.attempt(|this| {
            let ((src, desc), suits) = (src(this)?, this.suits_memory_bound());
            if !(1..=MAX_ELEMENTS).contains(&src.desc.len()) || !(1..=MAX_AXES).contains(&desc.rank()) {
                return Ok(false);
            }
            let loses_nan = loses_nan && src.dtype().is_float();
            if loses_nan && this.engine.is_asynchronous {
                return this.primitive_with_special_values(operation, &src, desc, epilogue);
            }
            let fast = |this: &mut Self| {
                let written = this.target(desc, Some(&src), epilogue);
                let request = Request::new(operation, stored(&src), stored(&written));
                Ok(this.primitive(&request, &suits)? && this.pointwise(&written, epilogue).map(|()| true)?)
            };
            let scan = Scan::new(Vec::from_iter(loses_nan.then(|| src.clone())), MAX_MAGNITUDE);
            this.guarded(scan, fast, |this| loops(this).map(|()| true))
        })?;
        if succeeded { Ok(()) } else { loops(self) }
    }

    /// Runs a softmax, a maximum or a minimum of floats, and corrects its result for NaN and infinities with further
    /// primitives. An asynchronous engine does this in place of a scan on the host.
    fn primitive_with_special_values(
        &mut self,
        operation: Operation,
        src: &Operand,
        desc: TensorDesc,
        epilogue: Epilogue<'_>,
    ) -> Result<bool> {
        let run = |this: &mut Self, operation, src: &Operand| {
            let dst = this.scratch(desc);
            let request = Request::new(operation, src.clone(), dst.clone());
            Result::<_>::Ok(this.primitive(&request, &|_| true)?.then_some(dst))
        };
        let Some(uncorrected) = run(self, operation, src)? else { return Ok(false) };
        let binary = |function, other: Term| PostOp::Binary(function, [Term::Previous, other]);
        let divisors = if let Operation::Softmax(axis) = operation {
            // A row is NaN if its maximum is not finite. Then `max - max + 1` is NaN too, and otherwise it is 1.
            self.reduce_axis(
                src,
                axis,
                Reduction::Max,
                &[binary(Binary::Sub, Term::Previous), linear(1.0, 1.0)],
            )?
        } else {
            // oneDNN skips NaN, and starts a maximum from the lowest finite number rather than from -inf. So each
            // element is classed as 0 if it is that infinity, 2 if it is NaN, and otherwise 1.
            let (maximum, infinity) = match operation {
                Operation::Reduction(sys::dnnl_reduction_min) => {
                    (Operation::Reduction(sys::dnnl_reduction_max), f32::INFINITY)
                }
                _ => (operation, f32::NEG_INFINITY),
            };
            let classify = [
                binary(Binary::Ne, Term::Previous),
                PostOp::Binary(Binary::Ne, [Term::Earlier(0), infinity.into()]),
                binary(Binary::Add, Term::Earlier(1)),
            ];
            let classes = self.compute(src, &classify, src.desc, Arithmetic::Real)?;
            let Some(highest) = run(self, maximum, &classes)? else { return Ok(false) };
            // `class * sqrt(3 - 2 * class)` is 0, 1 or NaN. Dividing by it gives the infinity, the result or NaN.
            let divisor = [linear(-2.0, 3.0), Unary::Sqrt.into(), binary(Binary::Mul, Term::Earlier(0))];
            self.compute(&highest, &divisor, desc, Arithmetic::Real)?
        };
        let chain = prefixed(vec![with(Binary::Div, &divisors)], epilogue.chain);
        self.pointwise(&uncorrected, Epilogue::real(&chain, epilogue.dst)).map(|()| true)
    }

    /// `chain` of the reduction along one axis, as a new `f32` tensor.
    pub(super) fn reduce_axis(
        &mut self,
        src: &Operand,
        axis: usize,
        kind: Reduction,
        chain: &[PostOp],
    ) -> Result<Operand> {
        let mut dims = src.dims().to_vec();
        dims[axis] = 1;
        let dst = self.scratch(dense_like(&src.desc, DType::F32, &dims)?);
        self.scoped(|this| this.reduce(src, kind, Epilogue::real(chain, &dst))).map(|()| dst)
    }

    pub(super) fn pool(
        &mut self,
        src: &Operand,
        kind: Pooling,
        window: Window,
        epilogue: Epilogue<'_>,
    ) -> Result<()> {
        let (image, dims) = (&src.dims()[2..], epilogue.dst.dims());
        let loops = |this: &mut Self| {
            let reduction = if kind == Pooling::Max { Reduction::Max } else { Reduction::Mean };
            let fold = |axis: usize| {
                (2 + axis, reduction, window_taps(&window, kind, axis, image[axis], dims[2 + axis]))
            };
            this.folds(src, vec![fold(0), fold(1)], epilogue)
        };
        // oneDNN has no ceil mode, so the padding is extended to hold a last window that would be cut off.
        let pad_after = [0, 1].map(|axis| {
            let end = (dims[2 + axis] - 1) * window.stride[axis] + window.reach(axis);
            end.saturating_sub(window.pad_before[axis] + image[axis]).max(window.pad_after[axis])
        });
        let is_ordinary = (0..2).all(|axis| window.dilation[axis] == 1 && window.kernel[axis] <= image[axis]);
        let algorithm = match kind {
            _ if !is_ordinary => return loops(self),
            Pooling::Max => sys::dnnl_pooling_max,
            Pooling::Average => sys::dnnl_pooling_avg_exclude_padding,
            Pooling::AverageWithPadding if pad_after == window.pad_after => {
                sys::dnnl_pooling_avg_include_padding
            }
            Pooling::AverageWithPadding => return loops(self),
        };
        let source = |this: &mut Self| {
            // With a positive scale, the largest stored value is the largest real one.
            let stays_quantized = kind == Pooling::Max
                && src.dtype().is_int8()
                && src.fixed_quant().is_some_and(|quant| quant.scale > 0.0);
            let (dtype, values) =
                if stays_quantized { (src.dtype(), stored(src)) } else { (DType::F32, src.clone()) };
            let mut image = this.convert(&values, TensorDesc::channels_last(dtype, src.dims())?)?;
            image.quantization = src.quantization.clone().filter(|_| stays_quantized);
            Ok((image, TensorDesc::channels_last(dtype, dims)?))
        };
        self.primitive_or(
            Operation::Pooling(algorithm, Window { pad_after, ..window }),
            source,
            kind == Pooling::Max,
            epilogue,
            loops,
        )
    }

    pub(super) fn reduce(&mut self, src: &Operand, kind: Reduction, epilogue: Epilogue<'_>) -> Result<()> {
        if kind == Reduction::AbsMax {
            let desc = dense_like(&src.desc, DType::F32, src.dims())?;
            let magnitudes = self.compute(src, &[Unary::Abs.into()], desc, Arithmetic::Real)?;
            let chain = prefixed(vec![op::step(Binary::Max, 0.0)], epilogue.chain);
            return self.reduce(&magnitudes, Reduction::Max, Epilogue::real(&chain, epilogue.dst));
        }
        let dims = epilogue.dst.dims();
        let reduced: Vec<_> =
            src.desc.memory_order().into_iter().filter(|&axis| src.dims()[axis] != dims[axis]).collect();
        let loops = |this: &mut Self| {
            this.folds(src, reduced.iter().map(|&axis| (axis, kind, Taps::All)).collect(), epilogue)
        };
        // On the processor oneDNN has a fast reduction only over the last axes, and our loop is more accurate.
        if !self.engine.is_asynchronous || epilogue.arithmetic == Arithmetic::Integer || reduced.is_empty() {
            return loops(self);
        }
        let (algorithm, loses_nan) = match kind {
            Reduction::Mean => (sys::dnnl_reduction_mean, false),
            Reduction::Sum => (sys::dnnl_reduction_sum, false),
            Reduction::Max | Reduction::AbsMax => (sys::dnnl_reduction_max, true),
            Reduction::Min => (sys::dnnl_reduction_min, true),
        };
        let source = |this: &mut Self| {
            Ok((this.dense_values(src, Arithmetic::Real)?, dense_like(&src.desc, DType::F32, dims)?))
        };
        self.primitive_or(Operation::Reduction(algorithm), source, loses_nan, epilogue, loops)
    }

    pub(super) fn softmax(&mut self, src: &Operand, axis: usize, epilogue: Epilogue<'_>) -> Result<()> {
        let real = self.dense_values(src, Arithmetic::Real)?;
        // On the processor our loop is faster than the primitive. It also needs no scan for NaN, which the huge
        // values of an attention mask would always fail.
        if !self.engine.is_asynchronous && has_fma() && real.desc.strides()[axis] == 1 {
            let written = self.target(real.desc, None, epilogue);
            let body = Softmax { length: real.dims()[axis], tensors: [real, written.clone()] };
            self.push_loop("softmax", body);
            return self.pointwise(&written, epilogue);
        }
        let loops = |this: &mut Self| {
            let peaks = this.fold(&real, axis, Reduction::Max, Taps::All, None)?;
            let powers = this.scratch(real.desc);
            this.pointwise(&real, Epilogue::real(&[with(Binary::Sub, &peaks), Unary::Exp.into()], &powers))?;
            let totals = this.fold(&powers, axis, Reduction::Sum, Taps::All, None)?;
            let shares = this.target(real.desc, None, epilogue);
            this.pointwise(&powers, Epilogue::real(&[with(Binary::Div, &totals)], &shares))?;
            this.pointwise(&shares, epilogue)
        };
        self.primitive_or(Operation::Softmax(axis), |_| Ok((real.clone(), real.desc)), true, epilogue, loops)
    }

    pub(super) fn concat(&mut self, sources: &[Operand], axis: usize, epilogue: Epilogue<'_>) -> Result<()> {
        let Epilogue { chain, dst, arithmetic } = epilogue;
        let is_direct =
            chain.is_empty() && dst.scale().is_uniform_along(axis) && dst.zero_point().is_uniform_along(axis);
        let joined = if is_direct {
            dst.clone()
        } else {
            self.scratch(dense_like(&dst.desc, arithmetic.dtype(), dst.dims())?)
        };
        let mut start = vec![0; dst.desc.rank()];
        for src in sources {
            let part = self.part(&joined, &start, src.dims())?;
            self.pointwise(src, Epilogue { chain: &[], dst: &part, arithmetic })?;
            start[axis] += src.dims()[axis];
        }
        self.pointwise(&joined, epilogue)
    }

    pub(super) fn resample(
        &mut self,
        src: &Operand,
        axes: &[Option<op::Taps>],
        fill: f32,
        epilogue: Epilogue<'_>,
    ) -> Result<()> {
        if !self.engine.is_asynchronous
            && let Some([src, dst]) = as_broadcast(src, axes, epilogue)
        {
            return self.pointwise(&src, Epilogue { dst: &dst, ..epilogue });
        }
        let (mut folds, mut padded_dims) = (Vec::new(), src.dims().to_vec());
        for (axis, table) in axes.iter().enumerate().filter_map(|(axis, table)| Some((axis, table.as_ref()?)))
        {
            let (length, lists) = (src.dims()[axis], table_taps(table, src.dims()[axis])?);
            padded_dims[axis] +=
                usize::from(lists.iter().flat_map(|(taps, _)| taps).any(|&(tap, _)| tap == length));
            // A table without weights has one tap, and a maximum copies that exactly.
            folds.push((
                axis,
                if table.weights.is_some() { Reduction::Sum } else { Reduction::Max },
                Taps::Listed(lists),
            ));
        }
        // The axes that shrink go first, so that nothing in between is larger than both ends.
        folds.sort_by_key(|&(axis, ..)| epilogue.dst.dims()[axis] > src.dims()[axis]);
        if padded_dims == src.dims() {
            return self.folds(src, folds, epilogue);
        }
        let arithmetic = epilogue.arithmetic;
        let padded = self.scratch(dense_like(&src.desc, arithmetic.dtype(), &padded_dims)?);
        let fill = if arithmetic == Arithmetic::Integer { scalar(fill as i64) } else { scalar(fill) };
        self.pointwise(&reshape(&fill, &[]), Epilogue { chain: &[], dst: &padded, arithmetic })?;
        let inside = self.part(&padded, &[], src.dims())?;
        self.pointwise(src, Epilogue { chain: &[], dst: &inside, arithmetic })?;
        self.folds(&padded, folds, epilogue)
    }
}
