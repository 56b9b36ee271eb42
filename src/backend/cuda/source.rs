//! The host side of source.cuh: an operand of any type, layout and quantization that a kernel reads as a matrix.

use super::epilogue::{Epilogue, VECTOR_BYTES, type_name};
use super::program::{Address, Arguments, Definitions};
use crate::codegen::{Axis, Indexer};
use crate::op::{Operand, Param};

pub(super) struct Source<'a> {
    pub operand: &'a Operand,
    pub indexer: Indexer,
    /// Whether each row's vectors start at its first aligned element, as for [`Epilogue::peel`].
    pub is_peeled: bool,
}

impl<'a> Source<'a> {
    pub(super) fn new(operand: &'a Operand, rows: Vec<Axis>, columns: Axis) -> Self {
        Self { operand, indexer: Indexer { rows, columns }, is_peeled: false }
    }

    /// Columns run along `column_axis`, and rows over the other axes in logical order.
    pub(super) fn along(operand: &'a Operand, column_axis: usize) -> Self {
        Self { operand, indexer: Indexer::along(operand.layouts(), column_axis), is_peeled: false }
    }

    /// Follows the operand through memory, with rows as long as it allows.
    pub(super) fn in_memory_order(operand: &'a Operand) -> Self {
        Self { operand, indexer: Indexer::in_memory_order(operand.layouts()), is_peeled: false }
    }

    /// `[N, C, H, W]`, with a row for each pixel.
    pub(super) fn image(operand: &'a Operand) -> Self {
        let [batch, columns, y, x] = [0, 1, 2, 3].map(|axis| Axis::of(&operand.desc, axis));
        Self::new(operand, vec![batch, y, x], columns)
    }

    pub(super) fn columns(&self) -> usize {
        self.indexer.columns.extent
    }

    /// Whether positions in it need 64 bits. The margin is for threads that overhang.
    pub(super) fn is_huge(&self) -> bool {
        self.operand.desc.len() >= 1 << 30
    }

    /// The most neighbouring columns that are one aligned access.
    pub(super) fn vector(&self) -> usize {
        self.vector_length(self.operand).max(1)
    }

    /// The registers that `width` columns take, with their scales and zero points.
    pub(super) fn fetched_words(&self, width: usize) -> usize {
        let words = |each: &Operand| match self.vector_length(each) {
            // Each narrow access fills a register of its own until it is packed.
            length @ 1.. => (each.dtype().size() * width).div_ceil(4).max(width / length),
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

    /// Emits `Epilogue` and then `Source`, for a kernel that addresses both with the epilogue's type of index.
    pub(super) fn emit_after(
        &self,
        epilogue: &Epilogue,
        definitions: &mut Definitions,
        arguments: &mut Arguments,
    ) {
        epilogue.emit_as("Epilogue", epilogue.is_huge() || self.is_huge(), definitions, arguments);
        self.emit("Source", definitions, arguments);
    }

    fn param<T: Copy + Into<f64>>(&self, param: &Param<T>, arguments: &mut Arguments) -> String {
        match param {
            Param::Tensor(tensor) => self.tensor(tensor, self.vector_length(tensor), arguments),
            Param::Fixed(value) => {
                arguments.value((*value).into() as f32).align(8);
                "Uniform".into()
            }
        }
    }

    /// Appends a `Tensor` of epilogue.cuh, and gives its type.
    fn tensor(&self, tensor: &Operand, vector: usize, arguments: &mut Arguments) -> String {
        arguments.tensor(Address::of(tensor), self.indexer.strides(&tensor.desc), 0);
        let tail = if self.is_peeled { 0 } else { self.columns() % vector.max(1) };
        format!("Tensor<{}, {vector}, {tail}, {}>", type_name(tensor.dtype()), self.indexer.rows.len())
    }

    fn vector_length(&self, tensor: &Operand) -> usize {
        match self.is_peeled {
            true => VECTOR_BYTES / tensor.dtype().size(),
            false => self.indexer.vector_length(&tensor.desc, VECTOR_BYTES),
        }
    }
}
