//! Reads ONNX models into [`Graph`]s.
//!
//! Nodes are imported as they are written; fusing them is left to [`fuse`](crate::fuse). The operator form
//! (`QLinearConv` and the like) becomes the same dequantize, float and quantize nodes as the QDQ form.
//!
//! ```
//! use qfuse::onnx::{self, Options};
//!
//! let options = Options { dims: [("batch".to_owned(), 8)].into(), ..Options::default() };
//! let graph = onnx::load("assets/digits.onnx", &options)?;
//! # Ok::<(), qfuse::Error>(())
//! ```

mod concat_cache;
mod decoder;
mod external;
mod flatten;
mod fold;
mod import;
mod in_place;
mod inline_data;
mod inputs;
mod int16;
mod int4;
mod model;
mod node;
mod ops;
mod order;
mod packing;
#[cfg(feature = "provider")]
pub(crate) mod probe;
pub(crate) mod proto;
mod stored_types;
mod support;
mod tensors;
mod trace;
mod weight_only;

use std::path::Path;

pub(crate) use decoder::{CachePort, LENGTH_AXIS_FROM_END, TokenInputs};
pub use inputs::{Dim, Input, Options};
pub use model::{Imported, Model};
#[cfg(feature = "provider")]
pub(crate) use node::label;
pub(crate) use trace::{Bound, Trace};

use crate::error::Result;
use crate::graph::Graph;

/// Imports the model in a file. [`Model`] does the same in two steps, and also reports the declared inputs.
pub fn load(path: impl AsRef<Path>, options: &Options) -> Result<Graph> {
    Ok(Model::open(path)?.import(options)?.graph)
}

/// Imports a model that is in memory. It cannot have external data.
pub fn load_bytes(bytes: impl AsRef<[u8]> + Send + 'static, options: &Options) -> Result<Graph> {
    Ok(Model::from_bytes(bytes)?.import(options)?.graph)
}
