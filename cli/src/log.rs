//! `caseledger log` and `caseledger get`.

use std::io::{IsTerminal, Write};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use caseledger_proto as pb;
use caseledger_shared::{case::Summary, chain::Entry, export::Line, refusal::plain, serve::dial::redial_waits};
use serde_json::Value;

use crate::{
    client::{CaseArgs, Client, is_passing},
    output::{index, say, say_json, short_time},
};

const LAST_DEFAULT: u32 = 50;

/// Show a case's entries
#[derive(clap::Args)]
#[command(after_help = "Example:\n  caseledger log 'Overflow in libexample' --follow")]
pub struct Args {
    #[command(flatten)]
    case: CaseArgs,
    /// Start with this many of the last entries [default: 50, or with --json all]
    #[arg(long, short = 'n')]
    last: Option<u32>,
    /// Start with entry 0
    #[arg(long, conflicts_with = "last")]
    all: bool,
    /// Stay, and show new entries as they come
    #[arg(long, short)]
    follow: bool,
}

fn show(entry: Entry, wants_json: bool) -> Result<()> {
    if wants_json {
        return Ok(say_json(&Line::Entry(entry).to_json())?);
    }
    let Summary { actor, did, text, knew, is_split, is_signed } = Summary::of(&entry);
    let knew = match knew {
        _ if is_split => ", having seen another history".into(),
        Some(knew) if knew != entry.index - 1 => format!(", having seen up to {knew}"),
        _ => String::new(),
    };
    say!(
        "{:>5}  {}  {} {}{knew}{}",
        entry.index,
        short_time(&entry.received_at.to_string()),
        plain(&actor),
        plain(&did),
        if is_signed { " [signed]" } else { "" }
    )?;
    // Each line is set off, so that no text can pose as an entry.
    Ok(text.lines().try_for_each(|line| say!("       | {}", plain(line)))?)
}

/// Shows entries until the replay ends, and keeps `after` at the last.
async fn replay(client: &Client, request: &mut pb::ReplayRequest) -> Result<()> {
    let mut pages = client.ledger().replay(request.clone()).await?.into_inner();
    while let Some(page) = pages.message().await? {
        for entry in page.entries {
            let entry = Entry::try_from(entry)?;
            request.after = Some(entry.position().into());
            show(entry, client.wants_json)?;
        }
    }
    Ok(())
}

pub async fn run(args: Args) -> Result<()> {
    let (mut client, case, target) = args.case.open().await?;
    if case.participants.iter().any(|each| each.actor == client.actor().as_str() && !each.active) {
        eprintln!("You are not active in this case, so you see no entry after {}.", index(&case.ledger_position));
    }
    // A script would not notice that entries were left out.
    let last = args.last.or((!args.all && !client.wants_json).then_some(LAST_DEFAULT));
    let after =
        target.seen.zip(last).map(|(tail, last)| tail.index.saturating_sub_unsigned(last)).filter(|after| *after >= 0);
    if after.is_some() && args.last.is_none() {
        eprintln!("Earlier entries are left out; --all shows them.");
    }
    let after = after.map(|index| pb::LedgerPosition { log_index: Some(index), entry_hash: String::new() });
    let (mut request, mut waits) =
        (pb::ReplayRequest { case_id: target.id, after, follow: args.follow, exact: true, limit: 0 }, redial_waits());
    loop {
        match replay(&client, &mut request).await {
            Err(error) if args.follow && error.downcast_ref().is_some_and(is_passing) => {
                tokio::time::sleep(waits.next().unwrap_or_default()).await;
                _ = client.reconnect().await;
            }
            ended => return ended,
        }
    }
}

/// Write out the content of one entry: a note's or a report's text, or an attached file
#[derive(clap::Args)]
#[command(after_help = "Example:\n  caseledger get 'Overflow in libexample' 12 > advisory.json")]
pub struct GetArgs {
    #[command(flatten)]
    case: CaseArgs,
    /// The entry's index, as `log` shows it
    #[arg(value_parser = clap::value_parser!(i32).range(0..))]
    index: i32,
}

pub async fn get(GetArgs { case, index }: GetArgs) -> Result<()> {
    let (client, _, target) = case.open().await?;
    caseledger_shared::require!(
        target.seen.is_some_and(|tail| index <= tail.index),
        CaseNotFound,
        "the case has no entry {index}"
    );
    let after = Some(pb::LedgerPosition { log_index: Some(index - 1), entry_hash: String::new() });
    let request = pb::ReplayRequest { case_id: target.id, after, limit: 1, exact: true, follow: false };
    let entry =
        client.ledger().replay(request).await?.into_inner().message().await?.and_then(|mut page| page.entries.pop());
    let entry = Entry::try_from(entry.with_context(|| format!("the case has no entry {index}"))?)?;
    if client.wants_json {
        return show(entry, true);
    }
    let (activity, is_terminal) =
        (serde_json::from_str::<Value>(entry.payload.as_str())?, std::io::stdout().is_terminal());
    match &activity["object"]["content"] {
        Value::Null => anyhow::bail!("entry {index} has no content; --json shows all of it"),
        Value::String(text) if activity["object"]["encoding"] == "base64" => {
            ensure!(!is_terminal, "entry {index} holds a file; send it to one with >");
            Ok(std::io::stdout().write_all(&BASE64_STANDARD.decode(text)?)?)
        }
        Value::String(text) if is_terminal => Ok(text.lines().try_for_each(|line| say!("{}", plain(line)))?),
        Value::String(text) => Ok(say!("{text}")?),
        content => Ok(say_json(&content.to_string())?),
    }
}
