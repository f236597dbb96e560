//! The effects of a participant's status and of the case's.

use super::{
    command::Status,
    machines::{FixState, Machine, PublicState, ReportState},
    state::{CaseState, Role, SeatNumber},
};
use crate::{refusal::Result, require};

impl CaseState {
    pub(super) fn set_status(&mut self, sender: SeatNumber, status: &Status) -> Result<()> {
        let participant = &self.participants[sender];
        let actor = &participant.actor;
        let is_about_itself = status.subjects.iter().filter_map(|id| self.seat_named(id)).all(|seat| seat == sender);
        require!(is_about_itself, NotAllowed, "{actor} can state its own status only");
        let report = status.report.unwrap_or(participant.report);
        let fix = status.fix.unwrap_or(participant.fix);
        let deployment = status.deployment.unwrap_or(participant.deployment);
        participant.report.check_move(report)?;
        participant.fix.check_move(fix)?;
        participant.deployment.check_move(deployment)?;
        let is_vendor = participant.roles.contains(&Role::Vendor);
        if fix != participant.fix {
            require!(is_vendor, NotAllowed, "only a vendor has a fix to report on, and {actor} has no such role");
            let is_triaged = |state| matches!(state, ReportState::Accepted | ReportState::Deferred);
            require!(
                fix != FixState::Ready || is_triaged(report) || is_triaged(participant.report),
                WrongState,
                "the fix cannot be ready while the report is {}; first mark the report accepted or deferred",
                report.word()
            );
        }
        if deployment != participant.deployment {
            let is_deployer = participant.roles.contains(&Role::Deployer);
            require!(is_deployer, NotAllowed, "only a deployer deploys the fix, and {actor} has no such role");
            require!(
                !is_vendor || fix == FixState::Ready,
                WrongState,
                "a vendor cannot have deployed a fix that is not ready; first mark the fix ready"
            );
        }
        self.set_report(sender, report)?;
        (self.participants[sender].fix, self.participants[sender].deployment) = (fix, deployment);
        Ok(())
    }

    pub(super) fn set_report(&mut self, sender: SeatNumber, report: ReportState) -> Result<()> {
        if report == ReportState::Closed {
            return self.leave(sender);
        }
        self.participants[sender].report = report;
        Ok(())
    }

    pub(super) fn set_public(&mut self, public: PublicState) -> Result<()> {
        self.public.check_move(public)?;
        self.public = public;
        if public != PublicState::Unknown {
            self.end_embargo();
        }
        Ok(())
    }
}
