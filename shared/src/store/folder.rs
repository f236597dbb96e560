//! A node's data folder, held by one process at a time.

use std::{
    fs::{self, File, Permissions, TryLockError},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail};
use uuid::Uuid;

use super::{
    Files, FjallIndex, Store, Tuning,
    files::{private_dir, private_file, write_private},
};
use crate::chain::NodeId;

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

    pub fn open_store(&self) -> Result<Store> {
        let (disk, path) = (Arc::new(Files::open(&self.path)?), self.path.join("index"));
        // The index's library picks its own file modes, and a restored log may have come with others.
        private_dir(&path)?;
        for folder in [&path, &self.path.join("log")] {
            fs::set_permissions(folder, Permissions::from_mode(0o700))?;
        }
        let index = match FjallIndex::open(&path) {
            Ok(index) if Store::index_fits(&*disk, &index) => index,
            unfit => {
                drop(unfit);
                tracing::warn!("the index does not fit the log, and is rebuilt");
                fs::remove_dir_all(&path)?;
                private_dir(&path)?;
                FjallIndex::open(&path)?
            }
        };
        let store = Store::open(disk, Arc::new(index), Tuning::default());
        store.with_context(|| format!("cannot open the log in {}", self.path.display()))
    }
}
