//! Constants that kernels share, so that a model is on the device once however many plans there are of it.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use super::{DeviceMemory, Gpu};
use crate::error::Result;
use crate::tensor::{Identity, Memo, Tensor};

/// A tensor that moves to the device when the first kernel that reads it is loaded.
pub(in crate::backend::cuda) struct Constant(Mutex<Residence>);

enum Residence {
    Host(Tensor),
    Device(DeviceMemory),
}

impl Constant {
    pub fn new(tensor: Tensor) -> Self {
        Self(Mutex::new(Residence::Host(tensor)))
    }

    /// The one constant that this tensor and its clones share on a GPU.
    ///
    /// Templates build their small tables anew for each shape. Those are recognised by their bytes, so that a new shape
    /// allocates nothing.
    pub fn shared(gpu: &Gpu, tensor: Tensor) -> Result<Arc<Self>> {
        const MAX_TABLE_BYTES: usize = 64 << 10;
        static TABLES: Memo<(usize, Vec<u8>), Constant> = Memo::new();
        static SHARED: Memo<(usize, Identity), Constant> = Memo::new();
        match tensor.bytes().len() {
            ..=MAX_TABLE_BYTES => {
                TABLES.get_or_make((gpu.target.ordinal, tensor.bytes().to_vec()), || Ok(Self::new(tensor)))
            }
            _ => SHARED.get_or_make((gpu.target.ordinal, tensor.identity()), || Ok(Self::new(tensor))),
        }
    }

    pub fn address(&self, gpu: &'static Gpu) -> Result<usize> {
        let mut residence = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let memory = match &*residence {
            Residence::Device(memory) => return Ok(memory.address),
            Residence::Host(tensor) => DeviceMemory::copy_of(gpu, tensor.bytes())?,
        };
        let address = memory.address;
        *residence = Residence::Device(memory);
        Ok(address)
    }
}

/// Weights in the layout of a template.
pub(in crate::backend::cuda) struct Packed {
    pub weights: Constant,
    /// The initial value of each column's accumulator, if the packed layout does not include it.
    pub corrections: Vec<i32>,
    /// What multiplies each column's accumulator, if the packed layout does not include it.
    pub scales: Vec<f32>,
    /// Keeps alive the finding that the weights less their zero points fit in s8.
    pub _centring: Option<Arc<()>>,
}

impl Packed {
    pub fn new(weights: Tensor, corrections: Vec<i32>, scales: Vec<f32>) -> Self {
        Self { weights: Constant::new(weights), corrections, scales, _centring: None }
    }
}

impl fmt::Debug for Packed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Packed").finish_non_exhaustive()
    }
}
