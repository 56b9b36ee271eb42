//! The provider's options: `device`, `float` and `threads`.

use crate::backend::{Device, DeviceKind};
use crate::error::{Result, ensure, error};
use crate::session::{Session, SessionBuilder};
use crate::tensor::DType;

/// What the runtime puts before a provider's option, to make a session's entry of it.
const PREFIX: &str = "ep.qfuseexecutionprovider.";

pub(super) struct Options {
    pub device: Device,
    /// Whether the runtime's tensors are in the device's memory. Otherwise each run copies them from the host and back.
    pub shares_memory: bool,
    float: DType,
}

impl Options {
    /// `listed` names the one of the factory's devices that the session was given, which decides where its tensors are.
    pub fn new(listed: &str, entries: Vec<(String, String)>) -> Result<Self> {
        let (mut name, mut float, mut threads) = (listed.to_owned(), DType::F32, None);
        for (key, value) in entries {
            match key.strip_prefix(PREFIX) {
                None => {}
                Some("device") => name = value,
                Some("float") => {
                    let parsed = value.parse().ok().filter(|dtype: &DType| dtype.is_float());
                    float = parsed
                        .ok_or_else(|| error!(Invalid, "float is {value:?}; it must be f32, f16 or bf16"))?;
                }
                Some("threads") => {
                    threads = value.parse().ok().filter(|&threads: &usize| threads > 0);
                    ensure!(threads.is_some(), "threads is {value:?}; it must be a number of at least 1");
                }
                Some(other) => {
                    return Err(error!(
                        Invalid,
                        "there is no option {other:?}; there are device, float and threads"
                    ));
                }
            }
        }
        let (chosen, listed_device) = (kind_and_ordinal(&name)?, kind_and_ordinal(listed)?);
        ensure!(
            listed == "cpu" || chosen == listed_device,
            "device is {name}, but the session was given {listed}"
        );
        let device = match (chosen, threads) {
            ((DeviceKind::Cuda, ordinal), _) => Device::cuda(ordinal),
            ((DeviceKind::Vulkan, ordinal), _) => Device::vulkan(ordinal),
            ((DeviceKind::Cpu, _), Some(threads)) => Device::cpu_with_threads(threads),
            ((kind, _), _) => Device::new(kind),
        }?;
        Ok(Self { shares_memory: chosen == listed_device || device.is_host(), device, float })
    }

    pub fn session(&self) -> SessionBuilder {
        Session::builder().device(self.device.clone()).float(self.float)
    }
}

/// Reads a name such as `cpu` or `cuda:1`.
fn kind_and_ordinal(name: &str) -> Result<(DeviceKind, usize)> {
    let numbered = name.split_once(':').filter(|(kind, _)| matches!(*kind, "cuda" | "vulkan"));
    let (kind, ordinal) = numbered.and_then(|(kind, at)| Some((kind, at.parse().ok()?))).unwrap_or((name, 0));
    Ok((kind.parse()?, ordinal))
}
