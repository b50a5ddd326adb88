//! Tests against real node processes.

mod access;
mod bad_input;
mod bulk;
mod client;
mod command_line;
mod controller;
mod credentials;
mod disks;
mod elections;
mod feature_level;
mod fixture;
mod groups;
mod harness;
mod http;
mod in_sync;
mod kafka;
mod membership;
mod moves;
mod namespaces;
mod operations_guide;
mod setup;
mod stalls;
mod storage;
mod topics;
mod under_load;
mod upgrade;
