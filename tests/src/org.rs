//! An organisation: its identity files, and its tokens.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use caseledger_client::{
    files::{MANIFEST, REVOCATION, read_identity},
    system::now,
};
use caseledger_shared::{
    chain::ActorId,
    identity::{Identity, PublicKey, Scope, TokenTerms},
};

use crate::programs::{command, program, succeed};

/// An identity that `caseledger identity new` has made.
#[derive(Clone)]
pub struct Org {
    pub folder: PathBuf,
    pub master_key: PathBuf,
}

impl Org {
    pub fn new(root: &Path, name: &str, flags: &[&str]) -> Self {
        let org = Self { folder: root.join(name), master_key: root.join(format!("{name}.key")) };
        let host = name.split('~').next().unwrap_or(name);
        org.run(&[&["new", "--actor", &format!("https://{host}.example")], flags].concat());
        org
    }

    /// Runs `caseledger identity` on this one.
    pub fn run(&self, words: &[&str]) -> String {
        let mut identity = command(program("caseledger"));
        succeed(
            identity
                .arg("identity")
                .args(words)
                .arg("--dir")
                .arg(&self.folder)
                .arg("--master-key")
                .arg(&self.master_key),
        )
    }

    /// Runs `caseledger identity revoke`, and returns the file.
    pub fn revoke(&self) -> String {
        self.run(&["revoke", "--yes"]);
        self.folder.join(REVOCATION).display().to_string()
    }

    pub fn master(&self) -> PublicKey {
        self.identity().manifest().master_key
    }

    pub fn identity(&self) -> Identity {
        read_identity(&self.folder).unwrap()
    }

    pub fn actor(&self) -> ActorId {
        self.identity().actor().clone()
    }

    pub fn uri(&self) -> String {
        self.actor().to_string()
    }

    pub fn manifest_path(&self) -> String {
        self.folder.join(MANIFEST).display().to_string()
    }

    pub fn token(&self, audience: &ActorId) -> String {
        self.token_for(audience, Duration::from_secs(7200), Scope::Unlimited)
    }

    pub fn token_for(&self, audience: &ActorId, lifetime: Duration, scope: Scope) -> String {
        self.identity().token(&TokenTerms { audience: std::slice::from_ref(audience), lifetime, scope }, now().wall)
    }
}
