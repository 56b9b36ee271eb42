//! The budget, and timings that spend little of it.

use std::time::{Duration, Instant};

use crate::error::Result;
use crate::plan::Timer;

/// Work that is slow enough to take this long is not noisy enough to need every sample.
const PATIENCE: Duration = Duration::from_millis(250);
const SCREENING_SAMPLES: usize = 4;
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

    /// An earlier one, which gets this share of what is left.
    pub(super) fn share(self, share: f64) -> Self {
        Self::after(self.left().mul_f64(share))
    }
}

/// Never 0, so that times have ratios.
pub(super) fn microseconds(time: Duration) -> f64 {
    time.as_nanos().max(1) as f64 / 1e3
}

/// The least of a few samples, in microseconds, which is enough to tell whether something is near the `best`.
pub(super) fn screen(mut sample: impl FnMut() -> Result<Duration>, best: f64) -> Result<f64> {
    let (patience, mut least) = (Deadline::after(PATIENCE), f64::INFINITY);
    for taken in 1..=SCREENING_SAMPLES {
        least = least.min(microseconds(sample()?));
        if patience.has_passed() || (taken > 1 && least > HOPELESS * best) {
            break;
        }
    }
    Ok(least)
}

/// The median of each, in microseconds. They take turns, so that a drifting clock speed favours none.
pub(super) fn interleaved(timers: &mut [Timer<'_>]) -> Result<Vec<f64>> {
    let patience = Deadline::after(PATIENCE * timers.len() as u32);
    let mut samples = vec![Vec::new(); timers.len()];
    for _ in 0..ROUNDS {
        for (timer, samples) in timers.iter_mut().zip(&mut samples) {
            samples.push(timer.sample()?);
        }
        if patience.has_passed() {
            break;
        }
    }
    let median = |mut samples: Vec<Duration>| {
        samples.sort();
        microseconds(samples[(samples.len() - 1) / 2])
    };
    Ok(samples.into_iter().map(median).collect())
}

/// Whether the challenger is faster in all but one of the rounds. Equals pass about once in 50, and stop early.
pub(super) fn beats(challenger: &mut Timer<'_>, holder: &mut Timer<'_>, deadline: Deadline) -> Result<bool> {
    // A recording's first replay also sends it to the device.
    challenger.sample()?;
    let mut losses = 0;
    for _ in 0..ROUNDS {
        losses += usize::from(holder.sample()? <= challenger.sample()?);
        if losses > 1 || deadline.has_passed() {
            return Ok(false);
        }
    }
    Ok(true)
}
