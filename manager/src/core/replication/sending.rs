//! What to send next on a link. Entries come from the view of the link's actor, so none lies past its cut-off.

use std::task::{Poll, Waker};

use caseledger_ledger::{CaseView, Ledger, LinkId, ReadPlan, Slice};
use caseledger_shared::{
    chain::{CaseId, Now, Standing},
    messages::{Fetch, ToReplica},
    refusal::Result,
    timing::{PROMPT, RESEND_SEED},
};

use super::{Replication, link::OUTBOX_MAX};
use crate::core::write_gate::{BlankToken, WriteGate};

/// What one poll yields, so that it fits in a message and in the processor's cache: this many bytes of entries, or one
/// entry, and this many others.
const POLL_BYTES: usize = 192 << 10;
pub(super) const POLL_MESSAGES: usize = 1024;

/// What to send on a link.
#[derive(Default)]
pub struct Outgoing {
    /// It goes first, filled in once the messages are durable.
    pub head_token: Option<BlankToken>,
    pub messages: Vec<ToReplica<ReadPlan>>,
}

impl Replication {
    /// What to send next. An error ends the link.
    pub fn poll(
        &mut self,
        ledger: &mut Ledger,
        gate: &mut WriteGate,
        id: LinkId,
        may_push: bool,
        now: Now,
        waker: &Waker,
    ) -> Poll<Result<Outgoing>> {
        let actor = self.links.link(id)?.grant.actor.clone();
        let (is_open, slice) = (gate.is_open(ledger), ledger.store.begin_slice());
        if is_open {
            self.answer_deferred(ledger, gate, id, slice, now)?;
        }
        let link = self.links.link(id)?;
        let mut messages: Vec<_> = link.fetches.drain(..).map(ToReplica::Fetch).collect();
        let (mut count, mut bytes) = (0, 0);
        while count < POLL_MESSAGES
            && bytes < POLL_BYTES
            && let Some(message) = link.outbox.pop_front()
        {
            bytes += if let ToReplica::Announce(plan) = &message { plan.bytes() } else { 0 };
            count += if let ToReplica::Results { results, .. } = &message { results.len() } else { 1 };
            messages.push(message);
        }
        link.receiver.wake();
        // Entries never overtake a seed or a re-seed that is still in the outbox.
        while is_open
            && may_push
            && count < POLL_MESSAGES
            && bytes < POLL_BYTES
            && slice.has_room(&ledger.store)
            && let Some((case, is_awaited)) = self.links.link(id)?.dequeue()
        {
            let view = ledger.try_view(case, &actor)?;
            bytes += self.advance(view, (case, id, is_awaited), POLL_BYTES - bytes, &mut messages, now)?;
            count += 1;
        }
        if is_open {
            self.open_further(ledger, gate, id, slice, now)?;
        }
        let link = self.links.link(id)?;
        messages.extend(link.take_end_of_catch_up());
        link.note_sent(bytes, now.uptime);
        if bytes >= POLL_BYTES {
            link.note_busy(now.uptime);
        }
        let is_news =
            |message: &_| matches!(message, ToReplica::Seed(_) | ToReplica::Announce(_) | ToReplica::Results { .. });
        let takes_token = is_open
            && link.next_heartbeat.is_some()
            && (std::mem::take(&mut link.is_token_due) || messages.iter().any(is_news));
        let head_token = if takes_token { gate.head_tokens.blank(ledger.keys.identity()) } else { None };
        if head_token.is_some() || !messages.is_empty() {
            return Poll::Ready(Ok(Outgoing { head_token, messages }));
        }
        let has_more = may_push && link.has_queued() || link.deferred.has_due() || link.opening.has_work();
        if is_open && has_more || !link.outbox.is_empty() {
            waker.wake_by_ref()
        } else {
            link.sender.wait(waker)
        }
        Poll::Pending
    }

    /// Moves one cursor on by about `bytes_max`. Returns the bytes of entries that it added to `messages`.
    fn advance(
        &mut self,
        view: Option<CaseView<'_>>,
        (case, id, is_awaited): (CaseId, LinkId, bool),
        bytes_max: usize,
        messages: &mut Vec<ToReplica<ReadPlan>>,
        now: Now,
    ) -> Result<usize> {
        let link = self.links.link(id)?;
        // Until its statement is answered, the cursor does not know what the replica holds.
        let is_blocked = link.deferred.contains(case) || link.cursor(case).is_none_or(|cursor| cursor.is_parked);
        let Some(mut view) = view.filter(|_| !is_blocked) else {
            let is_coming = link.deferred.is_due(case);
            link.update(case, |cursor| cursor.catch_up_through.take_if(|_| !is_coming));
            return Ok(0);
        };
        messages.extend(self.take_seed(&mut view, (case, id), now)?);
        let sent = self.links.link(id)?.cursor(case).and_then(|cursor| cursor.sent).unwrap_or(-1);
        // The cursor waits before a damaged entry, until that has been repaired.
        let last = view.readable_after(sent)?;
        let plan = view.plan(sent, last, bytes_max)?;
        let (bytes, through) = (plan.bytes(), plan.through());
        if !plan.is_empty() {
            self.note_sent((case, id), through, now)?;
            messages.push(ToReplica::Announce(plan));
        }
        let link = self.links.link(id)?;
        match through < last {
            true if is_awaited => link.enqueue_awaited(case),
            true => link.enqueue(case),
            false => link.update(case, |cursor| cursor.catch_up_through = None),
        }
        Ok(bytes)
    }

