//! The definitions and arguments that wgmma.cu is given.

use super::job::Layer;
use super::pack::{MAX_SWIZZLE_BYTES, Packing};
use super::shape::{Shape, Stages};
use crate::backend::cuda::epilogue::type_name;
use crate::backend::cuda::program::{Address, Arguments, Deferred, Definitions, Program};
use crate::backend::cuda::templates::instruction::Wgmma;
use crate::error::{Result, error};

/// The rows of the result in one group of rasterized tiles.
const RASTER_ROWS: usize = 2048;

/// With no more tiles along N than this, tiles that run together share their operands without rasterization.
const FEW_TILES_N: usize = 8;

pub(super) fn program(shape: &Shape<'_>) -> Result<Program> {
    let job = shape.job;
    let stages =
        shape.stages().ok_or_else(|| error!(Invalid, "the pipelines do not fit in shared memory"))?;
    let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
    define_block(shape, stages, &mut definitions);

    let dual = job.dual.iter().map(|layer| ("Dual", layer, shape.packing(), false));
    let main = [("Main", &job.main, shape.packing(), job.stores_main())];
    let back_to_back = job
        .back_to_back
        .iter()
        .zip(shape.back_to_back_packing())
        .map(|(layer, packing)| ("BackToBack", layer, packing, true));
    for (index, (name, layer, packing, is_stored)) in dual.chain(main).chain(back_to_back).enumerate() {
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
    arguments.value(shape.positions() as u32).value(shape.tiles_m() as u32).defer(Deferred::Direction);
    Ok(Program {
        file: "wgmma/wgmma",
        implementation: implementation(shape),
        definitions,
        arguments,
        blocks: shape.blocks(),
        threads: shape.warpgroups().threads(),
        shared_bytes: shape.shared_bytes(stages),
        prepass: job.main.product.prepass(),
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

/// Defines the block's constants. Most are the knob or the method of [`Shape`] of the same name, which explains them.
fn define_block(shape: &Shape<'_>, stages: Stages, definitions: &mut Definitions) {
    let (producer_registers, consumer_registers) = shape.warpgroups().register_split().unwrap_or_default();
    let is_rasterized = !shape.resident && shape.tiles_n() > FEW_TILES_N;
    let cluster = if shape.cluster() > 1 { " __cluster_dims__(CLUSTER, 1, 1)" } else { "" };
    definitions
        .int("TILE_M", shape.tile_m)
        .int("TILE_N", shape.tile_n)
        .int("TILE_K", shape.tile_k)
        .int("WARPGROUPS", shape.warpgroups)
        .int("CONSUMERS", shape.consumers)
        .int("THREADS", shape.warpgroups().threads())
        .int("OCCUPANCY", shape.occupancy)
        .int("PRODUCER_REGISTERS", producer_registers)
        .int("CONSUMER_REGISTERS", consumer_registers)
        .int("MULTICAST", shape.multicast)
        .int("SPLIT_K", shape.split_k)
        .flag("IS_FLOAT", shape.job.main.product.split.is_some())
        .flag("RESIDENT", shape.resident)
        .flag("PATCH", shape.patch)
        .flag("PREFETCH", shape.prefetches())
        .int("TILES_N", shape.tiles_n())
        .int("TILES_IN_WORK", shape.tiles_in_work())
        .int("RASTER_M", if is_rasterized { RASTER_ROWS / (shape.tile_m * shape.multicast) } else { 1 })
        .int("SOURCE_ROWS", shape.source_rows())
        .int("SOURCE_STAGES", stages.sources)
        .int("WEIGHT_STAGES", stages.weights)
        .int("CONSTANT_STAGES", stages.constants)
        .int("MAX_CONSTANT_BYTES", shape.max_constant_bytes())
        .int("BACK_TO_BACK_BYTES", shape.back_to_back_bytes())
        .int("SHARED_BYTES", shape.shared_bytes(stages))
        .line(format_args!("#define HAS_DUAL {}", shape.job.dual.iter().count()))
        .line(format_args!("#define SHARES_SOURCE {}", u8::from(shape.job.shares_source)))
        .line(format_args!("#define HAS_BACK_TO_BACK {}", shape.job.back_to_back.iter().count()))
        .line(format_args!("#define CLUSTER_ATTRIBUTE{cluster}"));
}

/// Defines the members of one layer's struct:
///
/// - `INDEX` is its position among the layers that go through the pipelines. `LOADS` counts its TMA loads of the
///   source for one tile, and `EARLIER_LOADS` those of the layers before it.
/// - `COLUMNS` is its tile's width. The epilogue finishes at most `MAX_BLOCK` of them at once, and its loads run
///   `LOOKAHEAD` columns ahead. `FORWARDED` is the load that the dual GEMM supplies, or -1.
/// - `COLUMN_LOADS` has a bit for each of the `COLUMN_CONSTANTS` loads that come with the weights.
/// - K runs over the source `REPEATS` times, once for each term of split float weights.
/// - A group has `GROUP_CHANNELS` bytes of input and `GROUP_COLUMNS` outputs. The latter is 0 if there is one group.
/// - `IS_MATRIX` says that TMA loads the source as a plain matrix, and not in im2col mode.
/// - `IS_STORED` is false for a result that only another layer of the kernel reads.
/// - `RESULT` is the size of the output image, and `PITCH` that of the grid that rows run over.
/// - `HEAD` and `TAIL` count the windows at each end of an axis that meet the padding, which make `BORDERS` kinds.
fn define_layer(
    shape: &Shape<'_>,
    layer: &Layer<'_>,
    packing: Packing,
    index: usize,
    members: &mut Definitions,
) {
    let (source, product, factor) = (&layer.source, &layer.product, layer.product.factor());
    let [(head_y, tail_y), (head_x, tail_x)] = [0, 1].map(|axis| source.border_windows(axis));
    let is_streamed = shape.job.streamed().any(|streamed| std::ptr::eq(streamed, layer));
    let index = if shape.job.shares_source { 0 } else { index };
    let earlier_loads: usize = shape.job.streamed().take(index).map(|earlier| shape.loads_of(earlier)).sum();
    members
        .int("INDEX", index)
        .int("COLUMNS", packing.tile_n)
        .int("MAX_BLOCK", packing.max_block)
        .int("LOOKAHEAD", shape.lookahead(layer).filter(|_| is_streamed).unwrap_or(0))
        .int("FORWARDED", layer.product.epilogue.forwarded().map_or(-1, |load| load as i32))
        .int(
            "COLUMN_LOADS",
            product.epilogue.column_constants().iter().map(|(load, _)| 1 << load).sum::<u32>(),
        )
        .int("COLUMN_CONSTANTS", product.epilogue.column_constants().len())
        .int("EARLIER_LOADS", earlier_loads)
        .int("LOADS", shape.loads_of(layer))
        .int("REPEATS", factor.repeats)
        .int("GROUP_COLUMNS", if factor.groups > 1 { layer.columns() / factor.groups } else { 0 })
        .int("GROUP_CHANNELS", factor.channels())
        .alias("Source", type_name(factor.desc.dtype()))
        .flag("ZERO_POINT_IS_LOADED", product.zero_point().tensor().is_some())
        .flag("IS_MATRIX", source.is_matrix())
        .window(&source.window)
        .pair("RESULT", source.result)
        .pair("PITCH", source.pitch(shape.patch))
        .pair("HEAD", [head_y, head_x])
        .pair("TAIL", [tail_y, tail_x])
        .int("BORDERS", layer.borders())
        .line(Wgmma {
            types: layer.product.types(),
            declares_floats: false,
            columns: packing.tile_n,
            a_in_registers: packing.source_in_registers,
            b_is_transposed: false,
        });
}

/// An `Operands` of wgmma.cu.
fn append_operands(
    shape: &Shape<'_>,
    layer: &Layer<'_>,
    packing: Packing,
    members: &mut Definitions,
    arguments: &mut Arguments,
) -> Result<()> {
    let zero_point = layer.product.zero_point();
    let map = layer.source.tensor_map(shape.tile_k.min(MAX_SWIZZLE_BYTES), shape.source_rows(), shape.patch);
    match packing.source_in_registers {
        true => arguments.align(64).value([0_u64; 16]),
        false => arguments.defer(Deferred::TensorMap(layer.product.factor_address(), map)),
    };
    layer.product.epilogue.emit_as("Epilogue", false, members, arguments);
    arguments.pointer(packing.shared(layer, &shape.job.target)?);
    arguments.pointer(zero_point.tensor().map_or(Address::Nowhere, Address::of));
    arguments.value(zero_point.fixed().unwrap_or(0)).align(64);
    Ok(())
}
