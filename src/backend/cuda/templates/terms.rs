//! csrc/cuda/split.cu: where the tensor cores read the 16-bit terms of an operand that comes with the run.

use super::factor::Factor;
use crate::backend::cuda::epilogue::{VECTOR_BYTES, type_name};
use crate::backend::cuda::program::{Address, Arguments, Definitions, Program};
use crate::backend::cuda::source::Source;
use crate::codegen::Axis;
use crate::error::{Result, supported};
use crate::op::{Operand, Problem, Window};
use crate::tensor::{DType, TensorDesc};

const THREADS: usize = 256;

/// The 16-bit elements in one access.
const VECTOR: usize = VECTOR_BYTES / 2;

/// With fewer channels than one MMA instruction sums, the taps are laid side by side (im2col).
const FEW_CHANNELS: usize = 16;

/// One operand of a float product as 16-bit terms: in place, or as split.cu writes them to the workspace.
pub(super) struct Terms {
    pub factor: Factor,
    /// The axis that is summed.
    axis: usize,
    /// The window that split.cu unfolds, or `None` if the operand is read in place.
    staging: Option<Window>,
    /// Where split.cu writes in the workspace.
    start: usize,
}

impl Terms {
    /// `pairs` counts the products of terms. See [`Split::new`](super::split::Split::new) for `can_repeat`.
    pub(super) fn of_source(
        problem: &Problem,
        src: &Operand,
        half: DType,
        pairs: usize,
        can_repeat: bool,
    ) -> Result<Self> {
        let axis = Factor::in_place(problem, src.desc).channel_axis();
        Self::new(problem, src, axis, half, pairs, can_repeat)
    }

    /// The weights of a matrix product, which follow the source in the workspace.
    pub(super) fn of_weights(
        problem: &Problem,
        weights: &Operand,
        half: DType,
        pairs: usize,
        source: &Self,
    ) -> Result<Self> {
        let start = source.staging.map_or(0, |_| source.factor.desc.len());
        Ok(Self { start, ..Self::new(problem, weights, weights.desc.rank() - 2, half, pairs, false)? })
    }

    fn new(
        problem: &Problem,
        operand: &Operand,
        axis: usize,
        half: DType,
        pairs: usize,
        can_repeat: bool,
    ) -> Result<Self> {
        let own = Factor::in_place(problem, operand.desc);
        let (window, channels) =
            (own.window.unwrap_or(Window::new([1; 2])), operand.dims()[axis] / own.groups);
        let unfolds = channels < FEW_CHANNELS && window.taps() > 1;
        let is_aligned = |(each, (dim, stride)): (usize, (usize, usize))| {
            if each == axis { stride == 1 } else { dim == 1 || stride.is_multiple_of(VECTOR) }
        };
        let is_in_place = operand.dtype() == half
            && (can_repeat || pairs == 1)
            && !unfolds
            && channels.is_multiple_of(VECTOR)
            && operand.desc.alignment() >= VECTOR_BYTES
            && operand.desc.axes().enumerate().all(is_aligned);
        let mut dims = operand.dims().to_vec();
        if is_in_place {
            let mut strides = Vec::from_iter(operand.desc.strides().iter().map(|stride| 2 * stride));
            (dims[axis], strides[axis]) = (2 * dims[axis], 1);
            let desc = TensorDesc::strided(DType::U8, &dims, &strides)?.aligned_to(operand.desc.alignment());
            return Ok(Self {
                factor: Factor { desc, repeats: pairs, ..own },
                axis,
                staging: None,
                start: 0,
            });
        }

        let [staging, rest] =
            if unfolds { [window, Window::new([1; 2])] } else { [Window::new([1; 2]), window] };
        dims[axis] = own.groups * pairs * 2 * (staging.taps() * channels).next_multiple_of(VECTOR);
        if unfolds {
            dims[2..].copy_from_slice(&problem.dst().dims()[2..]);
        }
        let desc =
            TensorDesc::dense(DType::U8, &dims, (0..dims.len()).filter(|&each| each != axis).chain([axis]))?;
        supported!(
            operand.desc.len().max(desc.len() / pairs / VECTOR_BYTES) < 1 << 30,
            "an operand of 2^30 elements or more must be aligned {half}, with the channels last"
        );
        let factor = Factor { desc, window: own.window.map(|_| rest), ..own };
        Ok(Self { factor, axis, staging: Some(staging), start: 0 })
    }

    pub(super) fn address(&self, operand: &Operand) -> Address {
        let staged = Address::Workspace(self.start..self.start + self.factor.desc.len());
        if self.staging.is_some() { staged } else { Address::of(operand) }
    }

    /// The kernel that writes the operand's term for each product of terms, unless it is read in place.
    pub(super) fn program(&self, operand: &Operand, half: DType, terms: &[usize]) -> Option<Program> {
        let (window, Factor { desc, groups, .. }) = (self.staging?, self.factor);
        let is_conv = self.factor.window.is_some();
        let source = if is_conv { Source::image(operand) } else { Source::along(operand, self.axis) };
        let rows = if is_conv {
            [0, 2, 3].map(|axis| Axis::of(&desc, axis)).into()
        } else {
            source.indexer.rows.clone()
        };
        let row_count = desc.len() / desc.dims()[self.axis];
        let (channels, vectors) =
            (source.columns() / groups, desc.dims()[self.axis] / groups / terms.len() / VECTOR_BYTES);
        // Where the source's rows are neighbours, as the pixels of planar images are, so are those of a warp.
        let is_planar = source.indexer.columns.stride(&operand.desc) != 1 && window.taps() == 1;
        let row_run = if is_planar { 16 } else { 1 };
        let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
        definitions
            .int("THREADS", THREADS)
            .int("AXES", rows.len())
            .int("ROW_RUN", row_run)
            .int("PAIRS", terms.len())
            .int("SOURCE_TERMS", terms.iter().rfold(0, |packed, term| packed << 2 | term))
            .flag("UNFOLDS", window.taps() > 1)
            .flag("READS_VECTORS", window.taps() == 1 && (groups == 1 || channels.is_multiple_of(VECTOR)))
            .alias("Half", type_name(half))
            .window(&window);
        source.emit("Source", &mut definitions, &mut arguments);
        arguments
            .pointer(self.address(operand))
            .extents(&rows)
            .divisor(vectors)
            .divisor(groups)
            .divisor(channels);
        arguments
            .value(row_count as u32)
            .value([2, 3].map(|axis| Axis::of(&operand.desc, axis).extent as u32));
        Some(Program {
            file: "split",
            implementation: if window.taps() > 1 { "im2col" } else { "split" }.into(),
            definitions,
            arguments,
            blocks: (row_count.next_multiple_of(row_run) * groups * vectors).div_ceil(THREADS),
            threads: THREADS,
            shared_bytes: 0,
            prepass: None,
        })
    }
}
