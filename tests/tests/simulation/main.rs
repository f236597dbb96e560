//! A deterministic simulation of the production cores and store, on a fake clock, network and disk.
//!
//! One seed decides every act and fault. `CASELEDGER_TEST_SEEDS` is a count, or a range such as `41..42`. A
//! single seed shows what the nodes log.

mod acts;
mod checks;
mod clocks;
mod disasters;
mod faults;
mod keys;
mod machine;
mod operator;
mod oracle;
mod paths;
mod script;
mod slices;
mod starts;
mod storage;
mod world;

use std::{
    ops::Range,
    sync::atomic::{AtomicU64, Ordering},
};

use parking_lot::Mutex;

use self::{paths::Paths, world::World};

const STEPS: usize = 400;
/// So many seeds reach every path.
const SEEDS_FOR_ALL_PATHS: u64 = 200;
/// A long run goes on past a seed that fails, until so many have.
const FAILURES_MAX: usize = 50;

fn seeds() -> Range<u64> {
    let wanted = std::env::var("CASELEDGER_TEST_SEEDS").unwrap_or("200".into());
    let (first, end) = wanted.split_once("..").unwrap_or(("0", &wanted));
    first.parse().unwrap()..end.parse().unwrap()
}

fn simulate(seed: u64) -> World {
    let mut world = World::new(seed);
    world.trouble = world.random.u8(..60);
    // In some worlds one replica is of the release before head tokens.
    world.sites[1].takes_tokens = world.random.u8(..8) > 0;
    world.disconnect(1);
    world.create_case();
    world.run(STEPS / 2);
    world.disaster();
    world.run(STEPS / 4);
    if world.random.u8(..4) == 0 {
        world.disaster();
    }
    world.run(STEPS / 4);
    world.settle();
    world
}

#[test]
fn replicas_converge_under_any_faults() {
    let seeds = seeds();
    if seeds.end - seeds.start == 1 {
        tracing_subscriber::fmt().without_time().with_test_writer().init();
    }
    let (next, paths, failed) = (AtomicU64::new(seeds.start), Mutex::new(Paths::default()), Mutex::new(Vec::new()));
    let work = || {
        while let Some(seed) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|seed| seeds.contains(seed)) {
            match std::panic::catch_unwind(|| simulate(seed).paths) {
                Ok(reached) => paths.lock().add_seed(&reached),
                Err(_) => {
                    println!(
                        "Replay that with CASELEDGER_TEST_SEEDS={seed}..{} cargo test --test simulation",
                        seed + 1
                    );
                    failed.lock().push(seed);
                }
            }
            if failed.lock().len() >= FAILURES_MAX {
                return;
            }
        }
    };
    std::thread::scope(|threads| {
        (0..std::thread::available_parallelism().map_or(1, usize::from)).for_each(|_| _ = threads.spawn(work))
    });
    assert_eq!(failed.into_inner(), [0; 0], "these seeds fail");
    let paths = paths.into_inner();
    println!("The seeds that reached each path: {paths:#?}");
    if seeds.end - seeds.start >= SEEDS_FOR_ALL_PATHS {
        assert_eq!(paths.never_reached(), [], "no seed has reached these paths");
    }
}

#[test]
fn a_seed_replays_to_the_byte() {
    for seed in 0..5 {
        let [first, second] = [simulate(seed), simulate(seed)]
            .map(|world| (world.messages, world.manager.disk.0.lock().segments.clone()));
        assert!(first == second && first.0 > 0, "seed {seed}");
    }
}
