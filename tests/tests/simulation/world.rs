//! A manager, replicas and the links between them, on a fake clock.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
    task::{Poll, Waker},
    time::Duration,
};

use case_manager::core::{Enrolment, Manager};
use case_replica::core::Replica;
use caseledger_proto as pb;
use caseledger_shared::{
    chain::{ActorId, BufferLimits, CaseId, Now, Time},
    core::{Core, LinkId, Purpose},
    protocol::{Gossip, Receipt, ToManager, ToReplica},
    refusal::{Reason, Refusal, Result},
    serve::link_wire::{down_from_wire, down_to_wire, up_from_wire, up_to_wire},
    store::Plan,
    trust::{Grant, Identity, Manifest, Policy, Scope, SecretKey},
};
use fastrand::Rng;
use parking_lot::Mutex;
use uuid::Uuid;

use crate::{machine::Machine, oracle::Oracle};

pub const ORGANISATIONS: usize = 3;
const BUFFER: BufferLimits = BufferLimits { case_entries: 6, case_bytes: 1 << 20, total_bytes: 30 << 10 };

pub enum ManagerOutput {
    Link(usize, LinkId, Vec<ToReplica<Plan>>, Vec<Gossip>),
    Receipts(CaseId, Vec<Receipt>),
}

/// One connection, with the messages that are on their way.
pub struct Link {
    pub id: LinkId,
    identity: Identity,
    pub up: VecDeque<pb::ReplicaMessage>,
    pub down: VecDeque<pb::ManagerMessage>,
    pub gossip_up: VecDeque<pb::GossipMessage>,
    pub gossip_down: VecDeque<pb::GossipMessage>,
}

pub struct Site {
    pub organisation: usize,
    pub machine: Machine<Replica, (LinkId, Vec<ToManager>, Vec<Gossip>)>,
    pub link: Option<Link>,
    /// The cases for whose open gap a Reject has gone out on this link.
    pub rejected: BTreeSet<CaseId>,
}

pub struct World {
    pub random: Rng,
    pub now: Now,
    pub manager: Machine<Manager, ManagerOutput>,
    pub organisations: Vec<Identity>,
    pub sites: Vec<Site>,
    pub cases: Vec<CaseId>,
    /// Every act that was ever sent, for retries.
    pub sent: Vec<(usize, CaseId, String)>,
    pub receipts: Arc<Mutex<Vec<(CaseId, Receipt)>>>,
    pub oracle: Oracle,
    pub messages: usize,
    links: LinkId,
}

pub fn key(owner: usize, number: u32) -> SecretKey {
    SecretKey::from_seed(std::array::from_fn(|place| [owner as u8, number as u8][place % 2]))
}

pub fn identity(owner: usize, sequence: u32) -> Identity {
    let actor: ActorId = format!("https://actor-{owner}.example").parse().unwrap();
    let policy = Policy { validates: true, allow_unsigned: true };
    Identity::new(
        Manifest::issue(actor, &key(owner, 0), sequence, &key(owner, sequence), policy).unwrap(),
        key(owner, sequence),
    )
    .unwrap()
}

fn hear(core: &mut impl Core, link: LinkId, message: pb::GossipMessage, now: Now) {
    let verified = core.base().sift(link, vec![message.try_into().unwrap()], now).unwrap().verify();
    core.accept_gossip(link, verified, now).unwrap();
}

fn ready<T>(poll: Poll<Result<Vec<T>>>) -> Result<Vec<T>> {
    if let Poll::Ready(messages) = poll { messages } else { Ok(Vec::new()) }
}

impl World {
    pub fn new(seed: u64) -> Self {
        let organisations: Vec<_> = (0..ORGANISATIONS).map(|owner| identity(owner, 1)).collect();
        let site = |(node, organisation): (u128, usize)| {
            let machine = Machine::new(organisations[organisation].clone(), Uuid::from_u128(node));
            Site { organisation, machine, link: None, rejected: BTreeSet::new() }
        };
        let mut world = Self {
            random: Rng::with_seed(seed),
            now: Now { wall: Time(1_800_000_000_000_000), uptime: Duration::ZERO },
            manager: Machine::new(identity(ORGANISATIONS, 1), Uuid::max()),
            sites: (0..).zip([0, 1, 2, 0]).map(site).collect(),
            organisations,
            cases: Vec::new(),
            sent: Vec::new(),
            receipts: Arc::default(),
            oracle: Oracle::default(),
            messages: 0,
            links: 0,
        };
        world.boot_manager();
        for organisation in &world.organisations {
            world
                .manager
                .core
                .as_mut()
                .unwrap()
                .enrol(organisation.manifest(), Some(Enrolment { takes_reports: true }), world.now)
                .unwrap();
        }
        world.manager.commit();
        // The last site joins late.
        (0..ORGANISATIONS).for_each(|site| world.connect(site));
        world
    }

