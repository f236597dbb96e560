//! `caseledger identity` and `caseledger token`.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use caseledger_client::{
    all_pages,
    files::{
        MANIFEST, REVOCATION, SIGNING_KEY, read_identity, read_key, read_manifest, write_identity, write_key,
        write_manifest,
    },
    handshake::Proven,
    system::{now, random},
};
use caseledger_proto::{self as pb, trust_client::TrustClient};
use caseledger_shared::{
    chain::{ActorId, parse_duration},
    identity::{Identity, Manifest, Policy, Scope, SecretKey, TokenTerms},
};

use crate::{
    context::ServerArgs,
    output::{Confirmation, json, say, table},
    session::Session,
};

/// Make and manage an actor's keys
#[derive(clap::Subcommand)]
pub enum Command {
    /// Make an identity: a signing key for the actor's nodes, and the public manifest that vouches for it
    New {
        /// The actor's URI, such as `https://vendor.example`
        #[arg(long, env = "CASELEDGER_ACTOR", value_name = "URI")]
        actor: ActorId,
        /// Have the actor's replicas co-sign the history of its cases. Their quorum then waits for it, so run one
        #[arg(long, env = "CASELEDGER_VALIDATOR", value_parser = clap::builder::BoolishValueParser::new())]
        validator: bool,
        /// Let acts in its name go without a proof, as grpcurl sends them to the manager. The manager could then forge
        /// them
        #[arg(long, env = "CASELEDGER_ALLOW_UNSIGNED", value_parser = clap::builder::BoolishValueParser::new())]
        allow_unsigned: bool,
        #[command(flatten)]
        files: Files,
    },
    /// Replace the signing key. Running nodes take up the new one by themselves, and tell their peers
    Rotate {
        #[command(flatten)]
        files: Files,
        #[command(flatten)]
        changes: PolicyChanges,
    },
    /// Revoke the master key for good, and write DIR/revocation.json
    Revoke {
        #[command(flatten)]
        files: Files,
        #[command(flatten)]
        confirmation: Confirmation,
    },
    /// Bring a manifest or a revocation to a node. It needs no identity
    #[command(
        after_help = "Example:\n  caseledger identity publish vendor/revocation.json --server https://manager.example:50051"
    )]
    Publish {
        /// The manifest.json or revocation.json
        file: PathBuf,
        #[command(flatten)]
        server: ServerArgs,
    },
    /// List the manifests that a node retains
    List(ServerArgs),
}

/// What is not named stays as it is. No variable stands for these: one that is set for `new` must not undo a change.
#[derive(clap::Args)]
pub struct PolicyChanges {
    /// From now on, have the actor's replicas co-sign the history of its cases
    #[arg(long, conflicts_with = "no_validator")]
    validator: bool,
    /// From now on, have no quorum wait for the actor
    #[arg(long)]
    no_validator: bool,
    /// From now on, let acts in its name go without a proof
    #[arg(long, conflicts_with = "require_proofs")]
    allow_unsigned: bool,
    /// From now on, have every act in its name need its proof
    #[arg(long)]
    require_proofs: bool,
}

impl PolicyChanges {
    fn applied_to(&self, old: Policy) -> Policy {
        Policy {
            validates: self.validator || old.validates && !self.no_validator,
            allow_unsigned: self.allow_unsigned || old.allow_unsigned && !self.require_proofs,
        }
    }
}

