//! `caseledger actor`: the operator's commands.

use std::path::PathBuf;

use anyhow::Result;
use caseledger_proto as pb;
use caseledger_shared::{
    serve::{dial::status_error, identity_files::read_manifest},
    trust::Manifest,
};

use crate::{
    client::{Client, ServerArgs},
    output::say,
};

/// Enrol actors with the manager, as its operator
#[derive(clap::Subcommand)]
pub enum Command {
    /// Enrol an actor, and print what it needs to connect
    Add {
        /// The actor's manifest.json
        manifest: PathBuf,
        /// Let reporters name it as a new case's owner
        #[arg(long, env = "CASELEDGER_TAKES_REPORTS")]
        takes_reports: bool,
        #[command(flatten)]
        server: ServerArgs,
    },
}

pub async fn run(command: Command) -> Result<()> {
    let Command::Add { manifest, takes_reports, server } = command;
    let manifest = read_manifest(&manifest)?;
    let request = pb::AddActorRequest { manifest_json: manifest.to_json(), takes_reports };
    let added = Client::connect(&server).await?.manager().add_actor(request).await.map_err(status_error)?.into_inner();
    let (manager, url) = (Manifest::parse(&added.manager_manifest_json)?, server.server);
    Ok(say!(
        "Enrolled {} with the master key {}.

To run a replica, it saves this line as manager.json:

{}

  case-replica --data DATA --identity IDENTITY --manager {url} --manager-manifest manager.json

To call the manager directly, it makes a token:

  caseledger token --identity IDENTITY --audience {}",
        manifest.actor,
        manifest.master_key,
        manager.to_json(),
        manager.actor
    )?)
}
