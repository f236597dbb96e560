//! The link to the manager: dialled again and again, and renewed before its token ends.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use caseledger_client::{
    dial::{Authorized, redial_waits, status_error},
    system::{now, random},
};
use caseledger_ledger::{LinkId, LogOnce, RateLimiter};
use caseledger_node::Taken;
use caseledger_proto::{
    self as pb, MESSAGE_BYTES_MAX,
    convert::{down_from_wire, up_to_wire},
    node::case_manager_client::CaseManagerClient,
};
use caseledger_shared::{
    chain::ActorId,
    messages::ToManager,
    refusal,
    refusal::Refusal,
    timing::{DIAL_TIMEOUT, HEARTBEAT_INTERVAL, LINK_SILENCE_MAX, NEXT_MANAGER_WAIT, on_slowest_link},
};
use futures_util::{StreamExt, stream};
use prost::Message;
use tokio::{
    sync::{mpsc, watch},
    task::spawn_blocking,
    time::{Instant, sleep, timeout},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Streaming, transport::Endpoint};

use crate::{
    dialler::{Dialler, Trusted, new_token_error},
    tally::Tally,
};

/// A link that has stood this long was healthy, and is dialled again at once.
const HEALTHY_AFTER: Duration = Duration::from_millis(500);

/// How often the link is looked at for silence.
const LOOK_INTERVAL: Duration = Duration::from_millis(250);
/// More than this between two looks is data.
const HEARTBEAT_BYTES_MAX: usize = 1024;
/// Messages are checked and stored this many at a time, which the processor's cache holds.
const MESSAGES_AT_ONCE: usize = 64;

/// More acts than this are signed on another thread, while this task verifies those that come back.
const SIGNED_IN_PLACE_MAX: usize = 8;

#[derive(Clone)]
enum Line {
    Connecting,
    Up(LinkId, Authorized),
    Down(String),
}

pub struct Link {
    dialler: Arc<Dialler>,
    manager: ActorId,
    line: watch::Sender<Line>,
    /// Each call that has been passed on and awaits its answer holds a clone.
    awaited: Arc<()>,
}

struct Connection {
    manager: Trusted,
    requests: mpsc::Sender<pb::SyncRequest>,
    responses: Streaming<pb::Packed>,
    taken: Taken,
    takes_summaries: bool,
}

impl Link {
    pub fn new(dialler: Arc<Dialler>, manager: ActorId) -> Self {
        Self { dialler, manager, line: watch::Sender::new(Line::Connecting), awaited: Arc::default() }
    }

    /// The link's own connection, for the calls that a replica passes on as they are.
    pub async fn channel(&self) -> Result<(LinkId, Authorized), Refusal> {
        let mut line = self.line.subscribe();
        let settled = line.wait_for(|line| !matches!(line, Line::Connecting)).await;
        match settled.map_or(Line::Connecting, |line| line.clone()) {
            Line::Up(id, channel) => Ok((id, channel)),
            Line::Down(why) => Err(refusal!(ManagerAway, "the manager is away ({why}); try again")),
            Line::Connecting => Err(refusal!(Stopping, "this node is stopping")),
        }
    }

    /// Keep the result while a call that was passed on awaits its answer.
    pub fn await_answer(&self) -> Arc<()> {
        self.awaited.clone()
    }

    /// Returns once this link is no longer the present one.
    pub async fn ended(&self, id: LinkId) {
        _ = self.line.subscribe().wait_for(|line| !matches!(line, Line::Up(present, _) if *present == id)).await;
    }

    /// Replaces a link whose connection takes no new calls. After a proxy's GOAWAY, its open streams would never show
    /// that.
    pub fn renew(&self, failed: LinkId) {
        self.line.send_if_modified(|line| {
            let is_current = matches!(line, Line::Up(id, _) if *id == failed);
            if is_current {
                *line = Line::Connecting;
            }
            is_current
        });
    }

