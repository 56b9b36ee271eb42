//! Tuning results on disk: one JSON file for each, which appears whole or not at all.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::backend::{Bounds, Config, Device};
use crate::error::{Result, error};
use crate::files;

/// The version of the cache's files and of schedule files.
pub(crate) const FORMAT: u32 = 1;

/// The hash of the CUDA sources of version 0.1.0, for each architecture. See [`Key::path`].
const FIRST_SOURCE_HASHES: &str = include_str!("first_source_hashes.txt");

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

/// What a result was measured on and for. It names the result's file.
#[derive(PartialEq, Serialize, Deserialize)]
struct Key {
    format: u32,
    kind: Kind,
    subject: String,
    bounds: Bounds,
    device: String,
    hardware: String,
}

#[derive(Serialize, Deserialize)]
struct Entry<T> {
    key: Key,
    /// Not in the key, since a machine that has only the driver and compiled kernels must find the entry too.
    compiler: Option<String>,
    /// The revision of each kernel template at the time. One that is not listed was at revision 1.
    #[serde(default)]
    revisions: BTreeMap<String, u32>,
    result: T,
}

/// A stored result, parts of which may have been measured on kernels that have changed since.
pub(crate) struct Loaded<T> {
    pub result: T,
    pub changes: Changes,
}

/// The kernel templates whose revision is no longer the one that a result was measured at.
pub(crate) struct Changes(Vec<String>);

impl Changes {
    /// Whether a measurement of `config` is still valid.
    pub(crate) fn spare(&self, config: &Config) -> bool {
        !self.0.iter().any(|template| template == config.template())
    }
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

    /// An entry that is damaged, or was made with other hardware or another compiler, is a miss.
    pub(crate) fn load<T: DeserializeOwned>(&self, kind: Kind, subject: &str) -> Option<Loaded<T>> {
        let (folder, key) = (self.device.tuning_folder()?, self.key(kind, subject));
        let entry: Entry<T> = serde_json::from_str(&files::read_text(&key.path(folder)).ok()?).ok()?;
        let same_compiler = self.device.compiler().is_none_or(|own| Some(own) == entry.compiler);
        let mut changed = self.revisions();
        changed.retain(|template, revision| entry.revisions.get(template).unwrap_or(&1) != revision);
        let changes = Changes(changed.into_keys().collect());
        (entry.key == key && same_compiler).then_some(Loaded { result: entry.result, changes })
    }

    pub(crate) fn store(&self, kind: Kind, subject: &str, result: &impl Serialize) -> Result<()> {
        let Some(folder) = self.device.tuning_folder() else { return Ok(()) };
        let (key, compiler) = (self.key(kind, subject), self.device.compiler());
        let (path, entry) = (key.path(folder), Entry { key, compiler, revisions: self.revisions(), result });
        fs::create_dir_all(folder)
            .and_then(|()| files::write(&path, |file| file.write_all(&serde_json::to_vec_pretty(&entry)?)))
            .map_err(|cause| error!(Unavailable, "{}: {cause}", path.display()))
    }

    fn revisions(&self) -> BTreeMap<String, u32> {
        self.device.revisions().iter().map(|&(template, revision)| (template.into(), revision)).collect()
    }

    fn key(&self, kind: Kind, subject: &str) -> Key {
        Key {
            format: FORMAT,
            kind,
            subject: subject.into(),
            bounds: self.bounds.clone(),
            device: self.device.kind().name().into(),
            hardware: self.device.description(),
        }
    }
}

impl Key {
    /// Format 1 hashes two more members into the file's name: the version and the CUDA sources of the release that
    /// introduced it. They are constants now, so that every later version finds the same files.
    fn path(&self, folder: &Path) -> PathBuf {
        let mut hashes = FIRST_SOURCE_HASHES.lines().filter_map(|line| line.split_once(' '));
        let source = hashes.find(|(architecture, _)| self.hardware.contains(&format!("({architecture},")));
        let mut hashed = serde_json::json!(self);
        hashed["qfuse"] = "0.1.0".into();
        hashed["kernel_source"] = source.map(|(_, hash)| hash).into();
        folder.join(format!("{}-{}.json", self.device, digest([hashed])))
    }
}

/// 128 bits that stand for some lines of text.
pub(crate) fn digest(lines: impl IntoIterator<Item = impl fmt::Display>) -> String {
    let hash = lines.into_iter().fold(Sha256::new(), |hash, line| hash.chain_update(format!("{line}\n")));
    format!("{:.32x}", hash.finalize())
}
