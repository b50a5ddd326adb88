//! Tests of one transaction coordinator, in virtual time and with its log in memory.

use std::time::{Duration, Instant};

use ErrorCode::*;
use TransactionOutcome::{Abort, Commit};
use TransactionState::*;
use TransactionVersion::{V1, V2};
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{LeaderEpoch, PartitionId, ProducerEpoch, ProducerId, Records, TopicId, TransactionOutcome};
use bytes::Bytes;

use super::transitions::MAX_EPOCH;
use super::*;
use crate::coordinator::{Context, PendingResponse, StateMachine};
use crate::replication::TransactionVersion;

const ID: &str = "id";
const TIMEOUT_SECONDS: u64 = 60;
const INIT: TransactionRequest = TransactionRequest::Init { timeout_ms: TIMEOUT_SECONDS as i32 * 1000, current: None };

fn partition(index: u32) -> PartitionId {
    PartitionId { topic: TopicId(1), index }
}

fn add(producer: ProducerEpoch, index: u32) -> TransactionRequest {
    TransactionRequest::AddForLeader { producer, partition: partition(index) }
}

fn end(producer: ProducerEpoch, outcome: TransactionOutcome, version: TransactionVersion) -> TransactionRequest {
    TransactionRequest::End { producer, outcome, version }
}

fn init_as(producer: ProducerEpoch) -> TransactionRequest {
    TransactionRequest::Init { timeout_ms: 1000, current: Some(producer) }
}

fn next(producer: ProducerEpoch) -> ProducerEpoch {
    ProducerEpoch { epoch: producer.epoch + 1, ..producer }
}

#[track_caller]
fn answered(mut response: PendingResponse<ProducerStatus>) -> Result<ProducerEpoch, ErrorCode> {
    response.try_recv().expect("an answer").map(|status| status.producer).map_err(|refusal| refusal.code())
}

/// A coordinator, with the clock, the log and the producer ids that the runtime and the broker would give it.
struct Harness {
    coordinator: TransactionCoordinator,
    image: Image,
    settings: abreast_config::ClusterSettings,
    began: Instant,
    elapsed: Duration,
    epoch: LeaderEpoch,
    log: Vec<Bytes>,
    producer_ids: u64,
}

impl Harness {
    fn new() -> Harness {
        let (began, image) = (Instant::now(), Image::default());
        let (coordinator, settings) = (TransactionCoordinator::new(began, 0), image.cluster_settings());
        let (elapsed, epoch) = (Duration::ZERO, LeaderEpoch(0));
        Harness { coordinator, image, settings, began, elapsed, epoch, log: Vec::new(), producer_ids: 0 }
    }

    /// Starts with a producer that has this epoch.
    fn at_epoch(epoch: u16) -> (Harness, ProducerEpoch) {
        let mut harness = Harness::new();
        let producer = ProducerEpoch { epoch, ..harness.run(INIT).unwrap() };
        let record = Records::open(&harness.log[0]).unwrap().next().unwrap().unwrap();
        let stored = records::decode(&record).unwrap().1.unwrap();
        harness.log.push(records::encode(ID, Some(&records::TransactionMetadata { producer, ..stored }), 0).freeze());
        harness.fail_over();
        (harness, producer)
    }

    fn call<T>(&mut self, input: impl FnOnce(&mut TransactionCoordinator, &Context) -> T) -> T {
        let context = Context {
            now: self.began + self.elapsed,
            clock: self.elapsed.as_millis() as i64,
            epoch: self.epoch,
            image: &self.image,
            settings: &self.settings,
            free_bytes: TransactionCoordinator::MAX_SHARD_BYTES.saturating_sub(self.coordinator.memory_bytes()),
        };
        input(&mut self.coordinator, &context)
    }

    fn send_for(&mut self, id: &str, request: TransactionRequest) -> Result<PendingResponse<ProducerStatus>, Refusal> {
        self.producer_ids += 1;
        self.coordinator.spare_id.get_or_insert(ProducerId(self.producer_ids));
        self.call(|coordinator, context| coordinator.request(context, id, request))
    }

    fn send(&mut self, request: TransactionRequest) -> PendingResponse<ProducerStatus> {
        self.send_for(ID, request).unwrap()
    }

