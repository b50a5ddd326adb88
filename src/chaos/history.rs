//! What the clients saw of one partition, judged against what it holds in the end.
//!
//! Records are numbered in the order that they were sent, and each entry here is an offset and a number.

use std::collections::{BTreeMap, BTreeSet};

#[derive(Debug, Default)]
pub struct History {
    pub acked: Vec<(u64, u64)>,
    /// By a consumer that read along all the while.
    pub seen: Vec<(u64, u64)>,
    pub errors: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct Findings {
    pub acked: u64,
    /// Acked, and not at its offset in the end.
    pub lost: u64,
    /// In the log more than once, or given to the consumer more than once.
    pub duplicated: u64,
    /// In the log after a record that was sent later.
    pub reordered: u64,
    /// Given to the consumer, and not at its offset in the end.
    pub vanished: u64,
    /// Acked, and never given to the consumer.
    pub skipped: u64,
    /// Errors that reached the application.
    pub errors: Vec<String>,
}

impl Findings {
    pub fn is_clean(&self) -> bool {
        *self == Findings { acked: self.acked, ..Findings::default() }
    }

    /// `log` is the partition as read from its beginning, after the last write.
    pub fn add(&mut self, history: &History, log: &[(u64, u64)]) {
        let at_offset: BTreeMap<u64, u64> = log.iter().copied().collect();
        let missing = |entries: &[(u64, u64)]| {
            entries.iter().filter(|(offset, number)| at_offset.get(offset) != Some(number)).count() as u64
        };
        let numbers = |entries: &[(u64, u64)]| entries.iter().map(|&(_, number)| number).collect::<BTreeSet<_>>();
        let (stored, seen) = (numbers(log), numbers(&history.seen));
        self.acked += history.acked.len() as u64;
        self.lost += missing(&history.acked);
        self.vanished += missing(&history.seen);
        self.duplicated += (log.len() - stored.len()).max(history.seen.len() - seen.len()) as u64;
        self.reordered += log.windows(2).filter(|pair| pair[1].1 < pair[0].1).count() as u64;
        self.skipped += history.acked.iter().filter(|(_, number)| !seen.contains(number)).count() as u64;
        self.errors.extend_from_slice(&history.errors);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judge(acked: &[u64], seen: &[u64], log: &[u64]) -> [u64; 5] {
        let entries = |numbers: &[u64]| (0..).zip(numbers.iter().copied()).collect::<Vec<_>>();
        let mut findings = Findings::default();
        findings.add(&History { acked: entries(acked), seen: entries(seen), errors: Vec::new() }, &entries(log));
        let counts = [findings.lost, findings.duplicated, findings.reordered, findings.vanished, findings.skipped];
        assert_eq!(findings.is_clean(), counts == [0; 5]);
        counts
    }

    #[test]
    fn each_kind_of_breach_is_counted() {
        assert_eq!(judge(&[0, 1], &[0, 1, 2], &[0, 1, 2]), [0, 0, 0, 0, 0]);
        assert_eq!(judge(&[0, 1], &[0, 1], &[0]), [1, 0, 0, 1, 0]);
        assert_eq!(judge(&[0, 1], &[0, 1], &[0, 1, 1]), [0, 1, 0, 0, 0]);
        assert_eq!(judge(&[0], &[0], &[0, 2, 1]), [0, 0, 1, 0, 0]);
        assert_eq!(judge(&[0], &[0, 1], &[0, 2]), [0, 0, 0, 1, 0]);
        assert_eq!(judge(&[0, 1], &[0], &[0, 1]), [0, 0, 0, 0, 1]);
    }
}
