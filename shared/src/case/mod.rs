//! What acts mean: the vocabulary, a case's state, the one `apply`, and who may see what. The vocabulary is Vultron's.
//!
//! A caller's JSON becomes a [`Draft`], which holds an [`Act`]: its sender, its stamp and its [`Command`]. That needs
//! no knowledge of the case. [`CaseState::apply`] then judges the act and changes the state. The manager runs it to
//! admit an act. Replicas and the offline verifier run it to check the manager.
//!
//! - `apply` changes nothing when it refuses.
//! - It reads no clock and makes up no id. Whatever needs either is a [`SystemAct`], which the manager writes as an
//!   entry.
//! - It admits all that any release has admitted, with the same effect. Stricter checks belong in `intent`, which only
//!   the manager's admission runs.
//!
//! | File | Decides |
//! |---|---|
//! | `vocabulary`, `command` | Which acts exist, who may send each, and what its members say |
//! | `apply` | The checks that every act passes, and which rule takes it from there |
//! | `membership`, `embargo`, `status`, `machines` | The rules themselves |
//! | `visibility` | Each participant's *cut-off*: the last entry that it may see |
//! | `quorum` | Who validates at each position, and how far enough of them have signed |
//!
//! It leaves out whether an actor is enrolled, and whether an act is a retry. Only the manager knows those.

mod act;
mod apply;
mod command;
mod content;
mod draft;
mod embargo;
mod fields;
mod intent;
pub mod machines;
mod membership;
mod quorum;
mod state;
mod status;
mod system_act;
mod visibility;
mod vocabulary;

pub use act::{ACTIVITY_BYTES_MAX, Act, Received};
pub use apply::Context;
pub use command::{Command, Seat};
pub use content::Content;
pub use draft::Draft;
pub use fields::link;
pub use intent::Intent;
pub use quorum::quorum;
pub use state::{Access, CaseState, Consent, Membership, PARTICIPANTS_MAX, Participant, Report, Role, Term, Version};
pub use system_act::{Opening, SystemAct};
pub use visibility::{Invitation, InvitationKind, PresentEmbargo, not_found};
pub use vocabulary::Semantic;
