//! The recovery's progress, as the operator sees it.

use caseledger_proto as pb;

use crate::core::Progress;

/// Keeps the answer inside one message.
const ROWS_MAX: usize = 1000;

pub fn progress_to_wire(progress: Progress) -> pb::RecoveryStatus {
    let mut nodes: Vec<_> = progress.nodes.into_iter().collect();
    nodes.sort_by_key(|(_, has_reported)| *has_reported);
    let node = |((actor, node), has_reported): (
        (caseledger_shared::chain::ActorId, caseledger_shared::chain::NodeId),
        bool,
    )| { pb::RecoveryNode { actor: actor.to_string(), node: node.to_string(), has_reported } };
    let unsigned = progress.unsigned.into_iter().map(|rest| pb::UnsignedRest {
        case_id: rest.case.to_string(),
        actor: rest.actor.to_string(),
        node: rest.node.to_string(),
        claimed_position: Some(rest.claimed.into()),
        ledger_position: rest.held.map(Into::into),
    });
    pb::RecoveryStatus {
        recovering: progress.reason.is_some(),
        reason: progress.reason.unwrap_or_default(),
        nodes: nodes.into_iter().take(ROWS_MAX).map(node).collect(),
        incomplete_case_ids: progress.incomplete.iter().take(ROWS_MAX).map(ToString::to_string).collect(),
        unsigned: unsigned.take(ROWS_MAX).collect(),
    }
}
