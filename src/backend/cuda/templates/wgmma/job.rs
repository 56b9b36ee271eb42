//! The layers that one kernel computes.

use super::source::Source;
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::Varying;
use crate::backend::cuda::templates::sums::Sums;
use crate::error::{Result, error};
use crate::op::{Link, Op, Problem, Sequence};

/// The sums of a wider following layer leave so few registers that it is faster on its own.
const MAX_FOLLOWER_COLUMNS: usize = 128;

/// A sum this short gains nothing from being split, which two layers in one kernel cannot do.
const SHORT_SUM: usize = 1024;

pub(in crate::backend::cuda::templates) struct Job<'a> {
    /// A product of the same shape, whose result `main`'s chain reads.
    pub(super) before: Option<Layer<'a>>,
    pub(super) main: Layer<'a>,
    /// A product whose source is `main`'s result.
    pub(super) after: Option<Layer<'a>>,
    /// Whether `before` and `main` multiply the same source, as a gate's halves do.
    pub(super) has_twins: bool,
    pub(super) sequence: Option<&'a Sequence>,
    pub(super) target: Target,
    /// Whether the code must serve any number of rows.
    pub(super) is_general: bool,
}

pub(super) struct Layer<'a> {
    pub sums: Sums<'a>,
    pub source: Source,
}

impl<'a> Layer<'a> {
    fn of(problem: &'a Problem, target: &Target) -> Result<Option<Self>> {
        let Some(sums) = Sums::of(problem)? else { return Ok(None) };
        if !target.has_wgmma {
            return Err(error!(Unsupported, "it needs sm_90, and NVRTC 12.4 or later"));
        }
        let source = Source::of(problem, &sums.src.desc)?;
        sums.constant_weights()?;
        if sums.src.zero_point().tensor().is_some_and(|zero_points| zero_points.desc.len() > 1) {
            return Err(error!(Unsupported, "each row has a zero point of its own"));
        }
        if source.positions(source.allows_patches()).max(sums.epilogue.columns()) >= 1 << 30 {
            return Err(error!(Unsupported, "there are 2^30 rows or columns, or more"));
        }
        Ok(Some(Self { sums, source }))
    }

    pub(super) fn columns(&self) -> usize {
        self.sums.epilogue.columns()
    }

    /// The terms in each sum.
    pub(super) fn depth(&self) -> usize {
        self.source.channels * self.source.window.taps()
    }

    pub(super) fn result_size(&self) -> usize {
        self.sums.problem.dst().dtype().size()
    }

    /// The columns over which each of a quad's threads stores 16 bytes.
    pub(super) fn widest_block(&self) -> usize {
        64 / self.result_size().min(4)
    }

    /// The kinds of border, each of which has its own sums of weights; none if the zero point is 0.
    pub(super) fn borders(&self) -> usize {
        let kinds = [0, 1].map(|axis| self.source.border_windows(axis)).map(|(head, tail)| head + tail + 1);
        if self.sums.src.zero_point().fixed() == Some(0) { 0 } else { kinds[0] * kinds[1] }
    }

    /// For a tile of `columns`: their scales, their offsets, and their sums of weights for each kind of border.
    pub(super) fn constant_bytes(&self, columns: usize) -> usize {
        (2 + self.borders()) * columns * 4
    }

    fn is_conv(&self) -> bool {
        matches!(self.sums.problem.op(), Op::Conv(_))
    }
}

impl<'a> Job<'a> {
    pub(super) fn of_problem(problem: &'a Problem, target: &Target) -> Result<Option<Self>> {
        let alone = |main| Self {
            before: None,
            main,
            after: None,
            has_twins: false,
            sequence: None,
            target: *target,
            is_general: false,
        };
        Ok(Layer::of(problem, target)?.map(alone))
    }

