//! Seeded runs with random faults. Each run stays within what Abreast guarantees: in each partition, fewer than
//! `min.insync.replicas` replicas have lost data at any time.
//!
//! The seed also chooses the number of nodes, one to three partitions, and whether the topic is compacted.

use std::collections::BTreeSet;
use std::panic::catch_unwind;
use std::time::Duration;

use abreast::controller::AdminChange;
use abreast::replication::{Acks, TransactionVersion};
use abreast_record::{NodeId, Offset};

use crate::coordinators::Bug;
use crate::key_values::records;
use crate::model_log::ModelLog;
use crate::node::NodeEvent;
use crate::quorum::Confirmations;
use crate::replicas::ReplicaEvent;
use crate::world::{CONTROLLER, Partition, World};

const FAULT_KINDS: u8 = 22;

fn seeds(extra: Extra) -> std::ops::Range<u64> {
    // A run with transactions takes longer.
    let default = if matches!(extra, Extra::Transactions(_)) { 0..300 } else { 0..1000 };
    let Ok(text) = std::env::var("SEEDS") else { return default };
    let number = |text: &str| text.parse::<u64>().expect("SEEDS is N or FIRST..END");
    text.split_once("..").map_or_else(|| number(&text)..number(&text) + 1, |(first, end)| number(first)..number(end))
}

fn one_of<T: Copy>(random: &mut fastrand::Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

fn shuffled_nodes(random: &mut fastrand::Rng, count: u32) -> Vec<NodeId> {
    let mut nodes: Vec<_> = (1..=count).map(NodeId).collect();
    random.shuffle(&mut nodes);
    nodes
}

/// What a run has besides its faults and idempotent producers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Extra {
    Nothing,
    /// The partitions are moved between the nodes. They always keep `min.insync.replicas` replicas.
    Moves,
    /// Transactions, with moves in every other run. The topic is not compacted, because the model of the cleaner knows
    /// nothing of transactions.
    Transactions(Option<Bug>),
}

pub fn run(seed: u64, extra: Extra) -> World {
    let has_transactions = matches!(extra, Extra::Transactions(_));
    let moves = extra == Extra::Moves || (has_transactions && seed % 2 == 1);
    let policies = ["delete", "delete", "delete", "compact", "compact,delete"];
    let mut random = fastrand::Rng::with_seed(!seed);
    let nodes = one_of(&mut random, &[2, 3, 3, 3, 3, 4, 5]);
    let min_isr = one_of(&mut random, &[1, 2, 2, 2, 3]).min(nodes);
    let settings = [
        ("min.insync.replicas", min_isr.to_string()),
        ("flush.messages", one_of(&mut random, &["1", "1000000", "1000000"]).into()),
        ("replica.lag.time.max.ms", one_of(&mut random, &["150", "800", "30000"]).into()),
        ("replica.stall.time.max.ms", one_of(&mut random, &["-1", "30", "250"]).into()),
        ("broker.session.timeout.ms", one_of(&mut random, &["300", "700", "5000"]).into()),
        ("cleanup.policy", one_of(&mut random, &policies[..if has_transactions { 1 } else { 5 }]).into()),
    ];
    let partitions = random.usize(1..=3);
    let assignment: Vec<_> = (0..partitions).map(|_| shuffled_nodes(&mut random, nodes)).collect();
    let mut world = World::with_partitions(seed, nodes, assignment.clone(), &settings);
    world.trace(format_args!("{assignment:?}, {settings:?}"));
    world.network.fault_rate = one_of(&mut random, &[0.0, 0.002, 0.02]);
    world.quorum.confirmations =
        one_of(&mut random, &[Confirmations::Never, Confirmations::Truthful, Confirmations::Always]);
    world.network.jitter_micros = one_of(&mut random, &[0, 3000, 30_000]);
    world.partitions().chain(world.partitions()).for_each(|partition| world.add_producer_for(partition));
    if world.quorum.is_compacted() {
        world.start_cleaners(Duration::from_millis(one_of(&mut random, &[200, 1000])));
    }

    if let Extra::Transactions(bug) = extra {
        world.coordinators.bug = bug;
        let ignores_aborts = bug == Some(Bug::ReadsAborted);
        world.checkers.iter_mut().for_each(|checker| checker.transactions.reader_ignores_aborts = ignores_aborts);
        world.start_transactions(&[TransactionVersion::V1, TransactionVersion::V2, TransactionVersion::V2]);
    }

    // Each run leaves out some kinds of fault, so that the other kinds are combined more often.
    let kinds: Vec<u8> = (0..FAULT_KINDS).filter(|&kind| kind == 0 || random.u8(..3) > 0).collect();
    let max_gap_millis = one_of(&mut random, &[30, 200, 600]);
    // Lowering `min.insync.replicas` weakens the guarantee, so a run either changes that setting or loses data.
    let max_losses = if random.u8(..6) == 0 { None } else { Some(min_isr as usize - 1) };
    for _ in 0..40 {
        let kind = one_of(&mut random, &kinds);
        inject(&mut world, kind, max_losses);
        let partition = random.usize(..partitions);
        match moves.then(|| random.u8(..8)) {
            Some(0) => _ = world.submit_cancel(partition),
            Some(1 | 2) => {
                let targets = shuffled_nodes(&mut random, nodes);
                world.move_partition(partition, &targets[..random.usize(min_isr as usize..=targets.len())]);
            }
            _ => {}
        }
        if has_transactions && random.u8(..4) == 0 {
            world.change_coordinator();
        }
        world.check();
        world.run(random.u64(..max_gap_millis));
    }
    converge(&mut world);
    world
}

