//! The manager's operator, who follows the manual.

use case_manager::core::Progress;
use caseledger_ledger::Core;

use crate::{paths::Path, world::World};

impl World {
    pub fn progress(&mut self) -> Progress {
        let (manager, now) = self.manager();
        manager.recovery_progress(now).unwrap()
    }

    /// Lets the replicas link and report, and then does whatever `recovery status` asks for.
    pub fn operate(&mut self) {
        self.boot_manager();
        let was_waiting = self.progress().waiting_for.is_some();
        self.run_until_quiet();
        if self.oracle.has_had_loss || self.manager().0.check_serving().is_err() {
            self.idle(7);
        }
        let progress = self.progress();
        assert!(!self.oracle.is_stale || progress.reason.is_some(), "a loss has gone unnoticed");
        if progress.reason.is_some() {
            self.end_recovery();
        } else if progress.witnesses.iter().any(|witness| !witness.has_vouched) || progress.waiting_for.is_some() {
            self.end_wait(&progress);
        } else {
            self.paths.reach_if(was_waiting, Path::GateOpenedByWitnesses);
        }
        for case in self.progress().forked {
            assert!(self.oracle.has_second_history(case), "a manager with one history holds a case back");
            self.paths.reach(Path::ManagerFoundOwnFork);
            let actors: Vec<_> = self.organisations.iter().map(|each| each.actor().clone()).collect();
            let (manager, now) = self.manager();
            assert!(
                actors.iter().all(|actor| manager.ledger_mut().view(case, actor).is_err()),
                "a forked case is served"
            );
            manager.release_fork(case, now).unwrap();
        }
        self.manager.commit();
    }

    fn end_wait(&mut self, progress: &Progress) {
        for witness in progress.witnesses.iter().filter(|witness| !witness.has_vouched) {
            for site in self.sites.iter().filter(|site| *site.machine.identity.actor() == witness.actor) {
                assert!(site.link.as_ref().is_none_or(|link| !link.has_good_token), "a good token has not vouched");
            }
        }
        self.paths.reach(Path::GateOpenedByOperator);
        let (manager, now) = self.manager();
        manager.release(false, now).unwrap();
    }

    fn end_recovery(&mut self) {
        // Validations go once per connection, so those that the network lost come with the next.
        self.disconnect_all();
        self.idle(2);
        self.check_signed_is_back();
        let progress = self.progress();
        if !progress.unsigned.is_empty() && self.random.bool() {
            self.manager().0.accept_unsigned(None, &[]).unwrap();
            self.idle(3);
            self.paths.reach(Path::UnsignedSuffixAccepted);
        } else {
            self.paths.reach_if(!progress.unsigned.is_empty(), Path::UnsignedSuffixDiscarded);
        }
        self.accept_losses();
        let (manager, now) = self.manager();
        manager.release(true, now).unwrap();
        self.manager.commit();
        self.accept_losses();
        self.run_until_quiet();
    }

    /// The manager holds again all that a linked replica has its signature on, under its present key.
    fn check_signed_is_back(&mut self) {
        let manager = self.manager.core.as_mut().unwrap().ledger_mut();
        // Entries come back from the highest down, so a case waits for a replica that showed more and then went away,
        // or was revoked.
        let is_any_away =
            self.sites.iter().any(|site| site.is_away || self.oracle.revoked.contains(&site.organisation));
        for site in self.sites.iter_mut().filter(|site| site.link.is_some()) {
            for &case in self.cases.iter().filter(|case| !self.oracle.has_second_history(**case)) {
                if is_any_away && manager.store.needs_repair(case) {
                    continue;
                }
                let validation =
                    site.machine.core.as_mut().unwrap().ledger_mut().validations().managers_validation(case).unwrap();
                if let Some(validation) =
                    validation.filter(|validation| validation.is_under(manager.keys.identity().manifest()))
                {
                    assert_eq!(
                        manager.store.holds(case, validation.ledger_position),
                        Ok(true),
                        "a signed entry is not back"
                    );
                    self.paths.reach(Path::SignedEntriesBack);
                }
            }
        }
    }
}
