//! Finding the cases in which two nodes differ, without naming those in which they do not.
//!
//! Each node has a digest of each case. The cases fall into buckets, and a [`Summary`] has one digest for each bucket.
//! The node that has dialled first sends a summary with a single bucket. If that differs, it sends a fine one, and the
//! other answers with the [`Differences`]. Only the cases in those buckets are then spoken of.

use std::collections::BTreeSet;

use crate::{
    chain::{CaseId, Hash},
    refusal::Result,
    require,
};

/// So one change has about this many cases spoken of.
const CASES_PER_BUCKET: usize = 8;
/// Keeps a summary within 512 KiB.
const BUCKETS_MAX: usize = 1 << 15;

/// The start of a hash that covers the case's id.
pub type Digest = [u8; 16];

pub fn digest_of(hash: Hash) -> Digest {
    std::array::from_fn(|place| hash.0[place])
}

/// The last four bytes of a case's UUID are random.
fn bucket_of(case: CaseId, buckets: usize) -> usize {
    case.0.as_u128() as u32 as usize % buckets
}

/// For each bucket, the XOR of its cases' digests.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Summary(Vec<Digest>);

impl Summary {
    fn with_buckets(buckets: usize, cases: impl Iterator<Item = (CaseId, Digest)>) -> Self {
        let mut digests = vec![Digest::default(); buckets];
        for (case, digest) in cases {
            let sum = &mut digests[bucket_of(case, buckets)];
            *sum = (u128::from_ne_bytes(*sum) ^ u128::from_ne_bytes(digest)).to_ne_bytes();
        }
        Self(digests)
    }

    pub fn coarse(cases: impl Iterator<Item = (CaseId, Digest)>) -> Self {
        Self::with_buckets(1, cases)
    }

    pub fn fine(cases: impl Iterator<Item = (CaseId, Digest)> + Clone) -> Self {
        Self::with_buckets((cases.clone().count() / CASES_PER_BUCKET).clamp(2, BUCKETS_MAX), cases)
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let (digests, rest) = bytes.as_chunks();
        let is_whole = rest.is_empty() && (1..=BUCKETS_MAX).contains(&digests.len());
        require!(is_whole, BadRequest, "a summary is 1 to {BUCKETS_MAX} digests of 16 bytes");
        Ok(Self(digests.to_vec()))
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        self.0.concat()
    }

    pub fn compare_with(&self, cases: impl Iterator<Item = (CaseId, Digest)>) -> Differences {
        let own = Self::with_buckets(self.0.len(), cases);
        let differing = (0..).zip(self.0.iter().zip(&own.0)).filter(|(_, (theirs, ours))| theirs != ours);
        Differences { buckets: self.0.len() as u32, differing: differing.map(|(bucket, _)| bucket).collect() }
    }
}

/// The answer to a summary.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Differences {
    /// How many the summary had. Zero means that nothing was compared, so that every case is to be spoken of.
    pub buckets: u32,
    pub differing: BTreeSet<u32>,
}

impl Differences {
    pub const ALL: Self = Self { buckets: 0, differing: BTreeSet::new() };

    pub fn asks_for_fine_summary(&self) -> bool {
        self.buckets == 1 && !self.differing.is_empty()
    }

    pub fn contains(&self, case: CaseId) -> bool {
        self.buckets == 0 || self.differing.contains(&(bucket_of(case, self.buckets as usize) as u32))
    }

    /// Keeps the cases that differ, with each bucket's side by side. Sent in this order, they leave fewer buckets
    /// differing even if the stream breaks half way.
    pub fn select(&self, cases: &mut Vec<(CaseId, Digest)>) {
        cases.retain(|(case, _)| self.contains(*case));
        if self.buckets > 1 {
            cases.sort_by_cached_key(|(case, _)| bucket_of(*case, self.buckets as usize));
        }
    }
}

#[cfg(test)]
mod tests {
    use uuid::Uuid;

    use super::*;

    fn cases(count: u32) -> Vec<(CaseId, Digest)> {
        let digest = |number: u32, salt: u8| digest_of(Hash::of(&[&number.to_le_bytes(), &[salt]]));
        (0..count).map(|number| (CaseId(Uuid::from_bytes(digest(number, 0))), digest(number, 1))).collect()
    }

    #[test]
    fn equal_sets_take_one_digest_and_each_change_names_only_a_few_cases() {
        let (ours, mut theirs) = (cases(10_000), cases(10_001));
        let coarse = Summary::coarse(ours.iter().copied());
        assert_eq!((coarse.to_bytes().len(), coarse.compare_with(ours.iter().rev().copied()).differing.len()), (16, 0));

        theirs[7].1[0] ^= 1;
        let (lacking, _) = theirs.remove(8);
        assert!(coarse.compare_with(theirs.iter().copied()).asks_for_fine_summary());
        let fine = Summary::from_bytes(&Summary::fine(ours.iter().copied()).to_bytes()).unwrap();
        let differences = fine.compare_with(theirs.iter().copied());
        assert!([theirs[7].0, lacking, theirs[9_999].0].iter().all(|case| differences.contains(*case)));
        assert!(ours.iter().filter(|(case, _)| differences.contains(*case)).count() < 50);
    }
}
