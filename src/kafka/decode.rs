//! Reading Kafka's primitive types. No length is believed until the bytes that it promises have been found.

use bytes::{Buf, BytesMut};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

/// The most array items in one request: enough to name every partition of the largest cluster, each in a topic of its own.
const MAX_ITEMS: usize = 2 * crate::controller::MAX_CLUSTER_PARTITIONS + 1000;
const MAX_TEXT: usize = i16::MAX as usize;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("the request is malformed: {0}")]
    Malformed(&'static str),
    #[error("the request has more than {MAX_ITEMS} items")]
    TooManyItems,
    #[error("version {version} of API {key} is not served")]
    Unsupported { key: i16, version: i16, correlation: i32 },
}

const CUT_SHORT: DecodeError = DecodeError::Malformed("it ends early");
const NULL: DecodeError = DecodeError::Malformed("a field that must have a value is null");

pub(super) struct Reader {
    bytes: BytesMut,
    pub version: i16,
    /// Lengths are varints, and each structure ends in tagged fields.
    pub flexible: bool,
    items_left: usize,
}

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
        if len <= self.bytes.len() { Ok(self.bytes.split_to(len)) } else { Err(CUT_SHORT) }
    }

    fn varint(&mut self) -> Result<usize, DecodeError> {
        let mut value = 0;
        for shift in (0..35).step_by(7) {
            let byte = self.bytes.try_get_u8().or(Err(CUT_SHORT))?;
            value |= usize::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(DecodeError::Malformed("a length does not end"))
    }

    /// `Fixed` is how versions that are not flexible write it. `None` stands for null.
    fn length<Fixed: Decode + Into<i32>>(&mut self) -> Result<Option<usize>, DecodeError> {
        Ok(if self.flexible { self.varint()?.checked_sub(1) } else { self.read::<Fixed>()?.into().try_into().ok() })
    }

    fn count_items(&mut self, count: usize) -> Result<(), DecodeError> {
        if count > self.bytes.len() {
            return Err(CUT_SHORT);
        }
        self.items_left = self.items_left.checked_sub(count).ok_or(DecodeError::TooManyItems)?;
        Ok(())
    }

    /// No request that is served needs any of its tagged fields.
    pub fn skip_tags(&mut self) -> Result<(), DecodeError> {
        let count = if self.flexible { self.varint()? } else { 0 };
        self.count_items(count)?;
        for _ in 0..count {
            let (_tag, len) = (self.varint()?, self.varint()?);
            self.take(len)?;
        }
        Ok(())
    }
}

macro_rules! numbers {
    ($($type:ty: $get:ident,)*) => {$(
        impl Decode for $type {
            fn decode(reader: &mut Reader) -> Result<$type, DecodeError> {
                reader.bytes.$get().or(Err(CUT_SHORT))
            }
        }
    )*};
}

numbers! {
    i8: try_get_i8,
    i16: try_get_i16,
    i32: try_get_i32,
    i64: try_get_i64,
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
        // A copy, so that a name that is kept does not keep its whole request.
        let text = String::from_utf8_lossy(&reader.take(len)?).into_owned();
        if text.len() <= MAX_TEXT { Ok(Some(text.into())) } else { Err(DecodeError::Malformed("a string is too long")) }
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

/// A structure that may be null has a byte in front.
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
        reader.read::<Option<Self>>()?.ok_or(NULL)
    }
}

impl Decode for BytesMut {
    fn decode(reader: &mut Reader) -> Result<Self, DecodeError> {
        reader.read::<Option<Self>>()?.ok_or(NULL)
    }
}

impl<T: Decode> Decode for Vec<T> {
    fn decode(reader: &mut Reader) -> Result<Self, DecodeError> {
        reader.read::<Option<Self>>()?.ok_or(NULL)
    }
}

/// Declares structures field by field, in wire order. `[versions]` says which have the field, and `= value` what the
/// others stand for, if not the type's default.
macro_rules! structures {
    ($($name:ident $(<$item:ident>)? {$($field:ident: $type:ty $([$versions:pat])? $(= $default:expr)?,)*})*) => {$(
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
