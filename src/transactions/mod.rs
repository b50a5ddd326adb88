//! Transactions: the coordinator that decides how each one ends.
//!
//! A [`TransactionCoordinator`] is a pure state machine for the transactional ids of one partition of
//! `__transaction_state`. The coordinator runtime runs one for each such partition that a shard leads, and the broker
//! delivers its markers. What a partition's leader checks is in `replication/transactions.rs`.

mod coordinator;
mod messages;
mod records;
#[cfg(test)]
mod tests;
mod transitions;

use abreast_net::Refusal;
use abreast_record::PartitionId;

pub use self::coordinator::TransactionCoordinator;
pub use self::messages::*;
use crate::coordinator::{CoordinatorRuntime, partition_for};
use crate::metadata::{Image, TRANSACTIONS_TOPIC};

/// The transaction coordinators of one shard.
pub type TransactionCoordinators = CoordinatorRuntime<TransactionCoordinator>;

impl TransactionCoordinators {
    /// Fails while one of the shard's coordinators is loading.
    pub fn list(&self, wanted: impl Fn(&DescribedTransaction) -> bool) -> Result<ListedTransactions, Refusal> {
        let mut listed = ListedTransactions::default();
        let mut not_loaded = None;
        self.for_each(|id, coordinator| match coordinator {
            Ok(coordinator) => {
                listed.transactions.extend(coordinator.list().filter(&wanted));
                listed.partitions.push(id.index);
            }
            Err(refusal) => not_loaded = Some(refusal.clone()),
        });
        not_loaded.map_or(Ok(listed), Err)
    }

    /// The first `count` open transactions of the coordinators that are loaded, the oldest first.
    pub fn oldest_open(&self, count: usize) -> Vec<DescribedTransaction> {
        let mut open = Vec::new();
        self.for_each(|_, coordinator| {
            let listed = coordinator.into_iter().filter(|_| count > 0).flat_map(TransactionCoordinator::list);
            open.extend(listed.filter(|transaction| transaction.state.is_open()));
        });
        open.sort_by_key(|transaction| transaction.started_at);
        open.truncate(count);
        open
    }
}

/// The partition whose leader coordinates a transactional id. `None` until the topic has been created.
pub fn partition_of(image: &Image, id: &str) -> Option<PartitionId> {
    partition_for(image, TRANSACTIONS_TOPIC, id)
}
