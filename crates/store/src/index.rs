//! The index: sorted keys and values, added to in whole runs behind the log.

use std::{io, path::Path};

use fjall::{
    Database, Guard, Keyspace, KeyspaceCreateOptions,
    config::{PartitioningPolicy, PinningPolicy},
};
use parking_lot::RwLock;

pub type Row = (Vec<u8>, Vec<u8>);

/// Sorted keys and values.
pub trait Index: Send + Sync {
    fn get(&self, key: &[u8]) -> io::Result<Option<Vec<u8>>>;

    /// The last row from `from` to `to`, both included.
    fn last(&self, from: &[u8], to: &[u8]) -> io::Result<Option<Row>>;

    /// The first `limit` rows from `from`, up to but not including `to`.
    fn scan(&self, from: &[u8], to: &[u8], limit: usize) -> io::Result<Vec<Row>>;

    /// Adds rows in ascending order of key, all or none. No value deletes the key.
    fn ingest(&self, rows: &mut dyn Iterator<Item = (&[u8], Option<&[u8]>)>) -> io::Result<()>;
}

pub struct FjallIndex {
    rows: RwLock<Keyspace>,
    database: Database,
}

fn open_rows(database: &Database) -> fjall::Result<Keyspace> {
    // Filters and block indexes stay in memory, at under 2 bytes an entry, so that a look-up reads one block at most.
    database.keyspace("rows", || {
        KeyspaceCreateOptions::default()
            .filter_block_pinning_policy(PinningPolicy::all(true))
            .index_block_pinning_policy(PinningPolicy::all(true))
            .filter_block_partitioning_policy(PartitioningPolicy::all(false))
            .index_block_partitioning_policy(PartitioningPolicy::all(false))
    })
}

impl FjallIndex {
    pub fn open(path: &Path) -> io::Result<Self> {
        let database =
            Database::builder(path).cache_size(16 << 20).worker_threads(1).open().map_err(io::Error::other)?;
        Ok(Self { rows: open_rows(&database).map_err(io::Error::other)?.into(), database })
    }

    /// Fjall's own `clear` is replayed at every later start, over whatever has been ingested since.
    pub fn clear(&self) -> io::Result<()> {
        let mut rows = self.rows.write();
        *rows = self
            .database
            .delete_keyspace(rows.clone())
            .and_then(|()| open_rows(&self.database))
            .map_err(io::Error::other)?;
        Ok(())
    }
}

fn row(guard: Guard) -> io::Result<Row> {
    guard.into_inner().map(|(key, value)| (key.to_vec(), value.to_vec())).map_err(io::Error::other)
}

impl Index for FjallIndex {
    fn get(&self, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
        Ok(self.rows.read().get(key).map_err(io::Error::other)?.map(|value| value.to_vec()))
    }

    fn last(&self, from: &[u8], to: &[u8]) -> io::Result<Option<Row>> {
        self.rows.read().range(from..=to).next_back().map(row).transpose()
    }

    fn scan(&self, from: &[u8], to: &[u8], limit: usize) -> io::Result<Vec<Row>> {
        self.rows.read().range(from..to).take(limit).map(row).collect()
    }

    fn ingest(&self, rows: &mut dyn Iterator<Item = (&[u8], Option<&[u8]>)>) -> io::Result<()> {
        let keyspace = self.rows.read();
        let mut run = keyspace.start_ingestion().map_err(io::Error::other)?;
        for (key, value) in rows {
            match value {
                Some(value) => run.write(key, value),
                None => run.write_tombstone(key),
            }
            .map_err(io::Error::other)?;
        }
        run.finish().map_err(io::Error::other)
    }
}
