//! Validates a problem when it is made, so that back ends can trust what they get.

use std::ops::Range;

use super::{Binary, Conv, MatMul, Op, Operand, Packing, Param, PostOp, Problem, Taps, Term, Unary, Window};
use crate::error::{Result, ensure, error};
use crate::tensor::{DType, Quant, TensorDesc, broadcast_dims};

/// The longest chain. Each post-op is compiled into the kernel.
pub(crate) const MAX_POST_OPS: usize = 128;

/// The most tensors that one problem reads. Their addresses are kernel arguments.
pub(crate) const MAX_OPERANDS: usize = 32;

impl Problem {
    /// Checks the parts against each other and numbers the inputs.
    pub fn new(op: Op, post_ops: Vec<PostOp>, dst: Operand) -> Result<Self> {
        Ok(Self::with_labels(op, post_ops, dst)?.0)
    }

    /// As [`Problem::new`], and returns for each input the number that its `Source::Input` held before.
    pub(crate) fn with_labels(op: Op, post_ops: Vec<PostOp>, dst: Operand) -> Result<(Self, Vec<usize>)> {
        let (problem, labels) = Self::unchecked(op, post_ops, dst);
        check(&problem).map_err(|error| error.context(problem.op().name()))?;
        Ok((problem, labels))
    }
}

fn check(problem: &Problem) -> Result<()> {
    let (op, dst, steps) = (problem.op(), problem.dst(), problem.post_ops().len());
    ensure!(steps <= MAX_POST_OPS, "the chain has {steps} post-ops; the limit is {MAX_POST_OPS}");
    let operands = op.operands().len() + problem.chain_operands().count();
    ensure!(operands <= MAX_OPERANDS, "it reads {operands} tensors; the limit is {MAX_OPERANDS}");
    let packed = op.operands().into_iter().chain(problem.chain_operands()).chain([dst]);
    let packed = packed.flat_map(|read| read.params().chain([read])).filter(|read| read.packing.is_some());
    ensure!(
        packed.count() == usize::from(op.has_packed_weights() && matches!(op.ungated(), Op::MatMul(_))),
        "only the weights of a linear layer can be packed"
    );
    for (position, read) in op.operands().into_iter().enumerate() {
        let role =
            if op.ungated().product().is_some() { ["source", "weights", "bias"][position] } else { "source" };
        operand(read).map_err(|error| error.context(role))?;
    }
    destination(problem).map_err(|error| error.context("result"))?;
    shapes(op, dst.dims())?;
    if op.ungated().is_integer_product() {
        integer_product(problem)?;
    }
    if let Op::Gate(gate) = op {
        ensure!(!dst.is_plain_integer() || dst.dtype().size() == 1, "a gate has no {} result", dst.dtype());
        gate.columns(&[])?;
        for function in gate.rounding.into_iter().chain([gate.activation]) {
            post_op(&function.into(), 0, dst, false)?;
        }
    }
    if let Op::DynamicQuant { src, kind } = op {
        ensure!(src.dtype().is_float(), "the source is {}, not a float type", src.dtype());
        let is_plain = dst.dtype() == kind.dtype() && dst.quantization.is_none() && steps == 0;
        ensure!(is_plain, "the result must be unquantized {}, without post-ops", kind.dtype());
    }
    if let Op::Attention(attention) = op {
        attention.check(problem)?;
    }
    if let Op::CachedAttention(attention) = op {
        attention.check(problem)?;
    }
    let in_integers = problem.computes_in_integers();
    if let Op::Scatter { src, updates, combine, .. } = op {
        let is_one_type = [src, updates].iter().all(|read| read.dtype() == dst.dtype());
        ensure!(steps == 0, "it takes no post-ops");
        ensure!(
            dst.dtype().is_float() || in_integers && is_one_type,
            "its result must be floats, or plain integers of the type that it reads"
        );
        ensure!(
            matches!(combine, None | Some(Binary::Add | Binary::Mul | Binary::Min | Binary::Max)),
            "updates are combined by a sum, a product, a minimum or a maximum"
        );
    }
    for (step, each) in problem.post_ops().iter().enumerate() {
        post_op(each, step, dst, in_integers).map_err(|error| error.context(format!("post-op {step}")))?;
    }
    Ok(())
}

