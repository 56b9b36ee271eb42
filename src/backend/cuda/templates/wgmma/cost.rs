//! Which configuration is likely the fastest.
//!
//! A rough count of cycles names the bottlenecks. The logarithm of the time is then a weighted sum of features of
//! that count; scripts/refit_cost_model.py fits the weights in cost_weights.json to measurements.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use super::shape::Shape;

/// The bandwidth from L2 to one multiprocessor.
const L2_BYTES_PER_CYCLE: f64 = 48.0;
/// The bandwidth of the whole GPU's memory.
const MEMORY_BYTES_PER_CYCLE: f64 = 1650.0;
const MEMORY_LATENCY: f64 = 900.0;

/// Cycles that the busiest multiprocessor spends on each resource, and in all.
struct Estimate {
    multiply: f64,
    copy: f64,
    issue: f64,
    memory: f64,
    /// The wait for copies, where the pipelines have too few stages.
    starved: f64,
    /// The overhead of each step's barriers.
    stepping: f64,
    /// The last tile's epilogue, which hides behind nothing.
    tail: f64,
    /// The blocks that share the multiprocessor.
    blocks: f64,
    total: f64,
}

impl Estimate {
    fn of(shape: &Shape<'_>) -> Self {
        let (job, multiprocessors) = (shape.job, shape.job.target.multiprocessors);
        let (tile_m, tile_n, warpgroups) =
            (shape.tile_m as f64, shape.tile_n as f64, shape.warpgroups as f64);
        let loads = shape.loads().div_ceil(shape.split_k) as f64;
        let steps = loads * shape.steps_per_load() as f64;
        let blocks = shape.blocks().div_ceil(multiprocessors) as f64;
        let work_tiles = (shape.tiles_m() * shape.tiles_n() / shape.tiles_in_work() * shape.cluster())
            .div_ceil(shape.blocks().min(multiprocessors));
        let tiles = (work_tiles * shape.tiles_in_work()) as f64;
        let second_gemm = shape.back_to_back_packing().map_or(0.0, |packing| packing.tile_n as f64);

        // A narrow instruction waits for its rows of the source.
        let instruction = (tile_n / 2.0).max(20.0 + tile_n / 3.0) * job.gemms_in_step() as f64;
        let multiply =
            (steps * (shape.tile_k / 32) as f64 * instruction + tile_n * second_gemm / 64.0) * tile_m / 64.0;
        let weight_share = if shape.resident { blocks / work_tiles as f64 } else { 1.0 };
        let copy = (loads * shape.source_bytes() as f64 + steps * shape.weight_bytes() as f64 * weight_share)
            / L2_BYTES_PER_CYCLE;
        let stages = shape.stages().map_or(1, |stages| match shape.resident {
            true => stages.sources * shape.steps_per_load(),
            false => stages.weights.min(stages.sources * shape.steps_per_load()),
        }) as f64;
        let starved = if stages >= steps * tiles / blocks {
            0.0
        } else {
            steps * MEMORY_LATENCY / (stages - 1.0).max(1.0) / blocks
        };
        let stepping = steps * 80.0 / blocks;
        let sum = multiply.max(copy).max(0.7 * starved).max(stepping);

        let per_value: usize = job
            .dual
            .iter()
            .chain([&job.main])
            .map(|layer| layer.product.epilogue.instructions() + 2 + layer.borders().min(1))
            .sum();
        let issue = tile_m * tile_n / 128.0 * per_value as f64 + warpgroups * (200.0 + 30.0 * steps);
        let finish = (issue - warpgroups * 30.0 * steps) * (1.1 + 0.7 / warpgroups);
        let period = sum.max(1.25 * issue).max((sum + finish) / (shape.consumers as f64 * blocks));
        let busy = (tiles - 1.0) * period + sum + finish;
        let memory = job.memory_bytes() as f64 / MEMORY_BYTES_PER_CYCLE;
        Self {
            multiply: tiles * multiply,
            copy: tiles * copy,
            issue: tiles * issue,
            memory,
            starved: tiles * starved,
            stepping: tiles * stepping,
            tail: finish,
            blocks,
            total: busy.max(memory) + 0.2 * busy.min(memory) + 3000.0,
        }
    }
}

const FEATURES: usize = 35;

