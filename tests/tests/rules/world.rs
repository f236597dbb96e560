//! A manager with no sockets, disk or clock, and its callers.

use std::{cell::RefCell, rc::Rc, sync::Arc, time::Duration};

use case_manager::core::{Enrolment, Manager, NewCase};
use caseledger_client::system::random_uuid;
use caseledger_ledger::{CaseStore, Core, Disclosure, Origin, Reader, Setup, Tuning};
use caseledger_node::{Detail, present_case, present_invitations};
use caseledger_proto::{
    self as pb,
    convert::{entries_to_wire, to_status},
};
use caseledger_shared::{
    case::Role,
    chain::{ActorId, CaseId, Hash, Now, Position, Time},
    identity::{Identity, Manifest, Policy, SecretKey},
    messages::{Gossip, Submission},
    refusal::Result,
};
use caseledger_tests::{Chain, FakeDisk, FakeIndex, invite_as_vendor, on, position, propose_until};
use serde_json::{Value, json};
use tonic::Status;
use uuid::Uuid;

/// The time at which every world begins.
pub const START: Time = Time(1_800_000_000_000_000);

pub fn invite(org: &Org) -> Value {
    invite_as_vendor(&org.uri())
}

/// Proposes an embargo that ends so long after the start.
pub fn propose(id: &str, lasting: Duration) -> Value {
    propose_until(id, START + lasting)
}

/// The owner invites `org` as a vendor, and it accepts through `client`.
pub fn join(owner: &Client, case: &str, org: &Org, client: &Client) {
    client.act(case, on("Accept", &owner.act(case, invite(org)).id));
}

pub fn participant(client: &Client, case: &str, org: &Org) -> pb::Participant {
    client.case(case).participants.into_iter().find(|participant| participant.actor == org.uri()).unwrap()
}

#[derive(Clone)]
pub struct Org {
    pub identity: Identity,
}

impl Org {
    pub fn new(name: &str, validates: bool) -> Self {
        let [master, signing] = [b"m", b"s"].map(|kind| SecretKey::from_seed(Hash::of(&[kind, name.as_bytes()]).0));
        let actor = format!("https://{name}.example").parse().unwrap();
        let manifest = Manifest::issue(actor, &master, 1, &signing, Policy { validates, allow_unsigned: true });
        Self { identity: Identity::new(manifest.unwrap(), signing).unwrap() }
    }

    pub fn uri(&self) -> String {
        self.identity.actor().to_string()
    }
}

struct Machine {
    manager: Manager,
    now: Now,
}

/// Runs a step on the manager, and then writes what it has appended.
fn step<T>(machine: &RefCell<Machine>, step: impl FnOnce(&mut Manager, Now) -> Result<T>) -> Result<T, Status> {
    let Machine { manager, now } = &mut *machine.borrow_mut();
    let result = step(manager, *now);
    let store = &mut manager.ledger_mut().store;
    if let Some((batch, _)) = store.take_batch() {
        batch.commit(&**store.disk()).unwrap();
        store.batch_written(batch);
    }
    result.map_err(to_status)
}

pub struct World {
    machine: Rc<RefCell<Machine>>,
    pub operator: Org,
}

impl World {
    /// A running manager, one enrolled organisation, and its client.
    pub fn with_vendor() -> (Self, Org, Client) {
        let operator = Org::new("manager", true);
        let setup = Setup {
            identity: operator.identity.clone(),
            node: Uuid::nil(),
            manager: operator.identity.manifest().clone(),
            pins: Vec::new(),
            revocations: Vec::new(),
            disclosure: Disclosure::default(),
        };
        let store = CaseStore::open(Arc::new(FakeDisk::default()), Arc::new(FakeIndex::default()), Tuning::default());
        let now = Now { wall: START, uptime: Duration::ZERO };
        let manager = Manager::open(store.unwrap(), setup, &Origin::default(), [0; 32], now).unwrap();
        let world = Self { machine: Rc::new(RefCell::new(Machine { manager, now })), operator };
        let vendor = world.enrol("vendor");
        let client = world.client(&vendor);
        (world, vendor, client)
    }

    /// An organisation that validates, takes reports, and may send unsigned acts.
    pub fn enrol(&self, name: &str) -> Org {
        self.enrol_org(Org::new(name, true))
    }

    pub fn enrol_org(&self, org: Org) -> Org {
        let terms = Some(Enrolment { takes_reports: true });
        step(&self.machine, |manager, now| manager.enrol(org.identity.manifest(), terms, now)).unwrap();
        org
    }

    pub fn client(&self, org: &Org) -> Client {
        Client { machine: self.machine.clone(), actor: org.identity.actor().clone() }
    }

