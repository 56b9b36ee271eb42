//! The host's half of epilogue.cuh: a chain, and the rows and columns that its tensors are walked by.

mod chain;
mod pending;

pub(super) use self::chain::Chain;
use self::chain::Register;
use super::program::{Address, Arguments, Definitions};
use crate::tensor::{DType, TensorDesc};

pub(super) const VECTOR_BYTES: usize = 16;

/// One or more of the result's axes that every tensor steps through evenly.
#[derive(Clone)]
struct Axis {
    extent: usize,
    /// For the result, then for each load.
    strides: Vec<usize>,
}

impl Axis {
    fn unit(chain: &Chain<'_>) -> Self {
        Self { extent: 1, strides: vec![0; chain.tensors().count()] }
    }
}

/// What may differ among the problems that one compiled epilogue serves. Each includes those before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Varying {
    /// The number of rows, as long as the tensors keep their alignment and their axes.
    RowCount,
    /// The alignment too, which a single row has more of.
    RowAlignment,
    /// Which of the rows' axes merge.
    Axes,
    /// The number of columns, so that no vector is known to be aligned.
    Columns,
}

pub(super) struct Epilogue<'a> {
    pub chain: Chain<'a>,
    row_axes: Vec<Axis>,
    columns: Axis,
    /// The load that the kernel supplies from its registers.
    handed: Option<usize>,
    varying: Varying,
}

impl<'a> Epilogue<'a> {
    /// Columns run along `column_axis` of the result, and rows over the other axes in logical order.
    pub(super) fn along(chain: Chain<'a>, column_axis: usize) -> Self {
        let rank = chain.problem.dst().desc.rank();
        let row_axes = merged(&chain, (0..rank).filter(|&axis| axis != column_axis));
        let columns = merged(&chain, (0..rank).filter(|&axis| axis == column_axis)).remove(0);
        Self { chain, row_axes, columns, handed: None, varying: Varying::RowCount }
    }

    /// Walks the result as it lies in memory, with rows as long as all the tensors allow.
    pub(super) fn in_memory_order(chain: Chain<'a>) -> Self {
        let mut row_axes = merged(&chain, chain.problem.dst().desc.memory_order());
        let columns = row_axes.remove(row_axes.len() - 1);
        if row_axes.is_empty() {
            row_axes = merged(&chain, []);
        }
        Self { chain, row_axes, columns, handed: None, varying: Varying::RowCount }
    }

    pub(super) fn generalize(&mut self, varying: Varying) {
        self.varying = varying;
        if varying >= Varying::Axes {
            let missing = self.chain.problem.dst().desc.rank().saturating_sub(1 + self.row_axes.len());
            self.row_axes.splice(..0, vec![Axis::unit(&self.chain); missing]);
        }
    }

    /// Leaves an input to the kernel, if the chain reads it once and it differs from column to column.
    pub(super) fn hand_over(&mut self, input: usize) -> bool {
        let is_it =
            |load: &chain::Load| matches!(load.address, Address::Input(position) if position == input);
        let load = self.chain.loads.iter().position(is_it);
        let is_only = load == self.chain.loads.iter().rposition(is_it);
        self.handed = load.filter(|load| is_only && self.columns.strides[1 + load] != 0);
        self.handed.is_some()
    }

    pub(super) fn handed(&self) -> Option<usize> {
        self.handed
    }

    /// `index` counts the result and then the loads.
    fn is_handed(&self, index: usize) -> bool {
        self.handed.is_some_and(|load| index == 1 + load)
    }

    /// The bytes that it reads and writes for a row.
    pub(super) fn bytes_in_row(&self) -> usize {
        self.columns() * self.chain.problem.dst().dtype().size() + 4 * self.fetched_words(self.columns())
    }

    pub(super) fn rows(&self) -> usize {
        self.row_axes.iter().map(|axis| axis.extent).product()
    }

    pub(super) fn columns(&self) -> usize {
        self.columns.extent
    }

