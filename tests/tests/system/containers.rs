//! Faults and overload, in the containers of the Compose file.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use caseledger_proto as pb;
use caseledger_tests::*;
use futures_util::{StreamExt, stream};
use serde_json::json;
use tokio::{net::TcpStream, task::JoinSet, time::sleep};
use tonic::Code;
use tonic_types::StatusExt;

use crate::{compose::Compose, disks::is_serving, history::Load};

const TOKEN: &str =
    "exec -T replica caseledger token --audience https://manager.example --audience https://vendor.example";

fn docker(words: &str) -> String {
    tokio::task::block_in_place(|| succeed(command("docker").args(words.split(' '))))
}

/// A client of each node, the manager first. A replica's port changes whenever it starts.
fn clients(compose: &Compose, token: &str) -> Vec<Client> {
    let containers = [compose.containers("manager"), compose.containers("replica")].concat();
    containers.iter().filter_map(Compose::address).map(|address| Compose::client(&address, token)).collect()
}

async fn fault_run(compose: Compose, length: Duration, faults_min: usize) {
    compose.run("up -d --scale replica=3");
    let token = compose.run(TOKEN);
    for replica in compose.replicas(3, &token).await {
        replica.linked().await;
    }
    let load = Load::start(clients(&compose, &token), 8, 8, Duration::from_millis(50)).await;
    let (began, mut random, mut faults) = (Instant::now(), fastrand::Rng::with_seed(7), 0);
    while began.elapsed() < length || faults < faults_min {
        let service = if random.u8(..3) == 0 { "manager" } else { "replica" };
        let victim = random.choice(compose.containers(service)).unwrap();
        let (id, networks) =
            (victim["Id"].as_str().unwrap(), victim["NetworkSettings"]["Networks"].as_object().unwrap());
        let network = networks.keys().next().unwrap();
        let [harm, heal] = match faults % 5 {
            0 => [format!("kill {id}"), format!("start {id}")],
            1 => [format!("pause {id}"), format!("unpause {id}")],
            2 => [
                format!("network disconnect {network} {id}"),
                format!("network connect --alias {service} {network} {id}"),
            ],
            3 => [format!("stop {id}"), format!("start {id}")],
            _ => Default::default(),
        };
        if harm.is_empty() {
            let others = (1..=5).filter(|count| *count != load.nodes.lock().len() - 1).collect::<Vec<_>>();
            compose.run(&format!("up -d --no-deps --scale replica={} replica", random.choice(others).unwrap()));
        } else {
            docker(&harm);
            // Now and then it lasts until the peers have given the node up.
            sleep(Duration::from_millis(if faults % 47 == 21 { 17_000 } else { random.u64(..2500) })).await;
            docker(&heal);
        }
        *load.nodes.lock() = clients(&compose, &token);
        load.goes_on(random.usize(1..100)).await;
        faults += 1;
    }
    load.check().await;
    assert!(!compose.run("logs").contains("ERROR"));
    eprintln!("{faults} faults in {:?}", began.elapsed());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Docker and Compose"]
async fn a_minute_of_faults_loses_nothing() {
    fault_run(Compose::build("dev"), Duration::from_secs(60), 10).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Docker, Compose and half an hour"]
async fn long_half_an_hour_of_faults_loses_nothing() {
    fault_run(Compose::build("release"), Duration::from_secs(1800), 200).await;
}

/// Opens replays that it never reads.
fn leave_unread(tasks: &mut JoinSet<()>, connect: impl Fn() -> Client, case: &str) {
    for _ in 0..100 {
        let request = pb::ReplayRequest { case_id: case.into(), follow: true, exact: true, ..Default::default() };
        let client = connect();
        tasks.spawn(async move {
            let _unread = client.ledger().replay(request).await;
            std::future::pending().await
        });
    }
}

/// Writes as fast as the node takes it, in streams and in single calls.
async fn flood(connect: impl Fn() -> Client, case: &str, refused: &Arc<AtomicUsize>) -> JoinSet<()> {
    let (mut tasks, mut act) = (JoinSet::new(), note(&"x".repeat(1000)));
    act["ledgerPosition"] = json!(connect().tail(case).await);
    let request = Client::request(case, &act);
    for _ in 0..50 {
        let (client, batches) =
            (connect(), stream::repeat(pb::SubmitStreamRequest { acts: vec![request.clone(); 500] }));
        tasks.spawn(async move {
            if let Ok(answers) = client.ledger().submit_stream(batches).await {
                answers.into_inner().count().await;
            }
        });
    }
    for client in (0..10).flat_map(|_| std::iter::repeat_n(connect(), 100)) {
        let (request, refused) = (request.clone(), refused.clone());
        tasks.spawn(async move {
            loop {
                if let Err(status) = client.ledger().submit(request.clone()).await {
                    let is_told = status.code() == Code::ResourceExhausted && status.get_details_retry_info().is_some();
                    refused.fetch_add(is_told.into(), Ordering::Relaxed);
                    sleep(Duration::from_secs(1)).await;
                }
            }
        });
    }
    tasks
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Docker and Compose"]
async fn long_an_overloaded_node_stays_within_its_memory_and_serves_another_actor() {
    let compose = Compose::build("release");
    compose.run("up -d --scale replica=1");
    let id = compose.healthy("manager", 1).await[0]["Id"].as_str().unwrap().to_owned();
    let (token, address) = (compose.run(TOKEN), compose.port.address().to_string());
    let other = Compose::client(&address, &compose.run("exec -T manager caseledger token"));
    compose.run("stop replica");
    let connect = || Compose::client(&address, &token);
    let (case, own) = (connect().create("flooded").await, other.create("another actor's").await);
    connect().fill(&case, 20_000, &"x".repeat(1000)).await;
    // Uncapped, this flood keeps at least one core busy.
    docker(&format!("update --cpus 0.1 --memory 512m --memory-swap 512m {id}"));

    for (input, request, reason) in crate::input::past_each_limit(&own) {
        let began = Instant::now();
        let status = other.ledger().submit(request).await.unwrap_err();
        assert_eq!(status.get_details_error_info().unwrap().reason, reason);
        eprintln!("{input} was refused in {:?}", began.elapsed());
    }
    let mut idle = Vec::new();
    for _ in 0..1000 {
        idle.push(TcpStream::connect(&address).await.unwrap());
        idle.last().unwrap().try_write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0").unwrap();
    }
    let serves_another = async |load: &str| {
        let (began, mut times) = (Instant::now(), Vec::new());
        while began.elapsed() < Duration::from_secs(20) {
            let asked = Instant::now();
            assert!(soon("a health check", is_serving(&other)).await);
            soon("another actor's act", other.submit(&own, &note("served all the same"))).await.unwrap();
            times.push(asked.elapsed());
        }
        times.sort_unstable();
        let (median, longest) = (times[times.len() / 2], times[times.len() - 1]);
        eprintln!("under {load}, a health check and an act took {median:?}, and at most {longest:?}");
    };
    let refused = Arc::default();
    let writers = flood(connect, &case, &refused).await;
    serves_another("writers").await;
    eventually("a call is refused", async || refused.load(Ordering::Relaxed) > 0).await;
    // Unread answers hold their actor's writers up, so they have a round of their own.
    drop(writers);
    until("the writers have gone", async || connect().try_case(&case).await.ok()).await;
    let mut tasks = flood(connect, &case, &refused).await;
    leave_unread(&mut tasks, connect, &case);
    serves_another("writers, and readers that never read").await;
    eprintln!("the flood wrote {} entries", other.tail(&case).await.index - 20_000);
    eprintln!("{}", docker(&format!("exec {id} grep VmHWM /proc/1/status")));
    drop(tasks);
    let manager = &compose.containers("manager")[0];
    assert_eq!((&manager["RestartCount"], &manager["State"]["OOMKilled"]), (&json!(0), &json!(false)));
}