fn operand(operand: &Operand) -> Result<()> {
    let (desc, dtype) = (operand.desc, operand.dtype());
    if let Some(tensor) = operand.as_constant() {
        ensure!(tensor.desc().same_layout(&desc), "the constant is {}, not {desc}", tensor.desc());
    }
    operand.packing.map_or(Ok(()), |packing| packed_weights(operand, packing))?;
    if operand.quantization.is_none() {
        return Ok(());
    }
    let param_dims = operand.param_dims();
    ensure!(dtype.is_int8() || dtype == DType::S32, "{dtype} has no scale or zero point");
    let params = [
        ("scales", operand.scale().tensor(), DType::F32),
        ("zero points", operand.zero_point().tensor(), dtype),
    ];
    for (name, tensor, expected) in params {
        let Some(tensor) = tensor else { continue };
        let is_packed_float = operand.packing.is_some() && tensor.dtype() == DType::F32;
        ensure!(
            tensor.dtype() == expected || is_packed_float,
            "the {name} are {}, not {expected}",
            tensor.dtype()
        );
        ensure!(tensor.quantization.is_none(), "the {name} are themselves quantized");
        ensure!(
            tensor.desc.rank() == desc.rank() && tensor.desc.broadcast_to(&param_dims).is_ok(),
            "the {name} have the shape {:?}; it must have the rank of {param_dims:?} and broadcast to it",
            tensor.dims()
        );
        self::operand(tensor)?;
    }
    // This runs after every rewrite, so a fast pass over the raw bytes comes first. Only if that finds a value that is
    // not finite, which may lie in a gap between elements, are the elements read one by one.
    let constant = operand.scale().tensor().and_then(Operand::as_constant);
    let is_plainly_finite = constant.is_some_and(|scales| {
        bytemuck::cast_slice(scales.bytes()).iter().fold(true, |all, scale: &f32| all & scale.is_finite())
    });
    if !is_plainly_finite && let Some(scale) = known_values(operand.scale()).find(|scale| !scale.is_finite())
    {
        return Err(error!(Invalid, "a scale is {scale}; it must be finite"));
    }
    if let (Some(zero_point), Some(range)) = (operand.zero_point().fixed(), dtype.range()) {
        ensure!(range.contains(&zero_point.into()), "the zero point {zero_point} is outside {dtype}");
    }
    Ok(())
}

fn packed_weights(weights: &Operand, packing @ Packing { bits, block }: Packing) -> Result<()> {
    let dtype = weights.dtype();
    ensure!(matches!(bits, 4 | 8), "packed weights have 4 or 8 bits, not {bits}");
    if let Some(block) = block {
        let is_allowed = block.is_power_of_two() && Packing::BLOCKS.contains(&block);
        ensure!(is_allowed, "the block is {block}; it must be a power of two from 16 to 256");
    }
    let is_matrix = dtype.is_int8() && weights.desc.rank() == 2;
    ensure!(is_matrix, "packed weights are a matrix of s8 or u8, not {}", weights.desc);
    ensure!(
        weights.params().chain([weights]).all(|each| each.as_constant().is_some()),
        "packed weights, their scales and their zero points must be constants"
    );
    let (levels, zero_points) = (packing.levels(dtype), weights.zero_point());
    let allowed = match zero_points.tensor().is_some_and(|tensor| tensor.dtype().is_float()) {
        true => f64::from(f32::MIN)..=f64::from(f32::MAX),
        false => f64::from(*levels.start())..=f64::from(*levels.end()),
    };
    // As for scales, a fast pass over the whole span comes first.
    let is_plainly_allowed = zero_points.tensor().and_then(Operand::as_constant).is_some_and(|tensor| {
        let (bytes, lowest) = (tensor.bytes(), *levels.start() as u8);
        match tensor.dtype() {
            DType::F32 => bytemuck::cast_slice(bytes).iter().fold(true, |all, x: &f32| all & x.is_finite()),
            _ => u32::from(bytes.iter().fold(0, |all, byte| all | byte.wrapping_sub(lowest))) >> bits == 0,
        }
    });
    if !is_plainly_allowed && let Some(outside) = known_values(zero_points).find(|x| !allowed.contains(x)) {
        return Err(error!(Invalid, "the zero point {outside} does not suit weights of {bits} bits"));
    }
    Ok(())
}