/// Ends the faults. The cluster must then repair itself, accept new writes, and finish its compactions.
fn converge(world: &mut World) {
    world.network.fault_rate = 0.0;
    world.quorum.confirmations = Confirmations::Truthful;
    world.writes.is_producing = false;
    world.trace(format_args!("the faults end"));
    world.recover();
    world.ids().into_iter().for_each(|id| world.scrub(id));
    world.run(3500);
    world.partitions().for_each(|partition| world.add_producer_for(partition));
    world.run(200);
    world.writes.is_producing = false;
    world.recover();
    if world.quorum.is_compacted() {
        let is_done = (0..120).any(|_| {
            world.run(500);
            world.nodes.values().flat_map(|node| &node.logs).all(is_fully_compacted)
        });
        assert!(is_done, "a tombstone or a superseded record is never removed");
        world.recover();
    }
    if !world.transactional.attempts.is_empty() {
        // The last late copies arrive.
        world.run(1000);
        world.recover();
        world.check_transactions();
    }
    world.check_logs();
}

fn is_fully_compacted(log: &ModelLog) -> bool {
    let mut keys = BTreeSet::new();
    let mut readable = log.written.iter().flat_map(records).filter(|record| record.offset >= log.start);
    readable.all(|record| record.value.is_some() && keys.insert(record.key))
}

