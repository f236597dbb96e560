//! The command's connection to a node: finding a case, and stamping, signing and retrying an act.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use caseledger_proto::{
    self as pb, case_manager_client::CaseManagerClient, ledger_client::LedgerClient, replica_client::ReplicaClient,
    submit_request::Body, trust_client::TrustClient,
};
use caseledger_shared::{
    case::Draft,
    chain::{ActorId, CaseId, Position, as_people_read},
    refusal,
    refusal::{Reason, Refusal, plain, quote},
    serve::{
        MESSAGE_BYTES_MAX,
        dial::{Authorized, authorized, connect_proven, redial_waits},
        identity_files::read_identity,
        process::{now, random_uuid},
        wire::optional_position,
    },
    trust::{Identity, Manifest, Scope, TokenTerms},
};
use tonic::{Code, Response, Status, transport::Channel};

pub use crate::context::{Context, ServerArgs};
use crate::output::{json, say, short_id};

/// `log --follow` makes a new one when it ends.
const TOKEN_LIFETIME: Duration = Duration::from_secs(3600);
/// Your own node takes a moment to notice that you have rotated its key.
const ROTATION_WAIT: Duration = Duration::from_secs(3);
/// How long a write is retried while the node, or its manager, is away.
const RETRY_FOR: Duration = Duration::from_secs(10);
/// How alike two names are, from 0 to 1, if one is worth suggesting for the other.
const NEAR: f64 = 0.75;

/// The first of the context's servers that answers, with its URL and the manifest that it has proved.
pub async fn reach(context: &Context) -> Result<(Channel, String, Manifest)> {
    let mut failures = Vec::new();
    for url in &context.servers {
        match connect_proven(&context.dial().endpoint(url)?).await {
            Ok((channel, shown)) => return Ok((channel, url.clone(), shown)),
            Err(failure) => failures.push(format!("{failure:#}")),
        }
    }
    Err(Status::unavailable(failures.join("; ")).into())
}

/// Whether the same call may succeed a little later.
pub fn is_passing(status: &Status) -> bool {
    Refusal::of_status(status).map_or(
        matches!(status.code(), Code::Unavailable | Code::Unknown | Code::Cancelled | Code::Internal),
        |refusal| {
            matches!(status.code(), Code::Unavailable | Code::ResourceExhausted)
                || refusal.reason == Reason::TokenExpired
        },
    )
}

/// Every page of a list, as one message. Merging protobuf messages joins their lists.
pub async fn all_pages<T: prost::Message + Default>(
    fetch: impl AsyncFn(String) -> Result<T>,
    token: fn(&mut T) -> &mut String,
) -> Result<T> {
    let mut all = fetch(String::new()).await?;
    while !token(&mut all).is_empty() {
        let page = fetch(std::mem::take(token(&mut all))).await?;
        all.merge(&page.encode_to_vec()[..])?;
    }
    Ok(all)
}

/// A case to act in, and the last entry of it that the caller has seen.
pub struct Target {
    pub id: String,
    pub seen: Option<Position>,
}

/// Passes on the node's warnings about the case, and returns it as a target.
fn opened(case: &pb::Case) -> Result<Target, Refusal> {
    case.warnings.iter().for_each(|warning| eprintln!("Warning: {}", plain(warning)));
    Ok(Target { id: case_id(case).into(), seen: optional_position(case.ledger_position.clone())? })
}

pub fn case_id(case: &pb::Case) -> &str {
    case.seed.as_ref().map_or("", |seed| &seed.case_id)
}

#[derive(Clone)]
pub struct Client {
    context: Context,
    channel: Authorized,
    identity: Identity,
    pub url: String,
    pub wants_json: bool,
}

impl Client {
    pub async fn connect(args: &ServerArgs) -> Result<Self> {
        Ok(Self { wants_json: args.json, ..Self::connect_to(args.resolve()?).await? })
    }

