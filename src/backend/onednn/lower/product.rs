//! Convolutions and matrix products: one primitive, with the scales, the bias and the chain inside it.

use super::factors::{Factor, Product, ProductKind};
use super::lowering::{Epilogue, Lowering};
use super::post_ops::{Bound, Output};
use super::template::Template;
use super::values::{dense_like, filled, param, permute, prefixed, reshape, scalar, with};
use crate::backend::onednn::api::{DnnlPostOp, Request, onednn_sys as sys};
use crate::backend::onednn::loops::Scan;
use crate::codegen::Arithmetic;
use crate::error::{Result, error};
use crate::op::{Binary, MatMul, Op, Operand, Param, PostOp};
use crate::tensor::{DType, TensorDesc};

/// The most products of two 8-bit distances from a zero point whose every partial sum `f32` holds exactly.
const MAX_DEPTH_IN_FLOATS: usize = (1 << f32::MANTISSA_DIGITS) / (255 * 255);

/// The dequantization of a product's sums: `(sums + integer_bias) * scales + bias`. Each tensor broadcasts to the result.
#[derive(Default)]
pub(super) struct Scaling {
    integer_bias: Option<Operand>,
    /// The scales of the source and of the weights.
    pub scales: [Option<Operand>; 2],
    pub bias: Option<Operand>,
}

impl Scaling {
    fn of(op: &Op) -> Result<Self> {
        let (src, weights, bias) = op.product().expect("the operation is a product");
        let is_conv = matches!(op, Op::Conv(_));
        let per_channel = |operand: &Operand| match is_conv {
            true => reshape(operand, &[operand.desc.len(), 1, 1]),
            false => operand.clone(),
        };
        let bias = bias.map(|bias| {
            let mut spread = Operand { desc: per_channel(bias).desc, ..bias.clone() };
            spread.params_mut().for_each(|param| *param = per_channel(param));
            spread
        });
        if !op.is_integer_product() {
            return Ok(Self { bias, ..Self::default() });
        }
        let scale = |operand: &Operand| match operand.quantization.as_ref().map(|each| param(&each.scale)) {
            Some(scale) if is_conv && scale.desc.rank() == 4 => permute(&scale, &[1, 0, 2, 3]).map(Some),
            scale => Ok(scale),
        };
        let scales = [scale(src)?, scale(weights)?];
        Ok(match bias {
            Some(bias) if bias.is_plain_integer() => Self { integer_bias: Some(bias), scales, bias: None },
            bias => Self { integer_bias: None, scales, bias },
        })
    }
}

