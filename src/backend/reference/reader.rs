//! Operands, read one element at a time at a logical index.

use std::ops::{Deref, DerefMut};

use super::{Envelope, Interval};
use crate::op::{Operand, Param, Source};
use crate::tensor::{DType, MAX_RANK, Quant, TensorDesc};

/// A position along each axis.
#[derive(Clone, Copy)]
pub(super) struct Index {
    positions: [usize; MAX_RANK],
    rank: usize,
}

impl Index {
    pub(super) fn new(positions: &[usize]) -> Self {
        let mut index = Self { positions: [0; MAX_RANK], rank: positions.len() };
        index.copy_from_slice(positions);
        index
    }

    /// The index of the element that comes at `position` when the last axis is the fastest.
    pub(super) fn nth(dims: &[usize], mut position: usize) -> Self {
        let mut index = Self::new(dims);
        for (slot, dim) in index.iter_mut().zip(dims).rev() {
            (*slot, position) = (position % dim, position / dim);
        }
        index
    }

    /// Every index of a shape, the last axis the fastest.
    pub(super) fn all(dims: &[usize]) -> impl Iterator<Item = Self> {
        let mut next = Self { positions: [0; MAX_RANK], rank: dims.len() };
        (0..dims.iter().product()).map(move |_: usize| {
            let index = next;
            next.advance(dims);
            index
        })
    }

    #[inline]
    pub(super) fn advance(&mut self, dims: &[usize]) {
        for axis in (0..self.rank).rev() {
            self.positions[axis] += 1;
            if self.positions[axis] < dims[axis] {
                return;
            }
            self.positions[axis] = 0;
        }
    }

    pub(super) fn with(mut self, axis: usize, position: usize) -> Self {
        self.positions[axis] = position;
        self
    }
}

impl Deref for Index {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        &self.positions[..self.rank]
    }
}

impl DerefMut for Index {
    fn deref_mut(&mut self) -> &mut [usize] {
        &mut self.positions[..self.rank]
    }
}

/// Where an element lies. An axis of length 1 has no stride and missing axes are skipped, so this broadcasts.
#[inline]
pub(super) fn offset(desc: &TensorDesc, index: &[usize]) -> usize {
    let (strides, mut offset) = (desc.strides(), 0);
    let skipped = index.len() - strides.len();
    for axis in 0..strides.len() {
        offset += index[skipped + axis] * strides[axis];
    }
    offset
}

/// An integer element, without the detour through `f64` that would round a large `s64`.
#[inline]
pub(super) fn load_integer(dtype: DType, bytes: &[u8]) -> i64 {
    match dtype {
        DType::S64 => bytemuck::pod_read_unaligned(&bytes[..8]),
        _ => dtype.load(bytes) as i64,
    }
}

/// A scale or a zero point.
pub(super) enum Parameter {
    Fixed(f64),
    Tensor(Box<Envelope>),
}

impl Parameter {
    fn new<T: Copy + Into<f64>>(param: &Param<T>, inputs: &[Envelope]) -> Self {
        match param {
            Param::Fixed(value) => Self::Fixed((*value).into()),
            Param::Tensor(operand) => Self::Tensor(Box::new(elements(operand, inputs))),
        }
    }

    #[inline]
    pub(super) fn at(&self, index: &[usize]) -> Interval<f64> {
        match self {
            Self::Fixed(value) => Interval::exact(*value),
            Self::Tensor(envelope) => envelope.at(index, DType::load),
        }
    }

    pub(super) fn is_exact(&self) -> bool {
        !matches!(self, Self::Tensor(envelope) if !envelope.is_exact())
    }
}

/// How an operand stores real values.
pub(super) struct Encoding {
    pub dtype: DType,
    pub scale: Parameter,
    pub zero_point: Parameter,
    /// Whether stored values are the real ones.
    pub is_plain: bool,
}

impl Encoding {
    pub(super) fn new(operand: &Operand, inputs: &[Envelope]) -> Self {
        Self {
            dtype: operand.dtype(),
            scale: Parameter::new(operand.scale(), inputs),
            zero_point: Parameter::new(operand.zero_point(), inputs),
            is_plain: operand.fixed_quant() == Some(Quant::IDENTITY),
        }
    }
}

/// An operand with its elements.
pub(super) struct Reader {
    pub stored: Envelope,
    pub encoding: Encoding,
}

impl Reader {
    pub(super) fn new(operand: &Operand, inputs: &[Envelope]) -> Self {
        Self { stored: elements(operand, inputs), encoding: Encoding::new(operand, inputs) }
    }

    pub(super) fn dims(&self) -> &[usize] {
        self.stored.center().dims()
    }

    /// The stored value less its zero point.
    #[inline]
    pub(super) fn steps(&self, index: &[usize]) -> Interval<f64> {
        let (stored, zero) = (self.stored.at(index, DType::load), self.encoding.zero_point.at(index));
        Interval {
            low: stored.low - zero.high,
            center: stored.center - zero.center,
            high: stored.high - zero.low,
        }
    }
}

fn elements(operand: &Operand, inputs: &[Envelope]) -> Envelope {
    match &operand.source {
        Source::Constant(tensor) => Envelope::exact(tensor),
        Source::Input(position) => inputs[*position].clone(),
    }
}
