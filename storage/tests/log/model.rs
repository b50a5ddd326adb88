//! Compares the log with a plain list of batches, with and without crashes.

use std::time::Duration;

use abreast_record::*;
use abreast_storage::disk::FaultyDisk;
use abreast_storage::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::harness::*;

/// One operation that is applied to both the log and the model.
#[derive(Clone, Debug)]
enum Step {
    Append { count: u32, size: usize, time: i64, gap: u64 },
    NewEpoch,
    Truncate(u64),
    Reset(u64),
    AdvanceStart(u64),
    Sync,
    Wait(u64),
    Read { from: u64, max_bytes: usize },
    FindTime(i64),
    Reopen,
}

fn steps(max_steps: usize) -> impl Strategy<Value = Vec<Step>> {
    let gap = prop_oneof![30 => Just(0u64), 1 => 1..5u64];
    let step = prop_oneof![
        16 => (1..5u32, 0..500usize, 0..1000i64, gap).prop_map(|(count, size, time, gap)| Step::Append { count, size, time, gap }),
        2 => Just(Step::NewEpoch),
        2 => (0..25u64).prop_map(Step::Truncate),
        1 => (0..300u64).prop_map(Step::Reset),
        1 => (0..40u64).prop_map(Step::AdvanceStart),
        2 => Just(Step::Sync),
        3 => prop_oneof![Just(1), Just(1100), Just(31_000)].prop_map(Step::Wait),
        4 => (any::<u64>(), 0..3000usize).prop_map(|(from, max_bytes)| Step::Read { from, max_bytes }),
        2 => (0..1000i64).prop_map(Step::FindTime),
        1 => Just(Step::Reopen),
    ];
    proptest::collection::vec(step, 1..max_steps)
}

/// What the log should contain.
#[derive(Clone, Debug, Default)]
struct Model {
    start: Offset,
    batches: Vec<Batch>,
}

impl Model {
    fn end(&self) -> Offset {
        self.batches.last().map_or(self.start, |last| last.header.end_offset()).max(self.start)
    }

    fn from(&self, from: Offset) -> Vec<Batch> {
        self.batches.iter().filter(|batch| batch.header.end_offset() > from).cloned().collect()
    }
}

/// A log and its model, to which the same steps are applied.
struct ModelRun {
    disk: FaultyDisk,
    test_log: TestLog,
    model: Model,
    /// The model as it was before a truncation that the log has not yet reported as done.
    before_truncation: Option<Model>,
    /// Everything from the start up to here must survive a power cut.
    durable: Offset,
    epoch: u32,
}

impl ModelRun {
    /// Stops early if the disk halts.
    async fn play(disk: &FaultyDisk, steps: &[Step]) -> ModelRun {
        let test_log = TestLog::on(disk).await;
        let mut run = ModelRun {
            disk: disk.clone(),
            test_log,
            model: Model::default(),
            before_truncation: None,
            durable: Offset(0),
            epoch: 0,
        };
        for step in steps {
            if tokio::time::timeout(Duration::from_secs(3600), run.step(step)).await != Ok(true) {
                break;
            }
        }
        if run.before_truncation.is_none() {
            run.durable = run.test_log.progress().synced;
        }
        assert!(run.test_log.reports.borrow().damage.is_empty() && run.test_log.reports.borrow().failure.is_none());
        run
    }

    async fn truncate(&mut self, after: Model, request: impl FnOnce(&Log)) -> bool {
        let before = self.test_log.progress();
        self.durable = if after.batches.is_empty() { Offset(0) } else { before.synced.min(after.end()) };
        self.before_truncation = Some(std::mem::replace(&mut self.model, after));
        request(&self.test_log.log);
        let done = self.test_log.wait_for(|progress| progress.truncations > before.truncations).await;
        if done {
            assert_eq!(
                (self.test_log.progress().written, self.test_log.progress().synced),
                (self.model.end(), self.model.end())
            );
            self.before_truncation = None;
        }
        done
    }

