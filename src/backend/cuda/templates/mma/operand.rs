//! The host side of csrc/cuda/mma/operand.cuh: the source and the weights as lines of bytes along the summed axis.

use crate::backend::cuda::program::{Address, Arguments, Definitions};
use crate::backend::cuda::templates::factor::Factor;
use crate::backend::cuda::templates::product::Product;
use crate::codegen::Axis;
use crate::error::Result;
use crate::op::{Op, Param, Problem, Window};
use crate::tensor::{DType, Tensor, TensorDesc};

/// The widest access, which packed lines are padded to.
const CHUNK: usize = 16;

/// A problem as `groups` products of `rows` by `depth` and `depth` by `columns`.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub groups: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
}

impl Shape {
    pub(super) fn of(product: &Product<'_>) -> Self {
        let (rows, columns, weights) =
            (product.epilogue.rows(), product.epilogue.columns(), &product.weights.desc);
        let depth = product.factor().depth();
        if let Op::Conv(conv) = product.problem.op() {
            return Self { groups: conv.groups, rows, columns: columns / conv.groups, depth };
        }
        // Matrices that share their weights are one tall matrix.
        let groups =
            if weights.is_one_matrix() { 1 } else { rows / product.src.dims()[product.src.desc.rank() - 2] };
        Self { groups, rows: rows / groups, columns, depth }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Source,
    Weights,
}

/// Where each line of a tensor starts: the extent and stride of each axis that lines run over, the slowest first.
struct StridedIndexer(Vec<(usize, usize)>);

impl StridedIndexer {
    /// The factor has the shape of the operand in that role.
    fn new(problem: &Problem, role: Role, factor: &Factor) -> Result<Self> {
        let (dst, desc, strides) = (problem.dst().dims(), &factor.desc, factor.desc.strides());
        let axes = match (factor.window, role) {
            (Some(window), Role::Source) => vec![
                (factor.groups, factor.channels() * strides[1]),
                (dst[0], strides[0]),
                (dst[2], window.stride[0].wrapping_mul(strides[2])),
                (dst[3], window.stride[1].wrapping_mul(strides[3])),
            ],
            (Some(_), Role::Weights) => vec![(dst[1], strides[0])],
            _ => {
                let batch = dst.len() - 2;
                let whole = desc.broadcast_to(&[&dst[..batch], &desc.dims()[desc.rank() - 2..]].concat())?;
                let depth_axis = if role == Role::Source { batch + 1 } else { batch };
                // Weights that the batch shares are one matrix, however long the batch is.
                let is_shared = role == Role::Weights && desc.is_one_matrix();
                whole
                    .axes()
                    .enumerate()
                    .skip(if is_shared { batch } else { 0 })
                    .filter(|(axis, _)| *axis != depth_axis)
                    .map(|(_, axis)| axis)
                    .collect()
            }
        };
        let (extents, strides): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
        let lines = TensorDesc::strided(DType::U8, &extents, &strides)?;
        let merged = Axis::merged([&lines], 0..lines.rank());
        Ok(Self(merged.iter().map(|axis| (axis.extent, axis.stride(&lines))).collect()))
    }

    fn append_to(&self, start: Address, arguments: &mut Arguments) {
        arguments.pointer(start);
        for &(extent, _) in &self.0 {
            arguments.divisor(extent);
        }
        for &(_, stride) in &self.0 {
            arguments.value(stride as u64);
        }
    }
}

/// How one operand of the product lies in memory.
pub(super) struct MmaOperand {
    desc: TensorDesc,
    element: DType,
    lines: StridedIndexer,
    zero_points: (Address, StridedIndexer),
    has_zero_point: bool,
    window: Window,
    /// The windows, the pixels, and the bytes between pixels, down and across.
    windows: [usize; 2],
    image: [usize; 2],
    pixel_strides: [usize; 2],
    channels: usize,
    channel_stride: usize,
}

impl MmaOperand {
    /// The operand in that role, as it lies in memory.
    pub(super) fn in_place(product: &Product<'_>, role: Role) -> Result<Self> {
        let (problem, weights) = (product.problem, product.weights);
        let (factor, element, zero_point) = match role {
            Role::Source => (product.factor(), product.types()[0], product.zero_point()),
            Role::Weights => match product.weight_terms() {
                Some(terms) => (terms.factor, product.types()[1], &Param::Fixed(0)),
                None => (Factor::in_place(problem, weights.desc), weights.dtype(), weights.zero_point()),
            },
        };
        let desc = factor.desc;
        let (dims, strides, dst) = (desc.dims(), desc.strides(), problem.dst().dims());
        let depth_axis = desc.rank() - if role == Role::Source { 1 } else { 2 };
        let matrix = Self {
            desc,
            element,
            lines: StridedIndexer::new(problem, role, &factor)?,
            zero_points: zero_points(problem, role, zero_point, &factor)?,
            has_zero_point: zero_point.fixed() != Some(0),
            // Each repetition of a matrix is a tap at the same address.
            window: Window::new([1, factor.repeats]),
            windows: [1; 2],
            image: [1; 2],
            pixel_strides: [0; 2],
            channels: dims[depth_axis],
            channel_stride: strides[depth_axis],
        };
        let Some(window) = factor.window else { return Ok(matrix) };
        Ok(Self {
            window: if role == Role::Source { window } else { Window::new(window.kernel) },
            windows: [dst[2], dst[3]],
            image: [dims[2], dims[3]],
            pixel_strides: [strides[2], strides[3]],
            channels: if role == Role::Source { factor.channels() } else { dims[1] },
            channel_stride: strides[1],
            ..matrix
        })
    }

