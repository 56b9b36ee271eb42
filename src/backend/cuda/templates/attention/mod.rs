//! csrc/cuda/attention/: one kernel for every GPU and every type, a faster one for 16-bit floats on Hopper, and one
//! for a single token over a cache.

mod cached;
mod chains;
mod hopper;
mod mask_scan;
mod portable;
mod visibility;

pub(super) use self::cached::CachedAttention;
pub(super) use self::hopper::AttentionWgmma;
pub(super) use self::portable::{Attention, multiplies_bytes};
