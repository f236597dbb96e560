//! How costs and memory grow with entries, cases, participants and links.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use caseledger_proto::submit_result::Outcome;
use caseledger_tests::{Client, Node, succeed};
use serde_json::json;

use crate::{
    Args,
    load::{Log, drive, shape},
    ours::{Ours, Route},
    report::{Report, median},
};

/// The median of many runs, in milliseconds.
async fn typical(runs: usize, mut work: impl AsyncFnMut(usize)) -> f64 {
    let mut times = Vec::new();
    for number in 0..runs {
        let began = Instant::now();
        work(number).await;
        times.push(began.elapsed().as_secs_f64() * 1e3);
    }
    median(times)
}

pub async fn fill(ours: &Ours, count: usize) -> Result<f64> {
    Ok(drive(ours.writers(shape(8, 250, 1)).await?, 250, ours.cases.len(), count, Duration::MAX).await?.rate)
}

/// Times an append, a `GetCase` and a `Read` of the last entry, each in a case drawn afresh. The nodes take turns call
/// by call, so that the machine's drift falls on all alike.
async fn probe(sizes: &[(Ours, String)], args: &Args, report: &mut Report) -> Result<()> {
    let (mut random, mut callers) = (fastrand::Rng::with_seed(7), Vec::new());
    for (ours, _) in sizes {
        // What has just been written is still being signed and indexed.
        ours.await_signatures().await?;
        callers.push((ours.client(), ours.writers(shape(1, 1, 1)).await?.remove(0)));
    }
    for call in ["get_case", "read", "append"] {
        let mut times = vec![Vec::new(); sizes.len()];
        for turn in (0..sizes.len()).cycle().take(args.scaled(2000) * sizes.len()) {
            let (cases, (client, writer)) = (&sizes[turn].0.cases, &mut callers[turn]);
            let (number, began) = (random.usize(..cases.len()), Instant::now());
            let case = &cases[number];
            match call {
                "get_case" => drop(client.case(&case.id).await),
                "read" => ensure!(client.read(&case.id, Some(case.near_tail())).await?.2.len() == 1, "not one entry"),
                _ => writer.write(&[number]).await?,
            }
            times[turn].push(began.elapsed().as_secs_f64() * 1e3);
        }
        sizes
            .iter()
            .zip(times)
            .for_each(|((_, name), times)| report.own(&format!("{call}_{name}"), median(times), "ms"));
    }
    Ok(())
}

fn memory(ours: &Ours, report: &mut Report, row: &str, line: &str) {
    report.own(row, ours.nodes().map(|node| node.memory_kib(line)).max().unwrap_or(0) as f64 / 1024.0, "MiB");
}

/// Invites `count` new actors to the first case, and returns the seconds that it took.
pub async fn invite(ours: &Ours, actors: &[String]) -> Result<f64> {
    let (client, case) = (ours.client(), &ours.cases[0].id);
    let (stamp, began) = (client.tail(case).await, Instant::now());
    let invites = actors.iter().map(|actor| {
        Client::request(case, &json!({"type": "Invite", "object": actor, "roles": ["vendor"], "ledgerPosition": stamp}))
    });
    ensure!(
        client.submit_all(invites.collect()).await?.iter().all(|result| matches!(result, Outcome::Receipt(_))),
        "an Invite was refused"
    );
    Ok(began.elapsed().as_secs_f64())
}

