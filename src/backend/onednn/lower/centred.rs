//! Products whose constant weights have zero points, as `u8` weights from ONNX Runtime's quantizer do.
//!
//! Once its zero point is subtracted, all but a few of a trained layer's weights fit in `s8`. The primitive multiplies by
//! the clamped weights at full speed, and a sparse loop computes the sums of what the clamp took away.

use std::sync::Arc;

use super::convolution::unpadded;
use super::factors::{Factor, Product, ProductKind};
use super::lowering::Lowering;
use super::template::Template;
use super::values::{reshape, view, with};
use crate::backend::onednn::context::Recipe;
use crate::backend::onednn::loops::{Correction, Excess};
use crate::codegen::Arithmetic;
use crate::error::Result;
use crate::op::{Binary, Operand, Window};
use crate::tensor::{DType, Tensor, TensorDesc};

impl Lowering<'_> {
    /// The product with its correction, if this method applies. Its result has the shape `dims`.
    pub(super) fn centred_factors(
        &mut self,
        kind: ProductKind,
        src: &Factor,
        weights: &Factor,
        dims: &[usize],
    ) -> Result<Option<Product>> {
        let Factor { values, zero_point: Some(zero_point) } = weights else { return Ok(None) };
        let (filters, order): (_, &[usize]) = match (kind, values.dims()) {
            (ProductKind::Conv { groups: 1, .. }, dims) => (dims.to_vec(), &[0, 2, 3, 1]),
            (ProductKind::MatMul, &[depth, columns]) => (vec![columns, depth, 1, 1], &[1, 0]),
            _ => return Ok(None),
        };
        let may_loop = !self.engine.is_asynchronous && self.template != Template::Single;
        let is_constant = values.as_constant().and(zero_point.as_constant()).is_some();
        if !(may_loop && is_constant && src.has_one_zero_point() && Correction::applies_to(&filters)) {
            return Ok(None);
        }

        let centre = [with(Binary::Sub, zero_point)];
        let recipe = Recipe::new(("beyond s8", zero_point.desc)).reading([zero_point]);
        let divided = self.derived(values, recipe, |this| {
            let desc = TensorDesc::dense(DType::S8, values.dims(), order.iter().copied())?;
            let centred = this.compute(values, &centre, desc.with_dtype(DType::F32), Arithmetic::Real)?;
            let centred =
                bytemuck::cast_slice(centred.as_constant().expect("the weights are constant").bytes());
            let (mut rest, sizes) = (Tensor::zeros(desc)?, [filters[2] * filters[3], filters[1]]);
            let mut divide = |trims_pairs| {
                Excess::beyond_s8(centred, bytemuck::cast_slice_mut(rest.bytes_mut()), sizes, trims_pairs)
                    .filter(|excess| !excess.is_dense())
            };
            // Where pairs saturate, one correction serves both causes if it is still sparse then.
            let excess =
                this.engine.isa.saturates().then(|| divide(true)).flatten().or_else(|| divide(false));
            Ok(excess.map(|excess| (Arc::new(excess), Operand::constant(rest))))
        })?;
        let Some((excess, rest)) = divided else { return Ok(None) };

        let mut product = self.integer_factors(kind, src, &rest, dims, true)?;
        if !excess.is_empty() {
            let sums = self.excess_sums(excess, kind, src, dims)?;
            product.corrections.extend(sums.map(|sums| view(&sums, product.result)));
        }
        Ok(Some(product))
    }

    /// Adds the correction loop, which reads a `u8` image whose padding is written out.
    fn excess_sums(
        &mut self,
        excess: Arc<Excess>,
        kind: ProductKind,
        src: &Factor,
        dims: &[usize],
    ) -> Result<Option<Operand>> {
        let zero_point = self.zero_point_as(src, DType::U8)?.map(|zero_point| reshape(&zero_point, &[1]));
        let (window, pixels, dims) = match kind {
            ProductKind::Conv { window, .. } => (window, src.values.clone(), dims.to_vec()),
            ProductKind::MatMul => {
                let pixels = self.as_pixels(&src.values)?;
                let dims = vec![1, dims[dims.len() - 1], 1, pixels.dims()[3]];
                (Window::new([1, 1]), pixels, dims)
            }
        };
        let image = self.image(&pixels, DType::U8, Some((&window, zero_point.as_ref())), [1, 1])?;
        self.correction(excess, unpadded(window), &image, zero_point.as_ref(), &dims)
    }
}
