//! Adding to a case: notes, reports, files, statuses, and activities written by hand.

use std::{fmt::Display, path::PathBuf};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use caseledger_views::effects;
use serde_json::json;

use crate::{
    input,
    output::Confirmation,
    session::{CaseArgs, Retry},
};

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct Text {
    /// The text
    text: Option<String>,
    /// Read the text from this file, or - for standard input
    #[arg(long, short)]
    file: Option<PathBuf>,
}

impl Text {
    /// Without the blank lines before it, and the white space after it.
    fn read(self, confirmation: &Confirmation) -> Result<String> {
        self.text.iter().try_for_each(|text| confirmation.ask_if_file_name(text, "--file records what it holds"))?;
        let text = self.file.map_or(Ok(self.text.unwrap_or_default()), |path| input::read_text(&path))?;
        ensure!(!text.trim().is_empty(), "the text is empty");
        let blank = &text[..text.len() - text.trim_start().len()];
        Ok(text[blank.rfind('\n').map_or(0, |end| end + 1)..].trim_end().to_owned())
    }
}

#[derive(clap::Args)]
struct Addition {
    #[command(flatten)]
    case: CaseArgs,
    #[command(flatten)]
    retry: Retry,
}

/// `object` is JSON.
async fn add(Addition { case, retry }: Addition, object: impl Display, done: &str) -> Result<()> {
    let (client, _, target) = case.open().await?;
    let activity = |id| format!(r#"{{"type":"Add","id":{},"object":{object}}}"#, json!(id));
    retry.with_id(async |id| client.act(&target, &activity(id), done).await).await
}

/// Add a note to a case
#[derive(clap::Args)]
#[command(after_help = "Example:\n  caseledger note 'Overflow in libexample' 'Reproduced on 2.4.'")]
pub struct NoteArgs {
    #[command(flatten)]
    case: Addition,
    #[command(flatten)]
    text: Text,
    #[command(flatten)]
    confirmation: Confirmation,
}

pub async fn note(args: NoteArgs) -> Result<()> {
    add(args.case, json!({"type": "Note", "content": args.text.read(&args.confirmation)?}), "Added the note").await
}

/// Add a vulnerability report to a case
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  caseledger report 'Overflow in libexample' --title 'A crafted chunk overflows' --file report.md"
)]
pub struct ReportArgs {
    #[command(flatten)]
    case: Addition,
    #[command(flatten)]
    text: Text,
    /// What the case lists it as [default: its first line]
    #[arg(long)]
    title: Option<String>,
    #[command(flatten)]
    confirmation: Confirmation,
}

pub async fn report(args: ReportArgs) -> Result<()> {
    let content = args.text.read(&args.confirmation)?;
    let name = args.title.unwrap_or_else(|| content.lines().next().unwrap_or_default().trim().into());
    add(args.case, json!({"type": "VulnerabilityReport", "name": name, "content": content}), "Added the report").await
}

/// Add a file to a case, such as a CSAF advisory, byte for byte
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  caseledger attach 'Overflow in libexample' advisory.json --media-type application/csaf+json"
)]
pub struct AttachArgs {
    #[command(flatten)]
    case: Addition,
    /// The file, or - for standard input
    file: PathBuf,
    /// Its media type [default: application/json for a .json file, otherwise application/octet-stream]
    #[arg(long)]
    media_type: Option<String>,
    /// Record the JSON in it, which the API then shows. Its layout, and the spelling of its numbers, are lost
    #[arg(long)]
    as_json: bool,
}