/// The values of a parameter, or none if they come with each run.
fn known_values<T: Copy + Into<f64>>(param: &Param<T>) -> impl Iterator<Item = f64> {
    let constant = param.tensor().and_then(Operand::as_constant);
    param.fixed().map(T::into).into_iter().chain(constant.into_iter().flat_map(|tensor| tensor.values()))
}

fn destination(problem: &Problem) -> Result<()> {
    let dst = problem.dst();
    operand(dst)?;
    ensure!(dst.desc.is_writable(), "elements of {} share an address", dst.desc);
    if dst.quantization.is_some() {
        Quant::IDENTITY.check_as_target(dst.dtype())?;
        // A dead layer or channel has weights of 0 and a scale of 0. Those quantize to the zero point, as NaN does.
        let quantizes_constants = matches!(problem.op(), Op::Pointwise { .. }) && problem.inputs().is_empty();
        known_values(dst.scale())
            .filter(|&scale| scale != 0.0 || !quantizes_constants)
            .try_for_each(|scale| Quant::new(scale as f32, 0).check_as_target(dst.dtype()))?;
    }
    Ok(())
}

fn shapes(op: &Op, dst: &[usize]) -> Result<()> {
    let expected = match op {
        Op::Conv(conv) => conv.result_dims()?,
        Op::MatMul(matmul) => matmul.result_dims()?,
        Op::Attention(attention) => attention.result_dims()?,
        Op::CachedAttention(attention) => attention.result_dims()?,
        Op::Pointwise { src } => src.desc.broadcast_to(dst)?.dims().to_vec(),
        Op::Gate(gate) => gate.result_dims()?,
        Op::Pool { src, window, .. } => pool_dims(src, window, dst)?,
        Op::Reduce { src, .. } => {
            let kept = |(axis, &dim): (usize, &usize)| if dst.get(axis) == Some(&1) { 1 } else { dim };
            src.dims().iter().enumerate().map(kept).collect()
        }
        Op::DynamicQuant { src, .. } => vec![1; src.desc.rank()],
        Op::Softmax { src, axis } | Op::CumSum { src, axis } => {
            ensure!(*axis < src.desc.rank(), "{} has no axis {axis}", src.desc);
            src.dims().to_vec()
        }
        Op::Norm { src, epsilon, .. } => {
            ensure!(src.desc.rank() > 0, "a scalar has no rows");
            ensure!(
                *epsilon >= 0.0 && epsilon.is_finite(),
                "epsilon is {epsilon}; it must be finite and not negative"
            );
            src.dims().to_vec()
        }
        Op::Gather { src, indices, axis } => gather_dims(src, indices, *axis)?,
        Op::Scatter { src, indices, updates, axis, .. } => {
            gather_dims(src, indices, *axis)?;
            let fits = (0..src.desc.rank()).all(|at| at == *axis || src.dims()[at] == indices.dims()[at]);
            ensure!(
                fits && indices.dims() == updates.dims(),
                "the indices {:?} and the updates {:?} must have one shape, which is {:?} outside axis {axis}",
                indices.dims(),
                updates.dims(),
                src.dims()
            );
            src.dims().to_vec()
        }
        Op::TopK { src, axis, .. } => {
            ensure!(*axis < src.desc.rank(), "{} has no axis {axis}", src.desc);
            let mut dims = src.dims().to_vec();
            dims[*axis] = dims[*axis].min(dst.get(*axis).copied().unwrap_or(0));
            dims
        }
        Op::Concat { sources, axis } => concat_dims(sources, *axis)?,
        Op::Resample { src, axes, .. } => {
            ensure!(axes.len() == src.desc.rank(), "{} has not {} axes", src.desc, axes.len());
            let lengths = axes.iter().zip(src.dims());
            lengths.map(|(taps, &dim)| taps.as_ref().map_or(Ok(dim), taps_length)).collect::<Result<_>>()?
        }
    };
    ensure!(dst == expected, "the result's shape is {dst:?}, but the operands give {expected:?}");
    Ok(())
}

