//! Rotations, revocations, and a manager that signs a second history for one replica.

use std::time::Duration;

use caseledger_ledger::Core;
use caseledger_proto::{self as pb, convert::entry_to_wire, manager_message::Kind as Down};
use caseledger_shared::{
    chain::Entry,
    identity::{ForkProof, Manifest},
    messages::Gossip,
    verify::Line,
};
use caseledger_tests::{forged_note, note, on};

use crate::{
    paths::Path,
    script::{CASE, GUEST, OWNER},
    world::{ORGANISATIONS, World, identity, key},
};

impl World {
    /// The files change at once. Each node notices them in its own time.
    pub fn rotate(&mut self) {
        let owner = self.random.usize(..=ORGANISATIONS);
        let files = self.organisations.get_mut(owner).unwrap_or(&mut self.manager.identity);
        *files = identity(owner, files.manifest().sequence + 1);
        let (files, sites) = (files.clone(), self.sites.iter_mut().filter(|site| site.organisation == owner));
        sites.for_each(|site| site.machine.identity = files.clone());
    }

    pub fn revoke(&mut self) {
        let owner = self.random.usize(..ORGANISATIONS);
        let revocation = Manifest::revocation(self.organisations[owner].actor().clone(), &key(owner, 0)).unwrap();
        if self.manager.core.is_some() {
            self.oracle.revoked.insert(owner);
            let (manager, now) = self.manager();
            manager.ledger_mut().admit_manifest(&revocation).unwrap();
            manager.follow_up_keys(now).unwrap();
        }
    }

    pub fn sign_second_history(&mut self, place: usize) {
        let site = &mut self.sites[place];
        let (Some(case), Some(replica), Some(_)) =
            (self.random.choice(&self.cases).copied(), &mut site.machine.core, &site.link)
        else {
            return;
        };
        let Some((seed, tail)) =
            replica.ledger_mut().store.case(case).unwrap().map(|case| (case.state.seed.clone(), case.tail))
        else {
            return;
        };
        let Ok(last) = replica.ledger_mut().store.unfiltered().entry(case, tail.index.max(0)) else { return };
        let entry = forged_note(&entry_to_wire(last, true), site.machine.identity.actor().as_str());
        let validation = self.manager.identity.validate(&seed, Entry::try_from(entry.clone()).unwrap().position());
        self.oracle.cheated.insert((place, case));
        self.deliver_down(place, pb::ManagerMessage { kind: Some(Down::Announce(entry)) });
        let paired = ((*validation).clone(), Some((**self.manager.identity.manifest()).clone()));
        self.gossip_down(place, Gossip::Validation(Box::new(paired)).into());
    }

    /// No replica gives up what the manager has signed, or accuses a manager that is honest with it.
    pub fn check_signed(&mut self, place: usize) {
        let Some(replica) = &mut self.sites[place].machine.core else {
            return self.oracle.signed.retain(|(site, _), _| *site != place);
        };
        for &case in &self.cases {
            let ledger = replica.ledger_mut();
            if let Some(before) = self.oracle.signed.get(&(place, case)) {
                assert_ne!(ledger.store.holds(case, *before), Ok(false), "a replica has given up a signed entry");
            }
            assert!(
                !ledger.forks.is_forked(case) || self.oracle.is_exempt(place, case),
                "an honest manager is accused"
            );
            self.paths.reach_if(ledger.forks.is_forked(case), Path::ReplicaProvedFork);
            if let Some(validation) = ledger.validations().managers_validation(case).unwrap() {
                self.oracle.signed.insert((place, case), validation.ledger_position);
            }
        }
    }

    /// With every link opened afresh: the manager's signature reaches every replica, and a second history is proved.
    pub fn check_validations(&mut self) {
        let manager = self.manager.core.as_mut().unwrap().ledger_mut();
        for (place, site) in self.sites.iter_mut().enumerate().filter(|(_, site)| site.link.is_some()) {
            let replica = site.machine.core.as_mut().unwrap().ledger_mut();
            for &case in self.cases.iter().filter(|case| !self.oracle.stranded.contains(&(place, **case))) {
                let Ok(cut_off) = manager.view(case, site.machine.identity.actor()).map(|view| view.cut_off()) else {
                    continue;
                };
                let Some(signed) = replica
                    .validations()
                    .managers_validation(case)
                    .unwrap()
                    .map(|validation| validation.ledger_position)
                else {
                    panic!("no signature has come")
                };
                if replica.forks.is_forked(case) {
                    let (_, lines) =
                        replica.view(case, site.machine.identity.actor()).unwrap().evidence("").unwrap().unwrap();
                    let mut proof = None;
                    for line in lines {
                        match Line::parse(&line).unwrap() {
                            Line::Fork { low, high } => proof = Some(ForkProof::new(&low, &high).unwrap()),
                            Line::ForkEntry(entry) => proof.as_mut().unwrap().follow(&entry).unwrap(),
                            _ => {}
                        }
                    }
                    assert!(proof.unwrap().is_complete(), "the evidence proves nothing");
                } else {
                    // A second history that only goes on from where the first one ends contradicts nothing yet.
                    let is_extension =
                        self.oracle.cheated.contains(&(place, case)) && replica.store.holds(case, cut_off).unwrap();
                    assert!(
                        signed == cut_off || is_extension,
                        "site {place} has {signed} signed in {case}, and the manager {cut_off}"
                    );
                }
            }
        }
        for &case in self.cases.iter().filter(|case| !self.oracle.has_second_history(**case)) {
            let Some((tail, validators)) = manager
                .store
                .case(case)
                .unwrap()
                .filter(|case| case.incomplete.is_none())
                .map(|case| (case.tail, Vec::from_iter(case.state.validators_at(case.tail.index).copied())))
            else {
                continue;
            };
            if validators.len() > 1
                && validators
                    .iter()
                    .all(|term| !manager.keys.keyring().of_master(&term.master).unwrap().is_revocation())
            {
                assert_eq!(
                    manager.view(case, identity(ORGANISATIONS, 1).actor()).unwrap().signed().unwrap().by_quorum,
                    Some(tail),
                    "a full set of validators makes no quorum"
                );
            }
        }
    }
}

#[test]
fn a_cut_off_that_was_signed_just_as_the_manager_rotated_is_signed_again() {
    let mut world = World::with_guest();
    let removal = world.write(OWNER, on("Remove", world.organisations[GUEST].actor().as_str())).unwrap();
    world.write(OWNER, note("past the cut-off")).unwrap();
    world.run_until_quiet();
    let send = |world: &mut World| {
        world.poll(GUEST);
        world.manager.commit();
        world.release();
        std::mem::take(&mut world.sites[GUEST].link.as_mut().unwrap().gossip_down)
    };
    (0..2).for_each(|_| world.pass_time(Duration::from_secs(1)));
    let under_old_key = send(&mut world);
    world.manager.identity = identity(ORGANISATIONS, 2);
    world.manager.keep_up();
    let new_manifest = send(&mut world);
    assert!(!under_old_key.is_empty() && !new_manifest.is_empty());
    new_manifest.into_iter().chain(under_old_key).for_each(|message| world.gossip_down(GUEST, message));

    let signed = |world: &mut World| {
        world.replica(GUEST).ledger_mut().validations().managers_validation(CASE).unwrap().unwrap().index()
    };
    assert!(signed(&mut world) < removal);
    world.idle(2);
    assert_eq!(signed(&mut world), removal);
}