pub async fn crowd(ours: &Ours, count: usize) -> Vec<String> {
    ours.cluster.enrol_crowd(count).await.iter().map(|(identity, _)| identity.actor().to_string()).collect()
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Part {
    Entries,
    Cases,
    Participants,
    Links,
    Commands,
}

pub async fn run(args: &Args, report: &mut Report) -> Result<()> {
    for part in &args.growth {
        match part {
            Part::Entries => long_case(args, report).await?,
            Part::Cases => many_cases(args, report).await?,
            Part::Participants => many_participants(args, report).await?,
            Part::Links => many_links(args, report).await?,
            Part::Commands => for_people(args, report).await?,
        }
    }
    Ok(())
}

async fn long_case(args: &Args, report: &mut Report) -> Result<()> {
    let mut sizes = Vec::new();
    for entries in [10, 500_000, 5_000_000] {
        let (ours, name) = (Ours::start(1, 0, Route::Stream).await?, format!("at_{entries}_entries"));
        let rate = fill(&ours, args.scaled(entries)).await?;
        if entries == 10 {
            memory(&ours, report, "memory_idle", "VmRSS");
        } else {
            report.own(&format!("batched_up_to_{entries}_entries"), rate, "entries/s");
        }
        // Of many writers' receipts, the one before the last need not be for the entry before it.
        ours.writers(shape(1, 1, 1)).await?[0].write(&[0]).await?;
        sizes.push((ours, name));
    }
    probe(&sizes, args, report).await?;
    let (mut ours, _) = sizes.remove(2);
    memory(&ours, report, "memory_at_5000000_entries", "VmHWM");
    ours.cluster.manager.kill();
    let began = Instant::now();
    ours.cluster.manager.start().await;
    ours.client().case(&ours.cases[0].id).await;
    report.own("restart_after_kill_at_5000000_entries", began.elapsed().as_secs_f64(), "s");
    Ok(())
}

async fn many_cases(args: &Args, report: &mut Report) -> Result<()> {
    let mut sizes = Vec::new();
    for cases in [10_000, 100_000] {
        let (mut ours, began) = (Ours::start(0, 0, Route::Stream).await?, Instant::now());
        ours.cases = ours.create(args.scaled(cases)).await?;
        report.own(
            &format!("create_{cases}_cases"),
            ours.cases.len() as f64 / began.elapsed().as_secs_f64(),
            "cases/s",
        );
        report.own(&format!("batched_over_{cases}_cases"), fill(&ours, args.scaled(200_000)).await?, "entries/s");
        sizes.push((ours, format!("among_{cases}_cases")));
    }
    probe(&sizes, args, report).await?;
    let (mut ours, _) = sizes.remove(1);
    ours.replicas.push(ours.cluster.replica(&ours.orgs[0]).await);
    ours.await_followers(0).await?;
    memory(&ours, report, "memory_at_100000_cases", "VmHWM");
    Ok(())
}

async fn many_participants(args: &Args, report: &mut Report) -> Result<()> {
    let ours = Ours::start(1, 0, Route::Stream).await?;
    let (actors, mut writer) = (crowd(&ours, args.scaled(1998)).await, ours.writers(shape(1, 1, 1)).await?.remove(0));
    for (participants, invited) in [(3, &actors[..0]), (2000, &actors[..])] {
        if let Some((first, rest)) = invited.split_at_checked(args.scaled(500)) {
            report.own("invite_500_vendors", invite(&ours, first).await?, "s");
            invite(&ours, rest).await?;
        }
        report.own(
            &format!("append_with_{participants}_participants"),
            typical(args.scaled(1000), async |_| writer.write(&[0]).await.unwrap()).await,
            "ms",
        );
        report.own(
            &format!("batched_with_{participants}_participants"),
            fill(&ours, args.scaled(200_000)).await?,
            "entries/s",
        );
    }
    Ok(())
}

async fn many_links(args: &Args, report: &mut Report) -> Result<()> {
    for (links, entries) in [(2, 200_000), (args.scaled(100) + usize::from(args.brief), 10_000)] {
        let ours = Ours::start(10, links, Route::Stream).await?;
        let (manager, count) = (&ours.cluster.manager, args.scaled(entries));
        let before = manager.cpu_seconds();
        fill(&ours, count).await?;
        ours.await_followers(count).await?;
        report.own(
            &format!("manager_cpu_per_delivered_entry_{links}_links"),
            (manager.cpu_seconds() - before) * 1e6 / (count * links) as f64,
            "µs",
        );
        if links > 2 {
            ours.await_signatures().await?;
            let idle = Duration::from_millis(args.scaled(10_000) as u64);
            // The last positions are still being acknowledged and saved.
            tokio::time::sleep(idle * 3 / 2).await;
            let before = manager.cpu_seconds();
            tokio::time::sleep(idle).await;
            report.own(
                &format!("manager_cpu_idle_{links}_links"),
                100.0 * (manager.cpu_seconds() - before) / idle.as_secs_f64(),
                "% of core",
            );
        }
    }
    Ok(())
}

/// A case with 100,000 entries and 500 participants, among 10,000.
async fn for_people(args: &Args, report: &mut Report) -> Result<()> {
    let ours = Ours::start(1, 0, Route::Stream).await?;
    invite(&ours, &crowd(&ours, args.scaled(500)).await).await?;
    fill(&ours, args.scaled(100_000)).await?;
    let others = Ours { cases: ours.create(args.scaled(10_000)).await?, ..ours };
    others.await_signatures().await?;
    let (manager, owner) = (&others.cluster.manager, &others.orgs[0]);
    let request = caseledger_proto::ListCasesRequest { query: "case 0".into(), ..Default::default() };
    let cases = others.client().ledger().list_cases(request).await?.into_inner().cases;
    let case = cases
        .into_iter()
        .max_by_key(|case| case.participants.len())
        .and_then(|case| case.seed)
        .unwrap_or_default()
        .case_id;
    let start = &case[9..17];
    for words in [
        &["case", "show", start][..],
        &["case", "list"],
        &["log", start],
        &["note", start, "timed"],
        &["invitation", "list"],
    ] {
        let name = words.iter().take_while(|word| **word != start).copied().collect::<Vec<_>>().join("_");
        report.own(
            &format!("command_{name}"),
            typical(11, async |_| drop(succeed(&mut owner.cli(manager, words)))).await,
            "ms",
        );
    }
    let session = manager.sign_in(&Node::sign_in_link(&others.client()).await?).await;
    for (name, path) in [("page_of_cases", ""), ("page_of_the_case", &case)] {
        report.own(
            name,
            typical(11, async |_| assert!(manager.page(&session, path).await.status().is_success())).await,
            "ms",
        );
    }
    Ok(())
}