pub(super) fn features(shape: &Shape<'_>) -> [(&'static str, f64); FEATURES] {
    let (cycles, main) = (Estimate::of(shape), &shape.job.main);
    let share = |part: f64| part / cycles.total;
    let (multiply, copy, issue, memory) =
        (share(cycles.multiply), share(cycles.copy), share(cycles.issue), share(cycles.memory));
    let stepping = share(cycles.stepping);
    let (startup, flag) = (share(3000.0), |is_on: bool| f64::from(u8::from(is_on)));
    let warpgroups = shape.consumer_warpgroups() as f64 * cycles.blocks;
    let multiplying = shape.warpgroups as f64 * cycles.blocks;
    let tile_bytes = shape.tile_n * main.result_size();
    let late_operands = flag(shape.lookahead(main) < Some(shape.tile_n));
    let idle = 1.0 - (shape.blocks() as f64 / shape.job.target.multiprocessors as f64).min(1.0);
    let tight = flag(
        shape.spare_registers()
            < Some(12 + 2 * shape.mmas_m() * main.product.epilogue.fetched_words(shape.tile_n / 4)),
    );
    [
        ("log_estimate", cycles.total.ln()),
        ("multiply", multiply),
        ("copy", copy),
        ("copy_squared", copy * copy),
        ("issue", issue),
        ("memory", memory),
        ("starved", share(cycles.starved)),
        ("stepping", stepping),
        ("stepping_per_byte", stepping * 32.0 / shape.tile_k as f64),
        ("stepping_with_wide_tiles", stepping * shape.tile_n as f64 / 256.0),
        ("stepping_with_patch", stepping * flag(shape.patch)),
        ("tail", share(cycles.tail)),
        ("tail_with_split", share(cycles.tail) * (shape.split_k as f64).log2()),
        ("startup", startup),
        ("issue_per_warpgroup", issue / warpgroups),
        ("memory_per_warpgroup", memory / warpgroups),
        ("multiply_by_one_warpgroup", multiply * flag(multiplying == 1.0)),
        ("multiply_per_column", multiply * 64.0 / shape.tile_n as f64),
        ("issue_per_mma_tile", issue / shape.mmas_m() as f64),
        ("issue_with_patch", issue * flag(shape.patch)),
        ("issue_with_late_operands", issue * late_operands),
        ("issue_with_tight_registers", issue * tight),
        ("memory_with_broken_lines", memory * flag(shape.tiles_n() > 1 && !tile_bytes.is_multiple_of(128))),
        ("issue_with_broken_sectors", issue * flag(!tile_bytes.is_multiple_of(32))),
        ("memory_with_idle_multiprocessors", memory * idle),
        ("copy_with_multicast", copy * flag(shape.multicast > 1)),
        ("startup_with_multicast", startup * flag(shape.multicast > 1)),
        ("copy_of_pixels", copy * flag(!main.source.is_matrix() && !shape.patch)),
        ("startup_with_split", startup * flag(shape.split_k > 1)),
        ("startup_per_split", startup * shape.split_k as f64 / 8.0),
        ("startup_with_room_for_next", startup * flag(shape.occupancy as f64 > cycles.blocks)),
        ("startup_with_idle_multiprocessors", startup * idle),
        ("startup_with_shared_multiprocessors", startup * (cycles.blocks - 1.0)),
        ("resident", flag(shape.resident)),
        ("shared_multiprocessors", flag(cycles.blocks > 1.0)),
    ]
}

pub(super) fn log_cycles(shape: &Shape<'_>) -> f64 {
    static WEIGHTS: LazyLock<BTreeMap<&str, f64>> = LazyLock::new(|| {
        serde_json::from_str(include_str!("cost_weights.json")).expect("the fit wrote numbers")
    });
    // A feature that is newer than the fit counts for nothing.
    features(shape).iter().map(|(name, value)| WEIGHTS.get(name).unwrap_or(&0.0) * value).sum()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::super::{Job, PREFERENCES, RULES, Setting};
    use super::*;
    use crate::backend::cuda::tests::H100;

    /// The features, cost and measured time of each of a problem's configurations that is still legal.
    fn trials(paragraph: &str) -> Vec<Value> {
        let problem = paragraph.lines().next().unwrap().parse().unwrap();
        let job = Job::of_problem(&problem, &H100).unwrap().unwrap();
        let trial = |line: &str| {
            let (setting, time) = line.rsplit_once(' ').unwrap();
            let setting: Vec<u32> = setting.split(' ').map(|value| value.parse().unwrap()).collect();
            let shape = Shape::new(&job, Setting::try_from(setting).unwrap());
            RULES.iter().chain(&PREFERENCES).all(|(_, holds)| holds(shape)).then(|| {
                let (features, time) = (BTreeMap::from(features(&shape)), time.parse::<f64>().unwrap());
                json!({"features": features, "cost": log_cycles(&shape), "us": time})
            })
        };
        paragraph.lines().skip(1).filter_map(trial).collect()
    }

    #[test]
    fn untuned_choices_are_near_the_best_on_record() {
        let table = std::fs::read_to_string("benches/wgmma_times.txt").unwrap();
        let problems: Vec<_> = table.trim().split("\n\n").skip(1).map(trials).collect();
        if let Some(path) = std::env::var_os("QFUSE_COST_FEATURES") {
            std::fs::write(path, serde_json::to_vec(&problems).unwrap()).unwrap();
        }
        let time_of_least = |trials: &[Value], key: &str| {
            let least = trials.iter().min_by(|a, b| a[key].as_f64().partial_cmp(&b[key].as_f64()).unwrap());
            least.unwrap()["us"].as_f64().unwrap()
        };
        let regrets =
            problems.iter().map(|trials| (time_of_least(trials, "cost") / time_of_least(trials, "us")).ln());
        let mean = (regrets.sum::<f64>() / problems.len() as f64).exp();
        assert!(mean < 1.1, "the choices take {mean:.3} times the best: run scripts/refit_cost_model.py");
    }
}
