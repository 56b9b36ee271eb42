//! Post-ops as text: steps joined by `+`, each a name, then its parameters, then its terms, joined by `:`.

use std::mem::discriminant;

use super::defaults::{RESULT_SCALE, RESULT_ZERO_POINT};
use super::shape::{Detail, number};
use crate::error::{Result, ensure, error};
use crate::op::{Binary, Gate, Operand, PostOp, Term, Ternary, Unary};
use crate::tensor::{DType, Quant, TensorDesc};

/// Each function with the parameters that it has when none are given.
const UNARY: [(&str, Unary); 26] = [
    ("relu", Unary::Relu),
    ("clip", Unary::Clip { low: -1.0, high: 1.0 }),
    ("leaky_relu", Unary::LeakyRelu { slope: 0.01 }),
    ("hardsigmoid", Unary::HardSigmoid { alpha: 1.0 / 6.0, beta: 0.5 }),
    ("hardswish", Unary::HardSwish),
    ("sigmoid", Unary::Sigmoid),
    ("tanh", Unary::Tanh),
    ("silu", Unary::Silu),
    ("gelu", Unary::Gelu),
    ("gelu_tanh", Unary::GeluTanh),
    ("linear", Unary::Linear { alpha: 1.0, beta: 0.0 }),
    ("requantize", Unary::Requantize(DType::S8, Quant::new(RESULT_SCALE, RESULT_ZERO_POINT))),
    ("narrow", Unary::Narrow(DType::BF16)),
    ("neg", Unary::Neg),
    ("abs", Unary::Abs),
    ("exp", Unary::Exp),
    ("log", Unary::Log),
    ("sqrt", Unary::Sqrt),
    ("erf", Unary::Erf),
    ("floor", Unary::Floor),
    ("ceil", Unary::Ceil),
    ("round", Unary::Round),
    ("trunc", Unary::Trunc),
    ("sin", Unary::Sin),
    ("cos", Unary::Cos),
    ("atan", Unary::Atan),
];

const BINARY: [(&str, Binary); 21] = [
    ("add", Binary::Add),
    ("sub", Binary::Sub),
    ("mul", Binary::Mul),
    ("div", Binary::Div),
    ("min", Binary::Min),
    ("max", Binary::Max),
    ("pow", Binary::Pow),
    ("remainder", Binary::Remainder),
    ("floor_divide", Binary::FloorDivide),
    ("fmod", Binary::Fmod),
    ("eq", Binary::Eq),
    ("ne", Binary::Ne),
    ("gt", Binary::Gt),
    ("lt", Binary::Lt),
    ("ge", Binary::Ge),
    ("le", Binary::Le),
    ("and", Binary::And),
    ("or", Binary::Or),
    ("bitwise_and", Binary::BitAnd),
    ("bitwise_or", Binary::BitOr),
    ("bitwise_xor", Binary::BitXor),
];

const TERNARY: [(&str, Ternary); 2] = [("where", Ternary::Where), ("lerp", Ternary::Lerp)];

const SUM: &str = "sum";

/// The suffix that turns an activation into a gate, as in `silu_and_mul`.
const GATE: &str = "_and_mul";

/// Other names for whole steps.
const ALIASES: [(&str, &str); 5] =
    [(SUM, "add:old"), ("relu6", "clip:0:6"), ("hardtanh", "clip"), ("minimum", "min"), ("maximum", "max")];

/// The name in `table` of the variant that `value` is.
pub(super) fn name_in<T>(table: &[(&'static str, T)], value: &T) -> &'static str {
    let entry = table.iter().find(|(_, listed)| discriminant(listed) == discriminant(value));
    entry.expect("every variant has a name").0
}

pub(super) fn named<T: Copy>(table: &[(&str, T)], name: &str) -> Option<T> {
    table.iter().find(|(listed, _)| *listed == name).map(|(_, value)| *value)
}

impl PostOp {
    /// The name in problem strings, plans and logs. Adding the destination's old value is `sum`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Binary(Binary::Add, [Term::Previous, Term::Destination(_)]) => SUM,
            Self::Unary(function, _) => name_in(&UNARY, function),
            Self::Binary(function, _) => name_in(&BINARY, function),
            Self::Ternary(function, _) => name_in(&TERNARY, function),
        }
    }

    /// The default terms. Terms that are written out replace the last of these.
    fn default_terms(&self) -> &'static [&'static str] {
        match self {
            Self::Unary(..) => &["x"],
            Self::Binary(..) => &["x", "arg"],
            Self::Ternary(Ternary::Where, _) => &["arg", "x", "arg"],
            Self::Ternary(Ternary::Lerp, _) => &["x", "arg", "arg"],
        }
    }
}

pub(super) fn print(gate: Option<&Gate>, post_ops: &[PostOp], detail: Detail) -> String {
    let mut steps = Vec::new();
    if let Some(&Gate { rounding, activation, .. }) = gate {
        steps.extend(rounding.map(|rounding| print_step(&rounding.into(), detail)));
        steps.push(print_step(&activation.into(), detail) + GATE);
    }
    steps.extend(post_ops.iter().map(|post_op| print_step(post_op, detail)));
    steps.join("+")
}

