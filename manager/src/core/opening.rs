//! Creating a case.

use caseledger_shared::{
    case::{Act, CaseState, Context, Deed, Opening, Role, Seat},
    chain::{ActorId, CaseId, Now, Seed, as_people_read},
    refusal,
    refusal::{Result, quote},
    require,
    store::RetryKey,
};

use super::{Manager, appending::seal};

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

impl Manager {
    /// Writes the seed and entry 0, and returns the case's id.
    pub fn create_case(&mut self, creator: &ActorId, new: NewCase, now: Now) -> Result<CaseId> {
        let permit = self.permit_for(creator, new.case, now)?;
        let owner = new.owner.unwrap_or_else(|| creator.clone());
        let retry = new.id.as_deref().map(|id| RetryKey::new(creator, id));
        if let Some(first) =
            retry.zip(new.id.as_deref()).map(|(retry, id)| self.base.store.retried(retry, id)).transpose()?.flatten()
        {
            let is_same = matches!(Act::of_entry(&first)?.deed, Deed::CreateCase { seed, name, .. } if seed.owner == owner && name == new.name);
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
        let takes_reports = self.enrolled.get(&owner).is_some_and(|enrolment| enrolment.takes_reports);
        let unfit = || {
            refusal!(
                NotAllowed,
                "{owner} does not take reports here; its operator enrols it with `--takes-reports`{}",
                self.twin_hint(&owner)
            )
        };
        if owner != *creator && !takes_reports {
            return Err(unfit());
        }
        let manager = self.base.actor().clone();
        let mut roles = vec![(&manager, Role::Manager), (&owner, Role::Owner)];
        roles.extend(new.owner_roles.iter().map(|role| (&owner, *role)));
        roles.extend((owner != *creator).then_some((creator, Role::Reporter)));
        let mut seats: Vec<Seat> = Vec::new();
        for (actor, role) in roles {
            match seats.iter_mut().find(|seat| seat.manifest.actor == *actor) {
                Some(seat) => seat.roles.push(role),
                None => seats.push(Seat { manifest: self.seatable(actor).ok_or_else(unfit)?, roles: vec![role] }),
            }
        }
        let seed = Seed { case: new.case, published: permit.time(), owner: owner.clone() };
        let draft = Opening { id: new.id, creator: creator.clone(), seed: seed.clone(), name: new.name, seats }
            .draft(&manager)?;
        // It is tried on a state of its own first, so that a refusal leaves no seed behind.
        let mut trial = CaseState::new(seed.clone());
        let (entry, act) = seal(trial.classify(&draft.act)?, draft, seed.genesis(), seed.published)?;
        trial.apply(&act, Context { entry: &entry, stamp_is_held: false })?;
        self.base.store.seed(seed);
        self.append(&permit, &entry, &act, retry)?;
        Ok(new.case)
    }
}
