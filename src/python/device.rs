//! An open device.

use pyo3::prelude::*;

use super::errors::without_gil;
use crate::backend::{self, DeviceKind};

#[pyclass(frozen, module = "qfuse._native")]
pub(super) struct Device(pub backend::Device);

#[pymethods]
impl Device {
    /// `ordinal` picks among CUDA or Vulkan devices, and `threads` applies to the processor.
    #[new]
    fn new(py: Python<'_>, kind: &str, ordinal: usize, threads: Option<usize>) -> PyResult<Self> {
        let open = || match (kind.parse()?, threads) {
            (DeviceKind::Cuda, _) => backend::Device::cuda(ordinal),
            (DeviceKind::Vulkan, _) => backend::Device::vulkan(ordinal),
            (DeviceKind::Cpu, Some(threads)) => backend::Device::cpu_with_threads(threads),
            (kind, _) => backend::Device::new(kind),
        };
        without_gil(py, open).map(Self)
    }

    #[getter]
    fn description(&self) -> String {
        self.0.description()
    }
}
