//! Tests against real node processes.

mod bad_input;
mod bulk;
mod client;
mod command_line;
mod controller;
mod disks;
mod elections;
mod groups;
mod harness;
mod in_sync;
mod kafka;
mod namespaces;
mod stalls;
mod storage;
mod topics;
mod under_load;
