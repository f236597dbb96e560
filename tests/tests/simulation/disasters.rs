//! The faults that a crash does not cover: a log that goes back in time or rots, a second manager, and a wrong clock.
//!
//! Each goes on for some steps among all the ordinary faults, and is then put right as an operator would. It is brought
//! about only where the manual promises a cure: a rollback, say, only if enough replicas have a newer head token.

use std::time::Duration;

use caseledger_ledger::Core;
use caseledger_shared::{
    chain::{CaseId, Position},
    messages::HeadToken,
};
use caseledger_store::LogOffset;
use caseledger_tests::FakeDisk;

use crate::{
    paths::Path,
    world::{ORGANISATIONS, Snapshot, World},
};

const STEPS: usize = 60;
const DAY_SECONDS: i64 = 86_400;

impl World {
    pub fn take_snapshot(&mut self) {
        if self.snapshot.is_none() || self.random.u8(..4) == 0 {
            // The snapshot may be of a manager that has crashed, and whose last batch is whole after all.
            self.boot_manager();
            let platters = self.manager.disk.0.lock().clone();
            let (end, old_tokens) = (self.manager.durable_end(), self.replica(0).head_tokens().unwrap());
            self.snapshot = Some(Snapshot { platters, end, old_tokens });
        }
    }

    pub fn disaster(&mut self) {
        self.operate();
        self.is_in_disaster = true;
        self.idle_sometimes();
        self.run(STEPS / 2);
        self.boot_manager();
        match self.random.u8(..12) {
            0..5 => self.roll_back(false),
            5 => self.roll_back(true),
            6 => self.wipe_manager(),
            7 | 8 => self.rot_at_manager(),
            9 => self.rot_at_replica(),
            _ => self.skew_clocks(),
        }
        self.is_in_disaster = false;
    }

    /// Long enough for every linked replica to get a head token.
    fn idle_sometimes(&mut self) {
        if self.random.u8(..4) > 0 {
            self.pass_time(Duration::from_secs(5));
            self.idle(1);
        }
    }

    /// Whether the site has, for good, a head token from when the log had gone past `end`.
    fn can_prove_more_than(&mut self, place: usize, end: LogOffset) -> bool {
        let now = self.now;
        self.replica(place).flush(now).unwrap();
        self.sites[place].machine.commit();
        let (tokens, sequence) =
            (self.replica(place).head_tokens().unwrap(), self.manager.identity.manifest().sequence);
        let site = &self.sites[place];
        let is_later = |token: &HeadToken| {
            self.oracle.head_tokens.get(&token.0).is_some_and(|issued| issued.0 > end && issued.1 == sequence)
        };
        let is_honest = site.takes_tokens && site.lie.is_none() && !self.oracle.revoked.contains(&site.organisation);
        is_honest && tokens.iter().any(is_later)
    }

    /// Starts a manager on the snapshot: in place of the first, or with `is_second` while the first is out of reach.
    fn roll_back(&mut self, is_second: bool) {
        let Some(Snapshot { platters, end, old_tokens }) = self.snapshot.take() else { return };
        let is_lying = self.random.u8(..3) == 0;
        self.crash_manager();
        self.sites[0].lie = is_lying.then_some(old_tokens);
        let stale = self.manager.with_disk(platters);
        let first = std::mem::replace(&mut self.manager, stale);
        self.boot_manager();
        let witnesses = self.progress().witnesses;
        let mut can_prove = [true; ORGANISATIONS];
        for place in 0..self.sites.len() {
            can_prove[self.sites[place].organisation] &= self.can_prove_more_than(place, end);
        }
        let is_witness = |place: &usize| witnesses.iter().any(|each| each.actor == *self.organisations[*place].actor());
        let provers = (0..ORGANISATIONS).filter(is_witness).filter(|place| can_prove[*place]).count();
        let is_provable = 2 * provers > witnesses.len();
        if is_provable {
            let had_loss = std::mem::replace(&mut self.oracle.has_had_loss, true);
            self.oracle.is_stale = true;
            self.paths.reach(if is_second { Path::SecondManager } else { Path::Rollback });
            self.paths.reach_if(is_lying, Path::RollbackWithLiar);
            self.run(STEPS);
            if is_second {
                self.boot_manager();
                self.idle(6);
                (self.oracle.is_stale, self.oracle.has_had_loss) = (false, had_loss);
            }
        }
        self.sites[0].lie = None;
        if is_second || !is_provable {
            self.disconnect_all();
            self.manager = first;
            return;
        }
        self.disconnect(0);
        self.recover();
    }

    /// Sometimes the operator does not wait for a replica that is down, which may fork a case.
    fn recover(&mut self) {
        self.boot_manager();
        (0..self.sites.len()).for_each(|place| self.connect(place));
        if self.random.u8(..3) == 0 {
            let organisation = self.random.usize(..ORGANISATIONS);
            self.disconnect_all();
            self.sites.iter_mut().for_each(|site| site.is_away = site.organisation == organisation);
        }
        self.operate();
        if self.sites.iter().any(|site| site.is_away) {
            (0..20).for_each(|_| self.act());
            self.idle(1);
        }
        self.sites.iter_mut().for_each(|site| site.is_away = false);
    }

