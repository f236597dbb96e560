//! `caseledger log` and `caseledger get`.

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader, BufWriter, IsTerminal, Seek, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use caseledger_client::{Event, Replay, is_passing};
use caseledger_node::{Detail, present_state};
use caseledger_proto::{self as pb, convert::case_id};
use caseledger_shared::{
    case::{Content, Semantic},
    chain::{Entry, Position},
    refusal::plain,
    verify::Line,
};
use caseledger_views::{timeline::Summary, words::short_time};
use tokio::{sync::Notify, time::timeout};
use tonic::Code;

use crate::{
    context::ServerArgs,
    output::{say, say_json},
    session::{CaseArgs, Session},
    verify::Export,
};

const LAST_DEFAULT: u32 = 50;
/// A quiet case and a lost node look alike, so `--follow` asks this often, and waits this long for the answer.
const CHECK_INTERVAL: Duration = Duration::from_secs(5);

/// Show a case's entries
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  caseledger log 'Overflow in libexample' --follow\n  caseledger log --file case.jsonl"
)]
pub struct Args {
    /// The case: its name, its id, or a unique start of its id
    #[arg(required_unless_present = "file")]
    case: Option<String>,
    #[command(flatten)]
    server: ServerArgs,
    /// Read an export in place of a node, or - for standard input
    #[arg(long, value_name = "EXPORT", conflicts_with_all = ["case", "follow"])]
    file: Option<PathBuf>,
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

async fn show_all(client: &Session, entries: Vec<Entry>, case: &mut pb::Case) -> Result<()> {
    for entry in entries {
        let is_news = case.ledger_position.as_ref().is_none_or(|tail| tail.log_index() < entry.index);
        if is_news && !client.wants_json && entry.semantic_type.parse().is_ok_and(Semantic::changes_state) {
            match client.get_case(&entry.case.to_string(), false).await {
                // The entry is shown all the same, in fewer words.
                Err(status) if is_passing(&status) => {}
                newer => *case = newer?,
            }
        }
        if client.wants_json { show_json(entry) } else { show(&entry, case) }?;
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

    /// Asks the node how the case stands: now and then, and at once when `changed` says so.
    async fn keep_checking(&mut self, client: &Session, case_id: &str, changed: &Notify) -> Result<()> {
        loop {
            _ = timeout(CHECK_INTERVAL, changed.notified()).await;
            self.set(match timeout(CHECK_INTERVAL, client.get_case(case_id, false)).await {
                Ok(Ok(case)) => case.warnings,
                Ok(Err(status)) if !is_passing(&status) => return Err(status.into()),
                // The replay is about to make a new token.
                Ok(Err(status)) if status.code() == Code::Unauthenticated => continue,
                _ => vec![format!(
                    "{} does not serve the case, so new entries are not shown. Trying again.",
                    client.url()
                )],
            });
        }
    }
}

async fn follow(client: &Session, mut replay: Replay, mut case: pb::Case) -> Result<()> {
    let id = case_id(&case).to_owned();
    let mut warnings = Warnings(case.warnings.clone());
    let changed = Notify::new();
    let showing = async {
        let mut interruptions = 0;
        while let Some(event) = replay.next().await? {
            match event {
                Event::Entries(entries) => {
                    if std::mem::take(&mut interruptions) > 0 {
                        changed.notify_one();
                    }
                    show_all(client, entries, &mut case).await?;
                }
                Event::Interrupted(_) => {
                    interruptions += 1;
                    // A token that has run out, or one of several nodes that has gone, is no outage.
                    if interruptions == 2 {
                        changed.notify_one();
                    }
                }
            }
        }
        Ok(())
    };
    tokio::select! {
        ended = showing => ended,
        failed = warnings.keep_checking(client, &id, &changed) => failed,
    }
}

impl Args {
    /// The index after which to start, if not with entry 0.
    fn start_after(&self, tail: Option<Position>) -> Option<i32> {
        // A script would not notice that entries were left out.
        let last = self.last.or((!self.all && !self.server.json).then_some(LAST_DEFAULT));
        let after =
            tail.zip(last).map(|(tail, last)| tail.index.saturating_sub_unsigned(last)).filter(|after| *after >= 0);
        if after.is_some() && self.last.is_none() {
            eprintln!("Earlier entries are left out; --all shows them.");
        }
        after
    }
}

/// Shows nothing of an export that has been altered. What an act did may depend on later ones, so the entries wait in a
/// temporary file until all have been judged.
fn show_export(args: &Args, file: &Path) -> Result<()> {
    let mut spool = BufWriter::new(tempfile::tempfile().context("cannot make a temporary file")?);
    let keep = |entry: &Entry| Ok(writeln!(spool, "{}", Line::Entry(entry.clone()).to_json())?);
    let export = Export::read(file, &BTreeMap::new(), keep)?;
    let case = present_state(&export.audit.state, export.audit.tail, Detail::Whole);
    let skipped = args.start_after(Some(export.audit.tail)).map_or(0, |after| after as usize + 1);
    let mut spool = spool.into_inner()?;
    spool.rewind()?;
    let shown = BufReader::new(spool).lines().skip(skipped).try_for_each(|line| match Line::parse(&line?)? {
        Line::Entry(entry) if !args.server.json => show(&entry, &case),
        line => Ok(say_json(&line.to_json())?),
    });
    // The verdict must not depend on whether anyone reads the entries.
    export.check_signed()?;
    shown?;
    eprintln!("The file agrees with itself. `caseledger verify --pin` checks whose keys have signed it.");
    Ok(())
}

pub async fn run(args: Args) -> Result<()> {
    if let Some(file) = &args.file {
        return show_export(&args, file);
    }
    let named = CaseArgs { case: args.case.clone().unwrap_or_default(), server: args.server.clone() };
    let (client, mut case, target) = named.open_whole().await?;
    let after = args.start_after(target.seen);
    let mut replay = client.replay(&target.id, after, args.follow);
    if args.follow {
        return follow(&client, replay, case).await;
    }
    while let Some(event) = replay.next().await? {
        match event {
            Event::Entries(entries) => show_all(&client, entries, &mut case).await?,
            Event::Interrupted(status) => return Err(status.into()),
        }
    }
    Ok(())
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
