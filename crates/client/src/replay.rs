//! Reading a case's entries, through outages and from one node to the next.

use std::{sync::Arc, time::Duration};

use caseledger_proto::{self as pb, convert::to_status};
use caseledger_shared::{chain::Entry, refusal::Result, timing::REDIAL};
use tokio::time::sleep;
use tonic::{Status, Streaming};

use crate::{
    client::{Client, is_passing},
    connection::Connection,
};

/// Each entry once and in order, with its hash checked.
pub struct Replay {
    client: Client,
    /// Its `after` is the last entry that was returned, so a node on another history refuses to go on from it.
    request: pb::ReplayRequest,
    stream: Option<(Arc<Connection>, Streaming<pb::ReplayResponse>)>,
    /// The connection whose failure was last reported, and the wait before another is tried.
    failed: Option<Arc<Connection>>,
    wait: Duration,
}

pub enum Event {
    /// It is empty if a stream has opened, and there is nothing new yet.
    Entries(Vec<Entry>),
    /// The node has gone, or does not serve the case for now. The next call tries again.
    Interrupted(Status),
}

impl Client {
    /// The entries after the index `after`, or with none from entry 0. With `follow`, it waits for new ones for ever.
    pub fn replay(&self, case_id: &str, after: Option<i32>, follow: bool) -> Replay {
        let after = after.map(|index| pb::LedgerPosition { log_index: Some(index), entry_hash: String::new() });
        let request = pb::ReplayRequest { case_id: case_id.into(), after, follow, exact: true, limit: 0 };
        Replay { client: self.clone(), request, stream: None, failed: None, wait: Duration::ZERO }
    }
}

impl Replay {
    /// None at the end of a replay that does not follow. An error is one that trying again would not cure.
    pub async fn next(&mut self) -> Result<Option<Event>, Status> {
        if let Some(failed) = self.failed.take() {
            self.wait = REDIAL.after(self.wait);
            sleep(self.wait).await;
            self.client.replace(&failed).await;
        }
        let used = self.stream.as_ref().map_or_else(|| self.client.connection(), |(connection, _)| connection.clone());
        match self.next_page(&used).await {
            Err(status) if is_passing(&status) => {
                self.stream = None;
                self.failed = Some(used);
                Ok(Some(Event::Interrupted(status)))
            }
            page => Ok(page?.map(Event::Entries)),
        }
    }

    async fn next_page(&mut self, connection: &Arc<Connection>) -> Result<Option<Vec<Entry>>, Status> {
        let (_, stream) = match &mut self.stream {
            Some(open) => open,
            closed => closed
                .insert((connection.clone(), self.client.ledger().replay(self.request.clone()).await?.into_inner())),
        };
        let Some(page) = stream.message().await? else { return Ok(None) };
        let entries: Vec<_> =
            page.entries.into_iter().map(Entry::try_from).collect::<Result<_, _>>().map_err(to_status)?;
        if let Some(last) = entries.last() {
            self.request.after = Some(last.position().into());
        }
        self.wait = Duration::ZERO;
        Ok(Some(entries))
    }
}
