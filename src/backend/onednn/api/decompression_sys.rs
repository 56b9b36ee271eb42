//! The functions and constants of weight decompression. The generated bindings are those of oneDNN 3.2, which lacks them.

use std::ffi::c_int;

use super::onednn_sys as sys;
use crate::tensor::DType;

/// The oldest version whose decompression has been tested.
pub(super) const FIRST_VERSION: (c_int, c_int) = (3, 11);

pub(super) const STRICT_MATH: c_int = 0;
const DNNL_S4: sys::dnnl_data_type_t = 11;
const DNNL_U4: sys::dnnl_data_type_t = 12;

/// The 4-bit type of the weights that are packed two to a byte of this type.
pub(super) fn nibble_type(byte: DType) -> sys::dnnl_data_type_t {
    if byte == DType::S8 { DNNL_S4 } else { DNNL_U4 }
}

/// Its arguments are the attributes, the argument's number, a mask, the rank and shape of a group, and a type.
pub(super) type SetGrouped = unsafe extern "C" fn(
    sys::dnnl_primitive_attr_t,
    c_int,
    c_int,
    c_int,
    *const sys::dnnl_dim_t,
    sys::dnnl_data_type_t,
) -> sys::dnnl_status_t;

pub(super) struct Functions {
    pub set_fpmath_mode: unsafe extern "C" fn(sys::dnnl_primitive_attr_t, c_int, c_int) -> sys::dnnl_status_t,
    pub set_scales: SetGrouped,
    pub set_zero_points: SetGrouped,
}

impl Functions {
    /// # Safety
    /// The library is oneDNN 3.x, and is never unloaded.
    pub(super) unsafe fn of(library: &libloading::Library) -> Option<Self> {
        // SAFETY: the signatures are those of oneDNN's header.
        unsafe {
            Some(Self {
                set_fpmath_mode: *library.get("dnnl_primitive_attr_set_fpmath_mode_v2").ok()?,
                set_scales: *library.get("dnnl_primitive_attr_set_scales").ok()?,
                set_zero_points: *library.get("dnnl_primitive_attr_set_zero_points").ok()?,
            })
        }
    }
}
