//! The `CaseManager` service.

use std::ops::Bound;

use caseledger_ledger::Core;
use caseledger_node::{
    Answer, Pages, ResponseStream, caller, incoming, memory_of, page_of, respond, respond_with_pages, status_of,
};
use caseledger_proto::{
    self as pb,
    convert::{entries_to_wire, optional_position, standing_to_wire},
};
use caseledger_shared::{
    chain::{CaseId, Now, Standing, Time},
    identity::{Grant, Manifest},
    messages::Statement,
    refusal::Result,
};
use tonic::{Request, Streaming};

use super::{Service, recovery::progress_to_wire, sync};
use crate::core::{Counters, Enrolment, Manager};

fn actor_to_wire((manifest, enrolment): (&Manifest, Enrolment)) -> pb::Actor {
    pb::Actor {
        actor: manifest.actor.to_string(),
        manifest_json: manifest.to_json(),
        takes_reports: enrolment.takes_reports,
        revoked: manifest.is_revocation(),
    }
}

fn optional_case(id: &str) -> Result<Option<CaseId>> {
    if id.is_empty() { Ok(None) } else { id.parse().map(Some) }
}

impl Service {
    /// A change that only the operator may make.
    async fn operate<T>(&self, caller: Grant, change: impl FnOnce(&mut Manager, Now) -> Result<T>) -> Result<T> {
        self.node.peek(|manager, _| manager.check_operator(&caller)).and(caller.check_may_write())?;
        self.node.commit(change).await
    }

    /// Like [`Service::operate`], for a change that is answered with how the start or the recovery then stands.
    async fn steer<T>(
        &self,
        request: &Request<T>,
        change: impl FnOnce(&mut Manager, Now) -> Result<()>,
    ) -> Answer<pb::RecoveryStatus> {
        let step = |manager: &mut Manager, now| change(manager, now).and_then(|()| manager.recovery_progress(now));
        respond(async { Ok(progress_to_wire(self.operate(caller(request)?, step).await?)) }).await
    }
}

#[tonic::async_trait]
impl pb::node::case_manager_server::CaseManager for Service {
    type ReadStream = ResponseStream<pb::ReadResponse>;
    type SyncStream = ResponseStream<pb::Packed>;

    async fn read(&self, request: Request<pb::ReadRequest>) -> Answer<Self::ReadStream> {
        let node = self.node.clone();
        respond_with_pages(async_stream::try_stream! {
            let (actor, memory) = (caller(&request)?.actor, memory_of(&request));
            let request = request.into_inner();
            let case: CaseId = request.case_id.parse()?;
            let position = optional_position(request.ledger_position)?;
            let (standing, cut_off) = node.read(|manager, now| manager.role().read(&actor, Statement { case, position }, now)).await?;
            let after = if standing == Standing::Lag { position.map_or(-1, |position| position.index) } else { cut_off.index };
            let mut pages = Pages::new(&node, case, &actor, after, cut_off.index);
            loop {
                let (plan, _) = pages.next().await?;
                let room = memory.room_to_send(plan.wire_bytes()).await;
                let entries = entries_to_wire(node.read_entries(plan)?, request.exact);
                let standing = standing_to_wire(Some(standing));
                yield (pb::ReadResponse { standing, ledger_position: Some(cut_off.into()), entries }, room);
                if pages.have_reached(cut_off.index) {
                    break;
                }
            }
        })
    }

    async fn sync(&self, request: Request<Streaming<pb::SyncRequest>>) -> Answer<Self::SyncStream> {
        let grant = caller(&request).map_err(status_of)?;
        let pages = sync::serve(
            self.node.clone(),
            grant,
            caseledger_node::Credit::of(request.metadata()),
            memory_of(&request),
            incoming(&request),
        );
        let mut response = respond_with_pages(pages)?;
        pb::version::state_version(response.metadata_mut());
        Ok(response)
    }

    async fn list_peers(&self, request: Request<pb::ListPeersRequest>) -> Answer<pb::ListPeersResponse> {
        respond(async {
            let (actor, request) = (caller(&request)?.actor, request.into_inner());
            let case = request.case_id.parse()?;
            let peers = self.node.read(|manager, _| manager.role().list_peers(case, &actor)).await?;
            let later = peers.into_iter().filter(|(peer, ..)| peer.token() > request.page_token);
            let (peers, next_page_token) = page_of(later, |(peer, ..)| peer.token());
            let peers = peers.into_iter().map(|(peer, lag, connected)| pb::Peer {
                actor: peer.actor.to_string(),
                node: peer.node.map(|node| node.to_string()).unwrap_or_default(),
                acknowledged_position: Some(peer.acknowledged.into()),
                lag: Some(lag),
                last_contact: peer.last_contact.to_string(),
                connected,
            });
            Ok(pb::ListPeersResponse { peers: peers.collect(), next_page_token })
        })
        .await
    }

