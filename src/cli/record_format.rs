//! The format string of `consume --format`. Its fields have the letters that kcat uses.

use std::io::{self, Write};

use abreast_client::ConsumedRecord;

const FIELDS: &str = "%s value, %k key, %h headers, %t topic, %p partition, %o offset, %T timestamp, %S and %K the \
                      lengths of value and key, %% a percent sign, and \\n, \\r, \\t and \\\\";

/// A parsed format string: what to print for each record, in order.
#[derive(Clone)]
pub(super) struct RecordFormat(Vec<Part>);

#[derive(Clone)]
enum Part {
    Character(char),
    Value,
    Key,
    Headers,
    Topic,
    Partition,
    Offset,
    Timestamp,
    ValueLen,
    KeyLen,
}

impl RecordFormat {
    pub fn parse(text: &str) -> Result<RecordFormat, String> {
        let mut characters = text.chars();
        let mut parts = Vec::new();
        while let Some(first) = characters.next() {
            let second = if matches!(first, '%' | '\\') { characters.next() } else { None };
            parts.push(match (first, second) {
                ('%', Some('s')) => Part::Value,
                ('%', Some('k')) => Part::Key,
                ('%', Some('h')) => Part::Headers,
                ('%', Some('t')) => Part::Topic,
                ('%', Some('p')) => Part::Partition,
                ('%', Some('o')) => Part::Offset,
                ('%', Some('T')) => Part::Timestamp,
                ('%', Some('S')) => Part::ValueLen,
                ('%', Some('K')) => Part::KeyLen,
                ('\\', Some('n')) => Part::Character('\n'),
                ('\\', Some('r')) => Part::Character('\r'),
                ('\\', Some('t')) => Part::Character('\t'),
                ('%', Some('%')) | ('\\', Some('\\')) => Part::Character(first),
                ('%' | '\\', _) => {
                    let second = second.map_or(String::new(), |second| second.escape_debug().to_string());
                    return Err(format!("{first}{second} has no meaning; there are {FIELDS}"));
                }
                _ => Part::Character(first),
            });
        }
        Ok(RecordFormat(parts))
    }

    /// A null key or value is printed as `null_marker`, and its length as -1.
    pub fn write(&self, record: &ConsumedRecord, null_marker: &[u8], out: &mut impl Write) -> io::Result<()> {
        let len = |bytes: Option<&[u8]>| bytes.map_or(-1, |bytes| bytes.len() as i64);
        self.0.iter().try_for_each(|part| match part {
            Part::Character(character) => write!(out, "{character}"),
            Part::Value => out.write_all(record.value.as_deref().unwrap_or(null_marker)),
            Part::Key => out.write_all(record.key.as_deref().unwrap_or(null_marker)),
            Part::Headers => record.headers.iter().enumerate().try_for_each(|(index, header)| {
                write!(out, "{}{}=", if index == 0 { "" } else { "," }, header.name)?;
                out.write_all(header.value.as_deref().unwrap_or(null_marker))
            }),
            Part::Topic => out.write_all(record.topic.as_bytes()),
            Part::Partition => write!(out, "{}", record.partition),
            Part::Offset => write!(out, "{}", record.offset),
            Part::Timestamp => write!(out, "{}", abreast_record::unix_millis(record.timestamp)),
            Part::ValueLen => write!(out, "{}", len(record.value.as_deref())),
            Part::KeyLen => write!(out, "{}", len(record.key.as_deref())),
        })
    }
}
