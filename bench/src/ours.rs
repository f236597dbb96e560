//! caseledger, with default settings and through its public calls.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use caseledger_proto::{self as pb, convert::to_struct, submit_request::Body, submit_result::Outcome};
use caseledger_shared::{
    chain::{Entry, Position},
    json::Canonical,
};
use caseledger_tests::{Client, Cluster, Node, Org, PATIENCE, position};
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use crate::{
    load::{Log, Shape, Writer, shape},
    payload,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Stream,
    Unary,
    /// A stream of `Struct`s.
    Structs,
    /// A stream to the first replica, which stamps and signs each act.
    Replica,
}

pub struct Case {
    pub id: String,
    /// Of the last receipt: the next act's stamp.
    tail: Mutex<pb::LedgerPosition>,
    before_tail: Mutex<Option<pb::LedgerPosition>>,
}

impl Case {
    /// Of the receipt before the last.
    pub fn near_tail(&self) -> Position {
        position(&self.before_tail.lock())
    }
}

pub struct Ours {
    pub cases: Arc<[Case]>,
    pub route: Route,
    /// Every act's object, in place of the usual ones.
    pub object: Option<Arc<str>>,
    /// The owner and the reporter of every case. Both validate.
    pub orgs: [Org; 2],
    pub replicas: Vec<Node>,
    pub cluster: Cluster,
}

impl Ours {
    pub async fn start(cases: usize, followers: usize, route: Route) -> Result<Self> {
        Self::on(Cluster::start().await, cases, followers, route).await
    }

    pub async fn on(cluster: Cluster, cases: usize, followers: usize, route: Route) -> Result<Self> {
        let orgs = [cluster.enrol("owner").await, cluster.enrol("reporter").await];
        let mut ours = Self { cases: Arc::new([]), route, object: None, orgs, replicas: Vec::new(), cluster };
        ours.cases = ours.create(cases).await?;
        for org in ours.orgs.iter().cycle().take(followers) {
            ours.replicas.push(ours.cluster.replica(org).await);
        }
        ours.await_followers(0).await?;
        ours.await_signatures().await?;
        Ok(ours)
    }

    pub async fn create(&self, count: usize) -> Result<Arc<[Case]>> {
        let (client, owner) = (self.cluster.manager.client(&self.orgs[1]), self.orgs[0].uri());
        let create = async |number| {
            let request =
                pb::CreateCaseRequest { name: format!("case {number}"), owner: owner.clone(), ..Default::default() };
            let case = client.ledger().create_case(request).await?.into_inner().case.context("no case")?;
            anyhow::Ok(Case {
                id: case.seed.context("no seed")?.case_id,
                tail: Mutex::new(case.ledger_position.context("no position")?),
                before_tail: Mutex::default(),
            })
        };
        Ok(stream::iter(0..count).map(create).buffered(64).try_collect::<Vec<_>>().await?.into())
    }

    pub fn client(&self) -> Client {
        self.cluster.manager.client(&self.orgs[0])
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        [&self.cluster.manager].into_iter().chain(&self.replicas)
    }

    /// Waits until the replica's status, which shows only what is durable, has every case at its tail.
    async fn await_replica(&self, replica: &Node, org: &Org) -> Result<()> {
        let client = replica.client(org);
        loop {
            let (mut request, mut held) = (pb::GetStatusRequest::default(), HashMap::new());
            loop {
                let page = client.replica().get_status(request.clone()).await?.into_inner();
                held.extend(page.cases.into_iter().map(|case| (case.case_id, case.ledger_position)));
                request.page_token = page.next_page_token;
                if request.page_token.is_empty() {
                    break;
                }
            }
            let tail = |case: &Case| Some(case.tail.lock().clone());
            let behind: Vec<_> = self.cases.iter().filter(|case| held.get(&case.id) != Some(&tail(case))).collect();
            // Asking about every case again and again would take time from the nodes.
            let Some(case) = fastrand::choice(behind) else { return Ok(()) };
            let reached = pb::GetCaseRequest { case_id: case.id.clone(), min_position: tail(case), current: false };
            tokio::time::timeout(PATIENCE, client.ledger().get_case(reached)).await??;
        }
    }

    /// Waits until the manager has signed every tail and, with two followers, until every tail is validated.
    pub async fn await_signatures(&self) -> Result<()> {
        let client = self.client();
        for case in self.cases.iter() {
            let tail = position(&Some(case.tail.lock().clone()));
            if self.replicas.len() >= 2 {
                client.validated(&case.id, tail).await
            } else {
                client.manager_signed(&case.id, tail).await
            }
        }
        Ok(())
    }

