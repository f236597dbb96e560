//! PostgreSQL with synchronous commits: one table, with a hash chain that the client computes.

use std::{
    collections::HashMap,
    os::unix::{fs::chown, process::CommandExt},
    pin::pin,
    process::Command,
    sync::Arc,
};

use anyhow::Result;
use caseledger_shared::chain::{Hash, Hex};
use caseledger_tests::succeed;
use futures_util::{TryStreamExt, future::try_join_all};
use parking_lot::Mutex;
use rustix::process::{Signal, geteuid};
use tokio_postgres::{
    Client, NoTls, Statement,
    binary_copy::BinaryCopyInWriter,
    types::{ToSql, Type},
};

use super::{Servers, poll};
use crate::{
    load::{CASES, Log, Shape, Writer, shape},
    payload::{ANY_STAMP, act},
};

/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65534;

type Tails = Arc<Mutex<HashMap<usize, (i32, Hash)>>>;

pub struct Postgres {
    servers: Servers,
    tails: Tails,
}

impl Postgres {
    pub async fn start(servers: Servers, followers: usize) -> Result<Self> {
        if geteuid().is_root() {
            chown(servers.folder(), Some(NOBODY), None)?;
        }
        let mut postgres = Self { servers, tails: Arc::default() };
        succeed(postgres.command("initdb").args("-D 0 -U bench -A trust --no-sync --no-data-checksums".split(' ')));
        postgres.spawn(0).await?;
        let table = "CREATE TABLE entries (case_id int, log_index int, prev_hash bytea, hash bytea, act text, PRIMARY KEY (case_id, log_index))";
        postgres.connect(0).await?.batch_execute(table).await?;
        for number in 1..=followers {
            postgres.copy(number).await?;
        }
        Ok(postgres)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.servers.folder());
        if geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    async fn spawn(&mut self, number: usize) -> Result<()> {
        let mut server = self.command("postgres");
        server.args([
            "-D",
            &number.to_string(),
            "-p",
            &self.servers.port(number).to_string(),
            "-h",
            "127.0.0.1",
            "-k",
            "",
        ]);
        server.args("-c shared_buffers=1GB -c max_wal_size=8GB -c wal_keep_size=2GB -c autovacuum=off".split(' '));
        self.servers.spawn(&mut server, Signal::QUIT)?;
        poll(|| async { self.connect(number).await.map(|_| true) }).await
    }

    async fn copy(&mut self, number: usize) -> Result<()> {
        let flags = format!("-D {number} -h 127.0.0.1 -p {} -U bench -R -c fast --no-manifest", self.servers.port(0));
        succeed(self.command("pg_basebackup").args(flags.split(' ')));
        self.spawn(number).await
    }

    pub fn address(&self, number: usize) -> String {
        format!("postgres://bench@127.0.0.1:{}/postgres", self.servers.port(number))
    }

    async fn connect(&self, number: usize) -> Result<Client> {
        let (client, connection) = tokio_postgres::connect(&self.address(number), NoTls).await?;
        tokio::spawn(connection);
        Ok(client)
    }
}

#[tonic::async_trait(?Send)]
impl Log for Postgres {
    fn shapes(&self) -> &'static [Shape] {
        const { &[shape(4, 250, 4), shape(2, 1000, 2), shape(4, 1000, 4), shape(8, 250, 8)] }
    }

    async fn writers(&self, shape: Shape) -> Result<Vec<Box<dyn Writer>>> {
        let connect = |_| async {
            let client = self.connect(0).await?;
            let insert = client.prepare("INSERT INTO entries VALUES ($1, $2, $3, $4, $5)").await?;
            let copy = client.prepare("COPY entries FROM STDIN BINARY").await?;
            Ok(Box::new(Inserter { client, insert, copy, tails: self.tails.clone() }) as _)
        };
        try_join_all((0..shape.writers).map(connect)).await
    }

    async fn await_followers(&self, _: usize) -> Result<()> {
        let client = self.connect(0).await?;
        let end: String = client.query_one("SELECT pg_current_wal_flush_lsn()::text", &[]).await?.get(0);
        let flushed = "SELECT count(*) FROM pg_stat_replication WHERE flush_lsn >= $1::text::pg_lsn";
        poll(|| async { Ok(client.query_one(flushed, &[&end]).await?.get::<_, i64>(0) == 2) }).await
    }

    async fn add_follower(&mut self, _: usize) -> Result<()> {
        self.copy(3).await
    }

    async fn read_all(&self) -> Result<usize> {
        let mut readers = Vec::new();
        for number in 0..4 {
            let client = self.connect(0).await?;
            readers.push(tokio::spawn(async move {
                let (select, mut count) =
                    (client.prepare("SELECT * FROM entries WHERE case_id = $1 ORDER BY log_index").await?, 0);
                for case in (number..CASES as i32).step_by(4) {
                    let mut rows = pin!(client.query_raw(&select, [case]).await?);
                    while let Some(row) = rows.try_next().await? {
                        count += usize::from(!row.get::<_, &str>(4).is_empty());
                    }
                }
                Ok(count)
            }));
        }
        try_join_all(readers).await?.into_iter().sum()
    }
}

struct Inserter {
    client: Client,
    insert: Statement,
    copy: Statement,
    tails: Tails,
}

impl Inserter {
    fn row(&self, case: usize) -> (i32, i32, Vec<u8>, Vec<u8>, String) {
        let (act, (index, previous)) =
            (act(Some(ANY_STAMP), None), self.tails.lock().get(&case).copied().unwrap_or((0, Hex([0; 32]))));
        let hash = Hash::of(&[&previous.0, act.as_bytes()]);
        self.tails.lock().insert(case, (index + 1, hash));
        (case as i32, index, previous.0.into(), hash.0.into(), act)
    }
}

#[tonic::async_trait]
impl Writer for Inserter {
    async fn write(&mut self, cases: &[usize]) -> Result<()> {
        if let [case] = cases {
            let row = self.row(*case);
            return Ok(self.client.execute(&self.insert, &[&row.0, &row.1, &row.2, &row.3, &row.4]).await.map(drop)?);
        }
        let types = [Type::INT4, Type::INT4, Type::BYTEA, Type::BYTEA, Type::TEXT];
        let mut copy = pin!(BinaryCopyInWriter::new(self.client.copy_in(&self.copy).await?, &types));
        for case in cases {
            let row = self.row(*case);
            copy.as_mut().write(&[&row.0 as &(dyn ToSql + Sync), &row.1, &row.2, &row.3, &row.4]).await?;
        }
        Ok(copy.finish().await.map(drop)?)
    }
}
