//! The `CaseManager` service.

use std::ops::Bound;

use caseledger_proto as pb;
use caseledger_shared::{
    chain::{CaseId, Now, Standing, Time},
    core::Core,
    protocol::Statement,
    refusal::Result,
    serve::{
        Answer, PAGE_BYTES, Stream, caller, page_of,
        wire::{entries_to_wire, optional_position, standing_to_wire},
    },
    trust::{Grant, Manifest},
};
use tonic::{Request, Response, Streaming};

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
        self.node.step(|manager, _| manager.check_operator(&caller)).and(caller.check_may_write())?;
        self.node.commit(change).await
    }

    /// Like [`Service::operate`], for a change that is answered with how the start or the recovery then stands.
    async fn steer(
        &self,
        caller: Grant,
        change: impl FnOnce(&mut Manager, Now) -> Result<()>,
    ) -> Answer<pb::RecoveryStatus> {
        let progress =
            self.operate(caller, |manager, now| change(manager, now).and_then(|()| manager.recovery_progress(now)));
        Ok(Response::new(progress_to_wire(progress.await?)))
    }
}

#[tonic::async_trait]
impl pb::node::case_manager_server::CaseManager for Service {
    type ReadStream = Stream<pb::ReadResponse>;
    type SyncStream = Stream<pb::Packed>;

    async fn read(&self, request: Request<pb::ReadRequest>) -> Answer<Self::ReadStream> {
        let (actor, request, node) = (caller(&request)?.actor, request.into_inner(), self.node.clone());
        let (case, position) = (request.case_id.parse()?, optional_position(request.ledger_position)?);
        let (standing, horizon) =
            node.run(|manager, now| manager.read(&actor, Statement { case, position }, now)).await?;
        let mut after =
            if standing == Standing::Lag { position.map_or(-1, |position| position.index) } else { horizon.index };
        Ok(Response::new(Box::pin(async_stream::try_stream! {
            loop {
                let plan = node.run(|manager, _| manager.base().store.plan(case, after, horizon.index, PAGE_BYTES)).await?;
                after = plan.through();
                let entries = entries_to_wire(node.read(plan)?, request.exact);
                yield pb::ReadResponse { standing: standing_to_wire(Some(standing)), ledger_position: Some(horizon.into()), entries };
                if after >= horizon.index {
                    break;
                }
            }
        })))
    }

    async fn sync(&self, request: Request<Streaming<pb::SyncRequest>>) -> Answer<Self::SyncStream> {
        Ok(Response::new(sync::serve(self.node.clone(), caller(&request)?, request.into_inner())))
    }

    async fn list_peers(&self, request: Request<pb::ListPeersRequest>) -> Answer<pb::ListPeersResponse> {
        let (actor, request) = (caller(&request)?.actor, request.into_inner());
        let case = request.case_id.parse()?;
        let peers = self.node.run(|manager, _| manager.list_peers(case, &actor)).await?;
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
        Ok(Response::new(pb::ListPeersResponse { peers: peers.collect(), next_page_token }))
    }

    async fn add_actor(&self, request: Request<pb::AddActorRequest>) -> Answer<pb::AddActorResponse> {
        let (caller, request) = (caller(&request)?, request.into_inner());
        let manifest = Manifest::parse(&request.manifest_json);
        let added = self.operate(caller, |manager, now| {
            let manifest = manifest?;
            manager.enrol(&manifest, Some(Enrolment { takes_reports: request.takes_reports }), now)?;
            let actor = manager.actors(Bound::Included(manifest.actor.as_str())).next().map(actor_to_wire);
            Ok(pb::AddActorResponse { actor, manager_manifest_json: manager.base().identity().manifest().to_json() })
        });
        Ok(Response::new(added.await?))
    }

    async fn list_actors(&self, request: Request<pb::ListActorsRequest>) -> Answer<pb::ListActorsResponse> {
        let (caller, request) = (caller(&request)?, request.into_inner());
        let listed = self.node.run(|manager, _| {
            manager.check_operator(&caller)?;
            Ok(page_of(manager.actors(Bound::Excluded(&request.page_token)).map(actor_to_wire), |last| {
                last.actor.clone()
            }))
        });
        let (actors, next_page_token) = listed.await?;
        Ok(Response::new(pb::ListActorsResponse { actors, next_page_token }))
    }

    async fn get_recovery(&self, request: Request<pb::GetRecoveryRequest>) -> Answer<pb::RecoveryStatus> {
        let caller = caller(&request)?;
        let progress = self
            .node
            .run(|manager, now| manager.check_operator(&caller).and_then(|()| manager.recovery_progress(now)))
            .await?;
        Ok(Response::new(progress_to_wire(progress)))
    }

    async fn accept_unsigned(&self, request: Request<pb::AcceptUnsignedRequest>) -> Answer<pb::RecoveryStatus> {
        let pb::AcceptUnsignedRequest { case_id, actors } = request.get_ref();
        self.steer(caller(&request)?, |manager, _| manager.accept_unsigned(optional_case(case_id)?, actors)).await
    }

    async fn release_recovery(&self, request: Request<pb::ReleaseRecoveryRequest>) -> Answer<pb::RecoveryStatus> {
        let pb::ReleaseRecoveryRequest { discard_unsigned, case_id } = request.get_ref();
        let release = |manager: &mut Manager, now| match optional_case(case_id)? {
            Some(case) => manager.release_fork(case, now),
            None => manager.release(*discard_unsigned, now),
        };
        self.steer(caller(&request)?, release).await
    }

    async fn forget_witness(&self, request: Request<pb::ForgetWitnessRequest>) -> Answer<pb::RecoveryStatus> {
        let actor = &request.get_ref().actor;
        self.steer(caller(&request)?, |manager, now| manager.forget_witness(&actor.parse()?, now)).await
    }

    async fn confirm_clock(&self, request: Request<pb::ConfirmClockRequest>) -> Answer<pb::RecoveryStatus> {
        let time = &request.get_ref().time;
        self.steer(caller(&request)?, |manager, now| manager.confirm_clock(Time::from_rfc3339(time)?, now)).await
    }

    async fn get_manager_status(
        &self,
        request: Request<pb::GetManagerStatusRequest>,
    ) -> Answer<pb::GetManagerStatusResponse> {
        let caller = caller(&request)?;
        let status = self.node.run(|manager, _| {
            manager.check_operator(&caller)?;
            let Counters { rejects, replays, reseeds, faults } = manager.counters();
            Ok(pb::GetManagerStatusResponse { links: manager.link_count() as u32, rejects, replays, reseeds, faults })
        });
        Ok(Response::new(status.await?))
    }
}
