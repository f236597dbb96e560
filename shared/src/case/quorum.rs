//! Who validates a case at each position, and how far a quorum of them has signed.

use super::state::{CaseState, MANAGER, Term};
use crate::identity::PublicKey;

impl Term {
    fn covers(&self, index: i32) -> bool {
        (self.first..=self.last).contains(&index)
    }
}

/// Four fifths, rounded up.
pub fn quorum(validators: usize) -> usize {
    (4 * validators).div_ceil(5)
}

impl CaseState {
    /// Opens and closes terms after the entry at `index`.
    pub(super) fn settle_terms(&mut self, index: i32) {
        for seat in 0..self.participants.len() {
            let participant = &self.participants[seat];
            let validates = seat == MANAGER || participant.validates && self.is_bound(participant);
            let due = participant
                .manifest
                .as_ref()
                .filter(|_| validates)
                .map(|manifest| (manifest.master_key, manifest.is_revocation()));
            let open = participant.term.map(|term| &mut self.terms[term]);
            if open.as_ref().map(|term| (term.master, term.is_revoked)) != due {
                open.into_iter().for_each(|term| term.last = index - 1);
                self.participants[seat].term = due.map(|_| self.terms.len());
                self.terms.extend(due.map(|(master, is_revoked)| Term {
                    first: index,
                    last: i32::MAX,
                    master,
                    is_revoked,
                }));
            }
        }
    }

    pub fn validators_at(&self, index: i32) -> impl Iterator<Item = &Term> {
        self.terms.iter().filter(move |term| term.covers(index))
    }

    /// Whether the master has been a validator at any position up to `index`.
    pub fn has_validated_with(&self, master: &PublicKey, index: i32) -> bool {
        self.terms.iter().any(|term| term.master == *master && term.first <= index)
    }

    /// The highest index past `above` that a quorum has signed. `validation` gives the index of a master's validation
    /// on this chain, which counts for every earlier one. The manager alone is never a quorum.
    pub fn validated_index(&self, above: i32, validation: impl Fn(&PublicKey) -> Option<i32>) -> Option<i32> {
        let terms = self.terms.iter().filter(|term| term.last > above);
        let validations: Vec<_> =
            terms.map(|term| (term, validation(&term.master).filter(|_| !term.is_revoked).unwrap_or(-1))).collect();
        // The count can change only where a validation or a term ends, or just before a term begins.
        let mut candidates: Vec<_> =
            validations.iter().flat_map(|(term, validation)| [term.last.min(*validation), term.first - 1]).collect();
        candidates.sort_unstable();
        candidates.dedup();
        candidates.into_iter().rev().take_while(|index| *index > above).find(|index| {
            let validators = validations.iter().filter(|(term, _)| term.covers(*index));
            let (count, signed) = validators.fold((0, 0), |(count, signed), (_, validation)| {
                (count + 1, signed + usize::from(validation >= index))
            });
            count > 1 && signed >= quorum(count)
        })
    }
}
