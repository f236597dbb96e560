//! A damaged stretch of the log, and whether the node has dealt with it.

use caseledger_shared::refusal::Result;
use caseledger_store::{BATCH_HEADER_BYTES, Location, LogOffset};

use super::CaseStore;
use crate::schema::{Key, Kind, Prefix};

/// A stretch that held batches once, and is damaged or gone.
#[derive(Clone, Debug)]
pub struct Damage {
    pub from: LogOffset,
    pub to: LogOffset,
    /// The parts of it that are no whole record.
    unreadable: Vec<(LogOffset, LogOffset)>,
    /// Where each record starts that is still whole.
    salvaged: Vec<LogOffset>,
}

impl Damage {
    /// `salvaged` are the records that are still whole in it, in order.
    pub(super) fn around(from: LogOffset, to: LogOffset, salvaged: impl Iterator<Item = Location>) -> Self {
        let (mut unreadable, mut at) = (Vec::new(), from);
        let mut starts = Vec::new();
        for record in salvaged {
            starts.push(record.at);
            unreadable.push((at, record.at));
            at = record.end();
        }
        unreadable.push((at, to));
        unreadable.retain(|(from, to)| from < to);
        Self { from, to, unreadable, salvaged: starts }
    }
}

impl CaseStore {
    /// Whether an earlier start has noted all of the damage, or it cost nothing but entries that have been repaired
    /// since.
    pub fn has_dealt_with(&self, damage: &Damage) -> Result<bool> {
        if let Some(noted_end) = self.get(Key::Damage(damage.from))?.map(LogOffset) {
            // Damage at the log's end seems to grow once the log has gone on in a new segment.
            let has_grown = damage.to > noted_end && damage.to.segment() == noted_end.segment();
            let usable = self.usable_records(damage, noted_end)?;
            let has_lost_more = self.get::<usize>(Key::Salvaged(damage.from))?.is_some_and(|noted| usable < noted);
            return Ok(!has_grown && !has_lost_more);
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

    /// How many records of the stretch, up to `end`, are whole or have been repaired.
    fn usable_records(&self, damage: &Damage, end: LogOffset) -> Result<usize> {
        let repaired_ends = self.scan_all::<LogOffset>(&Prefix::all(Kind::Repaired))?;
        let repaired = repaired_ends.iter().filter(|(_, record_end)| damage.from < *record_end && *record_end <= end);
        Ok(repaired.count() + damage.salvaged.partition_point(|start| *start < end))
    }

    /// Has later starts pass over the damage, for as long as it gets no worse.
    pub fn note_damage_found(&mut self, damage: &Damage) -> Result<()> {
        self.put(Key::Salvaged(damage.from), &self.usable_records(damage, damage.to)?);
        self.put(Key::Damage(damage.from), &damage.to.0);
        Ok(())
    }

    pub(super) fn note_repaired(&mut self, record: Location) {
        self.put(Key::Repaired(record.at), &record.end().0);
    }
}
