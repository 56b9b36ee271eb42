//! Running a primitive on tensors whose addresses oneDNN cannot take.
//!
//! oneDNN's GPU kernels need pointers that are multiples of [`POINTER_ALIGNMENT`], but a slice, a part of a
//! concatenation or a caller's view may start anywhere. Such a tensor is copied to the workspace before the primitive,
//! and back after it if it is written. Each copy is a reorder of bytes from the aligned address below the tensor, with
//! the remaining offset in its memory descriptor.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::api::{Engine, Implementation, Layout, POINTER_ALIGNMENT, onednn_sys as sys};
use super::call::{Argument, Binding, Call, lock};
use super::sycl::submit;
use crate::backend::Queue;
use crate::error::Result;

/// A tensor of a call that may be misaligned, and the place in the workspace for its copy.
pub(super) struct Staging {
    engine: Arc<Engine>,
    slot: usize,
    copy_slot: usize,
    bytes: usize,
    is_written: bool,
    /// The reorders compiled so far, by the offsets of their source and destination from aligned addresses.
    reorders: Mutex<HashMap<[usize; 2], Arc<Call>>>,
}

impl Staging {
    pub fn new(engine: &Arc<Engine>, [slot, copy_slot]: [usize; 2], bytes: usize, is_written: bool) -> Self {
        Self { engine: Arc::clone(engine), slot, copy_slot, bytes, is_written, reorders: Mutex::default() }
    }

    /// Compiles the copies for a tensor that is known to start `offset` bytes after an aligned address.
    pub fn compile_for(&self, offset: usize) -> Result<()> {
        let offset = offset % POINTER_ALIGNMENT;
        if offset != 0 {
            self.reorder([offset, 0])?;
            self.is_written.then(|| self.reorder([0, offset])).transpose()?;
        }
        Ok(())
    }

    /// The reorder from slot 0 to slot 1, each at its offset.
    fn reorder(&self, offsets: [usize; 2]) -> Result<Arc<Call>> {
        let (engine, mut reorders) = (&self.engine, lock(&self.reorders));
        if let Some(reorder) = reorders.get(&offsets) {
            return Ok(Arc::clone(reorder));
        }
        let [from, to] = offsets.map(|offset| Layout::bytes_at(engine, offset, self.bytes));
        let (from, to) = (from?, to?);
        let primitive = Implementation::packing(engine, engine.threads, &from, &to, false)?.compile()?;
        let arguments = vec![
            Argument { number: sys::DNNL_ARG_SRC_0, layout: from, binding: Binding::Slot(0) },
            Argument { number: sys::DNNL_ARG_DST_0, layout: to, binding: Binding::Slot(1) },
        ];
        let reorder = Call::new(primitive, arguments, 1)?;
        reorders.insert(offsets, Arc::clone(&reorder));
        Ok(reorder)
    }

    /// Queues a copy of the tensor's bytes from the first address to the second.
    ///
    /// # Safety
    /// As for [`submit`]. Both addresses have room for the tensor.
    unsafe fn copy(&self, queue: &dyn Queue, addresses: [usize; 2]) -> Result<()> {
        let offsets = addresses.map(|address| address % POINTER_ALIGNMENT);
        // SAFETY: the reorder touches only the bytes from each offset on.
        unsafe { submit(queue, self.reorder(offsets)?.lease(&|slot| addresses[slot] - offsets[slot])?) }
    }
}

/// Queues `call`, with an aligned copy in place of each of the `tensors` that is misaligned.
///
/// # Safety
/// As for [`submit`].
pub(super) unsafe fn launch(
    call: &Arc<Call>,
    tensors: &[Staging],
    queue: &dyn Queue,
    address_of: &dyn Fn(usize) -> usize,
) -> Result<()> {
    let misaligned =
        || tensors.iter().filter(|tensor| !address_of(tensor.slot).is_multiple_of(POINTER_ALIGNMENT));
    let staged =
        |slot| misaligned().find(|tensor| tensor.slot == slot).map_or(slot, |tensor| tensor.copy_slot);
    // SAFETY: the caller vouches for the tensors, and lowering reserved the room for each copy.
    unsafe {
        // A destination is copied in too, because it may be read, and the gaps between its elements must survive.
        for tensor in misaligned() {
            tensor.copy(queue, [tensor.slot, tensor.copy_slot].map(address_of))?;
        }
        submit(queue, call.lease(&|slot| address_of(staged(slot)))?)?;
        for tensor in misaligned().filter(|tensor| tensor.is_written) {
            tensor.copy(queue, [tensor.copy_slot, tensor.slot].map(address_of))?;
        }
    }
    Ok(())
}
