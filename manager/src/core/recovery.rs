//! A manager that has lost part of its log: restored from a backup, rolled back, wiped, or damaged.
//!
//! It must not act on stale state, which could end an embargo that was since extended, or serve someone since removed.
//! So in recovery it writes no new entry, serves no participant and re-seeds nobody. It takes back what it has signed
//! by itself, and an unsigned rest on its operator's word.

use std::collections::{BTreeMap, BTreeSet};

use caseledger_shared::{
    chain::{ActorId, CaseId, NodeId, Now, Position},
    core::{Base, Core, LinkId},
    refusal::Result,
    require,
    store::mentioned_entries,
};
use serde::{Deserialize, Serialize};

use super::{Manager, keys::revoked_actors};

const RECOVERY: &str = "recovery";
/// Says that the operator has ended a recovery of this log.
pub(super) const RELEASED: &str = "released";
/// These facts last as long as a recovery, so that any manager can release it: the nodes that have stated all their
/// cases, and the positions that they have stated past the ledger's tails.
pub(super) const REPORTED: &str = "reported/";
pub(super) const CLAIMS: &str = "claim/";
/// A place is kept for each missing entry, and nothing vouches for how many an unsigned claim says there are.
const UNSIGNED_ENTRIES_MAX: i64 = 2_000_000;
/// Bounds what one actor can make a manager remember with cases that it does not have.
const CLAIMS_MAX: usize = 1_000_000;

#[derive(Default)]
pub(super) struct Recovery {
    /// Why the manager is in recovery, if it is.
    pub reason: Option<String>,
    claims_noted: BTreeMap<ActorId, usize>,
    /// How far each actor has shown that it knows a case. Only such an actor is asked for its entries.
    pub known: BTreeMap<(CaseId, ActorId), i32>,
    /// Signed positions that were taken back. One that did not fit would not fit a second time.
    pub tried: BTreeSet<Position>,
    /// Cases that may be owed entries of the manager's, which it could not write at the time.
    pub to_resume: Vec<CaseId>,
    /// The entries of a last batch that was cut off as torn. It may have been whole once, and so have reached a
    /// replica. They are kept until the gate opens.
    pub torn: BTreeSet<(CaseId, Position)>,
}

impl Recovery {
    pub fn load(base: &mut Base) -> Result<Self> {
        Ok(Self { reason: base.store.get(RECOVERY)?, torn: mentioned_entries(&base.take_torn()), ..Self::default() })
    }
}

/// A node's claim to entries that the manager lacks and has not signed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UnsignedRest {
    pub case: CaseId,
    pub actor: ActorId,
    pub node: NodeId,
    pub claimed: Position,
    #[serde(skip)]
    pub held: Option<Position>,
}

impl Manager {
    pub fn enter_recovery(&mut self, reason: &str) {
        if self.recovery.reason.is_none() {
            tracing::warn!("in recovery, since {reason}; see `caseledger recovery status`");
            self.base.store.put(RECOVERY.into(), &reason);
            self.recovery.reason = Some(reason.into());
            self.recovery.tried.clear();
            self.links.close_all();
            self.follow_gate();
        }
    }

    /// Enters or leaves recovery with another manager.
    pub(super) fn absorb_recovery(&mut self, name: &str) -> Result<()> {
        if name == RECOVERY {
            self.recovery.reason = self.base.store.get(RECOVERY)?;
            self.links.close_all();
            self.keys.rotations.clear();
            match &self.recovery.reason {
                Some(reason) => tracing::warn!("in recovery, since {reason}; see `caseledger recovery status`"),
                None => self.expiries = self.base.store.expiries()?.into_iter().collect(),
            }
        }
        Ok(())
    }

