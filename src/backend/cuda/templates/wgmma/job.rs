//! The layers that one kernel computes.

use std::ops::Range;

use super::source::{ALIGNMENT, Source};
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::Varying;
use crate::backend::cuda::templates::product::Product;
use crate::error::{Result, error};
use crate::op::{Link, Op, Problem, Sequence};

/// The accumulators of a wider back-to-back GEMM leave so few registers that it is faster as a kernel of its own.
const MAX_BACK_TO_BACK_COLUMNS: usize = 128;

/// A K this short gains nothing from split-K, which a kernel with several layers cannot use.
const SHORT_K: usize = 1024;

/// The work that the template has accepted, before any knob is set.
pub(in crate::backend::cuda::templates) struct Job<'a> {
    /// A dual GEMM: a product of the same shape, whose result `main`'s chain reads.
    pub(super) dual: Option<Layer<'a>>,
    pub(super) main: Layer<'a>,
    /// A back-to-back GEMM: a product whose source is `main`'s result.
    pub(super) back_to_back: Option<Layer<'a>>,
    /// Whether `dual` and `main` multiply the same source, as the halves of a gated linear layer do.
    pub(super) shares_source: bool,
    pub(super) sequence: Option<&'a Sequence>,
    pub(super) target: Target,
    /// Whether the code must serve any number of rows.
    pub(super) is_general: bool,
}

pub(super) struct Layer<'a> {
    pub product: Product<'a>,
    pub source: Source,
    repeats: usize,
}

impl<'a> Layer<'a> {
    fn of(problem: &'a Problem, target: &Target) -> Result<Option<Self>> {
        let Some(mut product) = Product::of(problem, true)? else { return Ok(None) };
        product.epilogue.take_column_constants();
        if !target.has_wgmma {
            return Err(error!(Unsupported, "it needs sm_90, and NVRTC 12.4 or later"));
        }
        let source = Source::of(&product.factor())?;
        product.constant_weights()?;
        if product.zero_point().tensor().is_some_and(|zero_points| zero_points.desc.len() > 1) {
            return Err(error!(Unsupported, "each row has a zero point of its own"));
        }
        if source.positions(source.allows_patches()).max(product.epilogue.columns()) >= 1 << 30 {
            return Err(error!(Unsupported, "there are 2^30 rows or columns, or more"));
        }
        Ok(Some(Self { repeats: product.factor().repeats, product, source }))
    }

    pub(super) fn columns(&self) -> usize {
        self.product.epilogue.columns()
    }

    /// The K of one column, in bytes.
    pub(super) fn depth(&self) -> usize {
        self.product.factor().depth()
    }

    /// The channels that one column multiplies, counted from the first that its tile reads.
    pub(super) fn channels_of(&self, column: usize, tile_n: usize) -> Range<usize> {
        let factor = self.product.factor();
        let first_of = |column: usize| column / (self.columns() / factor.groups) * factor.channels();
        let first = first_of(column) - first_of(column / tile_n * tile_n) / ALIGNMENT * ALIGNMENT;
        first..first + factor.channels()
    }

    /// The most channels that a tile reads.
    pub(super) fn span(&self, tile_n: usize) -> usize {
        if self.product.factor().groups == 1 {
            return self.source.channels;
        }
        let ends = (0..self.columns()).step_by(tile_n).map(|first| self.columns().min(first + tile_n));
        ends.map(|end| self.channels_of(end - 1, tile_n).end).max().unwrap_or(0)
    }

    /// The steps of the main loop for a tile that reads `span` channels.
    pub(super) fn steps(&self, span: usize, tile_k: usize) -> usize {
        self.repeats * span.div_ceil(tile_k) * self.source.window.taps()
    }

    pub(super) fn result_size(&self) -> usize {
        self.product.problem.dst().dtype().size()
    }

    /// The widest block of columns in the epilogue. Each of a quad's four threads stores 16 bytes of it.
    pub(super) fn max_block(&self) -> usize {
        64 / self.result_size().min(4)
    }

    /// The kinds of border, each of which has its own sums of weights; none if the zero point is 0.
    pub(super) fn borders(&self) -> usize {
        let kinds = [0, 1].map(|axis| self.source.border_windows(axis)).map(|(head, tail)| head + tail + 1);
        if self.product.zero_point().fixed() == Some(0) { 0 } else { kinds[0] * kinds[1] }
    }

    /// The size of a tile's constants: each column's scale, its offset, its sum of weights for each kind of border, and
    /// its values in the chain's column constants.
    pub(super) fn constant_bytes(&self, columns: usize) -> usize {
        (2 + self.borders() + self.product.epilogue.column_constants().len()) * columns * 4
    }

    fn is_conv(&self) -> bool {
        matches!(self.product.problem.op(), Op::Conv(_))
    }
}

impl<'a> Job<'a> {
    pub(super) fn of_problem(problem: &'a Problem, target: &Target) -> Result<Option<Self>> {
        let alone = |main| Self {
            dual: None,
            main,
            back_to_back: None,
            shares_source: false,
            sequence: None,
            target: *target,
            is_general: false,
        };
        let mut job = Layer::of(problem, target)?.map(alone);
        job.iter_mut().for_each(|job| job.main.product.epilogue.tabulate(0));
        Ok(job)
    }

