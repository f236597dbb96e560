//! Creating a case.

use caseledger_ledger::RetryKey;
use caseledger_shared::{
    case::{Act, CaseState, Command, Context, Opening, Role, Seat},
    chain::{ActorId, CaseId, Now, Seed, as_people_read},
    refusal,
    refusal::{Result, quote},
    require,
};

use super::{Sequencer, seal};
use crate::core::directory::seatable;

pub struct NewCase {
    /// A random id, unused if this is a retry.
    pub case: CaseId,
    pub name: String,
    /// Makes a retry safe.
    pub id: Option<String>,
    /// Another actor than the creator, which is then seated as reporter.
    pub owner: Option<ActorId>,
    pub owner_roles: Vec<Role>,
}

impl Sequencer<'_> {
    /// Writes the seed and entry 0, and returns the case's id.
    pub fn create_case(&mut self, creator: &ActorId, new: NewCase, now: Now) -> Result<CaseId> {
        let permit = self.gate.permit_for(self.ledger, creator, new.case, now)?;
        let owner = new.owner.unwrap_or_else(|| creator.clone());
        let retry = new.id.as_deref().map(|id| RetryKey::new(creator, id));
        if let Some(first) =
            retry.zip(new.id.as_deref()).map(|(retry, id)| self.ledger.store.retried(retry, id)).transpose()?.flatten()
        {
            let is_same = matches!(Act::of_entry(&first)?.command, Command::CreateCase { seed, name, .. } if seed.owner == owner && name == new.name);
            require!(
                is_same,
                IdReused,
                "the id {} was used for something else; choose another",
                quote(&first.object_id)
            );
            return Ok(first.case);
        }
        require!(!as_people_read(&new.name).is_empty(), BadRequest, "a case needs a `name`");
        require!(
            !new.owner_roles.contains(&Role::Manager),
            BadRequest,
            "`owner_roles` are among reporter, vendor, deployer, coordinator and observer"
        );
        let takes_reports = self.directory.get(&owner).is_some_and(|enrolment| enrolment.takes_reports);
        let unfit = || {
            refusal!(
                NotAllowed,
                "{owner} does not take reports here; its operator enrols it with `--takes-reports`{}",
                self.directory.twin_hint(&self.ledger.keys, &owner)
            )
        };
        if owner != *creator && !takes_reports {
            return Err(unfit());
        }
        let manager = self.ledger.keys.actor().clone();
        let mut roles = vec![(&manager, Role::Manager), (&owner, Role::Owner)];
        roles.extend(new.owner_roles.iter().map(|role| (&owner, *role)));
        roles.extend((owner != *creator).then_some((creator, Role::Reporter)));
        let mut seats: Vec<Seat> = Vec::new();
        for (actor, role) in roles {
            match seats.iter_mut().find(|seat| seat.manifest.actor == *actor) {
                Some(seat) => seat.roles.push(role),
                None => seats.push(Seat {
                    manifest: seatable(&self.ledger.keys, actor).cloned().ok_or_else(unfit)?,
                    roles: vec![role],
                }),
            }
        }
        let seed = Seed { case: new.case, published: permit.time(), owner: owner.clone() };
        let draft = Opening { id: new.id, creator: creator.clone(), seed: seed.clone(), name: new.name, seats }
            .draft(&manager)?;
        // It is tried on a state of its own first, so that a refusal leaves no seed behind.
        let mut trial = CaseState::new(seed.clone());
        let (entry, act) = seal(trial.classify(&draft.act)?, draft, seed.genesis(), seed.published)?;
        trial.apply(&act, Context { entry: &entry, stamp_is_held: false })?;
        self.ledger.store.seed(seed);
        self.append(&permit, &entry, &act, retry)?;
        Ok(new.case)
    }
}
