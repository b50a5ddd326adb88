//! The production replication rules and controller decisions, run together in virtual time with no actor or I/O.
//!
//! `SEEDS=0..100000` chooses the random runs, and a single seed, as in `SEEDS=17`, also prints each step.

mod checker;
mod disk;
mod moves;
mod network;
mod node;
mod producers;
mod quorum;
mod random;
mod scripts;
mod stalls;
mod world;
