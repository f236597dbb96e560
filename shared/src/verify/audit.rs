//! Checking an export line by line: the chain, `apply`, proofs, manifests, validations and evidence of forks.
//!
//! It keeps the case's state in memory and its hashes in scratch space that it is given, so memory does not grow with
//! entries.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{BufWriter, Read, Seek, SeekFrom, Write},
};

use anyhow::{Context as _, Result, bail, ensure};

use super::line::Line;
use crate::{
    case::{Act, CaseState, Context},
    chain::{ActorId, Entry, Hex, Position, Seed, Time},
    identity::{ForkProof, Manifest, PublicKey, Validation},
};

/// A line, with all the checks done that need no other line.
pub enum Checked {
    Entry(Box<(Entry, Act)>),
    Other(Box<Line>),
}

impl Checked {
    pub fn parse(text: &str) -> Result<Self> {
        Ok(match Line::parse(text)? {
            Line::Entry(entry) => Self::Entry(Box::new(Act::of_entry(&entry).map(|act| (entry, act))?)),
            other => Self::Other(Box::new(other)),
        })
    }
}

/// One master that the ledger has bound to an actor.
#[derive(Default)]
pub struct Signer {
    pub signed_acts: u64,
    /// Acts in its name with no proof, which the manager vouches for.
    pub unsigned_acts: u64,
    pub validated_through: Option<i32>,
}

pub struct Audit<Scratch: Write> {
    pub state: CaseState,
    pub tail: Position,
    received_at: Time,
    hashes: BufWriter<Scratch>,
    pub signers: BTreeMap<(ActorId, PublicKey), Signer>,
    /// Each master's manifests in the ledger, by the index of the entry that holds them.
    recorded: BTreeMap<(PublicKey, i32), Manifest>,
    manifests: BTreeMap<(PublicKey, u32), Manifest>,
    pub forks: Vec<(Position, Position)>,
    proof: Option<ForkProof>,
    /// The export's own entries hold one of the last fork's positions and not the other.
    is_proved_by_chain: bool,
    /// The lowest sequence that counts for each master whose manifest is pinned.
    floors: BTreeMap<PublicKey, u32>,
}

impl<Scratch: Read + Write + Seek> Audit<Scratch> {
    /// `scratch` must be empty. It gets 32 bytes for each entry.
    pub fn new(seed: Seed, floors: BTreeMap<PublicKey, u32>, scratch: Scratch) -> Self {
        Self {
            tail: seed.genesis(),
            received_at: seed.published,
            state: CaseState::new(seed),
            hashes: BufWriter::new(scratch),
            signers: BTreeMap::new(),
            recorded: BTreeMap::new(),
            manifests: BTreeMap::new(),
            forks: Vec::new(),
            proof: None,
            is_proved_by_chain: false,
            floors,
        }
    }

    pub fn take(&mut self, line: Checked) -> Result<()> {
        let line = match line {
            Checked::Entry(entry) => return self.take_entry(&entry.0, &entry.1),
            Checked::Other(line) => *line,
        };
        match line {
            Line::Seed(_) | Line::Entry(_) => bail!("an export holds one case, and this is a second seed"),
            Line::Manifest(manifest) => _ = self.manifests.insert((manifest.master_key, manifest.sequence), manifest),
            Line::Validation(validation) => self.take_validation(&validation)?,
            Line::Fork { low, high } => {
                self.end_evidence()?;
                for validation in [&low, &high] {
                    ensure!(
                        Some(&self.manifest_of(validation)?.actor) == self.manager(),
                        "only the manager can fork a case"
                    );
                }
                let is_proved_by_chain = low.index() <= high.index()
                    && self.holds(high.ledger_position)?
                    && !self.holds(low.ledger_position)?;
                self.proof = Some(ForkProof::new(&low, &high)?).filter(|_| !is_proved_by_chain);
                self.is_proved_by_chain = is_proved_by_chain;
                self.forks.push((low.ledger_position, high.ledger_position));
            }
            Line::ForkEntry(entry) if self.is_proved_by_chain => {
                ensure!(self.holds(entry.position())?, "the entry is not of this chain")
            }
            Line::ForkEntry(entry) => {
                self.proof.as_mut().context("no Fork line comes before this entry")?.follow(&entry)?
            }
        }
        Ok(())
    }

    pub fn end_evidence(&mut self) -> Result<()> {
        ensure!(
            self.proof.take().is_none_or(|proof| proof.is_complete()),
            "the evidence before this does not show a fork"
        );
        Ok(())
    }

