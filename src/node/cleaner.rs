//! The task that has a shard's logs compacted, with a rest of `log.cleaner.backoff.ms` between sweeps.

use std::rc::Rc;

use abreast_record::PartitionId;
use tokio::time::{Instant, timeout_at};

use super::control::ControlHandle;
use crate::controller::Image;
use crate::replica::{self, Neighbours};

fn compacted(image: &Image, neighbours: &Neighbours) -> Vec<PartitionId> {
    let topics = image.topics.values().filter(|topic| image.topic_settings(&topic.overrides).cleanup.compact);
    let held = neighbours.replicas.borrow();
    topics.flat_map(|topic| topic.each_partition()).map(|(id, _)| id).filter(|id| held.contains_key(id)).collect()
}

pub(super) async fn clean(neighbours: Rc<Neighbours>, mut control: ControlHandle, memory_bytes: usize) {
    let mut last_sweep = Instant::now();
    loop {
        let due = last_sweep + control.view.borrow_and_update().image.cluster_settings().cleaner_interval;
        match timeout_at(due, control.view.changed()).await {
            Ok(Ok(())) => {}
            Ok(Err(_)) => return,
            Err(_) => {
                let partitions = compacted(&control.view.borrow().image, &neighbours);
                replica::clean(&neighbours, partitions, memory_bytes).await;
                last_sweep = Instant::now();
            }
        }
    }
}
