//! `caseledger invite`.

use std::{
    collections::{HashMap, HashSet},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use caseledger_proto::{self as pb, convert::refusal_of, submit_result::Outcome};
use caseledger_shared::{
    case::Role,
    chain::ActorId,
    refusal::{Refusal, plain},
};
use caseledger_views::words::{some_names, standing};
use serde_json::json;

use crate::{
    input,
    output::{Confirmation, json, say},
    session::CaseArgs,
};

/// As a case's owner, invite actors to it
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  caseledger invite 'Overflow in libexample' https://vendor.example\n  caseledger invite 'Overflow in libexample' --file vendors.txt --message 'You ship libexample.'"
)]
pub struct Args {
    #[command(flatten)]
    case: CaseArgs,
    /// The actors' URIs
    #[arg(required_unless_present = "file")]
    actors: Vec<ActorId>,
    /// A file with one URI a line, or - for standard input. A # after a space, or at the start of a line, begins a
    /// comment. Whoever has been invited before is skipped
    #[arg(long, short)]
    file: Option<PathBuf>,
    /// Their role: reporter, vendor, deployer, coordinator or observer. May be repeated
    #[arg(long, default_value = "vendor", value_delimiter = ',', value_parser = |role: &str| Role::parse(role.trim()))]
    role: Vec<Role>,
    /// What they are shown with the invitation. They see nothing else of the case until they accept
    #[arg(long, short, default_value = "", hide_default_value = true)]
    message: String,
    #[command(flatten)]
    confirmation: Confirmation,
}

fn read_actors(path: &Path) -> Result<Vec<ActorId>> {
    let (text, mut actors) = (input::read_text(path)?, Vec::new());
    for (number, line) in (1..).zip(text.lines()) {
        let words: Vec<_> = line.split_whitespace().take_while(|word| !word.starts_with('#')).collect();
        let place = || format!("{}, line {number}", path.display());
        ensure!(words.len() <= 1, "{}: a line holds one URI, and a comment starts with #", place());
        actors.extend(words.first().map(|uri| uri.parse::<ActorId>()).transpose().with_context(place)?);
    }
    Ok(actors)
}

/// Those to invite. A file is often run again with a few more lines, which must not undo what has happened since.
fn choose(args: &Args, listed: Vec<ActorId>, case: &pb::Case) -> Result<Vec<ActorId>> {
    let seats: HashMap<_, _> = case.participants.iter().map(|each| (each.actor.as_str(), each)).collect();
    let (mut actors, mut seen) = (args.actors.clone(), HashSet::new());
    actors.retain(|actor| seen.insert(actor.clone()));
    for actor in listed.into_iter().filter(|actor| seen.insert(actor.clone())) {
        match seats.get(actor.as_str()) {
            Some(seat) => eprintln!("Skipped {actor}, which is in the case already: {}.", standing(seat)),
            None => actors.push(actor),
        }
    }
    let gone = actors.iter().filter_map(|actor| seats.get(actor.as_str()));
    let gone = gone.filter(|seat| ["DECLINED", "LEFT", "REMOVED"].contains(&seat.membership.as_str()));
    let gone: Vec<_> = gone.map(|seat| format!("{} ({})", seat.actor, standing(seat))).collect();
    let mut harms = String::new();
    if !gone.is_empty() {
        harms += &format!("This asks back {}. ", some_names(&gone));
    }
    if !actors.is_empty() && case.embargo.is_none() && !case.proposals.is_empty() {
        let names = some_names(&actors.iter().map(ActorId::as_str).collect::<Vec<_>>());
        harms += &format!(
            "The embargo is only proposed, so {names} could read the whole case and be bound by nothing; \
             `embargo activate` puts it in force. "
        );
    }
    if !harms.is_empty() {
        args.confirmation.ask(&format!("{harms}Invite all the same?"))?;
    }
    Ok(actors)
}

pub async fn run(args: Args) -> Result<()> {
    args.confirmation.ask_if_file_name(&args.message, "--message \"$(cat FILE)\" records what it holds")?;
    let listed = args.file.as_deref().map(read_actors).transpose()?.unwrap_or_default();
    ensure!(!listed.is_empty() || !args.actors.is_empty(), "the file names no actor");
    let (client, case, target) = args.case.open_current().await?;
    let actors = choose(&args, listed, &case)?;
    let roles: Vec<_> = args.role.iter().map(Role::to_string).collect();
    let invite = |actor| {
        client.prepare(
            &target,
            &json!({"type": "Invite", "object": actor, "roles": roles, "content": args.message}).to_string(),
        )
    };
    let acts = actors.iter().map(invite).collect::<Result<Vec<_>, _>>()?;
    let mut response = pb::SubmitStreamResponse::default();
    for sent in futures_util::future::join_all(acts.iter().map(|act| client.send(act))).await {
        let outcome = match sent {
            Ok(receipt) => Outcome::Receipt(receipt),
            Err(status) => Outcome::Refusal(refusal_of(&status).ok_or(status)?.into()),
        };
        response.results.push(pb::SubmitResult { outcome: Some(outcome) });
    }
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
