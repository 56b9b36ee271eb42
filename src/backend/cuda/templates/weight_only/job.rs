//! The problems that one weight-only kernel computes.

use super::format::{Format, steps};
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::{Epilogue, Varying};
use crate::backend::cuda::program::{Address, Arguments, Definitions};
use crate::backend::cuda::source::Source;
use crate::backend::cuda::templates::Work;
use crate::codegen::Chain;
use crate::error::{Result, supported};
use crate::op::{Binary, Link, Normalization, Op, Operand, Param, Problem, QuantizedWeights, Sequence};
use crate::tensor::Tensor;

/// The most rows that fit in the columns of one `mma.sync`.
pub(super) const FEW_ROWS: usize = 8;

/// The elements in one access to the source.
pub(super) const VECTOR: usize = 8;

/// The work that a template has accepted, before any knob is set. The members come in the order norm, dual, main.
pub(in crate::backend::cuda::templates) struct Job<'a> {
    /// A norm whose result is the source.
    pub(super) norm: Option<Norm<'a>>,
    /// A dual GEMM: a product of the same source and shape, whose result `main`'s chain reads.
    pub(super) dual: Option<Layer<'a>>,
    pub(super) main: Layer<'a>,
    pub(super) sequence: Option<&'a Sequence>,
    pub(super) target: Target,
}

pub(super) struct Norm<'a> {
    src: &'a Operand,
    pub kind: Normalization,
    pub epsilon: f32,
    pub epilogue: Epilogue,
}

pub(super) struct Layer<'a> {
    pub problem: &'a Problem,
    pub src: &'a Operand,
    pub weights: QuantizedWeights<'a>,
    pub format: Format,
    /// Its chain starts with the bias, and before that with any scales that the packed weights do not hold.
    pub epilogue: Epilogue,
}

impl<'a> Layer<'a> {
    fn of(problem: &'a Problem) -> Result<Option<Self>> {
        let (Some(weights), Some((src, stored, bias))) =
            (problem.op().quantized_weights(), problem.op().product())
        else {
            return Ok(None);
        };
        let format = Format::new(&weights, src.dtype());
        let scales = match stored.scale() {
            _ if format.has_scales => None,
            Param::Fixed(scale) => Some(Tensor::new(&[], &[*scale])?.into()),
            Param::Tensor(scales) => Some((**scales).clone()),
        };
        let before =
            [scales.map(|scales| (Binary::Mul, scales)), bias.map(|bias| (Binary::Add, bias.clone()))];
        let chain = Chain::after_accumulators(problem, &Vec::from_iter(before.into_iter().flatten()))?;
        let epilogue = Epilogue::along(chain, problem.dst().desc.rank() - 1);
        supported!(
            epilogue.rows().max(weights.columns).max(weights.depth) < 1 << 30,
            "M, N or K is 2^30 or more"
        );
        Ok(Some(Self { problem, src, weights, format, epilogue }))
    }

    /// Defines the epilogue's type as `name`, and appends a `Layer` of weight_tile.cuh.
    pub(super) fn emit(
        &self,
        name: &str,
        target: &Target,
        definitions: &mut Definitions,
        arguments: &mut Arguments,
    ) -> Result<()> {
        self.epilogue.emit_as(name, false, definitions, arguments);
        arguments
            .pointer(Address::Packed(self.format.shared(&self.weights, target)?))
            .value(self.format.step_bytes(self.weights.columns) as u64)
            .value(self.epilogue.first_affine().map(|number| number as f32))
            .value(u32::from(self.format.fixed_zero_point(&self.weights)))
            .align(8);
        Ok(())
    }
}

/// What the kernels run: a product alone, or with the problems before it.
pub(in crate::backend::cuda::templates) trait HasWeights: Work {
    fn job(&self, target: &Target) -> Result<Option<Job<'_>>>;
}

