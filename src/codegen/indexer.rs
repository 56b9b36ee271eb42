//! How a kernel addresses strided tensors of one shape: as rows and columns, over as few axes as their strides allow.

use crate::tensor::{MAX_RANK, TensorDesc};

/// One axis of a shape, or several that every tensor steps through with a single stride.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Axis {
    /// The innermost of the merged axes. Its stride is the stride of them all.
    pub fastest: usize,
    pub extent: usize,
}

impl Axis {
    /// An axis of length 1, for a kernel that needs an axis where the shape has none.
    pub const NONE: Self = Self { fastest: MAX_RANK, extent: 1 };

    /// Gives [`Self::NONE`] for an axis that the tensor does not have.
    pub fn of(desc: &TensorDesc, axis: usize) -> Self {
        desc.dims().get(axis).map_or(Self::NONE, |&extent| Self { fastest: axis, extent })
    }

    /// The axis whose elements are closest in memory.
    pub fn innermost(desc: &TensorDesc) -> Self {
        desc.memory_order().last().map_or(Self::NONE, |&axis| Self::of(desc, axis))
    }

    /// Merges neighbours among the axes in `order`, which lists the slowest first, wherever all the tensors allow.
    /// The shape is that of the first tensor. The result has at least one axis.
    pub fn merged<'a>(
        tensors: impl IntoIterator<Item = &'a TensorDesc>,
        order: impl IntoIterator<Item = usize>,
    ) -> Vec<Self> {
        let (tensors, mut axes) = (Vec::from_iter(tensors), Vec::<Self>::new());
        for inner in order.into_iter().map(|axis| Self::of(tensors[0], axis)).filter(|axis| axis.extent != 1)
        {
            let continues = |outer: &mut Self| {
                tensors.iter().all(|desc| outer.stride(desc) == inner.stride(desc) * inner.extent)
            };
            let outer_extent = axes.pop_if(continues).map_or(1, |outer| outer.extent);
            axes.push(Self { extent: outer_extent * inner.extent, ..inner });
        }
        if axes.is_empty() { vec![Self::NONE] } else { axes }
    }

    /// A tensor's stride along it, in elements.
    pub fn stride(&self, desc: &TensorDesc) -> usize {
        desc.strides().get(self.fastest).copied().unwrap_or(0)
    }
}

/// A shape as a matrix. A row's number is split into a position along each of the row axes.
#[derive(Clone, Debug)]
pub(crate) struct Indexer {
    /// The slowest first. There is at least one.
    pub rows: Vec<Axis>,
    pub columns: Axis,
}

impl Indexer {
    /// Columns run along `column_axis`, and rows over the other axes in their logical order.
    pub fn along<'a>(tensors: impl IntoIterator<Item = &'a TensorDesc>, column_axis: usize) -> Self {
        let tensors = Vec::from_iter(tensors);
        let (columns, rank) = (Axis::of(tensors[0], column_axis), tensors[0].rank());
        Self { rows: Axis::merged(tensors, (0..rank).filter(|&axis| axis != column_axis)), columns }
    }

    /// Follows the first tensor through memory, with rows as long as all the tensors allow.
    pub fn in_memory_order<'a>(tensors: impl IntoIterator<Item = &'a TensorDesc>) -> Self {
        let tensors = Vec::from_iter(tensors);
        let order = tensors[0].memory_order();
        let mut rows = Axis::merged(tensors, order);
        let columns = rows.remove(rows.len() - 1);
        rows.resize(rows.len().max(1), Axis::NONE);
        Self { rows, columns }
    }

    pub fn row_count(&self) -> usize {
        self.rows.iter().map(|axis| axis.extent).product()
    }

    /// A tensor's stride along each row axis, and then along the columns.
    pub fn strides(&self, desc: &TensorDesc) -> impl Iterator<Item = usize> {
        self.rows.iter().chain([&self.columns]).map(|axis| axis.stride(desc))
    }

    /// The most neighbouring columns of a tensor that are one aligned access of up to `bytes` in every row.
    /// It is 0 if the tensor is broadcast along the columns.
    pub fn vector_length(&self, desc: &TensorDesc, bytes: usize) -> usize {
        match self.columns.stride(desc) {
            1 => {
                let most = desc.alignment().min(bytes) / desc.dtype().size();
                1 << self.rows.iter().fold(most, |bits, axis| bits | axis.stride(desc)).trailing_zeros()
            }
            stride => stride.min(1),
        }
    }
}
