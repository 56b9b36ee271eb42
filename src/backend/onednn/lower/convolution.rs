//! The image and the filters of a convolution primitive.

use super::factors::{Factor, Product};
use super::values::{known_values, reshape, scalar, view};
use super::{Lowering, Tail, Template};
use crate::backend::onednn::api::Operation;
use crate::backend::onednn::loops::Correction;
use crate::backend::onednn::program::Step;
use crate::error::Result;
use crate::op::{Operand, Window};
use crate::tensor::{DType, Tensor, TensorDesc};

/// A smaller result does not repay the copies that widen a narrow source.
const PIXELS_WORTH_WIDENING: usize = 256;

/// Whether oneDNN's kernels can be left to pad: some of them assume that each window reaches the image, and that
/// the borders where a zero point matters do not meet.
pub(super) fn pads_ordinarily(window: &Window, image: &[usize], has_zero_point: bool) -> bool {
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
            self.pointwise(&fill.cloned().map_or_else(|| scalar(0_f32), Ok)?, Tail::real(&[], &image))?;
        }
        let inside =
            self.part(&image, &[0, 0, before[0], before[1]], &[batch, channels * copies, height, width])?;
        let spread = |copies| [batch, groups, copies, channels / groups, height, width];
        self.shift_into(&reshape(src, &spread(1)), &reshape(&inside, &spread(copies)))?;
        Ok(image)
    }

    pub(super) fn convolution(
        &mut self,
        window: Window,
        groups: usize,
        src: Operand,
        weights: &Operand,
        dims: &[usize],
    ) -> Result<Product> {
        let is_plain = weights.desc.is_row_major() || weights.desc.is_channels_last() && groups == 1;
        let mut weights = if is_plain { weights.clone() } else { self.row_major(weights, weights.dtype())? };
        if groups > 1 {
            weights =
                reshape(&weights, &[&[groups, weights.dims()[0] / groups], &weights.dims()[1..]].concat());
        }
        Ok(Product::new(
            Operation::Convolution(window),
            src,
            weights,
            TensorDesc::channels_last(DType::S32, dims)?,
        ))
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
        let is_layer = groups == 1 && weights.as_constant().is_some();
        let is_narrow =
            weights.dims()[1] < Correction::FEWEST_INPUTS && window.kernel[1] > 1 && window.dilation[1] == 1;
        if is_layer && is_narrow && dims[2] * dims[3] >= PIXELS_WORTH_WIDENING && self.could_saturate(weights)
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
        if is_depthwise || !self.could_saturate(weights) {
            let image = self.image(&src.values, dtype, border, [1, 1])?;
            let may_overflow = is_depthwise || !self.engine.saturates() || self.template == Template::Single;
            return Ok(Product { may_overflow, ..self.convolution(inner, groups, image, weights, dims)? });
        }

        let known_zero_point = zero_point.map_or(Ok(Some(vec![0.0])), known_values)?;
        let is_correctable = may_correct
            && is_layer
            && self.template != Template::Split
            && Correction::applies_to(weights.dims());
        let mut corrected = None;
        if let Some(known) = known_zero_point.filter(|_| is_correctable) {
            self.attempt(|this| {
                let image = this.image(&src.values, dtype, border, [1, 1])?;
                corrected = this.corrected_convolution(inner, image, known[0] as u8, weights, dims)?;
                Ok(corrected.is_some())
            })?;
        }
        if let Some(product) = corrected {
            return Ok(product);
        }
        let (image, halves) =
            (self.image(&src.values, dtype, border, [groups, 2])?, self.split_weights(weights, 1)?);
        self.convolution(inner, groups, image, &halves, dims)
    }

    /// A convolution with the weights that cannot saturate, and a loop that computes the rest of each sum.
    fn corrected_convolution(
        &mut self,
        window: Window,
        image: Operand,
        zero_point: u8,
        weights: &Operand,
        dims: &[usize],
    ) -> Result<Option<Product>> {
        let desc = TensorDesc::channels_last(DType::S8, weights.dims())?;
        let ordered = self.convert(weights, desc)?;
        let mut rest = ordered.as_constant().expect("the weights are constant").viewed_as(desc)?;
        let sums = self.scratch(TensorDesc::channels_last(DType::S32, dims)?);
        let bytes = bytemuck::cast_slice_mut(rest.bytes_mut());
        let Some(excess) = Correction::extract(bytes, window, zero_point, [image.clone(), sums.clone()])
        else {
            return Ok(None);
        };
        if excess.is_dense() && self.template != Template::Corrected {
            return Ok(None);
        }
        let correction = (!excess.is_empty()).then(|| {
            self.program.steps.push(Step::Loop(Box::new(excess)));
            sums
        });
        Ok(Some(Product { correction, ..self.convolution(window, 1, image, &rest.into(), dims)? }))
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
        let (used, filters) =
            (width * inputs, self.convert(weights, TensorDesc::channels_last(DType::S8, weights.dims())?)?);
        let channels = used.next_multiple_of(8).max(Correction::FEWEST_INPUTS);
        let mut widened =
            Tensor::zeros(TensorDesc::channels_last(DType::S8, &[outputs, channels, height, 1])?)?;
        let rows = filters.as_constant().expect("the weights are constant").bytes().chunks(used);
        widened
            .bytes_mut()
            .chunks_mut(channels)
            .zip(rows)
            .for_each(|(to, from)| to[..used].copy_from_slice(from));

        // The spare channels have no weights, but must have something to read.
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
