//! A node's data folder, held by one process at a time.

use std::{
    fs::{self, File, Permissions, TryLockError},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::UNIX_EPOCH,
};

use uuid::Uuid;

use crate::{
    disk::Disk,
    error::{Error, Result},
    files::{Files, private_dir, private_file, write_private},
    index::{FjallIndex, Index},
    offset::LogOffset,
};

/// The file that marks a folder whose log is not the truth.
const MODE_FILE: &str = "holding";
const MOVED: &str = "moved to ";

/// What a data folder holds.
#[derive(Debug, PartialEq, Eq)]
pub enum FolderMode {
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
        let lock = lock.map_err(|error| Error::Inaccessible(path.into(), error))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path: path.to_owned(), _lock: lock }),
            Err(TryLockError::WouldBlock) => Err(Error::InUse(path.into())),
            Err(TryLockError::Error(error)) => Err(error.into()),
        }
    }

    /// The first of the folders `1`, `2`, ... in `pool` that no other process is using.
    pub fn lock_first_free(pool: &Path) -> Result<Self> {
        let mut folders = (1..).map(|number: u32| Self::lock(&pool.join(number.to_string())));
        folders.find(|folder| !matches!(folder, Err(Error::InUse(_)))).unwrap_or_else(|| Err(Error::InUse(pool.into())))
    }

    /// The id of the node that the folder belongs to: `new`, if it has none yet.
    pub fn node_id(&self, new: Uuid) -> Result<Uuid> {
        let path = self.path.join("node-id");
        if !path.exists() {
            write_private(&path, format!("{new}\n").as_bytes())?;
        }
        fs::read_to_string(&path)?.trim().parse().map_err(|_| Error::Unfit(format!("{} is not a UUID", path.display())))
    }

    /// The log folder's inode and birth time, which no copy of it shares. The store must have been opened.
    pub fn home(&self) -> Result<String> {
        let log = fs::metadata(self.path.join("log"))?;
        let born = log.created().ok().and_then(|born| born.duration_since(UNIX_EPOCH).ok()).unwrap_or_default();
        Ok(format!("{}-{}", log.ino(), born.as_nanos()))
    }

    pub fn mode(&self) -> Result<FolderMode> {
        Ok(match fs::read_to_string(self.path.join(MODE_FILE)) {
            Ok(text) => text.trim().strip_prefix(MOVED).map_or(FolderMode::Copy, |to| FolderMode::Moved(to.into())),
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error.into()),
            Err(_) if self.log_bytes()? == 0 => FolderMode::Nothing,
            Err(_) => FolderMode::Log,
        })
    }

    pub fn mark_moved(&self, to: &str) -> io::Result<()> {
        write_private(&self.path.join(MODE_FILE), format!("{MOVED}{to}\n").as_bytes())
    }

    /// Opens the log and the index. With `is_copy`, the truth is in a shared log. An index that does not pass `fits` is
    /// deleted.
    pub fn storage(&self, is_copy: bool, fits: fn(&dyn Disk, &dyn Index) -> Result<bool>) -> Result<StorageHandles> {
        let folder = self.path.display();
        match (self.mode()?, is_copy) {
            (FolderMode::Moved(_), _) => {
                return Err(Error::Unfit(format!(
                    "the ledger in {folder} has been moved to PostgreSQL; use --store and a new data folder"
                )));
            }
            (FolderMode::Log, true) => {
                return Err(Error::Unfit(format!(
                    "{folder} holds a ledger of its own; move it with `caseledger move`, or use a new data folder"
                )));
            }
            (FolderMode::Copy, false) => {
                return Err(Error::Unfit(format!(
                    "{folder} holds only a copy of a ledger in PostgreSQL; give --store"
                )));
            }
            (FolderMode::Nothing, true) => {
                write_private(&self.path.join(MODE_FILE), b"a copy of a ledger in PostgreSQL\n")?
            }
            _ => {}
        }
        let (files, path) = (Arc::new(Files::open(&self.path)?), self.path.join("index"));
        // The index's library picks its own file modes, and a restored log may have come with others.
        private_dir(&path)?;
        for folder in [&path, &self.path.join("log")] {
            fs::set_permissions(folder, Permissions::from_mode(0o700))?;
        }
        let opened = FjallIndex::open(&path).map_err(Error::Io);
        let index = match opened.and_then(|index| Ok(fits(&*files, &index)?.then_some(index))) {
            Ok(Some(index)) => index,
            unfit => {
                match unfit {
                    Err(error) => tracing::warn!(%error, "cannot read the index, so it is rebuilt"),
                    Ok(_) => tracing::warn!("the index does not fit the log, and is rebuilt"),
                }
                fs::remove_dir_all(&path)?;
                private_dir(&path)?;
                FjallIndex::open(&path).map_err(|error| Error::NoIndex(path.clone(), error))?
            }
        };
        Ok(StorageHandles { path: self.path.clone(), files, index: Arc::new(index) })
    }

    pub fn log_bytes(&self) -> Result<u64> {
        Ok(Files::open(&self.path)?.segment_ends()?.into_iter().map(LogOffset::offset).sum())
    }

    /// The log, as a disk that changes nothing. `on_read` is told the length of each read.
    pub fn read_only_log(&self, on_read: impl Fn(u64) + Send + Sync + 'static) -> Result<Arc<dyn Disk>> {
        Ok(Arc::new(Untouched(Files::open(&self.path)?, on_read)))
    }
}

/// A folder's log and index, from which a store can be opened.
pub struct StorageHandles {
    pub path: PathBuf,
    pub files: Arc<Files>,
    pub index: Arc<FjallIndex>,
}

impl StorageHandles {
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

/// Files that are read, and never changed.
struct Untouched<F>(Files, F);

impl<F: Fn(u64) + Send + Sync> Disk for Untouched<F> {
    fn segment_ends(&self) -> io::Result<Vec<LogOffset>> {
        self.0.segment_ends()
    }

    fn read(&self, at: LogOffset, into: &mut [u8]) -> io::Result<()> {
        self.1(into.len() as u64);
        self.0.read(at, into)
    }

    fn write(&self, _: LogOffset, _: &[u8]) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }

    fn sync(&self, _: u32) -> io::Result<()> {
        Ok(())
    }

    fn cut(&self, _: LogOffset) -> io::Result<()> {
        Ok(())
    }

    fn keep_aside(&self, _: LogOffset, _: &[u8]) -> io::Result<String> {
        Ok(String::new())
    }

    fn high_water(&self) -> io::Result<LogOffset> {
        self.0.high_water()
    }

    fn set_high_water(&self, _: LogOffset) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }

    fn head_token(&self) -> io::Result<Vec<u8>> {
        self.0.head_token()
    }

    fn set_head_token(&self, _: &[u8]) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }
}