impl Lowering<'_> {
    pub(super) fn product(&mut self, op: &Op, yields_sums: bool, epilogue: Epilogue<'_>) -> Result<()> {
        let (dims, scaling) = (epilogue.dst.dims(), Scaling::of(op)?);
        let (src, weights, bias) = op.product().expect("the operation is a product");
        let kind = ProductKind::of(op);
        if src.desc.is_empty() {
            let zeros = filled(0_i32, dims)?;
            return self.after_sums(&zeros, &scaling, yields_sums, epilogue);
        }
        if let Some(weights) = self.kept_weights(op) {
            return self.weight_only(src, &weights, bias, epilogue);
        }
        if !op.is_integer_product() {
            return self.float_product(kind, [src, weights], &scaling, epilogue);
        }

        #[cfg(target_arch = "x86_64")]
        if self.template == Template::Int16 {
            return self.int16_product(op, &scaling, epilogue);
        }

        if self.prefers_floats(op) && !yields_sums {
            let sums = self.sums_in_floats([src, weights], dims)?;
            return self.after_sums(&sums, &scaling, false, epilogue);
        }

        let (src, weights) = (Factor::of(src)?, Factor::of(weights)?);
        let centred = |this: &mut Self| match this.centred_factors(kind, &src, &weights, dims)? {
            Some(product) => this.scaled_product(&product, &scaling, epilogue),
            None => Ok(false),
        };
        if !yields_sums && self.attempt(centred)? {
            return Ok(());
        }
        let weights = self.signed_weights(&weights)?;
        let is_direct = !yields_sums && weights.zero_point.is_none() && src.has_one_zero_point();
        let direct = |this: &mut Self| {
            let product = this.integer_factors(kind, &src, &weights.values, dims, true)?;
            this.scaled_product(&product, &scaling, epilogue)
        };
        if is_direct && self.attempt(direct)? {
            return Ok(());
        }
        if self.template == Template::Single {
            return Err(error!(Unsupported, "oneDNN has no single exact primitive for this problem"));
        }
        let sums = self.exact_sums(kind, &src, &weights, dims)?;
        self.program.slow_path = Some(match (&weights.zero_point, src.has_one_zero_point()) {
            (Some(_), _) => "not one primitive: the weights have zero points that do not fold away",
            (_, false) => "not one primitive: each row has a zero point of its own",
            _ if yields_sums => "not one primitive: oneDNN would round the s32 sums",
            _ => "not one primitive: oneDNN has no exact and fast kernel for this shape",
        });
        self.after_sums(&sums, &scaling, yields_sums, epilogue)
    }

    fn float_product(
        &mut self,
        kind: ProductKind,
        factors: [&Operand; 2],
        scaling: &Scaling,
        epilogue: Epilogue<'_>,
    ) -> Result<()> {
        let [src, weights] = factors;
        let narrow = Some(src.dtype())
            .filter(|&dtype| dtype.size() == 2 && dtype == weights.dtype() && self.is_native(dtype));
        // The last resort is a reference implementation, which is all that some processors have.
        let choices =
            narrow.map(|dtype| (dtype, false)).into_iter().chain([(DType::F32, false), (DType::F32, true)]);
        for (dtype, allows_reference) in choices {
            let lower = |this: &mut Self| {
                let product = this.float_factors(kind, src, weights, dtype, epilogue.dst.dims())?;
                this.scaled_product(&Product { allows_reference, ..product }, scaling, epilogue)
            };
            if self.attempt(lower)? {
                return Ok(());
            }
        }
        Err(error!(Unsupported, "oneDNN has no implementation of this product"))
    }

    /// Whether an integer product is exact and faster in `f32`. Without VNNI, weights that come with each run, as
    /// attention's do, would have to be split at each run and their zero points summed apart.
    fn prefers_floats(&self, op: &Op) -> bool {
        let Op::MatMul(MatMul { src, weights, .. }) = op else { return false };
        let may_loop =
            !self.engine.is_asynchronous && matches!(self.template, Template::Fused | Template::Staged);
        let is_exact = src.dims()[src.desc.rank() - 1] <= MAX_DEPTH_IN_FLOATS;
        self.engine.isa.saturates() && may_loop && is_exact && weights.as_constant().is_none()
    }

    /// The integer sums of a matrix product, computed and stored as `f32`.
    fn sums_in_floats(&mut self, factors: [&Operand; 2], dims: &[usize]) -> Result<Operand> {
        let [src, weights] = factors.map(|factor| {
            let mut unscaled = factor.clone();
            unscaled.quantization.iter_mut().for_each(|each| each.scale = Param::Fixed(1.0));
            self.convert(&unscaled, dense_like(&factor.desc, DType::F32, factor.dims())?)
        });
        let sums = self.scratch(TensorDesc::new(DType::F32, dims)?);
        let epilogue = Epilogue::real(&[], &sums);
        self.float_product(ProductKind::MatMul, [&src?, &weights?], &Scaling::default(), epilogue)?;
        Ok(sums)
    }

    /// Adds the steps that follow integer sums in memory: the bias, the scales, the chain and the store.
    fn after_sums(
        &mut self,
        sums: &Operand,
        scaling: &Scaling,
        yields_sums: bool,
        epilogue: Epilogue<'_>,
    ) -> Result<()> {
        let mut first: Vec<_> = scaling.integer_bias.iter().map(|bias| with(Binary::Add, bias)).collect();
        if yields_sums {
            return self.pointwise(
                sums,
                Epilogue { chain: &first, dst: epilogue.dst, arithmetic: Arithmetic::Integer },
            );
        }
        first.extend(self.scaling_steps(scaling)?);
        self.pointwise(sums, Epilogue::real(&prefixed(first, epilogue.chain), epilogue.dst))
    }

    /// The scales and the real bias as post-ops.
    fn scaling_steps(&mut self, scaling: &Scaling) -> Result<Vec<PostOp>> {
        let scales = match &scaling.scales {
            [Some(src), Some(weights)] if src.desc.len() == 1 => {
                vec![self.combine(weights, Binary::Mul, src, DType::F32)?]
            }
            scales => scales.iter().flatten().cloned().collect(),
        };
        let bias = scaling.bias.as_ref().map(|bias| self.row_major(bias, DType::F32)).transpose()?;
        Ok(scales
            .iter()
            .map(|scale| with(Binary::Mul, scale))
            .chain(bias.iter().map(|bias| with(Binary::Add, bias)))
            .collect())
    }

    /// Divides a scaling into the primitive's attributes, which are dense `f32` and have no integer bias, and steps
    /// that must come before the chain.
    pub(super) fn share_scaling(
        &mut self,
        scaling: &Scaling,
        result_is_image: bool,
        corrections: &[Operand],
    ) -> Result<(Scaling, Vec<PostOp>)> {
        let mut dense = |operand: &Option<Operand>| {
            operand.as_ref().map(|each| self.row_major(each, DType::F32)).transpose()
        };
        let [src, weights] = &scaling.scales;
        let channel_axis_from_end = if result_is_image { 3 } else { 1 };
        let is_per_channel = |scale: &Operand| {
            scale.desc.len() == 1
                || scale.desc.len() == scale.dims()[scale.desc.rank() - channel_axis_from_end]
        };
        let mut bias = dense(&scaling.integer_bias)?;
        // A correction must be added before the scales, while the sums are exact, so the scales become post-ops then.
        if !corrections.is_empty()
            || src.iter().any(|scale| scale.desc.len() > 1)
            || !weights.iter().all(is_per_channel)
        {
            let mut first: Vec<_> = corrections.iter().map(|sums| with(Binary::Add, sums)).collect();
            first.extend(self.scaling_steps(scaling)?);
            return Ok((Scaling { bias, ..Scaling::default() }, first));
        }
        let (scales, real_bias) = ([dense(src)?, dense(weights)?], dense(&scaling.bias)?);
        for scale in scales.iter().flatten() {
            bias = bias.map(|bias| self.combine(&bias, Binary::Mul, scale, DType::F32)).transpose()?;
        }
        Ok((Scaling { integer_bias: None, scales, bias: bias.or(real_bias) }, Vec::new()))
    }

    /// Adds the primitive with the chain as its post-ops if the template and oneDNN allow, and else a loop after it.
    fn scaled_product(
        &mut self,
        product: &Product,
        scaling: &Scaling,
        epilogue: Epilogue<'_>,
    ) -> Result<bool> {
        let (attributes, first) =
            self.share_scaling(scaling, product.result_is_image, &product.corrections)?;
        let chain = prefixed(first, epilogue.chain);
        let (epilogue, dst) = (Epilogue::real(&chain, epilogue.dst), epilogue.dst);
        let staged = |this: &mut Self| {
            let real = this.target(product.result.with_dtype(DType::F32), None, epilogue);
            let request = this.product_request(product, &attributes, &real)?;
            Ok(this.multiply(product, &request)? && this.pointwise(&real, epilogue).map(|()| true)?)
        };
        let fused = |this: &mut Self, as_stored: bool| {
            let desc = product.result.with_dtype(if as_stored { dst.dtype() } else { DType::F32 });
            let written = this.target(desc, as_stored.then_some(dst), Epilogue::real(&[], dst));
            let Some((request, scan)) = this.fused_request(product, &attributes, &chain, &written)? else {
                return Ok(false);
            };
            let fast = |this: &mut Self| {
                Ok(this.multiply(product, &request)?
                    && this.pointwise(&written, Epilogue::real(&[], dst)).map(|()| true)?)
            };
            this.guarded(scan, fast, staged)
        };

        let can_store = self.is_native(dst.dtype()) && dst.fixed_quant().is_some();
        Ok(match self.template {
            Template::Staged => staged(self)?,
            Template::Single => can_store && fused(self, true)?,
            Template::Fused | Template::Split | Template::Corrected | Template::Int16 => {
                can_store && self.attempt(|this| fused(this, true))?
                    || dst.dtype().size() == 2 && self.attempt(|this| fused(this, false))?
                    || staged(self)?
            }
        })
    }

    /// The primitive that stores the chain's value in `written`, and the scan that must pass before it may run.
    fn fused_request(
        &mut self,
        product: &Product,
        attributes: &Scaling,
        chain: &[PostOp],
        written: &Operand,
    ) -> Result<Option<(Request, Scan)>> {
        let mut bound = Bound::default();
        bound.grow(0.0, product.depth as f64);
        for factor in [&product.src, &product.weights].into_iter().chain(attributes.scales.iter().flatten()) {
            let magnitude = self.magnitude(&mut bound, factor)?;
            bound.grow(magnitude, 0.0);
        }
        let bias = attributes.bias.as_ref().map_or(Ok(0.0), |bias| self.magnitude(&mut bound, bias))?;
        bound.grow(1.0, bias);

        let (reshape, channel_axis) = (&|desc: &TensorDesc| product.reshape(desc), product.channel_axis());
        let output = Output { written, reshape, channel_axis, reorders: true };
        let Some((post_ops, scan)) = self.post_ops(bound, chain, &output)? else { return Ok(None) };
        if !product.takes_binary_post_ops()
            && post_ops.iter().any(|each| matches!(each, DnnlPostOp::Binary(..)))
        {
            return Ok(None);
        }
        let mut request = self.product_request(product, attributes, written)?;
        if let Some(quant) = written.fixed_quant().filter(|_| written.quantization.is_some()) {
            request.scale(sys::DNNL_ARG_DST_0, 0, scalar(quant.scale));
            if quant.zero_point != 0 {
                request.zero_point(sys::DNNL_ARG_DST_0, scalar(quant.zero_point));
            }
        }
        post_ops.into_iter().for_each(|post_op| request.append(post_op));
        Ok(Some((request, scan)))
    }

    fn product_request(&self, product: &Product, attributes: &Scaling, written: &Operand) -> Result<Request> {
        let mut request = product.request(written);
        let flat = |operand: &Operand| reshape(operand, &[operand.desc.len()]);
        let [src, weights] = &attributes.scales;
        if let Some(scale) = src {
            request.scale(sys::DNNL_ARG_SRC_0, 0, flat(scale));
        }
        if let Some(scales) = weights {
            let mask = if scales.desc.len() == 1 { 0 } else { product.weights_channel_mask() };
            request.scale(sys::DNNL_ARG_WEIGHTS_0, mask, flat(scales));
        }
        if let Some(bias) = &attributes.bias {
            request.add(sys::DNNL_ARG_BIAS, reshape(bias, &product.bias_dims(bias.desc.len())));
        }
        Ok(request)
    }
}