fn print_step(post_op: &PostOp, detail: Detail) -> String {
    let mut words = vec![post_op.name().to_owned()];
    match *post_op {
        _ if post_op.name() == SUM => return SUM.into(),
        PostOp::Unary(Unary::Requantize(dtype, quant), _) => {
            words.extend([dtype.to_string(), detail.float(quant.scale), detail.zero_point(quant.zero_point)]);
        }
        PostOp::Unary(Unary::Narrow(dtype), _) => words.push(dtype.to_string()),
        PostOp::Unary(mut function, _) => {
            words.extend(floats(&mut function).into_iter().map(|x| detail.float(*x)))
        }
        _ => {}
    }
    let terms = post_op.terms().iter().map(|term| match term {
        Term::Previous => "x".into(),
        Term::Earlier(steps) => format!("x{steps}"),
        Term::Scalar(value) => detail.float(*value),
        Term::Tensor(_) => "arg".into(),
        Term::Destination(_) => "old".into(),
    });
    words.extend(
        terms
            .zip(post_op.default_terms())
            .skip_while(|(term, default)| term == *default)
            .map(|(term, _)| term),
    );
    words.join(":")
}

fn floats(function: &mut Unary) -> Vec<&mut f32> {
    match function {
        Unary::Clip { low, high } => vec![low, high],
        Unary::LeakyRelu { slope } => vec![slope],
        Unary::HardSigmoid { alpha, beta } | Unary::Linear { alpha, beta } => vec![alpha, beta],
        _ => Vec::new(),
    }
}

/// Parses a chain. Its tensors, and the quantization of the destination's old value, are placeholders.
pub(crate) fn parse(text: &str) -> Result<Vec<PostOp>> {
    // A plus before a digit belongs to a number, such as C's 1e+09.
    let joins = text.match_indices('+').map(|(at, _)| at);
    let ends = joins.filter(|at| !text[at + 1..].starts_with(|next: char| next.is_ascii_digit()));
    let mut start = 0;
    let steps = ends.chain([text.len()]).map(|end| &text[std::mem::replace(&mut start, end + 1)..end]);
    steps.map(|step| parse_step(step).map_err(|error| error.context(format!("{step:?}")))).collect()
}

/// A gate's rounding and its activation.
pub(crate) type GateSteps = (Option<Unary>, Unary);

/// Parses a gate's steps, without the suffix that marks them in a chain.
pub(crate) fn parse_gate(text: &str) -> Result<GateSteps> {
    match parse(text)?[..] {
        [PostOp::Unary(activation, Term::Previous)] => Ok((None, activation)),
        [PostOp::Unary(rounding, Term::Previous), PostOp::Unary(activation, Term::Previous)] => {
            Ok((Some(rounding), activation))
        }
        _ => Err(error!(Invalid, "a gate is one unary function, perhaps after a rounding")),
    }
}

/// The gate that a chain starts with, if it has one, and the steps after that.
pub(super) fn parse_gated(text: &str) -> Result<(Option<GateSteps>, Vec<PostOp>)> {
    let Some((start, rest)) = text.split_once(GATE) else { return Ok((None, parse(text)?)) };
    let gate = parse_gate(start)?;
    ensure!(rest.is_empty() || rest.starts_with('+'), "unexpected {rest:?} after {GATE}");
    Ok((Some(gate), rest.strip_prefix('+').map_or(Ok(Vec::new()), parse)?))
}

fn parse_step(text: &str) -> Result<PostOp> {
    let mut words = text.split(':');
    let name = words.next().unwrap_or_default();
    if let Some(meaning) = named(&ALIASES, name) {
        ensure!(name != SUM || text == SUM, "it takes no terms");
        return parse_step(&text.replacen(name, meaning, 1));
    }
    let mut post_op = if let Some(mut function) = named(&UNARY, name) {
        if text != name {
            parse_parameters(&mut function, &mut words)?;
        }
        function.into()
    } else if let Some(function) = named(&BINARY, name) {
        PostOp::Binary(function, [const { Term::Previous }; 2])
    } else if let Some(function) = named(&TERNARY, name) {
        PostOp::Ternary(function, [const { Term::Previous }; 3])
    } else {
        let names =
            [&UNARY.map(|f| f.0)[..], &BINARY.map(|f| f.0), &TERNARY.map(|f| f.0), &ALIASES.map(|f| f.0)];
        return Err(error!(Invalid, "unknown function; there are {}", names.concat().join(", ")));
    };
    let (given, default): (Vec<_>, _) = (words.collect(), post_op.default_terms());
    ensure!(given.len() <= default.len(), "it takes {} term(s), not {}", default.len(), given.len());
    for (term, word) in
        post_op.terms_mut().iter_mut().zip(default[..default.len() - given.len()].iter().chain(&given))
    {
        *term = parse_term(word)?;
    }
    Ok(post_op)
}

fn parse_parameters<'a>(function: &mut Unary, words: &mut impl Iterator<Item = &'a str>) -> Result<()> {
    let mut next = || words.next().ok_or_else(|| error!(Invalid, "a parameter is missing"));
    match function {
        Unary::Requantize(dtype, quant) => {
            (*dtype, *quant) = (next()?.parse()?, Quant::new(number(next()?)?, number(next()?)?));
        }
        Unary::Narrow(dtype) => *dtype = next()?.parse()?,
        _ => {
            for parameter in floats(function) {
                *parameter = number(next()?)?;
            }
        }
    }
    Ok(())
}

fn parse_term(word: &str) -> Result<Term> {
    Ok(match (word, word.strip_prefix('x')) {
        ("x", _) => Term::Previous,
        ("arg", _) => Operand::new(TensorDesc::new(DType::F32, &[])?).into(),
        ("old", _) => Term::Destination(Quant::IDENTITY),
        (_, Some(steps)) => Term::Earlier(number(steps)?),
        _ => Term::Scalar(number(word)?),
    })
}
