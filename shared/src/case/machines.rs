//! The state machines, as data.

use std::fmt::Display;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantArray};

use crate::{refusal::Result, require};

pub trait Machine: Copy + Eq + Display + 'static {
    /// What people call it.
    const NAME: &'static str;
    /// Each state that can be left, with the states that come straight after it.
    const MOVES: &'static [(Self, &'static [Self])];

    /// The state in people's words. An act spells it as `Display` does.
    fn word(self) -> &'static str;

    fn next(self) -> &'static [Self] {
        Self::MOVES.iter().find(|(from, _)| *from == self).map_or(&[], |(_, to)| to)
    }

    /// A participant may repeat its state, or skip ahead along the moves.
    fn open_moves(self) -> Vec<Self> {
        let mut open = vec![self];
        let mut visited = 0;
        while let Some(&state) = open.get(visited) {
            let new: Vec<_> = state.next().iter().filter(|next| !open.contains(next)).collect();
            open.extend(new);
            visited += 1;
        }
        open
    }

    fn check_move(self, to: Self) -> Result<()> {
        check_among(self, to, &self.open_moves())
    }

    /// For a machine that takes one step at a time.
    fn check_step(self, to: Self) -> Result<()> {
        check_among(self, to, self.next())
    }
}

fn check_among<M: Machine>(from: M, to: M, open: &[M]) -> Result<()> {
    let names = || open.iter().filter(|state| **state != from).map(|state| state.word()).collect::<Vec<_>>().join("; ");
    require!(
        open.contains(&to),
        WrongState,
        "{} is {} and cannot become {}; open moves: {}",
        M::NAME,
        from.word(),
        to.word(),
        Some(names()).filter(|names| !names.is_empty()).as_deref().unwrap_or("none")
    );
    Ok(())
}

macro_rules! machine {
    ($(#[$doc:meta])* $machine:ident, $name:literal, [$($state:ident = $spelling:literal $word:literal),+], $($from:ident => [$($to:ident),+]),+) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantArray, Serialize, Deserialize)]
        pub enum $machine {
            $(#[strum(serialize = $spelling)] $state),+
        }

        impl Machine for $machine {
            const NAME: &'static str = $name;
            const MOVES: &'static [(Self, &'static [Self])] = &[$((Self::$from, &[$(Self::$to),+])),+];

            fn word(self) -> &'static str {
                match self {
                    $(Self::$state => $word),+
                }
            }
        }
    };
}

machine! {
    /// What a participant makes of the report. CLOSED is leaving.
    ReportState, "the report",
    [Received = "RECEIVED" "received", Valid = "VALID" "valid", Invalid = "INVALID" "invalid", Accepted = "ACCEPTED" "accepted",
        Deferred = "DEFERRED" "deferred", Closed = "CLOSED" "closed"],
    Received => [Valid, Invalid, Closed],
    Invalid => [Valid, Closed],
    Valid => [Accepted, Deferred],
    Accepted => [Deferred, Closed],
    Deferred => [Accepted, Closed]
}

machine! {
    /// How far a vendor's fix has come.
    FixState, "the fix's status",
    [Unaware = "vf" "unaware", Aware = "Vf" "aware", Ready = "VF" "ready"],
    Unaware => [Aware],
    Aware => [Ready]
}

machine! {
    /// Whether a deployer has deployed the fix.
    DeploymentState, "the fix",
    [Pending = "d" "not deployed", Deployed = "D" "deployed"],
    Pending => [Deployed]
}

machine! {
    /// Whether the vulnerability is public, an exploit is public, and attacks are seen: each one way, in any order.
    PublicState, "the case's status",
    [Unknown = "pxa" "not public", P = "Pxa" "public", X = "pXa" "exploit public", A = "pxA" "attacks seen",
        Px = "PXa" "public, exploit public", Pa = "PxA" "public, attacks seen", Xa = "pXA" "exploit public, attacks seen",
        Pxa = "PXA" "public, exploit public, attacks seen"],
    Unknown => [P, X, A],
    P => [Px, Pa],
    X => [Px, Xa],
    A => [Pa, Xa],
    Px => [Pxa],
    Pa => [Pxa],
    Xa => [Pxa]
}

machine! {
    /// The life of one version of the embargo.
    VersionState, "the embargo version",
    [Proposed = "PROPOSED" "proposed", Active = "ACTIVE" "in force", Rejected = "REJECTED" "dropped",
        Cancelled = "CANCELLED" "cancelled", Superseded = "SUPERSEDED" "superseded", Terminated = "TERMINATED" "ended"],
    Proposed => [Active, Rejected, Cancelled],
    Active => [Superseded, Terminated]
}
