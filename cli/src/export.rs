//! `caseledger export`.

use std::{
    collections::BTreeMap,
    io::{BufWriter, Write},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use caseledger_client::dial::Authorized;
use caseledger_proto::{self as pb, convert::validation_from_wire, trust_client::TrustClient};
use caseledger_shared::{
    chain::{Entry, parse_duration},
    verify::Line,
};
use caseledger_views::words::some_names;

use crate::{
    output::progress,
    session::{CaseArgs, Session},
};

/// How long to wait for the manager's signature on the last entry. Under load it comes within seconds.
const SIGNATURE_WAIT_MAX: Duration = Duration::from_secs(15);

/// Write a case, with its signatures, to standard output as JSON Lines
#[derive(clap::Args)]
#[command(after_help = "Example:\n  caseledger export 'Overflow in libexample' > case.jsonl")]
pub struct Args {
    #[command(flatten)]
    case: CaseArgs,
    /// Wait up to this long, such as 5min, until a quorum of validators has signed the last entry, and fail if none has
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    wait_for_quorum: Option<Duration>,
}

/// The validations, once the manager's covers `index`.
async fn validations(
    trust: &mut TrustClient<Authorized>,
    case_id: &str,
    index: i32,
) -> Result<pb::GetValidationsResponse> {
    let began = Instant::now();
    loop {
        let signed = trust.get_validations(pb::GetValidationsRequest { case_id: case_id.into() }).await?.into_inner();
        if signed.manager_signed_position.as_ref().is_some_and(|signed| signed.log_index() >= index) {
            return Ok(signed);
        }
        if began.elapsed() > SIGNATURE_WAIT_MAX {
            eprintln!(
                "caseledger: the manager has not signed entry {index} yet, so `verify` will report an unsigned end"
            );
            return Ok(signed);
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// The validations, once a quorum's cover `index`.
async fn validations_of_quorum(
    client: &Session,
    case_id: &str,
    index: i32,
    wait: Duration,
) -> Result<pb::GetValidationsResponse> {
    let began = Instant::now();
    loop {
        let request = pb::GetValidationsRequest { case_id: case_id.into() };
        let signed = client.trust().get_validations(request).await?.into_inner();
        let covers =
            |position: &Option<pb::LedgerPosition>| position.as_ref().is_some_and(|at| at.log_index() >= index);
        if covers(&signed.validated_position) && covers(&signed.manager_signed_position) {
            return Ok(signed);
        }
        ensure!(signed.validators > 1, "the case has no validator but the manager, so it can have no quorum");
        if began.elapsed() > wait {
            let awaited = client.get_case(case_id, false).await?.awaited_validators;
            anyhow::bail!("no quorum has signed entry {index} yet; it waits for {}", some_names(&awaited));
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

pub async fn run(args: Args) -> Result<()> {
    let (client, case, _) = args.case.open().await?;
    let (seed, tail) =
        (case.seed.context("the node sent no seed")?, case.ledger_position.unwrap_or_default().log_index());
    let (case_id, mut trust): (String, _) = (seed.case_id.clone(), client.trust());
    // The signatures are taken first, and the entries up to them, so that an export under load has no unsigned end.
    let signed = match args.wait_for_quorum {
        Some(wait) => validations_of_quorum(&client, &case_id, tail, wait).await?,
        None => validations(&mut trust, &case_id, tail).await?,
    };
    let last = signed.manager_signed_position.map_or(tail, |signed| signed.log_index().max(tail));

    let mut out = BufWriter::with_capacity(1 << 20, std::io::stdout());
    writeln!(out, "{}", Line::Seed(seed.try_into()?).to_json())?;
    let limit = last.unsigned_abs() + 1;
    let request = pb::ReplayRequest { case_id: case_id.clone(), exact: true, limit, ..Default::default() };
    let (mut pages, bar) =
        (client.ledger().replay(request).await?.into_inner(), progress(limit.into(), "{pos}/{len} entries"));
    while let Some(page) = pages.message().await? {
        bar.inc(page.entries.len() as u64);
        for entry in page.entries {
            writeln!(out, "{}", Line::Entry(Entry::try_from(entry)?).to_json())?;
        }
    }
    let (mut manifests, mut validations) = (BTreeMap::new(), Vec::new());
    for (validation, manifest) in
        signed.validations.into_iter().map(validation_from_wire).collect::<Result<Vec<_>, _>>()?
    {
        if let Some(manifest) = manifest.filter(|_| validation.index() <= last) {
            manifests.insert((manifest.master_key, manifest.sequence), Line::Manifest(manifest.verify()?));
            validations.push(Line::Validation(validation.verify()?));
        }
    }
    for line in manifests.into_values().chain(validations) {
        writeln!(out, "{}", line.to_json())?;
    }
    let mut evidence = trust.read_evidence(pb::ReadEvidenceRequest { case_id }).await?.into_inner();
    while let Some(page) = evidence.message().await? {
        for line in page.lines {
            writeln!(out, "{}", Line::parse(&line)?.to_json())?;
        }
    }
    Ok(out.flush()?)
}
