//! The witnesses: the actors that run replicas, whose word the manager needs after a start.
//!
//! A log that was rolled back looks like any other, but a replica that was linked afterwards can prove the loss. So at
//! each start every witness becomes *awaited*, until one of its replicas has *vouched* for the log. All of this is in
//! the log, so on PostgreSQL it belongs to the database, and a vouch counts through any manager.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use caseledger_ledger::{
    CaseStore, Change,
    schema::{Key, Kind, Prefix},
};
use caseledger_shared::{
    chain::{ActorId, Now, Time},
    refusal::Result,
    timing::{ABSENCE_MAX, FAILOVER_WAIT, REBUTTAL_WAIT, REDIAL_WAIT},
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Start {
    run: String,
    /// Until enough witnesses have vouched.
    is_waiting: bool,
    follows_clean_stop: bool,
    /// A manager that was serving before this start of the database has found all of its own copy there.
    is_vouched_by_copy: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Awaited {
    Silent,
    /// It has linked, but only with replicas that hold nothing.
    Empty,
}

/// What a link says of the log. Of an actor's links, the greatest counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Word {
    /// The replica holds nothing, and has been linked for long enough that any other would have linked too.
    Empty,
    Unsure,
    Vouches,
}

/// What one link has shown of the log and of the time.
pub struct Testimony {
    opened: Duration,
    has_held_token: bool,
    /// Whether its opening Reads have stated a position that the ledger holds, and one that it does not.
    has_held_position: bool,
    has_other_position: bool,
    /// The replica's wall clock, at the manager's uptime.
    pub clock: Option<Now>,
}

impl Testimony {
    pub fn new(has_held_token: bool, clock: Option<Time>, now: Now) -> Self {
        let clock = clock.map(|wall| Now { wall, ..now });
        Self { opened: now.uptime, has_held_token, has_held_position: false, has_other_position: false, clock }
    }

    /// A replica with no head token that counts vouches with its positions.
    pub fn rests_on_positions(&self) -> bool {
        !self.has_held_token
    }

    pub fn note_position(&mut self, is_held: bool) {
        self.has_held_position |= is_held;
        self.has_other_position |= !is_held;
    }

    pub fn word(&self, has_stated_all: bool, now: Duration) -> Word {
        if self.has_held_token {
            Word::Vouches
        } else if !has_stated_all || self.has_other_position {
            Word::Unsure
        } else if self.has_held_position {
            Word::Vouches
        } else if now >= self.opened + REDIAL_WAIT {
            Word::Empty
        } else {
            Word::Unsure
        }
    }
}

pub struct Witnesses {
    start: Start,
    /// Each, with how long it has had no link while another had one.
    absences: BTreeMap<ActorId, Duration>,
    /// One stays here even if it ceases to be a witness, since only it can show that its embargoes were extended.
    awaited: BTreeMap<ActorId, Awaited>,
    /// When this manager first found itself waiting, and when it first found that half had vouched.
    waiting_since: Option<Duration>,
    half_since: Option<Duration>,
    is_marked_stopped: bool,
}

impl Witnesses {
    pub fn load(store: &CaseStore) -> Result<Self> {
        let mut witnesses = Self {
            start: store.get(Key::LastStart)?.unwrap_or_default(),
            absences: BTreeMap::new(),
            awaited: BTreeMap::new(),
            waiting_since: None,
            half_since: None,
            is_marked_stopped: store.get::<bool>(Key::StoppedCleanly)?.is_some(),
        };
        for (actor, _) in store.scan_all::<bool>(&Prefix::all(Kind::Witness))? {
            witnesses.absences.insert(actor.parse()?, Duration::ZERO);
        }
        for (actor, awaited) in store.scan_all(&Prefix::all(Kind::Awaited))? {
            witnesses.awaited.insert(actor.parse()?, awaited);
        }
        Ok(witnesses)
    }

    /// Whether the log has recorded a start. A new one has not, nor has one of release 0.1.
    pub fn are_on_record(store: &CaseStore) -> Result<bool> {
        Ok(store.get::<Start>(Key::LastStart)?.is_some())
    }

    /// Follows a start, or its end, that another manager has written.
    pub fn absorb_start(&mut self, store: &CaseStore) -> Result<()> {
        self.start = store.get(Key::LastStart)?.unwrap_or_default();
        self.is_marked_stopped = store.get::<bool>(Key::StoppedCleanly)?.is_some();
        if !self.start.is_waiting {
            (self.waiting_since, self.half_since) = (None, None);
        }
        Ok(())
    }

    pub fn absorb_witness(&mut self, store: &CaseStore, change: &Change) -> Result<()> {
        match store.get_changed::<bool>(change)? {
            Some(_) => self.absences.insert(change.rest.parse()?, Duration::ZERO),
            None => self.absences.remove(change.rest.as_str()),
        };
        Ok(())
    }

    pub fn absorb_awaited(&mut self, store: &CaseStore, change: &Change) -> Result<()> {
        match store.get_changed(change)? {
            Some(awaited) => self.awaited.insert(change.rest.parse()?, awaited),
            None => self.awaited.remove(change.rest.as_str()),
        };
        Ok(())
    }

    /// Begins to wait for every witness, unless the log has been open before in this `run`. With `copy_vouches`, this
    /// manager was serving until now, and the log holds all that it had seen.
    pub fn begin(&mut self, store: &mut CaseStore, run: &str, copy_vouches: bool) -> Result<()> {
        if self.start.run != run {
            // A log that has recorded no start has recorded no stop either. It gets the benefit of the doubt.
            let follows_clean_stop = match self.start.is_waiting {
                true => self.start.follows_clean_stop,
                false => self.is_marked_stopped || !Self::are_on_record(store)?,
            };
            self.start = Start { run: run.into(), is_waiting: true, follows_clean_stop, is_vouched_by_copy: false };
            store.put(Key::LastStart, &self.start);
            for actor in self.absences.keys().cloned().collect::<Vec<_>>() {
                self.set_awaited(store, &actor, Some(Awaited::Silent));
            }
        }
        if copy_vouches && self.start.is_waiting && !self.start.is_vouched_by_copy {
            self.start.is_vouched_by_copy = true;
            store.put(Key::LastStart, &self.start);
        }
        Ok(())
    }

    pub fn note_running(&mut self, store: &mut CaseStore) {
        if std::mem::take(&mut self.is_marked_stopped) {
            store.forget(Key::StoppedCleanly);
        }
    }

    pub fn note_clean_stop(&mut self, store: &mut CaseStore) {
        store.put(Key::StoppedCleanly, &true);
        self.is_marked_stopped = true;
    }

    /// Whether the log says that a manager runs.
    pub fn is_settled(&self) -> bool {
        !self.is_marked_stopped
    }

    pub fn is_waiting(&self) -> bool {
        self.start.is_waiting
    }

    pub fn contains(&self, actor: &ActorId) -> bool {
        self.absences.contains_key(actor)
    }

    pub fn count(&self) -> usize {
        self.absences.len()
    }

    pub fn is_awaited(&self, actor: &ActorId) -> bool {
        self.awaited.contains_key(actor)
    }

    /// The witnesses, and those that are still awaited.
    pub fn all(&self) -> BTreeSet<&ActorId> {
        self.absences.keys().chain(self.awaited.keys()).collect()
    }

    /// The witnesses that have not vouched.
    pub fn silent(&self) -> impl Iterator<Item = &ActorId> {
        self.awaited.keys().filter(|actor| self.contains(actor))
    }

    fn set_awaited(&mut self, store: &mut CaseStore, actor: &ActorId, awaited: Option<Awaited>) {
        if self.awaited.get(actor).copied() == awaited {
            return;
        }
        if let Some(awaited) = awaited {
            self.awaited.insert(actor.clone(), awaited);
            store.put(Key::Awaited(actor), &awaited);
        } else {
            self.awaited.remove(actor);
            store.forget(Key::Awaited(actor));
        }
    }

    pub fn add(&mut self, store: &mut CaseStore, actor: &ActorId) {
        if !self.contains(actor) {
            self.absences.insert(actor.clone(), Duration::ZERO);
            store.put(Key::Witness(actor), &true);
        }
    }

    fn remove(&mut self, store: &mut CaseStore, actor: &ActorId) {
        if self.absences.remove(actor).is_some() {
            store.forget(Key::Witness(actor));
        }
    }

    /// Neither counts nor awaits the actor any more.
    pub fn forget(&mut self, store: &mut CaseStore, actor: &ActorId) {
        self.remove(store, actor);
        self.set_awaited(store, actor, None);
    }

    /// Adds `elapsed` to the absence of each witness that has no link, provided that another has one. So the set never
    /// empties by itself.
    pub fn count_absences(&mut self, store: &mut CaseStore, is_linked: impl Fn(&ActorId) -> bool, elapsed: Duration) {
        if !self.absences.keys().any(&is_linked) {
            return;
        }
        let mut gone = Vec::new();
        for (actor, absence) in &mut self.absences {
            *absence = if is_linked(actor) { Duration::ZERO } else { *absence + elapsed };
            if *absence >= ABSENCE_MAX {
                gone.push(actor.clone());
            }
        }
        gone.iter().for_each(|actor| self.remove(store, actor));
    }

    /// Takes what an actor's links say now.
    pub fn hear(&mut self, store: &mut CaseStore, actor: &ActorId, word: Word) {
        if self.is_awaited(actor) {
            let awaited = match word {
                Word::Vouches => None,
                Word::Unsure => Some(Awaited::Silent),
                Word::Empty => Some(Awaited::Empty),
            };
            self.set_awaited(store, actor, awaited);
        }
    }

    /// Ends the wait if enough witnesses have vouched.
    pub fn end_wait_if_due(&mut self, store: &mut CaseStore, now: Duration) {
        if !self.start.is_waiting {
            return;
        }
        let waited = now.saturating_sub(*self.waiting_since.get_or_insert(now));
        let (total, silent) = (self.absences.len(), self.silent().count());
        let is_rest_empty = self.silent().all(|actor| self.awaited[actor] == Awaited::Empty);
        let has_half = 2 * (total - silent) >= total
            && now >= *self.half_since.get_or_insert(now) + REBUTTAL_WAIT
            && waited >= REDIAL_WAIT;
        let has_copy = self.start.is_vouched_by_copy && waited >= FAILOVER_WAIT;
        if silent == 0 || has_half || has_copy {
            self.end_wait(store);
        } else if is_rest_empty && self.start.follows_clean_stop {
            tracing::warn!(
                "{silent} of {total} witnesses have only empty replicas, and cannot vouch; the log ends in a clean \
                 stop, and is taken to be whole"
            );
            if silent == total { self.release(store) } else { self.end_wait(store) }
        }
    }

    fn end_wait(&mut self, store: &mut CaseStore) {
        (self.start.is_waiting, self.waiting_since, self.half_since) = (false, None, None);
        store.put(Key::LastStart, &self.start);
    }

    /// Takes the log to be whole, whoever has not vouched.
    pub fn release(&mut self, store: &mut CaseStore) {
        for actor in self.awaited.keys().cloned().collect::<Vec<_>>() {
            self.set_awaited(store, &actor, None);
        }
        self.end_wait(store);
    }
}
