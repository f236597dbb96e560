//! The acts of the replica's actor, on their way to the manager. They go in order, and again on a new link.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use caseledger_ledger::Ledger;
use caseledger_shared::{
    case::Act,
    chain::{ActorId, CaseId, Entry, Now, Position},
    messages::{Receipt, Submission, ToManager},
    refusal,
    refusal::{Refusal, Result},
    require,
    timing::{ANSWER_WAIT_MAX, TRANSFER_MAX, on_slowest_link},
};

use super::{sync::SyncSchedule, sync_state::Heard};

/// What one poll takes of acts, so that with their stamps and proofs they fit in a message.
const POLL_BYTES: usize = 512 << 10;
const STAMP_AND_PROOF_BYTES: usize = 600;

/// Is given one result per act, or the failure that leaves them all unknown.
pub type Reply = Box<dyn FnOnce(Result<Vec<Result<Receipt>>>) + Send>;

struct Batch {
    acts: Vec<Submission>,
    bytes: usize,
    deadline: Duration,
    reply: Reply,
}

#[derive(Default)]
pub(super) struct Forwarder {
    batches: BTreeMap<u64, Batch>,
    /// The number of the next batch, and of the first that the present link has not been given.
    next: u64,
    unsent: u64,
    /// Of all the batches.
    bytes: usize,
    /// When data last arrived on the link.
    pub flowed_at: Duration,
}

fn away(why: &str) -> Refusal {
    refusal!(
        ManagerAway,
        "the manager is away ({why}); the write may or may not have been made, so retry it with the same id"
    )
}

/// The manager's word is not enough: the entry that a receipt names must hold the act that it is for.
pub fn check_receipt(entry: Option<&Entry>, position: Position, id: &str, sender: &ActorId) -> Result<()> {
    let is_own = |entry: &Entry| {
        entry.position() == position && entry.object_id == id && Act::sender_of(entry).as_ref() == Some(sender)
    };
    require!(entry.is_some_and(is_own), Disputed, "the manager's receipt names an entry that holds another act");
    Ok(())
}

/// A replica signs no act in a case that it has reason to distrust.
fn check_may_act(ledger: &mut Ledger, case: CaseId) -> Result<()> {
    require!(
        !ledger.forks.is_forked(case),
        Forked,
        "the manager has signed two histories of this case; see this replica's status"
    );
    ledger
        .dispute(case)?
        .map_or(Ok(()), |dispute| Err(refusal!(Disputed, "this replica does not act in the case: {dispute}")))
}

impl Forwarder {
    pub fn concerns(&self, case: CaseId) -> bool {
        self.batches.range(self.unsent..).any(|(_, batch)| batch.acts.iter().any(|act| act.case == Some(case)))
    }

    pub fn link_closed(&mut self, failure: Option<&str>) {
        self.unsent = 0;
        if let Some(failure) = failure {
            self.bytes = 0;
            std::mem::take(&mut self.batches).into_values().for_each(|batch| (batch.reply)(Err(away(failure))));
        }
    }

    /// What the acts that have had no answer take.
    pub fn unanswered_bytes(&self) -> usize {
        self.bytes
    }

    /// Whether to stop waiting for something that should have come by `deadline`.
    pub fn gives_up(&self, deadline: Duration, now: Duration) -> bool {
        now >= deadline.max(self.flowed_at + ANSWER_WAIT_MAX).min(deadline + TRANSFER_MAX)
    }

    fn remove(&mut self, number: u64) -> Option<Batch> {
        self.batches.remove(&number).inspect(|batch| self.bytes -= batch.bytes)
    }

    pub fn expire(&mut self, now: Duration) {
        while let Some((number, oldest)) = self.batches.first_key_value()
            && self.gives_up(oldest.deadline, now)
            && let Some(oldest) = self.remove(*number)
        {
            (oldest.reply)(Err(away("it has not answered")));
        }
    }

    /// On a new link, asks again about the cases whose answer the waiting acts need.
    pub fn ask_again(&self, sync: &mut SyncSchedule, now: Now) {
        for case in self.batches.values().flat_map(|batch| &batch.acts).filter_map(|act| act.case) {
            if sync.cases.get(&case).is_some_and(|state| state.heard.is_none()) {
                sync.read_afresh(case, now);
            }
        }
    }

