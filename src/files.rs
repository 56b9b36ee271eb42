//! Reading and writing the user's files. The library and the `qfuse` command share it; it is not public API.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

/// The limit on a schedule, a list of problems or a cache entry.
const MAX_TEXT_BYTES: u64 = 256 << 20;

/// Reads a text file in UTF-8, or in the encoding that its byte-order mark names.
pub fn read_text(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    if File::open(path)?.take(MAX_TEXT_BYTES).read_to_end(&mut bytes)? as u64 == MAX_TEXT_BYTES {
        return Err(io::Error::other("it reaches the limit of 256 MiB for a text file"));
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// Fails if `path` is a folder or a read-only file.
///
/// A rename ignores the permissions of the file that it replaces, and so does a privileged user, so they are
/// checked here.
pub fn check_writable(path: &Path) -> io::Result<()> {
    match fs::metadata(path) {
        Ok(found) if found.is_dir() => Err(io::Error::other("it is a folder")),
        Ok(found) if !found.is_file() => Ok(()),
        Ok(found) if found.permissions().readonly() => Err(io::Error::other("it is read-only")),
        Ok(_) => File::options().write(true).open(path).map(drop),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
    }
}

/// Has `fill` write a file. An existing one is replaced atomically and keeps its permissions, so a failure leaves it
/// as it was. Symbolic links are followed. A pipe, a device or an inherited descriptor is written in place.
pub fn write(path: &Path, fill: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
    check_writable(path)?;
    let existing = fs::metadata(path).ok();
    let is_descriptor = path.starts_with("/dev/fd") || path.starts_with("/proc/self/fd");
    if is_descriptor || existing.as_ref().is_some_and(|existing| !existing.is_file()) {
        return fill(&mut File::create(path)?);
    }
    let target = link_target(path)?;
    // `create_new` gives the permissions of an ordinary new file, rather than a temporary file's private ones.
    let folder = target.parent().unwrap_or(&target);
    let mut file = tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?;
    if let Some(existing) = existing {
        file.as_file().set_permissions(existing.permissions())?;
    }
    fill(file.as_file_mut())?;
    file.as_file().sync_all()?;
    file.persist(&target)?;
    Ok(())
}

/// Follows symbolic links to a file that need not exist yet. [`check_writable`] has already refused a loop of links.
fn link_target(path: &Path) -> io::Result<PathBuf> {
    let mut path = std::path::absolute(path)?;
    while let Ok(next) = fs::read_link(&path) {
        path = path.with_file_name("").join(next);
    }
    Ok(path)
}

/// Where compiled kernels and tuning results are kept, if the user has anywhere.
pub(crate) fn cache_dir() -> Option<PathBuf> {
    let moved = std::env::var_os("QFUSE_CACHE_DIR").filter(|path| !path.is_empty());
    moved.map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("qfuse")))
}
