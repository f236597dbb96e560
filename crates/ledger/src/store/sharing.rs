//! A log that several nodes write in turns: taking in another's batches, and moving a log there.

use anyhow::{Context, Result, ensure};
use caseledger_shared::{chain::CaseId, refusal::Refusal};
use caseledger_store::{Batch, BatchHeader, Found, Log, Scan};
use serde::de::DeserializeOwned;

use super::{CaseStore, error::disk_failure, metadata::to_json, record::Record};
use crate::schema::{Key, Kind};

const REPACKED_BYTES: usize = 1 << 20;

/// What another node's batch has changed.
#[derive(Default)]
pub struct Absorbed {
    /// Each case, with whether its state changed.
    pub cases: Vec<(CaseId, bool)>,
    pub changes: Vec<Change>,
}

/// A metadata record that another node has written.
pub struct Change {
    pub kind: Kind,
    /// What follows the kind's prefix in its name.
    pub rest: String,
    /// The value before the batch.
    pub before: Option<serde_json::Value>,
}

impl CaseStore {
    /// The last batch that was taken or taken in.
    pub fn last_batch(&self) -> Option<BatchHeader> {
        self.log.last_batch
    }

    /// Whether the log has this very batch. A log that was rolled back to before it has not, however far it has grown.
    pub fn holds_batch(&self, batch: BatchHeader) -> Result<bool, Refusal> {
        Ok(batch.end() <= self.written_end() && batch.is_stored_on(&*self.log.disk).map_err(disk_failure)?)
    }

    /// The value that the changed record has now.
    pub fn get_changed<T: DeserializeOwned>(&self, change: &Change) -> Result<Option<T>, Refusal> {
        self.metadata.get(&format!("{}{}", change.kind.prefix(), change.rest))
    }

    /// Takes in the next batch of a shared log. It is durable there, so the copy here is not synced.
    pub fn absorb(&mut self, batch: &Batch) -> Result<Absorbed> {
        let (header, start, mut absorbed) = (batch.header(), batch.start(), Absorbed::default());
        ensure!(
            self.pending_bytes() == 0 && start == self.log.next_start(),
            "the batch at {start} does not follow this node's log"
        );
        let records = batch.records().with_context(|| format!("the shared log is damaged at {start}"))?;
        self.log.disk.write(start, batch.bytes())?;
        self.log.resume_after(header);
        for (location, body) in records {
            let record =
                Record::decode(body).with_context(|| format!("the record at {} is of no known kind", location.at))?;
            if let Record::Metadata { name, .. } = record
                && let Some((kind, rest)) = Kind::of(name)
            {
                absorbed.changes.push(Change { kind, rest: rest.into(), before: self.metadata.get(name)? });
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

    /// Every record that can be read, and then these metadata records, as the batches of a log with no damage in it.
    pub fn repack(&self, metadata: &[(Key<'_>, serde_json::Value)]) -> Result<impl Iterator<Item = Result<Batch>>> {
        let (disk, segment_bytes) = (&self.log.disk, self.tuning.segment_bytes);
        let (mut scan, mut log) = (Scan::new(&**disk, Default::default())?, Log::new(disk.clone(), segment_bytes));
        let mut is_done = false;
        let mut next = move || {
            while log.pending_bytes() < REPACKED_BYTES && !is_done {
                match scan.next(segment_bytes)? {
                    Found::Batch(_) => {}
                    Found::Damage { from, to } => scan.salvage(from, to)?,
                    Found::Torn { .. } | Found::End => {
                        for (key, value) in metadata {
                            log.append(|out| {
                                Record::Metadata { name: &key.to_string(), value: &to_json(value) }.encode(out)
                            });
                        }
                        is_done = true;
                        break;
                    }
                }
                for (_, body) in scan.records() {
                    Record::decode(body).context("a record is of no known kind")?;
                    log.append(|out| out.extend_from_slice(body));
                }
            }
            Ok(log.take().inspect(|batch| log.written(batch.clone())))
        };
        Ok(std::iter::from_fn(move || next().transpose()))
    }
}
