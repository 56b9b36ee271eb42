//! What a session keeps for one set of input shapes.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};

use super::request::Request;
use crate::graph::Graph;
use crate::plan::Executable;
use crate::tensor::Tensor;

pub(super) struct Binding {
    pub request: Request,
    /// The tensors that depend only on the shapes, such as positions. They are the executable's last inputs.
    pub derived: Vec<Tensor>,
    /// The kernels that the first run uses, and later ones until `specialized` is set.
    pub first: Arc<Executable>,
    /// The fused graph, if `first` has general kernels that faster ones can replace.
    pub graph: Option<Graph>,
    /// Those faster kernels, once they are compiled. If that fails, this is `first` again.
    pub specialized: OnceLock<Arc<Executable>>,
    pub runs: AtomicUsize,
}

impl Binding {
    pub fn new(request: &Request, derived: Vec<Tensor>, first: Executable, graph: Option<Graph>) -> Self {
        let (specialized, runs) = Default::default();
        Self { request: request.clone(), derived, first: Arc::new(first), graph, specialized, runs }
    }

    /// The fastest kernels that are ready.
    pub fn executable(&self) -> &Arc<Executable> {
        self.specialized.get().unwrap_or(&self.first)
    }
}