pub(crate) fn image_dims(name: &str, operand: &Operand) -> Result<[usize; 4]> {
    let dims = operand.dims();
    dims.try_into().map_err(|_| error!(Invalid, "the shape of the {name} is {dims:?}; it must have 4 axes"))
}

fn bias(bias: Option<&Operand>, channels: usize) -> Result<()> {
    let dims = bias.map_or(&[channels][..], Operand::dims).to_vec();
    ensure!(
        dims == [channels],
        "the shape of the bias is {dims:?}, but there are {channels} output channels"
    );
    Ok(())
}

impl Conv {
    /// The shape of the result, if the operands fit each other.
    pub(crate) fn result_dims(&self) -> Result<Vec<usize>> {
        let [batch, channels, height, width] = image_dims("source", &self.src)?;
        let [outputs, group_channels, kernel @ ..] = image_dims("weights", &self.weights)?;
        let groups = self.groups;
        ensure!(groups > 0 && outputs % groups == 0, "{outputs} output channels do not make {groups} groups");
        ensure!(
            group_channels.checked_mul(groups) == Some(channels),
            "the source has {channels} channels, but the weights take {group_channels} in each of {groups} group(s)"
        );
        ensure!(
            kernel == self.window.kernel,
            "the weights' kernel is {kernel:?}, not {:?}",
            self.window.kernel
        );
        bias(self.bias.as_ref(), outputs)?;
        let [rows, columns] = self.window.output_size([height, width])?;
        Ok(vec![batch, outputs, rows, columns])
    }
}

impl MatMul {
    /// The shape of the result, if the operands fit each other.
    pub(crate) fn result_dims(&self) -> Result<Vec<usize>> {
        let (src, weights) = (self.src.dims(), self.weights.dims());
        let ([src_batch @ .., rows, depth], [weights_batch @ .., weights_depth, columns]) = (src, weights)
        else {
            return Err(error!(Invalid, "the shapes {src:?} and {weights:?} must each have at least 2 axes"));
        };
        if let Some(packing) = self.weights.packing {
            let (dtype, bytes) = (self.src.dtype(), packing.bytes(*depth));
            ensure!(dtype.is_float(), "packed weights multiply floats, not {dtype}");
            ensure!(
                bytes == *weights_depth,
                "the source {src:?} needs {bytes} bytes of weights in each column, but they are {weights:?}"
            );
        }
        ensure!(
            depth == weights_depth || self.weights.packing.is_some(),
            "the source {src:?} has {depth} features, but the weights {weights:?} take {weights_depth}"
        );
        bias(self.bias.as_ref(), *columns)?;
        Ok([broadcast_dims(src_batch, weights_batch)?, vec![*rows, *columns]].concat())
    }
}

