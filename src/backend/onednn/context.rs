//! What the programs of one device share: its engine, and the values that they derive from constants.
//!
//! Because of that sharing, a problem that differs from a prepared one only in its batch or its sequence length does
//! not read or pack its weights again.

use std::fmt::Debug;
use std::iter;
use std::sync::Arc;

use super::api::Engine;
use super::chunks::Lowered;
use super::program::Derived;
use crate::backend::Allocation;
use crate::op::{Operand, WeightsKey};
use crate::tensor::{Identity, Memo, TensorDesc};

pub(super) struct OneDnn {
    pub engine: Arc<Engine>,
    /// The key is a constant, the view of it that was read, and what was done to that.
    pub derivations: Memo<(Identity, TensorDesc, Recipe), Derived>,
    /// The memory of the weights that oneDNN decompresses, of their scales, and of their zero points if those vary.
    pub compressed_weights: Memo<WeightsKey, Vec<Arc<dyn Allocation>>>,
    /// The programs of the chunks that live kernels run.
    pub chunks: Memo<ChunkKey, Lowered>,
}

/// A cache key that tells most chunks apart, without keeping their constants alive.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct ChunkKey {
    pub constants: Vec<Identity>,
    pub tensors: Vec<TensorDesc>,
    pub template: &'static str,
    pub threads: usize,
}

/// Everything that a derived value depends on, beside the constant that it is derived from.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Recipe {
    text: String,
    bytes: Vec<u8>,
}

impl Recipe {
    pub fn new(description: impl Debug) -> Self {
        Self { text: format!("{description:?}"), bytes: Vec::new() }
    }

    /// Adds small constants, such as scales, by their contents, because each import of a model gives them new identities.
    pub fn reading<'a>(mut self, constants: impl IntoIterator<Item = &'a Operand>) -> Self {
        let all = constants.into_iter().flat_map(|operand| iter::once(operand).chain(operand.params()));
        all.filter_map(Operand::as_constant).for_each(|tensor| self.bytes.extend(tensor.bytes()));
        self
    }
}
