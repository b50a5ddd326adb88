//! A wrapper around a UDP socket that makes quinn allocate a smaller receive buffer.
//!
//! quinn allocates space for 64 packets of the maximum size in each of its 32 receive slots. With our packet size, that
//! is 133 MB for each endpoint. The kernel never coalesces packets beyond 64 KiB, so most of that memory is never used,
//! but with huge pages it would still be resident.

use std::io::{self, IoSliceMut};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use quinn::udp::{RecvMeta, Transmit};
use quinn::{AsyncUdpSocket, UdpPoller};

/// Forwards every call to the inner socket, but reports one segment for each receive.
#[derive(Debug)]
pub(crate) struct SingleSegmentSocket(pub Arc<dyn AsyncUdpSocket>);

impl AsyncUdpSocket for SingleSegmentSocket {
    /// One segment is enough, because the endpoint's maximum packet size is already as large as anything that the
    /// kernel coalesces.
    fn max_receive_segments(&self) -> usize {
        1
    }

    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        self.0.clone().create_io_poller()
    }

    fn try_send(&self, transmit: &Transmit) -> io::Result<()> {
        self.0.try_send(transmit)
    }

    fn poll_recv(
        &self,
        context: &mut Context,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        self.0.poll_recv(context, buffers, meta)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }

    fn max_transmit_segments(&self) -> usize {
        self.0.max_transmit_segments()
    }

    fn may_fragment(&self) -> bool {
        self.0.may_fragment()
    }
}
