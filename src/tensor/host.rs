use std::fmt;
use std::sync::Arc;

use super::memo::{Identity, next_revision};
use super::{DType, Element, TensorDesc};
use crate::error::{Result, ensure, error};

/// The unit of allocation, which aligns the data to 16 bytes.
type Block = u128;

/// A tensor in host memory. Clones share their data until one is written.
#[derive(Clone)]
pub struct Tensor {
    desc: TensorDesc,
    /// Caches `desc.span_bytes()`, which [`bytes`](Self::bytes) would otherwise recompute in loops over elements.
    span_bytes: usize,
    blocks: Arc<Vec<Block>>,
    revision: u64,
}

impl Tensor {
    /// A row-major tensor with a copy of `elements`.
    pub fn new<T: Element>(dims: &[usize], elements: &[T]) -> Result<Self> {
        let desc = TensorDesc::new(T::DTYPE, dims)?;
        ensure!(elements.len() == desc.len(), "{desc} has {} elements, not {}", desc.len(), elements.len());
        Self::from_bytes(desc, bytemuck::cast_slice(elements))
    }

    /// A tensor with a copy of `bytes`, which are laid out as `desc` says.
    pub fn from_bytes(desc: TensorDesc, bytes: &[u8]) -> Result<Self> {
        ensure!(
            bytes.len() == desc.span_bytes(),
            "{desc} has {} bytes, not {}",
            desc.span_bytes(),
            bytes.len()
        );
        let mut tensor = Self::zeros(desc)?;
        tensor.bytes_mut().copy_from_slice(bytes);
        Ok(tensor)
    }

    /// A tensor of zero bytes.
    pub fn zeros(desc: TensorDesc) -> Result<Self> {
        let blocks = bytemuck::try_zeroed_vec(desc.span_bytes().div_ceil(size_of::<Block>()))
            .map_err(|()| error!(OutOfMemory, "no host memory for {desc}"))?;
        Ok(Self { desc, span_bytes: desc.span_bytes(), blocks: Arc::new(blocks), revision: next_revision() })
    }

    /// A tensor of the elements nearest to `values`, which come in logical order.
    pub fn from_values(desc: TensorDesc, values: impl IntoIterator<Item = f64>) -> Result<Self> {
        let mut tensor = Self::zeros(desc)?;
        let (bytes, mut values) = (tensor.bytes_mut(), values.into_iter());
        for offset in desc.offsets() {
            let value = values.next().ok_or_else(|| error!(Invalid, "too few values for {desc}"))?;
            desc.dtype().store(value, &mut bytes[offset * desc.dtype().size()..]);
        }
        Ok(tensor)
    }

    /// The type, shape and layout.
    pub fn desc(&self) -> &TensorDesc {
        &self.desc
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.desc.dtype()
    }

    /// The length of each axis.
    pub fn dims(&self) -> &[usize] {
        self.desc.dims()
    }

    /// The memory, from the first element to the last.
    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.blocks)[..self.span_bytes]
    }

    /// The memory, for writing.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.renew_identity();
        let blocks: &mut Vec<Block> = Arc::make_mut(&mut self.blocks);
        &mut bytemuck::cast_slice_mut(blocks)[..self.span_bytes]
    }

    /// A cache key for its contents. Clones have the same one until either is written.
    pub(crate) fn identity(&self) -> Identity {
        Identity(self.revision, self.desc)
    }

    /// Gives it a new [`identity`](Self::identity), so that caches no longer treat it as its clones.
    pub(crate) fn renew_identity(&mut self) {
        self.revision = next_revision();
    }

    /// The elements in logical order, whatever the layout.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let stored = if self.dtype() == DType::Bool { DType::U8 } else { self.dtype() };
        ensure!(stored == T::DTYPE, "the tensor holds {}, not {}", self.dtype(), T::DTYPE);
        let elements: &[T] = bytemuck::cast_slice(self.bytes());
        Ok(self.desc.offsets().map(|offset| elements[offset]).collect())
    }

    /// The stored values in logical order, whatever the type and layout.
    pub fn values(&self) -> impl ExactSizeIterator<Item = f64> {
        let (dtype, bytes) = (self.dtype(), self.bytes());
        self.desc.offsets().map(move |offset| dtype.load(&bytes[offset * dtype.size()..]))
    }

    /// All of [`values`](Self::values), and much faster for the usual scales and zero points.
    pub(crate) fn to_values(&self) -> Vec<f64> {
        fn widened<T: bytemuck::Pod + Into<f64>>(bytes: &[u8]) -> Vec<f64> {
            bytemuck::cast_slice::<u8, T>(bytes).iter().map(|&value| value.into()).collect()
        }
        match self.desc.is_row_major().then_some(self.dtype()) {
            Some(DType::F32) => widened::<f32>(self.bytes()),
            Some(DType::S32) => widened::<i32>(self.bytes()),
            Some(DType::S8) => widened::<i8>(self.bytes()),
            Some(DType::U8) => widened::<u8>(self.bytes()),
            _ => self.values().collect(),
        }
    }

    /// The same memory read as `desc`: a transpose, a broadcast or a reshape that needs no copy.
    pub fn viewed_as(&self, desc: TensorDesc) -> Result<Self> {
        ensure!(desc.span_bytes() <= self.desc.span_bytes(), "{desc} does not fit in {}", self.desc);
        Ok(Self { desc, span_bytes: desc.span_bytes(), ..self.clone() })
    }

    /// The same elements, laid out as `desc`.
    pub fn to_layout(&self, desc: TensorDesc) -> Result<Self> {
        if self.desc.same_layout(&desc) {
            return self.viewed_as(desc);
        }
        ensure!(
            desc.dtype() == self.dtype() && desc.dims() == self.dims(),
            "{} cannot be laid out as {desc}",
            self.desc
        );
        let mut moved = Self::zeros(desc)?;
        match desc.dtype().size() {
            1 => self.copy_elements::<u8>(&mut moved),
            2 => self.copy_elements::<u16>(&mut moved),
            4 => self.copy_elements::<u32>(&mut moved),
            _ => self.copy_elements::<u64>(&mut moved),
        }
        Ok(moved)
    }

    /// The same elements, with the last axis the fastest.
    pub fn to_row_major(&self) -> Result<Self> {
        self.to_layout(TensorDesc::new(self.dtype(), self.dims())?)
    }

    fn copy_elements<T: bytemuck::Pod>(&self, other: &mut Self) {
        let offsets = self.desc.offsets().zip(other.desc.offsets());
        let from: &[T] = bytemuck::cast_slice(self.bytes());
        let to: &mut [T] = bytemuck::cast_slice_mut(other.bytes_mut());
        offsets.for_each(|(read, write)| to[write] = from[read]);
    }
}

/// Tensors are equal when their layouts and their bytes are.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        self.desc.same_layout(&other.desc)
            && (Arc::ptr_eq(&self.blocks, &other.blocks) || self.bytes() == other.bytes())
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 16;
        let more = if self.desc.len() > SHOWN { ".." } else { "" };
        write!(f, "{} {:?}{more}", self.desc, self.values().take(SHOWN).collect::<Vec<_>>())
    }
}
