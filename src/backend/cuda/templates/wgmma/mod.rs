//! csrc/cuda/wgmma/: integer products on Hopper.

mod cost;
mod pack;
mod shape;
mod source;

use self::shape::Shape;
use self::source::Source;
use super::Template;
use super::sums::Sums;
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::type_name;
use crate::backend::cuda::program::{Address, Arguments, Definitions, Hole, Program};
use crate::backend::{Knob, Space};
use crate::error::{Result, error};
use crate::op::Problem;

const KNOBS: usize = 12;
type Setting = [u32; KNOBS];

const TILE_WIDTHS: &[u32] = &[16, 32, 48, 64, 96, 128, 144, 160, 176, 192, 224, 256];

/// The most rows in one copy of pixels.
const MAX_PATCH_ROWS: usize = 1024;

/// Rows of results that the tiles running together come from, when they do not keep to a column.
const BAND_ROWS: usize = 2048;

pub(super) struct Wgmma;

pub(super) struct Job<'a> {
    sums: Sums<'a>,
    source: Source,
    target: Target,
}

impl Job<'_> {
    /// The kinds of border, each of which has its own sums of weights; none if the zero point is 0.
    fn borders(&self) -> usize {
        let kinds = [0, 1].map(|axis| self.source.border_windows(axis)).map(|(head, tail)| head + tail + 1);
        if self.sums.src.zero_point().fixed() == Some(0) { 0 } else { kinds[0] * kinds[1] }
    }

    /// The columns over which each of a quad's threads stores 16 bytes.
    fn widest_block(&self) -> usize {
        64 / self.sums.problem.dst().dtype().size().min(4)
    }

    /// Registers for the chain's own intermediate values.
    fn chain_registers(&self) -> usize {
        if self.sums.epilogue.instructions() > 20 { 16 } else { 0 }
    }

    fn memory_bytes(&self) -> usize {
        let problem = self.sums.problem;
        let tensors =
            [self.sums.src, self.sums.weights, problem.dst()].into_iter().chain(problem.chain_operands());
        tensors.map(|operand| operand.desc.span_bytes()).sum()
    }
}

impl Template<KNOBS> for Wgmma {
    const NAME: &'static str = "wgmma";
    type Job<'a> = Job<'a>;

