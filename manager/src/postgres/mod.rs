//! The log in PostgreSQL, where several managers can share it. One batch is one row and one transaction.
//!
//! A manager needs one connection, since its turn is a lock that the session holds.

mod connect;
mod moving;

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use caseledger_shared::{
    core::Origin,
    serve::{SharedLog, dial::DialArgs},
    store::{Batch, Mark, Seal},
};
use connect::{Address, Connection};
pub use moving::Moved;
use tokio::sync::Notify;
use tokio_postgres::{Row, Statement, error::SqlState, types::ToSql};

/// A database that does not answer for this long is away.
const ANSWER_WAIT: Duration = Duration::from_secs(10);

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

/// The turn is the advisory lock whose keys are the table's id and zero.
const BEGIN_TURN: &str = "SELECT pg_advisory_lock('caseledger_batches'::regclass::int, 0)";
const END_TURN: &str = "SELECT pg_advisory_unlock_all()";
const TURN_LOCKS: &str = "
    locktype = 'advisory' AND classid = 'caseledger_batches'::regclass
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";

fn append() -> String {
    format!(
        "WITH added AS (
            INSERT INTO caseledger_batches SELECT $1, $2, $3
            WHERE $4::bigint = -1 OR EXISTS (SELECT FROM caseledger_batches WHERE place = $4 AND header = $5)
            RETURNING place
        )
        SELECT EXISTS (SELECT FROM pg_locks WHERE NOT granted AND {TURN_LOCKS}), pg_notify('caseledger', '') FROM added"
    )
}

/// A manager that is paused or cut off in its turn would otherwise hold up the others until its connection ends.
fn end_silent_turn() -> String {
    format!(
        "SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
        WHERE granted AND {TURN_LOCKS} AND wait_event IN ('ClientRead', 'ClientWrite') AND state_change < now() - interval '3s'"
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
    begin_turn: Statement,
    end_turn: Statement,
}

async fn in_time<T>(answer: impl Future<Output = T>) -> Result<T> {
    tokio::time::timeout(ANSWER_WAIT, answer).await.context("the database does not answer")
}

fn place(seal: Option<Seal>) -> i64 {
    seal.map_or(-1, |seal| seal.at.0.cast_signed())
}

fn seal_of(row: &Row) -> Result<Seal> {
    let (at, header) = (Mark(row.try_get::<_, i64>(0)?.cast_unsigned()), row.try_get::<_, &[u8]>(1)?);
    header
        .try_into()
        .ok()
        .and_then(|header| Seal::verify(at, header))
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

    async fn execute(&self, statement: &str) -> Result<()> {
        Ok(in_time(self.session()?.connection.client.batch_execute(statement)).await??)
    }
}

#[tonic::async_trait]
impl SharedLog for Postgres {
    async fn connect(&mut self, moved: Arc<Notify>, may_create: bool) -> Result<Origin> {
        in_time(async {
            let connection = self.address.connect(moved, may_create).await?;
            let (client, append) = (&connection.client, append());
            let (after, append, begin_turn, end_turn, origin) = tokio::try_join!(
                client.prepare(AFTER),
                client.prepare(&append),
                client.prepare(BEGIN_TURN),
                client.prepare(END_TURN),
                client.query_one(ORIGIN, &[])
            )?;
            self.session = Some(Session { connection, after, append, begin_turn, end_turn });
            Ok(Origin { home: origin.try_get(0)?, run: origin.try_get(1)?, handover: None })
        })
        .await?
    }

    async fn after(&mut self, last: Option<Seal>) -> Result<Option<(Vec<Batch>, bool)>> {
        let rows = self.query(|session| &session.after, &[&place(last)]).await?;
        let (is_more, mut rows) = (rows.last().is_some_and(|row| row.get(3)), rows.iter());
        if last.is_some() && rows.next().map(seal_of).transpose()? != last {
            return Ok(None);
        }
        Ok(Some((rows.map(|row| Ok(Batch::copied(seal_of(row)?, row.try_get(2)?))).collect::<Result<_>>()?, is_more)))
    }

    async fn begin_turn(&mut self) -> Result<()> {
        let is_held = |error: &anyhow::Error| {
            error.downcast_ref::<tokio_postgres::Error>().and_then(|error| error.code())
                == Some(&SqlState::LOCK_NOT_AVAILABLE)
        };
        in_time(async {
            loop {
                match self.query(|session| &session.begin_turn, &[]).await {
                    Err(error) if is_held(&error) => self.execute(&end_silent_turn()).await?,
                    locked => return locked.map(drop),
                }
            }
        })
        .await?
    }

    async fn end_turn(&mut self) -> Result<()> {
        self.query(|session| &session.end_turn, &[]).await.map(drop)
    }

    async fn append(&mut self, last: Option<Seal>, batch: &Batch) -> Result<bool> {
        let (seal, before) = (batch.seal(), last.map(|last| last.header).unwrap_or_default());
        let values: [&(dyn ToSql + Sync); _] =
            [&place(Some(seal)), &&seal.header[..], &batch.bytes(), &place(last), &&before[..]];
        let added = self.query(|session| &session.append, &values).await?;
        Ok(added.first().context("it has lost what this manager has seen")?.try_get(0)?)
    }

    fn disconnect(&mut self) {
        self.session = None;
    }
}
