//! The tuning cache, which the tuner writes and the planner reads. Each result is one JSON file.

pub(super) mod migrate;
pub(crate) mod results;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use self::results::{KernelResult, Timing, Trial, pins};
use crate::backend::{Bounds, Config, Device, Pins};
use crate::error::{Result, error};
use crate::files;
use crate::fuse::Fuser;
use crate::graph::Graph;
use crate::op::Problem;

/// The format version of the cache's files and of schedule files.
pub(crate) const FORMAT: u32 = 1;

/// The hash of the CUDA sources of version 0.1.0, for each architecture. See [`Key::path`].
const FIRST_SOURCE_HASHES: &str = include_str!("first_source_hashes.txt");

/// How an entry's result was measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Kind {
    /// One kernel, timed with a cold L2 cache.
    Problem,
    /// One kernel, timed with a warm L2 cache, as it runs in a network.
    Step,
    /// All the kernels of a graph or a problem, timed end to end.
    Plan,
}

/// Identifies a result, and names its file.
#[derive(PartialEq, Serialize, Deserialize)]
struct Key {
    format: u32,
    kind: Kind,
    /// A kernel's signature, or a [`problem_key`] or [`graph_key`].
    #[serde(rename = "subject")]
    workload: String,
    bounds: Bounds,
    device: String,
    hardware: String,
}

#[derive(Serialize, Deserialize)]
struct Entry<T> {
    key: Key,
    /// The compiler is not in the key, because a machine with cached kernels and no compiler must find the entry too.
    compiler: Option<String>,
    /// The revision of each kernel template at the time. One that is not listed was at revision 1.
    #[serde(default)]
    revisions: BTreeMap<String, u32>,
    result: T,
}

/// The results for one device that were searched within one set of bounds.
#[derive(Clone, Copy)]
pub(crate) struct Cache<'a> {
    pub device: &'a Device,
    pub bounds: &'a Bounds,
}

impl Cache<'_> {
    /// The fastest configurations that searches found for a kernel, unless their templates have changed since.
    pub(crate) fn winners(self, signature: &str) -> impl Iterator<Item = Config> {
        [Kind::Problem, Kind::Step].into_iter().filter_map(move |kind| {
            let (KernelResult { winner, .. }, is_current) = self.load(kind, signature)?;
            is_current(&winner).then_some(winner)
        })
    }

    /// The trials of earlier searches for a kernel, without those of templates that have changed since.
    pub(crate) fn trials(self, kind: Kind, signature: &str) -> Option<Vec<Trial>> {
        let (KernelResult { trials, .. }, is_current) = self.load(kind, signature)?;
        Some(trials.into_iter().filter(|trial| is_current(&trial.config)).collect())
    }

    /// A plan's timing, unless the template of one of its steps has changed since.
    pub(crate) fn timing(self, key: &str) -> Option<Timing> {
        let (timing, is_current) = self.load::<Timing>(Kind::Plan, key)?;
        timing.steps.iter().all(|step| is_current(&step.config)).then_some(timing)
    }

    /// The configurations that tuning chose for the steps of this very graph.
    pub(crate) fn tuned(self, graph: &Graph, fuser: &Fuser) -> Option<Pins> {
        self.device.tuning_folder()?;
        let timing = self.timing(&graph_key(graph, fuser))?;
        timing.budget_s.map(|_| pins(&timing.steps))
    }

    /// Does nothing on an [untuned](Device::untuned) device.
    pub(crate) fn store(self, kind: Kind, workload: &str, result: &impl Serialize) -> Result<()> {
        let Some(folder) = self.device.tuning_folder() else { return Ok(()) };
        let revisions =
            self.device.backend.revisions().iter().map(|&(name, number)| (name.into(), number)).collect();
        let entry = Entry {
            key: self.key(kind, workload),
            compiler: self.device.backend.compiler(),
            revisions,
            result,
        };
        let path = entry.key.path(folder);
        fs::create_dir_all(folder)
            .and_then(|()| files::write(&path, |file| file.write_all(&serde_json::to_vec_pretty(&entry)?)))
            .map_err(|cause| error!(Unavailable, "{}: {cause}", path.display()))
    }

    /// Returns a result, and a test of whether a configuration's template is still at the revision that was measured.
    /// An entry that is damaged, or was made with other hardware or another compiler, is a miss.
    fn load<T: DeserializeOwned>(self, kind: Kind, workload: &str) -> Option<(T, impl Fn(&Config) -> bool)> {
        let (folder, key) = (self.device.tuning_folder()?, self.key(kind, workload));
        let entry: Entry<T> = serde_json::from_str(&files::read_text(&key.path(folder)).ok()?).ok()?;
        let same_compiler = self.device.backend.compiler().is_none_or(|own| Some(own) == entry.compiler);
        let is_current = move |config: &Config| {
            let current = self.device.backend.revisions().iter().find(|(name, _)| *name == config.template());
            current.is_none_or(|(name, number)| entry.revisions.get(*name).unwrap_or(&1) == number)
        };
        (entry.key == key && same_compiler).then_some((entry.result, is_current))
    }

    fn key(self, kind: Kind, workload: &str) -> Key {
        let (device, hardware) = (self.device.kind().name().into(), self.device.description());
        Key { format: FORMAT, kind, workload: workload.into(), bounds: self.bounds.clone(), device, hardware }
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

/// Identifies the end-to-end timing of one problem.
pub(crate) fn problem_key(problem: &Problem, fuser: &Fuser) -> String {
    format!("{}, {}", problem.signature(), fusion(fuser))
}

/// Identifies the end-to-end timing of a graph by its structure, whatever its weights are.
pub(crate) fn graph_key(graph: &Graph, fuser: &Fuser) -> String {
    let keyed = migrate::graph_for_key(graph);
    let graph = keyed.as_ref().unwrap_or(graph);
    let edges = graph.nodes().map(|(_, node)| format!("{} {:?}", node.desc(), node.inputs()));
    let nodes = digest(edges.chain(graph.problems().map(|(_, problem)| problem.signature())));
    format!("graph {nodes}, {}, {}", fusion(fuser), fuser.settings())
}

fn fusion(fuser: &Fuser) -> &'static str {
    if fuser.fuses_chains() { "fused" } else { "unfused" }
}

/// The first 128 bits of the SHA-256 of some lines of text.
fn digest(lines: impl IntoIterator<Item = impl fmt::Display>) -> String {
    let hash = lines.into_iter().fold(Sha256::new(), |hash, line| hash.chain_update(format!("{line}\n")));
    format!("{:.32x}", hash.finalize())
}
