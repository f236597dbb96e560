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
    core::{Core, LinkId},
    protocol::{Receipt, ToManager, ToReplica},
    serve::link_wire::{down_from_wire, down_to_wire, up_from_wire, up_to_wire},
    store::Plan,
    trust::{Grant, Identity, Manifest, Policy, SecretKey},
};
use fastrand::Rng;
use parking_lot::Mutex;
use uuid::Uuid;

use crate::{machine::Machine, oracle::Oracle};

pub const ORGANISATIONS: usize = 3;
const BUFFER: BufferLimits = BufferLimits { case_entries: 6, case_bytes: 1 << 20, total_bytes: 30 << 10 };

pub enum ManagerOutput {
    Link(usize, LinkId, Vec<ToReplica<Plan>>),
    Receipts(CaseId, Vec<Receipt>),
}

/// One connection, with the messages that are on their way.
pub struct Link {
    pub id: LinkId,
    identity: Identity,
    pub up: VecDeque<pb::ReplicaMessage>,
    pub down: VecDeque<pb::ManagerMessage>,
}

pub struct Site {
    pub organisation: usize,
    pub machine: Machine<Replica, (LinkId, Vec<ToManager>)>,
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
            self.manager.boot(|base| Manager::open(base, self.now).unwrap());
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
            site.machine.boot(|base| Replica::open(base, self.manager.identity.manifest(), BUFFER).unwrap());
        }
        let (replica, identity) = (site.machine.core.as_mut().unwrap(), site.machine.identity.clone());
        match &mut self.manager.core {
            _ if site.link.is_some() => {}
            None => replica.link_closed(Some("the manager is down".into())),
            Some(manager) => {
                self.links += 1;
                let grant = Grant {
                    actor: identity.actor().clone(),
                    key: identity.key().public(),
                    expires: Time(i64::MAX),
                    read_only: false,
                };
                manager.open_link(self.links, grant, replica.link_opened(self.now), self.now);
                site.link = Some(Link { id: self.links, identity, up: VecDeque::new(), down: VecDeque::new() });
            }
        }
    }

    pub fn disconnect(&mut self, place: usize) {
        let site = &mut self.sites[place];
        let Some(link) = site.link.take() else { return };
        site.rejected.clear();
        site.machine.core.iter_mut().for_each(|replica| replica.link_closed(None));
        self.manager.core.iter_mut().for_each(|manager| manager.close_link(link.id));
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
        if let Poll::Ready(messages) = replica.poll_link(self.now, Waker::noop()) {
            let messages = messages.unwrap();
            site.rejected.extend(
                messages.iter().filter_map(|message| {
                    if let ToManager::Reject(reject) = message { Some(reject.case) } else { None }
                }),
            );
            site.machine.hold_back((id, messages));
        }
        match manager.poll_link(id, self.now, Waker::noop()) {
            Poll::Ready(Ok(messages)) => self.manager.hold_back(ManagerOutput::Link(place, id, messages)),
            Poll::Ready(Err(refusal)) => panic!("{refusal}"),
            Poll::Pending => {}
        }
    }

    /// Puts on the wire whatever has become durable.
    pub fn release(&mut self) {
        while let Some(output) = self.manager.release() {
            match output {
                ManagerOutput::Receipts(case, receipts) => {
                    self.receipts.lock().extend(receipts.into_iter().map(|receipt| (case, receipt)))
                }
                ManagerOutput::Link(place, id, messages) => {
                    let mut encoded = Vec::new();
                    messages
                        .into_iter()
                        .for_each(|message| down_to_wire(message, &*self.manager.disk, &mut encoded).unwrap());
                    if let Some(link) = self.sites[place].link.as_mut().filter(|link| link.id == id) {
                        link.down.extend(encoded);
                    }
                }
            }
        }
        for site in &mut self.sites {
            while let Some((id, mut messages)) = site.machine.release() {
                if let Some(link) = site.link.as_mut().filter(|link| link.id == id) {
                    messages.iter_mut().for_each(|message| message.sign(link.identity.key()));
                    link.up.extend(messages.into_iter().map(up_to_wire));
                }
            }
        }
    }

    pub fn deliver_up(&mut self, place: usize, message: pb::ReplicaMessage) {
        let (Some(link), Some(manager)) = (&self.sites[place].link, &mut self.manager.core) else { return };
        self.messages += 1;
        manager
            .handle(link.id, up_from_wire(message, link.identity.actor(), self.now.wall).unwrap(), self.now)
            .unwrap();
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
            (0..self.sites.len()).for_each(|place| self.poll(place));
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
            }
            self.check();
            assert!(self.messages < 50_000, "the nodes never stop talking");
            quiet_rounds = if self.messages == before { quiet_rounds + 1 } else { 0 };
        }
    }
}
