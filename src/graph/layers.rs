//! The builder's method for each operation.

use super::{Builder, Computation, Value, ViewOp};
use crate::error::{Result, ensure};
use crate::op::{
    Binary, Conv, MatMul, Normalization, Op, Operand, Pooling, PostOp, Reduction, Taps, Term, Ternary, Unary,
    Window, concat_dims, gather_dims, image_dims,
};
use crate::tensor::{DType, Tensor, TensorDesc, broadcast_dims};

impl Builder {
    /// A convolution of `[N, C, H, W]` with `[O, C / groups, KH, KW]`. Floats give their own type, and 8-bit
    /// integers give `S32` sums.
    pub fn conv(
        &mut self,
        x: Value,
        weights: Value,
        bias: Option<Value>,
        window: Window,
        groups: usize,
    ) -> Result<Value> {
        self.add_computation("conv", |this| {
            let bias = bias.map(|bias| this.operand(bias)).transpose()?;
            let conv = Conv { src: this.operand(x)?, weights: this.operand(weights)?, bias, window, groups };
            let (dtype, dims) = (product_type(&conv.src), conv.result_dims()?);
            unchained(Op::Conv(conv), dtype, &dims)
        })
    }

    /// The product of `[.., M, K]` and `[.., K, N]`, plus a bias of `[N]`. Types are as for [`conv`](Self::conv).
    pub fn matmul(&mut self, x: Value, weights: Value, bias: Option<Value>) -> Result<Value> {
        self.add_computation("matmul", |this| {
            let bias = bias.map(|bias| this.operand(bias)).transpose()?;
            let matmul = MatMul { src: this.operand(x)?, weights: this.operand(weights)?, bias };
            let (dtype, dims) = (product_type(&matmul.src), matmul.result_dims()?);
            unchained(Op::MatMul(matmul), dtype, &dims)
        })
    }

    /// A function of each element. The result has the type of `x`.
    pub fn unary(&mut self, function: Unary, x: Value) -> Result<Value> {
        self.pointwise("unary", [x], self.node(x)?.dtype(), |[term]| PostOp::Unary(function, term))
    }

    /// A function of two values that broadcast. Comparisons and logic give `Bool`, and the rest the type of `a`.
    pub fn binary(&mut self, function: Binary, a: Value, b: Value) -> Result<Value> {
        let dtype = if function.is_predicate() { DType::Bool } else { self.node(a)?.dtype() };
        self.pointwise("binary", [a, b], dtype, |terms| PostOp::Binary(function, terms))
    }

    /// A function of three values that broadcast. The result has the type of `b`.
    pub fn ternary(&mut self, function: Ternary, a: Value, b: Value, c: Value) -> Result<Value> {
        self.pointwise("ternary", [a, b, c], self.node(b)?.dtype(), |terms| PostOp::Ternary(function, terms))
    }

    fn pointwise<const N: usize>(
        &mut self,
        what: &str,
        values: [Value; N],
        dtype: DType,
        post_op: impl FnOnce([Term; N]) -> PostOp,
    ) -> Result<Value> {
        self.add_computation(what, |this| {
            let operands = values.iter().map(|&value| this.operand(value)).collect::<Result<Vec<_>>>()?;
            let dims =
                operands.iter().try_fold(Vec::new(), |dims, each| broadcast_dims(&dims, each.dims()))?;
            // Kernels stream their source and broadcast the rest, so the source is the largest non-constant tensor.
            let weight = |&at: &usize| (operands[at].as_constant().is_none(), operands[at].desc.len());
            let main = (0..N).rev().max_by_key(weight).unwrap_or(0);
            let terms = std::array::from_fn(|at| match values[at] == values[main] {
                true => Term::Previous,
                false => operands[at].clone().into(),
            });
            let op = Op::Pointwise { src: operands[main].clone() };
            Ok(Computation::new(op, vec![post_op(terms)], TensorDesc::new(dtype, &dims)?.into()))
        })
    }

    /// The same values in another type. A float becomes an integer by rounding towards zero, as in C, and saturates.
    pub fn cast(&mut self, x: Value, dtype: DType) -> Result<Value> {
        if self.node(x)?.dtype() == dtype {
            return Ok(x);
        }
        self.add_computation("cast", |this| {
            let src = this.operand(x)?;
            let truncates = src.dtype().is_float() && !dtype.is_float() && dtype != DType::Bool;
            let dst = TensorDesc::new(dtype, src.dims())?.into();
            let post_ops = truncates.then(|| Unary::Trunc.into()).into_iter().collect();
            Ok(Computation::new(Op::Pointwise { src }, post_ops, dst))
        })
    }

