//! Prints a [`Chain`] as the C++ type that epilogue.cuh evaluates, and writes that type's bytes as a kernel argument.

use super::program::{Address, Arguments, Definitions};
use crate::codegen::{Arithmetic, Axis, Chain, Function, Indexer, Load, Memory, Value};
use crate::op::{Binary, Source, Unary};
use crate::tensor::{DType, TensorDesc};

pub(super) const VECTOR_BYTES: usize = 16;

/// What may differ among the problems that one compiled epilogue serves. Each includes those before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Varying {
    /// The number of rows, as long as the tensors keep their alignment and their axes.
    RowCount,
    /// The alignment of the rows too. A tensor of one row has no row stride, so it looks better aligned than it is.
    RowAlignment,
    /// Which of the rows' axes merge.
    Axes,
    /// The number of columns, so that no vector is known to be aligned.
    Columns,
}

pub(super) struct Epilogue {
    chain: Chain,
    indexer: Indexer,
    /// The load that the kernel supplies from its registers rather than from memory.
    forwarded: Option<usize>,
    varying: Varying,
}

impl Epilogue {
    /// Columns run along `column_axis` of the result, and rows over the other axes in logical order.
    pub(super) fn along(chain: Chain, column_axis: usize) -> Self {
        let indexer = Indexer::along(chain.tensors(), column_axis);
        Self { chain, indexer, forwarded: None, varying: Varying::RowCount }
    }

    /// As [`along`](Self::along), for a result that stays in registers, so that only the loads decide how rows merge.
    pub(super) fn unstored(chain: Chain, column_axis: usize) -> Self {
        let dims = chain.dst.dims();
        let dst = TensorDesc::strided(chain.dst.dtype(), dims, &vec![0; dims.len()]).unwrap_or(chain.dst);
        Self::along(Chain { dst, ..chain }, column_axis)
    }

    /// Follows the result through memory, with rows as long as all the tensors allow.
    pub(super) fn in_memory_order(chain: Chain) -> Self {
        let indexer = Indexer::in_memory_order(chain.tensors());
        Self { chain, indexer, forwarded: None, varying: Varying::RowCount }
    }

    pub(super) fn generalize(&mut self, varying: Varying) {
        self.varying = varying;
        if varying >= Varying::Axes {
            let missing = self.chain.dst.rank().saturating_sub(1 + self.indexer.rows.len());
            self.indexer.rows.splice(..0, vec![Axis::NONE; missing]);
        }
    }

    /// Lets the kernel supply an input from its registers. That is possible, and this returns true, if the chain
    /// reads the input once and it differs from column to column.
    pub(super) fn forward(&mut self, input: usize) -> bool {
        let loads = &self.chain.loads;
        let is_it = |load: &Load| matches!(load.memory, Memory::Operand(Source::Input(at)) if at == input);
        let (first, last) = (loads.iter().position(is_it), loads.iter().rposition(is_it));
        self.forwarded = first.filter(|&load| first == last && self.varies_by_column(&loads[load].desc));
        self.forwarded.is_some()
    }

    pub(super) fn forwarded(&self) -> Option<usize> {
        self.forwarded
    }

    fn varies_by_column(&self, desc: &TensorDesc) -> bool {
        self.indexer.columns.stride(desc) != 0
    }

    /// The bytes that it reads and writes for a row.
    pub(super) fn bytes_in_row(&self) -> usize {
        self.columns() * self.chain.dst.dtype().size() + 4 * self.fetched_words(self.columns())
    }

    pub(super) fn rows(&self) -> usize {
        self.indexer.row_count()
    }

    pub(super) fn columns(&self) -> usize {
        self.indexer.columns.extent
    }

    /// Whether rows or columns need 64-bit indices. The margin is for tiles that overhang.
    pub(super) fn is_huge(&self) -> bool {
        self.rows().max(self.columns()) >= 1 << 30 || self.rows() * self.columns() >= 1 << 31
    }

    /// Whether in every tensor a row starts where the one before it ends.
    pub(super) fn is_flat(&self) -> bool {
        let (Indexer { rows, columns }, mut tensors) = (&self.indexer, self.chain.tensors());
        rows.len() == 1 && tensors.all(|desc| rows[0].stride(desc) == columns.stride(desc) * columns.extent)
    }

    /// The element sizes of the result, and of each load that differs from column to column.
    pub(super) fn element_sizes(&self) -> impl Iterator<Item = usize> {
        let loads = self.chain.tensors().skip(1).filter(|desc| self.varies_by_column(desc));
        [&self.chain.dst].into_iter().chain(loads).map(|desc| desc.dtype().size())
    }

