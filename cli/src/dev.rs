//! `caseledger dev`: a manager and its replicas in one process, with identities made on the first run.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use caseledger_client::{
    dial::status_error,
    files::{MANIFEST, private_dir, read_manifest},
};
use caseledger_node::process::{LogArgs, Stop, stop_on_signal};
use caseledger_proto as pb;
use tokio::task::JoinSet;

use crate::{
    context, demo,
    output::say,
    site::{Site, actor_of, header_command},
};

/// Run a manager and replicas on this machine, and print commands to try
#[derive(clap::Args)]
pub struct Args {
    /// The folder for identities and data. A second run goes on from it
    #[arg(long, env = "CASELEDGER_DIR", default_value = "caseledger-dev")]
    dir: PathBuf,
    /// How many replicas to run
    #[arg(long, env = "CASELEDGER_REPLICAS", default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..=100))]
    replicas: u16,
    /// The manager's port. The replicas take the following ones
    #[arg(long, env = "CASELEDGER_PORT", default_value_t = 50051, value_parser = clap::value_parser!(u16).range(1..65000))]
    port: u16,
    /// Run four organisations, each with its own replica, and a disclosure that is half-way through
    #[arg(long, env = "CASELEDGER_DEMO", value_parser = clap::builder::BoolishValueParser::new(), conflicts_with = "replicas")]
    demo: bool,
    #[command(flatten)]
    log: LogArgs,
}

const MANAGER: &str = "manager";

/// Saves a context for each organisation, and returns their names. It takes over from no context but one of its own.
fn save_contexts(manager: &Site, replicas: &[Site]) -> Result<Vec<String>> {
    let (mut saved, mut names) = (context::Contexts::load()?, Vec::new());
    // A run with other organisations leaves contexts for ports that now serve someone else.
    saved
        .contexts
        .retain(|name, old| !(name.starts_with("dev-") && old.identity.parent() == manager.identity.parent()));
    for site in replicas.iter().chain([manager]) {
        let name = format!("dev-{}", site.name);
        if !names.contains(&name) {
            saved.contexts.insert(name.clone(), site.context());
            names.push(name);
        }
    }
    if saved.current.as_ref().is_none_or(|current| current.starts_with("dev-")) {
        saved.current = names.first().cloned();
    }
    saved.save().map(|()| names)
}

pub async fn run(args: Args) -> Result<()> {
    args.log.install();
    let (stop, mut nodes) = (stop_on_signal()?, JoinSet::new());
    let mut ended = start(&args, &stop, &mut nodes).await;
    if ended.is_err() {
        stop.cancel();
    }
    while let Some(node) = nodes.join_next().await {
        stop.cancel();
        ended = ended.and(node?);
    }
    ended
}

async fn start(args: &Args, stop: &Stop, nodes: &mut JoinSet<Result<()>>) -> Result<()> {
    private_dir(&args.dir).with_context(|| format!("cannot create {}", args.dir.display()))?;
    let manager = Site::prepare(&args.dir, MANAGER, MANAGER, args.port)?;
    let names = if args.demo { demo::ORGANISATIONS.to_vec() } else { vec!["vendor"; args.replicas.into()] };
    let site =
        |(number, name): (u16, _)| Site::prepare(&args.dir, name, &format!("{name}-{number}"), args.port + number);
    let replicas = (1..).zip(names).map(site).collect::<Result<Vec<_>>>()?;
    let manager_args = case_manager::Args {
        node: manager.node_args(&args.log),
        listen: manager.address,
        enrol: Vec::new(),
        store: None,
        recover: false,
    };
    nodes.spawn(case_manager::start(manager_args, stop.clone()).await?);
    let operator = manager.client().await?;
    if operator.manager().get_recovery(pb::GetRecoveryRequest {}).await?.into_inner().recovering {
        eprintln!("caseledger: the manager is in recovery; see `caseledger recovery status --context dev-manager`");
    }
    for site in &replicas {
        let manifest_json = read_manifest(&site.identity.join(MANIFEST))?.to_json();
        operator
            .manager()
            .add_actor(pb::AddActorRequest { manifest_json, takes_reports: true })
            .await
            .map_err(status_error)?;
        let replica_args = case_replica::Args {
            data_pool: false,
            node: site.node_args(&args.log),
            listen: site.address,
            manager: vec![manager.url()],
            manager_manifest: manager.identity.join(MANIFEST),
            peer: Vec::new(),
            pin: Vec::new(),
            link_ttl: Duration::from_secs(3600),
        };
        nodes.spawn(case_replica::start(replica_args, stop.clone()).await?);
    }
    let case = if args.demo { Some(demo::play(&replicas).await?) } else { None };
    say!("\ncaseledger is running, with its keys and data in {}. Ctrl-C stops it.\n", args.dir.display())?;
    for (kind, site) in std::iter::once(("manager", &manager)).chain(replicas.iter().map(|site| ("replica", site))) {
        say!("  {kind}  {}  {}", site.address, actor_of(site.name))?;
    }
    match save_contexts(&manager, &replicas) {
        Ok(names) => {
            say!("\nTry `caseledger case list --context {}`. The contexts are {}.", names[0], names.join(", "))?
        }
        Err(error) => eprintln!("caseledger: no contexts were saved: {error:#}"),
    }
    say!("\nPaste these into another terminal:\n")?;
    let program = std::env::current_exe()?;
    match case {
        Some(case) => demo::print_commands(&program, &replicas, &case),
        None => print_commands(&program, &manager, &replicas[0], &replicas[replicas.len() - 1]),
    }?;
    Ok(say!("\nReady.")?)
}

fn print_commands(program: &Path, manager: &Site, first: &Site, last: &Site) -> Result<()> {
    let auth = header_command(program, "AUTH", first, "")?;
    let manager_auth = header_command(program, "MANAGER_AUTH", first, &format!(" --audience {}", actor_of(MANAGER)))?;
    let (manager, first, last) = (manager.address, first.address, last.address);
    Ok(say!(
        r#"    {auth}
    CASE=$(grpcurl -plaintext -H "$AUTH" -d '{{"name": "Overflow in libexample"}}' {first} caseledger.v1.Ledger/CreateCase | grep -om1 'urn:uuid:[0-9a-f-]*')
    grpcurl -plaintext -H "$AUTH" -d '{{"case_id": "'$CASE'", "activity": {{"type": "Add", "object": {{"type": "Note", "content": "Reproduced on 2.4."}}}}}}' {first} caseledger.v1.Ledger/Submit
    grpcurl -plaintext -H "$AUTH" -d '{{"case_id": "'$CASE'"}}' {last} caseledger.v1.Ledger/Replay
    {manager_auth}
    grpcurl -plaintext -H "$MANAGER_AUTH" -d '{{"case_id": "'$CASE'"}}' {manager} caseledger.v1.CaseManager/Read"#
    )?)
}
