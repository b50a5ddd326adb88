//! The request of `abreast mirror`. Since protocol 2.

use rkyv::{Archive, Deserialize, Serialize};

use crate::frame::Message;
use crate::rpc::Request;

requests! {
    since 2;
    210: MirrorRequest => MirrorReply,
}

wire! {
    /// One of the mirror's commands, in JSON. Any node carries it out, and it is safe to repeat.
    pub struct MirrorRequest(pub Vec<u8>);

    /// The reply to [`MirrorRequest`].
    pub struct MirrorReply {
        /// Metadata of this version shows what the command has changed.
        pub version: u64,
        pub json: Vec<u8>,
    }
}