fn pool_dims(src: &Operand, window: &Window, dst: &[usize]) -> Result<Vec<usize>> {
    let [batch, channels, image @ ..] = image_dims("source", src)?;
    let whole = window.output_size(image)?;
    let [rows, columns] = [0, 1].map(|axis| {
        let another_starts_inside = whole[axis] * window.stride[axis] < image[axis] + window.pad_before[axis];
        whole[axis] + usize::from(another_starts_inside && dst.get(2 + axis) == Some(&(whole[axis] + 1)))
    });
    ensure!(
        (0..2).all(|axis| window.pad_before[axis].max(window.pad_after[axis]) < window.reach(axis)),
        "the padding must be smaller than the window"
    );
    Ok(vec![batch, channels, rows, columns])
}

pub(crate) fn concat_dims(sources: &[Operand], axis: usize) -> Result<Vec<usize>> {
    let first = sources.first().ok_or_else(|| error!(Invalid, "there is nothing to join"))?.dims();
    ensure!(axis < first.len(), "the shape {first:?} has no axis {axis}");
    let mut joined = first.to_vec();
    for dims in sources[1..].iter().map(Operand::dims) {
        ensure!(
            dims.len() == first.len()
                && (0..dims.len()).all(|other| other == axis || dims[other] == first[other]),
            "the shapes {first:?} and {dims:?} differ outside axis {axis}"
        );
        joined[axis] += dims[axis];
    }
    Ok(joined)
}

pub(crate) fn gather_dims(src: &Operand, indices: &Operand, axis: usize) -> Result<Vec<usize>> {
    let mut dims = src.dims().to_vec();
    ensure!(axis < dims.len(), "the shape {dims:?} has no axis {axis}");
    ensure!(
        indices.is_plain_integer() && matches!(indices.dtype(), DType::S32 | DType::S64),
        "the indices are {}; they must be plain s32 or s64",
        indices.dtype()
    );
    ensure!(
        indices.desc.rank() == dims.len(),
        "the indices {:?} do not have the rank of {dims:?}",
        indices.dims()
    );
    ensure!(dims[axis] > 0 || indices.desc.is_empty(), "axis {axis} of {dims:?} has nothing to look up");
    dims[axis] = 1;
    broadcast_dims(&dims, indices.dims())
}

/// Where a gather's index points, along an axis of `length`.
pub(crate) fn gather_position(index: i64, length: usize) -> Result<usize> {
    let from_front = usize::try_from(if index < 0 { index + length as i64 } else { index }).ok();
    from_front
        .filter(|&at| at < length)
        .ok_or_else(|| error!(Invalid, "the index {index} is outside a length of {length}"))
}

fn taps_length(Taps { indices, weights }: &Taps) -> Result<usize> {
    let desc = indices.desc();
    ensure!(desc.dtype() == DType::S32 && desc.rank() == 2 && desc.is_row_major(), "the indices are {desc}");
    let weights_fit = weights
        .as_ref()
        .map_or(desc.dims()[1] == 1, |weights| weights.desc().same_layout(&desc.with_dtype(DType::F32)));
    ensure!(weights_fit, "the indices {desc} need f32 weights of the same shape");
    Ok(desc.dims()[0])
}

