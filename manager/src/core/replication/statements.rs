//! What the manager does when a participant states its position, in a stamp, a Read or a Reject.
//!
//! | The position is | Stamp on an act | Read | Reject |
//! |---|---|---|---|
//! | the tail | record it | record it | record it |
//! | held, behind the tail | record it, replay the rest | the same | the same |
//! | not held | log ERROR, re-seed | log WARN, answer SPLIT | re-seed |
//!
//! One that is no longer active is answered as if the ledger ended at its cut-off. Anyone else gets nothing.

use caseledger_ledger::{Case, CaseView, Ledger, LinkId, Slice, unless_damaged};
use caseledger_shared::{
    case::{Participant, not_found},
    chain::{ActorId, CaseId, Now, Position, Standing},
    messages::{Reseed, Statement, ToReplica},
    refusal::{Result, quote},
    timing::RESEED_INTERVAL,
};

use super::{Replication, sending::POLL_MESSAGES};
use crate::core::write_gate::WriteGate;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Via {
    Stamp,
    Read,
    Reject,
}

/// Who has stated a position, and how.
#[derive(Clone, Copy)]
struct Source<'a> {
    via: Via,
    actor: &'a ActorId,
    link: Option<LinkId>,
}

/// A standing, and the last entry that the sender may see.
type Verdict = (Standing, Position);

impl Replication {
    /// `stamper` is the link of the node whose own position the stamp is.
    pub fn handle_stamp(
        &mut self,
        ledger: &mut Ledger,
        sender: &ActorId,
        stamper: Option<LinkId>,
        stamp: Statement,
        now: Now,
    ) -> Result<()> {
        self.judge(ledger, Source { via: Via::Stamp, actor: sender, link: stamper }, stamp, now).map(drop)
    }

    /// A Read from a caller with no link, which pulls the missing entries itself.
    pub fn read(&mut self, ledger: &mut Ledger, caller: &ActorId, statement: Statement, now: Now) -> Result<Verdict> {
        ledger.view(statement.case, caller)?;
        let source = Source { via: Via::Read, actor: caller, link: None };
        self.judge(ledger, source, statement, now)?.ok_or_else(|| not_found(statement.case))
    }

    pub fn handle_read(
        &mut self,
        ledger: &mut Ledger,
        gate: &WriteGate,
        id: LinkId,
        statement: Statement,
        now: Now,
    ) -> Result<()> {
        let case = statement.case;
        let verdict = self.judge_or_defer(ledger, gate, Via::Read, id, statement, now)?;
        let link = self.links.link(id)?;
        let has_cut_off =
            |case: &Case| case.state.participant(&link.grant.actor).is_some_and(Participant::knows_of_case);
        let is_paused =
            verdict.is_none() && (!gate.is_open(ledger) || ledger.store.case(case)?.is_some_and(has_cut_off));
        link.send(if is_paused { ToReplica::Paused(case) } else { ToReplica::ReadAnswer { case, verdict } });
        if link.count_opening_read(now.uptime)
            && link.testimony.rests_on_positions()
            && gate.witnesses.is_awaited(&link.grant.actor)
            && let Some(is_held) = gate.holds_stated(ledger, statement)?
        {
            link.testimony.note_position(is_held);
        }
        Ok(())
    }

    pub fn handle_reject(
        &mut self,
        ledger: &mut Ledger,
        gate: &WriteGate,
        id: LinkId,
        statement: Statement,
        now: Now,
    ) -> Result<()> {
        self.counters.rejects += 1;
        self.judge_or_defer(ledger, gate, Via::Reject, id, statement, now).map(drop)
    }

    /// Answers the next of the statements that had to wait.
    pub(super) fn answer_deferred(
        &mut self,
        ledger: &mut Ledger,
        gate: &WriteGate,
        id: LinkId,
        slice: Slice,
        now: Now,
    ) -> Result<()> {
        while self.links.link(id)?.outbox.len() < POLL_MESSAGES && slice.has_room(&ledger.store) {
            let Some(statement) = self.links.link(id)?.deferred.next_due() else { break };
            let verdict = self.judge_or_defer(ledger, gate, Via::Read, id, statement, now)?;
            if verdict.is_some() {
                self.links.link(id)?.send(ToReplica::ReadAnswer { case: statement.case, verdict });
            }
        }
        Ok(())
    }

