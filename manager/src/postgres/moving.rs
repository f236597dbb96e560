//! Moving a stopped manager's own log into an empty database, in one transaction.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use caseledger_ledger::{CaseStore, Core, schema::Key, service_of};
use caseledger_node::{SharedLog, copy_log};
use caseledger_store::{Folder, FolderMode};

use super::Postgres;
use crate::core::{Manager, epoch_retirement};

pub enum Moved {
    Now,
    Before,
}

impl Postgres {
    /// `store` is the folder's log, verified. What the database then holds is read back into `scratch`, and compared.
    pub async fn move_in(
        &mut self,
        folder: &Folder,
        store: &mut CaseStore,
        scratch: &Path,
        on_moved: impl Fn(u64),
    ) -> Result<Moved> {
        let is_managers = service_of(store)?.as_deref() == Some(Manager::SERVICE);
        ensure!(is_managers, "this is not a manager's data folder");
        let home = self.connect(Default::default(), true).await?.home;
        self.acquire_lease().await?;
        let is_empty = self.after(None).await?.is_some_and(|(batches, _)| batches.is_empty());
        // A backup stays a backup: a manager that starts from it must be in recovery.
        let new_home = if store.get::<String>(Key::Home)? == Some(folder.home()?) { &home[..] } else { "" };
        // The batches get new places, so the replicas' head tokens would pass for proof of a loss.
        let mut metadata = Vec::from_iter(epoch_retirement(store)?);
        metadata.push((Key::Home, new_home.into()));
        match folder.mode()? {
            FolderMode::Moved(to) if to != home => bail!("this folder has been moved to another database"),
            FolderMode::Moved(_) if !is_empty => {
                let last = store.repack(&metadata)?.last().transpose()?.map(|batch| batch.header());
                ensure!(
                    self.after(last).await?.is_some(),
                    "the database holds another ledger; empty its table, and move again"
                );
                return Ok(Moved::Before);
            }
            FolderMode::Copy | FolderMode::Nothing => bail!("this folder holds no ledger of its own"),
            _ => ensure!(is_empty, "the database holds a ledger already, and nothing of it is overwritten"),
        }

        self.execute("BEGIN").await?;
        let mut last = None;
        for batch in store.repack(&metadata)? {
            let batch = batch?;
            self.append(last.replace(batch.header()), &batch).await?;
            on_moved(batch.bytes().len() as u64);
        }
        let (mut copy, cases) =
            (CaseStore::open_in(&Folder::lock(scratch)?.storage(true, CaseStore::index_fits)?)?, store.case_ids()?);
        ensure!(
            copy_log(self, &mut copy).await? && copy.last_batch() == last && copy.case_ids()? == cases,
            "the database gives back another log"
        );
        for case in cases {
            let tail = |store: &mut CaseStore| store.case(case).map(|case| case.map(|case| case.tail));
            ensure!(tail(&mut copy)? == tail(store)?, "the database gives back another tail of {case}");
        }
        // The folder goes out of use first. If the commit then fails, the move can be run again.
        folder.mark_moved(&home)?;
        self.execute("COMMIT").await.map(|()| Moved::Now)
    }
}
