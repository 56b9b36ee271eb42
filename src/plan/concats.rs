//! Decides which concats need no kernel, because their parts can be written side by side in one buffer.
//!
//! If a concat only copies, that buffer is its result. If it also requantizes or has a chain, the buffer holds the parts
//! as their producers store them, and one pointwise step reads it with a scale and a zero point for each channel. Concats
//! that share parts, as those of a DenseNet block do, read slices of the same buffer.

use std::collections::{HashMap, HashSet};

use super::schedule::{Place, Schedule};
use super::usage::Usages;
use crate::error::Result;
use crate::graph::{Graph, Value, ViewOp};
use crate::op::{Op, Operand, Param, Problem, Quantization};
use crate::tensor::{DType, Quant, Tensor, TensorDesc};

/// Consecutive positions along one axis of a buffer.
#[derive(Clone, Copy, PartialEq)]
struct Slot {
    buffer: Place,
    axis: usize,
    start: usize,
    len: usize,
}

impl Slot {
    fn place(self) -> Place {
        let slice = ViewOp::Slice { axis: self.axis, start: self.start, len: self.len, step: 1 };
        self.buffer.viewed(&slice).expect("a slot lies inside its buffer")
    }
}

/// Where the parts of one concat lie side by side.
pub(super) struct Assembly {
    pub whole: Place,
    /// The parts that their producers write elsewhere, each with the slice that it must be copied to.
    pub copies: Vec<(Value, Place)>,
}

#[derive(Default)]
pub(super) struct Concats {
    /// The slot that each part is written to as soon as it has been computed.
    homes: HashMap<Value, Slot>,
    /// The assembly of each concat that is written in place. Any other concat runs as a kernel.
    pub assemblies: HashMap<Value, Assembly>,
}

impl Concats {
    /// Adds a temporary to `schedule` for each buffer. Later concats choose first, so that an earlier one finds its result
    /// or its parts inside a larger buffer.
    pub fn new(graph: &Graph, usages: &Usages, schedule: &mut Schedule) -> Result<Self> {
        let mut concats = Self::default();
        for (value, _) in graph.nodes().rev() {
            if let Some(concat) = Concat::of(graph, usages, value) {
                let assembly = concats.assemble(&concat, schedule)?;
                concats.assemblies.extend(assembly.map(|assembly| (value, assembly)));
            }
        }
        Ok(concats)
    }

    pub fn home(&self, value: Value) -> Option<Place> {
        self.homes.get(&value).map(|slot| slot.place())
    }

    fn assemble(&mut self, concat: &Concat<'_>, schedule: &mut Schedule) -> Result<Option<Assembly>> {
        let (is_copy, value) = (concat.problem.only_copies(), concat.value);
        // An output is row-major, which suits few producers, and would need a copy of its own otherwise.
        if is_copy && concat.usages[value].output.is_some() {
            return Ok(None);
        }
        if let Some(slot) = self.shared_slot(concat) {
            return Ok(Some(Assembly { whole: slot.place(), copies: Vec::new() }));
        }
        let buffer = match self.home(value).filter(|_| is_copy) {
            Some(home) => home,
            None => schedule.temporary(concat.buffer_layout()?),
        };
        let (mut housed, mut copies, mut seen, mut start) = (Vec::new(), Vec::new(), HashSet::new(), 0);
        for &part in &concat.parts {
            let slot = Slot { buffer, axis: concat.axis, start, len: concat.len(part) };
            start += slot.len;
            match seen.insert(part) && !self.homes.contains_key(&part) && concat.can_write(part, slot) {
                true => housed.push((part, slot)),
                false => copies.push((part, slot.place())),
            }
        }
        // One concat kernel beats many small copies, and beats any copy that a pointwise step must follow.
        let pays =
            if is_copy { copies.len() <= housed.len() } else { copies.is_empty() && concat.is_image() };
        if !pays {
            return Ok(None);
        }
        self.homes.extend(housed);
        Ok(Some(Assembly { whole: buffer, copies }))
    }

    /// The slot that the parts fill together, if a later concat has already put them side by side.
    fn shared_slot(&self, concat: &Concat<'_>) -> Option<Slot> {
        let first = self.homes.get(&concat.parts[0]).filter(|slot| slot.axis == concat.axis)?;
        concat.parts[1..].iter().try_fold(*first, |joined, part| {
            let next = self.homes.get(part)?;
            let follows = Slot { start: joined.start + joined.len, len: next.len, ..joined } == *next;
            follows.then_some(Slot { len: joined.len + next.len, ..joined })
        })
    }
}

/// A concat whose sources are values of one type, each with one scale and zero point or all without.
struct Concat<'a> {
    graph: &'a Graph,
    usages: &'a Usages,
    value: Value,
    problem: &'a Problem,
    axis: usize,
    /// Its sources, with a value in the place of consecutive slices that cover it.
    parts: Vec<Value>,
}

