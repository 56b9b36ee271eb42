//! One kernel launch, described without a GPU: its source, its shape and its argument.

use std::fmt::{Display, Write};
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;

use super::runtime::Packed;
pub(super) use super::runtime::{Im2col, TensorMap};
use crate::codegen::Axis;
use crate::op::{Link, Operand, Sequence, Source, Window};
use crate::tensor::Tensor;

/// A template with its configuration, ready to compile and launch.
pub(super) struct Program {
    /// The file in csrc/cuda, without `.cu`. Its last part names the kernel.
    pub file: &'static str,
    /// What the log and `explain` call it.
    pub implementation: String,
    pub definitions: Definitions,
    pub arguments: Arguments,
    pub blocks: usize,
    pub threads: usize,
    pub shared_bytes: usize,
    /// A kernel that runs first, and leaves its results in the workspace. One without blocks is only kept loaded.
    pub prepass: Option<Box<Self>>,
}

impl Program {
    /// Itself, and then the kernels that run before it.
    pub(super) fn launches(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |program| program.prepass.as_deref())
    }

    pub(super) fn workspace_bytes(&self) -> usize {
        let ends =
            self.launches().flat_map(|program| &program.arguments.deferred).map(|(_, value)| match value {
                Deferred::Pointer(Address::Workspace(bytes))
                | Deferred::TensorMap(Address::Workspace(bytes), _) => bytes.end,
                _ => 0,
            });
        ends.max().unwrap_or(0)
    }

    /// Translates the addresses of all its launches from the first member's problem to the whole sequence.
    pub(super) fn link(&mut self, sequence: &Sequence) {
        self.arguments.link(0, sequence, 0);
        self.prepass.iter_mut().for_each(|prepass| prepass.link(sequence));
    }

    pub(super) fn kernel_name(&self) -> &'static str {
        self.file.rsplit('/').next().unwrap_or(self.file)
    }

    /// The translation unit. It holds numbers and type names only, never a name from a model.
    pub(super) fn source(&self) -> String {
        let (definitions, file, size) = (&self.definitions.0, self.file, self.arguments.size());
        format!(
            "#include \"epilogue.cuh\"\n\n{definitions}\n#include \"{file}.cu\"\n\n\
             static_assert(sizeof(Params) == {size}, \"the host lays out Params differently\");\n"
        )
    }
}

/// The constants and types that a template is given.
#[derive(Default)]
pub(super) struct Definitions(String);

impl Definitions {
    pub(super) fn line(&mut self, text: impl Display) -> &mut Self {
        writeln!(self.0, "{text}").expect("a string takes any text");
        self
    }

    pub(super) fn int(&mut self, name: &str, value: impl Display) -> &mut Self {
        self.line(format_args!("[[maybe_unused]] constexpr int {name} = {value};"))
    }

    pub(super) fn flag(&mut self, name: &str, value: bool) -> &mut Self {
        self.line(format_args!("constexpr bool {name} = {value};"))
    }

    /// Defines `NAME_Y` and `NAME_X`.
    pub(super) fn pair(&mut self, name: &str, [y, x]: [usize; 2]) -> &mut Self {
        self.line(format_args!("[[maybe_unused]] constexpr int {name}_Y = {y}, {name}_X = {x};"))
    }

    /// Defines the pairs `KERNEL`, `STRIDE`, `DILATION` and `PAD`, which is the padding before.
    pub(super) fn window(&mut self, window: &Window) -> &mut Self {
        self.pair("KERNEL", window.kernel).pair("STRIDE", window.stride);
        self.pair("DILATION", window.dilation).pair("PAD", window.pad_before)
    }

    /// Brings in a header that later definitions need.
    pub(super) fn include(&mut self, file: &str) -> &mut Self {
        self.line(format_args!("#include \"{file}\""))
    }

    /// A struct whose static members are `members`.
    pub(super) fn structure(&mut self, name: &str, members: &Self) -> &mut Self {
        self.line(format_args!("struct {name} {{\n{}}};", members.0.replace("constexpr", "static constexpr")))
    }

    pub(super) fn alias(&mut self, name: &str, of: impl Display) -> &mut Self {
        self.line(format_args!("using {name} = {of};"))
    }
}

/// Memory that a kernel is pointed at.
#[derive(Clone, Debug)]
pub(super) enum Address {
    Input(usize),
    Destination,
    /// A sequence's earlier result, by its position among those that are kept.
    Kept(usize),
    /// These bytes of the workspace.
    Workspace(Range<usize>),
    /// A null pointer, for a result that never reaches memory.
    Nowhere,
    /// Uploaded when the program is loaded, and aligned to 256 bytes.
    Constant(Tensor),
    /// Packed weights, which are uploaded once and shared by the programs that use them.
    Packed(Arc<Packed>),
    /// What either of those becomes when the program is loaded: its address on the device.
    Uploaded(usize),
}

impl From<&Source> for Address {
    fn from(source: &Source) -> Self {
        match source {
            Source::Constant(tensor) => Self::Constant(tensor.clone()),
            Source::Input(position) => Self::Input(*position),
        }
    }
}

