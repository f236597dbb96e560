//! The `Trust` service.

use std::{net::IpAddr, sync::Arc, time::Duration};

use caseledger_proto::{self as pb, node::trust_server::TrustServer};
use parking_lot::Mutex;
use quick_cache::unsync::Cache;
use tonic::{Request, Response, Status, Streaming};

use super::{
    Answer, Node, Stream, caller, duplex,
    gossip::{converse, validation_to_wire},
    page_of,
    process::now,
};
use crate::{
    case::quorum,
    chain::CaseId,
    core::{Allowance, Core, Service},
    refusal::Result,
    require,
    trust::{Manifest, UncheckedManifest},
};

/// What one address may submit. A site's replicas may all dial at once.
const SUBMISSION_BURST: u32 = 200;
const SUBMISSION_INTERVAL: Duration = Duration::from_millis(50);

pub struct TrustService<C> {
    node: Arc<Node<C>>,
    submitters: Mutex<Cache<Submitter, Allowance>>,
}

impl<C: Core> TrustService<C> {
    pub fn server(node: Arc<Node<C>>) -> TrustServer<Self> {
        TrustServer::new(Self { node, submitters: Mutex::new(Cache::new(4096)) })
            .max_decoding_message_size(super::MESSAGE_BYTES_MAX)
    }

    fn check_rate(&self, submitter: Submitter) -> Result<()> {
        let mut submitters = self.submitters.lock();
        let mut allowance =
            submitters.get(&submitter).copied().unwrap_or(Allowance::new(SUBMISSION_BURST, SUBMISSION_INTERVAL));
        require!(
            allowance.take(now().uptime),
            RateLimited,
            "too many manifests from this address; wait, then try again"
        );
        submitters.insert(submitter, allowance);
        Ok(())
    }
}

/// An address, and the actor if the call has a token.
type Submitter = (Option<IpAddr>, Option<crate::chain::ActorId>);

#[tonic::async_trait]
impl<C: Core> pb::node::trust_server::Trust for TrustService<C> {
    type GossipStream = Stream<pb::GossipBatch>;
    type ReadEvidenceStream = Stream<pb::ReadEvidenceResponse>;

    async fn gossip(&self, request: Request<Streaming<pb::GossipBatch>>) -> Answer<Self::GossipStream> {
        let (grant, node) = (caller(&request)?, self.node.clone());
        grant.check_may_write()?;
        let peer = node
            .step(|core, _| core.base().wallet().of_actor(&grant.actor).cloned())
            .ok_or_else(|| Status::internal("no manifest"))?;
        Ok(Response::new(duplex(async move |responses| {
            converse(node, &peer, request.into_inner(), responses, Ok).await
        })))
    }

    async fn submit_manifest(&self, request: Request<pb::SubmitManifestRequest>) -> Answer<pb::SubmitManifestResponse> {
        self.check_rate((
            request.remote_addr().map(|address| address.ip()),
            caller(&request).ok().map(|grant| grant.actor),
        ))?;
        let manifest = UncheckedManifest::parse(&request.get_ref().manifest_json)?.verify()?;
        let answer = self.node.commit(|core, now| {
            core.accept_published(&manifest, now)?;
            let base = core.base();
            Ok(pb::SubmitManifestResponse {
                newer_manifest_json: base.correction_of(&manifest).as_ref().map(Manifest::to_json).unwrap_or_default(),
                in_force: Some(base.wallet().of_master(&manifest.master_key) == Some(&manifest)),
            })
        });
        // Whom a replica knows shows who shares its cases.
        Ok(Response::new(Some(answer.await?).filter(|_| C::SERVICE == Service::Manager).unwrap_or_default()))
    }

    async fn list_manifests(&self, request: Request<pb::ListManifestsRequest>) -> Answer<pb::ListManifestsResponse> {
        let (actor, after) = (caller(&request)?.actor, request.into_inner().page_token);
        let mut manifests = self
            .node
            .run(|core, _| {
                let base = core.base();
                let is_shown = |manifest: &&Manifest| {
                    actor == *base.actor() || manifest.actor == actor || manifest.actor == *base.actor()
                };
                let shown = base.wallet().retained().filter(is_shown);
                Ok(shown
                    .map(|manifest| (manifest.clone(), base.wallet().is_listed(&manifest.master_key)))
                    .collect::<Vec<_>>())
            })
            .await?;
        manifests.sort_unstable_by_key(|(manifest, _)| manifest.master_key);
        let later = manifests.into_iter().filter(|(manifest, _)| manifest.master_key.to_string() > after);
        let retained = later.map(|(manifest, listed)| pb::RetainedManifest {
            actor: manifest.actor.to_string(),
            master_key: manifest.master_key.to_string(),
            sequence: manifest.sequence,
            revoked: manifest.is_revocation(),
            listed,
            manifest_json: manifest.to_json(),
        });
        let (manifests, next_page_token) = page_of(retained, |last| last.master_key.clone());
        Ok(Response::new(pb::ListManifestsResponse { manifests, next_page_token }))
    }

    async fn get_validations(&self, request: Request<pb::GetValidationsRequest>) -> Answer<pb::GetValidationsResponse> {
        let (actor, id) = (caller(&request)?.actor, request.get_ref().case_id.parse::<CaseId>()?);
        let response = self
            .node
            .run(|core, _| {
                let base = core.base();
                let (case, horizon) = base.store.visible(id, &actor)?;
                let (validators, signed) = (case.state.validators_at(horizon.index).count(), base.signed(id, horizon)?);
                Ok(pb::GetValidationsResponse {
                    validations: base
                        .visible_votes(id, &actor)?
                        .iter()
                        .map(|(vote, manifest)| validation_to_wire(vote, manifest.as_deref()))
                        .collect(),
                    manager_signed_position: signed.by_manager.map(Into::into),
                    validated_position: signed.by_quorum.map(Into::into),
                    validators: validators as u32,
                    quorum: quorum(validators) as u32,
                    has_fork_evidence: base.describe_fork(id)?.is_some(),
                })
            })
            .await?;
        self.node.raise_high_water().await?;
        Ok(Response::new(response))
    }

    async fn read_evidence(&self, request: Request<pb::ReadEvidenceRequest>) -> Answer<Self::ReadEvidenceStream> {
        let (actor, case, node) =
            (caller(&request)?.actor, request.get_ref().case_id.parse::<CaseId>()?, self.node.clone());
        node.run(|core, _| core.base().store.visible(case, &actor).map(drop)).await?;
        Ok(Response::new(Box::pin(async_stream::try_stream! {
            let mut after = String::new();
            while let Some((token, lines)) = node.run(|core, _| core.base().evidence(case, &after)).await? {
                after = token;
                yield pb::ReadEvidenceResponse { lines };
            }
        })))
    }
}