    /// Replays every case, and returns how many entries there are besides each entry 0.
    pub async fn replay(&self, exact: bool, check: bool) -> Result<usize> {
        let read = |number: usize| {
            let (client, cases) = (self.client(), self.cases.clone());
            tokio::spawn(async move {
                let mut count = 0;
                for case in cases.iter().skip(number).step_by(4) {
                    let request = pb::ReplayRequest { case_id: case.id.clone(), exact, ..Default::default() };
                    let (mut pages, mut tail) = (client.ledger().replay(request).await?.into_inner(), None::<Position>);
                    while let Some(page) = pages.message().await? {
                        count += page.entries.iter().filter(|entry| entry.log_index() > 0).count();
                        for entry in page.entries.into_iter().filter(|_| check) {
                            let entry = Entry::try_from(entry)?;
                            ensure!(
                                tail.replace(entry.position()).is_none_or(|before| before == entry.predecessor()),
                                "the chain is broken"
                            );
                        }
                    }
                    ensure!(
                        tail.is_none_or(|tail| pb::LedgerPosition::from(tail) == *case.tail.lock()),
                        "the tail is not the last receipt's"
                    );
                }
                Ok(count)
            })
        };
        futures_util::future::try_join_all((0..4).map(read)).await?.into_iter().sum()
    }
}

#[tonic::async_trait(?Send)]
impl Log for Ours {
    fn shapes(&self) -> &'static [Shape] {
        const { &[shape(8, 250, 1), shape(8, 250, 2), shape(16, 250, 2), shape(32, 250, 2)] }
    }

    async fn writers(&self, shape: Shape) -> Result<Vec<Box<dyn Writer>>> {
        let node = if self.route == Route::Replica { &self.replicas[0] } else { &self.cluster.manager };
        let (clients, mut writers): (Vec<_>, Vec<Box<dyn Writer>>) =
            ((0..shape.connections).map(|_| node.client(&self.orgs[0])).collect(), Vec::new());
        for client in clients.iter().cycle().take(shape.writers) {
            let (requests, sent) = mpsc::channel(1);
            let responses = client.ledger().submit_stream(ReceiverStream::new(sent)).await?.into_inner();
            let (client, cases, route, object) = (client.clone(), self.cases.clone(), self.route, self.object.clone());
            writers.push(Box::new(Submitter { client, cases, route, object, requests, responses }));
        }
        Ok(writers)
    }

    async fn await_followers(&self, _: usize) -> Result<()> {
        for (replica, org) in self.replicas.iter().zip(self.orgs.iter().cycle()) {
            self.await_replica(replica, org).await?;
        }
        Ok(())
    }

    async fn add_follower(&mut self, _: usize) -> Result<()> {
        let replica = self.cluster.replica_via(&self.orgs[0], &self.cluster.manager.url).started().await;
        self.await_replica(&replica, &self.orgs[0]).await
    }

    async fn read_all(&self) -> Result<usize> {
        self.replay(true, false).await
    }

    async fn audit(&self) -> Result<()> {
        self.await_signatures().await?;
        self.replay(true, true).await.map(drop)
    }
}

struct Submitter {
    client: Client,
    cases: Arc<[Case]>,
    route: Route,
    object: Option<Arc<str>>,
    requests: mpsc::Sender<pb::SubmitStreamRequest>,
    responses: Streaming<pb::SubmitStreamResponse>,
}

impl Submitter {
    fn request(&self, case: usize) -> Result<pb::SubmitRequest> {
        let case = &self.cases[case];
        let stamp = (self.route != Route::Replica).then(|| {
            let tail = case.tail.lock();
            format!(r#"{{"logIndex":{},"entryHash":"{}"}}"#, tail.log_index(), tail.entry_hash)
        });
        let text = payload::act(stamp.as_deref(), self.object.as_deref());
        let body = match self.route {
            Route::Structs => {
                Body::Activity(to_struct(&Canonical::parse(&text)?.json().object().context("no object")?))
            }
            _ => Body::ActivityJson(text),
        };
        Ok(pb::SubmitRequest { case_id: case.id.clone(), body: Some(body), exact: true })
    }

    fn note(&self, case: usize, receipt: pb::SubmitResponse) -> Result<()> {
        let (position, mut tail) = (receipt.ledger_position.context("no position")?, self.cases[case].tail.lock());
        if position.log_index > tail.log_index {
            *self.cases[case].before_tail.lock() = Some(std::mem::replace(&mut *tail, position));
        }
        Ok(())
    }
}

#[tonic::async_trait]
impl Writer for Submitter {
    async fn write(&mut self, cases: &[usize]) -> Result<()> {
        if self.route == Route::Unary {
            return self.note(cases[0], self.client.ledger().submit(self.request(cases[0])?).await?.into_inner());
        }
        let acts = cases.iter().map(|case| self.request(*case)).collect::<Result<_>>()?;
        self.requests.send(pb::SubmitStreamRequest { acts }).await?;
        let mut cases = cases.iter();
        while cases.len() > 0 {
            for (result, case) in
                self.responses.message().await?.context("the stream ended")?.results.into_iter().zip(&mut cases)
            {
                match result.outcome {
                    Some(Outcome::Receipt(receipt)) => self.note(*case, receipt)?,
                    refusal => bail!("{refusal:?}"),
                }
            }
        }
        Ok(())
    }
}
