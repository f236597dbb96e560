//! Moving a stopped manager's own log into an empty database, in one transaction.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use caseledger_shared::{
    core::{HOME, Service},
    serve::{SharedLog, copy_log},
    store::{Folder, Holding, Store},
};

use super::Postgres;
use crate::core::epoch_retirement;

pub enum Moved {
    Now,
    Before,
}

impl Postgres {
    /// `store` is the folder's log, verified. What the database then holds is read back into `scratch`, and compared.
    pub async fn move_in(
        &mut self,
        folder: &Folder,
        store: &mut Store,
        scratch: &Path,
        on_moved: impl Fn(u64),
    ) -> Result<Moved> {
        let is_managers = Service::of_log(store)? == Some(Service::Manager);
        ensure!(is_managers, "this is not a manager's data folder");
        let home = self.connect(Default::default(), true).await?.home;
        self.begin_turn().await?;
        let is_empty = self.after(None).await?.is_some_and(|(batches, _)| batches.is_empty());
        // A backup stays a backup: a manager that starts from it must be in recovery.
        let new_home = if store.get::<String>(HOME)? == Some(folder.home()?) { &home[..] } else { "" };
        // The batches get new places, so the replicas' head tokens would pass for proof of a loss.
        let mut facts = Vec::from_iter(epoch_retirement(store)?);
        facts.push((HOME.into(), new_home.into()));
        match folder.holding()? {
            Holding::Moved(to) if to != home => bail!("this folder has been moved to another database"),
            Holding::Moved(_) if !is_empty => {
                let last = store.repack(&facts)?.last().transpose()?.map(|batch| batch.seal());
                ensure!(
                    self.after(last).await?.is_some(),
                    "the database holds another ledger; empty its table, and move again"
                );
                return Ok(Moved::Before);
            }
            Holding::Copy | Holding::Nothing => bail!("this folder holds no ledger of its own"),
            _ => ensure!(is_empty, "the database holds a ledger already, and nothing of it is overwritten"),
        }

        self.execute("BEGIN").await?;
        let mut last = None;
        for batch in store.repack(&facts)? {
            let batch = batch?;
            self.append(last.replace(batch.seal()), &batch).await?;
            on_moved(batch.bytes().len() as u64);
        }
        let (mut copy, cases) = (Folder::lock(scratch)?.shelf(true)?.open_store()?, store.case_ids()?);
        ensure!(
            copy_log(self, &mut copy).await? && copy.last_seal() == last && copy.case_ids()? == cases,
            "the database gives back another log"
        );
        for case in cases {
            let tail = |store: &mut Store| store.case(case).map(|case| case.map(|case| case.tail));
            ensure!(tail(&mut copy)? == tail(store)?, "the database gives back another tail of {case}");
        }
        // The folder goes out of use first. If the commit then fails, the move can be run again.
        folder.mark_moved(&home)?;
        self.execute("COMMIT").await.map(|()| Moved::Now)
    }
}
