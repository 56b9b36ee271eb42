//! Lowers a problem to a program of primitives and loops.
//!
//! Values are [`Operand`]s whose `Source::Input` is a slot of the program. A value that depends only on constants
//! is computed at once, so one piece of code serves weights and scales whether they are known or come with each run.

mod attention;
#[cfg(target_arch = "x86_64")]
mod avx2;
mod centred;
mod chunks;
mod compute;
mod convolution;
mod decompression;
mod factors;
mod function;
mod gather;
#[cfg(target_arch = "x86_64")]
mod int16;
mod layer;
mod lookup;
mod lowering;
mod matmul;
mod norm;
mod ordered;
mod packing;
mod pointwise;
mod post_ops;
mod problem;
mod product;
mod range;
mod rows;
mod sequence;
mod series;
mod sums;
mod tables;
mod template;
mod values;
mod weight_only;

pub(super) use chunks::problem;
pub(super) use sequence::{sequence, sequence_template};
pub(super) use template::Template;