    /// The registers that the loads for `width` columns take.
    pub(super) fn fetched_words(&self, width: usize) -> usize {
        let loads = self.chain.loads.iter().enumerate().filter(|&(load, _)| self.forwarded != Some(load));
        let elements = |desc| if self.varies_by_column(desc) { width } else { 1 };
        loads.map(|(_, Load { desc, .. })| (desc.dtype().size() * elements(desc)).div_ceil(4)).sum()
    }

    /// Roughly the machine instructions that it spends on a value.
    pub(super) fn instructions(&self) -> usize {
        let steps = self.chain.instructions.iter().map(|each| machine_instructions(each.function));
        steps.sum::<usize>() + 2 * self.chain.loads.len() + 1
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
        let (rows, divisor) = (&self.indexer.rows, self.column_divisor());
        let tensors = self.chain.tensors().enumerate().map(|(index, desc)| {
            let is_narrow = rows.iter().all(|axis| u32::try_from(axis.stride(desc)).is_ok());
            let (element, stride) = (type_name(desc.dtype()), if is_narrow { "u32" } else { "s64" });
            let vector = self.vector_length(desc).max(usize::from(index == 0));
            let tensor = format!("Tensor<{element}, {vector}, {divisor}, {}, {stride}>", rows.len());
            let is_forwarded = self.forwarded.is_some_and(|load| index == 1 + load);
            if is_forwarded { format!(",\n  Forwarded<{tensor}>") } else { format!(",\n  {tensor}") }
        });
        let (tensors, index) = (tensors.collect::<String>(), if wide_index { "u64" } else { "u32" });
        definitions
            .alias(name, format!("EpilogueOf<{index}, {},\n  {}{tensors}>", rows.len(), print(&self.chain)));
        self.append_to(arguments);
    }

    fn append_to(&self, arguments: &mut Arguments) {
        arguments.value(self.rows() as u64).value(self.columns() as u64).extents(&self.indexer.rows);
        arguments.tensor(Address::Destination, self.indexer.strides(&self.chain.dst), 0);
        for Load { desc, memory, quant } in &self.chain.loads {
            let address = match memory {
                Memory::Operand(source) => source.into(),
                Memory::Destination => Address::Destination,
            };
            arguments.tensor(address, self.indexer.strides(desc), quant.zero_point);
        }
        // C++ has no empty arrays.
        for &scalar in if self.chain.scalars.is_empty() { &[0.0][..] } else { &self.chain.scalars } {
            match self.chain.arithmetic {
                Arithmetic::Integer => arguments.value(scalar as i64),
                Arithmetic::Real => arguments.value(scalar as f32),
            };
        }
        arguments.align(8);
    }

    /// A power of two that is known to divide the number of columns.
    fn column_divisor(&self) -> usize {
        if self.varying == Varying::Columns {
            1
        } else {
            1 << (self.columns() | VECTOR_BYTES).trailing_zeros()
        }
    }

    /// As [`Indexer::vector_length`], for every problem that the code must serve.
    fn vector_length(&self, desc: &TensorDesc) -> usize {
        let length = self.indexer.vector_length(desc, VECTOR_BYTES);
        match self.varying {
            Varying::RowCount => length,
            Varying::RowAlignment | Varying::Axes => length.min(self.column_divisor()),
            Varying::Columns => 1,
        }
    }
}

/// A `Chain` of epilogue.cuh. Its scalars are launch arguments, so chains that differ only in those share their code.
fn print(chain: &Chain) -> String {
    let (number, namespace) = match chain.arithmetic {
        Arithmetic::Real => ("f32", "real"),
        Arithmetic::Integer => ("s64", "integer"),
    };
    let value = |value: &Value| match value {
        Value::Computed(index) => format!("Value<{index}>"),
        Value::Load(index) => format!("Load<{index}>"),
        Value::Scalar(index) => format!("Scalar<{index}>"),
    };
    let steps = chain.instructions.iter().map(|instruction| {
        let arguments = Vec::from_iter(instruction.arguments.iter().map(value)).join(", ");
        format!(",\n    Step<{namespace}::{}, {arguments}>", function_name(instruction.function))
    });
    let (scalars, steps) = (chain.scalars.len(), steps.collect::<String>());
    format!("Chain<{number}, {scalars}, {}, {}{steps}>", chain.complemented, value(&chain.result))
}

/// A function's name in functions.cuh.
fn function_name(function: Function) -> &'static str {
    match function {
        Function::Binary(Binary::And) => "logical_and",
        Function::Binary(Binary::Or) => "logical_or",
        Function::Unary(Unary::Narrow(DType::F16)) => "nearest_f16",
        Function::Unary(Unary::Narrow(_)) => "nearest_bf16",
        _ => function.name(),
    }
}

fn machine_instructions(function: Function) -> usize {
    match function.name() {
        "pow" => 45,
        "fmod" | "remainder" | "floor_divide" | "erf" | "tanh" | "log" | "sin" | "cos" | "atan" => 22,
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
