//! The same work for every system, in turns.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;

use crate::{
    Args,
    ours::{Ours, Route},
    peers::Peer,
    report::{Report, median},
};

pub const CASES: usize = 1000;
const ENTRIES: usize = 200_000;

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

async fn start(peer: Option<Peer>, followers: usize) -> Result<Box<dyn Log>> {
    match peer {
        Some(peer) => peer.start(followers).await,
        None => Ok(Box::new(Ours::start(CASES, followers, Route::Stream).await?)),
    }
}

/// The best of the shapes, after a short try of each.
async fn best_of(log: &dyn Log, shapes: &[Shape], time: Duration) -> Result<Shape> {
    let mut tried = Vec::new();
    for shape in shapes {
        tried.push((drive(log.writers(*shape).await?, shape.batch, CASES, usize::MAX, time).await?.rate, *shape));
    }
    Ok(tried.into_iter().max_by(|a, b| a.0.total_cmp(&b.0)).map_or(shapes[0], |(_, shape)| shape))
}

async fn check_count(log: &dyn Log, peer: Option<Peer>, written: usize) -> Result<()> {
    let read = log.read_all().await?;
    ensure!(
        read == written,
        "{} has {read} entries, and {written} were written",
        peer.map_or("caseledger", Peer::name)
    );
    Ok(())
}

type Figures = Vec<(&'static str, f64)>;

async fn one_turn(
    peer: Option<Peer>,
    [batched, single]: [Shape; 2],
    entries: usize,
    time: Duration,
) -> Result<Figures> {
    let (log, mut figures) = (start(peer, 0).await?, Figures::new());
    let run = drive(log.writers(batched).await?, batched.batch, CASES, entries, Duration::MAX).await?;
    let began = Instant::now();
    check_count(&*log, peer, run.count).await?;
    figures.extend([("batched", run.rate), ("replay", run.count as f64 / began.elapsed().as_secs_f64())]);
    let many = drive(log.writers(single).await?, 1, CASES, usize::MAX, time).await?;
    let one = drive(log.writers(shape(1, 1, 1)).await?, 1, CASES, usize::MAX, time).await?;
    figures.extend([("writers", many.rate), ("latency", one.percentile(50)), ("latency_p99", one.percentile(99))]);
    check_count(&*log, peer, run.count + many.count + one.count).await?;
    log.audit().await?;
    drop(log);
    match peer {
        // Its writers make unary calls already.
        Some(Peer::Etcd) => figures.extend([("unary", many.rate), ("latency_unary", one.percentile(50))]),
        Some(_) => {}
        None => {
            let log = Ours::start(CASES, 0, Route::Unary).await?;
            let many = drive(log.writers(single).await?, 1, CASES, usize::MAX, time).await?;
            let one = drive(log.writers(shape(1, 1, 1)).await?, 1, CASES, usize::MAX, time).await?;
            check_count(&log, peer, many.count + one.count).await?;
            log.audit().await?;
            figures.extend([("unary", many.rate), ("latency_unary", one.percentile(50))]);
        }
    }

    let mut log = start(peer, 2).await?;
    let run = drive(log.writers(batched).await?, batched.batch, CASES, entries, Duration::MAX).await?;
    log.await_followers(run.count).await?;
    figures.push(("replicated", run.rate_so_far()));
    check_count(&*log, peer, run.count).await?;
    log.audit().await?;
    let began = Instant::now();
    log.add_follower(run.count).await?;
    figures.push(("catch_up", run.count as f64 / began.elapsed().as_secs_f64()));
    Ok(figures)
}

pub async fn run(args: &Args, report: &mut Report) -> Result<()> {
    let systems: Vec<_> =
        [None].into_iter().chain(args.peers.iter().filter(|_| !args.no_peers).copied().map(Some)).collect();
    let (time, mut shapes) = (Duration::from_millis(args.scaled(1000) as u64), Vec::new());
    for peer in &systems {
        let log = start(*peer, 0).await?;
        let single = [shape(64, 1, 1), shape(64, 1, 4), shape(64, 1, 64)];
        let best = [best_of(&*log, log.shapes(), time / 3).await?, best_of(&*log, &single, time / 4).await?];
        eprintln!("{}: {best:?}", peer.map_or("caseledger", Peer::name));
        shapes.push(best);
    }
    let mut figures = BTreeMap::<(&str, Option<Peer>), Vec<f64>>::new();
    for _ in 0..args.repeats {
        for (peer, shapes) in systems.iter().zip(&shapes) {
            for (row, figure) in one_turn(*peer, *shapes, args.scaled(ENTRIES), time).await? {
                figures.entry((row, *peer)).or_default().push(figure);
            }
        }
    }
    for row in
        ["replicated", "batched", "writers", "unary", "latency", "latency_p99", "latency_unary", "catch_up", "replay"]
    {
        let of = |peer| figures.get(&(row, peer)).cloned().map(median);
        let peers: Vec<_> = systems.iter().flatten().filter_map(|peer| Some((peer.name(), of(Some(*peer))?))).collect();
        report.beside(
            row,
            of(None).unwrap_or_default(),
            if row.starts_with("latency") { "ms" } else { "entries/s" },
            &peers,
        );
    }
    Ok(())
}
