//! What either store must do, with no node around it: on real files, or on PostgreSQL if `CASELEDGER_TEST_STORE` is
//! set.

use std::{collections::BTreeMap, fs, sync::Arc};

use anyhow::{Result, ensure};
use case_manager::{
    core::{Manager, NewCase},
    postgres::Postgres,
};
use caseledger_client::dial::DialArgs;
use caseledger_ledger::{
    CaseStore, Core, Disclosure, Origin, Repaired, RetryKey, Setup, Tuning,
    schema::{Key, Kind, Prefix},
};
use caseledger_node::{SharedLog, copy_log};
use caseledger_shared::{
    case::Draft,
    chain::{CaseId, Entry, Now, Position},
    identity::{Identity, Manifest, Policy, SecretKey},
};
use caseledger_store::{Batch, Files, FjallIndex, LogOffset};
use caseledger_tests::*;
use tempfile::TempDir;
use uuid::Uuid;

/// Small enough that a short test rolls segments, checkpoints and evicts cases.
const TUNING: Tuning =
    Tuning { segment_bytes: 24 << 10, checkpoint_records: 60, case_cache_bytes: 6 << 10, slice_work: 150 };

fn case(number: u8) -> CaseId {
    CaseId(Uuid::from_u128(number.into()))
}

/// Where a store keeps its log.
struct Backing {
    folder: TempDir,
    database: Option<(String, Postgres)>,
}

impl Backing {
    fn new() -> Self {
        let database = new_database().map(|url| (url.clone(), Postgres::new(&url, &DialArgs::default()).unwrap()));
        Self { folder: tempfile::tempdir().unwrap(), database }
    }

    async fn try_open(&mut self) -> Result<CaseStore> {
        let (files, index) = (Files::open(self.folder.path())?, FjallIndex::open(&self.folder.path().join("index"))?);
        let mut store = CaseStore::open(Arc::new(files), Arc::new(index), TUNING)?;
        if let Some((_, log)) = &mut self.database {
            log.connect(Arc::default(), true).await?;
            ensure!(copy_log(log, &mut store).await?, "the database lacks part of the copy");
        }
        Ok(store)
    }

    async fn open(&mut self) -> Writer {
        let [master, signing] = [[1; 32], [2; 32]].map(SecretKey::from_seed);
        let actor = "https://manager.example".parse().unwrap();
        let manifest =
            Manifest::issue(actor, &master, 1, &signing, Policy { validates: false, allow_unsigned: true }).unwrap();
        let identity = Identity::new(manifest.clone(), signing).unwrap();
        let setup = Setup {
            identity,
            node: Uuid::nil(),
            manager: manifest,
            pins: Vec::new(),
            revocations: Vec::new(),
            disclosure: Disclosure::default(),
        };
        Writer(
            Manager::open(self.try_open().await.unwrap(), setup, &Origin::default(), [0; 32], Now::default()).unwrap(),
        )
    }

    /// Leaves only the truth: the log's files, or the database.
    fn drop_caches(&mut self) {
        match self.database {
            Some(_) => self.folder = tempfile::tempdir().unwrap(),
            None => fs::remove_dir_all(self.folder.path().join("index")).unwrap(),
        }
    }

    async fn commit(&mut self, store: &mut CaseStore) -> Option<Batch> {
        let (last, (batch, _)) = (store.last_batch(), store.take_batch()?);
        if let Some((_, log)) = &mut self.database {
            log.append(last, &batch).await.unwrap();
        }
        batch.commit(&**store.disk()).unwrap();
        store.disk().set_high_water(batch.end()).unwrap();
        store.batch_written(batch.clone());
        store.checkpoint().unwrap();
        Some(batch)
    }

    /// Puts other bytes where the truth has this batch, which must be the last.
    fn overwrite(&self, batch: &Batch, bytes: &[u8]) {
        match &self.database {
            Some((url, _)) => {
                let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
                let change =
                    format!("UPDATE caseledger_batches SET bytes = '\\x{hex}' WHERE place = {}", batch.header().at.0);
                assert_eq!(succeed(command("psql").args([url, "-c", &change])).trim(), "UPDATE 1");
            }
            None => {
                let path = self.folder.path().join("log").join(batch.start().file_name());
                fs::write(&path, [&fs::read(&path).unwrap()[..batch.start().offset() as usize], bytes].concat())
                    .unwrap();
            }
        }
    }
}

/// A manager's core, only as a source of true entries.
struct Writer(Manager);