    pub async fn keep_up(&self, endpoints: &[Endpoint]) {
        let node = &self.dialler.node;
        let mut waits = redial_waits();
        // A random start spreads the replicas over the managers.
        let mut first = usize::from(u16::from_le_bytes(random())) % endpoints.len();
        let mut last_failure = LogOnce::default();
        let (mut was_down, mut log_limiter) = (false, RateLimiter::for_logs());
        loop {
            let began = Instant::now();
            let failure = match self.connect_any(endpoints, &mut first).await {
                Ok(connection) => {
                    if was_down {
                        tracing::info!("the link to the manager is up");
                    }
                    self.line.send_replace(Line::Up(node.new_link_id(), connection.manager.channel.clone()));
                    let (manager, tally) = (connection.manager.clone(), Tally::new());
                    let ended = tokio::select! {
                        ended = self.converse(connection, &tally) => ended,
                        silence = self.silence(&manager, endpoints.len() > 1) => {
                            first = (first + 1) % endpoints.len();
                            Err(anyhow!("the manager has been silent for {} s", silence.as_secs()))
                        }
                    };
                    if let Err(cause) = &ended {
                        if log_limiter.take(now().uptime) {
                            tracing::info!("the link to the manager has ended {tally}: {cause:#}");
                        }
                        node.peek(|replica, now| replica.role().link_dropped(format!("{cause:#}"), now));
                    }
                    let is_failure = began.elapsed() < HEALTHY_AFTER && !self.dialler.has_rotated_since(&manager).await;
                    match ended {
                        Err(failure) if is_failure => failure,
                        _ => {
                            // Acts in flight wait for the next link, which usually comes at once.
                            node.peek(|replica, _| replica.role().link_closed(None));
                            self.line.send_replace(Line::Connecting);
                            waits = redial_waits();
                            was_down = false;
                            last_failure.clear();
                            continue;
                        }
                    }
                }
                Err(failure) => failure,
            };
            let failure = format!("{failure:#}");
            was_down = true;
            if last_failure.is_new(&failure) {
                tracing::warn!("no link to the manager, and trying again: {failure}");
            }
            node.peek(|replica, _| replica.role().link_closed(Some(failure.clone())));
            self.line.send_replace(Line::Down(failure));
            sleep(waits.next().unwrap_or_default()).await;
        }
    }

    /// Returns once nothing has come from the manager for too long, with how long. That is soon if a caller waits, and
    /// there is another manager to turn to.
    async fn silence(&self, manager: &Trusted, has_other: bool) -> Duration {
        let node = &self.dialler.node;
        let (mut received, mut silent_for, mut waited_for) = (0, Duration::ZERO, Duration::ZERO);
        // Looks are counted and not timed, so that a pause of this process does not pass for the manager's silence.
        loop {
            sleep(LOOK_INTERVAL).await;
            let arrived = manager.received.bytes() - received;
            received += arrived;
            let unanswered = node.peek(|replica, now| {
                if arrived > HEARTBEAT_BYTES_MAX {
                    replica.role().link_flows(now);
                }
                replica.unanswered_bytes()
            });
            let is_awaited = has_other && (unanswered > 0 || Arc::strong_count(&self.awaited) > 1);
            silent_for = if arrived == 0 { silent_for + LOOK_INTERVAL } else { Duration::ZERO };
            waited_for = if is_awaited { silent_for.min(waited_for + LOOK_INTERVAL) } else { Duration::ZERO };
            // However long acts take to get there, the heartbeats come meanwhile.
            let patience =
                (NEXT_MANAGER_WAIT + on_slowest_link(unanswered)).min(HEARTBEAT_INTERVAL + NEXT_MANAGER_WAIT);
            if waited_for >= patience || silent_for >= LINK_SILENCE_MAX {
                return silent_for;
            }
        }
    }