    /// `results` are those of the acts that were fit to send.
    pub fn answer(&mut self, number: u64, results: Vec<Result<Receipt>>) {
        let Some(Batch { acts, reply, .. }) = self.remove(number) else { return };
        let mut results = results.into_iter();
        let result = |act: Submission| act.draft.map_or_else(|refusal| Some(Err(refusal)), |_| results.next());
        reply(acts.into_iter().map(result).collect::<Option<_>>().ok_or_else(|| away("its answer is incomplete")));
    }

    /// With a `link_failure`, the manager is away, and the acts are refused at once.
    pub fn forward(
        &mut self,
        ledger: &mut Ledger,
        sync: &mut SyncSchedule,
        link_failure: Option<&str>,
        mut acts: Vec<Submission>,
        reply: Reply,
        now: Now,
    ) {
        for act in &mut acts {
            if let Some(Err(refusal)) = act.case.map(|case| check_may_act(ledger, case)) {
                (act.case, act.draft) = (None, Err(refusal));
            }
        }
        if acts.iter().all(|act| act.draft.is_err()) {
            return reply(Ok(acts.into_iter().filter_map(|act| act.draft.err().map(Err)).collect()));
        }
        if let Some(failure) = link_failure {
            return reply(Err(away(failure)));
        }
        // A case that is not here may just have been created, or joined, through another node.
        for case in acts.iter().filter_map(|act| act.case) {
            if sync.cases.get(&case).is_none_or(|state| !state.is_seeded && state.heard.is_some()) {
                sync.cases.entry(case).or_default().heard = None;
                sync.read_afresh(case, now);
            } else if sync.cases[&case].heard.is_none() && sync.cases[&case].next_read.is_none() {
                sync.read_afresh(case, now);
            }
        }
        let bytes = acts.iter().map(Submission::bytes).sum();
        self.bytes += bytes;
        let deadline = now.uptime + ANSWER_WAIT_MAX + on_slowest_link(self.bytes).min(TRANSFER_MAX);
        self.batches.insert(self.next, Batch { acts, bytes, deadline, reply });
        self.next += 1;
        sync.sender.wake();
    }

    /// Gives up the next batches while one of their cases has come into doubt since they were taken. An earlier link
    /// may have carried them, so only a retry can be refused.
    fn drop_distrusted(&mut self, ledger: &mut Ledger) {
        while let Some((number, batch)) = self.batches.range(self.unsent..).next() {
            let (number, cases) = (*number, BTreeSet::from_iter(batch.acts.iter().filter_map(|act| act.case)));
            let Some(refusal) = cases.into_iter().find_map(|case| check_may_act(ledger, case).err()) else { return };
            if let Some(batch) = self.remove(number) {
                (batch.reply)(Err(away(&refusal.message)));
            }
        }
    }

    /// Stamps and takes the next batches. One waits until the manager has answered a Read for each of its cases,
    /// since until then this replica cannot know what it holds. Merely lagging holds up nothing.
    pub fn take_acts(
        &mut self,
        ledger: &mut Ledger,
        sync: &mut SyncSchedule,
        messages: &mut Vec<ToManager>,
        now: Now,
    ) -> Result<()> {
        let mut bytes = 0;
        while bytes < POLL_BYTES {
            self.drop_distrusted(ledger);
            let Some((number, batch)) = self.batches.range_mut(self.unsent..).next() else { break };
            let heard = |case| sync.cases.get(&case).map(|state| (state.heard, state.is_seeded));
            let is_ready =
                |case| matches!(heard(case), Some((Some(_), true) | (Some(Heard::NoSuchCase | Heard::Paused), _)));
            if let Some(case) = batch.acts.iter().filter_map(|act| act.case).find(|case| !is_ready(*case)) {
                // A batch that is sent again may find its case forgotten.
                if heard(case).is_none() {
                    sync.read_afresh(case, now);
                }
                break;
            }
            let mut acts = Vec::with_capacity(batch.acts.len());
            for act in &mut batch.acts {
                let Ok(draft) = &mut act.draft else { continue };
                if draft.takes_stamp()
                    && let Some(case) = ledger.store.case(draft.case)?
                {
                    act.stamped_by_node = true;
                    if let Err(refusal) = draft.stamp(case.tail) {
                        act.draft = Err(refusal);
                        continue;
                    }
                }
                bytes += draft.activity.as_str().len() + STAMP_AND_PROOF_BYTES;
                acts.push(act.clone());
                // On a later link the stamp is no longer this node's position.
                act.stamped_by_node = false;
            }
            messages.push(ToManager::Acts { number: *number, acts });
            self.unsent = number + 1;
        }
        Ok(())
    }
}
