//! A PostgreSQL server that one test has to itself, to stop and to restore.

use std::{
    fs,
    os::unix::{fs::chown, process::CommandExt},
    process::Command,
};

use caseledger_tests::*;
use rustix::process::geteuid;
use tempfile::TempDir;

/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65534;
pub const PASSWORD: &str = "not-for-logs";

pub struct Database {
    pub folder: TempDir,
    pub port: Port,
}

impl Database {
    /// By default it does not wait for its own commits.
    pub fn start() -> Self {
        let database = Self { folder: tempfile::tempdir().unwrap(), port: Port::reserve() };
        database.give(".");
        succeed(database.program("initdb").args("-D data -U test -A trust --no-sync".split(' ')));
        let settings = format!(
            "port={}\nlisten_addresses='127.0.0.1'\nunix_socket_directories=''\nsynchronous_commit=off\n",
            database.port.number
        );
        fs::write(database.folder.path().join("data/postgresql.conf"), settings).unwrap();
        database.control("start");
        database.sql("postgres", "CREATE DATABASE ledger");
        database
    }

    /// A server that is not running yet, made with `pg_basebackup` and these flags.
    pub fn base_backup(&self, flags: &[&str]) -> Self {
        let copy = Self { folder: tempfile::tempdir().unwrap(), port: Port::reserve() };
        copy.give(".");
        let source = self.url("postgres");
        succeed(
            copy.program("pg_basebackup").args(["-D", "data", "-c", "fast", "--no-sync", "-d", &source]).args(flags),
        );
        copy.listening_on(Port::reserve())
    }

    /// From its next start.
    pub fn listening_on(mut self, port: Port) -> Self {
        let settings = self.folder.path().join("data/postgresql.conf");
        fs::write(&settings, fs::read_to_string(&settings).unwrap() + &format!("port={}\n", port.number)).unwrap();
        self.port = port;
        self
    }

    pub fn give(&self, name: &str) {
        chown(self.folder.path().join(name), geteuid().is_root().then_some(NOBODY), None).unwrap();
    }

    fn program(&self, name: &str) -> Command {
        let mut program = command(name);
        program.current_dir(self.folder.path());
        if geteuid().is_root() {
            program.uid(NOBODY).gid(NOBODY);
        }
        program
    }

    /// A stop or a restart is as abrupt as a crash.
    pub fn control(&self, verb: &str) {
        self.control_in_mode(verb, "immediate");
    }

    pub fn control_in_mode(&self, verb: &str, mode: &str) {
        tokio::task::block_in_place(|| {
            succeed(self.program("pg_ctl").args([verb, "-D", "data", "-l", "log", "-m", mode]))
        });
    }

    pub fn url(&self, name: &str) -> String {
        format!("postgres://test:{PASSWORD}@{}/{name}", self.port.address())
    }

    pub fn sql(&self, name: &str, statement: &str) -> String {
        succeed(command("psql").args([&self.url(name), "-Atc", statement])).trim().into()
    }

    /// Has every commit wait for a standby that is not there, or no longer.
    pub fn hold_commits(&self, is_held: bool) {
        self.sql(
            "postgres",
            &format!("ALTER SYSTEM SET synchronous_standby_names = '{}'", if is_held { "away" } else { "" }),
        );
        self.sql("postgres", "SELECT pg_reload_conf()");
    }

    pub async fn cluster(&self) -> Cluster {
        let mut cluster = Cluster::prepare_embedded();
        cluster.manager.argv.extend(["--store".into(), self.url("ledger")]);
        cluster.manager.start().await;
        cluster
    }

    pub fn manager(&self, cluster: &Cluster, name: &str) -> Node {
        Node::new("case-manager", &cluster.operator, cluster.root.path().join(name))
            .with(["--store", &self.url("ledger")])
    }

    pub async fn two_more(&self, cluster: &Cluster) -> [Node; 2] {
        [self.manager(cluster, "second").started().await, self.manager(cluster, "third").started().await]
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        _ = self.program("pg_ctl").args(["stop", "-D", "data", "-m", "immediate"]).output();
    }
}
