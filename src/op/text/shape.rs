//! Numbers and shapes as text: `2x3x4`, and oneDNN's notation for images and their windows, `mb1ic3oc6ih8oh6kh3`.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::str::FromStr;

use crate::error::{Error, Result, ensure, error};
use crate::op::Window;

/// The shape without axes.
const SCALAR: &str = "scalar";

/// Whether numbers are printed, or replaced by `_` as in a signature.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Detail {
    Values,
    /// Hides every float, and every zero point but 0.
    Structure,
}

impl Detail {
    pub(super) fn float(self, value: f32) -> String {
        match self {
            // `Debug` gives the shortest digits that read back the same, with an exponent where that is shorter.
            Self::Values => format!("{value:?}").trim_end_matches(".0").into(),
            Self::Structure => "_".into(),
        }
    }

    pub(super) fn zero_point(self, value: i32) -> String {
        if self == Self::Values || value == 0 { value.to_string() } else { "_".into() }
    }
}

pub(super) fn number<T: FromStr<Err: Display>>(text: &str) -> Result<T> {
    text.parse().map_err(|cause| error!(Invalid, "cannot read the number {text:?}: {cause}"))
}

pub(super) fn parse_dims(text: &str) -> Result<Vec<usize>> {
    if text == SCALAR { Ok(Vec::new()) } else { text.split('x').map(number).collect() }
}

pub(super) fn print_dims(dims: &[usize]) -> String {
    if dims.is_empty() {
        SCALAR.into()
    } else {
        dims.iter().map(usize::to_string).collect::<Vec<_>>().join("x")
    }
}

/// The sizes of a convolution or a pooling. Pairs are `[height, width]`.
pub(super) struct Image {
    pub groups: usize,
    pub batch: usize,
    pub channels: usize,
    /// A pooling has none.
    pub output_channels: Option<usize>,
    pub input: [usize; 2],
    pub output: [usize; 2],
    pub window: Window,
}

/// The letters that start the name of a size along an axis: input, output, kernel, stride, padding and dilation.
const SIZES: [char; 6] = ['i', 'o', 'k', 's', 'p', 'd'];
const AXES: [char; 2] = ['h', 'w'];
const NOTHING: [Option<usize>; 6] = [None; 6];

impl Image {
    /// The total padding that the last window needs. It saturates, since the sizes have not been checked yet.
    fn needed_padding(&self, axis: usize) -> usize {
        let last_start = self.output[axis].saturating_sub(1).saturating_mul(self.window.stride[axis]);
        last_start.saturating_add(self.window.reach(axis)).saturating_sub(self.input[axis])
    }

    /// The padding at the end, which oneDNN's notation leaves out. It equals the padding at the start if that gives
    /// the output size, and is otherwise the least that does.
    pub(super) fn implied_pad_after(&self) -> [usize; 2] {
        [0, 1].map(|axis| {
            let before = self.window.pad_before[axis];
            let least = self.needed_padding(axis).saturating_sub(before);
            let agrees = before >= least && before - least < self.window.stride[axis];
            if agrees { before } else { least }
        })
    }

    /// The sizes along an axis in the order of [`SIZES`], with `None` for those that have their default.
    fn sizes(&self, axis: usize) -> [Option<usize>; 6] {
        let Window { kernel, stride, dilation, pad_before, .. } = self.window;
        [
            Some(self.input[axis]),
            Some(self.output[axis]),
            Some(kernel[axis]),
            Some(stride[axis]).filter(|&stride| stride != 1),
            Some(pad_before[axis]).filter(|&padding| padding != 0 || self.needed_padding(axis) > 1),
            Some(dilation[axis] - 1).filter(|&gap| gap != 0),
        ]
    }

    fn set_sizes(
        &mut self,
        axis: usize,
        [input, output, kernel, stride, padding, gap]: [Option<usize>; 6],
    ) -> Result<()> {
        self.input[axis] = input.ok_or_else(|| error!(Invalid, "i{} is missing", AXES[axis]))?;
        self.window.kernel[axis] = kernel.unwrap_or(1);
        self.window.stride[axis] = stride.unwrap_or(1);
        self.window.dilation[axis] = gap.unwrap_or(0).saturating_add(1);
        self.output[axis] = output.unwrap_or(0);
        let padding = padding.or(output.map(|_| self.needed_padding(axis) / 2)).unwrap_or(0);
        (self.window.pad_before[axis], self.window.pad_after[axis]) = (padding, padding);
        Ok(())
    }
}

impl Display for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.groups != 1 {
            write!(f, "g{}", self.groups)?;
        }
        write!(f, "mb{}ic{}", self.batch, self.channels)?;
        if let Some(channels) = self.output_channels {
            write!(f, "oc{channels}")?;
        }
        let shown = if self.sizes(0) == self.sizes(1) { 1 } else { 2 };
        for (axis, name) in AXES.iter().enumerate().take(shown) {
            for (letter, size) in SIZES.iter().zip(self.sizes(axis)) {
                size.map_or(Ok(()), |size| write!(f, "{letter}{name}{size}"))?;
            }
        }
        Ok(())
    }
}

/// As in oneDNN, the batch is 2 unless it is given, `dh` counts the pixels between taps, the width is the height
/// if nothing is said of it, and the padding or the output is deduced from the other.
impl FromStr for Image {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut given = named_sizes(text)?;
        let mut take = |name: &str| given.remove(name);
        let mut image = Self {
            groups: take("g").unwrap_or(1),
            batch: take("mb").unwrap_or(2),
            channels: take("ic").ok_or_else(|| error!(Invalid, "ic is missing"))?,
            output_channels: take("oc"),
            input: [1; 2],
            output: [1; 2],
            window: Window::new([1; 2]),
        };
        let [height, width] = AXES.map(|axis| SIZES.map(|letter| take(&format!("{letter}{axis}"))));
        if let Some(name) = given.keys().next() {
            return Err(error!(
                Invalid,
                "unknown size {name:?}; there are g, mb, ic, oc, and ih, oh, kh, sh, ph, dh with their w forms"
            ));
        }
        let sizes = match (height, width) {
            (_, NOTHING) => [height, height],
            (NOTHING, _) => [[Some(1), None, None, None, None, None], width],
            _ => [height, width],
        };
        (0..2).try_for_each(|axis| image.set_sizes(axis, sizes[axis]))?;
        // Both axes are set before either output is deduced, so that an error describes the whole window.
        for axis in (0..2).filter(|&axis| sizes[axis][1].is_none()) {
            let mut window = image.window;
            if sizes[1 - axis][1].is_some() {
                window.pad_after[1 - axis] = image.implied_pad_after()[1 - axis];
            }
            image.output[axis] = window.output_size(image.input)?[axis];
        }
        image.window.pad_after = image.implied_pad_after();
        Ok(image)
    }
}

fn named_sizes(mut text: &str) -> Result<BTreeMap<&str, usize>> {
    let mut sizes = BTreeMap::new();
    while !text.is_empty() {
        let (name, rest) = text.split_at(text.find(|c: char| c.is_ascii_digit()).unwrap_or(text.len()));
        let (digits, rest) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len()));
        ensure!(!digits.is_empty(), "{name:?} has no number");
        ensure!(sizes.insert(name, number(digits)?).is_none(), "{name} is given twice");
        text = rest.trim_start_matches('_');
    }
    Ok(sizes)
}
