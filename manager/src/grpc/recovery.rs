//! How a start or a recovery stands, on the wire.

use caseledger_proto as pb;
use caseledger_shared::chain::{ActorId, CaseId, NodeId};

use crate::core::{Progress, Witness};

/// Keeps the answer inside one message.
const ROWS_MAX: usize = 1000;

pub fn progress_to_wire(mut progress: Progress) -> pb::RecoveryStatus {
    let mut nodes: Vec<_> = progress.nodes.into_iter().collect();
    nodes.sort_by_key(|(_, has_reported)| *has_reported);
    let node = |((actor, node), has_reported): ((ActorId, NodeId), bool)| pb::RecoveryNode {
        actor: actor.to_string(),
        node: node.to_string(),
        has_reported,
    };
    progress.witnesses.sort_by_key(|witness| witness.has_vouched);
    let witness = |Witness { actor, has_vouched, is_linked }| pb::Witness {
        actor: actor.to_string(),
        has_vouched,
        linked: is_linked,
    };
    let unsigned = progress.unsigned.into_iter().map(|suffix| pb::UnsignedRest {
        case_id: suffix.case.to_string(),
        actor: suffix.actor.to_string(),
        node: suffix.node.to_string(),
        claimed_position: Some(suffix.claimed.into()),
        ledger_position: suffix.held.map(Into::into),
    });
    let ids = |cases: &[CaseId]| cases.iter().take(ROWS_MAX).map(CaseId::to_string).collect();
    pb::RecoveryStatus {
        recovering: progress.reason.is_some(),
        reason: progress.reason.unwrap_or_default(),
        nodes: nodes.into_iter().take(ROWS_MAX).map(node).collect(),
        incomplete_case_ids: ids(&progress.incomplete),
        unsigned: unsigned.take(ROWS_MAX).collect(),
        waiting_for: progress.waiting_for.unwrap_or_default(),
        witnesses: progress.witnesses.into_iter().take(ROWS_MAX).map(witness).collect(),
        clock: progress.clock.to_string(),
        believed_time: progress.believed_time.map(|time| time.to_string()).unwrap_or_default(),
        forked_case_ids: ids(&progress.forked),
        overdue_embargo_case_ids: ids(&progress.overdue_embargoes),
    }
}
