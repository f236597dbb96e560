//! One node of `caseledger dev`, with its identity and its folder.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
};

use anyhow::Result;
use caseledger_client::{Client, dial::DialArgs, files::MANIFEST};
use caseledger_node::{NodeArgs, process::LogArgs};
use caseledger_shared::{chain::ActorId, identity::Policy};

use crate::{context, identity, output::shell_word};

/// One node, and the organisation that it acts for.
pub struct Site {
    pub name: &'static str,
    pub address: SocketAddr,
    pub identity: PathBuf,
    pub data: PathBuf,
}

pub fn actor_of(name: &str) -> String {
    format!("https://{name}.example")
}

impl Site {
    pub fn prepare(dir: &Path, name: &'static str, data: &str, port: u16) -> Result<Self> {
        let dir = std::path::absolute(dir)?;
        let identity = dir.join("identities").join(name);
        if !identity.join(MANIFEST).exists() {
            // One operator holds every key here, and grpcurl cannot sign.
            let policy = Policy { validates: true, allow_unsigned: true };
            let master = dir.join("master-keys").join(name).with_extension("key");
            identity::create(actor_of(name).parse::<ActorId>()?, policy, &identity, &master)?;
        }
        Ok(Self { name, address: (Ipv4Addr::LOCALHOST, port).into(), identity, data: dir.join("data").join(data) })
    }

    pub fn node_args(&self, log: &LogArgs) -> NodeArgs {
        let (data, identity) = (self.data.clone(), self.identity.clone());
        NodeArgs {
            is_pool: false,
            data,
            identity,
            tls_cert: None,
            tls_key: None,
            revocation: Vec::new(),
            drain_seconds: 0,
            dial: DialArgs::default(),
            log: log.clone(),
        }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn context(&self) -> context::Context {
        context::Context { servers: vec![self.url()], identity: self.identity.clone(), ..Default::default() }
    }

    pub async fn client(&self) -> Result<Client> {
        Client::connect(self.context().config()).await
    }
}

/// The command that sets `variable` to an `authorization` header.
pub fn header_command(program: &Path, variable: &str, site: &Site, flags: &str) -> Result<String> {
    Ok(format!(
        r#"{variable}="authorization: Bearer $({} token --identity {}{flags})""#,
        shell_word(program)?,
        shell_word(&site.identity)?
    ))
}
