//! The recent samples of what a sandbox uses.

use client::protocol::Usage;
use std::collections::VecDeque;
use std::time::SystemTime;

/// An hour's, for a sandbox that is in use all the time.
const MAX_SAMPLES: usize = 720;

#[derive(Clone, Copy)]
pub struct Sample {
    pub time: SystemTime,
    /// How many cores it has kept busy since the sample before.
    pub cores: f64,
    pub usage: Usage,
}

#[derive(Default)]
pub struct Samples(pub VecDeque<Sample>);

impl Samples {
    /// `started_at` is when the run began, and with it the count of CPU time.
    pub fn add(&mut self, usage: Usage, started_at: SystemTime) {
        let last = self.0.back().filter(|last| last.time >= started_at);
        let (since, cpu) = last.map_or((started_at, 0), |last| (last.time, last.usage.cpu));
        let elapsed = since.elapsed().unwrap_or_default().as_nanos().max(1);
        let cores = usage.cpu.saturating_sub(cpu) as f64 / elapsed as f64;
        self.0.drain(..(self.0.len() + 1).saturating_sub(MAX_SAMPLES));
        self.0.push_back(Sample { time: SystemTime::now(), cores, usage });
    }
}