    pub async fn connect_to(context: Context) -> Result<Self> {
        ensure!(
            !context.identity.as_os_str().is_empty(),
            "give --identity, or set up a context with `caseledger context add` or `caseledger dev`"
        );
        let identity = read_identity(&context.identity)?;
        let audience = context.audience.clone().unwrap_or_else(|| identity.actor().clone());
        let (own, began) = (identity.manifest(), Instant::now());
        let is_behind = |shown: &Manifest| shown.master_key == own.master_key && shown.sequence < own.sequence;
        let (channel, url, shown) = loop {
            match reach(&context).await? {
                (_, url, shown) if is_behind(&shown) => {
                    ensure!(began.elapsed() < ROTATION_WAIT, "{url} proves only a key that you have rotated away from")
                }
                reached => break reached,
            }
            tokio::time::sleep(ROTATION_WAIT / 20).await;
        };
        // A token is never made for an audience that a server claims: it could pass the token on.
        ensure!(
            shown.actor == audience,
            "{url} is a node of {}, not of {audience}; if that is the one you mean, say so with --audience",
            shown.actor
        );
        ensure!(
            audience != *identity.actor() || shown.master_key == identity.manifest().master_key,
            "{url} claims to be a node of {audience}, but cannot prove your master's key"
        );
        if identity.manifest().sequence > 1 {
            // The node may not have heard of the rotation. If this fails, the token's refusal will say so.
            _ = TrustClient::new(channel.clone())
                .submit_manifest(pb::SubmitManifestRequest { manifest_json: identity.manifest().to_json() })
                .await;
        }
        let token = identity.token(
            &TokenTerms { audience: &[audience], lifetime: TOKEN_LIFETIME, scope: Scope::Unlimited },
            now().wall,
        );
        Ok(Self { context, channel: authorized(channel, &token)?, identity, url, wants_json: false })
    }

    /// Connects afresh, to the next server if there are several.
    pub async fn reconnect(&mut self) -> Result<()> {
        self.context.servers.rotate_left(1);
        *self = Self { wants_json: self.wants_json, ..Self::connect_to(self.context.clone()).await? };
        Ok(())
    }

    pub fn actor(&self) -> &ActorId {
        self.identity.actor()
    }

    pub fn ledger(&self) -> LedgerClient<Authorized> {
        LedgerClient::new(self.channel.clone()).max_decoding_message_size(MESSAGE_BYTES_MAX)
    }

    pub fn manager(&self) -> CaseManagerClient<Authorized> {
        CaseManagerClient::new(self.channel.clone())
    }

    pub fn replica(&self) -> ReplicaClient<Authorized> {
        ReplicaClient::new(self.channel.clone())
    }

    pub fn trust(&self) -> TrustClient<Authorized> {
        TrustClient::new(self.channel.clone()).max_decoding_message_size(MESSAGE_BYTES_MAX)
    }

    /// Makes a call that is safe to repeat, again and again while the failure may pass.
    pub async fn retrying<T>(&mut self, call: impl AsyncFn(&Self) -> Result<Response<T>, Status>) -> Result<T> {
        let (began, mut waits, mut has_said) = (Instant::now(), redial_waits(), false);
        loop {
            match call(self).await {
                Err(status) if is_passing(&status) && began.elapsed() < RETRY_FOR => {
                    if !std::mem::replace(&mut has_said, true) && std::io::IsTerminal::is_terminal(&std::io::stderr()) {
                        eprintln!("Trying again: {}", plain(status.message()));
                    }
                    tokio::time::sleep(waits.next().unwrap_or_default()).await;
                    _ = self.reconnect().await;
                }
                answer => return Ok(answer?.into_inner()),
            }
        }
    }

    /// The cases that have this id, start of an id, or name.
    pub async fn cases_named(&self, name: &str) -> Result<Vec<pb::Case>> {
        ensure!(!name.trim().is_empty(), "the case's name is empty");
        let request = pb::ListCasesRequest { query: name.into(), ..Default::default() };
        Ok(self.ledger().list_cases(request).await?.into_inner().cases)
    }

    /// The one such case.
    pub async fn case(&self, name: &str) -> Result<pb::Case> {
        let mut cases = self.cases_named(name).await?;
        if cases.len() > 1 {
            let lines: String =
                cases.iter().map(|case| format!("\n  {}  {}", case_id(case), plain(&case.name))).collect();
            bail!("{} matches several cases; name one by its id:{lines}", quote(name));
        }
        if let Some(case) = cases.pop() {
            return Ok(case);
        }
        let hint = self.nearest_name(name).await.map(|near| format!("did you mean {}?", quote(&near)));
        Err(refusal!(
            CaseNotFound,
            "no case here has the name {}, or an id that starts so in {} or more characters; {}",
            quote(name),
            CaseId::START_MIN,
            hint.unwrap_or("see `caseledger case list`".into())
        )
        .into())
    }

    /// The name, among those of the newest cases, that `name` may be a misspelling or a part of.
    async fn nearest_name(&self, name: &str) -> Option<String> {
        let request = pb::ListCasesRequest { page_size: 1000, ..Default::default() };
        let (cases, typed) = (self.ledger().list_cases(request).await.ok()?.into_inner().cases, as_people_read(name));
        let nearness = |name: &str| {
            let name = as_people_read(name);
            strsim::normalized_damerau_levenshtein(&typed, &name).max(if name.contains(&typed) { NEAR } else { 0.0 })
        };
        let near = cases.into_iter().map(|case| (nearness(&case.name), case.name)).filter(|(near, _)| *near >= NEAR);
        near.max_by(|one, other| one.0.total_cmp(&other.0)).map(|(_, name)| name)
    }

