//! A manager with 100,000 cases and 1,000 links: its longest hold of the lock, and what it does when idle.
//!
//! One coordinator owns every case, validates, and runs a real replica. Each of the other links is that of a reporter.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use caseledger_client::system::now;
use caseledger_proto as pb;
use caseledger_shared::identity::{Identity, Scope, TokenTerms};
use caseledger_tests::{Cluster, Line, Org};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::{sync::watch, task::JoinSet, time::sleep};

use crate::{Args, light_replica::LightReplica, report::Report};

async fn report_cases(cluster: &Cluster, reporter: &Identity, owner: &Org, count: usize) -> Result<()> {
    let terms = TokenTerms {
        audience: std::slice::from_ref(&cluster.manager.actor),
        lifetime: Duration::from_secs(3600),
        scope: Scope::Unlimited,
    };
    let client = cluster.manager.client_with(&reporter.token(&terms, now().wall));
    let request = pb::CreateCaseRequest { name: "reported".into(), owner: owner.uri(), ..Default::default() };
    for _ in 0..count {
        client.try_create(request.clone()).await?;
    }
    Ok(())
}

/// Waits until all links are up and the manager has nothing left to do. Returns how many seconds that took.
async fn settle(cluster: &Cluster, links: usize, args: &Args) -> Result<f64> {
    let metric = async |name| cluster.manager.metric(&cluster.operator, name).await;
    // Longer than a position waits to be saved.
    let calm = Duration::from_secs(if args.brief { 1 } else { 6 });
    let (began, mut busy_at, mut work) = (Instant::now(), Instant::now(), 0.0);
    while busy_at.elapsed() < calm {
        ensure!(began.elapsed() < Duration::from_secs(300), "the manager does not come to rest");
        sleep(Duration::from_millis(250)).await;
        let before = std::mem::replace(&mut work, metric("work_total").await);
        // The heartbeats of all links may fall together.
        let is_working = work - before > (2000 + 12 * links) as f64;
        if is_working || metric("links").await < links as f64 || metric("lag_entries").await > 0.0 {
            busy_at = Instant::now();
        }
    }
    Ok((busy_at - began).as_secs_f64())
}

pub async fn run(args: &Args, report: &mut Report) -> Result<()> {
    let (cases, links) = (args.scaled(100_000), args.scaled(1000));
    let mut cluster = Cluster::start().await;
    let (coordinator, reporters) = (cluster.enrol("coordinator").await, cluster.enrol_crowd(links - 1).await);
    let reports = reporters.iter().enumerate().map(|(number, (reporter, _))| {
        report_cases(&cluster, reporter, &coordinator, (number..cases).step_by(links - 1).len())
    });
    stream::iter(reports).buffer_unordered(64).try_collect::<()>().await?;

    let line = Line::to(cluster.manager.port.address(), None).await;
    let mut replica = cluster.replica_via(&coordinator, &line.url).started().await;
    let (storms, mut tasks) = (watch::Sender::new(()), JoinSet::new());
    for (identity, _) in reporters {
        let mut light = LightReplica::new(identity, cluster.operator.identity().manifest().clone())?;
        let (endpoint, mut storm) = (cluster.manager.dial.endpoint(&cluster.manager.url)?, storms.subscribe());
        tasks.spawn(async move {
            loop {
                tokio::select! {
                    _ = light.link(&endpoint) => sleep(Duration::from_millis(500)).await,
                    _ = storm.changed() => {}
                }
            }
        });
    }
    // The metric is the longest since the manager's start, so each row covers those before it, back to the restart.
    let mut phase = async |cluster: &Cluster, name: &str, links| {
        report.own(&format!("settled_after_{name}"), settle(cluster, links, args).await?, "s");
        let hold = cluster.manager.metric(&cluster.operator, "longest_lock_hold_seconds").await;
        report.own(&format!("longest_hold_up_to_{name}"), hold * 1e3, "ms");
        anyhow::Ok(())
    };
    phase(&cluster, "first_links", links).await?;
    cluster.manager.kill();
    cluster.manager.start().await;
    phase(&cluster, "restart", links).await?;

    let before = line.bytes();
    storms.send_replace(());
    replica.stop().await;
    replica.start().await;
    phase(&cluster, "reconnects", links).await?;
    let reconnect_bytes = line.bytes() - before;
    let replicas_hold = replica.metric(&coordinator, "longest_lock_hold_seconds").await;

    let idle = Duration::from_millis(args.scaled(20_000) as u64);
    let (cpu, bytes, commits) = (cluster.manager.cpu_seconds(), line.bytes(), async || {
        cluster.manager.metric(&cluster.operator, "commits_total").await
    });
    let commits_before = commits().await;
    sleep(idle).await;
    let (cpu, bytes, commits) =
        (cluster.manager.cpu_seconds() - cpu, line.bytes() - bytes, commits().await - commits_before);

    replica.kill();
    let entries = cluster.manager.metric(&cluster.operator, "entries_total").await;
    let manifest_json = std::fs::read_to_string(coordinator.revoke())?;
    cluster.admin().trust().submit_manifest(pb::SubmitManifestRequest { manifest_json }).await?;
    phase(&cluster, "revocation", links - 1).await?;
    let recorded = cluster.manager.metric(&cluster.operator, "entries_total").await - entries;
    ensure!(recorded == cases as f64, "the revocation has reached {recorded} cases");

    report.own("idle_manager", 100.0 * cpu / idle.as_secs_f64(), "% of core");
    report.own("idle_commits", commits, "commits");
    report.own("idle_link_of_all_cases", bytes as f64 / idle.as_secs_f64(), "B a second");
    report.own("reconnect_with_all_cases", reconnect_bytes as f64 / 1024.0, "KiB");
    report.own("longest_hold_in_replicas_restart", replicas_hold * 1e3, "ms");
    report.own("memory_of_crowded_manager", cluster.manager.memory_kib("VmHWM") as f64 / 1024.0, "MiB");
    Ok(())
}
