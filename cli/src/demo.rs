//! The disclosure that `caseledger dev --demo` starts with.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result};
use caseledger_client::dial::status_error;
use caseledger_proto::{self as pb, submit_request::Body};
use caseledger_shared::chain::Time;
use serde_json::{Value, json};

use crate::{
    output::say,
    site::{Site, actor_of, header_command},
};

pub const ORGANISATIONS: [&str; 4] = ["reporter", "coordinator", "vendor-a", "vendor-b"];
const EMBARGO: Duration = Duration::from_secs(90 * 86_400);

/// Plays the first half of a disclosure, and returns the case's id. Every act has a fixed id, so on a second run
/// they are all retries.
pub async fn play(sites: &[Site]) -> Result<String> {
    let [reporter, coordinator, vendor_a, vendor_b] = [0, 1, 2, 3].map(|place| &sites[place]);
    let request = pb::CreateCaseRequest {
        name: "Heap overflow in libexample's PNG reader".into(),
        id: "urn:demo:case".into(),
        owner: actor_of(coordinator.name),
        owner_roles: vec!["coordinator".into()],
    };
    let created = reporter.client().await?.ledger().create_case(request).await.map_err(status_error)?.into_inner();
    let seed = created.case.and_then(|case| case.seed).context("the manager returned no case")?;
    let end = (seed.published.parse::<Time>()? + EMBARGO).to_string();
    let add = |object: Value| json!({"type": "Add", "object": object});
    let on = |verb: &str, name: &str| json!({"type": verb, "object": format!("urn:demo:{name}")});
    let invite = |site: &Site| json!({"type": "Invite", "object": actor_of(site.name), "roles": ["vendor"], "content": "You ship libexample."});
    let terms = json!({"type": "EmbargoEvent", "id": "urn:demo:embargo", "endTime": end, "content": "No disclosure for 90 days."});
    let report = json!({"type": "VulnerabilityReport", "name": "A crafted tRNS chunk overflows a heap buffer", "content": "It affects 2.0 to 2.4."});
    let acts = [
        (reporter, "report", add(report)),
        (coordinator, "triage", add(json!({"type": "ParticipantStatus", "rmState": "ACCEPTED"}))),
        (coordinator, "proposal", json!({"type": "Invite", "object": terms})),
        (reporter, "consent", on("Accept", "proposal")),
        (coordinator, "activation", on("Add", "embargo")),
        (coordinator, "invite-a", invite(vendor_a)),
        (vendor_a, "join-a", on("Accept", "invite-a")),
        (vendor_a, "status-a", add(json!({"type": "ParticipantStatus", "rmState": "ACCEPTED", "vfState": "Vf"}))),
        (vendor_a, "note-a", add(json!({"type": "Note", "content": "Reproduced on 2.4. A patch is in review."}))),
        (coordinator, "invite-b", invite(vendor_b)),
    ];
    for (site, name, mut activity) in acts {
        activity["id"] = format!("urn:demo:{name}").into();
        let request = pb::SubmitRequest {
            case_id: seed.case_id.clone(),
            body: Some(Body::ActivityJson(activity.to_string())),
            exact: false,
        };
        site.client().await?.ledger().submit(request).await.map_err(status_error)?;
    }
    Ok(seed.case_id)
}

pub fn print_commands(program: &Path, sites: &[Site], case: &str) -> Result<()> {
    let (coordinator, invitee) = (&sites[1], &sites[3]);
    let (coordinator_auth, invitee_auth) =
        (header_command(program, "COORDINATOR", coordinator, "")?, header_command(program, "VENDOR_B", invitee, "")?);
    let (coordinator, invitee) = (coordinator.address, invitee.address);
    Ok(say!(
        r#"    {coordinator_auth}
    {invitee_auth}
    grpcurl -plaintext -H "$COORDINATOR" -d '{{"case_id": "{case}"}}' {coordinator} caseledger.v1.Ledger/GetCase
    grpcurl -plaintext -H "$VENDOR_B" {invitee} caseledger.v1.Ledger/ListInvitations
    grpcurl -plaintext -H "$VENDOR_B" -d '{{"case_id": "{case}", "activity": {{"id": "urn:demo:join-b", "type": "Accept", "object": "urn:demo:invite-b"}}}}' {invitee} caseledger.v1.Ledger/Submit
    grpcurl -plaintext -H "$VENDOR_B" -d '{{"case_id": "{case}"}}' {invitee} caseledger.v1.Ledger/Replay"#
    )?)
}
