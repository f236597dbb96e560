//! A node's data folder, held by one process at a time.

use std::{
    fs::{self, File, Permissions, TryLockError},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::UNIX_EPOCH,
};

use anyhow::{Context, Result, bail};
use uuid::Uuid;

use super::{
    Disk, Files, FjallIndex, Mark, Store, Tuning,
    files::{private_dir, private_file, write_private},
};
use crate::chain::NodeId;

/// The file that marks a folder whose log is not the truth.
const HOLDING: &str = "holding";
const MOVED: &str = "moved to ";

#[derive(Debug, PartialEq, Eq)]
pub enum Holding {
    Nothing,
    Log,
    /// A copy of a shared log.
    Copy,
    /// A log that has been moved to this shared one.
    Moved(String),
}

pub struct Folder {
    path: PathBuf,
    _lock: File,
}

impl Folder {
    pub fn lock(path: &Path) -> Result<Self> {
        let lock = private_dir(path).and_then(|()| private_file(&path.join("lock")));
        let lock = lock.with_context(|| format!("cannot open the data folder {}", path.display()))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("another process is using the data folder {}; each node needs its own", path.display())
            }
            locked => locked?,
        }
        Ok(Self { path: path.to_owned(), _lock: lock })
    }

    /// The id of the node that the folder belongs to: `new`, if it has none yet.
    pub fn node_id(&self, new: Uuid) -> Result<NodeId> {
        let path = self.path.join("node-id");
        if !path.exists() {
            write_private(&path, format!("{new}\n").as_bytes())?;
        }
        fs::read_to_string(&path)?.trim().parse().with_context(|| format!("{} is not a UUID", path.display()))
    }

    /// The log folder's inode and birth time, which no copy of it shares. The store must have been opened.
    pub fn home(&self) -> Result<String> {
        let log = fs::metadata(self.path.join("log"))?;
        let born = log.created().ok().and_then(|born| born.duration_since(UNIX_EPOCH).ok()).unwrap_or_default();
        Ok(format!("{}-{}", log.ino(), born.as_nanos()))
    }

    pub fn holding(&self) -> Result<Holding> {
        Ok(match fs::read_to_string(self.path.join(HOLDING)) {
            Ok(text) => text.trim().strip_prefix(MOVED).map_or(Holding::Copy, |to| Holding::Moved(to.into())),
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error.into()),
            Err(_) if self.log_bytes()? == 0 => Holding::Nothing,
            Err(_) => Holding::Log,
        })
    }

    pub fn mark_moved(&self, to: &str) -> io::Result<()> {
        write_private(&self.path.join(HOLDING), format!("{MOVED}{to}\n").as_bytes())
    }

    /// With `is_copy`, the truth is in a shared log.
    pub fn shelf(&self, is_copy: bool) -> Result<Shelf> {
        let folder = self.path.display();
        match (self.holding()?, is_copy) {
            (Holding::Moved(_), _) => {
                bail!("the ledger in {folder} has been moved to PostgreSQL; use --store and a new data folder")
            }
            (Holding::Log, true) => {
                bail!("{folder} holds a ledger of its own; move it with `caseledger move`, or use a new data folder")
            }
            (Holding::Copy, false) => bail!("{folder} holds only a copy of a ledger in PostgreSQL; give --store"),
            (Holding::Nothing, true) => write_private(&self.path.join(HOLDING), b"a copy of a ledger in PostgreSQL\n")?,
            _ => {}
        }
        let (files, path) = (Arc::new(Files::open(&self.path)?), self.path.join("index"));
        // The index's library picks its own file modes, and a restored log may have come with others.
        private_dir(&path)?;
        for folder in [&path, &self.path.join("log")] {
            fs::set_permissions(folder, Permissions::from_mode(0o700))?;
        }
        let index = match FjallIndex::open(&path) {
            Ok(index) if Store::index_fits(&*files, &index) => index,
            unfit => {
                drop(unfit);
                tracing::warn!("the index does not fit the log, and is rebuilt");
                fs::remove_dir_all(&path)?;
                private_dir(&path)?;
                FjallIndex::open(&path)?
            }
        };
        Ok(Shelf { path: self.path.clone(), files, index: Arc::new(index) })
    }

    pub fn log_bytes(&self) -> Result<u64> {
        Ok(Files::open(&self.path)?.segment_ends()?.into_iter().map(Mark::offset).sum())
    }

    /// Opens the whole log afresh, with an index in `scratch`, and changes nothing. `on_read` is told of each read.
    pub fn inspect(&self, scratch: &Path, on_read: impl Fn(u64) + Send + Sync + 'static) -> Result<Store> {
        Store::open(
            Arc::new(Untouched(Files::open(&self.path)?, on_read)),
            Arc::new(FjallIndex::open(scratch)?),
            Tuning::default(),
        )
    }
}

/// A folder's log and index, from which a store can be opened.
pub struct Shelf {
    path: PathBuf,
    files: Arc<Files>,
    index: Arc<FjallIndex>,
}

impl Shelf {
    pub fn open_store(&self) -> Result<Store> {
        let store = Store::open(self.files.clone(), self.index.clone(), Tuning::default());
        store.with_context(|| format!("cannot open the log in {}", self.path.display()))
    }

    /// The file that stands from when a shared log is found to have lost entries, until that log says so itself.
    pub fn loss_marker(&self) -> PathBuf {
        self.path.join("database-has-lost-entries")
    }

    /// Starts again with no log, and returns where the old one is kept.
    pub fn set_aside(&self) -> Result<PathBuf> {
        let mut names = (1..).map(|number| self.path.join(format!("log-set-aside-{number}")));
        let kept = names.find(|name| !name.exists()).unwrap_or_default();
        self.index.clear()?;
        self.files.move_log(&kept)?;
        Ok(kept)
    }
}

struct Untouched<F>(Files, F);

impl<F: Fn(u64) + Send + Sync> Disk for Untouched<F> {
    fn segment_ends(&self) -> io::Result<Vec<Mark>> {
        self.0.segment_ends()
    }

    fn read(&self, at: Mark, into: &mut [u8]) -> io::Result<()> {
        self.1(into.len() as u64);
        self.0.read(at, into)
    }

    fn write(&self, _: Mark, _: &[u8]) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }

    fn sync(&self, _: u32) -> io::Result<()> {
        Ok(())
    }

    fn cut(&self, _: Mark) -> io::Result<()> {
        Ok(())
    }

    fn keep_aside(&self, _: Mark, _: &[u8]) -> io::Result<String> {
        Ok(String::new())
    }

    fn high_water(&self) -> io::Result<Mark> {
        self.0.high_water()
    }

    fn set_high_water(&self, _: Mark) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }

    fn head_token(&self) -> io::Result<Vec<u8>> {
        self.0.head_token()
    }

    fn set_head_token(&self, _: &[u8]) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }
}
