//! A convolution or a matrix product as a batch of GEMMs, and the epilogue that all of its templates share.

use crate::backend::vulkan::matrix::Split;
use crate::backend::vulkan::printer::literal;
use crate::backend::vulkan::shader::{Shader, glsl};
use crate::codegen::{Arithmetic, Chain};
use crate::error::{Result, error};
use crate::op::{Binary, Conv, Op, Operand, Param, Problem};
use crate::tensor::TensorDesc;

#[derive(Clone)]
pub(super) struct Product<'a> {
    pub problem: &'a Problem,
    pub conv: Option<&'a Conv>,
    /// A matrix product's factors are broadcast to the batch, unless all its matrices share their weights.
    pub src: Operand,
    pub weights: Operand,
    bias: Option<&'a Operand>,
    /// The rows are pixels or the matrices' rows, and the columns are channels. It serves the source and the result.
    pub split: Split,
    /// The rows are the columns of each GEMM's result, and the columns run along K.
    pub weights_split: Split,
    pub gemms: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// The part of K that one tap covers.
    pub channels: usize,
}

impl<'a> Product<'a> {
    pub fn new(problem: &'a Problem) -> Result<Self> {
        let (src, weights, bias) =
            problem.op().product().ok_or_else(|| error!(Invalid, "it is no product"))?;
        let (dst, mut src, mut weights) = (problem.dst().dims(), src.clone(), weights.clone());
        let (conv, gemms, channel_axis, summed) = if let Op::Conv(conv) = problem.op() {
            (Some(conv), conv.groups, 1, vec![2, 3, 1])
        } else {
            let batched = |operand: &Operand| {
                let matrix = &operand.dims()[operand.desc.rank() - 2..];
                operand.desc.broadcast_to(&[&dst[..dst.len() - 2], matrix].concat())
            };
            let is_shared = weights.desc.is_one_matrix();
            src.desc = batched(&src)?;
            weights.desc = if is_shared { weights.desc } else { batched(&weights)? };
            let summed = weights.desc.rank() - 2;
            (None, weights.dims()[..summed].iter().product(), dst.len() - 1, vec![summed])
        };
        let (columns, rows) = (dst[channel_axis], problem.dst().desc.len() / dst[channel_axis].max(1));
        let (m, n) = if conv.is_some() { (rows, columns / gemms) } else { (rows / gemms.max(1), columns) };
        // Packed weights count their bytes, so a matrix product's depth is taken from its source.
        let window: usize = summed.iter().map(|&axis| weights.dims()[axis]).product();
        Ok(Self {
            k: if conv.is_some() { window } else { src.dims()[dst.len() - 1] },
            channels: weights.dims()[summed[summed.len() - 1]],
            split: Split::along(dst.len(), [channel_axis]),
            weights_split: Split::along(weights.desc.rank(), summed),
            problem,
            conv,
            src,
            weights,
            bias,
            gemms,
            m,
            n,
        })
    }

    pub fn workgroups(&self, [tile_m, tile_n]: [usize; 2]) -> usize {
        self.gemms * self.m.div_ceil(tile_m) * self.n.div_ceil(tile_n)
    }

    /// Appends product.glsl, and sets the grid to one workgroup for each tile.
    pub fn define_tiles(&self, shader: &mut Shader, tile: [usize; 2]) {
        if let Some(Conv { window, .. }) = self.conv {
            shader.define("IS_PADDED", window.is_padded()).window(
                window,
                self.src.dims(),
                self.problem.dst().dims(),
            );
        }
        shader.workgroups = self.workgroups(tile);
        shader.define("M", self.m).define("N", self.n).define("K", self.k).define("CHANNELS", self.channels);
        shader.define("TILE_M", tile[0]).define("TILE_N", tile[1]).append(glsl!("product"));
    }

    /// Views a bias, or the scales or zero points of the weights, so that they broadcast to the result.
    pub fn by_channel(&self, operand: &Operand) -> Result<Operand> {
        let mut viewed = operand.clone();
        if self.conv.is_some() {
            let view = |desc: &TensorDesc| {
                let channels =
                    TensorDesc::strided(desc.dtype(), &[desc.dims()[0], 1, 1], &[desc.strides()[0], 0, 0]);
                channels.map(|channels| channels.aligned_to(desc.alignment()))
            };
            viewed.desc = view(&viewed.desc)?;
            for param in viewed.params_mut() {
                param.desc = view(&param.desc)?;
            }
        }
        Ok(viewed)
    }

    /// Defines the epilogue, whose chain starts with the scales and the real bias. An integer product also gets
    /// integer_sums.glsl and the reader `integer_bias`.
    pub fn define_epilogue(&self, shader: &mut Shader, width: usize) -> Result<()> {
        let is_integer = self.problem.op().is_integer_product();
        let bias = self.bias.map(|bias| self.by_channel(bias)).transpose()?;
        let integer_bias = bias.clone().filter(|bias| is_integer && bias.is_plain_integer());
        let (mut before, mut fixed_scale) = (Vec::new(), 1.0);
        if is_integer {
            let [of_source, of_weights] = [self.src.scale(), self.weights.scale()];
            fixed_scale =
                f64::from(of_source.fixed().unwrap_or(1.0)) * f64::from(of_weights.fixed().unwrap_or(1.0));
            before.extend(of_source.tensor().map(|scales| (Binary::Mul, scales.clone())));
            before.extend(
                of_weights
                    .tensor()
                    .map(|scales| self.by_channel(scales))
                    .transpose()?
                    .map(|each| (Binary::Mul, each)),
            );
        }
        before.extend(bias.filter(|_| integer_bias.is_none()).map(|bias| (Binary::Add, bias)));
        let mut chain = Chain::after_accumulators(self.problem, &before)?;
        if ((chain.first_scale * fixed_scale) as f32).is_normal() {
            chain.first_scale *= std::mem::replace(&mut fixed_scale, 1.0);
        }
        shader.epilogue(&chain, &self.split.matrix(chain.tensors()), width)?;
        if is_integer {
            shader.define("SUM_SCALE", literal(Arithmetic::Real, fixed_scale));
            shader.define("YIELDS_SUMS", u8::from(self.problem.yields_sums()));
            let may_overflow = integer_bias.as_ref().is_some_and(|bias| self.may_overflow_with(bias));
            shader.define("BIAS_MAY_OVERFLOW", may_overflow).append(glsl!("integer_sums"));
            self.define_integers(shader, "integer_bias", &integer_bias.map_or(Param::Fixed(0), Param::from))?;
        }
        Ok(())
    }

    /// Whether an integer bias and a sum may pass 32 bits together.
    fn may_overflow_with(&self, bias: &Operand) -> bool {
        let room = f64::from(i32::MAX) - (255 * 255 * self.k) as f64;
        bias.as_constant().is_none_or(|bias| bias.values().any(|value| value.abs() > room))
    }

    /// Defines `int name(row, column)`, for integers that broadcast to the result.
    pub fn define_integers(&self, shader: &mut Shader, name: &str, integers: &Param<i32>) -> Result<()> {
        let value = match integers {
            Param::Fixed(value) => value.to_string(),
            Param::Tensor(operand) => {
                let (wide, dims) = (format!("wide_{name}"), self.problem.dst().dims());
                shader.reader(&wide, (operand, dims), &self.split, Arithmetic::Integer, 1)?;
                format!("int({wide}(row, column))")
            }
        };
        shader.append(format_args!("int {name}(uint row, uint column) {{ return {value}; }}"));
        Ok(())
    }
}