    /// Tries each endpoint once, from `first`, and leaves `first` at the one that answered.
    async fn connect_any(&self, endpoints: &[Endpoint], first: &mut usize) -> Result<Connection> {
        let mut tries_left = endpoints.len();
        loop {
            let connected = self.connect(&endpoints[*first]).await;
            tries_left -= 1;
            *first = (*first + usize::from(connected.is_err())) % endpoints.len();
            if connected.is_ok() || tries_left == 0 {
                return connected;
            }
        }
    }

    async fn connect(&self, endpoint: &Endpoint) -> Result<Connection> {
        let manager = self.dialler.connect(endpoint, &self.manager).await?;
        let (requests, sent) = mpsc::channel(1);
        let mut client = CaseManagerClient::new(manager.channel.clone()).max_decoding_message_size(MESSAGE_BYTES_MAX);
        let taken = Taken::default();
        let reports = taken.reports().map(|taken| pb::SyncRequest { taken, ..Default::default() });
        let mut request = tonic::Request::new(stream::select(ReceiverStream::new(sent), reports));
        pb::version::state_version(request.metadata_mut());
        let responses = timeout(DIAL_TIMEOUT, client.sync(request)).await.context("the manager does not answer")?;
        let (headers, responses, _) = responses.map_err(new_token_error)?.into_parts();
        Ok(Connection { manager, requests, responses, taken, takes_summaries: pb::version::takes_summaries(&headers) })
    }

    /// Returns when the link is to be renewed, or fails.
    async fn converse(
        &self,
        Connection { manager, requests, mut responses, mut taken, takes_summaries }: Connection,
        tally: &Tally,
    ) -> Result<()> {
        let node = &self.dialler.node;
        let reopened = node.reopened();
        if !takes_summaries && node.is_catching_up() {
            tracing::warn!("the manager is of release 0.1, so a new replica is not ready until that has been upgraded");
        }
        let hello = node.read(|replica, now| replica.role().link_opened(takes_summaries, now)).await?;
        requests.send(pb::SyncRequest { hello: Some(hello.into()), ..Default::default() }).await?;
        let sending = async {
            loop {
                // If the stream has gone, the receiving side learns why.
                let Ok(room) = requests.reserve().await else { return std::future::pending().await };
                let mut messages = node.poll(|replica, now, waker| replica.role().poll_link(now, waker)).await?;
                let (own, acts) = (manager.own.clone(), messages.iter().map(ToManager::act_count).sum::<usize>());
                let sign = move || {
                    messages.iter_mut().for_each(|message| message.sign(own.key()));
                    messages
                };
                let messages = if acts > SIGNED_IN_PLACE_MAX { spawn_blocking(sign).await? } else { sign() };
                room.send(tally.count(pb::SyncRequest {
                    messages: messages.into_iter().map(up_to_wire).collect(),
                    ..Default::default()
                }));
            }
        };
        let receiving = async {
            while let Some(response) = responses.message().await.map_err(status_error)? {
                taken.note(response.encoded_len());
                let mut arrived = response
                    .items()
                    .map(|message| anyhow::Ok(down_from_wire(message.map_err(status_error)?)?))
                    .peekable();
                while arrived.peek().is_some() {
                    let messages = arrived.by_ref().take(MESSAGES_AT_ONCE).collect::<Result<Vec<_>>>()?;
                    node.apply(|replica, now| {
                        messages.into_iter().try_for_each(|message| replica.handle(message, now))
                    })
                    .await?;
                    // Acts that wait to be signed, or to leave, must not wait for all of these.
                    tokio::task::yield_now().await;
                }
            }
            bail!("the manager ended the link")
        };
        let mut line = self.line.subscribe();
        tokio::select! {
            _ = line.wait_for(|line| matches!(line, Line::Connecting)) => Ok(()),
            ended = sending => ended,
            ended = receiving => ended,
            ended = self.dialler.gossip(&manager) => ended,
            () = reopened => bail!("this node has opened its log again"),
        }
    }
}
