//! Turns errors and panics into `qfuse.Error`.

use std::panic::{self, AssertUnwindSafe};

use pyo3::exceptions::PyException;
use pyo3::prelude::*;

use crate::error::Result;

pyo3::create_exception!(qfuse, Error, PyException, "A failure in qfuse. The message names its cause.");

pub(super) fn guarded<T>(work: impl FnOnce() -> Result<T>) -> PyResult<T> {
    let outcome = panic::catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        Error::new_err(format!("a fault in qfuse: {}", text.unwrap_or("no message")))
    })?;
    outcome.map_err(|error| Error::new_err(error.to_string()))
}

/// As [`guarded`], while other Python threads run.
pub(super) fn without_gil<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    py.detach(|| guarded(work))
}
