//! A manager that has lost part of its log: restored from a backup, rolled back, wiped, or damaged.
//!
//! It must not act on stale state, which could end an embargo that was since extended, or serve someone since removed.
//! So in recovery it writes no new entry, serves no participant and re-seeds nobody. It takes back what it has signed
//! by itself, and an *unsigned suffix*, which is the entries after its last signature, on its operator's word.
//! The write gate says whether it is in recovery. This file knows who holds what, and asks them for it.

use std::collections::{BTreeMap, BTreeSet};

use caseledger_ledger::{
    Case, CaseStore, Ledger, mentioned_entries,
    schema::{Key, Kind, Prefix},
    unless_damaged,
};
use caseledger_shared::{
    chain::{ActorId, CaseId, NodeId, Now, Position, Seed},
    refusal::Result,
    require,
};
use serde::{Deserialize, Serialize, de::IgnoredAny};

use super::replication::Links;

/// A place is kept for each missing entry, and nothing vouches for how many an unsigned claim says there are.
const UNSIGNED_ENTRIES_MAX: i64 = 2_000_000;
/// Bounds what one actor can make a manager remember with cases that it does not have.
const CLAIMS_MAX: usize = 1_000_000;

pub(super) struct Recovery {
    claims_noted: BTreeMap<ActorId, usize>,
    /// How far each actor has shown that it knows a case. Only such an actor is asked for its entries.
    known: BTreeMap<CaseId, BTreeMap<ActorId, i32>>,
    /// Signed positions that were backfilled. One that did not fit would not fit a second time.
    tried: BTreeSet<Position>,
    /// The entries of a last batch that was cut off as torn. It may have been whole once, and so have reached a
    /// replica. They are kept until the gate opens.
    torn: BTreeSet<(CaseId, Position)>,
}

/// A node's claim to entries that the manager lacks and has not signed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UnsignedSuffix {
    pub case: CaseId,
    pub actor: ActorId,
    pub node: NodeId,
    pub claimed: Position,
    #[serde(skip)]
    pub held: Option<Position>,
}

/// If the case waits for an unsigned suffix that was accepted: its seed, and the last index before that suffix.
pub fn awaited_suffix(store: &mut CaseStore, id: CaseId) -> Result<Option<(Seed, i32)>> {
    Ok(store.case(id)?.and_then(|case| {
        case.incomplete
            .filter(|suffix| suffix.is_unvouched)
            .map(|suffix| (case.state.seed.clone(), suffix.applied.index))
    }))
}

impl Recovery {
    /// `torn` is the last batch, if it was cut off.
    pub fn new(torn: &[u8]) -> Self {
        Self {
            claims_noted: BTreeMap::new(),
            known: BTreeMap::new(),
            tried: BTreeSet::new(),
            torn: mentioned_entries(torn),
        }
    }

    pub fn begin(&mut self) {
        self.tried.clear();
    }

    /// Whether the position is that of an entry in the torn batch. Those bytes are the manager's own, so they vouch
    /// for it as a signature would.
    pub fn was_torn(&self, case: CaseId, position: Position) -> bool {
        self.torn.contains(&(case, position))
    }

    pub fn forget_torn(&mut self) {
        self.torn.clear();
    }

    /// Takes note of a position that an actor has stated, if that shows that it has entries which are missing here.
    pub fn note_position(
        &mut self,
        store: &mut CaseStore,
        actor: &ActorId,
        case: CaseId,
        position: Position,
    ) -> Result<()> {
        if store.case(case)?.is_some_and(|case| case.highest_missing().is_some())
            && unless_damaged(store.holds(case, position))? == Some(true)
        {
            self.note_known(case, actor, position.index);
        }
        Ok(())
    }

    /// Records a node's position past the ledger's tail, for the operator to accept or discard.
    pub fn record_claim(&mut self, store: &mut CaseStore, claim: &UnsignedSuffix) -> Result<()> {
        let key = Key::Claim(claim.case, &claim.actor, claim.node);
        let before = store.get::<UnsignedSuffix>(key)?;
        let count = self.claims_noted.entry(claim.actor.clone()).or_default();
        // This ends the link, so the node never shows as having reported.
        require!(
            before.is_some() || *count < CLAIMS_MAX,
            CaseLimit,
            "{} claims over {CLAIMS_MAX} cases that the manager lacks",
            claim.actor
        );
        *count += usize::from(before.is_none());
        if before.is_none_or(|before| before.claimed != claim.claimed) {
            store.put(key, claim);
        }
        Ok(())
    }

    /// Records the nodes that have stated all their cases, so that any manager can show and release the recovery.
    pub fn record_reports(store: &mut CaseStore, links: &Links) -> Result<()> {
        for (node, has_reported) in links.greetings() {
            let key = Key::Reported(&node.0, node.1);
            if has_reported && store.get::<IgnoredAny>(key)?.is_none() {
                store.put(key, &node);
            }
        }
        Ok(())
    }

    pub fn note_known(&mut self, case: CaseId, actor: &ActorId, index: i32) {
        self.known
            .entry(case)
            .or_default()
            .entry(actor.clone())
            .and_modify(|known| *known = index.max(*known))
            .or_insert(index);
    }

