//! Facts: small JSON values under names such as `actor/<uri>`, for all that a node remembers besides its entries.
//! Listings are facts that follow from the entries, so only the index holds them.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
};

use serde::{Serialize, de::DeserializeOwned};

use super::{Mark, Store, checkpoint::FACT_RECORDS, index::key, record::Record};
use crate::{
    case::CaseState,
    chain::{ActorId, CaseId, Hash, Time, as_people_read},
    refusal::Result,
};

const EXPIRY: &str = "expiry/";

/// A name and a value. An empty value takes the name away.
pub(super) type Listing = (String, Vec<u8>);

pub(super) fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("facts are plain data")
}

fn from_json<T: DeserializeOwned>(value: &[u8]) -> Result<T> {
    Ok(serde_json::from_slice(value).map_err(io::Error::from)?)
}

/// No URI has a space, so one actor's names never start with another's.
fn member_prefix(actor: &ActorId) -> String {
    format!("member/{actor} ")
}

fn name_key(name: &str) -> String {
    Hash::of(&[as_people_read(name).as_bytes()]).digits().as_str()[..24].to_owned()
}

/// The names under which the actor finds the case: by age, by id and by name.
pub(super) fn member_names(actor: &ActorId, state: &CaseState) -> [String; 3] {
    let (id, age) = (state.seed.case.0, i64::MAX - state.seed.published.0);
    [
        format!("{}{age:016x}{}", member_prefix(actor), id.simple()),
        format!("member-id/{actor} {id}."),
        format!("member-name/{actor} {}{}", name_key(&state.name), id.simple()),
    ]
}

impl Store {
    pub fn put(&mut self, name: String, value: &impl Serialize) {
        self.write_fact(name, to_json(value));
    }

    pub fn forget(&mut self, name: String) {
        self.write_fact(name, Vec::new());
    }

    fn write_fact(&mut self, name: String, value: Vec<u8>) {
        let location = self.log.append(&Record::Fact { name: &name, value: &value });
        self.index_fact(name, value, location.at);
    }

    pub(super) fn index_fact(&mut self, name: String, value: Vec<u8>, at: Mark) {
        self.trailing.records += FACT_RECORDS;
        self.trailing.bytes += value.len();
        self.facts.insert(name, (at, Some(value).filter(|value| !value.is_empty())));
    }

    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        match self.facts.get(name) {
            Some((_, value)) => value.as_deref().map(from_json).transpose(),
            None => self.index.get(&key::fact(name))?.as_deref().map(from_json).transpose(),
        }
    }

    /// Up to `limit` of the facts whose names start with `prefix`, in order, each with the rest of its name.
    /// It starts after the one whose rest is `after`.
    pub fn scan<T: DeserializeOwned>(&self, prefix: &str, after: &str, limit: usize) -> Result<Vec<(String, T)>> {
        let (mut from, to) = (format!("{prefix}{after}\0"), format!("{prefix}\x7f"));
        let mut found = Vec::new();
        while found.len() < limit && from < to {
            let wanted = limit - found.len();
            let indexed = self.index.scan(&key::fact(&from), &key::fact(&to), wanted)?;
            let mut page: BTreeMap<_, _> =
                indexed.iter().map(|(key, value)| (String::from_utf8_lossy(&key[1..]), Some(&value[..]))).collect();
            let newer = self.facts.range(from.clone()..to.clone()).take(wanted);
            page.extend(newer.map(|(name, (_, value))| (name.into(), value.as_deref())));
            // Both sources are complete as far as the first `wanted` names of their union.
            for (name, value) in page.iter().take(wanted) {
                from = format!("{name}\0");
                if let Some(value) = value {
                    found.push((name[prefix.len()..].to_owned(), from_json(value)?));
                }
            }
            if page.len() < wanted {
                break;
            }
        }
        Ok(found)
    }

    pub fn scan_all<T: DeserializeOwned>(&self, prefix: &str) -> Result<Vec<(String, T)>> {
        self.scan(prefix, "", usize::MAX)
    }

    /// The cases in which `actor` has a seat, newest first, each with the token to go on from. Having a seat is not
    /// being allowed to see.
    pub fn cases_of(&self, actor: &ActorId, after: &str, limit: usize) -> Result<Vec<(String, CaseId)>> {
        self.scan(&member_prefix(actor), after, limit)
    }

    /// Those of them that have this name, or whose id starts with it. A whole id names its own case alone.
    pub fn find_cases_of(&self, actor: &ActorId, query: &str, limit: usize) -> Result<BTreeSet<CaseId>> {
        let by_id = CaseId::start_in(query).map(|start| format!("member-id/{actor} {start}"));
        let by_name = CaseId::named_by(query).is_none().then(|| format!("member-name/{actor} {}", name_key(query)));
        let mut found = BTreeSet::new();
        for prefix in by_id.iter().chain(&by_name).filter(|prefix| prefix.len() < 512) {
            found.extend(self.scan::<CaseId>(prefix, "", limit)?.into_iter().map(|(_, case)| case));
        }
        Ok(found)
    }

    /// When each embargo in force ends.
    pub fn expiries(&self) -> Result<Vec<(Time, CaseId)>> {
        Ok(self.scan_all(EXPIRY)?.into_iter().map(|(_, expiry)| expiry).collect())
    }

    /// What must be listed for a state that had `known` participants and `expiry` before.
    pub(super) fn listings(state: &CaseState, known: usize, expiry: Option<Time>) -> Vec<Listing> {
        let (case, new) = (state.seed.case, state.participants.iter().skip(known));
        let mut listings: Vec<_> =
            new.flat_map(|member| member_names(&member.actor, state)).map(|name| (name, to_json(&case))).collect();
        if state.expiry() != expiry {
            listings
                .push((format!("{EXPIRY}{case}"), state.expiry().map(|end| to_json(&(end, case))).unwrap_or_default()));
        }
        listings
    }

    pub(super) fn list(&mut self, listings: Vec<Listing>) {
        // Dated at the end of the log, they stay in memory until a checkpoint has surely taken them.
        let at = self.end();
        listings.into_iter().for_each(|(name, value)| self.index_fact(name, value, at));
    }
}
