//! Files that a person names, or pipes in.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use caseledger_shared::serve::{MESSAGE_BYTES_MAX, identity_files::as_text};

use crate::output::progress;

fn open_bytes(path: &Path) -> Result<Box<dyn Read>> {
    if path == Path::new("-") {
        return Ok(Box::new(io::stdin()));
    }
    let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(Box::new(progress(file.metadata()?.len(), "{bytes}/{total_bytes}").wrap_read(file)))
}

/// The file's text, or standard input's for `-`. A long read shows its progress.
pub fn open(path: &Path) -> Result<impl BufRead> {
    Ok(BufReader::with_capacity(1 << 18, as_text(open_bytes(path)?)))
}

pub fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    open_bytes(path)?
        .take(MESSAGE_BYTES_MAX as u64 + 1)
        .read_to_end(&mut bytes)
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(bytes.len() <= MESSAGE_BYTES_MAX, "{} is over 8 MiB, and one act holds at most 3 MiB", path.display());
    Ok(bytes)
}

pub fn read_text(path: &Path) -> Result<String> {
    let text = io::read_to_string(as_text(&read_bytes(path)?[..]))
        .with_context(|| format!("cannot read {}; save it as UTF-8", path.display()))?;
    Ok(text.replace("\r\n", "\n"))
}
