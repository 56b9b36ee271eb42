//! An estimate of a configuration's time, in cycles.

use super::shape::Shape;

pub(super) fn cycles(shape: &Shape<'_>) -> f64 {
    let Some(slots) = shape.slots() else { return f64::INFINITY };
    let (job, split) = (shape.job, shape.split_k);
    let (steps, loads) = (shape.steps().div_ceil(split) as f64, shape.loads().div_ceil(split) as f64);
    let (tile_m, tile_n) = (shape.tile_m as f64, shape.tile_n as f64);
    let blocks_on_sm = shape.blocks().div_ceil(job.target.multiprocessors);
    let tiles = (shape.down() * shape.across() * shape.cluster())
        .div_ceil(shape.blocks().min(job.target.multiprocessors)) as f64;

    let instruction = (tile_n / 2.0).max(24.0 + tile_n / 3.0);
    let step = (shape.tile_k / 32) as f64 * tile_m / 64.0 * instruction;
    let multiply =
        steps * 20.0 + steps * step.max(if shape.groups * blocks_on_sm > 1 { 100.0 } else { 140.0 });
    let weight_share = if shape.resident { 1.0 / tiles } else { 0.3 + 0.7 / shape.multicast as f64 };
    let copy =
        (loads * shape.source_bytes() as f64 + steps * shape.weight_bytes() as f64 * weight_share) / 48.0;
    let depth = slots.sources.min(slots.weights) as f64;
    let starved = if depth >= steps || shape.patch || shape.resident {
        0.0
    } else {
        steps * 700.0 / (depth - 1.0) / blocks_on_sm as f64
    };
    let sum = multiply.max(copy).max(starved) + 0.1 * multiply.min(copy);

    let values = tile_m * tile_n / 128.0;
    let issue = values * (job.sums.epilogue.instructions() as f64 + 3.0 + 0.8 / shape.slabs() as f64)
        + 150.0 * shape.groups as f64;
    let finish = issue * (1.1 + 0.7 / shape.groups as f64) + 300.0;
    let overlap = (shape.teams * blocks_on_sm.min(shape.occupancy)) as f64;
    let period = sum.max(issue * 1.15).max((sum + finish) / overlap);
    let busy =
        (tiles - 1.0) * period + sum + finish + if split > 1 { 500.0 + 60.0 * split as f64 } else { 0.0 };

    let memory = job.memory_bytes() as f64 / 1650.0;
    let start = if shape.occupancy > blocks_on_sm { 0.0 } else { 1500.0 };
    busy.max(memory) + 0.2 * busy.min(memory) + start
}
