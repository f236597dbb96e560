//! `caseledger dev`: a manager and its replicas in one process, with identities made on the first run.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use caseledger_proto as pb;
use caseledger_shared::{
    chain::ActorId,
    serve::{
        NodeArgs,
        dial::{DialArgs, status_error},
        identity_files::{MANIFEST, read_manifest},
        process::{LogArgs, Stop, stop_on_signal},
    },
    store::private_dir,
    trust::Policy,
};
use tokio::task::JoinSet;

use crate::{
    client::Client,
    context, demo, identity,
    output::{say, shell_word},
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

/// One node, and the organisation that it acts for.
pub struct Site {
    pub name: &'static str,
    pub address: SocketAddr,
    pub identity: PathBuf,
    data: PathBuf,
}

pub fn actor_of(name: &str) -> String {
    format!("https://{name}.example")
}

impl Site {
    fn prepare(args: &Args, name: &'static str, data: &str, number: u16) -> Result<Self> {
        let dir = std::path::absolute(&args.dir)?;
        let identity = dir.join("identities").join(name);
        if !identity.join(MANIFEST).exists() {
            // One operator holds every key here, and grpcurl cannot sign.
            let policy = Policy { validates: true, allow_unsigned: true };
            let master = dir.join("master-keys").join(name).with_extension("key");
            identity::create(actor_of(name).parse::<ActorId>()?, policy, &identity, &master)?;
        }
        Ok(Self {
            name,
            address: (Ipv4Addr::LOCALHOST, args.port + number).into(),
            identity,
            data: dir.join("data").join(data),
        })
    }

    fn node_args(&self, log: &LogArgs) -> NodeArgs {
        let (data, identity) = (self.data.clone(), self.identity.clone());
        NodeArgs {
            data,
            identity,
            tls_cert: None,
            tls_key: None,
            revocation: Vec::new(),
            dial: DialArgs::default(),
            log: log.clone(),
        }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    fn context(&self) -> context::Context {
        context::Context { servers: vec![self.url()], identity: self.identity.clone(), ..Default::default() }
    }

    pub async fn client(&self) -> Result<Client> {
        Client::connect_to(self.context()).await
    }
}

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
    let manager = Site::prepare(args, MANAGER, MANAGER, 0)?;
    let names = if args.demo { demo::ORGANISATIONS.to_vec() } else { vec!["vendor"; args.replicas.into()] };
    let site = |(number, name)| Site::prepare(args, name, &format!("{name}-{number}"), number);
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

/// The command that sets `variable` to an `authorization` header.
pub fn header_command(program: &Path, variable: &str, site: &Site, flags: &str) -> Result<String> {
    Ok(format!(
        r#"{variable}="authorization: Bearer $({} token --identity {}{flags})""#,
        shell_word(program)?,
        shell_word(&site.identity)?
    ))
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