impl Writer {
    fn store(&mut self) -> &mut CaseStore {
        &mut self.0.ledger_mut().store
    }

    fn create(&mut self, case: CaseId) -> Entry {
        let new = NewCase { case, name: "stored".into(), id: None, owner: None, owner_roles: Vec::new() };
        let actor = self.0.ledger().keys.actor().clone();
        self.0.create_case(&actor, new, Now::default()).unwrap();
        self.store().unfiltered().entry(case, 0).unwrap()
    }

    /// A report also changes the case's state.
    fn add(&mut self, case: CaseId, id: u64, kind: &str, bytes: usize) -> Entry {
        let (actor, now) = (self.0.ledger().keys.actor().clone(), Now::default());
        let text = format!(r#"{{"type":"Add","object":{{"type":"{kind}","content":"{}"}}}}"#, "é".repeat(bytes / 2));
        let draft = Draft::parse(case, &text, &actor, now.wall, || Uuid::from_u128(id.into())).unwrap();
        let receipt = self.0.submit(&actor, vec![draft.into()], now).remove(0).unwrap();
        self.store().unfiltered().entry(case, receipt.position.unwrap().index).unwrap()
    }
}

/// All that a store should hold.
#[derive(Clone, Default)]
struct Model {
    chains: BTreeMap<CaseId, Vec<Entry>>,
    /// Under a kind of key that a manager never uses.
    metadata: BTreeMap<String, u64>,
}

impl Model {
    fn check(&self, writer: &mut Writer) {
        let (actor, store) = (writer.0.ledger().keys.actor().clone(), writer.store());
        assert_eq!(store.case_ids().unwrap(), Vec::from_iter(self.chains.keys().copied()));
        assert_eq!(store.cases_of(&actor, "", usize::MAX).unwrap().len(), self.chains.len());
        assert_eq!(BTreeMap::from_iter(store.scan_all(&Prefix::all(Kind::Abandoned)).unwrap()), self.metadata);
        for (id, chain) in &self.chains {
            let pages = store.unfiltered().plan_all(*id).unwrap().into_iter();
            assert_eq!(
                &pages.flat_map(|page| page.read(&**store.disk())).collect::<Result<Vec<_>, _>>().unwrap(),
                chain
            );
            let reports = chain.iter().filter(|entry| entry.payload.as_str().contains("VulnerabilityReport"));
            let held = store.case(*id).unwrap().unwrap();
            assert_eq!((held.tail, held.state.reports.len()), (chain[chain.len() - 1].position(), reports.count()));
            for entry in &chain[1..] {
                let first = store.retried(RetryKey::new(&actor, &entry.object_id), &entry.object_id).unwrap();
                assert_eq!(first.as_ref(), Some(entry));
                assert!(store.holds(*id, entry.position()).unwrap());
                assert!(!store.holds(*id, Position { hash: entry.previous, ..entry.position() }).unwrap());
            }
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn whatever_was_committed_comes_back_whole_and_nothing_else_does() {
    for seed in 0..2 {
        let (mut backing, mut random) = (Backing::new(), fastrand::Rng::with_seed(seed));
        let (mut writer, mut model, mut committed) = (backing.open().await, Model::default(), Model::default());
        for step in 0..400 {
            let (id, name) = (case(random.u8(1..6)), case(random.u8(..9)));
            let Some(chain) = model.chains.get_mut(&id) else {
                model.chains.insert(id, vec![writer.create(id)]);
                continue;
            };
            match random.u8(..40) {
                0..20 => chain.push(writer.add(id, step, "Note", random.usize(..2000))),
                20..23 => chain.push(writer.add(id, step, "VulnerabilityReport", 10)),
                23..26 => {
                    writer.store().put(Key::Abandoned(name), &step);
                    model.metadata.insert(name.to_string(), step);
                }
                26 => {
                    writer.store().forget(Key::Abandoned(name));
                    model.metadata.remove(&name.to_string());
                }
                27 => {
                    chain.truncate(random.usize(1..=chain.len()));
                    let seed = writer.store().case(id).unwrap().unwrap().state.seed.clone();
                    writer.store().rewind(seed, chain.len() as i32 - 1).unwrap();
                }
                28..38 => {
                    backing.commit(writer.store()).await;
                    committed = model.clone();
                }
                crash => {
                    drop(writer);
                    if crash == 38 {
                        backing.drop_caches();
                    }
                    (writer, model) = (backing.open().await, committed.clone());
                    model.check(&mut writer);
                }
            }
        }
        backing.commit(writer.store()).await;
        assert!(writer.store().end().segment() > 2, "the log has not rolled");
        model.check(&mut writer);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_batch_of_the_largest_entries_comes_back() {
    let mut backing = Backing::new();
    let mut writer = backing.open().await;
    let mut chain = vec![writer.create(case(1))];
    for id in 0..4 {
        chain.push(writer.add(case(1), id, "Note", (3 << 20) - 1024));
        if id != 1 {
            backing.commit(writer.store()).await;
        }
    }
    drop(writer);
    backing.drop_caches();
    Model { chains: [(case(1), chain)].into(), ..Model::default() }.check(&mut backing.open().await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_case_that_is_half_mended_goes_on_from_there() {
    let (mut source, mut backing) = (Backing::new(), Backing::new());
    let mut writer = source.open().await;
    let mut chain = vec![writer.create(case(1))];
    chain.extend((0..8).map(|id| writer.add(case(1), id, ["Note", "VulnerabilityReport"][id as usize % 2], 100)));
    let (actor, mut writer) = (writer.0.ledger().keys.actor().clone(), backing.open().await);
    writer.store().extend(case(1), chain[8].position(), false).unwrap();
    for entry in chain.iter().rev() {
        backing.commit(writer.store()).await;
        drop(writer);
        backing.drop_caches();
        writer = backing.open().await;
        assert_eq!(writer.store().case(case(1)).unwrap().unwrap().highest_missing(), Some((0, entry.index)));
        let repaired = writer.store().repair(entry, Some(RetryKey::new(&actor, &entry.object_id))).unwrap();
        assert_eq!(matches!(repaired, Repaired::Completed(_)), entry.index == 0);
    }
    backing.commit(writer.store()).await;
    Model { chains: [(case(1), chain)].into(), ..Model::default() }.check(&mut writer);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_acknowledged_batch_that_is_cut_flipped_or_zeroed_is_named_and_never_served() {
    let mut backing = Backing::new();
    let mut writer = backing.open().await;
    writer.create(case(1));
    backing.commit(writer.store()).await;
    let entry = writer.add(case(1), 1, "Note", 10);
    let batch = backing.commit(writer.store()).await.unwrap();
    drop(writer);
    let (whole, start) = (batch.bytes(), batch.start());
    // Each of the headers' bytes, and then a sample.
    for place in (0..24).chain((24..whole.len()).step_by(61)) {
        let mut harmed = whole.to_vec();
        match place % 3 {
            0 => harmed[place] ^= 1 << (place % 8),
            1 => harmed[place..].fill(0),
            _ => harmed.truncate(place),
        }
        backing.overwrite(&batch, &harmed);
        backing.drop_caches();
        match backing.try_open().await {
            Ok(mut store) => {
                assert_eq!(store.take_findings().damage.first().map(|damage| damage.from), Some(start), "byte {place}");
                assert!(store.unfiltered().entry(case(1), 1).ok().is_none_or(|served| served == entry), "byte {place}");
            }
            Err(error) => assert!(format!("{error:#}").contains(&format!("damaged at {start}")), "{place}: {error:#}"),
        }
    }
    backing.overwrite(&batch, whole);
    backing.drop_caches();
    assert_eq!(backing.try_open().await.unwrap().unfiltered().entry(case(1), 1).unwrap(), entry);
}

#[tokio::test(flavor = "multi_thread")]
async fn damage_that_a_read_has_found_is_still_to_be_mended_after_a_restart() {
    let mut backing = Backing::new();
    let mut writer = backing.open().await;
    writer.create(case(1));
    let entry = writer.add(case(1), 1, "Note", 100);
    let batch = backing.commit(writer.store()).await.unwrap();
    writer.store().disk().write(LogOffset(batch.end().0 - 50), b"rot").unwrap();
    writer.store().unfiltered().entry(case(1), 1).unwrap_err();
    let checkpoint = writer.store().begin_checkpoint(true).unwrap();
    assert_eq!(checkpoint.write(), Some(batch.end()));
    drop((writer, checkpoint));

    let mut store = backing.try_open().await.unwrap();
    store.unfiltered().entry(case(1), 1).unwrap_err();
    assert_eq!(Vec::from_iter(store.cases_to_repair()), [case(1)]);
    store.repair(&entry, None).unwrap();
    assert_eq!(store.unfiltered().entry(case(1), 1).unwrap(), entry);
}