    /// Commits the writes that are queued now, and returns how many there were.
    fn commit_writes(&mut self) -> usize {
        let writes = self.coordinator.take_writes();
        let count = writes.len();
        for write in writes {
            self.log.push(write.batch.freeze());
            self.call(|coordinator, context| coordinator.on_written(context, write.number, Ok(())));
        }
        count
    }

    fn refuse_writes(&mut self) {
        for write in self.coordinator.take_writes() {
            let refusal = Refusal::new(CoordinatorNotAvailable, "too few replicas");
            self.call(|coordinator, context| coordinator.on_written(context, write.number, Err(refusal)));
        }
    }

    fn report(&mut self, MarkerTask { id, marker, partitions }: &MarkerTask) {
        for &partition in partitions {
            self.call(|coordinator, context| coordinator.on_marker_written(context, id, *marker, partition));
        }
    }

    /// Commits all writes and delivers all markers. Returns the markers' tasks.
    fn settle(&mut self) -> Vec<MarkerTask> {
        let mut delivered = Vec::new();
        loop {
            let count = self.commit_writes();
            let tasks = self.coordinator.take_tasks();
            if count == 0 && tasks.is_empty() {
                return delivered;
            }
            tasks.iter().for_each(|task| self.report(task));
            delivered.extend(tasks);
        }
    }

    fn run(&mut self, request: TransactionRequest) -> Result<ProducerEpoch, ErrorCode> {
        let response = self.send_for(ID, request).map_err(|refusal| refusal.code())?;
        self.settle();
        answered(response)
    }

    fn advance(&mut self, seconds: u64) {
        self.elapsed += Duration::from_secs(seconds);
        self.call(TransactionCoordinator::on_timer);
    }

    fn fail_over(&mut self) {
        self.epoch.0 += 1;
        self.coordinator = TransactionCoordinator::new(self.began, 0);
        for mut records in self.log.iter().map(|batch| Records::open(batch).unwrap()) {
            let record = records.next().unwrap().unwrap();
            self.coordinator.replay(self.began, records.header(), &record).unwrap();
        }
        self.call(TransactionCoordinator::open);
    }

    fn state(&self) -> TransactionState {
        self.coordinator.describe(ID).unwrap().state
    }
}

#[test]
fn end_txn_is_answered_by_state_version_and_epoch_as_in_kafka() {
    let (mut harness, producer) = Harness::at_epoch(5);
    assert_eq!([Commit, Abort].map(|outcome| harness.run(end(producer, outcome, V1))), [Err(InvalidTxnState); 2]);
    harness.run(add(producer, 0)).unwrap();
    assert_eq!(harness.run(end(next(producer), Commit, V1)), Err(ProducerFenced));
    assert_eq!(
        harness.run(end(ProducerEpoch { id: ProducerId(999), ..producer }, Commit, V1)),
        Err(InvalidProducerIdMapping)
    );
    let outcomes = [Commit, Commit, Abort].map(|outcome| harness.run(end(producer, outcome, V1)));
    assert_eq!(outcomes, [Ok(producer), Ok(producer), Err(InvalidTxnState)]);

    assert_eq!(harness.run(end(producer, Commit, V2)), Err(InvalidTxnState));
    let outcomes = [Abort, Abort, Commit].map(|outcome| harness.run(end(producer, outcome, V2)));
    assert_eq!(outcomes, [Ok(next(producer)), Ok(next(producer)), Err(InvalidTxnState)]);
}

#[test]
fn a_commit_is_answered_at_the_decision_and_the_next_transaction_waits_for_the_markers() {
    let (mut harness, producer) = Harness::at_epoch(0);
    harness.run(add(producer, 0)).unwrap();
    let ending = harness.send(end(producer, Commit, V2));
    assert!(ending.is_empty() && harness.coordinator.take_tasks().is_empty());
    harness.commit_writes();
    assert_eq!((answered(ending), harness.state()), (Ok(next(producer)), PrepareCommit));

    let too_early = harness.send(add(next(producer), 0));
    harness.advance(2);
    assert_eq!(answered(too_early), Err(ConcurrentTransactions));
    let adds = [0, 1, 2].map(|index| harness.send(add(next(producer), index)));
    let task = harness.coordinator.take_tasks().remove(0);
    harness.report(&task);
    assert_eq!(harness.commit_writes(), 1, "one record holds all three partitions, and none says Complete");
    assert_eq!(adds.map(answered), [Ok(next(producer)); 3]);
}

