//! What the manager does when a participant states its position, in a stamp, a Read or a Reject.
//!
//! | The position is | Stamp on an act | Read | Reject |
//! |---|---|---|---|
//! | the tail | record it | record it | record it |
//! | held, behind the tail | record it, replay the rest | the same | the same |
//! | not held | log ERROR, re-seed | log WARN, answer SPLIT | re-seed |
//!
//! One that is no longer active is answered as if the ledger ended at its cut-off. Anyone else gets nothing.

use std::time::Duration;

use caseledger_shared::{
    case::{Participant, not_found},
    chain::{ActorId, CaseId, Now, Position, Standing},
    core::LinkId,
    protocol::{Reseed, Statement, ToReplica},
    refusal::{Reason, Result, quote},
    store::{Case, Plan},
};

use super::{Manager, cursor::NOTHING};

const RESEED_INTERVAL: Duration = Duration::from_secs(30);

/// Since the start. On healthy links they all stay at zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub rejects: u64,
    pub replays: u64,
    pub reseeds: u64,
    pub faults: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Via {
    Stamp,
    Read,
    Reject,
}

/// A standing, and the last entry that the sender may see.
type Verdict = (Standing, Position);

impl Manager {
    pub fn counters(&self) -> Counters {
        self.counters
    }

    pub fn link_count(&self) -> usize {
        self.links.count()
    }

    /// `stamper` is the link of the node whose own position the stamp is.
    pub(super) fn handle_stamp(
        &mut self,
        case: CaseId,
        sender: &ActorId,
        stamper: Option<LinkId>,
        stamp: Position,
        now: Now,
    ) -> Result<()> {
        self.judge(Via::Stamp, sender, stamper, Statement { case, position: Some(stamp) }, now).map(drop)
    }

    /// A Read from a caller with no link, which pulls the missing entries itself.
    pub fn read(&mut self, caller: &ActorId, statement: Statement, now: Now) -> Result<Verdict> {
        self.base.store.visible(statement.case, caller)?;
        self.judge(Via::Read, caller, None, statement, now)?.ok_or_else(|| not_found(statement.case))
    }

    /// Returns the answer.
    pub(super) fn handle_read(
        &mut self,
        link: LinkId,
        actor: &ActorId,
        statement: Statement,
        now: Now,
    ) -> Result<ToReplica<Plan>> {
        let (case, verdict) = (statement.case, self.judge_on_link(Via::Read, link, actor, statement, now)?);
        let is_active = |case: &Case| case.state.participant(actor).is_some_and(Participant::is_active);
        if verdict.is_none() && (!self.is_gate_open() || self.base.store.case(case)?.is_some_and(is_active)) {
            return Ok(ToReplica::Paused(case));
        }
        Ok(ToReplica::ReadAnswer { case, verdict })
    }

    pub(super) fn handle_reject(
        &mut self,
        link: LinkId,
        actor: &ActorId,
        statement: Statement,
        now: Now,
    ) -> Result<()> {
        self.counters.rejects += 1;
        self.judge_on_link(Via::Reject, link, actor, statement, now).map(drop)
    }

    /// The answer to a statement that had to wait, if the case has resumed and the actor may see it. It appends nothing.
    pub(super) fn answer_deferred(
        &mut self,
        link: LinkId,
        actor: &ActorId,
        statement: Statement,
        now: Now,
    ) -> Result<Option<ToReplica<Plan>>> {
        let verdict = self.judge_or_defer(Via::Read, link, actor, statement, now)?;
        Ok(verdict.map(|_| ToReplica::ReadAnswer { case: statement.case, verdict }))
    }

    fn judge_on_link(
        &mut self,
        via: Via,
        link: LinkId,
        actor: &ActorId,
        statement: Statement,
        now: Now,
    ) -> Result<Option<Verdict>> {
        statement.position.map(|position| self.note_claim(link, actor, statement.case, position)).transpose()?;
        self.judge_or_defer(via, link, actor, statement, now)
    }

    /// There is no verdict while the case has no permit, or is damaged at that position.
    fn judge_or_defer(
        &mut self,
        via: Via,
        link: LinkId,
        actor: &ActorId,
        statement: Statement,
        now: Now,
    ) -> Result<Option<Verdict>> {
        if self.permit(statement.case, now)?.is_none() {
            // A recovery ends with new links. And a replica must not fill memory with cases that do not exist.
            if self.recovery.reason.is_none() && self.base.store.case(statement.case)?.is_some() {
                self.links.link(link)?.deferred.keep(statement);
            }
            return Ok(None);
        }
        self.links.link(link)?.deferred.forget(statement.case);
        self.judge(via, actor, Some(link), statement, now)
            .or_else(|refusal| if refusal.reason == Reason::Damaged { Ok(None) } else { Err(refusal) })
    }

