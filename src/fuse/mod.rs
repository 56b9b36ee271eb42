//! Rewrites a graph as exporters write it into few, fused problems.
//!
//! A [`Rule`] is a name, a [`Pattern`] and a few lines that return a patch or a reason to decline. A [`Fuser`] runs
//! the rules, and returns the new graph with a map back to the old one. Fusion keeps a graph's meaning: every rounding
//! in the model is still made.

mod arithmetic;
mod check;
mod driver;
mod factors;
mod fused;
#[cfg(test)]
mod gpu_tests;
mod pattern;
mod precision;
mod retype;
mod rule;
mod rules;
mod weight_only;

use std::sync::Arc;

pub use arithmetic::MultiplyAdds;
pub use fused::{Declined, Fused, Origin};
pub use pattern::Pattern;
pub use rule::{Miss, Outcome, Rule};

use self::driver::Driver;
use crate::error::{Result, ensure};
use crate::graph::Graph;
use crate::tensor::DType;

type Preference = Arc<dyn Fn(DType, i32) -> DType + Send + Sync>;

/// The rules, and the options that they run under.
#[derive(Clone)]
pub struct Fuser {
    own_rules: Vec<Rule>,
    fuses_chains: bool,
    gathers_rows: bool,
    row_alignment: usize,
    verifies_each_rewrite: bool,
    float: DType,
    activation_type: Option<Preference>,
}

impl Default for Fuser {
    fn default() -> Self {
        Self::new()
    }
}

impl Fuser {
    /// A fuser with every built-in rule.
    pub fn new() -> Self {
        Self {
            own_rules: Vec::new(),
            fuses_chains: true,
            gathers_rows: true,
            row_alignment: 1,
            verifies_each_rewrite: false,
            float: DType::F32,
            activation_type: None,
        }
    }

    /// The baseline: the same integer products with their biases, writing floats, and a kernel for each pointwise
    /// operation.
    pub fn unfused() -> Self {
        Self { fuses_chains: false, ..Self::new() }
    }

    /// Adds a rule. It is tried before the built-in ones, first on the nodes as written and again as they change.
    #[must_use]
    pub fn rule(mut self, rule: Rule) -> Self {
        self.own_rules.push(rule);
        self
    }

    /// Verifies the whole graph after each rewrite, and not only the patch, to find a rule at fault.
    /// The time then grows with the square of the graph.
    #[must_use]
    pub fn verifying_each_rewrite(self) -> Self {
        Self { verifies_each_rewrite: true, ..self }
    }

    /// Stores the `F32` activations between kernels as `dtype`, a float type.
    ///
    /// Inputs and outputs keep their types. Unscaled integer sums, scales, masks, masked scores and squares on their
    /// way into a sum stay `F32`.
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

    /// Sets whether a permutation of rows may become a gather, which not every device runs by itself.
    pub(crate) fn gathering_rows(self, gathers_rows: bool) -> Self {
        Self { gathers_rows, ..self }
    }

    /// Sets the bytes to which the device's products want each row of their source aligned.
    pub(crate) fn aligning_rows(self, row_alignment: usize) -> Self {
        Self { row_alignment, ..self }
    }

    /// The unfused baseline, with this fuser's other options.
    pub(crate) fn without_chains(self) -> Self {
        Self { fuses_chains: false, ..self }
    }

    /// The float type and the names of the added rules, as part of a tuning cache's key.
    pub(crate) fn settings(&self) -> String {
        self.own_rules.iter().fold(self.float.to_string(), |text, rule| format!("{text}, {}", rule.name))
    }

    /// False for the unfused baseline.
    pub(crate) fn fuses_chains(&self) -> bool {
        self.fuses_chains
    }

    /// Whether the device runs qfuse's own GPU kernels rather than oneDNN's. Only those want their rows aligned.
    fn has_own_kernels(&self) -> bool {
        self.row_alignment > 1
    }

    /// Rewrites a graph. Nothing runs but the folding of constants.
    pub fn fuse(&self, graph: &Graph) -> Result<Fused> {
        ensure!(self.float.is_float(), "{} is not a float type", self.float);
        let graph = factors::expose_integers(&retype::widen_squares(graph)?)?;
        let graph = weight_only::keep_weights_quantized(&graph)?;
        let mut driver = Driver::new(&graph, self.verifies_each_rewrite);
        // Equal nodes merge before anything else changes them, so that the map back to the original stays exact.
        driver.run(&[rules::merge_equal()])?;
        // A quantize must meet its clip before it moves above a view.
        driver.run(&[rules::clip_above_quantize()])?;
        for stage in rules::stages(self.fuses_chains, self.gathers_rows, self.has_own_kernels()) {
            driver.run(&[self.own_rules.clone(), stage].concat())?;
        }
        if self.fuses_chains {
            driver
                .run(&[rules::merge_projections(), rules::merge_float_projections(self.has_own_kernels())])?;
            driver.run(&[
                rules::conv_of_whole(self.row_alignment),
                rules::patches_to_channels(self.row_alignment),
                rules::rounding_above_view(self.row_alignment),
            ])?;
        }
        let mut fused = driver.finish(graph)?;
        if let Some(prefer) = &self.activation_type {
            retype::shift_signs(&mut fused, &**prefer)?;
        }
        if self.float != DType::F32 {
            retype::narrow_floats(&mut fused, self.float)?;
        }
        Ok(fused)
    }
}
