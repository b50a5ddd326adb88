//! Tests of the log and the data directory, on a simulated disk and on a real one.

mod compaction;
mod faults;
mod harness;
mod model;
mod real_disk;
mod transactions;
