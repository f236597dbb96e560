//! The store on a disk that tears, rots and fails, at every place that it can.

use std::{fs, sync::Arc};

use case_manager::core::{Manager, NewCase};
use caseledger_ledger::{CaseStore, Core, Findings, Repaired, Tuning};
use caseledger_shared::{
    case::Draft,
    chain::{CaseId, Entry, Now},
    identity::{Identity, Manifest, Policy, SecretKey},
    refusal::Reason,
};
use caseledger_store::{Disk, LogOffset};
use caseledger_tests::{FakeDisk, FakeIndex, Platters};
use uuid::Uuid;

use crate::{
    disasters::flip_bit,
    machine::{Machine, TUNING},
};

const CASE: CaseId = CaseId(Uuid::from_u128(1));

/// A manager's log of two segments, with one entry in each batch.
struct Written {
    disk: Platters,
    entries: Vec<Entry>,
    last_batch: LogOffset,
}

fn write_log() -> Written {
    let ([master, signing], now) = ([[1; 32], [2; 32]].map(SecretKey::from_seed), Now::default());
    let manifest = Manifest::issue("https://manager.example".parse().unwrap(), &master, 1, &signing, Policy::default());
    let mut machine = Machine::<Manager, ()>::new(Identity::new(manifest.unwrap(), signing).unwrap(), Uuid::nil());
    machine.boot(None, |store, setup| Manager::open(store, setup, &Default::default(), [0; 32], now).unwrap());
    let (actor, mut last_batch) = (machine.identity.actor().clone(), LogOffset::default());
    let new = NewCase { case: CASE, name: "stored".into(), id: None, owner: None, owner_roles: Vec::new() };
    machine.core.as_mut().unwrap().create_case(&actor, new, now).unwrap();
    for number in 1..60 {
        machine.commit();
        let (manager, note) = (machine.core.as_mut().unwrap(), r#"{"type":"Add","object":{"type":"Note"}}"#);
        last_batch = manager.ledger_mut().store.end();
        let draft = Draft::parse(CASE, note, &actor, now.wall, || Uuid::from_u128(number)).unwrap();
        manager.submit(&actor, vec![draft.into()], now).pop().unwrap().unwrap();
    }
    machine.commit();
    machine.disk.set_high_water(last_batch).unwrap();
    let entries = (0..60)
        .map(|index| machine.core.as_mut().unwrap().ledger_mut().store.unfiltered().entry(CASE, index).unwrap())
        .collect();
    assert_eq!(last_batch.segment(), 1);
    Written { disk: machine.disk.0.lock().clone(), entries, last_batch }
}

impl Written {
    fn end(&self, segment: u32) -> usize {
        self.disk.segments[&segment].0.len()
    }

    /// Opens a harmed copy. Returns what was found and how many entries can be read, each of which must be true.
    fn reopen(&self, segment: u32, harm: impl FnOnce(&mut Vec<u8>)) -> (Findings, usize, Platters) {
        let disk = Arc::new(FakeDisk(self.disk.clone().into()));
        harm(&mut disk.0.lock().segments.get_mut(&segment).unwrap().0);
        let mut store = CaseStore::open(disk.clone(), Arc::new(FakeIndex::default()), TUNING).unwrap();
        let read =
            self.entries.iter().filter_map(|entry| Some((store.unfiltered().entry(CASE, entry.index).ok()?, entry)));
        let count = read.inspect(|(read, written)| assert_eq!(read, *written)).count();
        (store.take_findings(), count, disk.0.lock().clone())
    }

    /// Harm at `at` must be named, and cost no more than the `reach` entries that it touches.
    fn assert_named(&self, at: LogOffset, reach: usize, harm: impl FnOnce(&mut Vec<u8>)) {
        let (findings, count, _) = self.reopen(at.segment(), harm);
        assert!(findings.damage.iter().any(|damage| (damage.from..damage.to).contains(&at)), "{at}: {findings:?}");
        assert!(count + reach >= self.entries.len(), "{at} costs {} entries", self.entries.len() - count);
    }
}

#[test]
fn a_last_batch_that_is_cut_at_any_byte_costs_nothing_that_was_acknowledged() {
    let log = write_log();
    for cut in log.last_batch.offset() as usize + 1..log.end(1) {
        for is_zeroed in [false, true] {
            let (findings, count, disk) =
                log.reopen(1, |bytes| if is_zeroed { bytes[cut..].fill(0) } else { bytes.truncate(cut) });
            assert!(findings.damage.is_empty() && count == log.entries.len() - 1, "cut at {cut}");
            assert_eq!(
                (disk.kept_aside, disk.segments[&1].0.len() as u64),
                (vec![findings.torn], log.last_batch.offset())
            );
        }
    }
}

#[test]
fn a_log_that_is_cut_below_the_mark_is_not_taken_to_end_there() {
    let log = write_log();
    for segment in 0..2 {
        for cut in (16..if segment == 0 { log.end(0) } else { log.last_batch.offset() as usize }).step_by(211) {
            log.assert_named(LogOffset::start_of(segment) + cut, log.entries.len(), |bytes| bytes.truncate(cut));
        }
    }
}

#[test]
fn a_flipped_bit_or_a_zeroed_block_is_named_and_costs_only_the_entries_that_it_touches() {
    let mut log = write_log();
    // A later whole batch is proof enough, with no mark.
    for high_water in [LogOffset::default(), LogOffset::start_of(1) + log.end(1)] {
        log.disk.high_water = high_water;
        let places = (0..2)
            .flat_map(|segment| (16..log.end(segment)).step_by(97).map(move |at| LogOffset::start_of(segment) + at));
        for at in places.filter(|at| *at < log.last_batch.max(high_water)) {
            let (place, end) = (at.offset() as usize, log.end(at.segment()));
            log.assert_named(at, 1, |bytes| bytes[place] ^= 1 << (place % 8));
            if place % 5 == 0
                && log.disk.segments[&at.segment()].0[place] != 0
                && at + 4096 < log.last_batch.max(high_water)
            {
                log.assert_named(at, 10, |bytes| bytes[place..end.min(place + 4096)].fill(0));
            }
        }
    }
}

#[test]
fn a_damaged_last_batch_above_the_mark_is_set_aside() {
    let log = write_log();
    for place in (log.last_batch.offset() as usize..log.end(1)).step_by(7) {
        let (findings, count, disk) = log.reopen(1, |bytes| bytes[place] ^= 4);
        assert_eq!((findings.damage.len(), count, disk.kept_aside.len()), (0, log.entries.len() - 1, 1));
    }
}

#[test]
fn a_store_that_is_opened_again_after_a_failed_write_goes_past_earlier_damage() {
    let log = write_log();
    let disk = Arc::new(FakeDisk(log.disk.clone().into()));
    disk.0.lock().segments.get_mut(&0).unwrap().0[log.end(0) / 4] ^= 1;
    let store = CaseStore::open(disk, Arc::new(FakeIndex::default()), TUNING).unwrap();
    // The last batch stands for one whose sync has failed.
    let mut again = store.reopen(log.last_batch).unwrap();
    assert_eq!((again.written_end(), again.end()), (log.last_batch, log.last_batch));
    assert_eq!(again.case(CASE).unwrap().unwrap().tail, log.entries[58].position());
}

#[test]
fn a_start_replays_a_rewind_to_an_entry_that_has_been_damaged_since() {
    let log = write_log();
    let (disk, index) = (Arc::new(FakeDisk(log.disk.into())), Arc::new(FakeIndex::default()));
    let open = || CaseStore::open(disk.clone(), index.clone(), Tuning { checkpoint_records: 10, ..TUNING }).unwrap();
    let mut store = open();
    let seed = store.case(CASE).unwrap().unwrap().state.seed.clone();
    store.rewind(seed, 2).unwrap();
    store.take_batch().unwrap().0.commit(&*disk).unwrap();
    assert!(flip_bit(&disk, CASE, log.entries[2].position(), 100));

    let mut store = open();
    let case = store.case(CASE).unwrap().unwrap();
    assert_eq!((case.tail, case.highest_missing()), (log.entries[2].position(), Some((2, 2))));
    assert!(matches!(store.repair(&log.entries[2], None), Ok(Repaired::Completed(_))));
    assert_eq!(store.case(CASE).unwrap().unwrap().state.name, "stored");
}

#[test]
fn more_damage_in_a_stretch_that_has_been_dealt_with_is_new_damage() {
    // Entries 10 and 11 are batches of their own, next to each other. Entry 0 shares its batch with the keys.
    for (first, second) in [(10, Some(11)), (0, None)] {
        let log = write_log();
        let disk = Arc::new(FakeDisk(log.disk.into()));
        let is_new = || {
            let mut store = CaseStore::open(disk.clone(), Arc::new(FakeIndex::default()), TUNING).unwrap();
            let damage = store.take_findings().damage.remove(0);
            let is_new = !store.has_dealt_with(&damage).unwrap();
            store.note_damage_found(&damage).unwrap();
            store.take_batch().unwrap().0.commit(&*disk).unwrap();
            is_new
        };
        assert!(flip_bit(&disk, CASE, log.entries[first].position(), 100));
        assert_eq!([is_new(), is_new()], [true, false]);
        match second {
            Some(second) => assert!(flip_bit(&disk, CASE, log.entries[second].position(), 100)),
            None => disk.0.lock().segments.get_mut(&0).unwrap().0[60] ^= 1,
        }
        assert_eq!([is_new(), is_new()], [true, false]);
    }
}

#[test]
fn a_disk_that_does_not_answer_is_logged_and_is_not_damage() {
    let log = write_log();
    let disk = Arc::new(FakeDisk(log.disk.into()));
    let open = || CaseStore::open(disk.clone(), Arc::new(FakeIndex::default()), TUNING);
    let mut store = open().unwrap();
    let plan = store.unfiltered().plan_all(CASE).unwrap().remove(0);
    let said = tempfile::NamedTempFile::new().unwrap();
    let _logging =
        tracing::subscriber::set_default(tracing_subscriber::fmt().with_writer(said.reopen().unwrap()).finish());

    disk.0.lock().fails_reads = true;
    let failures = [
        store.unfiltered().entry(CASE, 3).err(),
        store.holds(CASE, log.entries[5].position()).err(),
        plan.read(&*disk).next().unwrap().err(),
    ];
    assert_eq!(failures.map(|failure| failure.map(|failure| failure.reason)), [Some(Reason::DiskFailed); 3]);
    assert_eq!(fs::read_to_string(said.path()).unwrap().matches("the disk does not answer").count(), 3);
    assert!(!store.needs_repair(CASE));
    assert!(open().is_err_and(|error| error.to_string().contains("does not answer")));

    disk.0.lock().fails_reads = false;
    assert_eq!(store.unfiltered().entry(CASE, 3).unwrap(), log.entries[3]);
}