    /// Constant weights as [`pack`] lays them out, with elements of `dtype`.
    pub(super) fn packed(product: &Product<'_>, depth: usize, dtype: DType) -> Result<Self> {
        let (pitch, mut dims) = (pitch(depth), product.weights.dims().to_vec());
        let desc = if let Op::Conv(_) = product.problem.op() {
            TensorDesc::new(DType::U8, &[dims[0], pitch])?
        } else {
            let batch = dims.len() - 2;
            dims[batch] = pitch;
            TensorDesc::dense(DType::U8, &dims, (0..batch).chain([batch + 1, batch]))?
        };
        Ok(Self {
            desc,
            element: dtype,
            lines: StridedIndexer::new(
                product.problem,
                Role::Weights,
                &Factor::in_place(product.problem, desc),
            )?,
            window: Window::new([1; 2]),
            pixel_strides: [0; 2],
            channels: pitch,
            channel_stride: 1,
            ..Self::in_place(product, Role::Weights)?
        })
    }

    /// The bytes along the depth that can be one aligned access.
    pub(super) fn access(&self) -> usize {
        let widest = if self.has_tails() {
            CHUNK
        } else {
            1 << (self.line_alignment() | self.channels).trailing_zeros()
        };
        if self.channel_stride == 1 && widest >= 4 { widest } else { 1 }
    }

    /// A power of two, up to a chunk, that divides the address of each line and of each pixel.
    fn line_alignment(&self) -> usize {
        let strides = self.lines.0.iter().map(|axis| axis.1).chain(self.pixel_strides);
        1 << strides.fold(CHUNK | self.desc.alignment(), |bits, stride| bits | stride).trailing_zeros()
    }

    /// Whether each line is one aligned run of bytes that ends inside a chunk, as a padded row is.
    fn has_tails(&self) -> bool {
        let is_one_run = self.channel_stride == 1 && self.window.taps() == 1 && !self.window.is_padded();
        is_one_run && self.line_alignment() == CHUNK && !self.channels.is_multiple_of(CHUNK)
    }

    /// The registers that a thread keeps for each line that it copies.
    pub(super) fn line_registers(&self) -> usize {
        2 + usize::from(self.is_huge()) + 2 * usize::from(self.window.is_padded())
    }

    fn is_huge(&self) -> bool {
        u32::try_from(self.desc.span_bytes()).is_err()
    }

    /// Defines the type `name`, and appends one to the arguments.
    pub(super) fn emit(
        &self,
        name: &str,
        start: Address,
        definitions: &mut Definitions,
        arguments: &mut Arguments,
    ) {
        let (window, (zero_points, zero_point_lines)) = (&self.window, &self.zero_points);
        let (element, offset) = (self.element, if self.is_huge() { "u64" } else { "u32" });
        let (access, has_tails, has_taps) = (self.access(), self.has_tails(), window.taps() > 1);
        let padding = match (window.is_padded(), self.has_zero_point) {
            (false, _) => "Padding::NONE",
            (true, false) => "Padding::ZEROS",
            (true, true) => "Padding::ZERO_POINT",
        };
        let (axes, zero_point_axes) = (self.lines.0.len(), zero_point_lines.0.len());
        definitions.alias(
            name,
            format!(
                "Operand<{element}, {offset}, {access}, {has_tails}, {has_taps}, {padding}, {axes}, {zero_point_axes}>"
            ),
        );

        self.lines.append_to(start, arguments);
        zero_point_lines.append_to(zero_points.clone(), arguments);
        let bytes = |pixels: [usize; 2], axis: usize| {
            (pixels[axis] as u64).wrapping_mul(self.pixel_strides[axis] as u64)
        };
        for axis in 0..2 {
            arguments.divisor(self.windows[axis]).value(bytes(window.dilation, axis));
            for pixels in [window.stride, window.dilation, window.pad_before, self.image] {
                arguments.value(pixels[axis] as u32);
            }
        }
        arguments.divisor(self.channels).divisor(window.kernel[1]).value(self.channel_stride as u64);
        arguments.value(bytes(window.pad_before, 0).wrapping_add(bytes(window.pad_before, 1)));
        arguments.value((self.channels * window.taps()) as u32).align(8);
    }
}

fn zero_points(
    problem: &Problem,
    role: Role,
    zero_point: &Param<i32>,
    factor: &Factor,
) -> Result<(Address, StridedIndexer)> {
    Ok(match zero_point {
        Param::Fixed(value) => {
            (Address::Constant(Tensor::new(&[], &[*value as u8])?), StridedIndexer(vec![(1, 0)]))
        }
        Param::Tensor(tensor) => (
            Address::of(tensor),
            StridedIndexer::new(
                problem,
                role,
                &Factor { desc: tensor.desc.broadcast_to(factor.desc.dims())?, ..*factor },
            )?,
        ),
    })
}

fn pitch(depth: usize) -> usize {
    depth.max(1).next_multiple_of(CHUNK)
}

/// Row-major lines of `depth` bytes, each padded with zeros so that it is read in whole chunks.
pub(super) fn pack(lines: Tensor, depth: usize) -> Result<Tensor> {
    if depth == pitch(depth) {
        return Ok(lines);
    }
    let count = lines.desc().len().checked_div(depth).unwrap_or(0);
    let mut packed = Tensor::zeros(TensorDesc::new(lines.dtype(), &[count.max(1), pitch(depth)])?)?;
    for (to, from) in packed.bytes_mut().chunks_mut(pitch(depth)).zip(lines.bytes().chunks(depth.max(1))) {
        to[..depth].copy_from_slice(from);
    }
    Ok(packed)
}
