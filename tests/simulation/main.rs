//! Runs the production replication protocol and controller together in virtual time, with no actors and no I/O.
//!
//! `SEEDS=0..100000` chooses the random runs. A single seed, as in `SEEDS=17`, also prints each step.

// The simulated cluster.
mod cleaner;
mod coordinators;
mod faults;
mod links;
mod model_log;
mod network;
mod node;
mod producers;
mod quorum;
mod replicas;
mod transactional_producers;
mod world;

// The invariants.
mod checker;
mod key_values;
mod transaction_checker;

// The tests, and the steps that the scripts share.
mod compaction;
mod moves;
mod partitions;
mod random;
mod restores;
mod scripts;
mod seeded_bugs;
mod stalls;
mod steps;
mod transactions;
