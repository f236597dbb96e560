//! Finding cases by their participants and by their embargoes, without loading them.

use std::collections::BTreeSet;

use caseledger_shared::{
    case::CaseState,
    chain::{ActorId, CaseId, Time},
    refusal::Result,
};

use super::{
    CaseStore,
    metadata::{IndexRow, to_json},
};
use crate::schema::{Key, Kind, Prefix};

fn member_keys<'a>(actor: &'a ActorId, state: &'a CaseState) -> [Key<'a>; 3] {
    let case = state.seed.case;
    [
        Key::MemberByAge(actor, state.seed.published, case),
        Key::MemberById(actor, case),
        Key::MemberByName(actor, &state.name, case),
    ]
}

fn asked_key<'a>(actor: &'a ActorId, state: &CaseState) -> Key<'a> {
    Key::Asked(actor, state.seed.published, state.seed.case)
}

/// What the index rows say of a case.
#[derive(Default)]
pub(super) struct Listed {
    /// One for each participant.
    is_asked: Vec<bool>,
    expiry: Option<Time>,
}

impl Listed {
    pub fn of(state: &CaseState) -> Self {
        Self { is_asked: state.who_is_asked().collect(), expiry: state.expiry() }
    }

    /// The rows that bring the index from here to `state`, which has at least the same participants.
    pub fn rows_to_reach(&self, state: &CaseState) -> Vec<IndexRow> {
        let case = state.seed.case;
        let new = state.participants.iter().skip(self.is_asked.len());
        let keys = new.flat_map(|member| member_keys(&member.actor, state));
        let mut rows: Vec<_> = keys.map(|key| (key.to_string(), to_json(&case))).collect();
        for (seat, is_asked) in state.who_is_asked().enumerate() {
            if is_asked != (self.is_asked.get(seat) == Some(&true)) {
                let value = if is_asked { to_json(&case) } else { Vec::new() };
                rows.push((asked_key(&state.participants[seat].actor, state).to_string(), value));
            }
        }
        if state.expiry() != self.expiry {
            let value = state.expiry().map(|end| to_json(&(end, case)));
            rows.push((Key::Expiry(case).to_string(), value.unwrap_or_default()));
        }
        rows
    }
}

/// What takes away the rows of a state that is given up.
pub(super) fn rows_to_remove(state: &CaseState) -> impl Iterator<Item = IndexRow> {
    let actors = state.participants.iter().map(|member| &member.actor);
    let keys = actors.flat_map(|actor| member_keys(actor, state).into_iter().chain([asked_key(actor, state)]));
    keys.chain([Key::Expiry(state.seed.case)]).map(|key| (key.to_string(), Vec::new()))
}

/// Goes through the cases in which an actor has a seat, newest first, over any number of steps.
pub struct CaseWalk {
    actor: ActorId,
    /// None once the last page has been read.
    after: Option<String>,
    page: std::vec::IntoIter<(String, CaseId)>,
}

impl CaseWalk {
    const PAGE_CASES: usize = 64;

    pub fn of(actor: ActorId) -> Self {
        Self { actor, after: Some(String::new()), page: Default::default() }
    }

    pub fn actor(&self) -> &ActorId {
        &self.actor
    }

    pub fn next(&mut self, store: &CaseStore) -> Result<Option<CaseId>> {
        if self.page.len() == 0
            && let Some(after) = &self.after
        {
            let page = store.cases_of(&self.actor, after, Self::PAGE_CASES)?;
            self.after = page.get(Self::PAGE_CASES - 1).map(|(token, _)| token.clone());
            self.page = page.into_iter();
        }
        Ok(self.page.next().map(|(_, case)| case))
    }
}

impl CaseStore {
    /// The cases in which `actor` has a seat, newest first, each with the token to go on from. Having a seat is not
    /// being allowed to see.
    pub fn cases_of(&self, actor: &ActorId, after: &str, limit: usize) -> Result<Vec<(String, CaseId)>> {
        self.scan(&Prefix::cases_of(actor), after, limit)
    }

    /// Those of them in which it has an invitation, or an ended embargo to be told of.
    pub fn cases_asking(&self, actor: &ActorId, after: &str, limit: usize) -> Result<Vec<(String, CaseId)>> {
        self.scan(&Prefix::cases_asking(actor), after, limit)
    }

    /// Those of them that have this name, or whose id starts with it. A whole id names its own case alone.
    pub fn find_cases_of(&self, actor: &ActorId, query: &str, limit: usize) -> Result<BTreeSet<CaseId>> {
        let by_id = CaseId::start_in(query).map(|start| Prefix::cases_with_id(actor, &start));
        let by_name = CaseId::named_by(query).is_none().then(|| Prefix::cases_with_name(actor, query));
        let mut found = BTreeSet::new();
        for prefix in by_id.iter().chain(&by_name).filter(|prefix| prefix.as_str().len() < 512) {
            found.extend(self.scan::<CaseId>(prefix, "", limit)?.into_iter().map(|(_, case)| case));
        }
        Ok(found)
    }

    /// When each embargo in force ends.
    pub fn expiries(&self) -> Result<Vec<(Time, CaseId)>> {
        Ok(self.scan_all(&Prefix::all(Kind::Expiry))?.into_iter().map(|(_, expiry)| expiry).collect())
    }
}
