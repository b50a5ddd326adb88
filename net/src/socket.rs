//! A wrapper around quinn's UDP socket, which makes fewer system calls and needs less memory.
//!
//! quinn gives the kernel at most ten packets at a time, and the kernel's work is mostly for each call. So while a
//! connection has more to send, its packets are gathered here until they fill one call. The receiver gains too, because
//! the kernel hands it the same long runs.

use std::io::{self, ErrorKind, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};

use quinn::udp::{EcnCodepoint, RecvMeta, Transmit};
use quinn::{AsyncUdpSocket, UdpPoller};

/// If quinn sends this many packets at once, it probably has more.
const QUINN_MAX_SEGMENTS: usize = 10;
/// What fits in one UDP datagram, with either version of IP.
const MAX_RUN_BYTES: usize = 65_000;
/// Packets for further destinations are sent as they come.
const MAX_RUNS: usize = 16;

/// What all the packets of one system call must have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Envelope {
    destination: SocketAddr,
    ecn: Option<EcnCodepoint>,
    src_ip: Option<IpAddr>,
    segment_size: usize,
}

/// Gathered packets. All have the full size, except perhaps the last.
#[derive(Debug)]
struct Run {
    envelope: Envelope,
    packets: Vec<u8>,
    /// Packets have been added since the flushing task last looked.
    has_grown: bool,
}

impl Run {
    /// Whether the transmit's packets can follow those of this run.
    fn is_continued_by(&self, transmit: &Transmit) -> bool {
        let Envelope { ecn, src_ip, segment_size, .. } = self.envelope;
        (ecn, src_ip) == (transmit.ecn, transmit.src_ip)
            && self.packets.len().is_multiple_of(segment_size)
            && transmit.segment_size.map_or(transmit.contents.len() <= segment_size, |size| size == segment_size)
    }
}

#[derive(Debug, Default)]
struct Runs {
    /// At most one for each destination, so that packets keep their order.
    open: Vec<Run>,
    spare_buffers: Vec<Vec<u8>>,
    is_flusher_running: bool,
}

/// The socket, and the packets that wait to be sent on it.
#[derive(Debug)]
struct Shared {
    socket: Arc<dyn AsyncUdpSocket>,
    runs: Mutex<Runs>,
}

/// A UDP socket that gathers outgoing packets. They wait only until the tasks that are ready have had their turn.
#[derive(Debug)]
pub(crate) struct GatheringSocket(Arc<Shared>);

impl GatheringSocket {
    pub fn new(socket: Arc<dyn AsyncUdpSocket>) -> GatheringSocket {
        GatheringSocket(Arc::new(Shared { socket, runs: Mutex::default() }))
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Runs> {
        self.runs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn has_room(&self, len: usize, segment_size: usize) -> bool {
        len <= MAX_RUN_BYTES.min(segment_size * self.socket.max_transmit_segments())
    }

    /// Sends one run, and removes it unless the socket is full. After any other error its packets count as lost.
    fn send_run(&self, runs: &mut Runs, index: usize) -> io::Result<()> {
        let Run { envelope: Envelope { destination, ecn, src_ip, segment_size }, ref packets, .. } = runs.open[index];
        let transmit = Transmit { destination, ecn, contents: packets, segment_size: Some(segment_size), src_ip };
        match self.socket.try_send(&transmit) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Err(error),
            _ => runs.spare_buffers.push(runs.open.swap_remove(index).packets),
        }
        Ok(())
    }

    /// Sends the runs that have stopped growing. Returns whether any run is left.
    fn send_finished_runs(&self) -> io::Result<bool> {
        let mut runs = self.lock();
        for index in (0..runs.open.len()).rev() {
            if !std::mem::take(&mut runs.open[index].has_grown) {
                self.send_run(&mut runs, index)?;
            }
        }
        runs.is_flusher_running = !runs.open.is_empty();
        Ok(runs.is_flusher_running)
    }

    async fn flush(self: Arc<Self>) {
        let mut poller = None;
        loop {
            match self.send_finished_runs() {
                Ok(false) => return,
                Ok(true) => go_to_end_of_queue().await,
                Err(_) => {
                    let poller = poller.get_or_insert_with(|| self.socket.clone().create_io_poller());
                    if std::future::poll_fn(|context| poller.as_mut().poll_writable(context)).await.is_err() {
                        return;
                    }
                }
            }
        }
    }
}

/// Lets the tasks that are ready run once. tokio's `yield_now` would also wait for a poll of all sockets.
async fn go_to_end_of_queue() {
    let mut has_yielded = false;
    std::future::poll_fn(|context| match std::mem::replace(&mut has_yielded, true) {
        true => Poll::Ready(()),
        false => {
            context.waker().wake_by_ref();
            Poll::Pending
        }
    })
    .await
}

impl AsyncUdpSocket for GatheringSocket {
    fn try_send(&self, transmit: &Transmit) -> io::Result<()> {
        let shared = &self.0;
        let Transmit { destination, ecn, contents, segment_size, src_ip } = *transmit;
        let full_size = segment_size.filter(|size| contents.len() == size * QUINN_MAX_SEGMENTS);
        let mut runs = shared.lock();
        if let Some(index) = runs.open.iter().position(|run| run.envelope.destination == destination) {
            let run = &mut runs.open[index];
            let size = run.envelope.segment_size;
            if run.is_continued_by(transmit) && shared.has_room(run.packets.len() + contents.len(), size) {
                run.packets.extend_from_slice(contents);
                run.has_grown = true;
                if full_size.is_none() || !shared.has_room(run.packets.len() + contents.len(), size) {
                    // If the socket is full, the flushing task sends the run.
                    let _ = shared.send_run(&mut runs, index);
                }
                return Ok(());
            }
            shared.send_run(&mut runs, index)?;
        }
        let Some(segment_size) =
            full_size.filter(|&size| runs.open.len() < MAX_RUNS && shared.has_room(2 * contents.len(), size))
        else {
            drop(runs);
            return shared.socket.try_send(transmit);
        };
        let mut packets = runs.spare_buffers.pop().unwrap_or_else(|| Vec::with_capacity(MAX_RUN_BYTES));
        packets.clear();
        packets.extend_from_slice(contents);
        runs.open.push(Run { envelope: Envelope { destination, ecn, src_ip, segment_size }, packets, has_grown: true });
        if !std::mem::replace(&mut runs.is_flusher_running, true) {
            tokio::spawn(shared.clone().flush());
        }
        Ok(())
    }

