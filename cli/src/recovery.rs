//! `caseledger recovery`: the operator's part after a restore, a wipe or damage.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use caseledger_proto as pb;
use caseledger_shared::{chain::CaseId, refusal::plain};

use crate::{
    client::{Client, ServerArgs},
    node::only_at,
    output::{Confirmation, index, json, say, short_id, table},
};

/// See a manager's recovery after a restore, and end it
#[derive(clap::Subcommand)]
pub enum Command {
    /// Show who has reported, and what is still to come back
    Status(ServerArgs),
    /// Take back the entries that replicas hold and the manager never signed. Every act in them is judged again
    Accept {
        /// Only in the case with this id
        case: Option<CaseId>,
        #[command(flatten)]
        confirmation: Confirmation,
        #[command(flatten)]
        server: ServerArgs,
    },
    /// Let the manager write and serve again
    Release {
        /// Have the replicas set aside the unsigned entries that were not accepted
        #[arg(long)]
        discard_unsigned: bool,
        #[command(flatten)]
        confirmation: Confirmation,
        #[command(flatten)]
        server: ServerArgs,
    },
}

/// A manager whose database has just been restored needs a moment to find it again.
async fn status(client: &mut Client) -> Result<pb::RecoveryStatus> {
    let status = client.retrying(async |client| client.manager().get_recovery(pb::GetRecoveryRequest {}).await).await;
    status.map_err(|error| error.downcast().map_or_else(|other| other, only_at("manager")))
}

pub async fn run(command: Command) -> Result<()> {
    let (Command::Status(server) | Command::Accept { server, .. } | Command::Release { server, .. }) = &command;
    let mut client = Client::connect(server).await?;
    let before = status(&mut client).await?;
    let after = match command {
        Command::Status(_) => before,
        Command::Accept { case, confirmation, .. } => {
            let case_id = case.map(|case| case.to_string()).unwrap_or_default();
            let rests = before.unsigned.iter().filter(|rest| case.is_none() || rest.case_id == case_id);
            let actors = Vec::from_iter(BTreeSet::from_iter(rests.map(|rest| rest.actor.clone())));
            // The status lists only so many claims, and one that is named may lie beyond them.
            ensure!(case.is_some() || !actors.is_empty(), "no replica claims entries that the manager has not signed");
            let claimants = if actors.is_empty() { "whoever claims them".into() } else { actors.join(", ") };
            confirmation.ask(&format!("These entries rest on the word of {claimants}. Take them back for good?"))?;
            client.manager().accept_unsigned(pb::AcceptUnsignedRequest { case_id, actors }).await?.into_inner()
        }
        Command::Release { discard_unsigned, confirmation, .. } => {
            let (silent, incomplete) =
                (before.nodes.iter().filter(|node| !node.has_reported).count(), before.incomplete_case_ids.len());
            if before.recovering && (silent + incomplete > 0 || before.nodes.is_empty()) {
                let reported = before.nodes.len() - silent;
                confirmation.ask(&format!("{reported} nodes have reported and {silent} have not, and {incomplete} cases are incomplete. Release all the same?"))?;
            }
            client.manager().release_recovery(pb::ReleaseRecoveryRequest { discard_unsigned }).await?.into_inner()
        }
    };
    if client.wants_json { json(&after) } else { show(&after) }
}

fn show(status: &pb::RecoveryStatus) -> Result<()> {
    if status.recovering {
        say!("The manager is in recovery, since {}.\n", plain(&status.reason))?;
        let row = |node: &pb::RecoveryNode| {
            [node.actor.clone(), short_id(&node.node), if node.has_reported { "yes" } else { "no" }.into()]
        };
        table(["ACTOR", "NODE", "HAS REPORTED"], status.nodes.iter().map(row))?;
    } else {
        say!("The manager is not in recovery.")?;
    }
    status
        .incomplete_case_ids
        .iter()
        .try_for_each(|case| say!("Entries of {} are still to come back.", plain(case)))?;
    if !status.unsigned.is_empty() {
        say!("\nReplicas hold entries that the manager never signed:")?;
        let row = |rest: &pb::UnsignedRest| {
            [rest.case_id.clone(), index(&rest.ledger_position), index(&rest.claimed_position), rest.actor.clone()]
        };
        table(["CASE", "MANAGER HAS", "REPLICA HAS", "ACTOR"], status.unsigned.iter().map(row))?;
    }
    Ok(())
}