    pub fn boot_manager(&mut self) {
        if self.manager.core.is_none() {
            self.manager.boot(None, |base| Manager::open(base, self.now).unwrap());
        }
    }

    pub fn crash_manager(&mut self) {
        (0..self.sites.len()).for_each(|site| self.disconnect(site));
        self.manager.crash(&mut self.random);
    }

    /// Starts the replica if it is down, and links it if it is not linked.
    pub fn connect(&mut self, place: usize) {
        let site = &mut self.sites[place];
        if site.machine.core.is_none() {
            site.machine
                .boot(Some(identity(ORGANISATIONS, 1).manifest().clone()), |base| Replica::open(base, BUFFER).unwrap());
        }
        let (replica, identity) = (site.machine.core.as_mut().unwrap(), site.machine.identity.clone());
        if site.link.is_some() {
            return;
        }
        let Some(manager) = &mut self.manager.core else {
            return replica.link_closed(Some("the manager is down".into()));
        };
        // The greeting: each end shows the other its manifest.
        replica.base().adopt(identity.clone()).unwrap();
        let shown = manager.base().identity().manifest().clone();
        _ = (replica.base().admit(&shown).unwrap(), manager.base().admit(identity.manifest()).unwrap());
        let grant = Grant {
            actor: identity.actor().clone(),
            key: identity.key().public(),
            expires: Time(i64::MAX),
            scope: Scope::Unlimited,
        };
        if let Err(refusal) = manager.check_grant(&grant, Purpose::Ledger, self.now) {
            return replica.link_closed(Some(refusal.message));
        }
        self.links += 1;
        manager.open_link(self.links, grant, replica.link_opened(self.now), self.now);
        manager.base().open_gossip(self.links, identity.manifest());
        replica.base().open_gossip(self.links, &shown);
        let (up, down, gossip_up, gossip_down) = Default::default();
        site.link = Some(Link { id: self.links, identity, up, down, gossip_up, gossip_down });
    }

    pub fn disconnect(&mut self, place: usize) {
        let site = &mut self.sites[place];
        let Some(link) = site.link.take() else { return };
        site.rejected.clear();
        if let Some(replica) = &mut site.machine.core {
            replica.link_closed(None);
            replica.base().close_gossip(link.id);
        }
        if let Some(manager) = &mut self.manager.core {
            manager.close_link(link.id);
            manager.base().close_gossip(link.id);
        }
    }

    pub fn pass_time(&mut self, duration: Duration) {
        self.now = Now { wall: self.now.wall + duration, uptime: self.now.uptime + duration };
        self.manager.core.iter_mut().for_each(|manager| manager.tick(self.now).unwrap());
        self.sites
            .iter_mut()
            .flat_map(|site| &mut site.machine.core)
            .for_each(|replica| replica.tick(self.now).unwrap());
    }

    /// Has both ends of a link say what they have to say. It leaves them once their disks have caught up.
    pub fn poll(&mut self, place: usize) {
        let site = &mut self.sites[place];
        let (Some(link), Some(replica), Some(manager)) = (&site.link, &mut site.machine.core, &mut self.manager.core)
        else {
            return;
        };
        let id = link.id;
        let (messages, gossip) =
            (ready(replica.poll_link(self.now, Waker::noop())), ready(replica.base().poll_gossip(id, Waker::noop())));
        let rejected =
            |message: &ToManager| if let ToManager::Reject(reject) = message { Some(reject.case) } else { None };
        site.rejected.extend(messages.iter().flatten().filter_map(rejected));
        site.machine.hold_back((id, messages.unwrap(), gossip.unwrap()));
        match ready(manager.poll_link(id, self.now, Waker::noop())) {
            Ok(messages) => {
                let gossip = ready(manager.base().poll_gossip(id, Waker::noop())).unwrap();
                self.manager.hold_back(ManagerOutput::Link(place, id, messages, gossip));
            }
            Err(refusal) => self.end_link(place, &refusal),
        }
    }

