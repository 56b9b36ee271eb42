//! The definitions and arguments that wgmma.cu is given.

use super::job::Layer;
use super::pack::{MAX_DEPTH, Packing};
use super::shape::{Shape, Slots};
use crate::backend::cuda::epilogue::type_name;
use crate::backend::cuda::program::{Address, Arguments, Definitions, Hole, Program};
use crate::error::{Result, error};
use crate::tensor::DType;

/// Rows of results that the tiles running together come from, when they do not keep to a column.
const BAND_ROWS: usize = 2048;

/// With no more tiles across than this, tiles that run together share their operands in any order.
const FEW_ACROSS: usize = 8;

pub(super) fn program(shape: &Shape<'_>) -> Result<Program> {
    let job = shape.job;
    let slots = shape.slots().ok_or_else(|| error!(Invalid, "the rings do not fit in shared memory"))?;
    let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
    define_block(shape, slots, &mut definitions);

    let before = job.before.iter().map(|layer| ("Before", layer, shape.packing(), false));
    let main = [("Main", &job.main, shape.packing(), job.stores_main())];
    let after = job
        .after
        .iter()
        .zip(shape.follower_packing())
        .map(|(layer, packing)| ("After", layer, packing, true));
    for (index, (name, layer, packing, is_stored)) in before.chain(main).chain(after).enumerate() {
        let mut members = Definitions::default();
        define_layer(shape, layer, packing, index, members.flag("IS_STORED", is_stored));
        let mut append =
            |arguments: &mut Arguments| append_operands(shape, layer, packing, &mut members, arguments);
        match job.sequence {
            Some(sequence) => arguments.of_member(sequence, index, append)?,
            None => append(&mut arguments)?,
        }
        definitions.structure(name, &members);
    }
    arguments.value(shape.positions() as u32).value(shape.down() as u32).hole(Hole::Direction);
    Ok(Program {
        file: "wgmma/wgmma",
        implementation: implementation(shape),
        definitions,
        arguments,
        blocks: shape.blocks(),
        threads: shape.threads(),
        shared_bytes: shape.shared_bytes(slots),
    })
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

fn define_block(shape: &Shape<'_>, slots: Slots, definitions: &mut Definitions) {
    let (producer_registers, consumer_registers) = shape.handover().unwrap_or_default();
    let needs_bands = !shape.resident && shape.across() > FEW_ACROSS;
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
        .flag("PATCH", shape.patch)
        .flag("PREFETCH", shape.prefetches())
        .int("ACROSS", shape.across())
        .int("SWEEP", shape.sweep())
        .int("BAND", if needs_bands { BAND_ROWS / (shape.tile_m * shape.multicast) } else { 1 })
        .int("SOURCE_ROWS", shape.source_rows())
        .int("SOURCE_SLOTS", slots.sources)
        .int("WEIGHT_SLOTS", slots.weights)
        .int("CONSTANT_SLOTS", slots.constants)
        .int("MOST_CONSTANT_BYTES", shape.most_constant_bytes())
        .int("AFTER_BYTES", shape.follower_bytes())
        .int("SHARED_BYTES", shape.shared_bytes(slots))
        .line(format_args!("#define HAS_BEFORE {}", shape.job.before.iter().count()))
        .line(format_args!("#define TWINS {}", u8::from(shape.job.has_twins)))
        .line(format_args!("#define HAS_AFTER {}", shape.job.after.iter().count()))
        .line(format_args!("#define CLUSTER_ATTRIBUTE{cluster}"));
}

fn define_layer(
    shape: &Shape<'_>,
    layer: &Layer<'_>,
    packing: Packing,
    index: usize,
    members: &mut Definitions,
) {
    let (source, src) = (&layer.source, layer.sums.src);
    let [(head_y, tail_y), (head_x, tail_x)] = [0, 1].map(|axis| source.border_windows(axis));
    let is_streamed = shape.job.streamed().any(|streamed| std::ptr::eq(streamed, layer));
    let index = if shape.job.has_twins { 0 } else { index };
    let earlier_loads: usize = shape.job.streamed().take(index).map(|earlier| shape.loads_of(earlier)).sum();
    members
        .int("INDEX", index)
        .int("COLUMNS", packing.tile_n)
        .int("WIDEST_BLOCK", packing.widest_block)
        .int("LOOKAHEAD", shape.lookahead(layer).filter(|_| is_streamed).unwrap_or(0))
        .int("FORWARDED", layer.sums.epilogue.forwarded().map_or(-1, |load| load as i32))
        .int("EARLIER_LOADS", earlier_loads)
        .int("LOADS", shape.loads_of(layer))
        .alias("Source", type_name(src.dtype()))
        .flag("ZERO_POINT_IS_LOADED", src.zero_point().tensor().is_some())
        .flag("IS_MATRIX", source.is_matrix())
        .window(&source.window)
        .pair("RESULT", source.result)
        .pair("PITCH", source.pitch(shape.patch))
        .pair("HEAD", [head_y, head_x])
        .pair("TAIL", [tail_y, tail_x])
        .int("BORDERS", layer.borders())
        .line(instruction(src.dtype(), packing));
}

/// An `Operands` of wgmma.cu.
fn append_operands(
    shape: &Shape<'_>,
    layer: &Layer<'_>,
    packing: Packing,
    members: &mut Definitions,
    arguments: &mut Arguments,
) -> Result<()> {
    let (src, zero_point) = (layer.sums.src, layer.sums.src.zero_point());
    let map = layer.source.tensor_map(shape.tile_k.min(MAX_DEPTH), shape.source_rows(), shape.patch);
    match packing.source_in_registers {
        true => arguments.align(64).value([0_u64; 16]),
        false => arguments.hole(Hole::TensorMap(Address::of(src), map)),
    };
    layer.sums.epilogue.emit_as("Epilogue", false, members, arguments);
    arguments.pointer(packing.shared(layer, &shape.job.target)?);
    arguments.pointer(zero_point.tensor().map_or(Address::Nowhere, Address::of));
    arguments.value(zero_point.fixed().unwrap_or(0)).align(64);
    Ok(())
}

/// The `wgmma` for one slab, 32 deep. Inline assembly must name each accumulator, and C++ cannot count them out.
fn instruction(source: DType, packing: Packing) -> String {
    let (columns, count) = (packing.tile_n, packing.tile_n / 2);
    let list = |item: fn(usize) -> String| (0..count).map(item).collect::<Vec<_>>().join(", ");
    let (names, sums) = (list(|index| format!("%{index}")), list(|index| format!("\"+r\"(sums[{index}])")));
    let [accumulate, b, a0, a1, a2, a3] = [0, 1, 2, 3, 4, 5].map(|operand| count + operand);
    let (a_type, a_names, a_operands) = match packing.source_in_registers {
        true => {
            ("uint4", format!("{{%{a0}, %{a1}, %{a2}, %{a3}}}"), r#""r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w)"#)
        }
        false => ("u64", format!("%{a0}"), r#""l"(a)"#),
    };
    format!(
        r#"DEVICE static void multiply(u32 (&sums)[{count}], {a_type} a, u64 b, bool accumulate) {{
  asm volatile("{{ .reg .pred accumulate; setp.ne.u32 accumulate, %{accumulate}, 0;"
    " wgmma.mma_async.sync.aligned.m64n{columns}k32.s32.{source}.s8 {{{names}}}, {a_names}, %{b}, accumulate; }}"
    : {sums} : "r"(u32(accumulate)), "l"(b), {a_operands});
}}"#
    )
}
