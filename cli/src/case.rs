//! `caseledger case`.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use caseledger_proto as pb;
use caseledger_shared::{
    chain::ActorId,
    refusal::plain,
    serve::{
        process::now,
        words::{fix_and_deployment, publicity, standing, time_left},
    },
};
use serde_json::json;

use crate::{
    client::{CaseArgs, Client, Retry, ServerArgs, case_id},
    output::{Confirmation, condition, index, json, say, short_id, short_time, table},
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
    Leave(CaseArgs),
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
            let (mut client, owner) = (Client::connect(&server).await?, owner.as_ref().map(ActorId::to_string));
            let create = async |id| {
                let request = pb::CreateCaseRequest { name, id, owner: owner.unwrap_or_default(), owner_roles: role };
                client.retrying(async |client| client.ledger().create_case(request.clone()).await).await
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
            list(&Client::connect(&server).await?, filter, limit).await
        }
        Command::Show(args) => {
            args.open().await.and_then(|(client, case, _)| if client.wants_json { json(&case) } else { show(&case) })
        }
        Command::Remove { case, actor, confirmation } => {
            let (mut client, case, target) = case.open().await?;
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
            let (mut client, _, target) = case.open().await?;
            client
                .act(
                    &target,
                    &json!({"type": "Offer", "object": target.id, "target": actor}),
                    &format!("Offered the case to {actor}"),
                )
                .await
        }
        Command::Take { case, decline } => {
            let (mut client, case, target) = case.open().await?;
            let offer = case.ownership_offer.context("nobody has been offered this case")?;
            let (verb, done) = if decline { ("Reject", "Declined the case") } else { ("Accept", "You own the case") };
            client.act(&target, &json!({"type": verb, "object": offer.id}), done).await
        }
        Command::Leave(case) => {
            let (mut client, case, target) = case.open().await?;
            check_may_leave(&client, &case)?;
            client.act(&target, &json!({"type": "Leave", "object": target.id}), "Left the case").await
        }
        Command::Close { case, confirmation } => {
            let (mut client, case, target) = case.open().await?;
            ensure!(
                case.owner == client.actor().as_str(),
                "only the owner, {}, closes this case; `case leave` takes you out of it",
                case.owner
            );
            confirmation.ask(&format!("Close {:?} for good?", case.name))?;
            client.act(&target, &json!({"type": "Leave", "object": target.id}), "Closed the case").await
        }
    }
}

pub fn check_may_leave(client: &Client, case: &pb::Case) -> Result<()> {
    ensure!(
        case.owner != client.actor().as_str(),
        "you own this case, so leaving would close it; use `case close` or `case transfer`"
    );
    Ok(())
}

async fn list(client: &Client, filter: pb::CaseFilter, limit: u32) -> Result<()> {
    let mut listed = pb::ListCasesResponse::default();
    while listed.cases.len() < limit as usize {
        let (page_size, page_token) = (limit - listed.cases.len() as u32, listed.next_page_token);
        let request = pb::ListCasesRequest { page_size, page_token, filter: filter.into(), query: String::new() };
        let page = client.ledger().list_cases(request).await?.into_inner();
        listed.cases.extend(page.cases);
        listed.next_page_token = page.next_page_token;
        if listed.next_page_token.is_empty() {
            break;
        }
    }
    if client.wants_json {
        return json(&listed);
    }
    let troubles: HashMap<_, _> =
        client.troubles("").await.iter().map(|status| (status.case_id.clone(), condition(status))).collect();
    let rows = listed.cases.iter().map(|case| {
        let state = troubles.get(case_id(case)).copied().unwrap_or(if case.closed { "closed" } else { "open" });
        [
            short_id(case_id(case)),
            state.into(),
            case.embargo_state.clone(),
            index(&case.ledger_position),
            case.owner.clone(),
            case.name.clone(),
        ]
    });
    table(["ID", "STATE", "EMBARGO", "LAST ENTRY", "OWNER", "NAME"], rows)?;
    if !listed.next_page_token.is_empty() {
        eprintln!("There are more; raise --limit to see them.");
    }
    Ok(())
}

pub fn describe_embargo(embargo: &pb::Embargo) -> String {
    let left = embargo.end_time.parse().map(|end| time_left(now().wall, end)).unwrap_or_default();
    let terms = if embargo.terms.is_empty() { String::new() } else { format!(": {}", plain(&embargo.terms)) };
    format!("until {} ({left}){terms}", short_time(&embargo.end_time))
}

fn show(case: &pb::Case) -> Result<()> {
    say!("{}{}", plain(&case.name), if case.closed { " (closed)" } else { "" })?;
    say!("  id        {}", case_id(case))?;
    let [last, signed, validated] =
        [&case.ledger_position, &case.manager_signed_position, &case.validated_position].map(index);
    say!("  entries   up to {last}; signed by the manager up to {signed}; validated up to {validated}")?;
    say!("  known     {}", publicity(case))?;
    say!("  embargo   {} {}", case.embargo_state, case.embargo.as_ref().map(describe_embargo).unwrap_or_default())?;
    for proposal in &case.proposals {
        say!("  proposal  {} by {}, {}", plain(&proposal.id), proposal.proposer, describe_embargo(proposal))?;
    }
    for report in &case.reports {
        say!("  report    entry {} by {}: {}", report.log_index(), report.actor, plain(&report.name))?;
    }
    if let Some(offer) = &case.ownership_offer {
        say!("  offered   to {}", offer.target)?;
    }
    say!()?;
    let rows = case.participants.iter().map(|each| {
        let [fix, deployment] = fix_and_deployment(each).map(String::from);
        let consent = each.consents.iter().map(|consent| consent.state.to_lowercase()).collect::<Vec<_>>().join(",");
        [each.actor.clone(), each.roles.join(","), standing(each), each.rm_state.clone(), fix, deployment, consent]
    });
    Ok(table(["ACTOR", "ROLES", "STANDING", "REPORT", "FIX", "DEPLOYED", "EMBARGO"], rows)?)
}
