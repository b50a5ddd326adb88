//! Slowly reading every log back from its files, so that damage is found while other replicas can still repair it.
//! The log itself checks what is read, and tells its replica.

use std::rc::Rc;
use std::time::Duration;

use abreast_net::api::GetChecksum;
use abreast_record::Offset;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};

use super::control::ControlHandle;
use crate::replica::{Asked, Input, Neighbours, Standing};

/// The first pass comes this soon, so that a node that is often restarted is scrubbed too.
const FIRST_PASS: Duration = Duration::from_secs(600);

pub(super) async fn scrub(neighbours: Rc<Neighbours>, mut control: ControlHandle, shards: usize) {
    let (mut last_pass, mut longest_wait) = (Instant::now(), FIRST_PASS);
    loop {
        let settings = control.view.borrow_and_update().image.cluster_settings();
        let left = settings
            .scrub_interval
            .map_or(FIRST_PASS, |interval| interval.min(longest_wait).saturating_sub(last_pass.elapsed()));
        if !left.is_zero() {
            if let Ok(Err(_)) = timeout(left, control.view.changed()).await {
                return;
            }
            continue;
        }
        (last_pass, longest_wait) = (Instant::now(), Duration::MAX);
        let partitions: Vec<_> = neighbours.replicas.borrow().keys().copied().collect();
        for partition in partitions {
            let (reply, state) = oneshot::channel();
            neighbours.tell(partition, Input::Describe(reply));
            let Ok(Standing { log: state, .. }) = state.await else { continue };
            let mut request = GetChecksum { partition, from: state.start, until: state.end, sum: 0 };
            while request.from < request.until {
                let read = Asked::by(|reply| drop(neighbours.tell(partition, Input::Checksum(request.clone(), reply))));
                let Ok(read) = read.await else { break };
                request.from = if read.bytes == 0 { Offset(u64::MAX) } else { read.next };
                sleep(Duration::from_secs_f64(f64::from(read.bytes) * shards as f64 / settings.scrub_rate as f64))
                    .await;
            }
        }
    }
}
