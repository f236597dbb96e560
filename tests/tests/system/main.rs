//! The three programs, tested through their sockets, their files and their exits.
//!
//! Tests that need a tool or public data which a fresh machine lacks are ignored by default. CI runs them all.

mod access;
mod balancing;
mod cases;
mod clocks;
mod command;
mod compose;
mod confidentiality;
mod confirmations;
mod containers;
mod convergence;
mod database;
mod disks;
mod durability;
mod embargo;
mod export;
mod failover;
mod forks;
mod gossip;
mod history;
mod input;
mod keys;
mod ledger;
mod links;
mod manual;
mod metrics;
mod names;
mod page;
mod policy;
mod postgres;
mod quotas;
mod receiving;
mod recovery;
mod reflection;
mod scenarios;
mod sdk;
mod showing;
mod starts;
mod statements;
mod store;
mod values;
mod vectors;
