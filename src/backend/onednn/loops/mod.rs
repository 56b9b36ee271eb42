//! Our own vectorised, threaded loops on the processor, for what oneDNN has no exact and fast primitive for.

mod cached_attention;
mod code;
mod correction;
mod fold;
mod frame;
#[cfg(target_arch = "x86_64")]
pub(super) mod int16;
mod lane;
mod lookup;
mod math;
mod norm;
mod ordered;
mod pointwise;
#[cfg(target_arch = "x86_64")]
pub(super) mod quantize;
mod range;
mod row_quantization;
mod scan;
#[cfg(target_arch = "x86_64")]
pub(super) mod sgemm;
mod simd;
mod softmax;
mod strided;
mod table;
pub(super) mod weight_only;

pub(super) use cached_attention::CachedAttention;
pub(super) use correction::{Correction, Excess, pair_excess};
pub(super) use fold::{Fold, TapList, Taps};
pub(super) use frame::{Frame, Loop};
pub(super) use lookup::Lookup;
pub(super) use norm::Norm;
pub(super) use ordered::{CumSum, Scatter, TopK};
pub(super) use pointwise::Pointwise;
pub(super) use range::Range;
pub(super) use row_quantization::RowQuantization;
pub(super) use scan::{MAX_MAGNITUDE, Scan, largest_magnitude};
pub(super) use simd::{has_avx2, has_fma};
pub(super) use softmax::Softmax;
pub(super) use table::{ByteMap, Table};
