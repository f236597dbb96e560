//! `caseledger invite` and `caseledger invitation`.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use caseledger_proto::{self as pb, InvitationKind, submit_result::Outcome};
use caseledger_shared::{
    case::Role,
    chain::{ActorId, CaseId},
    refusal,
    refusal::{Refusal, plain},
};
use serde_json::json;

use crate::{
    case::{check_may_leave, describe_embargo},
    client::{CaseArgs, Client, ServerArgs, all_pages, case_id},
    input,
    output::{json, say, short_id, table},
};

/// As a case's owner, invite actors to it
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  caseledger invite 'Overflow in libexample' https://vendor.example\n  caseledger invite 'Overflow in libexample' --file vendors.txt --message 'You ship libexample.'"
)]
pub struct InviteArgs {
    #[command(flatten)]
    case: CaseArgs,
    /// The actors' URIs
    #[arg(required_unless_present = "file")]
    actors: Vec<ActorId>,
    /// A file with one URI a line, or - for standard input. Blank lines and lines that start with # are passed over
    #[arg(long, short)]
    file: Option<PathBuf>,
    /// Their role: reporter, vendor, deployer, coordinator or observer. May be repeated
    #[arg(long, default_value = "vendor", value_delimiter = ',', value_parser = |role: &str| Role::parse(role.trim()))]
    role: Vec<Role>,
    /// What they are shown with the invitation. They see nothing else of the case until they accept
    #[arg(long, short, default_value = "", hide_default_value = true)]
    message: String,
}

fn read_actors(path: &std::path::Path) -> Result<Vec<ActorId>> {
    let text = input::read_text(path)?;
    let lines = (1..)
        .zip(text.split(['\n', '\r']).map(str::trim))
        .filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
    lines.map(|(number, line)| line.parse().with_context(|| format!("{}, line {number}", path.display()))).collect()
}

