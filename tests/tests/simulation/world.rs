//! A manager, replicas and the links between them, on a fake clock.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    task::{Poll, Wake, Waker},
    time::Duration,
};

use case_manager::core::{Enrolment, Manager, Outgoing};
use case_replica::core::Replica;
use caseledger_ledger::{Core, End, LinkId, Origin, Purpose, ReadPlan, Reader};
use caseledger_proto::{
    self as pb,
    convert::{down_from_wire, down_to_wire, up_from_wire, up_to_wire},
    manager_message::Kind as Down,
    replica_message::Kind as Up,
};
use caseledger_shared::{
    chain::{ActorId, BufferLimits, CaseId, Now, Time},
    identity::{Grant, Identity, Manifest, Policy, Scope, SecretKey},
    messages::{Gossip, HeadToken, Receipt, ToManager},
    refusal::{Reason, Refusal, Result},
};
use caseledger_store::LogOffset;
use caseledger_tests::Platters;
use fastrand::Rng;
use parking_lot::Mutex;
use uuid::Uuid;

use crate::{
    machine::Machine,
    oracle::Oracle,
    paths::{Path, Paths},
};

pub const ORGANISATIONS: usize = 3;
/// The organisation whose acts need proofs.
pub const PROTECTED: usize = 2;
const BUFFER: BufferLimits = BufferLimits { case_entries: 6, case_bytes: 1 << 20, total_bytes: 30 << 10 };

/// The case and the organisation of an act, and what became of it.
pub type Answer = (CaseId, usize, Result<Receipt>);

pub enum ManagerOutput {
    /// With the sequence of the key that has signed its head token.
    Link(usize, LinkId, Outgoing, Vec<Gossip>, u32),
    Results(Answer),
}

/// One connection, with the messages that are on their way.
pub struct Link {
    pub id: LinkId,
    identity: Identity,
    /// Whether it opened with a head token of the manager's present history.
    pub has_good_token: bool,
    pub up: VecDeque<pb::ReplicaMessage>,
    pub down: VecDeque<pb::ManagerMessage>,
    /// A real stream keeps its order, so nothing overtakes the head token that was sent before it.
    head_tokens: VecDeque<pb::ManagerMessage>,
    pub gossip_up: VecDeque<pb::GossipMessage>,
    pub gossip_down: VecDeque<pb::GossipMessage>,
}

pub struct Site {
    pub organisation: usize,
    pub machine: Machine<Replica, (LinkId, Vec<ToManager>, Vec<Gossip>)>,
    pub link: Option<Link>,
    /// The cases for whose open gap a Reject has gone out on this link.
    pub rejected: BTreeSet<CaseId>,
    pub takes_tokens: bool,
    /// It stays down, even when all else is put right.
    pub is_away: bool,
    /// The head tokens that it shows in place of its newest.
    pub lie: Option<Vec<HeadToken>>,
}

/// The manager's disk at some moment, and the head tokens that the first site then had.
pub struct Snapshot {
    pub platters: Platters,
    pub end: LogOffset,
    pub old_tokens: Vec<HeadToken>,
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
    /// The answers that the oracle has not seen yet.
    pub answers: Arc<Mutex<Vec<Answer>>>,
    /// The percentage of messages that the network mistreats.
    pub trouble: u8,
    /// While one lasts, no key changes, no disk is wiped and no operator acts.
    pub is_in_disaster: bool,
    pub snapshot: Option<Snapshot>,
    pub paths: Paths,
    pub oracle: Oracle,
    /// All that have been delivered but head tokens and clocks, which grow with time alone.
    pub messages: usize,
    links: LinkId,
    wakes: Arc<Wakes>,
}

/// Counts the times that a core has asked to be polled again.
#[derive(Default)]
struct Wakes(AtomicUsize);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

pub fn key(owner: usize, number: u32) -> SecretKey {
    SecretKey::from_seed(std::array::from_fn(|place| [owner as u8, number as u8][place % 2]))
}

