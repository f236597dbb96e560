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

/// The rows that a state needs, if it had `known` participants and `expiry` before.
pub(super) fn rows_to_add(state: &CaseState, known: usize, expiry: Option<Time>) -> Vec<IndexRow> {
    let case = state.seed.case;
    let keys = state.participants.iter().skip(known).flat_map(|member| member_keys(&member.actor, state));
    let mut rows: Vec<_> = keys.map(|key| (key.to_string(), to_json(&case))).collect();
    if state.expiry() != expiry {
        let value = state.expiry().map(|end| to_json(&(end, case)));
        rows.push((Key::Expiry(case).to_string(), value.unwrap_or_default()));
    }
    rows
}

/// What takes away the participants' rows of a state that is given up.
pub(super) fn rows_to_remove(state: &CaseState) -> impl Iterator<Item = IndexRow> {
    let keys = state.participants.iter().flat_map(|member| member_keys(&member.actor, state));
    keys.map(|key| (key.to_string(), Vec::new()))
}

impl CaseStore {
    /// The cases in which `actor` has a seat, newest first, each with the token to go on from. Having a seat is not
    /// being allowed to see.
    pub fn cases_of(&self, actor: &ActorId, after: &str, limit: usize) -> Result<Vec<(String, CaseId)>> {
        self.scan(&Prefix::cases_of(actor), after, limit)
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
