//! A bystander's writes, while another actor runs each of the manager's calls flat out.
//!
//! The calls are listed by reflection. A request is filled in by the names of its fields, so a new call joins with no
//! change here, unless it needs a field that `costliest_value` does not know.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use caseledger_client::system::random_uuid;
use caseledger_proto as pb;
use caseledger_tests::{Client, Node, Org, invite_as_vendor, list_calls, note, on, open_call, status};
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor};
use serde_json::{Value, json};
use tokio::{task::JoinSet, time::timeout};
use tonic::Code;

use crate::{
    Args,
    ours::{Ours, Route},
    payload,
    report::Report,
    scale::{crowd, fill, invite},
};

/// How many calls the neighbour keeps in flight.
const IN_FLIGHT: usize = 32;
/// A stream that has no end is opened again once it has been silent for this long.
const STREAM_SILENCE: Duration = Duration::from_millis(500);

/// What makes the neighbour's calls costly.
struct Target {
    /// It has 100,000 entries and 500 participants.
    case: String,
    stamp: String,
    manifest: String,
}

fn costliest_value(field: &str, target: &Target) -> Option<Value> {
    let act = || payload::act(Some(&target.stamp), None);
    Some(match field {
        "case_id" => json!(target.case),
        "page_size" => json!(1000),
        "name" => json!("one more"),
        "manifest_json" => json!(target.manifest),
        "activity_json" => json!(act()),
        "acts" => (0..250).map(|_| json!({"case_id": target.case, "activity_json": act()})).collect(),
        "hello" => json!({"node_id": random_uuid()}),
        "subject" => json!("WATCH_SUBJECT_ALL"),
        _ => return None,
    })
}

/// The fields of a call's request, as their message.
fn request(input: MessageDescriptor, fields: Value) -> Result<pb::Packed> {
    Ok(pb::Packed::decode(&DynamicMessage::deserialize(input, fields)?.encode_to_vec()[..])?)
}

/// Makes the call again and again, and reads all that it answers.
fn run_flat_out(client: &Client, call: &str, request: impl Fn() -> Result<pb::Packed>) -> Result<JoinSet<()>> {
    let mut loops = JoinSet::new();
    for _ in 0..IN_FLIGHT {
        let (client, call, request) = (client.clone(), call.to_owned(), request()?);
        loops.spawn(async move {
            loop {
                if let Ok(mut answers) = open_call::<()>(&client, &call, request.clone()).await {
                    while let Ok(Ok(Some(()))) = timeout(STREAM_SILENCE, answers.message()).await {}
                }
            }
        });
    }
    Ok(loops)
}

/// One who writes a note at a time, on a thread of its own, so that the neighbour's client does not hold it up.
struct Bystander<'a> {
    manager: &'a Node,
    org: Org,
    act: pb::SubmitRequest,
}

impl Bystander<'_> {
    /// In milliseconds.
    fn p99(&self, length: Duration) -> Result<f64> {
        let write = async {
            let (client, mut times) = (self.manager.client(&self.org), Vec::new());
            client.case(&self.act.case_id).await;
            let began = Instant::now();
            while began.elapsed() < length {
                let sent = Instant::now();
                client.ledger().submit(self.act.clone()).await?;
                times.push(sent.elapsed().as_secs_f64() * 1e3);
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
            times.sort_by(f64::total_cmp);
            Ok(times[times.len() * 99 / 100])
        };
        let run = || tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(write);
        std::thread::scope(|threads| threads.spawn(run).join().expect("the bystander has not panicked"))
    }
}

/// An actor that has been removed from cases with long histories.
async fn removed_actor(ours: &Ours, args: &Args) -> Result<Org> {
    let (removed, owner) = (ours.cluster.enrol("removed").await, ours.client());
    for case in ours.create(30).await?.iter() {
        let invitation = owner.act(&case.id, invite_as_vendor(&removed.uri())).await;
        ours.cluster.manager.client(&removed).act(&case.id, on("Accept", &invitation.id)).await;
        let mut change = status(json!({"rmState": "VALID"}));
        change["ledgerPosition"] = json!(owner.tail(&case.id).await);
        owner.submit_all(vec![Client::request(&case.id, &change); args.scaled(4000)]).await?;
        owner.act(&case.id, on("Remove", &removed.uri())).await;
        owner.act(&case.id, change).await;
    }
    Ok(removed)
}

