//! The parse edge: an activity becomes an act, with no knowledge of its case's state.

use super::{
    command::Command,
    fields::{Fields, resembles},
};
use crate::{
    chain::{ActorId, Buffered, CaseId, Entry, Position},
    identity::{PublicKey, proof},
    json::{Canonical, Object},
    refusal,
    refusal::{Refusal, Result, quote},
    require,
};

/// With its envelope, an entry must fit gRPC's usual 4 MiB.
pub const ACTIVITY_BYTES_MAX: usize = 3 << 20;

pub const STAMP: &str = "ledgerPosition";

/// What `apply` needs of an activity.
#[derive(Clone, Debug)]
pub struct Act {
    pub id: String,
    pub actor: ActorId,
    /// None only from a sender that has never held the ledger. `apply` refuses any other act without one.
    pub stamp: Option<Position>,
    /// The key whose proof on the activity verifies.
    pub signer: Option<PublicKey>,
    pub command: Command,
}

impl Act {
    pub fn parse(case: CaseId, activity: &Object<'_>) -> Result<Self> {
        Self::read(case, activity, proof::verify)
    }

    /// For an entry whose proof this node checked when it stored it.
    pub fn of_stored(entry: &Entry) -> Result<Self> {
        Self::read(entry.case, &as_activity(entry.payload.json().object())?, |activity| {
            Ok(proof::claimed_key(activity))
        })
    }

    fn read(case: CaseId, activity: &Object<'_>, signer: fn(&Object<'_>) -> Result<Option<PublicKey>>) -> Result<Self> {
        let context = activity.required("context")?;
        require!(case.is(&context), BadActivity, "`context` is {}, but the act is sent to {case}", quote(&context));
        activity.required("published")?;
        Ok(Self {
            id: activity.id()?,
            actor: activity.required("actor")?.parse()?,
            command: Command::parse(case, activity)?,
            stamp: stamp(activity)?,
            signer: signer(activity)?,
        })
    }

    pub fn of_entry(entry: &Entry) -> Result<Self> {
        Self::parse(entry.case, &as_activity(entry.payload.json().object())?)?.fitting(entry)
    }

    fn fitting(self, entry: &Entry) -> Result<Self> {
        check_size(entry.payload.as_str().len())?;
        require!(self.id == entry.object_id, BadActivity, "the entry's object id is not its activity's id");
        Ok(self)
    }

    pub fn sender_of(entry: &Entry) -> Option<ActorId> {
        entry.payload.json().object()?.get("actor")?.string()?.parse().ok()
    }

    /// The stamp that an entry records.
    pub fn stamp_of(entry: &Entry) -> Option<Position> {
        stamp(&entry.payload.json().object()?).ok()?
    }
}

pub fn as_activity(object: Option<Object<'_>>) -> Result<Object<'_>> {
    object.ok_or_else(|| refusal!(BadActivity, "an activity is a JSON object with `type` and `object`"))
}

fn stamp(activity: &Object<'_>) -> Result<Option<Position>> {
    let bad = |problem: String| -> Refusal {
        refusal!(BadStamp, r#"{problem}; a stamp is "{STAMP}":{{"logIndex":<number>,"entryHash":"<64 hex digits>"}}"#)
    };
    // A near miss is never replaced: the ledger would show a position that the sender did not state.
    for (name, _) in activity.members() {
        if name != STAMP && [STAMP, "logIndex", "entryHash"].iter().any(|known| resembles(&name, known)) {
            return Err(bad(format!("{} is not where a stamp goes", quote(&name))));
        }
    }
    let Some(stamp) = activity.get(STAMP) else { return Ok(None) };
    let stamp = stamp.object().ok_or_else(|| bad(format!("`{STAMP}` is not an object")))?;
    if let Some((name, _)) = stamp.members().find(|(name, _)| !["logIndex", "entryHash", "type"].contains(&&**name)) {
        return Err(bad(format!("the stamp has a member {}", quote(&name))));
    }
    let index = stamp.get("logIndex").and_then(|index| index.text().parse().ok()).filter(|index| *index >= -1);
    let hash = stamp.get("entryHash").and_then(|hash| hash.string()?.parse().ok());
    Ok(Some(Position {
        index: index.ok_or_else(|| bad("the stamp's `logIndex` is not a whole number from -1".into()))?,
        hash: hash.ok_or_else(|| bad("the stamp's `entryHash` is not a hash in lower-case hex".into()))?,
    }))
}

/// An entry from elsewhere, with its activity parsed and its proof checked before any lock is taken.
#[derive(Clone, Debug)]
pub struct Received {
    pub entry: Entry,
    pub act: Result<Act>,
}

impl Received {
    /// Reads the payload once, for both its form and its act. `verify` makes the entry that holds it.
    pub fn parse(case: CaseId, payload: String, verify: impl FnOnce(Canonical) -> Result<Entry>) -> Result<Self> {
        let (payload, act) = Canonical::take(payload, |activity| Act::parse(case, &as_activity(activity)?))?;
        let entry = verify(payload)?;
        Ok(Self { act: act.and_then(|act| act.fitting(&entry)), entry })
    }
}

impl Buffered for Received {
    fn entry(&self) -> &Entry {
        &self.entry
    }
}

pub(super) fn check_size(bytes: usize) -> Result<()> {
    require!(
        bytes <= ACTIVITY_BYTES_MAX,
        TooLarge,
        "the activity is {bytes} bytes in canonical form, over the limit of 3 MiB ({ACTIVITY_BYTES_MAX} bytes)"
    );
    Ok(())
}