/// `max_losses` is how many replicas of a partition may have lost data at once. `None` allows no loss, and allows
/// changes to `min.insync.replicas` instead.
fn inject(world: &mut World, kind: u8, max_losses: Option<usize>) {
    let all = world.ids();
    let partition = world.random.usize(world.partitions());
    let leader = world.leader_known_to_client(partition);
    let any = one_of(&mut world.random, &all);
    let victim = if world.random.bool() { leader.unwrap_or(any) } else { any };
    let may_lose_in = |partition: Partition| {
        world.checkers[partition].lost.keys().filter(|&&other| other != victim).count() < max_losses.unwrap_or(0)
    };
    let may_lose_one = may_lose_in(partition);
    let may_lose_all = world.partitions().all(may_lose_in);
    let logs = &world.nodes[&victim].logs;
    let offsets: Vec<_> = logs.iter().map(|log| Offset(world.random.u64(log.start.0..=log.end().0))).collect();
    let offset = offsets[partition];
    let can_corrupt = offset < logs[partition].synced && logs[partition].corrupt_batch.is_none();
    let other: NodeId = one_of(&mut world.random, &[&all[..], &[CONTROLLER, CONTROLLER]].concat());
    world.trace(format_args!("fault {kind} on node {victim}, with {other}, partition {partition} and offset {offset}"));
    match kind {
        0 => all.iter().for_each(|&id| world.start(id)),
        1 => world.kill(victim),
        2 => {
            world.kill(victim);
            world.start(victim);
        }
        3 if may_lose_all || world.quorum.is_strict() => {
            world.cut_power_at(victim, &offsets);
            if world.random.bool() {
                world.start(victim);
            }
        }
        4 if world.quorum.is_strict() => all.iter().for_each(|&id| world.cut_power(id, Offset(0))),
        4 => all.iter().for_each(|&id| world.kill(id)),
        5 if may_lose_all => world.wipe(victim),
        6 if may_lose_one && can_corrupt => {
            world.corrupt(victim, partition, offset);
            let delay = Duration::from_millis(world.random.u64(..2000));
            world.later(victim, delay, NodeEvent::Replica(partition, ReplicaEvent::Scrub));
        }
        7 => world.stop(victim),
        8 => {
            world.delay_timer(victim, Duration::from_millis(90));
            world.pause(victim);
        }
        9 => all.iter().for_each(|&id| {
            world.resume(id);
            world.unstall_disk(id);
        }),
        10 => world.stall_disk(victim),
        11 => world.block(victim, other),
        12 => world.block(other, victim),
        13 => world.isolate(victim),
        14 if world.random.bool() => world.heal(),
        14 | 15 => world.heal_with_loss(),
        16 if world.random.bool() => world.change_controller(),
        16 => world.prefer_leader(),
        17 => {
            for _ in 0..world.random.u8(1..5) {
                let ticket = world.prepare_for(partition, Acks::Leader, 2, None);
                world.submit(victim, ticket);
            }
        }
        18 if world.quorum.has_retention() => {
            world.deliver(victim, NodeEvent::Replica(partition, ReplicaEvent::Retention(offset)));
        }
        19 if max_losses.is_none() => {
            let min_isr = world.random.usize(1..=all.len()).to_string();
            world.administer(AdminChange::AlterCluster {
                settings: vec![("min.insync.replicas".into(), Some(min_isr))],
            });
        }
        19 => drop(world.network.slow.insert(victim, Duration::from_millis(world.random.u64(..1000)))),
        20 | 21 if may_lose_all && can_restore(world, victim) => {
            world.restore(victim);
            if kind == 21 {
                all.iter().for_each(|&id| world.kill(id));
            }
        }
        20 | 21 => all.iter().for_each(|&id| world.back_up(id)),
        _ => {}
    }
}

/// Whether the node has a copy of its disk that the guarantee covers. It does not cover a copy with records that the node
/// has since truncated. Nor does it cover a copy of a compacted log whose keys may have been deleted since.
fn can_restore(world: &World, id: NodeId) -> bool {
    let node = &world.nodes[&id];
    let is_prefix = |(copy, log): (&ModelLog, &ModelLog)| {
        let last = copy.written.last().map(|last| (Offset(last.header.end_offset().0 - 1), last.header.leader_epoch));
        let is_kept = last.is_none_or(|(at, epoch)| log.batch_at(at).is_some_and(|it| it.header.leader_epoch == epoch));
        is_kept && (!world.quorum.is_compacted() || log.most_cleaned <= copy.cleaned) && copy.corrupt_batch.is_none()
    };
    node.backup.as_ref().is_some_and(|backup| backup.logs.iter().zip(&node.logs).all(is_prefix))
}

#[test]
fn no_committed_record_is_lost_under_random_faults() {
    check_seeds(Extra::Nothing);
}

#[test]
fn no_committed_record_is_lost_while_replicas_move() {
    check_seeds(Extra::Moves);
}

#[test]
fn no_transaction_is_torn_lost_or_left_hanging_under_random_faults() {
    check_seeds(Extra::Transactions(None));
}

/// Goes on after a failure, so that one long run reports several failing seeds.
fn check_seeds(extra: Extra) {
    let failed: Vec<_> =
        seeds(extra).filter(|&seed| catch_unwind(|| drop(run(seed, extra))).is_err()).take(10).collect();
    if let Some(first) = failed.first() {
        panic!("seeds {failed:?} fail; replay with: SEEDS={first} cargo test --test simulation random -- --nocapture");
    }
}

#[test]
fn a_seed_replays_exactly() {
    let outcome = |seed| {
        let world = run(seed, if seed < 6 { Extra::Moves } else { Extra::Transactions(None) });
        let committed: Vec<_> = world.checkers.iter().map(|checker| checker.committed.clone()).collect();
        assert!(committed.iter().all(|batches| !batches.is_empty()));
        (committed, world.quorum.image().clone())
    };
    (0..8).for_each(|seed| assert_eq!(outcome(seed), outcome(seed)));
}