    /// All that the node shows of the case. With `current`, a replica first catches up with its manager.
    pub async fn get_case(&self, case_id: &str, current: bool) -> Result<Response<pb::Case>, Status> {
        let request = pb::GetCaseRequest { case_id: case_id.into(), min_position: None, current };
        Ok(self.ledger().get_case(request).await?.map(|response| response.case.unwrap_or_default()))
    }

    /// Of this case, or with no id of all.
    pub async fn replica_status(&self, case_id: &str, troubled_only: bool) -> Result<pb::GetStatusResponse> {
        let request = |page_token| pb::GetStatusRequest { case_id: case_id.into(), troubled_only, page_token };
        let fetch = async |token| Ok(self.replica().get_status(request(token)).await?.into_inner());
        all_pages(fetch, |page| &mut page.next_page_token).await
    }

    /// Like [`Client::case`], for a case that the caller may not be able to see yet.
    pub async fn target(&self, case_id: &str) -> Result<Target> {
        match self.get_case(case_id, false).await {
            Err(status) if status.code() == Code::NotFound => Ok(Target { id: case_id.into(), seen: None }),
            case => Ok(opened(&case?.into_inner())?),
        }
    }

    /// Completes, stamps and signs the activity. Its id then makes it safe to send again.
    pub fn prepare(&self, case: &Target, activity: &str) -> Result<pb::SubmitRequest> {
        let mut draft = Draft::parse(case.id.parse()?, activity, self.actor(), now().wall, random_uuid)?;
        if let Some(seen) = case.seen.filter(|_| draft.takes_stamp()) {
            draft.stamp(seen)?;
        }
        draft.sign(self.identity.key());
        Ok(pb::SubmitRequest {
            case_id: case.id.clone(),
            body: Some(Body::ActivityJson(draft.activity.into_string())),
            exact: true,
        })
    }

    /// Submits the activity, and says what was `done`.
    pub async fn act(&mut self, case: &Target, activity: &impl ToString, done: &str) -> Result<()> {
        let request = self.prepare(case, &activity.to_string())?;
        let receipt = self.retrying(async |client| client.ledger().submit(request.clone()).await).await?;
        if self.wants_json {
            return json(&pb::SubmitResponse { missed: Vec::new(), ..receipt });
        }
        let entry =
            receipt.ledger_position.map_or(String::new(), |position| format!("entry {} of ", position.log_index()));
        Ok(say!("{} ({entry}{}).", plain(done), short_id(&case.id))?)
    }
}

/// For a write that would make a second entry if it were simply run again.
#[derive(clap::Args)]
pub struct Retry {
    /// The id that a failed run has printed. With it, the write is made at most once
    #[arg(long, value_name = "ID")]
    retry: Option<String>,
}

impl Retry {
    pub async fn with_id<T>(self, write: impl AsyncFnOnce(String) -> Result<T>) -> Result<T> {
        let id = self.retry.unwrap_or_else(|| random_uuid().urn().to_string());
        write(id.clone()).await.map_err(|error| match error.downcast_ref().is_some_and(is_passing) {
            true => error.context(format!("the outcome is unknown; run this again with --retry {id}")),
            false => error,
        })
    }
}

/// The arguments of every command about one case.
#[derive(clap::Args)]
pub struct CaseArgs {
    /// The case: its name, its id, or a unique start of its id
    pub case: String,
    #[command(flatten)]
    pub server: ServerArgs,
}

impl CaseArgs {
    pub async fn open(&self) -> Result<(Client, pb::Case, Target)> {
        let client = Client::connect(&self.server).await?;
        let case = client.case(&self.case).await?;
        let target = opened(&case)?;
        Ok((client, case, target))
    }

    /// With the details that a list of cases leaves out.
    pub async fn open_whole(&self) -> Result<(Client, pb::Case, Target)> {
        let client = Client::connect(&self.server).await?;
        let case = client.get_case(case_id(&client.case(&self.case).await?), false).await?.into_inner();
        let target = opened(&case)?;
        Ok((client, case, target))
    }

    /// As the manager has it now, for a command that decides or asks by the case's state.
    pub async fn open_current(&self) -> Result<(Client, pb::Case, Target)> {
        let mut client = Client::connect(&self.server).await?;
        let found = client.case(&self.case).await?;
        let case = client.retrying(async |client| client.get_case(case_id(&found), true).await).await?;
        let target = opened(&case)?;
        Ok((client, case, target))
    }
}
