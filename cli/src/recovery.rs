//! `caseledger recovery`: the operator's part after a start, a restore, a wipe or damage.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use caseledger_client::system::now;
use caseledger_proto as pb;
use caseledger_shared::{chain::CaseId, refusal::plain};
use caseledger_views::words::short_time;

use crate::{
    context::ServerArgs,
    output::{Confirmation, index, json, say, short_id, table},
    session::{Session, only_at},
};

/// See what a manager waits for after a start or a restore, and end the wait
#[derive(clap::Subcommand)]
pub enum Command {
    /// Show who has vouched or reported, and what is still to come back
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
        /// Only serve the forked case with this id again, with the history that the manager has now
        #[arg(conflicts_with = "discard_unsigned")]
        case: Option<CaseId>,
        /// Have the replicas set aside the unsigned entries that were not accepted
        #[arg(long)]
        discard_unsigned: bool,
        #[command(flatten)]
        confirmation: Confirmation,
        #[command(flatten)]
        server: ServerArgs,
    },
    /// Have the manager believe a clock that it doubts. That clock must agree with this machine's
    ConfirmClock {
        #[command(flatten)]
        confirmation: Confirmation,
        #[command(flatten)]
        server: ServerArgs,
    },
}

/// A manager whose database has just been restored needs a moment to find it again.
async fn status(client: &Session) -> Result<pb::RecoveryStatus> {
    let status = client
        .retrying(async || Ok(client.manager().get_recovery(pb::GetRecoveryRequest {}).await?.into_inner()))
        .await
        .map_err(anyhow::Error::from);
    status.map_err(|error| error.downcast().map_or_else(|other| other, only_at("manager")))
}

pub async fn run(command: Command) -> Result<()> {
    let (Command::Status(server)
    | Command::Accept { server, .. }
    | Command::Release { server, .. }
    | Command::ConfirmClock { server, .. }) = &command;
    let client = Session::connect(server).await?;
    let before = status(&client).await?;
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
        Command::Release { case, discard_unsigned, confirmation, .. } => {
            if let Some(question) = doubt_about_release(&before, case) {
                confirmation.ask(&question)?;
            }
            let case_id = case.map(|case| case.to_string()).unwrap_or_default();
            client
                .manager()
                .release_recovery(pb::ReleaseRecoveryRequest { discard_unsigned, case_id })
                .await?
                .into_inner()
        }
        Command::ConfirmClock { confirmation, .. } => {
            confirmation.ask(&format!(
                "The manager's clock reads {}. Believe it, and end for good every embargo that is over by then?",
                short_time(&before.clock)
            ))?;
            client.manager().confirm_clock(pb::ConfirmClockRequest { time: now().wall.to_string() }).await?.into_inner()
        }
    };
    if client.wants_json { json(&after) } else { show(&after) }
}

/// What to ask before a release, if anything.
fn doubt_about_release(status: &pb::RecoveryStatus, case: Option<CaseId>) -> Option<String> {
    if let Some(case) = case {
        return Some(format!(
            "Serve {case} again? A removal or an embargo in its other history no longer holds, and replicas that hold \
             that history show the case as FORKED."
        ));
    }
    let clock = match status.believed_time.is_empty() {
        true => String::new(),
        false => format!(" Nobody has confirmed the manager's clock, which reads {}.", short_time(&status.clock)),
    };
    if status.recovering {
        let silent = status.nodes.iter().filter(|node| !node.has_reported).count();
        let (reported, incomplete) = (status.nodes.len() - silent, status.incomplete_case_ids.len());
        return (silent + incomplete > 0 || status.nodes.is_empty()).then(|| {
            format!(
                "{reported} nodes have reported and {silent} have not, and {incomplete} cases are incomplete.{clock} \
                 Release all the same?"
            )
        });
    }
    let silent = status.witnesses.iter().filter(|witness| !witness.has_vouched).count();
    (silent > 0 || !status.waiting_for.is_empty()).then(|| {
        format!(
            "{silent} of {} witnesses have not vouched for the log. If it was rolled back, a removal or an embargo's \
             extension may be missing from it.{clock} Release all the same?",
            status.witnesses.len()
        )
    })
}

pub fn show(status: &pb::RecoveryStatus) -> Result<()> {
    let yes_or_no = |is_so| if is_so { "yes" } else { "no" }.to_owned();
    if status.recovering {
        say!("The manager is in recovery, since {}.\n", plain(&status.reason))?;
        let row = |node: &pb::RecoveryNode| [node.actor.clone(), short_id(&node.node), yes_or_no(node.has_reported)];
        table(["ACTOR", "NODE", "HAS REPORTED"], status.nodes.iter().map(row))?;
    } else {
        match status.waiting_for.is_empty() {
            true => say!("The manager is not in recovery.")?,
            false => say!("The manager has started, and waits for {}.", plain(&status.waiting_for))?,
        }
        if !status.witnesses.is_empty() {
            let row = |witness: &pb::Witness| {
                [
                    witness.actor.clone(),
                    if witness.linked { "up" } else { "down" }.into(),
                    yes_or_no(witness.has_vouched),
                ]
            };
            say!("")?;
            table(["WITNESS", "LINK", "HAS VOUCHED"], status.witnesses.iter().map(row))?;
        }
    }
    if !status.believed_time.is_empty() {
        let (clock, believed) = (short_time(&status.clock), short_time(&status.believed_time));
        say!("Its clock reads {clock}, which is in doubt. By the last time that it believed, it is {believed}.")?;
    }
    for case in &status.forked_case_ids {
        say!("It has signed two histories of {}, and serves that case to nobody else.", plain(case))?;
    }
    for case in &status.overdue_embargo_case_ids {
        say!("The embargo of {} is over, and ends once a replica of its owner confirms that.", plain(case))?;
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
