//! `caseledger embargo`.

use anyhow::{Context, Result, bail};
use caseledger_client::system::{now, random_uuid};
use caseledger_proto::{self as pb, InvitationKind, convert::case_id};
use caseledger_shared::{
    chain::{Time, parse_duration},
    refusal::plain,
};
use caseledger_views::effects;
use serde_json::json;

use crate::{
    case::describe_embargo,
    invitation::{invitations_to, only},
    output::Confirmation,
    session::{CaseArgs, Session},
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

    /// A whole id names its own version, even if another id starts with it.
    fn keep_named<T>(&self, all: &mut Vec<T>, embargo: impl Fn(&T) -> Option<&pb::Embargo>) {
        let is_whole = |each: &T| embargo(each).is_some_and(|embargo| embargo.id == self.id);
        let has_whole = all.iter().any(is_whole);
        all.retain(
            |each| if has_whole { is_whole(each) } else { embargo(each).is_some_and(|embargo| self.is(embargo)) },
        );
    }

    /// The one open proposal that it names.
    fn among<'a>(&self, case: &'a pb::Case) -> Result<&'a pb::Embargo> {
        let mut proposals: Vec<_> = case.proposals.iter().collect();
        self.keep_named(&mut proposals, |proposal| Some(proposal));
        match proposals[..] {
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
        /// Its terms [default: those of the embargo in force, or else of the last open proposal]
        #[arg(long)]
        terms: Option<String>,
        #[command(flatten)]
        confirmation: Confirmation,
    },
    /// Agree to a proposal, or to the embargo in force
    Accept(Version),
    /// Turn down a proposal, or the embargo in force
    ///
    /// If the owner activates the proposal all the same, you get no later entry until you accept it. But if you have
    /// agreed to the embargo in force, and the proposal ends no later than that one, you are taken to agree to it.
    /// Turning down the embargo in force cuts you off at once.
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
    let numbers: Vec<_> = text.split(['/', '.', '-']).collect();
    let is_date = numbers.len() == 3 && numbers.iter().all(|number| number.parse::<u16>().is_ok());
    if is_date {
        let is_in_order = text.split('-').map(str::len).eq([4, 2, 2]);
        return match Time::from_rfc3339(&format!("{text}T00:00:00Z")) {
            Err(_) if !is_in_order => Err(
                "this is ambiguous: day and month could be either way round; write year-month-day, such as 2027-06-01"
                    .into(),
            ),
            Err(refusal) if !refusal.message.contains("limit") => {
                Err("there is no such date; write year-month-day".into())
            }
            time => time.map_err(|refusal| refusal.message),
        };
    }
    if !text.contains(['-', ':']) {
        let length = parse_duration(text).map_err(|fault| format!("{fault}; a date or an RFC 3339 time works too"))?;
        return Ok(now().wall + length);
    }
    Time::from_rfc3339(text).map_err(|refusal| {
        if text.bytes().all(|byte| byte.is_ascii_digit() || byte == b':') {
            "this is ambiguous: it has no date and no time zone; write 2027-06-01T17:00:00Z, or a length such as 17h"
                .into()
        } else if ["Z", ":00Z"].iter().any(|rest| Time::from_rfc3339(&format!("{text}{rest}")).is_ok()) {
            "this is ambiguous: it has no time zone; add Z, or an offset such as +02:00".into()
        } else {
            refusal.message
        }
    })
}

/// What the owner must know before it activates the proposal.
fn harms_of_activating(case: &pb::Case, proposal: &pb::Embargo) -> String {
    let in_force = case.embargo.as_ref();
    // The ledger spells times so that they sort as text.
    let shortened = in_force.filter(|in_force| proposal.end_time < in_force.end_time);
    let has_terms = in_force.is_some_and(|in_force| !in_force.terms.is_empty());
    let harms = [
        shortened.map(|longer| format!("This shortens the embargo, which runs {}. ", describe_embargo(longer))),
        (has_terms && proposal.terms.is_empty()).then(|| "This drops the embargo's terms. ".into()),
        effects::cut_off_by(case, proposal).map(|those| format!("This cuts off {those} who have not agreed. ")),
    ];
    harms.into_iter().flatten().collect()
}

pub async fn run(command: Command) -> Result<()> {
    match command {
        Command::Propose { case, end, terms, confirmation } => {
            let remedy = "--terms \"$(cat FILE)\" records what it holds";
            terms.iter().try_for_each(|terms| confirmation.ask_if_file_name(terms, remedy))?;
            let (client, case, target) = case.open_current().await?;
            let terms = terms.or_else(|| Some(case.embargo.as_ref().or(case.proposals.last())?.terms.clone()));
            let proposal =
                pb::Embargo { end_time: end.to_string(), terms: terms.unwrap_or_default(), ..Default::default() };
            let embargo = json!({"type": "EmbargoEvent", "id": random_uuid().urn().to_string(), "endTime": proposal.end_time, "content": proposal.terms});
            let done = format!("Proposed an embargo {}", describe_embargo(&proposal));
            client.act(&target, &json!({"type": "Invite", "object": embargo}), &done).await
        }
        Command::Accept(version) => answer(version, "Accept", "Agreed to the embargo").await,
        Command::Reject(version) => answer(version, "Reject", "Turned down the embargo").await,
        Command::Activate { version, confirmation } => {
            let (client, case, target) = version.case.open_current().await?;
            let proposal = version.among(&case)?;
            let harms = harms_of_activating(&case, proposal);
            if !harms.is_empty() {
                confirmation.ask(&format!(
                    "{harms}Activate an embargo on {:?} {}?",
                    case.name,
                    describe_embargo(proposal)
                ))?;
            }
            client
                .act(&target, &on("Add", proposal), &format!("Activated the embargo {}", describe_embargo(proposal)))
                .await
        }
        Command::Drop(version) => {
            let (client, case, target) = version.case.open().await?;
            let proposal = version.among(&case)?;
            client
                .act(&target, &on("Reject", proposal), &format!("Dropped the proposal {}", describe_embargo(proposal)))
                .await
        }
        Command::Withdraw(case) => {
            let (client, case, target) = case.open().await?;
            client
                .act(
                    &target,
                    &on("Leave", &case.embargo.context("no embargo is in force")?),
                    "Withdrew from the embargo",
                )
                .await
        }
        Command::End { case, confirmation } => {
            let (client, case, target) = case.open_current().await?;
            let embargo = case.embargo.as_ref().context("no embargo is in force")?;
            confirmation.ask(&format!(
                "End the embargo on {:?}, which runs {}?{}",
                case.name,
                describe_embargo(embargo),
                effects::of_ending(&case)
            ))?;
            client.act(&target, &on("Remove", embargo), "Ended the embargo").await
        }
    }
}

fn on(verb: &str, embargo: &pb::Embargo) -> serde_json::Value {
    json!({"type": verb, "object": {"type": "EmbargoEvent", "id": embargo.id}})
}

async fn answer(version: Version, verb: &str, done: &str) -> Result<()> {
    let client = Session::connect(&version.case.server).await?;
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
    version.keep_named(&mut invitations, |invitation| invitation.embargo.as_ref());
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
