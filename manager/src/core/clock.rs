//! When the manager believes its wall clock.
//!
//! An entry's date and an embargo's end cannot be taken back, so neither rests on one reading of one clock. The wall
//! clock is believed while it agrees with the last believed time plus uptime. Otherwise it is *in doubt*, and the
//! manager goes on from that time until its witnesses or its operator confirm the clock, or the clock comes back.

use std::time::Duration;

use caseledger_shared::{
    chain::{Now, Time},
    core::{Base, Belief, clocks_agree},
    refusal::Result,
    store::{Mark, Store},
};

use super::witnesses::REDIAL_WAIT;

/// The last time that a manager believed.
const BELIEVED: &str = "believed-time";
/// A manager in doubt writes this. Another on the same database answers by writing the time that it believes.
const QUESTION: &str = "time-wanted";

/// Nodes on one machine share one clock, and agree on its every blip. So a jump must last this long to be believed.
const JUMP_LASTS: Duration = Duration::from_secs(10);
/// With nobody to ask, it must last this long.
const UNWITNESSED_JUMP_LASTS: Duration = Duration::from_secs(600);
/// Moving the anchor follows the drift of uptime. Moving it more often would let small jumps add up unnoticed.
const ANCHOR_LIFETIME: Duration = Duration::from_secs(3600);
/// While the log grows, the time is saved this often. An idle log does not grow for it.
const SAVE_INTERVAL: Duration = Duration::from_secs(60);

/// What a witness makes of the manager's wall clock. Of an actor's links, the greatest counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Vote {
    /// Its replica states no clock.
    Abstains,
    Disagrees,
    Agrees,
}

impl Vote {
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
pub(super) struct Clock {
    doubt: Option<Doubt>,
    /// What another manager has just said that it believes.
    told: Option<Time>,
    is_wanted: bool,
    /// When the time was last saved, and where the log then ended.
    saved: Option<(Duration, Mark)>,
}

impl Clock {
    pub fn last_believed(store: &Store) -> Result<Option<Time>> {
        store.get(BELIEVED)
    }

    /// Whether the manager has said that it doubts its clock, and still does.
    pub fn is_in_doubt(&self) -> bool {
        self.doubt.as_ref().is_some_and(|doubt| doubt.has_been_logged)
    }

    /// Follows a fact that another manager has written.
    pub fn absorb(&mut self, store: &Store, name: &str) -> Result<()> {
        match name {
            BELIEVED => {
                self.told = Self::last_believed(store)?;
                // Two managers must not take each other's saving for growth.
                self.saved = self.saved.map(|(at, _)| (at, store.end()));
            }
            QUESTION => self.is_wanted = true,
            _ => {}
        }
        Ok(())
    }

    /// `votes` has one for each of the `witnesses` that is linked. It is called only if the clock is in doubt.
    pub fn review(&mut self, base: &mut Base, votes: impl FnOnce() -> Vec<Vote>, witnesses: usize, now: Now) {
        if let Some(told) = self.told.take()
            && base.belief().doubts(now)
        {
            base.set_belief(Belief::Anchored(Now { wall: told, ..now }));
        }
        if !base.belief().doubts(now) {
            return self.keep_believing(base, now);
        }
        let is_unconfirmed = matches!(base.belief(), Belief::Unconfirmed(_));
        self.doubt.take_if(|doubt| !clocks_agree(doubt.reading.wall_at(now.uptime), now.wall));
        let doubt = self.doubt.get_or_insert_with(|| {
            base.store.put(QUESTION.into(), &true);
            Doubt { reading: now, is_from_start: is_unconfirmed, has_been_logged: false }
        });
        let (votes, lasted) = (votes(), now.uptime.saturating_sub(doubt.reading.uptime));
        let against = votes.iter().filter(|vote| **vote == Vote::Disagrees).count();
        let is_for = |vote: &&Vote| match vote {
            Vote::Agrees => doubt.is_from_start || lasted >= JUMP_LASTS,
            Vote::Abstains => against == 0 && (doubt.is_from_start || lasted >= UNWITNESSED_JUMP_LASTS),
            Vote::Disagrees => false,
        };
        if !votes.is_empty() && 2 * votes.iter().filter(is_for).count() >= votes.len() {
            return self.confirm(base, now);
        }
        if let Belief::Unconfirmed(anchor) = base.belief() {
            // Every witness gets time to speak.
            if against == 0 || lasted < REDIAL_WAIT {
                return;
            }
            // The anchor may be old, and going on from it revives expired tokens. No minority can bring that about.
            if 2 * against > witnesses {
                base.set_belief(Belief::Anchored(anchor));
            }
        }
        if !std::mem::replace(&mut doubt.has_been_logged, true) {
            tracing::error!(
                "the clock reads {}, which is in doubt: by the last time that was believed, it is {}; correct the \
                 clock, or run `caseledger recovery confirm-clock`",
                now.wall,
                base.belief().time(now)
            );
        }
    }

    /// Believes the wall clock from here on.
    pub fn confirm(&mut self, base: &mut Base, now: Now) {
        base.set_belief(Belief::Anchored(now));
        self.is_wanted = true;
        self.keep_believing(base, now);
    }

    fn keep_believing(&mut self, base: &mut Base, now: Now) {
        if self.doubt.take().is_some_and(|doubt| doubt.has_been_logged) {
            tracing::info!("the clock is believed again");
        }
        if !matches!(base.belief(), Belief::Anchored(anchor) if now.uptime < anchor.uptime + ANCHOR_LIFETIME) {
            base.set_belief(Belief::Anchored(now));
        }
        let is_due = self.saved.is_none_or(|(at, end)| now.uptime >= at + SAVE_INTERVAL && base.store.end() != end);
        if std::mem::take(&mut self.is_wanted) || is_due {
            self.save(base, now);
        }
    }

    /// Records the time, unless it is in doubt. The next start goes on from it.
    pub fn save(&mut self, base: &mut Base, now: Now) {
        if !base.belief().doubts(now) {
            base.store.put(BELIEVED.into(), &now.wall);
            self.saved = Some((now.uptime, base.store.end()));
        }
    }
}
