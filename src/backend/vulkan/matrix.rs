//! Strided tensors of one shape as a matrix, and the GLSL that addresses its elements.

use crate::codegen::{Axis, Indexer};
use crate::tensor::TensorDesc;

/// The widest load or store.
const VECTOR_BYTES: usize = 16;

/// Which of a shape's axes make the rows and which the columns, each listed with the slowest first.
#[derive(Clone)]
pub(super) struct Split {
    pub rows: Vec<usize>,
    pub columns: Vec<usize>,
}

impl Split {
    /// Rows run over the other axes, in logical order.
    pub fn along(rank: usize, columns: impl IntoIterator<Item = usize>) -> Self {
        let columns = Vec::from_iter(columns);
        Self { rows: (0..rank).filter(|axis| !columns.contains(axis)).collect(), columns }
    }

    /// Both lists in one, the rows first.
    pub fn order(&self) -> impl DoubleEndedIterator<Item = usize> {
        self.rows.iter().chain(&self.columns).copied()
    }

    pub fn matrix<'a>(&self, tensors: impl Iterator<Item = &'a TensorDesc> + Clone) -> Matrix {
        let merged = |axes: &[usize]| Axis::merged(tensors.clone(), axes.iter().copied());
        Matrix { rows: merged(&self.rows), columns: merged(&self.columns) }
    }
}

/// As an [`Indexer`], but the columns too may have several axes.
pub(super) struct Matrix {
    rows: Vec<Axis>,
    columns: Vec<Axis>,
}

impl From<Indexer> for Matrix {
    fn from(Indexer { rows, columns }: Indexer) -> Self {
        Self { rows, columns: vec![columns] }
    }
}

impl Matrix {
    pub fn row_count(&self) -> usize {
        self.rows.iter().map(|axis| axis.extent).product()
    }

    pub fn column_count(&self) -> usize {
        self.columns.iter().map(|axis| axis.extent).product()
    }

    pub fn varies_by_row(&self, desc: &TensorDesc) -> bool {
        self.rows.iter().any(|axis| axis.stride(desc) != 0)
    }

    pub fn varies_by_column(&self, desc: &TensorDesc) -> bool {
        self.columns.iter().any(|axis| axis.stride(desc) != 0)
    }

    /// The most neighbouring columns of a tensor that are one aligned access, from any multiple of that number on.
    pub fn vector_length(&self, desc: &TensorDesc) -> usize {
        let mut rows = [&self.rows[..], &self.columns].concat();
        let columns = rows.remove(rows.len() - 1);
        power_of_two_dividing(
            columns.extent,
            Indexer { rows, columns }.vector_length(desc, VECTOR_BYTES).max(1),
        )
    }

    /// An expression for a tensor's offset, in elements, at the variable `row` and the expression `column`.
    pub fn offset(&self, desc: &TensorDesc, column: &str) -> String {
        let mut terms = Vec::new();
        for (axes, position) in [(&self.rows, "row"), (&self.columns, column)] {
            let mut inner = 1;
            for (index, axis) in axes.iter().enumerate().rev() {
                let (extent, stride) = (axis.extent.max(1), axis.stride(desc));
                let quotient = if inner > 1 { format!(" / {inner}u") } else { String::new() };
                let remainder = if index > 0 { format!(" % {extent}u") } else { String::new() };
                terms.extend((stride != 0).then(|| format!("{position}{quotient}{remainder} * {stride}u")));
                inner *= extent;
            }
        }
        if terms.is_empty() { "0u".into() } else { terms.join(" + ") }
    }
}

/// The largest power of two that divides `count`, up to `most`, which is one too.
pub(super) fn power_of_two_dividing(count: usize, most: usize) -> usize {
    1 << (count | most).trailing_zeros()
}
