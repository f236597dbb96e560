//! The `caseledger` command.

mod actor;
mod client;
mod demo;
mod dev;
mod identity;
mod output;

use std::{io, process::ExitCode};

use anyhow::Result;
use clap::{Parser, Subcommand};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A tamper-evident, replicated ledger for confidential work between organisations.
#[derive(Parser)]
#[command(name = "caseledger", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Dev(dev::Args),
    #[command(subcommand)]
    Identity(identity::Command),
    Token(identity::TokenArgs),
    #[command(subcommand)]
    Actor(actor::Command),
    Health(client::HealthArgs),
}

async fn run(command: Command) -> Result<()> {
    match command {
        Command::Dev(args) => dev::run(args).await,
        Command::Identity(command) => identity::run(command),
        Command::Token(args) => identity::token(args),
        Command::Actor(command) => actor::run(command).await,
        Command::Health(args) => client::health(args).await,
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    match run(Cli::parse().command).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error)
            if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("caseledger: {error:#}");
            ExitCode::FAILURE
        }
    }
}
