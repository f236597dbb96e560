//! The lines of an export. `docs/security.md` describes them.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::{
    chain::{ActorId, Canonical, CaseId, Entry, EntryFields, Hash, Seed, json_string},
    refusal,
    refusal::{Result, quote},
    trust::{Manifest, UncheckedValidation, Validation},
};

/// One line, with its hash or its signatures checked.
pub enum Line {
    Seed(Seed),
    Entry(Entry),
    Manifest(Manifest),
    Validation(Validation),
    /// Two validations by the manager that cannot lie on one chain.
    Fork {
        low: Box<Validation>,
        high: Box<Validation>,
    },
    /// An entry of the proof of the fork before it.
    ForkEntry(Entry),
}

#[derive(Clone, Copy, Deserialize, Serialize, strum::Display)]
enum Type {
    CaseSeed,
    CaseLedgerEntry,
    Manifest,
    Validation,
    Fork,
    ForkEntry,
}

#[derive(Deserialize)]
struct Typed {
    r#type: Type,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct SeedLine {
    r#type: Type,
    case_id: CaseId,
    published: String,
    owner: ActorId,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct EntryLine<'a> {
    r#type: Type,
    case_id: CaseId,
    log_index: i32,
    log_object_id: String,
    semantic_type: String,
    received_at: String,
    prev_log_hash: Hash,
    entry_hash: Hash,
    #[serde(borrow)]
    payload_snapshot: &'a RawValue,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct ForkLine {
    r#type: Type,
    low: UncheckedValidation,
    high: UncheckedValidation,
}

fn read<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T> {
    serde_json::from_str(text)
        .map_err(|error| refusal!(BadJson, "{}", quote(&error.to_string().replace(" at line 1 ", " at "))))
}

fn write(line: &impl Serialize) -> String {
    serde_json::to_string(line).expect("a line is plain data")
}

impl EntryLine<'_> {
    fn verify(self) -> Result<Entry> {
        let fields = EntryFields {
            case: self.case_id,
            index: self.log_index,
            object_id: self.log_object_id,
            semantic_type: self.semantic_type,
            received_at: self.received_at.parse()?,
            previous: self.prev_log_hash,
            payload: Canonical::parse(self.payload_snapshot.get())?,
        };
        fields.verify(self.entry_hash)
    }
}

fn entry_line(kind: Type, entry: &Entry) -> String {
    format!(
        r#"{{"type":"{kind}","caseId":"{}","logIndex":{},"logObjectId":{},"semanticType":{},"receivedAt":"{}","prevLogHash":"{}","entryHash":"{}","payloadSnapshot":{}}}"#,
        entry.case,
        entry.index,
        json_string(&entry.object_id).as_str(),
        json_string(&entry.semantic_type).as_str(),
        entry.received_at,
        entry.previous,
        entry.position().hash,
        entry.payload.as_str()
    )
}

impl Line {
    pub fn parse(text: &str) -> Result<Self> {
        // Nearly every line is an entry, so that is tried first.
        let entry = read::<EntryLine<'_>>(text);
        Ok(
            match entry
                .as_ref()
                .map_or_else(|_| read::<Typed>(text).map(|typed| typed.r#type), |entry| Ok(entry.r#type))?
            {
                Type::CaseLedgerEntry => Self::Entry(entry?.verify()?),
                Type::ForkEntry => Self::ForkEntry(entry?.verify()?),
                Type::CaseSeed => {
                    let SeedLine { case_id, published, owner, .. } = read(text)?;
                    Self::Seed(Seed { case: case_id, published: published.parse()?, owner })
                }
                Type::Manifest => Self::Manifest(Manifest::parse(text)?),
                Type::Validation => Self::Validation(read::<UncheckedValidation>(text)?.verify()?),
                Type::Fork => read(text).and_then(|ForkLine { low, high, .. }| {
                    Ok(Self::Fork { low: low.verify()?.into(), high: high.verify()?.into() })
                })?,
            },
        )
    }

    pub fn to_json(&self) -> String {
        match self {
            Self::Seed(Seed { case, published, owner }) => write(&SeedLine {
                r#type: Type::CaseSeed,
                case_id: *case,
                published: published.to_string(),
                owner: owner.clone(),
            }),
            Self::Entry(entry) => entry_line(Type::CaseLedgerEntry, entry),
            Self::ForkEntry(entry) => entry_line(Type::ForkEntry, entry),
            Self::Manifest(manifest) => write(&**manifest),
            Self::Validation(validation) => write(validation),
            Self::Fork { low, high } => {
                write(&ForkLine { r#type: Type::Fork, low: (***low).clone(), high: (***high).clone() })
            }
        }
    }
}
