//! `caseledger case`.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result, ensure};
use caseledger_client::system::now;
use caseledger_proto::{self as pb, convert::case_id};
use caseledger_shared::{chain::ActorId, refusal::plain};
use caseledger_views::{
    effects,
    words::{
        self, answers, case_state, embargo_state, is_cut_off, publicity, short_time, some_names, standing, time_left,
    },
};
use serde_json::json;

use crate::{
    context::ServerArgs,
    output::{Confirmation, condition, index, json, say, short_id, table},
    session::{CaseArgs, Retry, Session},
};

/// Create, list, show and close cases, and change who is in them
#[derive(clap::Subcommand)]
pub enum Command {
    /// Create a case
    #[command(
        after_help = "Examples:\n  caseledger case create 'Overflow in libexample' --role vendor\n  caseledger case create 'Overflow in libexample' --owner https://coordinator.example"
    )]
    Create {
        name: String,
        /// As a reporter: the actor that is to own the case
        #[arg(long, value_name = "URI")]
        owner: Option<ActorId>,
        /// The owner's role besides owning: reporter, vendor, deployer, coordinator or observer. May be repeated
        #[arg(long, value_delimiter = ',')]
        role: Vec<String>,
        #[command(flatten)]
        retry: Retry,
        #[command(flatten)]
        server: ServerArgs,
    },
    /// List your cases, newest first
    List {
        /// Only those that still take acts
        #[arg(long, conflicts_with = "closed")]
        open: bool,
        /// Only those that their owner has closed
        #[arg(long)]
        closed: bool,
        /// At most this many
        #[arg(long, short = 'n', default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..))]
        limit: u32,
        #[command(flatten)]
        server: ServerArgs,
    },
    /// Show a case's embargo, participants and reports
    Show(CaseArgs),
    /// Remove a participant. It gets no later entry
    Remove {
        #[command(flatten)]
        case: CaseArgs,
        actor: ActorId,
        #[command(flatten)]
        confirmation: Confirmation,
    },
    /// Offer the case's ownership to an active participant
    Transfer {
        #[command(flatten)]
        case: CaseArgs,
        actor: ActorId,
    },
    /// Accept the ownership that you were offered
    Take {
        #[command(flatten)]
        case: CaseArgs,
        /// Turn it down instead
        #[arg(long)]
        decline: bool,
    },
    /// Leave a case. You get no later entry
    Leave {
        #[command(flatten)]
        case: CaseArgs,
        #[command(flatten)]
        confirmation: Confirmation,
    },
    /// As its owner, close a case to further acts
    Close {
        #[command(flatten)]
        case: CaseArgs,
        #[command(flatten)]
        confirmation: Confirmation,
    },
}

pub async fn run(command: Command) -> Result<()> {
    match command {
        Command::Create { name, owner, role, retry, server } => {
            let (client, owner) = (Session::connect(&server).await?, owner.as_ref().map(ActorId::to_string));
            let create = async |id| {
                let request = pb::CreateCaseRequest { name, id, owner: owner.unwrap_or_default(), owner_roles: role };
                Ok(pb::CreateCaseResponse { case: Some(client.create_case(request).await?) })
            };
            let created = retry.with_id(create).await?;
            if server.json { json(&created) } else { Ok(say!("{}", case_id(&created.case.unwrap_or_default()))?) }
        }
        Command::List { open, closed, limit, server } => {
            let filter = if open {
                pb::CaseFilter::Open
            } else if closed {
                pb::CaseFilter::Closed
            } else {
                pb::CaseFilter::Unspecified
            };
            list(&Session::connect(&server).await?, filter, limit).await
        }
        Command::Show(args) => {
            let (client, case, _) = args.open_whole().await?;
            if client.wants_json { json(&case) } else { show(&case, &client.actor) }
        }
        Command::Remove { case, actor, confirmation } => {
            let (client, case, target) = case.open().await?;
            confirmation.ask(&format!("Remove {actor} from {:?}?", case.name))?;
            client
                .act(
                    &target,
                    &json!({"type": "Remove", "object": {"type": "CaseParticipant", "id": actor}}),
                    &format!("Removed {actor}"),
                )
                .await
        }
        Command::Transfer { case, actor } => {
            let (client, _, target) = case.open().await?;
            client
                .act(
                    &target,
                    &json!({"type": "Offer", "object": target.id, "target": actor}),
                    &format!("Offered the case to {actor}"),
                )
                .await
        }
        Command::Take { case, decline } => {
            let (client, case, target) = case.open().await?;
            let offer = case.ownership_offer.context("nobody has been offered this case")?;
            let (verb, done) = if decline { ("Reject", "Declined the case") } else { ("Accept", "You own the case") };
            client.act(&target, &json!({"type": verb, "object": offer.id}), done).await
        }
        Command::Leave { case, confirmation } => {
            let (client, case, target) = case.open_current().await?;
            confirm_leaving(&client, &case, &confirmation)?;
            client.act(&target, &json!({"type": "Leave", "object": target.id}), "Left the case").await
        }
        Command::Close { case, confirmation } => {
            let (client, case, target) = case.open_current().await?;
            ensure!(
                case.owner == client.actor.as_str(),
                "only the owner, {}, closes this case; `case leave` takes you out of it",
                case.owner
            );
            let stranded = effects::kept_out(&case).map(|those| {
                format!("The embargo keeps out {those}, who would never get the rest of the case; `embargo end` lets them in. ")
            });
            confirmation.ask(&format!("{}Close {:?} for good?", stranded.unwrap_or_default(), case.name))?;
            client.act(&target, &json!({"type": "Leave", "object": target.id}), "Closed the case").await
        }
    }
}

