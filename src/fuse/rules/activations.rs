//! Recognizes silu, hardswish and gelu where a chain computes them from simpler functions.
//!
//! Exporters order and group the arithmetic in many ways, so the steps are evaluated symbolically and the results
//! compared. A rounding between the steps has no symbolic form, so such a chain is left as it is.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::inspect::{computation, problem};
use crate::fuse::{Miss, Pattern, Rule};
use crate::graph::Patch;
use crate::op::{Binary, PostOp, Term, Unary};

/// No exporter takes more steps than this for one activation.
const MAX_STEPS: usize = 12;

/// The coefficients of 1, x, x^2 and x^3.
type Polynomial = [f64; 4];

const ZERO: Polynomial = [0.0; 4];
const X: Polynomial = times_x(1.0);
const TANH_SLOPE: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;

const fn times_x(factor: f64) -> Polynomial {
    [0.0, factor, 0.0, 0.0]
}

/// `plain(x) + gated(x) * function(argument(x))`.
#[derive(Clone, Copy)]
struct Form {
    plain: Polynomial,
    gated: Polynomial,
    gate: Option<(Unary, Polynomial)>,
}

const ACTIVATIONS: [(Unary, Form); 5] = [
    (Unary::Silu, Form::new(ZERO, X, Unary::Sigmoid, X)),
    (Unary::HardSwish, Form::new(ZERO, X, Unary::HardSigmoid { alpha: 1.0 / 6.0, beta: 0.5 }, X)),
    (
        Unary::HardSwish,
        Form::new(ZERO, times_x(1.0 / 6.0), Unary::Clip { low: 0.0, high: 6.0 }, [3.0, 1.0, 0.0, 0.0]),
    ),
    (Unary::Gelu, Form::new(times_x(0.5), times_x(0.5), Unary::Erf, times_x(FRAC_1_SQRT_2))),
    (
        Unary::GeluTanh,
        Form::new(times_x(0.5), times_x(0.5), Unary::Tanh, [0.0, TANH_SLOPE, 0.0, TANH_SLOPE * 0.044715]),
    ),
];

pub(super) fn name_activation() -> Rule {
    let has_step =
        |test: fn(&PostOp) -> bool| Pattern::problem(move |problem| problem.post_ops().iter().any(test));
    let has_gate = has_step(|step| matches!(step, PostOp::Unary(function, _) if is_gate(*function)));
    let multiplies = has_step(|step| matches!(step, PostOp::Binary(Binary::Mul, _)));
    Rule::new("name-activation", [multiplies.and(has_gate)], |[node]| {
        let chain = problem(node)?.post_ops();
        let (step, activation) =
            (0..chain.len()).find_map(|x| activation_of(chain, x)).ok_or(Miss::Unrelated)?;
        let mut computation = computation(node)?;
        computation.post_ops[step] = activation;
        computation.post_ops = without_dead_steps(computation.post_ops);
        Ok(Patch::recompute(node, computation)?)
    })
}

fn is_gate(function: Unary) -> bool {
    ACTIVATIONS.iter().any(|(_, form)| form.gate.is_some_and(|(gate, _)| gate == function))
}

/// Finds the first step whose value is a known activation of the value after `x` steps, and returns both.
fn activation_of(chain: &[PostOp], x: usize) -> Option<(usize, PostOp)> {
    let mut forms = vec![Some(Form::polynomial(X))];
    for (step, post_op) in chain.iter().enumerate().skip(x).take(MAX_STEPS) {
        let form = Form::of(post_op, |term| match *term {
            Term::Scalar(value) => Some(Form::number(value.into())),
            _ => forms[steps_before(term, step)?.checked_sub(x)?],
        });
        if let Some((function, _)) =
            ACTIVATIONS.iter().find(|(_, known)| form.is_some_and(|form| form.is(known)))
        {
            return Some((step, PostOp::Unary(*function, Term::Earlier(x))));
        }
        forms.push(form);
    }
    None
}

/// How many steps precede the value that a term of `step` reads, if that is a value of the chain.
fn steps_before(term: &Term, step: usize) -> Option<usize> {
    match *term {
        Term::Previous => Some(step),
        Term::Earlier(steps) => Some(steps),
        _ => None,
    }
}