    fn accept<'a>(problem: &'a Problem, target: &Target) -> Result<Option<Job<'a>>> {
        let Some(sums) = Sums::of(problem)? else { return Ok(None) };
        if !target.is_hopper() {
            return Err(error!(Unsupported, "it needs sm_90"));
        }
        let source = Source::of(problem, &sums.src.desc)?;
        sums.constant_weights()?;
        if sums.src.zero_point().tensor().is_some_and(|zero_points| zero_points.desc.len() > 1) {
            return Err(error!(Unsupported, "each row has a zero point of its own"));
        }
        if source.positions(source.allows_patches()).max(sums.epilogue.columns()) >= 1 << 30 {
            return Err(error!(Unsupported, "there are 2^30 rows or columns, or more"));
        }
        Ok(Some(Job { sums, source, target: *target }))
    }

    fn space<'a>(job: &'a Job<'_>) -> Space<'a, KNOBS> {
        let knobs = [
            Knob::new("tile_m", &[64, 128, 192, 256]),
            Knob::new("tile_n", TILE_WIDTHS),
            Knob::new("tile_k", &[32, 64, 128]),
            Knob::new("groups", &[1, 2, 3, 4]),
            Knob::new("teams", &[1, 2, 3, 4]),
            Knob::new("occupancy", &[1, 2, 3]),
            Knob::new("multicast", &[1, 2]),
            Knob::new("split_k", &[1, 2, 4, 8]),
            Knob::new("resident", &[0, 1]),
            Knob::new("patch", &[0, 1]),
            Knob::new("prefetch", &[0, 1]),
            Knob { name: "stages", values: &[2, 3, 4, 6, 8, 16, 32], usual: 32..=32 },
        ];
        let rules: [(&str, fn(Shape<'_>) -> bool); 11] = [
            ("each warpgroup has whole slabs of 64 rows", |s| s.has_whole_slabs()),
            ("a multiprocessor has at most 4 multiplying warpgroups", |s| s.consumers() * s.occupancy <= 4),
            ("a patch needs several taps and a stride of 1", |s| !s.patch || s.job.source.allows_patches()),
            ("multicast, a split sum and resident weights exclude each other", |s| {
                usize::from(s.multicast > 1) + usize::from(s.split_k > 1) + usize::from(s.resident) <= 1
            }),
            ("each block of a split sum has a part of it, and one team", |s| {
                s.split_k == 1 || (s.split_k <= s.loads() && s.teams == 1)
            }),
            ("a patch has at most 1024 pixels", |s| s.source_rows() <= MAX_PATCH_ROWS),
            ("there is a block for each column of resident weights", |s| s.clusters() > 0),
            ("a thread's sums and operands fit in its registers", |s| s.lookahead().is_some()),
            ("a prefetch has a tensor to ask for, and a later turn", |s| {
                !s.prefetch || (s.job.sums.epilogue.element_sizes().count() > 1 && s.turns() > s.teams)
            }),
            ("each team has a tile, and resident weights a second use", |s| {
                s.turns() >= s.teams.max(1 + usize::from(s.resident))
            }),
            ("the rings fit in shared memory", |s| s.slots().is_some()),
        ];
        rules.into_iter().fold(Space::new(Self::NAME, knobs), |space, (rule, holds)| {
            space.require(rule, move |setting| holds(Shape::new(job, setting)))
        })
    }

    fn cost(job: &Job<'_>, setting: Setting) -> f64 {
        cost::cycles(&Shape::new(job, setting))
    }

    fn build(job: &Job<'_>, setting: Setting) -> Result<Program> {
        let shape = Shape::new(job, setting);
        let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
        let shared_bytes = define_block(&shape, &mut definitions)?;
        define_source(&shape, &mut definitions);
        define_instruction(&shape, &mut definitions);

        let (src, zero_point) = (job.sums.src, job.sums.src.zero_point());
        let map = job.source.tensor_map(shape.tile_k, shape.source_rows(), shape.patch);
        arguments.hole(Hole::TensorMap(Address::of(src), map));
        job.sums.epilogue.emit_as("Epilogue", false, &mut definitions, &mut arguments);
        arguments.pointer(Address::Constant(pack::pack(&shape)?));
        match zero_point.tensor() {
            Some(tensor) => arguments.pointer(Address::of(tensor)),
            None => arguments.value(0_u64),
        };
        arguments.value(zero_point.fixed().unwrap_or(0)).value(shape.positions() as u32);
        arguments.value(shape.down() as u32).hole(Hole::Direction);
        Ok(Program {
            file: "wgmma/wgmma",
            implementation: implementation(&shape),
            definitions,
            arguments,
            blocks: shape.blocks(),
            threads: shape.threads(),
            shared_bytes,
        })
    }
}

fn implementation(shape: &Shape<'_>) -> String {
    let Shape { tile_m, tile_n, tile_k, .. } = *shape;
    let features = [
        (shape.patch, "+patch"),
        (shape.resident, "+resident"),
        (shape.multicast > 1, "+multicast"),
        (shape.split_k > 1, "+split_k"),
    ];
    let features: String = features.into_iter().filter_map(|(is_on, name)| is_on.then_some(name)).collect();
    format!("wgmma:{tile_m}x{tile_n}x{tile_k}{features}")
}

/// Returns the block's shared memory.
fn define_block(shape: &Shape<'_>, definitions: &mut Definitions) -> Result<usize> {
    let (Some(slots), Some(lookahead)) = (shape.slots(), shape.lookahead()) else {
        return Err(error!(Invalid, "the block does not fit on a multiprocessor"));
    };
    let (producer_registers, consumer_registers) = shape.handover().unwrap_or_default();
    let band =
        if shape.resident || shape.across() <= 8 { 1 } else { BAND_ROWS / (shape.tile_m * shape.multicast) };
    let cluster = if shape.cluster() > 1 { " __cluster_dims__(CLUSTER, 1, 1)" } else { "" };
    definitions
        .int("TILE_M", shape.tile_m)
        .int("TILE_N", shape.tile_n)
        .int("TILE_K", shape.tile_k)
        .int("GROUPS", shape.groups)
        .int("TEAMS", shape.teams)
        .int("THREADS", shape.threads())
        .int("OCCUPANCY", shape.occupancy)
        .int("PRODUCER_REGISTERS", producer_registers)
        .int("CONSUMER_REGISTERS", consumer_registers)
        .int("MULTICAST", shape.multicast)
        .int("SPLIT_K", shape.split_k)
        .flag("RESIDENT", shape.resident)
        .int("ACROSS", shape.across())
        .int("BAND", band)
        .int("SOURCE_SLOTS", slots.sources)
        .int("WEIGHT_SLOTS", slots.weights)
        .int("CONSTANT_SLOTS", slots.constants)
        .int("SHARED_BYTES", shape.shared_bytes(slots))
        .int("WIDEST_BLOCK", shape.job.widest_block())
        .int("LOOKAHEAD", lookahead)
        .flag("PREFETCH", shape.prefetch)
        .line(format_args!("#define CLUSTER_ATTRIBUTE{cluster}"));
    Ok(shape.shared_bytes(slots))
}

fn define_source(shape: &Shape<'_>, definitions: &mut Definitions) {
    let (source, src) = (&shape.job.source, shape.job.sums.src);
    let [(head_y, tail_y), (head_x, tail_x)] = [0, 1].map(|axis| source.border_windows(axis));
    definitions
        .alias("Source", type_name(src.dtype()))
        .flag("ZERO_POINT_IS_LOADED", src.zero_point().tensor().is_some())
        .flag("IS_MATRIX", source.is_matrix())
        .flag("PATCH", shape.patch)
        .int("SOURCE_ROWS", shape.source_rows())
        .int("CHUNKS", shape.chunks())
        .pair("KERNEL", source.window.kernel)
        .pair("STRIDE", source.window.stride)
        .pair("DILATION", source.window.dilation)
        .pair("PAD", source.window.pad_before)
        .pair("RESULT", source.result)
        .pair("PITCH", source.pitch(shape.patch))
        .pair("HEAD", [head_y, head_x])
        .pair("TAIL", [tail_y, tail_x])
        .int("BORDERS", shape.job.borders());
}

/// Inline assembly must name each accumulator, and C++ cannot count them out.
fn define_instruction(shape: &Shape<'_>, definitions: &mut Definitions) {
    let (count, source) = (shape.tile_n / 2, shape.job.sums.src.dtype());
    let list = |item: fn(usize) -> String| (0..count).map(item).collect::<Vec<_>>().join(", ");
    let (names, operands) =
        (list(|index| format!("%{index}")), list(|index| format!("\"+r\"(sums[{index}])")));
    let [a, b, accumulate] = [count, count + 1, count + 2];
    definitions.line(format_args!("#define WGMMA_SUMS(sums) {operands}")).line(format_args!(
        "#define WGMMA \"{{ .reg .pred accumulate; setp.ne.u32 accumulate, %{accumulate}, 0; \
         wgmma.mma_async.sync.aligned.m64n{}k32.s32.{source}.s8 {{{names}}}, %{a}, %{b}, accumulate; }}\"",
        shape.tile_n
    ));
}
