//! `caseledger log` and `caseledger get`.

use std::{
    io::{IsTerminal, Write},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use caseledger_proto as pb;
use caseledger_shared::{
    case::{Content, Semantic},
    chain::Entry,
    export::Line,
    refusal::plain,
    serve::{dial::redial_waits, summary::Summary, words::short_time},
};
use tokio::time::{sleep, timeout};
use tonic::Status;

use crate::{
    client::{CaseArgs, Client, is_passing},
    output::{say, say_json},
};

const LAST_DEFAULT: u32 = 50;
/// A quiet case and a lost node look alike, so `--follow` asks this often, and waits this long for the answer.
const CHECK_INTERVAL: Duration = Duration::from_secs(5);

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

fn show_json(entry: Entry) -> Result<()> {
    Ok(say_json(&Line::Entry(entry).to_json())?)
}

fn show(entry: &Entry, case: &pb::Case) -> Result<()> {
    let Summary { actor, did, text, knew, is_split, is_signed } = Summary::of(entry, case);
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
async fn replay(client: &Client, request: &mut pb::ReplayRequest, case: &mut pb::Case) -> Result<()> {
    let mut pages = client.ledger().replay(request.clone()).await?.into_inner();
    while let Some(page) = pages.message().await? {
        for entry in page.entries {
            let entry = Entry::try_from(entry)?;
            let is_news = case.ledger_position.as_ref().is_none_or(|tail| tail.log_index() < entry.index);
            if is_news && !client.wants_json && entry.semantic_type.parse().is_ok_and(Semantic::changes_state) {
                *case = client.get_case(&request.case_id, false).await?.into_inner();
            }
            request.after = Some(entry.position().into());
            if client.wants_json { show_json(entry) } else { show(&entry, case) }?;
        }
    }
    Ok(())
}

/// What the person has last been told about how current the log is.
struct Warnings(Vec<String>);

impl Warnings {
    fn set(&mut self, warnings: Vec<String>) {
        if warnings.is_empty() && !self.0.is_empty() {
            eprintln!("The log is current again.");
        }
        warnings.iter().filter(|new| !self.0.contains(new)).for_each(|new| eprintln!("Warning: {}", plain(new)));
        self.0 = warnings;
    }

    async fn check(&mut self, client: &Client, case_id: &str) -> Result<()> {
        let answer = timeout(CHECK_INTERVAL, client.get_case(case_id, false)).await;
        self.set(answer.map_err(|_| Status::unavailable("the node does not answer"))??.into_inner().warnings);
        Ok(())
    }

    async fn keep_checking(&mut self, client: &Client, case_id: &str) -> Result<()> {
        loop {
            sleep(CHECK_INTERVAL).await;
            self.check(client, case_id).await?;
        }
    }
}

async fn follow(mut client: Client, mut request: pb::ReplayRequest, mut case: pb::Case) -> Result<()> {
    let (case_id, mut warnings) = (request.case_id.clone(), Warnings(case.warnings.clone()));
    let mut waits = redial_waits();
    loop {
        let ended = tokio::select! {
            ended = replay(&client, &mut request, &mut case) => ended,
            failed = warnings.keep_checking(&client, &case_id) => failed,
        };
        if !ended.as_ref().is_err_and(|error| error.downcast_ref().is_some_and(is_passing)) {
            return ended;
        }
        sleep(waits.next().unwrap_or_default()).await;
        // A token that has run out, or one of several nodes that has gone, is no outage.
        _ = timeout(CHECK_INTERVAL, client.reconnect()).await;
        if warnings.check(&client, &case_id).await.is_err() {
            warnings.set(vec![format!(
                "{} does not serve the case, so new entries are not shown. Trying again.",
                client.url
            )]);
        }
    }
}

pub async fn run(args: Args) -> Result<()> {
    let (client, mut case, target) = args.case.open_whole().await?;
    // A script would not notice that entries were left out.
    let last = args.last.or((!args.all && !client.wants_json).then_some(LAST_DEFAULT));
    let after =
        target.seen.zip(last).map(|(tail, last)| tail.index.saturating_sub_unsigned(last)).filter(|after| *after >= 0);
    if after.is_some() && args.last.is_none() {
        eprintln!("Earlier entries are left out; --all shows them.");
    }
    let after = after.map(|index| pb::LedgerPosition { log_index: Some(index), entry_hash: String::new() });
    let mut request = pb::ReplayRequest { case_id: target.id, after, follow: args.follow, exact: true, limit: 0 };
    if args.follow { follow(client, request, case).await } else { replay(&client, &mut request, &mut case).await }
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
        return show_json(entry);
    }
    let is_terminal = std::io::stdout().is_terminal();
    match Content::of(&entry).with_context(|| format!("entry {index} has no content; --json shows all of it"))? {
        Content::File(text) => {
            ensure!(!is_terminal, "entry {index} holds a file; send it to one with >");
            // Many tools break base64 into lines.
            let bytes = BASE64_STANDARD.decode(text.split_ascii_whitespace().collect::<String>());
            Ok(std::io::stdout()
                .write_all(&bytes.with_context(|| format!("entry {index} is not base64, as it says"))?)?)
        }
        Content::Text(text) if is_terminal => Ok(text.lines().try_for_each(|line| say!("{}", plain(line)))?),
        Content::Text(text) => Ok(say!("{text}")?),
        Content::Json(content) => Ok(say_json(content.text())?),
    }
}
