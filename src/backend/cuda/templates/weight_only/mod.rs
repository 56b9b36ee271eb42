//! csrc/cuda/weight_only/: linear layers with float activations and weights of 4 or 8 bits.

mod format;
mod hopper;
mod job;
mod portable;

pub(super) use self::hopper::WeightOnlyWgmma;
pub(super) use self::portable::WeightOnly;