    /// The seed, if it is the next thing that the link needs.
    pub(super) fn take_seed(
        &mut self,
        view: &mut CaseView<'_>,
        (case, id): (CaseId, LinkId),
        now: Now,
    ) -> Result<Option<ToReplica<ReadPlan>>> {
        if self.links.link(id)?.cursor(case).is_none_or(|cursor| cursor.sent.is_some()) {
            return Ok(None);
        }
        self.note_sent((case, id), -1, now)?;
        Ok(Some(ToReplica::Seed(view.seed()?)))
    }

    fn note_sent(&mut self, (case, id): (CaseId, LinkId), through: i32, now: Now) -> Result<()> {
        let (had_timer, has_seed) = self.links.link(id)?.update(case, |cursor| {
            cursor.note_sent(through, now.uptime);
            (std::mem::replace(&mut cursor.has_timer, true), cursor.has_seed())
        });
        if !had_timer {
            let wait = if has_seed { PROMPT.first } else { RESEND_SEED.first };
            self.links.timers.insert((now.uptime + wait, wait, case, id));
        }
        Ok(())
    }

    /// Answers a replica's request for entries that it has lost.
    pub fn handle_fetch(
        &mut self,
        ledger: &mut Ledger,
        gate: &WriteGate,
        id: LinkId,
        fetch: Fetch,
        now: Now,
    ) -> Result<()> {
        let link = self.links.link(id)?;
        if gate.permit(ledger, fetch.case, now)?.is_some()
            && let Some(mut view) = ledger.try_view(fetch.case, &link.grant.actor)?
        {
            let plans = view.plan_fetch(fetch.highest, fetch.count)?;
            plans.into_iter().for_each(|plan| link.send(ToReplica::Announce(plan)));
        }
        Ok(())
    }

    /// Takes a cursor back to before entries that could not be read after all.
    pub fn unsend(&mut self, id: LinkId, case: CaseId, after: i32) {
        if let Ok(link) = self.links.link(id)
            && link.cursor(case).is_some()
        {
            link.update(case, |cursor| cursor.sent = cursor.sent.min(Some(after)));
            link.enqueue(case);
        }
    }

    /// It appends nothing.
    pub fn tick(&mut self, ledger: &Ledger, gate: &WriteGate, now: Now) {
        let (time, is_open) = (ledger.belief().time(now), gate.is_open(ledger));
        self.links.open.values_mut().for_each(|link| link.tick(time, is_open, now.uptime));
        self.links.reseeds.retain(|_, allowed_at| *allowed_at > now.uptime);
    }

    /// Follows up what was sent and has not been acknowledged: a seed is sent again, and otherwise the replica is told
    /// the manager's position, which draws a Read. It appends nothing. The gate must be open.
    pub fn prompt(&mut self, ledger: &mut Ledger, slice: Slice, now: Now) {
        let Self { links, counters, .. } = self;
        while links.timers.first().is_some_and(|(due, ..)| *due <= now.uptime)
            && slice.has_room(&ledger.store)
            && let Some((_, mut wait, case, id)) = links.timers.pop_first()
        {
            let Some(link) = links.open.get_mut(&id) else { continue };
            let Some(cursor) = link.cursor(case) else { continue };
            let has_seed = cursor.has_seed();
            let Some(since) = cursor.unacknowledged_since().filter(|_| !has_seed || link.takes_progress()) else {
                link.update(case, |cursor| cursor.has_timer = false);
                continue;
            };
            if has_seed && now.uptime < since + wait {
                links.timers.insert((now.uptime + PROMPT.first, PROMPT.first, case, id));
                continue;
            }
            // A link that has not taken its last messages is stalled, and has lost nothing.
            if link.outbox.len() < OUTBOX_MAX
                && !link.has_queued()
                && let Ok(mut view) = ledger.view(case, &link.grant.actor)
                && let Ok(seed) = view.seed()
            {
                let answer = ToReplica::ReadAnswer { case, verdict: Some((Standing::Lag, view.cut_off())) };
                link.send(if has_seed { answer } else { ToReplica::Seed(seed) });
                counters.replays += u64::from(!has_seed);
            }
            wait = if has_seed { PROMPT } else { RESEND_SEED }.after(wait);
            links.timers.insert((now.uptime + wait, wait, case, id));
        }
    }
}
