//! The host side of epilogue.cuh: the type of an epilogue, and its bytes as a kernel argument.

use super::chain::{machine_instructions, print};
use super::program::{Address, Arguments, Definitions};
use super::table::{LOOKUP_INSTRUCTIONS, Table};
use crate::codegen::{Arithmetic, Axis, Chain, Indexer, Load, Memory};
use crate::error::Result;
use crate::op::Source;
use crate::tensor::{DType, Tensor, TensorDesc};

pub(super) const VECTOR_BYTES: usize = 16;

/// The most loads that come with the packed weights. Each takes shared memory in every pipeline stage of constants.
const MAX_COLUMN_CONSTANTS: usize = 4;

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
    /// The loads that the kernel supplies from its constants, with their value in each column.
    column_constants: Vec<(usize, Vec<f32>)>,
    table: Option<Table>,
    varying: Varying,
    /// Whether the kernel starts each row's vectors at an aligned column. See [`Self::peel`].
    is_peeled: bool,
}

/// Whether a tensor is aligned and row-major, so that an element's position says how its address is aligned.
pub(super) fn is_aligned_row_major(desc: &TensorDesc) -> bool {
    desc.alignment() >= VECTOR_BYTES && desc.is_row_major()
}

impl Epilogue {
    pub(super) fn new(chain: Chain, indexer: Indexer) -> Self {
        Self {
            chain,
            indexer,
            forwarded: None,
            column_constants: Vec::new(),
            table: None,
            varying: Varying::RowCount,
            is_peeled: false,
        }
    }

    /// Columns run along `column_axis` of the result, and rows over the other axes in logical order.
    pub(super) fn along(chain: Chain, column_axis: usize) -> Self {
        let indexer = Indexer::along(chain.tensors(), column_axis);
        Self::new(chain, indexer)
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
        Self::new(chain, indexer)
    }

    pub(super) fn generalize(&mut self, varying: Varying) {
        self.varying = varying;
        if varying >= Varying::Axes {
            let missing = self.chain.dst.rank().saturating_sub(1 + self.indexer.rows.len());
            self.indexer.rows.splice(..0, vec![Axis::NONE; missing]);
        }
    }

    /// Lets the kernel supply an input from its registers. That is possible, and this returns true, if the chain
    /// reads the input once. With `by_column` the input must differ from column to column, and otherwise it must not.
    pub(super) fn forward(&mut self, input: usize, by_column: bool) -> bool {
        let loads = &self.chain.loads;
        let is_it = |load: &Load| matches!(load.memory, Memory::Operand(Source::Input(at)) if at == input);
        let (first, last) = (loads.iter().position(is_it), loads.iter().rposition(is_it));
        self.forwarded =
            first.filter(|&load| first == last && self.varies_by_column(&loads[load].desc) == by_column);
        self.forwarded.is_some()
    }

    /// Reads an input, which is a nearest upsampling of the image `small`, from `small` itself. That is possible, and
    /// this returns true, if the chain loads the input. The columns must be the channels.
    pub(super) fn read_upsampled(&mut self, input: usize, small: &TensorDesc) -> Result<bool> {
        let (&[batch, channels, height, width], large) = (small.dims(), self.chain.dst) else {
            return Ok(false);
        };
        let [repeats_y, repeats_x] = [large.dims()[2] / height, large.dims()[3] / width];
        let dims = [batch, channels, height, repeats_y, width, repeats_x];
        let split = |desc: &TensorDesc, is_small: bool| {
            let [image, channel, y, x] = [0, 1, 2, 3].map(|axis| desc.strides()[axis]);
            let strides = match is_small {
                true => [image, channel, y, 0, x, 0],
                false => [image, channel, y * repeats_y, y, x * repeats_x, x],
            };
            TensorDesc::strided(desc.dtype(), &dims, &strides).map(|split| split.aligned_to(desc.alignment()))
        };
        let is_it = |load: &Load| matches!(load.memory, Memory::Operand(Source::Input(at)) if at == input);
        if !self.chain.loads.iter().any(is_it) {
            return Ok(false);
        }
        for load in &mut self.chain.loads {
            load.desc = if is_it(load) { split(small, true)? } else { split(&load.desc, false)? };
        }
        self.chain.dst = split(&large, false)?;
        self.indexer = Indexer::along(self.chain.tensors(), 1);
        Ok(true)
    }

    /// Lets the kernel access unaligned rows as vectors, which start wherever a row is aligned. That is possible, and
    /// this returns true, if it is the same column in every tensor that varies along the columns.
    pub(super) fn peel(&mut self) -> bool {
        let is_alike =
            self.chain.tensors().filter(|desc| self.varies_by_column(desc)).all(is_aligned_row_major);
        self.is_peeled = is_alike && self.fetched_words(1) <= 4;
        self.is_peeled
    }

