//! Layers that are only a pointwise chain or a gate, and [`Layer`]'s methods for pointwise functions.

use super::layer::{Layer, sealed};
use crate::error::{Result, error};
use crate::op::{Binary, Gate, Op, Operand, PostOp, Problem, Term, Ternary, Unary};
use crate::tensor::DType;

/// Starts a chain of pointwise functions of `input`, which runs as one kernel. Its tensors broadcast by NumPy's rule.
///
/// ```
/// use qfuse::{DType, Device, DeviceKind, Tensor, elementwise};
///
/// // Is (column + row) / 2 more than 8?
/// let (column, row) = (Tensor::new(&[2, 1], &[1_f32, 9.0])?, Tensor::new(&[3], &[0_f32, 10.0, 20.0])?);
/// let problem = elementwise(*column.desc()).add(*row.desc()).div(2.0).gt(8.0).finish()?;
/// assert_eq!((problem.dst().dtype(), problem.dst().dims()), (DType::Bool, &[2, 3][..]));
///
/// let device = Device::new(DeviceKind::Reference)?;
/// let (kernel, mut result) = (device.prepare(&problem)?, Tensor::zeros(problem.dst().desc)?);
/// let inputs = [column.view(), row.view()];
/// kernel.run(&device.stream()?, &inputs, result.view_mut(), kernel.workspace()?.view_mut())?;
/// assert_eq!(result.to_vec::<u8>()?, [0, 0, 1, 0, 1, 1]);
/// # Ok::<(), qfuse::Error>(())
/// ```
pub fn elementwise(input: impl Into<Operand>) -> Layer<Elementwise> {
    Layer::new(Op::Pointwise { src: input.into() })
}

/// Starts `silu(input[.., :N]) * input[.., N:]`, for an input whose rows are `2N` long.
///
/// ```
/// use qfuse::{DType, Device, DeviceKind, Tensor, silu_and_mul};
///
/// let input = Tensor::new(&[1, 4], &[0_f32, 20.0, 7.0, -2.0])?;
/// let problem = silu_and_mul(*input.desc()).output_scale(0.5).output(DType::S8)?;
///
/// let device = Device::new(DeviceKind::Reference)?;
/// let (gate, mut result) = (device.prepare(&problem)?, Tensor::zeros(problem.dst().desc)?);
/// gate.run(&device.stream()?, &[input.view()], result.view_mut(), gate.workspace()?.view_mut())?;
/// assert_eq!(result.to_vec::<i8>()?, [0, -80]);
/// # Ok::<(), qfuse::Error>(())
/// ```
pub fn silu_and_mul(input: impl Into<Operand>) -> Layer<Gate> {
    elementwise(input).gate(Unary::Silu)
}

/// As [`silu_and_mul`], with [`Unary::Gelu`].
pub fn gelu_and_mul(input: impl Into<Operand>) -> Layer<Gate> {
    elementwise(input).gate(Unary::Gelu)
}

/// As [`silu_and_mul`], with [`Unary::GeluTanh`].
pub fn gelu_tanh_and_mul(input: impl Into<Operand>) -> Layer<Gate> {
    elementwise(input).gate(Unary::GeluTanh)
}

/// The kind of [`Layer`] that is only a chain.
#[derive(Clone, Debug)]
pub struct Elementwise(());

impl sealed::Start for Elementwise {}
impl sealed::Gateable for Elementwise {}

impl<Kind: sealed::Gateable> Layer<Kind> {
    /// Multiplies the `activation` of the first half of each row by the second half. It comes before any post-op.
    ///
    /// After [`qlinear`](super::qlinear), the weights hold the gate's columns and then the others. A device that
    /// runs both halves in one kernel never stores the `2N` columns. One [`Unary::Narrow`] or
    /// [`Unary::Requantize`] may come first, to round them as storing them would.
    ///
    /// ```
    /// use qfuse::op::Unary;
    /// use qfuse::{DType, Tensor, TensorDesc, qlinear};
    ///
    /// let (rows, weights) = (TensorDesc::new(DType::S8, &[16, 64])?, Tensor::new(&[64, 256], &[1_i8; 64 * 256])?);
    /// let problem = qlinear(rows, weights).weight_scale(0.01).gate(Unary::Silu).output_scale(0.1).output(DType::S8)?;
    /// assert_eq!(problem.dst().dims(), [16, 128]);
    /// # Ok::<(), qfuse::Error>(())
    /// ```
    pub fn gate(self, activation: Unary) -> Layer<Gate> {
        let (rounding, deferred_error) = match self.post_ops[..] {
            [] => (None, None),
            [PostOp::Unary(rounding @ (Unary::Narrow(_) | Unary::Requantize(..)), Term::Previous)] => {
                (Some(rounding), None)
            }
            [.., ref last] => (None, Some(error!(Invalid, "the gate must come before {}", last.name()))),
        };
        let mut gate = Layer::new(Op::Gate(Gate { op: Box::new(self.op), rounding, activation }));
        (gate.output, gate.deferred_error) = (self.output, deferred_error);
        gate
    }
}

