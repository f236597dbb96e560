//! Reading entries from the log with no lock held.

use caseledger_shared::{
    chain::{CaseId, Entry},
    refusal,
    refusal::{Refusal, Result},
};
use caseledger_store::{Disk, Location, LogOffset, read_stored, split_record};

use super::{error::disk_failure, record::Record};

/// Reading this much that is not wanted costs less than another system call.
const READ_GAP_BYTES_MAX: u64 = 4096;

/// Where some consecutive entries lie. They can be read with no lock once they are durable. A caller's plan comes
/// from its [`crate::CaseView`].
#[derive(Clone, Debug)]
pub struct ReadPlan {
    pub case: CaseId,
    /// The index of the entry before the first.
    pub after: i32,
    pub(super) locations: Vec<Location>,
}

impl ReadPlan {
    /// The index of the last entry.
    pub fn through(&self) -> i32 {
        self.after + self.locations.len() as i32
    }

    pub fn is_empty(&self) -> bool {
        self.locations.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.locations.iter().map(|location| location.bytes as usize).sum()
    }

    /// About what the entries take in a message, which spells their hashes and ids out.
    pub fn wire_bytes(&self) -> usize {
        self.bytes() + 160 * self.locations.len()
    }

    /// The entries, one at a time, so that each is used while the processor's cache still holds it.
    pub fn read(self, disk: &dyn Disk) -> impl Iterator<Item = Result<Entry>> {
        let (mut span_at, mut span, mut span_last) = (LogOffset::default(), Vec::new(), None);
        (0..self.locations.len()).map(move |place| {
            let (location, index) = (self.locations[place], self.after + 1 + place as i32);
            if span_last < Some(place) {
                let is_near = |[a, b]: &&[Location; 2]| {
                    b.at.0.checked_sub(a.end().0).is_some_and(|gap| gap <= READ_GAP_BYTES_MAX)
                };
                let last = place + self.locations[place..].array_windows().take_while(is_near).count();
                span.resize((self.locations[last].end().0 - location.at.0) as usize, 0);
                read_stored(disk, location.at, &mut span).map_err(|error| unread(error, self.case, index, location))?;
                (span_at, span_last) = (location.at, Some(last));
            }
            decode_entry(&span[(location.at.0 - span_at.0) as usize..], self.case, index, location)
        })
    }
}

fn damaged(case: CaseId, index: i32, location: Location) -> Refusal {
    refusal!(Damaged, "entry {index} of {case} is damaged at {}", location.at)
}

pub(super) fn unread(error: caseledger_store::Error, case: CaseId, index: i32, location: Location) -> Refusal {
    match error {
        caseledger_store::Error::Missing(_) => damaged(case, index, location),
        failure => disk_failure(failure),
    }
}

pub(super) fn decode_entry(mut bytes: &[u8], case: CaseId, index: i32, location: Location) -> Result<Entry> {
    let entry = match split_record(&mut bytes).and_then(|(_, body)| Record::decode(body)) {
        Some(Record::Entry(stored) | Record::Repair(stored))
            if (stored.case, stored.position.index) == (case, index) =>
        {
            stored.to_entry().ok()
        }
        _ => None,
    };
    entry.ok_or_else(|| damaged(case, index, location))
}
