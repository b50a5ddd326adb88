//! Reading and writing frames on a replication link, in either direction.

use abreast_net::frame::{self, Frame, FrameReader, Message, OutgoingFrame};
use abreast_net::transport::SendHalf;
use abreast_net::{NetError, Refusal};
use abreast_record::NodeId;

/// The next frame that is of `M`'s kind, or a refusal. It is cancel safe.
///
/// A frame of any other kind is skipped, so that one unknown message does not stop every partition on the link. An
/// unknown version of `M` is returned, and reading it then fails and ends the link. That frame may have held entries of
/// any partition, and only a new link makes the followers fetch those again.
pub(super) async fn next_known_frame<M: Message>(frames: &mut FrameReader, peer: NodeId) -> Result<Frame, NetError> {
    loop {
        let frame = frames.next().await?;
        if [M::KIND, Refusal::KIND].contains(&frame.kind) {
            return Ok(frame);
        }
        tracing::debug!(peer = peer.0, "a frame from node {peer} is skipped: {}", frame.unsupported().message);
    }
}

/// Writes one frame on a link whose hello agreed on the protocol `version`. It fails if the other node could not read
/// the frame.
pub(super) async fn write_frame(send: &mut SendHalf, version: u16, frame: OutgoingFrame) -> Result<(), NetError> {
    frame.check_readable(version)?;
    frame::write(send, [frame]).await
}