    /// There is no verdict while the case has no permit, or is damaged at that position.
    fn judge_or_defer(
        &mut self,
        ledger: &mut Ledger,
        gate: &WriteGate,
        via: Via,
        id: LinkId,
        statement: Statement,
        now: Now,
    ) -> Result<Option<Verdict>> {
        if gate.permit(ledger, statement.case, now)?.is_none() {
            // A recovery ends with new links. And a replica must not fill memory with cases that do not exist.
            if gate.recovery().is_none() && ledger.store.case(statement.case)?.is_some() {
                self.links.defer(id, statement)?;
            }
            // The catch-up cannot wait for it.
            let link = self.links.link(id)?;
            if link.cursor(statement.case).is_some() {
                link.update(statement.case, |cursor| cursor.catch_up_through = None);
            }
            return Ok(None);
        }
        let link = self.links.link(id)?;
        link.deferred.forget(statement.case);
        let actor = &link.grant.actor.clone();
        Ok(unless_damaged(self.judge(ledger, Source { via, actor, link: Some(id) }, statement, now))?.flatten())
    }

    pub fn handle_fault(&mut self, actor: &ActorId, case: CaseId, detail: &str, now: Now) {
        self.counters.faults += 1;
        if self.log_limiter.take(now.uptime) {
            tracing::warn!(%actor, %case, "a replica reports a fault: {}", quote(detail));
        }
    }

    fn judge(
        &mut self,
        ledger: &mut Ledger,
        source: Source<'_>,
        statement: Statement,
        now: Now,
    ) -> Result<Option<Verdict>> {
        let Statement { case, position } = statement;
        let now = Now { wall: ledger.belief().time(now), ..now };
        if let Some(id) = source.link
            && self.links.link(id)?.cursor(case).is_none()
            && let Some(case) = ledger.store.case(case)?
        {
            self.links.follow(case, id, false);
        }
        let Some(mut view) = ledger.try_view(case, source.actor)? else { return Ok(None) };
        let cut_off = view.cut_off();
        let standing = position.map_or(Ok(Standing::Lag), |position| view.standing(position, cut_off))?;
        match position {
            Some(split) if standing == Standing::Split => self.answer_split(&mut view, source, case, split, now)?,
            _ => self.record_and_replay(&mut view, source, statement, now)?,
        }
        Ok(Some((standing, cut_off)))
    }

    fn record_and_replay(
        &mut self,
        view: &mut CaseView<'_>,
        source: Source<'_>,
        statement: Statement,
        now: Now,
    ) -> Result<()> {
        let Statement { case, position } = statement;
        let acknowledged = match position {
            Some(position) => position,
            None => view.seed()?.genesis(),
        };
        let Some(id) = source.link else {
            self.peers.record((case, source.actor.clone(), None), acknowledged, false, now);
            return Ok(());
        };
        let link = self.links.link(id)?;
        let (reach, is_backed_up) = (position.map(|position| position.index), link.is_backed_up(now.uptime));
        let (had_heard, is_replay) = link.update(case, |cursor| {
            (cursor.has_heard(), cursor.note_stated(reach, source.via == Via::Reject, is_backed_up, now.uptime))
        });
        link.note_acknowledged();
        // A node that has lost or repaired its copy says so first on its new link, or first after the re-seed.
        self.peers.record((case, source.actor.clone(), Some(link.node)), acknowledged, !had_heard, now);
        self.counters.replays += u64::from(is_replay);
        // A replica asks about a case that it lacks when a caller wants to act in it.
        if position.is_none() {
            link.enqueue_awaited(case)
        } else {
            link.enqueue(case)
        }
        // The seed goes ahead of the answer, so that a replica which asked about a case can stamp its act.
        if let Some(seed) = self.take_seed(view, (case, id), now)? {
            self.links.link(id)?.send(seed);
        }
        Ok(())
    }

    fn answer_split(
        &mut self,
        view: &mut CaseView<'_>,
        source: Source<'_>,
        case: CaseId,
        split: Position,
        now: Now,
    ) -> Result<()> {
        let Source { via, actor, link } = source;
        if via != Via::Reject && self.log_limiter.take(now.uptime) {
            match via {
                Via::Stamp => {
                    tracing::error!(%actor, %case, "an act is stamped at {split}, which the ledger does not hold")
                }
                _ => tracing::warn!(%actor, %case, "a Read states {split}, which the ledger does not hold"),
            }
        }
        let Some(id) = link else { return Ok(()) };
        let link = self.links.link(id)?;
        let is_reseeding = link.update(case, |cursor| {
            cursor.is_parked |= cursor.sent.is_none();
            cursor.is_reseeding()
        });
        let key = (case, actor.clone(), link.node);
        if via == Via::Read
            || is_reseeding
            || self.links.reseeds.get(&key).is_some_and(|allowed_at| now.uptime < *allowed_at)
        {
            return Ok(());
        }
        self.links.reseeds.insert(key, now.uptime + RESEED_INTERVAL);
        self.counters.reseeds += 1;
        let link = self.links.link(id)?;
        link.update(case, |cursor| cursor.reseed(view.cut_off().index, now.uptime));
        link.send(ToReplica::Reseed(Reseed { seed: view.seed()?, position: view.cut_off(), provoked_by: split }));
        link.enqueue(case);
        Ok(())
    }
}