    pub(super) fn handle_fault(&mut self, actor: &ActorId, case: CaseId, detail: &str, now: Now) -> Result<()> {
        self.counters.faults += 1;
        if self.log_allowance.take(now.uptime) {
            tracing::warn!(%actor, %case, "a replica reports a fault: {}", quote(detail));
        }
        Ok(())
    }

    fn judge(
        &mut self,
        via: Via,
        actor: &ActorId,
        link: Option<LinkId>,
        statement: Statement,
        now: Now,
    ) -> Result<Option<Verdict>> {
        let Statement { case, position } = statement;
        let Some(horizon) = self.base.store.case(case)?.and_then(|case| case.horizon(actor)) else { return Ok(None) };
        let standing =
            position.map_or(Ok(Standing::Lag), |position| self.base.store.standing(case, position, horizon))?;
        match position.filter(|_| standing == Standing::Split) {
            Some(split) => self.answer_split(via, actor, link, (case, split), horizon, now)?,
            None => self.record_and_replay(via, actor, link, statement, now)?,
        }
        Ok(Some((standing, horizon)))
    }

    fn record_and_replay(
        &mut self,
        via: Via,
        actor: &ActorId,
        link: Option<LinkId>,
        statement: Statement,
        now: Now,
    ) -> Result<()> {
        let (Statement { case, position }, now) = (statement, Now { wall: self.base.belief().time(now), ..now });
        let acknowledged = match position {
            Some(position) => position,
            None => self.base.store.visible(case, actor)?.0.state.seed.genesis(),
        };
        let Some(id) = link else {
            self.peers.record((case, actor.clone(), None), acknowledged, false, now);
            return Ok(());
        };
        let (link, cursor) = self.links.cursor(case, id)?;
        // A node that has lost or repaired its copy says so first on its new link, or first after the re-seed.
        self.peers.record((case, actor.clone(), Some(link.node)), acknowledged, !cursor.has_heard(), now);
        let index = position.map_or(NOTHING, |position| position.index);
        let is_replay = cursor.note_stated(index, via == Via::Reject, now.uptime < link.backed_up_until, now.uptime);
        self.counters.replays += u64::from(is_replay);
        link.enqueue(case, cursor);
        // The seed goes ahead of the answer, so that a replica which asked about a case can stamp its act.
        if let Some(seed) = self.take_seed(id, case, now)? {
            self.links.cursor(case, id)?.0.send(seed);
        }
        Ok(())
    }

    fn answer_split(
        &mut self,
        via: Via,
        actor: &ActorId,
        link: Option<LinkId>,
        (case, split): (CaseId, Position),
        horizon: Position,
        now: Now,
    ) -> Result<()> {
        if via != Via::Reject && self.log_allowance.take(now.uptime) {
            match via {
                Via::Stamp => {
                    tracing::error!(%actor, %case, "an act is stamped at {split}, which the ledger does not hold")
                }
                _ => tracing::warn!(%actor, %case, "a Read states {split}, which the ledger does not hold"),
            }
        }
        let Some(id) = link else { return Ok(()) };
        let (link, cursor) = self.links.cursor(case, id)?;
        cursor.is_parked |= cursor.sent == NOTHING;
        let (key, is_under_way) = ((case, actor.clone(), link.node), cursor.sent < cursor.reseed_through);
        if via == Via::Read
            || is_under_way
            || self.links.reseeds.get(&key).is_some_and(|allowed_at| now.uptime < *allowed_at)
        {
            return Ok(());
        }
        self.links.reseeds.insert(key, now.uptime + RESEED_INTERVAL);
        self.counters.reseeds += 1;
        let seed = self.base.store.visible(case, actor)?.0.state.seed.clone();
        let (link, cursor) = self.links.cursor(case, id)?;
        cursor.reseed(horizon.index, now.uptime);
        link.send(ToReplica::Reseed(Reseed { seed, position: horizon, provoked_by: split }));
        link.enqueue(case, cursor);
        Ok(())
    }
}
