//! Tensors that lie in files beside the model.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use super::proto::Entry;
use crate::error::{Result, ensure, error};
use crate::tensor::{Tensor, TensorDesc};

/// How a file starts when Git LFS has not fetched its contents.
const LFS_POINTER: &[u8] = b"version https://git-lfs.github.com/spec/";

/// The most bytes that are read from a file, as a multiple of its size. Tensors may overlap in the file, and without
/// a limit a small model could fill memory with copies.
const MAX_READS_OF_A_FILE: u64 = 4;

pub(super) fn refuse_lfs_pointer(start: &[u8]) -> Result<()> {
    ensure!(!start.starts_with(LFS_POINTER), "this is a Git LFS pointer, not the file; run `git lfs pull`");
    Ok(())
}

/// Reads external data, which must lie within the model's folder.
pub(super) struct Folder<'a> {
    /// The model's file, if it came from one.
    model: Option<&'a Path>,
    /// How many bytes have been read from each file.
    read: RefCell<HashMap<PathBuf, u64>>,
}

impl<'a> Folder<'a> {
    pub fn of(model: Option<&'a Path>) -> Self {
        Self { model, read: RefCell::default() }
    }

    /// Reads the tensor that `entries` point to, straight into its own memory.
    pub fn read(&self, desc: TensorDesc, entries: &[Entry]) -> Result<Tensor> {
        let location = entry(entries, "location").unwrap_or_default();
        self.read_from(location, desc, entries)
            .map_err(|error| error.context(format_args!("external data {location:?}")))
    }

    fn read_from(&self, location: &str, desc: TensorDesc, entries: &[Entry]) -> Result<Tensor> {
        let path = self.resolve(Path::new(location))?;
        let (offset, bytes) = (number(entries, "offset")?.unwrap_or(0), desc.span_bytes() as u64);
        let length = number(entries, "length")?.unwrap_or(bytes);
        ensure!(length == bytes, "{desc} has {bytes} bytes, not {length}");

        let mut file = File::open(&path).map_err(invalid)?;
        let mut start = Vec::new();
        (&file).take(LFS_POINTER.len() as u64).read_to_end(&mut start).map_err(invalid)?;
        refuse_lfs_pointer(&start)?;
        let size = file.metadata().map_err(invalid)?.len();
        ensure!(
            offset.saturating_add(bytes) <= size,
            "the file is cut off: it has {size} bytes, and {desc} takes {bytes} from offset {offset}"
        );
        let read = *self.read.borrow_mut().entry(path).and_modify(|read| *read += bytes).or_insert(bytes);
        ensure!(
            read <= size.saturating_mul(MAX_READS_OF_A_FILE),
            "the tensors in it overlap, and add up to more than the limit of {MAX_READS_OF_A_FILE} times its size"
        );

        let mut tensor = Tensor::zeros(desc)?;
        file.seek(SeekFrom::Start(offset)).map_err(invalid)?;
        file.read_exact(tensor.bytes_mut()).map_err(invalid)?;
        Ok(tensor)
    }

    /// The real path of `location`, which must be a plain file within the folder.
    ///
    /// In a Hugging Face cache the model and its data are both links into one folder of blobs. So a link may also
    /// lead to a file that lies right beside the model's own real file.
    fn resolve(&self, location: &Path) -> Result<PathBuf> {
        let Some(model) = self.model else {
            return Err(error!(Invalid, "a model given as bytes has no folder; load it from its path"));
        };
        let descends = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        ensure!(location.components().all(descends), "it lies outside the model's folder");
        let real = model.with_file_name(location).canonicalize().map_err(invalid)?;
        let folder = model.with_file_name(".").canonicalize().map_err(invalid)?;
        ensure!(
            real.starts_with(folder) || real.parent() == model.canonicalize().map_err(invalid)?.parent(),
            "it is a link that leads outside the model's folder"
        );
        ensure!(real.is_file(), "it is not a plain file");
        Ok(real)
    }
}

fn entry<'a>(entries: &'a [Entry], key: &str) -> Option<&'a str> {
    entries.iter().find(|entry| entry.key == key).map(|entry| entry.value.as_str())
}

fn number(entries: &[Entry], key: &str) -> Result<Option<u64>> {
    let parse = |text: &str| text.parse().map_err(|_| error!(Invalid, "the {key} {text:?} is not a number"));
    entry(entries, key).map(parse).transpose()
}

pub(super) fn invalid(cause: io::Error) -> crate::Error {
    error!(Invalid, "{cause}")
}
