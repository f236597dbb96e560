//! `caseledger open`.

use std::process::{Command, Stdio};

use anyhow::Result;
use caseledger_proto::{self as pb, convert::case_id};
use caseledger_shared::refusal::plain;

use crate::{context::ServerArgs, output::say, session::Session};

/// Sign a browser in to the node's read-only pages, for an hour
#[derive(clap::Args)]
#[command(after_help = "Example:\n  caseledger open 'Overflow in libexample'")]
pub struct Args {
    /// The case to open: its name, its id, or a unique start of its id
    case: Option<String>,
    /// Only print the link, which works once and within a minute
    #[arg(long)]
    print: bool,
    #[command(flatten)]
    server: ServerArgs,
}

pub async fn run(args: Args) -> Result<()> {
    let client = Session::connect(&args.server).await?;
    let case = match &args.case {
        Some(name) => format!("&case={}", case_id(&client.case(name).await?)),
        None => String::new(),
    };
    let code = client.ledger().create_sign_in(pb::CreateSignInRequest {}).await?.into_inner().code;
    let link = format!("{}/sign-in?code={}{case}", client.url().trim_end_matches('/'), plain(&code));
    say!("{link}")?;
    let opener = if cfg!(target_os = "macos") { "open" } else { "xdg-open" };
    if !args.print && Command::new(opener).arg(&link).stdout(Stdio::null()).stderr(Stdio::null()).spawn().is_err() {
        eprintln!("Open that link within a minute. It works once.");
    }
    Ok(())
}
