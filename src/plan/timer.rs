//! The one way in which anything is timed.

use std::time::{Duration, Instant};

use super::runner::record;
use crate::backend::{Recording, Stream};
use crate::error::Result;

/// Back-to-back launches in one replay, so that the cost of starting it is spread thin.
const LAUNCHES: usize = 12;
/// A replay has fewer launches if it would take longer.
const REPLAY_BUDGET: Duration = Duration::from_millis(60);
const WARM_UP_REPLAYS: usize = 2;
const TIMED_REPLAYS: usize = 9;
/// Slow work is replayed less often, but at least [`FEWEST_REPLAYS`] times.
const MEDIAN_BUDGET: Duration = Duration::from_secs(2);
const FEWEST_REPLAYS: usize = 3;

/// Work that is ready to be timed: several launches in a row, replayed as one recording where the device can.
pub struct Timer<'a> {
    // Dropped before the kernels and the buffers that it names.
    recording: Option<Box<dyn Recording>>,
    launch: Box<dyn FnMut(usize) -> Result<()> + 'a>,
    launches: usize,
    stream: &'a Stream,
}

impl<'a> Timer<'a> {
    /// `launch(n)` queues the nth launch of a replay, of which there are at least `fewest`.
    pub(super) fn new(
        stream: &'a Stream,
        fewest: usize,
        mut launch: impl FnMut(usize) -> Result<()> + 'a,
    ) -> Result<Self> {
        // The first launch pays for whatever the driver and the operating system have put off.
        launch(0)?;
        let estimate = stream.time(|| launch(0))?;
        let launches = (REPLAY_BUDGET.div_duration_f64(estimate) as usize).clamp(1, LAUNCHES).max(fewest);
        let recording = record(stream, || (0..launches).try_for_each(&mut launch))?;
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
        while samples.len() < if start.elapsed() < MEDIAN_BUDGET { TIMED_REPLAYS } else { FEWEST_REPLAYS } {
            samples.push(self.sample()?);
        }
        samples.sort();
        Ok(samples[samples.len() / 2])
    }
}
