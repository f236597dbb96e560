//! Who is who, and who said what.
//!
//! An actor has a *master key*, which stays offline. It signs a [`Manifest`], which names the actor's present *signing
//! key*; a later manifest rotates that key, and one with no key revokes the master. An [`Identity`] is a signing key
//! with its manifest. It signs three things: a token for a call ([`Grant`]), a [`proof`] on an act, and a
//! [`Validation`] of a position in a case. A [`Keyring`] holds the newest manifest of each master that a node knows.
//!
//! Every signature is Ed25519, verified strictly. A `Manifest` or a `Validation` has been verified, and neither can be
//! deserialised: read the `Unchecked` form, and verify that.
//!
//! It leaves out making keys, and reading them from files.

mod keyring;
mod keys;
mod manifest;
mod own;
pub mod proof;
mod repair;
mod token;
mod validation;

pub use keyring::Keyring;
pub use keys::{PublicKey, SecretKey, Signature};
pub(crate) use manifest::compact;
pub use manifest::{Manifest, Policy, UncheckedManifest};
pub use own::Identity;
pub use repair::RepairLedger;
pub use token::{Grant, Scope, TokenTerms};
pub use validation::{ForkProof, UncheckedValidation, Validation, ValidationType};
