//! csrc/cuda/attention/cached_attention.cu.

use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::{VECTOR_BYTES, type_name};
use crate::backend::cuda::program::{Address, Arguments, Deferred, Definitions, Program};
use crate::backend::cuda::templates::template::Template;
use crate::backend::{Knob, Space};
use crate::error::{Result, supported};
use crate::op::{self, Op, Operand, Problem};

/// The most shared memory that a kernel may declare statically.
const STATIC_SHARED_BYTES: usize = 48 << 10;

pub(in super::super) struct CachedAttention;

pub(in super::super) struct Job<'a> {
    op: &'a op::CachedAttention,
    dst: &'a Operand,
    target: Target,
}

impl Job<'_> {
    fn blocks(&self, heads: u32, splits: u32) -> usize {
        let [batch, shared, ..] = self.op.cache_dims();
        batch * shared * (self.op.group() / heads as usize) * splits as usize
    }
}

impl Template<3> for CachedAttention {
    const NAME: &'static str = "cached_attention";
    type Job<'a> = Job<'a>;

    fn accept<'a>(problem: &'a Problem, target: &Target) -> Result<Option<Job<'a>>> {
        let Op::CachedAttention(op) = problem.op() else { return Ok(None) };
        supported!(
            [&op.past_key, &op.past_value].iter().all(|cache| cache.desc.alignment() >= VECTOR_BYTES),
            "the cache must be aligned to {VECTOR_BYTES} bytes"
        );
        Ok(Some(Job { op, dst: problem.dst(), target: *target }))
    }

    /// `heads` of a group share a block's loads, and `splits` blocks of `warps` divide the keys.
    fn space<'a>(job: &'a Job<'_>) -> Space<'a, 3> {
        let size = job.op.cache_dims()[3];
        let knobs = [
            Knob::new("heads", &[1, 2, 3, 4]),
            Knob::new("splits", &[1, 2, 4, 8]),
            Knob::new("warps", &[4, 8]),
        ];
        Space::new(Self::NAME, knobs)
            .require("the heads divide a group", |[heads, ..]| job.op.group().is_multiple_of(heads as usize))
            .require("only Hopper's blocks form clusters", |[_, splits, _]| {
                splits == 1 || job.target.has_wgmma
            })
            .require("each feature has a thread", move |[.., warps]| size <= 32 * warps as usize)
            .require("the partial results fit in shared memory", move |[heads, splits, warps]| {
                (warps + splits + 3) as usize * heads as usize * (size + 4) * size_of::<f32>()
                    <= STATIC_SHARED_BYTES
            })
    }

    /// Estimates the time from a thread's arithmetic, its rounds of loads and the merging, in about nanoseconds.
    fn cost(job: &Job<'_>, [heads, splits, warps]: [u32; 3]) -> f64 {
        let [_, _, capacity, size] = job.op.cache_dims();
        let rows = job.op.window.map_or(capacity, |window| window.min(capacity));
        let rounds = (rows * size.next_power_of_two()).div_ceil(1024 * (splits * warps) as usize) as f64;
        let sharing = job.blocks(heads, splits).div_ceil(job.target.multiprocessors) as f64;
        let arithmetic = sharing * f64::from(warps / 4) * f64::from(40 + 90 * heads);
        rounds * 400.0 + (rounds + 0.5) * arithmetic + if splits > 1 { 300.0 } else { 0.0 }
    }

    fn build(job @ Job { op, dst, .. }: &Job<'_>, [heads, splits, warps]: [u32; 3]) -> Result<Program> {
        let ([_, shared, capacity, size], rotary) = (op.cache_dims(), op.rotary.as_ref());
        let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
        let cluster = if splits > 1 { format!(" __cluster_dims__({splits}, 1, 1)") } else { String::new() };
        definitions.int("THREADS", 32 * warps).int("SPLITS", splits).int("HEADS", heads);
        definitions.line(format_args!("#define CLUSTER_ATTRIBUTE{cluster}"));
        definitions.int("SIZE", size).int("GROUP", op.group()).int("SHARED_HEADS", shared);
        definitions.int("ANGLES", rotary.map_or(0, |rotary| rotary.cos.dims()[1]));
        definitions.flag("INTERLEAVED", rotary.is_some_and(|rotary| rotary.interleaved));
        definitions.flag("HAS_WINDOW", op.window.is_some()).flag("HAS_SOFTCAP", op.softcap.is_some());
        definitions.flag("APPENDS", op.appends);

        for (name, each) in
            [("Query", &op.query), ("NewKey", &op.key), ("NewValue", &op.value), ("Result", dst)]
        {
            definitions.alias(name, type_name(each.dtype()));
            arguments.pointer(if name == "Result" { Address::Destination } else { Address::of(each) });
            each.desc.strides().iter().for_each(|&stride| _ = arguments.value(stride as i64));
        }
        let stride =
            |indices: &Operand| if indices.desc.len() == 1 { 0 } else { indices.desc.strides()[0] as i64 };
        arguments.pointer(Address::of(&op.past_key)).pointer(Address::of(&op.past_value));
        arguments.pointer(Address::of(&op.lengths)).value(stride(&op.lengths));
        // Without a rotation the kernel reads none of these three, and takes the position to be 0.
        let [cos, sin, positions] =
            rotary.map_or([&op.past_key, &op.past_key, &op.lengths], |it| [&it.cos, &it.sin, &it.positions]);
        arguments.pointer(Address::of(cos)).pointer(Address::of(sin)).pointer(Address::of(positions));
        arguments.value(stride(positions)).value(cos.dims()[0] as i64).defer(Deferred::IndexFault);
        arguments.value(capacity as i32).value(op.window.unwrap_or(capacity).min(capacity) as i32);
        arguments.value(op.scale).value(op.softcap.unwrap_or(0.0));
        for (name, each) in
            [("Cache", &op.past_key), ("Table", cos), ("Length", &op.lengths), ("Position", positions)]
        {
            definitions.alias(name, type_name(each.dtype()));
        }
        Ok(Program {
            file: "attention/cached_attention",
            implementation: format!("cached_attention:{heads}x{splits}x{warps}"),
            definitions,
            arguments,
            blocks: job.blocks(heads, splits),
            threads: 32 * warps as usize,
            shared_bytes: 0,
            prepass: None,
        })
    }
}
