//! All that a node serves: its role's own services, those of both roles, and the pages.

use std::sync::Arc;

use anyhow::Result;
use tonic::service::Routes;
use tonic_health::{
    pb::health_server::HealthServer,
    server::{HealthReporter, HealthService},
};

use crate::{
    api::Backend,
    certificate::Certificate,
    grpc::{LedgerService, TrustService},
    middleware::{Authenticator, Middleware, Quotas, not_served},
    transport::SMALL_BYTES,
    web::{self, Site, UsedCodes},
};

/// `services` names all of caseledger's own, for reflection.
pub(super) fn with_common_routes<B: Backend>(
    own: Routes,
    backend: Arc<B>,
    services: &[&str],
    health: HealthReporter,
    certificate: Option<Arc<Certificate>>,
) -> Result<Middleware<B::Core>> {
    let node = backend.node().clone();
    let (authenticator, quotas) = (Arc::new(Authenticator::new(node.clone())), Quotas::new());
    let health = HealthServer::new(HealthService::from_health_reporter(health));
    let grpc = own
        .add_service(LedgerService::server(backend.clone()))
        .add_service(TrustService::server(node.clone()))
        .add_service(health.max_decoding_message_size(SMALL_BYTES))
        .add_service(reflection(services).build_v1()?.max_decoding_message_size(SMALL_BYTES))
        .add_service(reflection(services).build_v1alpha()?.max_decoding_message_size(SMALL_BYTES));
    let site = Site {
        backend,
        authenticator: authenticator.clone(),
        used_codes: UsedCodes::new(node.time()),
        certificate,
        budget: quotas.budget.clone(),
    };
    let routes = grpc.into_axum_router().merge(web::routes(site));
    let routes = routes.fallback(async |headers: http::HeaderMap| not_served(&headers));
    Ok(Middleware { authenticator, quotas, routes: Routes::from(routes).prepare() })
}

fn reflection(services: &[&str]) -> tonic_reflection::server::Builder<'static> {
    let sets =
        [caseledger_proto::DESCRIPTORS, tonic_health::pb::FILE_DESCRIPTOR_SET, tonic_types::pb::FILE_DESCRIPTOR_SET];
    let builder = sets.into_iter().fold(tonic_reflection::server::Builder::configure(), |builder, set| {
        builder.register_encoded_file_descriptor_set(set)
    });
    services.iter().chain(&["grpc.health.v1.Health"]).fold(builder, |builder, name| builder.with_service_name(*name))
}