fn integer_product(problem: &Problem) -> Result<()> {
    let Some((src, weights, bias)) = problem.op().ungated().product() else { return Ok(()) };
    // A scale or zero point can be taken out of a sum only if it is the same for all of its terms.
    let (src_summed, weights_summed) = match problem.op() {
        Op::Conv(_) => (0..4, 1..4),
        _ => (src.desc.rank() - 1..src.desc.rank(), weights.desc.rank() - 2..weights.desc.rank() - 1),
    };
    let depth: usize = weights.dims()[weights_summed.clone()].iter().product();
    for (name, operand, mut summed) in
        [("source", src, src_summed.clone()), ("weights", weights, weights_summed.clone())]
    {
        if let Some(axis) = summed.find(|&axis| {
            !operand.scale().is_uniform_along(axis) || !operand.zero_point().is_uniform_along(axis)
        }) {
            return Err(error!(
                Unsupported,
                "the scales or zero points of the {name} vary along axis {axis}"
            ));
        }
    }
    let integer_bias = bias.filter(|bias| bias.is_plain_integer());
    ensure!(integer_bias.is_none_or(|bias| bias.dtype() == DType::S32), "an integer bias must be s32");
    let largest_term = largest_magnitude(src) * largest_magnitude(weights);
    let fits = |bound: f64| bound <= f64::from(i32::MAX);
    let fits_by_values = |constant, summed, other| {
        largest_total(constant, summed).is_some_and(|total| fits(total * largest_magnitude(other)))
    };
    ensure!(
        fits(depth as f64 * largest_term)
            || fits_by_values(weights, weights_summed, src)
            || fits_by_values(src, src_summed, weights),
        "a sum of {depth} products of up to {largest_term} could leave 32 bits"
    );
    if problem.yields_sums() {
        let unscaled = [src, weights].iter().all(|operand| operand.scale().fixed() == Some(1.0));
        ensure!(
            unscaled && problem.post_ops().is_empty() && bias.is_some() == integer_bias.is_some(),
            "an s32 result holds the exact sums: it takes scales of 1, no post-ops, and no bias but an s32 one"
        );
    }
    Ok(())
}

/// The furthest that a stored value can be from its zero point.
fn largest_magnitude(operand: &Operand) -> f64 {
    let lowest = if operand.dtype() == DType::S8 { -128.0 } else { 0.0 };
    let furthest = |zero_point: f64| (zero_point - lowest).max(lowest + 255.0 - zero_point);
    known_values(operand.zero_point()).map(furthest).reduce(f64::max).unwrap_or(255.0)
}

/// The largest sum of `|stored - zero_point|` along the `summed` axes, if the operand is a constant.
fn largest_total(operand: &Operand, summed: Range<usize>) -> Option<f64> {
    let (stored, dims) = (operand.as_constant()?, operand.dims());
    let mut kept = dims.to_vec();
    kept[summed].fill(1);
    let totals_desc = TensorDesc::new(DType::U8, &kept).ok()?;
    let zero_points: Vec<f64> = match operand.zero_point() {
        Param::Fixed(zero_point) => vec![f64::from(*zero_point); totals_desc.len()],
        Param::Tensor(each) => {
            each.as_constant()?.viewed_as(each.desc.broadcast_to(&kept).ok()?).ok()?.values().collect()
        }
    };
    let mut totals = vec![0.0; totals_desc.len()];
    for (value, at) in stored.values().zip(totals_desc.broadcast_to(dims).ok()?.offsets()) {
        totals[at] += (value - zero_points[at]).abs();
    }
    Some(totals.into_iter().fold(0.0, f64::max))
}

fn post_op(post_op: &PostOp, step: usize, dst: &Operand, in_integers: bool) -> Result<()> {
    for term in post_op.terms() {
        match term {
            Term::Earlier(steps) => ensure!(*steps <= step, "the value after {steps} steps comes later"),
            Term::Tensor(tensor) => {
                operand(tensor)?;
                tensor.desc.broadcast_to(dst.dims())?;
            }
            Term::Destination(quant) if *quant != Quant::IDENTITY => {
                operand(&Operand::new(dst.desc).quantized(*quant))?
            }
            _ => {}
        }
    }
    match post_op {
        PostOp::Unary(Unary::Requantize(dtype, quant), _) => quant.check_as_target(*dtype)?,
        PostOp::Unary(Unary::Narrow(dtype), _) => ensure!(dtype.is_float(), "{dtype} is not a float type"),
        PostOp::Unary(Unary::Clip { low, high }, _) => {
            ensure!(low <= high, "the bounds of a clip are {low} and {high}")
        }
        PostOp::Binary(Binary::BitAnd | Binary::BitOr | Binary::BitXor, _) => {
            ensure!(in_integers, "a bitwise function needs a chain of unquantized integers")
        }
        _ => {}
    }
    Ok(())
}
