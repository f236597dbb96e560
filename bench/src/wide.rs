//! Signed acts, the cost of validations, and each interface on inputs that the contest does not use.

use std::{
    fs::File,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::Result;
use caseledger_shared::identity::SecretKey;
use caseledger_tests::{Chain, Cluster, Gossiper, command, program, succeed};
use serde_json::json;

use crate::{
    Args,
    load::{CASES, Log, Shape, drive, shape},
    ours::{Ours, Route},
    payload,
    report::Report,
};

const BATCHED: Shape = shape(8, 250, 1);

/// The seconds that one signature and one strict verification take here.
fn ed25519_costs() -> (f64, f64) {
    let (key, message) = (SecretKey::from_seed([7; 32]), [1; 64]);
    let (public, signature) = (key.public(), key.sign(&message));
    let time = |work: &dyn Fn()| {
        let began = Instant::now();
        (0..2000).for_each(|_| work());
        began.elapsed().as_secs_f64() / 2000.0
    };
    (
        time(&|| _ = std::hint::black_box(key.sign(std::hint::black_box(&message)))),
        time(&|| assert!(public.verifies(&message, &signature))),
    )
}

pub async fn signed(args: &Args, report: &mut Report) -> Result<()> {
    let ((sign, verify), cores) = (ed25519_costs(), std::thread::available_parallelism()?.get() as f64);
    for (row, followers) in [("batched_signed", 1), ("replicated_signed", 2)] {
        let ours = Ours::start(CASES, followers, Route::Replica).await?;
        let run = drive(ours.writers(BATCHED).await?, BATCHED.batch, CASES, args.scaled(40_000), Duration::MAX).await?;
        ours.await_followers(run.count).await?;
        // One replica signs each act. The manager and every replica verify it.
        let (rate, limit) = (run.rate_so_far(), cores / (sign + verify * (1 + followers) as f64));
        ours.audit().await?;
        report.own(row, rate, "entries/s");
        report.own(&format!("{row}_ed25519_limit"), limit, "entries/s");
    }

    let (ours, heard) = (Ours::start(CASES, 2, Route::Stream).await?, Arc::new(AtomicUsize::new(0)));
    let (mut gossiper, counter) = (Gossiper::connect(&ours.client()).await, heard.clone());
    // What it opens with was signed before.
    while gossiper.greeting.len() <= 3 * CASES {
        let more = gossiper.next().await?;
        gossiper.greeting.extend(more);
    }
    let listening = tokio::spawn(async move {
        while let Ok(batch) = gossiper.next().await {
            counter.fetch_add(batch.len(), Ordering::Relaxed);
        }
    });
    let cpu = || ours.nodes().map(|node| node.cpu_seconds()).sum::<f64>();
    let before = cpu();
    let run = drive(ours.writers(BATCHED).await?, BATCHED.batch, CASES, args.scaled(600_000), Duration::MAX).await?;
    ours.await_followers(run.count).await?;
    let (spent, ended) = ((cpu() - before).max(0.01), Instant::now());
    report.own(
        "validations_share_of_cpu",
        100.0 * heard.load(Ordering::Relaxed) as f64 * (sign + 2.0 * verify) / spent,
        "%",
    );
    listening.abort();
    ours.await_signatures().await?;
    report.own("all_validated_after_load", ended.elapsed().as_secs_f64(), "s");
    report.own(
        "memory_under_replicated_load",
        ours.nodes().map(|node| node.memory_kib("VmHWM")).max().unwrap_or(0) as f64 / 1024.0,
        "MiB",
    );
    Ok(())
}

/// An object as large and as deep as the largest CSAF advisories.
fn advisory() -> String {
    let entries: Vec<_> = (0..400).map(|_| payload::act(None, None)).collect();
    format!(r#"{{"type":"Document","content":{{"vulnerabilities":[{}]}}}}"#, entries.join(","))
}

/// Entries that come in reverse, with their seed last. The time should grow as their number does.
async fn in_reverse(args: &Args, report: &mut Report) -> Result<()> {
    for count in [1000, 4000] {
        let (mut cluster, vendor, direct) = Cluster::with_vendor().await;
        let chain = Chain::with_notes(&direct, args.scaled(count)).await;
        cluster.manager.stop().await;
        let replica = cluster.replica_via(&vendor, &cluster.manager.url).started().await;
        let (client, began) = (replica.client(&vendor), Instant::now());
        for entry in chain.entries.iter().rev() {
            client.deliver(entry).await;
        }
        client.deliver_seed(&chain.seed).await;
        report.own(&format!("deliver_{count}_in_reverse"), began.elapsed().as_secs_f64() * 1e3, "ms");
        anyhow::ensure!(client.tail(&chain.case).await == chain.tail(), "the seed has not drained them");
    }
    Ok(())
}

pub async fn run(args: &Args, report: &mut Report) -> Result<()> {
    in_reverse(args, report).await?;
    let time = Duration::from_millis(args.scaled(700) as u64);
    let note = |content: String| Some(json!({"type": "Note", "content": content}).to_string());
    let inputs = [
        ("1KiB", None, 250),
        ("100B", note("x".repeat(100)), 250),
        ("non_ascii", note("脆弱性 é 🛡 ".repeat(50)), 250),
        ("advisory", Some(advisory()), 1),
    ];
    let routes =
        [("stream", Route::Stream), ("struct", Route::Structs), ("unary", Route::Unary), ("replica", Route::Replica)];
    for (input, object, batch) in inputs {
        for (name, route) in routes {
            let ours = Ours {
                object: object.as_deref().map(Arc::from),
                ..Ours::start(64, usize::from(route == Route::Replica), route).await?
            };
            let shape =
                if route == Route::Unary { shape(if batch == 1 { 8 } else { 64 }, 1, 1) } else { shape(8, batch, 1) };
            report.own(
                &format!("write_{name}_{input}"),
                drive(ours.writers(shape).await?, shape.batch, 64, usize::MAX, time).await?.rate,
                "entries/s",
            );
            if matches!(route, Route::Stream | Route::Structs) {
                let began = Instant::now();
                let count = ours.replay(route == Route::Stream, false).await?;
                report.own(
                    &format!("replay_{}_{input}", if route == Route::Stream { "exact" } else { name }),
                    count as f64 / began.elapsed().as_secs_f64(),
                    "entries/s",
                );
            }
        }
    }

    let mut cluster = Cluster::prepare();
    cluster.manager.secure(&cluster.certify("bench"));
    cluster.manager.start().await;
    let ours = Ours::on(cluster, CASES, 0, Route::Stream).await?;
    report.own(
        "write_stream_1KiB_tls",
        drive(ours.writers(BATCHED).await?, BATCHED.batch, CASES, usize::MAX, time).await?.rate,
        "entries/s",
    );

    for (name, route, count) in [("unsigned", Route::Stream, 200_000), ("signed", Route::Replica, 20_000)] {
        let ours = Ours::start(1, usize::from(route == Route::Replica), route).await?;
        let run = drive(ours.writers(BATCHED).await?, BATCHED.batch, 1, args.scaled(count), Duration::MAX).await?;
        report.own(&format!("write_one_case_{name}"), run.rate, "entries/s");
        ours.await_signatures().await?;
        let (file, began) = (ours.cluster.root.path().join("export.jsonl"), Instant::now());
        succeed(ours.orgs[0].cli(&ours.cluster.manager, &["export", &ours.cases[0].id]).stdout(File::create(&file)?));
        let exported = Instant::now();
        succeed(command(program("caseledger")).arg("verify").arg(file));
        report.own(&format!("export_{name}"), run.count as f64 / (exported - began).as_secs_f64(), "entries/s");
        report.own(&format!("verify_{name}"), run.count as f64 / exported.elapsed().as_secs_f64(), "entries/s");
    }
    Ok(())
}
