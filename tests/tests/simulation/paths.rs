//! The paths that a run has reached. A simulation that never reaches one proves nothing about it.

use std::collections::BTreeMap;

use strum::VariantArray;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, VariantArray)]
pub enum Path {
    ActAdmitted,
    ActRepeated,
    ActRefusedByRules,
    ActRefusedAtGate,
    SignedActAdmitted,
    UnsignedActRefused,
    EmbargoEndedOnTime,
    EntryBuffered,
    SplitRepaired,
    ReplicaProvedFork,
    GateOpenedByWitnesses,
    GateOpenedByOperator,
    Rollback,
    RollbackWithLiar,
    WipedManager,
    SecondManager,
    RotAtManager,
    RotAtManagersStart,
    RotAtReplica,
    LinkedInRecovery,
    SignedEntriesBack,
    UnsignedSuffixAccepted,
    UnsignedSuffixDiscarded,
    ManagerFoundOwnFork,
    ClockDoubted,
    EntryWrittenInDoubt,
    SignatureWithheld,
}

#[derive(Debug, Default)]
pub struct Paths(BTreeMap<Path, u64>);

impl Paths {
    pub fn reach(&mut self, path: Path) {
        *self.0.entry(path).or_default() += 1;
    }

    pub fn reach_if(&mut self, is_reached: bool, path: Path) {
        if is_reached {
            self.reach(path);
        }
    }

    /// Counts each path that a seed has reached once.
    pub fn add_seed(&mut self, seed: &Self) {
        seed.0.keys().for_each(|path| self.reach(*path));
    }

    pub fn never_reached(&self) -> Vec<Path> {
        Path::VARIANTS.iter().copied().filter(|path| !self.0.contains_key(path)).collect()
    }
}
