//! Kafka's encoding, for the few requests that the mirror sends. No length in a response decides how much is allocated.

use anyhow::{Context, ensure};
use bytes::{Buf, BufMut, BytesMut};

/// Builds the body of one request.
pub(super) struct Writer {
    pub bytes: Vec<u8>,
    pub version: i16,
    /// Whether this version has Kafka's compact lengths and tagged fields.
    pub is_flexible: bool,
}

impl Writer {
    pub fn i8(&mut self, value: i8) -> &mut Writer {
        self.raw(&value.to_be_bytes())
    }

    pub fn i16(&mut self, value: i16) -> &mut Writer {
        self.raw(&value.to_be_bytes())
    }

    pub fn i32(&mut self, value: i32) -> &mut Writer {
        self.raw(&value.to_be_bytes())
    }

    pub fn i64(&mut self, value: i64) -> &mut Writer {
        self.raw(&value.to_be_bytes())
    }

    pub fn raw(&mut self, bytes: &[u8]) -> &mut Writer {
        self.bytes.put_slice(bytes);
        self
    }

    /// The length of an array or of bytes. `None` stands for null.
    pub fn length(&mut self, len: Option<usize>) -> &mut Writer {
        if !self.is_flexible {
            return self.i32(len.map_or(-1, |len| len as i32));
        }
        let mut rest = len.map_or(0, |len| len + 1);
        while rest >= 0x80 {
            self.bytes.put_u8(rest as u8 | 0x80);
            rest >>= 7;
        }
        self.raw(&[rest as u8])
    }

    pub fn optional_text(&mut self, text: Option<&str>) -> &mut Writer {
        match self.is_flexible {
            true => self.length(text.map(str::len)),
            false => self.i16(text.map_or(-1, |text| text.len() as i16)),
        }
        .raw(text.unwrap_or_default().as_bytes())
    }

    pub fn text(&mut self, text: &str) -> &mut Writer {
        self.optional_text(Some(text))
    }

    /// An array of structs.
    pub fn array<T>(
        &mut self,
        items: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>,
        mut write: impl FnMut(&mut Writer, T),
    ) -> &mut Writer {
        let items = items.into_iter();
        self.length(Some(items.len()));
        for item in items {
            write(self, item);
            self.end_struct();
        }
        self
    }

    pub fn end_struct(&mut self) -> &mut Writer {
        if self.is_flexible { self.raw(&[0]) } else { self }
    }
}

/// Reads the body of one response.
pub(super) struct Reader {
    pub bytes: BytesMut,
    pub version: i16,
    pub is_flexible: bool,
}

/// No array in a response may have more items. An item takes more memory than its bytes in the response.
const MAX_ITEMS: usize = 1_000_000;

impl Reader {
    pub fn i8(&mut self) -> anyhow::Result<i8> {
        Ok(self.bytes.try_get_i8()?)
    }

    pub fn i16(&mut self) -> anyhow::Result<i16> {
        Ok(self.bytes.try_get_i16()?)
    }

    pub fn i32(&mut self) -> anyhow::Result<i32> {
        Ok(self.bytes.try_get_i32()?)
    }

    pub fn i64(&mut self) -> anyhow::Result<i64> {
        Ok(self.bytes.try_get_i64()?)
    }

    pub fn uuid(&mut self) -> anyhow::Result<[u8; 16]> {
        Ok(self.bytes.try_get_u128()?.to_be_bytes())
    }

    pub fn take(&mut self, len: usize) -> anyhow::Result<BytesMut> {
        ensure!(len <= self.bytes.len(), "the response ends too early");
        Ok(self.bytes.split_to(len))
    }

    fn varint(&mut self) -> anyhow::Result<usize> {
        let mut value = 0;
        for shift in [0, 7, 14, 21, 28] {
            let byte = self.bytes.try_get_u8()?;
            value |= usize::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        anyhow::bail!("a length in the response is too long")
    }

    /// Null counts as empty.
    fn length(&mut self) -> anyhow::Result<usize> {
        Ok(if self.is_flexible { self.varint()?.saturating_sub(1) } else { self.i32()?.try_into().unwrap_or(0) })
    }

    pub fn bytes(&mut self) -> anyhow::Result<BytesMut> {
        self.length().and_then(|len| self.take(len))
    }

    pub fn optional_text(&mut self) -> anyhow::Result<Option<String>> {
        let len = if self.is_flexible { self.varint()?.checked_sub(1) } else { self.i16()?.try_into().ok() };
        len.map(|len| String::from_utf8(self.take(len)?.into()).context("a name in the response is not UTF-8"))
            .transpose()
    }

    /// Null counts as empty.
    pub fn text(&mut self) -> anyhow::Result<String> {
        Ok(self.optional_text()?.unwrap_or_default())
    }

    fn items<T>(&mut self, mut read: impl FnMut(&mut Reader) -> anyhow::Result<T>) -> anyhow::Result<Vec<T>> {
        let count = self.length()?;
        ensure!(count <= MAX_ITEMS, "the response has a list of more than {MAX_ITEMS} items");
        (0..count).map(|_| read(self)).collect()
    }

    pub fn numbers(&mut self) -> anyhow::Result<Vec<i32>> {
        self.items(Reader::i32)
    }

    /// An array of structs.
    pub fn array<T>(&mut self, mut read: impl FnMut(&mut Reader) -> anyhow::Result<T>) -> anyhow::Result<Vec<T>> {
        self.items(|reader| read(reader).and_then(|item| reader.end_struct().map(|()| item)))
    }

    /// Skips the tagged fields.
    pub fn end_struct(&mut self) -> anyhow::Result<()> {
        for _ in 0..if self.is_flexible { self.varint()? } else { 0 } {
            let (_tag, len) = (self.varint()?, self.varint()?);
            self.take(len)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_written_is_read_and_no_part_of_it_is() {
        for is_flexible in [false, true] {
            let names = ["", "a", &"n".repeat(300)];
            let mut writer = Writer { bytes: Vec::new(), version: 0, is_flexible };
            writer.array(names, |writer, name| _ = writer.text(name).i64(-2));
            let read = |bytes: &[u8]| {
                Reader { bytes: bytes.into(), version: 0, is_flexible }
                    .array(|reader| Ok((reader.text()?, reader.i64()?)))
            };
            assert_eq!(read(&writer.bytes).unwrap(), names.map(|name| (name.to_owned(), -2)));
            assert!((0..writer.bytes.len()).all(|len| read(&writer.bytes[..len]).is_err()));
            assert!(
                read(&[0x7f, 0xff, 0xff, 0xff, 0x7f]).is_err()
                    && read(&[0xff, 0xff, 0xff, 0xff, 0x0f]).is_ok() != is_flexible
            );
        }
    }
}
