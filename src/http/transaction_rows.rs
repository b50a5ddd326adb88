//! The dashboard's table of open transactions.

use std::collections::BTreeMap;

use abreast_record::ProducerId;
use serde_json::{Value, json};

use crate::broker::{LogStats, TransactionStats};
use crate::metadata::Image;

/// A younger transaction is left out, because it has ended before anybody could read its row.
const MIN_AGE_MS: u64 = 1000;
const MAX_ROWS: usize = 20;

/// One producer's open transaction, from the reports of its coordinator and of the partitions that it holds back.
#[derive(Default)]
struct Row<'a> {
    coordinated: Option<&'a TransactionStats>,
    age_ms: u64,
    held_back: Vec<Value>,
}

/// The oldest transactions first. `leader_logs` are the reports of the partitions that the dashboard shows.
pub(super) fn rows<'a>(
    image: &Image,
    transactions: &'a [TransactionStats],
    leader_logs: impl Iterator<Item = &'a LogStats>,
) -> Vec<Value> {
    let mut rows = BTreeMap::<ProducerId, Row>::new();
    for open in transactions {
        rows.insert(open.producer, Row { coordinated: Some(open), age_ms: open.age_ms, held_back: Vec::new() });
    }
    for (log, blocker) in leader_logs.filter_map(|log| Some((log, log.blocker?))) {
        let row = rows.entry(blocker.producer).or_default();
        row.age_ms = row.age_ms.max(blocker.seen_for_ms);
        row.held_back.push(json!({
            "topic": image.topic_name(log.partition),
            "index": log.partition.index,
            "records": log.high_watermark.past(blocker.first_offset),
        }));
    }
    let mut rows: Vec<_> = rows.into_iter().filter(|(_, row)| row.age_ms >= MIN_AGE_MS).collect();
    rows.sort_by_key(|(_, row)| std::cmp::Reverse(row.age_ms));
    let to_json = |(producer, row): (ProducerId, Row)| {
        json!({
            "id": row.coordinated.map(|open| &open.id),
            "state": row.coordinated.map(|open| &open.state),
            // A number of this size would lose digits in JavaScript.
            "producer": producer.to_string(),
            "seconds": row.age_ms / 1000,
            "heldBack": row.held_back,
        })
    };
    rows.into_iter().take(MAX_ROWS).map(to_json).collect()
}