macro_rules! binary_methods {
    ($($method:ident: $function:ident,)+) => {$(
        #[doc = concat!("Applies [`Binary::", stringify!($function), "`] to the value and `other`.")]
        pub fn $method(self, other: impl Into<Term>) -> Self {
            self.with(Binary::$function, other)
        }
    )+};
}

#[allow(
    clippy::should_implement_trait,
    reason = "a chain reads in order as calls, and would not as operators"
)]
impl<Kind: sealed::Start> Layer<Kind> {
    binary_methods! {
        add: Add, sub: Sub, mul: Mul, div: Div, remainder: Remainder, floor_divide: FloorDivide, pow: Pow,
        maximum: Max, minimum: Min, eq: Eq, ne: Ne, gt: Gt, lt: Lt, ge: Ge, le: Le, and: And, or: Or,
        bitwise_and: BitAnd, bitwise_or: BitOr, bitwise_xor: BitXor,
    }

    /// Moves the value towards `end` by the fraction `weight`.
    pub fn lerp(self, end: impl Into<Term>, weight: impl Into<Term>) -> Self {
        self.then(PostOp::Ternary(Ternary::Lerp, [Term::Previous, end.into(), weight.into()]))
    }

    /// Keeps the value where `condition` is true, and takes `other` elsewhere.
    pub fn keep_where(self, condition: impl Into<Term>, other: impl Into<Term>) -> Self {
        self.then(PostOp::Ternary(Ternary::Where, [condition.into(), Term::Previous, other.into()]))
    }

    /// Takes `yes` where the value is true, and `no` elsewhere.
    pub fn select(self, yes: impl Into<Term>, no: impl Into<Term>) -> Self {
        self.then(PostOp::Ternary(Ternary::Where, [Term::Previous, yes.into(), no.into()]))
    }

    /// As [`output`](Self::output), with the type that follows from the operands.
    ///
    /// A comparison or a logical function gives `Bool`. Any other step gives the widest type that it reads, where
    /// floats are wider than integers. Numbers and quantized tensors take the type of a float beside them, and
    /// where only floats will do and there is none, the type is `F32`.
    pub fn finish(self) -> Result<Problem> {
        let keeps_integers = matches!(self.op, Op::Pointwise { .. });
        let mut types =
            vec![own_type(self.op.operands()[0]).filter(|dtype| dtype.is_float() || keeps_integers)];
        for post_op in &self.post_ops {
            types.push(step_type(post_op, &types));
        }
        self.output(types[types.len() - 1].unwrap_or(DType::F32))
    }
}

/// The type that an operand contributes to promotion. A quantized one has none, and adopts that of a float.
fn own_type(operand: &Operand) -> Option<DType> {
    operand.quantization.is_none().then_some(operand.dtype())
}

/// The promoted type of a step's value, given the types of the values before it.
fn step_type(post_op: &PostOp, earlier: &[Option<DType>]) -> Option<DType> {
    let terms = match post_op {
        PostOp::Binary(function, _) if function.is_predicate() => return Some(DType::Bool),
        PostOp::Ternary(Ternary::Where, [_, choices @ ..]) => &choices[..],
        _ => post_op.terms(),
    };
    let types = terms.iter().filter_map(|term| match term {
        Term::Previous => earlier.last().copied(),
        Term::Earlier(steps) => earlier.get(*steps).copied(),
        _ => term.tensor().map(own_type),
    });
    let types: Vec<_> = types.collect();
    let widest = types.iter().flatten().copied().reduce(promoted)?;
    let holds_numbers = widest != DType::Bool || types.len() == terms.len();
    let stays_whole = post_op.works_on_integers() && holds_numbers && !types.contains(&None);
    (widest.is_float() || stays_whole).then_some(widest)
}

fn promoted(a: DType, b: DType) -> DType {
    let width = |dtype: DType| (dtype.is_float(), dtype != DType::Bool, dtype.size());
    match width(a).cmp(&width(b)) {
        std::cmp::Ordering::Less => b,
        std::cmp::Ordering::Equal if a != b && a.is_float() => DType::F32,
        std::cmp::Ordering::Equal if a != b => DType::S32,
        _ => a,
    }
}
