//! Compiled kernels on disk. An entry is a file that holds the SHA-256 of the code, and then the code.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use sha2::{Digest, Sha256};

use crate::files;

/// A damaged entry is a miss, and is then replaced.
pub(super) fn read(path: &Path) -> Option<Vec<u8>> {
    let entry = fs::read(path).ok()?;
    let (checksum, code) = entry.split_at_checked(Sha256::output_size())?;
    (Sha256::digest(code)[..] == *checksum).then(|| code.to_vec())
}

pub(super) fn write(folder: &Path, name: &str, code: &[u8]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    files::write(&folder.join(name), |file| file.write_all(&[&Sha256::digest(code), code].concat()))
}