    /// Whether rows or columns need 64-bit indices. The margin is for tiles that overhang.
    pub(super) fn is_huge(&self) -> bool {
        self.rows().max(self.columns()) >= 1 << 30 || self.rows() * self.columns() >= 1 << 31
    }

    /// Whether in every tensor a row starts where the one before it ends.
    pub(super) fn is_flat(&self) -> bool {
        let row_lengths = self.columns.strides.iter().map(|stride| stride * self.columns());
        matches!(&self.row_axes[..], [rows] if row_lengths.eq(rows.strides.iter().copied()))
    }

    /// The bytes in an element of each tensor that differs from column to column, the result first.
    pub(super) fn element_sizes(&self) -> impl Iterator<Item = usize> {
        let varying = self.chain.tensors().zip(&self.columns.strides).enumerate();
        varying
            .filter(|(index, (_, stride))| *index == 0 || **stride != 0)
            .map(|(_, (desc, _))| desc.dtype().size())
    }

    /// The registers that a `Fetched` of `width` columns takes.
    pub(super) fn fetched_words(&self, width: usize) -> usize {
        let loads = self.chain.tensors().zip(&self.columns.strides).enumerate().skip(1);
        loads
            .filter(|&(index, _)| !self.is_handed(index))
            .map(|(_, (desc, &stride))| {
                (desc.dtype().size() * if stride == 0 { 1 } else { width }).div_ceil(4)
            })
            .sum()
    }

    /// Roughly the instructions that it spends on a value.
    pub(super) fn instructions(&self) -> usize {
        self.chain.steps.iter().map(|(function, _)| instructions(function)).sum::<usize>()
            + 2 * self.chain.loads.len()
            + 1
    }

    /// Defines the type `Epilogue`, and appends one to the arguments.
    pub(super) fn emit(&self, definitions: &mut Definitions, arguments: &mut Arguments) {
        self.emit_as("Epilogue", self.is_huge(), definitions, arguments);
    }

    /// As [`emit`](Self::emit), for a kernel that has several or that knows better how wide an index must be.
    pub(super) fn emit_as(
        &self,
        name: &str,
        wide_index: bool,
        definitions: &mut Definitions,
        arguments: &mut Arguments,
    ) {
        let chain = &self.chain;
        let (number, namespace) = if chain.in_integers { ("s64", "integer") } else { ("f32", "real") };
        let steps = chain.steps.iter().map(|(function, registers)| {
            let registers: Vec<_> = registers.iter().map(Register::type_name).collect();
            format!(",\n    Step<{namespace}::{function}, {}>", registers.join(", "))
        });
        let (steps, result) = (steps.collect::<String>(), chain.result.type_name());
        let (axes, even) = (self.row_axes.len(), self.even());
        let tensors = chain.tensors().enumerate().map(|(index, desc)| {
            let is_narrow = self.row_axes.iter().all(|axis| u32::try_from(axis.strides[index]).is_ok());
            let (element, stride) = (type_name(desc.dtype()), if is_narrow { "u32" } else { "s64" });
            let tensor = format!("Tensor<{element}, {}, {even}, {axes}, {stride}>", self.run(index, desc));
            if self.is_handed(index) { format!(",\n  Handed<{tensor}>") } else { format!(",\n  {tensor}") }
        });
        let (tensors, index) = (tensors.collect::<String>(), if wide_index { "u64" } else { "u32" });
        let (scalars, complemented) = (chain.scalars.len(), chain.complemented);
        definitions.alias(
            name,
            format!("EpilogueOf<{index}, {axes},\n  Chain<{number}, {scalars}, {complemented}, {result}{steps}>{tensors}>"),
        );
        self.append_to(arguments);
    }

