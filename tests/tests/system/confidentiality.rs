//! Every call, crossed with every kind of caller, on both services.

use std::{collections::BTreeMap, fmt::Debug};

use caseledger_proto as pb;
use caseledger_shared::{chain::Position, identity::Manifest, refusal::Result};
use caseledger_tests::{days, *};
use futures_util::{StreamExt, TryStreamExt};
use serde_json::json;
use tonic::{Response, Status, Streaming};

use crate::cases::{invite, join, propose, unsigned};

/// In the case's name and its first entries.
const EARLY: &str = "EARLY-MARKER";
/// Written after every cut-off.
const LATE: &str = "LATE-MARKER";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Stranger,
    Invitee,
    Declined,
    /// It joined, but the embargo had been extended since its Invite.
    NeverAgreed,
    Active,
    /// It was active until a revision that it has not agreed to.
    NotAgreed,
    Withdrawn,
    Left,
    Removed,
}

const KINDS: [Kind; 9] = {
    use Kind::*;
    [Stranger, Invitee, Declined, NeverAgreed, Active, NotAgreed, Withdrawn, Left, Removed]
};

struct Caller {
    kind: Kind,
    org: Org,
    replica: Node,
    direct: Client,
    /// Its last entry, unless it is active or never was.
    cut_off: Option<Position>,
}

impl Caller {
    fn hidden(&self) -> &'static [&'static str] {
        match (self.kind, self.cut_off) {
            (Kind::Active, _) => &[],
            (_, Some(_)) => &[LATE],
            (_, None) => &[EARLY, LATE],
        }
    }
}

fn shown<T: Debug>(result: Result<T, Status>) -> String {
    result.map_or_else(
        |status| format!("{:?} {} {:?}", status.code(), status.message(), status.details()),
        |answer| format!("{answer:?}"),
    )
}

async fn all<T: Debug>(stream: Result<Response<Streaming<T>>, Status>) -> String {
    shown(async { stream?.into_inner().try_collect::<Vec<_>>().await }.await)
}