    /// Only layers with one tap are joined: the others spend their time on sums, and have variants of their own.
    pub(super) fn of_sequence(sequence: &'a Sequence, target: &Target) -> Result<Option<Self>> {
        let layers = sequence.problems().map(|problem| Layer::of(problem, target));
        let Some(mut layers) = layers.collect::<Result<Option<Vec<_>>>>()? else { return Ok(None) };
        if layers.iter().any(|layer| layer.source.window.taps() > 1 || layer.is_conv() != layers[0].is_conv())
        {
            return Ok(None);
        }
        let last = layers.len() - 1;
        let follows =
            results_read(sequence, last) == [(0, last - 1)] && layers[last].sums.src.as_constant().is_none();
        let after = layers.pop_if(|_| follows);
        let (Some(mut main), before) = (layers.pop(), layers.pop()) else { return Ok(None) };

        let is_wired = match (&before, &results_read(sequence, usize::from(before.is_some()))[..]) {
            (None, _) => true,
            (Some(before), &[(input, _)]) => {
                let same_shape = before.sums.problem.dst().dims() == main.sums.problem.dst().dims();
                layers.is_empty()
                    && same_shape
                    && !sequence.kept.contains(&0)
                    && main.sums.epilogue.forward(input)
            }
            _ => false,
        };
        let has_twins = before.as_ref().is_some_and(|before| {
            let source = |layer: &Layer<'_>, member: usize| {
                layer
                    .sums
                    .src
                    .as_constant()
                    .is_none()
                    .then(|| (sequence.members[member].reads[0], layer.source.window))
            };
            source(before, 0).is_some_and(|own| Some(own) == source(&main, 1))
        });
        let can_follow = after.as_ref().is_none_or(|after| {
            after.source.is_matrix()
                && after.columns() <= MAX_FOLLOWER_COLUMNS
                && main.columns().is_multiple_of(64)
        });
        let (sequence, target) = (Some(sequence), *target);
        Ok((is_wired && can_follow).then_some(Self {
            before,
            main,
            after,
            has_twins,
            sequence,
            target,
            is_general: false,
        }))
    }

    pub(super) fn generalize(&mut self) {
        self.is_general = true;
        for layer in self.before.iter_mut().chain([&mut self.main]).chain(&mut self.after) {
            layer.sums.epilogue.generalize(Varying::RowAlignment);
        }
    }

    pub(super) fn gains_by_joining(&self) -> bool {
        let (row_tiles, columns) = (self.main.sums.epilogue.rows().div_ceil(64), self.main.columns());
        let multiprocessors = self.target.multiprocessors;
        let needs_no_split = self.streamed().all(|layer| layer.depth() <= SHORT_SUM)
            || row_tiles * columns / 32 >= multiprocessors;
        // A block with a follower computes whole rows, so there must be enough rows for every block.
        let fills_gpu = self.after.is_none() || row_tiles >= 2 * multiprocessors;
        self.sequence.is_none() || (needs_no_split && fills_gpu)
    }

    /// The layers whose sources go through the ring, in order.
    pub(super) fn streamed(&self) -> impl Iterator<Item = &Layer<'a>> + Clone {
        self.before.iter().filter(|_| !self.has_twins).chain([&self.main])
    }

    /// The layers that each step multiplies.
    pub(super) fn side_by_side(&self) -> usize {
        1 + usize::from(self.has_twins)
    }

    pub(super) fn layers(&self) -> impl Iterator<Item = &Layer<'a>> {
        self.before.iter().chain([&self.main]).chain(&self.after)
    }

    pub(super) fn stores_main(&self) -> bool {
        self.after.is_none() || self.sequence.is_some_and(|sequence| !sequence.kept.is_empty())
    }

    /// The least that the kernel reads and writes.
    pub(super) fn memory_bytes(&self) -> usize {
        let rows = self.main.sums.epilogue.rows();
        let read = self.streamed().map(|layer| layer.sums.src.desc.len().min(rows * layer.depth()));
        let results = self.layers().map(|layer| rows * layer.sums.epilogue.bytes_in_row());
        let weights = self.layers().map(|layer| layer.sums.weights.desc.len());
        let unstored = self.before.iter().chain((!self.stores_main()).then_some(&self.main));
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