    fn append_to(&self, arguments: &mut Arguments) {
        arguments.value(self.rows() as u64).value(self.columns() as u64);
        for axis in &self.row_axes {
            arguments.divisor(axis.extent);
        }
        let loads = self.chain.loads.iter().map(|load| (load.address.clone(), load.zero_point));
        for (index, (address, zero_point)) in [(Address::Destination, 0)].into_iter().chain(loads).enumerate()
        {
            arguments.pointer(address);
            for axis in self.row_axes.iter().chain([&self.columns]) {
                arguments.value(axis.strides[index] as i64);
            }
            arguments.value(zero_point as f32).align(8);
        }
        // C++ has no empty arrays.
        for &scalar in if self.chain.scalars.is_empty() { &[0.0][..] } else { &self.chain.scalars } {
            match self.chain.in_integers {
                true => arguments.value(scalar as i64),
                false => arguments.value(scalar as f32),
            };
        }
        arguments.align(8);
    }

    /// A power of two that divides the number of columns.
    fn even(&self) -> usize {
        if self.varying == Varying::Columns {
            1
        } else {
            1 << (self.columns() | VECTOR_BYTES).trailing_zeros()
        }
    }

    /// How many neighbouring columns of a tensor can be one aligned access; 0 if they are all one element.
    fn run(&self, index: usize, desc: &TensorDesc) -> usize {
        match self.columns.strides[index] {
            _ if self.varying == Varying::Columns => 1,
            0 if index > 0 => 0,
            1 => {
                let most = desc.alignment().min(VECTOR_BYTES) / desc.dtype().size();
                // A single row has no stride, but the next would start a row's length further on.
                let most = if self.varying >= Varying::RowAlignment { most.min(self.even()) } else { most };
                1 << self.row_axes.iter().fold(most, |bits, axis| bits | axis.strides[index]).trailing_zeros()
            }
            _ => 1,
        }
    }
}

impl Chain<'_> {
    /// The result, then each load.
    fn tensors(&self) -> impl Iterator<Item = &TensorDesc> {
        [&self.problem.dst().desc].into_iter().chain(self.loads.iter().map(|load| &load.desc))
    }
}

impl Register {
    fn type_name(&self) -> String {
        match self {
            Self::Value(index) => format!("Value<{index}>"),
            Self::Load(index) => format!("Load<{index}>"),
            Self::Scalar(index) => format!("Scalar<{index}>"),
        }
    }
}

/// The given axes of the result as few as they can be, and at least one.
fn merged(chain: &Chain<'_>, order: impl IntoIterator<Item = usize>) -> Vec<Axis> {
    let dims = chain.problem.dst().dims();
    let mut axes: Vec<Axis> = Vec::new();
    for axis in order.into_iter().filter(|&axis| dims[axis] > 1) {
        let mut inner =
            Axis { extent: dims[axis], strides: chain.tensors().map(|desc| desc.strides()[axis]).collect() };
        inner.strides[0] *= usize::from(chain.is_stored);
        let continues =
            |outer: &Axis| outer.strides.iter().zip(&inner.strides).all(|(&o, &i)| o == i * inner.extent);
        let outer_extent = axes.pop_if(|outer| continues(outer)).map_or(1, |outer| outer.extent);
        axes.push(Axis { extent: outer_extent * inner.extent, ..inner });
    }
    if axes.is_empty() {
        axes.push(Axis::unit(chain));
    }
    axes
}

fn instructions(function: &str) -> usize {
    match function {
        "pow" => 45,
        "fmod" | "remainder" | "floor_divide" | "erf" | "tanh" | "log" => 22,
        "gelu" | "exp" | "div" | "sqrt" => 12,
        "sigmoid" | "silu" | "gelu_tanh" => 7,
        "round_and_add" | "nearest_byte" | "hardswish" | "leaky_relu" | "nan_to_zero" => 2,
        _ => 1,
    }
}

/// An element type's name in elements.cuh.
pub(super) fn type_name(dtype: DType) -> &'static str {
    if dtype == DType::Bool { "boolean" } else { dtype.name() }
}
