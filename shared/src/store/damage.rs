//! A damaged stretch of the log, and whether the node has dealt with it.

use super::{
    Mark, Store,
    log::{BATCH_HEADER_BYTES, Location},
};
use crate::refusal::Result;

/// A stretch that held batches once, and is damaged or gone.
#[derive(Clone, Debug)]
pub struct Damage {
    pub from: Mark,
    pub to: Mark,
    /// The parts of it that are no whole record.
    unreadable: Vec<(Mark, Mark)>,
}

impl Damage {
    /// `salvaged` are the records that are still whole in it, in order.
    pub(super) fn around(from: Mark, to: Mark, salvaged: impl Iterator<Item = Location>) -> Self {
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

/// The fact that says that a start has found the damage at `from`.
fn noted_name(from: Mark) -> String {
    format!("damage/{:016x}", from.0)
}

/// The fact that says where the damaged record at `at` ends, once a peer's copy has replaced it.
fn repaired_name(at: Mark) -> String {
    format!("repaired/{:016x}", at.0)
}

impl Store {
    /// Whether an earlier start has noted the damage, or it cost nothing but entries that have been repaired since.
    pub fn has_dealt_with(&self, damage: &Damage) -> Result<bool> {
        if self.get::<u64>(&noted_name(damage.from))?.is_some() {
            return Ok(true);
        }
        let mut has_repair = false;
        for &(mut at, end) in &damage.unreadable {
            // Between two records there is at most one batch's header, which holds nothing of its own.
            let mut may_be_header = true;
            while at < end {
                if let Some(record_end) = self.get::<u64>(&repaired_name(at))? {
                    (at, may_be_header, has_repair) = (Mark(record_end), true, true);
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
        self.put(noted_name(damage.from), &damage.to.0);
    }

    pub(super) fn note_repaired(&mut self, record: Location) {
        self.put(repaired_name(record.at), &record.end().0);
    }
}
