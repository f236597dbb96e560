//! The client: its calls, and repeating them through an outage.

use caseledger_proto::convert::case_id;
use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use caseledger_proto::{
    self as pb, MESSAGE_BYTES_MAX,
    case_manager_client::CaseManagerClient,
    convert::{optional_position, refusal_of, to_status},
    ledger_client::LedgerClient,
    replica_client::ReplicaClient,
    submit_request::Body,
    trust_client::TrustClient,
};
use caseledger_shared::{
    case::Draft,
    chain::{ActorId, Position},
    refusal::{Reason, Result},
};
use parking_lot::Mutex;
use tokio::time::sleep;
use tonic::{Code, Status};

use crate::{
    connection::{Config, Connection},
    dial::{Authorized, redial_waits},
    system::{now, random_uuid},
};

/// How long a call is repeated while the node, or its manager, is away.
const RETRY_FOR: Duration = Duration::from_secs(10);

/// Whether the same call may succeed a little later.
pub fn is_passing(status: &Status) -> bool {
    refusal_of(status).map_or(
        matches!(status.code(), Code::Unavailable | Code::Unknown | Code::Cancelled | Code::Internal),
        |refusal| {
            matches!(status.code(), Code::Unavailable | Code::ResourceExhausted)
                || refusal.reason == Reason::TokenExpired
        },
    )
}

fn is_catching_up(status: &Status) -> bool {
    refusal_of(status).is_some_and(|refusal| refusal.reason == Reason::CatchingUp)
}

/// Every page of a list, as one message. Merging protobuf messages joins their lists.
pub async fn all_pages<T: prost::Message + Default, E: From<prost::DecodeError>>(
    fetch: impl AsyncFn(String) -> Result<T, E>,
    token: fn(&mut T) -> &mut String,
) -> Result<T, E> {
    let mut all = fetch(String::new()).await?;
    while !token(&mut all).is_empty() {
        let page = fetch(std::mem::take(token(&mut all))).await?;
        all.merge(&page.encode_to_vec()[..])?;
    }
    Ok(all)
}

/// A case to act in.
#[derive(Clone, Debug)]
pub struct Target {
    pub id: String,
    /// The last entry that you have seen, which stamps your act. An invitee has seen none.
    pub seen: Option<Position>,
}

impl Target {
    /// The case, seen as far as this state of it.
    pub fn of(case: &pb::Case) -> Result<Self, Status> {
        let seen = optional_position(case.ledger_position.clone()).map_err(to_status)?;
        Ok(Self { id: case_id(case).into(), seen })
    }
}

/// Clones share one connection, and one stream of acts.
#[derive(Clone)]
pub struct Client(Arc<Shared>);

struct Shared {
    connection: Mutex<Arc<Connection>>,
    /// It is locked during a reconnect, so that calls which fail together reconnect once.
    config: tokio::sync::Mutex<Config>,
}

impl Client {
    pub async fn connect(config: Config) -> anyhow::Result<Self> {
        let connection = Mutex::new(Arc::new(Connection::open(&config).await?));
        Ok(Self(Arc::new(Shared { connection, config: config.into() })))
    }

    pub(crate) fn connection(&self) -> Arc<Connection> {
        self.0.connection.lock().clone()
    }

    /// Moves on from a connection that has failed, to the next server if there are several.
    pub(crate) async fn replace(&self, failed: &Arc<Connection>) {
        let mut config = self.0.config.lock().await;
        if Arc::ptr_eq(failed, &self.connection()) {
            config.servers.rotate_left(1);
            // If no server answers, the next call fails as this one has, and says why.
            if let Ok(connection) = Connection::open(&config).await {
                *self.0.connection.lock() = Arc::new(connection);
            }
        }
    }

    pub fn actor(&self) -> ActorId {
        self.connection().identity.actor().clone()
    }

    /// Of the node that calls go to now.
    pub fn url(&self) -> String {
        self.connection().url.clone()
    }

    pub fn ledger(&self) -> LedgerClient<Authorized> {
        LedgerClient::new(self.connection().channel.clone()).max_decoding_message_size(MESSAGE_BYTES_MAX)
    }

