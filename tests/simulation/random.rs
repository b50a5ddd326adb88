//! Seeded runs under random faults, all within the promise: fewer than `min.insync.replicas` replicas lose data at once.

use std::panic::catch_unwind;
use std::time::Duration;

use abreast::controller::AdminChange;
use abreast::replication::Acks;
use abreast_record::{NodeId, Offset};

use crate::node::NodeEvent;
use crate::world::{CONTROLLER, World};

const DEFAULT_SEEDS: std::ops::Range<u64> = 0..2000;

fn seeds() -> std::ops::Range<u64> {
    let Ok(text) = std::env::var("SEEDS") else { return DEFAULT_SEEDS };
    let number = |text: &str| text.parse::<u64>().expect("SEEDS is N or FIRST..END");
    text.split_once("..").map_or_else(|| number(&text)..number(&text) + 1, |(first, end)| number(first)..number(end))
}

fn one_of<T: Copy>(random: &mut fastrand::Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

/// With `moves`, the partition is also moved among the nodes, onto never fewer than the minimum.
fn run(seed: u64, moves: bool) -> World {
    let mut random = fastrand::Rng::with_seed(!seed);
    let nodes = one_of(&mut random, &[2, 3, 3, 3, 3, 4, 5]);
    let minimum = one_of(&mut random, &[1, 2, 2, 2, 3]).min(nodes);
    let settings = [
        ("min.insync.replicas", minimum.to_string()),
        ("flush.messages", one_of(&mut random, &["1", "1000000", "1000000"]).into()),
        ("replica.lag.time.max.ms", one_of(&mut random, &["150", "800", "30000"]).into()),
        ("replica.stall.time.max.ms", one_of(&mut random, &["-1", "30", "250"]).into()),
        ("broker.session.timeout.ms", one_of(&mut random, &["300", "700", "5000"]).into()),
    ];
    let mut world = World::new(seed, nodes, &settings);
    world.trace(format_args!("{nodes} nodes, {settings:?}"));
    world.network.mishaps = one_of(&mut random, &[0.0, 0.002, 0.02]);
    world.network.jitter_micros = one_of(&mut random, &[0, 3000, 30_000]);
    (0..2).for_each(|_| world.add_producer());

    // Each run leaves some kinds of fault out, so that the others go deeper.
    let kinds: Vec<u8> = (0..FAULT_KINDS).filter(|&kind| kind == 0 || random.u8(..3) > 0).collect();
    let longest_calm = one_of(&mut random, &[30, 200, 600]);
    // Lowering the minimum lowers the promise, so a run either changes it or loses data.
    let losses = if random.u8(..6) == 0 { None } else { Some(minimum as usize - 1) };
    for _ in 0..40 {
        let kind = one_of(&mut random, &kinds);
        inject(&mut world, kind, losses);
        match moves.then(|| random.u8(..8)) {
            Some(0) => _ = world.submit_cancel(),
            Some(1 | 2) => {
                let mut targets = world.ids();
                random.shuffle(&mut targets);
                world.move_to(&targets[..random.usize(minimum as usize..=targets.len())]);
            }
            _ => {}
        }
        world.check();
        world.run(random.u64(..longest_calm));
    }

    (world.network.mishaps, world.writes.busy) = (0.0, false);
    world.trace(format_args!("the faults end"));
    world.recover();
    world.ids().into_iter().for_each(|id| world.deliver(id, NodeEvent::Scrub));
    world.run(3500);
    world.add_producer();
    world.run(200);
    world.writes.busy = false;
    world.recover();
    world.check_logs();
    world
}

const FAULT_KINDS: u8 = 20;

fn inject(world: &mut World, kind: u8, losses: Option<usize>) {
    let (all, leader) = (world.ids(), world.believed_leader());
    let any = one_of(&mut world.random, &all);
    let victim = if world.random.bool() { leader.unwrap_or(any) } else { any };
    let may_lose = world.checker.lost.keys().filter(|&&other| other != victim).count() < losses.unwrap_or(0);
    let (start, end) = (world.nodes[&victim].disk.start, world.nodes[&victim].disk.end());
    let somewhere = Offset(world.random.u64(start.0..=end.0));
    let other: NodeId = one_of(&mut world.random, &[&all[..], &[CONTROLLER, CONTROLLER]].concat());
    world.trace(format_args!("fault {kind} on node {victim}, with {other} and offset {somewhere}"));
    match kind {
        0 => all.iter().for_each(|&id| world.start(id)),
        1 => world.kill(victim),
        2 => {
            world.kill(victim);
            world.start(victim);
        }
        3 if may_lose || world.quorum.is_strict() => {
            world.cut_power(victim, somewhere);
            if world.random.bool() {
                world.start(victim);
            }
        }
        4 if world.quorum.is_strict() => all.iter().for_each(|&id| world.cut_power(id, Offset(0))),
        4 => all.iter().for_each(|&id| world.kill(id)),
        5 if may_lose => world.wipe(victim),
        6 if may_lose && somewhere < world.nodes[&victim].disk.synced && world.nodes[&victim].disk.rotten.is_none() => {
            world.rot(victim, somewhere);
            let delay = Duration::from_millis(world.random.u64(..2000));
            world.later(victim, delay, NodeEvent::Scrub);
        }
        7 => world.stop(victim),
        8 => world.pause(victim),
        9 => all.iter().for_each(|&id| {
            world.resume(id);
            world.unstall_disk(id);
        }),
        10 => world.stall_disk(victim),
        11 => world.cut(victim, other),
        12 => world.cut(other, victim),
        13 => world.isolate(victim),
        14 if world.random.bool() => world.heal(),
        14 | 15 => world.heal_with_loss(),
        16 if world.random.bool() => world.change_controller(),
        16 => world.prefer_leader(),
        17 => {
            for _ in 0..world.random.u8(1..5) {
                let ticket = world.prepare(Acks::Leader, 2, None);
                world.submit(victim, ticket);
            }
        }
        18 => world.deliver(victim, NodeEvent::Retention(somewhere)),
        19 if losses.is_none() => {
            let minimum = world.random.usize(1..=all.len()).to_string();
            world.administer(AdminChange::AlterCluster {
                settings: vec![("min.insync.replicas".into(), Some(minimum))],
            });
        }
        19 => drop(world.network.slow.insert(victim, Duration::from_millis(world.random.u64(..1000)))),
        _ => {}
    }
}

#[test]
fn no_committed_record_is_lost_under_random_faults() {
    // In these, a replica comes to lead after retention, and could do so without knowing of deleted batches' producers.
    let regressions = [10_192, 54_540].into_iter().filter(|_| std::env::var_os("SEEDS").is_none());
    seeds().chain(regressions).for_each(|seed| check(seed, false));
}

#[test]
fn no_committed_record_is_lost_while_replicas_move() {
    seeds().for_each(|seed| check(seed, true));
}

fn check(seed: u64, moves: bool) {
    assert!(
        catch_unwind(|| drop(run(seed, moves))).is_ok(),
        "replay with: SEEDS={seed} cargo test --test simulation random -- --nocapture"
    );
}

#[test]
fn a_seed_replays_exactly() {
    let (first, second) = (run(5, true), run(5, true));
    assert!(!first.checker.committed.is_empty());
    assert_eq!((&first.checker.committed, first.quorum.image()), (&second.checker.committed, second.quorum.image()));
}
