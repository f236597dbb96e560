//! When the manager believes its wall clock.
//!
//! An entry's date and an embargo's end cannot be undone, so neither rests on one reading of one clock. The wall
//! clock is believed while it agrees with the last believed time plus uptime. Otherwise it is *in doubt*, and the
//! manager goes on from that time until its witnesses or its operator confirm the clock, or the clock comes back.

use std::time::Duration;

use caseledger_ledger::{Belief, CaseStore, Ledger, clocks_agree, schema::Key};
use caseledger_shared::{
    chain::{Now, Time},
    refusal::Result,
    timing::{JUMP_LASTS, REDIAL_WAIT, UNWITNESSED_JUMP_LASTS},
};
use caseledger_store::LogOffset;

/// Moving the anchor follows the drift of uptime. Moving it more often would let small jumps add up unnoticed.
const ANCHOR_LIFETIME: Duration = Duration::from_secs(3600);
/// While the log grows, the time is saved this often. An idle log does not grow for it.
const SAVE_INTERVAL: Duration = Duration::from_secs(60);

/// What a witness makes of the manager's wall clock. Of an actor's links, the greatest counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Opinion {
    /// Its replica states no clock.
    Abstains,
    Disagrees,
    Agrees,
}

impl Opinion {
    pub fn of(stated: Option<Now>, now: Now) -> Self {
        match stated {
            None => Self::Abstains,
            Some(stated) if clocks_agree(stated.wall_at(now.uptime), now.wall) => Self::Agrees,
            Some(_) => Self::Disagrees,
        }
    }
}

struct Doubt {
    /// The reading that raised it.
    reading: Now,
    /// The clock has been in doubt ever since the start, so this is no jump.
    is_from_start: bool,
    has_been_logged: bool,
}

#[derive(Default)]
pub struct Clock {
    doubt: Option<Doubt>,
    /// What another manager has just said that it believes.
    told: Option<Time>,
    is_wanted: bool,
    /// When the time was last saved, and where the log then ended.
    saved: Option<(Duration, LogOffset)>,
}

impl Clock {
    pub fn last_believed(store: &CaseStore) -> Result<Option<Time>> {
        store.get(Key::BelievedTime)
    }

    /// Whether the manager has said that it doubts its clock, and still does.
    pub fn is_in_doubt(&self) -> bool {
        self.doubt.as_ref().is_some_and(|doubt| doubt.has_been_logged)
    }

    pub fn is_settled(&self, ledger: &Ledger, now: Now) -> bool {
        !self.is_wanted && self.doubt.is_none() && !ledger.belief().doubts(now)
    }

    /// Takes note of the time that another manager has written.
    pub fn absorb_believed(&mut self, store: &CaseStore) -> Result<()> {
        self.told = Self::last_believed(store)?;
        // Two managers must not take each other's saving for growth.
        self.saved = self.saved.map(|(at, _)| (at, store.end()));
        Ok(())
    }

    /// Has the next review answer another manager that doubts its clock.
    pub fn absorb_question(&mut self) {
        self.is_wanted = true;
    }

    /// `opinions` has one for each of the `witnesses` that is linked. It is called only if the clock is in doubt.
    pub fn review(&mut self, ledger: &mut Ledger, opinions: impl FnOnce() -> Vec<Opinion>, witnesses: usize, now: Now) {
        if let Some(told) = self.told.take()
            && ledger.belief().doubts(now)
        {
            ledger.set_belief(Belief::Anchored(Now { wall: told, ..now }));
        }
        if !ledger.belief().doubts(now) {
            return self.keep_believing(ledger, now);
        }
        let is_unconfirmed = matches!(ledger.belief(), Belief::Unconfirmed(_));
        self.doubt.take_if(|doubt| !clocks_agree(doubt.reading.wall_at(now.uptime), now.wall));
        let doubt = self.doubt.get_or_insert_with(|| {
            ledger.store.put(Key::TimeWanted, &true);
            Doubt { reading: now, is_from_start: is_unconfirmed, has_been_logged: false }
        });
        let (opinions, lasted) = (opinions(), now.uptime.saturating_sub(doubt.reading.uptime));
        let against = opinions.iter().filter(|opinion| **opinion == Opinion::Disagrees).count();
        let is_for = |opinion: &&Opinion| match opinion {
            Opinion::Agrees => doubt.is_from_start || lasted >= JUMP_LASTS,
            Opinion::Abstains => against == 0 && (doubt.is_from_start || lasted >= UNWITNESSED_JUMP_LASTS),
            Opinion::Disagrees => false,
        };
        if !opinions.is_empty() && 2 * opinions.iter().filter(is_for).count() >= opinions.len() {
            return self.confirm(ledger, now);
        }
        if let Belief::Unconfirmed(anchor) = ledger.belief() {
            // Every witness gets time to speak.
            if against == 0 || lasted < REDIAL_WAIT {
                return;
            }
            // The anchor may be old, and going on from it revives expired tokens. No minority can bring that about.
            if 2 * against > witnesses {
                ledger.set_belief(Belief::Anchored(anchor));
            }
        }
        if !std::mem::replace(&mut doubt.has_been_logged, true) {
            tracing::error!(
                "the clock reads {}, which is in doubt: by the last time that was believed, it is {}; correct the \
                 clock, or run `caseledger recovery confirm-clock`",
                now.wall,
                ledger.belief().time(now)
            );
        }
    }

    /// Believes the wall clock from here on.
    pub fn confirm(&mut self, ledger: &mut Ledger, now: Now) {
        ledger.set_belief(Belief::Anchored(now));
        self.is_wanted = true;
        self.keep_believing(ledger, now);
    }

    fn keep_believing(&mut self, ledger: &mut Ledger, now: Now) {
        if self.doubt.take().is_some_and(|doubt| doubt.has_been_logged) {
            tracing::info!("the clock is believed again");
        }
        if !matches!(ledger.belief(), Belief::Anchored(anchor) if now.uptime < anchor.uptime + ANCHOR_LIFETIME) {
            ledger.set_belief(Belief::Anchored(now));
        }
        let is_due = self.saved.is_none_or(|(at, end)| now.uptime >= at + SAVE_INTERVAL && ledger.store.end() != end);
        if std::mem::take(&mut self.is_wanted) || is_due {
            self.save(ledger, now);
        }
    }

    /// Records the time, unless it is in doubt. The next start goes on from it.
    pub fn save(&mut self, ledger: &mut Ledger, now: Now) {
        if !ledger.belief().doubts(now) {
            ledger.store.put(Key::BelievedTime, &now.wall);
            self.saved = Some((now.uptime, ledger.store.end()));
        }
    }
}
