//! Entries that no manager wrote, with hashes that are right.

use caseledger_proto::{self as pb, case_ledger_entry::Payload, convert::entry_to_wire};
use caseledger_shared::{
    chain::{Entry, EntryFields, Position},
    json::Canonical,
};
use serde_json::{Value, json};

use crate::{acts::note, client::Client};

/// The entry that follows `after` with this activity, completed as a node would.
pub fn forge(
    after: &pb::CaseLedgerEntry,
    actor: &str,
    semantic_type: &str,
    mut activity: Value,
) -> pb::CaseLedgerEntry {
    let after = Entry::try_from(after.clone()).unwrap();
    let id = format!("urn:forged:{}", after.position().hash);
    let filling = json!({"id": id, "actor": actor, "context": after.case.to_string(), "published": after.received_at.to_string(), "ledgerPosition": after.position()});
    for (name, value) in filling.as_object().unwrap() {
        activity.as_object_mut().unwrap().entry(name).or_insert(value.clone());
    }
    let fields = EntryFields {
        case: after.case,
        index: after.index + 1,
        object_id: activity["id"].as_str().unwrap().into(),
        semantic_type: semantic_type.into(),
        received_at: after.received_at,
        previous: after.position().hash,
        payload: Canonical::of(&activity).unwrap(),
    };
    entry_to_wire(fields.seal(), true)
}

pub fn forged_note(after: &pb::CaseLedgerEntry, actor: &str) -> pb::CaseLedgerEntry {
    forge(after, actor, "add_note_to_case", note("false"))
}

/// A case as a node holds it.
pub struct Chain {
    pub case: String,
    pub seed: pb::CaseSeed,
    pub entries: Vec<pb::CaseLedgerEntry>,
}

impl Chain {
    /// A new case with entry 0 and this many notes.
    pub async fn with_notes(client: &Client, notes: usize) -> Self {
        let case = client.create("a case").await;
        client.fill(&case, notes, "a note").await;
        Self::of(client, &case).await
    }

    pub async fn of(client: &Client, case: &str) -> Self {
        Self { case: case.into(), seed: client.case(case).await.seed.unwrap(), entries: client.entries(case).await }
    }

    pub fn position_of(entry: &pb::CaseLedgerEntry) -> Position {
        Position { index: entry.log_index(), hash: entry.entry_hash.parse().unwrap() }
    }

    pub fn at(&self, index: usize) -> Position {
        Self::position_of(&self.entries[index])
    }

    pub fn tail(&self) -> Position {
        self.at(self.entries.len() - 1)
    }

    pub fn activity(&self, index: usize) -> Value {
        let Some(Payload::PayloadJson(text)) = &self.entries[index].payload else { panic!("the entry is not exact") };
        serde_json::from_str(text).unwrap()
    }

    pub fn semantic_types(&self) -> Vec<&str> {
        self.entries.iter().map(|entry| entry.semantic_type.as_str()).collect()
    }
}