    pub fn admin(&self) -> Client {
        self.client(&self.operator)
    }

    /// The manager ticks before and after.
    pub fn pass_time(&self, length: Duration) {
        step(&self.machine, tick).unwrap();
        let now = self.machine.borrow().now;
        self.machine.borrow_mut().now = Now { wall: now.wall + length, uptime: now.uptime + length };
        step(&self.machine, tick).unwrap();
    }

    /// Has a replica of `org` sign the position, and the manager hear that and sign its own tail.
    pub fn validate(&self, org: &Org, case: &str, position: Position) {
        let seed = self.admin().case(case).seed.unwrap().try_into().unwrap();
        let validation = Gossip::Validation(Box::new(((*org.identity.validate(&seed, position)).clone(), None)));
        let hear = |manager: &mut Manager, now| {
            Reader::new(manager).open_gossip(0, org.identity.manifest(), None);
            let verified = Reader::new(manager).prefilter(0, vec![validation], now)?.verify();
            manager.accept_gossip(0, verified, now)
        };
        step(&self.machine, hear).unwrap();
        self.pass_time(Duration::from_secs(1));
    }
}

fn tick(manager: &mut Manager, now: Now) -> Result<()> {
    manager.tick(now)?;
    while manager.work(now)? {}
    Ok(())
}

/// A step that returns no `Result` must succeed.
pub struct Client {
    machine: Rc<RefCell<Machine>>,
    actor: ActorId,
}

impl Client {
    pub fn try_create(&self, request: pb::CreateCaseRequest) -> Result<String, Status> {
        let new = NewCase {
            case: CaseId(random_uuid()),
            name: request.name,
            id: None,
            owner: request.owner.parse().ok(),
            owner_roles: request.owner_roles.iter().map(|role| Role::parse(role).unwrap()).collect(),
        };
        Ok(step(&self.machine, |manager, now| manager.create_case(&self.actor, new, now))?.to_string())
    }

    pub fn create(&self, name: &str) -> String {
        self.try_create(pb::CreateCaseRequest { name: name.into(), ..Default::default() }).unwrap()
    }

    /// Submits the activity as it is.
    pub fn submit(&self, case: &str, activity: &impl ToString) -> Result<pb::SubmitResponse, Status> {
        step(&self.machine, |manager, now| {
            let act = Submission::parse(case, Ok(activity.to_string()), &self.actor, now.wall, random_uuid);
            manager.submit(&self.actor, vec![act], now).remove(0).map(Into::into)
        })
    }

    /// Submits the activity, stamped with the last entry that this client can see, if any.
    pub fn try_act(&self, case: &str, mut activity: Value) -> Result<pb::SubmitResponse, Status> {
        if let Ok(seen) = self.try_case(case) {
            activity["ledgerPosition"] = json!(position(&seen.ledger_position));
        }
        self.submit(case, &activity)
    }

    #[track_caller]
    pub fn act(&self, case: &str, activity: Value) -> pb::SubmitResponse {
        self.try_act(case, activity).unwrap()
    }

    fn try_case(&self, case: &str) -> Result<pb::Case, Status> {
        step(&self.machine, |manager, _| {
            present_case(&mut Reader::new(manager), case.parse()?, &self.actor, Detail::Whole)
        })
    }

    pub fn case(&self, case: &str) -> pb::Case {
        self.try_case(case).unwrap()
    }

    pub fn tail(&self, case: &str) -> Position {
        position(&self.case(case).ledger_position)
    }

    pub fn chain(&self, case: &str) -> Chain {
        let read = |manager: &mut Manager, _| {
            let plan = manager.ledger_mut().view(case.parse()?, &self.actor)?.plan(-1, i32::MAX, usize::MAX)?;
            plan.read(&**manager.ledger().store.disk()).collect()
        };
        let entries = entries_to_wire(step(&self.machine, read).unwrap(), true);
        Chain { case: case.into(), seed: self.case(case).seed.unwrap(), entries }
    }

    /// In the client's newest case.
    pub fn invitations(&self) -> pb::ListInvitationsResponse {
        let read = |manager: &mut Manager, _| {
            let (_, case) = manager.ledger().store.cases_of(&self.actor, "", 1)?.remove(0);
            present_invitations(&mut Reader::new(manager), case, &self.actor)
        };
        step(&self.machine, read).unwrap()
    }

    pub fn invitation(&self, kind: pb::InvitationKind) -> pb::Invitation {
        self.invitations().invitations.into_iter().find(|invitation| invitation.kind() == kind).expect("an invitation")
    }
}