fn say_policy(policy: Policy) -> std::io::Result<()> {
    if policy.validates {
        say!("It validates, so the quorum of its cases waits for a replica of its own.")?;
    }
    match policy.allow_unsigned {
        true => say!("Acts in its name need no proof, so it takes the manager's word for them."),
        false => say!("Every act in its name needs its proof, which `caseledger` and its replicas add."),
    }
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

pub async fn run(command: Command) -> Result<()> {
    match command {
        Command::New { actor, validator, allow_unsigned, files } => {
            if files.master_key.exists() {
                eprintln!(
                    "{} exists, so the master key in it is used, and no new one is made.",
                    files.master_key.display()
                );
            }
            let identity =
                create(actor, Policy { validates: validator, allow_unsigned }, &files.dir, &files.master_key)?;
            say!("{} has the master key {}", identity.actor(), identity.manifest().master_key)?;
            say_policy(identity.manifest().policy())?;
            say!("Give {} to the manager's operator.", files.dir.join(MANIFEST).display())?;
            Ok(say!("Keep {} offline: only a rotation or a revocation needs it.", files.master_key.display())?)
        }
        Command::Rotate { files, changes } => {
            let ((old, master), signing) = (files.open()?, SecretKey::from_seed(random()));
            let manifest = Manifest::issue(
                old.actor.clone(),
                &master,
                old.sequence.saturating_add(1),
                &signing,
                changes.applied_to(old.policy()),
            )?;
            write_identity(&files.dir, &Identity::new(manifest.clone(), signing)?)?;
            say!(
                "{} is at sequence {}. Tokens that the old key made no longer work once a node has the new manifest.",
                old.actor,
                manifest.sequence
            )?;
            Ok(say_policy(manifest.policy())?)
        }
        Command::Revoke { files, confirmation } => {
            let ((old, master), path) = (files.open()?, files.dir.join(REVOCATION));
            confirmation.ask(&format!(
                "Revoke the master key of {}? Once a node has the revocation, it cannot be undone.",
                old.actor
            ))?;
            write_manifest(&path, &Manifest::revocation(old.actor.clone(), &master)?)?;
            Ok(say!(
                "Wrote {0}. It takes effect with `caseledger identity publish {0} --server MANAGER_URL`.",
                path.display()
            )?)
        }
        Command::Publish { file, server } => {
            let manifest = read_manifest(&file)?;
            let config = server.resolve()?.config();
            let (Proven { channel, .. }, url) = config.reach().await?;
            let answer = TrustClient::new(channel)
                .submit_manifest(pb::SubmitManifestRequest { manifest_json: manifest.to_json() })
                .await?;
            ensure!(
                answer.get_ref().newer_manifest_json.is_empty(),
                "{url} has a newer manifest of {}, or its revocation",
                manifest.actor
            );
            match answer.get_ref().in_force {
                Some(true) => Ok(say!("It is in force at the manager, {url}.")?),
                Some(false) => bail!(
                    "the manager has not taken it. Either {} is not enrolled with this master key, or the manager has \
                     another manifest with the sequence {}, which a further rotation replaces",
                    manifest.actor,
                    manifest.sequence
                ),
                None => Ok(say!("{url} is a replica, and cannot say what came of it. Publish it to the manager too.")?),
            }
        }
        Command::List(server) => list(&Session::connect(&server).await?).await,
    }
}

impl Files {
    /// The present manifest, and the master key that it names.
    fn open(&self) -> Result<(Manifest, SecretKey)> {
        let (manifest, master) = (read_manifest(&self.dir.join(MANIFEST))?, read_key(&self.master_key)?);
        ensure!(
            manifest.master_key == master.public(),
            "{} is not the master key of {}",
            self.master_key.display(),
            manifest.actor
        );
        Ok((manifest, master))
    }
}

async fn list(client: &Session) -> Result<()> {
    let fetch = async |page_token| {
        anyhow::Ok(client.trust().list_manifests(pb::ListManifestsRequest { page_token }).await?.into_inner())
    };
    let all = all_pages(fetch, |page| &mut page.next_page_token).await?;
    if client.wants_json {
        return json(&all);
    }
    let rows = all.manifests.into_iter().map(|each| {
        let sequence = if each.revoked { "revoked".into() } else { each.sequence.to_string() };
        [each.actor, each.master_key, sequence, if each.listed { "yes" } else { "no" }.into()]
    });
    Ok(table(["ACTOR", "MASTER KEY", "SEQUENCE", "LISTED"], rows)?)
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
    #[arg(long, env = "CASELEDGER_READ_ONLY", value_parser = clap::builder::BoolishValueParser::new())]
    read_only: bool,
    /// Allow nothing with it but to scrape /metrics
    #[arg(long, env = "CASELEDGER_METRICS_ONLY", value_parser = clap::builder::BoolishValueParser::new())]
    metrics_only: bool,
}

pub fn token(args: TokenArgs) -> Result<()> {
    let identity = read_identity(&args.identity)?;
    let audience = if args.audience.is_empty() { std::slice::from_ref(identity.actor()) } else { &args.audience };
    let scope = match args {
        TokenArgs { metrics_only: true, .. } => Scope::Metrics,
        TokenArgs { read_only: true, .. } => Scope::Read,
        _ => Scope::Unlimited,
    };
    Ok(say!("{}", identity.token(&TokenTerms { audience, lifetime: args.ttl, scope }, now().wall))?)
}
