//! `caseledger actor`: the operator's commands.

use std::path::PathBuf;

use anyhow::Result;
use caseledger_client::{all_pages, files::read_manifest};
use caseledger_proto as pb;
use caseledger_shared::identity::Manifest;

use crate::{
    context::ServerArgs,
    output::{json, say, table},
    session::{Session, only_at},
};

/// Enrol and list actors, as the manager's operator
#[derive(clap::Subcommand)]
pub enum Command {
    /// Enrol an actor, and print what it needs to connect
    #[command(
        after_help = "Example:\n  caseledger actor add vendor/manifest.json --server https://manager.example:50051 --identity manager"
    )]
    Add {
        /// The actor's manifest.json
        manifest: PathBuf,
        /// Let reporters name it as a new case's owner
        #[arg(long, env = "CASELEDGER_TAKES_REPORTS", value_parser = clap::builder::BoolishValueParser::new())]
        takes_reports: bool,
        #[command(flatten)]
        server: ServerArgs,
    },
    /// List the enrolled actors
    List(ServerArgs),
}

pub async fn run(command: Command) -> Result<()> {
    match command {
        Command::Add { manifest, takes_reports, server } => {
            add(&Session::connect(&server).await?, &read_manifest(&manifest)?, takes_reports).await
        }
        Command::List(server) => list(&Session::connect(&server).await?).await,
    }
}

async fn add(client: &Session, manifest: &Manifest, takes_reports: bool) -> Result<()> {
    let request = pb::AddActorRequest { manifest_json: manifest.to_json(), takes_reports };
    let added = client.manager().add_actor(request).await.map_err(only_at("manager"))?.into_inner();
    if client.wants_json {
        return json(&added);
    }
    let manager = Manifest::parse(&added.manager_manifest_json)?;
    Ok(say!(
        "Enrolled {} with the master key {}. It {} reports.

To run a replica, it saves this line as manager.json:

{}

  case-replica --data DATA --identity IDENTITY --manager {} --manager-manifest manager.json

To call the manager directly, it makes a token:

  caseledger token --identity IDENTITY --audience {}",
        manifest.actor,
        manifest.master_key,
        if takes_reports { "takes" } else { "does not take" },
        manager.to_json(),
        client.url(),
        manager.actor
    )?)
}

async fn list(client: &Session) -> Result<()> {
    let fetch = async |page_token| {
        anyhow::Ok(
            client
                .manager()
                .list_actors(pb::ListActorsRequest { page_token })
                .await
                .map_err(only_at("manager"))?
                .into_inner(),
        )
    };
    let all = all_pages(fetch, |page| &mut page.next_page_token).await?;
    if client.wants_json {
        return json(&all);
    }
    let row = |actor: &pb::Actor| {
        let (manifest, yes) =
            (Manifest::parse(&actor.manifest_json)?, |is: bool| if is { "yes" } else { "no" }.to_owned());
        let sequence = if actor.revoked { "revoked".into() } else { manifest.sequence.to_string() };
        Ok([
            actor.actor.clone(),
            manifest.master_key.to_string(),
            sequence,
            yes(manifest.validates),
            yes(manifest.needs_proofs()),
            yes(actor.takes_reports),
        ])
    };
    Ok(table(
        ["ACTOR", "MASTER KEY", "SEQUENCE", "VALIDATES", "NEEDS PROOFS", "TAKES REPORTS"],
        all.actors.iter().map(row).collect::<Result<Vec<_>>>()?,
    )?)
}
