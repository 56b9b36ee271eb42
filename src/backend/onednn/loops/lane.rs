//! The two types that loops compute in, and the pointwise functions on blocks of them.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::frame::{BLOCK, Frame};
use super::math::{self, ROUNDER};
use super::simd::{has_fma, vectorised};
use super::strided::Strided;
use crate::codegen::Function;
use crate::op::{Binary, Ternary, Unary};
use crate::tensor::{DType, Quant};

/// The type of one SIMD lane. An `f32` is rounded and saturated when it is stored as an integer. An `i64` wraps, both
/// in arithmetic and when it is stored.
pub(super) trait Lane: Copy + Default + Send + Sync + 'static {
    fn number(value: f32) -> Self;
    fn xor(self, bits: u32) -> Self;

    /// Reads and dequantizes at most [`BLOCK`] elements. Only an 8-bit tensor may have a zero point.
    ///
    /// # Safety
    /// The frame has the tensor, and the tensor has these elements.
    unsafe fn load(from: &Strided, quant: Quant, frame: &Frame<'_>, start: usize, block: &mut [Self]);

    /// # Safety
    /// As for [`load`](Self::load), and no other thread uses these elements.
    unsafe fn store(to: &Strided, quant: Quant, frame: &Frame<'_>, start: usize, block: &[Self]);

    /// Replaces `a` with a function of it, and of as many of `b` and `c` as the function takes.
    fn apply(function: Function, a: &mut [Self], b: &[Self], c: &[Self]);
}

/// Replaces each value with `function` of it and of the next of `others`.
#[inline(always)]
fn update<T: Lane, Other>(
    values: &mut [T],
    others: impl Iterator<Item = Other>,
    function: impl Fn(T, Other) -> T,
) {
    // If the compiler sees that a value may stay unchanged it masks the store, which is very slow on AMD. An XOR
    // with a zero that it cannot see prevents that.
    let zero = std::hint::black_box(0);
    vectorised!({
        // Moving these into locals tells the compiler that no store changes them.
        let (function, zero) = (function, zero);
        for (value, other) in values.iter_mut().zip(others) {
            *value = function(*value, other).xor(zero);
        }
    });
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

/// As `map` and `zip`, for a long function, which the compiler would otherwise call for each element.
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

/// Gives the function from a real value to its saturated distance from the zero point, in steps of the scale.
/// Rounding that and adding the zero point gives [`Quant::quantize`].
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
    fn xor(self, bits: u32) -> Self {
        f32::from_bits(self.to_bits() ^ bits)
    }

    unsafe fn load(from: &Strided, quant: Quant, frame: &Frame<'_>, start: usize, block: &mut [Self]) {
        let real = move |stored: i32| stored.wrapping_sub(quant.zero_point) as f32 * quant.scale;
        // SAFETY: each arm reads the tensor's own type.
        unsafe {
            match from.dtype {
                DType::S8 => from.read(frame, start, block, move |x: i8| real(x.into())),
                DType::U8 => from.read(frame, start, block, move |x: u8| real(x.into())),
                DType::S32 => from.read(frame, start, block, move |x: i32| x as f32 * quant.scale),
                DType::S64 => from.read(frame, start, block, move |x: i64| x as f32 * quant.scale),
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

    unsafe fn store(to: &Strided, quant: Quant, frame: &Frame<'_>, start: usize, block: &[Self]) {
        // SAFETY: each arm writes the tensor's own type.
        unsafe {
            match to.dtype {
                #[cfg(target_arch = "x86_64")]
                DType::S8 | DType::U8
                    if block.len() >= super::quantize::PACKED && super::simd::has_avx2() =>
                {
                    let bytes = &mut [0; BLOCK][..block.len()];
                    super::quantize::quantize(block, quant, to.dtype, bytes);
                    to.write(frame, start, bytes, |x| x);
                }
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

    fn apply(function: Function, a: &mut [Self], b: &[Self], c: &[Self]) {
        match function {
            Function::Unary(function) => unary(function, a),
            Function::Binary(function) => binary(function, a, b),
            Function::Ternary(Ternary::Where) => zip_three(a, b, c, |a, b, c| Ternary::Where.apply(a, b, c)),
            Function::Ternary(Ternary::Lerp) => zip_three(a, b, c, |a, b, c| Ternary::Lerp.apply(a, b, c)),
            // A dynamic scale comes from the data, which puts values on ties far more often than chance.
            // Multiplying by its reciprocal would round those the other way.
            Function::Quantize => zip_three(a, b, c, |x, scale, zero_point| {
                let steps = x / scale;
                (if steps.is_nan() { 0.0 } else { steps }).round_ties_even() + zero_point
            }),
            _ => unreachable!("{function:?} is not in the vector dialect"),
        }
    }
}

fn unary(function: Unary, x: &mut [f32]) {
    match function {
        Unary::Exp => map_inlined!(x, math::exp),
        Unary::Log => map_inlined!(x, math::log),
        Unary::Erf => map_inlined!(x, math::erf),
        Unary::Sigmoid => map_inlined!(x, math::sigmoid),
        Unary::Silu => map_inlined!(x, math::silu),
        Unary::Tanh => map_inlined!(x, math::tanh),
        Unary::Gelu if has_fma() => map_inlined!(x, math::fused_gelu),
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
                Linear { alpha, beta }, Abs, Sqrt, Floor, Ceil, Round, Trunc
            ],
            |known| map(x, move |x| known().apply(x))
        ),
    }
}

fn binary(function: Binary, a: &mut [f32], b: &[f32]) {
    let suits_fmod = || vectorised!(a.iter().zip(b).fold(true, |all, (a, b)| all & math::suits_fmod(*a, *b)));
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

impl Lane for i64 {
    fn number(value: f32) -> Self {
        value as i64
    }

    #[inline(always)]
    fn xor(self, bits: u32) -> Self {
        self ^ i64::from(bits)
    }

    unsafe fn load(from: &Strided, _: Quant, frame: &Frame<'_>, start: usize, block: &mut [Self]) {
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

    unsafe fn store(to: &Strided, _: Quant, frame: &Frame<'_>, start: usize, block: &[Self]) {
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

    fn apply(function: Function, a: &mut [Self], b: &[Self], c: &[Self]) {
        match function {
            Function::Unary(function) => {
                specialise!(function: Unary [Relu, Neg, Abs], |known| map(a, move |x| known().apply_integer(x)))
            }
            Function::Binary(function) => specialise!(
                function: Binary [Add, Sub, Mul, Min, Max, Eq, Ne, Gt, Lt, Ge, Le, And, Or, BitAnd, BitOr, BitXor],
                |known| zip(a, b, move |a, b| known().apply_integer(a, b))
            ),
            Function::Ternary(Ternary::Where) => {
                zip_three(a, b, c, |a, b, c| Ternary::Where.apply_integer(a, b, c))
            }
            _ => unreachable!("{function:?} has no integer meaning"),
        }
    }
}
