//! Counting the work that is done on a store, so that a long job can stop and let other callers in.
//!
//! A unit is about a microsecond. Work is counted and not timed, so a test or a simulation can repeat it.

use super::CaseStore;

/// What one step does of a long job.
pub(super) const SLICE: u64 = 1000;
pub(super) const APPEND: u64 = 3;
pub(super) const LOOK_UP: u64 = 3;
/// And one look-up for each row.
pub(super) const SCAN: u64 = 10;
pub(crate) const SIGNATURE: u64 = 25;

/// For reading this many bytes from the disk, and decoding them.
pub(super) fn reading(bytes: usize) -> u64 {
    10 + bytes as u64 / 150
}

/// As much work as one step may do while it holds the core's lock.
///
/// A hash table grows all at once, which no slice can divide. So what has a row for every case is kept in a B-tree.
#[derive(Clone, Copy)]
pub struct Slice {
    end: u64,
}

impl Slice {
    /// Whether there is work left for one more item. Asking takes a unit, so every loop comes to an end.
    pub fn has_room(self, store: &CaseStore) -> bool {
        store.count_work(1);
        store.work() < self.end
    }
}

impl CaseStore {
    pub fn begin_slice(&self) -> Slice {
        Slice { end: self.work() + self.tuning.slice_work }
    }

    /// All that has been done since the store was opened.
    pub fn work(&self) -> u64 {
        self.work.get()
    }

    pub fn count_work(&self, units: u64) {
        self.work.set(self.work() + units);
    }
}
