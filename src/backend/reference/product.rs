//! A convolution or a matrix product: its accumulators, their error bounds, its scales and its bias.

use super::accumulate::Layouts;
use super::index::{Index, offset};
use super::integer::Integer;
use super::interval::{Interval, IntervalTensor};
use super::reader::{Arithmetic, Reader};
use super::real::{ARITHMETIC, Real};
use crate::error::Result;
use crate::op::{Binary, Op, Problem};

enum Accumulators {
    /// Sums of products of stored values less their zero points.
    Integer(Vec<i32>),
    /// Sums of products of real values.
    Float(Vec<f64>),
}

pub(super) struct Product {
    src: Reader,
    weights: Reader,
    bias: Option<Reader>,
    /// Whether the bias is added to integer sums before they are scaled.
    has_integer_bias: bool,
    is_conv: bool,
    layouts: Layouts,
    sums: Accumulators,
    /// Bounds on each sum's error, from the source and from the weights. They add up to its interval's radius.
    radii: Vec<Vec<f32>>,
}

impl Product {
    /// Computes the sums, if the problem is a product.
    pub(super) fn new(problem: &Problem, inputs: &[IntervalTensor]) -> Result<Option<Self>> {
        let op = problem.op();
        let Some((src, weights, bias)) = op.product() else { return Ok(None) };
        let (src, weights) = (Reader::new(src, inputs), Reader::new(weights, inputs));
        let quantized = op.quantized_weights();
        let dims =
            quantized.map_or_else(|| weights.dims().to_vec(), |matrix| vec![matrix.depth, matrix.columns]);
        let (layouts, in_integers) = (Layouts::new(problem, src.dims(), &dims)?, op.is_integer_product());

        let factor = |operand: &Reader, index: &[usize]| match in_integers {
            true => operand.steps(index).map(|steps| steps as f32),
            false => Real::read(operand, index),
        };
        let x = |index: &[usize]| factor(&src, index);
        let w = |index: &[usize]| match &quantized {
            Some(matrix) => Real::weight(matrix, [index[0], index[1]], src.encoding.dtype),
            None => factor(&weights, index),
        };
        let sums = match in_integers {
            true => Accumulators::Integer(layouts.multiply(
                op,
                |at| x(at).center as i16,
                |at| w(at).center as i16,
            )?),
            false => Accumulators::Float(layouts.multiply::<f64>(
                op,
                |at| x(at).center.into(),
                |at| w(at).center.into(),
            )?),
        };

        let is_exact = |operand: &Reader| {
            let stored_is_exact = operand.stored.is_exact() && operand.encoding.zero_point.is_exact();
            stored_is_exact && (in_integers || operand.encoding.is_plain)
        };
        let mut radii = Vec::new();
        if !in_integers || !is_exact(&src) {
            let rounding = if in_integers { 0.0 } else { 2.0 * ARITHMETIC };
            let error = |x: Real| x.radius() + rounding * x.magnitude();
            radii.push(layouts.multiply(op, |at| error(x(at)), |at| w(at).magnitude())?);
        }
        if !is_exact(&weights) {
            radii.push(layouts.multiply(op, |at| x(at).magnitude(), |at| w(at).radius())?);
        }

        Ok(Some(Self {
            has_integer_bias: in_integers && bias.is_some_and(|bias| bias.is_plain_integer()),
            bias: bias.map(|bias| Reader::new(bias, inputs)),
            is_conv: matches!(op, Op::Conv(_)),
            src,
            weights,
            layouts,
            sums,
            radii,
        }))
    }

    /// The exact sum with its integer bias.
    pub(super) fn integer(&self, index: &[usize]) -> Integer {
        let (center, radius) = self.sum(index);
        let (center, radius) = (center as i64, radius.ceil() as i64);
        let bias = self.bias.as_ref().filter(|_| self.has_integer_bias);
        let bias = bias.map_or(Integer::exact(0), |bias| Integer::read(bias, &[self.channel(index)]));
        Interval {
            low: center - radius + bias.low,
            center: center + bias.center,
            high: center + radius + bias.high,
        }
    }

    pub(super) fn real(&self, index: &[usize]) -> Real {
        let bias = self.bias.as_ref().map(|bias| Real::read(bias, &[self.channel(index)]));
        let value = match self.sums {
            Accumulators::Integer(_) => self.scaled(index, bias.filter(|_| self.has_integer_bias)),
            Accumulators::Float(_) => {
                let (center, radius) = self.sum(index);
                // A device may start its sum from the bias, and then rounds at that size with every term.
                let start = bias.map_or(0.0, |bias| ARITHMETIC * bias.magnitude());
                let depth = self.layouts.depth;
                Real::accumulated(center, radius + f64::from(start) * (depth as f64).sqrt(), depth)
            }
        };
        bias.filter(|_| !self.has_integer_bias).map_or(value, |bias| Real::binary(Binary::Add, value, bias))
    }

    fn scaled(&self, index: &[usize], integer_bias: Option<Real>) -> Real {
        let mut sum = self.integer(index).map(|sum| sum as f32);
        if let Some(bias) = integer_bias {
            // A device may scale the bias apart from the sum, so the two need not cancel exactly.
            sum = sum.widened(ARITHMETIC, bias.magnitude());
        }
        // Scales are the same along the summed axes, so any position on those will do.
        let weights_index = if self.is_conv { Index::new(&[index[1], 0, 0, 0]) } else { Index::new(index) };
        let [src, weights] =
            [self.src.encoding.scale.at(index), self.weights.encoding.scale.at(&weights_index)];
        let scale = Real::binary(Binary::Mul, src.map(|x| x as f32), weights.map(|x| x as f32));
        Real::binary(Binary::Mul, sum, scale)
    }

    /// The center and the radius of the sum at `index`.
    fn sum(&self, index: &[usize]) -> (f64, f64) {
        let at = offset(&self.layouts.sums, index);
        let center = match &self.sums {
            Accumulators::Integer(sums) => sums[at].into(),
            Accumulators::Float(sums) => sums[at],
        };
        (center, self.radii.iter().map(|radii| f64::from(radii[at])).sum())
    }

    fn channel(&self, index: &[usize]) -> usize {
        index[if self.is_conv { 1 } else { index.len() - 1 }]
    }
}
