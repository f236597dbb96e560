//! `caseledger move`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use case_manager::postgres::{Moved, Postgres};
use caseledger_client::dial::DialArgs;

use crate::{
    check::verified,
    output::{progress, say},
};

/// Move a stopped manager's ledger into an empty PostgreSQL database. It is verified, and safe to run again
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  caseledger move --data /var/lib/caseledger --store postgres://ledger@db.example/ledger"
)]
pub struct Args {
    /// The manager's data folder. It needs room for a second copy of the log, and afterwards refuses to start
    #[arg(long, env = "CASELEDGER_DATA", value_name = "DIR")]
    data: PathBuf,
    /// The database
    #[arg(long, env = "CASELEDGER_STORE", value_name = "URL", hide_env_values = true)]
    store: String,
    #[command(flatten)]
    dial: DialArgs,
}

pub async fn run(Args { data, store, dial }: Args) -> Result<()> {
    let mut database = Postgres::new(&store, &dial)?;
    let scratch = tempfile::tempdir_in(&data).with_context(|| format!("cannot use {}", data.display()))?;
    let (folder, mut log) = verified(&data, &scratch.path().join("index"))?;
    let bar = progress(folder.log_bytes()?, "{bytes}/{total_bytes} moved");
    let moved = database.move_in(&folder, &mut log, &scratch.path().join("copy"), |bytes| bar.inc(bytes)).await?;
    bar.finish_and_clear();
    Ok(match moved {
        Moved::Now => {
            say!("Moved, and read back with the same tails. Start each manager with --store and a new data folder.")
        }
        Moved::Before => say!("This folder has been moved there already. Nothing was changed."),
    }?)
}
