//! Stating positions to the manager, and acting on its answers.

use caseledger_shared::{
    chain::{CaseId, Now, Position, Standing},
    messages::{Statement, ToManager},
    refusal::Result,
};

use super::{LinkState, Replica, sync_state::Heard};

/// What one poll yields, so that on a slow link acts do not wait long behind it.
const POLL_MESSAGES: usize = 200;

impl Replica {
    pub(super) fn take_statements(&mut self, messages: &mut Vec<ToManager>, now: Now) -> Result<()> {
        while messages.len() < POLL_MESSAGES && self.link == LinkState::Connected {
            if let Some(case) = self.sync.next_read(now) {
                messages.push(ToManager::Read(Statement { case, position: self.tail(case)? }));
            } else if let Some(case) = self.sync.next_reject() {
                if self.ledger.forks.is_forked(case) {
                    continue;
                }
                self.counters.rejects += 1;
                messages.push(ToManager::Reject(Statement { case, position: self.tail(case)? }));
            } else {
                break;
            }
        }
        Ok(())
    }

    pub(super) fn handle_read_answer(
        &mut self,
        case: CaseId,
        verdict: Option<(Standing, Position)>,
        now: Now,
    ) -> Result<()> {
        // It answers a Read from before a repair.
        if let Some((Standing::Split, position)) = verdict
            && self.tail(case)? == Some(position)
        {
            return Ok(());
        }
        let Some(state) = self.sync.cases.get_mut(&case) else { return Ok(()) };
        let heard = match verdict {
            None => Heard::NoSuchCase,
            Some((Standing::Split, _)) => Heard::Split,
            // The manager has the case, so its seed is on the way, and the next Read will be answered after it.
            Some(_) if !state.is_seeded => return Ok(()),
            Some(_) => Heard::Held,
        };
        if state.heard.replace(heard) != Some(heard)
            && heard == Heard::NoSuchCase
            && state.is_seeded
            && self.log_limiter.take(now.uptime)
        {
            tracing::error!(%case, "the manager has no such case for this actor; this replica keeps its copy");
        }
        match verdict {
            Some((Standing::Split, _)) => self.note_conflict(case, now)?,
            // Whatever suggested a gap, the manager has nothing more.
            Some((_, position)) if self.buffer.count(case) == 0 && self.tail(case)? == Some(position) => {
                self.sync.close_gap(case)
            }
            _ => {}
        }
        match verdict {
            Some((Standing::AtTail, position)) if self.tail(case)? == Some(position) => self.sync.stop_reading(case),
            // It has come unasked, since the manager misses an acknowledgement.
            _ if self.sync.state(case).next_read.is_none() => self.sync.read_afresh(case, now),
            _ => {}
        }
        self.sync.sender.wake();
        Ok(())
    }

    /// Something contradicts this replica's chain. The manager will find its Reject either split or harmless.
    pub(super) fn note_conflict(&mut self, case: CaseId, now: Now) -> Result<()> {
        let tail = self.tail(case)?.map_or(-1, |tail| tail.index);
        self.sync.note_gap(case, tail.saturating_add(1), now);
        Ok(())
    }
}
