use std::process::ExitCode;

use caseledger_node::process::run_service;
use clap::Parser;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main]
async fn main() -> ExitCode {
    let args = case_replica::Args::parse();
    run_service(args.node.log.clone(), async |stop| case_replica::start(args, stop).await).await
}
