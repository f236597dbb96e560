//! The repair ledger, which keeps a connection from drawing the same manifest twice. The idea is xahaud's.

use foldhash::HashMap;

use super::{keys::PublicKey, manifest::Manifest};

const ROWS_MAX: usize = 256;

/// The highest sequence of each master that has been sent on one connection as a repair.
#[derive(Default)]
pub struct RepairLedger(HashMap<PublicKey, u32>);

impl RepairLedger {
    pub fn allows(&self, manifest: &Manifest) -> bool {
        self.0.get(&manifest.master_key).is_none_or(|sent| *sent < manifest.sequence)
    }

    pub fn record(&mut self, manifest: &Manifest) {
        if self.0.len() == ROWS_MAX && !self.0.contains_key(&manifest.master_key) {
            self.0.clear();
        }
        self.0.insert(manifest.master_key, manifest.sequence);
    }
}