    /// Puts on the wire whatever has become durable.
    pub fn release(&mut self) {
        while let Some(output) = self.manager.release() {
            match output {
                ManagerOutput::Receipts(case, receipts) => {
                    self.receipts.lock().extend(receipts.into_iter().map(|receipt| (case, receipt)))
                }
                ManagerOutput::Link(place, id, messages, gossip) => {
                    let mut encoded = Vec::new();
                    messages.into_iter().for_each(|message| {
                        down_to_wire(
                            message,
                            |plan| plan.read(&*self.manager.disk).map(Result::unwrap),
                            |message| encoded.push(message),
                        )
                    });
                    if let Some(link) = self.sites[place].link.as_mut().filter(|link| link.id == id) {
                        link.down.extend(encoded);
                        link.gossip_down.extend(gossip.into_iter().map(Into::into));
                    }
                }
            }
        }
        for site in &mut self.sites {
            while let Some((id, mut messages, gossip)) = site.machine.release() {
                if let Some(link) = site.link.as_mut().filter(|link| link.id == id) {
                    messages.iter_mut().for_each(|message| message.sign(link.identity.key()));
                    link.up.extend(messages.into_iter().map(up_to_wire));
                    // The manager that signs a second history knows that it did, and takes no notice of it.
                    let is_first_history = |message: &Gossip| !matches!(message, Gossip::Validation(paired) if !self.oracle.canonical.contains(&paired.0.ledger_position.hash));
                    link.gossip_up.extend(gossip.into_iter().filter(is_first_history).map(Into::into));
                }
            }
        }
    }

    pub fn deliver_up(&mut self, place: usize, message: pb::ReplicaMessage) {
        let (Some(link), Some(manager)) = (&self.sites[place].link, &mut self.manager.core) else { return };
        self.messages += 1;
        if let Err(refusal) =
            manager.handle(link.id, up_from_wire(message, link.identity.actor(), self.now.wall).unwrap(), self.now)
        {
            self.end_link(place, &refusal);
        }
    }

    fn end_link(&mut self, place: usize, refusal: &Refusal) {
        assert_eq!(refusal.reason, Reason::KeySuperseded, "{refusal}");
        self.disconnect(place);
    }

    pub fn gossip_up(&mut self, place: usize, message: pb::GossipMessage) {
        let (Some(link), Some(manager)) = (&self.sites[place].link, &mut self.manager.core) else { return };
        self.messages += 1;
        hear(manager, link.id, message, self.now);
    }

    pub fn gossip_down(&mut self, place: usize, message: pb::GossipMessage) {
        let site = &mut self.sites[place];
        let (Some(link), Some(replica)) = (&site.link, &mut site.machine.core) else { return };
        self.messages += 1;
        hear(replica, link.id, message, self.now);
    }

    pub fn deliver_down(&mut self, place: usize, message: pb::ManagerMessage) {
        let Some(replica) = &mut self.sites[place].machine.core else { return };
        self.messages += 1;
        replica.handle(down_from_wire(message).unwrap(), self.now).unwrap();
    }

    /// Runs with no faults, and without the clock, until nobody has anything to say.
    pub fn run_until_quiet(&mut self) {
        let mut quiet_rounds = 0;
        // A poll that only walks an actor's cases yields nothing, so one quiet round is not enough.
        while quiet_rounds < 2 {
            let before = self.messages;
            for place in 0..self.sites.len() {
                self.connect(place);
                self.poll(place);
            }
            self.manager.commit();
            self.sites.iter_mut().for_each(|site| site.machine.commit());
            self.release();
            for place in 0..self.sites.len() {
                while let Some(message) = self.sites[place].link.as_mut().and_then(|link| link.up.pop_front()) {
                    self.deliver_up(place, message);
                }
                while let Some(message) = self.sites[place].link.as_mut().and_then(|link| link.down.pop_front()) {
                    self.deliver_down(place, message);
                }
                while let Some(message) = self.sites[place].link.as_mut().and_then(|link| link.gossip_up.pop_front()) {
                    self.gossip_up(place, message);
                }
                while let Some(message) = self.sites[place].link.as_mut().and_then(|link| link.gossip_down.pop_front())
                {
                    self.gossip_down(place, message);
                }
            }
            self.check();
            assert!(self.messages < 50_000, "the nodes never stop talking");
            quiet_rounds = if self.messages == before { quiet_rounds + 1 } else { 0 };
        }
    }
}
