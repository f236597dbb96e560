//! The command's connection to a node.

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use caseledger_proto::{case_manager_client::CaseManagerClient, ledger_client::LedgerClient};
use caseledger_shared::{
    chain::ActorId,
    serve::{
        MESSAGE_BYTES_MAX,
        dial::{Authorized, DialArgs, authorized, connect_proven},
        identity_files::read_identity,
        process::now,
    },
    trust::TokenTerms,
};

use crate::output::say;

const TOKEN_LIFETIME: Duration = Duration::from_secs(3600);

#[derive(Clone, clap::Args)]
pub struct ServerArgs {
    /// The node's URL
    #[arg(long, env = "CASELEDGER_SERVER", value_name = "URL", default_value = "http://127.0.0.1:50051")]
    pub server: String,
    /// The folder with your signing.key and manifest.json
    #[arg(long, env = "CASELEDGER_IDENTITY", value_name = "DIR")]
    pub identity: PathBuf,
    /// The node's actor, if it is not your own
    #[arg(long, env = "CASELEDGER_AUDIENCE", value_name = "URI")]
    pub audience: Option<ActorId>,
    #[command(flatten)]
    pub dial: DialArgs,
}

pub struct Client {
    channel: Authorized,
}

impl Client {
    pub async fn connect(args: &ServerArgs) -> Result<Self> {
        let identity = read_identity(&args.identity)?;
        let audience = args.audience.clone().unwrap_or_else(|| identity.actor().clone());
        let (channel, shown) = connect_proven(&args.dial.endpoint(&args.server)?).await?;
        // A token is never made for an audience that a server claims: it could pass the token on.
        ensure!(
            shown.actor == audience,
            "{} is a node of {}, not of {audience}; if that is the one you mean, say so with --audience",
            args.server,
            shown.actor
        );
        ensure!(
            audience != *identity.actor() || shown.master_key == identity.manifest().master_key,
            "{} claims to be a node of {audience}, but cannot prove your master's key",
            args.server
        );
        let token = identity
            .token(&TokenTerms { audience: &[audience], lifetime: TOKEN_LIFETIME, read_only: false }, now().wall);
        Ok(Self { channel: authorized(channel, &token)? })
    }

    pub fn ledger(&self) -> LedgerClient<Authorized> {
        LedgerClient::new(self.channel.clone()).max_decoding_message_size(MESSAGE_BYTES_MAX)
    }

    pub fn manager(&self) -> CaseManagerClient<Authorized> {
        CaseManagerClient::new(self.channel.clone())
    }
}

/// Exit 0 if a node is serving
#[derive(clap::Args)]
pub struct HealthArgs {
    /// The node's URL
    #[arg(long, env = "CASELEDGER_SERVER", value_name = "URL", default_value = "http://127.0.0.1:50051")]
    server: String,
    #[command(flatten)]
    dial: DialArgs,
}

pub async fn health(args: HealthArgs) -> Result<()> {
    let (_, shown) = connect_proven(&args.dial.endpoint(&args.server)?).await?;
    Ok(say!("{} is serving, as a node of {}", args.server, shown.actor)?)
}
