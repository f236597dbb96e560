//! NATS JetStream with `sync_interval: always`: one stream, one subject a case, and atomic batches.

use std::{
    process::Command,
    sync::atomic::{AtomicU64, Ordering},
};

use anyhow::{Context, Result, ensure};
use async_nats::{Client, HeaderMap};
use futures_util::{StreamExt, future::try_join_all};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{Servers, poll};
use crate::{
    load::{Log, Shape, Writer, shape},
    payload::{ANY_STAMP, act},
};

pub struct Nats(Servers);

fn answer(message: &async_nats::Message) -> Result<Value> {
    let answer: Value = serde_json::from_slice(&message.payload)?;
    ensure!(answer["error"].is_null(), "{answer}");
    Ok(answer)
}

async fn api(client: &Client, call: &str, request: Value) -> Result<Value> {
    let body = if request.is_null() { String::new() } else { request.to_string() };
    let request = async_nats::Request::new().payload(body.into()).timeout(Some(std::time::Duration::from_secs(2)));
    answer(&client.send_request(format!("$JS.API.{call}"), request).await?)
}

impl Nats {
    pub async fn start(mut servers: Servers, followers: usize) -> Result<Self> {
        for number in 0..=followers {
            let routes: Vec<_> =
                (0..=followers).map(|other| format!("nats://127.0.0.1:{}", servers.port(5 + other))).collect();
            let mut settings = json!({
                "server_name": format!("n{number}"),
                "listen": format!("127.0.0.1:{}", servers.port(number)),
                "jetstream": {"store_dir": servers.folder().join(number.to_string()), "sync_interval": "always"},
            });
            if followers > 0 {
                settings["cluster"] = json!({"name": "bench", "listen": format!("127.0.0.1:{}", servers.port(5 + number)), "routes": routes});
            }
            std::fs::write(servers.folder().join(format!("{number}.conf")), serde_json::to_string_pretty(&settings)?)?;
            servers.spawn(Command::new("nats-server").args(["-c", &format!("{number}.conf")]), Signal::KILL)?;
        }
        let (nats, stream) = (
            Self(servers),
            json!({"name": "acts", "subjects": ["case.*"], "num_replicas": followers + 1, "allow_atomic": true}),
        );
        poll(|| async { api(&nats.connect().await?, "STREAM.CREATE.acts", stream.clone()).await.map(|_| true) })
            .await?;
        Ok(nats)
    }

    async fn connect(&self) -> Result<Client> {
        Ok(async_nats::connect(format!("127.0.0.1:{}", self.0.port(0))).await?)
    }
}

#[tonic::async_trait(?Send)]
impl Log for Nats {
    fn shapes(&self) -> &'static [Shape] {
        const { &[shape(4, 250, 4), shape(2, 1000, 2), shape(4, 1000, 4)] }
    }

    async fn writers(&self, shape: Shape) -> Result<Vec<Box<dyn Writer>>> {
        let connections = try_join_all((0..shape.connections).map(|_| self.connect())).await?;
        Ok(connections.into_iter().cycle().take(shape.writers).map(|client| Box::new(client) as _).collect())
    }

    async fn await_followers(&self, _: usize) -> Result<()> {
        let client = self.connect().await?;
        let is_current = |follower: &Value| follower["current"] == true && follower["lag"].is_null();
        poll(|| async {
            Ok(api(&client, "STREAM.INFO.acts", Value::Null).await?["cluster"]["replicas"]
                .as_array()
                .context("no followers")?
                .iter()
                .all(is_current))
        })
        .await
    }

    /// Followers join by raising the number of replicas, so the stream is first taken down to two.
    async fn add_follower(&mut self, count: usize) -> Result<()> {
        let client = self.connect().await?;
        for replicas in [2, 3] {
            let mut stream = api(&client, "STREAM.INFO.acts", Value::Null).await?["config"].take();
            stream["num_replicas"] = replicas.into();
            poll(|| async { api(&client, "STREAM.UPDATE.acts", stream.clone()).await.map(|_| true) }).await?;
            let followers = async || {
                Ok(api(&client, "STREAM.INFO.acts", Value::Null).await?["cluster"]["replicas"].as_array().map(Vec::len)
                    == Some(replicas - 1))
            };
            poll(followers).await?;
        }
        self.await_followers(count).await
    }

    async fn read_all(&self) -> Result<usize> {
        let client = self.connect().await?;
        let settings =
            json!({"stream_name": "acts", "config": {"ack_policy": "none", "mem_storage": true, "num_replicas": 1}});
        let consumer = api(&client, "CONSUMER.CREATE.acts", settings).await?;
        let name = consumer["name"].as_str().context("no consumer")?;
        // The consumer may live on a follower that is still behind, so it is the leader that says how many there are.
        let total = api(&client, "STREAM.INFO.acts", Value::Null).await?["state"]["messages"]
            .as_u64()
            .context("no count")? as usize;
        let (inbox, mut count) = (client.new_inbox(), 0);
        let mut messages = client.subscribe(inbox.clone()).await?;
        while count < total {
            let batch = 10_000.min(total - count);
            client
                .publish_with_reply(
                    format!("$JS.API.CONSUMER.MSG.NEXT.acts.{name}"),
                    inbox.clone(),
                    batch.to_string().into(),
                )
                .await?;
            // A request that comes before the consumer is ready draws a status, or nothing.
            let mut pulled = 0;
            while pulled < batch
                && let Ok(Some(message)) =
                    tokio::time::timeout(std::time::Duration::from_secs(2), messages.next()).await
                && message.status.is_none()
            {
                pulled += 1;
            }
            count += pulled;
        }
        Ok(count)
    }
}

#[tonic::async_trait]
impl Writer for Client {
    async fn write(&mut self, cases: &[usize]) -> Result<()> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = NEXT.fetch_add(1, Ordering::Relaxed).to_string();
        for (sequence, case) in (1..).zip(cases) {
            let (subject, body, mut headers) =
                (format!("case.{case}"), act(Some(ANY_STAMP), None).into(), HeaderMap::new());
            if cases.len() > 1 {
                headers.insert("Nats-Batch-Id", id.as_str());
                headers.insert("Nats-Batch-Sequence", sequence.to_string());
            }
            if sequence < cases.len() {
                self.publish_with_headers(subject, headers, body).await?;
                continue;
            }
            if cases.len() > 1 {
                headers.insert("Nats-Batch-Commit", "1");
            }
            answer(&self.request_with_headers(subject, headers, body).await?)?;
        }
        Ok(())
    }
}