#[test]
fn a_coordinator_that_cannot_write_confirms_nothing_to_a_v1_producer() {
    let (mut harness, producer) = Harness::at_epoch(0);
    let request = TransactionRequest::Add { producer, partitions: vec![partition(0)] };
    harness.run(request.clone()).unwrap();
    let repeated = harness.send(request);
    assert!(repeated.is_empty());
    assert_eq!((harness.commit_writes(), answered(repeated)), (1, Ok(producer)));

    harness.run(end(producer, Commit, V1)).unwrap();
    harness.settle();
    let repeated = harness.send(end(producer, Commit, V1));
    assert!(repeated.is_empty());
    assert_eq!((harness.commit_writes(), answered(repeated)), (1, Ok(producer)));
}

#[test]
fn a_new_producer_aborts_the_open_transaction_and_fences_the_old_producer() {
    let (mut harness, old) = Harness::at_epoch(0);
    harness.run(add(old, 0)).unwrap();
    let response = harness.send(INIT);
    let marker = harness.settle()[0].marker;
    assert_eq!((marker.outcome, marker.producer, answered(response)), (Abort, next(old), Ok(next(next(old)))));
    for request in [add(old, 0), end(old, Abort, V1), end(old, Abort, V2), init_as(old)] {
        assert_eq!(harness.run(request), Err(ProducerFenced));
    }
}

#[test]
fn a_producer_that_names_its_epoch_gets_the_next_one_once_however_often_it_asks() {
    let (mut harness, producer) = Harness::at_epoch(3);
    assert_eq!(harness.run(init_as(producer)), Ok(next(producer)));
    harness.fail_over();
    assert_eq!(harness.run(init_as(producer)), Ok(next(producer)));
    harness.run(add(next(producer), 0)).unwrap();
    assert_eq!(harness.run(init_as(ProducerEpoch { epoch: 2, ..producer })), Err(ProducerFenced));
    assert_eq!(harness.state(), Ongoing, "a stale caller aborts nothing");
}

#[test]
fn a_transaction_times_out_from_its_first_partition_and_an_idle_id_expires() {
    let (mut harness, producer) = Harness::at_epoch(0);
    harness.run(add(producer, 0)).unwrap();
    harness.advance(TIMEOUT_SECONDS - 1);
    harness.run(add(producer, 1)).unwrap();
    harness.fail_over();
    assert!(harness.settle().is_empty());
    harness.advance(1);
    assert_eq!(harness.settle()[0].partitions, [partition(0), partition(1)]);
    assert_eq!(harness.run(end(producer, Commit, V2)), Err(InvalidTxnState));
    assert_eq!(harness.run(end(producer, Abort, V2)), Ok(next(producer)));

    harness.advance(7 * 86_400 - 1);
    harness.settle();
    assert_eq!(harness.state(), CompleteAbort);
    harness.advance(1);
    harness.settle();
    assert_eq!(harness.coordinator.memory_bytes(), 0);
    harness.fail_over();
    assert_eq!(harness.run(add(next(producer), 0)), Err(InvalidProducerIdMapping));
}

#[test]
fn decisions_in_one_epoch_have_rising_times_even_if_the_clock_stands_still() {
    let (mut harness, producer) = Harness::at_epoch(0);
    let times = [(); 3].map(|()| {
        harness.run(add(producer, 0)).unwrap();
        harness.send(end(producer, Commit, V1));
        harness.settle()[0].marker.decided_at
    });
    assert_eq!(times, [0, 1, 2]);
}

#[test]
fn b3_a_delayed_end_txn_does_not_end_the_next_transaction_under_v2() {
    let (mut harness, first) = Harness::at_epoch(0);
    harness.run(add(first, 0)).unwrap();
    let second = harness.run(end(first, Commit, V2)).unwrap();
    harness.run(add(second, 0)).unwrap();
    assert_eq!((harness.run(end(first, Commit, V2)), harness.state()), (Err(ProducerFenced), Ongoing));
}

