//! Times the release binaries over gRPC, beside other durable logs. `docs/performance.md` has the method.
//!
//! `load` drives any system with the same `payload`, through `ours` or one of the `peers`. `contest` has them take
//! turns, and reads back what each has stored before a figure counts. `wide`, `scale`, `neighbours` and `crowd`
//! time caseledger alone. `report` prints.
//!
//! It leaves out passing or failing on a figure.

mod contest;
mod crowd;
mod light_replica;
mod load;
mod neighbours;
mod ours;
mod payload;
mod peers;
mod report;
mod scale;
mod wide;

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;

use self::report::Report;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Suite {
    /// The seven rows, beside the peers
    Contest,
    /// Signed acts, and what validations cost
    Signed,
    /// The ledger in PostgreSQL, beside a bare hash-chained table
    Postgres,
    /// Each interface, on small and large inputs
    Wide,
    /// Long cases, many cases, many participants and many links
    Scale,
    /// A bystander's writes, while another actor runs each call flat out
    Neighbours,
    /// The longest hold of the lock, at 100,000 cases and 1,000 links
    Crowd,
}

#[derive(Parser)]
#[command(name = "bench/run")]
pub struct Args {
    /// What to run
    #[arg(long, value_delimiter = ',', default_value = "contest,signed,postgres")]
    suite: Vec<Suite>,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    /// Only these parts of the contest
    #[arg(long, value_delimiter = ',', default_value = "batched,single,replicated")]
    parts: Vec<contest::Part>,
    /// Only these parts of `scale`
    #[arg(long, value_delimiter = ',', default_value = "entries,cases,participants,links,commands")]
    growth: Vec<scale::Part>,
    /// Leave the peers out
    #[arg(long)]
    no_peers: bool,
    /// The peers to run
    #[arg(long, value_delimiter = ',', default_value = "redis,postgres,etcd,nats")]
    peers: Vec<peers::Peer>,
    /// How many runs each median is taken from
    #[arg(long, default_value_t = 3)]
    repeats: usize,
    /// A fiftieth of the work, to see that the benchmark runs. Its figures mean little
    #[arg(long)]
    brief: bool,
    /// Draw the contest as an SVG chart in this file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
}

impl Args {
    pub fn scaled(&self, count: usize) -> usize {
        if self.brief { count.div_ceil(50) } else { count }
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let args = Args::parse();
    let mut report = Report::new(args.json);
    for suite in &args.suite {
        match suite {
            Suite::Contest => contest::run(&args, &mut report).await?,
            Suite::Signed => wide::signed(&args, &mut report).await?,
            Suite::Postgres => contest::on_postgres(&args, &mut report).await?,
            Suite::Wide => wide::run(&args, &mut report).await?,
            Suite::Neighbours => neighbours::run(&args, &mut report).await?,
            Suite::Crowd => crowd::run(&args, &mut report).await?,
            Suite::Scale => scale::run(&args, &mut report).await?,
        }
    }
    Ok(args.chart.map_or(Ok(()), |path| std::fs::write(path, report.chart()))?)
}
