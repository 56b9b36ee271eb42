//! The image and the filters of a convolution primitive.

use std::sync::Arc;

use super::factors::{Factor, Product, Rewrite};
use super::lowering::{Epilogue, Lowering};
use super::template::Template;
use super::values::{reshape, scalar, view};
use crate::backend::onednn::api::Operation;
use crate::backend::onednn::context::Recipe;
use crate::backend::onednn::loops::{Correction, Excess};
use crate::error::Result;
use crate::op::{Operand, Window};
use crate::tensor::{DType, Tensor, TensorDesc};

/// The fewest output pixels that repay the copies of [`Lowering::columns_as_channels`].
const PIXELS_WORTH_WIDENING: usize = 256;

/// A correction turns the scales and the bias into binary post-ops. In a 1x1 layer with up to this many inputs, such as
/// MobileNet's expansions, those take longer than multiplying twice.
const MAX_INPUTS_WORTH_SPLITTING: usize = 96;

/// Whether oneDNN's kernels pad this window correctly. Some of them assume that each window reaches the image, and that
/// the borders where a zero point matters do not meet.
fn pads_ordinarily(window: &Window, image: &[usize], has_zero_point: bool) -> bool {
    (0..2).all(|axis| {
        let (padding, reach) = (window.pad_before[axis].max(window.pad_after[axis]), window.reach(axis));
        let is_dense = window.dilation[axis] == 1 || window.kernel[axis] == 1;
        padding == 0 || padding <= reach / 2 && reach <= image[axis] && (is_dense || !has_zero_point)
    })
}

/// The window that reads an image whose padding has been written out.
pub(super) fn unpadded(window: Window) -> Window {
    Window { pad_before: [0; 2], pad_after: [0; 2], ..window }
}

