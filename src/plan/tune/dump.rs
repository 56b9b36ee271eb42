//! A selection as files: a schedule that replays it, and the source of its kernels.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs;
use std::io::Write;
use std::path::Path;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::subject::pins;
use super::{Choice, Subject, Tuning};
use crate::backend::{Bounds, DeviceKind};
use crate::error::{Error, Result, ensure, error};
use crate::files;
use crate::fuse::Fuser;
use crate::plan::schedule::Schedule;
use crate::plan::unfuse::unfused;
use crate::plan::{choice, earliest_error, fuse_for, schedule_of};
use crate::tune::FORMAT;

/// The contents of a schedule file: every choice that was made, with nothing left to the device or the cache.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Replay {
    format: u32,
    device: DeviceKind,
    fused: bool,
    steps: Vec<Choice>,
}

impl Replay {
    /// Reads a `schedule.json` that [`Tuning::dump`] wrote, or an edited one.
    pub fn open(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let text = files::read_text(path).map_err(at(path))?;
        let Versioned { format } = serde_json::from_str(&text).map_err(at(path))?;
        ensure!(
            format == FORMAT,
            "{}: it is of format {format}, and this qfuse reads {FORMAT}",
            path.display()
        );
        serde_json::from_str(&text).map_err(at(path))
    }

    /// The kind of device that it is for.
    pub fn device(&self) -> DeviceKind {
        self.device
    }

    /// False if it is of the unfused baseline.
    pub fn is_fused(&self) -> bool {
        self.fused
    }

    /// Bounds that allow each step only its own configuration. A step that the schedule lacks is an error.
    pub fn bounds(&self) -> Bounds {
        Bounds::pinned(pins(&self.steps))
    }
}

impl Tuning {
    /// The selected candidate, to plan with whatever the cache holds.
    pub fn replay(&self) -> Replay {
        let (candidate, timing) = self.selected();
        Replay {
            format: FORMAT,
            device: candidate.device.kind(),
            fused: candidate.fused,
            steps: timing.steps.clone(),
        }
    }

    /// Writes `schedule.json`, `problems.txt`, and for CUDA each distinct kernel's source and PTX with the templates
    /// that they include. `subject` and `fuser` are those that were tuned.
    pub fn dump(&self, subject: Subject<'_>, fuser: &Fuser, folder: &Path) -> Result<()> {
        self.dump_files(subject, fuser)?.into_iter().try_for_each(|(name, text)| {
            let path = folder.join(name);
            fs::create_dir_all(path.parent().unwrap_or(folder))
                .and_then(|()| files::write(&path, |file| file.write_all(text.as_bytes())))
                .map_err(at(&path))
        })
    }

    /// The text of each file that [`dump`](Self::dump) writes, by its path within the folder.
    pub fn dump_files(&self, subject: Subject<'_>, fuser: &Fuser) -> Result<BTreeMap<String, String>> {
        let (device, replay) = (&self.selected().0.device, self.replay());
        let (bounds, fuser) =
            (replay.bounds(), if replay.fused { fuser } else { &fuser.clone().without_chains() });
        let schedule = match subject {
            Subject::Problem(problem) if replay.fused => Schedule::of_problem(problem),
            Subject::Problem(problem) => unfused(problem)?,
            Subject::Graph(graph) => {
                schedule_of(device, &fuse_for(device, graph, fuser)?, fuser, &bounds, None)?
            }
        };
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