#[test]
fn b5_markers_are_sent_again_after_a_failover_and_an_old_answer_changes_nothing() {
    let (mut harness, producer) = Harness::at_epoch(0);
    harness.run(add(producer, 0)).unwrap();
    harness.send(end(producer, Commit, V1));
    harness.commit_writes();
    let old = harness.coordinator.take_tasks().remove(0);
    harness.fail_over();
    harness.report(&old);
    assert_eq!(harness.state(), PrepareCommit);
    let resent = harness.settle().remove(0);
    assert_eq!((resent.marker.decided_at, harness.state()), (old.marker.decided_at, CompleteCommit));

    harness.run(add(producer, 0)).unwrap();
    harness.send(end(producer, Commit, V1));
    harness.commit_writes();
    harness.report(&resent);
    assert_eq!(harness.state(), PrepareCommit);
}

#[test]
fn b6_a_pending_add_elsewhere_does_not_delay_a_verification() {
    let (mut harness, producer) = Harness::at_epoch(0);
    harness.run(add(producer, 0)).unwrap();
    let _pending = harness.send(add(producer, 1));
    let verify = |index| TransactionRequest::Verify { producer, partition: partition(index) };
    assert_eq!(answered(harness.send(verify(0))), Ok(producer));
    assert_eq!([1, 2].map(|index| harness.run(verify(index))), [Ok(producer), Err(TransactionAbortable)]);
}

#[test]
fn b7_at_the_last_epoch_a_new_producer_id_takes_over_and_a_retry_is_recognised() {
    for ending in ["commit", "timeout", "init"] {
        let (mut harness, last) = Harness::at_epoch(MAX_EPOCH);
        harness.run(add(last, 0)).unwrap();
        let retry = match ending {
            "commit" => end(last, Commit, V2),
            "timeout" => end(last, Abort, V2),
            _ => init_as(last),
        };
        if ending == "timeout" {
            harness.advance(TIMEOUT_SECONDS);
        } else {
            harness.send(retry.clone());
        }
        harness.commit_writes();
        harness.fail_over();
        assert_eq!(harness.settle()[0].marker.producer, next(last), "{ending}");
        let new = harness.run(retry.clone()).unwrap();
        assert!(new.id != last.id && new.epoch == 0, "{ending}: {new:?}");
        harness.fail_over();
        assert_eq!(harness.run(retry), Ok(new), "{ending}");
        assert_eq!([last, new].map(|producer| harness.run(add(producer, 0))), [Err(ProducerFenced), Ok(new)]);
    }
}

#[test]
fn b8_failed_attempts_to_fence_use_up_no_epochs() {
    let (mut harness, producer) = Harness::at_epoch(0);
    harness.run(add(producer, 0)).unwrap();
    for _ in 0..100 {
        let response = harness.send(INIT);
        harness.refuse_writes();
        assert_eq!(answered(response), Err(CoordinatorNotAvailable));
    }
    assert_eq!(harness.run(INIT), Ok(next(next(producer))));
}

#[test]
fn b9_a_partition_is_committed_to_the_log_before_its_add_is_answered() {
    let (mut harness, producer) = Harness::at_epoch(0);
    let response = harness.send(add(producer, 0));
    assert!(response.is_empty());
    harness.commit_writes();
    assert_eq!(answered(response), Ok(producer));
    harness.fail_over();
    harness.run(add(producer, 1)).unwrap();
    harness.send(end(producer, Commit, V2));
    assert_eq!(harness.settle()[0].partitions, [partition(0), partition(1)]);
}

#[test]
fn a_shard_takes_100_000_ids_and_at_its_limit_refuses_only_new_ones() {
    let (mut harness, producer) = Harness::at_epoch(0);
    let mut count = 0;
    let refusal = loop {
        // Long names reach the limit sooner, so that the test is quick.
        let width = if count < 100_000 { 50 } else { 4000 };
        if let Err(refusal) = harness.send_for(&format!("{count:0width$}"), INIT) {
            break refusal;
        }
        harness.commit_writes();
        harness.log.clear();
        count += 1;
    };
    assert!(count > 100_000 && refusal.code() == PolicyViolation && refusal.message.contains("limit"), "{refusal}");
    harness.run(add(producer, 0)).unwrap();
    assert_eq!(harness.run(end(producer, Commit, V2)), Ok(next(producer)));
}
