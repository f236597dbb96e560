//! What a node does with the gossip that it hears. The rules are xahaud's.
//!
//! | Arrives | Answer, on the same connection |
//! |---|---|
//! | A naked validation that verifies under the retained manifest | count it; that manifest, if the ledger allows |
//! | Any other naked validation | nothing |
//! | A paired validation | admit its manifest, and count it unless that is stale; never an answer |
//! | A singleton below the retained sequence | the retained manifest or tombstone, if the ledger allows |
//! | Any other singleton, or a batch | admit what is newer, listed and valid; never an answer |
//!
//! It takes three steps, so that signatures are checked with no lock held, and only where the message could matter:
//! `prefilter`, [`Prefiltered::verify`], and [`crate::Core::accept_gossip`]. A *naked* validation comes without its
//! manifest, and a *paired* one with it. A *singleton* is a message of one manifest. A *tombstone* is a revocation.

use caseledger_shared::{
    chain::Now,
    identity::{Manifest, UncheckedManifest, UncheckedValidation, Validation},
    messages::Gossip,
    refusal::Result,
};

use super::{Connections, LinkId, opening::Opening};
use crate::{
    keys::Keys,
    store::CaseStore,
    validations::{Fit, Validations},
};

/// What is left of some messages once those that cannot matter are gone.
#[derive(Default)]
pub struct Prefiltered {
    manifests: Vec<UncheckedManifest>,
    /// Each with whether it came naked.
    validations: Vec<(UncheckedValidation, bool)>,
}

/// The part of that which verifies.
pub struct Verified {
    pub(crate) manifests: Vec<Manifest>,
    pub(crate) validations: Vec<(Validation, bool)>,
}

impl Verified {
    pub fn is_empty(&self) -> bool {
        self.manifests.is_empty() && self.validations.is_empty()
    }
}

impl Prefiltered {
    pub fn verify(self) -> Verified {
        let validations = self
            .validations
            .into_iter()
            .filter_map(|(validation, is_naked)| Some((validation.verify().ok()?, is_naked)));
        Verified {
            manifests: self.manifests.into_iter().flat_map(UncheckedManifest::verify).collect(),
            validations: validations.collect(),
        }
    }
}

impl Connections {
    /// The connection's opening, unless that is over. Its next step is taken soon.
    fn opening(&mut self, link: LinkId) -> Result<Option<&mut Opening>> {
        self.connection(link)?.sender.wake();
        Ok(self.openings.get_mut(&link))
    }

    pub(crate) fn prefilter(
        &mut self,
        store: &mut CaseStore,
        keys: &Keys,
        link: LinkId,
        messages: Vec<Gossip>,
        now: Now,
    ) -> Result<Prefiltered> {
        let mut kept = Prefiltered::default();
        for message in messages {
            match message {
                Gossip::Summary(summary) => {
                    if let Some(opening) = self.opening(link)? {
                        opening.hear_summary(summary);
                    }
                }
                Gossip::Differences(differences) => {
                    if let Some(opening) = self.opening(link)? {
                        opening.hear_differences(differences);
                    }
                }
                Gossip::Want(case) => self.answer_want(store, link, case)?,
                Gossip::Manifests(manifests) => {
                    if let [singleton] = &manifests[..]
                        && let Some(retained) = keys.correction_of(singleton)
                    {
                        self.send_repair(store, keys, link, retained, now.uptime)?;
                    }
                    kept.manifests.extend(manifests.into_iter().filter(|manifest| keys.could_admit(manifest)));
                }
                Gossip::Validation(paired) => {
                    let (validation, manifest) = *paired;
                    let (fit, is_naked) = (Validations::new(store, keys).fit(&validation)?, manifest.is_none());
                    if matches!(fit, Fit::Ahead | Fit::OtherChain) {
                        self.note_missed(link, validation.case_id, validation.index())?;
                    }
                    kept.manifests.extend(manifest.filter(|manifest| keys.could_admit(manifest)));
                    let is_managers = validation.master_key == keys.manager().master_key;
                    if is_naked || fit == Fit::News || fit != Fit::Idle && is_managers {
                        kept.validations.push((validation, is_naked));
                    }
                }
            }
        }
        Ok(kept)
    }
}
