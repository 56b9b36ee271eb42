//! Schedule files, which replay the selected candidate, and listings of its kernels.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs;
use std::io::Write;
use std::path::Path;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::report::Tuning;
use super::workload::{Variant, Workload};
use crate::backend::{Bounds, DeviceKind};
use crate::error::{Error, Result, error};
use crate::files;
use crate::fuse::Fuser;
use crate::plan::cache::FORMAT;
use crate::plan::cache::results::{Choice, pins};
use crate::plan::{choice, earliest_error};

/// Raise this when a release changes which steps a model is planned as, so that older schedules are migrated.
const PLANNER: u32 = 1;

/// The contents of a schedule file: every choice that was made, with nothing left to the device or the cache.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Replay {
    format: u32,
    /// The revision of the planner that formed the steps. Version 0.1.0 wrote none, which is read as 0.
    #[serde(default)]
    planner: u32,
    device: DeviceKind,
    fused: bool,
    steps: Vec<Choice>,
}

impl Replay {
    /// Reads a `schedule.json` that [`Tuning::dump`] wrote, or an edited one.
    pub fn open(path: &Path) -> Result<Self> {
        let text = files::read_text(path).map_err(at(path))?;
        let document: serde_json::Value = serde_json::from_str(&text).map_err(at(path))?;
        match document["format"].as_u64().filter(|&format| format != u64::from(FORMAT)) {
            Some(other) => Err(at(path)(format!("it is of format {other}, and this qfuse reads {FORMAT}"))),
            None => serde_json::from_str(&text).map_err(at(path)),
        }
    }

    /// The kind of device that it is for.
    pub fn device(&self) -> DeviceKind {
        self.device
    }

    /// False if it describes the unfused baseline.
    pub fn is_fused(&self) -> bool {
        self.fused
    }

    /// Bounds that allow each step only its own configuration. A step that the schedule lacks is an error, unless an
    /// earlier release wrote it: the step then takes the configuration of one with its shape, or else the untuned one.
    pub fn bounds(&self) -> Bounds {
        Bounds::pinned(pins(&self.steps)).with_released_pins(self.planner < PLANNER)
    }
}

impl Tuning {
    /// The selected candidate's choices, with which a plan can be made regardless of the cache.
    pub fn replay(&self) -> Replay {
        let (candidate, timing) = self.selected();
        Replay {
            format: FORMAT,
            planner: PLANNER,
            device: candidate.device.kind(),
            fused: candidate.fused,
            steps: timing.steps.clone(),
        }
    }

    /// Writes `schedule.json`, `problems.txt`, and for CUDA each distinct kernel's source and PTX with the templates
    /// that they include. `workload` and `fuser` are those that were tuned.
    pub fn dump(&self, workload: Workload<'_>, fuser: &Fuser, folder: &Path) -> Result<()> {
        self.dump_files(workload, fuser)?.into_iter().try_for_each(|(name, text)| {
            let path = folder.join(name);
            fs::create_dir_all(path.parent().unwrap_or(folder))
                .and_then(|()| files::write(&path, |file| file.write_all(text.as_bytes())))
                .map_err(at(&path))
        })
    }

    /// The text of each file that [`dump`](Self::dump) writes, by its path within the folder.
    pub fn dump_files(&self, workload: Workload<'_>, fuser: &Fuser) -> Result<BTreeMap<String, String>> {
        let (device, replay) = (&self.selected().0.device, self.replay());
        let bounds = replay.bounds();
        let (schedule, _) = Variant::new(workload, device, fuser, &bounds, replay.fused).schedule()?;
        let (groups, configs) =
            (choice::groups(&schedule), choice::configs(device, &schedule, &bounds, None)?);
        let listings = earliest_error(groups.par_iter().enumerate().map(|(index, group)| {
            group
                .task(&schedule)
                .prepare(device, &configs[group.steps[0]])?
                .listing(&format!("kernel{index}"))
        }))?;
        let mut files: BTreeMap<_, _> = listings.into_iter().flatten().collect();
        let problems = groups.iter().enumerate().flat_map(|(index, group)| {
            let problems = group.task(&schedule).sequence.problems();
            problems.map(move |problem| format!("{problem}  # kernel{index}\n"))
        });
        files.insert("problems.txt".into(), problems.collect());
        files.insert(
            "schedule.json".into(),
            serde_json::to_string_pretty(&replay).expect("every key is a string") + "\n",
        );
        Ok(files)
    }
}

fn at<E: Display>(path: &Path) -> impl Fn(E) -> Error {
    move |cause| error!(Invalid, "{}: {cause}", path.display())
}
