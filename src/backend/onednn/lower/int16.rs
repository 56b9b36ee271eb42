//! A layer as one loop that multiplies in 16 bits.

use std::sync::Arc;

use super::layer::Layer;
use super::lowering::{Epilogue, Lowering};
use super::product::Scaling;
use super::values::{known_values, param, prefixed, reshape, scalar, stored};
use crate::backend::onednn::context::Recipe;
use crate::backend::onednn::loops::int16::{Blocking, Convolution, Int16Product, Weights, Winograd};
use crate::codegen::Dialect;
use crate::error::Result;
use crate::op::{Binary, Op, Operand, Source};
use crate::tensor::{DType, TensorDesc};

impl Lowering<'_> {
    /// `op` is one that [`Template::Int16`](super::Template::Int16) suits.
    pub(super) fn int16_product(&mut self, op: &Op, scaling: &Scaling, epilogue: Epilogue<'_>) -> Result<()> {
        let layer = Layer::of_product(op).expect("the template suits");
        let (is_dense_3x3, Layer { filters, zero_points, window, groups }) = (layer.is_dense_3x3(), layer);
        let (src, is_conv) = (op.operands()[0], matches!(op, Op::Conv(_)));
        let image = match is_conv {
            true if src.desc.strides()[1] == 1 || src.dims()[1] == 1 => stored(src),
            true => self.convert(&stored(src), TensorDesc::channels_last(src.dtype(), src.dims())?)?,
            false => self.as_pixels(&stored(src))?,
        };
        let order = if is_conv { vec![0, 2, 3, 1] } else { (0..epilogue.dst.desc.rank()).collect() };
        let [height, width] = window.output_size([image.dims()[2], image.dims()[3]])?;
        let outputs = filters.dims()[0];
        let dims = [image.dims()[0], outputs, height, width];

        let recipe = |name| Recipe::new((name, groups, zero_points.desc)).reading([&zero_points]);
        let weights = self.derived(&filters, recipe("panels"), |_| {
            let tensor = filters.as_constant().expect("the weights are constant").viewed_as(filters.desc)?;
            let zero_points = known_values(&zero_points)?.expect("their zero points are constant");
            Ok(Arc::new(Weights::new(&tensor, &zero_points, groups)))
        })?;
        let winograd = (is_dense_3x3 && Winograd::suits(&weights, &dims))
            .then(|| self.derived(&filters, recipe("Winograd"), |_| Ok(Arc::new(Winograd::new(&weights)))))
            .transpose()?;

        let (Scaling { scales, bias, .. }, first) = self.share_scaling(scaling, is_conv, &[])?;
        let scales = match scales {
            [Some(src), Some(weights)] => Some(self.combine(&weights, Binary::Mul, &src, DType::F32)?),
            [src, weights] => src.or(weights),
        };
        let mut per_channel = |values: Option<Operand>, default: f32| {
            let values = values.unwrap_or_else(|| scalar(default));
            self.convert(&reshape(&values, &[values.desc.len()]), TensorDesc::new(DType::F32, &[outputs])?)
        };
        let scaling = [per_channel(scales, 1.0)?, per_channel(bias, -0.0)?];
        let chain = prefixed(first, epilogue.chain);
        let chain = self.lower_chain(Dialect::Vector, None, Epilogue::real(&chain, epilogue.dst))?;

        let name = if winograd.is_some() { "int16_winograd" } else { "int16_gemm" };
        let layer = Convolution {
            image,
            zero_point: param(src.zero_point()),
            window,
            weights,
            winograd,
            scaling,
            dims,
        };
        let blocking = Blocking::new(&layer, self.program.threads.count());
        let workspace = Source::Input(self.reserve(blocking.workspace_bytes()));
        let body = Int16Product::new(layer, (blocking, workspace), &chain, &epilogue.dst.source, order);
        self.push_loop(name, body);
        Ok(())
    }
}
