//! etcd, through the few fields of its gRPC interface that are needed here.

use std::{
    process::Command,
    sync::atomic::{AtomicU64, Ordering},
};

use anyhow::Result;
use caseledger_client::dial::DialArgs;
use caseledger_proto as pb;
use futures_util::future::try_join_all;
use prost::Message;
use rustix::process::Signal;
use tonic::{Request, client::Grpc, transport::Channel};

use super::{Servers, poll};
use crate::{
    load::{CASES, Log, Shape, Writer, shape},
    payload::{ANY_STAMP, act},
};

/// A PutRequest, and the start of a RangeRequest.
#[derive(Clone, Message)]
struct Pair {
    #[prost(string, tag = 1)]
    key: String,
    #[prost(string, tag = 2)]
    value_or_end: String,
    #[prost(bool, tag = 7)]
    serializable: bool,
    #[prost(bool, tag = 9)]
    count_only: bool,
}

#[derive(Clone, Message)]
struct Operation {
    #[prost(message, tag = 2)]
    put: Option<Pair>,
}

#[derive(Clone, Message)]
struct Transaction {
    #[prost(message, repeated, tag = 2)]
    success: Vec<Operation>,
}

#[derive(Clone, Message)]
struct Range {
    #[prost(bytes, repeated, tag = 2)]
    pairs: Vec<Vec<u8>>,
    #[prost(int64, tag = 4)]
    count: i64,
}

#[derive(Clone, Message)]
struct NewMember {
    #[prost(string, tag = 1)]
    peer_url: String,
    #[prost(bool, tag = 2)]
    is_learner: bool,
}

async fn call<T: Message + Default + 'static>(
    channel: &Channel,
    call: &str,
    request: impl Message + 'static,
) -> Result<T> {
    let mut grpc = Grpc::new(channel.clone()).max_decoding_message_size(usize::MAX);
    grpc.ready().await?;
    Ok(grpc
        .unary(Request::new(request), format!("/etcdserverpb.{call}").parse()?, pb::ClientCodec::default())
        .await?
        .into_inner())
}

pub struct Etcd(Servers);

impl Etcd {
    pub async fn start(servers: Servers, followers: usize) -> Result<Self> {
        let mut etcd = Self(servers);
        (0..=followers).try_for_each(|number| etcd.spawn(number, followers + 1, "new"))?;
        let leader = etcd.connect(0)?;
        poll(|| async {
            call::<Range>(&leader, "KV/Range", Pair { key: "none".into(), ..Pair::default() }).await.map(|_| true)
        })
        .await?;
        Ok(etcd)
    }

    fn url(&self, number: usize) -> String {
        format!("http://127.0.0.1:{}", self.0.port(number))
    }

    fn spawn(&mut self, number: usize, members: usize, state: &str) -> Result<()> {
        let (clients, peers) = (self.url(number), self.url(5 + number));
        let cluster =
            (0..members).map(|member| format!("n{member}={}", self.url(5 + member))).collect::<Vec<_>>().join(",");
        // The first member times out first, so that it leads and the writers need no forwarding.
        let election = if number == 0 { 500 } else { 2500 };
        let flags = format!(
            "--name n{number} --data-dir {number} --listen-client-urls {clients} --advertise-client-urls {clients} \
             --listen-peer-urls {peers} --initial-advertise-peer-urls {peers} --initial-cluster {cluster} \
             --initial-cluster-state {state} --election-timeout {election} --max-txn-ops 1024 --strict-reconfig-check=false"
        );
        self.0.spawn(Command::new("etcd").args(flags.split(' ')), Signal::KILL)
    }

    fn connect(&self, number: usize) -> Result<Channel> {
        Ok(DialArgs::default().endpoint(&self.url(number))?.connect_lazy())
    }

    async fn await_member(&self, number: usize, count: usize) -> Result<()> {
        let (member, all) = (
            self.connect(number)?,
            Pair { key: "0".into(), value_or_end: ":".into(), serializable: true, count_only: true },
        );
        poll(|| async { Ok(call::<Range>(&member, "KV/Range", all.clone()).await?.count as usize == count) }).await
    }
}

#[tonic::async_trait(?Send)]
impl Log for Etcd {
    fn shapes(&self) -> &'static [Shape] {
        const { &[shape(8, 128, 2), shape(4, 500, 2), shape(32, 32, 2)] }
    }

    async fn writers(&self, shape: Shape) -> Result<Vec<Box<dyn Writer>>> {
        let connections = (0..shape.connections).map(|_| self.connect(0)).collect::<Result<Vec<_>>>()?;
        Ok(connections.into_iter().cycle().take(shape.writers).map(|channel| Box::new(channel) as _).collect())
    }

    async fn await_followers(&self, count: usize) -> Result<()> {
        self.await_member(1, count).await.and(self.await_member(2, count).await)
    }

    async fn add_follower(&mut self, count: usize) -> Result<()> {
        call::<()>(&self.connect(0)?, "Cluster/MemberAdd", NewMember { peer_url: self.url(8), is_learner: true })
            .await?;
        self.spawn(3, 4, "existing")?;
        self.await_member(3, count).await
    }

    async fn read_all(&self) -> Result<usize> {
        let read = |number| async move {
            let (channel, mut count) = (self.connect(0)?, 0);
            for case in (number..CASES).step_by(4) {
                let range = Pair {
                    key: format!("{case}/"),
                    value_or_end: format!("{case}0"),
                    serializable: true,
                    count_only: false,
                };
                count += call::<Range>(&channel, "KV/Range", range).await?.pairs.len();
            }
            anyhow::Ok(count)
        };
        Ok(try_join_all((0..4).map(read)).await?.into_iter().sum())
    }
}

#[tonic::async_trait]
impl Writer for Channel {
    async fn write(&mut self, cases: &[usize]) -> Result<()> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let put = |case| Pair {
            key: format!("{case}/{:012}", NEXT.fetch_add(1, Ordering::Relaxed)),
            value_or_end: act(Some(ANY_STAMP), None),
            ..Pair::default()
        };
        match cases {
            [case] => call(self, "KV/Put", put(case)).await,
            _ => {
                call(
                    self,
                    "KV/Txn",
                    Transaction { success: cases.iter().map(|case| Operation { put: Some(put(case)) }).collect() },
                )
                .await
            }
        }
    }
}
