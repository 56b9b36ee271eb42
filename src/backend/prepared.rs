//! Preparing a problem, or a sequence of them, and the checks before each run.

use std::fmt::{self, Display};
use std::time::Duration;

use super::{
    Bindings, Bounds, Buffer, Config, Device, DevicePtr, Kernel, Location, Stream, View, ViewMut,
    WORKSPACE_ALIGNMENT, verbose,
};
use crate::error::{Result, ensure, error};
use crate::op::{Expansion, Link, Problem, Sequence};
use crate::tensor::{DType, TensorDesc};

/// A problem compiled and packed for one device. It never changes, so threads can share it.
pub struct Prepared {
    sequence: Sequence,
    config: Config,
    device: Device,
    /// Usually one. A result without elements needs none, and a gate needs two where the device cannot join its products.
    launches: Vec<Launch>,
    /// The start of the workspace, where the first of two launches leaves its result.
    intermediate_bytes: usize,
}

struct Launch {
    kernel: Box<dyn Kernel>,
    /// For each of the kernel's inputs, what it lies in and at what offset in bytes.
    reads: Vec<(Link, usize)>,
}

impl Device {
    /// The ways in which this device can run a problem, the likely fastest first, or the reason why it has none.
    pub fn configurations(&self, problem: &Problem, bounds: &Bounds) -> Result<Vec<Config>> {
        self.sequence_configurations(&Sequence::of(problem), bounds)
    }

    /// As [`prepare`](Self::prepare), with one of the problem's [`configurations`](Self::configurations).
    pub fn prepare_with(&self, problem: &Problem, config: &Config) -> Result<Prepared> {
        self.prepare_sequence(Sequence::of(problem), config)
    }

    /// Where the device cannot join a gate's products, the gate has the configurations of the second.
    pub(crate) fn sequence_configurations(
        &self,
        sequence: &Sequence,
        bounds: &Bounds,
    ) -> Result<Vec<Config>> {
        if sequence.only().is_some_and(|problem| problem.dst().desc.is_empty()) {
            return Ok(vec![Config::plain("none")]);
        }
        let Some(Expansion { sequence, .. }) = expansion(sequence)? else {
            return self.offers(sequence, bounds);
        };
        self.offers(&sequence, bounds).or_else(|_| self.offers(&Sequence::of(sequence.last()), bounds))
    }

    /// The back end's configurations of one kernel for the whole sequence.
    fn offers(&self, sequence: &Sequence, bounds: &Bounds) -> Result<Vec<Config>> {
        self.check_joinable(sequence)?;
        self.backend.configurations(sequence, bounds)
    }

    fn check_joinable(&self, sequence: &Sequence) -> Result<()> {
        let runs_alone = |problem: &Problem| problem.reads_destination() || problem.dst().desc.is_empty();
        let length = sequence.members.len();
        if length > self.backend.longest_sequence() || (length > 1 && sequence.problems().any(runs_alone)) {
            return Err(error!(Unsupported, "these {length} problems cannot be one kernel"));
        }
        Ok(())
    }

    pub(crate) fn prepare_sequence(&self, sequence: Sequence, config: &Config) -> Result<Prepared> {
        self.check_joinable(&sequence)?;
        let (launches, intermediate_bytes) = if sequence.last().dst().desc.is_empty() {
            (Vec::new(), 0)
        } else if let Some(expansion) = expansion(&sequence)? {
            self.prepare_expansion(expansion, config)?
        } else {
            let reads = (0..sequence.inputs.len()).map(|position| (Link::Input(position), 0)).collect();
            (vec![Launch { kernel: self.backend.prepare(&sequence, config)?, reads }], 0)
        };
        Ok(Prepared { sequence, config: config.clone(), device: self.clone(), launches, intermediate_bytes })
    }

