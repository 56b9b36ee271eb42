//! What is computed from a constant, shared among the live programs of a device that need it.
//!
//! So a problem that differs from a prepared one only in its batch or its length does not read its weights again.

use std::any::Any;
use std::fmt::Debug;
use std::iter;

use super::Lowering;
use crate::backend::onednn::program::Derived;
use crate::error::Result;
use crate::op::Operand;
use crate::tensor::{Identity, Memo, TensorDesc};

/// By the constant, the view of it, and what was done to that.
pub(in super::super) type Derivations = Memo<(Identity, TensorDesc, Recipe), Derived>;

/// Everything that a value depends on, beside the stored elements that it is derived from.
#[derive(PartialEq, Eq, Hash)]
pub(in super::super) struct Recipe {
    text: String,
    bytes: Vec<u8>,
}

impl Recipe {
    pub fn new(description: impl Debug) -> Self {
        Self { text: format!("{description:?}"), bytes: Vec::new() }
    }

    /// Adds small constants by their contents, since each import of a model makes its scales anew.
    pub fn reading<'a>(mut self, constants: impl IntoIterator<Item = &'a Operand>) -> Self {
        let all = constants.into_iter().flat_map(|operand| iter::once(operand).chain(operand.params()));
        all.filter_map(Operand::as_constant).for_each(|tensor| self.bytes.extend(tensor.bytes()));
        self
    }
}

impl Lowering<'_> {
    /// What `make` gives for `origin`. If that is a constant, the value is kept for as long as the program is,
    /// though not the values that `make` needed on the way.
    pub(super) fn derived<T: Any + Clone + Send + Sync>(
        &mut self,
        origin: &Operand,
        recipe: Recipe,
        make: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let Some(tensor) = origin.as_constant() else { return make(self) };
        let (key, backend) = ((tensor.identity(), origin.desc, recipe), self.backend);
        let entry = backend.derivations.get_or_make(key, || Ok(Box::new(self.forgetting(make)?)))?;
        let value = entry.downcast_ref::<T>().expect("a recipe has one type of result").clone();
        self.program.derived.push(entry);
        Ok(value)
    }

    /// Keeps nothing of what `make` derives.
    pub(super) fn forgetting<T>(&mut self, make: impl FnOnce(&mut Self) -> T) -> T {
        let kept = self.program.derived.len();
        let outcome = make(self);
        self.program.derived.truncate(kept);
        outcome
    }
}
