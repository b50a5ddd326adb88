//! Waits for the acks of one partition's records, and counts them.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Instant;

use abreast_client::Delivery;
use futures_util::FutureExt;
use tokio::sync::Notify;

use super::meter::Meter;

/// The queue of one partition's records that were sent and are not yet counted. The sender calls `push` and finally
/// `close`, while another task runs `count`.
#[derive(Default)]
pub(super) struct PendingAcks {
    /// Each delivery, with the time at which its record was due to be sent.
    deliveries: RefCell<VecDeque<(Instant, Delivery)>>,
    closed: Cell<bool>,
    wake: Notify,
}

impl PendingAcks {
    pub fn push(&self, due: Instant, delivery: Delivery) {
        let mut deliveries = self.deliveries.borrow_mut();
        if deliveries.is_empty() {
            self.wake.notify_one();
        }
        deliveries.push_back((due, delivery));
    }

    pub fn close(&self) {
        self.closed.set(true);
        self.wake.notify_one();
    }

    /// Counts each record as it is acknowledged. Failures are left to the producer's flush to report.
    pub async fn count(self: Rc<Self>, meter: Rc<RefCell<Meter>>, size: usize) {
        let mut now = Instant::now();
        loop {
            let oldest = self.deliveries.borrow_mut().pop_front();
            let Some((due, mut delivery)) = oldest else {
                if self.closed.get() {
                    return;
                }
                self.wake.notified().await;
                now = Instant::now();
                continue;
            };
            // The producer runs on this thread, so an ack can arrive only while this task waits. The clock is therefore
            // read only after a wait.
            let outcome = match (&mut delivery).now_or_never() {
                Some(outcome) => outcome,
                None => delivery.inspect(|_| now = Instant::now()).await,
            };
            if outcome.is_ok() {
                meter.borrow_mut().count(now, size, Some(due));
            }
        }
    }
}
