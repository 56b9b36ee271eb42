use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use half::{bf16, f16};

use crate::error::{Error, error};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// Signed 8-bit integer.
    S8,
    /// Unsigned 8-bit integer.
    U8,
    /// Signed 32-bit integer.
    S32,
    /// Signed 64-bit integer.
    S64,
    /// One byte that holds 0 or 1.
    Bool,
    /// IEEE half precision.
    F16,
    /// The upper half of an `f32`.
    BF16,
    /// IEEE single precision.
    F32,
}

impl DType {
    const ALL: [Self; 8] =
        [Self::S8, Self::U8, Self::S32, Self::S64, Self::Bool, Self::F16, Self::BF16, Self::F32];

    /// Bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            Self::S8 | Self::U8 | Self::Bool => 1,
            Self::F16 | Self::BF16 => 2,
            Self::S32 | Self::F32 => 4,
            Self::S64 => 8,
        }
    }

    /// Whether this is `F16`, `BF16` or `F32`.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32)
    }

    /// Whether this is `S8` or `U8`.
    pub const fn is_int8(self) -> bool {
        matches!(self, Self::S8 | Self::U8)
    }

    /// The values that an integer type holds.
    pub(crate) const fn range(self) -> Option<RangeInclusive<i64>> {
        match self {
            Self::S8 => Some(-128..=127),
            Self::U8 => Some(0..=255),
            Self::S32 => Some(i32::MIN as i64..=i32::MAX as i64),
            Self::S64 => Some(i64::MIN..=i64::MAX),
            Self::Bool => Some(0..=1),
            Self::F16 | Self::BF16 | Self::F32 => None,
        }
    }

    /// The name in problem strings and logs.
    pub const fn name(self) -> &'static str {
        match self {
            Self::S8 => "s8",
            Self::U8 => "u8",
            Self::S32 => "s32",
            Self::S64 => "s64",
            Self::Bool => "bool",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::F32 => "f32",
        }
    }

    /// Reads the element at the start of `bytes`.
    #[inline]
    pub(crate) fn load(self, bytes: &[u8]) -> f64 {
        fn read<T: Element>(bytes: &[u8]) -> T {
            bytemuck::pod_read_unaligned(&bytes[..size_of::<T>()])
        }
        match self {
            Self::S8 => read::<i8>(bytes).into(),
            Self::U8 => read::<u8>(bytes).into(),
            Self::S32 => read::<i32>(bytes).into(),
            Self::S64 => read::<i64>(bytes) as f64,
            Self::Bool => f64::from(bytes[0] != 0),
            Self::F16 => read::<f16>(bytes).into(),
            Self::BF16 => read::<bf16>(bytes).into(),
            Self::F32 => read::<f32>(bytes).into(),
        }
    }

    /// Writes the nearest element at the start of `bytes`. Integers round ties to even and saturate.
    #[inline]
    pub(crate) fn store(self, value: f64, bytes: &mut [u8]) {
        fn write<T: Element>(value: T, bytes: &mut [u8]) {
            bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
        }
        match self {
            Self::S8 => write(value.round_ties_even() as i8, bytes),
            Self::U8 => write(value.round_ties_even() as u8, bytes),
            Self::S32 => write(value.round_ties_even() as i32, bytes),
            Self::S64 => write(value.round_ties_even() as i64, bytes),
            Self::Bool => write(u8::from(value != 0.0), bytes),
            // `half`'s `from_f64` truncates low bits first, and so rounds a value just above a tie the wrong way.
            Self::F16 => write(f16::from_f32(value as f32), bytes),
            Self::BF16 => write(bf16::from_f32(value as f32), bytes),
            Self::F32 => write(value as f32, bytes),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::ALL.into_iter().find(|dtype| dtype.name() == name).ok_or_else(|| {
            error!(Invalid, "unknown type {name:?}; the types are {}", Self::ALL.map(Self::name).join(", "))
        })
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that tensors hold. A `Bool` tensor holds `u8`.
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// The matching element type.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),+) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )+};
}

elements!(i8 => S8, u8 => U8, i32 => S32, i64 => S64, f16 => F16, bf16 => BF16, f32 => F32);
