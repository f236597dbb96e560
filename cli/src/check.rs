//! `caseledger check`.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Result, ensure};
use caseledger_ledger::{CaseStore, Tuning};
use caseledger_shared::refusal::{Reason, Refusal};
use caseledger_store::{FjallIndex, Folder};
use caseledger_views::words::counted;

use crate::output::{progress, say};

/// Verify a stopped node's data folder: every checksum, hash and link, and each case's rules. It changes no data
#[derive(clap::Args)]
#[command(after_help = "Example:\n  caseledger check --data /var/lib/caseledger")]
pub struct Args {
    /// The node's data folder
    #[arg(long, env = "CASELEDGER_DATA", value_name = "DIR")]
    data: PathBuf,
}

pub fn run(Args { data }: Args) -> Result<()> {
    verified(&data, tempfile::tempdir()?.path()).map(drop)
}

/// Returns the folder and its log, if all of it verifies. The index is built in `scratch`. The verdict does
/// not depend on whether anyone reads the report.
pub fn verified(data: &Path, scratch: &Path) -> Result<(Folder, CaseStore)> {
    ensure!(data.join("log").is_dir(), "{} is not a node's data folder: it has no log/", data.display());
    let folder = Folder::lock(data)?;
    let bar = progress(folder.log_bytes()?, "{bytes}/{total_bytes} read");
    let reading = bar.clone();
    let log = folder.read_only_log(move |bytes| reading.inc(bytes))?;
    let mut store = CaseStore::open(log, Arc::new(FjallIndex::open(scratch)?), Tuning::default())?;
    bar.finish_and_clear();
    let (findings, cases, mut faults) = (store.take_findings(), store.case_ids()?, 0);
    if !findings.torn.is_empty() {
        _ = say!("The last batch is torn. The node will set its {} bytes aside when it starts.", findings.torn.len());
    }
    for damage in findings.damage {
        let (from, to, is_known) = (damage.from, damage.to, store.has_dealt_with(&damage)?);
        faults += usize::from(!is_known);
        _ = say!(
            "The log is damaged from {from} to {to}{}.",
            if is_known { ", which the node has dealt with" } else { "" }
        );
    }
    let tails = cases
        .iter()
        .filter_map(|id| store.case(*id).transpose().map(|case| case.map(|case| (*id, case.tail))))
        .collect::<Result<Vec<_>, _>>()?;
    let total: u64 = tails.iter().map(|(_, tail)| (i64::from(tail.index) + 1).unsigned_abs()).sum();
    let bar = progress(total, "{pos}/{len} entries");
    for (id, tail) in tails {
        let mut check = || {
            let (missing, mut reached) =
                store.case(id)?.map(|case| (case.highest_missing(), case.state.seed.genesis())).unwrap_or((None, tail));
            missing.map_or(Ok(()), |(first, last)| Err(anyhow::anyhow!("entries {first} to {last} are missing")))?;
            for page in store.unfiltered().plan_all(id)? {
                for entry in page.read(&**store.disk()) {
                    let entry = entry?;
                    ensure!(
                        entry.predecessor() == std::mem::replace(&mut reached, entry.position()),
                        "entry {} breaks the chain",
                        entry.index
                    );
                    bar.inc(1);
                }
            }
            ensure!(reached == tail, "the entries end at {reached}, and not at {tail}");
            Ok(())
        };
        if let Err(fault) = check() {
            if fault.downcast_ref().is_some_and(|refusal: &Refusal| refusal.reason == Reason::DiskFailed) {
                return Err(fault);
            }
            faults += 1;
            _ = bar.suspend(|| say!("{id}: {fault:#}."));
        }
    }
    bar.finish_and_clear();
    ensure!(
        faults == 0,
        "{} is damaged; delete its index/ and start the node, which then takes what is missing back from its peers",
        data.display()
    );
    let (cases, entries) = (counted(cases.len() as u64, "case", "cases"), counted(total, "entry", "entries"));
    _ = say!("Everything verifies: {cases}, {entries}.");
    Ok((folder, store))
}