    fn wipe_manager(&mut self) {
        let prover = (0..self.sites.len()).find(|place| self.can_prove_more_than(*place, LogOffset::default()));
        self.crash_manager();
        self.manager.wipe();
        self.boot_manager();
        self.enrol_all();
        (self.oracle.is_stale, self.oracle.has_had_loss) = (true, true);
        match prover.filter(|_| self.random.bool()) {
            Some(place) => self.connect(place),
            None => self.manager().0.enter_recovery("it was started with --recover"),
        }
        self.manager.commit();
        self.paths.reach(Path::WipedManager);
        self.run(STEPS);
        self.recover();
    }

    /// An entry that both the manager and a linked replica hold, and that is not the last at either.
    fn shared_entry(&mut self) -> Option<(usize, CaseId, Position)> {
        self.run_until_quiet();
        self.manager().0.check_serving().ok()?;
        let (place, case) = (self.random.usize(..self.sites.len()), *self.random.choice(&self.cases)?);
        let site = &self.sites[place];
        site.link.as_ref().filter(|_| !self.oracle.has_second_history(case))?;
        let (actor, tail) = (site.machine.identity.actor().clone(), self.replica(place).tail(case).unwrap()?);
        let cut_off = self.manager().0.ledger_mut().view(case, &actor).ok()?.cut_off();
        let index = (tail == cut_off && tail.index > 0).then(|| self.random.i32(0..tail.index))?;
        Some((place, case, self.manager().0.ledger_mut().store.position_at(case, index).unwrap()?))
    }

    fn rot_at_manager(&mut self) {
        let Some((place, case, entry)) = self.shared_entry() else { return };
        self.manager.keep_up();
        if !flip_bit(&self.manager.disk, case, entry, self.random.usize(..)) {
            return;
        }
        // A start that comes across it before it is repaired begins a recovery.
        self.oracle.has_had_loss = true;
        self.snapshot = None;
        if self.random.bool() {
            self.stop_manager();
            self.manager.index = Default::default();
            self.boot_manager();
            self.manager.commit();
            self.oracle.is_stale = true;
            self.paths.reach(Path::RotAtManagersStart);
        } else {
            assert!(
                self.manager().0.ledger_mut().store.unfiltered().entry(case, entry.index).is_err(),
                "a damaged entry is served"
            );
            self.paths.reach(Path::RotAtManager);
        }
        self.run(STEPS);
        self.operate();
        // A manager that has lost who is in the case asks only a replica whose tail it holds.
        let has_false_tail =
            self.replica(place).tail(case).unwrap().is_some_and(|tail| !self.oracle.was_written(&tail.hash));
        if has_false_tail && self.oracle.stranded.contains(&(place, case)) {
            return;
        }
        _ = self.manager().0.ledger_mut().store.unfiltered().entry(case, entry.index);
        self.idle(3);
        assert_eq!(
            self.manager().0.ledger_mut().store.unfiltered().entry(case, entry.index).map(|entry| entry.position()),
            Ok(entry)
        );
    }

    fn rot_at_replica(&mut self) {
        let Some((place, case, entry)) = self.shared_entry() else { return };
        self.sites[place].machine.keep_up();
        if !flip_bit(&self.sites[place].machine.disk, case, entry, self.random.usize(..)) {
            return;
        }
        self.paths.reach(Path::RotAtReplica);
        assert!(
            self.replica(place).ledger_mut().store.unfiltered().entry(case, entry.index).is_err(),
            "a damaged entry is served"
        );
        self.run(STEPS);
        self.operate();
        _ = self.replica(place).ledger_mut().store.unfiltered().entry(case, entry.index);
        self.idle(3);
        assert_eq!(
            self.replica(place).ledger_mut().store.unfiltered().entry(case, entry.index).map(|entry| entry.position()),
            Ok(entry)
        );
    }

    /// The manager's clock, one replica's, or both go wrong, each in its own way.
    fn skew_clocks(&mut self) {
        // With nobody to say otherwise, a manager believes its clock in the end.
        if self.progress().witnesses.is_empty() || !self.sites[1].takes_tokens || !self.oracle.revoked.is_empty() {
            return;
        }
        self.manager.commit();
        let place = self.random.usize(..self.sites.len());
        self.manager.skew_seconds = self.random.choice([365 * DAY_SECONDS, 3600, -3600, 0]).unwrap_or(0);
        self.sites[place].machine.skew_seconds = self.random.choice([30 * DAY_SECONDS, -DAY_SECONDS, 0]).unwrap_or(0);
        self.run(2 * STEPS);
        self.boot_manager();
        self.idle(2);
        let is_doubted = self.progress().believed_time.is_some();
        self.paths.reach_if(is_doubted, Path::ClockDoubted);
        self.manager.skew_seconds = 0;
        self.sites[place].machine.skew_seconds = 0;
        self.idle(16);
    }
}

/// Flips a bit in the entry's record, unless the log has that entry more than once.
pub fn flip_bit(disk: &FakeDisk, case: CaseId, entry: Position, random: usize) -> bool {
    let start = [&case.0.as_bytes()[..], &entry.index.to_le_bytes(), &entry.hash.0].concat();
    let mut platters = disk.0.lock();
    let mut found = Vec::new();
    for (segment, (bytes, _)) in &platters.segments {
        let places = bytes.windows(start.len()).enumerate().filter(|(_, window)| *window == start);
        found.extend(places.map(|(place, _)| (*segment, place)));
    }
    let [(segment, place)] = found[..] else { return false };
    // The record's header and kind take the nine bytes before, and no entry is shorter than 300.
    platters.segments.get_mut(&segment).unwrap().0[place - 9 + random % 300] ^= 1 << (random % 8);
    true
}
