//! The indices and filter weights with which `Resize` interpolates along one axis.

use crate::error::Result;
use crate::op::Taps;
use crate::tensor::Tensor;

/// `coordinate_transformation_mode`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Coordinates {
    HalfPixel,
    HalfPixelSymmetric,
    PytorchHalfPixel,
    AlignCorners,
    Asymmetric,
    TfHalfPixelForNearest,
    TfCropAndResize,
}

/// `nearest_mode`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rounding {
    PreferFloor,
    PreferCeil,
    Floor,
    Ceil,
    /// Opset 10 specifies no rounding. ONNX Runtime rounds up when downscaling, and down otherwise.
    Legacy,
}

/// `mode`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Filter {
    Nearest(Rounding),
    Linear,
    Cubic { a: f64 },
}

/// The attributes of a `Resize`, which apply to all axes.
pub(super) struct Interpolation {
    pub coordinates: Coordinates,
    pub filter: Filter,
    pub antialias: bool,
    pub exclude_outside: bool,
}

/// The old and new length of one axis.
pub(super) struct AxisResize {
    pub from: usize,
    pub to: usize,
    /// `from` times the scale, before it was rounded to `to`.
    pub exact_to: f64,
    /// The part of the source that `TfCropAndResize` reads, as fractions of it.
    pub region: [f64; 2],
}

impl AxisResize {
    fn scale(&self) -> f64 {
        self.exact_to / self.from as f64
    }
}

impl Interpolation {
    /// The number of source positions that each position of the result reads.
    pub fn taps(&self, axis: &AxisResize) -> usize {
        let radius = match self.filter {
            Filter::Nearest(_) => return 1,
            Filter::Linear => 1.0,
            Filter::Cubic { .. } => 2.0,
        };
        (2.0 * (radius / self.filter_scale(axis)).ceil()) as usize
    }

    /// The table, or `None` if the axis is copied as it is.
    pub fn table(&self, axis: &AxisResize) -> Result<Option<Taps>> {
        if axis.from == axis.to && (0..axis.to).all(|at| self.position(axis, at) == at as f64) {
            return Ok(None);
        }
        let (taps, last) = (self.taps(axis), (axis.from - 1) as f64);
        let (mut indices, mut weights) = (Vec::new(), Vec::new());
        for position in (0..axis.to).map(|at| self.position(axis, at)) {
            let first = match self.filter {
                Filter::Nearest(rounding) => round(position, rounding, axis),
                _ => position.floor() + 1.0 - (taps / 2) as f64,
            };
            let neighbours = || (0..taps).map(|tap| first + tap as f64);
            let weight = |index: f64| match self.exclude_outside && !(0.0..=last).contains(&index) {
                true => 0.0,
                false => self.weight((index - position) * self.filter_scale(axis)),
            };
            if self.coordinates == Coordinates::TfCropAndResize && !(0.0..=last).contains(&position) {
                // An index outside the source reads the extrapolation value.
                indices.extend(neighbours().map(|_| -1));
                weights.extend((0..taps).map(|tap| f32::from(tap == 0)));
            } else {
                let total: f64 = neighbours().map(weight).sum();
                indices.extend(neighbours().map(|index| index.clamp(0.0, last) as i32));
                weights.extend(neighbours().map(|index| (weight(index) / total) as f32));
            }
        }
        let dims = [axis.to, taps];
        let weights = (taps > 1).then(|| Tensor::new(&dims, &weights)).transpose()?;
        Ok(Some(Taps { indices: Tensor::new(&dims, &indices)?, weights }))
    }

    /// Where position `at` of the result lies in the source. Dividing last keeps whole and half positions exact.
    fn position(&self, axis: &AxisResize, at: usize) -> f64 {
        let (at, from, to) = (at as f64, axis.from as f64, axis.exact_to);
        let [start, end] = axis.region;
        let centre = (at + 0.5) * from / to;
        match self.coordinates {
            Coordinates::PytorchHalfPixel | Coordinates::AlignCorners if axis.to == 1 => 0.0,
            Coordinates::HalfPixel | Coordinates::PytorchHalfPixel => centre - 0.5,
            Coordinates::HalfPixelSymmetric => from / 2.0 * (1.0 - axis.to as f64 / to) + centre - 0.5,
            Coordinates::AlignCorners => at * (from - 1.0) / (to - 1.0),
            Coordinates::Asymmetric => at * from / to,
            Coordinates::TfHalfPixelForNearest => centre,
            Coordinates::TfCropAndResize if axis.to == 1 => (start + end) / 2.0 * (from - 1.0),
            Coordinates::TfCropAndResize => (start + at * (end - start) / (to - 1.0)) * (from - 1.0),
        }
    }

    /// The factor on distances from the centre of the filter. Antialiasing widens the filter as much as the axis shrinks.
    fn filter_scale(&self, axis: &AxisResize) -> f64 {
        if self.antialias { axis.scale().min(1.0) } else { 1.0 }
    }

    /// The filter's weight at a distance from its centre.
    fn weight(&self, distance: f64) -> f64 {
        match (self.filter, distance.abs()) {
            (Filter::Linear, d @ ..1.0) => 1.0 - d,
            (Filter::Cubic { a }, d @ ..1.0) => ((a + 2.0) * d - (a + 3.0)) * d * d + 1.0,
            (Filter::Cubic { a }, d @ ..2.0) => a * (d - 1.0) * (d - 2.0) * (d - 2.0),
            _ => 0.0,
        }
    }
}

fn round(position: f64, rounding: Rounding, axis: &AxisResize) -> f64 {
    // Scales are `f32`, so with a scale such as 1/3 a position comes out as an integer only if it is rounded to `f32`.
    let position = f64::from(position as f32);
    match rounding {
        Rounding::PreferFloor => (position - 0.5).ceil(),
        Rounding::PreferCeil => (position + 0.5).floor(),
        Rounding::Legacy if axis.scale() < 1.0 => position.ceil(),
        Rounding::Floor | Rounding::Legacy => position.floor(),
        Rounding::Ceil => position.ceil(),
    }
}
