//! The log's segments as files, readable by their owner alone.

use std::{
    fs::{self, DirBuilder, File, OpenOptions},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use parking_lot::Mutex;
use quick_cache::sync::Cache;

use crate::{disk::Disk, format::FILLER, offset::LogOffset};

/// A sync over blocks that were written before need not touch the file system's journal, and takes half the time.
/// So small batches go over filler, written this far ahead. For large ones the filler would cost more than it saves.
const FILLER_BYTES: usize = 512 << 10;
const SMALL_BATCH_BYTES: usize = 96 << 10;
const HEAD_TOKEN: &str = "head-token";

/// `log/` in a data folder, and the small files beside it.
pub struct Files {
    folder: PathBuf,
    segments: Cache<u32, Arc<File>>,
    /// Where the file that was last written ends.
    file_end: Mutex<LogOffset>,
    high_water: File,
}

pub fn private_dir(path: &Path) -> io::Result<()> {
    if !path.is_dir() {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        sync_parent(path)?;
    }
    Ok(())
}

pub fn private_file(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)
}

/// Replaces a file durably. A crash leaves the old content or the new.
pub fn write_private(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let temporary = path.with_added_extension("new");
    let mut file = private_file(&temporary)?;
    file.set_len(0)?;
    file.write_all(bytes)?;
    file.sync_all()?;
    fs::rename(&temporary, path)?;
    sync_parent(path)
}

fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(std::path::absolute(path)?.parent().unwrap_or(path))?.sync_all()
}

impl Files {
    pub fn open(folder: &Path) -> io::Result<Self> {
        let high_water = private_file(&folder.join("high-water"))?;
        private_dir(&folder.join("log"))?;
        Ok(Self { folder: folder.to_owned(), segments: Cache::new(64), file_end: Mutex::default(), high_water })
    }

    /// Moves the log to `to`, and starts an empty one.
    pub fn move_log(&self, to: &Path) -> io::Result<()> {
        self.set_high_water(LogOffset::default())?;
        fs::rename(self.folder.join("log"), to)?;
        self.segments.clear();
        *self.file_end.lock() = LogOffset::default();
        private_dir(&self.folder.join("log"))
    }

    fn path(&self, segment: u32) -> PathBuf {
        self.folder.join("log").join(LogOffset::start_of(segment).file_name())
    }

    fn segment(&self, segment: u32) -> io::Result<Arc<File>> {
        let open = || OpenOptions::new().read(true).write(true).open(self.path(segment)).map(Arc::new);
        self.segments.get_or_insert_with(&segment, open)
    }
}

impl Disk for Files {
    fn segment_ends(&self) -> io::Result<Vec<LogOffset>> {
        let mut ends = Vec::new();
        for file in fs::read_dir(self.folder.join("log"))? {
            let file = file?;
            if let Some(segment) = file.file_name().to_str().and_then(|name| name.strip_suffix(".log")?.parse().ok()) {
                ends.push(LogOffset::start_of(segment) + file.metadata()?.len() as usize);
            }
        }
        ends.sort_unstable();
        Ok(ends)
    }

    fn read(&self, at: LogOffset, into: &mut [u8]) -> io::Result<()> {
        self.segment(at.segment())?.read_exact_at(into, at.offset())
    }

    fn write(&self, at: LogOffset, bytes: &[u8]) -> io::Result<()> {
        if at.offset() == 0 {
            // A copy of a shared log is synced only now and then, and then only its last segment.
            if let Some(before) = at.segment().checked_sub(1)
                && self.path(before).try_exists()?
            {
                self.sync(before)?;
            }
            private_file(&self.path(at.segment()))?;
            sync_parent(&self.path(at.segment()))?;
        }
        let (file, end) = (self.segment(at.segment())?, at + bytes.len());
        file.write_all_at(bytes, at.offset())?;
        let mut file_end = self.file_end.lock();
        if end > *file_end {
            *file_end = end;
            // The filler only saves time, so a disk too full for it is no failure.
            if bytes.len() <= SMALL_BATCH_BYTES {
                match file.write_all_at(&vec![FILLER; FILLER_BYTES], end.offset()) {
                    Ok(()) => *file_end = end + FILLER_BYTES,
                    Err(error) => tracing::warn!(%error, "cannot write ahead in the log, so syncs take longer"),
                }
            }
        }
        Ok(())
    }

    fn sync(&self, segment: u32) -> io::Result<()> {
        self.segment(segment)?.sync_data()
    }

    fn cut(&self, at: LogOffset) -> io::Result<()> {
        *self.file_end.lock() = at;
        let file = private_file(&self.path(at.segment()))?;
        file.set_len(at.offset())?;
        file.sync_all()
    }

    fn keep_aside(&self, at: LogOffset, bytes: &[u8]) -> io::Result<String> {
        let name = format!("{:08}-{}-{:08x}.bin", at.segment(), at.offset(), crc32fast::hash(bytes));
        let path = self.folder.join("torn").join(name);
        private_dir(&self.folder.join("torn"))?;
        write_private(&path, bytes)?;
        Ok(path.display().to_string())
    }

    fn high_water(&self) -> io::Result<LogOffset> {
        // A mark that was never written, or is itself damaged, claims nothing.
        let mut bytes = [0; 12];
        self.high_water.read_at(&mut bytes, 0)?;
        let mark = bytes.first_chunk().filter(|mark| crc32fast::hash(*mark).to_le_bytes() == bytes[8..]);
        Ok(mark.map_or(LogOffset::default(), |mark| LogOffset(u64::from_le_bytes(*mark))))
    }

    fn set_high_water(&self, mark: LogOffset) -> io::Result<()> {
        let mark = mark.0.to_le_bytes();
        self.high_water.write_all_at(&[&mark[..], &crc32fast::hash(&mark).to_le_bytes()].concat(), 0)?;
        self.high_water.sync_data()
    }

    fn head_token(&self) -> io::Result<Vec<u8>> {
        match fs::read(self.folder.join(HEAD_TOKEN)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            read => read,
        }
    }

    fn set_head_token(&self, token: &[u8]) -> io::Result<()> {
        let file = private_file(&self.folder.join(HEAD_TOKEN))?;
        file.write_all_at(token, 0)?;
        file.set_len(token.len() as u64)
    }
}
