//! Times work on a stream. Benchmarks and the tuner both measure through it.

use std::time::{Duration, Instant};

use crate::backend::{Recording, Stream};
use crate::error::Result;
use crate::plan::Progress;
use crate::plan::runner::Runner;
use crate::tensor::Tensor;

/// The launches in one replay, which amortize the cost of starting it.
const LAUNCHES: usize = 12;
/// A replay has fewer launches if it would take longer.
const REPLAY_BUDGET: Duration = Duration::from_millis(60);
const WARM_UP_REPLAYS: usize = 2;
const TIMED_REPLAYS: usize = 9;
/// Slow work is replayed less often, but at least [`MIN_REPLAYS`] times.
const MEDIAN_BUDGET: Duration = Duration::from_secs(2);
const MIN_REPLAYS: usize = 3;

/// Work that is ready to be timed: several launches in a row, replayed as one recording where the device can.
pub struct Timer<'a> {
    // It refers to the kernels and buffers that `launch` owns, so it is dropped first.
    recording: Option<Box<dyn Recording>>,
    launch: Box<dyn FnMut(usize) -> Result<()> + 'a>,
    launches: usize,
    stream: &'a Stream,
}

impl<'a> Timer<'a> {
    /// `launch(n)` queues the nth launch of a replay, of which there are at least `min_launches`.
    pub(super) fn new(
        stream: &'a Stream,
        min_launches: usize,
        mut launch: impl FnMut(usize) -> Result<()> + 'a,
    ) -> Result<Self> {
        // The first launch pays for lazy initialization and page faults, so it is not timed.
        launch(0)?;
        let estimate = stream.time(|| launch(0))?;
        let launches =
            (REPLAY_BUDGET.div_duration_f64(estimate) as usize).clamp(1, LAUNCHES).max(min_launches);
        // Launches on different operands would overlap on some devices, as a network's dependent layers cannot.
        let recording =
            stream.record(|| (0..launches).try_for_each(|n| launch(n).and_then(|()| stream.barrier())))?;
        Ok(Self { recording, launch: Box::new(launch), launches, stream })
    }

    /// Replays once, and gives the time of one launch.
    pub fn sample(&mut self) -> Result<Duration> {
        let replay = self.stream.time(|| match &self.recording {
            Some(recording) => self.stream.replay(&**recording),
            None => (0..self.launches).try_for_each(&mut self.launch),
        })?;
        Ok(replay / self.launches as u32)
    }

    /// The time of one launch: the median of 9 replays, or of as few as 3 once they have taken two seconds.
    pub fn median(&mut self) -> Result<Duration> {
        if self.recording.is_some() {
            (0..WARM_UP_REPLAYS).try_for_each(|_| self.sample().map(drop))?;
        }
        let (start, mut samples) = (Instant::now(), Vec::new());
        while samples.len() < if start.elapsed() < MEDIAN_BUDGET { TIMED_REPLAYS } else { MIN_REPLAYS } {
            samples.push(self.sample()?);
        }
        Ok(median(samples))
    }
}

/// The middle sample, or the lower of the two in the middle.
pub(super) fn median(mut samples: Vec<Duration>) -> Duration {
    samples.sort();
    samples[(samples.len() - 1) / 2]
}

impl Runner {
    /// Uploads `inputs`, and returns a timer for back-to-back runs of the whole plan.
    pub fn timer(&mut self, inputs: &[Tensor]) -> Result<Timer<'_>> {
        self.upload(inputs)?;
        let (stream, mut launch) = self.launcher(0..self.plan().steps().len());
        Timer::new(stream, 1, move |_| launch())
    }

    /// The median time of each step, repeated alone on the values that it gets in a run.
    pub fn step_times(&mut self, inputs: &[Tensor], progress: Progress<'_>) -> Result<Vec<Duration>> {
        self.upload(inputs)?;
        let steps = self.plan().steps().len();
        let time = |step| {
            progress(step, steps);
            let (stream, mut launch) = self.launcher(step..step + 1);
            Timer::new(stream, 1, move |_| launch())?.median()
        };
        (0..steps).map(time).collect()
    }
}
