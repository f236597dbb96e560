//! Files that a person names, or pipes in.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use caseledger_client::files::as_text;
use caseledger_proto::MESSAGE_BYTES_MAX;
use caseledger_shared::json::Canonical;

use crate::output::progress;

/// Indentation can make a JSON file many times as long as the act that it becomes.
const TEXT_BYTES_MAX: usize = 64 << 20;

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

fn read_up_to(path: &Path, bytes_max: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    open_bytes(path)?
        .take(bytes_max as u64 + 1)
        .read_to_end(&mut bytes)
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        bytes.len() <= bytes_max,
        "{} is over the limit of {} MiB, and one act holds at most 3 MiB",
        path.display(),
        bytes_max >> 20
    );
    Ok(bytes)
}

pub fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    read_up_to(path, MESSAGE_BYTES_MAX)
}

/// Every line of it ends in LF, however it was saved.
pub fn read_text(path: &Path) -> Result<String> {
    let not_text = || format!("cannot read {}; save it as UTF-8", path.display());
    let text = io::read_to_string(as_text(&read_up_to(path, TEXT_BYTES_MAX)?[..])).with_context(not_text)?;
    // UTF-16 with no byte-order mark is valid UTF-8 too.
    ensure!(!text.contains('\0'), "{}, since it holds zero bytes", not_text());
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

pub fn read_json(path: &Path) -> Result<Canonical> {
    Canonical::parse(&read_text(path)?).with_context(|| path.display().to_string())
}
