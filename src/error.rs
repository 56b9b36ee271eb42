//! The crate's one error type.

use std::fmt::Display;

/// What a caller can do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The arguments, the model or the file are wrong.
    Invalid,
    /// The request is valid, but qfuse or this device has no way to run it.
    Unsupported,
    /// A driver, a library or a device is missing.
    Unavailable,
    /// Memory ran out. The device stays usable for smaller work.
    OutOfMemory,
    /// A driver or a library failed.
    Device,
}

/// A failure, with a message that names its cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The result of every fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// An error of `kind` whose text is `message`.
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Prefixes the message with where the failure happened: a file, a node or an argument.
    #[must_use]
    pub fn context(self, place: impl Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }
}

/// `error!(Invalid, "rank {rank} is too high")` builds an [`Error`] of that kind.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, format_args!($($message)+))
    };
}

/// Returns an `Invalid` error unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::error!(Invalid, $($message)+));
        }
    }};
}

/// Returns an `Unsupported` error unless the condition holds.
macro_rules! supported {
    ($condition:expr, $($message:tt)+) => {
        $condition.then_some(()).ok_or_else(|| $crate::error::error!(Unsupported, $($message)+))?
    };
}

pub(crate) use {ensure, error, supported};
