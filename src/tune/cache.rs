//! Tuning results on disk: one JSON file for each, which appears whole or not at all.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::backend::{Bounds, Device};
use crate::error::{Result, error};

/// The version of the cache's files and of schedule files.
pub(crate) const FORMAT: u32 = 1;

/// What an entry is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Kind {
    /// One kernel, timed on operands that are in no cache.
    Problem,
    /// One kernel, timed on operands that were just used, as a network's are.
    Step,
    /// All the kernels of a graph or a problem, timed together.
    Plan,
}

/// Everything that a result holds for, but the compiler.
#[derive(PartialEq, Serialize, Deserialize)]
struct Key {
    format: u32,
    kind: Kind,
    subject: String,
    bounds: Bounds,
    device: String,
    hardware: String,
    qfuse: String,
    kernel_source: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Entry<T> {
    key: Key,
    /// Not in the key, since a machine that has only the driver and compiled kernels must find the entry too.
    compiler: Option<String>,
    result: T,
}

/// The results for one device, within one set of bounds.
pub(crate) struct Cache {
    device: Device,
    bounds: Bounds,
}

impl Cache {
    pub(crate) fn of(device: &Device, bounds: &Bounds) -> Self {
        Self { device: device.clone(), bounds: bounds.clone() }
    }

    /// An entry that is damaged, or was made with anything else, is a miss.
    pub(crate) fn load<T: DeserializeOwned>(&self, kind: Kind, subject: &str) -> Option<T> {
        let (folder, key) = (self.device.tuning_folder()?, self.key(kind, subject));
        let entry: Entry<T> = serde_json::from_slice(&fs::read(key.path(folder)).ok()?).ok()?;
        let same_compiler = self.device.compiler().is_none_or(|own| Some(own) == entry.compiler);
        (entry.key == key && same_compiler).then_some(entry.result)
    }

    pub(crate) fn store(&self, kind: Kind, subject: &str, result: &impl Serialize) -> Result<()> {
        let Some(folder) = self.device.tuning_folder() else { return Ok(()) };
        let entry = Entry { key: self.key(kind, subject), compiler: self.device.compiler(), result };
        write(folder, &entry).map_err(|cause| error!(Unavailable, "{}: {cause}", folder.display()))
    }

    fn key(&self, kind: Kind, subject: &str) -> Key {
        Key {
            format: FORMAT,
            kind,
            subject: subject.into(),
            bounds: self.bounds.clone(),
            device: self.device.kind().name().into(),
            hardware: self.device.description(),
            qfuse: env!("CARGO_PKG_VERSION").into(),
            kernel_source: self.device.kernel_source(),
        }
    }
}

impl Key {
    fn path(&self, folder: &Path) -> PathBuf {
        folder.join(format!("{}-{}.json", self.device, digest([serde_json::json!(self)])))
    }
}

fn write(folder: &Path, entry: &Entry<impl Serialize>) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    // As readable as any other new file, so that a cache can be shared.
    let mut file = tempfile::Builder::new().make_in(folder, |path| fs::File::create_new(path))?;
    file.write_all(&serde_json::to_vec_pretty(entry)?)?;
    file.persist(entry.key.path(folder))?;
    Ok(())
}

/// 128 bits that stand for some lines of text.
pub(crate) fn digest(lines: impl IntoIterator<Item = impl fmt::Display>) -> String {
    let hash = lines.into_iter().fold(Sha256::new(), |hash, line| hash.chain_update(format!("{line}\n")));
    format!("{:.32x}", hash.finalize())
}