    async fn step(&mut self, step: &Step) -> bool {
        let log = self.test_log.log.clone();
        let start = self.model.start;
        let end = self.model.end();
        match *step {
            Step::Append { count, size, time, gap } => {
                self.model.batches.push(batch(end.plus(gap), self.epoch, count, size, time));
                log.append(self.model.batches.last().unwrap().clone());
            }
            Step::NewEpoch => self.epoch += 1,
            Step::Truncate(back) => {
                let to = Offset(end.0.saturating_sub(back));
                let mut after = Model { start: start.min(to), batches: self.model.batches.clone() };
                after.batches.retain(|batch| to >= start && batch.header.end_offset() <= to);
                self.epoch += 1;
                return self.truncate(after, |log| log.truncate(to)).await;
            }
            Step::Reset(to) => {
                self.epoch += 1;
                return self
                    .truncate(Model { start: Offset(to), batches: Vec::new() }, |log| {
                        log.reset(Offset(to), ProducerStates::default())
                    })
                    .await;
            }
            Step::AdvanceStart(by) => {
                self.model.start = start.plus(by).min(self.test_log.progress().written);
                log.advance_start(self.model.start);
            }
            Step::Sync => log.sync(),
            Step::Wait(millis) => tokio::time::sleep(Duration::from_millis(millis)).await,
            Step::Read { from, max_bytes } if end > start => {
                let from = start.plus(from % end.past(start));
                let read = log.read(from..end, max_bytes).await.unwrap();
                assert!(!read.is_empty() && self.model.from(from).starts_with(&read));
                assert!(read.len() == 1 || read.iter().map(|batch| batch.bytes.len()).sum::<usize>() <= max_bytes);
            }
            Step::Read { .. } => {}
            Step::FindTime(time) => {
                let limit = self.test_log.progress().written;
                let records =
                    self.model.batches.iter().flat_map(|batch| Records::open(&batch.bytes).unwrap().flatten());
                let expected = records
                    .filter(|record| (start..limit).contains(&record.offset))
                    .find(|record| record.timestamp >= time);
                let found = log.find_timestamp(time, limit).await.unwrap();
                assert_eq!(found.map(|(offset, ..)| offset), expected.map(|record| record.offset));

                let limit = start.plus(limit.past(start) * time as u64 / 900).min(limit);
                let records =
                    self.model.batches.iter().flat_map(|batch| Records::open(&batch.bytes).unwrap().flatten());
                let expected = records
                    .filter(|record| (start..limit).contains(&record.offset))
                    .min_by_key(|record| -record.timestamp);
                let found = log.find_max_timestamp(limit).await.unwrap();
                assert_eq!(found.map(|(offset, ..)| offset), expected.map(|record| record.offset));
            }
            Step::Reopen => {
                assert_eq!(log.close().await.unwrap(), end);
                self.test_log = TestLog::on(&self.disk).await;
                let recovered = &self.test_log.recovered;
                assert_eq!(
                    (recovered.log_metadata.start, recovered.log_metadata.end, recovered.torn),
                    (start, end, false)
                );
                assert_eq!(
                    recovered.log_metadata.last_epoch(),
                    self.model.from(start).last().map(|last| last.header.leader_epoch)
                );
            }
        }
        true
    }

    async fn check_survivor(&self, disk: FaultyDisk) {
        let test_log = TestLog::on(&disk).await;
        let log_metadata = &test_log.recovered.log_metadata;
        assert_eq!(test_log.recovered.damage, None);
        let found = test_log.read_all(log_metadata.start).await.unwrap();
        let fits = |model: &Model| {
            // Records before the start can come back, so compare from the later of the two starts.
            let from = log_metadata.start.max(model.start);
            let found: Vec<_> = found.iter().filter(|batch| batch.header.end_offset() > from).cloned().collect();
            log_metadata.start <= model.start && model.from(from).starts_with(&found)
        };
        assert!(fits(&self.model) || self.before_truncation.as_ref().is_some_and(fits), "{log_metadata:?}");
        assert!(log_metadata.end >= self.durable, "ends at {}, but {} was synced", log_metadata.end, self.durable);

        let next = batch(log_metadata.end, 1000, 1, 10, 0);
        test_log.log.append(next.clone());
        assert!(test_log.wait_for(|progress| progress.synced == next.header.end_offset()).await);
        let again = TestLog::on(&disk.after_power_cut(0)).await;
        assert_eq!(again.read_all(log_metadata.start).await.unwrap(), [found, vec![next]].concat());
    }
}

fn config(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(2),
        failure_persistence: None,
        max_shrink_iters: 60,
        ..Default::default()
    }
}

proptest! {
    #![proptest_config(config(300))]
    #[test]
    fn the_log_behaves_like_a_list(steps in steps(120)) {
        simulate(async {
            let run = ModelRun::play(&FaultyDisk::default(), &steps).await;
            assert!(run.test_log.wait_for(|progress| progress.synced == run.model.end()).await);
            assert_eq!(run.test_log.read_all(run.model.start).await.unwrap(), run.model.from(run.model.start));
        });
    }
}

proptest! {
    #![proptest_config(config(40))]
    #[test]
    fn a_crash_at_any_write_leaves_a_prefix_with_all_that_was_synced(steps in steps(50), seed: u64) {
        let whole = FaultyDisk::default();
        simulate(ModelRun::play(&whole, &steps));
        for changes in 0..=whole.changes() {
            simulate(async {
                let disk = FaultyDisk::default();
                disk.halt_at(changes);
                let run = ModelRun::play(&disk, &steps).await;
                let killed = disk.after_kill();
let powered_off = disk.after_power_cut(seed ^ changes);
                run.check_survivor(killed).await;
                run.check_survivor(powered_off).await;
            });
        }
    }
}
