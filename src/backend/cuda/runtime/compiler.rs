//! Compiled kernels, kept on disk so that a second run needs the driver alone.
//!
//! An entry is `kernels/<hash of sources and options>/<NVRTC version>`, and holds a cubin after its SHA-256.

use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::sync::LazyLock;

use sha2::{Digest, Sha256};

use super::nvrtc::Nvrtc;
use super::sources::SOURCES;
use crate::backend::cache_dir;
use crate::backend::cuda::Target;
use crate::error::Result;

pub(super) fn cubin(source: &str, target: &Target) -> Result<Vec<u8>> {
    let folder = cache_dir().map(|cache| cache.join("kernels").join(key(source, target)));
    let nvrtc = match Nvrtc::get() {
        Ok(nvrtc) => nvrtc,
        Err(missing) => return folder.and_then(|folder| read_any(&folder)).ok_or(missing),
    };
    if let Some(cubin) = folder.as_ref().and_then(|folder| read(&folder.join(&nvrtc.version))) {
        return Ok(cubin);
    }
    let cubin = nvrtc.compile(source, target)?.cubin;
    if let Some(folder) = folder {
        // A cache that cannot be written costs time and nothing else.
        let _ = write(&folder, &nvrtc.version, &cubin);
    }
    Ok(cubin)
}

/// Stands for the templates and the options that they are compiled with.
pub(in crate::backend::cuda) fn source_hash(target: &Target) -> String {
    key("", target)
}

fn key(source: &str, target: &Target) -> String {
    static TEMPLATES: LazyLock<Sha256> =
        LazyLock::new(|| SOURCES.iter().fold(Sha256::new(), |hash, (_, text)| hash.chain_update(text)));
    format!(
        "{:x}",
        TEMPLATES.clone().chain_update(Nvrtc::options(target).join(" ")).chain_update(source).finalize()
    )
}

/// A damaged entry is a miss, and is then replaced.
fn read(path: &Path) -> Option<Vec<u8>> {
    let entry = fs::read(path).ok()?;
    let (checksum, cubin) = entry.split_at_checked(Sha256::output_size())?;
    (Sha256::digest(cubin)[..] == *checksum).then(|| cubin.to_vec())
}

fn read_any(folder: &Path) -> Option<Vec<u8>> {
    fs::read_dir(folder).ok()?.flatten().find_map(|entry| read(&entry.path()))
}

fn write(folder: &Path, name: &str, cubin: &[u8]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&Sha256::digest(cubin))?;
    file.write_all(cubin)?;
    file.persist(folder.join(name))?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_entry_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        write(folder.path(), "13.0", b"a cubin").unwrap();
        assert_eq!(read_any(folder.path()).unwrap(), b"a cubin");

        let path = folder.path().join("13.0");
        let whole = fs::read(&path).unwrap();
        for length in [0, 20, whole.len() - 1] {
            fs::write(&path, &whole[..length]).unwrap();
            assert_eq!(read(&path), None);
        }
    }
}
