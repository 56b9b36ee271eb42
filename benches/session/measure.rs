//! Clocks, quantiles and memory gauges.

use std::fs;
use std::time::{Duration, Instant};

use qfuse::Result;

use crate::driver::{driver, engine_stream};

/// What `work` gives, and the microseconds that it took.
pub fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let start = Instant::now();
    Ok((work()?, start.elapsed().as_nanos() as f64 / 1e3))
}

/// The sample that this fraction of the samples do not exceed.
pub fn quantile(samples: &[f64], fraction: f64) -> Option<f64> {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted.get(((sorted.len() as f64 * fraction).ceil() as usize).saturating_sub(1)).copied()
}

/// The median microseconds of two jobs, which take turns so that other load falls on both.
pub fn compare(mut jobs: [&mut dyn FnMut() -> Result<()>; 2]) -> Result<[f64; 2]> {
    const WARM_UP: usize = 4;
    const TURNS: std::ops::Range<usize> = WARM_UP + 5..WARM_UP + 500;
    let (start, mut times) = (Instant::now(), [Vec::new(), Vec::new()]);
    for turn in 0..TURNS.end {
        if turn >= TURNS.start && start.elapsed() > Duration::from_secs(2) {
            break;
        }
        for (job, times) in jobs.iter_mut().zip(&mut times) {
            times.push(timed(job)?.1);
        }
    }
    Ok(times.map(|times| quantile(&times[WARM_UP..], 0.5).unwrap()))
}

/// The time that all the threads of this process have run. Linux counts it in hundredths of a second.
pub fn processor_seconds() -> f64 {
    let status = fs::read_to_string("/proc/self/stat").unwrap();
    let user_and_system = status.rsplit_once(')').unwrap().1.split_whitespace().skip(11).take(2);
    user_and_system.map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / 100.0
}

/// This process's resident memory.
pub fn host_mebibytes() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let kibibytes = status.split_once("VmRSS:").unwrap().1.split_whitespace().next().unwrap();
    kibibytes.parse::<usize>().unwrap() >> 10
}

/// A gauge of the memory in use on the first NVIDIA GPU.
pub fn gpu_mebibytes() -> impl Fn() -> usize {
    // This makes the context current, which the driver needs for the query.
    engine_stream();
    || {
        let (mut free, mut total) = (0_usize, 0_usize);
        // SAFETY: the signature is that of cuda.h.
        unsafe { driver!(cuMemGetInfo_v2(&raw mut free, &raw mut total)) };
        (total - free) >> 20
    }
}
