//! `caseledger verify`.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io::BufRead,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use caseledger_client::files::read_manifest;
use caseledger_shared::{
    chain::{ActorId, Entry},
    identity::PublicKey,
    verify::{Audit, Checked, Line},
};
use rayon::prelude::*;

use crate::{
    input,
    output::{say, table},
};

/// Lines are checked on all cores, this much at a time.
const CHUNK_BYTES: usize = 4 << 20;
/// Twice an entry at its limit, for white space and escapes that an editor may add.
const LINE_BYTES_MAX: u64 = 8 << 20;

/// Check an export offline. Exits 0 only if all of it verifies and the manager has signed its end
#[derive(clap::Args)]
#[command(after_help = "Example:\n  caseledger verify case.jsonl --pin manager.json --pin https://vendor.example=HEX")]
pub struct Args {
    /// The export, or - for standard input
    file: PathBuf,
    /// A master key that you trust already: the actor's manifest.json, or ACTOR=HEX. May be repeated
    #[arg(long, env = "CASELEDGER_PIN", value_name = "PIN", value_delimiter = ',')]
    pin: Vec<String>,
}

/// An actor, its master, and the sequence below which that master's keys no longer count.
fn read_pin(pin: &str) -> Result<(ActorId, PublicKey, u32)> {
    match pin.rsplit_once('=').filter(|_| !Path::new(pin).exists()) {
        Some((actor, master)) => Ok((actor.parse()?, master.to_lowercase().parse()?, 0)),
        None => read_manifest(Path::new(pin))
            .map(|manifest| (manifest.actor.clone(), manifest.master_key, manifest.sequence)),
    }
}

/// The next lines that are not blank, with their numbers.
fn next_chunk(reader: &mut dyn BufRead, number: &mut u64) -> Result<Vec<(u64, String)>> {
    let (mut chunk, mut bytes) = (Vec::new(), 0);
    while bytes < CHUNK_BYTES {
        let mut line = String::new();
        if std::io::Read::take(&mut *reader, LINE_BYTES_MAX)
            .read_line(&mut line)
            .with_context(|| format!("line {}", *number + 1))?
            == 0
        {
            break;
        }
        let too_long = "is over the limit of 8 MiB; if lines end in CR alone, save the file with LF";
        ensure!((line.len() as u64) < LINE_BYTES_MAX, "line {} {too_long}", *number + 1);
        for line in line.trim_end_matches(['\r', '\n']).split('\r') {
            *number += 1;
            if !line.trim().is_empty() {
                bytes += line.len() + 256;
                chunk.push((*number, line.to_owned()));
            }
        }
    }
    Ok(chunk)
}

/// Returns the audit, and the number of the last line that held an entry.
fn audit(
    reader: &mut dyn BufRead,
    floors: &BTreeMap<PublicKey, u32>,
    mut keep: impl FnMut(&Entry) -> Result<()>,
) -> Result<(Audit<File>, u64)> {
    let (mut audit, mut number, mut last_entry) = (None::<Audit<File>>, 0, 0);
    loop {
        let chunk = next_chunk(reader, &mut number)?;
        if chunk.is_empty() {
            let mut audit = audit.context("the file is empty")?;
            audit.end_evidence().with_context(|| format!("after line {number}"))?;
            return Ok((audit, last_entry));
        }
        for (number, line) in
            chunk.into_par_iter().map(|(number, line)| (number, Checked::parse(line.trim()))).collect::<Vec<_>>()
        {
            if let Ok(Checked::Entry(checked)) = &line {
                keep(&checked.0)?;
                last_entry = number;
            }
            let taken = line.and_then(|line| match (&mut audit, line) {
                (Some(audit), line) => audit.take(line),
                (None, Checked::Other(ref line)) if let Line::Seed(seed) = &**line => {
                    let scratch = tempfile::tempfile().context("cannot make a temporary file");
                    scratch.map(|scratch| audit = Some(Audit::new(seed.clone(), floors.clone(), scratch)))
                }
                (None, _) => bail!("an export starts with its CaseSeed"),
            });
            taken.with_context(|| format!("line {number}"))?;
        }
    }
}

/// An export whose every line verifies.
pub struct Export {
    pub audit: Audit<File>,
    last_entry_line: u64,
}

impl Export {
    /// `keep` gets each entry before it has been judged, so use those only if this succeeds.
    pub fn read(
        file: &Path,
        floors: &BTreeMap<PublicKey, u32>,
        keep: impl FnMut(&Entry) -> Result<()>,
    ) -> Result<Self> {
        // The checks are the nodes' own, but no node has refused anything: a refusal's exit code must not come through.
        let (audit, last_entry_line) =
            audit(&mut input::open(file)?, floors, keep).map_err(|fault| anyhow!("{fault:#}"))?;
        ensure!(audit.tail.index >= 0, "the export has no entries");
        Ok(Self { audit, last_entry_line })
    }

    /// Fails unless the manager has signed all of this history, and no other.
    pub fn check_signed(&self) -> Result<()> {
        if let Some((low, high)) = self.audit.forks.first() {
            bail!("FORK confirmed: the manager has signed both {low} and {high}, which cannot lie on one chain");
        }
        let (line, tail, signed) = (self.last_entry_line, self.audit.tail.index, self.audit.manager_signed());
        ensure!(
            signed == tail,
            "line {line}: the manager has signed up to entry {signed}, but the entries go on to {tail}"
        );
        Ok(())
    }
}

pub fn run(args: Args) -> Result<()> {
    let pins = args.pin.iter().map(|pin| read_pin(pin)).collect::<Result<BTreeSet<_>>>()?;
    let floors = pins.iter().map(|(_, master, floor)| (*master, *floor)).collect();
    let export = Export::read(&args.file, &floors, |_| Ok(()))?;
    let (audit, pins) =
        (&export.audit, pins.into_iter().map(|(actor, master, _)| (actor, master)).collect::<BTreeSet<_>>());
    audit.check_pins(&pins)?;
    // The verdict must not depend on whether anyone reads the report.
    let shown = report(audit, &pins);
    export.check_signed()?;
    shown?;
    say!("The manager has signed all of it.")?;
    if !pins.iter().any(|(actor, _)| Some(actor) == audit.manager()) {
        say!("Its key is not pinned, so this shows only that the file agrees with itself. Give --pin.")?;
    }
    Ok(())
}

fn report(audit: &Audit<File>, pins: &BTreeSet<(ActorId, PublicKey)>) -> std::io::Result<()> {
    let tail = audit.tail;
    say!(
        "{}: {} entries follow the chain and the case's rules. The tail is {}.\n",
        audit.state.seed.case,
        i64::from(tail.index) + 1,
        tail.hash
    )?;
    let rows = audit.signers.iter().map(|(seat @ (actor, master), signer)| {
        let trust = if pins.contains(seat) {
            "pinned"
        } else if Some(actor) == audit.manager() {
            "not pinned"
        } else {
            "the manager vouches"
        };
        let through = signer.validated_through.map_or("-".into(), |index| index.to_string());
        [
            actor.to_string(),
            master.to_string(),
            trust.into(),
            through,
            signer.signed_acts.to_string(),
            signer.unsigned_acts.to_string(),
        ]
    });
    table(["ACTOR", "MASTER KEY", "KEY", "SIGNED UP TO", "SIGNED ACTS", "UNSIGNED ACTS"], rows)?;
    match audit.validated() {
        Some(index) => say!("\nA quorum of validators has signed up to entry {index}."),
        None => say!("\nNo entry has a quorum of validators."),
    }
}
