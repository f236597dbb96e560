//! The link to the manager: dialled again and again, and renewed before its token ends.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use caseledger_proto::{self as pb, case_manager_client::CaseManagerClient};
use caseledger_shared::{
    core::Core,
    refusal,
    refusal::Refusal,
    serve::{
        MESSAGE_BYTES_MAX, Node,
        dial::{Authorized, DIAL_TIMEOUT, authorized, connect_proven, redial_waits, status_error},
        link_wire::{down_from_wire, up_to_wire},
        process::now,
    },
    trust::{Identity, Manifest, TokenTerms},
};
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep, timeout},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Streaming, transport::Endpoint};

use crate::core::Replica;

/// A link that has stood this long was healthy, and is dialled again at once.
const HEALTHY_AFTER: Duration = Duration::from_millis(500);

#[derive(Clone)]
enum Line {
    Connecting,
    Up(Authorized),
    Down(String),
}

pub struct Link {
    node: Arc<Node<Replica>>,
    manager: Manifest,
    token_lifetime: Duration,
    line: watch::Sender<Line>,
}

/// A connection to a manager that has proved its key.
struct Connection {
    channel: Authorized,
    identity: Identity,
    requests: mpsc::Sender<pb::SyncRequest>,
    responses: Streaming<pb::SyncResponse>,
}

impl Link {
    pub fn new(node: Arc<Node<Replica>>, manager: Manifest, token_lifetime: Duration) -> Self {
        Self { node, manager, token_lifetime, line: watch::Sender::new(Line::Connecting) }
    }

    /// The link's own connection, for the calls that a replica passes on as they are.
    pub async fn channel(&self) -> Result<Authorized, Refusal> {
        let mut line = self.line.subscribe();
        let settled = line.wait_for(|line| !matches!(line, Line::Connecting)).await;
        match settled.map_or(Line::Connecting, |line| line.clone()) {
            Line::Up(channel) => Ok(channel),
            Line::Down(why) => Err(refusal!(ManagerAway, "the manager is away ({why}); try again")),
            Line::Connecting => Err(refusal!(Stopping, "this node is stopping")),
        }
    }

    pub async fn keep_up(&self, endpoints: &[Endpoint]) {
        let (mut waits, mut first, mut last_failure) = (redial_waits(), 0, None);
        loop {
            let began = Instant::now();
            let ended = match self.connect_any(endpoints, &mut first).await {
                Ok(connection) => {
                    if last_failure.is_some() {
                        tracing::info!("the link to the manager is up");
                    }
                    self.line.send_replace(Line::Up(connection.channel.clone()));
                    let ended = self.converse(connection).await;
                    if began.elapsed() >= HEALTHY_AFTER {
                        // Acts in flight wait for the next link, which usually comes at once.
                        tracing::debug!(?ended, "the link to the manager has ended");
                        self.node.step(|replica, _| replica.link_closed(None));
                        self.line.send_replace(Line::Connecting);
                        (waits, last_failure) = (redial_waits(), None);
                        continue;
                    }
                    ended
                }
                Err(failure) => Err(failure),
            };
            let failure = ended.map_or_else(|error| format!("{error:#}"), |()| "the link ended at once".into());
            if last_failure.replace(failure.clone()).as_ref() != Some(&failure) {
                tracing::warn!("no link to the manager, and trying again: {failure}");
            }
            self.node.step(|replica, _| replica.link_closed(Some(failure.clone())));
            self.line.send_replace(Line::Down(failure));
            sleep(waits.next().unwrap_or_default()).await;
        }
    }

    /// Tries each endpoint once, from `first`, and leaves `first` at the one that answered.
    async fn connect_any(&self, endpoints: &[Endpoint], first: &mut usize) -> Result<Connection> {
        for _ in 1..endpoints.len() {
            match self.connect(&endpoints[*first]).await {
                Ok(connection) => return Ok(connection),
                Err(_) => *first = (*first + 1) % endpoints.len(),
            }
        }
        self.connect(&endpoints[*first]).await.inspect_err(|_| *first = (*first + 1) % endpoints.len())
    }

    async fn connect(&self, endpoint: &Endpoint) -> Result<Connection> {
        let (channel, shown) = connect_proven(endpoint).await?;
        let identity = self.node.step(|replica, _| {
            let base = replica.base();
            ensure!(
                shown.master_key == self.manager.master_key,
                "{} cannot prove the pinned key of {}",
                endpoint.uri(),
                self.manager.actor
            );
            _ = base.admit(&shown)?;
            let is_current =
                base.wallet().of_master(&shown.master_key).is_some_and(|held| held.sequence == shown.sequence);
            ensure!(is_current, "{} proves a key that has been superseded or revoked", endpoint.uri());
            Ok(base.identity().clone())
        })?;
        let terms = TokenTerms {
            audience: std::slice::from_ref(&self.manager.actor),
            lifetime: self.token_lifetime,
            read_only: false,
        };
        let channel = authorized(channel, &identity.token(&terms, now().wall))?;
        let (requests, sent) = mpsc::channel(1);
        let mut client = CaseManagerClient::new(channel.clone()).max_decoding_message_size(MESSAGE_BYTES_MAX);
        let responses = timeout(DIAL_TIMEOUT, client.sync(ReceiverStream::new(sent)))
            .await
            .context("the manager does not answer")?;
        Ok(Connection { channel, identity, requests, responses: responses.map_err(status_error)?.into_inner() })
    }

    /// Returns when the link is to be renewed, or fails.
    async fn converse(&self, Connection { identity, requests, mut responses, .. }: Connection) -> Result<()> {
        let hello = self.node.step(|replica, now| replica.link_opened(now));
        requests.send(pb::SyncRequest { hello: Some(hello.into()), messages: Vec::new() }).await?;
        let sending = async {
            loop {
                let room = requests.reserve().await?;
                let mut messages = self.node.poll(|replica, now, waker| replica.poll_link(now, waker)).await?;
                messages.iter_mut().for_each(|message| message.sign(identity.key()));
                room.send(pb::SyncRequest { hello: None, messages: messages.into_iter().map(up_to_wire).collect() });
            }
        };
        let receiving = async {
            while let Some(response) = responses.message().await.map_err(status_error)? {
                let messages = response.messages.into_iter().map(down_from_wire).collect::<Result<Vec<_>, _>>()?;
                self.node.room().await;
                self.node
                    .step(|replica, now| messages.into_iter().try_for_each(|message| replica.handle(message, now)))?;
            }
            bail!("the manager ended the link")
        };
        tokio::select! {
            ended = sending => ended,
            ended = receiving => ended,
            () = sleep(self.token_lifetime.mul_f32(0.8)) => Ok(()),
        }
    }
}
