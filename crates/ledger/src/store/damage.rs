//! A damaged stretch of the log, and whether the node has dealt with it.

use caseledger_shared::refusal::Result;
use caseledger_store::{BATCH_HEADER_BYTES, Location, LogOffset};

use super::CaseStore;
use crate::schema::Key;

/// A stretch that held batches once, and is damaged or gone.
#[derive(Clone, Debug)]
pub struct Damage {
    pub from: LogOffset,
    pub to: LogOffset,
    /// The parts of it that are no whole record.
    unreadable: Vec<(LogOffset, LogOffset)>,
}

impl Damage {
    /// `salvaged` are the records that are still whole in it, in order.
    pub(super) fn around(from: LogOffset, to: LogOffset, salvaged: impl Iterator<Item = Location>) -> Self {
        let (mut unreadable, mut at) = (Vec::new(), from);
        for record in salvaged {
            unreadable.push((at, record.at));
            at = record.end();
        }
        unreadable.push((at, to));
        unreadable.retain(|(from, to)| from < to);
        Self { from, to, unreadable }
    }
}

impl CaseStore {
    /// Whether an earlier start has noted the damage, or it cost nothing but entries that have been repaired since.
    pub fn has_dealt_with(&self, damage: &Damage) -> Result<bool> {
        if self.get::<u64>(Key::Damage(damage.from))?.is_some() {
            return Ok(true);
        }
        let mut has_repair = false;
        for &(mut at, end) in &damage.unreadable {
            // Between two records there is at most one batch's header, which holds nothing of its own.
            let mut may_be_header = true;
            while at < end {
                if let Some(record_end) = self.get::<u64>(Key::Repaired(at))? {
                    (at, may_be_header, has_repair) = (LogOffset(record_end), true, true);
                } else if std::mem::take(&mut may_be_header) {
                    at = at + BATCH_HEADER_BYTES;
                } else {
                    return Ok(false);
                }
            }
            if at != end {
                return Ok(false);
            }
        }
        Ok(has_repair)
    }

    /// Has later starts pass over the damage.
    pub fn note_damage_found(&mut self, damage: &Damage) {
        self.put(Key::Damage(damage.from), &damage.to.0);
    }

    pub(super) fn note_repaired(&mut self, record: Location) {
        self.put(Key::Repaired(record.at), &record.end().0);
    }
}
