//! What the shell needs of a role.

use caseledger_shared::{
    chain::{ActorId, CaseId, Now},
    identity::{Grant, Manifest, PublicKey, Validation},
    refusal::Result,
    require,
};

use crate::{
    clock::{Belief, Purpose},
    gossip::{LinkId, Verified},
    ledger::Ledger,
    store::Absorbed,
};

/// A metric's name, its help and its value. A name that ends in `_total` is a counter's.
#[derive(Clone, Copy)]
pub struct Measure(pub &'static str, pub &'static str, pub u64);

/// How a node is doing, for its operator's page.
pub struct Health {
    pub summary: String,
    pub header: &'static [&'static str],
    pub rows: Vec<Vec<String>>,
}

impl Health {
    pub const ROWS_MAX: usize = 200;
}

/// A role's decisions. A method that takes `&mut self` may append to the log, unless [`crate::Reader`] offers it too.
pub trait Core: Send + 'static {
    /// "manager" or "replica".
    const SERVICE: &'static str;

    /// The role's own steps that append nothing.
    type Reader<'a>: From<&'a mut Self>;

    fn ledger(&self) -> &Ledger;

    fn ledger_mut(&mut self) -> &mut Ledger;

    /// Refuses while the node may say nothing of any case to a participant.
    fn check_serving(&self) -> Result<()> {
        Ok(())
    }

    /// The key that must have signed the actor's token, if the node serves the actor at all.
    fn key_of(&self, actor: &ActorId, purpose: Purpose) -> Result<PublicKey>;

    /// Looks at what has come due. Call it at every [`caseledger_shared::timing::TICK`], and then [`Core::work`].
    fn tick(&mut self, now: Now) -> Result<()>;

    /// Does one slice of the long jobs. Returns whether more may be left, in which case call it again.
    fn work(&mut self, now: Now) -> Result<bool>;

    /// Does a tick that has nothing to append, or else returns false. It spares a node on a shared log the writer
    /// lease.
    fn tick_if_idle(&mut self, _now: Now) -> bool {
        false
    }

    fn measures(&mut self) -> Vec<Measure>;

    fn health(&mut self) -> Result<Health>;

    /// Why this node's copy of the case may be false or out of date, if it may.
    fn warning(&mut self, case: CaseId) -> Result<Option<String>>;

    /// Acts on the masters that have been revoked or replaced. Call it in the same step as admitted their manifests.
    fn follow_up_keys(&mut self, now: Now) -> Result<()>;

    /// Acts on the manager's validations of positions that this node's chains do not hold. `link` has brought them.
    fn follow_up_unheld(&mut self, link: LinkId, validations: Vec<Validation>, now: Now) -> Result<()>;

    /// Records the rotation in the actor's cases, so that replicas can restore it if the manager loses data.
    fn record_rotation(&mut self, _manifest: &Manifest, _now: Now) -> Result<()> {
        Ok(())
    }

    /// Takes a manifest that someone has brought by hand.
    fn accept_published(&mut self, manifest: &Manifest, now: Now) -> Result<()> {
        // A refusal would tell anyone which keys a replica knows.
        _ = self.ledger_mut().admit_manifest(manifest);
        self.follow_up_keys(now)?;
        // The keyring may have had it from gossip, or while the cases had to wait.
        let is_current = self.ledger().keys.keyring().of_actor(&manifest.actor) == Some(manifest);
        let is_rotation = manifest.sequence > 1 && !manifest.is_revocation();
        if is_current && is_rotation { self.record_rotation(manifest, now) } else { Ok(()) }
    }

    fn accept_gossip(&mut self, link: LinkId, verified: Verified, now: Now) -> Result<()> {
        let unheld = self.ledger_mut().accept_gossip(link, verified, now)?;
        if !unheld.is_empty() {
            self.follow_up_unheld(link, unheld, now)?;
        }
        self.follow_up_keys(now)
    }

    /// Follows what another node has written to the log that they share. It appends nothing.
    fn absorb(&mut self, absorbed: &Absorbed) -> Result<()> {
        self.ledger_mut().absorb(absorbed)
    }

    /// At a clean stop, saves what is only saved now and then.
    fn flush(&mut self, now: Now) -> Result<()>;

    /// Whether a token that once verified still counts.
    fn check_grant(&self, grant: &Grant, purpose: Purpose, now: Now) -> Result<()> {
        let is_operators = grant.actor == *self.ledger().keys.actor();
        grant.check_expiry(self.ledger().belief().token_time(purpose, is_operators, now))?;
        require!(
            self.key_of(&grant.actor, purpose)? == grant.key,
            KeySuperseded,
            "the token's key has been superseded; make a new token with the new one"
        );
        // The operator is always served, and replicas may always link and report.
        if purpose == Purpose::Ledger && !is_operators { self.check_serving() } else { Ok(()) }
    }

    /// What the core that replaces this one in the same process must be told.
    fn handover(&self) -> Handover {
        Handover { belief: self.ledger().belief(), was_serving: self.check_serving().is_ok() }
    }
}

/// Where a log has been opened. A manager works out from it whether the log may have gone back in time.
#[derive(Clone, Default)]
pub struct Origin {
    /// Names the folder or the database. A copy usually has another name.
    pub home: String,
    /// Names this run of whatever keeps the log: the process, or the database server. No log goes back within a run.
    pub run: String,
    /// Set if this process had the log open before, and opens it again after a failure.
    pub handover: Option<Handover>,
}

#[derive(Clone, Copy)]
pub struct Handover {
    pub belief: Belief,
    pub was_serving: bool,
}
