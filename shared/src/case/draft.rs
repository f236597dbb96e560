//! An act on its way to the ledger: canonicalised once, completed, stamped and signed.

use uuid::Uuid;

use super::{
    act::{Act, STAMP, as_activity, check_size},
    fields::Fields,
    intent::Intent,
};
use crate::{
    chain::{ActorId, CaseId, Position, Time},
    identity::{SecretKey, proof},
    json::{Canonical, Canonicaliser, Object, json_string},
    refusal::{Result, quote},
    require,
};

/// A complete activity within the size limit, and the act that it states.
#[derive(Clone, Debug)]
pub struct Draft {
    pub case: CaseId,
    pub act: Act,
    pub intent: Intent,
    pub activity: Canonical,
}

impl Draft {
    /// Reads what `sender` sent to `case`, and fills in what it left out of `id`, `actor`, `context` and `published`.
    pub fn parse(case: CaseId, text: &str, sender: &ActorId, now: Time, new_id: impl FnOnce() -> Uuid) -> Result<Self> {
        let sent = Canonicaliser::parse(text)?;
        check_size(sent.bytes())?;
        let members = as_activity(sent.object())?;
        let missing = |name| members.get(name).is_none();
        let ascii = |text: &[u8]| json_string(str::from_utf8(text).unwrap_or_default());
        let filling = [
            ("id", missing("id").then(|| json_string(&new_id().urn().to_string()))),
            ("actor", missing("actor").then(|| json_string(sender.as_str()))),
            ("context", missing("context").then(|| ascii(&case.to_ascii()))),
            ("published", missing("published").then(|| ascii(&now.to_ascii()))),
        ];
        let mut members = members;
        for (name, value) in filling.iter().filter_map(|(name, value)| Some((name, value.as_ref()?))) {
            require!(members.get("proof").is_none(), BadProof, "a signed act must state its own `{name}`");
            members.set(name, value.json());
        }
        let actor = members.required("actor")?;
        require!(
            actor == sender.as_str(),
            BadActivity,
            "`actor` is {}, but the token is that of {sender}",
            quote(&actor)
        );
        let act = Act::parse(case, &members)?;
        let (intent, activity) = (Intent::of(&act, &members, now), members.to_canonical());
        check_size(activity.as_str().len())?;
        Ok(Self { case, act, intent, activity })
    }

    /// Whether a node may still add its stamp: the caller gave none, and no proof would break.
    pub fn takes_stamp(&self) -> bool {
        self.act.stamp.is_none() && self.act.signer.is_none()
    }

    pub fn stamp(&mut self, position: Position) -> Result<()> {
        let (stamp, mut members) = (position.to_canonical(), self.members());
        members.set(STAMP, stamp.json());
        self.activity = members.to_canonical();
        self.act.stamp = Some(position);
        check_size(self.activity.as_str().len())
    }

    /// Adds a proof, unless the caller brought its own.
    pub fn sign(&mut self, key: &SecretKey) {
        if self.act.signer.is_none() {
            self.activity = proof::sign(&self.members(), key, None);
            self.act.signer = Some(key.public());
        }
    }

    /// Whether `recorded` is this act: a retry may differ in what a node adds afresh each time.
    pub fn repeats(&self, recorded: &Canonical) -> bool {
        let essence = |members: Object<'_>| members.without(&[STAMP, "published", "proof"]).to_canonical();
        recorded.json().object().map(essence) == Some(essence(self.members()))
    }

    fn members(&self) -> Object<'_> {
        self.activity.json().object().unwrap_or_default()
    }
}
