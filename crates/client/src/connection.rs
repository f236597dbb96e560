//! One connection to one node, as one actor.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use caseledger_proto::ledger_client::LedgerClient;
use caseledger_shared::{chain::ActorId, identity::Identity};
use tokio::time::sleep;
use tonic::{Status, transport::Endpoint};

use crate::{
    batcher::Batcher,
    dial::{Authorized, DialArgs},
    files::read_identity,
    handshake::Proven,
};

/// A call that finds its token expired connects again, with a new one.
const TOKEN_LIFETIME: Duration = Duration::from_secs(3600);

/// Your own node takes a moment to notice that you have rotated its key.
const ROTATION_WAIT: Duration = Duration::from_secs(3);

/// Which nodes to call, and as whom.
#[derive(Clone, Debug, Default)]
pub struct Config {
    /// URLs of nodes that stand in for each other: the replicas of one actor, or the managers of one database.
    pub servers: Vec<String>,
    /// The folder with your `signing.key` and `manifest.json`. It is read at each connect, so a rotation is taken up.
    pub identity: PathBuf,
    /// The nodes' actor, if it is not your own.
    pub audience: Option<ActorId>,
    pub dial: DialArgs,
}

impl Config {
    /// The first of the servers that answers, and its URL. No token is sent.
    pub async fn reach(&self) -> Result<(Proven, &str)> {
        self.reach_with(DialArgs::endpoint).await
    }

    /// Like [`Config::reach`], with another way to make a URL's endpoint.
    pub async fn reach_with(&self, endpoint: fn(&DialArgs, &str) -> Result<Endpoint>) -> Result<(Proven, &str)> {
        let mut failures = Vec::new();
        for url in &self.servers {
            match Proven::connect(&endpoint(&self.dial, url)?).await {
                Ok(node) => return Ok((node, url)),
                Err(failure) => failures.push(format!("{failure:#}")),
            }
        }
        Err(Status::unavailable(failures.join("; ")).into())
    }
}

pub(crate) struct Connection {
    pub url: String,
    pub identity: Identity,
    pub channel: Authorized,
    pub batcher: Batcher,
}

impl Connection {
    pub async fn open(config: &Config) -> Result<Self> {
        let identity = read_identity(&config.identity)?;
        let own = identity.manifest();
        let began = Instant::now();
        let (node, url) = loop {
            let (node, url) = config.reach().await?;
            if node.manifest.master_key != own.master_key || node.manifest.sequence >= own.sequence {
                break (node, url);
            }
            ensure!(began.elapsed() < ROTATION_WAIT, "{url} proves only a key that you have rotated away from");
            sleep(ROTATION_WAIT / 20).await;
        };
        let audience = config.audience.as_ref().unwrap_or(&own.actor);
        // A token is never made for an audience that a server merely claims: it could pass the token on.
        ensure!(
            node.manifest.actor == *audience,
            "{url} is a node of {}, not of {audience}; if that is the one you mean, say so with --audience",
            node.manifest.actor
        );
        ensure!(
            *audience != own.actor || node.manifest.master_key == own.master_key,
            "{url} claims to be a node of {audience}, but cannot prove your master's key"
        );
        if own.sequence > 1 {
            node.announce(own).await;
        }
        let channel = node.authorize(&identity, TOKEN_LIFETIME)?;
        let batcher = Batcher::start(LedgerClient::new(channel.clone()));
        Ok(Self { url: url.into(), identity, channel, batcher })
    }
}
