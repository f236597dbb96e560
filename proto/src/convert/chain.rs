//! Positions, seeds, entries and receipts, to and from their protobuf messages.

use crate::{case_ledger_entry::Payload, submit_result::Outcome};

use caseledger_shared::{
    chain::{CaseId, Entry, EntryFields, Hash, Position, Seed, Standing},
    json::Canonical,
    messages::Receipt,
    refusal,
    refusal::{Refusal, Result},
};
use prost::Message;

use super::payload::{struct_to_json, to_struct};
use crate as pb;

/// What clients receive by default, less room for what surrounds the entries.
const ENTRIES_BYTES_MAX: usize = (4 << 20) - (64 << 10);

fn hex(hash: &Hash) -> String {
    hash.digits().as_str().to_owned()
}

fn ascii(text: &[u8]) -> String {
    String::from_utf8(text.to_vec()).unwrap_or_default()
}

pub fn required<T>(field: Option<T>, name: &str) -> Result<T> {
    field.ok_or_else(|| refusal!(BadRequest, "`{name}` is missing"))
}

impl From<Position> for pb::LedgerPosition {
    fn from(position: Position) -> Self {
        Self { log_index: Some(position.index), entry_hash: hex(&position.hash) }
    }
}

impl TryFrom<pb::LedgerPosition> for Position {
    type Error = Refusal;

    fn try_from(position: pb::LedgerPosition) -> Result<Self> {
        let (index, hash) = index_and_hash(&position)?;
        Ok(Self { index, hash: required(hash, "entry_hash")? })
    }
}

/// For the calls in which a position's hash may be left out.
pub fn index_and_hash(position: &pb::LedgerPosition) -> Result<(i32, Option<Hash>)> {
    let index = position.log_index.filter(|index| *index >= -1);
    let index = index.ok_or_else(|| refusal!(BadRequest, "a position needs a `log_index` of -1 or more"))?;
    Ok((index, Some(&position.entry_hash).filter(|hash| !hash.is_empty()).map(|hash| hash.parse()).transpose()?))
}

pub fn optional_position(position: Option<pb::LedgerPosition>) -> Result<Option<Position>> {
    position.map(Position::try_from).transpose()
}

impl From<&Seed> for pb::CaseSeed {
    fn from(seed: &Seed) -> Self {
        Self { case_id: seed.case.to_string(), published: seed.published.to_string(), owner: seed.owner.to_string() }
    }
}

impl TryFrom<pb::CaseSeed> for Seed {
    type Error = Refusal;

    fn try_from(seed: pb::CaseSeed) -> Result<Self> {
        Ok(Self { case: seed.case_id.parse()?, published: seed.published.parse()?, owner: seed.owner.parse()? })
    }
}

pub fn standing_to_wire(standing: Option<Standing>) -> i32 {
    let standing = match standing {
        None => pb::Standing::Unspecified,
        Some(Standing::AtTail) => pb::Standing::AtTail,
        Some(Standing::Lag) => pb::Standing::Lag,
        Some(Standing::Split) => pb::Standing::Split,
    };
    standing.into()
}

pub fn standing_from_wire(standing: pb::Standing) -> Option<Standing> {
    match standing {
        pb::Standing::Unspecified => None,
        pb::Standing::AtTail => Some(Standing::AtTail),
        pb::Standing::Lag => Some(Standing::Lag),
        pb::Standing::Split => Some(Standing::Split),
    }
}

/// With `exact`, or where a `Struct` would not fit in a message, the payload is the hashed text.
pub fn entry_to_wire(entry: Entry, exact: bool) -> pb::CaseLedgerEntry {
    let (hash, entry) = (entry.position().hash, entry.into_fields());
    let snapshot = (!exact).then(|| entry.payload.json().object()).flatten().map(|object| to_struct(&object));
    // A `Struct` is at most six times as long as its text.
    let fits = |snapshot: &prost_types::Struct| {
        entry.payload.as_str().len() * 6 <= ENTRIES_BYTES_MAX || snapshot.encoded_len() <= ENTRIES_BYTES_MAX
    };
    pb::CaseLedgerEntry {
        case_id: ascii(&entry.case.to_ascii()),
        log_index: Some(entry.index),
        received_at: ascii(&entry.received_at.to_ascii()),
        prev_log_hash: hex(&entry.previous),
        entry_hash: hex(&hash),
        payload: Some(match snapshot.filter(fits) {
            Some(snapshot) => Payload::PayloadSnapshot(snapshot),
            None => Payload::PayloadJson(entry.payload.into_string()),
        }),
        log_object_id: entry.object_id,
        semantic_type: entry.semantic_type,
    }
}

pub fn entries_to_wire(entries: Vec<Entry>, exact: bool) -> Vec<pb::CaseLedgerEntry> {
    entries.into_iter().map(|entry| entry_to_wire(entry, exact)).collect()
}

pub fn take_payload(entry: &mut pb::CaseLedgerEntry) -> Result<String> {
    match required(entry.payload.take(), "payload_snapshot")? {
        Payload::PayloadJson(text) => Ok(text),
        Payload::PayloadSnapshot(object) => struct_to_json(&object),
    }
}

/// Recomputes the hash.
pub fn verify_entry(case: CaseId, entry: pb::CaseLedgerEntry, payload: Canonical) -> Result<Entry> {
    let fields = EntryFields {
        case,
        index: required(entry.log_index, "log_index")?,
        object_id: entry.log_object_id,
        semantic_type: entry.semantic_type,
        received_at: entry.received_at.parse()?,
        previous: entry.prev_log_hash.parse()?,
        payload,
    };
    fields.verify(entry.entry_hash.parse()?)
}

impl TryFrom<pb::CaseLedgerEntry> for Entry {
    type Error = Refusal;

    fn try_from(mut entry: pb::CaseLedgerEntry) -> Result<Self> {
        let (payload, ()) = Canonical::take(take_payload(&mut entry)?, |_| ())?;
        verify_entry(entry.case_id.parse()?, entry, payload)
    }
}

impl From<Receipt> for pb::SubmitResponse {
    fn from(Receipt { id, position, standing, duplicate }: Receipt) -> Self {
        let (ledger_position, standing) = (position.map(Into::into), standing_to_wire(standing));
        Self { id, ledger_position, standing, duplicate, missed: Vec::new() }
    }
}

pub fn results_to_wire(results: Vec<Result<Receipt>>) -> Vec<pb::SubmitResult> {
    let outcome = |result: Result<Receipt>| match result {
        Ok(receipt) => Outcome::Receipt(receipt.into()),
        Err(refusal) => Outcome::Refusal(refusal.into()),
    };
    results.into_iter().map(|result| pb::SubmitResult { outcome: Some(outcome(result)) }).collect()
}

pub fn result_from_wire(result: pb::SubmitResult) -> Result<Receipt> {
    match required(result.outcome, "outcome")? {
        Outcome::Refusal(refusal) => Err(refusal.into()),
        Outcome::Receipt(receipt) => Ok(Receipt {
            standing: standing_from_wire(receipt.standing()),
            position: optional_position(receipt.ledger_position)?,
            duplicate: receipt.duplicate,
            id: receipt.id,
        }),
    }
}

pub fn case_id(case: &pb::Case) -> &str {
    case.seed.as_ref().map_or("", |seed| &seed.case_id)
}
