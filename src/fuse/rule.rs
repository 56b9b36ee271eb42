use std::sync::Arc;

use super::Pattern;
use crate::error::Error;
use crate::graph::{NodeRef, Patch};

/// What a rule returns for the nodes that its pattern matched.
pub type Outcome = Result<Patch, Miss>;

/// Why a rule gave no patch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Miss {
    /// The rule does not apply to these nodes. Nothing is reported.
    Unrelated,
    /// A user would expect this fusion, and is told why it was not made.
    Declined(String),
}

impl Miss {
    /// Returns `Err(Unrelated)` unless the condition holds.
    pub fn unless(condition: bool) -> Result<(), Self> {
        if condition { Ok(()) } else { Err(Self::Unrelated) }
    }
}

/// If the rewritten problem is invalid, the rule declines with that error as its reason.
impl From<Error> for Miss {
    fn from(error: Error) -> Self {
        Self::Declined(error.to_string())
    }
}

type Rewrite = dyn Fn(&[NodeRef<'_>]) -> Outcome + Send + Sync;

/// A name, a pattern, and a function from the nodes that it matches to a patch.
///
/// ```
/// use qfuse::fuse::{Fuser, Pattern, Rule};
/// use qfuse::graph::Patch;
/// use qfuse::op::Unary;
///
/// let pattern = [Pattern::unary(Unary::Abs), Pattern::unary(Unary::Relu)];
/// let rule = Rule::new("relu-of-abs", pattern, |[abs, relu]| Ok(Patch::bypass(relu, abs)));
/// let fuser = Fuser::new().rule(rule);
/// ```
#[derive(Clone)]
pub struct Rule {
    pub(super) name: String,
    pub(super) pattern: Vec<Pattern>,
    pub(super) rewrite: Arc<Rewrite>,
    pub(super) is_quiet: bool,
}

impl Rule {
    /// `pattern` is a path in the direction of the data: each node is an input of the next, in any position.
    pub fn new<const N: usize>(
        name: impl Into<String>,
        pattern: [Pattern; N],
        rewrite: impl Fn([NodeRef<'_>; N]) -> Outcome + Send + Sync + 'static,
    ) -> Self {
        let rewrite = Arc::new(move |path: &[NodeRef<'_>]| rewrite(std::array::from_fn(|at| path[at])));
        Self { name: name.into(), pattern: pattern.into(), rewrite, is_quiet: false }
    }

    /// Hides the rule's reasons for declining from users. Use it for a rule that is expected to miss often.
    #[must_use]
    pub fn quiet(self) -> Self {
        Self { is_quiet: true, ..self }
    }
}
