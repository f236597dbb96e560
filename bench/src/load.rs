//! What the benchmark needs of a system, and driving it.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::try_join_all;

pub const CASES: usize = 1000;

/// Each writer has one batch in flight.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub writers: usize,
    pub batch: usize,
    /// The writers share this many, where the protocol allows it.
    pub connections: usize,
}

pub const fn shape(writers: usize, batch: usize, connections: usize) -> Shape {
    Shape { writers, batch, connections }
}

#[tonic::async_trait]
pub trait Writer: Send {
    /// Writes one act to each of these cases, and returns once all are durable.
    async fn write(&mut self, cases: &[usize]) -> Result<()>;
}

/// A running system, with no followers or with two.
#[tonic::async_trait(?Send)]
pub trait Log {
    /// The shapes among which its best for batches is sought.
    fn shapes(&self) -> &'static [Shape];

    async fn writers(&self, shape: Shape) -> Result<Vec<Box<dyn Writer>>>;

    /// Returns once both followers hold all `count` entries durably.
    async fn await_followers(&self, count: usize) -> Result<()>;

    /// Starts another follower, and returns once it holds all `count` entries durably.
    async fn add_follower(&mut self, count: usize) -> Result<()>;

    /// Reads every entry, and returns how many there are.
    async fn read_all(&self) -> Result<usize>;

    /// Whatever else must hold afterwards.
    async fn audit(&self) -> Result<()> {
        Ok(())
    }
}

pub struct Run {
    pub count: usize,
    pub began: Instant,
    /// In milliseconds, ascending.
    pub latencies: Vec<f64>,
    pub rate: f64,
}

/// Writes until there are `count` entries or `time` is up. No two writers share a case, unless cases are too few.
pub async fn drive(
    writers: Vec<Box<dyn Writer>>,
    batch: usize,
    cases: usize,
    count: usize,
    time: Duration,
) -> Result<Run> {
    let (began, step) = (Instant::now(), writers.len());
    let tasks = writers.into_iter().enumerate().map(|(number, mut writer)| {
        tokio::spawn(async move {
            let (mut own, mut left, mut latencies) =
                ((number % cases..cases).step_by(step).cycle(), count.div_ceil(step), Vec::new());
            while left > 0 && began.elapsed() < time {
                let (cases, sent): (Vec<_>, _) = (own.by_ref().take(batch.min(left)).collect(), Instant::now());
                writer.write(&cases).await?;
                latencies.push(sent.elapsed().as_secs_f64() * 1e3);
                left -= cases.len();
            }
            anyhow::Ok((count.div_ceil(step) - left, latencies))
        })
    });
    let (counts, latencies): (Vec<_>, Vec<_>) =
        try_join_all(tasks).await?.into_iter().collect::<Result<Vec<_>>>()?.into_iter().unzip();
    let (count, mut latencies) = (counts.into_iter().sum(), latencies.concat());
    let rate = count as f64 / began.elapsed().as_secs_f64();
    latencies.sort_by(f64::total_cmp);
    Ok(Run { count, began, latencies, rate })
}

impl Run {
    pub fn percentile(&self, percent: usize) -> f64 {
        self.latencies[self.latencies.len() * percent / 100]
    }

    /// The rate from the first write until now.
    pub fn rate_so_far(&self) -> f64 {
        self.count as f64 / self.began.elapsed().as_secs_f64()
    }
}
