//! `caseledger identity` and `caseledger token`.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Result, ensure};
use caseledger_shared::{
    chain::ActorId,
    serve::{
        identity_files::{MANIFEST, SIGNING_KEY, read_identity, read_key, write_identity, write_key},
        process::{now, parse_duration, random},
    },
    trust::{Identity, Manifest, Policy, SecretKey, TokenTerms},
};

use crate::output::say;

/// Make and manage an actor's keys
#[derive(clap::Subcommand)]
pub enum Command {
    /// Make an identity: a signing key for the actor's nodes, and the public manifest that vouches for it
    New {
        /// The actor's URI, such as https://vendor.example
        #[arg(long, env = "CASELEDGER_ACTOR", value_name = "URI")]
        actor: ActorId,
        /// Have the actor's replicas co-sign the history of its cases
        #[arg(long, env = "CASELEDGER_VALIDATOR")]
        validator: bool,
        /// Although the actor validates, let acts in its name go without a proof, as grpcurl sends them to the manager
        #[arg(long, env = "CASELEDGER_ALLOW_UNSIGNED")]
        allow_unsigned: bool,
        #[command(flatten)]
        files: Files,
    },
}

#[derive(clap::Args)]
pub struct Files {
    /// The folder for signing.key and manifest.json
    #[arg(long, env = "CASELEDGER_DIR", value_name = "DIR")]
    dir: PathBuf,
    /// The master key. Keep it offline: no node needs it
    #[arg(long, env = "CASELEDGER_MASTER_KEY", value_name = "FILE")]
    master_key: PathBuf,
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::New { actor, validator, allow_unsigned, files } => {
            let identity =
                create(actor, Policy { validates: validator, allow_unsigned }, &files.dir, &files.master_key)?;
            say!("{} has the master key {}", identity.actor(), identity.manifest().master_key)?;
            say!("Give {} to the manager's operator.", files.dir.join(MANIFEST).display())?;
            Ok(say!("Keep {} offline: only a rotation or a revocation needs it.", files.master_key.display())?)
        }
    }
}

/// Uses the master key in `master_file`, or makes one there.
pub fn create(actor: ActorId, policy: Policy, folder: &Path, master_file: &Path) -> Result<Identity> {
    ensure!(
        !folder.join(MANIFEST).exists(),
        "{} holds an identity already; `caseledger identity rotate` replaces its key",
        folder.display()
    );
    ensure!(
        !std::path::absolute(master_file)?.starts_with(std::path::absolute(folder)?),
        "the master key must lie outside {}, since nodes read that folder and need only its {SIGNING_KEY}",
        folder.display()
    );
    if !master_file.exists() {
        write_key(master_file, &SecretKey::from_seed(random()))?;
    }
    let signing = SecretKey::from_seed(random());
    let identity = Identity::new(Manifest::issue(actor, &read_key(master_file)?, 1, &signing, policy)?, signing)?;
    write_identity(folder, &identity)?;
    Ok(identity)
}

/// Print a bearer token, for `authorization: Bearer TOKEN`
#[derive(clap::Args)]
pub struct TokenArgs {
    /// The folder with the actor's signing.key and manifest.json
    #[arg(long, env = "CASELEDGER_IDENTITY", value_name = "DIR")]
    identity: PathBuf,
    /// The actor of the node that is to accept it; by default this actor itself, for its own replicas. May be repeated
    #[arg(long, env = "CASELEDGER_AUDIENCE", value_name = "URI")]
    audience: Vec<ActorId>,
    /// How long it lasts
    #[arg(long, env = "CASELEDGER_TTL", default_value = "12h", value_name = "DURATION", value_parser = parse_duration)]
    ttl: Duration,
    /// Allow no writes with it
    #[arg(long, env = "CASELEDGER_READ_ONLY")]
    read_only: bool,
}

pub fn token(args: TokenArgs) -> Result<()> {
    let identity = read_identity(&args.identity)?;
    let audience = if args.audience.is_empty() { std::slice::from_ref(identity.actor()) } else { &args.audience };
    Ok(say!("{}", identity.token(&TokenTerms { audience, lifetime: args.ttl, read_only: args.read_only }, now().wall))?)
}
