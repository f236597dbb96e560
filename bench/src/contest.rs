//! The same work for every system, in turns.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use caseledger_tests::Cluster;

use crate::{
    Args,
    load::{CASES, Log, Run, Shape, drive, shape},
    ours::{Ours, Route},
    peers::{Peer, Postgres, Servers},
    report::{Report, median},
};

const ENTRIES: usize = 200_000;
const TURN_MAX: Duration = Duration::from_secs(120);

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

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Part {
    /// The rows batched and replay
    Batched,
    /// The rows writers, unary and latency
    Single,
    /// The rows replicated and catch_up
    Replicated,
}

async fn batched(peer: Option<Peer>, shape: Shape, entries: usize) -> Result<Figures> {
    let log = start(peer, 0).await?;
    let run = drive(log.writers(shape).await?, shape.batch, CASES, entries, Duration::MAX).await?;
    let began = Instant::now();
    check_count(&*log, peer, run.count).await?;
    let figures = vec![("batched", run.rate), ("replay", run.count as f64 / began.elapsed().as_secs_f64())];
    log.audit().await.map(|()| figures)
}

/// Many writers of one act each, and then one.
async fn many_and_one(log: &dyn Log, peer: Option<Peer>, many: Shape, time: Duration) -> Result<(Run, Run)> {
    let many = drive(log.writers(many).await?, 1, CASES, usize::MAX, time).await?;
    log.audit().await?;
    let one = drive(log.writers(shape(1, 1, 1)).await?, 1, CASES, usize::MAX, time).await?;
    check_count(log, peer, many.count + one.count).await?;
    log.audit().await.map(|()| (many, one))
}

async fn single(peer: Option<Peer>, shape: Shape, time: Duration) -> Result<Figures> {
    let (many, one) = many_and_one(&*start(peer, 0).await?, peer, shape, time).await?;
    let mut figures =
        vec![("writers", many.rate), ("latency", one.percentile(50)), ("latency_p99", one.percentile(99))];
    let (many, one) = match peer {
        None => many_and_one(&Ours::start(CASES, 0, Route::Unary).await?, peer, shape, time).await?,
        // Its writers make unary calls already.
        Some(Peer::Etcd) => (many, one),
        Some(_) => return Ok(figures),
    };
    figures.extend([("unary", many.rate), ("latency_unary", one.percentile(50))]);
    Ok(figures)
}

async fn replicated(peer: Option<Peer>, shape: Shape, entries: usize) -> Result<Figures> {
    let mut log = start(peer, 2).await?;
    let run = drive(log.writers(shape).await?, shape.batch, CASES, entries, Duration::MAX).await?;
    log.await_followers(run.count).await?;
    let replicated = run.rate_so_far();
    check_count(&*log, peer, run.count).await?;
    log.audit().await?;
    let began = Instant::now();
    log.add_follower(run.count).await?;
    Ok(vec![("replicated", replicated), ("catch_up", run.count as f64 / began.elapsed().as_secs_f64())])
}

async fn one_turn(
    part: Part,
    peer: Option<Peer>,
    [best, many]: [Shape; 2],
    entries: usize,
    time: Duration,
) -> Result<Figures> {
    let turn = async {
        match part {
            Part::Batched => batched(peer, best, entries).await,
            Part::Single => single(peer, many, time).await,
            Part::Replicated => replicated(peer, best, entries).await,
        }
    };
    tokio::time::timeout(TURN_MAX, turn)
        .await
        .with_context(|| format!("{} is stuck", peer.map_or("caseledger", Peer::name)))?
}

pub async fn run(args: &Args, report: &mut Report) -> Result<()> {
    let systems: Vec<_> =
        [None].into_iter().chain(args.peers.iter().filter(|_| !args.no_peers).copied().map(Some)).collect();
    let (time, mut shapes) = (Duration::from_millis(args.scaled(1000) as u64), Vec::new());
    for peer in &systems {
        let log = start(*peer, 0).await?;
        let single = [shape(64, 1, 1), shape(64, 1, 2), shape(64, 1, 4), shape(64, 1, 64)];
        let best = [best_of(&*log, log.shapes(), time / 3).await?, best_of(&*log, &single, time / 4).await?];
        eprintln!("{}: {best:?}", peer.map_or("caseledger", Peer::name));
        shapes.push(best);
    }
    let mut figures = BTreeMap::<(&str, Option<Peer>), Vec<f64>>::new();
    for part in std::iter::repeat_n(&args.parts, args.repeats).flatten() {
        for (peer, shapes) in systems.iter().zip(&shapes) {
            for (row, figure) in one_turn(*part, *peer, *shapes, args.scaled(ENTRIES), time).await? {
                figures.entry((row, *peer)).or_default().push(figure);
            }
        }
    }
    for row in
        ["replicated", "batched", "writers", "unary", "latency", "latency_p99", "latency_unary", "catch_up", "replay"]
    {
        let of = |peer| figures.get(&(row, peer)).cloned().map(median);
        let peers: Vec<_> = systems.iter().flatten().filter_map(|peer| Some((peer.name(), of(Some(*peer))?))).collect();
        if let Some(ours) = of(None) {
            report.beside(row, ours, if row.starts_with("latency") { "ms" } else { "entries/s" }, &peers);
        }
    }
    Ok(())
}

/// Batched appends through a manager whose log is in PostgreSQL, and straight into the peer's table.
pub async fn on_postgres(args: &Args, report: &mut Report) -> Result<()> {
    if args.no_peers {
        return Ok(());
    }
    let (mut ours, mut bare, entries, table) =
        (Vec::new(), Vec::new(), args.scaled(ENTRIES), Peer::Postgres.start(0).await?);
    let (our_shape, their_shape) =
        (shape(16, 250, 2), best_of(&*table, table.shapes(), Duration::from_millis(args.scaled(333) as u64)).await?);
    drop(table);
    for _ in 0..args.repeats {
        let (database, mut cluster) = (Postgres::start(Servers::new()?, 0).await?, Cluster::prepare_embedded());
        cluster.manager.argv.extend(["--store".into(), database.address(0)]);
        cluster.manager.start().await;
        let log = Ours::on(cluster, CASES, 0, Route::Stream).await?;
        let run = drive(log.writers(our_shape).await?, our_shape.batch, CASES, entries, Duration::MAX).await?;
        check_count(&log, None, run.count).await?;
        log.audit().await?;
        drop((log, database));
        ours.push(run.rate);
        bare.push(batched(Some(Peer::Postgres), their_shape, entries).await?[0].1);
    }
    report.beside("postgres", median(ours), "entries/s", &[("postgres", median(bare))]);
    Ok(())
}
