//! Chooses kernels, fusion and the device by measuring them. Plans and [`Device::prepare`](crate::Device::prepare) then
//! find the results in the tuning cache.
//!
//! ```
//! use qfuse::tune::{Tuner, Workload};
//! use qfuse::{Device, DeviceKind};
//!
//! # let folder = tempfile::tempdir().unwrap();
//! let device = Device::new(DeviceKind::Reference)?.with_tuning_folder(folder.path());
//! let problem = "linear 4x64:64x32 s8:s8 add+relu".parse()?;
//! let tuning = Tuner::default().tune(&[device], Workload::Problem(&problem))?;
//! let (winner, timing) = tuning.selected();
//! println!("{} samples a second on {}", tuning.samples_per_second(timing), winner.device.kind());
//! # Ok::<(), qfuse::Error>(())
//! ```

mod bench;
mod budget;
mod buffers;
mod checker;
mod dump;
mod end_to_end;
mod kernels;
mod report;
mod search;
#[cfg(test)]
mod tests;
mod timer;
mod tuner;
mod workload;

pub use self::bench::Bench;
pub use self::dump::Replay;
pub use self::report::{Aim, Candidate, Tuning};
pub use self::timer::Timer;
pub use self::tuner::Tuner;
pub use self::workload::Workload;
pub use crate::plan::cache::results::{Choice, Timing, Trial};
