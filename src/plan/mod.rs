//! The planner. lib.rs exports it as `qfuse::plan`.

mod arena;
pub(crate) mod cache;
pub(crate) mod choice;
mod concats;
pub mod cost;
mod dynamic;
mod executable;
mod join;
#[cfg(test)]
mod layout_tests;
mod lower;
mod placement;
mod planner;
pub(crate) mod program;
pub(crate) mod random;
mod resize;
pub(crate) mod runner;
pub(crate) mod schedule;
pub(crate) mod unfuse;
mod usage;
pub(crate) mod verify;

pub use choice::chosen_config;
pub(crate) use dynamic::DynamicPlan;
pub(crate) use executable::{Executable, Replay};
pub use planner::{Options, Plan};
pub(crate) use planner::{check_ports, fuse_for, schedule_of, tuned_for};
pub(crate) use program::earliest_error;
pub use program::{Progress, Step};
pub use random::inputs as random_inputs;
pub use runner::Runner;
pub use schedule::Port;
pub use verify::{Finding, Verifier};