/// All that the caller can learn of `case` from one call. `probes` are positions to try, some of them hidden from it.
/// `late` are the hashes of the hidden entries, and `probe` is a manifest that the node retains.
async fn observe(
    call: &str,
    (node, client): (&Node, &Client),
    case: &str,
    probes: &[Position],
    late: &[String],
    probe: &Manifest,
) -> String {
    let leaked = |text: &str, seen: &mut Vec<String>| {
        seen.extend(late.iter().any(|hash| text.contains(hash)).then(|| LATE.into()))
    };
    let case_id = case.to_owned();
    let stamped = |stamp: &Position, mut act: serde_json::Value| {
        act["ledgerPosition"] = json!(stamp);
        Client::request(case, &act)
    };
    // Each would be refused from anyone, so that looking changes nothing.
    let refused = [
        on("Accept", "urn:nothing"),
        on("Accept", "first-invite"),
        on("Remove", "second"),
        json!({"type": "Add", "object": {"type": "Note"}, "ledger_position": 1}),
    ];
    let acts: Vec<_> = probes
        .iter()
        .flat_map(|stamp| refused.iter().map(|act| stamped(stamp, act.clone())))
        .chain([Client::request(case, &on("Add", "first"))])
        .collect();
    let positions = || probes.iter().map(|position| Some(pb::LedgerPosition::from(*position))).chain([None]);
    let mut seen = Vec::new();
    match call {
        "Ledger/CreateCase" => seen.push(shown(
            client.try_create(pb::CreateCaseRequest { id: "urn:the:case".into(), ..Default::default() }).await,
        )),
        "Ledger/Submit" => {
            for act in acts {
                seen.push(shown(client.ledger().submit(act).await.map(Response::into_inner)));
            }
        }
        "Ledger/SubmitStream" => seen.push(shown(client.submit_all(acts).await)),
        "Ledger/GetCase" => seen.push(shown(client.try_case(case).await.map(unsigned))),
        "Ledger/ListCases" => {
            let page = client
                .ledger()
                .list_cases(pb::ListCasesRequest { page_size: 1, ..Default::default() })
                .await
                .unwrap()
                .into_inner();
            seen.push(format!(
                "{:?} {}",
                page.cases.into_iter().map(unsigned).collect::<Vec<_>>(),
                page.next_page_token
            ));
        }
        "Ledger/ListInvitations" => seen.push(format!("{:?}", client.invitations().await)),
        "Ledger/Replay" => {
            for after in positions() {
                seen.push(
                    all(client
                        .ledger()
                        .replay(pb::ReplayRequest { case_id: case.into(), after, ..Default::default() })
                        .await)
                    .await,
                );
            }
        }
        // The streams that stay open are held open across the hidden notes instead.
        "Ledger/WatchCases" => {}
        "Ledger/CreateSignIn" => seen.extend(crate::page::pages_seen_by(node, client, case).await),
        "CaseManager/Read" => {
            for ledger_position in positions() {
                seen.push(
                    all(client
                        .manager()
                        .read(pb::ReadRequest { case_id: case.into(), ledger_position, exact: true })
                        .await)
                    .await,
                );
            }
        }
        "CaseManager/Sync" => {
            for position in probes.iter().copied().map(Some).chain([None]) {
                let mut peer = Peer::connect(client, 1).await;
                peer.read(case, position);
                peer.reject(case, position);
                let mut messages: Vec<_> = peer.drain().await.iter().map(|message| format!("{message:?}")).collect();
                messages.sort();
                seen.extend(messages);
            }
        }
        "CaseManager/ListPeers" => {
            let peers = client.manager().list_peers(pb::ListPeersRequest { case_id, ..Default::default() }).await;
            let direct = |peers: pb::ListPeersResponse| {
                peers
                    .peers
                    .into_iter()
                    .filter(|peer| peer.node.is_empty())
                    .map(|peer| (peer.actor, peer.acknowledged_position, peer.lag))
            };
            seen.push(shown(peers.map(|peers| direct(peers.into_inner()).collect::<Vec<_>>())));
        }
        "CaseManager/AddActor"
        | "CaseManager/ListActors"
        | "CaseManager/GetManagerStatus"
        | "CaseManager/GetRecovery"
        | "CaseManager/AcceptUnsigned"
        | "CaseManager/ConfirmClock"
        | "CaseManager/ForgetNodes"
        | "CaseManager/ReleaseRecovery" => {
            seen.push(shown(call_blindly(client, call).await));
            assert!(seen[0].starts_with("PermissionDenied"), "{call} is the operator's");
        }
        "Replica/Deliver" => {
            let wrong = pb::CaseLedgerEntry { case_id, ..Default::default() };
            seen.push(shown(
                client
                    .replica()
                    .deliver(pb::DeliverRequest { item: Some(pb::deliver_request::Item::Entry(wrong)) })
                    .await,
            ));
        }
        "Replica/GetStatus" => seen.push(format!(
            "{:?}",
            client.status().await.cases.iter().map(|case| (&case.ledger_position, case.held)).collect::<Vec<_>>()
        )),
        "Replica/ReadSetAside" => {
            seen.push(all(client.replica().read_set_aside(pb::ReadSetAsideRequest { case_id }).await).await)
        }
        "Replica/FollowManager" => {
            seen.push(shown(client.replica().follow_manager(pb::FollowManagerRequest { case_id }).await))
        }
        // Who has signed is compared, and not how far, which changes in its own time. No hidden hash may show.
        "Trust/GetValidations" => {
            let answer =
                client.trust().get_validations(pb::GetValidationsRequest { case_id }).await.map(Response::into_inner);
            leaked(&format!("{answer:?}"), &mut seen);
            seen.push(shown(answer.map(|answer| (answer.validators, answer.quorum, answer.has_fork_evidence))));
        }
        "Trust/Gossip" => {
            let mut gossiper = Gossiper::connect(client).await;
            gossiper.send([pb::gossip_message::Kind::WantCaseId(case_id)]);
            leaked(&format!("{:?}", gossiper.until_corrected(probe).await), &mut seen);
        }
        "Trust/ReadEvidence" => {
            seen.push(all(client.trust().read_evidence(pb::ReadEvidenceRequest { case_id }).await).await)
        }
        "Trust/SubmitManifest" => {
            seen.push(shown(client.trust().submit_manifest(pb::SubmitManifestRequest { manifest_json: case_id }).await))
        }
        "Trust/ListManifests" => seen.push(format!(
            "{:?}",
            client.trust().list_manifests(pb::ListManifestsRequest::default()).await.unwrap().into_inner()
        )),
        _ => panic!("{call} has no row in the confidentiality table; add one"),
    }
    seen.join("\n")
}

