//! Trigonometric and hyperbolic functions, as chains of `sin`, `cos`, `atan`, `exp` and `tanh` in which no digits cancel.

use crate::op::Term::{Earlier, Previous, Scalar};
use crate::op::{Binary, PostOp, Term, Unary, step};

/// The value that a chain starts from.
const X: Term = Earlier(0);

const ONE_MINUS_X: PostOp = PostOp::Binary(Binary::Sub, [Scalar(1.0), X]);
const ONE_PLUS_X: PostOp = PostOp::Binary(Binary::Add, [Scalar(1.0), X]);

pub(super) fn tan() -> Vec<PostOp> {
    vec![Unary::Cos.into(), PostOp::Unary(Unary::Sin, X), step(Binary::Div, Earlier(1))]
}

/// `atan(x / sqrt((1 - x) * (1 + x)))`.
pub(super) fn asin() -> Vec<PostOp> {
    let quotient = PostOp::Binary(Binary::Div, [X, Previous]);
    vec![
        ONE_MINUS_X,
        ONE_PLUS_X,
        step(Binary::Mul, Earlier(1)),
        Unary::Sqrt.into(),
        quotient,
        Unary::Atan.into(),
    ]
}

/// `2 * atan(sqrt((1 - x) / (1 + x)))`.
pub(super) fn acos() -> Vec<PostOp> {
    let quotient = step(Binary::Div, Earlier(1));
    vec![ONE_PLUS_X, ONE_MINUS_X, quotient, Unary::Sqrt.into(), Unary::Atan.into(), step(Binary::Mul, 2.0)]
}

/// `h / 2 * h + 1 / (2 * h * h)` with `h = exp(|x| / 2)`, which overflows no sooner than the result does.
pub(super) fn cosh() -> Vec<PostOp> {
    vec![
        Unary::Abs.into(),
        step(Binary::Mul, 0.5),
        Unary::Exp.into(),
        step(Binary::Div, 2.0),
        step(Binary::Mul, Earlier(3)),
        PostOp::Binary(Binary::Div, [Scalar(0.25), Previous]),
        step(Binary::Add, Earlier(5)),
    ]
}

/// `tanh(x) * cosh(x)`.
pub(super) fn sinh() -> Vec<PostOp> {
    let cosh = cosh();
    let rest = vec![PostOp::Unary(Unary::Tanh, X), step(Binary::Mul, Earlier(cosh.len()))];
    [cosh, rest].concat()
}
