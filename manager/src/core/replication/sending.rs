//! What to send next on a link. Entries come from the view of the link's actor, so none lies past its cut-off.

use std::task::{Poll, Waker};

use caseledger_ledger::{CaseView, Ledger, LinkId, ReadPlan};
use caseledger_shared::{
    chain::{ActorId, CaseId, Now},
    messages::{Fetch, ToReplica},
    refusal::Result,
    timing::{BACKED_UP_FOR, RESEND_SEED},
};

use super::{
    Replication,
    cursor::Cursor,
    links::{OUTBOX_MAX, Phase},
};
use crate::core::write_gate::{BlankToken, WriteGate};

/// What one poll yields, so that it fits in a message and in the processor's cache: this many bytes of entries, or one
/// entry, and this many others.
const POLL_BYTES: usize = 192 << 10;
const POLL_MESSAGES: usize = 1024;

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
        now: Now,
        waker: &Waker,
    ) -> Poll<Result<Outgoing>> {
        let actor = self.links.link(id)?.grant.actor.clone();
        let is_open = gate.is_open(ledger);
        if is_open {
            self.answer_deferred(ledger, gate, id, POLL_MESSAGES, now)?;
            self.walk(ledger, id, &actor)?;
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
            && count < POLL_MESSAGES
            && bytes < POLL_BYTES
            && let Some(case) = self.links.link(id)?.queue.pop_front()
        {
            bytes +=
                self.advance(ledger.try_view(case, &actor)?, (case, id), POLL_BYTES - bytes, &mut messages, now)?;
            count += 1;
        }
        if bytes >= POLL_BYTES {
            self.links.link(id)?.backed_up_until = now.uptime + BACKED_UP_FOR;
        }
        let link = self.links.link(id)?;
        let is_news =
            |message: &_| matches!(message, ToReplica::Seed(_) | ToReplica::Announce(_) | ToReplica::Results { .. });
        let takes_token = is_open
            && link.next_heartbeat.is_some()
            && (std::mem::take(&mut link.is_token_due) || messages.iter().any(is_news));
        let head_token = if takes_token { gate.head_tokens.blank(ledger.keys.identity()) } else { None };
        if head_token.is_some() || !messages.is_empty() {
            return Poll::Ready(Ok(Outgoing { head_token, messages }));
        }
        let has_more = !link.queue.is_empty() || link.deferred.has_due() || matches!(link.phase, Phase::Walking { .. });
        if is_open && has_more {
            waker.wake_by_ref()
        } else {
            link.sender.wait(waker)
        }
        Poll::Pending
    }

    /// Queues the next of the actor's cases that the replica has not named.
    fn walk(&mut self, ledger: &Ledger, id: LinkId, actor: &ActorId) -> Result<()> {
        let link = self.links.link(id)?;
        let Phase::Walking { after } = &link.phase else { return Ok(()) };
        if link.queue.len() >= POLL_MESSAGES {
            return Ok(());
        }
        let cases = ledger.store.cases_of(actor, after, POLL_MESSAGES)?;
        link.phase = cases.last().map_or(Phase::Live, |(token, _)| Phase::Walking { after: token.clone() });
        for (_, case) in cases {
            let (link, cursor) = self.links.cursor(case, id)?;
            link.enqueue(case, cursor);
        }
        Ok(())
    }

    /// Moves one cursor on by about `bytes_max`. Returns the bytes of entries that it added to `messages`.
    fn advance(
        &mut self,
        view: Option<CaseView<'_>>,
        (case, id): (CaseId, LinkId),
        bytes_max: usize,
        messages: &mut Vec<ToReplica<ReadPlan>>,
        now: Now,
    ) -> Result<usize> {
        let (link, cursor) = self.links.cursor(case, id)?;
        cursor.is_queued = false;
        // Until its statement is answered, the cursor does not know what the replica holds.
        if link.deferred.contains(case) || cursor.is_parked {
            return Ok(0);
        }
        let Some(mut view) = view else { return Ok(0) };
        messages.extend(self.take_seed(&mut view, (case, id), now)?);
        let (link, cursor) = self.links.cursor(case, id)?;
        let sent = cursor.sent.unwrap_or(-1);
        // The cursor waits before a damaged entry, until that has been repaired.
        let last = view.readable_after(sent)?;
        let plan = view.plan(sent, last, bytes_max)?;
        let bytes = plan.bytes();
        if !plan.is_empty() {
            cursor.note_sent(plan.through(), now.uptime);
            messages.push(ToReplica::Announce(plan));
        }
        if cursor.sent < Some(last) {
            link.enqueue(case, cursor);
        }
        Ok(bytes)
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
        if let Ok((link, cursor)) = self.links.cursor(case, id) {
            cursor.sent = cursor.sent.min(Some(after));
            link.enqueue(case, cursor);
        }
    }

    pub fn tick(&mut self, ledger: &mut Ledger, gate: &WriteGate, now: Now) {
        let time = ledger.belief().time(now);
        for link in self.links.open.values_mut() {
            link.end_greeting_if_due(now.uptime);
            link.beat_if_due(time, now.uptime);
        }
        if !gate.is_open(ledger) {
            return;
        }
        let links = &mut self.links;
        links.reseeds.retain(|_, allowed_at| *allowed_at > now.uptime);
        while links.seeds_sent.first().is_some_and(|(due, ..)| *due <= now.uptime)
            && let Some((_, wait, case, id)) = links.seeds_sent.pop_first()
        {
            let has_seed = links.cursors.get(&(case, id)).is_some_and(Cursor::has_seed);
            let Some(link) = links.open.get_mut(&id).filter(|_| !has_seed) else { continue };
            // A link that has not taken its last messages is stalled, and has lost nothing.
            if link.outbox.len() < OUTBOX_MAX
                && link.queue.is_empty()
                && let Ok(seed) = ledger.view(case, &link.grant.actor).and_then(|mut view| view.seed())
            {
                link.send(ToReplica::Seed(seed));
                self.counters.replays += 1;
            }
            let wait = RESEND_SEED.after(wait);
            links.seeds_sent.insert((now.uptime + wait, wait, case, id));
        }
    }
}
