//! A decoder's cache of keys and values, which stays on the device.

use std::ffi::c_char;
use std::sync::Mutex;

use super::boundary::{create, destroy, lock, out, reference};
use super::session::qfuse_session;
use super::status::{guard, qfuse_status};
use super::tensor::qfuse_tensor;
use crate::error::ensure;
use crate::session::KvCache;
use crate::tensor::Tensor;

/// The keys and values of the tokens that a decoder has seen. Each conversation needs its own.
pub struct qfuse_kv_cache {
    state: Mutex<State>,
}

struct State {
    cache: KvCache,
    /// The last run's outputs, which the caller reads in place.
    outputs: Vec<Tensor>,
}

/// Makes an empty cache for `batch` sequences of up to `capacity` tokens each. It stands for each input
/// `past_key_values.X` of the session's model, and for the output `present.X`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_kv_cache_create(
    session: *const qfuse_session,
    batch: usize,
    capacity: usize,
    cache: *mut *mut qfuse_kv_cache,
) -> qfuse_status {
    create("cache", cache, || {
        let cache = reference("session", session)?.session.kv_cache(batch, capacity)?;
        Ok(qfuse_kv_cache { state: Mutex::new(State { cache, outputs: Vec::new() }) })
    })
}

/// Runs on host memory, with the past taken from `cache` and the present left there.
///
/// `inputs` are the model's other inputs, and `names` must not be null. `outputs` is filled with its other outputs, in
/// order. Their memory belongs to the cache, and lasts until its next run. After an error, such as that of a full
/// cache, the cache holds the tokens that it held before.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_session_run_cached(
    session: *const qfuse_session,
    cache: *const qfuse_kv_cache,
    names: *const *const c_char,
    inputs: *const qfuse_tensor,
    input_count: usize,
    outputs: *mut qfuse_tensor,
    output_count: usize,
) -> qfuse_status {
    guard(|| {
        let (handle, state) = (reference("session", session)?, &mut *lock(&reference("cache", cache)?.state));
        let expected = handle.session.cached_outputs()?.len();
        ensure!(output_count == expected, "{output_count} outputs were given for {expected}");
        ensure!(!names.is_null(), "names is null");
        let slots = (0..expected).map(|at| out("outputs", outputs.wrapping_add(at)));
        let slots = slots.collect::<Result<Vec<_>, _>>()?;
        let inputs = handle.named(names, inputs, input_count, |tensor| tensor.to_constant())?;
        let inputs = Vec::from_iter(inputs.iter().map(|(name, input)| (*name, input)));
        state.outputs = handle.session.run_cached(&mut state.cache, &inputs)?;
        for (slot, output) in slots.into_iter().zip(&mut state.outputs) {
            let data = output.bytes_mut().as_mut_ptr().cast();
            slot.write(qfuse_tensor { data, ..qfuse_tensor::describing(output.desc()) });
        }
        Ok(())
    })
}

/// Gives the number of tokens that it holds for each sequence, padding included.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_kv_cache_length(
    cache: *const qfuse_kv_cache,
    length: *mut usize,
) -> qfuse_status {
    guard(|| {
        out("length", length)?.write(lock(&reference("cache", cache)?.state).cache.len());
        Ok(())
    })
}

/// Forgets every token, and keeps the memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_kv_cache_clear(cache: *const qfuse_kv_cache) -> qfuse_status {
    guard(|| {
        lock(&reference("cache", cache)?.state).cache.clear();
        Ok(())
    })
}

/// Frees its memory, that of the last outputs included.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_kv_cache_destroy(cache: *mut qfuse_kv_cache) {
    destroy(cache);
}
