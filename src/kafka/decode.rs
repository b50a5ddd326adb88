//! Reading Kafka's primitive types. Nothing is allocated for a length until the request is known to be that long.

use bytes::{Buf, BytesMut};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

/// The limit on the array items in one request. It is enough to name every partition of the largest cluster, even if
/// each partition is in a topic of its own.
const MAX_ITEMS: usize = 2 * crate::controller::MAX_CLUSTER_PARTITIONS + 1000;
const MAX_STRING_BYTES: usize = i16::MAX as usize;

/// Why a request could not be decoded.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("the request is malformed: {0}")]
    Malformed(&'static str),
    #[error("the request has more than {MAX_ITEMS} items")]
    TooManyItems,
    #[error("version {version} of API {api_key} is not served")]
    Unsupported { api_key: i16, version: i16, correlation_id: i32 },
}

const TRUNCATED: DecodeError = DecodeError::Malformed("the frame ends too early");
const UNEXPECTED_NULL: DecodeError = DecodeError::Malformed("a field that must have a value is null");

/// The unread part of one request, with the version that decides which fields the request has.
pub(super) struct Reader {
    bytes: BytesMut,
    pub version: i16,
    /// In a flexible version, lengths are varints, and each structure ends in tagged fields.
    pub flexible: bool,
    items_left: usize,
}

/// A type that can be read from a request.
pub(super) trait Decode: Sized {
    fn decode(reader: &mut Reader) -> Result<Self, DecodeError>;
}

impl Reader {
    pub fn new(bytes: BytesMut) -> Reader {
        Reader { bytes, version: 0, flexible: false, items_left: MAX_ITEMS }
    }

    pub fn read<T: Decode>(&mut self) -> Result<T, DecodeError> {
        T::decode(self)
    }

    pub fn items_read(&self) -> usize {
        MAX_ITEMS - self.items_left
    }

    fn take(&mut self, len: usize) -> Result<BytesMut, DecodeError> {
        if len <= self.bytes.len() { Ok(self.bytes.split_to(len)) } else { Err(TRUNCATED) }
    }