fn without_dead_steps(chain: Vec<PostOp>) -> Vec<PostOp> {
    let mut is_needed = vec![false; chain.len() + 1];
    is_needed[chain.len()] = true;
    for (step, post_op) in chain.iter().enumerate().rev() {
        for read in post_op.terms().iter().filter_map(|term| steps_before(term, step)) {
            is_needed[read] |= is_needed[step + 1];
        }
    }
    let (mut kept, mut renumbered) = (Vec::new(), vec![0]);
    for (step, mut post_op) in chain.into_iter().enumerate() {
        for term in post_op.terms_mut() {
            if let Some(steps) = steps_before(term, step) {
                *term = Term::Earlier(renumbered[steps]);
            }
        }
        kept.extend(is_needed[step + 1].then_some(post_op));
        renumbered.push(kept.len());
    }
    kept
}

impl Form {
    const fn new(plain: Polynomial, gated: Polynomial, function: Unary, argument: Polynomial) -> Self {
        Self { plain, gated, gate: Some((function, argument)) }
    }

    fn polynomial(plain: Polynomial) -> Self {
        Self { plain, gated: ZERO, gate: None }
    }

    fn number(value: f64) -> Self {
        Self::polynomial([value, 0.0, 0.0, 0.0])
    }

    /// The form of a step, given those of its terms.
    fn of(post_op: &PostOp, form: impl Fn(&Term) -> Option<Self>) -> Option<Self> {
        match post_op {
            PostOp::Unary(Unary::Linear { alpha, beta }, x) => {
                form(x)?.times(Self::number((*alpha).into()))?.plus(Self::number((*beta).into()))
            }
            PostOp::Unary(function, x) if is_gate(*function) => {
                let argument = form(x).filter(|argument| argument.gate.is_none())?;
                Some(Self::new(ZERO, Self::number(1.0).plain, *function, argument.plain))
            }
            PostOp::Binary(Binary::Add, [a, b]) => form(a)?.plus(form(b)?),
            PostOp::Binary(Binary::Mul, [a, b]) => form(a)?.times(form(b)?),
            PostOp::Binary(Binary::Div, [a, Term::Scalar(b)]) => {
                form(a)?.times(Self::number(1.0 / f64::from(*b)))
            }
            PostOp::Binary(Binary::Pow, [a, Term::Scalar(3.0)]) => form(a)?.times(form(a)?)?.times(form(a)?),
            _ => None,
        }
    }

    fn plus(self, other: Self) -> Option<Self> {
        let sum = |a: Polynomial, b: Polynomial| std::array::from_fn(|power| a[power] + b[power]);
        let (plain, gated) = (sum(self.plain, other.plain), sum(self.gated, other.gated));
        // No activation has terms that cancel, and a model that has them may rely on their rounding.
        let cancels = self.plain.iter().zip(other.plain).any(|(a, b)| a * b < 0.0);
        (!cancels && (self.gate.is_none() || other.gate.is_none())).then_some(Self {
            plain,
            gated,
            gate: self.gate.or(other.gate),
        })
    }

    fn times(self, other: Self) -> Option<Self> {
        let (form, factor) = match (self.gate, other.gate) {
            (_, None) => (self, other.plain),
            (None, _) => (other, self.plain),
            _ => return None,
        };
        Some(Self { plain: product(form.plain, factor)?, gated: product(form.gated, factor)?, ..form })
    }

    /// Whether the two differ by no more than the rounding of their constants to `f32`.
    fn is(&self, other: &Self) -> bool {
        let close = |a: Polynomial, b: Polynomial| {
            a.iter().zip(b).all(|(a, b)| (a - b).abs() <= f64::from(f32::EPSILON) * b.abs())
        };
        let same_gate = self.gate.zip(other.gate).is_some_and(|(a, b)| a.0 == b.0 && close(a.1, b.1));
        same_gate && close(self.plain, other.plain) && close(self.gated, other.gated)
    }
}

/// `None` past the third power, or if a coefficient is so large or small that the steps could overflow or underflow.
fn product(a: Polynomial, b: Polynomial) -> Option<Polynomial> {
    let mut product = ZERO;
    for (i, j) in (0..4).flat_map(|i| (0..4).map(move |j| (i, j))).filter(|&(i, j)| a[i] * b[j] != 0.0) {
        *product.get_mut(i + j)? += a[i] * b[j];
    }
    product.iter().all(|each| *each == 0.0 || (1e-4..1e4).contains(&each.abs())).then_some(product)
}