pub async fn run(args: &Args, report: &mut Report) -> Result<()> {
    let ours = Ours::start(1, 0, Route::Stream).await?;
    invite(&ours, &crowd(&ours, args.scaled(500)).await).await?;
    fill(&ours, args.scaled(100_000)).await?;
    let (case, manifest) = (ours.cases[0].id.clone(), ours.orgs[1].identity().manifest().to_json());
    let target = Target { stamp: ours.client().tail(&case).await.to_string(), case, manifest };
    let ours = Ours { cases: ours.create(args.scaled(10_000)).await?, ..ours };
    let removed = removed_actor(&ours, args).await?;
    ours.await_signatures().await?;

    let (manager, org) = (&ours.cluster.manager, ours.cluster.enrol("bystander").await);
    let (own, mut act) = (manager.client(&org).create("the bystander's").await, note("a few words"));
    act["ledgerPosition"] = json!(manager.client(&org).tail(&own).await);
    let (bystander, length) =
        (Bystander { manager, org, act: Client::request(&own, &act) }, Duration::from_millis(args.scaled(4000) as u64));
    report.own("bystander_p99_alone", bystander.p99(length)?, "ms");

    let largest =
        payload::act(Some(&target.stamp), Some(&json!({"type": "Note", "content": "x".repeat(3_000_000)}).to_string()));
    let mut rounds = vec![
        ("Ledger/ListCases".to_owned(), "_when_removed", &removed, json!({})),
        ("Ledger/Submit".to_owned(), "_of_3_MB", &ours.orgs[0], json!({"activity_json": largest})),
        (
            "Ledger/SubmitStream".to_owned(),
            "_of_3_MB",
            &ours.orgs[0],
            json!({"acts": [{"case_id": target.case, "activity_json": largest}]}),
        ),
    ];
    rounds.splice(0..0, list_calls(manager).await.into_iter().map(|call| (call, "", &ours.orgs[0], json!({}))));
    let (descriptors, mut worst) = (DescriptorPool::decode(pb::DESCRIPTORS)?, 0.0_f64);
    for (call, variant, org, given) in rounds {
        let (service, method) = call.split_once('/').context("no service")?;
        let service =
            descriptors.get_service_by_name(&format!("caseledger.v1.{service}")).context("no such service")?;
        let input = service.methods().find(|each| each.name() == method).context("no such call")?.input();
        let make = || {
            let value = |name: &str| given.get(name).cloned().or_else(|| costliest_value(name, &target));
            let fields = input.fields().filter_map(|field| Some((field.name().to_owned(), value(field.name())?)));
            request(input.clone(), Value::Object(fields.collect()))
        };
        let tried = async { open_call::<()>(&manager.client(org), &call, make().ok()?).await.err() }.await;
        let is_operators = tried.is_some_and(|refusal| refusal.code() == Code::PermissionDenied);
        let mut loops =
            run_flat_out(&manager.client(if is_operators { &ours.cluster.operator } else { org }), &call, make)?;
        let p99 = tokio::task::block_in_place(|| bystander.p99(length))?;
        ensure!(loops.try_join_next().is_none(), "the neighbour has stopped");
        loops.shutdown().await;
        report.own(&format!("bystander_p99_{method}{variant}"), p99, "ms");
        worst = worst.max(p99);
    }
    report.own("bystander_p99_worst", worst, "ms");
    report.own(
        "longest_hold_among_neighbours",
        manager.metric(&ours.cluster.operator, "longest_lock_hold_seconds").await * 1e3,
        "ms",
    );
    Ok(())
}
