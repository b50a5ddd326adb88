//! A record as one line of JSON, which `consume --json` prints and `produce --input-format json` reads.

use std::time::{Duration, SystemTime};

use abreast_client::{ConsumedRecord, Header, Record};
use anyhow::{Context, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

/// Stores valid UTF-8 as text under `name`, and any other bytes as Base64 under `name_base64`.
fn insert_bytes(object: &mut Value, name: &str, bytes: Option<&[u8]>) {
    match bytes.map(|bytes| str::from_utf8(bytes).map_err(|_| bytes)).transpose() {
        Ok(text) => object[name] = json!(text),
        Err(bytes) => object[format!("{name}_base64")] = json!(BASE64_STANDARD.encode(bytes)),
    }
}

pub(super) fn to_json(record: &ConsumedRecord) -> Value {
    let headers = record.headers.iter().map(|header| {
        let mut object = json!({"name": header.name});
        insert_bytes(&mut object, "value", header.value.as_deref());
        object
    });
    let timestamp = abreast_record::unix_millis(record.timestamp);
    let headers = headers.collect::<Vec<_>>();
    let mut object =
        json!({"partition": record.partition, "offset": record.offset, "timestamp": timestamp, "headers": headers});
    insert_bytes(&mut object, "key", record.key.as_deref());
    insert_bytes(&mut object, "value", record.value.as_deref());
    object
}

/// A line of input. An unknown field is an error, because a misspelt key would otherwise be dropped unnoticed.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object such as {\"key\": \"k\", \"value\": \"v\"}")]
struct RecordLine {
    key: Option<String>,
    key_base64: Option<String>,
    /// `None` if the field is absent, and `Some(None)` if it is null.
    #[serde(default, deserialize_with = "present")]
    value: Option<Option<String>>,
    value_base64: Option<String>,
    headers: Option<Vec<HeaderField>>,
    timestamp: Option<u64>,
    partition: Option<u32>,
    #[serde(default, rename = "offset")]
    _offset: IgnoredAny,
    #[serde(default, rename = "topic")]
    _topic: IgnoredAny,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a header such as {\"name\": \"n\", \"value\": \"v\"}")]
struct HeaderField {
    name: String,
    value: Option<String>,
    value_base64: Option<String>,
}

fn present<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Option<String>>, D::Error> {
    Option::deserialize(deserializer).map(Some)
}

/// The reverse of [`insert_bytes`].
fn read_bytes(name: &str, text: Option<String>, base64: Option<String>) -> anyhow::Result<Option<Bytes>> {
    match (text, base64) {
        (Some(_), Some(_)) => bail!("there is both a {name} and a {name}_base64"),
        (None, Some(base64)) => {
            Ok(Some(BASE64_STANDARD.decode(base64).with_context(|| format!("{name}_base64 is not Base64"))?.into()))
        }
        (text, None) => Ok(text.map(Bytes::from)),
    }
}

/// Returns the record, and apart from it the partition that the line names.
pub(super) fn from_json(line: &[u8]) -> anyhow::Result<(Record, Option<u32>)> {
    let line: RecordLine = serde_json::from_slice(line).map_err(|error| {
        // serde_json ends its message with "at line 1 column N", but the line is not the first of the input.
        let message = error.to_string();
        let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
        anyhow::anyhow!("column {}: {cause}; each line must be one record in JSON, in UTF-8", error.column())
    })?;
    // A null value deletes its key from a compacted topic, so it must be asked for.
    ensure!(
        line.value.is_some() || line.value_base64.is_some(),
        "there is no value or value_base64; for a record with no value, write \"value\": null"
    );
    let mut record =
        read_bytes("value", line.value.flatten(), line.value_base64)?.map_or_else(Record::null, Record::new);
    if let Some(key) = read_bytes("key", line.key, line.key_base64)? {
        record = record.key(key);
    }
    for HeaderField { name, value, value_base64 } in line.headers.unwrap_or_default() {
        let value = read_bytes("value", value, value_base64).with_context(|| format!("header {name:?}"))?;
        record = record.headers([Header::new(name, value)]);
    }
    if let Some(millis) = line.timestamp {
        let time = SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(millis));
        record = record.timestamp(time.context("the timestamp is too large")?);
    }
    Ok((record, line.partition))
}

/// Whether `consume --json` seems to have printed this line.
pub(super) fn is_consumed_record(line: &[u8]) -> bool {
    let fields = ["partition", "offset", "timestamp", "headers"];
    serde_json::from_slice(line).is_ok_and(|value: Value| fields.iter().all(|field| value.get(field).is_some()))
}
