//! `caseledger`: the command for people and scripts. `docs/cli.md` is its manual.
//!
//! Each file is one command, or one family of them. They share `session` (the connection, and finding a case by its
//! name), `context` (which node, and as whom), `input` and `output`. Results go to standard output, and questions and
//! warnings to standard error. A command that would do lasting harm asks first.
//!
//! It leaves out signing and retrying (`caseledger-client`), wording a case (`caseledger-views`) and every rule.

mod actor;
mod acts;
mod case;
mod check;
mod context;
mod demo;
mod dev;
mod embargo;
mod export;
mod health;
mod identity;
mod input;
mod invitation;
mod invite;
mod log;
mod moving;
mod node;
mod open;
mod output;
mod recovery;
mod session;
mod site;
mod verify;

use std::{io, process::ExitCode};

use anyhow::Result;
use caseledger_proto::convert::code_of;
use caseledger_shared::refusal::{Refusal, plain};
use clap::{CommandFactory, Parser, Subcommand};
use tonic::{Code, Status};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A tamper-evident, replicated ledger for confidential work between organisations.
#[derive(Parser)]
#[command(name = "caseledger", version, after_help = AFTER_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

const AFTER_HELP: &str = "\
Examples:
  caseledger dev                                   run a manager and two replicas, and set up a context for them
  caseledger case create 'Overflow in libexample'
  caseledger note 'Overflow in libexample' 'Reproduced on 2.4.'
  caseledger log 'Overflow in libexample' --follow

Exit codes: 0 done, 1 failed, 2 bad usage, 3 not found, 4 not allowed, 5 node unavailable, 6 refused.";

#[derive(Subcommand)]
enum Command {
    #[command(subcommand)]
    Case(case::Command),
    Note(acts::NoteArgs),
    Report(acts::ReportArgs),
    Attach(acts::AttachArgs),
    Status(acts::StatusArgs),
    Submit(acts::SubmitArgs),
    Invite(invite::Args),
    #[command(subcommand)]
    Invitation(invitation::Command),
    #[command(subcommand)]
    Embargo(embargo::Command),
    Log(log::Args),
    Get(log::GetArgs),
    Open(open::Args),
    Export(export::Args),
    Verify(verify::Args),
    Peers(node::PeersArgs),
    #[command(subcommand)]
    Node(node::Command),
    Health(health::HealthArgs),
    Check(check::Args),
    Move(moving::Args),
    #[command(subcommand)]
    Recovery(recovery::Command),
    #[command(subcommand)]
    Actor(actor::Command),
    #[command(subcommand)]
    Identity(identity::Command),
    Token(identity::TokenArgs),
    #[command(subcommand)]
    Context(context::Command),
    Dev(dev::Args),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(caseledger completions bash)")]
    Completions {
        shell: clap_complete::Shell,
    },
}

async fn run(command: Command) -> Result<()> {
    match command {
        Command::Case(command) => case::run(command).await,
        Command::Note(args) => acts::note(args).await,
        Command::Report(args) => acts::report(args).await,
        Command::Attach(args) => acts::attach(args).await,
        Command::Status(args) => acts::status(args).await,
        Command::Submit(args) => acts::submit(args).await,
        Command::Invite(args) => invite::run(args).await,
        Command::Invitation(command) => invitation::run(command).await,
        Command::Embargo(command) => embargo::run(command).await,
        Command::Log(args) => log::run(args).await,
        Command::Get(args) => log::get(args).await,
        Command::Open(args) => open::run(args).await,
        Command::Export(args) => export::run(args).await,
        Command::Verify(args) => verify::run(args),
        Command::Peers(args) => node::peers(args).await,
        Command::Node(command) => node::run(command).await,
        Command::Health(args) => health::run(args).await,
        Command::Check(args) => check::run(args),
        Command::Move(args) => moving::run(args).await,
        Command::Recovery(command) => recovery::run(command).await,
        Command::Actor(command) => actor::run(command).await,
        Command::Identity(command) => identity::run(command).await,
        Command::Token(args) => identity::token(args),
        Command::Context(command) => context::run(command),
        Command::Dev(args) => dev::run(args).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "caseledger", &mut script);
            Ok(io::Write::write_all(&mut io::stdout(), &script)?)
        }
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    let Err(error) = run(Cli::parse().command).await else { return ExitCode::SUCCESS };
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    let describe = |cause: &(dyn std::error::Error + 'static)| match cause.downcast_ref::<Status>() {
        Some(status) => plain(status.message()).into_owned(),
        None => cause.to_string().lines().map(plain).collect::<Vec<_>>().join("\n"),
    };
    eprintln!("caseledger: {}", error.chain().map(describe).collect::<Vec<_>>().join(": "));
    let code = error
        .downcast_ref::<Status>()
        .map(Status::code)
        .or(error.downcast_ref::<Refusal>().map(|refusal| code_of(refusal.reason)));
    ExitCode::from(match code {
        Some(Code::NotFound) => 3,
        Some(Code::Unauthenticated | Code::PermissionDenied) => 4,
        Some(Code::Unavailable | Code::ResourceExhausted) => 5,
        Some(Code::InvalidArgument | Code::FailedPrecondition | Code::AlreadyExists) => 6,
        _ => 1,
    })
}
