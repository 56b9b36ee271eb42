//! The files that a command writes.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use qfuse::{Result, files};

use super::console::{self, invalid};

/// A path that the user asked a command to write.
pub struct Output {
    path: PathBuf,
    /// The standard stream that the path leads to, as `/dev/stdout` does.
    stream: Option<File>,
}

impl Output {
    /// If the path leads to a standard stream, the command's own text stays out of that stream from now on.
    pub fn new(path: &Path) -> Self {
        let [stdout, stderr] = [io::stdout().as_fd(), io::stderr().as_fd()].map(|stream| {
            let stream = File::from(stream.try_clone_to_owned().ok()?);
            is_same_file(stream.metadata(), path).then_some(stream)
        });
        console::reserve_streams(stdout.is_some(), stderr.is_some());
        Self { path: path.into(), stream: stdout.or(stderr) }
    }

    /// Refuses a read-only file, and any of the files that the command reads, under whatever name.
    pub fn check(&self, read: &[PathBuf]) -> Result<()> {
        let is_replaced = |source: &&PathBuf| source.is_file() && is_same_file(source.metadata(), &self.path);
        let outcome = match read.iter().find(is_replaced) {
            Some(source) => Err(io::Error::other(format!(
                "this would overwrite {}, which the command reads",
                source.display()
            ))),
            None if self.stream.is_some() => Ok(()),
            None => files::check_writable(&self.path),
        };
        outcome.map_err(|cause| invalid(cause).context(self.path.display()))
    }

    /// Has `fill` write the contents. Its second argument says whether it may seek in the file.
    pub fn write(&self, fill: impl FnOnce(&File, bool) -> io::Result<()>) -> Result<()> {
        let outcome = match &self.stream {
            Some(stream) => fill(stream, false),
            None => files::write(&self.path, |file| fill(file, file.metadata()?.is_file())),
        };
        match outcome {
            Err(cause) if cause.kind() == ErrorKind::BrokenPipe && self.stream.is_some() => Ok(()),
            outcome => outcome.map_err(|cause| invalid(cause).context(self.path.display())),
        }
    }
}

fn is_same_file(metadata: io::Result<fs::Metadata>, path: &Path) -> bool {
    let identity = |metadata: io::Result<fs::Metadata>| metadata.ok().map(|found| (found.dev(), found.ino()));
    identity(metadata).is_some_and(|one| Some(one) == identity(path.metadata()))
}
