//! Gated linear units. A gate expands to a sequence of plain problems, and back ends see only those.

use super::{Binary, Gate, Link, Member, Op, Operand, PostOp, Problem, Sequence, Source, Term, Unary};
use crate::error::{Result, ensure, error};
use crate::tensor::{DType, Tensor, TensorDesc};

/// What a problem with a gate expands to: one pointwise chain that reads both halves of a tensor, or two products.
pub(crate) struct Expansion {
    pub sequence: Sequence,
    /// Where each of the sequence's inputs is among the problem's.
    pub parts: Vec<Part>,
}

/// One of a problem's inputs, or half of each of its rows.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Part {
    pub input: usize,
    half: Option<Half>,
    /// In bytes, from the start of the input.
    pub offset: usize,
    desc: TensorDesc,
}

#[derive(Clone, Copy, PartialEq)]
enum Half {
    First,
    Second,
}

/// While a member is built, `Source::Input` holds a position among the parts, or this for the first product's result.
const FIRST_RESULT: usize = usize::MAX;

impl Gate {
    /// The shape of the result, if the operation has rows that can be halved.
    pub(crate) fn result_dims(&self) -> Result<Vec<usize>> {
        let mut dims = match &*self.op {
            Op::MatMul(linear) => linear.result_dims()?,
            Op::Pointwise { src } => {
                ensure!(self.rounding.is_none(), "a gate over a tensor comes before any rounding");
                ensure!(!src.is_plain_integer(), "a gate reads floats or quantized values, not {}", src.desc);
                src.dims().to_vec()
            }
            other => {
                return Err(error!(Invalid, "a gate follows a tensor or a linear, not a {}", other.name()));
            }
        };
        match dims.last_mut() {
            Some(columns) if *columns % 2 == 0 => *columns /= 2,
            _ => return Err(error!(Invalid, "the rows of {dims:?} do not have two equal halves")),
        }
        Ok(dims)
    }

    /// A tensor that holds a product's columns, rounded as they are for the gate.
    pub(crate) fn columns(&self, dims: &[usize]) -> Result<Operand> {
        let plain = |dtype| TensorDesc::new(dtype, dims).map(Operand::new);
        match self.rounding {
            None => plain(DType::F32),
            Some(Unary::Narrow(dtype)) => plain(dtype),
            Some(Unary::Requantize(dtype, quant)) => Ok(plain(dtype)?.quantized(quant)),
            Some(other) => Err(error!(Invalid, "the gate must come before {}", PostOp::from(other).name())),
        }
    }
}

impl Problem {
    /// The plain problems that it stands for, if it has a gate. Its result must have elements.
    pub(crate) fn expand_gate(&self) -> Result<Option<Expansion>> {
        let Op::Gate(gate @ Gate { op, rounding, activation }) = self.op() else { return Ok(None) };
        let mut expansion = Expansion { sequence: Sequence::default(), parts: Vec::new() };
        let times = |other| PostOp::Binary(Binary::Mul, [Term::Previous, other]);
        let (op, mut chain) = if let Op::Pointwise { src } = &**op {
            let first = expansion.read(src, Some(Half::First))?;
            let second = expansion.read(src, Some(Half::Second))?;
            (Op::Pointwise { src: first }, vec![(*activation).into(), times(second.into())])
        } else {
            let (first, columns) = (expansion.product(op, Half::First)?, gate.columns(self.dst().dims())?);
            expansion.push(first, Vec::new(), columns.clone())?;
            let first = Operand { source: Source::Input(FIRST_RESULT), ..columns };
            let mut chain = Vec::from_iter(rounding.map(PostOp::from));
            let second = Term::Earlier(chain.len());
            chain.extend([PostOp::Unary(*activation, first.into()), times(second)]);
            (expansion.product(op, Half::Second)?, chain)
        };

        let gate_steps = chain.len();
        chain.extend_from_slice(self.post_ops());
        for term in chain[gate_steps..].iter_mut().flat_map(PostOp::terms_mut) {
            match term {
                Term::Earlier(steps) => *steps += gate_steps,
                Term::Tensor(operand) => **operand = expansion.read(operand, None)?,
                _ => {}
            }
        }
        let mut dst = self.dst().clone();
        dst.params_mut().try_for_each(|param| expansion.relabel(param, None))?;
        expansion.push(op, chain, dst)?;
        expansion.sequence.inputs = expansion.parts.iter().map(|part| part.desc).collect();
        Ok(Some(expansion))
    }
}

impl Expansion {
    fn push(&mut self, op: Op, chain: Vec<PostOp>, dst: Operand) -> Result<()> {
        let (problem, labels) = Problem::with_labels(op, chain, dst)?;
        let link = |label| if label == FIRST_RESULT { Link::Result(0) } else { Link::Input(label) };
        self.sequence.members.push(Member { problem, reads: labels.into_iter().map(link).collect() });
        Ok(())
    }

    /// The product that gives half of the columns. It reads all of the source.
    fn product(&mut self, whole: &Op, half: Half) -> Result<Op> {
        let mut op = whole.clone();
        for (position, operand) in op.operands_mut().into_iter().enumerate() {
            *operand = self.read(operand, (position > 0).then_some(half))?;
        }
        Ok(op)
    }

    /// An operand, or half of each of its rows, with its scales and zero points. Run-time tensors become parts.
    fn read(&mut self, whole: &Operand, half: Option<Half>) -> Result<Operand> {
        let mut operand = whole.clone();
        self.relabel(&mut operand, half)?;
        for param in operand.params_mut() {
            let varies_along_rows = param.dims().last() != Some(&1);
            self.relabel(param, half.filter(|_| varies_along_rows))?;
        }
        Ok(operand)
    }

    fn relabel(&mut self, operand: &mut Operand, half: Option<Half>) -> Result<()> {
        let (desc, offset) = half.map_or(Ok((operand.desc, 0)), |half| half.of_layout(&operand.desc))?;
        operand.desc = desc;
        match (&mut operand.source, half) {
            (Source::Input(label), _) => {
                let part = Part { input: *label, half, offset, desc };
                *label = self.parts.iter().position(|known| *known == part).unwrap_or(self.parts.len());
                self.parts.extend((*label == self.parts.len()).then_some(part));
            }
            (Source::Constant(tensor), Some(half)) => {
                *tensor = half.of_tensor(tensor)?;
                operand.desc = *tensor.desc();
            }
            (Source::Constant(_), None) => {}
        }
        Ok(())
    }
}

impl Part {
    /// Its elements, from those of the whole input in any layout.
    pub(crate) fn of(&self, input: &Tensor) -> Result<Tensor> {
        self.half.map_or_else(|| Ok(input.clone()), |half| half.of_tensor(input))
    }
}

impl Half {
    /// The layout of this half of each row, and its offset in bytes.
    fn of_layout(self, whole: &TensorDesc) -> Result<(TensorDesc, usize)> {
        let (mut dims, last) = (whole.dims().to_vec(), whole.rank() - 1);
        dims[last] /= 2;
        let skipped = if self == Self::First || whole.is_empty() { 0 } else { dims[last] };
        let offset = skipped * whole.strides()[last] * whole.dtype().size();
        let desc = TensorDesc::strided(whole.dtype(), &dims, whole.strides())?;
        Ok((desc.aligned_to(offset | whole.alignment()), offset))
    }

    fn of_tensor(self, whole: &Tensor) -> Result<Tensor> {
        match self.of_layout(whole.desc())? {
            (desc, 0) => whole.viewed_as(desc),
            (desc, offset) => Tensor::from_bytes(desc.aligned_to(0), &whole.bytes()[offset..]),
        }
    }
}
