//! The log in PostgreSQL, where several managers can share it. One batch is one row and one transaction.
//!
//! An append names the batch that it follows, and fails unless that is the last. That alone keeps the log one chain.
//! The *writer lease*, which keeps managers from wasting work on each other, is an advisory lock that the session
//! holds. So a manager needs one connection. `connect` makes it from a `url`, and `moving` brings a manager's own log
//! in.
//!
//! It leaves out when to take the lease and what to do after a failure, which `caseledger-node` decides.

mod connect;
mod moving;
mod url;

use std::{
    io,
    sync::{Arc, atomic::Ordering},
};

use anyhow::{Context, Result};
use caseledger_client::dial::DialArgs;
use caseledger_ledger::Origin;
use caseledger_node::SharedLog;
use caseledger_store::{Batch, BatchHeader, LogOffset};
use tokio::{sync::Notify, time::error::Elapsed};
use tokio_postgres::{Row, Statement, error::SqlState, types::ToSql};

use self::connect::{Address, Connection, in_time};

pub use moving::Moved;

/// The log's home, and the server's run. Restoring a dump makes a new table or a new cluster, and promoting a standby a
/// new timeline. A base backup that is simply started keeps its home, but is a new run.
const ORIGIN: &str = "
    SELECT home, concat_ws('-', home, extract(epoch FROM pg_postmaster_start_time()), pg_relation_filenode('caseledger_batches'))
    FROM pg_control_system(), concat_ws('-', system_identifier, left(pg_walfile_name(pg_current_wal_lsn()), 8),
        (SELECT oid FROM pg_database WHERE datname = current_database()), 'caseledger_batches'::regclass::oid) AS home";

/// The batch at $1, to check it by, and about 8 MiB of those after it.
const AFTER: &str = "
    SELECT place, header, CASE WHEN place > $1 THEN bytes END, place < (SELECT max(place) FROM caseledger_batches)
    FROM caseledger_batches
    WHERE place BETWEEN $1 AND coalesce((SELECT min(place) FROM caseledger_batches WHERE place > $1), $1) + 8388608
    ORDER BY place";

/// The lease is the advisory lock whose keys are the table's id and zero. From version 14 on, the server itself ends a
/// session that falls silent with it, which takes no right over another role.
const ACQUIRE_LEASE: &str = "
    SELECT pg_advisory_lock('caseledger_batches'::regclass::int, 0),
        CASE WHEN current_setting('idle_session_timeout', true) <> '' THEN set_config('idle_session_timeout', '3s', false) END";
const RELEASE_LEASE: &str = "
    SELECT pg_advisory_unlock_all(),
        CASE WHEN current_setting('idle_session_timeout', true) <> '' THEN set_config('idle_session_timeout', '0', false) END";
const LEASE_LOCKS: &str = "
    locktype = 'advisory' AND classid = 'caseledger_batches'::regclass
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";

fn append() -> String {
    format!(
        "WITH added AS (
            INSERT INTO caseledger_batches SELECT $1, $2, $3
            WHERE $4::bigint = -1 OR EXISTS (SELECT FROM caseledger_batches WHERE place = $4 AND header = $5)
            RETURNING place
        )
        SELECT EXISTS (SELECT FROM pg_locks WHERE NOT granted AND {LEASE_LOCKS}), pg_notify('caseledger', '') FROM added"
    )
}

/// Ends the session of a manager that has fallen silent half-way through a statement, or on an older server. It sees
/// only the sessions of its own role.
fn end_silent_lease() -> String {
    format!(
        "SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
        WHERE granted AND {LEASE_LOCKS} AND wait_event IN ('ClientRead', 'ClientWrite') AND state_change < now() - interval '3s'"
    )
}

pub struct Postgres {
    address: Address,
    session: Option<Session>,
}

struct Session {
    connection: Connection,
    after: Statement,
    append: Statement,
    acquire_lease: Statement,
    release_lease: Statement,
    has_had_lease: bool,
}

fn place(batch_header: Option<BatchHeader>) -> i64 {
    batch_header.map_or(-1, |batch_header| batch_header.at.0.cast_signed())
}

fn header_of(row: &Row) -> Result<BatchHeader> {
    let (at, header) = (LogOffset(row.try_get::<_, i64>(0)?.cast_unsigned()), row.try_get::<_, &[u8]>(1)?);
    header
        .try_into()
        .ok()
        .and_then(|header| BatchHeader::verify(at, header))
        .with_context(|| format!("the database's batch at {at} is damaged"))
}

