//! Slowly reading every log back from its files, so that damage is found while other replicas can still repair it.
//! The log checks what it reads, and reports any damage to its replica.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::{ChecksumRequest, ReplicaHandle, ReplicaManager, ReplyFuture};

/// The first pass begins at most this long after the start, so that a node that is often restarted is scrubbed too.
const FIRST_PASS_DELAY: Duration = Duration::from_secs(600);

/// Runs for the life of the shard. The node's `shards` share the rate that the settings allow.
pub async fn run_scrubber(manager: Rc<ReplicaManager>, shards: usize) {
    let mut view = manager.controller.view.clone();
    let mut last_pass = Instant::now();
    let mut longest_wait = FIRST_PASS_DELAY;
    loop {
        let settings = view.borrow_and_update().image.cluster_settings();
        let time_left = |interval: Duration| interval.min(longest_wait).saturating_sub(last_pass.elapsed());
        let wait = settings.scrub_interval.map_or(FIRST_PASS_DELAY, time_left);
        if !wait.is_zero() {
            if let Ok(Err(_)) = timeout(wait, view.changed()).await {
                return;
            }
            continue;
        }
        last_pass = Instant::now();
        longest_wait = Duration::MAX;
        let replicas: Vec<_> = manager.replicas.borrow().values().cloned().collect();
        for replica in replicas {
            scrub(&replica, settings.scrub_rate as f64 / shards as f64).await;
        }
    }
}

async fn scrub(replica: &ReplicaHandle, bytes_per_second: f64) {
    let Ok(status) = ReplyFuture::new(|reply| replica.status(reply)).await else { return };
    let mut request = ChecksumRequest { from: status.start, until: status.end, sum: 0 };
    while request.from < request.until
        && let Ok(read) = ReplyFuture::new(|reply| replica.checksum(request, reply)).await
        && read.bytes > 0
    {
        request.from = read.next;
        sleep(Duration::from_secs_f64(f64::from(read.bytes) / bytes_per_second)).await;
    }
}
