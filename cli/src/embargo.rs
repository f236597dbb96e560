//! `caseledger embargo`.

use anyhow::{Context, Result, bail};
use caseledger_proto::{self as pb, InvitationKind};
use caseledger_shared::{
    chain::Time,
    refusal::plain,
    serve::{
        process::{now, random_uuid},
        words::parse_duration,
    },
};
use serde_json::json;

use crate::{
    case::describe_embargo,
    client::{CaseArgs, Client, case_id},
    invitation::{invitations_to, only},
    output::{Confirmation, short_time},
};

#[derive(clap::Args)]
pub struct Version {
    #[command(flatten)]
    case: CaseArgs,
    /// The start of the proposal's id, if there are several
    #[arg(long, default_value = "", hide_default_value = true)]
    id: String,
}

impl Version {
    fn is(&self, embargo: &pb::Embargo) -> bool {
        embargo.id.starts_with(&self.id) || embargo.id.trim_start_matches("urn:uuid:").starts_with(&self.id)
    }

    /// The one open proposal that it names.
    fn among<'a>(&self, case: &'a pb::Case) -> Result<&'a pb::Embargo> {
        match case.proposals.iter().filter(|proposal| self.is(proposal)).collect::<Vec<_>>()[..] {
            [] => bail!("the case has no such open proposal"),
            [proposal] => Ok(proposal),
            ref several => {
                let lines: String =
                    several.iter().map(|each| format!("\n  {}  {}", plain(&each.id), describe_embargo(each))).collect();
                bail!("several proposals are open; name one with --id:{lines}")
            }
        }
    }
}

/// Propose, answer, activate and end a case's embargo
#[derive(clap::Subcommand)]
pub enum Command {
    /// Propose an embargo, or a revision of the one in force
    #[command(
        after_help = "Examples:\n  caseledger embargo propose 'Overflow in libexample' 90d\n  caseledger embargo propose 'Overflow in libexample' 2027-06-01 --terms 'No disclosure before then.'"
    )]
    Propose {
        #[command(flatten)]
        case: CaseArgs,
        /// When it ends: a length of time such as 90d, a date such as 2027-06-01 (at 00:00 UTC), or an RFC 3339 time
        #[arg(value_parser = parse_end)]
        end: Time,
        /// Its terms
        #[arg(long, default_value = "", hide_default_value = true)]
        terms: String,
    },
    /// Agree to a proposal, or to the embargo in force
    Accept(Version),
    /// Turn down a proposal. If the owner activates it all the same, you get no later entry until you accept it, unless it
    /// ends no later than an embargo that you agreed to
    Reject(Version),
    /// As the owner, put a proposal in force
    Activate {
        #[command(flatten)]
        version: Version,
        #[command(flatten)]
        confirmation: Confirmation,
    },
    /// As the owner, drop a proposal
    Drop(Version),
    /// Withdraw your consent to the embargo in force. You get no later entry until you accept it again
    Withdraw(CaseArgs),
    /// As the owner, end the embargo now
    End {
        #[command(flatten)]
        case: CaseArgs,
        #[command(flatten)]
        confirmation: Confirmation,
    },
}

fn parse_end(text: &str) -> Result<Time, String> {
    let text = text.trim();
    let is_date = text.len() == 10 && text.split('-').map(str::len).eq([4, 2, 2]);
    if let Ok(time) = Time::from_rfc3339(&if is_date { format!("{text}T00:00:00Z") } else { text.into() }) {
        return Ok(time);
    }
    // `3m` would be three minutes, where many mean three months.
    if text.ends_with(['m', 'M']) && text[..text.len() - 1].trim().parse::<u32>().is_ok() {
        return Err("this is ambiguous: it could be minutes or months; write 90d, or 30min".into());
    }
    if text.parse::<jiff::civil::DateTime>().is_ok() && text.contains(':') {
        return Err("this is ambiguous: it has no time zone; add Z, or an offset such as +02:00".into());
    }
    if text.split(['/', '.', '-']).filter(|part| part.parse::<u16>().is_ok()).count() == 3 {
        return Err("this is ambiguous or no date: day and month could be either way round; write year-month-day, such as 2027-06-01".into());
    }
    parse_duration(text)
        .map(|length| now().wall + length)
        .map_err(|_| "give a length such as 90d, a date such as 2027-06-01, or an RFC 3339 time".into())
}

