//! From a start to an open gate: hearing the witnesses, checking the clock, and the operator's say in both.

use std::{collections::BTreeMap, time::Duration};

use caseledger_shared::{
    chain::{ActorId, Now, Time},
    core::{Belief, HOME, Origin, clocks_agree},
    protocol::{HeadToken, Statement},
    refusal::Result,
    require,
    trust::Manifest,
};

use super::{
    Manager,
    clock::{Clock, Vote},
    head_tokens::Verdict,
    witnesses::{ABSENCE_MAX, REDIAL_WAIT, Witnesses},
};

/// How often absences are counted.
const ROLL_CALL_INTERVAL: Duration = Duration::from_secs(5);
const REMINDER_INTERVAL: Duration = Duration::from_secs(60);

/// What was so when the gate was last looked at.
#[derive(Default)]
pub(super) struct Watch {
    was_open: bool,
    last_roll_call: Duration,
    /// When to say next what the manager waits for.
    reminder: Option<Duration>,
}

/// A database's home has its timeline as the second of four parts. Promoting a standby changes only that.
fn without_timeline(home: &str) -> Vec<&str> {
    let mut parts: Vec<_> = home.split('-').collect();
    if parts.len() == 4 {
        parts.remove(1);
    }
    parts
}

impl Manager {
    /// Shuts the gate if this is a start, and enters recovery if the log is known not to be the last one written.
    pub(super) fn begin(&mut self, origin: &Origin, now: Now) -> Result<()> {
        let mut last_believed = Clock::last_believed(&self.base.store)?;
        if !Witnesses::are_on_record(&self.base.store)? {
            last_believed = self.find_witnesses_among_peers()?;
        }
        let at_start = Belief::Unconfirmed(Now { wall: last_believed.unwrap_or(now.wall), ..now });
        self.base.set_belief(origin.handover.map_or(at_start, |handover| handover.belief));
        let was_serving = origin.handover.is_some_and(|handover| handover.was_serving);
        self.witnesses.begin(&mut self.base.store, &origin.run, was_serving)?;
        self.watch.last_roll_call = now.uptime;

        if let Some(reason) = &self.recovery.reason {
            tracing::warn!("still in recovery, since {reason}; see `caseledger recovery status`");
        }
        if self.base.has_new_damage() {
            self.enter_recovery("part of its log is damaged or lost");
        }
        let home = self.base.store.get::<String>(HOME)?;
        if home.as_ref() != Some(&origin.home) {
            self.base.store.put(HOME.into(), &origin.home);
            // A standby may be whole or stale. It passes for a copy only if there is nobody to say which.
            let can_be_vouched_for = was_serving || self.witnesses.count() > 0;
            if home.is_some_and(|home| without_timeline(&home) != without_timeline(&origin.home) || !can_be_vouched_for)
            {
                self.enter_recovery("its log is a copy, not the one that it last wrote");
            }
        }
        // A core that follows a failed disk may be unable to write. Its first tick looks at the gate.
        if origin.handover.is_none() {
            self.review_gate(now)?;
        }
        self.follow_gate();
        Ok(())
    }

    /// A log of release 0.1 names no witnesses, but has each node's last contact. Returns the latest of those.
    fn find_witnesses_among_peers(&mut self) -> Result<Option<Time>> {
        let contacts = self.node_contacts()?;
        let latest = contacts.values().max().copied();
        for ((actor, _), contact) in contacts {
            // A linked node that has nothing to say still makes contact about once an hour.
            if Some(contact + 2 * ABSENCE_MAX) >= latest {
                self.witnesses.add(&mut self.base.store, &actor);
            }
        }
        Ok(latest)
    }

    /// Returns whether the tokens vouch for the log. One that proves a loss starts a recovery.
    pub(super) fn judge_head_tokens(&mut self, actor: &ActorId, tokens: &[HeadToken]) -> Result<bool> {
        let (identity, mut verdicts) = (self.base.identity().clone(), Vec::new());
        for token in tokens {
            verdicts.push(self.head_tokens.judge(&mut self.base.store, &identity, token)?);
        }
        if verdicts.contains(&Verdict::Lost) {
            self.enter_recovery(&format!("a replica of {actor} has proved that its log once reached further"));
            return Ok(false);
        }
        Ok(verdicts.contains(&Verdict::Held))
    }

    /// Whether the ledger holds a position that a replica opens its link with. None if it states none, or if the
    /// case is known to have two histories.
    pub(super) fn holds_stated(&mut self, Statement { case, position }: Statement) -> Result<Option<bool>> {
        let Some(position) = position.filter(|_| self.own_forks.proof(case).is_none()) else { return Ok(None) };
        let Some(tail) = self.base.store.case(case)?.map(|case| case.tail) else { return Ok(Some(false)) };
        // An entry that cannot be read is being mended, and is no sign of a rollback.
        Ok(Some(position.index <= tail.index && self.base.store.holds(case, position).unwrap_or(true)))
    }