impl HasWeights for Problem {
    fn job(&self, target: &Target) -> Result<Option<Job<'_>>> {
        Ok(Layer::of(self)?.map(|main| Job { norm: None, dual: None, main, sequence: None, target: *target }))
    }
}

impl HasWeights for Sequence {
    fn job(&self, target: &Target) -> Result<Option<Job<'_>>> {
        let Some(mut main) = Layer::of(self.last())? else { return Ok(None) };
        let (last, first) = (self.members.len() - 1, &self.members[0].problem);
        let norm = match *first.op() {
            Op::Norm { ref src, kind, epsilon } => {
                let epilogue = Epilogue::along(Chain::after_op(first)?, src.desc.rank() - 1);
                Some(Norm { src, kind, epsilon, epilogue })
            }
            _ => None,
        };
        // A product's source is its first input, unless it is a constant.
        let source_of = |layer: &Layer<'_>, member: usize| {
            layer.src.as_constant().is_none().then(|| self.members[member].reads[0])
        };
        let other_results = |member: usize| {
            let reads = self.members[member].reads.iter().copied().enumerate().skip(1);
            Vec::from_iter(reads.filter(|(_, link)| matches!(link, Link::Result(_))))
        };
        let (source, first_product) = (source_of(&main, last), usize::from(norm.is_some()));
        let reads_source = match source {
            Some(Link::Result(0)) => norm.is_some() && main.weights.depth.is_multiple_of(VECTOR),
            Some(Link::Input(_)) => norm.is_none(),
            _ => false,
        };
        if !reads_source || !other_results(first_product).is_empty() {
            return Ok(None);
        }
        let dual = match (last - first_product, &other_results(last)[..]) {
            (0, []) => None,
            (1, &[(input, link)]) if link == Link::Result(first_product) => {
                let Some(dual) = Layer::of(&self.members[first_product].problem)? else { return Ok(None) };
                let is_twin = source_of(&dual, first_product) == source
                    && dual.format == main.format
                    && dual.problem.dst().dims() == main.problem.dst().dims();
                if !is_twin || self.kept.contains(&first_product) || !main.epilogue.forward(input, true) {
                    return Ok(None);
                }
                Some(dual)
            }
            _ => return Ok(None),
        };
        Ok(Some(Job { norm, dual, main, sequence: Some(self), target: *target }))
    }
}

impl<'a> Job<'a> {
    pub(super) fn rows(&self) -> usize {
        self.main.epilogue.rows()
    }

    pub(super) fn columns(&self) -> usize {
        self.main.weights.columns
    }

    pub(super) fn steps(&self) -> usize {
        steps(self.main.weights.depth)
    }

    pub(super) fn layers(&self) -> impl Iterator<Item = &Layer<'a>> {
        self.dual.iter().chain([&self.main])
    }

    /// The rows that the kernel reads from memory.
    pub(super) fn source(&self) -> Source<'a> {
        let src = self.norm.as_ref().map_or(self.main.src, |norm| norm.src);
        Source::along(src, src.desc.rank() - 1)
    }

    pub(super) fn generalize(&mut self) {
        let layers = self.dual.iter_mut().chain([&mut self.main]).map(|layer| &mut layer.epilogue);
        for epilogue in layers.chain(self.norm.as_mut().map(|norm| &mut norm.epilogue)) {
            epilogue.generalize(Varying::RowAlignment);
        }
    }

    /// The tiles along M and along N: a `TileGrid` of weight_tile.cuh.
    pub(super) fn grid(&self, tile_m: usize, tile_n: usize) -> [usize; 2] {
        [self.rows().div_ceil(tile_m), self.columns().div_ceil(tile_n)]
    }

    /// Appends what `emit` does, whose addresses are those of one member's problem.
    pub(super) fn of_member<T>(
        &self,
        member: usize,
        arguments: &mut Arguments,
        emit: impl FnOnce(&mut Arguments) -> T,
    ) -> T {
        match self.sequence {
            Some(sequence) => arguments.of_member(sequence, member, emit),
            None => emit(arguments),
        }
    }
}