    /// Declares that the case reaches `position`, which `holder` has, so that the entries up to there are asked for.
    pub fn backfill(
        &mut self,
        store: &mut CaseStore,
        case: CaseId,
        position: Position,
        holder: &ActorId,
        is_unvouched: bool,
    ) -> Result<()> {
        // What is signed never waits behind what is not, and the two are never mixed.
        if !is_unvouched && !self.tried.contains(&position) {
            Self::drop_unsigned(store, case)?;
        }
        self.note_known(case, holder, position.index);
        let is_due = |case: &Case| case.tail.index < position.index && !(is_unvouched && case.incomplete.is_some());
        if store.case(case)?.is_none_or(is_due) && (is_unvouched || self.tried.insert(position)) {
            store.extend(case, position, is_unvouched)?;
        }
        Ok(())
    }

    pub fn drop_unsigned(store: &mut CaseStore, id: CaseId) -> Result<()> {
        awaited_suffix(store, id)?.map_or(Ok(()), |(seed, keep)| store.rewind(seed, keep))
    }

    /// Asks for the next missing entries of each case, from the nodes that have shown that they know them.
    pub fn fetch_missing(&mut self, ledger: &mut Ledger, links: &mut Links, is_open: bool, now: Now) -> Result<()> {
        let store = &mut ledger.store;
        for fetch in ledger.repair_requests.due(store, now)? {
            // Another manager may have accepted the claim of a node that is linked here.
            for (_, suffix) in store.scan_all::<UnsignedSuffix>(&Prefix::of_case(Kind::Claim, fetch.case))? {
                if unless_damaged(store.holds(suffix.case, suffix.claimed))? == Some(true) {
                    self.note_known(suffix.case, &suffix.actor, suffix.claimed.index);
                }
            }
            let Some(case) = store.case(fetch.case)? else { continue };
            let knowing = self.known.get(&fetch.case).into_iter().flatten();
            let knowing = knowing.filter(|(_, known)| **known >= fetch.highest).map(|(actor, _)| actor);
            let may_see =
                |actor: &&ActorId| is_open && case.cut_off(actor).is_some_and(|cut_off| cut_off.index >= fetch.highest);
            let seeing = case.state.participants.iter().map(|seat| &seat.actor).filter(may_see);
            knowing
                .chain(seeing)
                .collect::<BTreeSet<_>>()
                .into_iter()
                .for_each(|holder| links.fetch_from(holder, fetch));
        }
        Ok(())
    }

    /// The positions that nodes have stated past the ledger's tails.
    pub fn unsigned_suffixes(store: &mut CaseStore) -> Result<Vec<UnsignedSuffix>> {
        let mut unsigned = Vec::new();
        for (_, suffix) in store.scan_all::<UnsignedSuffix>(&Prefix::all(Kind::Claim))? {
            let case = store.case(suffix.case)?;
            let held = case.map(|case| case.tail);
            let is_strangers = case.is_some_and(|case| {
                case.incomplete.is_none() && case.tail.index >= 0 && case.state.participant(&suffix.actor).is_none()
            });
            if !is_strangers && held.map_or(-1, |held| held.index) < suffix.claimed.index {
                unsigned.push(UnsignedSuffix { held, ..suffix });
            }
        }
        Ok(unsigned)
    }

    /// Takes back the unsigned suffix of one case, or of all. Every act in it is judged again, proofs included. It
    /// ends before the first entry in the manager's own name, which nothing proves.
    pub fn accept_unsigned(&mut self, store: &mut CaseStore, only: Option<CaseId>, claimants: &[String]) -> Result<()> {
        let mut suffixes = Self::unsigned_suffixes(store)?;
        suffixes.retain(|suffix| only.is_none_or(|case| case == suffix.case));
        suffixes.retain(|suffix| claimants.is_empty() || claimants.iter().any(|actor| actor == suffix.actor.as_str()));
        require!(only.is_none() || !suffixes.is_empty(), WrongState, "no replica claims unsigned entries of that case");
        suffixes.sort_by_key(|suffix| std::cmp::Reverse(suffix.claimed.index));
        let length = |suffix: &UnsignedSuffix| {
            i64::from(suffix.claimed.index) - suffix.held.map_or(-1, |held| i64::from(held.index))
        };
        // The longest claim in each case comes last, and so stays.
        let longest: BTreeMap<_, _> = suffixes.iter().rev().map(|suffix| (suffix.case, length(suffix))).collect();
        require!(
            longest.values().sum::<i64>() <= UNSIGNED_ENTRIES_MAX,
            TooLarge,
            "replicas claim over {UNSIGNED_ENTRIES_MAX} unsigned entries; accept the cases that you believe one by one"
        );
        suffixes
            .into_iter()
            .try_for_each(|suffix| self.backfill(store, suffix.case, suffix.claimed, &suffix.actor, true))
    }

    /// Fails while replicas hold entries that the operator has neither accepted nor given up.
    pub fn end(&mut self, store: &mut CaseStore, discard_unsigned: bool) -> Result<()> {
        require!(
            discard_unsigned || Self::unsigned_suffixes(store)?.is_empty(),
            WrongState,
            "replicas hold entries that the manager lacks and has not signed; take them with `caseledger recovery accept`, \
             or have the replicas set them aside with --discard-unsigned"
        );
        for case in store.cases_to_repair().collect::<Vec<_>>() {
            require!(
                discard_unsigned || awaited_suffix(store, case)?.is_none(),
                WrongState,
                "the accepted rest of {case} has not come yet; wait, or give it up with --discard-unsigned"
            );
            Self::drop_unsigned(store, case)?;
        }
        store.put(Key::Released, &true);
        store.forget_all(Kind::Reported)?;
        store.forget_all(Kind::Claim)?;
        self.known.retain(|case, _| store.needs_repair(*case));
        self.claims_noted.clear();
        Ok(())
    }
}
