//! The kernel templates, embedded in the crate.

macro_rules! embed {
    ($($name:literal,)+) => {
        &[$(($name, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/csrc/cuda/", $name))),)+]
    };
}

/// Each file under the name that `#include` finds it by.
pub(super) const SOURCES: &[(&str, &str)] = embed![
    "attention/attention.cu",
    "attention/squares.cuh",
    "attention/strip.cuh",
    "attention/tile.cuh",
    "concat.cu",
    "depthwise.cu",
    "elements.cuh",
    "epilogue.cuh",
    "float_product.cu",
    "fold.cuh",
    "functions.cuh",
    "gather.cu",
    "mma/factor.cuh",
    "mma/finish.cuh",
    "mma/instructions.cuh",
    "mma/loader.cuh",
    "mma/main_loop.cuh",
    "mma/mma.cu",
    "mma/params.cuh",
    "normalize.cu",
    "pointwise.cu",
    "pool.cu",
    "prelude.cuh",
    "range.cu",
    "range.cuh",
    "reduce.cu",
    "resample.cu",
    "softmax.cu",
    "source.cuh",
    "stem/convolver.cuh",
    "stem/filters.cuh",
    "stem/image.cuh",
    "stem/patch.cuh",
    "stem/results.cuh",
    "stem/stem.cu",
    "stem/stem_wgmma.cu",
    "stem/strip.cuh",
    "team.cuh",
    "walk.cuh",
    "wgmma/block.cuh",
    "wgmma/loaders.cuh",
    "wgmma/main_loop.cuh",
    "wgmma/ptx.cuh",
    "wgmma/results.cuh",
    "wgmma/ring.cuh",
    "wgmma/schedule.cuh",
    "wgmma/wgmma.cu",
];