impl Address {
    pub(super) fn of(operand: &Operand) -> Self {
        (&operand.source).into()
    }

    /// What this address of one member's problem is to the whole sequence.
    pub(super) fn in_sequence(&self, sequence: &Sequence, member: usize) -> Self {
        let link = match *self {
            Self::Input(position) => sequence.members[member].reads[position],
            Self::Destination => Link::Result(member),
            _ => return self.clone(),
        };
        match link {
            Link::Input(position) => Self::Input(position),
            Link::Result(member) if member + 1 == sequence.members.len() => Self::Destination,
            Link::Result(member) => sequence.kept.binary_search(&member).map_or(Self::Nowhere, Self::Kept),
        }
    }
}

/// A part of the kernel's argument whose value is known only when the kernel is loaded or launched.
#[derive(Clone, Debug)]
pub(super) enum Deferred {
    Pointer(Address),
    TensorMap(Address, TensorMap),
    /// A `u32` that alternates between 0 and 1 with each launch on a stream. A kernel reverses its tile order on a 1,
    /// so that it starts on the data that the previous kernel left in L2.
    Direction,
    /// A pointer to the stream's fault flag. Setting it makes the next wait fail, for an index out of range.
    IndexFault,
}

/// The bytes of a kernel's `Params`, written field by field with C's alignment.
#[derive(Default)]
pub(super) struct Arguments {
    pub bytes: Vec<u8>,
    /// The deferred values, each with its offset in `bytes`.
    pub deferred: Vec<(usize, Deferred)>,
    alignment: usize,
}

impl Arguments {
    /// Pads as C does at the start and the end of a nested struct.
    pub(super) fn align(&mut self, alignment: usize) -> &mut Self {
        self.alignment = self.alignment.max(alignment);
        self.bytes.resize(self.bytes.len().next_multiple_of(alignment), 0);
        self
    }

    pub(super) fn value<T: Pod>(&mut self, value: T) -> &mut Self {
        self.align(align_of::<T>()).bytes.extend(bytemuck::bytes_of(&value));
        self
    }

    pub(super) fn defer(&mut self, value: Deferred) -> &mut Self {
        let (size, alignment) = match value {
            Deferred::Pointer(_) | Deferred::IndexFault => (8, 8),
            Deferred::TensorMap(..) => (128, 64),
            Deferred::Direction => (4, 4),
        };
        let offset = self.align(alignment).bytes.len();
        self.bytes.resize(offset + size, 0);
        self.deferred.push((offset, value));
        self
    }

    pub(super) fn pointer(&mut self, address: Address) -> &mut Self {
        self.defer(Deferred::Pointer(address))
    }

    /// Appends what `emit` does, whose addresses are those of one member's problem.
    pub(super) fn of_member<T>(
        &mut self,
        sequence: &Sequence,
        member: usize,
        emit: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let first = self.deferred.len();
        let emitted = emit(self);
        self.link(first, sequence, member);
        emitted
    }

    /// Translates the deferred addresses from the `first` on, from one member's problem to the whole sequence.
    fn link(&mut self, first: usize, sequence: &Sequence, member: usize) {
        for (_, value) in &mut self.deferred[first..] {
            if let Deferred::Pointer(address) | Deferred::TensorMap(address, _) = value {
                *address = address.in_sequence(sequence, member);
            }
        }
    }

    /// A `FastDivmod` of prelude.cuh.
    pub(super) fn divisor(&mut self, value: usize) -> &mut Self {
        let (multiplier, shift) = reciprocal(value.clamp(1, 1 << 31) as u64);
        self.value(value as u64).value(multiplier).value(shift)
    }

    /// An array of each axis's extent as a `FastDivmod`.
    pub(super) fn extents(&mut self, axes: &[Axis]) -> &mut Self {
        axes.iter().fold(self, |arguments, axis| arguments.divisor(axis.extent))
    }

    /// A `Tensor` of epilogue.cuh.
    pub(super) fn tensor(&mut self, start: Address, strides: impl Iterator<Item = usize>, zero_point: i32) {
        strides.fold(self.pointer(start), |arguments, stride| arguments.value(stride as i64));
        self.value(zero_point as f32).align(8);
    }

    /// `sizeof(Params)`.
    pub(super) fn size(&self) -> usize {
        self.bytes.len().next_multiple_of(self.alignment)
    }
}

/// Granlund and Montgomery's `(m, s)` with `n / divisor == (n * m / 2^32 + n) >> s`.
fn reciprocal(divisor: u64) -> (u32, u32) {
    let power = divisor.next_power_of_two();
    ((((power - divisor) << 32) / divisor + 1) as u32, power.ilog2())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_reciprocal_divides_exactly() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let bits = rng.u32(0..=31);
            let divisor = rng.u64(1..=1 << bits);
            let (multiplier, shift) = super::reciprocal(divisor);
            let multiple = rng.u64(0..1 << 31) / divisor * divisor;
            for n in [multiple, multiple.saturating_sub(1), (1 << 31) - 1] {
                assert_eq!(
                    (((n * u64::from(multiplier)) >> 32) + n) >> shift,
                    n / divisor,
                    "{n} / {divisor}"
                );
            }
        }
    }
}