    /// Takes note of a node's position, for what it may have to give back.
    pub(super) fn note_claim(&mut self, link: LinkId, actor: &ActorId, case: CaseId, position: Position) -> Result<()> {
        let tail = self.base.store.case(case)?.map(|case| case.tail);
        // The torn bytes are the manager's own, so an entry among them vouches as a signature would.
        let is_past_tail = tail.map_or(-1, |tail| tail.index) < position.index;
        if is_past_tail && self.recovery.torn.contains(&(case, position)) {
            self.enter_recovery("a replica holds an entry of a last batch that was cut off as torn");
            self.take_back(case, position, actor, false)?;
        }
        if self.base.store.case(case)?.is_some_and(|case| case.highest_missing().is_some())
            && self.base.store.holds(case, position).unwrap_or(false)
        {
            self.note_known(case, actor, position.index);
        }
        if self.recovery.reason.is_some() && is_past_tail {
            let rest = UnsignedRest {
                case,
                actor: actor.clone(),
                node: self.links.node_of(link)?,
                claimed: position,
                held: None,
            };
            let name = format!("{CLAIMS}{case}/{actor} {}", rest.node);
            let (before, count) = (
                self.base.store.get::<UnsignedRest>(&name)?,
                self.recovery.claims_noted.entry(actor.clone()).or_default(),
            );
            // This ends the link, so the node never shows as having reported.
            require!(
                before.is_some() || *count < CLAIMS_MAX,
                CaseLimit,
                "{actor} claims over {CLAIMS_MAX} cases that the manager lacks"
            );
            *count += usize::from(before.is_none());
            if before.is_none_or(|before| before.claimed != position) {
                self.base.store.put(name, &rest);
            }
        }
        Ok(())
    }

    pub(super) fn note_reports(&mut self) -> Result<()> {
        for (node, _) in
            self.links.greetings().filter(|(_, has_reported)| *has_reported && self.recovery.reason.is_some())
        {
            let name = format!("{REPORTED}{} {}", node.0, node.1);
            if self.base.store.get::<(ActorId, NodeId)>(&name)?.is_none() {
                self.base.store.put(name, &node);
            }
        }
        Ok(())
    }

    /// Writes what the manager owes a case that had no permit for a while, and serves it again.
    fn resume_case(&mut self, case: CaseId, revoked: &BTreeSet<ActorId>, now: Now) -> Result<()> {
        let Some(permit) = self.permit(case, now)? else { return Ok(()) };
        self.keys.rotations.clear();
        revoked.iter().try_for_each(|actor| self.update_key(&permit, actor))?;
        self.do_duties(&permit)?;
        self.follow_case(case, true)
    }

    /// Sends the case's nodes what they were not sent while it was withheld.
    pub(super) fn resume_sending(&mut self, case: CaseId) {
        self.links.resume_case(case);
        self.links.case_moved(case);
        self.base.resend_votes(case);
    }

    /// The positions that nodes have stated past the ledger's tails.
    pub(super) fn unsigned_rests(&mut self) -> Result<Vec<UnsignedRest>> {
        let mut unsigned = Vec::new();
        for (_, rest) in self.base.store.scan_all::<UnsignedRest>(CLAIMS)? {
            let case = self.base.store.case(rest.case)?;
            let held = case.map(|case| case.tail);
            let is_strangers = case.is_some_and(|case| {
                case.incomplete.is_none() && case.tail.index >= 0 && case.state.participant(&rest.actor).is_none()
            });
            if !is_strangers && held.map_or(-1, |held| held.index) < rest.claimed.index {
                unsigned.push(UnsignedRest { held, ..rest });
            }
        }
        Ok(unsigned)
    }

