//! A mock device that runs a sequence as one kernel, so that plans with sequences are tested without a GPU.

use super::device::{Evaluation, Reference};
use crate::backend::host::HostMemory;
use crate::backend::{
    Allocation, Backend, Bindings, Bounds, Config, DevicePtr, Kernel, LayoutPreference, Location, Queue,
};
use crate::error::Result;
use crate::op::{Link, Problem, Sequence};

/// The reference, accepting every sequence of up to `longest` problems.
pub(crate) struct Joining {
    pub longest: usize,
    /// Injects a fault for `verify` to find: the intermediate results that must be stored are not.
    pub forgets_kept_results: bool,
}

impl Backend for Joining {
    fn description(&self) -> String {
        Reference.description()
    }

    fn location(&self) -> Location {
        Reference.location()
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Allocation>> {
        Ok(Box::new(NamedBuffer(HostMemory::zeroed(bytes)?)))
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Reference.queue()
    }

    fn layout_preference(&self) -> LayoutPreference {
        LayoutPreference { row_alignment: 16, pads_rgb: false, reads_slices: true, transposes_sources: true }
    }

    fn longest_sequence(&self) -> usize {
        self.longest
    }

    fn configurations(&self, sequence: &Sequence, bounds: &Bounds) -> Result<Vec<Config>> {
        Reference.configurations(sequence, bounds)
    }

    fn prepare(&self, sequence: &Sequence, _: &Config) -> Result<Box<dyn Kernel>> {
        let kept = if self.forgets_kept_results { Vec::new() } else { sequence.kept.clone() };
        Ok(Box::new(OneByOne(Sequence { kept, ..sequence.clone() })))
    }
}

/// Memory that is a buffer of its own, as on a device without a flat address space.
struct NamedBuffer(HostMemory);

impl Allocation for NamedBuffer {
    fn start(&self) -> DevicePtr {
        DevicePtr { buffer: self.0.start().address() as u64, offset: 0 }
    }
}

struct OneByOne(Sequence);

impl Kernel for OneByOne {
    fn implementation(&self) -> String {
        "one by one".into()
    }

    unsafe fn launch(&self, queue: &dyn Queue, bindings: &Bindings<'_>) -> Result<()> {
        let Sequence { members, kept, .. } = &self.0;
        let memory = |problem: &Problem| HostMemory::zeroed(problem.dst().desc.span_bytes());
        let private: Vec<_> = self.0.problems().map(memory).collect::<Result<_>>()?;
        let locate = |link| match link {
            Link::Input(position) => bindings.input(position),
            Link::Result(member) if member + 1 == members.len() => bindings.dst,
            Link::Result(member) => {
                kept.binary_search(&member).map_or(private[member].start(), |at| bindings.kept(at))
            }
        };
        members.iter().enumerate().try_for_each(|(index, member)| {
            let input = &|position: usize| locate(member.reads[position]);
            let own = Bindings { input, dst: locate(Link::Result(index)), ..*bindings };
            // SAFETY: each binding is the caller's, or of private memory as large as its result.
            unsafe { Evaluation(member.problem.clone()).launch(queue, &own) }
        })
    }
}
