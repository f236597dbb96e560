//! Protobuf messages, to and from the types of `caseledger-shared`.
//!
//! Whatever comes in is checked here, before any lock is taken: ids are parsed, and an entry's hash and proof are
//! recomputed. Whether the message fits a case is left to the cores.

mod chain;
mod gossip;
mod link;
mod payload;
mod refusal;

pub use chain::{
    case_id, entries_to_wire, entry_to_wire, index_and_hash, optional_position, required, result_from_wire,
    results_to_wire, standing_from_wire, standing_to_wire,
};
pub use gossip::{validation_from_wire, validation_to_wire};
pub use link::{announced, down_from_wire, down_to_wire, up_from_wire, up_to_wire};
pub use payload::{struct_to_json, to_struct};
pub use refusal::{code_of, refusal_of, to_status};
