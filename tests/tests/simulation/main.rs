//! A deterministic simulation of the production cores and store, on a fake clock, network and disk.
//!
//! One seed decides every act and fault. `CASELEDGER_TEST_SEEDS` is a count, or a range such as `41..42`.

mod acts;
mod disk;
mod faults;
mod keys;
mod machine;
mod oracle;
mod starts;
mod storage;
mod world;

use std::{
    ops::Range,
    sync::atomic::{AtomicU64, Ordering},
};

use world::World;

const STEPS: usize = 400;

fn seeds() -> Range<u64> {
    let wanted = std::env::var("CASELEDGER_TEST_SEEDS").unwrap_or("200".into());
    let (first, end) = wanted.split_once("..").unwrap_or(("0", &wanted));
    first.parse().unwrap()..end.parse().unwrap()
}

fn simulate(seed: u64) -> World {
    let mut world = World::new(seed);
    let trouble = world.random.u8(..60);
    world.create_case();
    for _ in 0..STEPS {
        world.step(trouble);
        world.check();
    }
    world.settle();
    world
}

#[test]
fn replicas_converge_under_any_faults() {
    let seeds = seeds();
    let next = AtomicU64::new(seeds.start);
    let work = || {
        while let Some(seed) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|seed| seeds.contains(seed)) {
            if std::panic::catch_unwind(|| drop(simulate(seed))).is_err() {
                next.store(seeds.end, Ordering::Relaxed);
                panic!(
                    "seed {seed} fails; replay it with CASELEDGER_TEST_SEEDS={seed}..{} cargo test --test simulation",
                    seed + 1
                );
            }
        }
    };
    std::thread::scope(|threads| {
        (0..std::thread::available_parallelism().map_or(1, usize::from)).for_each(|_| _ = threads.spawn(work))
    });
}

/// A participant that is cut off is sent its cut-off under the manager's old key, just as the manager rotates.
#[test]
fn a_seed_that_once_failed_passes() {
    simulate(7657);
}

#[test]
fn a_seed_replays_to_the_byte() {
    for seed in 0..5 {
        let [first, second] = [simulate(seed), simulate(seed)]
            .map(|world| (world.messages, world.manager.disk.0.lock().segments.clone()));
        assert!(first == second && first.0 > 0, "seed {seed}");
    }
}