    /// The scale and the offset that the kernel must apply to its value before the chain.
    pub(super) fn first_affine(&self) -> [f64; 2] {
        [self.chain.first_scale, self.chain.first_offset]
    }

    pub(super) fn forwarded(&self) -> Option<usize> {
        self.forwarded
    }

    /// Lets the kernel look up a function of one byte. It must call `fill_table`, and leave [`Self::table_bytes`] free.
    /// The epilogues of one kernel need different values of `index`.
    pub(super) fn tabulate(&mut self, index: usize) {
        self.table = Table::find(&self.chain, machine_instructions).map(|table| Table { index, ..table });
    }

    /// The static shared memory that a kernel's tables take, up to four, with the padding that keeps the dynamic part aligned.
    pub(super) fn table_bytes(&self) -> usize {
        if self.table.is_some() { 1024 } else { 0 }
    }

    /// A bit for each load that differs from column to column alone, such as a bias.
    pub(super) fn column_loads(&self) -> u32 {
        let is_by_column = |desc: &TensorDesc| {
            self.varies_by_column(desc) && self.indexer.rows.iter().all(|axis| axis.stride(desc) == 0)
        };
        (0..)
            .zip(self.chain.loads.iter().take(31))
            .map(|(bit, load)| u32::from(is_by_column(&load.desc)) << bit)
            .sum()
    }

    /// The [column loads](Self::column_loads) of constants. Unlike a residual, they stay so whatever the number of rows.
    pub(super) fn constant_column_loads(&self) -> u32 {
        self.column_loads() & self.constant_loads()
    }

    fn constant_loads(&self) -> u32 {
        let is_constant = |load: &Load| matches!(load.memory, Memory::Operand(Source::Constant(_)));
        let loads = (0..).zip(self.chain.loads.iter().take(31));
        loads.map(|(bit, load)| u32::from(is_constant(load)) << bit).sum::<u32>()
    }

    /// Lets the kernel supply, as `f32`, a few of the [column loads](Self::column_loads) that are constant floats.
    pub(super) fn take_column_constants(&mut self) {
        let (mask, columns) = (self.column_loads(), self.indexer.columns);
        for (index, Load { desc, memory, .. }) in self.chain.loads.iter_mut().enumerate().take(31) {
            if let Memory::Operand(Source::Constant(tensor)) = memory
                && mask >> index & 1 == 1
                && desc.dtype().is_float()
                && self.column_constants.len() < MAX_COLUMN_CONSTANTS
            {
                let value = |column| {
                    desc.dtype().load(&tensor.bytes()[column * columns.stride(desc) * desc.dtype().size()..])
                };
                self.column_constants
                    .push((index, (0..columns.extent).map(|column| value(column) as f32).collect()));
                *desc = desc.with_dtype(DType::F32);
            }
        }
    }

    /// For a result that is not stored, and whose loads along the columns are all constants: pads their rows, so that
    /// each `width` columns are one aligned access. The padding counts among the columns.
    pub(super) fn pad_constant_rows(&mut self, width: usize) -> Result<()> {
        let columns = self.indexer.columns;
        let varying = self.chain.loads.iter_mut().filter(|load| columns.stride(&load.desc) != 0);
        let constants = varying.map(|Load { desc, memory, .. }| match memory {
            Memory::Operand(Source::Constant(tensor)) => Some((desc, tensor)),
            _ => None,
        });
        let constants = constants.collect::<Option<Vec<_>>>().unwrap_or_default();
        if constants.is_empty() || columns.extent.is_multiple_of(width) {
            return Ok(());
        }
        let padded = columns.extent.next_multiple_of(width);
        for (desc, tensor) in constants {
            let mut dims = Vec::from_iter(desc.axes().map(|(dim, stride)| if stride == 0 { 1 } else { dim }));
            let values =
                tensor.viewed_as(TensorDesc::strided(desc.dtype(), &dims, desc.strides())?)?.to_values();
            let rows = values.chunks(columns.extent).flat_map(|row| row.iter().cycle().take(padded).copied());
            dims[columns.fastest] = padded;
            *tensor = Tensor::from_values(TensorDesc::new(desc.dtype(), &dims)?, rows)?;
            *desc = TensorDesc::strided(desc.dtype(), desc.dims(), tensor.desc().strides())?;
        }
        self.indexer.columns.extent = padded;
        Ok(())
    }

    pub(super) fn column_constants(&self) -> &[(usize, Vec<f32>)] {
        &self.column_constants
    }