    /// A pooling of `[N, C, H, W]`. `ceil` is ONNX's `ceil_mode`: it adds a last window that overhangs the padding.
    pub fn pool(&mut self, kind: Pooling, x: Value, window: Window, ceil: bool) -> Result<Value> {
        self.add_computation("pool", |this| {
            let src = this.operand(x)?;
            let ([batch, channels, image @ ..], dtype) = (image_dims("source", &src)?, src.dtype());
            let whole = window.output_size(image)?;
            let [rows, columns] = [0, 1].map(|axis| {
                let image_end = window.pad_before[axis] + image[axis];
                let covered = (whole[axis] - 1) * window.stride[axis] + window.reach(axis);
                let starts_inside = whole[axis] * window.stride[axis] < image_end;
                whole[axis]
                    + usize::from(ceil && starts_inside && covered < image_end + window.pad_after[axis])
            });
            unchained(Op::Pool { src, kind, window }, dtype, &[batch, channels, rows, columns])
        })
    }

    /// A reduction over `axes`, which stay in the result with length 1.
    pub fn reduce(&mut self, kind: Reduction, x: Value, axes: &[usize]) -> Result<Value> {
        self.add_computation("reduce", |this| {
            let src = this.operand(x)?;
            let (dtype, mut dims) = (src.dtype(), src.dims().to_vec());
            for &axis in axes {
                ensure!(axis < dims.len(), "the shape {:?} has no axis {axis}", src.dims());
                dims[axis] = 1;
            }
            unchained(Op::Reduce { src, kind }, dtype, &dims)
        })
    }

    /// The softmax along one axis.
    pub fn softmax(&mut self, x: Value, axis: usize) -> Result<Value> {
        self.add_computation("softmax", |this| {
            let node = this.node(x)?;
            unchained(Op::Softmax { src: this.operand(x)?, axis }, node.dtype(), node.dims())
        })
    }

    /// Layer norm or RMS norm along the last axis, without a gain or a bias.
    pub fn norm(&mut self, kind: Normalization, x: Value, epsilon: f32) -> Result<Value> {
        self.add_computation("norm", |this| {
            let node = this.node(x)?;
            unchained(Op::Norm { src: this.operand(x)?, kind, epsilon }, node.dtype(), node.dims())
        })
    }

    /// NumPy's `take`: the slices of `x` at `indices` along an axis, which the axes of `indices` replace.
    pub fn gather(&mut self, x: Value, indices: Value, axis: usize) -> Result<Value> {
        let (dims, picked) = (self.node(x)?.dims().to_vec(), self.node(indices)?.dims().to_vec());
        ensure!(axis < dims.len(), "the shape {dims:?} has no axis {axis}");
        let (before, after, added) = (&dims[..axis], &dims[axis + 1..], picked.len().saturating_sub(1));
        let table = self.reshape(x, &[before, &vec![1; added], &dims[axis..]].concat())?;
        let trailing = vec![1; after.len() + usize::from(picked.is_empty())];
        let indices = self.reshape(indices, &[&vec![1; axis][..], &picked, &trailing].concat())?;
        let result = self.gather_elements(table, indices, axis + added)?;
        self.reshape(result, &[before, &picked, after].concat())
    }

    /// The elements of `x` at `indices` along an axis: see [`Op::Gather`].
    pub fn gather_elements(&mut self, x: Value, indices: Value, axis: usize) -> Result<Value> {
        self.add_computation("gather", |this| {
            let (src, indices) = (this.operand(x)?, this.operand(indices)?);
            let (dtype, dims) = (src.dtype(), gather_dims(&src, &indices, axis)?);
            unchained(Op::Gather { src, indices, axis }, dtype, &dims)
        })
    }

    /// `x` with `updates` applied at `indices` along an axis: see [`Op::Scatter`].
    pub fn scatter(
        &mut self,
        x: Value,
        indices: Value,
        updates: Value,
        axis: usize,
        combine: Option<Binary>,
    ) -> Result<Value> {
        self.add_computation("scatter", |this| {
            let (node, indices, updates) = (this.node(x)?, this.operand(indices)?, this.operand(updates)?);
            unchained(
                Op::Scatter { src: this.operand(x)?, indices, updates, axis, combine },
                node.dtype(),
                node.dims(),
            )
        })
    }

    /// The prefix sums along one axis.
    pub fn cumsum(&mut self, x: Value, axis: usize) -> Result<Value> {
        self.add_computation("cumsum", |this| {
            let node = this.node(x)?;
            unchained(Op::CumSum { src: this.operand(x)?, axis }, node.dtype(), node.dims())
        })
    }

    /// The `S64` positions of the `count` largest or smallest elements along an axis: see [`Op::TopK`].
    pub fn top_k(&mut self, x: Value, axis: usize, count: usize, largest: bool) -> Result<Value> {
        self.add_computation("topk", |this| {
            let (src, mut dims) = (this.operand(x)?, this.node(x)?.dims().to_vec());
            ensure!(
                dims.get(axis) >= Some(&count),
                "the shape {dims:?} has no {count} elements along axis {axis}"
            );
            dims[axis] = count;
            unchained(Op::TopK { src, axis, largest }, DType::S64, &dims)
        })
    }

