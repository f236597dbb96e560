//! The bodies of the log's records. `docs/storage.md` describes this format, and released bytes must stay readable.

use std::collections::BTreeSet;

use caseledger_shared::{
    chain::{ActorId, CaseId, Entry, EntryFields, Hash, Hex, Position, Seed, Time},
    json::Canonical,
    refusal::Result,
};
use uuid::Uuid;

const SEED: u8 = 1;
const ENTRY: u8 = 2;
const REWIND: u8 = 3;
const METADATA: u8 = 4;
const REPAIR: u8 = 5;
const EXTEND: u8 = 6;

/// Stands for one actor's use of one activity id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RetryKey(pub(super) [u8; 16]);

impl RetryKey {
    pub fn new(actor: &ActorId, id: &str) -> Self {
        let hash = Hash::of(&[actor.as_str().as_bytes(), b" ", id.as_bytes()]);
        Self(std::array::from_fn(|place| hash.0[place]))
    }
}

pub(super) enum Record<'a> {
    Seed(Seed),
    Entry(StoredEntry<'a>),
    /// Sets aside the case's entries after `keep`. With a `keep` of -1, the seed may be a new one.
    Rewind {
        seed: Seed,
        keep: i32,
    },
    /// A peer's copy of an entry that was damaged or lost.
    Repair(StoredEntry<'a>),
    /// The case reaches this position, and the entries up to there are to be repaired.
    Extend {
        case: CaseId,
        position: Position,
        is_unvouched: bool,
    },
    /// Names a JSON value that the node must remember, or with an empty value forgets it.
    Metadata {
        name: &'a str,
        value: &'a [u8],
    },
}

pub(super) struct StoredEntry<'a> {
    pub case: CaseId,
    pub position: Position,
    pub previous: Hash,
    pub received_at: Time,
    pub retry: Option<RetryKey>,
    pub semantic_type: &'a str,
    object_id: &'a str,
    payload: &'a str,
}

impl<'a> StoredEntry<'a> {
    pub fn new(entry: &'a Entry, retry: Option<RetryKey>) -> Self {
        Self {
            case: entry.case,
            position: entry.position(),
            previous: entry.previous,
            received_at: entry.received_at,
            retry,
            semantic_type: &entry.semantic_type,
            object_id: &entry.object_id,
            payload: entry.payload.as_str(),
        }
    }

    /// Recomputes the hash, so that no entry leaves the store unless it has the hash that it claims.
    pub fn to_entry(&self) -> Result<Entry> {
        let fields = EntryFields {
            case: self.case,
            index: self.position.index,
            object_id: self.object_id.to_owned(),
            semantic_type: self.semantic_type.to_owned(),
            received_at: self.received_at,
            previous: self.previous,
            payload: Canonical::known(self.payload.to_owned()),
        };
        fields.verify(self.position.hash)
    }
}

impl<'a> Record<'a> {
    pub fn encode(&self, out: &mut Vec<u8>) {
        // `apply` has admitted only ids and names that are far shorter than 64 KiB.
        let short = |text: &str| (text.len() as u16).to_le_bytes();
        let mut put = |parts: &[&[u8]]| parts.iter().for_each(|part| out.extend_from_slice(part));
        match self {
            Self::Seed(seed) => put(&[&[SEED], &encode_seed(seed)]),
            Self::Extend { case, position, is_unvouched } => {
                put(&[
                    &[EXTEND],
                    case.0.as_bytes(),
                    &position.index.to_le_bytes(),
                    &position.hash.0,
                    &[u8::from(*is_unvouched)],
                ]);
            }
            Self::Entry(entry) | Self::Repair(entry) => put(&[
                &[if matches!(self, Self::Repair(_)) { REPAIR } else { ENTRY }],
                entry.case.0.as_bytes(),
                &entry.position.index.to_le_bytes(),
                &entry.position.hash.0,
                &entry.previous.0,
                &entry.received_at.0.to_le_bytes(),
                &entry.retry.map_or([0; 16], |retry| retry.0),
                &short(entry.semantic_type),
                entry.semantic_type.as_bytes(),
                &short(entry.object_id),
                entry.object_id.as_bytes(),
                entry.payload.as_bytes(),
            ]),
            Self::Rewind { seed, keep } => put(&[&[REWIND], &keep.to_le_bytes(), &encode_seed(seed)]),
            Self::Metadata { name, value } => put(&[&[METADATA], &short(name), name.as_bytes(), value]),
        }
    }

    pub fn decode(body: &'a [u8]) -> Option<Self> {
        let mut body = Fields(body);
        Some(match body.array()? {
            [SEED] => Self::Seed(body.seed()?),
            [ENTRY] => Self::Entry(body.entry()?),
            [REPAIR] => Self::Repair(body.entry()?),
            [EXTEND] => {
                let (case, position) = body.place()?;
                Self::Extend { case, position, is_unvouched: body.array()? != [0] }
            }
            [REWIND] => Self::Rewind { keep: i32::from_le_bytes(body.array()?), seed: body.seed()? },
            [METADATA] => Self::Metadata { name: body.short_text()?, value: body.0 },
            _ => return None,
        })
    }
}

/// The entries whose records start in some bytes of a log. A stray byte may add one that never existed, with a hash
/// that nobody can bring an entry for.
pub fn mentioned_entries(bytes: &[u8]) -> BTreeSet<(CaseId, Position)> {
    memchr::memchr_iter(ENTRY, bytes).filter_map(|kind| Fields(&bytes[kind + 1..]).place()).collect()
}

fn encode_seed(seed: &Seed) -> Vec<u8> {
    [&seed.case.0.as_bytes()[..], &seed.published.0.to_le_bytes(), seed.owner.as_str().as_bytes()].concat()
}

/// What is left of a body.
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    fn short_text(&mut self) -> Option<&'a str> {
        let length = u16::from_le_bytes(self.array()?);
        str::from_utf8(self.0.split_off(..usize::from(length))?).ok()
    }

    fn place(&mut self) -> Option<(CaseId, Position)> {
        let case = CaseId(Uuid::from_bytes(self.array()?));
        let position = Position { index: i32::from_le_bytes(self.array()?), hash: Hex(self.array()?) };
        (position.index >= 0).then_some((case, position))
    }

    fn entry(&mut self) -> Option<StoredEntry<'a>> {
        let (case, position) = self.place()?;
        Some(StoredEntry {
            case,
            position,
            previous: Hex(self.array()?),
            received_at: Time(i64::from_le_bytes(self.array()?)),
            retry: Some(RetryKey(self.array()?)).filter(|retry| retry.0 != [0; 16]),
            semantic_type: self.short_text()?,
            object_id: self.short_text()?,
            payload: str::from_utf8(self.0).ok()?,
        })
    }

    fn seed(&mut self) -> Option<Seed> {
        Some(Seed {
            case: CaseId(Uuid::from_bytes(self.array()?)),
            published: Time(i64::from_le_bytes(self.array()?)),
            owner: str::from_utf8(self.0).ok()?.parse().ok()?,
        })
    }
}
