//! The host's half of source.cuh: an operand that a kernel reads by rows and columns.

use super::epilogue::{VECTOR_BYTES, type_name};
use super::program::{Address, Arguments, Definitions};
use crate::op::{Operand, Param};
use crate::tensor::{MAX_RANK, TensorDesc};

/// One or more axes of an operand that it and its parameters step through evenly.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    /// The one whose stride is the step.
    pub fastest: usize,
    pub extent: usize,
}

impl Axis {
    /// Stands in where a kernel needs an axis and the operand has none to give.
    pub(super) const NONE: Self = Self { fastest: MAX_RANK, extent: 1 };

    /// An axis that the tensor does not have is [`Self::NONE`].
    pub(super) fn of(desc: &TensorDesc, axis: usize) -> Self {
        desc.dims().get(axis).map_or(Self::NONE, |&extent| Self { fastest: axis, extent })
    }

    /// The axis whose elements are closest in memory.
    pub(super) fn innermost(desc: &TensorDesc) -> Self {
        desc.memory_order().last().map_or(Self::NONE, |&axis| Self::of(desc, axis))
    }

    /// The given axes, the slowest first, as few as they can be and at least one.
    pub(super) fn merged(operand: &Operand, order: impl IntoIterator<Item = usize>) -> Vec<Self> {
        let mut axes: Vec<Self> = Vec::new();
        for inner in
            order.into_iter().map(|axis| Self::of(&operand.desc, axis)).filter(|axis| axis.extent != 1)
        {
            let continues = |outer: &mut Self| {
                let mut tensors = [operand].into_iter().chain(operand.params());
                tensors.all(|each| outer.stride(&each.desc) == inner.stride(&each.desc) * inner.extent)
            };
            let outer_extent = axes.pop_if(continues).map_or(1, |outer| outer.extent);
            axes.push(Self { extent: outer_extent * inner.extent, ..inner });
        }
        if axes.is_empty() { vec![Self::NONE] } else { axes }
    }

    fn stride(&self, desc: &TensorDesc) -> usize {
        desc.strides().get(self.fastest).copied().unwrap_or(0)
    }
}

pub(super) struct Source<'a> {
    pub operand: &'a Operand,
    pub rows: Vec<Axis>,
    pub columns: Axis,
}

impl<'a> Source<'a> {
    /// `[N, C, H, W]`, with a row for each pixel.
    pub(super) fn image(operand: &'a Operand) -> Self {
        let [batch, columns, y, x] = [0, 1, 2, 3].map(|axis| Axis::of(&operand.desc, axis));
        Self { operand, rows: vec![batch, y, x], columns }
    }

    /// Whether positions in it need 64 bits. The margin is for threads that overhang.
    pub(super) fn is_huge(&self) -> bool {
        self.operand.desc.len() >= 1 << 30
    }

    /// The most neighbouring columns that are one aligned access.
    pub(super) fn vector(&self) -> usize {
        self.run(&self.operand.desc).max(1)
    }

    /// The registers that a `Fetched` of `width` columns takes.
    pub(super) fn fetched_words(&self, width: usize) -> usize {
        let words = |each: &Operand| match self.run(&each.desc) {
            // Each narrow access fills a register of its own until it is packed.
            run @ 1.. => (each.dtype().size() * width).div_ceil(4).max(width / run),
            0 => 1,
        };
        words(self.operand).max(width / self.vector()) + self.operand.params().map(words).sum::<usize>()
    }

    /// Defines a type for it, and appends one to the arguments.
    pub(super) fn emit(&self, name: &str, definitions: &mut Definitions, arguments: &mut Arguments) {
        let stored = self.tensor(self.operand, self.vector(), arguments);
        let scales = self.param(self.operand.scale(), arguments);
        let zero_points = self.param(self.operand.zero_point(), arguments);
        let element = type_name(self.operand.dtype());
        definitions
            .include("source.cuh")
            .alias(name, format!("SourceOf<{element}, {stored}, {scales}, {zero_points}>"));
    }

    fn param<T: Copy + Into<f64>>(&self, param: &Param<T>, arguments: &mut Arguments) -> String {
        match param {
            Param::Tensor(tensor) => self.tensor(tensor, self.run(&tensor.desc), arguments),
            Param::Fixed(value) => {
                arguments.value((*value).into() as f32).align(8);
                "Uniform".into()
            }
        }
    }

    /// Appends a `Tensor` of epilogue.cuh, and gives its type.
    fn tensor(&self, tensor: &Operand, run: usize, arguments: &mut Arguments) -> String {
        arguments.pointer(Address::of(tensor));
        for axis in self.rows.iter().chain([&self.columns]) {
            arguments.value(axis.stride(&tensor.desc) as i64);
        }
        arguments.value(0_f32).align(8);
        let even = 1 << (self.columns.extent | VECTOR_BYTES).trailing_zeros();
        format!("Tensor<{}, {run}, {even}, {}>", type_name(tensor.dtype()), self.rows.len())
    }

    /// As [`Self::vector`], but 0 if all columns are one element.
    fn run(&self, desc: &TensorDesc) -> usize {
        match self.columns.stride(desc) {
            0 => 0,
            1 => {
                let most = desc.alignment().min(VECTOR_BYTES) / desc.dtype().size();
                1 << self.rows.iter().fold(most, |bits, axis| bits | axis.stride(desc)).trailing_zeros()
            }
            _ => 1,
        }
    }
}

impl Arguments {
    /// An array of each axis's extent as a `Divisor`.
    pub(super) fn extents(&mut self, axes: &[Axis]) -> &mut Self {
        axes.iter().fold(self, |arguments, axis| arguments.divisor(axis.extent))
    }
}
