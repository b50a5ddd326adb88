//! Which of a group's records differ from the log, and the responses that wait for them.
//!
//! A group changes in memory first. Each write then holds *all* the records that are not known to be committed, so the
//! log always has a state that the group really was in, whichever writes fail.

use std::collections::BTreeMap;

use abreast_net::Refusal;
use tokio::sync::oneshot;

use crate::groups::PendingResponse;
use crate::groups::group::Group;
use crate::groups::records::Entry;

/// Names one record of a group of the consumer protocol.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::groups) enum RecordKey {
    Member(String),
    Group,
}

type Waiter = Box<dyn FnOnce(Result<(), Refusal>)>;

/// The uncommitted changes of one group. It outlives the group's conversion to the classic protocol, because the
/// records of the consumer protocol then have to be deleted.
#[derive(Default)]
pub(in crate::groups) struct Journal {
    /// Each record with the number of its latest change.
    uncommitted: BTreeMap<RecordKey, u64>,
    last_change: u64,
    /// Something has changed, or some response has begun to wait, since the last write was queued.
    is_due: bool,
    writes_in_flight: usize,
    /// Each waiter with the number of the change that it waits for.
    waiters: Vec<(u64, Waiter)>,
}

impl Journal {
    pub fn note(&mut self, keys: impl IntoIterator<Item = RecordKey>) {
        for key in keys {
            self.last_change += 1;
            self.uncommitted.insert(key, self.last_change);
            self.is_due = true;
        }
    }

    /// Whether nothing is being written, and nothing waits to be.
    pub fn is_idle(&self) -> bool {
        self.writes_in_flight == 0 && self.uncommitted.is_empty()
    }

    /// Returns the number to give to [`on_written`](Self::on_written).
    pub fn begin_write(&mut self) -> u64 {
        self.is_due = false;
        self.writes_in_flight += 1;
        self.last_change
    }

    /// After a failure, the next request that waits asks for the write again.
    pub fn on_written(&mut self, last_change: u64, outcome: &Result<(), Refusal>) {
        self.writes_in_flight = self.writes_in_flight.saturating_sub(1);
        if outcome.is_ok() {
            self.uncommitted.retain(|_, change| *change > last_change);
        }
        self.waiters
            .extract_if(.., |(change, _)| *change <= last_change)
            .for_each(|(_, waiter)| waiter(outcome.clone()));
    }
}

impl Group {
    fn collect_changes(&mut self) {
        self.journal.note(self.consumer.iter_mut().flat_map(|consumer| consumer.changed.drain(..)));
    }

    /// Holds a response back until all that it could show is committed.
    pub(super) fn respond_when_committed<T: 'static>(&mut self, response: T) -> PendingResponse<T> {
        self.collect_changes();
        let journal = &mut self.journal;
        let (sender, receiver) = oneshot::channel();
        let send = move |outcome: Result<(), Refusal>| drop(sender.send(outcome.map(|()| response)));
        if journal.uncommitted.is_empty() {
            send(Ok(()));
        } else {
            journal.is_due |= journal.writes_in_flight == 0;
            journal.waiters.push((journal.last_change, Box::new(send)));
        }
        receiver
    }

    /// Whether a group of the consumer protocol has to be written now. Changes gather while a write is in flight.
    pub fn is_write_due(&mut self) -> bool {
        self.collect_changes();
        self.consumer.is_some() && self.journal.is_due && self.journal.writes_in_flight == 0
    }

    /// The present value of each record that is not known to be committed.
    pub fn uncommitted_entries(&self) -> Vec<Entry> {
        let consumer = self.consumer.as_deref();
        let entries = self.journal.uncommitted.keys().map(|key| match key {
            RecordKey::Member(id) => {
                let member = consumer.and_then(|consumer| consumer.members.get(id));
                Entry::ConsumerMember(id.clone(), member.map(|member| Box::new(member.state.clone())))
            }
            RecordKey::Group => Entry::ConsumerGroup(consumer.map(|consumer| consumer.state.clone())),
        });
        entries.collect()
    }

    /// Tombstones for the metadata of a group that has no members.
    pub fn metadata_tombstones(&self) -> Vec<Entry> {
        let mut entries = self.uncommitted_entries();
        entries.retain(|entry| !matches!(entry, Entry::ConsumerGroup(Some(_))));
        entries.extend(self.consumer.as_ref().map(|_| Entry::ConsumerGroup(None)));
        entries.push(Entry::Group(None));
        entries
    }
}