impl Postgres {
    pub fn new(url: &str, dial: &DialArgs) -> Result<Self> {
        Ok(Self { address: Address::new(url, dial)?, session: None })
    }

    fn session(&self) -> Result<&Session> {
        self.session.as_ref().context("there is no connection to the database")
    }

    async fn query(&self, statement: fn(&Session) -> &Statement, values: &[&(dyn ToSql + Sync)]) -> Result<Vec<Row>> {
        let session = self.session()?;
        Ok(in_time(session.connection.client.query(statement(session), values)).await??)
    }

    /// The session's first lease lasts through the manager's start, which is over when it appends or lets go.
    fn note_start(&mut self, has_acquired: bool) {
        if let Some(session) = &mut self.session {
            let is_starting = has_acquired && !std::mem::replace(&mut session.has_had_lease, true);
            session.connection.is_starting.store(is_starting, Ordering::Relaxed);
        }
    }

    async fn execute(&self, statement: &str) -> Result<()> {
        Ok(in_time(self.session()?.connection.client.batch_execute(statement)).await??)
    }
}

#[tonic::async_trait]
impl SharedLog for Postgres {
    async fn connect(&mut self, moved: Arc<Notify>, may_create: bool) -> Result<Origin> {
        let connection = self.address.connect(moved, may_create).await?;
        in_time(async {
            let (client, append) = (&connection.client, append());
            let (after, append, acquire_lease, release_lease, origin) = tokio::try_join!(
                client.prepare(AFTER),
                client.prepare(&append),
                client.prepare(ACQUIRE_LEASE),
                client.prepare(RELEASE_LEASE),
                client.query_one(ORIGIN, &[])
            )?;
            self.session =
                Some(Session { connection, after, append, acquire_lease, release_lease, has_had_lease: false });
            Ok(Origin { home: origin.try_get(0)?, run: origin.try_get(1)?, handover: None })
        })
        .await?
    }

    async fn after(&mut self, last: Option<BatchHeader>) -> Result<Option<(Vec<Batch>, bool)>> {
        let rows = self.query(|session| &session.after, &[&place(last)]).await?;
        let (is_more, mut rows) = (rows.last().is_some_and(|row| row.get(3)), rows.iter());
        if last.is_some() && rows.next().map(header_of).transpose()? != last {
            return Ok(None);
        }
        Ok(Some((rows.map(|row| Ok(Batch::copied(header_of(row)?, row.try_get(2)?))).collect::<Result<_>>()?, is_more)))
    }

    async fn acquire_lease(&mut self) -> Result<()> {
        let is_held = |error: &anyhow::Error| {
            error.downcast_ref::<tokio_postgres::Error>().and_then(|error| error.code())
                == Some(&SqlState::LOCK_NOT_AVAILABLE)
        };
        in_time(async {
            loop {
                match self.query(|session| &session.acquire_lease, &[]).await {
                    // It may lack the right, and then waits for the server.
                    Err(error) if is_held(&error) => _ = self.execute(&end_silent_lease()).await,
                    locked => return locked.map(|_| self.note_start(true)),
                }
            }
        })
        .await?
    }

    async fn release_lease(&mut self) -> Result<()> {
        self.note_start(false);
        self.query(|session| &session.release_lease, &[]).await.map(drop)
    }

    async fn append(&mut self, last: Option<BatchHeader>, batch: &Batch) -> Result<bool> {
        self.note_start(false);
        let (batch_header, before) = (batch.header(), last.map(|last| last.bytes).unwrap_or_default());
        let values: [&(dyn ToSql + Sync); _] =
            [&place(Some(batch_header)), &&batch_header.bytes[..], &batch.bytes(), &place(last), &&before[..]];
        let added = self.query(|session| &session.append, &values).await?;
        Ok(added.first().context("it has lost what this manager has seen")?.try_get(0)?)
    }

    fn disconnect(&mut self) {
        self.session = None;
    }

    fn is_away(&self, error: &anyhow::Error) -> bool {
        let Some(failure) = error.downcast_ref::<tokio_postgres::Error>() else { return error.is::<Elapsed>() };
        let cause = std::error::Error::source(failure).and_then(|cause| cause.downcast_ref::<io::Error>());
        match failure.code() {
            // The classes of a broken connection, a server that is short of something, and one that starts or stops.
            Some(state) => ["08", "53", "57"].contains(&&state.code()[..2]),
            // A certificate that does not verify is invalid data.
            None => failure.is_closed() || cause.is_some_and(|cause| cause.kind() != io::ErrorKind::InvalidData),
        }
    }
}
