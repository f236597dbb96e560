//! `caseledger invitation`.

use anyhow::{Result, bail, ensure};
use caseledger_client::all_pages;
use caseledger_proto::{self as pb, InvitationKind, convert::case_id};
use caseledger_shared::{chain::CaseId, refusal, refusal::plain};
use serde_json::json;

use crate::{
    case::{confirm_leaving, describe_embargo},
    context::ServerArgs,
    output::{Confirmation, json, say, short_id, table},
    session::Session,
};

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
    /// Join a case, and agree to the embargo that its invitation shows. With no such invitation, agree to an embargo
    Accept(Choice),
    /// Turn down an invitation to a case, or with none such, to an embargo
    Decline(Choice),
    /// Having read a case, say whether its report is valid
    #[command(after_help = "Example:\n  caseledger invitation judge valid 'Overflow in libexample'")]
    Judge {
        #[arg(ignore_case = true)]
        verdict: Verdict,
        #[command(flatten)]
        choice: Choice,
        #[command(flatten)]
        confirmation: Confirmation,
    },
}

async fn all_invitations(client: &Session) -> Result<pb::ListInvitationsResponse> {
    let fetch = async |page_token| {
        anyhow::Ok(
            client
                .ledger()
                .list_invitations(pb::ListInvitationsRequest { page_size: 1000, page_token })
                .await?
                .into_inner(),
        )
    };
    all_pages(fetch, |page| &mut page.next_page_token).await
}

/// The caller's invitations of one kind, in the case that `name` names if it is given.
pub async fn invitations_to(client: &Session, kind: InvitationKind, name: Option<&str>) -> Result<Vec<pb::Invitation>> {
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
    match command {
        Command::List(server) => list(&Session::connect(&server).await?).await,
        Command::Accept(choice) => answer(choice, true).await,
        Command::Decline(choice) => answer(choice, false).await,
        Command::Judge { verdict, choice, confirmation } => judge(choice, verdict, &confirmation).await,
    }
}

async fn answer(choice: Choice, is_accepted: bool) -> Result<()> {
    let client = Session::connect(&choice.server).await?;
    let of_kind = async |kind| invitations_to(&client, kind, choice.case.as_deref()).await;
    let mut invitations = of_kind(InvitationKind::Case).await?;
    if invitations.is_empty() {
        invitations = of_kind(InvitationKind::Embargo).await?;
    }
    ensure!(
        !invitations.is_empty() || of_kind(InvitationKind::FullCase).await?.is_empty(),
        refusal!(
            CaseNotFound,
            "you have joined already, and are asked to judge the report; use `caseledger invitation judge`"
        )
    );
    let invitation = only(invitations)?;
    let embargo = invitation.embargo.as_ref().map(describe_embargo).unwrap_or_default();
    let done = match (invitation.kind(), is_accepted) {
        (InvitationKind::Embargo, true) => format!("Agreed to the embargo {embargo}"),
        (InvitationKind::Embargo, false) => format!("Turned down the embargo {embargo}"),
        (_, true) if invitation.needs_own_consent => {
            "Joined, but you see the case only once you agree to its present embargo with `caseledger embargo accept`"
                .into()
        }
        (_, true) => "Accepted the invitation".into(),
        (_, false) => "Declined the invitation".into(),
    };
    let (target, verb) = (client.target(&invitation.case_id).await?, if is_accepted { "Accept" } else { "Reject" });
    client.act(&target, &json!({"type": verb, "object": invitation.id}), &done).await
}

async fn judge(choice: Choice, verdict: Verdict, confirmation: &Confirmation) -> Result<()> {
    let client = Session::connect(&choice.server).await?;
    let invitation = only(invitations_to(&client, InvitationKind::FullCase, choice.case.as_deref()).await?)?;
    let request =
        pb::GetCaseRequest { case_id: invitation.case_id.clone(), min_position: invitation.floor, current: false };
    let case = client.ledger().get_case(request).await?.into_inner().case.unwrap_or_default();
    let (verb, done) = match verdict {
        Verdict::Valid => ("Accept", "Judged the report valid"),
        Verdict::Invalid => ("TentativeReject", "Judged the report invalid"),
        Verdict::Closed => confirm_leaving(&client, &case, confirmation).map(|()| ("Reject", "Left the case"))?,
    };
    let target = client.target(&invitation.case_id).await?;
    client.act(&target, &json!({"type": verb, "object": invitation.id}), done).await
}

async fn list(client: &Session) -> Result<()> {
    let all = all_invitations(client).await?;
    if client.wants_json {
        return json(&all);
    }
    let rows = all.invitations.iter().map(|invitation| {
        let asks = match invitation.kind() {
            InvitationKind::FullCase => "judge the report".into(),
            InvitationKind::Embargo => "agree to an embargo".into(),
            _ if invitation.needs_own_consent => {
                format!("join as {}, then agree to the embargo", invitation.roles.join(","))
            }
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
