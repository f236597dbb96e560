//! A manager that has lost part of its log: restored from a backup, wiped, or damaged.
//!
//! It must not act on stale state, which could end an embargo that was since extended, or serve someone since removed.
//! So in recovery it writes no new entry, serves no participant and re-seeds nobody. It takes back what it has signed
//! by itself, and an unsigned rest on its operator's word.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use caseledger_shared::{
    case::{Participant, not_found},
    chain::{ActorId, CaseId, NodeId, Now, Position},
    core::{Core, LinkId},
    refusal,
    refusal::{Refusal, Result},
    require,
    store::mentions_entry,
};

use serde::{Deserialize, Serialize};

use super::{Manager, duties::REPORTS_WAIT, keys::revoked_actors};

const RECOVERY: &str = "recovery";
/// These facts last as long as a recovery, so that any manager can release it: the nodes that have stated all their
/// cases, and the positions that they have stated past the ledger's tails.
const REPORTED: &str = "reported/";
pub(super) const CLAIMS: &str = "claim/";
/// A place is kept for each missing entry, and nothing vouches for how many an unsigned claim says there are.
const UNSIGNED_ENTRIES_MAX: i64 = 2_000_000;
/// Bounds what one actor can make a manager remember with cases that it does not have.
const CLAIMS_MAX: usize = 1_000_000;
/// A last batch that was cut off as torn may have been whole once, and so have reached a replica.
pub(super) const TORN_WAIT: Duration = REPORTS_WAIT;
/// A disk that was rolled back to a snapshot looks like any other, but only the newest snapshots have an entry this young.
const QUIET_AFTER: Duration = Duration::from_secs(60);
/// A replica that is up has dialled again and reported within this time, even if its last dial had to time out.
const REDIAL_WAIT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Recovery {
    /// Why the manager is in recovery, if it is.
    pub reason: Option<String>,
    claims_noted: BTreeMap<ActorId, usize>,
    /// How far each actor has shown that it knows a case. Only such an actor is asked for its entries.
    pub known: BTreeMap<(CaseId, ActorId), i32>,
    /// Signed positions that were taken back. One that did not fit would not fit a second time.
    pub tried: BTreeSet<Position>,
    /// Cases that are whole again, and may be owed entries of the manager's.
    pub completed: BTreeSet<CaseId>,
    pub torn: Vec<u8>,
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

pub struct Progress {
    pub reason: Option<String>,
    /// Every node that the log knows of or that has a link, with whether it has stated all its cases.
    pub nodes: BTreeMap<(ActorId, NodeId), bool>,
    /// The cases whose entries are still to come back.
    pub incomplete: Vec<CaseId>,
    pub unsigned: Vec<UnsignedRest>,
}

fn paused() -> Refusal {
    refusal!(Recovering, "the manager is making sure that it has all of this case from the replicas; try again shortly")
}

impl Manager {
    pub(super) fn load_recovery(&mut self) -> Result<()> {
        self.recovery.reason = self.base.store.get(RECOVERY)?;
        self.base.set_muted(self.recovery.reason.is_some());
        self.recovery.torn = self.base.take_torn();
        match (self.base.doubt(), &self.recovery.reason) {
            (Some(doubt), None) => self.enter_recovery(doubt),
            (_, Some(reason)) => tracing::warn!("still in recovery, since {reason}; see `caseledger recovery status`"),
            (None, None) => {}
        }
        Ok(())
    }

    pub fn enter_recovery(&mut self, reason: &str) {
        if self.recovery.reason.is_none() {
            tracing::warn!("in recovery, since {reason}; see `caseledger recovery status`");
            self.base.store.put(RECOVERY.into(), &reason);
            self.recovery.reason = Some(reason.into());
            self.recovery.tried.clear();
            self.base.set_muted(true);
            self.links.close_all();
        }
    }

    /// Enters or leaves recovery with another manager.
    pub(super) fn absorb_recovery(&mut self, name: &str) -> Result<()> {
        if name == RECOVERY {
            self.recovery.reason = self.base.store.get(RECOVERY)?;
            self.base.set_muted(self.recovery.reason.is_some());
            self.links.close_all();
            self.keys.rotations.clear();
            match &self.recovery.reason {
                Some(reason) => tracing::warn!("in recovery, since {reason}; see `caseledger recovery status`"),
                None => self.expiries = self.base.store.expiries()?.into_iter().collect(),
            }
        }
        Ok(())
    }

    pub(super) fn check_not_recovering(&self) -> Result<()> {
        require!(
            self.recovery.reason.is_none(),
            Recovering,
            "the manager is in recovery until its operator releases it; try again later"
        );
        Ok(())
    }

    /// Whether nothing may be written to the case, or said about it, for now.
    pub(super) fn is_paused(&mut self, case: CaseId) -> Result<bool> {
        Ok(self.recovery.reason.is_some() || self.base.store.case(case)?.is_some_and(|case| case.incomplete.is_some()))
    }

    pub(super) fn check_may_write(&mut self, case: CaseId, sender: &ActorId, now: Now) -> Result<()> {
        self.check_not_recovering()?;
        if self.is_paused(case)? || self.awaits_reports(case, Some(sender), now)? {
            let seat = self.base.store.case(case)?.and_then(|case| case.state.participant(sender));
            return Err(if seat.is_some_and(Participant::knows_of_case) { paused() } else { not_found(case) });
        }
        Ok(())
    }

    /// Just after a start, whether a node that has not reported could hold entries which this log has lost unnoticed.
    pub(super) fn awaits_reports(&mut self, id: CaseId, asker: Option<&ActorId>, now: Now) -> Result<bool> {
        let may_lack = now.uptime < self.started + TORN_WAIT
            && memchr::memmem::find(&self.recovery.torn, id.0.as_bytes()).is_some()
            || now.uptime < self.started + REDIAL_WAIT && self.is_quiet(id, asker, now)?;
        Ok(may_lack && !self.all_nodes_have_reported(id)?)
    }

    /// For one that is cut off it goes by the cut-off, which shows nothing of what came after.
    fn is_quiet(&mut self, id: CaseId, asker: Option<&ActorId>, now: Now) -> Result<bool> {
        let Some(case) = self.base.store.case(id)? else { return Ok(false) };
        let last = match asker.and_then(|asker| case.horizon(asker)).filter(|horizon| *horizon != case.tail) {
            Some(cut_off) => self.base.store.entry(id, cut_off.index)?.received_at,
            None => case.received_at,
        };
        Ok(last + QUIET_AFTER < now.wall)
    }

    /// Takes note of a node's position, for what it may have to give back.
    pub(super) fn note_claim(&mut self, link: LinkId, actor: &ActorId, case: CaseId, position: Position) -> Result<()> {
        let tail = self.base.store.case(case)?.map(|case| case.tail);
        // The torn bytes are the manager's own, so an entry among them vouches as a signature would.
        let is_past_tail = tail.map_or(-1, |tail| tail.index) < position.index;
        if is_past_tail && mentions_entry(&self.recovery.torn, case, position) {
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

    /// Does what was put off, and has every replica state its position afresh.
    pub(super) fn resume(&mut self, now: Now) -> Result<()> {
        self.expiries = self.base.store.expiries()?.into_iter().collect();
        self.keys.rotations.clear();
        let revoked = revoked_actors(self.base.wallet());
        let to_mend: BTreeSet<_> = self.base.store.cases_to_mend().collect();
        self.recovery.known.retain(|(case, _), _| to_mend.contains(case));
        for case in std::mem::take(&mut self.recovery.completed) {
            for actor in &revoked {
                self.record_master(case, actor, now)?;
            }
            self.do_duties(case, now)?;
        }
        self.links.close_all();
        self.follow_up_keys(now)
    }

    pub fn recovery_progress(&mut self) -> Result<Progress> {
        let mut nodes: BTreeMap<_, _> = self.known_nodes()?.into_iter().map(|node| (node, false)).collect();
        nodes.extend(self.links.greetings());
        nodes.extend(self.base.store.scan_all(REPORTED)?.into_iter().map(|(_, node)| (node, true)));
        let mut unsigned = Vec::new();
        for (_, rest) in self.base.store.scan_all::<UnsignedRest>(CLAIMS)? {
            let case = self.base.store.case(rest.case)?;
            let (held, is_strangers) = (
                case.map(|case| case.tail),
                case.is_some_and(|case| {
                    case.incomplete.is_none() && case.tail.index >= 0 && case.state.participant(&rest.actor).is_none()
                }),
            );
            if !is_strangers && held.map_or(-1, |held| held.index) < rest.claimed.index {
                unsigned.push(UnsignedRest { held, ..rest });
            }
        }
        Ok(Progress {
            reason: self.recovery.reason.clone(),
            nodes,
            incomplete: self.base.store.cases_to_mend().collect(),
            unsigned,
        })
    }

    /// Takes back the unsigned rest of one case, or of all. Every act in it is judged again, proofs included. It
    /// ends before the first entry in the manager's own name, which nothing proves.
    pub fn accept_unsigned(&mut self, only: Option<CaseId>, claimants: &[String]) -> Result<()> {
        let mut rests = self.recovery_progress()?.unsigned;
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

    pub fn release(&mut self, discard_unsigned: bool, now: Now) -> Result<()> {
        let progress = self.recovery_progress()?;
        require!(progress.reason.is_some(), WrongState, "the manager is not in recovery");
        require!(
            discard_unsigned || progress.unsigned.is_empty(),
            WrongState,
            "replicas hold entries that the manager lacks and has not signed; take them with `caseledger recovery accept`, \
             or have the replicas set them aside with --discard-unsigned"
        );
        for case in progress.incomplete {
            require!(
                discard_unsigned || self.unsigned_rest(case)?.is_none(),
                WrongState,
                "the accepted rest of {case} has not come yet; wait, or give it up with --discard-unsigned"
            );
            self.drop_unsigned(case)?;
        }
        self.base.store.forget(RECOVERY.into());
        for prefix in [REPORTED, CLAIMS] {
            for (rest, _) in self.base.store.scan_all::<serde::de::IgnoredAny>(prefix)? {
                self.base.store.forget(format!("{prefix}{rest}"));
            }
        }
        (self.recovery.reason, self.recovery.claims_noted) = Default::default();
        self.base.set_muted(false);
        tracing::info!("released from recovery");
        // A restart during the recovery has forgotten which cases came back.
        self.recovery.completed.extend(self.base.store.case_ids()?);
        self.resume(now)
    }
}
