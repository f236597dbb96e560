//! From a start to an open gate: hearing the witnesses, checking the clock, and the operator's say in both.

use std::{collections::BTreeMap, time::Duration};

use caseledger_ledger::{Belief, CaseStore, Ledger, Origin, clocks_agree, schema::Key, unless_damaged};
use caseledger_shared::{
    chain::{ActorId, Now, Time},
    identity::Manifest,
    messages::{HeadToken, Statement},
    refusal::Result,
    require,
    timing::{ABSENCE_MAX, REDIAL_WAIT},
};

use super::{
    Replicas, WriteGate,
    clock::{Clock, Opinion},
    head_tokens::Verdict,
    witnesses::Witnesses,
};

/// How often absences are counted.
const ROLL_CALL_INTERVAL: Duration = Duration::from_secs(5);
const REMINDER_INTERVAL: Duration = Duration::from_secs(60);

/// A log's *home* names the folder or database that it was last written in. A database's has four parts, of which the
/// second is PostgreSQL's timeline. Promoting a standby changes only that.
fn without_timeline(home: &str) -> Vec<&str> {
    let mut parts: Vec<_> = home.split('-').collect();
    if parts.len() == 4 {
        parts.remove(1);
    }
    parts
}

impl WriteGate {
    /// Shuts the gate if this is a start. Returns true if the log is known to be a copy of the one that was last
    /// written.
    ///
    /// `contacts` gives each node's last contact. A log of release 0.1 names no witnesses, so they are found among
    /// those.
    pub fn begin(
        &mut self,
        ledger: &mut Ledger,
        origin: &Origin,
        contacts: impl FnOnce(&mut CaseStore) -> Result<Vec<(ActorId, Time)>>,
        now: Now,
    ) -> Result<bool> {
        let mut last_believed = Clock::last_believed(&ledger.store)?;
        if !Witnesses::are_on_record(&ledger.store)? {
            let contacts = contacts(&mut ledger.store)?;
            last_believed = contacts.iter().map(|(_, contact)| *contact).max();
            for (actor, contact) in contacts {
                // A linked node that has nothing to say still makes contact about once an hour.
                if Some(contact + 2 * ABSENCE_MAX) >= last_believed {
                    self.witnesses.add(&mut ledger.store, &actor);
                }
            }
        }
        let at_start = Belief::Unconfirmed(Now { wall: last_believed.unwrap_or(now.wall), ..now });
        ledger.set_belief(origin.handover.map_or(at_start, |handover| handover.belief));
        let was_serving = origin.handover.is_some_and(|handover| handover.was_serving);
        self.witnesses.begin(&mut ledger.store, &origin.run, was_serving)?;

        let home = ledger.store.get::<String>(Key::Home)?;
        if home.as_ref() == Some(&origin.home) {
            return Ok(false);
        }
        ledger.store.put(Key::Home, &origin.home);
        // A standby may be whole or stale. It passes for a copy only if there is nobody to say which.
        let can_be_vouched_for = was_serving || self.witnesses.count() > 0;
        Ok(home.is_some_and(|home| without_timeline(&home) != without_timeline(&origin.home) || !can_be_vouched_for))
    }

    /// What the head tokens that a link opens with say of the log, taken together.
    pub fn judge_head_tokens(&mut self, ledger: &mut Ledger, tokens: &[HeadToken]) -> Result<Verdict> {
        let mut worst = Verdict::Nothing;
        for token in tokens {
            worst = worst.max(self.head_tokens.judge(&mut ledger.store, ledger.keys.identity(), token)?);
        }
        Ok(worst)
    }

    /// Whether the ledger holds a position that a replica opens its link with. None if it states none, or if the
    /// case is known to have two histories.
    pub fn holds_stated(&self, ledger: &mut Ledger, Statement { case, position }: Statement) -> Result<Option<bool>> {
        let Some(position) = position.filter(|_| self.own_forks.proof(case).is_none()) else { return Ok(None) };
        let Some(tail) = ledger.store.case(case)?.map(|case| case.tail) else { return Ok(Some(false)) };
        // An entry that cannot be read is being repaired, and is no sign of a rollback.
        Ok(Some(position.index <= tail.index && unless_damaged(ledger.store.holds(case, position))?.unwrap_or(true)))
    }

