//! A manager, and the organisations around it.

use std::sync::atomic::{AtomicUsize, Ordering};

use caseledger_client::system::random;
use caseledger_proto as pb;
use caseledger_shared::identity::{Identity, Manifest, Policy, SecretKey};
use futures_util::StreamExt;
use tempfile::TempDir;

use crate::{
    client::Client,
    org::Org,
    process::Node,
    programs::{command, succeed},
};

/// The URL of a new database, if `CASELEDGER_TEST_STORE` is that of a PostgreSQL server.
pub fn new_database() -> Option<String> {
    let (server, name) = (std::env::var("CASELEDGER_TEST_STORE").ok()?, format!("test_{}", fastrand::u64(..)));
    succeed(command("psql").args([&format!("{server}/postgres"), "-c", &format!("CREATE DATABASE {name}")]));
    Some(format!("{server}/{name}"))
}

pub struct Cluster {
    pub manager: Node,
    pub operator: Org,
    replicas: AtomicUsize,
    pub root: TempDir,
}

impl Cluster {
    /// Its manager has not been started. It is on the store that is under test.
    pub fn prepare() -> Self {
        let mut cluster = Self::prepare_embedded();
        cluster.manager.argv.extend(new_database().into_iter().flat_map(|url| ["--store".into(), url]));
        cluster
    }

    pub fn prepare_embedded() -> Self {
        let root = tempfile::tempdir().unwrap();
        let operator = Org::new(root.path(), "manager", &["--validator"]);
        let manager = Node::new("case-manager", &operator, root.path().join("manager-data"));
        Self { manager, operator, replicas: AtomicUsize::new(0), root }
    }

    pub async fn start() -> Self {
        let mut cluster = Self::prepare();
        cluster.manager.start().await;
        cluster
    }

    /// For a test of the manager's own files.
    pub async fn start_embedded() -> Self {
        let mut cluster = Self::prepare_embedded();
        cluster.manager.start().await;
        cluster
    }

    /// A running manager, one enrolled organisation, and its client at the manager.
    pub async fn with_vendor() -> (Self, Org, Client) {
        Self::start().await.and_vendor().await
    }

    pub async fn embedded_with_vendor() -> (Self, Org, Client) {
        Self::start_embedded().await.and_vendor().await
    }

    async fn and_vendor(self) -> (Self, Org, Client) {
        let vendor = self.enrol("vendor").await;
        let client = self.manager.client(&vendor);
        (self, vendor, client)
    }

    /// The files of a new self-signed certificate for 127.0.0.1, and of its key.
    pub fn certify(&self, name: &str) -> [String; 2] {
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        [("pem", made.cert.pem()), ("tls", made.signing_key.serialize_pem())].map(|(kind, pem)| {
            let path = self.root.path().join(name).with_extension(kind);
            std::fs::write(&path, pem).unwrap();
            path.display().to_string()
        })
    }

    pub fn admin(&self) -> Client {
        self.manager.client(&self.operator)
    }

    /// An enrolled organisation that validates, takes reports, and may send unsigned acts.
    pub async fn enrol(&self, name: &str) -> Org {
        self.enrol_with(name, &["--validator", "--allow-unsigned"]).await
    }

    pub async fn enrol_with(&self, name: &str, flags: &[&str]) -> Org {
        let org = Org::new(self.root.path(), name, flags);
        let request = pb::AddActorRequest { manifest_json: org.identity().manifest().to_json(), takes_reports: true };
        self.admin().manager().add_actor(request).await.unwrap();
        org
    }

    /// Enrols many actors that have no files and no nodes, and returns each with its master key.
    pub async fn enrol_crowd(&self, count: usize) -> Vec<(Identity, SecretKey)> {
        let admin = self.admin();
        let enrol = async |number| {
            let [master, signing] = [random(), random()].map(SecretKey::from_seed);
            let actor = format!("https://crowd-{number}.example").parse().unwrap();
            let manifest =
                Manifest::issue(actor, &master, 1, &signing, Policy { validates: false, allow_unsigned: true })
                    .unwrap();
            admin
                .manager()
                .add_actor(pb::AddActorRequest { manifest_json: manifest.to_json(), takes_reports: false })
                .await
                .unwrap();
            (Identity::new(manifest, signing).unwrap(), master)
        };
        futures_util::stream::iter(0..count).map(enrol).buffered(32).collect().await
    }

    /// A replica of `org` that will dial `url`. It has not been started.
    pub fn replica_via(&self, org: &Org, url: &str) -> Node {
        let data = self.root.path().join(format!("replica-{}", self.replicas.fetch_add(1, Ordering::Relaxed)));
        Node::new("case-replica", org, data).with([
            "--manager",
            url,
            "--manager-manifest",
            &self.operator.manifest_path(),
        ])
    }

    /// A running replica whose link is up. If the manager serves, it has caught up too.
    pub async fn replica(&self, org: &Org) -> Node {
        let replica = self.replica_via(org, &self.manager.url).started().await;
        replica.client(org).linked().await;
        let gate = self.admin().manager().get_recovery(pb::GetRecoveryRequest {}).await.unwrap().into_inner();
        if !gate.recovering && gate.waiting_for.is_empty() {
            replica.ready().await;
        }
        replica
    }

    pub async fn counters(&self) -> pb::GetManagerStatusResponse {
        self.admin().manager().get_manager_status(pb::GetManagerStatusRequest {}).await.unwrap().into_inner()
    }
}
