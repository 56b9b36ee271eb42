//! Objects that concurrent calls borrow, one each.

use std::sync::{Mutex, PoisonError};

use crate::error::Result;

pub(crate) struct Pool<T>(Mutex<Vec<T>>);

impl<T> Pool<T> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    /// Lends `work` the object that was returned last, or else a new one.
    pub fn lend<R>(
        &self,
        make: impl FnOnce() -> Result<T>,
        work: impl FnOnce(&mut T) -> Result<R>,
    ) -> Result<R> {
        let idle = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let taken = idle().pop();
        let mut object = taken.map_or_else(make, Ok)?;
        let outcome = work(&mut object);
        idle().push(object);
        outcome
    }
}
