//! Congestion control for QUIC.
//!
//! CUBIC suits a data centre, but it takes every lost packet for congestion. On a long path with a little random loss,
//! its window stays tiny. BBR measures the path instead, but every ten seconds it nearly stops to do so. So a connection
//! starts with CUBIC, and changes to BBR if it loses a packet on a long path that has no queue. quinn's BBR hardly reacts
//! to loss, so the connection goes back to CUBIC when a loss comes with a long queue.

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

use quinn::congestion::{BbrConfig, Controller, ControllerFactory, CubicConfig};
use quinn_proto::RttEstimator;

/// The receiver may wait for this many packets before it acknowledges them.
pub(crate) const PACKETS_PER_ACK: u32 = 16;
/// A smaller window would make the sender wait for a delayed acknowledgement.
const MIN_WINDOW_PACKETS: u64 = 2 * PACKETS_PER_ACK as u64 + 2;
/// A path is long if no round trip has been shorter than this. The zones of one cloud region are closer.
const LONG_PATH: Duration = Duration::from_millis(5);

/// Makes each connection's congestion controller.
pub(crate) struct CubicThenBbr {
    /// The receiver has been asked for one acknowledgement for each [`PACKETS_PER_ACK`] packets.
    pub has_rare_acks: bool,
    /// The largest packet that is sent to find the path's MTU.
    pub max_probe: u16,
}

impl ControllerFactory for CubicThenBbr {
    fn build(self: Arc<Self>, now: Instant, mtu: u16) -> Box<dyn Controller> {
        let min_packets = if self.has_rare_acks { MIN_WINDOW_PACKETS } else { 0 };
        let current = cubic(now, mtu, min_packets);
        // A probe that is too large for the path takes up the window until it counts as lost. If it filled the window,
        // every heartbeat behind it would wait for that timeout.
        let min_bytes = 2 * u64::from(self.max_probe);
        let [min_rtt, rtt] = [Duration::ZERO; 2];
        Box::new(Switching { current, uses_bbr: false, min_rtt, rtt, min_packets, min_bytes, mtu })
    }
}

fn cubic(now: Instant, mtu: u16, min_packets: u64) -> Box<dyn Controller> {
    let mut config = CubicConfig::default();
    if min_packets > 0 {
        config.initial_window(min_packets * u64::from(mtu));
    }
    Arc::new(config).build(now, mtu)
}

/// One connection's congestion controller. It passes every event to the algorithm that is in use.
struct Switching {
    current: Box<dyn Controller>,
    uses_bbr: bool,
    min_rtt: Duration,
    rtt: Duration,
    /// The window is never below either of these.
    min_packets: u64,
    min_bytes: u64,
    mtu: u16,
}

impl Controller for Switching {
    fn on_sent(&mut self, now: Instant, bytes: u64, last_packet_number: u64) {
        self.current.on_sent(now, bytes, last_packet_number);
    }

    fn on_ack(&mut self, now: Instant, sent: Instant, bytes: u64, app_limited: bool, rtt: &RttEstimator) {
        self.min_rtt = rtt.min();
        self.rtt = rtt.get();
        self.current.on_ack(now, sent, bytes, app_limited, rtt);
    }

    fn on_end_acks(&mut self, now: Instant, in_flight: u64, app_limited: bool, largest_acked: Option<u64>) {
        self.current.on_end_acks(now, in_flight, app_limited, largest_acked);
    }

    fn on_congestion_event(&mut self, now: Instant, sent: Instant, is_persistent: bool, lost_bytes: u64) {
        let queue_limit = self.min_rtt * if self.uses_bbr { 3 } else { 2 };
        let suits_bbr = self.min_rtt >= LONG_PATH && self.rtt < queue_limit && !is_persistent;
        match (std::mem::replace(&mut self.uses_bbr, suits_bbr), suits_bbr) {
            (false, true) => {
                let mut bbr = BbrConfig::default();
                bbr.initial_window(self.window());
                self.current = Arc::new(bbr).build(now, self.mtu);
            }
            (true, false) => self.current = cubic(now, self.mtu, self.min_packets),
            _ => self.current.on_congestion_event(now, sent, is_persistent, lost_bytes),
        }
    }

    fn on_mtu_update(&mut self, mtu: u16) {
        self.mtu = mtu;
        self.current.on_mtu_update(mtu);
    }

    fn window(&self) -> u64 {
        self.current.window().max(self.min_packets * u64::from(self.mtu)).max(self.min_bytes)
    }

    fn initial_window(&self) -> u64 {
        self.current.initial_window()
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(Switching { current: self.current.clone_box(), ..*self })
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lost_probe_of_the_mtu_leaves_room_for_other_packets() {
        let now = Instant::now();
        for (has_rare_acks, max_probe) in [(false, 65_000), (true, 6_500)] {
            let mut controller = Arc::new(CubicThenBbr { has_rare_acks, max_probe }).build(now, 1200);
            let needed = u64::from(max_probe) + 4 * 1200;
            assert!(controller.window() > needed);
            let later = now + Duration::from_secs(1);
            controller.on_congestion_event(later, later, true, 1200);
            assert!(controller.window() > needed);
        }
    }

    #[test]
    fn bbr_is_used_only_for_loss_on_a_long_path_with_no_long_queue() {
        let now = Instant::now();
        let controller = Arc::new(CubicThenBbr { has_rare_acks: true, max_probe: 6_500 }).build(now, 1200);
        let mut controller: Box<Switching> = controller.into_any().downcast().unwrap();
        for (min_rtt, rtt, is_persistent, expected) in [
            (1, 1, false, false),
            (40, 90, false, false),
            (40, 45, false, true),
            (40, 90, false, true),
            (40, 130, false, false),
            (40, 45, false, true),
            (40, 45, true, false),
        ] {
            [controller.min_rtt, controller.rtt] = [min_rtt, rtt].map(Duration::from_millis);
            controller.on_congestion_event(now, now, is_persistent, 1200);
            assert_eq!(controller.current.clone_box().into_any().is::<quinn::congestion::Bbr>(), expected);
            assert!(controller.window() > 2 * 1200 * u64::from(PACKETS_PER_ACK));
        }
    }
}