    /// Opens the gate if it may be opened, and keeps the witnesses and the clock up to date.
    pub(super) fn review_gate(&mut self, now: Now) -> Result<()> {
        self.witnesses.note_running(&mut self.base.store);
        if self.witnesses.is_waiting() || now.uptime >= self.watch.last_roll_call + ROLL_CALL_INTERVAL {
            self.call_roll(now);
        }
        if self.recovery.reason.is_none() {
            self.hear_witnesses(now);
        }
        // One witness alone must not settle the time while the others may yet link.
        if !self.witnesses.is_waiting() || self.recovery.reason.is_some() {
            let votes = || {
                if self.witnesses.count() == 0 {
                    return vec![Vote::Abstains];
                }
                let linked = self.links.testimonies().filter(|(actor, ..)| self.witnesses.contains(actor));
                let votes = linked.map(|(actor, testimony, _)| (actor, Vote::of(testimony.clock, now)));
                greatest_of_each(votes).into_values().collect()
            };
            self.clock.review(&mut self.base, votes, self.witnesses.count(), now);
        }
        if self.is_gate_open() {
            self.head_tokens.begin_epoch_if_none(&mut self.base.store);
            self.links.testimonies().for_each(|(actor, ..)| self.witnesses.add(&mut self.base.store, actor));
        }
        self.follow_gate();
        self.remind(now);
        self.resume_cases(now)
    }

    fn hear_witnesses(&mut self, now: Now) {
        let awaited = self.links.testimonies().filter(|(actor, ..)| self.witnesses.is_awaited(actor));
        let words =
            awaited.map(|(actor, testimony, has_stated_all)| (actor, testimony.word(has_stated_all, now.uptime)));
        for (actor, word) in greatest_of_each(words) {
            self.witnesses.hear(&mut self.base.store, actor, word);
        }
        self.witnesses.end_wait_if_due(&mut self.base.store, now.uptime);
    }

    /// Drops the witnesses that are revoked, and so can never link again, or that have long been away.
    fn call_roll(&mut self, now: Now) {
        let is_revoked = |actor: &&ActorId| self.enrolled_manifest(actor).is_some_and(Manifest::is_revocation);
        for actor in self.witnesses.all().into_iter().filter(is_revoked).cloned().collect::<Vec<_>>() {
            // The last one may have come back under a new master, which a rolled-back log would not know.
            if !(self.witnesses.is_waiting() && self.witnesses.count() == 1) {
                self.witnesses.forget(&mut self.base.store, &actor);
            }
        }
        let elapsed = now.uptime.saturating_sub(std::mem::replace(&mut self.watch.last_roll_call, now.uptime));
        if self.is_gate_open() {
            self.witnesses.count_absences(&mut self.base.store, |actor| self.links.is_linked(actor), elapsed);
        }
    }

    /// Does what follows if the gate has opened or shut. It appends nothing.
    pub(super) fn follow_gate(&mut self) {
        let is_open = self.is_gate_open();
        if std::mem::replace(&mut self.watch.was_open, is_open) == is_open {
            return;
        }
        self.base.note_access_changed();
        if is_open {
            self.recovery.torn.clear();
            self.links.resume_all();
            self.base.wake_gossip();
        }
    }

    /// Logs what the manager waits for. An ordinary start is over before the first warning.
    fn remind(&mut self, now: Now) {
        let Some(awaited) = self.waiting_for() else {
            if self.watch.reminder.take().is_some() && self.is_gate_open() {
                tracing::info!("the wait is over, and the manager serves");
            }
            return;
        };
        match self.watch.reminder {
            None => {
                tracing::info!("waiting for {awaited}");
                self.watch.reminder = Some(now.uptime + REDIAL_WAIT);
            }
            Some(due) if now.uptime >= due => {
                tracing::warn!("still waiting for {awaited}; see `caseledger recovery status`");
                self.watch.reminder = Some(now.uptime + REMINDER_INTERVAL);
            }
            Some(_) => {}
        }
    }

    /// The operator's word that the log is whole. It also settles the time, unless a witness has spoken against it.
    pub(super) fn end_wait(&mut self, now: Now) -> Result<()> {
        self.witnesses.release(&mut self.base.store);
        let has_linked_witness = self.links.testimonies().any(|(actor, ..)| self.witnesses.contains(actor));
        if !has_linked_witness && matches!(self.base.belief(), Belief::Unconfirmed(_)) {
            self.clock.confirm(&mut self.base, now);
        }
        self.review_gate(now)
    }

    pub fn forget_witness(&mut self, actor: &ActorId, now: Now) -> Result<()> {
        require!(self.witnesses.all().contains(actor), UnknownObject, "{actor} is no witness of this manager");
        require!(!self.links.is_linked(actor), WrongState, "a replica of {actor} is linked now; stop it first");
        self.witnesses.forget(&mut self.base.store, actor);
        self.review_gate(now)
    }

    /// `time` is the present by the operator's clock.
    pub fn confirm_clock(&mut self, time: Time, now: Now) -> Result<()> {
        require!(
            clocks_agree(time, now.wall),
            WrongState,
            "the manager's clock reads {}, and yours {time}; correct the one that is wrong",
            now.wall
        );
        self.clock.confirm(&mut self.base, now);
        self.review_gate(now)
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
