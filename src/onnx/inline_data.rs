//! Keeps a model's weights in memory only once, when they lie inside its file.
//!
//! The decoded message holds slices of the file's buffer. A tensor needs aligned memory of its own, so a copy from there would
//! double the model's size. The buffer is freed first instead, and each large initializer is read from the file again.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};

use prost::bytes::Bytes;

use super::external::invalid;
use super::{proto, tensors};
use crate::error::Result;
use crate::tensor::Tensor;

/// Smaller tensors are not worth a read of their own.
const FEWEST_BYTES: usize = 1 << 12;

/// Frees `contents`, which `file` holds and `graph` was decoded from. Returns the initializers that now have no data in `graph`.
pub(super) fn detach(
    graph: &mut proto::Graph,
    contents: Bytes,
    mut file: &File,
) -> Result<HashMap<String, Tensor>> {
    drop_unread(graph);
    let mut offsets = Vec::new();
    for (position, tensor) in graph.initializer.iter_mut().enumerate() {
        let (start, bytes) = (tensor.raw_data.as_ptr(), tensor.raw_data.len());
        // A malformed tensor keeps its data, so that an import reports it.
        let is_whole = tensors::stored_desc(tensor).is_ok_and(|desc| desc.span_bytes() == bytes);
        if bytes >= FEWEST_BYTES
            && is_whole
            && !tensor.is_external
            && contents.as_ptr_range().contains(&start)
        {
            offsets.push((position, start as usize - contents.as_ptr() as usize));
            tensor.raw_data = Bytes::new();
        }
    }
    graph.tensors_mut().for_each(|tensor| tensor.raw_data = Bytes::copy_from_slice(&tensor.raw_data));
    drop(contents);

    let decode = |(position, offset): (usize, usize)| {
        let stored = &graph.initializer[position];
        let tensor = tensors::decode_from(stored, |desc| {
            let mut tensor = Tensor::zeros(desc)?;
            file.seek(SeekFrom::Start(offset as u64)).map_err(invalid)?;
            file.read_exact(tensor.bytes_mut()).map_err(invalid)?;
            Ok(tensor)
        });
        let named = |error: crate::Error| error.context(format_args!("initializer {:?}", stored.name));
        Ok((stored.name.clone(), tensor.map_err(named)?))
    };
    offsets.into_iter().map(decode).collect()
}

/// As [`detach`], for initializers that borrow another's memory. Afterwards none does.
#[cfg(feature = "provider")]
pub(super) fn detach_borrowed(graph: &mut proto::Graph) -> Result<HashMap<String, Tensor>> {
    drop_unread(graph);
    let mut decoded = HashMap::new();
    for tensor in &mut graph.initializer {
        if tensor.raw_data.len() >= FEWEST_BYTES {
            decoded.insert(tensor.name.clone(), tensors::decode(tensor, &super::external::Folder::of(None))?);
            tensor.raw_data = Bytes::new();
        }
        tensor.raw_data = Bytes::copy_from_slice(&tensor.raw_data);
    }
    Ok(decoded)
}

fn drop_unread(graph: &mut proto::Graph) {
    let nodes = graph.node.iter().flat_map(|node| &node.input);
    let read: HashSet<_> = nodes.chain(graph.output.iter().map(|info| &info.name)).collect();
    graph.initializer.retain(|tensor| read.contains(&tensor.name));
}