    async fn add_actor(&self, request: Request<pb::AddActorRequest>) -> Answer<pb::AddActorResponse> {
        respond(async {
            let (caller, request) = (caller(&request)?, request.into_inner());
            let manifest = Manifest::parse(&request.manifest_json);
            let added = self.operate(caller, |manager, now| {
                let manifest = manifest?;
                manager.enrol(&manifest, Some(Enrolment { takes_reports: request.takes_reports }), now)?;
                let actor = manager.actors(Bound::Included(manifest.actor.as_str())).next().map(actor_to_wire);
                Ok(pb::AddActorResponse {
                    actor,
                    manager_manifest_json: manager.ledger().keys.identity().manifest().to_json(),
                })
            });
            Ok(added.await?)
        })
        .await
    }

    async fn list_actors(&self, request: Request<pb::ListActorsRequest>) -> Answer<pb::ListActorsResponse> {
        respond(async {
            let (caller, request) = (caller(&request)?, request.into_inner());
            let listed = self.node.read(|manager, _| {
                manager.check_operator(&caller)?;
                Ok(page_of(manager.actors(Bound::Excluded(&request.page_token)).map(actor_to_wire), |last| {
                    last.actor.clone()
                }))
            });
            let (actors, next_page_token) = listed.await?;
            Ok(pb::ListActorsResponse { actors, next_page_token })
        })
        .await
    }

    async fn get_recovery(&self, request: Request<pb::GetRecoveryRequest>) -> Answer<pb::RecoveryStatus> {
        respond(async {
            let caller = caller(&request)?;
            let progress = self
                .node
                .read(|manager, now| {
                    manager.check_operator(&caller).and_then(|()| manager.role().recovery_progress(now))
                })
                .await?;
            Ok(progress_to_wire(progress))
        })
        .await
    }

    async fn accept_unsigned(&self, request: Request<pb::AcceptUnsignedRequest>) -> Answer<pb::RecoveryStatus> {
        let pb::AcceptUnsignedRequest { case_id, actors } = request.get_ref();
        self.steer(&request, |manager, _| manager.accept_unsigned(optional_case(case_id)?, actors)).await
    }

    async fn release_recovery(&self, request: Request<pb::ReleaseRecoveryRequest>) -> Answer<pb::RecoveryStatus> {
        let pb::ReleaseRecoveryRequest { discard_unsigned, case_id } = request.get_ref();
        let release = |manager: &mut Manager, now| match optional_case(case_id)? {
            Some(case) => manager.release_fork(case, now),
            None => manager.release(*discard_unsigned, now),
        };
        self.steer(&request, release).await
    }

    async fn forget_nodes(&self, request: Request<pb::ForgetNodesRequest>) -> Answer<pb::RecoveryStatus> {
        let pb::ForgetNodesRequest { actor, node } = request.get_ref();
        let node = Some(node.as_str()).filter(|node| !node.is_empty());
        self.steer(&request, |manager, now| manager.forget_nodes(&actor.parse()?, node, now)).await
    }

    async fn confirm_clock(&self, request: Request<pb::ConfirmClockRequest>) -> Answer<pb::RecoveryStatus> {
        let time = &request.get_ref().time;
        self.steer(&request, |manager, now| manager.confirm_clock(Time::from_rfc3339(time)?, now)).await
    }

    async fn get_manager_status(
        &self,
        request: Request<pb::GetManagerStatusRequest>,
    ) -> Answer<pb::GetManagerStatusResponse> {
        respond(async {
            let caller = caller(&request)?;
            let status = self.node.read(|manager, _| {
                manager.check_operator(&caller)?;
                let Counters { rejects, replays, reseeds, faults } = manager.counters();
                Ok(pb::GetManagerStatusResponse {
                    links: manager.link_count() as u32,
                    rejects,
                    replays,
                    reseeds,
                    faults,
                })
            });
            Ok(status.await?)
        })
        .await
    }
}
