//! A command's connection to a node: finding the case that a person has named, and saying what an act did.

use std::{ops::Deref, time::Duration};

use anyhow::{Result, bail, ensure};
use caseledger_client::{Client, Target, all_pages, is_passing, system::random_uuid};
use caseledger_proto::{self as pb, convert::case_id};
use caseledger_shared::{
    chain::{ActorId, CaseId, as_people_read},
    refusal,
    refusal::{plain, quote},
};
use tokio::time::timeout;
use tonic::{Code, Status};

use crate::{
    context::ServerArgs,
    output::{json, say, short_id},
};

/// How alike two names are, from 0 to 1, if one is worth suggesting for the other.
const NEAR: f64 = 0.75;

/// Says what a call needs if the node is of the other kind.
pub fn only_at(kind: &'static str) -> impl Fn(Status) -> anyhow::Error {
    move |status| match status.code() {
        Code::Unimplemented => {
            anyhow::anyhow!("only a {kind} answers this; name one with --context, or with --server and --audience")
        }
        _ => status.into(),
    }
}

/// Awaits a call that is repeated while its node is away, and tells a person why it takes so long.
async fn slowly<T>(call: impl Future<Output = T>) -> T {
    let mut call = std::pin::pin!(call);
    if let Ok(answer) = timeout(Duration::from_secs(1), &mut call).await {
        return answer;
    }
    if std::io::IsTerminal::is_terminal(&std::io::stderr()) {
        eprintln!("The node has not taken this yet. Still trying.");
    }
    call.await
}

/// Passes on the node's warnings about the case, and returns it as a target.
fn opened(case: &pb::Case) -> Result<Target, Status> {
    case.warnings.iter().for_each(|warning| eprintln!("Warning: {}", plain(warning)));
    Target::of(case)
}

pub struct Session {
    client: Client,
    pub actor: ActorId,
    pub wants_json: bool,
}

impl Deref for Session {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Session {
    pub async fn connect(args: &ServerArgs) -> Result<Self> {
        let config = args.resolve()?.config();
        ensure!(
            !config.identity.as_os_str().is_empty(),
            "give --identity, or set up a context with `caseledger context add` or `caseledger dev`"
        );
        let client = Client::connect(config).await?;
        Ok(Self { actor: client.actor(), client, wants_json: args.json })
    }

    /// The cases that have this id, start of an id, or name.
    pub async fn cases_named(&self, name: &str) -> Result<Vec<pb::Case>> {
        ensure!(!name.trim().is_empty(), "the case's name is empty");
        // A replica that cannot list its cases yet still serves one that it holds.
        if let Ok(id) = name.parse::<CaseId>() {
            match self.get_case(&id.to_string(), false).await {
                Err(status) if status.code() == Code::NotFound => {}
                case => return Ok(vec![case?]),
            }
        }
        let request = pb::ListCasesRequest { query: name.into(), ..Default::default() };
        Ok(self.list_cases(request).await?.cases)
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
        let (cases, typed) = (self.list_cases(request).await.ok()?.cases, as_people_read(name));
        let nearness = |name: &str| {
            let name = as_people_read(name);
            strsim::normalized_damerau_levenshtein(&typed, &name).max(if name.contains(&typed) { NEAR } else { 0.0 })
        };
        let near = cases.into_iter().map(|case| (nearness(&case.name), case.name)).filter(|(near, _)| *near >= NEAR);
        near.max_by(|one, other| one.0.total_cmp(&other.0)).map(|(_, name)| name)
    }

    /// Of this case, or with no id of all.
    pub async fn replica_status(&self, case_id: &str, troubled_only: bool) -> Result<pb::GetStatusResponse> {
        let request = |page_token| pb::GetStatusRequest { case_id: case_id.into(), troubled_only, page_token };
        let fetch = async |token| anyhow::Ok(self.replica().get_status(request(token)).await?.into_inner());
        all_pages(fetch, |page| &mut page.next_page_token).await
    }

    /// Like [`Session::case`], for a case that the caller may not be able to see yet.
    pub async fn target(&self, case_id: &str) -> Result<Target> {
        match self.get_case(case_id, false).await {
            Err(status) if status.code() == Code::NotFound => Ok(Target { id: case_id.into(), seen: None }),
            case => Ok(opened(&case?)?),
        }
    }

    /// Submits the activity, and says what was `done`.
    pub async fn act(&self, case: &Target, activity: &impl ToString, done: &str) -> Result<()> {
        let receipt = slowly(self.submit(case, &activity.to_string())).await?;
        if self.wants_json {
            return json(&receipt);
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
    pub async fn open(&self) -> Result<(Session, pb::Case, Target)> {
        let client = Session::connect(&self.server).await?;
        let case = client.case(&self.case).await?;
        let target = opened(&case)?;
        Ok((client, case, target))
    }

    /// With the details that a list of cases leaves out.
    pub async fn open_whole(&self) -> Result<(Session, pb::Case, Target)> {
        let client = Session::connect(&self.server).await?;
        let case = client.get_case(case_id(&client.case(&self.case).await?), false).await?;
        let target = opened(&case)?;
        Ok((client, case, target))
    }

    /// As the manager has it now, for a command that decides or asks by the case's state.
    pub async fn open_current(&self) -> Result<(Session, pb::Case, Target)> {
        let client = Session::connect(&self.server).await?;
        let found = client.case(&self.case).await?;
        let case = slowly(client.retrying(|| client.get_case(case_id(&found), true))).await?;
        let target = opened(&case)?;
        Ok((client, case, target))
    }
}
