//! Exports, and checking one with no node at hand.
//!
//! An export is JSON Lines: a seed, its entries, then manifests, validations and evidence of forks. [`Line`] reads and
//! writes one line, and checks what needs no other line. [`Audit`] takes the lines in order, and runs the same `apply`
//! as the nodes do.
//!
//! It leaves out reading the file and wording the verdict, which `caseledger verify` does.

mod audit;
mod line;

pub use audit::{Audit, Checked, Signer};
pub use line::Line;