impl Lowering<'_> {
    pub(super) fn rewritten(&mut self, weights: &Operand, rewrite: &Rewrite) -> Result<Operand> {
        match rewrite {
            Rewrite::RowMajor => self.row_major(weights, weights.dtype()),
            Rewrite::Halves => self.split_weights(weights, 1),
            Rewrite::Trimmed(Some(trimmed)) => Ok(trimmed.clone().into()),
            Rewrite::Trimmed(None) => Ok(self.trim(weights)?.0.into()),
        }
    }

    /// Splits constant weights into a part that cannot saturate and the excess, which is `None` if it is too large.
    fn trim(&mut self, weights: &Operand) -> Result<(Tensor, Option<Excess>)> {
        let (dims, desc) = (weights.dims(), TensorDesc::channels_last(DType::S8, weights.dims())?);
        let ordered = self.without_retaining(|this| this.convert(weights, desc))?;
        let mut rest = ordered.as_constant().expect("the weights are constant").viewed_as(desc)?;
        let excess = Excess::extract(bytemuck::cast_slice_mut(rest.bytes_mut()), dims[2] * dims[3], dims[1]);
        Ok((rest, excess))
    }

    /// A channels-last image of `dtype`, with the padding of `border` written out as `fill`, and with each of
    /// `groups` runs of channels repeated `copies` times.
    pub(super) fn image(
        &mut self,
        src: &Operand,
        dtype: DType,
        border: Option<(&Window, Option<&Operand>)>,
        [groups, copies]: [usize; 2],
    ) -> Result<Operand> {
        let &[batch, channels, height, width] = src.dims() else { unreachable!("an image has four axes") };
        let border = border.filter(|(window, _)| window.is_padded());
        if border.is_none() && copies == 1 && src.dtype() == dtype && src.desc.is_channels_last() {
            return Ok(src.clone());
        }
        let [before, after] = border.map_or([[0; 2]; 2], |(window, _)| [window.pad_before, window.pad_after]);
        let (rows, columns) = (before[0] + height + after[0], before[1] + width + after[1]);
        let image =
            self.scratch(TensorDesc::channels_last(dtype, &[batch, channels * copies, rows, columns])?);
        if let Some((_, fill)) = border {
            self.pointwise(&fill.cloned().unwrap_or_else(|| scalar(0_f32)), Epilogue::real(&[], &image))?;
        }
        let inside =
            self.part(&image, &[0, 0, before[0], before[1]], &[batch, channels * copies, height, width])?;
        let spread = |copies| [batch, groups, copies, channels / groups, height, width];
        self.shift_into(&reshape(src, &spread(1)), &reshape(&inside, &spread(copies)))?;
        Ok(image)
    }

    fn convolution(
        &mut self,
        window: Window,
        groups: usize,
        src: Operand,
        weights: &Operand,
        rewrite: Option<Rewrite>,
        dims: &[usize],
    ) -> Result<Product> {
        let is_plain = weights.desc.is_row_major() || weights.desc.is_channels_last() && groups == 1;
        let (mut weights, deferred) = match rewrite.or((!is_plain).then_some(Rewrite::RowMajor)) {
            None => (weights.clone(), None),
            Some(rewrite) if weights.as_constant().is_none() => (self.rewritten(weights, &rewrite)?, None),
            Some(rewrite) => (rewrite.desc(weights)?.into(), Some((weights.clone(), rewrite))),
        };
        if groups > 1 {
            weights =
                reshape(&weights, &[&[groups, weights.dims()[0] / groups], &weights.dims()[1..]].concat());
        }
        let result = TensorDesc::channels_last(DType::S32, dims)?;
        Ok(Product { deferred, ..Product::new(Operation::Convolution(window), src, weights, result) })
    }

    pub(super) fn float_convolution(
        &mut self,
        window: Window,
        groups: usize,
        src: &Operand,
        weights: &Operand,
        dims: &[usize],
    ) -> Result<Product> {
        let border = (!pads_ordinarily(&window, &src.dims()[2..], false)).then_some((&window, None));
        let image = self.image(src, src.dtype(), border, [1, 1])?;
        self.convolution(border.map_or(window, |_| unpadded(window)), groups, image, weights, None, dims)
    }

    /// The zero point of `src` is already that of its [`source_type`](Self::source_type).
    pub(super) fn integer_convolution(
        &mut self,
        window: Window,
        groups: usize,
        src: &Factor,
        weights: &Operand,
        dims: &[usize],
        may_correct: bool,
    ) -> Result<Product> {
        let (dtype, zero_point) = (self.source_type(src), src.zero_point.as_ref());
        // Widening and correction both need a loop, for which an asynchronous engine would have to wait.
        let is_layer = groups == 1 && weights.as_constant().is_some() && !self.engine.is_asynchronous;
        let is_narrow =
            weights.dims()[1] < Correction::FEWEST_INPUTS && window.kernel[1] > 1 && window.dilation[1] == 1;
        if is_layer
            && is_narrow
            && dims[2] * dims[3] >= PIXELS_WORTH_WIDENING
            && self.could_saturate(weights)?
        {
            let (window, values, weights) = self.columns_as_channels(window, src, weights, dims[3])?;
            return self.integer_convolution(
                window,
                1,
                &Factor { values, ..src.clone() },
                &weights,
                dims,
                may_correct,
            );
        }
        let is_ordinary = pads_ordinarily(&window, &src.values.dims()[2..], zero_point.is_some());
        let (border, inner) =
            if is_ordinary { (None, window) } else { (Some((&window, zero_point)), unpadded(window)) };
        let is_depthwise = groups > 1 && groups == weights.dims()[0] && weights.dims()[1] == 1;
        if is_depthwise || !self.could_saturate(weights)? {
            let image = self.image(&src.values, dtype, border, [1, 1])?;
            let may_overflow =
                is_depthwise || !self.engine.isa.saturates() || self.template == Template::Single;
            return Ok(Product {
                may_overflow,
                ..self.convolution(inner, groups, image, weights, None, dims)?
            });
        }

        // The correction loop pads with the zero point, so a padded layer's zero point must be a constant.
        let can_pad = !inner.is_padded() || zero_point.is_none_or(|each| each.as_constant().is_some());
        let is_shallow = window.taps() == 1 && weights.dims()[1] <= MAX_INPUTS_WORTH_SPLITTING;
        let is_correctable = may_correct
            && (!is_shallow || self.template == Template::Corrected)
            && is_layer
            && can_pad
            && self.template != Template::Split
            && Correction::applies_to(weights.dims());
        if is_correctable && let Some((excess, trimmed)) = self.sparse_excess(weights)? {
            let image = self.image(&src.values, dtype, border, [1, 1])?;
            let corrections = Vec::from_iter(self.correction(excess, inner, &image, zero_point, dims)?);
            return Ok(Product {
                corrections,
                ..self.convolution(inner, 1, image, weights, Some(trimmed), dims)?
            });
        }
        if !is_shallow {
            self.program.slow_path =
                Some("without VNNI these weights could saturate, so each is split in two");
        }
        let image = self.image(&src.values, dtype, border, [groups, 2])?;
        self.convolution(inner, groups, image, weights, Some(Rewrite::Halves), dims)
    }

    /// The excess of constant weights, if it is sparse enough to correct, and the rewrite that takes it out of them.
    fn sparse_excess(&mut self, weights: &Operand) -> Result<Option<(Arc<Excess>, Rewrite)>> {
        let (mut trimmed, may_be_dense) = (None, self.template == Template::Corrected);
        let excess = self.derived(weights, Recipe::new(("excess", may_be_dense)), |this| {
            let (rest, excess) = this.trim(weights)?;
            trimmed = Some(rest);
            Ok(excess.filter(|excess| may_be_dense || !excess.is_dense()).map(Arc::new))
        })?;
        Ok(excess.map(|excess| (excess, Rewrite::Trimmed(trimmed))))
    }

    /// Adds the loop that convolves the image with the excess, if there is any, and gives its sums.
    pub(super) fn correction(
        &mut self,
        excess: Arc<Excess>,
        window: Window,
        image: &Operand,
        zero_point: Option<&Operand>,
        dims: &[usize],
    ) -> Result<Option<Operand>> {
        if excess.is_empty() {
            return Ok(None);
        }
        let sums = self.scratch(TensorDesc::channels_last(DType::S32, dims)?);
        let zero_point = zero_point.cloned().unwrap_or_else(|| scalar(0_i32));
        let body = Correction::new(excess, window, [image.clone(), sums.clone(), zero_point]);
        self.push_loop("correction", body);
        Ok(Some(sums))
    }

    /// The same convolution with a window one pixel wide, whose channels are the neighbouring pixels that it
    /// covered. The few channels of a photograph would leave most of each vector empty.
    fn columns_as_channels(
        &mut self,
        window: Window,
        src: &Factor,
        weights: &Operand,
        columns: usize,
    ) -> Result<(Window, Operand, Operand)> {
        let &[outputs, inputs, height, width] = weights.dims() else {
            unreachable!("weights have four axes")
        };
        let used = width * inputs;
        let channels = used.next_multiple_of(8).max(Correction::FEWEST_INPUTS);
        let widened = self.derived(weights, Recipe::new("widened"), |this| {
            let filters = this.convert(weights, TensorDesc::channels_last(DType::S8, weights.dims())?)?;
            let rows = filters.as_constant().expect("the weights are constant").bytes().chunks(used);
            let mut widened =
                Tensor::zeros(TensorDesc::channels_last(DType::S8, &[outputs, channels, height, 1])?)?;
            widened
                .bytes_mut()
                .chunks_mut(channels)
                .zip(rows)
                .for_each(|(to, from)| to[..used].copy_from_slice(from));
            Ok(widened)
        })?;

        // The channels that fill up a vector have weights of 0, but the image must be wide enough to read them.
        let spare = (channels - used).div_ceil(inputs);
        let border = Window { pad_after: [window.pad_after[0], window.pad_after[1] + spare], ..window };
        let image = self.image(&src.values, DType::U8, Some((&border, src.zero_point.as_ref())), [1, 1])?;
        let (dims, strides) = ([image.dims()[0], channels, image.dims()[2], columns], image.desc.strides());
        let runs =
            TensorDesc::strided(DType::U8, &dims, &[strides[0], 1, strides[2], inputs * window.stride[1]])?;
        let image = self.convert(&view(&image, runs), TensorDesc::channels_last(DType::U8, &dims)?)?;
        let window = Window { kernel: [height, 1], stride: [window.stride[0], 1], ..unpadded(window) };
        Ok((window, image, widened.into()))
    }
}
