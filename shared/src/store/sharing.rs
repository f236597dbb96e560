//! A log that several nodes write in turns: taking in another's batches, and moving a log there.

use std::io;

use anyhow::{Context, Result, ensure};

use super::{
    Batch, Seal, Store,
    facts::to_json,
    log::{Log, RECORD_HEADER_BYTES, segment_header},
    record::Record,
    scan::{Found, Scan},
};
use crate::chain::CaseId;

const REPACKED_BYTES: usize = 1 << 20;

/// What another node's batch has changed.
#[derive(Default)]
pub struct Absorbed {
    /// Each case, with whether its state changed.
    pub cases: Vec<(CaseId, bool)>,
    /// Each fact's name, in order, with the value that it had before.
    pub facts: Vec<(String, Option<serde_json::Value>)>,
}

impl Store {
    /// The last batch that was taken or taken in.
    pub fn last_seal(&self) -> Option<Seal> {
        self.log.seal
    }

    /// Whether the log has this very batch. A log that was rolled back to before it has not, however far it has grown.
    pub fn holds_batch(&self, seal: Seal) -> io::Result<bool> {
        if seal.end() > self.written_end() {
            return Ok(false);
        }
        let mut header = seal.header;
        match self.log.disk.read(seal.at, &mut header) {
            Err(error) if matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::NotFound) => Ok(false),
            read => read.map(|()| header == seal.header),
        }
    }

    /// Takes in the next batch of a shared log. It is durable there, so the copy here is not synced.
    pub fn absorb(&mut self, batch: &Batch) -> Result<Absorbed> {
        let (seal, start, mut absorbed) = (batch.seal(), batch.start(), Absorbed::default());
        ensure!(
            self.pending_bytes() == 0 && start == self.log.next_start(),
            "the batch at {start} does not follow this node's log"
        );
        let segment_header = if start.offset() == 0 { segment_header() } else { Vec::new() };
        let body = batch.bytes().strip_prefix(&segment_header[..]).and_then(|rest| rest.strip_prefix(&seal.header));
        let records =
            body.and_then(|body| seal.locate(body)).with_context(|| format!("the shared log is damaged at {start}"))?;
        self.log.disk.write(start, batch.bytes())?;
        self.log.resume_after(seal);
        for location in records {
            let body =
                &batch.bytes()[(location.at.0 - start.0) as usize..][RECORD_HEADER_BYTES..location.bytes as usize];
            let record =
                Record::decode(body).with_context(|| format!("the record at {} is of no known kind", location.at))?;
            if let Record::Fact { name, .. } = record {
                absorbed.facts.push((name.into(), self.get(name)?));
            }
            self.appended += u64::from(matches!(record, Record::Entry(_)));
            self.replay(location, record)?;
        }
        self.touched.sort_unstable();
        self.touched.dedup();
        for id in std::mem::take(&mut self.touched) {
            absorbed.cases.push((id, self.existing(id)?.state_changed >= Some(start)));
        }
        Ok(absorbed)
    }

    /// Every record that can be read, and then these facts, as the batches of a log with no damage in it.
    pub fn repack(&self, facts: &[(String, serde_json::Value)]) -> Result<impl Iterator<Item = Result<Batch>>> {
        let (disk, segment_bytes) = (&self.log.disk, self.tuning.segment_bytes);
        let (mut scan, mut log) = (Scan::new(&**disk, Default::default())?, Log::new(disk.clone(), segment_bytes));
        let mut is_done = false;
        let mut next = move || {
            while log.pending_bytes() < REPACKED_BYTES && !is_done {
                match scan.next(segment_bytes)? {
                    Found::Batch(_) => {}
                    Found::Damage { from, to } => scan.salvage(from, to)?,
                    Found::Torn { .. } | Found::End => {
                        for (name, value) in facts {
                            log.append(&Record::Fact { name, value: &to_json(value) });
                        }
                        is_done = true;
                        break;
                    }
                }
                for (_, body) in scan.records() {
                    log.append(&Record::decode(body).context("a record is of no known kind")?);
                }
            }
            Ok(log.take().inspect(|batch| log.written(batch.clone())))
        };
        Ok(std::iter::from_fn(move || next().transpose()))
    }
}