pub fn confirm_leaving(client: &Session, case: &pb::Case, confirmation: &Confirmation) -> Result<()> {
    ensure!(
        case.owner != client.actor.as_str(),
        "you own this case, so leaving would close it; use `case close` or `case transfer`"
    );
    confirmation
        .ask(&format!("Leave {:?}? You get no later entry, and only a new invitation brings you back.", case.name))
}

/// The cases that a replica goes on showing, although it no longer trusts or follows them. A manager has no such call.
async fn troubles(client: &Session) -> HashMap<String, &'static str> {
    use pb::CaseCondition::{Disputed, Forked, Split, Stuck, UnknownToManager};
    let mut statuses = client.replica_status("", true).await.unwrap_or_default().cases;
    statuses.retain(|status| matches!(status.state(), Disputed | Forked | Split | Stuck | UnknownToManager));
    statuses.iter().map(|status| (status.case_id.clone(), condition(status))).collect()
}

async fn list(client: &Session, filter: pb::CaseFilter, limit: u32) -> Result<()> {
    let mut listed = pb::ListCasesResponse::default();
    while listed.cases.len() < limit as usize {
        let (page_size, page_token) = (limit - listed.cases.len() as u32, listed.next_page_token);
        let request = pb::ListCasesRequest { page_size, page_token, filter: filter.into(), query: String::new() };
        let page = client.list_cases(request).await?;
        listed.cases.extend(page.cases);
        listed.next_page_token = page.next_page_token;
        if listed.next_page_token.is_empty() {
            break;
        }
    }
    if client.wants_json {
        return json(&listed);
    }
    let troubles = troubles(client).await;
    let rows = listed.cases.iter().map(|case| {
        let state = troubles.get(case_id(case)).copied().unwrap_or(case_state(case, &client.actor));
        [
            short_id(case_id(case)),
            state.into(),
            embargo_state(case, &client.actor, now().wall).into(),
            index(&case.ledger_position),
            case.owner.clone(),
            case.name.clone(),
        ]
    });
    table(["ID", "STATE", "EMBARGO", "LAST ENTRY", "OWNER", "NAME"], rows)?;
    // The state column says what is wrong with the others.
    let usual =
        listed.cases.iter().filter(|case| !troubles.contains_key(case_id(case)) && !is_cut_off(case, &client.actor));
    for warning in usual.flat_map(|case| &case.warnings).collect::<BTreeSet<_>>() {
        eprintln!("Warning: {}", plain(warning));
    }
    if !listed.next_page_token.is_empty() {
        eprintln!("There are more; raise --limit to see them.");
    }
    Ok(())
}

pub fn describe_embargo(embargo: &pb::Embargo) -> String {
    let left = embargo.end_time.parse().map(|end| time_left(now().wall, end)).unwrap_or_default();
    describe_with(embargo, &left)
}

fn describe_with(embargo: &pb::Embargo, remark: &str) -> String {
    let terms = if embargo.terms.is_empty() { String::new() } else { format!(": {}", plain(&embargo.terms)) };
    format!("until {} ({remark}){terms}", short_time(&embargo.end_time))
}

fn show_embargo(case: &pb::Case, viewer: &ActorId) -> Result<()> {
    let (is_frozen, then) = (is_cut_off(case, viewer), format!("as of entry {}", index(&case.ledger_position)));
    let describe = |embargo| if is_frozen { describe_with(embargo, &then) } else { describe_embargo(embargo) };
    let present = match &case.present_embargo {
        Some(present) if present.has_ended => None,
        Some(present) => Some(pb::Embargo { end_time: present.end_time.clone(), ..Default::default() }),
        None => case.embargo.clone().filter(|_| !is_frozen),
    };
    let state = embargo_state(case, viewer, now().wall);
    say!("  embargo   {state} {}", present.as_ref().map(describe_embargo).unwrap_or_default())?;
    if let Some(embargo) = case.embargo.as_ref().filter(|_| is_frozen) {
        say!("  was       {}", describe(embargo))?;
    }
    for proposal in &case.proposals {
        say!("  proposal  {} by {}, {}", plain(&proposal.id), proposal.proposer, describe(proposal))?;
    }
    Ok(())
}

fn show(case: &pb::Case, viewer: &ActorId) -> Result<()> {
    let [last, signed, validated] =
        [&case.ledger_position, &case.manager_signed_position, &case.validated_position].map(index);
    let remark = match case_state(case, viewer) {
        "open" => String::new(),
        "closed" => " (closed)".into(),
        state => format!(" ({state}: as of entry {last})"),
    };
    say!("{}{remark}", plain(&case.name))?;
    say!("  id        {}", case_id(case))?;
    say!("  entries   up to {last}; signed by the manager up to {signed}; validated up to {validated}")?;
    if !case.awaited_validators.is_empty() {
        say!("  quorum    waits for {}", some_names(&case.awaited_validators))?;
    }
    say!("  known     {}", publicity(case))?;
    show_embargo(case, viewer)?;
    for report in &case.reports {
        say!("  report    entry {} by {}: {}", report.log_index(), report.actor, plain(&report.name))?;
    }
    if let Some(offer) = &case.ownership_offer {
        say!("  offered   to {}", offer.target)?;
    }
    say!()?;
    let rows = case.participants.iter().map(|each| {
        let [report, fix, deployment] = words::progress(each).map(String::from);
        [each.actor.clone(), each.roles.join(","), standing(each), report, fix, deployment, answers(each, case)]
    });
    Ok(table(["ACTOR", "ROLES", "STANDING", "REPORT", "FIX", "DEPLOYED", "EMBARGO"], rows)?)
}