    /// Opens the gate if it may be opened, and keeps the witnesses and the clock up to date.
    pub fn review(&mut self, ledger: &mut Ledger, replicas: &impl Replicas, now: Now) {
        self.witnesses.note_running(&mut ledger.store);
        if self.witnesses.is_waiting() || now.uptime >= self.last_roll_call + ROLL_CALL_INTERVAL {
            self.call_roll(ledger, replicas, now);
            // Another manager may have dropped a witness that is linked here.
            self.has_new_links = true;
        }
        if self.recovery.is_none() {
            self.hear_witnesses(ledger, replicas, now);
        }
        // One witness alone must not settle the time while the others may yet link.
        if !self.witnesses.is_waiting() || self.recovery.is_some() {
            let opinions = || {
                if self.witnesses.count() == 0 {
                    return vec![Opinion::Abstains];
                }
                let linked = replicas.testimonies().filter(|(actor, ..)| self.witnesses.contains(actor));
                let opinions = linked.map(|(actor, testimony, _)| (actor, Opinion::of(testimony.clock, now)));
                greatest_of_each(opinions).into_values().collect()
            };
            self.clock.review(ledger, opinions, self.witnesses.count(), now);
        }
        if self.is_open(ledger) {
            self.head_tokens.begin_epoch_if_none(&mut ledger.store);
            if std::mem::take(&mut self.has_new_links) {
                replicas.testimonies().for_each(|(actor, ..)| self.witnesses.add(&mut ledger.store, actor));
            }
        }
        self.remind(ledger, now);
    }

    fn hear_witnesses(&mut self, ledger: &mut Ledger, replicas: &impl Replicas, now: Now) {
        let awaited = replicas.testimonies().filter(|(actor, ..)| self.witnesses.is_awaited(actor));
        let words =
            awaited.map(|(actor, testimony, has_stated_all)| (actor, testimony.word(has_stated_all, now.uptime)));
        for (actor, word) in greatest_of_each(words) {
            self.witnesses.hear(&mut ledger.store, actor, word);
        }
        self.witnesses.end_wait_if_due(&mut ledger.store, now.uptime);
    }

    /// Drops the witnesses that are revoked, and so can never link again, or that have long been away.
    fn call_roll(&mut self, ledger: &mut Ledger, replicas: &impl Replicas, now: Now) {
        let is_revoked = |actor: &&ActorId| ledger.keys.keyring().of_actor(actor).is_some_and(Manifest::is_revocation);
        for actor in self.witnesses.all().into_iter().filter(is_revoked).cloned().collect::<Vec<_>>() {
            // The last one may have come back under a new master, which a rolled-back log would not know.
            if !(self.witnesses.is_waiting() && self.witnesses.count() == 1) {
                self.witnesses.forget(&mut ledger.store, &actor);
            }
        }
        let elapsed = now.uptime.saturating_sub(std::mem::replace(&mut self.last_roll_call, now.uptime));
        if self.is_open(ledger) {
            self.witnesses.count_absences(&mut ledger.store, |actor| replicas.is_linked(actor), elapsed);
        }
    }

    /// Logs what the manager waits for. An ordinary start is over before the first warning.
    fn remind(&mut self, ledger: &Ledger, now: Now) {
        let Some(awaited) = self.waiting_for(ledger) else {
            if self.reminder.take().is_some() && self.is_open(ledger) {
                tracing::info!("the wait is over, and the manager serves");
            }
            return;
        };
        match self.reminder {
            None => {
                tracing::info!("waiting for {awaited}");
                self.reminder = Some(now.uptime + REDIAL_WAIT);
            }
            Some(due) if now.uptime >= due => {
                tracing::warn!("still waiting for {awaited}; see `caseledger recovery status`");
                self.reminder = Some(now.uptime + REMINDER_INTERVAL);
            }
            Some(_) => {}
        }
    }

    /// The operator's word that the log is whole. It also settles the time, unless a witness has spoken against it.
    pub fn end_wait(&mut self, ledger: &mut Ledger, replicas: &impl Replicas, now: Now) {
        self.witnesses.release(&mut ledger.store);
        let has_linked_witness = replicas.testimonies().any(|(actor, ..)| self.witnesses.contains(actor));
        if !has_linked_witness && matches!(ledger.belief(), Belief::Unconfirmed(_)) {
            self.clock.confirm(ledger, now);
        }
    }

    /// `time` is the present by the operator's clock.
    pub fn confirm_clock(&mut self, ledger: &mut Ledger, time: Time, now: Now) -> Result<()> {
        require!(
            clocks_agree(time, now.wall),
            WrongState,
            "the manager's clock reads {}, and yours {time}; correct the one that is wrong",
            now.wall
        );
        self.clock.confirm(ledger, now);
        Ok(())
    }
}

/// One value for each actor, out of one for each of its links.
fn greatest_of_each<'a, T: Ord + Copy>(values: impl Iterator<Item = (&'a ActorId, T)>) -> BTreeMap<&'a ActorId, T> {
    let mut greatest = BTreeMap::new();
    for (actor, value) in values {
        greatest.entry(actor).and_modify(|held: &mut T| *held = value.max(*held)).or_insert(value);
    }
    greatest
}