    fn is_supplied(&self, load: usize) -> bool {
        self.forwarded == Some(load) || self.column_constants.iter().any(|&(index, _)| index == load)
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

    pub(super) fn row_axes(&self) -> usize {
        self.indexer.rows.len()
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

    /// The most neighbouring columns of the result that one access stores.
    pub(super) fn stored_vector(&self) -> usize {
        self.vector_length(&self.chain.dst).max(1)
    }

    /// The element sizes of the result, and of each load that differs from column to column.
    pub(super) fn element_sizes(&self) -> impl Iterator<Item = usize> {
        self.element_sizes_but(0)
    }

    /// As [`Self::element_sizes`], without the constants. Those are small and cached, so their width matters little.
    pub(super) fn streamed_element_sizes(&self) -> impl Iterator<Item = usize> {
        self.element_sizes_but(self.constant_loads())
    }

    /// As [`Self::element_sizes`], without the loads in a bit mask.
    pub(super) fn element_sizes_but(&self, skipped: u32) -> impl Iterator<Item = usize> {
        let loads = self.fetched_but(skipped).filter(|desc| self.varies_by_column(desc));
        [&self.chain.dst].into_iter().chain(loads).map(|desc| desc.dtype().size())
    }

    /// The registers that the loads for `width` columns take.
    pub(super) fn fetched_words(&self, width: usize) -> usize {
        self.fetched_words_but(0, width)
    }

    /// As [`Self::fetched_words`], without the loads in a bit mask.
    pub(super) fn fetched_words_but(&self, skipped: u32, width: usize) -> usize {
        let elements = |desc| if self.varies_by_column(desc) { width } else { 1 };
        self.fetched_but(skipped).map(|desc| (desc.dtype().size() * elements(desc)).div_ceil(4)).sum()
    }

    fn fetched_but(&self, skipped: u32) -> impl Iterator<Item = &TensorDesc> {
        let is_fetched =
            move |load: usize| !self.is_supplied(load) && skipped.unbounded_shr(load as u32) & 1 == 0;
        self.chain
            .loads
            .iter()
            .enumerate()
            .filter(move |&(load, _)| is_fetched(load))
            .map(|(_, load)| &load.desc)
    }

    /// Roughly the machine instructions that it spends on a value.
    pub(super) fn instructions(&self) -> usize {
        let steps = self.chain.instructions.iter().map(|each| machine_instructions(each.function));
        let saved = self.table.map_or(0, |table| {
            table.replaced(&self.chain).iter().map(|each| machine_instructions(each.function)).sum::<usize>()
                - LOOKUP_INSTRUCTIONS
        });
        steps.sum::<usize>() - saved + 2 * (self.chain.loads.len() - self.column_constants.len()) + 1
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
        let rows = &self.indexer.rows;
        let tensors = self.chain.tensors().enumerate().map(|(index, desc)| {
            let is_narrow = rows.iter().all(|axis| u32::try_from(axis.stride(desc)).is_ok());
            let (element, stride) = (type_name(desc.dtype()), if is_narrow { "u32" } else { "s64" });
            let vector = self.vector_length(desc).max(usize::from(index == 0));
            let is_contiguous = self.indexer.columns.stride(desc) == 1 && self.varying < Varying::Columns;
            let tail = if self.is_peeled { 0 } else { self.columns() % vector.max(1) };
            let tensor =
                format!("Tensor<{element}, {vector}, {tail}, {}, {stride}, {is_contiguous}>", rows.len());
            let is_forwarded = index > 0 && self.is_supplied(index - 1);
            if is_forwarded { format!(",\n  Forwarded<{tensor}>") } else { format!(",\n  {tensor}") }
        });
        let (tensors, index) = (tensors.collect::<String>(), if wide_index { "u64" } else { "u32" });
        definitions.alias(
            name,
            format!("EpilogueOf<{index}, {},\n  {}{tensors}>", rows.len(), print(&self.chain, self.table)),
        );
        self.append_to(arguments);
    }

    fn append_to(&self, arguments: &mut Arguments) {
        arguments.value(self.rows() as u64).value(self.columns() as u64).extents(&self.indexer.rows);
        arguments.tensor(Address::Destination, self.indexer.strides(&self.chain.dst), 0);
        for (load, Load { desc, memory, quant }) in self.chain.loads.iter().enumerate() {
            let address = match memory {
                _ if self.column_constants.iter().any(|&(index, _)| index == load) => Address::Nowhere,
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
            _ if self.is_peeled && length > 0 => VECTOR_BYTES / desc.dtype().size(),
            Varying::RowCount => length,
            Varying::RowAlignment | Varying::Axes => length.min(self.column_divisor()),
            Varying::Columns => 1,
        }
    }
}

/// An element type's name in elements.cuh.
pub(super) fn type_name(dtype: DType) -> &'static str {
    if dtype == DType::Bool { "boolean" } else { dtype.name() }
}
