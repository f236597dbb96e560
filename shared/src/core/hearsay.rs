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
//! It takes two steps, so that signatures are checked with no lock held, and only where the message could matter.

use super::{Base, LinkId, votes::Fit};
use crate::{
    chain::Now,
    protocol::Gossip,
    refusal::Result,
    trust::{Manifest, UncheckedManifest, UncheckedValidation, Validation},
};

/// What is left of some messages once those that cannot matter are gone.
#[derive(Default)]
pub struct Sifted {
    manifests: Vec<UncheckedManifest>,
    /// Each with whether it came naked.
    validations: Vec<(UncheckedValidation, bool)>,
}

/// The part of that which verifies.
pub struct Verified {
    manifests: Vec<Manifest>,
    validations: Vec<(Validation, bool)>,
}

impl Sifted {
    pub fn verify(self) -> Verified {
        let validations =
            self.validations.into_iter().filter_map(|(vote, is_naked)| Some((vote.verify().ok()?, is_naked)));
        Verified {
            manifests: self.manifests.into_iter().flat_map(UncheckedManifest::verify).collect(),
            validations: validations.collect(),
        }
    }
}

impl Base {
    /// Whether the manifest claims to be newer than the retained one of a listed master.
    fn could_admit(&self, manifest: &UncheckedManifest) -> bool {
        self.wallet.is_listed(&manifest.master_key)
            && self.wallet.of_master(&manifest.master_key).is_none_or(|retained| retained.sequence < manifest.sequence)
    }

    /// The retained manifest, if `manifest` is strictly below it. Its signatures need no check: a forged one can draw
    /// only what a true one could, and the repair ledger bounds that.
    pub fn correction_of(&self, manifest: &UncheckedManifest) -> Option<Manifest> {
        self.wallet.of_master(&manifest.master_key).filter(|retained| manifest.sequence < retained.sequence).cloned()
    }

    pub fn sift(&mut self, link: LinkId, messages: Vec<Gossip>, now: Now) -> Result<Sifted> {
        let mut sifted = Sifted::default();
        for message in messages {
            match message {
                Gossip::Want(case) => self.answer_want(link, case)?,
                Gossip::Manifests(manifests) => {
                    if let [singleton] = &manifests[..]
                        && let Some(retained) = self.correction_of(singleton)
                    {
                        self.send_repair(link, retained, now.uptime)?;
                    }
                    sifted.manifests.extend(manifests.into_iter().filter(|manifest| self.could_admit(manifest)));
                }
                Gossip::Validation(paired) => {
                    let (vote, manifest) = *paired;
                    let (fit, is_naked) = (self.fit(&vote)?, manifest.is_none());
                    if matches!(fit, Fit::Ahead | Fit::OtherChain) {
                        self.note_missed(link, vote.case_id, vote.index())?;
                    }
                    sifted.manifests.extend(manifest.filter(|manifest| self.could_admit(manifest)));
                    let is_managers = vote.master_key == self.manager.master_key;
                    if is_naked || fit == Fit::News || fit != Fit::Idle && is_managers {
                        sifted.validations.push((vote, is_naked));
                    }
                }
            }
        }
        Ok(sifted)
    }

    pub(super) fn accept(&mut self, link: LinkId, verified: Verified, now: Now) -> Result<()> {
        for manifest in &verified.manifests {
            // One whose key already serves another is dropped like any other that cannot be used.
            _ = self.admit(manifest);
        }
        for (vote, is_naked) in verified.validations {
            let Some(retained) = self.wallet.of_master(&vote.master_key).filter(|retained| vote.is_under(retained))
            else {
                continue;
            };
            if is_naked {
                self.send_repair(link, retained.clone(), now.uptime)?;
            }
            match self.fit(&vote)? {
                Fit::News => self.count(&vote, Some(link))?,
                Fit::Ahead | Fit::OtherChain if vote.master_key == self.manager.master_key => {
                    self.note_rival_vote(vote, link)?
                }
                _ => {}
            }
        }
        Ok(())
    }
}
