//! The rules of a case and of its quorum, on the manager's own core, in memory and on a fake clock.
//!
//! `world` gives the tests the same steps as the whole-system tests take over gRPC. The cursors and the quotas are
//! tested beside their code. It leaves out faults, which the simulation has.

mod embargo;
mod intent;
mod membership;
mod quorum;
mod status;
mod world;