/// A case in which each kind of caller stands as its name says.
async fn seat_everyone(cluster: &Cluster, owner: &Client) -> (String, Vec<Caller>) {
    let request = pb::CreateCaseRequest { name: EARLY.into(), id: "urn:the:case".into(), ..Default::default() };
    let case = owner.try_create(request).await.unwrap();
    owner.act(&case, add(json!({"type": "VulnerabilityReport", "name": EARLY}))).await;
    owner.act(&case, propose("first", days(10))).await;
    owner.act(&case, on("Add", "first")).await;
    let (mut callers, mut invites) = (Vec::new(), BTreeMap::new());
    for kind in KINDS {
        let org = cluster.enrol(&format!("{kind:?}").to_lowercase()).await;
        let direct = cluster.manager.client(&org);
        match kind {
            Kind::Stranger => {}
            Kind::Invitee | Kind::Declined | Kind::NeverAgreed => {
                let mut activity = invite(&org);
                activity["name"] = EARLY.into();
                invites.insert(org.uri(), owner.act(&case, activity).await.id);
            }
            _ => join(owner, &case, &org, &direct).await,
        }
        callers.push(Caller { kind, replica: cluster.replica(&org).await, org, direct, cut_off: None });
    }
    owner.act(&case, propose("second", days(20))).await;
    for caller in callers
        .iter()
        .filter(|caller| matches!(caller.kind, Kind::Active | Kind::Withdrawn | Kind::Left | Kind::Removed))
    {
        caller.direct.act(&case, on("Accept", "second-invite")).await;
    }
    let revised = owner.act(&case, on("Add", "second")).await;
    for caller in &mut callers {
        let through_replica = caller.replica.client(&caller.org);
        let answer = |verb| on(verb, &invites[&caller.org.uri()]);
        let receipt = match caller.kind {
            Kind::Stranger | Kind::Invitee | Kind::Active => continue,
            Kind::Declined => through_replica.submit(&case, &answer("Reject")).await.unwrap(),
            Kind::NeverAgreed => through_replica.submit(&case, &answer("Accept")).await.unwrap(),
            Kind::NotAgreed => revised.clone(),
            Kind::Withdrawn => through_replica.submit(&case, &on("Leave", "second")).await.unwrap(),
            Kind::Left => through_replica.submit(&case, &on("Leave", &case)).await.unwrap(),
            Kind::Removed => owner.act(&case, on("Remove", &caller.org.uri())).await,
        };
        caller.cut_off = receipt.ledger_position.clone().map(|position| position.try_into().unwrap());
        match caller.cut_off {
            Some(cut_off) => through_replica.reaches(&case, cut_off).await,
            None => assert_eq!(receipt, pb::SubmitResponse { id: receipt.id.clone(), ..Default::default() }),
        }
    }
    (case, callers)
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_after_a_callers_cut_off_reaches_it_through_any_call_stream_log_or_file() {
    let (cluster, vendor, owner) = Cluster::with_vendor().await;
    let _validator = cluster.replica(&vendor).await;
    let (case, callers) = seat_everyone(&cluster, &owner).await;
    let first_hidden = owner.fill(&case, 1, LATE).await;
    let probes = [
        Chain::of(&owner, &case).await.at(0),
        first_hidden,
        Position { index: first_hidden.index + 2, ..first_hidden },
    ];
    let active = &callers[4];
    let look = async || {
        active.replica.client(&active.org).reaches(&case, owner.tail(&case).await).await;
        let chain = Chain::of(&owner, &case).await;
        active.replica.client(&active.org).validated(&case, chain.tail()).await;
        let late: Vec<_> =
            chain.entries[first_hidden.index as usize..].iter().map(|entry| entry.entry_hash.clone()).collect();
        let mut seen = BTreeMap::new();
        for (place, caller) in callers.iter().enumerate() {
            for (service, node) in [("manager", &cluster.manager), ("replica", &caller.replica)] {
                let client = node.client(&caller.org);
                for call in list_calls(node).await {
                    seen.insert(
                        (place, service, call.clone()),
                        observe(&call, (node, &client), &case, &probes, &late, caller.org.identity().manifest()).await,
                    );
                }
            }
        }
        seen
    };
    let before = look().await;
    let mut streams = Vec::new();
    for caller in &callers {
        for client in [caller.direct.clone(), caller.replica.client(&caller.org)] {
            let follow = client
                .ledger()
                .replay(pb::ReplayRequest { case_id: case.clone(), follow: true, exact: true, ..Default::default() })
                .await;
            streams.push((
                caller,
                follow.unwrap().into_inner(),
                client.ledger().watch_cases(pb::WatchCasesRequest::default()).await.unwrap().into_inner(),
            ));
        }
    }
    owner.fill(&case, 5, LATE).await;
    owner.act(&case, add(json!({"type": "VulnerabilityReport", "name": LATE}))).await;
    let after = look().await;

    for (key @ (place, service, call), seen) in &after {
        let caller = &callers[*place];
        let row = format!("{:?} at the {service}, {call}", caller.kind);
        assert!(caller.hidden().iter().all(|marker| !seen.contains(marker)), "{row}: {seen}");
        if caller.kind != Kind::Active {
            assert_eq!(*seen, before[key], "{row}: hidden entries have changed what it sees");
        }
        if call == "Trust/GetValidations" {
            assert_eq!(seen.contains(LATE), caller.hidden().is_empty(), "{row}");
        }
        if ["Ledger/GetCase", "Ledger/ListCases", "Ledger/Replay", "CaseManager/Read", "CaseManager/Sync"]
            .contains(&call.as_str())
        {
            assert_eq!(
                (seen.contains(EARLY), seen.contains(LATE)),
                (caller.hidden().len() < 2, caller.hidden().is_empty()),
                "{row}"
            );
        }
    }
    for caller in &callers {
        let traces = [caller.replica.files(), vec![(Default::default(), caller.replica.log().into_bytes())]].concat();
        let holds = |marker: &str| traces.iter().any(|(_, bytes)| String::from_utf8_lossy(bytes).contains(marker));
        assert_eq!(
            (holds(EARLY), holds(LATE)),
            (caller.hidden().len() < 2, caller.hidden().is_empty()),
            "the files of {:?}",
            caller.kind
        );
    }

    // A case of the caller's own marks how far its watch has come: all before it is all that the hidden entries caused.
    let mut followers = Vec::new();
    for (caller, follow, mut watch) in streams {
        let own = caller.direct.create("its own").await;
        let mut moves = Vec::new();
        while let Some(moved) = soon("a move", watch.message()).await.unwrap().filter(|moved| moved.case_id != own) {
            moves.extend((moved.case_id == case).then(|| position(&moved.ledger_position)));
        }
        match caller.kind {
            Kind::Active => assert_eq!(moves.last(), Some(&owner.tail(&case).await)),
            _ => assert_eq!(moves, Vec::from_iter(caller.cut_off), "{:?}", caller.kind),
        }
        followers.push((caller, follow));
    }

    // Whoever becomes active again gets all that was withheld, in order, on the stream that it had open all along.
    for caller in callers.iter().filter(|caller| caller.cut_off.is_some()) {
        match caller.kind {
            Kind::NotAgreed | Kind::Withdrawn => {
                _ = caller.replica.client(&caller.org).submit(&case, &on("Accept", "second-invite")).await.unwrap()
            }
            _ => join(&owner, &case, &caller.org, &caller.direct).await,
        }
    }
    let chain = Chain::of(&owner, &case).await;
    for (caller, mut follow) in followers {
        if caller.hidden().len() == 2 {
            assert_eq!(follow.next().await.unwrap().unwrap_err().code(), tonic::Code::NotFound);
            continue;
        }
        let mut entries = Vec::new();
        while entries.len() < chain.entries.len() {
            let page = soon("entries", follow.message()).await.unwrap().unwrap();
            let is_withheld = |cut_off: Position| {
                (cut_off.index + 1..=first_hidden.index + 6).contains(&position(&page.ledger_position).index)
            };
            assert!(!caller.cut_off.is_some_and(is_withheld), "{:?} was sent a page while it was out", caller.kind);
            entries.extend(page.entries);
        }
        assert_eq!(entries, chain.entries, "{:?}", caller.kind);
    }
}

#[tokio::test]
async fn one_that_is_cut_off_is_asked_about_an_embargo_and_not_told_of_a_proposer_that_came_later() {
    let (cluster, vendor, owner) = Cluster::with_vendor().await;
    let (early, late, case) = (cluster.enrol("early").await, cluster.enrol("late").await, owner.create("who").await);
    let (cut_off, newcomer) = (cluster.manager.client(&early), cluster.manager.client(&late));
    join(&owner, &case, &early, &cut_off).await;
    owner.act(&case, propose("first", days(30))).await;
    owner.act(&case, on("Add", "first")).await;
    join(&owner, &case, &late, &newcomer).await;
    newcomer.act(&case, propose("second", days(60))).await;
    let shown = format!("{:?}", cut_off.invitations().await);
    assert!(
        shown.contains("second-invite") && shown.contains(&vendor.uri()) && !shown.contains(&late.uri()),
        "{shown}"
    );
    assert!(format!("{:?}", owner.invitations().await).contains(&late.uri()));
}
