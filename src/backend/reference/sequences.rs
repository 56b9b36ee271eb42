//! A reference that takes sequences, so that plans which join their steps are tested without a GPU.

use super::device::{Evaluation, Reference};
use crate::backend::host::HostMemory;
use crate::backend::{Addresses, Allocation, Backend, Bounds, Config, Kernel, Location, Queue};
use crate::error::Result;
use crate::op::{Link, Problem, Sequence};

/// Takes every sequence up to a length.
pub(crate) struct Joining {
    pub longest: usize,
    /// A fault for `verify` to find.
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
        Reference.allocate(bytes)
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Reference.queue()
    }

    fn configurations(&self, problem: &Problem, bounds: &Bounds) -> Result<Vec<Config>> {
        Reference.configurations(problem, bounds)
    }

    fn prepare(&self, problem: &Problem, config: &Config) -> Result<Box<dyn Kernel>> {
        Reference.prepare(problem, config)
    }

    fn longest_sequence(&self) -> usize {
        self.longest
    }

    fn sequence_configurations(&self, sequence: &Sequence, bounds: &Bounds) -> Result<Vec<Config>> {
        Reference.configurations(sequence.last(), bounds)
    }

    fn prepare_sequence(&self, sequence: &Sequence, _: &Config) -> Result<Box<dyn Kernel>> {
        let kept = if self.forgets_kept_results { Vec::new() } else { sequence.kept.clone() };
        Ok(Box::new(OneByOne(Sequence { kept, ..sequence.clone() })))
    }
}

struct OneByOne(Sequence);

impl Kernel for OneByOne {
    fn implementation(&self) -> String {
        "one by one".into()
    }

    unsafe fn launch(&self, queue: &dyn Queue, addresses: &Addresses<'_>) -> Result<()> {
        let Sequence { members, kept, .. } = &self.0;
        let memory = |problem: &Problem| HostMemory::zeroed(problem.dst().desc.span_bytes());
        let private: Vec<_> = self.0.problems().map(memory).collect::<Result<_>>()?;
        let address = |link| match link {
            Link::Input(position) => addresses.inputs[position],
            Link::Result(member) if member + 1 == members.len() => addresses.dst,
            Link::Result(member) => {
                kept.binary_search(&member).map_or(private[member].address(), |at| addresses.kept[at])
            }
        };
        members.iter().enumerate().try_for_each(|(index, member)| {
            let inputs: Vec<_> = member.reads.iter().copied().map(address).collect();
            let own = Addresses { inputs: &inputs, dst: address(Link::Result(index)), ..*addresses };
            // SAFETY: each address is the caller's, or of private memory as large as its result.
            unsafe { Evaluation(member.problem.clone()).launch(queue, &own) }
        })
    }
}
