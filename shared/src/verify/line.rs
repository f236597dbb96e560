//! The lines of an export. `docs/security.md` describes them.

use serde::{Deserialize, Serialize};

use crate::{
    chain::{ActorId, CaseId, Entry, EntryFields, Hash, Seed},
    identity::{Manifest, UncheckedValidation, Validation},
    json::{Canonicaliser, Json, json_string},
    refusal,
    refusal::{Result, quote},
};

const PAYLOAD: &str = "payloadSnapshot";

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

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct SeedLine {
    r#type: Type,
    case_id: CaseId,
    published: String,
    owner: ActorId,
}

/// An entry's line, less its type and its payload.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct EntryLine {
    case_id: CaseId,
    log_index: i32,
    log_object_id: String,
    semantic_type: String,
    received_at: String,
    prev_log_hash: Hash,
    entry_hash: Hash,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct ForkLine {
    r#type: Type,
    low: UncheckedValidation,
    high: UncheckedValidation,
}

fn read<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T> {
    serde_json::from_str(text).map_err(|error| {
        refusal!(BadJson, "{}", quote(error.to_string().split(" at line ").next().unwrap_or_default()))
    })
}

fn write(line: &impl Serialize) -> String {
    serde_json::to_string(line).expect("a line is plain data")
}

impl EntryLine {
    fn verify(self, payload: Json<'_>) -> Result<Entry> {
        let fields = EntryFields {
            case: self.case_id,
            index: self.log_index,
            object_id: self.log_object_id,
            semantic_type: self.semantic_type,
            received_at: self.received_at.parse()?,
            previous: self.prev_log_hash,
            payload: payload.to_canonical(),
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
        // A payload is users' JSON, so it is read by the parser that admitted it, and by no other.
        let outline = Canonicaliser::parse_envelope(text)?;
        let members = outline.object().ok_or_else(|| refusal!(BadJson, "a line of an export is a JSON object"))?;
        let member = |name| members.get(name).ok_or_else(|| refusal!(BadJson, "`{name}` is missing"));
        let entry = || {
            let rest = members.clone().without(&["type", PAYLOAD]).to_canonical();
            read::<EntryLine>(rest.as_str())?.verify(member(PAYLOAD)?)
        };
        Ok(match read(member("type")?.text())? {
            Type::CaseLedgerEntry => Self::Entry(entry()?),
            Type::ForkEntry => Self::ForkEntry(entry()?),
            Type::CaseSeed => {
                let SeedLine { case_id, published, owner, .. } = read(text)?;
                Self::Seed(Seed { case: case_id, published: published.parse()?, owner })
            }
            Type::Manifest => Self::Manifest(Manifest::parse(text)?),
            Type::Validation => Self::Validation(read::<UncheckedValidation>(text)?.verify()?),
            Type::Fork => {
                let ForkLine { low, high, .. } = read(text)?;
                Self::Fork { low: low.verify()?.into(), high: high.verify()?.into() }
            }
        })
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
