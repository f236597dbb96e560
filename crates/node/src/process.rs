//! What a service's process has besides its node: signals, and a log.

use std::{io::IsTerminal, process::ExitCode};

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing::Level;
use tracing_subscriber::{filter::Targets, prelude::*};

pub type Stop = CancellationToken;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Debug, clap::Args)]
pub struct LogArgs {
    /// How to write the log, which goes to standard error
    #[arg(long, env = "CASELEDGER_LOG_FORMAT", default_value = "text")]
    pub log_format: LogFormat,
    /// The least severe level to log: error, warn, info or debug
    #[arg(long, env = "CASELEDGER_LOG_LEVEL", default_value = "info", value_name = "LEVEL")]
    pub log_level: Level,
}

impl LogArgs {
    pub fn install(&self) {
        let ours = ["caseledger", "case_manager", "case_replica"].map(|target| (target, self.log_level));
        let registry =
            tracing_subscriber::registry().with(Targets::new().with_targets(ours).with_default(Level::ERROR));
        let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
        match self.log_format {
            LogFormat::Json => registry.with(lines.json().flatten_event(true)).init(),
            LogFormat::Text if std::io::stderr().is_terminal() => registry.with(lines).init(),
            LogFormat::Text => registry.with(lines.with_ansi(false)).init(),
        }
    }
}

/// Is cancelled by SIGTERM or Ctrl-C. SIGHUP does nothing, since a node reads its files again every second anyway.
pub fn stop_on_signal() -> std::io::Result<Stop> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    // Tokio's handler stays for the life of the process.
    drop(signal(SignalKind::hangup())?);
    let stop = Stop::new();
    let signalled = stop.clone();
    tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        signalled.cancel();
    });
    Ok(stop)
}

/// The whole of a service's `main`. `start` returns a future that serves until the stop.
pub async fn run_service<F>(log: LogArgs, start: impl AsyncFnOnce(Stop) -> anyhow::Result<F>) -> ExitCode
where
    F: Future<Output = anyhow::Result<()>>,
{
    log.install();
    let service = async {
        let stop = stop_on_signal()?;
        // A start may replay a long log. Nothing is lost by cutting it short, just as nothing is by a crash.
        let signalled = stop.clone().cancelled_owned();
        let cutting_short = tokio::spawn(async {
            signalled.await;
            tracing::info!("stopped before the start was over");
            std::process::exit(0);
        });
        let serving = start(stop).await;
        cutting_short.abort();
        serving?.await
    };
    match service.await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error:#}");
            ExitCode::FAILURE
        }
    }
}
