//! Named contexts: a server, an identity and an audience, remembered between commands.

use std::{collections::BTreeMap, env, path::PathBuf};

use anyhow::{Context as _, Result, ensure};
use caseledger_client::{
    Config,
    dial::DialArgs,
    files::{read_identity, write_private},
};
use caseledger_shared::chain::ActorId;
use serde::{Deserialize, Serialize};

use crate::{
    input::read_text,
    output::{say, table},
};

const DEFAULT_SERVER: &str = "http://127.0.0.1:50051";

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Context {
    pub servers: Vec<String>,
    pub identity: PathBuf,
    pub audience: Option<ActorId>,
    pub tls_ca: Option<PathBuf>,
    pub plaintext: bool,
}

impl Context {
    pub fn config(self) -> Config {
        let Self { servers, identity, audience, tls_ca, plaintext } = self;
        Config { servers, identity, audience, dial: DialArgs { tls_ca, plaintext } }
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Contexts {
    pub current: Option<String>,
    pub contexts: BTreeMap<String, Context>,
}

impl Contexts {
    fn path() -> Result<PathBuf> {
        let folder =
            || env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".config")));
        let path = env::var_os("CASELEDGER_CONFIG")
            .map(PathBuf::from)
            .or_else(|| Some(folder()?.join("caseledger/contexts.json")));
        path.context("there is no home folder to keep contexts in; set CASELEDGER_CONFIG")
    }

    pub fn load() -> Result<Self> {
        let Some(path) = Self::path().ok().filter(|path| path.exists()) else { return Ok(Self::default()) };
        serde_json::from_str(&read_text(&path)?).with_context(|| path.display().to_string())
    }

    pub fn save(&self) -> Result<()> {
        write_private(&Self::path()?, (serde_json::to_string_pretty(self)? + "\n").as_bytes())
    }

    fn named(&self, name: &str) -> Result<&Context> {
        self.contexts.get(name).with_context(|| {
            format!("there is no context {name:?}; `caseledger context list` shows those that there are")
        })
    }
}

/// Which node to call, and as whom.
#[derive(Clone, clap::Args)]
pub struct ServerArgs {
    /// Use this context rather than the current one
    #[arg(long, short, env = "CASELEDGER_CONTEXT", value_name = "NAME")]
    context: Option<String>,
    /// The node's URL. If it is repeated, each is tried in turn [default: the context's, or http://127.0.0.1:50051]
    #[arg(long, env = "CASELEDGER_SERVER", value_name = "URL", value_delimiter = ',')]
    server: Vec<String>,
    /// The folder with your signing.key and manifest.json
    #[arg(long, env = "CASELEDGER_IDENTITY", value_name = "DIR")]
    identity: Option<PathBuf>,
    /// The node's actor, if it is not your own
    #[arg(long, env = "CASELEDGER_AUDIENCE", value_name = "URI")]
    audience: Option<ActorId>,
    #[command(flatten)]
    dial: DialArgs,
    /// Print JSON, as grpcurl would
    #[arg(long, env = "CASELEDGER_JSON", value_parser = clap::builder::BoolishValueParser::new())]
    pub json: bool,
}

impl ServerArgs {
    /// The flags, with what they leave out taken from a context. The current context counts only if no identity is
    /// given.
    pub fn resolve(&self) -> Result<Context> {
        let saved =
            if self.context.is_some() || self.identity.is_none() { Contexts::load()? } else { Contexts::default() };
        let mut context = self
            .context
            .as_ref()
            .or(saved.current.as_ref())
            .map(|name| saved.named(name))
            .transpose()?
            .cloned()
            .unwrap_or_default();
        // A node's own settings may be in the environment.
        anyhow::ensure!(
            self.context.is_none()
                || self
                    .identity
                    .as_ref()
                    .map(std::path::absolute)
                    .transpose()?
                    .is_none_or(|given| given == context.identity),
            "the context has one identity, and --identity or CASELEDGER_IDENTITY gives another; leave one out"
        );
        if !self.server.is_empty() {
            // A token for the context's audience must not go to some other server.
            context = Context { servers: self.server.clone(), identity: context.identity, ..Context::default() };
        } else if context.servers.is_empty() {
            context.servers.push(DEFAULT_SERVER.into());
        }
        context.identity = self.identity.clone().unwrap_or(context.identity);
        context.audience = self.audience.clone().or(context.audience);
        context.tls_ca = self.dial.tls_ca.clone().or(context.tls_ca);
        context.plaintext |= self.dial.plaintext;
        Ok(context)
    }
}

/// Remember a server, an identity and an audience under a name
#[derive(clap::Subcommand)]
pub enum Command {
    /// Save the connection flags as a context, and make it the current one
    #[command(
        after_help = "Example:\n  caseledger context add work --server https://replica.vendor.example:50052 --identity ~/vendor"
    )]
    Add {
        name: String,
        #[command(flatten)]
        server: ServerArgs,
    },
    /// Make a context the current one
    Use { name: String },
    /// List the contexts
    List,
    /// Forget a context
    Remove { name: String },
}

pub fn run(command: Command) -> Result<()> {
    let mut saved = Contexts::load()?;
    match command {
        Command::Add { name, server } => {
            let mut context = server.resolve()?;
            ensure!(server.identity.is_some(), "a context needs --identity");
            read_identity(&context.identity)?;
            let dial = context.clone().config().dial;
            context.servers.iter().try_for_each(|url| dial.endpoint(url).map(drop))?;
            context.identity = std::path::absolute(&context.identity)?;
            context.tls_ca = context.tls_ca.map(std::path::absolute).transpose()?;
            saved.contexts.insert(name.clone(), context);
            saved.current = Some(name);
        }
        Command::Use { name } => saved.current = saved.named(&name).map(|_| Some(name.clone()))?,
        Command::Remove { name } => {
            saved.named(&name)?;
            saved.contexts.remove(&name);
            saved.current.take_if(|current| *current == name);
        }
        Command::List => {
            let rows = saved.contexts.iter().map(|(name, context)| {
                let current = if saved.current.as_ref() == Some(name) { "*" } else { "" };
                let audience = context.audience.as_ref().map_or("-", ActorId::as_str);
                [current, name, &context.servers.join(","), &context.identity.to_string_lossy(), audience]
                    .map(String::from)
            });
            return Ok(table(["", "NAME", "SERVER", "IDENTITY", "AUDIENCE"], rows)?);
        }
    }
    saved.save()?;
    Ok(saved.current.map_or(Ok(()), |current| say!("The current context is {current}."))?)
}
