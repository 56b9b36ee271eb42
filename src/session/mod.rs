//! A model that takes any shape: the shortest way to run one.

mod binding;
mod cache;
mod compiler;
mod decoder;
mod handle;
mod kv_cache;
mod request;
mod samples;
mod workspace;

pub use handle::{Session, SessionBuilder};
#[cfg(feature = "capi")]
pub(crate) use handle::{Shaped, download_steering};
pub use kv_cache::KvCache;
