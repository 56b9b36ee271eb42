//! Prints a [`Chain`] as code for a small interpreter whose registers are blocks of elements.
//!
//! Each instruction is one vectorised pass over a block, which stays in the L1 cache from its load to its store.

use std::ops::Range;
use std::slice;

use super::frame::{BLOCK, Frame};
use super::lane::Lane;
use super::strided::Strided;
use crate::codegen::{Chain, Function, Load, Memory, Value};
use crate::op::{Operand, Source};
use crate::tensor::{Quant, TensorDesc};

/// The elements of all of a thread's registers. Code that needs more than six registers gets shorter blocks.
const LANES: usize = 6 * BLOCK;

type Register = usize;

enum Instruction {
    Load(Register, Strided, Quant),
    Fill(Register, f32),
    Copy {
        to: Register,
        from: Register,
    },
    /// The result replaces the first argument, whose register no other argument is in.
    Apply(Function, Vec<Register>),
    Store(Register, Strided, Quant),
}

pub(super) struct Code {
    instructions: Vec<Instruction>,
    /// Every tensor that it reads or writes.
    pub tensors: Vec<Operand>,
    /// The axes in the order that numbers the elements, the slowest first.
    order: Vec<usize>,
    /// What each register holds at the end of the instructions so far.
    registers: Vec<Option<Value>>,
}

impl Code {
    pub fn new(order: Vec<usize>) -> Self {
        Self { instructions: Vec::new(), tensors: Vec::new(), order, registers: vec![None] }
    }

    /// The most elements in a block.
    pub fn block_size(&self) -> usize {
        BLOCK.min(1 << (LANES / self.registers.len()).ilog2())
    }

    /// Loads the stored values of `src` into register 0.
    pub fn read(&mut self, src: &Operand) {
        let tensor = self.tensor(&src.source, src.desc);
        self.instructions.push(Instruction::Load(0, tensor, Quant::IDENTITY));
    }

    /// Appends a chain of the vector dialect, and its store to `dst`. It finds the kernel's value in register 0.
    pub fn append(&mut self, chain: &Chain, dst: &Source) {
        self.registers.fill(None);
        self.registers[0] = Some(Value::Computed(0));
        for (step, instruction) in chain.instructions.iter().enumerate() {
            // A register is free once its value has no readers left.
            for register in &mut self.registers {
                register.take_if(|&mut value| chain.reads_from(step, value) == 0);
            }
            let mut arguments =
                Vec::from_iter(instruction.arguments.iter().map(|&value| self.fetch(chain, value)));
            let result = Value::Computed(step + 1);
            if chain.reads_from(step, instruction.arguments[0]) > 1 {
                let (to, from) = (self.allocate(result), arguments[0]);
                self.instructions.push(Instruction::Copy { to, from });
                arguments[0] = to;
            }
            self.registers[arguments[0]] = Some(result);
            self.instructions.push(Instruction::Apply(instruction.function, arguments));
        }
        let (result, tensor) = (self.fetch(chain, chain.result), self.tensor(dst, chain.dst));
        self.instructions.push(Instruction::Store(result, tensor, chain.dst_quant));
    }

    /// The register that holds `value`, which is loaded or filled when it is first read.
    fn fetch(&mut self, chain: &Chain, value: Value) -> Register {
        if let Some(register) = self.registers.iter().position(|&held| held == Some(value)) {
            return register;
        }
        let register = self.allocate(value);
        let instruction = match value {
            Value::Scalar(index) => Instruction::Fill(register, chain.scalars[index] as f32),
            Value::Load(index) => {
                let Load { desc, memory: Memory::Operand(source), quant } = &chain.loads[index] else {
                    unreachable!("a loop reads its destination as it does any other tensor")
                };
                Instruction::Load(register, self.tensor(source, *desc), *quant)
            }
            Value::Computed(_) => unreachable!("a computed value keeps its register until its last read"),
        };
        self.instructions.push(instruction);
        register
    }

    fn allocate(&mut self, value: Value) -> Register {
        let free = self.registers.iter().position(Option::is_none).unwrap_or(self.registers.len());
        self.registers.resize(self.registers.len().max(free + 1), None);
        self.registers[free] = Some(value);
        free
    }

    fn tensor(&mut self, source: &Source, desc: TensorDesc) -> Strided {
        self.tensors.push(Operand { source: source.clone(), ..Operand::new(desc) });
        Strided::new(source, &desc, &self.order)
    }
}

/// A thread's registers, aligned so that no vector straddles two cache lines.
#[repr(align(64))]
pub(super) struct Registers<T>([T; LANES]);

impl<T: Lane> Registers<T> {
    pub fn new() -> Self {
        Self([T::default(); LANES])
    }

    /// The first `count` elements of register 0.
    pub fn first(&mut self, count: usize) -> &mut [T] {
        &mut self.0[..count]
    }

    /// Runs `code` on one block.
    ///
    /// # Safety
    /// As for [`Loop::run`](super::frame::Loop::run), and no other thread works on these elements.
    pub unsafe fn run(&mut self, code: &Code, frame: &Frame<'_>, block: Range<usize>) {
        let (lanes, pitch, count) = (self.0.as_mut_ptr(), code.block_size(), block.len());
        // SAFETY: the registers fit in the lanes, and no instruction reads a register through another slice than it
        // writes it. Every tensor has the result's shape, and the caller vouches for the rest.
        unsafe {
            let written = |register: Register| slice::from_raw_parts_mut(lanes.add(register * pitch), count);
            let read = |register: Register| slice::from_raw_parts(lanes.add(register * pitch), count);
            for instruction in &code.instructions {
                match *instruction {
                    Instruction::Load(to, ref from, quant) => {
                        T::load(from, quant, frame, block.start, written(to))
                    }
                    Instruction::Store(from, ref to, quant) => {
                        T::store(to, quant, frame, block.start, read(from))
                    }
                    Instruction::Fill(to, value) => written(to).fill(T::number(value)),
                    Instruction::Copy { to, from } => written(to).copy_from_slice(read(from)),
                    Instruction::Apply(function, ref arguments) => {
                        let [b, c] = [1, 2].map(|at| arguments.get(at).map_or(&[][..], |&from| read(from)));
                        T::apply(function, written(arguments[0]), b, c);
                    }
                }
            }
        }
    }
}
