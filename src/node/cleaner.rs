//! The task that has a shard's logs compacted, with a rest of `log.cleaner.backoff.ms` between sweeps.

use std::rc::Rc;

use tokio::time::{Instant, timeout_at};

use super::session::ControlHandle;
use crate::replica::{self, Neighbours};

pub(super) async fn clean(neighbours: Rc<Neighbours>, mut control: ControlHandle, memory_bytes: usize) {
    let mut last_sweep = Instant::now();
    loop {
        let due = last_sweep + control.view.borrow_and_update().image.cluster_settings().cleaner_interval;
        match timeout_at(due, control.view.changed()).await {
            Ok(Ok(())) => {}
            Ok(Err(_)) => return,
            Err(_) => {
                replica::clean(&neighbours, memory_bytes).await;
                last_sweep = Instant::now();
            }
        }
    }
}