    /// The launches, and the bytes of the result between them.
    fn prepare_expansion(&self, expansion: Expansion, config: &Config) -> Result<(Vec<Launch>, usize)> {
        let Expansion { sequence, parts } = expansion;
        let launch = |sequence: &Sequence, config: &Config, links: &[Link]| -> Result<Launch> {
            let read = |&link: &Link| match link {
                Link::Input(part) => (Link::Input(parts[part].input), parts[part].offset),
                Link::Result(_) => (link, 0),
            };
            Ok(Launch {
                kernel: self.backend.prepare(sequence, config)?,
                reads: links.iter().map(read).collect(),
            })
        };
        // A back end accepts any legal configuration that is asked for by name, so the default bounds decide whether
        // joining is worthwhile.
        let (named, default) = (config.as_bounds(), Bounds::default());
        let is_declined = || [&default, &named].iter().any(|bounds| self.offers(&sequence, bounds).is_err());
        match &sequence.members[..] {
            [only] => Ok((vec![launch(&Sequence::of(&only.problem), config, &only.reads)?], 0)),
            [first, second] if is_declined() => {
                let alone = Sequence::of(&first.problem);
                let ranked = self.offers(&alone, &named).or_else(|_| self.offers(&alone, &default))?;
                let launches = vec![
                    launch(&alone, &ranked[0].with_specialization(config.specialization()), &first.reads)?,
                    launch(&Sequence::of(&second.problem), config, &second.reads)?,
                ];
                Ok((launches, first.problem.dst().desc.span_bytes().next_multiple_of(WORKSPACE_ALIGNMENT)))
            }
            _ => {
                Ok((vec![launch(&sequence, config, &Vec::from_iter((0..parts.len()).map(Link::Input)))?], 0))
            }
        }
    }
}

fn expansion(sequence: &Sequence) -> Result<Option<Expansion>> {
    sequence.only().map_or(Ok(None), Problem::expand_gate)
}

impl Prepared {
    /// What it computes.
    pub fn problem(&self) -> &Problem {
        self.sequence.last()
    }

    /// The configuration that it was built with.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The name of the code that runs.
    pub fn implementation(&self) -> String {
        let names = self.kernels().map(Kernel::implementation);
        names.reduce(|first, second| format!("{first} then {second}")).unwrap_or_else(|| "none".into())
    }

    pub(crate) fn kernels(&self) -> impl DoubleEndedIterator<Item = &(dyn Kernel + 'static)> {
        self.launches.iter().map(|launch| &*launch.kernel)
    }

    /// If it runs on a slow general path, what kept it from the fast one.
    pub fn slow_path(&self) -> Option<String> {
        let of_kernel = self.kernels().find_map(Kernel::slow_path).map(String::from);
        of_kernel.or_else(|| self.device.backend.slow_path(&self.sequence, &self.config))
    }

    /// See [`Kernel::spills`].
    pub(crate) fn spills(&self) -> bool {
        self.kernels().any(Kernel::spills)
    }

    /// See [`Kernel::listing`].
    pub(crate) fn listing(&self, stem: &str) -> Result<Vec<(String, String)>> {
        let kernels = self.kernels().rev().zip(["", "-first"]);
        let listings = kernels.map(|(kernel, suffix)| kernel.listing(&format!("{stem}{suffix}")));
        Ok(listings.collect::<Result<Vec<_>>>()?.concat())
    }

    /// The scratch memory that a run needs, at any alignment. Runs that may overlap need one each.
    pub fn workspace_bytes(&self) -> usize {
        match self.intermediate_bytes + self.kernels().map(Kernel::workspace_bytes).max().unwrap_or(0) {
            0 => 0,
            bytes => bytes + WORKSPACE_ALIGNMENT,
        }
    }

    /// Allocates a workspace of [`workspace_bytes`](Self::workspace_bytes).
    pub fn workspace(&self) -> Result<Buffer> {
        self.device.zeros(TensorDesc::new(DType::U8, &[self.workspace_bytes()])?)
    }