    /// The values, one after another along an axis. There may be more of them than one problem can read.
    pub fn concat(&mut self, values: &[Value], axis: usize) -> Result<Value> {
        if values.len() > crate::op::MAX_OPERANDS {
            let parts = values.chunks(crate::op::MAX_OPERANDS).map(|part| self.concat(part, axis));
            let parts = parts.collect::<Result<Vec<_>>>()?;
            return self.concat(&parts, axis);
        }
        self.add_computation("concat", |this| {
            let sources = values.iter().map(|&value| this.operand(value)).collect::<Result<Vec<_>>>()?;
            let (dims, dtype) = (concat_dims(&sources, axis)?, sources[0].dtype());
            unchained(Op::Concat { sources, axis }, dtype, &dims)
        })
    }

    /// A resize, a pad, a tile or a reversal: see [`Op::Resample`].
    pub fn resample(&mut self, x: Value, axes: Vec<Option<Taps>>, fill: f32) -> Result<Value> {
        self.add_computation("resample", |this| {
            let src = this.operand(x)?;
            let (dtype, mut dims) = (src.dtype(), src.dims().to_vec());
            for (dim, taps) in dims.iter_mut().zip(&axes) {
                *dim = *taps.as_ref().and_then(|taps| taps.indices.dims().first()).unwrap_or(dim);
            }
            unchained(Op::Resample { src, axes, fill }, dtype, &dims)
        })
    }

    /// `(x - mean) / sqrt(variance + epsilon) * scale + bias` along axis 1, from `[scale, bias, mean, variance]`.
    pub fn batch_norm(&mut self, x: Value, statistics: [&Tensor; 4], epsilon: f32) -> Result<Value> {
        self.add_computation("batch_norm", |this| {
            let src = this.operand(x)?;
            ensure!(
                statistics.iter().all(|tensor| src.dims().get(1..2) == Some(tensor.dims())),
                "the statistics {:?} must each have one value for each channel of {:?}",
                statistics.map(Tensor::dims),
                src.dims()
            );
            let [scale, bias, mean, variance] = statistics.map(|tensor| tensor.values().collect::<Vec<_>>());
            let factor = |at: usize| scale[at] / (variance[at] + f64::from(epsilon)).sqrt();
            let mut dims = vec![1; src.desc.rank() - 1];
            dims[0] = scale.len();
            let desc = TensorDesc::new(DType::F32, &dims)?;
            let step = |function, value: &dyn Fn(usize) -> f64| {
                let tensor = Tensor::from_values(desc, (0..desc.len()).map(value))?;
                Result::<_>::Ok(PostOp::Binary(function, [Term::Previous, Operand::constant(tensor).into()]))
            };
            // `x * factor - mean * factor` cancels digits when the mean is many deviations from 0.
            const MAX_FOLDED_MEAN: f64 = 256.0;
            let post_ops = if (0..desc.len()).all(|at| (mean[at] * factor(at)).abs() <= MAX_FOLDED_MEAN) {
                vec![step(Binary::Mul, &factor)?, step(Binary::Add, &|at| bias[at] - mean[at] * factor(at))?]
            } else {
                vec![
                    step(Binary::Sub, &|at| mean[at])?,
                    step(Binary::Mul, &factor)?,
                    step(Binary::Add, &|at| bias[at])?,
                ]
            };
            Ok(Computation::new(Op::Pointwise { src }, post_ops, (*this.node(x)?.desc()).into()))
        })
    }

    /// The same elements with another shape.
    pub fn reshape(&mut self, x: Value, dims: &[usize]) -> Result<Value> {
        self.view(x, ViewOp::Reshape(dims.to_vec()))
    }

    /// Axis `order[i]` of `x` as axis `i`.
    pub fn transpose(&mut self, x: Value, order: &[usize]) -> Result<Value> {
        self.view(x, ViewOp::Transpose(order.to_vec()))
    }

    /// `len` positions along an axis, `step` apart, from `start`.
    pub fn slice(&mut self, x: Value, axis: usize, start: usize, len: usize, step: usize) -> Result<Value> {
        self.view(x, ViewOp::Slice { axis, start, len, step })
    }

    /// `x`, broadcast to `dims`.
    pub fn expand(&mut self, x: Value, dims: &[usize]) -> Result<Value> {
        self.view(x, ViewOp::Expand(dims.to_vec()))
    }
}

fn unchained(op: Op, dtype: DType, dims: &[usize]) -> Result<Computation> {
    Ok(Computation::new(op, Vec::new(), TensorDesc::new(dtype, dims)?.into()))
}

fn product_type(src: &Operand) -> DType {
    if src.dtype().is_int8() { DType::S32 } else { src.dtype() }
}
