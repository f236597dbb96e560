//! The one buffer for entries that cannot be used yet, and the one drain that empties it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{
    entry::{Entry, Position},
    ids::{CaseId, Hash, Hex},
};
use crate::refusal::Result;

/// How long an entry waits. What has gone unused this long is more likely false than early.
const HOLD_MAX: Duration = Duration::from_secs(600);

/// What an entry costs beyond its text, in this buffer and in whatever tracks its case.
const OVERHEAD_BYTES: usize = 2048;

/// What the buffer holds: an entry, with whatever its receiver has worked out about it.
pub trait Buffered {
    fn entry(&self) -> &Entry;
}

#[derive(Clone, Copy, Debug)]
pub struct BufferLimits {
    pub case_entries: usize,
    pub case_bytes: usize,
    /// Keeps any number of cases that are never seeded from growing the buffer.
    pub total_bytes: usize,
}

impl Default for BufferLimits {
    fn default() -> Self {
        Self { case_entries: 4096, case_bytes: 16 << 20, total_bytes: 64 << 20 }
    }
}

/// Entries waiting for their predecessor or their seed. Safe to lose: a replay brings them back.
///
/// - An entry is keyed by its predecessor and then by its own hash, so a false one never displaces a true one.
/// - After a drain, no entry of that case is at or below the next index.
pub struct GapBuffer<T> {
    limits: BufferLimits,
    cases: BTreeMap<CaseId, Waiting<T>>,
    /// The last case here is the first to lose an entry.
    eviction_order: BTreeSet<(Rank, CaseId)>,
    bytes: usize,
}

/// Whether the case is unseeded, and how far ahead its farthest entry is.
type Rank = (bool, i64);

struct Waiting<T> {
    entries: BTreeMap<(Position, Hash), (Box<T>, Duration)>,
    tail_index: Option<i32>,
    bytes: usize,
}

impl<T: Buffered> Waiting<T> {
    fn rank(&self) -> Option<Rank> {
        let ((farthest, _), _) = self.entries.last_key_value()?;
        Some((self.tail_index.is_none(), i64::from(farthest.index) - i64::from(self.tail_index.unwrap_or(-1))))
    }

    fn remove(&mut self, key: (Position, Hash)) -> Option<T> {
        let (item, _) = self.entries.remove(&key)?;
        self.bytes -= cost(item.entry());
        Some(*item)
    }

    fn drop_farthest(&mut self) -> Option<T> {
        self.remove(*self.entries.last_key_value()?.0)
    }

    fn successors(&self, of: Position) -> impl Iterator<Item = (Position, Hash)> {
        self.entries.range((of, Hex([0; 32]))..=(of, Hex([0xff; 32]))).map(|(key, _)| *key)
    }

    /// Among rivals, one that a buffered entry builds on is the likelier to be true.
    fn take_successor(&mut self, tail: Position) -> Option<T> {
        let is_built_on = |hash| self.successors(Position { index: tail.index + 1, hash }).next().is_some();
        self.remove(self.successors(tail).max_by_key(|(_, hash)| is_built_on(*hash))?)
    }
}

fn cost(entry: &Entry) -> usize {
    entry.text_bytes() + OVERHEAD_BYTES
}

impl<T: Buffered> GapBuffer<T> {
    pub fn new(limits: BufferLimits) -> Self {
        Self { limits, cases: BTreeMap::new(), eviction_order: BTreeSet::new(), bytes: 0 }
    }

    /// Holds `item`, for a case whose tail is at `tail_index` or that has no seed. Returns what had to make room,
    /// which may be the item itself.
    #[must_use]
    pub fn insert(&mut self, item: T, tail_index: Option<i32>, now: Duration) -> Vec<T> {
        let (limits, entry) = (self.limits, item.entry());
        let (case, key, bytes) = (entry.case, (entry.predecessor(), entry.position().hash), cost(entry));
        let mut dropped = Vec::new();
        self.edit(case, |waiting| {
            waiting.tail_index = tail_index;
            if waiting.entries.insert(key, (Box::new(item), now)).is_none() {
                waiting.bytes += bytes;
            }
            while waiting.entries.len() > limits.case_entries || waiting.bytes > limits.case_bytes {
                dropped.extend(waiting.drop_farthest());
            }
        });
        while self.bytes > limits.total_bytes
            && let Some(&(_, case)) = self.eviction_order.last()
        {
            dropped.extend(self.edit(case, Waiting::drop_farthest));
        }
        dropped
    }

    /// Offers `commit` each buffered entry that extends the tail, for as long as there is one. `commit` says whether it
    /// stored the entry. Run it after each commit, and when a seed arrives: the genesis hash is a tail like any other.
    pub fn drain<E>(
        &mut self,
        case: CaseId,
        mut tail: Position,
        mut commit: impl FnMut(T) -> Result<bool, E>,
    ) -> Result<(), E> {
        if !self.cases.contains_key(&case) {
            return Ok(());
        }
        self.edit(case, |waiting| {
            while let Some(item) = waiting.take_successor(tail) {
                let position = item.entry().position();
                if commit(item)? {
                    tail = position;
                }
            }
            while let Some((&key, _)) = waiting.entries.first_key_value()
                && key.0.index <= tail.index
            {
                waiting.remove(key);
            }
            waiting.tail_index = Some(tail.index);
            Ok(())
        })
    }

    /// Drops the case's entries that have waited too long.
    pub fn expire(&mut self, case: CaseId, now: Duration) {
        self.edit(case, |waiting| {
            let stale = waiting.entries.iter().filter(|(_, (_, since))| now >= *since + HOLD_MAX);
            for key in stale.map(|(key, _)| *key).collect::<Vec<_>>() {
                waiting.remove(key);
            }
        });
    }

    /// The case's buffered entries, nearest first.
    pub fn buffered(&self, case: CaseId) -> impl Iterator<Item = &T> {
        self.cases.get(&case).into_iter().flat_map(|waiting| waiting.entries.values().map(|(item, _)| &**item))
    }

    pub fn count(&self, case: CaseId) -> usize {
        self.cases.get(&case).map_or(0, |waiting| waiting.entries.len())
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Changes one case, and keeps the totals and the eviction order true.
    fn edit<R>(&mut self, case: CaseId, change: impl FnOnce(&mut Waiting<T>) -> R) -> R {
        let waiting =
            self.cases.entry(case).or_insert_with(|| Waiting { entries: BTreeMap::new(), tail_index: None, bytes: 0 });
        if let Some(rank) = waiting.rank() {
            self.eviction_order.remove(&(rank, case));
        }
        self.bytes -= waiting.bytes;
        let result = change(waiting);
        self.bytes += waiting.bytes;
        match waiting.rank() {
            Some(rank) => _ = self.eviction_order.insert((rank, case)),
            None => _ = self.cases.remove(&case),
        }
        result
    }
}
