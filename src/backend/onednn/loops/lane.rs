//! The two types that loops compute in, and the pointwise functions on blocks of them.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::math::{self, ROUNDER};
use super::walk::Walk;
use super::{BLOCK, Frame, vectorised};
use crate::op::{Binary, Ternary, Unary};
use crate::tensor::{DType, Quant};

/// What a loop computes in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in super::super) enum Arithmetic {
    /// `f32`. Integers are stored rounded and saturated.
    Real,
    /// `i64` that wraps, also when it is stored.
    Integer,
}

impl Arithmetic {
    /// The type that holds its values as they are.
    pub fn dtype(self) -> DType {
        match self {
            Self::Real => DType::F32,
            Self::Integer => DType::S64,
        }
    }
}

pub(super) trait Lane: Copy + Default + Send + Sync + 'static {
    fn number(value: f32) -> Self;
    fn flipped(self, bits: u32) -> Self;

    /// Reads at most [`BLOCK`] real values. `quant` is the identity unless the tensor has 8 bits.
    ///
    /// # Safety
    /// The frame has the tensor, and the tensor has these elements.
    unsafe fn load(from: &Walk, quant: Quant, frame: &Frame<'_>, start: usize, block: &mut [Self]);

    /// # Safety
    /// As for [`load`](Self::load), and no other thread uses these elements.
    unsafe fn store(to: &Walk, quant: Quant, frame: &Frame<'_>, start: usize, block: &[Self]);

    fn unary(function: Unary, x: &mut [Self]);
    fn binary(function: Binary, a: &mut [Self], b: &[Self]);
    fn ternary(function: Ternary, a: &mut [Self], b: &[Self], c: &[Self]);
}

/// Replaces each value with `function` of it and of the next of `others`.
#[inline(always)]
fn update<T: Lane, Other>(
    values: &mut [T],
    others: impl Iterator<Item = Other>,
    function: impl Fn(T, Other) -> T,
) {
    // Where the compiler sees that a value may stay as it is, it masks the store, which is very slow on AMD.
    let no_bits = std::hint::black_box(0);
    vectorised(
        #[inline(always)]
        move || {
            // As a local, its constants are known not to lie among the values.
            let function = function;
            for (value, other) in values.iter_mut().zip(others) {
                *value = function(*value, other).flipped(no_bits);
            }
        },
    );
}

#[inline(always)]
fn map<T: Lane>(x: &mut [T], function: impl Fn(T) -> T) {
    update(
        x,
        0..x.len(),
        #[inline(always)]
        move |x, _| function(x),
    );
}

#[inline(always)]
fn zip<T: Lane>(a: &mut [T], b: &[T], function: impl Fn(T, T) -> T) {
    update(a, b.iter().copied(), function);
}

#[inline(always)]
fn zip_three<T: Lane>(a: &mut [T], b: &[T], c: &[T], function: impl Fn(T, T, T) -> T) {
    update(a, b.iter().zip(c), move |a, (b, c)| function(a, *b, *c));
}

/// A function this long is otherwise called for each element.
macro_rules! map_inlined {
    ($x:expr, $function:path) => {
        map(
            $x,
            #[inline(always)]
            |x| $function(x),
        )
    };
    ($a:expr, $b:expr, $function:path) => {
        zip(
            $a,
            $b,
            #[inline(always)]
            |a, b| $function(a, b),
        )
    };
}

/// Gives each listed variant a copy of `$body` in which `$known` is that variant, so that its `apply` inlines to a
/// few vector instructions. The other variants share one copy, which may be scalar.
macro_rules! specialise {
    ($function:ident: $kind:ident [$($variant:ident $({ $($field:ident),+ })?),+], |$known:ident| $body:expr) => {
        match $function {
            $($kind::$variant $({ $($field),+ })? => {
                let $known = move || $kind::$variant $({ $($field),+ })?;
                $body
            })+
            _ => {
                let $known = move || $function;
                $body
            }
        }
    };
}

/// [`Quant::quantize`] less its zero point, before the rounding.
#[inline(always)]
fn steps(quant: Quant, dtype: DType) -> impl Fn(f32) -> f32 + Copy {
    let range = dtype.range().expect("only integers are quantized to");
    let [low, high] = [range.start(), range.end()].map(|bound| (bound - i64::from(quant.zero_point)) as f32);
    let inverse = 1.0 / quant.scale;
    move |x| {
        let steps = x * inverse;
        Unary::Clip { low, high }.apply(if steps.is_nan() { 0.0 } else { steps })
    }
}

impl Lane for f32 {
    fn number(value: f32) -> Self {
        value
    }

    #[inline(always)]
    fn flipped(self, bits: u32) -> Self {
        f32::from_bits(self.to_bits() ^ bits)
    }

    unsafe fn load(from: &Walk, quant: Quant, frame: &Frame<'_>, start: usize, block: &mut [Self]) {
        let real = move |stored: i32| stored.wrapping_sub(quant.zero_point) as f32 * quant.scale;
        // SAFETY: each arm reads the tensor's own type.
        unsafe {
            match from.dtype {
                DType::S8 => from.read(frame, start, block, move |x: i8| real(x.into())),
                DType::U8 => from.read(frame, start, block, move |x: u8| real(x.into())),
                DType::S32 => from.read(frame, start, block, |x: i32| x as f32),
                DType::S64 => from.read(frame, start, block, |x: i64| x as f32),
                DType::Bool => from.read(frame, start, block, |x: u8| f32::from(x != 0)),
                DType::BF16 => from.read(frame, start, block, |x: u16| f32::from_bits(u32::from(x) << 16)),
                DType::F32 => from.read(frame, start, block, |x: f32| x),
                DType::F16 => {
                    let halves = &mut [f16::ZERO; BLOCK][..block.len()];
                    from.read(frame, start, halves, |x: f16| x);
                    halves.convert_to_f32_slice(block);
                }
            }
        }
    }

    unsafe fn store(to: &Walk, quant: Quant, frame: &Frame<'_>, start: usize, block: &[Self]) {
        // SAFETY: each arm writes the tensor's own type.
        unsafe {
            match to.dtype {
                DType::S8 | DType::U8 => {
                    let (steps, zero_point) = (steps(quant, to.dtype), quant.zero_point as u32);
                    to.write(frame, start, block, move |x| {
                        (steps(x) + ROUNDER).to_bits().wrapping_add(zero_point) as u8
                    });
                }
                DType::S32 => to.write(frame, start, block, |x| x.round_ties_even() as i32),
                DType::S64 => to.write(frame, start, block, |x| x.round_ties_even() as i64),
                DType::Bool => to.write(frame, start, block, |x| u8::from(x != 0.0)),
                DType::BF16 => to.write(frame, start, block, bf16::from_f32),
                DType::F32 => to.write(frame, start, block, |x| x),
                DType::F16 => {
                    let halves = &mut [f16::ZERO; BLOCK][..block.len()];
                    halves.convert_from_f32_slice(block);
                    to.write(frame, start, halves, |x| x);
                }
            }
        }
    }

    fn unary(function: Unary, x: &mut [Self]) {
        match function {
            Unary::Exp => map_inlined!(x, math::exp),
            Unary::Log => map_inlined!(x, math::log),
            Unary::Erf => map_inlined!(x, math::erf),
            Unary::Sigmoid => map_inlined!(x, math::sigmoid),
            Unary::Silu => map_inlined!(x, math::silu),
            Unary::Tanh => map_inlined!(x, math::tanh),
            Unary::Gelu => map_inlined!(x, math::gelu),
            Unary::GeluTanh => map_inlined!(x, math::gelu_tanh),
            Unary::Requantize(dtype, quant) => {
                let steps = steps(quant, dtype);
                map(x, move |x| steps(x).round_ties_even() * quant.scale);
            }
            Unary::Narrow(DType::BF16) => map(x, |x| Unary::Narrow(DType::BF16).apply(x)),
            Unary::Narrow(DType::F16) => {
                let halves = &mut [f16::ZERO; BLOCK][..x.len()];
                halves.convert_from_f32_slice(x);
                halves.convert_to_f32_slice(x);
            }
            _ => specialise!(
                function: Unary [
                    Relu, Clip { low, high }, LeakyRelu { slope }, HardSigmoid { alpha, beta }, HardSwish,
                    Linear { alpha, beta }, Neg, Abs, Sqrt, Floor, Ceil, Round, Trunc
                ],
                |known| map(x, move |x| known().apply(x))
            ),
        }
    }

    fn binary(function: Binary, a: &mut [Self], b: &[Self]) {
        let suits_fmod = || {
            vectorised(
                #[inline(always)]
                || a.iter().zip(b).fold(true, |all, (a, b)| all & math::suits_fmod(*a, *b)),
            )
        };
        match function {
            Binary::Pow => map_inlined!(a, b, math::pow),
            Binary::Remainder | Binary::FloorDivide | Binary::Fmod if suits_fmod() => specialise!(
                function: Binary [Remainder, FloorDivide, Fmod],
                |known| zip(a, b, #[inline(always)] move |a, b| known().given_fmod(a, b, math::fmod(a, b)))
            ),
            _ => specialise!(
                function: Binary [Add, Sub, Mul, Div, Min, Max, Eq, Ne, Gt, Lt, Ge, Le, And, Or],
                |known| zip(a, b, move |a, b| known().apply(a, b))
            ),
        }
    }

    fn ternary(function: Ternary, a: &mut [Self], b: &[Self], c: &[Self]) {
        match function {
            Ternary::Where => zip_three(a, b, c, |a, b, c| Ternary::Where.apply(a, b, c)),
            Ternary::Lerp => zip_three(a, b, c, |a, b, c| Ternary::Lerp.apply(a, b, c)),
        }
    }
}

impl Lane for i64 {
    fn number(value: f32) -> Self {
        value as i64
    }

    #[inline(always)]
    fn flipped(self, bits: u32) -> Self {
        self ^ i64::from(bits)
    }

    unsafe fn load(from: &Walk, _: Quant, frame: &Frame<'_>, start: usize, block: &mut [Self]) {
        // SAFETY: each arm reads the tensor's own type.
        unsafe {
            match from.dtype {
                DType::S8 => from.read(frame, start, block, |x: i8| x.into()),
                DType::U8 => from.read(frame, start, block, |x: u8| x.into()),
                DType::S32 => from.read(frame, start, block, |x: i32| x.into()),
                DType::S64 => from.read(frame, start, block, |x: i64| x),
                DType::Bool => from.read(frame, start, block, |x: u8| (x != 0).into()),
                DType::F16 | DType::BF16 | DType::F32 => unreachable!("integer arithmetic reads integers"),
            }
        }
    }

    unsafe fn store(to: &Walk, _: Quant, frame: &Frame<'_>, start: usize, block: &[Self]) {
        // SAFETY: each arm writes the tensor's own type.
        unsafe {
            match to.dtype {
                DType::S8 | DType::U8 => to.write(frame, start, block, |x| x as u8),
                DType::S32 => to.write(frame, start, block, |x| x as i32),
                DType::S64 => to.write(frame, start, block, |x| x),
                DType::Bool => to.write(frame, start, block, |x| u8::from(x != 0)),
                DType::F16 | DType::BF16 | DType::F32 => unreachable!("integer arithmetic writes integers"),
            }
        }
    }

    fn unary(function: Unary, x: &mut [Self]) {
        specialise!(function: Unary [Relu, Neg, Abs], |known| map(x, move |x| known().apply_integer(x)));
    }

    fn binary(function: Binary, a: &mut [Self], b: &[Self]) {
        specialise!(
            function: Binary [Add, Sub, Mul, Min, Max, Eq, Ne, Gt, Lt, Ge, Le, And, Or, BitAnd, BitOr, BitXor],
            |known| zip(a, b, move |a, b| known().apply_integer(a, b))
        );
    }

    fn ternary(function: Ternary, a: &mut [Self], b: &[Self], c: &[Self]) {
        specialise!(function: Ternary [Where], |known| zip_three(a, b, c, move |a, b, c| known().apply_integer(a, b, c)));
    }
}
