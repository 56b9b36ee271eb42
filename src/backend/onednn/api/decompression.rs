//! Weight decompression: a matmul of floats and integer weights, which later versions of oneDNN have.

use super::decompression_sys::{STRICT_MATH, SetGrouped};
use super::handle::Handle;
use super::library::Library;
use super::memory::{data_type, dims};
use super::onednn_sys as sys;
use crate::error::{Result, error};
use crate::tensor::DType;

/// How a matmul's `[K, N]` weights become floats. Its `f32` scales are row-major `[blocks, N]`.
#[derive(Clone, Copy)]
pub(in super::super) struct Decompression {
    /// The weights along K that share a scale, unless a whole column does.
    pub block: Option<usize>,
    /// The 8-bit type of the zero points, if they lie like the scales. One zero point for all is set as usual.
    pub zero_points: Option<DType>,
}

impl Decompression {
    pub(super) fn apply(
        self,
        library: &Library,
        attributes: &Handle<sys::dnnl_primitive_attr>,
    ) -> Result<()> {
        let functions = library.decompression.as_ref();
        let functions =
            functions.ok_or_else(|| error!(Unsupported, "this oneDNN has no weight decompression"))?;
        let (mask, rank) = if self.block.is_some() { (0b11, 2) } else { (0b10, 0) };
        let group = dims(&[self.block.unwrap_or(1), 1]);
        let set = |function: SetGrouped, dtype| {
            // SAFETY: the attributes are alive, and oneDNN copies the group's shape.
            unsafe { function(attributes.raw, sys::DNNL_ARG_WEIGHTS_0, mask, rank, group.as_ptr(), dtype) }
        };
        // SAFETY: the attributes are alive. The last argument makes the mode apply to integer weights.
        let status = unsafe { (functions.set_fpmath_mode)(attributes.raw, STRICT_MATH, 1) };
        library.check("dnnl_primitive_attr_set_fpmath_mode_v2", status)?;
        library.check("dnnl_primitive_attr_set_scales", set(functions.set_scales, sys::dnnl_f32))?;
        self.zero_points.map_or(Ok(()), |dtype| {
            let status = set(functions.set_zero_points, data_type(dtype)?);
            library.check("dnnl_primitive_attr_set_zero_points", status)
        })
    }
}