    /// quinn allocates this many packets of the maximum size for each of its 32 receive slots. One is enough, because
    /// the endpoint's maximum packet size is already as large as anything that the kernel coalesces.
    fn max_receive_segments(&self) -> usize {
        1
    }

    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        self.0.socket.clone().create_io_poller()
    }

    fn poll_recv(
        &self,
        context: &mut Context,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        self.0.socket.poll_recv(context, buffers, meta)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.socket.local_addr()
    }

    fn max_transmit_segments(&self) -> usize {
        self.0.socket.max_transmit_segments()
    }

    fn may_fragment(&self) -> bool {
        self.0.socket.may_fragment()
    }
}

#[cfg(test)]
mod tests {
    use quinn::Runtime;

    use super::*;

    fn socket() -> GatheringSocket {
        let socket = crate::quic::bind(([127, 0, 0, 1], 0).into()).unwrap();
        GatheringSocket::new(quinn::TokioRuntime.wrap_udp_socket(socket).unwrap())
    }

    #[tokio::test]
    async fn each_destination_gets_its_packets_whole_and_in_order() {
        let sender = Arc::new(socket());
        let mut poller = sender.clone().create_io_poller();
        std::future::poll_fn(|context| poller.as_mut().poll_writable(context)).await.unwrap();
        let mut receivers = Vec::new();
        for _ in 0..2 {
            receivers.push(tokio::net::UdpSocket::bind("127.0.0.1:0").await.unwrap());
        }
        let mut expected = [Vec::new(), Vec::new()];
        // The last runs stay open, and only the flushing task can send them.
        let lens = [1000, 1000, 1000, 1000, 1000, 1000, 1000, 250, 1000, 30, 1000, 101, 2000, 1000];
        for (number, len) in lens.into_iter().enumerate() {
            for (receiver, expected) in receivers.iter().zip(&mut expected) {
                let contents = vec![number as u8; len];
                let size = if len == 101 { len } else { (len / 10).max(100) }.min(len);
                let segment_size = Some(size).filter(|&size| size < len && sender.max_transmit_segments() > 1);
                let destination = receiver.local_addr().unwrap();
                sender
                    .try_send(&Transmit { destination, ecn: None, contents: &contents, segment_size, src_ip: None })
                    .unwrap();
                expected.extend(contents.chunks(segment_size.unwrap_or(len)).map(<[u8]>::to_vec));
            }
        }
        for (receiver, expected) in receivers.iter().zip(expected) {
            for packet in expected {
                let mut buffer = [0; 4000];
                let receiving = tokio::time::timeout(std::time::Duration::from_secs(60), receiver.recv(&mut buffer));
                let len = receiving.await.unwrap().unwrap();
                assert_eq!(buffer[..len], packet);
            }
        }
    }
}
