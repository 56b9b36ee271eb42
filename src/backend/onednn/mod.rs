//! The processor and Intel GPUs, through oneDNN.
//!
//! A problem is [lowered](lower) to a [program] of oneDNN's primitives, usually one, and of our own [loops] for
//! whatever oneDNN has no exact primitive for.

mod api;
mod call;
mod chunks;
mod context;
mod loops;
mod lower;
mod program;
mod staging;
mod sycl;

use std::sync::Arc;

use self::api::Engine;
use self::context::OneDnn;
use self::lower::Template;
use self::sycl::{SyclMemory, SyclQueue};
use super::host::{HostMemory, HostQueue};
use super::{Allocation, Backend, Bounds, Config, Kernel, LayoutPreference, Location, Queue, Suitability};
use crate::error::{Result, error};
use crate::op::Sequence;
use crate::tensor::{DType, Memo};

/// The processor, with this many threads or with OpenMP's default number.
pub(super) fn open_cpu(threads: Option<usize>) -> Result<Arc<dyn Backend>> {
    Engine::cpu(threads).map(open)
}

pub(super) fn open_intel() -> Result<Arc<dyn Backend>> {
    Engine::intel().map(open)
}

fn open(engine: Arc<Engine>) -> Arc<dyn Backend> {
    Arc::new(OneDnn {
        engine,
        derivations: Memo::new(),
        compressed_weights: Memo::new(),
        chunks: Memo::new(),
    })
}

impl Backend for OneDnn {
    fn description(&self) -> String {
        self.engine.description()
    }

    fn location(&self) -> Location {
        if self.engine.is_asynchronous { Location::Intel } else { Location::Host }
    }

    fn has_gather_kernel(&self) -> bool {
        !self.engine.is_asynchronous
    }

    fn suitability(&self) -> Suitability {
        if self.engine.is_asynchronous { Suitability::DependsOnModel } else { Suitability::Always }
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Allocation>> {
        Ok(match self.location() {
            Location::Host => Box::new(HostMemory::zeroed(bytes)?),
            _ => Box::new(SyclMemory::zeroed(&self.engine, bytes)?),
        })
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(match self.location() {
            Location::Host => Box::new(HostQueue),
            _ => Box::new(SyclQueue::new(&self.engine)?),
        })
    }

    fn configurations(&self, sequence: &Sequence, bounds: &Bounds) -> Result<Vec<Config>> {
        let Some(problem) = sequence.only() else {
            let template =
                lower::sequence_template(self, sequence).filter(|name| bounds.allows_template(name));
            let none = || error!(Unsupported, "oneDNN has no allowed template that joins these problems");
            return Ok(vec![Config::plain(template.ok_or_else(none)?)]);
        };
        let templates = Template::suited_to(problem, self)?;
        // `single` may be very slow, so it is offered only when it is asked for by name.
        let asked_for = |template: &&Template| {
            bounds.allows_template(template.name())
                && (**template != Template::Single || !bounds.allows_template(Template::Fused.name()))
        };
        let configs: Vec<_> =
            templates.iter().filter(asked_for).map(|template| Config::plain(template.name())).collect();
        if configs.is_empty() {
            let names: Vec<_> = templates.iter().map(|template| template.name()).collect();
            return Err(error!(Unsupported, "oneDNN's templates for this problem are {}", names.join(", ")));
        }
        Ok(configs)
    }

    fn prepare(&self, sequence: &Sequence, config: &Config) -> Result<Box<dyn Kernel>> {
        let Some(problem) = sequence.only() else {
            if lower::sequence_template(self, sequence).is_none_or(|name| *config != Config::plain(name)) {
                return Err(error!(Invalid, "oneDNN cannot run this sequence as `{config}`"));
            }
            return Ok(Box::new(lower::sequence(self, sequence)?));
        };
        let templates = Template::suited_to(problem, self)?;
        let template = templates.into_iter().find(|template| Config::plain(template.name()) == *config);
        let template =
            template.ok_or_else(|| error!(Invalid, "oneDNN cannot run this problem as `{config}`"))?;
        lower::problem(self, problem, template, config.specialization())
    }

    fn longest_sequence(&self) -> usize {
        if self.engine.is_asynchronous { 2 } else { 3 }
    }

    fn layout_preference(&self) -> LayoutPreference {
        LayoutPreference { row_alignment: 1, pads_rgb: false, reads_slices: false, transposes_sources: false }
    }

    fn activation_type(&self, dtype: DType, _zero_point: i32) -> DType {
        // x86's 8-bit dot products multiply an unsigned source by signed weights.
        if dtype.is_int8() && !self.engine.is_gpu() { DType::U8 } else { dtype }
    }
}
