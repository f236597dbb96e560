//! Repairing a split: finding the last entry that both chains share, and setting this replica's later ones aside.

use caseledger_shared::{
    chain::{Entry, Now, Position, Seed},
    messages::Reseed,
    refusal::Result,
};

use super::{Replica, sync_state::Heard};

impl Replica {
    pub(super) fn handle_reseed(&mut self, Reseed { seed, position, provoked_by }: Reseed, now: Now) -> Result<()> {
        let id = seed.case;
        let Some(is_same_seed) = self
            .ledger
            .store
            .case(id)?
            .filter(|case| case.highest_missing().is_none())
            .map(|case| case.state.seed == seed)
        else {
            return Ok(());
        };
        // It answers something that this replica no longer claims.
        if !self.ledger.store.holds(id, provoked_by)? {
            return Ok(());
        }
        if !is_same_seed {
            return self.rewind(seed.genesis(), seed, now);
        }
        if !self.ledger.store.holds(id, position)? {
            // The chains part somewhere before. The first canonical entry that is not stored will show where.
            let state = self.sync.state(id);
            (state.repair, state.heard) = (Some(Box::new(provoked_by)), Some(Heard::Split));
        } else if position.index < provoked_by.index {
            self.rewind(position, seed, now)?;
        }
        Ok(())
    }

    /// If a repair is under way and `entry` is where the chains part, makes the tail its predecessor.
    pub(super) fn rewind_for(&mut self, entry: &Entry, now: Now) -> Result<bool> {
        let Some(split) = self.sync.cases.get(&entry.case).and_then(|state| state.repair.as_deref().copied()) else {
            return Ok(false);
        };
        if entry.index > split.index || !self.ledger.store.holds(entry.case, entry.predecessor())? {
            return Ok(false);
        }
        let Some(seed) = self.ledger.store.case(entry.case)?.map(|case| case.state.seed.clone()) else {
            return Ok(false);
        };
        self.set_aside_after(entry.predecessor(), seed, now)
    }

    fn rewind(&mut self, shared: Position, seed: Seed, now: Now) -> Result<()> {
        let case = seed.case;
        if self.set_aside_after(shared, seed, now)? {
            self.drain(case, shared, now)?;
        }
        Ok(())
    }

    fn set_aside_after(&mut self, shared: Position, seed: Seed, now: Now) -> Result<bool> {
        let case = seed.case;
        let count = self.tail(case)?.map_or(0, |tail| i64::from(tail.index) - i64::from(shared.index));
        if !self.ledger.rewind(seed, shared)? {
            if self.log_limiter.take(now.uptime) {
                tracing::error!(%case, "the manager no longer holds entries that it has signed; this replica keeps them");
            }
            let state = self.sync.state(case);
            (state.repair, state.heard) = (None, Some(Heard::Split));
            return Ok(false);
        }
        tracing::warn!(%case, "repaired a split: set aside {count} entries after entry {}", shared.index);
        self.counters.repairs += 1;
        if self.buffer.count(case) == 0 {
            self.sync.close_gap(case);
        }
        let state = self.sync.state(case);
        (state.repair, state.stuck, state.heard) = (None, None, Some(Heard::Held));
        Ok(true)
    }
}
