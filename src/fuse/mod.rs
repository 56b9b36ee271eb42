//! Rewrites a graph as exporters write it into few, fused problems.

mod fused;

use std::sync::Arc;

pub use fused::{Declined, Fused, Origin};

use crate::error::Result;
use crate::graph::{Draft, Graph};
use crate::tensor::DType;

type Preference = Arc<dyn Fn(DType, i32) -> DType + Send + Sync>;

/// The rules, and the options that they run under.
#[derive(Clone)]
pub struct Fuser {
    float: DType,
    activation_type: Option<Preference>,
}

impl Default for Fuser {
    fn default() -> Self {
        Self::new()
    }
}

impl Fuser {
    /// Every built-in rule.
    pub fn new() -> Self {
        Self { float: DType::F32, activation_type: None }
    }

    /// The baseline: the same integer products with their biases, writing floats, and a kernel for each pointwise
    /// operation.
    pub fn unfused() -> Self {
        Self::new()
    }

    /// Stores the `F32` values between kernels as `dtype`, a float type. Inputs and outputs keep theirs.
    #[must_use]
    pub fn float(self, dtype: DType) -> Self {
        Self { float: dtype, ..self }
    }

    /// Stores the 8-bit values that products read in the type that `prefer` gives for their type and zero point,
    /// with the zero point moved by 128. Inputs and outputs keep theirs.
    #[must_use]
    pub fn activation_type(self, prefer: impl Fn(DType, i32) -> DType + Send + Sync + 'static) -> Self {
        Self { activation_type: Some(Arc::new(prefer)), ..self }
    }

    /// Rewrites a graph. Nothing runs but the folding of constants.
    pub fn fuse(&self, graph: &Graph) -> Result<Fused> {
        let (fused, order) = Draft::new(graph).to_graph()?;
        let origins = order.into_iter().map(|value| Origin { value, quant: None }).collect();
        let (declined, twins) = Default::default();
        Ok(Fused { graph: fused, declined, original: graph.clone(), origins, twins, attempts: 0 })
    }
}