    /// Takes back the unsigned rest of one case, or of all. Every act in it is judged again, proofs included. It
    /// ends before the first entry in the manager's own name, which nothing proves.
    pub fn accept_unsigned(&mut self, only: Option<CaseId>, claimants: &[String]) -> Result<()> {
        let mut rests = self.unsigned_rests()?;
        rests.retain(|rest| only.is_none_or(|case| case == rest.case));
        rests.retain(|rest| claimants.is_empty() || claimants.iter().any(|actor| actor == rest.actor.as_str()));
        require!(only.is_none() || !rests.is_empty(), WrongState, "no replica claims unsigned entries of that case");
        rests.sort_by_key(|rest| std::cmp::Reverse(rest.claimed.index));
        let length =
            |rest: &UnsignedRest| i64::from(rest.claimed.index) - rest.held.map_or(-1, |held| i64::from(held.index));
        // The longest claim in each case comes last, and so stays.
        let longest: BTreeMap<_, _> = rests.iter().rev().map(|rest| (rest.case, length(rest))).collect();
        require!(
            longest.values().sum::<i64>() <= UNSIGNED_ENTRIES_MAX,
            TooLarge,
            "replicas claim over {UNSIGNED_ENTRIES_MAX} unsigned entries; accept the cases that you believe one by one"
        );
        rests.into_iter().try_for_each(|rest| self.take_back(rest.case, rest.claimed, &rest.actor, true))
    }

    /// Ends a recovery, or else the wait for witnesses.
    pub fn release(&mut self, discard_unsigned: bool, now: Now) -> Result<()> {
        let awaits_someone = self.witnesses.all().into_iter().any(|actor| self.witnesses.is_awaited(actor));
        require!(
            awaits_someone || !self.is_gate_open(),
            WrongState,
            "the manager is not in recovery, and waits for nobody"
        );
        let was_recovering = self.recovery.reason.is_some();
        if was_recovering {
            self.leave_recovery(discard_unsigned)?;
        }
        self.end_wait(now)?;
        if was_recovering {
            // Every replica dials again, and states its positions afresh.
            self.links.close_all();
        }
        self.follow_up_keys(now)
    }

    fn leave_recovery(&mut self, discard_unsigned: bool) -> Result<()> {
        require!(
            discard_unsigned || self.unsigned_rests()?.is_empty(),
            WrongState,
            "replicas hold entries that the manager lacks and has not signed; take them with `caseledger recovery accept`, \
             or have the replicas set them aside with --discard-unsigned"
        );
        for case in self.base.store.cases_to_mend().collect::<Vec<_>>() {
            require!(
                discard_unsigned || self.unsigned_rest(case)?.is_none(),
                WrongState,
                "the accepted rest of {case} has not come yet; wait, or give it up with --discard-unsigned"
            );
            self.drop_unsigned(case)?;
        }
        let store = &mut self.base.store;
        store.forget(RECOVERY.into());
        store.put(RELEASED.into(), &true);
        for prefix in [REPORTED, CLAIMS] {
            for (rest, _) in store.scan_all::<serde::de::IgnoredAny>(prefix)? {
                store.forget(format!("{prefix}{rest}"));
            }
        }
        self.recovery.known.retain(|(case, _), _| store.needs_mending(*case));
        (self.recovery.reason, self.recovery.claims_noted) = Default::default();
        tracing::info!("released from recovery");
        // A restart during the recovery has forgotten which cases came back.
        self.recovery.to_resume = store.case_ids()?;
        Ok(())
    }

    /// Resumes the cases that a recovery has left waiting, once the gate is open.
    pub(super) fn resume_cases(&mut self, now: Now) -> Result<()> {
        if self.is_gate_open() && !self.recovery.to_resume.is_empty() {
            let revoked = revoked_actors(self.base.wallet());
            for case in std::mem::take(&mut self.recovery.to_resume) {
                self.resume_case(case, &revoked, now)?;
            }
        }
        Ok(())
    }

    /// Serves a forked case again, with the history that the manager has.
    pub fn release_fork(&mut self, case: CaseId, now: Now) -> Result<()> {
        self.own_forks.decide(&mut self.base, case)?;
        self.recovery.to_resume.push(case);
        self.resume_sending(case);
        self.resume_cases(now)
    }
}
