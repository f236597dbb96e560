//! The `Trust` service.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use caseledger_client::system::now;
use caseledger_ledger::{Core, End, RateLimiter};
use caseledger_proto::{self as pb, MESSAGE_BYTES_MAX, convert::validation_to_wire, node::trust_server::TrustServer};
use caseledger_shared::{
    case::quorum,
    chain::{ActorId, CaseId},
    identity::{Manifest, UncheckedManifest},
    refusal::Result,
    require,
};
use parking_lot::Mutex;
use prost::Message;
use quick_cache::unsync::Cache;
use tonic::{Request, Status, Streaming};

use super::{Credit, duplex};
use crate::{
    api::{Gossiper, page_of},
    call_error::{Answer, respond, status_of},
    middleware::caller,
    runtime::Node,
    transport::{ResponseStream, incoming, memory_of, respond_with_pages, respond_with_stream},
};

/// What one address may submit. A site's replicas may all dial at once.
const SUBMISSION_BURST: u32 = 200;
const SUBMISSION_INTERVAL: Duration = Duration::from_millis(50);

pub struct TrustService<C> {
    node: Arc<Node<C>>,
    submitters: Mutex<Cache<Submitter, RateLimiter>>,
}

impl<C: Core> TrustService<C> {
    pub fn server(node: Arc<Node<C>>) -> TrustServer<Self> {
        TrustServer::new(Self { node, submitters: Mutex::new(Cache::new(4096)) })
            .max_decoding_message_size(MESSAGE_BYTES_MAX)
    }

    fn check_rate(&self, submitter: Submitter) -> Result<()> {
        let mut submitters = self.submitters.lock();
        let mut limiter =
            submitters.get(&submitter).copied().unwrap_or(RateLimiter::new(SUBMISSION_BURST, SUBMISSION_INTERVAL));
        require!(limiter.take(now().uptime), RateLimited, "too many manifests from this address; wait, then try again");
        submitters.insert(submitter, limiter);
        Ok(())
    }
}

/// An address, and the actor if the call has a token.
type Submitter = (Option<IpAddr>, Option<ActorId>);

#[tonic::async_trait]
impl<C: Core> pb::node::trust_server::Trust for TrustService<C> {
    type GossipStream = ResponseStream<pb::GossipBatch>;
    type ReadEvidenceStream = ResponseStream<pb::ReadEvidenceResponse>;

    async fn gossip(&self, request: Request<Streaming<pb::GossipBatch>>) -> Answer<Self::GossipStream> {
        let grant = caller(&request).and_then(|grant| grant.check_may_write().map(|()| grant)).map_err(status_of)?;
        let node = self.node.clone();
        let peer = node.peek(|core, _| core.ledger().keys.keyring().of_actor(&grant.actor).cloned());
        let peer = peer.ok_or_else(|| Status::internal("no manifest"))?;
        let end = pb::version::takes_summaries(request.metadata()).then_some(End::Listener);
        let (gossiper, mut batches) = (Gossiper::open(node, &peer, end), incoming(&request));
        let (credit, news) = (Credit::of(request.metadata()), gossiper.clone().batches());
        let own_credit = credit.clone();
        let sending = async_stream::try_stream! {
            if own_credit.greets() {
                yield pb::GossipBatch::default();
            }
            for await batch in news {
                let batch = batch?;
                own_credit.note_sent(batch.encoded_len());
                yield batch;
                own_credit.regained().await;
            }
        };
        let receiving = async move {
            while let Some((batch, _room)) = batches.next::<pb::GossipBatch>().await? {
                credit.note_taken(batch.taken);
                gossiper.receive(batch).await?;
            }
            Ok(())
        };
        let mut response = respond_with_stream(duplex(receiving, sending))?;
        pb::version::state_version(response.metadata_mut());
        Ok(response)
    }

    async fn submit_manifest(&self, request: Request<pb::SubmitManifestRequest>) -> Answer<pb::SubmitManifestResponse> {
        respond(async {
            self.check_rate((
                request.extensions().get().map(SocketAddr::ip),
                caller(&request).ok().map(|grant| grant.actor),
            ))?;
            let manifest = UncheckedManifest::parse(&request.get_ref().manifest_json)?.verify()?;
            let answer = self.node.commit(|core, now| {
                core.accept_published(&manifest, now)?;
                let keys = &core.ledger().keys;
                // Whom a replica knows shows who shares its cases.
                if !keys.disclosure().names_any_actor {
                    return Ok(pb::SubmitManifestResponse::default());
                }
                Ok(pb::SubmitManifestResponse {
                    newer_manifest_json: keys
                        .correction_of(&manifest)
                        .as_ref()
                        .map(Manifest::to_json)
                        .unwrap_or_default(),
                    in_force: Some(keys.keyring().of_master(&manifest.master_key) == Some(&manifest)),
                })
            });
            Ok(answer.await?)
        })
        .await
    }

    async fn list_manifests(&self, request: Request<pb::ListManifestsRequest>) -> Answer<pb::ListManifestsResponse> {
        respond(async {
            let (actor, after) = (caller(&request)?.actor, request.into_inner().page_token);
            let mut manifests = self
                .node
                .read(|core, _| {
                    let keys = &core.ledger().keys;
                    let is_shown = |manifest: &&Manifest| {
                        actor == *keys.actor() || manifest.actor == actor || manifest.actor == *keys.actor()
                    };
                    let shown = keys.keyring().retained().filter(is_shown);
                    Ok(shown
                        .map(|manifest| (manifest.clone(), keys.keyring().is_listed(&manifest.master_key)))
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
            Ok(pb::ListManifestsResponse { manifests, next_page_token })
        })
        .await
    }

    async fn get_validations(&self, request: Request<pb::GetValidationsRequest>) -> Answer<pb::GetValidationsResponse> {
        respond(async {
            let (actor, id) = (caller(&request)?.actor, request.get_ref().case_id.parse::<CaseId>()?);
            let response = self
                .node
                .read(|core, _| {
                    let mut view = core.view(id, &actor)?;
                    let validators = view.validator_count()?;
                    let signed = view.signed()?;
                    Ok(pb::GetValidationsResponse {
                        validations: view
                            .validations()?
                            .iter()
                            .map(|(validation, manifest)| validation_to_wire(validation, manifest.as_deref()))
                            .collect(),
                        manager_signed_position: signed.by_manager.map(Into::into),
                        validated_position: signed.by_quorum.map(Into::into),
                        validators: validators as u32,
                        quorum: quorum(validators) as u32,
                        has_fork_evidence: view.has_fork_evidence()?,
                    })
                })
                .await?;
            self.node.raise_high_water().await?;
            Ok(response)
        })
        .await
    }

    async fn read_evidence(&self, request: Request<pb::ReadEvidenceRequest>) -> Answer<Self::ReadEvidenceStream> {
        let node = self.node.clone();
        respond_with_pages(async_stream::try_stream! {
            let memory = memory_of(&request);
            let actor = caller(&request)?.actor;
            let case = request.get_ref().case_id.parse::<CaseId>()?;
            let mut after = String::new();
            while let Some((token, lines)) = node.read(|core, _| core.view(case, &actor)?.evidence(&after)).await? {
                after = token;
                let room = memory.room_to_send(lines.iter().map(String::len).sum()).await;
                yield (pb::ReadEvidenceResponse { lines }, room);
            }
        })
    }
}
