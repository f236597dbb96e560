//! The index: sorted keys and values, added to in whole runs behind the log.

use std::{
    io,
    path::{Path, PathBuf},
};

use fjall::{
    Database, Guard, Keyspace, KeyspaceCreateOptions, PersistMode,
    config::{PartitioningPolicy, PinningPolicy},
};
use parking_lot::{MappedRwLockReadGuard, RwLock, RwLockReadGuard};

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
    path: PathBuf,
    /// None only while it cannot be opened again.
    open: RwLock<Option<Open>>,
}

struct Open {
    rows: Keyspace,
    database: Database,
}

/// The system's own error, where there is one. The library would print its whole wrapping.
fn to_io(error: fjall::Error) -> io::Error {
    match error {
        fjall::Error::Io(error) | fjall::Error::Storage(fjall::LsmError::Io(error)) => error,
        other => io::Error::other(other),
    }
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
        let index = Self { path: path.into(), open: RwLock::default() };
        index.opened().map(drop).map(|()| index)
    }

    fn opened(&self) -> io::Result<MappedRwLockReadGuard<'_, Open>> {
        loop {
            if let Ok(open) = RwLockReadGuard::try_map(self.open.read(), Option::as_ref) {
                return Ok(open);
            }
            let mut open = self.open.write();
            if open.is_none() {
                let database =
                    Database::builder(&self.path).cache_size(16 << 20).worker_threads(1).open().map_err(to_io)?;
                *open = Some(Open { rows: open_rows(&database).map_err(to_io)?, database });
            }
        }
    }

    /// Fjall's own `clear` is replayed at every later start, over whatever has been ingested since.
    pub fn clear(&self) -> io::Result<()> {
        drop(self.opened()?);
        if let Some(Open { rows, database }) = &mut *self.open.write() {
            *rows = database.delete_keyspace(rows.clone()).and_then(|()| open_rows(database)).map_err(to_io)?;
        }
        Ok(())
    }

    /// After one failure, as on a full disk, fjall compacts no more until it is opened again.
    fn resume_compaction(&self) {
        let has_failed =
            |open: &Open| matches!(open.database.persist(PersistMode::Buffer), Err(fjall::Error::Poisoned));
        if self.opened().is_ok_and(|open| has_failed(&open)) {
            tracing::info!("compacting the index has failed, and is tried again");
            *self.open.write() = None;
            // If this fails, the next read tries again, and reports it.
            _ = self.opened();
        }
    }
}

fn row(guard: Guard) -> io::Result<Row> {
    guard.into_inner().map(|(key, value)| (key.to_vec(), value.to_vec())).map_err(to_io)
}

impl Index for FjallIndex {
    fn get(&self, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
        Ok(self.opened()?.rows.get(key).map_err(to_io)?.map(|value| value.to_vec()))
    }

    fn last(&self, from: &[u8], to: &[u8]) -> io::Result<Option<Row>> {
        self.opened()?.rows.range(from..=to).next_back().map(row).transpose()
    }

    fn scan(&self, from: &[u8], to: &[u8], limit: usize) -> io::Result<Vec<Row>> {
        self.opened()?.rows.range(from..to).take(limit).map(row).collect()
    }

    fn ingest(&self, rows: &mut dyn Iterator<Item = (&[u8], Option<&[u8]>)>) -> io::Result<()> {
        let open = self.opened()?;
        let mut run = open.rows.start_ingestion().map_err(to_io)?;
        for (key, value) in rows {
            match value {
                Some(value) => run.write(key, value),
                None => run.write_tombstone(key),
            }
            .map_err(to_io)?;
        }
        run.finish().map_err(to_io)?;
        drop(open);
        // The disk has just taken a write, so another try is likely to succeed.
        self.resume_compaction();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::{
        fs,
        time::{Duration, Instant},
    };

    use super::*;

    #[test]
    fn compaction_goes_on_after_it_has_failed() {
        let folder = tempfile::tempdir().unwrap();
        let index = FjallIndex::open(folder.path()).unwrap();
        let (keys, value) = (Vec::from_iter((0..2000_u32).map(u32::to_be_bytes)), [7; 100]);
        let ingest = || index.ingest(&mut keys.iter().map(|key| (&key[..], Some(&value[..])))).unwrap();
        let ingest_until = |what: &str, holds: &dyn Fn(&Open) -> bool| {
            let began = Instant::now();
            loop {
                ingest();
                std::thread::sleep(Duration::from_millis(20));
                if holds(&index.opened().unwrap()) {
                    break;
                }
                assert!(began.elapsed() < Duration::from_secs(60), "gave up waiting until {what}");
            }
        };
        ingest();
        let tables = index.opened().unwrap().rows.path().join("tables");
        let table = fs::read_dir(tables).unwrap().next().unwrap().unwrap().path();
        let whole = fs::read(&table).unwrap();
        let mut damaged = whole.clone();
        damaged[1000] ^= 1;
        fs::write(&table, damaged).unwrap();
        ingest_until("a compaction has failed", &|open| open.database.persist(PersistMode::Buffer).is_err());
        fs::write(&table, whole).unwrap();
        ingest_until("the tables are merged", &|open| open.rows.table_count() < 4);
        assert_eq!(index.get(&keys[5]).unwrap(), Some(value.to_vec()));
    }
}
