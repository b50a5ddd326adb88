//! The workloads.
//!
//! At a fixed rate, record `n` is due at `n / rate`, and its latency counts from then however late it was sent. So a
//! stall is charged to every record that it delayed, and not only to the one that met it.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use abreast_client::{Consumer, ConsumerBuilder, Delivery, Producer, Record};
use anyhow::Context;
use bytes::Bytes;
use futures_util::TryStreamExt;
use rustc_hash::FxHashMap;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::meter::Meter;

/// Larger than any codec's window, so that values do not repeat within one.
const RANDOM_POOL: usize = 4 << 20;

#[derive(Clone, Copy)]
pub(super) enum Timing {
    Records(u64),
    Period { warmup: Duration, measured: Duration },
}

pub(super) struct Load {
    pub producer: Producer,
    pub topic: String,
    pub record_size: usize,
    pub rate: Option<u64>,
    pub timing: Timing,
}

impl Load {
    fn meter(&self, start: Instant) -> Meter {
        Meter::starting(start + if let Timing::Period { warmup, .. } = self.timing { warmup } else { Duration::ZERO })
    }

    /// Sends on schedule, and returns how many it sent. `value` makes a record's value from random bytes and its due time.
    async fn send_all(
        &self,
        start: Instant,
        pool: Bytes,
        value: impl Fn(Bytes, Instant) -> Bytes,
        mut sent: impl FnMut(Instant, Delivery),
    ) -> anyhow::Result<u64> {
        let mut count = 0;
        loop {
            let due =
                self.rate.map_or_else(Instant::now, |rate| start + Duration::from_secs_f64(count as f64 / rate as f64));
            let finished = match self.timing {
                Timing::Records(records) => count >= records,
                Timing::Period { warmup, measured } => due >= start + warmup + measured,
            };
            if finished {
                self.producer.flush().await?;
                return Ok(count);
            }
            if self.rate.is_some() && due > Instant::now() {
                tokio::time::sleep_until(due.into()).await;
            }
            let at = (count as usize * self.record_size) % RANDOM_POOL;
            sent(
                due,
                self.producer.send(&self.topic, Record::new(value(pool.slice(at..at + self.record_size), due))).await?,
            );
            count += 1;
        }
    }

    fn random_pool(&self) -> Bytes {
        let mut pool = vec![0; RANDOM_POOL + self.record_size];
        fastrand::fill(&mut pool);
        pool.into()
    }

    pub async fn produce(&self) -> anyhow::Result<Meter> {
        let (pool, size, start) = (self.random_pool(), self.record_size, Instant::now());
        let meter = Rc::new(RefCell::new(self.meter(start)));
        // Acks come in order within a partition, so each has its own task, and a slow one does not skew the others.
        let (mut queues, mut waiters) = (FxHashMap::default(), JoinSet::new());
        let enqueue = |due, delivery: Delivery| {
            let queue = queues.entry(delivery.partition()).or_insert_with(|| {
                let ((queue, mut deliveries), meter) =
                    (mpsc::unbounded_channel::<(Instant, Delivery)>(), meter.clone());
                waiters.spawn_local(tokio::task::unconstrained(async move {
                    while let Some((due, delivery)) = deliveries.recv().await {
                        // The flush at the end reports a failure.
                        if delivery.await.is_ok() {
                            meter.borrow_mut().count(Instant::now(), size, Some(due));
                        }
                    }
                }));
                queue
            });
            let _ = queue.send((due, delivery));
        };
        self.send_all(start, pool, |random, _| random, enqueue).await?;
        drop(queues);
        waiters.join_all().await;
        let meter = Rc::into_inner(meter).context("the meter is still in use")?.into_inner();
        meter.finish();
        Ok(meter)
    }

    /// Each value begins with its due time. Fails unless every record arrives.
    pub async fn end_to_end(&self, mut consumer: Consumer, patience: Duration) -> anyhow::Result<Meter> {
        let (pool, start) = (self.random_pool(), Instant::now());
        let (mut meter, received, total) = (self.meter(start), Cell::new(0), Cell::new(u64::MAX));
        let stamped = |random: Bytes, due: Instant| {
            Bytes::from([&((due - start).as_nanos() as u64).to_be_bytes(), &random[8..]].concat())
        };
        let send = async {
            total.set(self.send_all(start, pool, stamped, |_, _| ()).await?);
            if received.get() < total.get() {
                tokio::time::sleep(patience).await;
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
        meter.finish();
        Ok(meter)
    }
}

pub(super) async fn consume(consumer: ConsumerBuilder, most: Option<u64>) -> anyhow::Result<Meter> {
    let mut meter = Meter::starting(Instant::now());
    let mut consumer = consumer.build().await?;
    while Some(meter.records()) != most
        && let Some(record) = consumer.try_next().await?
    {
        meter.count(Instant::now(), record.value.map_or(0, |value| value.len()), None);
    }
    meter.finish();
    Ok(meter)
}
