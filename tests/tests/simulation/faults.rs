//! One random step: ordinary progress, or a fault.

use std::{collections::VecDeque, time::Duration};

use caseledger_ledger::Core;
use caseledger_proto::{
    self as pb,
    convert::{entry_to_wire, up_to_wire},
    gossip_message::Kind,
    manager_message::Kind as Down,
    replica_message::Kind as Up,
};
use caseledger_shared::messages::{Statement, ToManager};
use caseledger_tests::{forge, forged_note, note};
use fastrand::Rng;

use crate::world::World;

/// The comparison that opens a stream rests on the stream's order, as its first message does.
trait OnWire: Clone {
    fn is_of_opening(&self) -> bool;
}

impl OnWire for pb::ReplicaMessage {
    fn is_of_opening(&self) -> bool {
        matches!(self.kind, Some(Up::Summary(_) | Up::OpeningReads(_)))
    }
}

impl OnWire for pb::ManagerMessage {
    fn is_of_opening(&self) -> bool {
        matches!(self.kind, Some(Down::Differences(_)))
    }
}

impl OnWire for pb::GossipMessage {
    fn is_of_opening(&self) -> bool {
        matches!(self.kind, Some(Kind::Summary(_) | Kind::Differences(_)))
    }
}

/// Takes messages off the wire, of which a bad network loses, repeats and reorders some.
fn arrivals<T: OnWire>(wire: &mut VecDeque<T>, random: &mut Rng, trouble: u8) -> Vec<T> {
    let mut arrived = Vec::new();
    for _ in 0..random.usize(1..8).min(wire.len()) {
        let anywhere = random.usize(..wire.len());
        let is_safe = wire.iter().take(anywhere + 1).any(T::is_of_opening);
        match (random.u8(..100) < trouble && !is_safe).then(|| random.u8(..3)) {
            Some(0) => drop(wire.pop_front()),
            Some(1) => arrived.push(wire[anywhere].clone()),
            Some(_) => arrived.extend(wire.remove(anywhere)),
            None => arrived.extend(wire.pop_front()),
        }
    }
    arrived
}

impl World {
    pub fn run(&mut self, steps: usize) {
        for _ in 0..steps {
            self.step();
            self.check();
        }
    }

    fn step(&mut self) {
        let (place, trouble) = (self.random.usize(..self.sites.len()), self.trouble);
        match self.random.u16(..1020) {
            820..827 | 977..979 | 1000.. if self.is_in_disaster => {}
            0..170 => self.act(),
            170..185 => self.retry(),
            185..200 => self.create_case(),
            200..390 => self.poll(place),
            390..470 => self.manager.commit(),
            470..590 => self.sites[place].machine.commit(),
            590..820 => self.carry(place, trouble),
            820..824 => self.rotate(),
            824 => self.revoke(),
            825..827 => self.sign_second_history(place),
            827..830 => self.pass_time(Duration::from_secs(40)),
            830..840 => self.manager.keep_up(),
            840..870 => self.sites[place].machine.keep_up(),
            870..910 => {
                let duration = Duration::from_millis(1 << self.random.u8(4..14));
                self.pass_time(duration);
            }
            910..955 => {
                self.boot_manager();
                self.connect(place);
            }
            955..963 => self.disconnect(place),
            963..966 => self.crash_manager(),
            966 => self.stop_manager(),
            967..977 => {
                self.disconnect(place);
                self.sites[place].machine.crash(&mut self.random);
            }
            977..979 => {
                self.disconnect(place);
                self.sites[place].machine.wipe();
            }
            979..995 => self.deliver_false_entry(place),
            995..1000 => self.nag(place),
            1000..1008 => self.take_snapshot(),
            _ => self.redial_all(),
        }
        self.release();
        self.check_signed(place);
    }

    /// Replicas that are up dial again within a second, which keeps a start from taking much of a run.
    fn redial_all(&mut self) {
        self.boot_manager();
        for place in 0..self.sites.len() {
            if self.sites[place].machine.core.is_some() {
                self.connect(place);
            }
        }
    }

    fn carry(&mut self, place: usize, trouble: u8) {
        self.deliver_head_tokens(place);
        let Some(link) = &mut self.sites[place].link else { return };
        let (up, down) =
            (arrivals(&mut link.up, &mut self.random, trouble), arrivals(&mut link.down, &mut self.random, trouble));
        let [gossip_up, gossip_down] =
            [&mut link.gossip_up, &mut link.gossip_down].map(|wire| arrivals(wire, &mut self.random, trouble));
        gossip_up.into_iter().for_each(|message| self.gossip_up(place, message));
        gossip_down.into_iter().for_each(|message| self.gossip_down(place, message));
        up.into_iter().for_each(|message| self.deliver_up(place, message));
        down.into_iter().for_each(|message| self.deliver_down(place, message));
    }

    fn deliver_false_entry(&mut self, place: usize) {
        let machine = &mut self.sites[place].machine;
        let (Some(case), Some(replica)) = (self.random.choice(&self.cases).copied(), &mut machine.core) else { return };
        let Some(tail) = replica.tail(case).unwrap().filter(|tail| tail.index >= 0) else { return };
        let Ok(last) = replica.ledger_mut().store.unfiltered().entry(case, tail.index) else { return };
        let (last, actor) = (entry_to_wire(last, true), machine.identity.actor().as_str());
        let next = forged_note(&last, actor);
        let entry = match self.random.u8(..6) {
            0 => pb::CaseLedgerEntry { log_object_id: "altered".into(), ..next },
            1 => forge(&last, actor, "close_case", note("not what it claims to be")),
            2 => forged_note(&next, actor),
            _ => next,
        };
        self.deliver_down(place, pb::ManagerMessage { kind: Some(Down::Announce(entry)) });
    }

    /// A peer that says the same thing again and again, and reads what that draws.
    fn nag(&mut self, place: usize) {
        let replays = |world: &Self| world.manager.core.as_ref().map_or(0, |manager| manager.counters().replays);
        let (Some(case), Some(replica)) =
            (self.random.choice(&self.cases).copied(), &mut self.sites[place].machine.core)
        else {
            return;
        };
        let position = replica
            .ledger_mut()
            .store
            .case(case)
            .unwrap()
            .filter(|case| case.incomplete.is_none())
            .map(|case| case.state.seed.genesis());
        let before = replays(self);
        for _ in 0..5 {
            self.deliver_up(place, up_to_wire(ToManager::Reject(Statement { case, position })));
            self.poll(place);
        }
        assert!(replays(self) <= before + 1, "one position has drawn several replays at once");
    }
}