    pub fn manager(&self) -> CaseManagerClient<Authorized> {
        CaseManagerClient::new(self.connection().channel.clone())
    }

    pub fn replica(&self) -> ReplicaClient<Authorized> {
        ReplicaClient::new(self.connection().channel.clone())
    }

    pub fn trust(&self) -> TrustClient<Authorized> {
        TrustClient::new(self.connection().channel.clone()).max_decoding_message_size(MESSAGE_BYTES_MAX)
    }

    /// Makes a call that is safe to repeat, again and again for 10 seconds while its failure [may pass](is_passing).
    pub async fn retrying<T, F: Future<Output = Result<T, Status>>>(&self, call: impl Fn() -> F) -> Result<T, Status> {
        self.retrying_while(is_passing, call).await
    }

    async fn retrying_while<T, F: Future<Output = Result<T, Status>>>(
        &self,
        may_pass: fn(&Status) -> bool,
        call: impl Fn() -> F,
    ) -> Result<T, Status> {
        let began = Instant::now();
        let mut waits = redial_waits();
        loop {
            let used = self.connection();
            match call().await {
                Err(status) if may_pass(&status) && began.elapsed() < RETRY_FOR => {
                    sleep(waits.next().unwrap_or_default()).await;
                    self.replace(&used).await;
                }
                answer => return answer,
            }
        }
    }

    /// A request with no `id` is given one, so that it makes one case however often it is sent.
    pub async fn create_case(&self, mut request: pb::CreateCaseRequest) -> Result<pb::Case, Status> {
        if request.id.is_empty() {
            request.id = random_uuid().urn().to_string();
        }
        let request = &request;
        let created = self.retrying(|| async move { self.ledger().create_case(request.clone()).await }).await?;
        Ok(created.into_inner().case.unwrap_or_default())
    }

    /// All that the node shows of the case. With `current`, a replica first catches up with its manager.
    pub async fn get_case(&self, case_id: &str, current: bool) -> Result<pb::Case, Status> {
        let request = || pb::GetCaseRequest { case_id: case_id.into(), min_position: None, current };
        let get = || async move { self.ledger().get_case(request()).await };
        Ok(self.retrying_while(is_catching_up, get).await?.into_inner().case.unwrap_or_default())
    }

    /// One page of your cases. Like [`Client::get_case`], it waits for a replica that is catching up, or asks the next.
    pub async fn list_cases(&self, request: pb::ListCasesRequest) -> Result<pb::ListCasesResponse, Status> {
        let request = &request;
        let list = || async move { self.ledger().list_cases(request.clone()).await };
        Ok(self.retrying_while(is_catching_up, list).await?.into_inner())
    }

    /// Completes, stamps and signs an activity, which is JSON. Its id then makes it safe to send any number of times.
    pub fn prepare(&self, case: &Target, activity: &str) -> Result<pb::SubmitRequest, Status> {
        let identity = &self.connection().identity;
        let id = case.id.parse().map_err(to_status)?;
        let mut draft = Draft::parse(id, activity, identity.actor(), now().wall, random_uuid).map_err(to_status)?;
        if let Some(seen) = case.seen
            && draft.takes_stamp()
        {
            draft.stamp(seen).map_err(to_status)?;
        }
        draft.sign(identity.key());
        let body = Some(Body::ActivityJson(draft.activity.into_string()));
        Ok(pb::SubmitRequest { case_id: case.id.clone(), body, exact: true })
    }

    /// Returns once a [prepared](Client::prepare) act is durable. If it fails in a way that [may pass](is_passing), the
    /// outcome is unknown: send the same act again later.
    pub async fn send(&self, act: &pb::SubmitRequest) -> Result<pb::SubmitResponse, Status> {
        self.retrying(|| async move { self.connection().batcher.submit(act.clone()).await }).await
    }

    /// [`Client::prepare`] and [`Client::send`] in one.
    pub async fn submit(&self, case: &Target, activity: &str) -> Result<pb::SubmitResponse, Status> {
        self.send(&self.prepare(case, activity)?).await
    }
}
