//! Deadlines, and ways to compare timings with few samples.

use std::time::{Duration, Instant};

use super::timer::{Timer, median};
use crate::error::Result;

/// Sampling stops after this long. Slow work has little noise, so a few samples are enough.
const TIME_LIMIT: Duration = Duration::from_millis(250);
const QUICK_SAMPLES: usize = 4;
/// A candidate that is this much slower than the best needs no exact time.
const HOPELESS: f64 = 1.3;
const ROUNDS: usize = 9;

#[derive(Clone, Copy)]
pub(super) struct Deadline(Instant);

impl Deadline {
    pub(super) fn after(budget: Duration) -> Self {
        Self(Instant::now() + budget)
    }

    pub(super) fn left(self) -> Duration {
        self.0.saturating_duration_since(Instant::now())
    }

    pub(super) fn has_passed(self) -> bool {
        self.left().is_zero()
    }

    /// An earlier deadline, which allows this fraction of the time that is left.
    pub(super) fn share(self, share: f64) -> Self {
        Self::after(self.left().mul_f64(share))
    }
}

/// The result is never 0, so that times can be divided by each other.
fn microseconds(time: Duration) -> f64 {
    time.as_nanos().max(1) as f64 / 1e3
}

/// The least of a few samples, in microseconds, which is enough to tell whether something is near the `best`.
pub(super) fn quick_time(mut sample: impl FnMut() -> Result<Duration>, best: f64) -> Result<f64> {
    let (limit, mut least) = (Deadline::after(TIME_LIMIT), f64::INFINITY);
    for taken in 1..=QUICK_SAMPLES {
        least = least.min(microseconds(sample()?));
        if limit.has_passed() || (taken > 1 && least > HOPELESS * best) {
            break;
        }
    }
    Ok(least)
}

/// The median time of each timer, in microseconds. Samples alternate, so that a drifting clock speed favours none.
pub(super) fn interleaved(timers: &mut [Timer<'_>]) -> Result<Vec<f64>> {
    let limit = Deadline::after(TIME_LIMIT * timers.len() as u32);
    let mut samples = vec![Vec::new(); timers.len()];
    for _ in 0..ROUNDS {
        for (timer, samples) in timers.iter_mut().zip(&mut samples) {
            samples.push(timer.sample()?);
        }
        if limit.has_passed() {
            break;
        }
    }
    Ok(samples.into_iter().map(median).map(microseconds).collect())
}

/// Whether the challenger is faster in all but one of the rounds. An equally fast one passes about once in 50.
pub(super) fn beats(
    challenger: &mut Timer<'_>,
    incumbent: &mut Timer<'_>,
    deadline: Deadline,
) -> Result<bool> {
    // The first replay of a CUDA graph also uploads it, so it is not counted.
    challenger.sample()?;
    let mut losses = 0;
    for _ in 0..ROUNDS {
        losses += usize::from(incumbent.sample()? <= challenger.sample()?);
        if losses > 1 || deadline.has_passed() {
            return Ok(false);
        }
    }
    Ok(true)
}
