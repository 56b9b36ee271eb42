//! Runs a problem with a gate on any back end, as its [`Halves`].

use super::prepared::MAX_INPUTS;
use super::{Addresses, Backend, Bounds, Config, Kernel, Queue, WORKSPACE_ALIGNMENT};
use crate::error::Result;
use crate::op::{Halves, Link, Part, Sequence};

/// Those of one kernel for both products where the device has one, and otherwise those of the last member.
pub(super) fn configurations(backend: &dyn Backend, halves: &Halves, bounds: &Bounds) -> Result<Vec<Config>> {
    let joined =
        halves.sequence().and_then(|sequence| backend.sequence_configurations(&sequence, bounds).ok());
    joined.map_or_else(|| backend.configurations(halves.last(), bounds), Ok)
}

pub(super) fn prepare(backend: &dyn Backend, halves: Halves, config: &Config) -> Result<Box<dyn Kernel>> {
    let bounds = config.as_bounds();
    // The device runs a configuration that is asked for by name even where it would rather not join.
    let is_offered = |sequence: &Sequence| {
        [&Bounds::default(), &bounds]
            .iter()
            .all(|bounds| backend.sequence_configurations(sequence, bounds).is_ok())
    };
    let joined = halves.sequence().filter(is_offered);
    let Halves { mut members, parts } = halves;
    if let Some(sequence) = joined {
        let reads = (0..parts.len()).map(Link::Input).collect();
        let stages = vec![Stage { kernel: backend.prepare_sequence(&sequence, config)?, reads }];
        return Ok(Box::new(Gated { stages, parts, between_bytes: 0 }));
    }

    let last = members.remove(members.len() - 1);
    let (mut stages, mut between_bytes) = (Vec::new(), 0);
    if let Some(first) = members.pop() {
        let ranked = |bounds: &Bounds| backend.configurations(&first.problem, bounds);
        let own = ranked(&bounds).or_else(|_| ranked(&Bounds::default()))?[0].with_fit(config.fit());
        stages.push(Stage { kernel: backend.prepare(&first.problem, &own)?, reads: first.reads });
        between_bytes = first.problem.dst().desc.span_bytes().next_multiple_of(WORKSPACE_ALIGNMENT);
    }
    stages.push(Stage { kernel: backend.prepare(&last.problem, config)?, reads: last.reads });
    Ok(Box::new(Gated { stages, parts, between_bytes }))
}

struct Gated {
    /// One, or two that run in turn.
    stages: Vec<Stage>,
    parts: Vec<Part>,
    /// The start of the workspace, where the first of two stages leaves its result.
    between_bytes: usize,
}

struct Stage {
    kernel: Box<dyn Kernel>,
    reads: Vec<Link>,
}

impl Kernel for Gated {
    fn implementation(&self) -> String {
        self.stages.iter().map(|stage| stage.kernel.implementation()).collect::<Vec<_>>().join(" then ")
    }

    fn listing(&self, stem: &str) -> Result<Vec<(String, String)>> {
        let mut files = Vec::new();
        for (stage, suffix) in self.stages.iter().rev().zip(["", "-first"]) {
            files.extend(stage.kernel.listing(&format!("{stem}{suffix}"))?);
        }
        Ok(files)
    }

    fn spills(&self) -> bool {
        self.stages.iter().any(|stage| stage.kernel.spills())
    }

    fn falls_back_to_host(&self) -> bool {
        self.stages.iter().any(|stage| stage.kernel.falls_back_to_host())
    }

    fn workspace_bytes(&self) -> usize {
        self.between_bytes + self.stages.iter().map(|stage| stage.kernel.workspace_bytes()).max().unwrap_or(0)
    }

    unsafe fn launch(&self, queue: &dyn Queue, addresses: &Addresses<'_>) -> Result<()> {
        let (between, mut inputs) = (addresses.workspace, [0; 2 * MAX_INPUTS]);
        for (position, Stage { kernel, reads }) in self.stages.iter().enumerate() {
            for (address, read) in inputs.iter_mut().zip(reads) {
                *address = match *read {
                    Link::Input(part) => addresses.inputs[self.parts[part].input] + self.parts[part].offset,
                    Link::Result(_) => between,
                };
            }
            let own = Addresses {
                inputs: &inputs[..reads.len()],
                dst: if position + 1 == self.stages.len() { addresses.dst } else { between },
                kept: &[],
                workspace: between + self.between_bytes,
            };
            // SAFETY: each part lies inside its input, and the value between the stages has room of its own.
            unsafe { kernel.launch(queue, &own)? };
        }
        Ok(())
    }
}