    fn varint(&mut self) -> Result<usize, DecodeError> {
        let mut value = 0;
        for shift in (0..35).step_by(7) {
            let byte = self.bytes.try_get_u8().or(Err(TRUNCATED))?;
            value |= usize::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(DecodeError::Malformed("a varint is longer than 5 bytes"))
    }

    /// Reads the length of a string, array or byte field, or `None` for null. `Fixed` is the type of the length in
    /// versions that are not flexible.
    fn length<Fixed: Decode + Into<i32>>(&mut self) -> Result<Option<usize>, DecodeError> {
        Ok(if self.flexible { self.varint()?.checked_sub(1) } else { self.read::<Fixed>()?.into().try_into().ok() })
    }

    fn count_items(&mut self, count: usize) -> Result<(), DecodeError> {
        if count > self.bytes.len() {
            return Err(TRUNCATED);
        }
        self.items_left = self.items_left.checked_sub(count).ok_or(DecodeError::TooManyItems)?;
        Ok(())
    }

    /// Skips the tagged fields at the end of a structure. No supported request needs any of them.
    pub fn skip_tags(&mut self) -> Result<(), DecodeError> {
        let count = if self.flexible { self.varint()? } else { 0 };
        self.count_items(count)?;
        for _ in 0..count {
            let _tag = self.varint()?;
            let len = self.varint()?;
            self.take(len)?;
        }
        Ok(())
    }
}

macro_rules! numbers {
    ($($type:ty: $get:ident,)*) => {$(
        impl Decode for $type {
            fn decode(reader: &mut Reader) -> Result<$type, DecodeError> {
                reader.bytes.$get().or(Err(TRUNCATED))
            }
        }
    )*};
}

numbers! {
    i8: try_get_i8,
    i16: try_get_i16,
    i32: try_get_i32,
    i64: try_get_i64,
    f64: try_get_f64,
    u128: try_get_u128,
}

impl Decode for bool {
    fn decode(reader: &mut Reader) -> Result<bool, DecodeError> {
        Ok(reader.read::<i8>()? != 0)
    }
}

impl Decode for Uuid {
    fn decode(reader: &mut Reader) -> Result<Uuid, DecodeError> {
        reader.read().map(Uuid::from_u128)
    }
}

impl Decode for Option<StrBytes> {
    fn decode(reader: &mut Reader) -> Result<Self, DecodeError> {
        let Some(len) = reader.length::<i16>()? else { return Ok(None) };
        // The string is copied, so that keeping a name does not keep the whole request in memory.
        let text = String::from_utf8_lossy(&reader.take(len)?).into_owned();
        if text.len() <= MAX_STRING_BYTES {
            Ok(Some(text.into()))
        } else {
            Err(DecodeError::Malformed("a string is too long"))
        }
    }
}

impl Decode for Option<BytesMut> {
    fn decode(reader: &mut Reader) -> Result<Self, DecodeError> {
        reader.length::<i32>()?.map(|len| reader.take(len)).transpose()
    }
}

impl<T: Decode> Decode for Option<Vec<T>> {
    fn decode(reader: &mut Reader) -> Result<Self, DecodeError> {
        let Some(count) = reader.length::<i32>()? else { return Ok(None) };
        reader.count_items(count)?;
        (0..count).map(|_| reader.read()).collect::<Result<_, _>>().map(Some)
    }
}

/// A structure that may be null. On the wire it starts with one byte, which is negative for null.
pub(super) struct Nullable<T>(pub Option<T>);

impl<T> Default for Nullable<T> {
    fn default() -> Nullable<T> {
        Nullable(None)
    }
}

impl<T: Decode> Decode for Nullable<T> {
    fn decode(reader: &mut Reader) -> Result<Self, DecodeError> {
        (reader.read::<i8>()? >= 0).then(|| reader.read()).transpose().map(Nullable)
    }
}

impl Decode for StrBytes {
    fn decode(reader: &mut Reader) -> Result<Self, DecodeError> {
        reader.read::<Option<Self>>()?.ok_or(UNEXPECTED_NULL)
    }
}

impl Decode for BytesMut {
    fn decode(reader: &mut Reader) -> Result<Self, DecodeError> {
        reader.read::<Option<Self>>()?.ok_or(UNEXPECTED_NULL)
    }
}

impl<T: Decode> Decode for Vec<T> {
    fn decode(reader: &mut Reader) -> Result<Self, DecodeError> {
        reader.read::<Option<Self>>()?.ok_or(UNEXPECTED_NULL)
    }
}

/// Declares structures field by field, in wire order. `[versions]` gives the versions that have the field. In other
/// versions the field is `= value` if that is given, and otherwise the type's default.
macro_rules! structures {
    ($(
        $(#[$doc:meta])*
        $name:ident $(<$item:ident>)? {$($field:ident: $type:ty $([$versions:pat])? $(= $default:expr)?,)*}
    )*) => {$(
        $(#[$doc])*
        pub(super) struct $name $(<$item>)? {
            $(pub $field: $type,)*
        }

        impl$(<$item: Decode>)? Decode for $name $(<$item>)? {
            fn decode(reader: &mut Reader) -> Result<Self, DecodeError> {
                $(let $field = structures!(@field reader $([$versions])? $($default)?);)*
                reader.skip_tags()?;
                Ok($name { $($field),* })
            }
        }
    )*};
    (@field $reader:ident) => { $reader.read()? };
    (@field $reader:ident [$versions:pat]) => { structures!(@field $reader [$versions] Default::default()) };
    (@field $reader:ident [$versions:pat] $default:expr) => {
        if matches!($reader.version, $versions) { $reader.read()? } else { $default }
    };
}

pub(super) use structures;
