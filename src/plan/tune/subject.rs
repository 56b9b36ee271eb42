//! What is tuned, and the choices that tuning leaves for it.

use serde::{Deserialize, Serialize};

use crate::backend::{Bounds, Config, Device, DeviceKind, Pins};
use crate::fuse::Fuser;
use crate::graph::Graph;
use crate::op::Problem;
use crate::plan::Options;
use crate::tune::{Cache, Kind, Loaded, digest, migrate};

/// Unfused must be faster by this factor to be selected, since it also takes more memory and more launches.
const UNFUSED_HANDICAP: f64 = 1.05;

/// What is tuned. Tuning never changes it.
#[derive(Clone, Copy, Debug)]
pub enum Subject<'a> {
    /// One fused operation.
    Problem(&'a Problem),
    /// A whole model, as it was imported or built.
    Graph(&'a Graph),
}

/// What one device does with a subject, fused or unfused. Times are in microseconds.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Timing {
    /// The seconds that tuning was given, unless this was too far behind to be searched.
    pub budget_s: Option<f64>,
    /// A run with the device's own choices, on inputs that are already there, unless those do not run.
    pub untuned_us: Option<f64>,
    /// The same with the configurations in `steps`.
    pub us: f64,
    /// Copying the inputs to the device, and the outputs back.
    pub transfer_us: f64,
    /// The distinct kernels, in the order of their first use.
    pub steps: Vec<Choice>,
}

/// The configuration of the steps that have one signature.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Choice {
    /// Their [signature](Problem::signature), or those of several problems if they are fused across layers.
    pub problem: String,
    /// How they run.
    pub config: Config,
}

impl Timing {
    /// From inputs on the host to outputs on the host.
    pub fn total_us(&self) -> f64 {
        self.us + self.transfer_us
    }

    /// What selection minimizes. Only what was searched has had its results checked.
    pub(super) fn score(&self, fused: bool) -> Option<f64> {
        self.budget_s.map(|_| self.transfer_us + self.us * if fused { 1.0 } else { UNFUSED_HANDICAP })
    }
}

impl Cache {
    /// A whole plan's timing, unless the template of one of its steps has changed since.
    pub(super) fn timing(&self, key: &str) -> Option<Timing> {
        let Loaded { result, changes } = self.load::<Timing>(Kind::Plan, key)?;
        result.steps.iter().all(|step| changes.spare(&step.config)).then_some(result)
    }
}

pub(super) fn pins(choices: &[Choice]) -> Pins {
    let signature = |stored: &String| migrate::signature(stored).unwrap_or_else(|| stored.clone());
    choices.iter().map(|choice| (signature(&choice.problem), choice.config.clone())).collect()
}

impl Subject<'_> {
    /// The device, and whether to fuse, that tuning found fastest. `None` unless it was tuned on `first`, which
    /// stands for the devices present.
    pub fn preferred(self, first: &Device, options: &Options<'_>) -> Option<(Device, bool)> {
        let keys: Vec<_> =
            fusers(&options.fuser).map(|fuser| (self.key(&fuser), fuser.fuses_chains())).collect();
        let fastest = |device: Device| {
            let cache = Cache::of(&device, &options.bounds);
            let score = |(key, fused): &(String, bool)| {
                Some((cache.timing(key)?.score(*fused)?, device.clone(), *fused))
            };
            keys.iter().filter_map(score).min_by(|a, b| a.0.total_cmp(&b.0))
        };
        let own = fastest(first.clone())?;
        let later = DeviceKind::ALL.iter().skip_while(|&&kind| kind != first.kind()).skip(1);
        let others =
            later.filter(|&&kind| kind != DeviceKind::Reference).filter_map(|&kind| first.sibling(kind).ok());
        let all = [own].into_iter().chain(others.filter_map(fastest));
        all.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, device, fused)| (device, fused))
    }

    /// The configurations that tuning left for it.
    pub(in crate::plan) fn tuned(self, device: &Device, fuser: &Fuser, bounds: &Bounds) -> Option<Pins> {
        device.tuning_folder()?;
        let timing = Cache::of(device, bounds).timing(&self.key(fuser))?;
        timing.budget_s.map(|_| pins(&timing.steps))
    }

    /// Like a problem's signature, it leaves out the weights.
    pub(super) fn key(self, fuser: &Fuser) -> String {
        let fusion = if fuser.fuses_chains() { "fused" } else { "unfused" };
        match self {
            Self::Problem(problem) => format!("{}, {fusion}", problem.signature()),
            Self::Graph(graph) => {
                let keyed = migrate::graph_for_key(graph);
                let graph = keyed.as_ref().unwrap_or(graph);
                let wiring = graph.nodes().map(|(_, node)| format!("{} {:?}", node.desc(), node.inputs()));
                let nodes = digest(wiring.chain(graph.problems().map(|(_, problem)| problem.signature())));
                format!("graph {nodes}, {fusion}, {}", fuser.settings())
            }
        }
    }

    /// How its kernels are timed alone.
    pub(super) fn kernel_kind(self) -> Kind {
        match self {
            Self::Problem(_) => Kind::Problem,
            Self::Graph(_) => Kind::Step,
        }
    }

    /// The length of the first input's first axis.
    pub(super) fn samples(self) -> usize {
        let first = match self {
            Self::Problem(problem) => problem.inputs().first(),
            Self::Graph(graph) => graph.inputs().first().map(|port| graph[port.value].desc()),
        };
        first.and_then(|desc| desc.dims().first().copied()).unwrap_or(1)
    }
}

/// The fuser, and its baseline unless it is one.
pub(super) fn fusers(fuser: &Fuser) -> impl Iterator<Item = Fuser> {
    [fuser.clone()].into_iter().chain(fuser.fuses_chains().then(|| fuser.clone().without_chains()))
}
