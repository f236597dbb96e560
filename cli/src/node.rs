//! How nodes are doing: `caseledger node` and `caseledger peers`.

use anyhow::{Result, ensure};
use caseledger_client::all_pages;
use caseledger_proto as pb;
use caseledger_shared::{chain::ActorId, refusal::plain};
use caseledger_views::words::{counted, short_time};
use tonic::{Code, Status};

use crate::{
    context::ServerArgs,
    output::{Confirmation, condition, index, json, say, short_id, table},
    recovery,
    session::{CaseArgs, Session, only_at},
};

/// See how a node is doing, and settle what it cannot settle itself
#[derive(clap::Subcommand)]
pub enum Command {
    /// Show a node's links and counters, and a replica's cases that need attention
    Status {
        /// List every case, not only those with something wrong
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        server: ServerArgs,
    },
    /// End a case's FORKED state at a replica, by following whichever chain the manager serves
    FollowManager {
        #[command(flatten)]
        case: CaseArgs,
        #[command(flatten)]
        confirmation: Confirmation,
    },
    /// Have a manager forget a replica that is gone, or all of an actor's. It then no longer waits for that actor
    Forget {
        /// The actor's URI
        actor: ActorId,
        /// The start of one replica's id, as `caseledger peers` shows it [default: all]
        node: Option<String>,
        #[command(flatten)]
        confirmation: Confirmation,
        #[command(flatten)]
        server: ServerArgs,
    },
}

pub async fn run(command: Command) -> Result<()> {
    match command {
        Command::Status { all, server } => {
            let client = Session::connect(&server).await?;
            match client.replica_status("", !all).await {
                Err(error) if error.downcast_ref().map(Status::code) == Some(Code::Unimplemented) => {
                    manager_status(&client).await
                }
                status => replica_status(&client, status?),
            }
        }
        Command::FollowManager { case, confirmation } => {
            let (client, case, target) = case.open().await?;
            confirmation.ask(&format!(
                "Follow the manager in {:?}, and set aside the entries that its chain lacks? A removal or an embargo among them no longer holds.",
                case.name
            ))?;
            client
                .replica()
                .follow_manager(pb::FollowManagerRequest { case_id: target.id })
                .await
                .map_err(only_at("replica"))?;
            Ok(say!("The replica follows the manager again. `caseledger export` still has the evidence.")?)
        }
        Command::Forget { actor, node, confirmation, server } => {
            let client = Session::connect(&server).await?;
            if node.is_none() {
                confirmation.ask(&format!(
                    "Go on without {actor}? A rollback that only its replicas could show will go unnoticed."
                ))?;
            }
            ensure!(node.as_deref() != Some(""), "the replica's id is empty");
            let request = pb::ForgetNodesRequest { actor: actor.to_string(), node: node.clone().unwrap_or_default() };
            let status = client.manager().forget_nodes(request).await.map_err(only_at("manager"))?.into_inner();
            match node {
                _ if client.wants_json => json(&status),
                Some(_) => Ok(say!("The replica is forgotten, until it links again.")?),
                None => recovery::show(&status),
            }
        }
    }
}

async fn manager_status(client: &Session) -> Result<()> {
    let status = client.manager().get_manager_status(pb::GetManagerStatusRequest {}).await?.into_inner();
    if client.wants_json {
        return json(&status);
    }
    let pb::GetManagerStatusResponse { links, rejects, replays, reseeds, faults } = status;
    say!("The manager at {} has {}.", client.url(), counted(links.into(), "link", "links"))?;
    Ok(say!("Since its start: {rejects} Rejects, {replays} replays, {reseeds} re-seeds, {faults} faults.")?)
}

fn replica_status(client: &Session, status: pb::GetStatusResponse) -> Result<()> {
    if client.wants_json {
        return json(&status);
    }
    let link = status.link().as_str_name().trim_start_matches("LINK_STATE_").to_lowercase();
    say!("The replica {} at {} is {link}. {}", plain(&status.node_id), client.url(), plain(&status.link_error))?;
    if status.catching_up {
        say!("It is catching up with the manager, and is not ready.")?;
    }
    for warning in [&status.link_warning, &status.clock_warning] {
        if !warning.is_empty() {
            say!("Warning: {}.", plain(warning))?;
        }
    }
    let pb::GetStatusResponse { entries_held, rejects, faults, repairs, .. } = status;
    say!("Since its start: {entries_held} entries held, {rejects} Rejects, {faults} faults, {repairs} repairs.")?;
    if status.cases.is_empty() {
        return Ok(say!("No case needs attention.")?);
    }
    let rows = status.cases.iter().map(|case| {
        let state = condition(case).into();
        [short_id(&case.case_id), state, index(&case.ledger_position), case.held().to_string(), case.detail.clone()]
    });
    Ok(table(["CASE", "STATE", "LAST ENTRY", "HELD", "WHY"], rows)?)
}

/// Show how far each node of a case's participants has got. It asks the manager
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  caseledger peers 'Overflow in libexample' --server https://manager.example:50051 --audience https://manager.example"
)]
pub struct PeersArgs {
    #[command(flatten)]
    case: CaseArgs,
}

pub async fn peers(args: PeersArgs) -> Result<()> {
    let (client, _, target) = args.case.open().await?;
    let request = |page_token| pb::ListPeersRequest { case_id: target.id.clone(), page_token };
    let fetch = async |token| {
        anyhow::Ok(client.manager().list_peers(request(token)).await.map_err(only_at("manager"))?.into_inner())
    };
    let all = all_pages(fetch, |page| &mut page.next_page_token).await?;
    if client.wants_json {
        return json(&all);
    }
    let rows = all.peers.iter().map(|peer| {
        let (node, link) = if peer.node.is_empty() {
            ("-".into(), "-")
        } else {
            (short_id(&peer.node), if peer.connected { "up" } else { "down" })
        };
        [
            peer.actor.clone(),
            node,
            link.into(),
            index(&peer.acknowledged_position),
            peer.lag().to_string(),
            short_time(&peer.last_contact),
        ]
    });
    Ok(table(["ACTOR", "NODE", "LINK", "HAS UP TO", "LAG", "LAST HEARD"], rows)?)
}
