//! A weak cache for data that is derived from constants, such as packed weights.

use std::hash::Hash;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex, PoisonError, Weak};

use rustc_hash::FxHashMap;

use super::TensorDesc;
use crate::error::Result;

/// A revision number and a layout. Tensors with equal identities have equal elements, so it is a cheap cache key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Identity(pub(super) u64, pub(super) TensorDesc);

/// A number that this process has never returned before, for memory that was just allocated or written.
pub(super) fn next_revision() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// A cache of weak references: an entry lives only as long as something else holds its value.
pub(crate) struct Memo<K, T>(LazyLock<Mutex<FxHashMap<K, Weak<T>>>>);

impl<K: Hash + Eq, T> Memo<K, T> {
    pub const fn new() -> Self {
        Self(LazyLock::new(Mutex::default))
    }

    /// Nothing is locked while `make` runs, so threads that race may each make their own.
    pub fn get_or_make(&self, key: K, make: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let entries = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = entries().get(&key).and_then(Weak::upgrade) {
            return Ok(known);
        }
        let (made, mut entries) = (Arc::new(make()?), entries());
        if entries.len() == entries.capacity() {
            entries.retain(|_, entry| entry.strong_count() > 0);
        }
        entries.insert(key, Arc::downgrade(&made));
        Ok(made)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::Tensor;

    #[test]
    fn a_value_is_shared_while_it_lives_and_its_source_is_unchanged() -> Result<()> {
        let memo = Memo::new();
        let numbered = |tensor: &Tensor, number: u8| memo.get_or_make(tensor.identity(), || Ok(number));
        let tensor = Tensor::new(&[2, 2], &[1_u8, 2, 3, 4])?;
        let first = numbered(&tensor, 1)?;
        assert_eq!(*numbered(&tensor.clone(), 2)?, 1);
        assert_eq!(*numbered(&tensor.viewed_as(tensor.desc().permuted(&[1, 0])?)?, 3)?, 3);
        let mut written = tensor.clone();
        written.bytes_mut()[0] = 9;
        assert_eq!(*numbered(&written, 4)?, 4);
        drop(first);
        assert_eq!(*numbered(&tensor, 5)?, 5);
        Ok(())
    }
}