pub async fn attach(AttachArgs { case, file, media_type, as_json }: AttachArgs) -> Result<()> {
    let is_named_json = file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
    let media_type = media_type.unwrap_or_else(|| {
        if as_json || is_named_json { "application/json" } else { "application/octet-stream" }.into()
    });
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    // The file's JSON is passed on as text. A second parser could read it another way.
    let content = if as_json {
        let json = input::read_json(&file)?.into_string();
        ensure!(
            json != "null" && !json.starts_with('"'),
            "{} holds only a string or null, which would not come back as JSON; leave out --as-json",
            file.display()
        );
        format!(r#""content":{json}"#)
    } else {
        format!(r#""content":"{}","encoding":"base64""#, BASE64_STANDARD.encode(input::read_bytes(&file)?))
    };
    let document =
        format!(r#"{{"type":"Document","name":{},"mediaType":{},{content}}}"#, json!(name), json!(media_type));
    add(case, document, "Added the file").await
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum ReportState {
    Received,
    Valid,
    Invalid,
    Accepted,
    Deferred,
}

/// The ledger spells these Vf and VF, which differ only in letter case.
#[derive(Clone, Copy, clap::ValueEnum)]
enum FixState {
    Aware,
    Ready,
}

/// Set your own status in a case, or as its owner say what is public
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  caseledger status 'Overflow in libexample' --report accepted --fix ready\n  caseledger status 'Overflow in libexample' --public"
)]
#[command(group = clap::ArgGroup::new("states").required(true).multiple(true).args(["report", "fix", "deployed", "public", "exploit", "attacks"]))]
pub struct StatusArgs {
    #[command(flatten)]
    case: CaseArgs,
    /// What you make of the report. To close it, use `case leave`
    #[arg(long, ignore_case = true)]
    report: Option<ReportState>,
    /// As a vendor: how far your fix has come
    #[arg(long, ignore_case = true)]
    fix: Option<FixState>,
    /// As a deployer: the fix is deployed
    #[arg(long)]
    deployed: bool,
    /// As the owner: the vulnerability is public. This ends the embargo
    #[arg(long)]
    public: bool,
    /// As the owner: an exploit is public. This ends the embargo
    #[arg(long)]
    exploit: bool,
    /// As the owner: attacks have been seen. This ends the embargo
    #[arg(long)]
    attacks: bool,
    #[command(flatten)]
    confirmation: Confirmation,
}

pub async fn status(args: StatusArgs) -> Result<()> {
    let public = [args.public, args.exploit, args.attacks];
    let (client, case, target) = args.case.open_current().await?;
    if public.contains(&true) && case.embargo.is_some() {
        args.confirmation.ask(&format!(
            "This ends the embargo on {:?}.{} Go on?",
            case.name,
            effects::of_ending(&case)
        ))?;
    }
    let fix = args.fix.map(|fix| if let FixState::Aware = fix { "Vf" } else { "VF" }.to_owned());
    let states = [
        ("rmState", args.report.map(|state| format!("{state:?}").to_uppercase())),
        ("vfState", fix),
        ("dState", args.deployed.then(|| "D".into())),
    ];
    let mut own: serde_json::Map<_, _> =
        states.into_iter().filter_map(|(name, state)| Some((name.into(), state?.into()))).collect();
    if !own.is_empty() {
        own.insert("type".into(), "ParticipantStatus".into());
        client.act(&target, &json!({"type": "Add", "object": own}), "Set your status").await?;
    }
    if public.contains(&true) {
        let letters = case
            .pxa_state
            .chars()
            .zip(public)
            .map(|(letter, is_set)| if is_set { letter.to_ascii_uppercase() } else { letter });
        let object = json!({"type": "CaseStatus", "pxaState": letters.collect::<String>()});
        client.act(&target, &json!({"type": "Add", "object": object}), "Set the case's status").await?;
    }
    Ok(())
}

/// Stamp, sign and submit an activity that is in a JSON file
#[derive(clap::Args)]
#[command(after_help = "Example:\n  caseledger submit 'Overflow in libexample' activity.json")]
pub struct SubmitArgs {
    #[command(flatten)]
    case: CaseArgs,
    /// The file, or - for standard input
    file: PathBuf,
}

pub async fn submit(SubmitArgs { case, file }: SubmitArgs) -> Result<()> {
    let (client, _, target) = case.open().await?;
    client
        .act(&target, &input::read_json(&file)?.as_str(), "Submitted the act")
        .await
        .with_context(|| file.display().to_string())
}