pub async fn run(command: Command) -> Result<()> {
    match command {
        Command::Propose { case, end, terms } => {
            let (mut client, _, target) = case.open().await?;
            let embargo = json!({"type": "EmbargoEvent", "id": random_uuid().urn().to_string(), "endTime": end.to_string(), "content": terms});
            client
                .act(
                    &target,
                    &json!({"type": "Invite", "object": embargo}),
                    &format!("Proposed an embargo until {}", short_time(&end.to_string())),
                )
                .await
        }
        Command::Accept(version) => answer(version, "Accept", "Agreed to the embargo").await,
        Command::Reject(version) => answer(version, "Reject", "Turned down the embargo").await,
        Command::Activate { version, confirmation } => {
            let (mut client, case, target) = version.case.open().await?;
            let proposal = version.among(&case)?;
            // The ledger spells times so that they sort as text.
            if let Some(longer) = case.embargo.as_ref().filter(|in_force| proposal.end_time < in_force.end_time) {
                let (before, after) = (describe_embargo(longer), describe_embargo(proposal));
                confirmation
                    .ask(&format!("Shorten the embargo on {:?}, which runs {before}, to run {after}?", case.name))?;
            }
            client
                .act(&target, &on("Add", proposal), &format!("Activated the embargo {}", describe_embargo(proposal)))
                .await
        }
        Command::Drop(version) => {
            let (mut client, case, target) = version.case.open().await?;
            let proposal = version.among(&case)?;
            client
                .act(&target, &on("Reject", proposal), &format!("Dropped the proposal {}", describe_embargo(proposal)))
                .await
        }
        Command::Withdraw(case) => {
            let (mut client, case, target) = case.open().await?;
            client
                .act(
                    &target,
                    &on("Leave", &case.embargo.context("no embargo is in force")?),
                    "Withdrew from the embargo",
                )
                .await
        }
        Command::End { case, confirmation } => {
            let (mut client, case, target) = case.open().await?;
            let embargo = case.embargo.context("no embargo is in force")?;
            confirmation.ask(&format!(
                "End the embargo on {:?}, which runs {}?",
                case.name,
                describe_embargo(&embargo)
            ))?;
            client.act(&target, &on("Remove", &embargo), "Ended the embargo").await
        }
    }
}

fn on(verb: &str, embargo: &pb::Embargo) -> serde_json::Value {
    json!({"type": verb, "object": {"type": "EmbargoEvent", "id": embargo.id}})
}

async fn answer(version: Version, verb: &str, done: &str) -> Result<()> {
    let mut client = Client::connect(&version.case.server).await?;
    let mut invitations = invitations_to(&client, InvitationKind::Embargo, Some(&version.case.case)).await?;
    // One that has answered a proposal is no longer asked, and may still change its mind.
    if invitations.is_empty() || !version.id.is_empty() {
        for case in client.cases_named(&version.case.case).await? {
            let unasked =
                case.proposals.iter().filter(|proposal| invitations.iter().all(|asked| asked.id != proposal.invite_id));
            let invitation = |embargo: &pb::Embargo| pb::Invitation {
                case_id: case_id(&case).into(),
                id: embargo.invite_id.clone(),
                inviter: embargo.proposer.clone(),
                embargo: Some(embargo.clone()),
                ..Default::default()
            };
            invitations.extend(unasked.map(invitation).collect::<Vec<_>>());
        }
    }
    invitations.retain(|invitation| invitation.embargo.as_ref().is_some_and(|embargo| version.is(embargo)));
    let invitation = only(invitations)?;
    let (target, embargo) = (client.target(&invitation.case_id).await?, invitation.embargo.unwrap_or_default());
    client
        .act(
            &target,
            &json!({"type": verb, "object": invitation.id}),
            &format!("{done} {}", describe_embargo(&embargo)),
        )
        .await
}
