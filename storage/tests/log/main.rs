mod compaction;
mod faults;
mod harness;
mod model;
mod real_disk;
