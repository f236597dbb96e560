//! Any bytes as a log: it opens or is refused, and every entry is then read or named as damaged.

#![no_main]

#[allow(dead_code)]
mod disk;

use std::sync::Arc;

use caseledger_ledger::{CaseStore, Tuning};

/// Puts each record's checksum right, so that what is inside it is reached. Its batch then reads as damaged, and is
/// salvaged.
fn reseal(mut bytes: &mut [u8]) -> Option<()> {
    bytes.split_off_mut(..16)?;
    loop {
        if bytes.first() == Some(&0xff) {
            bytes.split_off_mut(..16)?;
        }
        let header = bytes.split_off_mut(..8)?;
        let body = bytes.split_off_mut(..u32::from_le_bytes(*header.first_chunk()?) as usize)?;
        // A place is kept for each entry that a checksummed index says is missing, and billions would not fit.
        if let ([2 | 5 | 6, ..], Some(high)) = (&*body.get(..1)?.to_vec(), body.get_mut(18..21)) {
            high.fill(0);
        }
        header[4..].copy_from_slice(&crc32fast::hash(body).to_le_bytes());
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for is_resealed in [false, true] {
        let (disk, mut bytes) = (Arc::new(disk::FakeDisk::default()), bytes.to_vec());
        if is_resealed {
            reseal(&mut bytes);
        }
        disk.0.lock().segments.insert(0, (bytes, 0));
        let Ok(mut store) = CaseStore::open(disk, Arc::new(disk::FakeIndex::default()), Tuning::default()) else {
            continue;
        };
        for case in store.case_ids().unwrap() {
            for index in 0..=store.case(case).unwrap().unwrap().tail.index {
                assert!(
                    store
                        .unfiltered()
                        .entry(case, index)
                        .iter()
                        .all(|entry| (entry.case, entry.index) == (case, index))
                );
            }
        }
    }
});