    /// Queues one run on `stream`. It does not compile, allocate or wait, except to log it under `QFUSE_VERBOSE=1`.
    ///
    /// `inputs` match [`Problem::inputs`], in type, shape and layout.
    pub fn run(
        &self,
        stream: &Stream,
        inputs: &[View<'_>],
        dst: ViewMut<'_>,
        workspace: ViewMut<'_>,
    ) -> Result<()> {
        self.run_keeping(stream, inputs, &mut [], dst, workspace)
    }

    /// As [`run`](Self::run), with a view for each earlier result that the sequence keeps. Those are not checked for
    /// overlap, since only a plan has them, and it splits them off its arena.
    pub(crate) fn run_keeping(
        &self,
        stream: &Stream,
        inputs: &[View<'_>],
        kept: &mut [ViewMut<'_>],
        ViewMut(dst): ViewMut<'_>,
        ViewMut(workspace): ViewMut<'_>,
    ) -> Result<()> {
        let (expected, kept) = (&self.sequence.inputs, &*kept);
        ensure!(stream.location == self.device.location(), "the stream belongs to another device");
        ensure!(inputs.len() == expected.len(), "{} inputs were given for {}", inputs.len(), expected.len());
        check_view(stream, "the destination", &dst, &self.problem().dst().desc)?;
        self.check_workspace(stream, &workspace, &dst)?;
        let written = [("destination", &dst), ("workspace", &workspace)];
        for (position, (input, desc)) in inputs.iter().zip(expected).enumerate() {
            check_view(stream, format_args!("input {position}"), input, desc)?;
            for (name, view) in written {
                ensure!(!input.overlaps(view), "input {position} overlaps the {name}");
            }
        }
        ensure!(
            self.problem()
                .appended_inputs()
                .into_iter()
                .flatten()
                .all(|position| inputs[position].may_append),
            "it appends to its inputs, so it runs only on memory that qfuse owns, such as a KvCache"
        );
        for (position, desc) in self.sequence.kept_results().enumerate() {
            check_view(stream, "a kept result", &kept[position].0, &desc)?;
        }

        let intermediate = DevicePtr {
            offset: workspace.start.offset.next_multiple_of(WORKSPACE_ALIGNMENT),
            ..workspace.start
        };
        let launch_all = || {
            self.launches.iter().enumerate().try_for_each(|(index, Launch { kernel, reads })| {
                let bindings = Bindings {
                    input: &|position| match reads[position] {
                        (Link::Input(input), offset) => inputs[input].start + offset,
                        (Link::Result(_), offset) => intermediate + offset,
                    },
                    kept: &|position| kept[position].0.start,
                    dst: if index + 1 == self.launches.len() { dst.start } else { intermediate },
                    workspace: intermediate + self.intermediate_bytes,
                };
                // SAFETY: the checks above are the kernel's conditions.
                unsafe { kernel.launch(&*stream.queue, &bindings) }
            })
        };
        if !verbose::is_verbose() || self.launches.is_empty() {
            return launch_all();
        }
        // Timing waits, which would break the caller's capture.
        let is_captured = stream.queue.is_recording()?;
        let time = if is_captured { launch_all().map(|()| Duration::ZERO) } else { stream.time(launch_all) };
        verbose::log(self.device.kind().name(), &self.sequence, &self.implementation(), &self.config, time?);
        Ok(())
    }

    fn check_workspace(&self, stream: &Stream, workspace: &View<'_>, dst: &View<'_>) -> Result<()> {
        let (given, needed) = (workspace.desc.span_bytes(), self.workspace_bytes());
        if needed > 0 {
            stream.check_location("the workspace", workspace)?;
            ensure!(given >= needed, "the workspace has {given} bytes; it needs {needed}");
            ensure!(given == workspace.desc.len() * workspace.desc.dtype().size(), "the workspace has gaps");
            ensure!(!workspace.span().overlaps(&dst.span()), "the workspace overlaps the destination");
        }
        Ok(())
    }
}

fn check_view(stream: &Stream, name: impl Display, view: &View<'_>, expected: &TensorDesc) -> Result<()> {
    stream.check_location(&name, view)?;
    ensure!(view.desc.same_layout(expected), "{name} is {}, but {expected} was described", view.desc);
    let alignment =
        if view.location == Location::Host { expected.dtype().size() } else { expected.alignment() };
    ensure!(
        expected.is_empty() || view.start.offset.is_multiple_of(alignment),
        "{name} is not aligned to {alignment} bytes; `aligned_to` describes a lower alignment"
    );
    Ok(())
}

impl fmt::Debug for Prepared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Prepared({} on {})", self.implementation(), self.device.kind())
    }
}