    fn take_entry(&mut self, entry: &Entry, act: &Act) -> Result<()> {
        let (index, next) = (entry.index, i64::from(self.tail.index) + 1);
        ensure!(entry.case == self.state.seed.case, "the entry is of another case than the seed");
        ensure!(i64::from(index) == next, "entry {next} should come here, but this is entry {index}");
        entry.check_follows(self.tail, self.received_at)?;
        let stamp = act.stamp.filter(|_| act.may_answer_full_case());
        let stamp_is_held = stamp.map(|stamp| self.holds(stamp)).transpose()?.unwrap_or(false);
        self.state
            .apply(act, Context { entry, stamp_is_held })
            .with_context(|| format!("entry {index} breaks the case's rules"))?;
        (self.tail, self.received_at) = (entry.position(), entry.received_at);
        self.hashes.write_all(&self.tail.hash.0)?;
        for manifest in act.command.manifests() {
            self.signers.entry((manifest.actor.clone(), manifest.master_key)).or_default();
            self.recorded.insert((manifest.master_key, index), manifest.clone());
        }
        let sender = self
            .state
            .participant(&act.actor)
            .and_then(|sender| sender.manifest.as_ref())
            .context("the sender has no manifest")?;
        let signer = self.signers.entry((act.actor.clone(), sender.master_key)).or_default();
        *if act.signer.is_some() { &mut signer.signed_acts } else { &mut signer.unsigned_acts } += 1;
        Ok(())
    }

    fn holds(&mut self, position: Position) -> Result<bool> {
        let Some(place) = u64::try_from(position.index).ok().filter(|_| position.index <= self.tail.index) else {
            return Ok(position == self.state.seed.genesis());
        };
        let mut hash = Hex([0; 32]);
        self.hashes.seek(SeekFrom::Start(32 * place))?;
        self.hashes.get_mut().read_exact(&mut hash.0)?;
        self.hashes.seek(SeekFrom::End(0))?;
        Ok(hash == position.hash)
    }

    /// The manifest under which a master of this case made the validation.
    fn manifest_of(&self, validation: &Validation) -> Result<Manifest> {
        ensure!(validation.case_id == self.state.seed.case, "the validation is of another case");
        let manifest = self
            .manifests
            .get(&(validation.master_key, validation.sequence))
            .filter(|manifest| validation.is_under(manifest));
        let manifest = manifest.context("no Manifest line before this names the validation's keys")?;
        ensure!(
            self.signers.contains_key(&(manifest.actor.clone(), manifest.master_key)),
            "{} has no seat with this master key",
            manifest.actor
        );
        Ok(manifest.clone())
    }

    fn take_validation(&mut self, validation: &Validation) -> Result<()> {
        let (actor, index) = (self.manifest_of(validation)?.actor.clone(), validation.index());
        ensure!(validation.genesis_hash == self.state.seed.genesis().hash, "{actor} has signed another seed");
        ensure!(
            index <= self.tail.index,
            "{actor} has signed entry {index}, but the entries end at {}: some are missing",
            self.tail.index
        );
        ensure!(self.holds(validation.ledger_position)?, "{actor} has signed another entry {index}");
        ensure!(
            self.floors.get(&validation.master_key).is_none_or(|floor| *floor <= validation.sequence),
            "{actor} has signed with a key that its pinned manifest supersedes or revokes; for an older export, pin ACTOR=HEX"
        );
        // A key counts only up to the entry that supersedes or revokes it.
        let mut recorded = self.recorded.range((validation.master_key, 0)..=(validation.master_key, i32::MAX));
        let superseded = recorded
            .find(|(_, manifest)| manifest.sequence > validation.sequence)
            .map_or(i32::MAX, |((_, at), _)| at - 1);
        let through = &mut self.signers.entry((actor, validation.master_key)).or_default().validated_through;
        *through = Some(index.min(superseded)).max(*through);
        Ok(())
    }

    pub fn manager(&self) -> Option<&ActorId> {
        self.state.manager().map(|manager| &manager.actor)
    }

    /// The last index that the manager has signed; -1 if none.
    pub fn manager_signed(&self) -> i32 {
        let own = self.signers.iter().filter(|((actor, _), _)| Some(actor) == self.manager());
        own.filter_map(|(_, signer)| signer.validated_through).max().unwrap_or(-1)
    }

    pub fn validated(&self) -> Option<i32> {
        let validations: BTreeMap<_, _> = self
            .signers
            .iter()
            .filter_map(|((_, master), signer)| Some((*master, signer.validated_through?)))
            .collect();
        self.state.validated_index(-1, |master| validations.get(master).copied())
    }

    /// Every master that the ledger ever binds to a pinned actor must be pinned.
    pub fn check_pins(&self, pins: &BTreeSet<(ActorId, PublicKey)>) -> Result<()> {
        for (actor, master) in pins {
            let mut seated = self.signers.keys().filter(|(other, _)| other == actor).peekable();
            ensure!(seated.peek().is_some(), "{actor} is pinned, but has no seat in this case");
            if let Some((_, other)) = seated.find(|seat| !pins.contains(seat)) {
                bail!(
                    "the ledger binds {actor} to the master key {other}, not to the pinned {master}: the manager has put another in its place"
                );
            }
        }
        Ok(())
    }
}
