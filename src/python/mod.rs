//! `qfuse._native`, the module under the Python package. python/qfuse/_native.pyi has its Python signatures.
#![allow(unsafe_code)]

#[path = "../bin/qfuse/main.rs"]
#[allow(dead_code, clippy::duplicate_mod)]
mod command;
mod device;
mod errors;
mod memory;
mod session;

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs the `qfuse` command, and returns its exit status. A usage error or `--help` ends the process.
#[pyfunction]
fn main(py: Python<'_>, words: Vec<OsString>) -> PyResult<u8> {
    errors::without_gil(py, || Ok(command::exit_status(words)))
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("DEVICE_KINDS", Vec::from_iter(crate::DeviceKind::ALL.iter().map(|kind| kind.name())))?;
    module.add("Error", module.py().get_type::<errors::Error>())?;
    module.add_class::<device::Device>()?;
    module.add_class::<session::Session>()?;
    module.add_class::<session::KvCache>()?;
    module.add_function(wrap_pyfunction!(memory::read_dlpack, module)?)?;
    module.add_function(wrap_pyfunction!(main, module)?)
}
