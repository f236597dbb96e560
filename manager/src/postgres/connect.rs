//! Connecting to PostgreSQL: TLS, the session's settings, and the schema's migrations.

use std::{
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use caseledger_client::dial::{DialArgs, is_loopback};
use caseledger_shared::timing::DIAL_TIMEOUT;
use rustls::{
    ClientConfig, RootCertStore,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, pem::PemObject},
};
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use tokio_postgres::{
    AsyncMessage, Client, Config, GenericClient,
    config::{Host, SslMode},
};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::task::AbortOnDropHandle;

/// A database that does not answer for this long is away.
const ANSWER_WAIT: Duration = Duration::from_secs(10);
/// Never change one that has been released; add another.
const MIGRATIONS: &[&str] = &[include_str!("migrations/1.sql")];
/// The advisory lock under which the schema changes.
const SCHEMA_LOCK: i64 = 0x636c_0001;

/// A commit is synchronous whatever the server's default. Only `remote_apply` waits for more than `on` does.
const SESSION: &str = "
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') <> 'remote_apply';
    SET default_transaction_isolation = 'read committed';
    SET lock_timeout = '1s';
    SET statement_timeout = 0;
    SET tcp_user_timeout = '5s';
    LISTEN caseledger";

/// It holds a password, and so has no `Debug`.
pub(super) struct Address {
    /// One for each host, in the order in which they are tried.
    hosts: Vec<Config>,
    tls: MakeRustlsConnect,
}

pub(super) struct Connection {
    pub client: Arc<Client>,
    /// Set while its manager starts, with the lease. The session then shows that the manager is alive.
    pub is_starting: Arc<AtomicBool>,
    _tasks: [AbortOnDropHandle<()>; 2],
}

impl Address {
    pub fn new(url: &str, dial: &DialArgs) -> Result<Self> {
        let (mut config, authorities) = super::url::parse(url)?;
        let is_near = |host: &Host| match host {
            Host::Tcp(name) => is_loopback(name),
            Host::Unix(_) => true,
        };
        let is_local = config.get_hosts().iter().all(is_near) && config.get_hostaddrs().iter().all(IpAddr::is_loopback);
        ensure!(
            is_local || dial.plaintext || config.get_ssl_mode() != SslMode::Disable,
            "refusing to reach the database in plaintext, since it is not on loopback; use TLS, or --plaintext on a network that you trust"
        );
        // The usual default would let whoever is in between choose plaintext.
        if config.get_ssl_mode() == SslMode::Prefer {
            config.ssl_mode(if is_local { SslMode::Disable } else { SslMode::Require });
        }
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match authorities.as_ref().or(dial.tls_ca.as_ref()) {
            Some(path) => CertificateDer::pem_file_iter(path)
                .and_then(Iterator::collect)
                .with_context(|| path.display().to_string())?,
            None if config.get_ssl_mode() == SslMode::Disable => Vec::new(),
            None => rustls_native_certs::load_native_certs().certs,
        });
        let tls = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()?;
        Ok(Self {
            hosts: super::url::for_each_host(&config)?,
            tls: MakeRustlsConnect::new(tls.with_root_certificates(roots).with_no_client_auth()),
        })
    }

    pub async fn connect(&self, moved: Arc<Notify>, may_create: bool) -> Result<Connection> {
        let mut connected = Err(anyhow!("--store names no host"));
        for host in &self.hosts {
            // The driver's own time limit ends with the TCP handshake, which a server that hangs still completes.
            connected = timeout(DIAL_TIMEOUT, host.connect(self.tls.clone()))
                .await
                .context("it does not answer")
                .and_then(|connected| Ok(connected?));
            if connected.is_ok() {
                break;
            }
        }
        let (mut client, mut connection) = connected.context("cannot connect to the database")?;
        let driver = AbortOnDropHandle::new(tokio::spawn(async move {
            while let Some(Ok(message)) = std::future::poll_fn(|context| connection.poll_message(context)).await {
                if matches!(message, AsyncMessage::Notification(_)) {
                    moved.notify_one();
                }
            }
            moved.notify_one();
        }));
        in_time(prepare(&mut client, may_create)).await??;
        let (client, is_starting) = (Arc::new(client), Arc::<AtomicBool>::default());
        let heartbeat = AbortOnDropHandle::new(tokio::spawn(show_life(client.clone(), is_starting.clone())));
        Ok(Connection { client, is_starting, _tasks: [driver, heartbeat] })
    }
}

pub(super) async fn in_time<T>(answer: impl Future<Output = T>) -> Result<T> {
    timeout(ANSWER_WAIT, answer).await.context("the database does not answer")
}

async fn prepare(client: &mut Client, may_create: bool) -> Result<()> {
    client.batch_execute(SESSION).await?;
    migrate(client, may_create).await?;
    ensure!(
        client.query_one("SELECT current_setting('fsync')::bool", &[]).await?.get::<_, bool>(0),
        "the database runs with fsync off, so it could lose what it has acknowledged"
    );
    Ok(())
}

/// The server ends a session that is silent with the lease, and a start may hold that for long. Later, silence must
/// stay a sign of a manager that hangs.
async fn show_life(client: Arc<Client>, is_starting: Arc<AtomicBool>) {
    loop {
        sleep(Duration::from_secs(1)).await;
        if is_starting.load(Ordering::Relaxed) {
            _ = client.batch_execute("").await;
        }
    }
}

async fn schema_version(client: &impl GenericClient) -> Result<usize> {
    if client.query_one("SELECT to_regclass('caseledger_migrations') IS NULL", &[]).await?.get(0) {
        return Ok(0);
    }
    let version = client.query_one("SELECT count(*) FROM caseledger_migrations", &[]).await?.get::<_, i64>(0) as usize;
    ensure!(
        version <= MIGRATIONS.len(),
        "the database has schema version {version}, and this release reads up to {}; upgrade it",
        MIGRATIONS.len()
    );
    Ok(version)
}

async fn migrate(client: &mut Client, may_create: bool) -> Result<()> {
    let version = schema_version(client).await?;
    // A table that is made here would get in the way of a restore.
    ensure!(
        version > 0 || may_create,
        "the database is empty; restore it, or start with a new data folder and --recover"
    );
    if version == MIGRATIONS.len() {
        return Ok(());
    }
    let change = client.transaction().await?;
    change.batch_execute("SET LOCAL lock_timeout = '8s'; SET LOCAL idle_in_transaction_session_timeout = '5s'").await?;
    change.execute("SELECT pg_advisory_xact_lock($1)", &[&SCHEMA_LOCK]).await?;
    change.batch_execute("CREATE TABLE IF NOT EXISTS caseledger_migrations (version int PRIMARY KEY)").await?;
    for (version, migration) in (1_i32..).zip(MIGRATIONS).skip(schema_version(&change).await?) {
        change.batch_execute(migration).await?;
        change.execute("INSERT INTO caseledger_migrations VALUES ($1)", &[&version]).await?;
    }
    Ok(change.commit().await?)
}