    /// The job for the first `count` members of a sequence. Only dense integer layers with one tap are fused. The others
    /// are bound by the tensor cores, and have variants of their own.
    pub(in crate::backend::cuda::templates) fn of_members(
        sequence: &'a Sequence,
        count: usize,
        target: &Target,
    ) -> Result<Option<Self>> {
        let members = sequence.problems().take(count);
        // The most is a dual GEMM and the product that reads it.
        if count > 3 || members.clone().any(|problem| problem.op().product().is_none()) {
            return Ok(None);
        }
        let layers = members.map(|problem| Layer::of(problem, target));
        let Some(mut layers) = layers.collect::<Result<Option<Vec<_>>>>()? else { return Ok(None) };
        let is_plain = |layer: &Layer<'_>| {
            layer.source.window.taps() == 1
                && layer.product.split.is_none()
                && layer.product.factor().groups == 1
        };
        if layers.iter().any(|layer| !is_plain(layer) || layer.is_conv() != layers[0].is_conv()) {
            return Ok(None);
        }
        layers.iter_mut().enumerate().for_each(|(index, layer)| layer.product.epilogue.tabulate(index));
        let last = layers.len() - 1;
        let follows = results_read(sequence, last) == [(0, last - 1)]
            && layers[last].product.src.as_constant().is_none();
        let back_to_back = layers.pop_if(|_| follows);
        let (Some(mut main), dual) = (layers.pop(), layers.pop()) else { return Ok(None) };

        let is_wired = match (&dual, &results_read(sequence, usize::from(dual.is_some()))[..]) {
            (None, _) => count == sequence.members.len(),
            (Some(dual), &[(input, _)]) => {
                let same_shape = dual.product.problem.dst().dims() == main.product.problem.dst().dims();
                layers.is_empty()
                    && same_shape
                    && !sequence.kept.contains(&0)
                    && main.product.epilogue.forward(input, true)
            }
            _ => false,
        };
        let shares_source = dual.as_ref().is_some_and(|dual| {
            let source = |layer: &Layer<'_>, member: usize| {
                layer
                    .product
                    .src
                    .as_constant()
                    .is_none()
                    .then(|| (sequence.members[member].reads[0], layer.source.window))
            };
            source(dual, 0).is_some_and(|own| Some(own) == source(&main, 1))
        });
        let fits_back_to_back = back_to_back.as_ref().is_none_or(|back_to_back| {
            back_to_back.source.is_matrix()
                && back_to_back.columns() <= MAX_BACK_TO_BACK_COLUMNS
                && main.columns().is_multiple_of(64)
        });
        let (sequence, target) = (Some(sequence), *target);
        Ok((is_wired && fits_back_to_back).then_some(Self {
            dual,
            main,
            back_to_back,
            shares_source,
            sequence,
            target,
            is_general: false,
        }))
    }

    pub(super) fn generalize(&mut self) {
        self.is_general = true;
        for layer in self.dual.iter_mut().chain([&mut self.main]).chain(&mut self.back_to_back) {
            layer.product.epilogue.generalize(Varying::RowAlignment);
        }
    }

    pub(super) fn gains_by_fusing(&self) -> bool {
        let (row_tiles, columns) = (self.main.product.epilogue.rows().div_ceil(64), self.main.columns());
        let multiprocessors = self.target.multiprocessors;
        let needs_no_split = self.streamed().all(|layer| layer.depth() <= SHORT_K)
            || row_tiles * columns / 32 >= multiprocessors;
        // A block with a back-to-back GEMM computes whole rows, so there must be enough rows for every block.
        let fills_gpu = self.back_to_back.is_none() || row_tiles >= 2 * multiprocessors;
        self.sequence.is_none() || (needs_no_split && fills_gpu)
    }

    /// The layers whose sources go through the pipeline, in order.
    pub(super) fn streamed(&self) -> impl Iterator<Item = &Layer<'a>> + Clone {
        self.dual.iter().filter(|_| !self.shares_source).chain([&self.main])
    }

    /// The number of layers that each step of the main loop multiplies.
    pub(super) fn gemms_in_step(&self) -> usize {
        1 + usize::from(self.shares_source)
    }

    pub(super) fn layers(&self) -> impl Iterator<Item = &Layer<'a>> {
        self.dual.iter().chain([&self.main]).chain(&self.back_to_back)
    }

    pub(super) fn stores_main(&self) -> bool {
        self.back_to_back.is_none() || self.sequence.is_some_and(|sequence| !sequence.kept.is_empty())
    }

    /// The least that the kernel reads and writes.
    pub(super) fn memory_bytes(&self) -> usize {
        let rows = self.main.product.epilogue.rows();
        let read = self.streamed().map(|layer| {
            let factor = layer.product.factor();
            factor.desc.len().min(rows * factor.groups * layer.depth())
        });
        let results = self.layers().map(|layer| rows * layer.product.epilogue.bytes_in_row());
        let weights = self.layers().map(|layer| layer.columns() * layer.depth());
        let unstored = self.dual.iter().chain((!self.stores_main()).then_some(&self.main));
        read.chain(results).chain(weights).sum::<usize>()
            - unstored.map(|layer| rows * layer.columns() * layer.result_size()).sum::<usize>()
    }
}

/// Each input of a member that is an earlier result, with the member that gives it.
fn results_read(sequence: &Sequence, member: usize) -> Vec<(usize, usize)> {
    let result = |(input, link): (usize, &Link)| match *link {
        Link::Result(earlier) => Some((input, earlier)),
        Link::Input(_) => None,
    };
    sequence.members[member].reads.iter().enumerate().filter_map(result).collect()
}
