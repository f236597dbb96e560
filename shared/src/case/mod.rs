//! What acts mean: the vocabulary, a case's state, the one `apply`, and who may see what. The vocabulary is Vultron's.
//!
//! An activity is read into an [`Act`] with no knowledge of its case. [`CaseState::apply`] then judges it. The manager
//! runs that to admit an act; replicas and the offline verifier run it to check the manager. It reads no clock and
//! mints nothing, so whatever needs either is a [`Duty`] that the manager writes as an entry.

mod act;
mod apply;
mod content;
mod deed;
mod draft;
mod duty;
mod embargo;
mod fields;
mod intent;
pub mod machines;
mod membership;
mod quorum;
mod state;
mod status;
mod visibility;
mod vocabulary;

pub use act::{Act, Received};
pub use apply::Context;
pub use content::Content;
pub use deed::{Deed, Seat};
pub use draft::{ACTIVITY_BYTES_MAX, Draft};
pub use duty::{Duty, Opening};
pub use fields::link;
pub use intent::Intent;
pub use quorum::{Term, quorum};
pub use state::{CaseState, Consent, Membership, PARTICIPANTS_MAX, Participant, Report, Role, Version};
pub use visibility::{Access, Invitation, InvitationKind, PresentEmbargo, not_found};
pub use vocabulary::Semantic;