pub async fn invite(args: InviteArgs) -> Result<()> {
    let mut actors = [args.actors, args.file.map(|path| read_actors(&path)).transpose()?.unwrap_or_default()].concat();
    let mut named = std::collections::HashSet::new();
    actors.retain(|actor| named.insert(actor.clone()));
    ensure!(!actors.is_empty(), "the file names no actor");
    let (mut client, _, target) = args.case.open().await?;
    let roles: Vec<_> = args.role.iter().map(Role::to_string).collect();
    let invite = |actor| {
        client.prepare(
            &target,
            &json!({"type": "Invite", "object": actor, "roles": roles, "content": args.message}).to_string(),
        )
    };
    let acts = actors.iter().map(invite).collect::<Result<Vec<_>>>()?;
    let send = async |client: &Client| {
        let requests: Vec<_> = acts.chunks(100).map(|acts| pb::SubmitStreamRequest { acts: acts.to_vec() }).collect();
        let (mut responses, mut results) =
            (client.ledger().submit_stream(tokio_stream::iter(requests)).await?.into_inner(), Vec::new());
        while let Some(response) = responses.message().await? {
            results.extend(response.results);
        }
        Ok(tonic::Response::new(pb::SubmitStreamResponse { results }))
    };
    let response = client.retrying(send).await?;
    let mut refusals = Vec::new();
    for (actor, result) in actors.iter().zip(&response.results) {
        match &result.outcome {
            Some(Outcome::Refusal(refusal)) => refusals.push((actor, Refusal::from(refusal.clone()))),
            _ if client.wants_json => {}
            _ => _ = say!("Invited {actor}."),
        }
    }
    let shown = if client.wants_json { json(&response) } else { Ok(()) };
    let lines: String =
        refusals.iter().map(|(actor, refusal)| format!("\n  {actor}: {}", plain(&refusal.message))).collect();
    let failure = |(_, first): &(_, Refusal)| Refusal {
        reason: first.reason,
        message: format!("{} of {} were not invited:{lines}", refusals.len(), actors.len()),
    };
    refusals.first().map_or(shown, |first| Err(failure(first).into()))
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Verdict {
    Valid,
    Invalid,
    /// Leave the case
    Closed,
}

#[derive(clap::Args)]
pub struct Choice {
    /// The case, if you have several invitations: a unique start of its id
    case: Option<String>,
    #[command(flatten)]
    server: ServerArgs,
}

/// See and answer your invitations
#[derive(clap::Subcommand)]
pub enum Command {
    /// List the invitations that you may answer
    List(ServerArgs),
    /// Join a case, and agree to the embargo that its invitation shows
    Accept(Choice),
    /// Turn down an invitation to a case
    Decline(Choice),
    /// Having read a case, say whether its report is valid
    #[command(after_help = "Example:\n  caseledger invitation judge valid 'Overflow in libexample'")]
    Judge {
        #[arg(ignore_case = true)]
        verdict: Verdict,
        #[command(flatten)]
        choice: Choice,
    },
}

async fn all_invitations(client: &Client) -> Result<pb::ListInvitationsResponse> {
    let fetch = async |page_token| {
        Ok(client
            .ledger()
            .list_invitations(pb::ListInvitationsRequest { page_size: 1000, page_token })
            .await?
            .into_inner())
    };
    all_pages(fetch, |page| &mut page.next_page_token).await
}

/// The caller's invitations of one kind, in the case that `name` names if it is given.
pub async fn invitations_to(client: &Client, kind: InvitationKind, name: Option<&str>) -> Result<Vec<pb::Invitation>> {
    let mut invitations = all_invitations(client).await?.invitations;
    invitations.retain(|invitation| invitation.kind() == kind);
    if let Some(name) = name {
        // An invitee does not know a case's name, but one that has seen the case does.
        let (known, start) = (client.cases_named(name).await?, CaseId::start_in(name));
        invitations.retain(|invitation| {
            start.as_ref().is_some_and(|start| invitation.case_id.trim_start_matches("urn:uuid:").starts_with(start))
                || known.iter().any(|case| case_id(case) == invitation.case_id)
        });
    }
    Ok(invitations)
}

pub fn only(mut invitations: Vec<pb::Invitation>) -> Result<pb::Invitation> {
    if invitations.len() > 1 {
        let embargo = |invitation: &pb::Invitation| {
            invitation
                .embargo
                .as_ref()
                .map(|embargo| format!("  embargo {} {}", plain(&embargo.id), describe_embargo(embargo)))
        };
        let line = |invitation: &pb::Invitation| {
            format!(
                "\n  {}  from {}{}",
                invitation.case_id,
                invitation.inviter,
                embargo(invitation).unwrap_or_default()
            )
        };
        bail!("several invitations match; name one:{}", invitations.iter().map(line).collect::<String>());
    }
    Ok(invitations
        .pop()
        .ok_or_else(|| refusal!(CaseNotFound, "you have no such invitation; see `caseledger invitation list`"))?)
}

pub async fn run(command: Command) -> Result<()> {
    let (choice, kind, verb, done) = match command {
        Command::List(server) => return list(&Client::connect(&server).await?).await,
        Command::Accept(choice) => (choice, InvitationKind::Case, "Accept", "Accepted the invitation"),
        Command::Decline(choice) => (choice, InvitationKind::Case, "Reject", "Declined the invitation"),
        Command::Judge { verdict: Verdict::Valid, choice } => {
            (choice, InvitationKind::FullCase, "Accept", "Judged the report valid")
        }
        Command::Judge { verdict: Verdict::Invalid, choice } => {
            (choice, InvitationKind::FullCase, "TentativeReject", "Judged the report invalid")
        }
        Command::Judge { verdict: Verdict::Closed, choice } => {
            (choice, InvitationKind::FullCase, "Reject", "Left the case")
        }
    };
    let mut client = Client::connect(&choice.server).await?;
    let invitation = only(invitations_to(&client, kind, choice.case.as_deref()).await?)?;
    if invitation.floor.is_some() {
        let request = pb::GetCaseRequest { case_id: invitation.case_id.clone(), min_position: invitation.floor };
        let case = client.ledger().get_case(request).await?.into_inner().case.unwrap_or_default();
        if verb == "Reject" {
            check_may_leave(&client, &case)?;
        }
    }
    let target = client.target(&invitation.case_id).await?;
    client.act(&target, &json!({"type": verb, "object": invitation.id}), done).await
}

async fn list(client: &Client) -> Result<()> {
    let all = all_invitations(client).await?;
    if client.wants_json {
        return json(&all);
    }
    let rows = all.invitations.iter().map(|invitation| {
        let asks = match invitation.kind() {
            InvitationKind::FullCase => "judge the report".into(),
            InvitationKind::Embargo => "agree to an embargo".into(),
            _ => format!("join as {}", invitation.roles.join(",")),
        };
        let embargo = invitation.embargo.as_ref().map_or("-".into(), describe_embargo);
        [short_id(&invitation.case_id), asks, invitation.inviter.clone(), embargo, invitation.content.clone()]
    });
    table(["CASE", "ASKS YOU TO", "FROM", "EMBARGO", "MESSAGE"], rows)?;
    Ok(all
        .ended_embargoes
        .iter()
        .try_for_each(|ended| say!("The embargo that bound you in {} has ended.", short_id(&ended.case_id)))?)
}
