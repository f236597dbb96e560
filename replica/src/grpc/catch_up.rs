//! A replica's catch-up after a start: it asks the manager how far each of its cases has got, and waits to hold that.

use std::time::Duration;

use caseledger_client::dial::redial_waits;
use caseledger_ledger::{Core, schema::Key};
use caseledger_proto::{
    self as pb,
    convert::{optional_position, required},
    ledger_client::LedgerClient,
};
use caseledger_shared::{
    chain::{CaseId, Position},
    refusal::Result,
};
use tokio::time::{sleep, timeout};

use super::Service;
use crate::core::Condition;

const PAGE_SIZE: u32 = 1000;
/// A case that has not moved for this long may never get there, as after the manager's restore. So it is asked anew.
const STALLED_AFTER: Duration = Duration::from_secs(2);

impl Service {
    /// Ends the node's catching up. One that has caught up before does not wait for a manager that is away.
    pub async fn catch_up(&self) {
        let has_marker = self.node.peek(|replica, _| replica.ledger().store.get::<bool>(Key::CatchingUp));
        let has_caught_up_before = matches!(has_marker, Ok(None | Some(false)));
        let mut page_token = Some(String::new());
        let mut waits = redial_waits();
        while let Some(token) = &mut page_token {
            match self.await_page(token).await {
                Ok(Some(next)) => page_token = Some(next).filter(|next| !next.is_empty()),
                Ok(None) => {}
                Err(_) if has_caught_up_before => break,
                Err(refusal) => {
                    tracing::debug!("cannot catch up yet: {refusal}");
                    sleep(waits.next().unwrap_or_default()).await;
                }
            }
        }
        if !has_caught_up_before {
            // The committer logs a failed disk. The next start then only waits for the manager again.
            _ = self
                .node
                .commit(|replica, _| {
                    replica.ledger_mut().store.put(Key::CatchingUp, &false);
                    Ok(())
                })
                .await;
        }
        self.node.set_catching_up(false);
    }

    /// Waits to hold one page of the manager's list. Returns the next page's token, or none if a case has stalled.
    async fn await_page(&self, token: &str) -> Result<Option<String>> {
        let request = pb::ListCasesRequest { page_size: PAGE_SIZE, page_token: token.into(), ..Default::default() };
        let list = |mut manager: LedgerClient<_>| {
            let request = request.clone();
            async move { manager.list_cases(request).await }
        };
        let page = self.pass_on(list).await?;
        for case in page.cases {
            let id = required(case.seed, "seed")?.case_id.parse()?;
            let tail = required(optional_position(case.ledger_position)?, "ledger_position")?;
            let mut watch = self.node.watch(id);
            while !self.has_done_its_best(id, tail).await? {
                if timeout(STALLED_AFTER, watch.moved()).await.is_err() {
                    return Ok(None);
                }
            }
        }
        Ok(Some(page.next_page_token))
    }

    /// Whether the case reaches `tail` here, or cannot without an operator. One such case must not hold up the others.
    async fn has_done_its_best(&self, case: CaseId, tail: Position) -> Result<bool> {
        let status = self.node.read(|replica, _| replica.role().case_status(case)).await?;
        let is_blocked = matches!(
            status.condition,
            Condition::Stuck(_) | Condition::Split | Condition::Forked(_) | Condition::Disputed(_)
        );
        Ok(is_blocked || status.tail.is_some_and(|own| own.index >= tail.index))
    }
}