impl<'a> Concat<'a> {
    fn of(graph: &'a Graph, usages: &'a Usages, value: Value) -> Option<Self> {
        let problem = graph[value].problem()?;
        let Op::Concat { ref sources, axis } = *problem.op() else { return None };
        let is_alike = |source: &Operand| {
            source.dtype() == sources[0].dtype()
                && source.quantization.is_some() == sources[0].quantization.is_some()
                && (source.quantization.is_none() || source.dtype().is_int8())
                && source.fixed_quant().is_some()
                && source.as_constant().is_none()
                && !source.desc.is_empty()
        };
        sources.iter().all(is_alike).then_some(())?;
        let (mut parts, mut rest) = (Vec::new(), &graph[value].inputs()[..sources.len()]);
        while let Some(&first) = rest.first() {
            let (part, count) = rejoined(graph, rest, axis).unwrap_or((first, 1));
            parts.push(part);
            rest = &rest[count..];
        }
        Some(Self { graph, usages, value, problem, axis, parts })
    }

    fn len(&self, part: Value) -> usize {
        self.graph[part].dims()[self.axis]
    }

    /// Whether it or a part is an image, or a part is computed from one.
    fn is_image(&self) -> bool {
        let sources = self.parts.iter().filter_map(|&part| self.graph[part].inputs().first());
        let mut related = self.parts.iter().chain(sources).chain([&self.value]);
        let rank = self.graph[self.value].desc().rank();
        related.any(|&each| self.usages[each].is_image && self.graph[each].desc().rank() == rank)
    }

    fn buffer_layout(&self) -> Result<TensorDesc> {
        let (dtype, dims) = (self.graph[self.parts[0]].dtype(), self.graph[self.value].dims());
        match self.is_image() {
            true => self.usages.padded(TensorDesc::channels_last(dtype, dims)?, 1),
            false => self.usages.padded_for_products(self.value, TensorDesc::new(dtype, dims)?),
        }
    }

    /// Whether a step produces the part, and can write it to `slot` at no cost to itself or to its other readers.
    fn can_write(&self, part: Value, slot: Slot) -> bool {
        let node = &self.graph[part];
        let has_step = match (node.problem(), node.as_view()) {
            (Some(problem), _) => {
                !matches!(problem.op(), Op::Attention(_) | Op::CachedAttention(_) | Op::DynamicQuant { .. })
            }
            // A reshape of a transpose is nearly always a copy, as in a pixel shuffle.
            (_, Some(ViewOp::Reshape(_))) => {
                matches!(self.graph[node.inputs()[0]].as_view(), Some(ViewOp::Transpose(_)))
            }
            _ => false,
        };
        has_step
            && self.usages[part].output.is_none()
            && self.usages.reads_well_from(part, &slot.place().desc)
    }
}

/// The value that the first of `parts` cover in order as its slices along `axis`, and how many of them that takes.
fn rejoined(graph: &Graph, parts: &[Value], axis: usize) -> Option<(Value, usize)> {
    let (whole, mut covered) = (*graph[parts[0]].inputs().first()?, 0);
    for (position, &part) in parts.iter().enumerate() {
        let len = graph[part].dims()[axis];
        let next = ViewOp::Slice { axis, start: covered, len, step: 1 };
        (graph[part].as_view() == Some(&next) && graph[part].inputs() == [whole]).then_some(())?;
        covered += len;
        if covered == graph[whole].dims()[axis] {
            return Some((whole, position + 1));
        }
    }
    None
}

/// The operand that reads a concat's assembled sources from `desc`, each with its own scale and zero point.
pub(super) fn assembled(sources: &[Operand], axis: usize, desc: TensorDesc) -> Result<Operand> {
    if sources[0].quantization.is_none() {
        return Ok(desc.into());
    }
    let repeated = |src: &Operand| std::iter::repeat_n(src.fixed_quant(), src.dims()[axis]);
    let quants: Vec<_> = sources.iter().flat_map(repeated).flatten().collect();
    let mut dims = vec![1; desc.rank()];
    dims[axis] = quants.len();
    let table = |dtype: DType, field: fn(&Quant) -> f64| {
        let varies = quants.iter().any(|quant| field(quant) != field(&quants[0]));
        varies
            .then(|| Tensor::from_values(TensorDesc::new(dtype, &dims)?, quants.iter().map(field)))
            .transpose()
    };
    let scales = table(DType::F32, |quant| quant.scale.into())?;
    let zero_points = table(desc.dtype(), |quant| quant.zero_point.into())?;
    Ok(Operand::new(desc).quantized(Quantization {
        scale: scales.map_or(Param::Fixed(quants[0].scale), Param::from),
        zero_point: zero_points.map_or(Param::Fixed(quants[0].zero_point), Param::from),
    }))
}
