//! The produce, consume and end-to-end workloads of `abreast bench`.
//!
//! At a fixed rate, record `n` is due at `n / rate`. Its latency is measured from that time, even if it was sent later.
//! So a stall shows in the latency of every record that it delayed, and not only in the record that was being sent.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use abreast_client::{Consumer, ConsumerBuilder, Delivery, Producer, Record};
use anyhow::Context;
use bytes::Bytes;
use futures_util::{FutureExt, TryStreamExt};
use rustc_hash::FxHashMap;
use tokio::task::JoinSet;

use super::meter::Meter;
use super::pending::PendingAcks;

/// The pool is larger than any compression codec's window, so that values do not repeat within a window.
const RANDOM_POOL_LEN: usize = 4 << 20;
const KEY_LEN: usize = 8;

/// When the producers stop: after a number of records, or after a time.
#[derive(Clone, Copy)]
pub(super) enum RunLength {
    Records(u64),
    Period { warmup: Duration, measured: Duration },
}

/// The records that all the producers send together. With `n` producers, each sends every `n`th record.
pub(super) struct Load {
    pub topic: String,
    pub record_size: usize,
    pub keyed: bool,
    pub producers: u64,
    pub rate: Option<u64>,
    pub length: RunLength,
    pub pool: &'static [u8],
}

/// Returns random bytes to take keys and values from. They are never freed, so that slices need no reference count, on
/// which threads would contend.
pub(super) fn random_pool(record_size: usize) -> &'static [u8] {
    let mut pool = vec![0; RANDOM_POOL_LEN + record_size];
    fastrand::fill(&mut pool);
    pool.leak()
}

impl Load {
    pub fn measured_from(&self, start: Instant) -> Instant {
        start + if let RunLength::Period { warmup, .. } = self.length { warmup } else { Duration::ZERO }
    }

    fn random(&self, number: u64, len: usize) -> Bytes {
        Bytes::from_static(&self.pool[number as usize * len % RANDOM_POOL_LEN..][..len])
    }

    /// Sends the records of producer `index` on schedule, and returns how many it sent. `value` builds a record's value
    /// from random bytes and the record's due time. `on_sent` gets each due time and delivery.
    async fn send_all(
        &self,
        (index, producer): (u64, &Producer),
        start: Instant,
        value: impl Fn(Bytes, Instant) -> Bytes,
        mut on_sent: impl FnMut(Instant, Delivery),
    ) -> anyhow::Result<u64> {
        let mut count = 0;
        loop {
            let number = index + count * self.producers;
            let due = self
                .rate
                .map_or_else(Instant::now, |rate| start + Duration::from_secs_f64(number as f64 / rate as f64));
            let finished = match self.length {
                RunLength::Records(records) => number >= records,
                RunLength::Period { warmup, measured } => due >= start + warmup + measured,
            };
            if finished {
                producer.flush().await?;
                return Ok(count);
            }
            if self.rate.is_some() && due > Instant::now() {
                tokio::time::sleep_until(due.into()).await;
            }
            let record = Record::new(value(self.random(number, self.record_size), due));
            let record = if self.keyed { record.key(self.random(number, KEY_LEN)) } else { record };
            on_sent(due, producer.send(&self.topic, record).await?);
            count += 1;
        }
    }

    /// Runs these producers, each with its index, on this thread.
    pub async fn produce(
        self: Arc<Load>,
        producers: Vec<(u64, Producer)>,
        start: Instant,
        meter: Meter,
    ) -> anyhow::Result<Meter> {
        let meter = Rc::new(RefCell::new(meter));
        let mut tasks = JoinSet::new();
        for (index, producer) in producers {
            let load = self.clone();
            let meter = meter.clone();
            tasks.spawn_local(async move { load.produce_share((index, &producer), start, meter).await });
        }
        while let Some(outcome) = tasks.join_next().await {
            outcome??;
        }
        let meter = Rc::into_inner(meter).context("the meter is still in use")?.into_inner();
        meter.finish();
        Ok(meter)
    }

    async fn produce_share(
        &self,
        producer: (u64, &Producer),
        start: Instant,
        meter: Rc<RefCell<Meter>>,
    ) -> anyhow::Result<()> {
        // Acks arrive in order only within a partition. Each partition therefore has its own task, so that a slow
        // partition does not distort the latencies of the others.
        let mut queues = FxHashMap::default();
        let mut waiters = JoinSet::new();
        let size = self.record_size;
        let enqueue = |due, delivery: Delivery| {
            let queue = queues.entry(delivery.partition()).or_insert_with(|| {
                let queue = Rc::<PendingAcks>::default();
                waiters.spawn_local(tokio::task::unconstrained(queue.clone().count(meter.clone(), size)));
                queue
            });
            queue.push(due, delivery);
        };
        let sent = self.send_all(producer, start, |random, _| random, enqueue).await?;
        queues.values().for_each(|queue| queue.close());
        waiters.join_all().await;
        meter.borrow_mut().sent += sent;
        Ok(())
    }

    /// Measures the time from when each record is due until the consumer receives it. The due time is in the first
    /// eight bytes of the value. Fails if a record is still missing `max_wait` after the last one was sent.
    pub async fn end_to_end(
        &self,
        producer: Producer,
        mut consumer: Consumer,
        max_wait: Duration,
    ) -> anyhow::Result<Meter> {
        let start = Instant::now();
        let mut meter = Meter::with_progress(self.measured_from(start));
        let received = Cell::new(0);
        let total = Cell::new(u64::MAX);
        let stamped = |random: Bytes, due: Instant| {
            Bytes::from([&((due - start).as_nanos() as u64).to_be_bytes(), &random[8..]].concat())
        };
        let send = async {
            total.set(self.send_all((0, &producer), start, stamped, |_, _| ()).await?);
            if received.get() < total.get() {
                tokio::time::sleep(max_wait).await;
                anyhow::bail!("only {} of {} records reached the consumer", received.get(), total.get());
            }
            Ok(())
        };
        let receive = async {
            while received.get() < total.get() {
                let value = consumer.try_next().await?.context("the consumer stopped")?.value.unwrap_or_default();
                let due = value
                    .first_chunk()
                    .and_then(|&nanos| start.checked_add(Duration::from_nanos(u64::from_be_bytes(nanos))));
                meter.count(Instant::now(), value.len(), due);
                received.update(|count| count + 1);
            }
            Ok(())
        };
        tokio::select! { outcome = send => outcome, outcome = receive => outcome }?;
        meter.sent = total.get();
        meter.finish();
        Ok(meter)
    }
}

pub(super) async fn consume(consumer: ConsumerBuilder, max_records: Option<u64>) -> anyhow::Result<Meter> {
    let mut meter = Meter::with_progress(Instant::now());
    let mut consumer = consumer.build().await?;
    let mut now = Instant::now();
    while Some(meter.records()) != max_records {
        // Reading the clock costs as much as consuming a record, so it is read only after a wait and at the end.
        let next = match consumer.try_next().now_or_never() {
            Some(next) => next,
            None => consumer.try_next().inspect(|_| now = Instant::now()).await,
        };
        let Some(record) = next? else { break };
        meter.count(now, record.value.map_or(0, |value| value.len()), None);
    }
    meter.stop_clock();
    meter.finish();
    Ok(meter)
}
