//! Writers and readers that record what they are told while faults go on, and the checker of that record.

use std::{
    collections::{BTreeSet, HashSet},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use caseledger_proto as pb;
use caseledger_shared::{
    chain::{Entry, Position},
    refusal::Result,
};
use caseledger_tests::*;
use parking_lot::Mutex;
use serde_json::json;
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

/// A call to a node that is paused or cut off is given up after this long, and made again elsewhere.
const CALL_WAIT: Duration = Duration::from_secs(3);

#[derive(Clone, Default)]
pub struct History {
    /// The case's number, the act's id, and its entry.
    pub receipts: Vec<(usize, String, Position)>,
    seen: BTreeSet<(usize, Position)>,
}

impl History {
    /// `copies` holds each node's entries of each case.
    fn check(&self, copies: &[Vec<Vec<pb::CaseLedgerEntry>>]) -> Result<(), String> {
        let (chains, ensure) = (&copies[0], |holds: bool, fault: &str| holds.then_some(()).ok_or(fault.to_owned()));
        ensure(copies.iter().all(|copy| copy == chains), "the nodes disagree")?;
        let entry_at = |case: usize, at: Position| {
            chains[case].get(at.index as usize).filter(|entry| Chain::position_of(entry) == at)
        };
        for (case, id, at) in &self.receipts {
            ensure(
                entry_at(*case, *at).is_some_and(|entry| entry.log_object_id == *id),
                &format!("{id} is not at {at}"),
            )?;
        }
        ensure(
            self.seen.iter().all(|(case, at)| entry_at(*case, *at).is_some()),
            "an entry that was read has vanished",
        )?;
        let mut ids = HashSet::new();
        ensure(chains.iter().flatten().all(|entry| ids.insert(&entry.log_object_id)), "an id appears twice")?;
        let follows = |[a, b]: &[pb::CaseLedgerEntry; 2]| {
            Entry::try_from(b.clone()).is_ok_and(|b| b.predecessor() == Chain::position_of(a))
        };
        ensure(chains.iter().all(|chain| chain.array_windows().all(follows)), "a chain is broken")?;
        // Every act is retried until it is answered, so only each entry 0 has no receipt.
        ensure(ids.len() == self.receipts.len() + chains.len(), "entries and receipts differ in number")
    }
}

/// Each call goes to a node drawn at random, so a retry often goes to another.
pub struct Load {
    pub nodes: Mutex<Vec<Client>>,
    pub history: Mutex<History>,
    cases: Vec<(String, Position)>,
    is_over: AtomicBool,
    tasks: Mutex<JoinSet<()>>,
}

impl Load {
    /// Each writer rests for `pause` after each act.
    pub async fn start(nodes: Vec<Client>, cases: usize, writers: usize, pause: Duration) -> Arc<Self> {
        let create = async |number: usize| {
            let client = &nodes[number % nodes.len()];
            let case = client.create("under load").await;
            (case.clone(), client.tail(&case).await)
        };
        let cases = futures_util::StreamExt::buffered(futures_util::stream::iter((0..cases).map(create)), 32);
        let (cases, (history, is_over, tasks)) = (futures_util::StreamExt::collect(cases).await, Default::default());
        let load = Arc::new(Self { nodes: nodes.into(), history, cases, is_over, tasks });
        (0..writers).for_each(|writer| _ = load.tasks.lock().spawn(load.clone().write(writer, pause)));
        (0..2).for_each(|_| _ = load.tasks.lock().spawn(load.clone().read()));
        load
    }

    fn any_node(&self) -> Client {
        fastrand::choice(self.nodes.lock().iter()).unwrap().clone()
    }

    async fn write(self: Arc<Self>, writer: usize, pause: Duration) {
        let mut stamps: Vec<_> = self.cases.iter().map(|(_, first)| *first).collect();
        for number in (0..).take_while(|_| !self.is_over.load(Ordering::Relaxed)) {
            let (case, id, mut act) =
                (fastrand::usize(..stamps.len()), format!("{}/{writer}/{number}", self.cases[0].0), note("under load"));
            (act["id"], act["ledgerPosition"]) = (json!(id), json!(stamps[case]));
            let receipt = loop {
                match timeout(CALL_WAIT, self.any_node().submit(&self.cases[case].0, &act)).await {
                    Ok(Ok(receipt)) => break receipt,
                    _ => sleep(Duration::from_millis(20)).await,
                }
            };
            assert_ne!(receipt.standing(), pb::Standing::Split, "a receipt's position was called split");
            stamps[case] = position(&receipt.ledger_position);
            self.history.lock().receipts.push((case, id, stamps[case]));
            sleep(pause).await;
        }
    }

    async fn read(self: Arc<Self>) {
        let mut reached: Vec<_> = self.cases.iter().map(|(_, first)| *first).collect();
        while !self.is_over.load(Ordering::Relaxed) {
            let case = fastrand::usize(..reached.len());
            let request = pb::ReplayRequest {
                case_id: self.cases[case].0.clone(),
                after: Some(reached[case].into()),
                exact: true,
                ..Default::default()
            };
            for entry in timeout(CALL_WAIT, self.any_node().try_replay(request)).await.into_iter().flatten().flatten() {
                reached[case] = Chain::position_of(&entry);
                self.history.lock().seen.insert((case, reached[case]));
            }
            sleep(Duration::from_millis(20)).await;
        }
    }

    pub async fn goes_on(&self, receipts: usize) {
        let wanted = self.history.lock().receipts.len() + receipts;
        eventually("writes go on", async || self.history.lock().receipts.len() >= wanted).await;
    }

    /// Ends the load, and checks its history against every node. The first must be a manager.
    pub async fn check(&self) {
        self.is_over.store(true, Ordering::Relaxed);
        let tasks = std::mem::take(&mut *self.tasks.lock());
        soon("the writers and readers", tasks.join_all()).await;
        let (nodes, history, mut copies) = (self.nodes.lock().clone(), self.history.lock().clone(), Vec::new());
        for node in &nodes {
            let mut chains = Vec::new();
            for (case, _) in &self.cases {
                node.reaches(case, nodes[0].tail(case).await).await;
                chains.push(node.entries(case).await);
            }
            copies.push(chains);
        }
        assert!(!history.seen.is_empty());
        history.check(&copies).unwrap();
        eprintln!(
            "{} receipts and {} entries read hold on {} nodes",
            history.receipts.len(),
            history.seen.len(),
            nodes.len()
        );
    }
}

#[tokio::test]
async fn the_checker_fails_on_one_receipt_lost_repeated_or_moved() {
    let (cluster, vendor, client) = Cluster::with_vendor().await;
    let chain = Chain::with_notes(&client, 4).await;
    let receipts = (1..5).map(|index| (0, chain.entries[index].log_object_id.clone(), chain.at(index))).collect();
    let history = History { receipts, seen: [(0, chain.at(2))].into() };
    let fault =
        |history: &History, entries: &[pb::CaseLedgerEntry]| history.check(&[vec![entries.to_vec()]]).unwrap_err();
    history.check(&[vec![chain.entries.clone()]]).unwrap();

    assert!(fault(&history, &chain.entries[..4]).contains("is not at"));
    let again = forge(&chain.entries[4], &vendor.uri(), "add_note_to_case", chain.activity(1));
    assert!(fault(&history, &[&chain.entries[..], &[again]].concat()).contains("twice"));
    let mut moved = history.clone();
    moved.receipts[0].2 = chain.at(2);
    assert!(fault(&moved, &chain.entries).contains("is not at"));
    let other = Chain::position_of(&forged_note(&chain.entries[1], &cluster.operator.uri()));
    assert!(fault(&History { seen: [(0, other)].into(), ..history.clone() }, &chain.entries).contains("vanished"));
    assert!(
        history
            .check(&[vec![chain.entries.clone()], vec![chain.entries[..4].to_vec()]])
            .unwrap_err()
            .contains("disagree")
    );
}
