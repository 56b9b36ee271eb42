//! The revision of each kernel template, which decides when stored tuning results go stale.

/// Raise a template's revision when a change may alter which of its configurations is the fastest. Comments and
/// renamings leave the machine code as it is, and need none. Revision 1 is the code of version 0.1.0.
pub(super) const REVISIONS: &[(&str, u32)] = &[
    ("attention", 2),
    ("attention_wgmma", 1),
    ("bilinear", 1),
    ("cached_attention", 1),
    ("concat", 1),
    ("cumsum", 1),
    ("depthwise", 1),
    ("float_depthwise", 1),
    ("float_product", 1),
    ("gather", 1),
    ("mma", 1),
    ("norm", 1),
    ("pointwise", 1),
    ("pool", 1),
    ("range", 1),
    ("reduce", 1),
    ("resample", 2),
    ("scatter", 1),
    ("softmax", 1),
    ("stem", 1),
    ("stem_wgmma", 1),
    ("strided_norm", 1),
    ("thin_product", 1),
    ("topk", 1),
    ("weight_only", 1),
    ("weight_only_wgmma", 1),
    ("wgmma", 1),
];