pub fn identity(owner: usize, sequence: u32) -> Identity {
    let actor: ActorId = format!("https://actor-{owner}.example").parse().unwrap();
    let policy = Policy { validates: true, allow_unsigned: owner != PROTECTED };
    Identity::new(
        Manifest::issue(actor, &key(owner, 0), sequence, &key(owner, sequence), policy).unwrap(),
        key(owner, sequence),
    )
    .unwrap()
}

fn hear(core: &mut impl Core, link: LinkId, message: pb::GossipMessage, now: Now) {
    let verified = Reader::new(core).prefilter(link, vec![message.try_into().unwrap()], now).unwrap().verify();
    core.accept_gossip(link, verified, now).unwrap();
}

fn tick(core: &mut impl Core, now: Now) {
    core.tick(now).unwrap();
    while core.work(now).unwrap() {}
}

fn ready<T: Default>(poll: Poll<Result<T>>) -> Result<T> {
    if let Poll::Ready(messages) = poll { messages } else { Ok(T::default()) }
}

pub fn grant(identity: &Identity) -> Grant {
    Grant {
        actor: identity.actor().clone(),
        key: identity.key().public(),
        expires: Time(i64::MAX),
        scope: Scope::Unlimited,
    }
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut world = Self::unlinked(seed);
        // The last site joins late.
        (0..ORGANISATIONS).for_each(|site| world.connect(site));
        world
    }

    /// A running manager that has enrolled every organisation, and has never had a replica.
    pub fn unlinked(seed: u64) -> Self {
        let mut world = Self::stopped(seed);
        world.boot_manager();
        world.enrol_all();
        world.manager.commit();
        world
    }

    fn stopped(seed: u64) -> Self {
        let organisations: Vec<_> = (0..ORGANISATIONS).map(|owner| identity(owner, 1)).collect();
        let site = |(node, organisation): (u128, usize)| {
            let machine = Machine::new(organisations[organisation].clone(), Uuid::from_u128(node));
            Site {
                organisation,
                machine,
                link: None,
                rejected: BTreeSet::new(),
                takes_tokens: true,
                is_away: false,
                lie: None,
            }
        };
        Self {
            random: Rng::with_seed(seed),
            now: Now { wall: Time(1_800_000_000_000_000), uptime: Duration::ZERO },
            manager: Machine::new(identity(ORGANISATIONS, 1), Uuid::max()),
            sites: (0..).zip([0, 1, 2, 0]).map(site).collect(),
            organisations,
            cases: Vec::new(),
            sent: Vec::new(),
            answers: Arc::default(),
            trouble: 0,
            is_in_disaster: false,
            snapshot: None,
            paths: Paths::default(),
            oracle: Oracle::default(),
            messages: 0,
            links: 0,
            wakes: Arc::default(),
        }
    }

    /// The manager, which must be running, and the present by its clock.
    pub fn manager(&mut self) -> (&mut Manager, Now) {
        let now = self.manager.now(self.now);
        (self.manager.core.as_mut().expect("the manager runs"), now)
    }

    pub fn enrol_all(&mut self) {
        for organisation in self.organisations.clone() {
            let (manager, now) = self.manager();
            manager.enrol(organisation.manifest(), Some(Enrolment { takes_reports: true }), now).unwrap();
        }
    }

    pub fn boot_manager(&mut self) {
        if self.manager.core.is_none() {
            let origin = Origin { run: self.random.u64(..).to_string(), ..Origin::default() };
            let (entropy, now) = (std::array::from_fn(|_| self.random.u8(..)), self.manager.now(self.now));
            self.manager.boot(None, |store, setup| Manager::open(store, setup, &origin, entropy, now).unwrap());
        }
    }

    pub fn disconnect_all(&mut self) {
        (0..self.sites.len()).for_each(|site| self.disconnect(site));
    }

    pub fn crash_manager(&mut self) {
        self.disconnect_all();
        self.manager.crash(&mut self.random);
    }

    pub fn stop_manager(&mut self) {
        self.disconnect_all();
        self.manager.stop(self.now);
    }

    pub fn replica(&mut self, place: usize) -> &mut Replica {
        let machine = &mut self.sites[place].machine;
        if machine.core.is_none() {
            let manager = identity(ORGANISATIONS, 1).manifest().clone();
            machine.boot(Some(manager), |store, setup| Replica::open(store, setup, BUFFER).unwrap());
        }
        machine.core.as_mut().unwrap()
    }

    /// Starts the replica if it is down, and links it if it is not linked.
    pub fn connect(&mut self, place: usize) {
        self.replica(place);
        let site = &mut self.sites[place];
        let (replicas_time, managers_time) = (site.machine.now(self.now), self.manager.now(self.now));
        let (replica, identity) = (site.machine.core.as_mut().unwrap(), site.machine.identity.clone());
        if site.link.is_some() {
            return;
        }
        let Some(manager) = &mut self.manager.core else {
            return Reader::new(replica).role().link_closed(Some("the manager is down".into()));
        };
        // The greeting: each end shows the other its manifest.
        replica.ledger_mut().adopt(identity.clone()).unwrap();
        let shown = manager.ledger().keys.identity().manifest().clone();
        _ = (
            replica.ledger_mut().admit_manifest(&shown).unwrap(),
            manager.ledger_mut().admit_manifest(identity.manifest()).unwrap(),
        );
        if let Err(refusal) = manager.check_grant(&grant(&identity), Purpose::Link, managers_time) {
            return Reader::new(replica).role().link_closed(Some(refusal.message));
        }
        let mut hello = Reader::new(replica).role().link_opened(site.takes_tokens, replicas_time).unwrap();
        hello.head_tokens = site.lie.clone().unwrap_or(hello.head_tokens);
        if !site.takes_tokens {
            (hello.head_tokens, hello.clock) = (Vec::new(), None);
        }
        let has_good_token = hello.head_tokens.iter().any(|token| self.oracle.head_tokens.contains_key(&token.0));
        self.links += 1;
        manager.open_link(self.links, grant(&identity), hello, managers_time).unwrap();
        Reader::new(manager).open_gossip(self.links, identity.manifest(), site.takes_tokens.then_some(End::Listener));
        Reader::new(replica).open_gossip(self.links, &shown, site.takes_tokens.then_some(End::Dialler));
        let (up, down, head_tokens, gossip_up, gossip_down) = Default::default();
        site.link =
            Some(Link { id: self.links, identity, has_good_token, up, down, head_tokens, gossip_up, gossip_down });
    }

    pub fn disconnect(&mut self, place: usize) {
        let site = &mut self.sites[place];
        let Some(link) = site.link.take() else { return };
        site.rejected.clear();
        if let Some(replica) = &mut site.machine.core {
            Reader::new(replica).role().link_closed(None);
            Reader::new(replica).close_gossip(link.id);
        }
        if let Some(manager) = &mut self.manager.core {
            Reader::new(manager).role().close_link(link.id);
            Reader::new(manager).close_gossip(link.id);
        }
    }

    pub fn pass_time(&mut self, duration: Duration) {
        self.now = Now { wall: self.now.wall + duration, uptime: self.now.uptime + duration };
        let now = self.manager.now(self.now);
        self.manager.core.iter_mut().for_each(|manager| tick(manager, now));
        for site in &mut self.sites {
            let now = site.machine.now(self.now);
            site.machine.core.iter_mut().for_each(|replica| tick(replica, now));
        }
    }

    /// Has both ends of a link say what they have to say. It leaves them once their disks have caught up.
    pub fn poll(&mut self, place: usize) {
        let site = &mut self.sites[place];
        let (replicas_time, managers_time) = (site.machine.now(self.now), self.manager.now(self.now));
        let (Some(link), Some(replica), Some(manager)) = (&site.link, &mut site.machine.core, &mut self.manager.core)
        else {
            return;
        };
        let (id, waker) = (link.id, Waker::from(self.wakes.clone()));
        let messages = ready(Reader::new(replica).role().poll_link(replicas_time, Waker::noop())).unwrap();
        let gossip = ready(Reader::new(replica).poll_gossip(id, replicas_time, &waker)).unwrap();
        let rejected =
            |message: &ToManager| if let ToManager::Reject(reject) = message { Some(reject.case) } else { None };
        site.rejected.extend(messages.iter().filter_map(rejected));
        site.machine.hold_back((id, messages, gossip));
        match ready(Reader::new(manager).role().poll_link(id, managers_time, &waker)) {
            Ok(outgoing) => {
                let gossip = ready(Reader::new(manager).poll_gossip(id, managers_time, &waker)).unwrap();
                self.oracle.check_sent(place, &outgoing, &gossip);
                let sequence = manager.ledger().keys.identity().manifest().sequence;
                self.manager.hold_back(ManagerOutput::Link(place, id, outgoing, gossip, sequence));
            }
            Err(refusal) => self.end_link(place, &refusal),
        }
    }

    /// Encodes the manager's messages as its shell does, which has an entry repaired if it cannot be read.
    fn send_down(&mut self, place: usize, id: LinkId, outgoing: Outgoing, gossip: Vec<Gossip>, sequence: u32) {
        let (mut encoded, mut unread) = (Vec::new(), Vec::new());
        for message in outgoing.messages {
            let read = |plan: ReadPlan| {
                let (case, after, length) = (plan.case, plan.after, plan.through() - plan.after);
                let entries: Vec<_> = plan.read(&*self.manager.disk).map_while(Result::ok).collect();
                unread.extend((entries.len() < length as usize).then_some((
                    case,
                    after,
                    after + 1 + entries.len() as i32,
                )));
                entries.into_iter()
            };
            down_to_wire(message, read, |message| encoded.push(message));
        }
        for (case, after, damaged) in unread {
            Reader::new(self.manager().0).report_damage(case, damaged);
            Reader::new(self.manager().0).role().unsend(id, case, after);
        }
        let Some(link) = self.sites[place].link.as_mut().filter(|link| link.id == id) else { return };
        if let Some((blank, batch)) = outgoing.head_token.zip(self.manager.durable) {
            let token = blank.fill(batch);
            self.oracle.head_tokens.insert(token.0.clone(), (batch.end(), sequence));
            link.head_tokens.push_back(pb::ManagerMessage { kind: Some(Down::HeadToken(token.0)) });
        }
        link.down.extend(encoded);
        link.gossip_down.extend(gossip.into_iter().map(Into::into));
    }

    /// Puts on the wire whatever has become durable.
    pub fn release(&mut self) {
        while let Some(output) = self.manager.release() {
            match output {
                ManagerOutput::Results(answer) => self.answers.lock().push(answer),
                ManagerOutput::Link(place, id, outgoing, gossip, sequence) => {
                    self.send_down(place, id, outgoing, gossip, sequence)
                }
            }
        }
        for site in &mut self.sites {
            while let Some((id, mut messages, gossip)) = site.machine.release() {
                if let Some(link) = site.link.as_mut().filter(|link| link.id == id) {
                    messages.iter_mut().for_each(|message| message.sign(link.identity.key()));
                    link.up.extend(messages.into_iter().map(up_to_wire));
                    // The manager that signs a second history knows that it did, and takes no notice of it.
                    let is_first_history = |message: &Gossip| !matches!(message, Gossip::Validation(paired) if self.cases.contains(&paired.0.case_id) && !self.oracle.was_written(&paired.0.ledger_position.hash));
                    link.gossip_up.extend(gossip.into_iter().filter(is_first_history).map(Into::into));
                }
            }
        }
    }

    pub fn deliver_up(&mut self, place: usize, message: pb::ReplicaMessage) {
        let now = self.manager.now(self.now);
        let (Some(link), Some(manager)) = (&self.sites[place].link, &mut self.manager.core) else { return };
        self.messages += usize::from(!matches!(message.kind, Some(Up::Clock(_))));
        let message =
            up_from_wire(message, link.identity.actor(), manager.ledger_mut().belief().time(now), Uuid::nil).unwrap();
        self.paths.reach_if(matches!(message, ToManager::Offer(_)) && self.oracle.is_stale, Path::LinkedInRecovery);
        let mut handled = manager.handle(link.id, message, now);
        while let Ok(Some(rest)) = handled {
            handled = manager.handle(link.id, rest, now);
        }
        if let Err(refusal) = handled {
            self.end_link(place, &refusal);
        }
    }

    /// A link ends with its key, and as a recovery begins or ends.
    fn end_link(&mut self, place: usize, refusal: &Refusal) {
        let is_expected =
            refusal.reason == Reason::KeySuperseded || refusal.reason == Reason::Stopping && self.oracle.has_had_loss;
        assert!(is_expected, "a link has ended: {refusal}");
        self.disconnect(place);
    }

    pub fn gossip_up(&mut self, place: usize, message: pb::GossipMessage) {
        let now = self.manager.now(self.now);
        let (Some(link), Some(manager)) = (&self.sites[place].link, &mut self.manager.core) else { return };
        self.messages += 1;
        hear(manager, link.id, message, now);
    }

    pub fn gossip_down(&mut self, place: usize, message: pb::GossipMessage) {
        let site = &mut self.sites[place];
        let now = site.machine.now(self.now);
        let (Some(link), Some(replica)) = (&site.link, &mut site.machine.core) else { return };
        self.messages += 1;
        hear(replica, link.id, message, now);
    }

    pub fn deliver_head_tokens(&mut self, place: usize) {
        let site = &mut self.sites[place];
        let now = site.machine.now(self.now);
        let (Some(link), Some(replica)) = (&mut site.link, &mut site.machine.core) else { return };
        link.head_tokens.drain(..).for_each(|token| replica.handle(down_from_wire(token).unwrap(), now).unwrap());
    }

    pub fn deliver_down(&mut self, place: usize, message: pb::ManagerMessage) {
        self.deliver_head_tokens(place);
        let machine = &mut self.sites[place].machine;
        let now = machine.now(self.now);
        let Some(replica) = &mut machine.core else { return };
        self.messages += usize::from(!matches!(message.kind, Some(Down::Clock(_) | Down::Progress(_))));
        replica.handle(down_from_wire(message).unwrap(), now).unwrap();
    }

    /// Has time pass with no faults, a second at a time.
    pub fn idle(&mut self, seconds: u32) {
        for _ in 0..seconds {
            self.run_until_quiet();
            self.pass_time(Duration::from_secs(1));
        }
        self.run_until_quiet();
    }

    /// Runs with no faults, and without the clock, until nobody has anything to say.
    pub fn run_until_quiet(&mut self) {
        let activity = |world: &Self| (world.messages, world.links, world.wakes.0.load(Ordering::Relaxed));
        let mut quiet_rounds = 0;
        while quiet_rounds < 2 {
            let before = activity(self);
            for place in 0..self.sites.len() {
                if !self.sites[place].is_away {
                    self.connect(place);
                    self.poll(place);
                }
            }
            self.manager.commit();
            self.sites.iter_mut().for_each(|site| site.machine.commit());
            self.release();
            for place in 0..self.sites.len() {
                self.deliver_head_tokens(place);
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
            assert!(self.messages < 50_000 && activity(self).2 < 500_000, "the nodes never stop talking");
            quiet_rounds = if activity(self) == before { quiet_rounds + 1 } else { 0 };
        }
    }
}
