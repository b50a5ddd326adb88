//! Compares what the clients saw of one partition with what the partition holds at the end.
//!
//! Records are numbered in the order in which they were sent.

use std::collections::{BTreeMap, BTreeSet};

/// A record's offset in the partition, and the number in its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    pub offset: u64,
    pub number: u64,
}

/// What the producer and the consumer saw of one partition.
#[derive(Debug, Default)]
pub struct History {
    pub acked: Vec<Entry>,
    /// The records that a consumer received while the producer was running.
    pub seen: Vec<Entry>,
    pub errors: Vec<String>,
}

/// How many records were acked, and how many broke each guarantee. `abreast chaos --json` prints these field names.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct HistoryReport {
    pub acked: u64,
    /// Records that were acked, but are not at their offset in the final log.
    pub lost: u64,
    /// Records that are in the log more than once, or that the consumer received more than once.
    pub duplicated: u64,
    /// Records that follow, in the log, a record that was sent later.
    pub reordered: u64,
    /// Records that the consumer received, but that are not at their offset in the final log.
    pub vanished: u64,
    /// Records that were acked, but that the consumer never received.
    pub skipped: u64,
    /// Errors that reached the application.
    pub errors: Vec<String>,
}

impl HistoryReport {
    pub fn is_clean(&self) -> bool {
        *self == HistoryReport { acked: self.acked, ..HistoryReport::default() }
    }

    /// Checks one partition and adds its counts. `log` is the whole partition, as read after the last write.
    pub fn add(&mut self, history: &History, log: &[Entry]) {
        let at_offset: BTreeMap<u64, u64> = log.iter().map(|entry| (entry.offset, entry.number)).collect();
        let missing = |entries: &[Entry]| {
            entries.iter().filter(|entry| at_offset.get(&entry.offset) != Some(&entry.number)).count() as u64
        };
        let numbers = |entries: &[Entry]| entries.iter().map(|entry| entry.number).collect::<BTreeSet<_>>();
        let stored = numbers(log);
        let seen = numbers(&history.seen);
        self.acked += history.acked.len() as u64;
        self.lost += missing(&history.acked);
        self.vanished += missing(&history.seen);
        self.duplicated += (log.len() - stored.len()).max(history.seen.len() - seen.len()) as u64;
        self.reordered += log.windows(2).filter(|pair| pair[1].number < pair[0].number).count() as u64;
        self.skipped += history.acked.iter().filter(|entry| !seen.contains(&entry.number)).count() as u64;
        self.errors.extend_from_slice(&history.errors);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count_violations(acked: &[u64], seen: &[u64], log: &[u64]) -> [u64; 5] {
        let entries =
            |numbers: &[u64]| (0..).zip(numbers).map(|(offset, &number)| Entry { offset, number }).collect::<Vec<_>>();
        let mut report = HistoryReport::default();
        report.add(&History { acked: entries(acked), seen: entries(seen), errors: Vec::new() }, &entries(log));
        let counts = [report.lost, report.duplicated, report.reordered, report.vanished, report.skipped];
        assert_eq!(report.is_clean(), counts == [0; 5]);
        counts
    }

    #[test]
    fn each_kind_of_violation_is_counted() {
        assert_eq!(count_violations(&[0, 1], &[0, 1, 2], &[0, 1, 2]), [0, 0, 0, 0, 0]);
        assert_eq!(count_violations(&[0, 1], &[0, 1], &[0]), [1, 0, 0, 1, 0]);
        assert_eq!(count_violations(&[0, 1], &[0, 1], &[0, 1, 1]), [0, 1, 0, 0, 0]);
        assert_eq!(count_violations(&[0], &[0], &[0, 2, 1]), [0, 0, 1, 0, 0]);
        assert_eq!(count_violations(&[0], &[0, 1], &[0, 2]), [0, 0, 0, 1, 0]);
        assert_eq!(count_violations(&[0, 1], &[0], &[0, 1]), [0, 0, 0, 0, 1]);
    }
}
