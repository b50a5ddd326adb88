//! One line of a golden file: a value, the bytes that this build encodes it to, and a way to decode bytes back.

use std::any::type_name;
use std::fmt::Debug;

use abreast_net::frame::{Decoder, Limits, Message, OutgoingFrame};
use bytes::Bytes;

/// The request id of every sample frame.
const REQUEST_ID: u32 = 0x0a0b_0c0d;

/// Decodes bytes, and panics unless they hold the sample's value.
type DecodeCheck = Box<dyn Fn(&[u8])>;

/// A value whose encoding is pinned.
pub struct Sample {
    /// The key in the golden file. It is not taken from a type's name, so that renaming a type changes no file.
    pub name: String,
    pub encoded: Vec<u8>,
    pub assert_decodes: DecodeCheck,
    /// `None` if the bytes are not a frame.
    pub message: Option<SampleMessage>,
}

/// The message that a sample frame holds.
pub struct SampleMessage {
    pub type_name: &'static str,
    pub kind: u16,
    pub version: u16,
    pub frame: OutgoingFrame,
}

impl Sample {
    /// A frame with no payload.
    pub fn frame<M: Message + PartialEq + Debug + 'static>(name: impl Into<String>, message: M) -> Sample {
        Sample::with_payload(name, message, b"")
    }

    pub fn with_payload<M: Message + PartialEq + Debug + 'static>(
        name: impl Into<String>,
        message: M,
        payload: &'static [u8],
    ) -> Sample {
        Sample::compared_by(name, message, payload, |message| message)
    }

    /// For a message that is not `PartialEq`. The sample is compared by what `fields` returns.
    pub fn compared_by<M: Message + 'static, F: PartialEq + Debug + 'static>(
        name: impl Into<String>,
        message: M,
        payload: &'static [u8],
        fields: fn(M) -> F,
    ) -> Sample {
        let name = name.into();
        let frame = OutgoingFrame::new(&message, vec![Bytes::from_static(payload)]).with_id(REQUEST_ID);
        let expected = fields(message);
        Sample {
            name: name.clone(),
            encoded: frame.clone().into_parts().flatten().collect(),
            message: Some(SampleMessage { type_name: type_name::<M>(), kind: M::KIND, version: M::VERSION, frame }),
            assert_decodes: Box::new(move |bytes| {
                let mut input = Bytes::copy_from_slice(bytes);
                let frame = Decoder::new(Limits::FROM_NODE).feed(&mut input);
                let Ok(Some(frame)) = frame else { panic!("{name}: the bytes are not a whole frame: {frame:?}") };
                assert!(input.is_empty(), "{name}: bytes follow the frame");
                assert_eq!((frame.id, &frame.payload[..]), (REQUEST_ID, payload), "{name}");
                assert_eq!(frame.decode().map(fields).as_ref(), Ok(&expected), "{name}");
            }),
        }
    }

    /// Bytes that have an encoding of their own, and travel inside a message.
    pub fn embedded<T: PartialEq + Debug + 'static>(
        name: &'static str,
        value: T,
        encoded: Vec<u8>,
        decode: fn(&[u8]) -> Option<T>,
    ) -> Sample {
        let assert_decodes = Box::new(move |bytes: &[u8]| assert_eq!(decode(bytes).as_ref(), Some(&value), "{name}"));
        Sample { name: name.into(), encoded, assert_decodes, message: None }
    }

    /// The sample's line in a golden file: its name, a space, and its bytes in hex.
    pub fn line(&self) -> String {
        let hex: String = self.encoded.iter().map(|byte| format!("{byte:02x}")).collect();
        format!("{} {hex}", self.name)
    }
}
